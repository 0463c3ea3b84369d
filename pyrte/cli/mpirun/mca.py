"""Open MPI's MCA parameters. The library reads them from its environment; those for its launcher are pyrte's."""

from __future__ import annotations

import os

from pyrte.cli.mpirun.translation import Translation
from pyrte.errors import PyrteError
lazy from pyrte.cli.mpirun.files import read_commands

# A parameter, and the option of pyrte that it is a default for.
DEFAULTS = {
    "btl_tcp_if_include": "interfaces",
    "rmaps_base_mapping_policy": "map-by",
    "rmaps_default_mapping_policy": "map-by",
    "rmaps_base_ranking_policy": "rank-by",
    "rmaps_default_ranking_policy": "rank-by",
    "hwloc_base_binding_policy": "bind-to",
    "hwloc_default_binding_policy": "bind-to",
    "orte_default_hostfile": "hostfile",
    "prte_default_hostfile": "hostfile",
    "rmaps_rank_file_path": "rankfile",
}


def _check(translation: Translation, name: str) -> str:
    if not name.replace("-", "_").isidentifier() or name.startswith("-"):
        raise translation.expected("the name of a parameter and then its value", name)
    return name


def for_library(translation: Translation, name: str, value: str) -> None:
    translation.parameters[_check(translation, name)] = value
    translation.for_all[f"OMPI_MCA_{name}"] = value


def for_launcher(translation: Translation, name: str, value: str) -> None:
    translation.parameters[_check(translation, name)] = value


def for_pmix(translation: Translation, name: str, value: str) -> None:
    translation.for_all[f"PMIX_MCA_{_check(translation, name)}"] = value


def tune(translation: Translation, paths: str) -> None:
    """Files of --mca and -x options, or of name = value lines. What the command line gives wins."""
    if paths.endswith(".dat"):  # Intel MPI's option of the same name
        translation.set_for_all("I_MPI_TUNING_BIN", os.path.abspath(paths))
        return
    tuned = Translation(translation.options)
    for path in paths.split(","):
        for tuned.source, words in read_commands(path):
            _tune_line(tuned, words)
    translation.parameters = tuned.parameters | translation.parameters
    translation.for_all = tuned.for_all | translation.for_all


def _tune_line(tuned: Translation, words: list[str]) -> None:
    name, equals, value = " ".join(words).partition("=")
    if equals and not name.startswith("-"):
        for_library(tuned, name.strip(), value.strip())
        return
    while words:
        match words:
            case ["-mca" | "--mca", name, value, *words]:
                for_library(tuned, name, value)
            case ["-x" | "--x", name, "=", value, *words]:
                tuned.set_for_all(name, value)
            case ["-x" | "--x", setting, *words]:
                tuned.export(setting)
            case _:
                raise tuned.expected("--mca NAME VALUE, -x NAME=VALUE or NAME = VALUE", " ".join(words))


def honour(translation: Translation) -> None:
    """Call when the whole line is read."""
    parameters = translation.parameters
    for name, value in parameters.items():
        translation.source = f"--mca {name}"
        if name.endswith("_if_include") and name.replace("_include", "_exclude") in parameters:
            raise PyrteError(f"--mca {name} and {name.replace('_include', '_exclude')} contradict each other")
        if not value:
            continue
        if name in DEFAULTS:
            translation.defaults[DEFAULTS[name]] = value
        elif name == "btl_tcp_if_exclude":
            translation.defaults["interfaces"] = f"^{value}"
        elif name in ("oob_tcp_if_include", "oob_tcp_if_exclude", "prte_if_include", "prte_if_exclude"):
            translation.options.daemon_interfaces = ("^" * name.endswith("exclude") + value).replace(" ", "").split(",")
        elif name in ("plm_rsh_agent", "plm_ssh_agent", "orte_rsh_agent"):
            translation.defaults["ssh"] = value.partition(" : ")[0]  # the others are fallbacks
        elif name in ("plm_rsh_args", "plm_ssh_args"):
            translation.ssh_arguments = value
        elif name == "mca_base_env_list":
            for setting in filter(None, value.split(parameters.get("mca_base_env_list_delimiter") or ";")):
                translation.export(setting)
        elif name == "rmaps" and value == "seq":
            raise translation.refusal("give each rank's host in a --rankfile", value)
