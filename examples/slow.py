"""A job to try --profile on: rank 2 has more work than the others, and rank 0 sends a large object."""

import time

from mpi4py import MPI

comm = MPI.COMM_WORLD
table = comm.bcast({str(key): {key} for key in range(200_000)} if comm.rank == 0 else None)
for step in range(20):
    time.sleep(0.05 if comm.rank == 2 else 0.01)
    total = comm.allreduce(step)
