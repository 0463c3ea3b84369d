"""Conjugate gradients for a 1-D Poisson problem:  python -m pyrte -n 4 examples/conjugate_gradient.py"""

import numpy as np
from mpi4py import MPI


def solve(comm, points):
    """Solves -x'' = 1 with zero ends. Returns the iterations that it took, and the largest x."""
    count = points * (comm.rank + 1) // comm.size - points * comm.rank // comm.size
    left = comm.rank - 1 if comm.rank > 0 else MPI.PROC_NULL
    right = comm.rank + 1 if comm.rank < comm.size - 1 else MPI.PROC_NULL
    x, residual, padded = np.zeros(count), np.ones(count), np.zeros(count + 2)
    direction = padded[1:-1]
    direction[...] = residual
    norm = comm.allreduce(residual @ residual)
    iterations = 0
    while norm > 1e-12 and iterations < points:
        comm.Sendrecv(padded[1:2], left, 0, padded[-1:], right, 0)
        comm.Sendrecv(padded[-2:-1], right, 1, padded[:1], left, 1)
        product = 2 * direction - padded[:-2] - padded[2:]
        step = norm / comm.allreduce(direction @ product)
        x += step * direction
        residual -= step * product
        previous, norm = norm, comm.allreduce(residual @ residual)
        direction[...] = residual + norm / previous * direction
        iterations += 1
    return iterations, comm.allreduce(x.max(), op=MPI.MAX)


if __name__ == "__main__":
    iterations, peak = solve(MPI.COMM_WORLD, 999)
    if MPI.COMM_WORLD.rank == 0:
        print(f"{iterations} iterations; the solution peaks at {peak:.0f}")
