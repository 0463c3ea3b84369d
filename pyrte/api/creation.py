"""How a communicator is made from another, or from groups. A function returns None where a rank gets COMM_NULL."""

from __future__ import annotations

import os

from pyrte import _engine as engine
from pyrte import error_classes
from pyrte._engine import UNDEFINED, Members, context_id
from pyrte.api import constants
from pyrte.api.arguments import text
from pyrte.api.context import CommState
from pyrte.api.exchanges import collect
from pyrte.api.op import MAX
from pyrte.locality import Locality, level_named
from pyrte.rank import peers

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pyrte.api.info import Info

_AGREEMENT = -12  # salts the id of the context on which a group agrees
_HARDWARE = (Locality.CU, Locality.SWITCH, *(level for level in Locality if level >= Locality.NODE))


def duplicate(state: CommState, info: Info | None) -> CommState:
    copy = state.child(state.next_id(), state.local, state.remote if state.inter else None)
    copy.topology, copy.hints = state.topology, dict(info or ())
    return copy


def subset(state: CommState, members: Members) -> CommState | None:
    """Collective over `state`."""
    if state.inter:
        return split(state, UNDEFINED if members.rank == UNDEFINED else 0, members.rank)
    id = state.next_id(*members.names[:1])
    return None if members.rank == UNDEFINED else state.child(id, members)


def subset_by_tag(state: CommState, members: Members, tag: int) -> CommState | None:
    """Collective over `members` alone."""
    return None if members.rank == UNDEFINED else state.child(_agree_on_id(members, state.id, tag), members)


def from_groups(comm_self: CommState, tag: str, *groups: Members) -> CommState | None:
    """Of one group, or of a local and a remote one."""
    occasion = text(tag).encode(errors="surrogateescape")
    if groups[0].rank == UNDEFINED or not groups[-1].size:
        return None
    names = sum((tuple(members.names) for members in sorted(groups, key=lambda members: members.names[0])), ())
    if len(set(names)) < len(names):
        raise comm_self.error(error_classes.ERR_GROUP, "the two groups of an intercommunicator must not overlap")
    return comm_self.child(_agree_on_id(Members(names), occasion), *groups)


def merge(state: CommState, high: bool) -> CommState:
    theirs = collect(state.bare(), high)[0]
    sides = sorted([(high, tuple(state.local.names)), (theirs, tuple(state.remote.names))])
    return state.child(state.next_id(), Members(sides[0][1] + sides[1][1]))


def split(state: CommState, color: int, key: int) -> CommState | None:
    local = engine.members_of_color(state.local_side()._state if state.inter else state, color, key)
    remote = engine.members_of_color(state, color, key) if state.inter else None
    id = state.next_id(color)
    return state.child(id, local, remote) if color != UNDEFINED and (remote is None or remote.size) else None


def split_by_place(state: CommState, place: object, key: int) -> CommState | None:
    """Ranks with equal places end up together; those with None nowhere."""
    return split(state, UNDEFINED if place is None else _color_of(place), key)


def split_by_type(state: CommState, split_type: int, key: int, info: Info) -> CommState | None:
    level = Locality.NODE if split_type == constants.COMM_TYPE_SHARED else None
    if split_type in (constants.COMM_TYPE_HW_GUIDED, constants.COMM_TYPE_RESOURCE_GUIDED):
        name = (info.get("mpi_hw_resource_type") or "").removeprefix("hwloc://")
        level = Locality.NODE if name == "mpi_shared_memory" else level_named(name)
    elif split_type == constants.COMM_TYPE_HW_UNGUIDED:
        level = _first_level_that_divides(state)
        if level is not None and info:
            info["mpi_hw_resource_type"] = str(level.name).lower()
    elif level is None and split_type != UNDEFINED:
        raise state.error(error_classes.ERR_ARG, f"{split_type} is not one of the COMM_TYPE constants")
    return split_by_place(state, None if level is None else peers.own_place(level), key)


def _first_level_that_divides(state: CommState) -> Locality | None:
    """Collective. The ranks differ at a level if the largest of their places' hashes is not the smallest too."""
    extremes = memoryview(bytearray(16 * len(_HARDWARE))).cast("q")
    for index, level in enumerate(_HARDWARE):
        place = peers.own_place(level)
        color = -(1 << 62) if place is None else _color_of(place)
        extremes[2 * index], extremes[2 * index + 1] = color, color if place is None else -color
    state.local_side().Allreduce(engine.IN_PLACE, extremes, MAX)
    return next((level for i, level in enumerate(_HARDWARE) if extremes[2 * i] > -extremes[2 * i + 1]), None)


def _color_of(place: object) -> int:
    return context_id(repr(place).encode()) >> 2


def _agree_on_id(members: Members, *occasion: int | bytes) -> int:
    """Collective over `members` alone: the first draws an id, and passes it down the collectives' tree.

    Counting the calls instead would keep a counter for every group and tag. Calls for one occasion share a context, on
    which messages keep their order. A Bcast would not do: it numbers its calls per context, and this context is new
    for each call, so it would mistake the next call's message for this one's.
    """
    state = CommState(context_id(_AGREEMENT, members.names, *occasion), members)
    comm, drawn = state.bare(), bytearray(8 if members.rank else os.urandom(8))
    parent, children = engine.neighbours_in_tree(state.teams(0, False))
    comm.Recv(drawn, parent)
    for child in children:
        comm.Send(drawn, child)
    return int.from_bytes(drawn, "little")
