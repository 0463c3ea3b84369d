"""MPI.Group"""

from __future__ import annotations

from pyrte import error_classes
from pyrte._engine import PROC_NULL, UNDEFINED, Handle, Members
from pyrte.api.attributes import constant, state_of
from pyrte.api.constants import IDENT, SIMILAR, UNEQUAL
from pyrte.errors import MPIError
from pyrte.rank import runtime

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence


def compare(first: Members, second: Members) -> int:
    if first is second or tuple(first.names) == tuple(second.names):
        return IDENT
    return SIMILAR if set(first.names) == set(second.names) else UNEQUAL


class Group(Handle):
    """An ordered set of processes."""

    _kind = "Group"

    def _live(self) -> Members:
        return state_of(self, error_classes.ERR_GROUP)  # type: ignore[no-any-return]

    @classmethod
    def _from_names(cls, names: Iterable[int]) -> Group:
        names = tuple(names)
        return cls._of(Members(names) if names else GROUP_EMPTY._state)

    def Get_size(self) -> int:
        return self._live().size

    def Get_rank(self) -> int:
        return self._live().rank

    size, rank = property(Get_size), property(Get_rank)

    def _names_of(self, ranks: Iterable[int]) -> list[int]:
        names, ranks = self._live().names, list(ranks)
        if not all(0 <= rank < len(names) for rank in ranks):
            raise MPIError(error_classes.ERR_RANK, f"the group has {len(names)} ranks, but {ranks} were named")
        return [names[rank] for rank in ranks]

    def Translate_ranks(self, ranks: Sequence[int] | None = None, group: Group | None = None) -> list[int]:
        """This group's ranks as ranks of `group`, by default COMM_WORLD's."""
        job = runtime.current().map
        theirs = range(job.jobid << 32, (job.jobid << 32) + job.size) if group is None else group._live().names
        rank_of = {name: rank for rank, name in enumerate(theirs)}
        return [
            rank if rank == PROC_NULL else rank_of.get(self._names_of([rank])[0], UNDEFINED)
            for rank in (range(self._live().size) if ranks is None else ranks)
        ]

    def Compare(self, group: Group) -> int:
        return compare(self._live(), group._live())

    def Dup(self) -> Group:
        return self._from_names(self._live().names)

    @classmethod
    def Union(cls, group1: Group, group2: Group) -> Group:
        return cls._from_names(dict.fromkeys((*group1._live().names, *group2._live().names)))

    @classmethod
    def Intersection(cls, group1: Group, group2: Group) -> Group:
        return cls._from_names(filter(set(group2._live().names).__contains__, group1._live().names))

    Intersect = Intersection

    @classmethod
    def Difference(cls, group1: Group, group2: Group) -> Group:
        excluded = set(group2._live().names)
        return cls._from_names(name for name in group1._live().names if name not in excluded)

    def Incl(self, ranks: Iterable[int]) -> Group:
        names = self._names_of(ranks)
        if len(set(names)) < len(names):
            raise MPIError(error_classes.ERR_RANK, "a rank is named twice")
        return self._from_names(names)

    def Excl(self, ranks: Iterable[int]) -> Group:
        return self.Difference(self, self.Incl(ranks))

    def Range_incl(self, ranks: Iterable[tuple[int, int, int]]) -> Group:
        return self.Incl(
            rank for first, last, step in ranks for rank in range(first, last + (1 if step > 0 else -1), step)
        )

    def Range_excl(self, ranks: Iterable[tuple[int, int, int]]) -> Group:
        return self.Difference(self, self.Range_incl(ranks))

    def Free(self) -> None:
        self._live()
        self._release()


GROUP_NULL = constant(Group, "GROUP_NULL")
GROUP_EMPTY = constant(Group, "GROUP_EMPTY", Members(()))
