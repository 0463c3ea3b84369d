"""What each of the engine's paths gains: the time with the path switched off, over the time with it.

The sender rewrites its data before each operation and the receiver reads it afterwards, as real programs do. A path
earns its place with a gain of 10% in some case.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections import defaultdict

NEVER = 1 << 60
KB, MB = 1000, 1000_000
# name -> the tuning that switches it off, and its cases as (ranks, operation, sizes)
PATHS = {
    "ring": ("rings=0", [(2, "ping_pong", [8, 1000]), (2, "burst", [8])]),
    "cell": ("cells=0", [(2, "ping_pong", [1000, 10 * KB, 100 * KB, MB])]),
    "multicast cell": (f"multicast_from={NEVER}", [(8, "bcast", [10 * KB, 100 * KB, MB])]),
    "held cell": ("held_cells=0", [(2, "probed", [10 * KB, 60 * KB]), (8, "alltoall", [10 * KB, 60 * KB])]),
    "large eager": ("eager_up_to=0", [(2, "ping_pong", [100 * KB, MB]), (8, "alltoall", [200 * KB])]),
    "carried offer": ("carried_up_to=0", [(2, "synchronous", [8, 4000])]),
    "mapped copy": (f"mapped_from={NEVER}", [(2, "allocated", [200 * KB, MB, 32 * MB])]),
    "stream on a node": ("stream_on_node=0", [(2, name, [2 * MB, 32 * MB]) for name in ("ping_pong", "swap")]),
    "shared copy": (f"shared_copy_from={NEVER}", [(2, "allocated", [200 * KB, MB, 32 * MB])]),
    "copy by leaves": (
        f"copy_by_leaves_from={NEVER}",
        [(8, name, [1200 * KB, 4 * MB]) for name in ("gather", "scatter", "alltoall")],
    ),
    "served access": ("served_on_node=0", [(2, "put", [8, 20 * KB, 1000 * KB])]),
    "board": (f"board_after={1 << 30}", [(2, "allreduce", [8]), (8, "allreduce", [8, 4000]), (8, "alltoall", [8])]),
}


def operation_for(comm, name, size):
    import numpy as np
    from mpi4py import MPI

    other = 1 - comm.rank
    blocks = [comm.size if name in names else 1 for names in (("scatter", "alltoall"), ("gather", "alltoall"))]
    outgoing, incoming = (
        np.frombuffer(MPI.Alloc_mem(size), "u1") if name == "allocated" else np.empty(size * count, "u1")
        for count in blocks
    )

    if name == "put":
        window = MPI.Win.Create(incoming, comm=comm)
        window.Lock_all()

    def receive():
        if name == "probed":
            comm.Probe(other)
        comm.Recv(incoming, other)

    def ping_pong():
        send = comm.Ssend if name == "synchronous" else comm.Send
        (send(outgoing, other), receive()) if other else (receive(), send(outgoing, other))

    call = {
        "burst": lambda: [comm.Send(outgoing, 1) if other else receive() for _ in range(64)],
        "put": lambda: (window.Put(outgoing, other), window.Flush(other)),
        "swap": lambda: comm.Sendrecv(outgoing, other, 0, incoming),
        "bcast": lambda: (comm.Bcast(incoming if comm.rank else outgoing), comm.Barrier()),
        "gather": lambda: comm.Gather(outgoing, incoming),
        "scatter": lambda: comm.Scatter(outgoing, incoming),
        "alltoall": lambda: comm.Alltoall(outgoing, incoming),
        "allreduce": lambda: comm.Allreduce(outgoing, incoming),
    }.get(name, ping_pong)
    written, read = outgoing[::64], incoming[::64]  # a byte of each cache line

    def timed(count):
        seconds = 0
        for turn in range(count):
            if size > 1000:
                written.fill(turn % 256)
                comm.Barrier()
            start = time.perf_counter()
            call()
            seconds += time.perf_counter() - start
            if size > 1000:
                read.max()
        return comm.allreduce(seconds, MPI.MAX) / count

    return timed


def measure(cases):
    from mpi4py import MPI

    comm, times = MPI.COMM_WORLD, []
    for name, size in cases:
        timed = operation_for(comm, name, size)
        timed(3)
        count = max(3, round(0.02 / timed(12)))
        times.append(statistics.median(timed(count) for _ in range(3)))
    if comm.rank == 0:
        print(json.dumps(times))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only the paths that this regular expression finds")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    print("| Path | Gain in each case |\n|---|---|")
    for path, (off, cases) in PATHS.items():
        if not re.search(arguments.pattern, path):
            continue
        gains = defaultdict(list)
        for ranks, name, sizes in cases * arguments.rounds:
            command = [
                sys.executable,
                "-m",
                "pyrte",
                "-n",
                str(ranks),
                __file__,
                json.dumps([(name, n) for n in sizes]),
            ]
            environments = (os.environ | {"PYRTE_TUNING": tuning, "OPENBLAS_NUM_THREADS": "1"} for tuning in (off, ""))
            without, usual = (
                json.loads(subprocess.check_output(command, env=env, timeout=300)) for env in environments
            )
            for size, slower, faster in zip(sizes, without, usual, strict=True):
                gains[f"{name} {size:,} B{f', {ranks} ranks' * (ranks > 2)}"].append(slower / faster)
        print(f"| {path} | {'; '.join(f'{case}: {statistics.median(own):.2f}' for case, own in gains.items())} |")


if __name__ == "__main__":
    measure(json.loads(sys.argv[1])) if sys.argv[1:] and sys.argv[1].startswith("[") else main()
