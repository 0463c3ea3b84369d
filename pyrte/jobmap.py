"""Where a job's ranks are. Its size grows with the nodes, not the ranks."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import TypedDict

    Runs = list[tuple[int, int, int]]
    Address = tuple[str, str, int, int]  # interface, IP address, prefix length, speed class

    class Contact(TypedDict):
        """How to reach a daemon from outside its tree."""

        id: str  # the daemon's, random
        node: str  # equal exactly for daemons of one node
        hostname: str
        port: int  # 0 until the daemon listens on the network
        addresses: list[Address]

    class NodeRecord(Contact):
        daemon: int  # its place in the tree
        switch: str | None
        cu: str | None
        boards: int

    JobWire = tuple[int, str, str, list[NodeRecord], list[Runs], bool]  # the arguments of JobMap
    Placed = tuple[int, int, int]  # vpid, the program's number, CPU mask


def to_runs(numbers: Iterable[int]) -> Runs:
    """Ascending numbers as (start, stop, step): block and cyclic layouts take one run per node."""
    runs: Runs = []
    for number in numbers:
        start, stop, step = runs[-1] if runs else (0, 0, 0)
        if stop == start + 1:
            runs[-1] = (start, number + 1, number - start)
        elif runs and number == stop - 1 + step:
            runs[-1] = (start, number + 1, step)
        else:
            runs.append((number, number + 1, 1))
    return runs


def from_runs(runs: Runs) -> list[int]:
    return [number for run in runs for number in range(*run)]


class JobMap:
    def __init__(
        self, jobid: int, uid: str, family: str, nodes: list[NodeRecord], ranks: list[Runs], encrypted: bool = True
    ) -> None:
        self.jobid = jobid
        self.uid = uid  # 128 bits, which tell two jobs with one jobid apart
        self.family = family  # shared by a job and those that it spawns: they have the same daemons
        self.nodes = nodes
        self.ranks = ranks  # per node
        self.encrypted = encrypted  # it wants TLS between hosts. A job on one host may, for the jobs that it meets
        self.size = sum(len(range(*run)) for runs in ranks for run in runs)
        self._node_of: memoryview | None = None

    def to_wire(self) -> JobWire:
        return self.jobid, self.uid, self.family, self.nodes, self.ranks, self.encrypted

    def needs_tls_with(self, other: JobMap) -> bool:
        """Whether either job wants it, and some pair of their ranks is on two hosts. `other` may be this job."""
        return (self.encrypted or other.encrypted) and len({node["node"] for node in self.nodes + other.nodes}) > 1

    def index_of(self, vpid: int) -> int:
        """Which of `nodes` a rank is on."""
        return 0 if len(self.nodes) == 1 else self.node_table()[vpid]

    def node_table(self) -> memoryview:
        """`index_of` for every rank."""
        if self._node_of is None:
            table = memoryview(bytearray(4 * self.size)).cast("i")
            for index, runs in enumerate(self.ranks):
                for start, stop, step in runs:
                    word = index.to_bytes(4, sys.byteorder)
                    table[start:stop:step] = memoryview(word * len(range(start, stop, step))).cast("i")
            self._node_of = table
        return self._node_of

    def describe_clash(self) -> str:
        return f"two jobs have drawn the same jobid, {self.jobid:08x}: start one of them again"

    def node_of(self, vpid: int) -> NodeRecord:
        return self.nodes[self.index_of(vpid)]
