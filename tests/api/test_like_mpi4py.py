"""pyrte and mpi4py on MPICH get the same odd arguments. What mpi4py accepts must give the same result."""

import fnmatch
import json
import sys

from harness import LOOPBACK_ONLY, PYRTE, ROOT, mpich_for_mpi4py

from pyrte.api.unsupported import MISSING

REFUSED = "refused"
CALLS = ROOT / "tests/api/odd_arguments.py"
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


def outcomes_with(lab, *launcher, env=()):
    path = lab.folder / "outcomes.json"
    lab.start(*LOOPBACK_ONLY, *launcher, CALLS, path, env=env).succeed()
    return json.loads(path.read_text())


def may_differ(call, theirs, ours):
    if call.startswith("signature of ") and ours in (None, "[]"):
        return call.rpartition(".")[2] in UNBUILT
    return theirs == REFUSED and any(fnmatch.fnmatchcase(call, pattern) for pattern in ALSO_ACCEPTED)


def test_odd_arguments_fare_as_on_mpi4py(lab):
    theirs = outcomes_with(lab, "mpiexec.mpich", "-n", 2, sys.executable, env=mpich_for_mpi4py(lab))
    ours = outcomes_with(lab, *PYRTE, "-n", 2)
    assert len(theirs) > 2000 and 100 < list(theirs.values()).count(REFUSED) < 500
    differences = [
        f"{call}: mpi4py gives {outcome}, pyrte {ours.get(call)}"
        for call, outcome in theirs.items()
        if outcome != ours.get(call) and not may_differ(call, outcome, ours.get(call))
    ]
    assert not differences, "\n".join(differences)
