"""A communicator's ranks by cache, NUMA node, package, node, switch and CU: the levels of its collectives."""

from __future__ import annotations

from functools import cached_property

from pyrte._engine import Members, Team, current_tuning, members_by_node

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    Place = tuple[str | int | None, ...]  # from the outermost level inwards; each prefix names a group of ranks

IN_RANK_ORDER = -1
NODE_DEPTH = 3
LARGEST_TEAM = 16  # of ranks that share a cache, or are not bound to one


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
        self._own: Place = (None,) * NODE_DEPTH
        self.by_node: dict[Place, Sequence[int]] = {self._own: range(members.size)}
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
        self._own, self.by_node = self._node_of(members.rank), members_by_node(members, tables)
        self._on_node = len(self.by_node) == 1

    def _node_of(self, rank: int) -> Place:
        if not self._places:
            return self._own
        name = self._members.names[rank]
        return self._places[self._members.jobs[name >> 32].record.node_of(name & 0xFFFFFFFF)["node"]]

    @cached_property
    def _within_node(self) -> dict[int, Place]:
        """Where the neighbours are, if they are too many to combine in one step. They must all know the same."""
        members, flat_ranks = self._members, current_tuning()["flat_ranks"]
        if self._oversubscribed or len(self.by_node[self._own]) <= flat_ranks:
            return {}
        jobid = members.names[members.rank] >> 32
        job = members.jobs[jobid]
        places: dict[int, Place] = {}
        counts: dict[Place, int] = {}
        for rank in self.by_node[self._own]:
            if not job.shares_memory_with(vpid := members.names[rank] - (jobid << 32)):
                return {}
            domain = job.domains.get(vpid, (-1, -1, -1))
            counts[domain] = counts.get(domain, -1) + 1
            places[rank] = (*self._own, *domain, counts[domain] // max(min(LARGEST_TEAM, flat_ranks), 2))
        return places

    def teams(self, root: int, small: bool) -> list[Team]:
        """This rank's teams, from the nearest ranks upwards. A group that holds `root` is led by it."""
        me, size = self._members.rank, self._members.size
        inside = self._within_node if small else {}
        if root == IN_RANK_ORDER or (len(self.by_node) == 1 and not inside):
            return [Team(range(size), me, max(root, 0), True, self._on_node, self._on_node and self._oversubscribed)]
        # The other nodes are known only by their leaders. A rank's own number ends its place, as the last level.
        places = {rank: (*inside.get(rank, self._own), rank) for rank in self.by_node[self._own]}
        places |= {ranks[0]: (*place, ranks[0]) for place, ranks in self.by_node.items() if place != self._own}
        places.setdefault(root, (*self._node_of(root), root))
        teams, in_order = [], sorted(places)
        for depth in reversed(range(len(places[me]))):
            group = [rank for rank in in_order if places[rank][:depth] == places[me][:depth]]
            leaders: dict[Place, int] = {}
            for rank in group:
                if places[rank][: depth + 1] not in leaders or rank == root:
                    leaders[places[rank][: depth + 1]] = rank
            ranks, leader, on_node = list(leaders.values()), root if root in group else group[0], depth >= NODE_DEPTH
            if len(ranks) > 1:
                top = len(group) == len(places)
                teams.append(
                    Team(ranks, ranks.index(me), ranks.index(leader), top, on_node, on_node and self._oversubscribed)
                )
            if leader != me:
                break
        return teams
