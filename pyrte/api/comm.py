"""The classes of communicators.

They are in one file because each has methods that return the others. Those methods only convert arguments and wrap
results: the work is done in creation.py, dynamic.py, spawning.py and topologies.py, which know no class of this file.
"""

from __future__ import annotations

from pyrte import _engine as engine
from pyrte import error_classes
from pyrte._engine import UNDEFINED, integer
from pyrte.api import creation, dynamic, spawning, topologies
from pyrte.api.attributes import constant
from pyrte.api.comm_base import CommBase
from pyrte.api.context import CommState
from pyrte.api.group import Group
from pyrte.api.info import INFO_NULL, Info
from pyrte.rank import reporting, runtime

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any, NoReturn, Self

    from pyrte.api.errhandler import Errhandler


class Comm(CommBase):
    """A communicator."""

    @classmethod
    def fromint(cls, arg: int, /) -> Any:
        state = super().fromint(arg)._state
        kinds = (Intercomm, Cartcomm, Graphcomm, Distgraphcomm, Intracomm) if state else ()
        return next((comm for comm in (kind._of(state) for kind in kinds) if comm._suits()), cls._of(state))

    def _alike(self, state: CommState | None) -> Comm:
        """A handle for a part of this communicator: an Intercomm if this is one, and otherwise an Intracomm."""
        return (Intercomm if self._live().inter else Intracomm)._of(state)

    def Dup(self, info: Info | None = None) -> Self:
        copy = creation.duplicate(self._live(), info)
        self._copy_attributes(copy)
        return self._of(copy)

    def Clone(self) -> Self:
        return Comm.Dup(self)

    def Dup_with_info(self, info: Info) -> Self:
        return Comm.Dup(self, info)

    def Idup(self, info: Info | None = None) -> tuple[Self, engine.Request]:
        return Comm.Dup(self, info), engine.completed_request()

    Idup_with_info = Idup

    def Create(self, group: Group) -> Comm:
        return self._alike(creation.subset(self._live(), group._live()))

    def Split(self, color: int = 0, key: int = 0) -> Comm:
        color = integer(color)
        if color < 0 and color != UNDEFINED:
            raise self._live().error(error_classes.ERR_ARG, f"the color is {color}: it must be 0 or more, or UNDEFINED")
        return self._alike(creation.split(self._live(), color, key))

    def Split_type(self, split_type: int, key: int = 0, info: Info = INFO_NULL) -> Comm:
        split_type = integer(split_type)
        return self._alike(creation.split_by_type(self._live(), split_type, key, info))

    def Free(self) -> None:
        state = self._live()
        if state.predefined:
            raise state.error(error_classes.ERR_COMM, f"{state.name} cannot be freed")
        self._delete_attributes()
        state.unregister()
        self._release()
        if state is parent._state:
            parent._state = None

    def Disconnect(self) -> None:
        dynamic.disconnect(self._live())
        Comm.Free(self)

    @classmethod
    def Get_parent(cls) -> Intercomm:
        return parent

    @classmethod
    def Join(cls, fd: int) -> Intercomm:
        return Intercomm._of(dynamic.join(COMM_SELF._live(), integer(fd)))

    def Abort(self, errorcode: int = 0) -> NoReturn:
        errorcode = integer(errorcode)
        runtime.current().fail(errorcode & 255 or 1, f"called Abort({errorcode}) at {reporting.caller()}")
        raise AssertionError("unreachable")


