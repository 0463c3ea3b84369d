"""What programs do every day, on any number of ranks: cases as in cases.py."""

import time

import numpy as np
from cases import repeat
from mpi4py import MPI
from payloads import OBJECTS, numbers


def _neighbours(comm):
    return (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size


def object_ring(comm, name):
    after, before = _neighbours(comm)
    return repeat(comm.sendrecv, OBJECTS[name](), after, 0, None, before)


def object_round(comm, name):
    """Hand out, and collect."""
    parts = [OBJECTS[name]() for _ in range(comm.size)]
    return repeat(lambda: comm.gather(comm.scatter(parts)))


def object_bcast(comm, name):
    value = OBJECTS[name]()
    return repeat(lambda: (comm.bcast(value), comm.Barrier()))


def _pencils(comm, shape, axis):
    """A datatype for each rank's share of that axis."""
    edges = [shape[axis] * rank // comm.size for rank in range(comm.size + 1)]
    types = []
    for rank in range(comm.size):
        sizes, starts = list(shape), [0] * len(shape)
        sizes[axis], starts[axis] = edges[rank + 1] - edges[rank], edges[rank]
        types.append(MPI.C_DOUBLE_COMPLEX.Create_subarray(shape, sizes, starts).Commit())
    return [numbers(comm, shape, "c16"), types]


def transpose(comm, argument):
    """As in a parallel FFT of a cube: the first axis is distributed before, and `axis` afterwards."""
    side, axis = argument
    before, after = [side] * 3, [side] * 3
    before[0] = after[axis] = side * (comm.rank + 1) // comm.size - side * comm.rank // comm.size
    return repeat(comm.Alltoallw, _pencils(comm, before, axis), _pencils(comm, after, 0))


def column_scatter(comm, rows):
    """A matrix goes out and comes back, in blocks of 24 columns."""
    block = MPI.DOUBLE.Create_vector(rows, 24, 24 * comm.size).Create_resized(0, 24 * 8).Commit()
    matrix, result = ([numbers(comm, (rows, 24 * comm.size)) + shift, 1, block] for shift in (0, 1))
    mine = numbers(comm, (rows, 24))
    return repeat(lambda: (comm.Scatter(matrix, mine), comm.Gather(mine, result), mine, result))


def v_form(comm, argument):
    name, size = argument
    counts = [size // 8 + 37 * rank for rank in range(comm.size)]
    mine, everyone = numbers(comm, counts[comm.rank]), [numbers(comm, sum(counts)), counts]
    if name == "Alltoallv":
        incoming = [counts[comm.rank]] * comm.size
        return repeat(comm.Alltoallv, everyone, [numbers(comm, sum(incoming)), incoming])
    if name == "Reduce_scatter":
        return repeat(comm.Reduce_scatter, everyone[0], mine, counts)
    return repeat(getattr(comm, name), *((everyone, mine) if name == "Scatterv" else (mine, everyone)))


def ibcast(comm, size):
    """Each rank is the root in turn, so that none can run ahead."""
    data = [numbers(comm, size, "u1") for _ in range(comm.size)]
    return repeat(lambda: ([comm.Ibcast(one, root).Wait() for root, one in enumerate(data)], data))


def ibarrier(comm, _):
    return repeat(lambda: comm.Ibarrier().Wait())


def persistent_halo(comm, size):
    after, before = _neighbours(comm)
    rows = numbers(comm, (4, size // 8))
    requests = [comm.Recv_init(rows[0], before, 0), comm.Recv_init(rows[3], after, 1)]
    requests += [comm.Send_init(rows[2], after, 0), comm.Send_init(rows[1], before, 1)]
    return repeat(lambda: (MPI.Prequest.Startall(requests), MPI.Request.Waitall(requests), rows))


def shift_in_place(comm, size):
    after, before = _neighbours(comm)
    return repeat(comm.Sendrecv_replace, numbers(comm, size // 8), after, 0, before)


def split_by_node(comm, _):
    def split():
        node = comm.Split_type(MPI.COMM_TYPE_SHARED)
        place = node.rank, node.size
        node.Free()
        return place

    return repeat(split)


def allreduce_in_place(comm, argument):
    dtype, operation, size = argument
    data = numbers(comm, size // np.dtype(dtype).itemsize, dtype)
    return repeat(comm.Allreduce, MPI.IN_PLACE, data, getattr(MPI, operation))


def _compute(seconds):
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass


def isend_and_compute(comm, size):
    """The receiver can begin its 10 ms of work only when it has the message. The sender begins its own at once."""
    data = numbers(comm, size // 8)

    def step():
        request = comm.Isend(data, 1) if comm.rank == 0 else comm.Irecv(data, 0)
        if comm.rank:
            request.Wait()
        _compute(0.01)
        request.Wait()
        comm.Barrier()
        return data

    return repeat(step)


def futures(comm, tasks):
    from mpi4py.futures import MPICommExecutor

    def pool():
        with MPICommExecutor(comm) as executor:
            return executor and list(executor.map(abs, range(-tasks, 0)))

    return repeat(pool)
