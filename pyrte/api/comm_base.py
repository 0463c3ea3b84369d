"""What a communicator says of itself and keeps for the program: groups, name, info, attributes and error handler."""

from __future__ import annotations

from pyrte import _engine as engine
from pyrte import error_classes
from pyrte._engine import UNDEFINED, integer
from pyrte.api import constants
from pyrte.api.attributes import Attributed, state_of
from pyrte.api.errhandler import HasErrhandler, last_used_code
from pyrte.api.group import Group, compare
from pyrte.api.info import Info
from pyrte.rank import runtime

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from pyrte.api.context import CommState


class HasBuffer:
    """The methods of a handle whose state has `attached`."""

    __slots__ = ()
    _live: Callable[[], Any]

    def Attach_buffer(self, buf: Any) -> None:
        """Buffered sends need no buffer of the program's: this one is only kept for Detach_buffer."""
        self._live().attached = buf if buf is None or buf is engine.BUFFER_AUTOMATIC else engine.buffer.frombuffer(buf)

    def Detach_buffer(self) -> Any:
        buf, self._live().attached = self._live().attached, None
        return buf.obj if isinstance(buf, engine.buffer) else buf

    def Flush_buffer(self) -> None:
        self._live()

    def Iflush_buffer(self) -> engine.Request:
        return engine.completed_request()


class CommBase(engine.Communicator, Attributed, HasBuffer, HasErrhandler):
    """Messages and collectives are inherited from the engine."""

    # A ready send is a standard one, and the probes are alike for buffers and objects.
    Rsend, Irsend, Rsend_init = engine.PointToPoint.Send, engine.PointToPoint.Isend, engine.PointToPoint.Send_init
    probe, iprobe, barrier = engine.PointToPoint.Probe, engine.PointToPoint.Iprobe, engine.Communicator.Barrier
    mprobe, improbe = engine.PointToPoint.Mprobe, engine.PointToPoint.Improbe

    def _live(self) -> CommState:
        return state_of(self, error_classes.ERR_COMM)  # type: ignore[no-any-return]

    def Get_group(self) -> Group:
        return Group._of(self._live().local)

    def Is_inter(self) -> bool:
        return self._live().inter

    def Is_intra(self) -> bool:
        return not self._live().inter

    def Is_revoked(self) -> bool:
        return not self._live()

    def Get_topology(self) -> int:
        topology = self._live().topology
        if isinstance(topology, engine.Grid):
            return constants.CART
        return UNDEFINED if topology is None else int(topology.kind)

    def Get_info(self) -> Info:
        return Info.Create(self._live().hints)

    def Set_info(self, info: Info) -> None:
        self._live().hints.update(info.items())

    group, info, topology = property(Get_group), property(Get_info, Set_info), property(Get_topology)
    is_inter, is_intra = property(Is_inter), property(Is_intra)
    is_topo = property(lambda self: self.Get_topology() != UNDEFINED)

    def Get_attr(self, keyval: int) -> Any:
        rank, keyval = runtime.current(), integer(keyval)
        predefined = {
            constants.TAG_UB: 2**31 - 1,
            constants.IO: engine.ANY_SOURCE,
            constants.WTIME_IS_GLOBAL: int(len(rank.map.nodes) == 1),
            constants.UNIVERSE_SIZE: rank.universe,
            constants.APPNUM: rank.appnum,
        }
        if keyval == constants.LASTUSEDCODE:
            return last_used_code()
        return predefined[keyval] if keyval in predefined and self._live() else super().Get_attr(keyval)

    def Compare(self, comm: CommBase) -> int:
        first, second = self._live(), comm._live()
        if first is second or first.inter != second.inter:
            return constants.IDENT if first is second else constants.UNEQUAL
        return max(compare(first.local, second.local), compare(first.remote, second.remote), constants.CONGRUENT)
