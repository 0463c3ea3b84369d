"""The timed operations: plain mpi4py, which every contestant runs unchanged.

A case is set up with a communicator, and returns a function that does the operation a given number of times.
"""

import sys
import threading
from pathlib import Path

import numpy as np
from mpi4py import MPI

sys.path.append(str(Path(__file__).resolve().parents[1] / "examples"))
import conjugate_gradient
import heat
import task_farm


def repeat(call, *arguments):
    def run(count):
        for _ in range(count):
            call(*arguments)

    return run


def ping_pong(comm, size, allocate=None, other=None):
    """Half the time of this is one way."""
    outgoing, incoming = (np.frombuffer(allocate(size), "u1") if allocate else np.empty(size, "u1") for _ in range(2))
    outgoing[...] = incoming[...] = 1
    return _alternate(comm, outgoing, incoming, other)


def _alternate(comm, outgoing, incoming, other=None):
    send, receive = comm.Send, comm.Recv
    first, other = (comm.rank == 0, 1 - comm.rank) if other is None else (other == "child", 0)

    def run(count):
        if first:
            for _ in range(count):
                send(outgoing, other)
                receive(incoming, other)
        else:
            for _ in range(count):
                receive(incoming, other)
                send(outgoing, other)

    return run


def allocated_ping_pong(comm, size):
    return ping_pong(comm, size, MPI.Alloc_mem)


def echo(comm, size):
    """Unlike the ping-pong's, these bytes are always new to the cache of the rank that gets them."""
    data = np.ones(size, "u1")
    return _alternate(comm, data, data)


def swap(comm, size):
    return repeat(comm.Sendrecv, np.ones(size, "u1"), 1 - comm.rank, 0, np.ones(size, "u1"))


def synchronous(comm, size):
    outgoing, incoming, other = np.ones(size, "u1"), np.ones(size, "u1"), 1 - comm.rank
    return repeat(lambda: MPI.Request.Waitall([comm.Irecv(incoming, other), comm.Issend(outgoing, other)]))


def face_ping_pong(comm, side):
    face = MPI.DOUBLE.Create_subarray([side] * 3, [side, 2, side - 2], [0, 1, 1]).Commit()
    return _alternate(comm, [np.ones([side] * 3), 1, face], [np.ones([side] * 3), 1, face])


def column_ping_pong(comm, rows):
    column = MPI.DOUBLE.Create_vector(rows, 1, 8).Commit()
    return _alternate(comm, [np.ones((rows, 8)), 1, column], [np.ones((rows, 8)), 1, column])


class Particle:
    def __init__(self):
        self.position, self.mass = (1.0, 2.0, 3.0), 4.5


OBJECTS = {
    "float": lambda: 2.5,
    "int": lambda: 123456,
    "str": lambda: "checkpoint-0042.h5",
    "tuple": lambda: (17, 0.25, "ok"),
    "list": lambda: [index * 0.5 for index in range(12)],
    "dict": lambda: {"step": 42, "time": 0.125, "name": "run-a", "done": False},
    "instance": Particle,
    "long list": lambda: [float(index) for index in range(20_000)],
    "array 800 B": lambda: np.ones(100),
    "array 8 kB": lambda: np.ones((32, 32)),
    "array 400 kB": lambda: np.ones(50_000),
    "array 24 MB": lambda: np.ones(3_000_000),
    "dict of arrays 8 MB": lambda: {"step": 3, "u": np.ones(500_000), "v": np.ones(500_000)},
}


def object_ping_pong(comm, name):
    value, send, receive, other = OBJECTS[name](), comm.send, comm.recv, 1 - comm.rank

    def run(count):
        if other:
            for _ in range(count):
                send(value, other)
                receive(None, other)
        else:
            for _ in range(count):
                receive(None, other)
                send(value, other)

    return run


