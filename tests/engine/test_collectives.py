"""Collectives: their results, their overlap with each other, and their errors."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from collective_checks import (
    check_buffer_collectives,
    check_object_collectives,
    check_order_and_bits,
    mix_collectives,
    values,
)
from harness import ALL_TRANSPORTS, on_ranks

from pyrte import MPI


@on_ranks(1, 2, 3, 7, transports=ALL_TRANSPORTS)
def test_every_collective(comm):
    check_buffer_collectives(comm)
    check_object_collectives(comm)
    check_order_and_bits(comm)


@on_ranks(2, 5, transports=("sm", "tcp"))
def test_large_collectives_in_place_and_with_gaps(comm):
    """Items of 24 bytes straddle every boundary between slices, cells and packets."""
    ranks, me, count = range(comm.size), comm.rank, 50_003
    triple = MPI.LONG.Create_contiguous(3).Commit()
    spaced = triple.Create_resized(0, 32).Commit()
    everyone = np.array([values(rank, 4 * count).reshape(-1, 4) for rank in ranks])
    for blocking in (True, False):

        def check(name, data, expected, *arguments, blocking=blocking):
            expected = np.concatenate([expected[..., :3], data[..., 3:]], axis=-1)
            buffers = [[data, spaced]] if name == "Bcast" else [MPI.IN_PLACE, [data, spaced]]
            result = getattr(comm, name if blocking else "I" + name.lower())(*buffers, *arguments)
            assert (blocking or result.Wait()) and (data == expected).all(), name

        check("Bcast", everyone[me].copy(), everyone[1], 1)
        check("Allreduce", everyone[me].copy(), everyone.sum(0))
        check("Scan", everyone[me].copy(), everyone[: me + 1].max(0), MPI.MAX)
        check("Allgather", everyone * (np.arange(comm.size) == me)[:, None, None], everyone)
    shares = [count * rank // sum(ranks) for rank in ranks]  # the first is empty
    data = everyone[me, : sum(shares), :3].copy()
    comm.Reduce_scatter(MPI.IN_PLACE, [data, triple], shares)
    assert (data[: shares[me]] == everyone.sum(0)[sum(shares[:me]) :][: shares[me], :3]).all()


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("call", ["Bcast(a)", "Allreduce(MPI.IN_PLACE, a)"])
@pytest.mark.parametrize("sizes", [(3 << 17, 6 << 17), (6 << 17, 3 << 17)])
def test_sizes_that_differ_by_whole_slices_are_an_error(lab, ranks, call, sizes):
    code = f"""
        from mpi4py import MPI
        a = bytearray({sizes}[MPI.COMM_WORLD.rank > 0])
        MPI.COMM_WORLD.{call}
        MPI.COMM_WORLD.Barrier()
    """
    result = lab.pyrte("-n", ranks, lab.script(code)).result()
    report = result.stderr.partition("ranks disagree")[2]
    assert result.returncode == 1 and any(f"{size} bytes" in report for size in sizes), result.stderr


@on_ranks(3)
def test_scatter_and_gather_may_have_room_to_spare(comm):
    for count in (2, 100_000):
        everyone = np.arange(1, 1 + comm.size * count).reshape(-1, count)
        comm.Scatter(everyone, one := np.zeros(count + 3, int), 1)
        assert (one[:count] == everyone[comm.rank]).all() and not one[count:].any()
        comm.Igather(everyone[comm.rank], many := np.zeros((comm.size, count + 3), int), 1).Wait()
        assert comm.rank != 1 or ((many[:, :count] == everyone).all() and not many[:, count:].any())
        comm.Allgather(everyone[comm.rank], many := np.zeros((comm.size, count + 3), int))
        assert (many[:, :count] == everyone).all() and not many[:, count:].any()
    if comm.rank == 2:
        with pytest.raises(MPI.Exception, match="16 bytes from rank 0 does not fit in 8"):
            comm.Scatter(None, np.zeros(1))
    else:
        comm.Scatter(np.zeros(6), np.zeros(2))


@on_ranks(2, 5, 33)
def test_small_collectives_that_repeat(comm):
    """They move to a faster path after a few calls, which must give the same bits, and give way to large values."""
    inexact, results = np.random.default_rng(comm.rank).normal(size=40) * 10.0**comm.rank, set()
    for own in [comm.Dup() for _ in range(66 if comm.size < 9 else 5)]:  # more than there are boards
        for turn in range(12):
            own.Allreduce(MPI.IN_PLACE, total := inexact.copy())
            results.add((total.tobytes(), own.allreduce(inexact[0])))
            large = [bytes(5000 * (turn % 3 == 0 == rank)) for rank in range(comm.size)]
            assert own.allgather(large[comm.rank]) == own.allreduce([large[comm.rank]]) == large
            own.Barrier()
        own.Free()
    assert len(set().union(*comm.allgather(results))) == 1


@on_ranks(2, 3, 8)
def test_buffer_collectives_on_the_faster_path(comm):
    for _ in range(10):
        comm.Barrier()
    check_buffer_collectives(comm, (0, 1, 5, 6, 70, 71, 300, 512, 513, 1024, 4096, 4097, 3))
    everyone = np.array([values(rank, 40 * comm.size).reshape(-1, 40) for rank in range(comm.size)])
    comm.Alltoall(MPI.IN_PLACE, data := everyone[comm.rank].copy())
    assert (data == everyone[:, comm.rank]).all()
    comm.Reduce_scatter_block(MPI.IN_PLACE, data := everyone[comm.rank].copy())
    assert (data[0] == everyone.sum(0)[comm.rank]).all()


@on_ranks(3)
def test_errors_on_the_faster_path(comm):
    for _ in range(20):
        comm.Barrier()
    with pytest.raises(MPI.Exception, match=r"rank \d called Allreduce\(op=SUM, 16 bytes"):
        comm.Allreduce(MPI.IN_PLACE, np.ones(1 + (comm.rank == 1)))
    if comm.rank:
        with pytest.raises(MPI.Exception, match="rank 0 has finished"):
            comm.Barrier()


@on_ranks(6)
def test_on_derived_communicators(comm):
    half = comm.Split(comm.rank % 2, -comm.rank)
    assert half.allgather(comm.rank) == [4 + comm.rank % 2, 2 + comm.rank % 2, comm.rank % 2]
    check_buffer_collectives(half, (5, 40_000))
    inter = half.Create_intercomm(0, comm, 5 - comm.rank % 2)
    assert inter.allreduce(comm.rank) == (6 if comm.rank % 2 else 9)
    assert inter.Merge(comm.rank % 2).allgather(comm.rank) == [4, 2, 0, 5, 3, 1]
    grid = comm.Create_cart([2, 3], [False, True])
    assert grid.Shift(1, 1) == tuple(comm.rank // 3 * 3 + (comm.rank + step) % 3 for step in (-1, 1))
    assert grid.Sub([True, False]).allgather(comm.rank) == [comm.rank % 3, comm.rank % 3 + 3]


@on_ranks(3)
def test_non_blocking_collectives_overlap(comm):
    results = [np.zeros(count, int) for count in (3, 200_000, 50)]
    requests = [comm.Iallreduce(np.full(len(result), comm.rank + 1), result) for result in results]
    assert comm.allreduce(1) == 3
    while not requests[comm.rank].Test():
        pass
    MPI.Request.Waitall(requests)
    assert all((result == 6).all() for result in results)


@on_ranks(2, 3, 9)
def test_a_random_mix_of_collectives_in_two_threads(comm):
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(mix_collectives, [comm.Dup(), comm.Dup()], (1, 2), (200, 200)))


@on_ranks(2)
def test_a_waiting_thread_lets_another_finish_its_collective(comm):
    """The main thread starts each receive just as the other's Barrier fills, and needs it to make one more."""
    own = comm.Dup()
    if comm.rank:
        for turn in range(3000):
            comm.send(turn, 0) if turn % 3 == 2 else own.Barrier()
        return
    with ThreadPoolExecutor(1) as thread:
        barriers = thread.submit(lambda: [own.Barrier() for _ in range(2000)])
        assert [comm.recv() for _ in range(1000)] == list(range(2, 3000, 3))
        barriers.result()


