"""Times collectives over several nodes. Start it as a job, once with each build to compare:

slurm/cluster.sh run srun -O -N4 -n16 python -m pyrte benchmarks/nodes.py [PATTERN]
"""

import re
import statistics
import sys
from collections.abc import Callable, Iterator
from functools import partial
from time import perf_counter

import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD


def cases() -> Iterator[tuple[str, Callable[[], object]]]:
    yield "Split", lambda: comm.Split(comm.rank % 2).Free()
    for size in (8, 2000, 30_000, 200_000):
        one, many, other = np.ones(size // 8), np.ones(comm.size * size // 8), np.ones(comm.size * size // 8)
        yield f"Gather {size}", partial(comm.Gather, one, many)
        yield f"Scatter {size}", partial(comm.Scatter, many, one)
        yield f"Allgather {size}", partial(comm.Allgather, one, many)
        yield f"Alltoall {size}", partial(comm.Alltoall, many, other)
        yield f"Reduce_scatter_block {size}", partial(comm.Reduce_scatter_block, many, one)
        yield f"Scan {size}", partial(comm.Scan, MPI.IN_PLACE, one, MPI.MAX)
        yield f"gather {size}", partial(comm.gather, one)
        yield f"allgather {size}", partial(comm.allgather, one)
        yield f"alltoall {size}", partial(comm.alltoall, [one] * comm.size)
    counts = [[100 * (rank == (comm.rank + step) % comm.size) for rank in range(comm.size)] for step in (1, -1)]
    yield "sparse Alltoallv", partial(comm.Alltoallv, [np.ones(100), counts[0]], [np.ones(100), counts[1]])
    for size in (1_000_000, 16_000_000):
        data = np.ones(size // 8)
        yield f"Bcast {size}", partial(comm.Bcast, data)
        yield f"bcast {size}", partial(comm.bcast, data)
        yield f"Allreduce {size}", partial(comm.Allreduce, MPI.IN_PLACE, data, MPI.MAX)


for name, call in cases():
    if re.search(sys.argv[1] if len(sys.argv) > 1 else "", name):
        times = []
        for _ in range(20):
            comm.Barrier()
            start = perf_counter()
            call()
            comm.Barrier()
            times.append(perf_counter() - start)
        if comm.rank == 0:
            print(f"{name}\t{statistics.median(times[3:]) * 1e6:.0f} µs", flush=True)
