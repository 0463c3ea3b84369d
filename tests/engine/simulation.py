"""Every collective for thousands of ranks, played in one process. Run it to print the table of docs/scale.md.

python tests/engine/simulation.py [RANKS [RANKS_PER_NODE]]
"""

import os
import sys
from collections import namedtuple

import numpy as np

from pyrte import MPI
from pyrte import _engine as engine
from pyrte.api.context import CommState
from pyrte.api.hierarchy import Hierarchy
from pyrte.jobmap import JobMap, to_runs

JOBID = 0x51515151
# What ten thousand ranks have must fit in one process, so the algorithms for large data get small data.
AS_IF_LARGE = "tree_up_to=0,share_out_from=16,relayed_up_to=0,routed_up_to=0"
Costs = namedtuple("Costs", "rounds connections memory bytes_sent")  # each the most that any rank has


class Machine:
    """A job whose rank r is on node `node_of[r]`. With `split`, the ranks before that and the rest are two groups."""

    def __init__(self, node_of, per_switch=None, split=None):
        self.node_of, self.size = list(node_of), len(node_of)
        by_node = [[] for _ in range(max(node_of) + 1)]
        for rank, node in enumerate(node_of):
            by_node[node].append(rank)
        nodes = [
            {"id": node, "node": f"n{node}", "switch": per_switch and f"s{node // per_switch}", "cu": None}
            for node in range(len(by_node))
        ]
        record = JobMap(JOBID, "", "", nodes, [to_runs(ranks) for ranks in by_node])
        names = range(JOBID << 32, (JOBID << 32) + self.size)
        self._groups = [engine.Members(part) for part in ([names[:split], names[split:]] if split else [names])]
        for group in self._groups:
            group.jobs[JOBID].record = record
        self._hierarchies = [Hierarchy(group) for group in self._groups]

    def run(self, call):
        """`call(comm)` starts a rank's collective. Returns the Costs, and what each call returned."""
        ranks, results = [], []
        for side, group in enumerate(self._groups):
            for name in group.names:
                state = CommState(4, group, self._groups[1 - side] if len(self._groups) == 2 else None)
                state._hierarchy = self._hierarchies[side]
                ranks.append(engine.SimulatedRank(state, name))
                results.append(call(state.bare()))
        engine.simulate(ranks)
        connections = (
            sum(self.node_of[peer & 0xFFFFFFFF] != node for peer in rank.peers)
            for rank, node in zip(ranks, self.node_of, strict=True)
        )
        most = {name: max(getattr(rank, name) for rank in ranks) for name in ("rounds", "memory", "bytes_sent")}
        return Costs(connections=max(connections), **most), results


