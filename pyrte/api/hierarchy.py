"""A communicator's ranks by cache, NUMA node, package, node, switch and CU: the levels of its collectives."""

from __future__ import annotations

from functools import cached_property

from pyrte._engine import Members, NodeOrder, Team, current_tuning, members_by_node

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    Place = tuple[str | int | None, ...]  # from the outermost level inwards; each prefix names a group of ranks

IN_RANK_ORDER = -1
NODE_DEPTH = 3
ANYWHERE: Place = (None,) * NODE_DEPTH
LARGEST_TEAM = 16  # of ranks that share a cache, or are not bound to one


class Group:
    """The ranks whose places agree up to `depth`. Its parts stand in the order of their first ranks."""

    def __init__(self, leaves: list[tuple[Place, Sequence[int]]], depth: int, start: int) -> None:
        self.depth, self.parts = depth, list[Group]()
        self.leaders: Sequence[int] = leaves[0][1]  # each part's first rank
        self.bounds: Sequence[int] = range(start, start + len(self.leaders) + 1)  # of its parts, among all ranks
        self._indices: dict[str | int | None, int] = {}
        if depth == len(leaves[0][0]):
            return
        by_part: dict[str | int | None, list[tuple[Place, Sequence[int]]]] = {}
        for leaf in leaves:
            by_part.setdefault(leaf[0][depth], []).append(leaf)
        bounds = [start]
        for name, own in by_part.items():
            self._indices[name] = len(self.parts)
            self.parts.append(Group(own, depth + 1, bounds[-1]))
            bounds.append(self.parts[-1].bounds[-1])
        self.leaders, self.bounds = [part.leaders[0] for part in self.parts], bounds

    def index_of(self, place: Place, rank: int) -> int:
        return self._indices[place[self.depth]] if self.parts else self.leaders.index(rank)

    def path_to(self, place: Place) -> list[Group]:
        """The groups that hold that place, from the innermost to this one."""
        return [*self.parts[self._indices[place[self.depth]]].path_to(place), self] if self.parts else [self]

    def innermost(self) -> list[Sequence[int]]:
        return [ranks for part in self.parts for ranks in part.innermost()] if self.parts else [self.leaders]


class Hierarchy:
    def __init__(self, members: Members) -> None:
        self._members = members
        records = [job.record for job in members.jobs.values()]
        nodes = [node for record in records if record is not None for node in record.nodes]
        # Every member on the node must come to the same answer, which two daemons on one node need not.
        self._oversubscribed = any(
            len({node["node"] for node in job.record.nodes}) == len(job.record.nodes)
            for job in members.jobs.values()
            if job.oversubscribed
        )
        self.by_node: dict[Place, Sequence[int]] = {ANYWHERE: range(members.size)}
        self._insides: dict[Place, tuple[dict[int, Place], Group | None]] = {}
        self._places: dict[str, Place] = {}
        self._on_node = len({node["node"] for node in nodes}) == 1
        if self._on_node or None in records:
            return
        # Switches and CUs need not nest. Whichever there are fewer of is the outer level.
        by_switch = len({node["switch"] for node in nodes}) < len({node["cu"] for node in nodes})
        for node in sorted(nodes, key=lambda node: node["id"]):  # two jobs may know different things of a node
            outer = (node["switch"], node["cu"]) if by_switch else (node["cu"], node["switch"])
            self._places.setdefault(node["node"], (*outer, node["node"]))
        tables = {
            jobid: (job.record.node_table(), [self._places[node["node"]] for node in job.record.nodes])
            for jobid, job in members.jobs.items()
        }
        self.by_node = members_by_node(members, tables)
        self._on_node = len(self.by_node) == 1

    def _node_of(self, rank: int) -> Place:
        if not self._places:
            return ANYWHERE
        name = self._members.names[rank]
        return self._places[self._members.jobs[name >> 32].record.node_of(name & 0xFFFFFFFF)["node"]]

    @cached_property
    def _everyone(self) -> Group:
        return Group(sorted(self.by_node.items(), key=lambda leaf: leaf[1][0]), 0, 0)

    @cached_property
    def node_order(self) -> NodeOrder:
        return NodeOrder(self._everyone.innermost())

    def _within_node(self, node: Place) -> dict[int, Place]:
        """Where a node's ranks are, if they are too many to combine in one step. They must all know the same."""
        members, flat_ranks, ranks = self._members, current_tuning()["flat_ranks"], self.by_node[node]
        if self._oversubscribed or len(ranks) <= flat_ranks:
            return {}
        jobid = members.names[ranks[0]] >> 32
        job = members.jobs[jobid]
        places: dict[int, Place] = {}
        counts: dict[Place, int] = {}
        for rank in ranks:
            if not job.shares_memory_with(vpid := members.names[rank] - (jobid << 32)):
                return {}
            domain = job.domains.get(vpid, (-1, -1, -1))
            counts[domain] = counts.get(domain, -1) + 1
            places[rank] = (*node, *domain, counts[domain] // max(min(LARGEST_TEAM, flat_ranks), 2))
        return places

    def _inside(self, node: Place) -> tuple[dict[int, Place], Group | None]:
        if node not in self._insides:
            places = self._within_node(node)
            leaves: dict[Place, list[int]] = {}
            for rank, place in places.items():
                leaves.setdefault(place, []).append(rank)
            self._insides[node] = places, Group(list(leaves.items()), NODE_DEPTH, 0) if places else None
        return self._insides[node]

    def teams(self, me: int, root: int, small: bool) -> list[Team]:
        """A rank's teams, from the nearest ranks upwards. A group that holds `root` is led by it."""
        size, node = self._members.size, self._node_of(me)
        places, inside = self._inside(node) if small else ({}, None)
        if root == IN_RANK_ORDER or (len(self.by_node) == 1 and not inside):
            return [Team(range(size), me, max(root, 0), True, self._on_node, self._on_node and self._oversubscribed)]
        place, root_place = places.get(me, node), places.get(root) or self._node_of(root)
        groups = self._everyone.path_to(node)
        if inside:
            groups[:1] = inside.path_to(place)
        teams = []
        for group in groups:
            ranks, leader, on_node = group.leaders, 0, group.depth >= NODE_DEPTH
            if root_place[: group.depth] == place[: group.depth]:
                leader = group.index_of(root_place, root)
                ranks = ranks if ranks[leader] == root else [*ranks[:leader], root, *ranks[leader + 1 :]]
            if len(ranks) > 1:
                index, top = group.index_of(place, me), group.bounds[-1] - group.bounds[0] == size
                teams.append(Team(ranks, index, leader, top, on_node, on_node and self._oversubscribed, group.bounds))
            if ranks[leader] != me:
                break
        return teams
