"""MPI.Win"""

from __future__ import annotations

from pyrte import _engine as engine
from pyrte import error_classes
from pyrte._engine import integer
from pyrte.api import constants
from pyrte.api.attributes import Attributed, constant, state_of
from pyrte.api.comm import COMM_SELF, Intracomm
from pyrte.api.errhandler import HasErrhandler
from pyrte.api.group import Group
from pyrte.api.info import INFO_NULL, Info
from pyrte.api.window_memory import WinState

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_POSTED, _COMPLETED = 1, 2  # tags


class Win(engine.WindowHandle, Attributed, HasErrhandler):
    """Memory that other ranks read and write. The accesses, fences and locks are inherited from the engine."""

    def _live(self) -> WinState:
        return state_of(self, error_classes.ERR_WIN)  # type: ignore[no-any-return]

    @classmethod
    def _make(cls, flavor: int, memory: engine.buffer | None, size: int, unit: int, info: Info, comm: Intracomm) -> Win:
        size, unit, hints = integer(size), integer(unit), dict(info or ())
        state = WinState(comm._live(), flavor)
        state.hints = hints
        if state.shared:
            state.share(comm._live(), size, unit)
        else:
            state.expose(comm._live(), memory, size, unit)
        return cls._of(state)

    @classmethod
    def Create(cls, memory: Any, disp_unit: int = 1, info: Info = INFO_NULL, comm: Intracomm = COMM_SELF) -> Win:
        own = engine.buffer() if memory is None or memory is engine.BOTTOM else engine.buffer.frombuffer(memory)
        return cls._make(constants.WIN_FLAVOR_CREATE, own, 0, disp_unit, info, comm)

    @classmethod
    def Allocate(cls, size: int, disp_unit: int = 1, info: Info = INFO_NULL, comm: Intracomm = COMM_SELF) -> Win:
        return cls._make(constants.WIN_FLAVOR_ALLOCATE, None, size, disp_unit, info, comm)

    @classmethod
    def Allocate_shared(cls, size: int, disp_unit: int = 1, info: Info = INFO_NULL, comm: Intracomm = COMM_SELF) -> Win:
        return cls._make(constants.WIN_FLAVOR_SHARED, None, size, disp_unit, info, comm)

    @classmethod
    def Create_dynamic(cls, info: Info = INFO_NULL, comm: Intracomm = COMM_SELF) -> Win:
        return cls._make(constants.WIN_FLAVOR_DYNAMIC, None, 0, 1, info, comm)

    def _dynamic(self) -> WinState:
        if self._live().flavor != constants.WIN_FLAVOR_DYNAMIC:
            raise self._live().error(error_classes.ERR_RMA_FLAVOR, "only a dynamic window has memory attached to it")
        return self._live()

    def Attach(self, memory: Any) -> None:
        self._dynamic().attach(memory)

    def Detach(self, memory: Any) -> None:
        self._dynamic().detach(memory)

    def Shared_query(self, rank: int) -> tuple[engine.buffer, int]:
        """The memory is empty where this rank cannot load and store."""
        state, rank = self._live(), integer(rank)
        if rank == engine.PROC_NULL:
            rank = next((rank for rank in range(state.local.size) if state.describe_part(rank)[0]), 0)
        memory = state.own if rank == state.rank else state.reach(rank)[1]
        return engine.buffer() if memory is None else memory[:], state.describe_part(rank)[1]

    def tomemory(self) -> engine.buffer:
        return self.Shared_query(self.group_rank)[0]

    def Get_attr(self, keyval: int) -> Any:
        keyval = integer(keyval)
        memory, unit = self.Shared_query(self.group_rank)
        predefined = {
            constants.WIN_BASE: memory.address,
            constants.WIN_SIZE: len(memory),
            constants.WIN_DISP_UNIT: unit,
            constants.WIN_CREATE_FLAVOR: self._live().flavor,
            constants.WIN_MODEL: constants.WIN_UNIFIED,
        }
        return predefined[keyval] if keyval in predefined else super().Get_attr(keyval)

    def Get_group(self) -> Group:
        return Group._of(self._live().local)

    def Get_info(self) -> Info:
        return Info.Create(self._live().hints)

    def Set_info(self, info: Info) -> None:
        self._live().hints.update(info.items())

    group, info = property(Get_group), property(Get_info, Set_info)
    group_rank = property(lambda self: self._live().rank)
    group_size = property(lambda self: self._live().local.size)
    attrs = property(
        lambda self: tuple(map(self.Get_attr, (constants.WIN_BASE, constants.WIN_SIZE, constants.WIN_DISP_UNIT)))
    )
    flavor = property(lambda self: self.Get_attr(constants.WIN_CREATE_FLAVOR))
    model = property(lambda self: self.Get_attr(constants.WIN_MODEL))

    def Free(self) -> None:
        state = self._live()
        engine.WindowHandle.Fence(self)
        self._delete_attributes()
        state.close()
        state.unregister()
        self._release()

    def _ranks_of(self, group: Group) -> list[int]:
        ranks = group.Translate_ranks(None, self.Get_group())
        if engine.UNDEFINED in ranks:
            raise self._live().error(error_classes.ERR_GROUP, "the group has a member that the window does not")
        return ranks

    def _out_of_turn(self, text: str) -> Exception:
        return self._live().error(error_classes.ERR_RMA_SYNC, text)

    def Post(self, group: Group, assertion: int = 0) -> None:
        state, ranks = self._live(), self._ranks_of(group)
        if state.exposures is not None:
            raise self._out_of_turn("Post needs a Wait before it can be called again")
        comm = state.bare()
        state.exposures = [comm.Irecv(None, rank, _COMPLETED) for rank in ranks]
        state.exposures += [comm.Isend(None, rank, _POSTED) for rank in ranks]

    def Start(self, group: Group, assertion: int = 0) -> None:
        state, ranks = self._live(), self._ranks_of(group)
        if state.targets is not None:
            raise self._out_of_turn("Start needs a Complete before it can be called again")
        for rank in ranks:
            state.bare().Recv(None, rank, _POSTED)
        state.targets = ranks
        self._allow_access(ranks, True)

    def Complete(self) -> None:
        state = self._live()
        ranks, state.targets = state.targets, None
        if ranks is None:
            raise self._out_of_turn("Complete needs a Start before it")
        self._allow_access(ranks, False)
        try:
            engine.WindowHandle.Flush_all(self)
        finally:
            for rank in ranks:
                state.bare().Send(None, rank, _COMPLETED)

    def _end_exposure(self, wait: bool) -> bool:
        state = self._live()
        if state.exposures is None:
            raise self._out_of_turn("Wait and Test need a Post before them")
        done = (engine.Request.Waitall if wait else engine.Request.Testall)(state.exposures)
        if done:
            state.exposures = None
        return done

    def Wait(self) -> bool:
        return self._end_exposure(True)

    def Test(self) -> bool:
        return self._end_exposure(False)


WinState.handle_class = Win
WIN_NULL = constant(Win, "WIN_NULL")