@on_ranks(4)
def test_one_array_per_node(comm):
    node = comm.Split_type(MPI.COMM_TYPE_SHARED)
    window = MPI.Win.Allocate_shared(8 * 1000 * (node.rank == 0), 8, comm=node)
    array = np.frombuffer(window.Shared_query(0)[0], int)
    array[1 + node.rank :: node.size] = node.rank
    for _ in range(2000):
        window.Lock(0)
        array[0] += 1
        window.Unlock(0)
    window.Fence()
    assert array[0] == 2000 * node.size and (array[1:] == np.arange(999) % node.size).all()
    window.Fence()
    window.Put(np.array([-node.rank]), 0, node.rank)
    window.Fence()
    window.Get(copy := np.zeros(4, int), 0)
    assert copy.tolist() == [0, -1, -2, -3]
    window.Get([copy, 2, MPI.LONG], 0, (1, 1, MPI.LONG.Create_vector(2, 1, 2).Commit()))
    assert copy.tolist() == [-1, -3, -2, -3]
    for start in (-1, 997, 1001):
        with pytest.raises(MPI.Exception, match="window of 8000 bytes"):
            window.Put(copy, 0, start)
    window.Free()


@pytest.mark.parametrize(
    ("first", "second", "named"),
    [
        ("Allreduce(a, b)", "Allreduce(a, b, MPI.MAX)", ["Allreduce(op=SUM", "Allreduce(op=MAX"]),
        ("Bcast(a)", "Bcast(a[:2])", ["32 bytes", "16 bytes"]),
        ("Barrier()", "Allgather(a[:2], b)", ["Barrier()", "Allgather("]),
        ("Bcast(a, 0)", "Bcast(a, 1)", ["Bcast(root=0", "Bcast(root=1"]),
        ("Bcast(a, 1)", "Bcast(a, 0)", ["Bcast(root=0", "Bcast(root=1"]),
        ("bcast(1)", "Bcast(a)", ["bcast(root=0", "Bcast(root=0"]),
    ],
)
def test_a_disagreement_names_both_sides(lab, first, second, named):
    code = f"""
        from array import array
        from mpi4py import MPI
        comm, a, b = MPI.COMM_WORLD, array("d", [1] * 4), array("d", [1] * 4)
        comm.{second} if comm.rank else comm.{first}
    """
    result = lab.pyrte("-n", 2, lab.script(code)).result()
    report = result.stderr.partition("ranks disagree")[2] or result.stderr.partition("deadlock")[2]
    assert result.returncode == 1 and all(side in report for side in named), result.stderr
