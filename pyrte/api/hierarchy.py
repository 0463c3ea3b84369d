"""A communicator's ranks by node, switch and CU: the levels that its collectives work through."""

from __future__ import annotations

from pyrte._engine import Members, Team

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pyrte.jobmap import NodeRecord

    Path = tuple[str | None, ...]

IN_RANK_ORDER = -1


class Hierarchy:
    def __init__(self, members: Members) -> None:
        self._members = members
        nodes = [node for job in members.jobs.values() if job.record is not None for node in job.record.nodes]
        known = all(job.record is not None for job in members.jobs.values())
        self._on_node = len({node["node"] for node in nodes}) == 1
        self._flat = self._on_node or not known
        here = [job for job in members.jobs.values() if job.crowded]
        # Every member on the node must come to the same answer, which two daemons on one node need not.
        self._crowded = any(len({node["node"] for node in job.record.nodes}) == len(job.record.nodes) for job in here)
        if self._flat:
            return
        # Switches and CUs need not nest. Whichever there are fewer of is the outer level.
        by_switch = len({node["switch"] for node in nodes}) < len({node["cu"] for node in nodes})
        self._paths: dict[str, Path] = {}
        for node in sorted(nodes, key=lambda node: node["id"]):  # two jobs may know different things of a node
            outer = (node["switch"], node["cu"]) if by_switch else (node["cu"], node["switch"])
            self._paths.setdefault(node["node"], (*outer, node["node"]))
        self._own = self._path_of(members.rank)
        self._first: dict[Path, int] = {}  # each group's lowest rank
        self._neighbours = []
        for rank in range(members.size):
            path = self._path_of(rank)
            if path not in self._first:
                for length in range(4):
                    self._first.setdefault(path[:length], rank)
            if path == self._own:
                self._neighbours.append(rank)
        self._flat = self._on_node = len(self._neighbours) == members.size

    def _path_of(self, rank: int) -> Path:
        name = self._members.names[rank]
        node: NodeRecord = self._members.jobs[name >> 32].record.node_of(name & 0xFFFFFFFF)
        return self._paths[node["node"]]

    def teams(self, root: int) -> list[Team]:
        """This rank's teams, from its node upwards. A group that holds `root` is led by it."""
        me, size = self._members.rank, self._members.size
        if self._flat or root == IN_RANK_ORDER:
            return [Team(range(size), me, max(root, 0), True, self._on_node, self._on_node and self._crowded)]
        root_path = self._path_of(root)

        def leader(group: Path) -> int:
            return root if root_path[: len(group)] == group else self._first[group]

        teams = []
        for length in (3, 2, 1, 0):
            group = self._own[:length]
            inner = [path for path in self._first if len(path) == length + 1 and path[:length] == group]
            ranks = self._neighbours if length == 3 else [leader(path) for path in inner]
            if len(ranks) > 1:
                top = all(path[:length] == group for path in self._first if len(path) == 3)
                teams.append(
                    Team(
                        ranks,
                        ranks.index(me),
                        ranks.index(leader(group)),
                        top,
                        length == 3,
                        length == 3 and self._crowded,
                    )
                )
            if leader(group) != me:
                break
        return teams
