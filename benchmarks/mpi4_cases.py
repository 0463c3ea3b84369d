"""Windows, and neighbourhood and persistent collectives: cases as in cases.py."""

import numpy as np
from cases import repeat
from mpi4py import MPI
from payloads import numbers

_windows = []  # the other rank may still use one when this rank has gone on to the next case


def _locked_window(comm, size, flavour):
    """The window, and this rank's memory in it."""
    values = numbers(comm, size // 8) + 1
    window = MPI.Win.Allocate(size, comm=comm) if flavour == "Allocate" else MPI.Win.Create(values, comm=comm)
    memory = np.frombuffer(window.tomemory())
    memory[...] = values
    _windows.append(window)
    window.Lock_all()
    return window, memory


def fetch_and_op(comm, flavour):
    (window, memory), one, old, other = (
        _locked_window(comm, 8, flavour),
        np.ones(1, int),
        np.zeros(1, int),
        1 - comm.rank,
    )
    fetch, flush = window.Fetch_and_op, window.Flush

    def run(count):
        for _ in range(count):
            fetch(one, old, other)
            flush(other)
        return old, memory.view(int)

    return run


def window_access(comm, argument):
    flavour, name, size = argument
    (window, memory), data, other = _locked_window(comm, size, flavour), numbers(comm, size // 8), 1 - comm.rank
    access, flush = getattr(window, name), window.Flush

    def run(count):
        for _ in range(count):
            access(data, other)
            flush(other)
        return data, memory

    return run


def neighbour_alltoall(comm, size):
    grid = comm.Create_cart([comm.size], [True])
    return repeat(grid.Neighbor_alltoall, numbers(comm, 2 * size, "u1"), numbers(comm, 2 * size, "u1"))


def persistent(comm, argument):
    name, size = argument
    if name.startswith("Neighbor"):
        comm = comm.Create_cart([comm.size], [True])
    blocks = 1 if name == "Allreduce" else 2
    outgoing, incoming = (numbers(comm, blocks * size // 8) for _ in range(2))
    request = getattr(comm, name + "_init")(outgoing, incoming)
    start, wait = request.Start, request.Wait

    def run(count):
        for _ in range(count):
            start()
            wait()
        return outgoing, incoming  # mpi4py's request does not keep its buffers alive

    return run
