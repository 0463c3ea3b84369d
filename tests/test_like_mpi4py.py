"""pyrte and mpi4py on MPICH get the same odd arguments. What mpi4py accepts must give the same result."""

import fnmatch
import importlib.util
import json
import subprocess
import sys

from harness import ROOT, require, require_programs

from pyrte.api.unsupported import MISSING

REFUSED = "refused"
CALLS = ROOT / "tests/odd_arguments.py"
LOOPBACK_ONLY = ["unshare", "--net", "--map-root-user", "sh", "-ec", 'ip link set lo up; exec "$@"', "sh"]
# mpi4py refuses these, and pyrte does what they can only mean.
ALSO_ACCEPTED = [
    "*.periods with *",  # flags may be anything that is true or false
    "*.Sub(* with floats",
    "*.Allgatherv(* with floats",
    "*.Reduce_scatter(* with floats",
    "* with FILE_NULL",
]
# What is not built takes any arguments, or is not there at all.
UNBUILT = {name for owners in MISSING.values() for names in owners.values() for name in names}
UNBUILT |= {"Pready", "Pready_range", "Pready_list", "Parrived"}


def outcomes_with(lab, *launcher, env=()):
    path = lab.folder / "outcomes.json"
    lab.start(*LOOPBACK_ONLY, *launcher, CALLS, path, env=env).succeed()
    return json.loads(path.read_text())


def outcomes_on_mpich(lab):
    require(importlib.util.find_spec("mpi4py"), "needs mpi4py")
    require_programs("mpicc.mpich", "mpiexec.mpich")
    # mpi4py's wheels look for MPICH's library under the name that it has everywhere but on Debian.
    library = subprocess.check_output(["mpicc.mpich", "-print-file-name=libmpich.so"], text=True).strip()
    (lab.folder / "libmpi.so.12").symlink_to(library)
    env = {"LD_LIBRARY_PATH": str(lab.folder), "MPI4PY_MPIABI": "mpich"}
    return outcomes_with(lab, "mpiexec.mpich", "-n", 2, sys.executable, env=env)


def may_differ(call, theirs, ours):
    if call.startswith("signature of ") and ours in (None, "[]"):
        owner, _, name = call.removeprefix("signature of ").partition(".")
        return owner in ("File", "Session") or name in UNBUILT
    return theirs == REFUSED and any(fnmatch.fnmatchcase(call, pattern) for pattern in ALSO_ACCEPTED)


def test_odd_arguments_fare_as_on_mpi4py(lab):
    theirs, ours = outcomes_on_mpich(lab), outcomes_with(lab, sys.executable, "-m", "pyrte", "-n", 2)
    assert len(theirs) > 2000 and 100 < list(theirs.values()).count(REFUSED) < 500
    differences = [
        f"{call}: mpi4py gives {outcome}, pyrte {ours.get(call)}"
        for call, outcome in theirs.items()
        if outcome != ours.get(call) and not may_differ(call, outcome, ours.get(call))
    ]
    assert not differences, "\n".join(differences)
