"""An object arrives as pickle would deliver it, whichever path carried it."""

import collections
import copyreg
import enum
import functools
import io
import json
import operator
import os
import pickle

import numpy as np
import pytest
from fuzz import wire_form
from harness import on_ranks
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from paths_taken import paths_taken

from pyrte import MPI
from pyrte._engine import current_tuning

comm = MPI.COMM_SELF
LEAVES = (
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary() | st.complex_numbers()
    | st.floats().map(np.float64) | st.integers(-(2**63), 2**63 - 1).map(np.int64)
    | arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, min_side=0))
    | arrays.arrays("f8", (2, 3)).map(np.asfortranarray)
    | arrays.arrays("i2", (3, 4, 5)).flatmap(lambda array: arrays.basic_indices(array.shape).map(array.__getitem__))
    | st.permutations(range(3)).map(np.arange(24).reshape(2, 3, 4).transpose)
    | st.sampled_from(["f4", "i4", "?", "c16"]).map(np.dtype).flatmap(arrays.from_dtype)
    | st.binary().map(bytearray) | st.text(st.characters(min_codepoint=0xD7FE, max_codepoint=0xD802))
)  # fmt: skip
VALUES = st.recursive(
    LEAVES,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(st.text() | st.integers(), inner)
    | inner.map(lambda shared: [shared, shared]),
)  # fmt: skip


def shape_of(value, seen=None):
    """Everything that can be told of a value: types, bits, memory order, and which parts are the same object."""
    seen = {} if seen is None else seen
    is_instance = type(value).__module__ == "test_instances" and not isinstance(value, enum.Enum)
    if is_instance or isinstance(value, (list, dict, set, bytearray, np.ndarray)):
        if id(value) in seen:
            return "again", seen[id(value)]
        seen[id(value)] = len(seen)
    if isinstance(value, np.ndarray):
        order = [stride for stride, length in zip(value.strides, value.shape, strict=True) if length > 1 and value.size]
        return type(value), value.dtype, value.shape, order, value.flags.writeable, value.tobytes()
    slots = [getattr(value, name, "unset") for name in copyreg._slotnames(type(value))] if is_instance else []
    state = [shape_of(part, seen) for part in (getattr(value, "__dict__", None), *slots)] if is_instance else None
    if isinstance(value, (list, tuple, set, frozenset)):
        return type(value), [shape_of(item, seen) for item in value], state
    if isinstance(value, dict):
        items = [(shape_of(key, seen), shape_of(item, seen)) for key, item in value.items()]
        return type(value), items, getattr(value, "default_factory", None), state
    return type(value), state or pickle.dumps(value)


@given(VALUES)
def test_any_value(value):
    expected = shape_of(pickle.loads(pickle.dumps(value, 5)))
    assert shape_of(comm.sendrecv(value, 0)) == expected
    assert shape_of(pickle.loads(wire_form(value))) == expected


def cycle():
    looped = [1]
    looped.append((looped, {"self": looped}))
    return looped[1]


@pytest.mark.parametrize(
    "make",
    [
        cycle,
        lambda: [[index] for index in range(600)] * 2,
        lambda: functools.reduce(lambda inner, _: [inner], range(40), 1),
        lambda: functools.reduce(lambda inner, _: [*range(255), inner], range(20), 1),
        lambda: "x" * 70_000,
        lambda: ["é" * 300_000, b"x" * 600_000],
        lambda: [list(range(-300, 9000)), {str(key): key / 2 for key in range(700)}, tuple(range(257))],
        lambda: [0.5] * 40_000 + [np.ones(6000) for _ in range(9)],
        lambda: [1] * 5000 + [range(2)],
        lambda: {"k": np.arange(90_000).reshape(300, 300)[::-2, 1:], "z": np.ones((50, 50, 50)).transpose(1, 0, 2)},
        lambda: [np.ones(5000)] * 3 + [np.zeros(5000) for _ in range(5)],
        lambda: [np.arange(20_000.0).reshape(100, 200).T] * 2,
        lambda: collections.OrderedDict(u=np.arange(100_000), v=np.arange(100_000)[::2], w=np.ones(9000, "M8[s]")),
        lambda: np.ma.masked_less(np.arange(50_000), 7),
        lambda: [bytearray(100_000), np.ones(100_000, bool)],
    ],
)
def test_awkward_values(make):
    expected = shape_of(pickle.loads(pickle.dumps(make(), 5)))
    for delivered in (
        comm.sendrecv(make(), 0),
        comm.bcast(make()),
        comm.allgather(make())[0],
        pickle.loads(wire_form(make())),
    ):
        assert shape_of(delivered) == expected


