"""Prints the table in mpi4py.md from the code: python docs/supported.py"""

from pyrte import MPI
from pyrte.api.unsupported import MISSING

CLASSES = "Comm Intracomm Intercomm Cartcomm Graphcomm Distgraphcomm Request Prequest Message Status Datatype Op Group"
CLASSES += " Info Errhandler Win"
missing = {(owner, name) for owners in MISSING.values() for owner, names in owners.items() for name in names}


def calls(owner):
    """The calls that a class adds to its base, or the module's functions."""
    holder = getattr(MPI, owner) if owner else MPI
    inherited = dir(holder.__base__) if owner.endswith("comm") or owner == "Prequest" else ()
    found = (name for name in dir(holder) if name[0] != "_" and name not in inherited and (owner, name) not in missing)
    return [
        name
        for name in found
        if type(getattr(holder, name)).__name__.endswith(("function", "method", "method_descriptor"))
    ]


print("| Of | Supported |\n|---|---|")
for owner in (*CLASSES.split(), ""):
    print(f"| `{owner or 'MPI'}` | {', '.join(calls(owner))} |")
print("\n| Not built | Calls |\n|---|---|")
for what, owners in MISSING.items():
    names = (f"{owner}.{name}".lstrip(".") for owner, own in owners.items() for name in own)
    print(f"| {what} | {', '.join(names)} |")
