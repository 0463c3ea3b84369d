"""Every collective, against the same arithmetic done by one rank."""

import operator
import random
import time

import numpy as np

from pyrte import MPI


def values(rank, count):
    return np.random.default_rng(rank).integers(-1000, 1000, count)


def check_buffer_collectives(comm, counts=(0, 1, 700, 9001, 150_001)):
    ranks, me = range(comm.size), comm.rank
    for count, blocking in ((count, blocking) for count in counts for blocking in (True, False)):

        def call(name, *arguments, blocking=blocking, **options):
            result = getattr(comm, name if blocking else "I" + name.lower())(*arguments, **options)
            assert blocking or result.Wait()

        everyone, root = np.array([values(rank, count) for rank in ranks]), count % comm.size
        mine, one, many = everyone[me].copy(), np.zeros(count, int), np.zeros_like(everyone)
        call("Bcast", data := mine.copy(), root)
        assert (data == everyone[root]).all()
        call("Reduce", mine, one, MPI.MAX, root)
        assert me != root or (one == everyone.max(0)).all()
        call("Allreduce", mine, one)
        call("Allreduce", MPI.IN_PLACE, data := mine.copy())
        assert (one == everyone.sum(0)).all() and (data == one).all()
        call("Scan", mine, one)
        assert (one == everyone[: me + 1].sum(0)).all()
        call("Exscan", mine, one)
        assert me == 0 or (one == everyone[:me].sum(0)).all()
        call("Gather", mine, many, root)
        assert me != root or (many == everyone).all()
        call("Scatter", everyone, one, root)
        assert (one == mine).all()
        call("Allgather", mine, many := np.zeros_like(everyone))
        assert (many == everyone).all()
        call("Alltoall", everyone + me, many)
        assert (many == mine + np.c_[: comm.size]).all()
        call("Reduce_scatter_block", everyone + me, one)
        assert (one == comm.size * mine + sum(ranks)).all()
        sizes = [count * rank // comm.size for rank in ranks]
        call("Allgatherv", mine[: sizes[me]], [ragged := np.zeros(sum(sizes), int), sizes])
        assert (ragged == np.concatenate([row[:size] for row, size in zip(everyone, sizes, strict=True)])).all()
        assert (mine == everyone[me]).all()


def check_object_collectives(comm, count=100_000):
    ranks, me, last = list(range(comm.size)), comm.rank, comm.size - 1
    assert comm.allreduce([me]) == comm.allgather(me) == ranks
    assert comm.reduce(str(me), root=last) == ("".join(map(str, ranks)) if me == last else None)
    assert comm.scan([me], operator.iadd) == ranks[: me + 1]
    assert comm.exscan([me], operator.iadd) == (ranks[:me] or None)
    assert comm.allreduce(2**70) == comm.size * 2**70
    assert comm.allreduce((me % 2, me), MPI.MAXLOC) == (min(last, 1), min(last, 1))
    assert comm.alltoall([(me, other) for other in ranks]) == [(other, me) for other in ranks]
    assert comm.scatter(ranks if me == last else None, last) == me
    assert comm.gather(me, last) == (ranks if me == last else None)
    large = np.full(count, me)
    assert (comm.bcast(large, last) == last).all()
    assert (comm.allreduce(large, operator.iadd) == sum(ranks)).all()
    assert [array[-1] for array in comm.allgather(large)] == ranks
    assert (large == me).all()


def check_order_and_bits(comm, counts=(1, 20_000)):
    def compose(left, right, _):
        a, b = (np.frombuffer(buffer, int).reshape(-1, 2, 2) for buffer in (left, right))
        b[...] = a @ b

    matrix, op = MPI.LONG.Create_contiguous(4).Commit(), MPI.Op.Create(compose, commute=False)
    for count in counts:
        everyone = [values(rank, 4 * count).reshape(-1, 2, 2) % 3 for rank in range(comm.size)]
        expected, result = everyone[0], np.zeros((count, 2, 2), int)
        for factor in everyone[1:]:
            expected = expected @ factor
        comm.Allreduce([everyone[comm.rank], matrix], [result, matrix], op)
        assert (result == expected).all()
        comm.Reduce([everyone[comm.rank], matrix], [result := result * 0, matrix], op, comm.size - 1)
        assert comm.rank != comm.size - 1 or (result == expected).all()
        inexact, totals = (
            np.random.default_rng(comm.rank).normal(size=4 * count) * 10.0 ** (comm.rank % 9),
            np.zeros((2, 4 * count)),
        )
        comm.Allreduce(inexact, totals[0])
        comm.Allreduce(inexact, totals[1])
        assert len({*comm.allgather(totals[0].tobytes()), totals[1].tobytes()}) == 1


def mix_collectives(comm, seed, turns):
    """Ranks drift apart, so that messages come early and late, and roots run ahead."""
    draw, own, ranks, pending = random.Random(seed), random.Random(comm.rank), np.c_[: comm.size], []
    for turn in range(turns):
        count, root = int(2 ** draw.uniform(0, 16)), draw.randrange(comm.size)
        everyone = np.arange(count) * (ranks + 1) + turn
        mine, one, many = everyone[comm.rank], np.zeros(count, int), np.zeros_like(everyone)
        name, arguments, result, expected = draw.choice([
            ("Bcast", [data := mine.copy(), root], data, everyone[root]),
            ("Reduce", [mine, one, MPI.SUM, root], one, everyone.sum(0) * (comm.rank == root)),
            ("Allreduce", [mine, one], one, everyone.sum(0)),
            ("Allgather", [mine, many], many, everyone),
            ("Gather", [mine, many, root], many, everyone * (comm.rank == root)),
            ("Alltoall", [everyone + comm.rank, many], many, mine + ranks),
            ("Reduce_scatter_block", [everyone, one], one, comm.size * mine),
        ])  # fmt: skip
        if own.random() < 0.03:
            time.sleep(0.002)
        if draw.random() < 0.3:
            pending.append((getattr(comm, "I" + name.lower())(*arguments), result, expected, name))
        else:
            getattr(comm, name)(*arguments)
            pending.append((MPI.Request(), result, expected, name))
        while len(pending) > (3 if turn < turns - 1 else 0):
            request, result, expected, name = pending.pop(own.randrange(len(pending)))
            assert request.Wait() and (result == expected).all(), (seed, turn, name)
