"""--write-placement"""

from __future__ import annotations

import fnmatch
import os
import subprocess
from pathlib import Path

from pyrte.errors import PyrteError
from pyrte.placement import hostlist, sitefile


def _ask(*command: str) -> list[str]:
    try:
        answer = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=120)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise PyrteError(f"--write-placement needs Slurm's {command[0]}: {error}") from None
    if answer.returncode:
        raise PyrteError(f"`{' '.join(command)}` failed: {answer.stderr.strip()}")
    return answer.stdout.splitlines()


def features_from_sinfo() -> dict[str, list[str]]:
    rows = (line.split() for line in _ask("sinfo", "--all", "-h", "-N", "-o", "%N %f"))
    return {name: [] if features == "(null)" else features.split(",") for name, features in rows}


def features_from_pyslurm() -> dict[str, list[str]] | None:
    try:
        import pyslurm
    except ImportError:
        return None
    try:
        return {name: list(node.active_features) for name, node in pyslurm.Nodes.load().items()}
    except pyslurm.RPCError as error:
        raise PyrteError(f"pyslurm cannot list the nodes: {error}") from None


def _switches() -> dict[str, str]:
    switches: dict[str, str] = {}
    for line in _ask("scontrol", "show", "topology"):
        fields = dict(word.partition("=")[::2] for word in line.split())
        # Slurm's smallest blocks stand for leaf switches, as in the address that it gives a task.
        if leaf := fields.get("SwitchName") if fields.get("Level") == "0" else fields.get("BlockName"):
            for name in hostlist.expand(fields.get("Nodes", ""), "scontrol show topology"):
                switches.setdefault(name, leaf)
    return switches


def write(path: str) -> str:
    """Returns what to print."""
    features, switches = features_from_pyslurm() or features_from_sinfo(), _switches()
    pattern = os.environ.get("PYRTE_CU_PATTERN") or "cu*"
    places: sitefile.Places = {}
    for name, own in features.items():
        found = {
            "switch": switches.get(name),
            "cu": next((one for one in own if fnmatch.fnmatchcase(one, pattern)), None),
        }
        places[name] = {key: value for key, value in found.items() if value}
    text = sitefile.format_places(places)
    if path == "-":
        return text
    target, kept = Path(path), ""
    try:
        if target.is_file() and target.read_bytes() not in (b"", text.encode()):  # it may have been edited by hand
            backup = next(name for number in range(1, 10**6) if not os.path.lexists(name := f"{path}.{number}.bak"))
            Path(backup).write_bytes(target.read_bytes())
            kept = f"; the earlier file is now {backup}"
        target.write_text(text)
    except OSError as error:
        raise PyrteError(f"cannot write {path}: {error.strerror}") from None
    return f"wrote {len(places)} nodes to {path}{kept}\n"
