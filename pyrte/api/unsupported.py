"""The calls of mpi4py that are not built. Each raises NotImplementedError with its name."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, NoReturn

C_HANDLES = "a handle for a C or Fortran MPI library, which cannot talk to pyrte's ranks"

# what it is -> class ("" for the module) -> names
MISSING: dict[str, dict[str, list[str]]] = {
    "fault tolerance (ULFM)": {"Comm": "Revoke Get_failed Ack_failed Agree Iagree Shrink Ishrink".split()},
    C_HANDLES: {"": ["_addressof", "_handleof", "_sizeof"]},
}


def refusal(name: str, what: str) -> Callable[..., NoReturn]:
    def refuse(*_args: object, **_kwargs: object) -> NoReturn:
        raise NotImplementedError(f"pyrte does not have MPI.{name}: it is {what}")

    refuse.__name__ = refuse.__qualname__ = name.rpartition(".")[2]
    return refuse


def install(namespace: dict[str, Any]) -> None:
    for what, owners in MISSING.items():
        for owner, names in owners.items():
            for name in names:
                if owner:
                    setattr(namespace[owner], name, staticmethod(refusal(f"{owner}.{name}", what)))
                else:
                    namespace[name] = refusal(name, what)
