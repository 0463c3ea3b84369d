"""Buffers that overlap give the result of sending a copy."""

import itertools

import numpy as np
from harness import on_ranks

from pyrte import MPI

SPACED = MPI.LONG.Create_resized(0, 16).Commit()


def memory_of(comm, size):
    return np.random.default_rng(comm.rank).integers(1000, size=size)


def check_against_a_copy(comm, size, call, label):
    """`call(source, target)` gets one array twice, and then two arrays that start out equal."""
    shared, apart = memory_of(comm, size), memory_of(comm, size)
    for source, target in ((shared, shared), (memory_of(comm, size), apart)):
        request = call(source, target)
        assert request is None or request.Wait()
    assert (shared == apart).all(), label


@on_ranks(1, 2, transports=("sm", "tcp"))
def test_sendrecv(comm):
    right, left = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    backwards = MPI.LONG.Create_resized(0, -8).Commit()
    for count in (3, 3000, 200_000):
        places = [(0, MPI.LONG), (count // 3, MPI.LONG), (0, SPACED), (2, SPACED), (count, backwards)]
        for (start, sent), (end, received) in itertools.product(places, repeat=2):
            for method in (comm.Sendrecv, comm.Isendrecv):

                def call(source, target, method=method, specs=(start, count, sent, end, received)):
                    start, count, sent, end, received = specs
                    return method([source[start:], count, sent], right, 0, [target[end:], count, received], left)

                check_against_a_copy(comm, 2 * count + 2, call, (method, count, start, end))


def collectives(comm, count, sent, received):
    """name -> (arguments after the buffer to send, those after the buffer to receive, and the rest)"""
    size, root = comm.size, comm.size - 1
    counts, forwards = [count] * size, [count * rank for rank in range(size)]
    one, other = [count, sent], [count, received]
    spread, collected = [counts, forwards, sent], [counts, forwards[::-1], received]
    calls = {
        "Gather": (one, other, [root]),
        "Gatherv": (one, collected, [root]),
        "Scatter": (one, other, [root]),
        "Scatterv": (spread, other, [0]),
        "Allgather": (one, other, []),
        "Allgatherv": (one, collected, []),
        "Alltoall": (one, other, []),
        "Alltoallv": (spread, collected, []),
        "Alltoallw": (
            [counts, [start * sent.extent for start in forwards], [sent] * size],
            [counts, [start * received.extent for start in forwards[::-1]], [received] * size],
            [],
        ),
        "Reduce": (one, other, [MPI.SUM, root]),
        "Reduce_scatter": ([count * size, sent], other, [counts]),
    }
    return calls | dict.fromkeys(("Allreduce", "Scan", "Exscan", "Reduce_scatter_block"), (one, other, []))


def check_collectives(comm, counts, names=None):
    kinds = [(MPI.LONG, MPI.LONG), (MPI.LONG, SPACED), (SPACED, MPI.LONG)]
    for count, (sent, received) in itertools.product(counts, kinds):
        for name, specs in collectives(comm, count, sent, received).items():
            if names is not None and name not in names:
                continue
            shifts = [(0, 0), (1, 0), (0, count // 2), (count * comm.rank, 0)]
            for (start, end), form in itertools.product(shifts, (name, "I" + name.lower())):

                def call(source, target, form=form, start=start, end=end, specs=specs):
                    return getattr(comm, form)([source[start:], *specs[0]], [target[end:], *specs[1]], *specs[2])

                check_against_a_copy(comm, 3 * count * comm.size, call, (form, count, start, end))


@on_ranks(1, 2, 3)
def test_collectives(comm):
    check_collectives(comm, (4, 300, 24_000) if comm.size > 2 else (4, 40_000))


@on_ranks(4)
def test_collectives_between_two_groups(comm):
    inter = comm.Split(comm.rank % 2).Create_intercomm(0, comm, 1 - comm.rank % 2)
    check_collectives(inter, (4,), ("Allreduce", "Allgather", "Alltoall", "Reduce_scatter_block"))
    check_against_a_copy(comm, 200_000, inter.Allreduce, "large")


def test_reduce_local():
    for start, end in ((0, 0), (0, 1), (1, 0), (0, 500)):
        memory = np.arange(1500)
        expected = memory[start:][:1000] + memory[end:][:1000]
        MPI.SUM.Reduce_local(memory[start:][:1000], memory[end:][:1000])
        assert (memory[end:][:1000] == expected).all()