@pytest.mark.parametrize("size", [3, 100_000])
@pytest.mark.parametrize("wrap", [list, collections.deque])
def test_arrays_arrive_as_writable_copies(size, wrap):
    for writeable in (True, False):
        original = np.zeros(size)
        original.flags.writeable = writeable
        for deliver in (
            lambda value: comm.sendrecv(value, 0),
            comm.bcast,
            comm.allreduce,
            lambda value: comm.gather(value)[0],
        ):
            deliver(wrap([original]))[0][...] = 1
            assert not original.any()


@given(VALUES, st.data())
def test_a_damaged_pickle_fails_as_it_does_in_pickle(value, data):
    whole = wire_form(value)
    request = comm.Isend(whole[: data.draw(st.integers(1, len(whole) - 1))], 0)
    with pytest.raises((pickle.UnpicklingError, EOFError)):
        comm.recv()
    request.Wait()


def test_a_replaced_pickler_is_used_for_everything_but_pyrtes_own_exchanges():
    MPI.pickle.__init__(lambda value: json.dumps(value).encode(), json.loads)
    try:
        assert wire_form((1, 2.5)) == b"[1, 2.5]"
        assert comm.sendrecv((1, 2), 0) == comm.bcast((1, 2)) == [1, 2]
        assert comm.Split_type(MPI.COMM_TYPE_SHARED).size == 1
    finally:
        MPI.pickle.__init__()


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize("size", [4, 100_000])
@pytest.mark.parametrize("dtype", [">f8", "i2,f4", "M8[s]", "U3", "f8"])
def test_read_only_arrays_differ_from_pickles_only_in_being_writable(size, dtype):
    array = np.arange(2 * size).astype(dtype).reshape(2, size)
    for view in (array, array.T, array[:, ::2], array.reshape(2, 2, -1).transpose(1, 0, 2)):
        expected = shape_of(pickle.loads(pickle.dumps([view, view, range(1)], 5)))
        value = [read_only(view.view())] * 2 + [range(1)]
        assert shape_of(comm.sendrecv(value, 0)) == shape_of(pickle.loads(wire_form(value))) == expected


@pytest.mark.parametrize("size", [4, 100_000])
def test_a_programs_own_pickle_buffers_arrive_as_with_pickle(size):
    memories = [bytes(size), bytearray(size), np.ones((size, 2), order="F"), read_only(np.ones(size))]
    value = [*map(pickle.PickleBuffer, memories), np.ones(size)]
    assert shape_of(comm.sendrecv(value, 0)) == shape_of(pickle.loads(pickle.dumps(value, 5)))


class Counted:
    reductions = 0

    def __reduce__(self):
        self.reductions += 1
        return list, ([comm.sendrecv({"sent while pickling"}, 0), read_only(np.ones(3))],)


def test_an_object_is_reduced_once_and_may_send_meanwhile():
    for deliver in (lambda value: comm.sendrecv(value, 0), comm.bcast, comm.scan):
        assert deliver(value := Counted())[0] == {"sent while pickling"} and value.reductions == 1


def test_nothing_of_one_pickle_stays_for_the_next():
    shared = collections.deque([1])
    with pytest.raises(TypeError, match="generator"):
        comm.send([shared, bytes(100_000), (item for item in ())], 0)
    for _ in range(3):
        shared.append(2)
        assert comm.sendrecv(shared, 0) == shared


