"""Handles as integers, and the ids of communicators."""

import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from harness import on_ranks

from pyrte import MPI
from pyrte._engine import context_id

comm = MPI.COMM_SELF
MAKERS = [
    comm.Dup,
    lambda: comm.Create_cart([1]),
    MPI.INT.Dup,
    lambda: comm.group.Incl([0]),
    MPI.Info.Create,
    lambda: MPI.Op.Create(max),
    lambda: MPI.Comm.Create_errhandler(print),
    lambda: MPI.Win.Allocate_shared(8),
    lambda: comm.Send_init(b"", 0),
]


@pytest.mark.parametrize("make", MAKERS)
def test_a_number_stands_for_one_object_and_is_not_reused(make):
    seen = set()
    for _ in range(50):
        made = make()
        kind, number = type(made), made.handle
        assert number == made.toint() == made.py2f() == kind(made).handle and 0 < number < 2**31
        assert kind.fromhandle(number) == kind.fromint(number) == kind.f2py(number) == made
        assert number not in seen
        seen.add(number)
        made.Free()
        assert made.handle == 0 and not kind.fromhandle(0)
        with pytest.raises(ValueError, match="did not make or has freed"):
            kind.fromhandle(number)


def test_foreign_numbers_are_refused():
    for number in (1, -1, 0x44000000, id(comm), 2**70):
        with pytest.raises(ValueError, match="did not make"):
            MPI.Comm.f2py(number)
    with pytest.raises(ValueError, match="that of a Datatype"):
        MPI.Comm.fromhandle(MPI.INT.handle)
    with pytest.raises(ValueError, match="that of a Comm"):
        MPI.Request.fromint(comm.handle)


def test_freeing_one_handle_of_a_shared_object_keeps_its_number():
    for get in (comm.Get_group, comm.Get_errhandler, lambda: MPI.Group(MPI.GROUP_EMPTY)):
        number = get().handle
        get().Free()
        assert get().handle == number and type(get()).fromhandle(number) == get()


def test_a_completed_request_lets_go_of_its_number_and_its_buffer():
    array = np.zeros(3)
    alive, request = weakref.ref(array), comm.Irecv(array)
    number = request.handle
    comm.Send(np.ones(3), 0)
    MPI.Request.fromhandle(number).Wait()
    del array, request
    assert alive() is None
    with pytest.raises(ValueError, match="has freed"):
        MPI.Request.fromhandle(number)


def ask_for_handles():
    request, message = comm.isend(1, 0), comm.mprobe()
    assert request.handle != message.handle and message.recv() == 1 and request.Wait()
    split = comm.Split()
    group = split.group
    assert group.handle != split.handle
    group.Free()
    split.Free()


@pytest.mark.parametrize(
    "work",
    [
        lambda _: ask_for_handles(),
        lambda turn: comm.Create_group(comm.group, turn).Free(),
        lambda turn: MPI.Intracomm.Create_from_group(comm.group, str(turn)).Free(),
    ],
)
def test_nothing_is_kept_per_call(work):
    blocks = []
    for start in (0, 2000):
        for turn in range(start, start + 2000):
            work(turn)
        gc.collect()
        blocks.append(sys.getallocatedblocks())
    assert blocks[1] - blocks[0] < 200


def test_ids_are_the_same_on_every_python():
    assert context_id(1, -2, b"three", 2**100) == 0xAA91AD4B6051A70C
    assert context_id(range(3)) == context_id((0, 1, 2))
    inputs = [(-1,), (-2,), (0,), (2**61 - 1,), (2**64,), (0, 0), ((0,), 0), (0, (0,)), (1, 2), (2, 1)]
    assert len({context_id(*parts) for parts in inputs}) == len(inputs)


@on_ranks(6)
def test_communicators_from_groups_repeatedly_and_in_threads(comm):
    def make_many(tag):
        ranks = [5, 0, 3, 1, 4] if tag else range(6)
        group = comm.group.Incl(ranks)
        made = [comm.Create_group(group, tag) for _ in range(10)]
        made += [MPI.Intracomm.Create_from_group(group, str(tag)) for _ in range(10)]
        if comm.rank not in ranks:
            assert not any(made)
            return
        sends = [own.isend((tag, turn), (own.rank + 1) % own.size) for turn, own in enumerate(made)]
        assert [own.recv() for own in reversed(made)] == [(tag, turn) for turn in reversed(range(20))]
        assert MPI.Request.Waitall(sends) and made[0].allgather(comm.rank) == list(ranks)

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(make_many, range(3)))
    sides = [[4, 0], [1, 5, 3, 2]]
    own, other = sides if comm.rank in sides[0] else sides[::-1]
    for _ in range(3):
        inter = MPI.Intercomm.Create_from_groups(comm.group.Incl(own), 0, comm.group.Incl(other), 0)
        assert inter.allgather(comm.rank) == other
