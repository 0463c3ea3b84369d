"""MPI.Group"""

from __future__ import annotations

from pyrte._engine import NO_MEMBERS, GroupHandle, Members
from pyrte.api.attributes import constant
from pyrte.api.constants import IDENT, SIMILAR, UNEQUAL

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def compare(first: Members, second: Members) -> int:
    if first is second or tuple(first.names) == tuple(second.names):
        return IDENT
    return SIMILAR if set(first.names) == set(second.names) else UNEQUAL


class Group(GroupHandle):
    """An ordered set of processes."""

    def Compare(self, group: Group) -> int:
        return compare(self._live(), group._live())

    @classmethod
    def Intersect(cls, group1: Group, group2: Group) -> Group:
        return cls.Intersection(group1, group2)

    @classmethod
    def Create_from_session_pset(cls, session: Any, pset_name: str) -> Group:
        return cls._of(session.Create_group(pset_name)._state)


GROUP_NULL = constant(Group, "GROUP_NULL")
GROUP_EMPTY = constant(Group, "GROUP_EMPTY", NO_MEMBERS)