def in_blocks(ranks, per_node, **options):
    return Machine([rank // per_node for rank in range(ranks)], **options)


def play(machine, name, arguments, expected):
    """`arguments(rank)` has the receive buffer second, and `expected(rank)` is what must end up there, or None."""

    def call(comm):
        given = arguments(comm.rank)
        getattr(comm, name)(*given[name == "Bcast" :])
        return given[1][0] if isinstance(given[1], list) else given[1]

    costs, results = machine.run(call)
    for rank, result in enumerate(results):
        assert (wanted := expected(rank)) is None or np.array_equal(result, wanted), (name, rank)
    return costs


def cases(machine):
    """name -> a function that plays that collective, checks every rank's result, and returns the Costs."""
    n, root = machine.size, machine.size * 2 // 3
    words, small = np.arange(n) * 7 + 1, (np.arange(n) * 7 % 251).astype("u1")
    totals, vector = np.cumsum(words), np.arange(300)
    message, received = np.arange(160_000), np.zeros(160_000, int)

    def one(rank):
        return words[rank : rank + 1]

    def zeros(count=1, kind=int):
        return np.zeros(count, kind)

    def sparse(rank, step):
        (counts := zeros(n))[(rank + step) % n] = 1
        return counts, zeros(n)

    def buffers(name, arguments, expected):
        return lambda: play(machine, name, arguments, expected)

    def objects(call):
        return lambda: machine.run(call)[0]

    def long_bcast(rank):  # most ranks share one buffer
        return None, message if rank == root else received if rank % 97 else zeros(len(message)), root

    return {
        "Barrier": objects(lambda comm: comm.Barrier()),
        "Bcast": buffers("Bcast", lambda r: (None, one(r).copy(), root), lambda r: one(root)),
        "Bcast of 1.3 MB": buffers("Bcast", long_bcast, lambda r: None if r % 97 else message),
        "Reduce": buffers(
            "Reduce", lambda r: (one(r), zeros(), MPI.SUM, root), lambda r: totals[-1:] if r == root else None
        ),
        "Allreduce": buffers("Allreduce", lambda r: (vector + r, zeros(300)), lambda r: n * vector + n * (n - 1) // 2),
        "Scan": buffers("Scan", lambda r: (one(r), zeros()), lambda r: totals[r : r + 1]),
        "Exscan": buffers("Exscan", lambda r: (one(r), zeros()), lambda r: totals[r - 1 : r] if r else None),
        "Gather": buffers(
            "Gather", lambda r: (one(r), zeros(n * (r == root)), root), lambda r: words if r == root else None
        ),
        "Gatherv": buffers(
            "Gatherv",
            lambda r: (one(r)[: r % 2], [zeros(n // 2), np.arange(n) % 2] if r == root else None, root),
            lambda r: words[1::2] if r == root else None,
        ),
        "Scatter": buffers("Scatter", lambda r: (words, zeros(), root), one),
        "Scatterv": buffers(
            "Scatterv",
            lambda r: ([words, np.arange(n) % 2] if r == root else None, zeros(r % 2), root),
            lambda r: one(r // 2)[: r % 2],
        ),
        "Allgather": buffers("Allgather", lambda r: (small[r : r + 1], zeros(n, "u1")), lambda r: small),
        "Reduce_scatter_block": buffers(
            "Reduce_scatter_block",
            lambda r: (small * (r == root) + (r < 3), zeros(1, "u1")),
            lambda r: small[r : r + 1] + min(n, 3),
        ),
        "bcast": objects(lambda comm: comm.bcast("text", root)),
        "gather": objects(lambda comm: comm.gather(comm.rank, root)),
        "scatter": objects(lambda comm: comm.scatter(range(n), root)),
        "reduce": objects(lambda comm: comm.reduce(comm.rank, root=root)),
        "allreduce": objects(lambda comm: comm.allreduce(comm.rank)),
        "scan": objects(lambda comm: comm.scan(comm.rank)),
        "Allgatherv": buffers(
            "Allgatherv",
            lambda r: (small[r : r + r % 2], [zeros(n // 2, "u1"), np.arange(n) % 2]),
            lambda r: small[1::2],
        ),
        "Alltoall": buffers(
            "Alltoall", lambda r: (small * 3 + small[r], zeros(n, "u1")), lambda r: small + small[r : r + 1] * 3
        ),
        "Alltoallv with one neighbour": buffers(
            "Alltoallv",
            lambda r: ([one(r), sparse(r, root)], [zeros(), sparse(r, -root)]),
            lambda r: one((r - root) % n),
        ),
        "allgather": objects(lambda comm: comm.allgather(None)),
        "alltoall": objects(lambda comm: comm.alltoall(None)),
    }


# In these each rank handles something for each other rank, so that simulating all of them takes minutes.
SLOW = ("Allgatherv", "Alltoall", "Alltoallv with one neighbour")
# And in these it keeps a Python object for each: ten thousand ranks would need 50 GB.
TOO_LARGE = ("allgather", "alltoall")
WITH_LARGE_FORM = ("Allreduce", "Gather", "Scatter", "Allgather", "Reduce_scatter_block")


def main(ranks=10_000, per_node=128):
    large = os.environ.get("PYRTE_TUNING") == AS_IF_LARGE
    for name, case in cases(in_blocks(ranks, per_node)).items():
        if (name in WITH_LARGE_FORM or not large) and (name not in TOO_LARGE or ranks <= 2500):
            print(f"{name}{', large' * large}: {case()}", flush=True)
    if not large:
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | {"PYRTE_TUNING": AS_IF_LARGE})


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