@pytest.mark.parametrize("value", [np.ones(3), np.ones(100_000), np.float64(1), np.int32(1), np.bool_(1), 1j])
def test_a_reducer_in_copyreg_is_used(value, monkeypatch):
    monkeypatch.setitem(copyreg.dispatch_table, type(value), lambda _: (str, ("reduced",)))
    assert comm.sendrecv(value, 0) == comm.bcast(value) == comm.allreduce(value) == "reduced"
    assert comm.sendrecv([value, range(1)], 0) == ["reduced", range(1)]


class OnlyNumpy(pickle.Unpickler):
    def find_class(self, module, name):
        assert module.startswith("numpy") and name != "ndarray"
        return super().find_class(module, name)


def test_a_replaced_loads_alone_sees_every_object_whole():
    MPI.pickle.__init__(loads=lambda data: [OnlyNumpy(io.BytesIO(data)).load()])
    try:
        assert comm.bcast(1) == comm.allreduce(1) == comm.gather(1)[0] == comm.allgather(1)[0] == [1]
        (array,) = comm.sendrecv(read_only(np.ones(100_000)), 0)
        assert array.flags.writeable and array.sum() == 100_000
        comm.Reduce_scatter(np.ones(2), total := np.zeros(2))
        assert total.all()
    finally:
        MPI.pickle.__init__()


def add_into_right(left, right):
    right += left
    left[...] = -1
    return right


@on_ranks(2, 3, 7, transports=("sm", "tcp"))
def test_operations_that_change_their_operands(comm):
    def total(ranks):
        return (10**ranks - 1) // 9

    for size in (3, 3, 7000, 20_000, 200_000):  # by the second round, small ones take the faster path
        for op in (operator.iadd, add_into_right):
            mine = np.full(size, 10**comm.rank)
            assert (comm.allreduce(mine, op) == total(comm.size)).all()
            assert (comm.scan(mine, op) == total(comm.rank + 1)).all()
            assert np.all(comm.exscan(mine, op) == (total(comm.rank) or None))
            for root in (0, comm.size - 1):
                assert np.all(comm.reduce(mine, op, root) == (total(comm.size) if comm.rank == root else None))
            assert (mine == 10**comm.rank).all()


class Rebuilt:
    def __reduce__(self):
        return os.getpid, ()


@on_ranks(5, 9, transports=("sm", "tcp"))
def test_allgather_rebuilds_objects_only_where_they_arrive(comm):
    for sizes in ([0], [0, 7000, 3, 150_000], [150_000], [5000]):
        lengths = [sizes[rank % len(sizes)] for rank in range(comm.size)]
        mine = np.full(lengths[comm.rank], comm.rank)
        for rank, (pid, array, data) in enumerate(comm.allgather((Rebuilt(), mine, bytes(len(mine))))):
            assert pid == os.getpid() and len(array) == len(data) == lengths[rank] and (array == rank).all()
            array[...] = -1
        assert (mine == comm.rank).all()


@on_ranks(3, 4, 7, 13, board_after=2)
def test_a_reduction_keeps_its_brackets_when_it_moves_to_a_board(comm):
    def pair(left, right):
        calls.append(left)
        return left, right

    def depth(tree):
        return 1 + max(map(depth, tree)) if type(tree) is tuple else 0

    calls = []
    with paths_taken() as taken:
        first, *later = [comm.allreduce(comm.rank, pair) for _ in range(5)]
    assert taken["board"] and later == [first] * 4
    assert depth(first) == (comm.size - 1 if current_tuning()["oversubscribed"] else (comm.size - 1).bit_length())
    calls.clear()
    assert comm.allreduce([comm.rank] * 200 * (comm.rank == 1), pair)[1] is not None
    assert comm.allreduce(len(calls)) == comm.size - 1  # larger objects are not combined by every rank
