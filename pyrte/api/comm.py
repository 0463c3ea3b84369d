"""MPI.Comm, Intracomm and Intercomm. Messages and collectives are inherited from the engine."""

from __future__ import annotations

from pyrte import _engine as engine
from pyrte import error_classes
from pyrte._engine import UNDEFINED, Members, context_id, integer, integers
from pyrte.api import constants, dynamic
from pyrte.api.arguments import text
from pyrte.api.attributes import Attributed, constant, state_of
from pyrte.api.context import CommState, agree_on_id, collect
from pyrte.api.errhandler import Errhandler, Guarded, last_used_code
from pyrte.api.group import Group, compare
from pyrte.api.info import INFO_NULL, Info
from pyrte.locality import Locality, level_named
from pyrte.rank import peers, reporting, runtime

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any, NoReturn, TypeVar

    from pyrte.api.topologies import Cartcomm, Distgraphcomm, Graphcomm

    C = TypeVar("C", bound="Comm")

_HARDWARE = (Locality.CU, Locality.SWITCH, *(level for level in Locality if level >= Locality.NODE))


class Comm(engine.Communicator, Attributed, Guarded):
    """A communicator."""

    # A ready send is a standard one, and the probes are alike for buffers and objects.
    Rsend, Irsend, Rsend_init = engine.Endpoint.Send, engine.Endpoint.Isend, engine.Endpoint.Send_init
    probe, iprobe, barrier = engine.Endpoint.Probe, engine.Endpoint.Iprobe, engine.Communicator.Barrier
    mprobe, improbe = engine.Endpoint.Mprobe, engine.Endpoint.Improbe

    def _live(self) -> CommState:
        return state_of(self, error_classes.ERR_COMM)  # type: ignore[no-any-return]

    @classmethod
    def fromint(cls, arg: int, /) -> Any:
        from pyrte.api.topologies import Cartcomm, Distgraphcomm, Graphcomm

        state = super().fromint(arg)._state
        kinds = (Intercomm, Cartcomm, Graphcomm, Distgraphcomm, Intracomm) if state else ()
        return next((comm for comm in (kind._of(state) for kind in kinds) if comm._suits()), cls._of(state))

    def Get_group(self) -> Group:
        return Group._of(self._live().local)

    def Is_inter(self) -> bool:
        return self._live().inter

    def Is_intra(self) -> bool:
        return not self._live().inter

    def Is_revoked(self) -> bool:
        return not self._live()

    def Get_topology(self) -> int:
        from pyrte.api.topologies import KINDS

        return KINDS.get(type(self._live().topology), UNDEFINED)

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

    def Compare(self, comm: Comm) -> int:
        first, second = self._live(), comm._live()
        if first is second or first.inter != second.inter:
            return constants.IDENT if first is second else constants.UNEQUAL
        return max(compare(first.local, second.local), compare(first.remote, second.remote), constants.CONGRUENT)

    def Dup(self: C, info: Info | None = None) -> C:
        state = self._live()
        copy = state.child(state.next_id(), state.local, state.remote if state.inter else None)
        copy.topology, copy.hints = state.topology, dict(info or ())
        self._copy_attributes(copy)
        return self._of(copy)

    def Clone(self: C) -> C:
        return Comm.Dup(self)

    def Dup_with_info(self: C, info: Info) -> C:
        return Comm.Dup(self, info)

    def Idup(self: C, info: Info | None = None) -> tuple[C, engine.Request]:
        return Comm.Dup(self, info), engine.completed_request()

    Idup_with_info = Idup

    def Create(self, group: Group) -> Comm:
        state, members = self._live(), group._live()
        if state.inter:
            return self._split(UNDEFINED if members.rank == UNDEFINED else 0, members.rank)
        id = state.next_id(*members.names[:1])
        return Intracomm._of(None if members.rank == UNDEFINED else state.child(id, members))

    def Split(self, color: int = 0, key: int = 0) -> Comm:
        color = integer(color)
        if color < 0 and color != UNDEFINED:
            raise self._live().error(error_classes.ERR_ARG, f"the color is {color}: it must be 0 or more, or UNDEFINED")
        return self._split(color, key)

    def _split(self, color: int, key: int) -> Comm:
        state = self._live()
        local = engine.members_of_color(state.local_side()._state if state.inter else state, color, key)
        remote = engine.members_of_color(state, color, key) if state.inter else None
        id, kind = state.next_id(color), Intercomm if state.inter else Intracomm
        made = color != UNDEFINED and (remote is None or remote.size)
        return kind._of(state.child(id, local, remote) if made else None)

    def _split_by_place(self, place: object, key: int) -> Comm:
        """Ranks with equal places end up together; those with None nowhere."""
        return self._split(UNDEFINED if place is None else context_id(repr(place).encode()) >> 2, key)

    def Split_type(self, split_type: int, key: int = 0, info: Info = INFO_NULL) -> Comm:
        split_type = integer(split_type)
        level = Locality.NODE if split_type == constants.COMM_TYPE_SHARED else None
        if split_type in (constants.COMM_TYPE_HW_GUIDED, constants.COMM_TYPE_RESOURCE_GUIDED):
            name = (info.get("mpi_hw_resource_type") or "").removeprefix("hwloc://")
            level = Locality.NODE if name == "mpi_shared_memory" else level_named(name)
        elif split_type == constants.COMM_TYPE_HW_UNGUIDED:
            everyone = collect(self._live().local_side(), [peers.own_place(level) for level in _HARDWARE])
            level = next(
                (level for level, *own in zip(_HARDWARE, *everyone, strict=True) if len(set(own) - {None}) > 1), None
            )
            if level is not None and info:
                info["mpi_hw_resource_type"] = str(level.name).lower()
        elif level is None and split_type != UNDEFINED:
            raise self._live().error(error_classes.ERR_ARG, f"{split_type} is not one of the COMM_TYPE constants")
        return self._split_by_place(None if level is None else peers.own_place(level), key)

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


