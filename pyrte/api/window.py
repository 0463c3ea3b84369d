"""MPI.Win, for memory that the ranks of a node share."""

from __future__ import annotations

from pyrte import _engine as engine
from pyrte import error_classes
from pyrte._engine import integer
from pyrte.api import constants
from pyrte.api.attributes import Attributed, constant, state_of
from pyrte.api.comm import COMM_SELF, Intracomm
from pyrte.api.errhandler import ERRORS_RETURN, HasErrhandler
from pyrte.api.exchanges import collect, share
from pyrte.api.group import Group
from pyrte.api.info import INFO_NULL, Info
from pyrte.api.unsupported import refusal
from pyrte.rank import runtime

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_POSTED, _COMPLETED = 1, 2
_windows: set[WinState] = set()  # the others use rank 0's memory until Free, whatever becomes of its handle


class WinState(engine.WindowMemory):
    def __init__(
        self, comm: engine.Communicator, locks: engine.buffer, parts: list[tuple[engine.buffer, int]], flavor: int
    ) -> None:
        super().__init__(comm, locks, parts)
        self.flavor = flavor
        self.name, self.reaction = "", ERRORS_RETURN._state
        self.attributes: dict[int, Any] = {}
        self.hints: dict[str, str] = {}
        self.targets: list[int] = []
        self.exposures: list[engine.Request] = []


class Win(engine.WindowHandle, Attributed, HasErrhandler):
    """Ranks load and store directly; the synchronisation calls order what they see."""

    def _live(self) -> WinState:
        return state_of(self, error_classes.ERR_WIN)  # type: ignore[no-any-return]

    @classmethod
    def Allocate_shared(cls, size: int, disp_unit: int = 1, info: Info = INFO_NULL, comm: Intracomm = COMM_SELF) -> Win:
        parent, rank = comm._live(), runtime.current()
        state = parent.child(parent.next_id(), parent.local)
        shapes = collect(state.bare(), (integer(size), integer(disp_unit), rank.node["node"]))
        if len({node for _, _, node in shapes}) > 1 or parent.inter:
            raise parent.error(
                error_classes.ERR_RMA_SHARED, "the ranks are not on one node: use Split_type(COMM_TYPE_SHARED)"
            )
        if any(size < 0 or unit < 1 for size, unit, _ in shapes):
            raise parent.error(error_classes.ERR_SIZE, "a rank gave a negative size or a unit below 1")
        locks = -(-8 * len(shapes) // 4096) * 4096
        total = locks + sum(size for size, _, _ in shapes)
        memory = None
        offset: int | str = 0  # or why there is none
        if state.rank == 0:
            try:
                if rank.no_shared_memory and len(shapes) > 1:
                    raise OSError(rank.no_shared_memory)
                memory, offset = engine.allocate_shared(total) or (engine.buffer.allocate(total, True), 0)
            except (OSError, MemoryError) as error:
                offset = f"cannot allocate {total} bytes: {error}"
        offset = share(state.bare(), offset, 0)
        if isinstance(offset, str):
            raise parent.error(error_classes.ERR_NO_MEM, offset)
        memory = memory or engine.map_block(state.local.jobs[state.local.names[0] >> 32], offset, total)
        parts, start = [], locks
        for size, unit, _ in shapes:
            parts.append((memory[start : start + size], unit))
            start += size
        window = WinState(state.bare(), memory[:locks], parts, constants.WIN_FLAVOR_SHARED)
        _windows.add(window)
        return cls._of(window)

    @classmethod
    def Create(cls, memory: Any, disp_unit: int = 1, info: Info = INFO_NULL, comm: Intracomm = COMM_SELF) -> Win:
        """Other ranks cannot map private memory, so this works for a group of one alone."""
        if comm.size > 1:
            refusal("Win.Create", "one-sided communication beyond shared windows")()
        disp_unit = integer(disp_unit)
        own = engine.buffer() if memory is None else engine.buffer.frombuffer(memory)
        state = comm._live().child(comm._live().next_id(), comm._live().local)
        return cls._of(
            WinState(state.bare(), engine.buffer.allocate(8, True), [(own, disp_unit)], constants.WIN_FLAVOR_CREATE)
        )

    def Shared_query(self, rank: int) -> tuple[engine.buffer, int]:
        parts, rank = self._live().parts, integer(rank)
        if rank == engine.PROC_NULL:
            rank = next((rank for rank, (memory, _) in enumerate(parts) if len(memory)), 0)
        memory, unit = parts[self._live().checked(rank)]
        return memory[:], unit

    def tomemory(self) -> engine.buffer:
        return self.Shared_query(self.group_rank)[0]

    def __buffer__(self, flags: int) -> memoryview:
        return self.tomemory().cast("B")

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
        return Group._of(self._live().comm._state.local)

    def Get_info(self) -> Info:
        return Info.Create(self._live().hints)

    def Set_info(self, info: Info) -> None:
        self._live().hints.update(info.items())

    group, info = property(Get_group), property(Get_info, Set_info)
    group_rank = property(lambda self: self._live().comm.rank)
    group_size = property(lambda self: self._live().comm.size)
    attrs = property(
        lambda self: tuple(map(self.Get_attr, (constants.WIN_BASE, constants.WIN_SIZE, constants.WIN_DISP_UNIT)))
    )
    flavor = property(lambda self: self.Get_attr(constants.WIN_CREATE_FLAVOR))
    model = property(lambda self: self.Get_attr(constants.WIN_MODEL))

    def Free(self) -> None:
        self.Fence()
        self._delete_attributes()
        self._live().comm._state.unregister()
        _windows.discard(self._live())
        self._release()

    Flush_all = Flush_local_all = engine.WindowHandle.Sync
    Flush_local = engine.WindowHandle.Flush

    def Lock_all(self, assertion: int = 0) -> None:
        for rank in range(self.group_size):
            self.Lock(rank, constants.LOCK_SHARED, assertion)

    def Unlock_all(self) -> None:
        for rank in range(self.group_size):
            self.Unlock(rank)

    def Post(self, group: Group, assertion: int = 0) -> None:
        state = self._live()
        for rank in group.Translate_ranks(None, self.Get_group()):
            state.exposures += [state.comm.Isend(b"", rank, _POSTED), state.comm.Irecv(bytearray(), rank, _COMPLETED)]

    def Start(self, group: Group, assertion: int = 0) -> None:
        state = self._live()
        state.targets = group.Translate_ranks(None, self.Get_group())
        for rank in state.targets:
            state.comm.Recv(bytearray(), rank, _POSTED)

    def Complete(self) -> None:
        state = self._live()
        while state.targets:
            state.comm.Send(b"", state.targets.pop(), _COMPLETED)

    def Wait(self) -> bool:
        exposures, self._live().exposures = self._live().exposures, []
        return engine.Request.Waitall(exposures)

    def Test(self) -> bool:
        return engine.Request.Testall(self._live().exposures) and self.Wait()


WIN_NULL = constant(Win, "WIN_NULL")