class Intracomm(Comm):
    def _suits(self) -> bool:
        return not self._live().inter

    def Create_group(self, group: Group, tag: int = 0) -> Intracomm:
        return Intracomm._of(creation.subset_by_tag(self._live(), group._live(), integer(tag)))

    @classmethod
    def Create_from_group(
        cls, group: Group, stringtag: str = "org.mpi4py", info: Info = INFO_NULL, errhandler: Errhandler | None = None
    ) -> Intracomm:
        return _from_groups(cls, stringtag, errhandler, group._live())

    def Create_intercomm(self, local_leader: int, peer_comm: Comm, remote_leader: int, tag: int = 0) -> Intercomm:
        return Intercomm._of(
            dynamic.bridge_over(self._live(), local_leader, lambda: peer_comm._live(), remote_leader, tag)
        )

    def Accept(self, port_name: str, info: Info = INFO_NULL, root: int = 0) -> Intercomm:
        return Intercomm._of(dynamic.meet_at_port(self._live(), port_name, root, accepting=True))

    def Connect(self, port_name: str, info: Info = INFO_NULL, root: int = 0) -> Intercomm:
        return Intercomm._of(dynamic.meet_at_port(self._live(), port_name, root, accepting=False))

    def Spawn(
        self, command: str, args: Sequence[str] | None = None, maxprocs: int = 1, info: Info = INFO_NULL, root: int = 0,
        errcodes: list[int] | None = None,
    ) -> Intercomm:  # fmt: skip
        codes: list[list[int]] = []
        children = Intracomm.Spawn_multiple(self, [command], [args], [integer(maxprocs)], [info], root, codes)
        if errcodes is not None:
            errcodes[:] = codes[0]
        return children

    def Spawn_multiple(
        self,
        command: Sequence[str],
        args: Sequence[Sequence[str] | None] | None = None,
        maxprocs: Sequence[int] | int | None = None,
        info: Sequence[Info] | Info = INFO_NULL,
        root: int = 0,
        errcodes: list[list[int]] | None = None,
    ) -> Intercomm:
        state, counts = spawning.spawn(self._live(), root, command, args, maxprocs, info)
        if errcodes is not None:
            errcodes[:] = [[error_classes.SUCCESS] * count for count in counts]
        return Intercomm._of(state)

    def Create_cart(
        self, dims: Sequence[int], periods: Sequence[bool] | None = None, reorder: bool = False
    ) -> Cartcomm:
        return Cartcomm._of(topologies.create_cart(self._live(), dims, periods, bool(reorder)))

    def Create_graph(self, index: Sequence[int], edges: Sequence[int], reorder: bool = False) -> Graphcomm:
        return Graphcomm._of(topologies.create_graph(self._live(), index, edges))

    def Create_dist_graph_adjacent(
        self, sources: Sequence[int], destinations: Sequence[int], sourceweights: Any = None, destweights: Any = None,
        info: Info = INFO_NULL, reorder: bool = False,
    ) -> Distgraphcomm:  # fmt: skip
        return Distgraphcomm._of(
            topologies.create_adjacent(self._live(), sources, destinations, sourceweights, destweights)
        )

    def Create_dist_graph(
        self, sources: Sequence[int], degrees: Sequence[int], destinations: Sequence[int], weights: Any = None,
        info: Info = INFO_NULL, reorder: bool = False,
    ) -> Distgraphcomm:  # fmt: skip
        return Distgraphcomm._of(topologies.create_distributed(self._live(), sources, degrees, destinations, weights))

    def Cart_map(self, dims: Sequence[int], periods: Sequence[bool] | None = None) -> int:
        return topologies.map_to_grid(self._live(), dims, periods)

    def Graph_map(self, index: Sequence[int], edges: Sequence[int]) -> int:
        return self.rank if self.rank < len(topologies.Graph(index, edges).index) else UNDEFINED


class Intercomm(Comm):
    def _suits(self) -> bool:
        return self._live().inter

    @classmethod
    def Create_from_groups(
        cls,
        local_group: Group,
        local_leader: int,
        remote_group: Group,
        remote_leader: int,
        stringtag: str = "org.mpi4py",
        info: Info = INFO_NULL,
        errhandler: Errhandler | None = None,
    ) -> Intercomm:
        integer(local_leader), integer(remote_leader)  # all members know both groups, so nobody has to lead
        return _from_groups(cls, stringtag, errhandler, local_group._live(), remote_group._live())

    def Get_remote_group(self) -> Group:
        return Group._of(self._live().remote)

    def Get_remote_size(self) -> int:
        return self._live().remote.size

    remote_group, remote_size = property(Get_remote_group), property(Get_remote_size)

    def Merge(self, high: bool = False) -> Intracomm:
        return Intracomm._of(creation.merge(self._live(), bool(high)))


class Topocomm(Intracomm, topologies.TopologyQueries):
    def _suits(self) -> bool:
        return isinstance(self._live().topology, self._shape)


class Cartcomm(Topocomm, topologies.CartQueries):
    def Sub(self, remain_dims: Sequence[bool]) -> Cartcomm:
        return Cartcomm._of(topologies.sub_grid(self._live(), remain_dims))


class Graphcomm(Topocomm, topologies.GraphQueries):
    pass


class Distgraphcomm(Topocomm, topologies.DistGraphQueries):
    pass


def _from_groups[C: Comm](kind: type[C], tag: str, errhandler: Errhandler | None, *groups: engine.Members) -> C:
    comm = kind._of(creation.from_groups(COMM_SELF._live(), tag, *groups))
    if comm and errhandler:
        comm.Set_errhandler(errhandler)
    return comm


CommState.handle_class = Comm
COMM_NULL = constant(Comm, "COMM_NULL")
COMM_SELF = constant(Intracomm, "COMM_SELF")
COMM_WORLD = constant(Intracomm, "COMM_WORLD")
parent = Intercomm()