class Intracomm(Comm):
    def _suits(self) -> bool:
        return not self._live().inter

    def Create_group(self, group: Group, tag: int = 0) -> Intracomm:
        state, members, tag = self._live(), group._live(), integer(tag)
        if members.rank == UNDEFINED:
            return Intracomm()
        return Intracomm._of(state.child(agree_on_id(members, state.id, tag), members))

    @classmethod
    def Create_from_group(
        cls, group: Group, stringtag: str = "org.mpi4py", info: Info = INFO_NULL, errhandler: Errhandler | None = None
    ) -> Intracomm:
        return _from_groups(cls, stringtag, errhandler, group._live())

    def Create_intercomm(self, local_leader: int, peer_comm: Comm, remote_leader: int, tag: int = 0) -> Intercomm:
        return Intercomm._of(dynamic.bridge_over(self._live(), local_leader, peer_comm, remote_leader, tag))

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
        state, counts = dynamic.spawn(self._live(), root, command, args, maxprocs, info)
        if errcodes is not None:
            errcodes[:] = [[error_classes.SUCCESS] * count for count in counts]
        return Intercomm._of(state)

    def Create_cart(
        self, dims: Sequence[int], periods: Sequence[bool] | None = None, reorder: bool = False
    ) -> Cartcomm:
        from pyrte.api import topologies

        return topologies.create_cart(self, dims, periods)

    def Create_graph(self, index: Sequence[int], edges: Sequence[int], reorder: bool = False) -> Graphcomm:
        from pyrte.api import topologies

        return topologies.create_graph(self, index, edges)

    def Create_dist_graph_adjacent(
        self, sources: Sequence[int], destinations: Sequence[int], sourceweights: Any = None, destweights: Any = None,
        info: Info = INFO_NULL, reorder: bool = False,
    ) -> Distgraphcomm:  # fmt: skip
        from pyrte.api import topologies

        return topologies.create_adjacent(self, sources, destinations, sourceweights, destweights)

    def Create_dist_graph(
        self, sources: Sequence[int], degrees: Sequence[int], destinations: Sequence[int], weights: Any = None,
        info: Info = INFO_NULL, reorder: bool = False,
    ) -> Distgraphcomm:  # fmt: skip
        from pyrte.api import topologies

        return topologies.create_distributed(self, sources, degrees, destinations, weights)

    def Cart_map(self, dims: Sequence[int], periods: Sequence[bool] | None = None) -> int:
        import math

        return self.rank if self.rank < math.prod(integers(dims)) else UNDEFINED

    def Graph_map(self, index: Sequence[int], edges: Sequence[int]) -> int:
        from pyrte.api import topologies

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
        state, remote = self._live(), self._live().remote
        theirs = collect(state.bare(), bool(high))[0]
        sides = sorted([(bool(high), tuple(state.local.names)), (bool(theirs), tuple(remote.names))])
        return Intracomm._of(state.child(state.next_id(), Members(sides[0][1] + sides[1][1])))


def _from_groups(kind: type[C], tag: str, errhandler: Errhandler | None, *groups: Members) -> C:
    occasion = text(tag).encode(errors="surrogateescape")
    if groups[0].rank == UNDEFINED or not groups[-1].size:
        return kind()
    names = [name for members in sorted(groups, key=lambda members: members.names[0]) for name in members.names]
    if len(set(names)) < len(names):
        raise COMM_SELF._live().error(
            error_classes.ERR_GROUP, "the two groups of an intercommunicator must not overlap"
        )
    comm = kind._of(COMM_SELF._live().child(agree_on_id(Members(names), occasion), *groups))
    if errhandler:
        comm.Set_errhandler(errhandler)
    return comm


CommState.handle_class = Comm
COMM_NULL = constant(Comm, "COMM_NULL")
COMM_SELF = constant(Intracomm, "COMM_SELF")
COMM_WORLD = constant(Intracomm, "COMM_WORLD")
parent = Intercomm()
