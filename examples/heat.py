"""The 2-D heat equation by Jacobi iteration: a plain mpi4py program, with halo exchange and a global residual.

python -m pyrte -n 4 examples/heat.py [ROWS [STEPS]]
"""

import sys

import numpy as np
from mpi4py import MPI


def solve(comm, rows, steps):
    """A square plate whose top edge is hot. Returns the last residual and, on rank 0, the temperatures."""
    first, last = rows * comm.rank // comm.size, rows * (comm.rank + 1) // comm.size
    above = comm.rank - 1 if comm.rank > 0 else MPI.PROC_NULL
    below = comm.rank + 1 if comm.rank < comm.size - 1 else MPI.PROC_NULL
    plate = np.zeros((last - first + 2, rows + 2))
    if comm.rank == 0:
        plate[0] = 100.0
    inner, residual = plate[1:-1, 1:-1], np.inf
    for _ in range(steps):
        comm.Sendrecv(plate[1], above, 0, plate[-1], below, 0)
        comm.Sendrecv(plate[-2], below, 1, plate[0], above, 1)
        new = 0.25 * (plate[:-2, 1:-1] + plate[2:, 1:-1] + plate[1:-1, :-2] + plate[1:-1, 2:])
        residual = comm.allreduce(np.abs(new - inner).max(), op=MPI.MAX)
        inner[...] = new
    strips = comm.gather(inner)
    return residual, strips and np.vstack(strips)


if __name__ == "__main__":
    rows = int(sys.argv[1]) if len(sys.argv) > 1 else 64
    steps = int(sys.argv[2]) if len(sys.argv) > 2 else 500
    residual, plate = solve(MPI.COMM_WORLD, rows, steps)
    if MPI.COMM_WORLD.rank == 0:
        print(f"residual {float(residual)!r}, mean temperature {float(plate.mean())!r}")