def message_rate(comm, size, window=64):
    buffers, other = [np.ones(size, "u1") for _ in range(window)], 1 - comm.rank
    start, answer, token = (comm.Isend, comm.Recv, bytearray(1)) if other else (comm.Irecv, comm.Send, bytearray(1))

    def run(count):
        for _ in range(count):
            MPI.Request.Waitall([start(buffer, other) for buffer in buffers])
            answer(token, other)

    return run


def deep_queue(comm, depth):
    """Unmatched messages, taken in reverse order."""
    data = np.ones(1)

    def run(count):
        for _ in range(count):
            requests = [comm.Isend(data, 1, tag) for tag in range(depth)] if comm.rank == 0 else []
            for tag in reversed(range(depth * comm.rank)):
                comm.Recv(data, 0, tag)
            MPI.Request.Waitall(requests)
            comm.Barrier()

    return run


def threads(comm, number):
    runs = [ping_pong(comm.Dup(), 8) for _ in range(number)]

    def run(count):
        workers = [threading.Thread(target=own, args=(count,)) for own in runs]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()

    return run


def barrier(comm, _):
    return repeat(comm.Barrier)


def allreduce(comm, size):
    return repeat(comm.Allreduce, np.ones(size // 8), np.ones(size // 8))


def iallreduce(comm, size):
    source, target = np.ones(size // 8), np.ones(size // 8)
    return repeat(lambda: comm.Iallreduce(source, target).Wait())


def bcast(comm, size):
    """With a barrier, or the root would only be timed filling its queues."""
    data = np.ones(size, "u1")
    return repeat(lambda: (comm.Bcast(data), comm.Barrier()))


def reduce(comm, size):
    return repeat(comm.Reduce, np.ones(size // 8), np.ones(size // 8))


def scan(comm, size):
    return repeat(comm.Scan, np.ones(size // 8), np.ones(size // 8))


def reduce_scatter(comm, size):
    return repeat(comm.Reduce_scatter_block, np.ones(size // 8 * comm.size), np.ones(size // 8))


def gather(comm, size):
    return repeat(comm.Gather, np.ones(size, "u1"), np.ones(size * comm.size, "u1"))


def scatter(comm, size):
    return repeat(comm.Scatter, np.ones(size * comm.size, "u1"), np.ones(size, "u1"))


def allgather(comm, size):
    return repeat(comm.Allgather, np.ones(size, "u1"), np.ones(size * comm.size, "u1"))


def alltoall(comm, size):
    return repeat(comm.Alltoall, np.ones(size * comm.size, "u1"), np.ones(size * comm.size, "u1"))


def allgatherv(comm, size):
    counts = [size + rank for rank in range(comm.size)]
    return repeat(comm.Allgatherv, np.ones(counts[comm.rank], "u1"), [np.ones(sum(counts), "u1"), counts])


def object_allreduce(comm, name):
    return repeat(comm.allreduce, OBJECTS[name]())


def object_allgather(comm, name):
    return repeat(comm.allgather, OBJECTS[name]())


def split(comm, _):
    return repeat(lambda: comm.Split(0, -comm.rank).Free())


def indexed_type(_, blocks):
    lengths, starts = [2] * blocks, list(range(0, 3 * blocks, 3))
    return repeat(lambda: MPI.DOUBLE.Create_indexed(lengths, starts).Commit().Free())


def subgroup(comm, _):
    group = comm.Get_group()
    return repeat(lambda: group.Incl([0]).Free())


def locked_put(comm, size):
    window, data, other = MPI.Win.Allocate_shared(size, comm=comm), np.ones(size, "u1"), 1 - comm.rank
    return repeat(lambda: (window.Lock(other), window.Put(data, other), window.Unlock(other)))


def heat_equation(comm, rows):
    return repeat(heat.solve, comm, rows, 100)


def solver(comm, points):
    return repeat(conjugate_gradient.solve, comm, points)


def farm(comm, tasks):
    return repeat(task_farm.farm, comm, tasks)
