"""MPI.Session. A process joins its job when it imports MPI, so a session only names the sets of processes."""

from __future__ import annotations

from pyrte import _engine as engine
from pyrte import error_classes
from pyrte.api.arguments import text
from pyrte.api.attributes import constant, state_of
from pyrte.api.comm import COMM_SELF, COMM_WORLD
from pyrte.api.comm_base import HasBuffer
from pyrte.api.errhandler import ERRORS_RETURN, Errhandler, HasErrhandler, Reaction
from pyrte.api.group import Group
from pyrte.api.info import INFO_NULL, Info
from pyrte.errors import MPIError

_PROCESS_SETS = {"mpi://WORLD": COMM_WORLD, "mpi://SELF": COMM_SELF}


class SessionState:
    attached = None

    def __init__(self, reaction: Reaction, hints: dict[str, str]) -> None:
        self.reaction, self.hints = reaction, hints


class Session(engine.Handle, HasBuffer, HasErrhandler):
    _kind = "Session"

    def _live(self) -> SessionState:
        return state_of(self, error_classes.ERR_SESSION)  # type: ignore[no-any-return]

    def _error(self, what: str) -> MPIError:
        error = MPIError(error_classes.ERR_ARG, f"{what}: there are {' and '.join(_PROCESS_SETS)}")
        self._live().reaction.react(self, error)
        return error

    @classmethod
    def Init(cls, info: Info = INFO_NULL, errhandler: Errhandler | None = None) -> Session:
        hints = dict(info or ()) | {"thread_level": "MPI_THREAD_MULTIPLE"}
        return cls._of(SessionState((errhandler or ERRORS_RETURN)._state, hints))

    def Finalize(self) -> None:
        self._live()
        self._release()

    def free(self) -> None:
        self._release()

    def Get_info(self) -> Info:
        return Info.Create(self._live().hints)

    def Get_num_psets(self, info: Info = INFO_NULL) -> int:
        self._live()
        return len(_PROCESS_SETS)

    def Get_nth_pset(self, n: int, info: Info = INFO_NULL) -> str:
        if not 0 <= engine.integer(n) < self.Get_num_psets():
            raise self._error(f"there is no process set number {n}")
        return list(_PROCESS_SETS)[engine.integer(n)]

    def Get_pset_info(self, pset_name: str) -> Info:
        return Info.Create({"mpi_size": str(self.Create_group(pset_name).size)})

    def Create_group(self, pset_name: str) -> Group:
        self._live()
        for name, comm in _PROCESS_SETS.items():
            if name.lower() == text(pset_name).lower():
                return comm.Get_group()
        raise self._error(f"there is no process set {pset_name!r}")


SESSION_NULL = constant(Session, "SESSION_NULL")
