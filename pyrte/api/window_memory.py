"""The state of a window: where its memory comes from, and how this rank maps that of its neighbours."""

from __future__ import annotations

import itertools

from pyrte import _engine as engine
from pyrte import error_classes
from pyrte.api import constants
from pyrte.api.context import CommState
from pyrte.api.exchanges import collect, share
from pyrte.rank import runtime

CONTROL = engine.WINDOW_CONTROL_SIZE
LARGEST = 1 << 47  # no address space has room for more
NO_MEMORY, BAD_SIZE, BAD_UNIT = 0, -1, -2  # what a rank that has no part gives as its unit
_FAILURES = {
    NO_MEMORY: (error_classes.ERR_NO_MEM, "cannot allocate its part of the window"),
    BAD_SIZE: (error_classes.ERR_SIZE, "gave a negative size"),
    BAD_UNIT: (error_classes.ERR_DISP, "gave a displacement unit below 1"),
}


def _control_offset(size: int) -> int:
    """The lock follows the part, which so starts on a page: large copies are a tenth quicker that way."""
    return -(-max(size, 0) // CONTROL) * CONTROL


def _allocate(size: int, mappable: bool) -> tuple[engine.buffer, int] | None:
    """Zeroed memory, and its offset for the neighbours or 0."""
    try:
        if size >= LARGEST:
            return None
        return (engine.allocate_shared(size) if mappable else None) or (engine.buffer.allocate(size, True), 0)
    except OSError, MemoryError:
        return None


class WinState(CommState, engine.Window):
    """It is a communicator's state too: that carries the window's own messages, name, attributes and error handler."""

    def __init__(self, parent: CommState, flavor: int) -> None:
        if parent.inter:
            raise parent.error(error_classes.ERR_COMM, "a window needs an intracommunicator")
        super().__init__(parent.next_id(), parent.local)
        self.flavor, self.shared, self._hierarchy = flavor, flavor == constants.WIN_FLAVOR_SHARED, parent._hierarchy
        self.own = engine.buffer()
        self.targets: list[int] | None = None  # between Start and Complete
        self.exposures: list[engine.Request] | None = None  # between Post and Wait
        self._block = engine.buffer()  # of a shared window: all the locks, and then all the parts
        self._starts: list[int] = []

    def expose(self, parent: CommState, memory: engine.buffer | None, size: int, unit: int) -> None:
        """Collective. Each rank has a block of its own: its lock, and the `size` bytes that Allocate asks for."""
        rank, allocates = runtime.current(), self.flavor == constants.WIN_FLAVOR_ALLOCATE
        found = _allocate(_control_offset(size) + CONTROL, self.local.size > 1 and "sm" in rank.options.transports)
        block, offset = found or (engine.buffer.allocate(CONTROL, True), 0)
        unit = BAD_SIZE if size < 0 else BAD_UNIT if unit < 1 else NO_MEMORY if found is None else unit
        node = engine.context_id(rank.map.jobid, rank.map.index_of(rank.vpid)) >> 2
        part = block[: max(size, 0)] if allocates else memory
        self._open(parent, block[-CONTROL:], part, unit, offset, node, allocates)

    def share(self, parent: CommState, size: int, unit: int) -> None:
        """Collective. The parts lie in a row, in one block of the first rank's."""
        rank = runtime.current()
        sizes, nodes = zip(*collect(self.bare(), (max(size, 0), rank.node["node"])), strict=True)
        if len(set(nodes)) > 1:
            raise parent.error(
                error_classes.ERR_RMA_SHARED, "the ranks are not on one node: use Split_type(COMM_TYPE_SHARED)"
            )
        self._starts = list(itertools.accumulate(sizes, initial=-(-CONTROL * len(sizes) // 4096) * 4096))
        found = _allocate(self._starts[-1], len(sizes) > 1) if self.rank == 0 else None
        offset = share(self.bare(), None if found is None else found[1], 0)
        if offset is None or (len(sizes) > 1 and not offset):
            why = f": {rank.no_shared_memory}" if rank.no_shared_memory else ""
            raise parent.error(error_classes.ERR_NO_MEM, f"cannot allocate {self._starts[-1]} shared bytes{why}")
        self._block = found[0] if found else self._map(0, offset, self._starts[-1])
        unit = BAD_SIZE if size < 0 else BAD_UNIT if unit < 1 else unit
        self._open(parent, *self._shared_part(self.rank), unit, offset, 0, True)

    def _open(
        self,
        parent: CommState,
        control: engine.buffer,
        memory: engine.buffer | None,
        unit: int,
        offset: int,
        node: int,
        mapped: bool,
    ) -> None:
        self.own = self.own if memory is None else memory
        failed = engine.open_window(self, control, memory, unit, offset, node, mapped)
        if failed is not None:
            code, what = _FAILURES[self.describe_part(failed)[1]]
            raise parent.error(code, f"rank {failed} {what}")
        self.register()

    def _map(self, rank: int, offset: int, size: int) -> engine.buffer:
        try:
            return engine.map_block(self.local.jobs[self.local.names[rank] >> 32], offset, size)
        except OSError as error:
            raise self.error(error_classes.ERR_NO_MEM, f"cannot map rank {rank}'s window: {error.strerror}") from None

    def _shared_part(self, rank: int) -> tuple[engine.buffer, engine.buffer]:
        return self._block[CONTROL * rank :], self._block[self._starts[rank] : self._starts[rank + 1]]

    def reach(self, rank: int) -> tuple[engine.buffer | None, engine.buffer | None]:
        """Another rank's lock and memory, as far as this one can map them."""
        size, _, offset = self.describe_part(rank)
        if self.shared:
            return self._shared_part(rank)
        if not offset:
            return None, None
        if self.flavor != constants.WIN_FLAVOR_ALLOCATE:
            return self._map(rank, offset, CONTROL), None
        block = self._map(rank, offset, _control_offset(size) + CONTROL)
        return block[-CONTROL:], block[:size]
