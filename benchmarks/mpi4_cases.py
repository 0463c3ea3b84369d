"""Windows, and neighbourhood and persistent collectives: cases as in cases.py."""

import numpy as np
from cases import repeat
from mpi4py import MPI

_windows = []  # the other rank may still use one when this rank has gone on to the next case


def _locked_window(comm, size, flavour):
    window = (
        MPI.Win.Allocate(size, comm=comm) if flavour == "Allocate" else MPI.Win.Create(np.ones(size, "u1"), comm=comm)
    )
    _windows.append(window)
    window.Lock_all()
    return window


def fetch_and_op(comm, flavour):
    window, one, old, other = _locked_window(comm, 8, flavour), np.ones(1, int), np.zeros(1, int), 1 - comm.rank
    fetch, flush = window.Fetch_and_op, window.Flush

    def run(count):
        for _ in range(count):
            fetch(one, old, other)
            flush(other)

    return run


def window_access(comm, argument):
    flavour, name, size = argument
    window, data, other = _locked_window(comm, size, flavour), np.ones(size // 8), 1 - comm.rank
    access, flush = getattr(window, name), window.Flush

    def run(count):
        for _ in range(count):
            access(data, other)
            flush(other)

    return run


def neighbour_alltoall(comm, size):
    grid = comm.Create_cart([comm.size], [True])
    return repeat(grid.Neighbor_alltoall, np.ones(2 * size, "u1"), np.ones(2 * size, "u1"))


def persistent(comm, argument):
    name, size = argument
    if name.startswith("Neighbor"):
        comm = comm.Create_cart([comm.size], [True])
    blocks = 1 if name == "Allreduce" else 2
    request = getattr(comm, name + "_init")(np.ones(blocks * size // 8), np.ones(blocks * size // 8))
    start, wait = request.Start, request.Wait

    def run(count):
        for _ in range(count):
            start()
            wait()

    return run
