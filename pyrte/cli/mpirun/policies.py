"""Other spellings of the values of --map-by, --rank-by and --bind-to."""

from __future__ import annotations

from pyrte.cli.mpirun.translation import Translation
from pyrte.locality import level_named

LEVELS = {
    "board": "machine",
    "l1dcache": "l1",
    **{f"l{number}{kind}cache": f"l{number}" for number in (2, 3) for kind in "du"},
    "l1ucache": "l1",
}
DEVICES = ("pci", "gpu", "ib", "en", "eth", "hfi", "hsn", "dist")
USE_A_RANKFILE = "give each rank's host and cores in a --rankfile"


def respell(translation: Translation) -> None:
    """What is not recognised stays as it is, for Policy to complain of."""
    options = translation.options
    if options.map_by:
        translation.source = "--map-by"
        options.map_by = _mapping(translation, options.map_by)
    if options.bind_to:
        translation.source = "--bind-to"
        options.bind_to = _binding(translation, options.bind_to)
    if options.rank_by:
        translation.source = "--rank-by"
        options.rank_by = _ranking(translation, options.rank_by)
    if translation.width:
        options.map_by = f"{options.map_by or 'slot'}:PE={translation.width}"
        if options.bind_to == "package" and options.map_by.startswith("ppr:"):  # as -npersocket left it
            options.bind_to = "core"


def _level(translation: Translation, text: str) -> str:
    name = text.lower().partition(":")[0]
    if name in ("user", "seq", "sequential"):
        raise translation.refusal(USE_A_RANKFILE, text)
    if name.rstrip("0123456789") in DEVICES:
        raise translation.refusal(f"pyrte does not place ranks by devices; {USE_A_RANKFILE}", text)
    return LEVELS.get(name, name)


def _mapping(translation: Translation, text: str) -> str:
    options, level, kept = translation.options, _level(translation, text), []
    modifiers = text.split(":")[1:]
    if text == options.bind_to and modifiers and modifiers[0].isdecimal():  # Hydra's default, spelled out
        return level
    if level.startswith("pe-list="):
        level, modifiers = "slot", [level, *modifiers]
    if level == "ppr":
        level, modifiers = ":".join([level, *modifiers[:2]]), modifiers[2:]
    for modifier in modifiers:
        name, _, value = modifier.partition("=")
        name = name.lower()
        if name == "pe-list":
            translation.set_cores(value)
        elif name == "file" and level == "rankfile":
            options.rankfile, level = value, "slot"
        elif name == "nolocal":
            options.skip_this_host = True
        elif name in ("display", "displayalloc"):
            options.report_bindings = True
        elif name == "ordered" or (name.isdecimal() and name != "1"):
            raise translation.refusal(USE_A_RANKFILE, text)
        elif name != "1":
            kept.append(modifier)
    return ":".join([level, *kept])


def _binding(translation: Translation, text: str) -> str:
    level = _level(translation, text)
    modifiers = set(",".join(text.lower().split(":")[1:]).split(",")) - {"", "if-supported", "no-overload"}
    if "report" in modifiers:
        modifiers.remove("report")
        translation.options.report_bindings = True
    if level == "cpu-list":
        cores = [int(core) for core in (translation.options.cores or "").replace("-", ",").split(",") if core]
        if cores != sorted(cores):
            raise translation.refusal(f"with cores that are not in rising order, {USE_A_RANKFILE}", text)
        return "core" if "ordered" in modifiers else "none"
    if level == "rr":
        return "hwthread:overload-allowed"
    if count := next((word for word in modifiers if word.isdecimal()), None):  # Hydra's, which also shares cores
        if level in ("core", "hwthread"):
            translation.width = translation.count(count)
        elif count != "1":
            raise translation.refusal("a rank is bound to several cores, or to one of any larger object", text)
        modifiers = modifiers - {count} | {"overload-allowed"}
    return ":".join([level, *sorted(modifiers)])


def _ranking(translation: Translation, text: str) -> str:
    """Open MPI 4 ranks by a level, where Open MPI 5 ranks by the objects that the ranks were mapped to."""
    name, _, modifier = text.lower().partition(":")
    level = level_named(name)
    if level is None or name == "node":
        return text
    if name in ("core", "hwthread") and modifier != "span":
        return "fill"
    if level != level_named((translation.options.map_by or "").partition(":")[0]):
        raise translation.refusal(f"pyrte ranks by the level that it maps by; add --map-by {name}", text)
    return modifier or "slot"
