"""Checking that a message moves by RDMA."""

import random

from paths_taken import paths_taken

SIZE = 1 << 20


def pattern(seed, size=SIZE):
    return random.Random(seed).randbytes(size)


def read_by_rdma(comm, memory, seed):
    """Rank 0 fills its memory and sends it. No byte may pass through a buffer on its way into rank 1's."""
    if comm.rank == 0:
        memory[:] = pattern(seed, len(memory))
    with paths_taken() as taken:
        comm.Recv(memory, 0) if comm.rank else comm.Send(memory, 1)
    assert bytes(memory) == pattern(seed, len(memory))
    assert taken["rdma_bytes"] == comm.rank * len(memory) and not (taken["stream"] or taken["eager"])
