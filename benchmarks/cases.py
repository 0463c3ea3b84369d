"""The timed operations: plain mpi4py, which every contestant runs unchanged.

A case is set up with a communicator, and returns a function that does the operation a given number of times. That
function returns the results, which are compared between the contestants.
"""

import sys
import threading
from pathlib import Path

import numpy as np
from mpi4py import MPI
from payloads import OBJECTS, numbers

sys.path.append(str(Path(__file__).resolve().parents[1] / "examples"))
import conjugate_gradient
import heat
import task_farm


def repeat(call, *arguments):
    def run(count):
        for _ in range(count - 1):
            call(*arguments)
        return call(*arguments), arguments

    return run


def ping_pong(comm, size, allocate=None, other=None):
    """Half the time of this is one way."""
    outgoing, incoming = (np.frombuffer(allocate(size), "u1") if allocate else np.empty(size, "u1") for _ in range(2))
    outgoing[...], incoming[...] = numbers(MPI.COMM_SELF, size, "u1"), 0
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
        return incoming

    return run


def allocated_ping_pong(comm, size):
    return ping_pong(comm, size, MPI.Alloc_mem)


def echo(comm, size):
    """Unlike the ping-pong's, these bytes are always new to the cache of the rank that gets them."""
    data = numbers(comm, size, "u1")
    return _alternate(comm, data, data)


def swap(comm, size):
    return repeat(comm.Sendrecv, numbers(comm, size, "u1"), 1 - comm.rank, 0, numbers(comm, size, "u1"))


def synchronous(comm, size):
    outgoing, incoming, other = numbers(comm, size, "u1"), numbers(comm, size, "u1"), 1 - comm.rank
    return repeat(lambda: (MPI.Request.Waitall([comm.Irecv(incoming, other), comm.Issend(outgoing, other)]), incoming))


def face_ping_pong(comm, side):
    face = MPI.DOUBLE.Create_subarray([side] * 3, [side, 2, side - 2], [0, 1, 1]).Commit()
    return _alternate(comm, [numbers(comm, [side] * 3), 1, face], [numbers(comm, [side] * 3), 1, face])


def column_ping_pong(comm, rows):
    column = MPI.DOUBLE.Create_vector(rows, 1, 8).Commit()
    return _alternate(comm, [numbers(comm, (rows, 8)), 1, column], [numbers(comm, (rows, 8)), 1, column])


def object_ping_pong(comm, name):
    value, send, receive, other = OBJECTS[name](), comm.send, comm.recv, 1 - comm.rank

    def run(count):
        if other:
            for _ in range(count - 1):
                send(value, other)
                receive(None, other)
            return send(value, other), receive(None, other)
        for _ in range(count - 1):
            receive(None, other)
            send(value, other)
        return receive(None, other), send(value, other)

    return run


def message_rate(comm, size, window=64):
    buffers, other = [numbers(comm, size, "u1") for _ in range(window)], 1 - comm.rank
    start, answer, token = (comm.Isend, comm.Recv, bytearray(1)) if other else (comm.Irecv, comm.Send, bytearray(1))

    def run(count):
        for _ in range(count):
            MPI.Request.Waitall([start(buffer, other) for buffer in buffers])
            answer(token, other)
        return buffers

    return run


def deep_queue(comm, depth):
    """Unmatched messages, taken in reverse order."""
    data = numbers(comm, 2)

    def run(count):
        for _ in range(count):
            requests = [comm.Isend(data, 1, tag) for tag in range(depth)] if comm.rank == 0 else []
            for tag in reversed(range(depth * comm.rank)):
                comm.Recv(data, 0, tag)
            MPI.Request.Waitall(requests)
            comm.Barrier()
        return data

    return run


def threads(comm, number):
    runs = [ping_pong(comm.Dup(), 8) for _ in range(number)]

    def run(count):
        workers = [threading.Thread(target=own, args=(count,)) for own in runs]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
        return [own(0) for own in runs]

    return run


def barrier(comm, _):
    return repeat(comm.Barrier)


def allreduce(comm, size):
    return repeat(comm.Allreduce, numbers(comm, size // 8), numbers(comm, size // 8))


def iallreduce(comm, size):
    source, target = numbers(comm, size // 8), numbers(comm, size // 8)
    return repeat(lambda: (comm.Iallreduce(source, target).Wait(), target))


def bcast(comm, size):
    """With a barrier, or the root would only be timed filling its queues."""
    data = numbers(comm, size, "u1")
    return repeat(lambda: (comm.Bcast(data), comm.Barrier(), data))


def reduce(comm, size):
    return repeat(comm.Reduce, numbers(comm, size // 8), numbers(comm, size // 8))


def scan(comm, size):
    return repeat(comm.Scan, numbers(comm, size // 8), numbers(comm, size // 8))


def reduce_scatter(comm, size):
    return repeat(comm.Reduce_scatter_block, numbers(comm, size // 8 * comm.size), numbers(comm, size // 8))


def gather(comm, size):
    return repeat(comm.Gather, numbers(comm, size, "u1"), numbers(comm, size * comm.size, "u1"))


def scatter(comm, size):
    return repeat(comm.Scatter, numbers(comm, size * comm.size, "u1"), numbers(comm, size, "u1"))


def allgather(comm, size):
    return repeat(comm.Allgather, numbers(comm, size, "u1"), numbers(comm, size * comm.size, "u1"))


def alltoall(comm, size):
    return repeat(comm.Alltoall, numbers(comm, size * comm.size, "u1"), numbers(comm, size * comm.size, "u1"))


def allgatherv(comm, size):
    counts = [size + rank for rank in range(comm.size)]
    return repeat(comm.Allgatherv, numbers(comm, counts[comm.rank], "u1"), [numbers(comm, sum(counts), "u1"), counts])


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
    window, data, other = MPI.Win.Allocate_shared(size, comm=comm), numbers(comm, size, "u1"), 1 - comm.rank
    memory = np.frombuffer(window.tomemory(), "u1")
    return repeat(lambda: (window.Lock(other), window.Put(data, other), window.Unlock(other), memory))


def heat_equation(comm, rows):
    return repeat(heat.solve, comm, rows, 100)


def solver(comm, points):
    return repeat(conjugate_gradient.solve, comm, points)


def farm(comm, tasks):
    return repeat(task_farm.farm, comm, tasks)
