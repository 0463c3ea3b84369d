"""Derived datatypes against NumPy's indexing, and reductions against NumPy's arithmetic."""

import array
import ctypes
import struct

import numpy as np
import pytest
from harness import ALL_TRANSPORTS, on_ranks
from hypothesis import given
from hypothesis import strategies as st

from pyrte import MPI

comm = MPI.COMM_SELF


def picked(datatype, count=1, length=4000):
    """The indexes of the ints that the type covers, in order. Unpacking must put them back."""
    source, packed = np.arange(length, dtype="i"), np.zeros(count * datatype.size // 4, "i")
    comm.Sendrecv([source, count, datatype.Commit()], 0, 0, packed)
    target = np.full(length, -1, "i")
    comm.Sendrecv(packed, 0, 0, [target, count, datatype])
    assert (target == np.where(np.isin(source, packed), source, -1)).all()
    return packed.tolist()


def derive(inner):
    """Strategies for (datatype, its ints' offsets)."""

    def place(base, starts):
        return [start * base[0].extent // 4 + offset for start in starts for offset in base[1]]

    def vector(base, count, length, gap):
        starts = [block * (length + gap) + item for block in range(count) for item in range(length)]
        return base[0].Create_vector(count, length, length + gap), place(base, starts)

    def indexed(base, blocks):
        starts = [start + item for length, start in blocks for item in range(length)]
        return base[0].Create_indexed([length for length, _ in blocks], [start for _, start in blocks]), place(
            base, starts
        )

    def joined(first, second, at):
        return MPI.Datatype.Create_struct([1, 1], [4 * at, 0], [first[0], second[0]]), [
            at + i for i in first[1]
        ] + second[1]

    small = st.integers(1, 3)
    return (
        st.builds(vector, inner, small, small, st.integers(0, 2))
        | st.builds(indexed, inner, st.lists(st.tuples(small, st.integers(0, 5)), min_size=1, max_size=3))
        | st.builds(joined, inner, inner, st.integers(0, 9))
        | st.builds(lambda base, extent: (base[0].Create_resized(0, 4 * extent), base[1]), inner, small)
    )


@given(st.recursive(st.just((MPI.INT, [0])), derive, max_leaves=4), st.integers(0, 3))
def test_nested_types(built, count):
    datatype, offsets = built
    expected = [item * datatype.extent // 4 + offset for item in range(count) for offset in offsets]
    assert picked(datatype, count, max(expected, default=0) + 1) == expected


@pytest.mark.parametrize("order", "CF")
def test_subarray_and_darray(order):
    grid, flag = np.arange(7 * 9 * 4).reshape((7, 9, 4), order=order), MPI.ORDER_C if order == "C" else MPI.ORDER_F
    assert (
        picked(MPI.INT.Create_subarray(grid.shape, (2, 5, 3), (4, 1, 1), flag))
        == grid[4:6, 1:6, 1:].ravel(order).tolist()
    )
    kinds = [MPI.DISTRIBUTE_BLOCK, MPI.DISTRIBUTE_CYCLIC, MPI.DISTRIBUTE_NONE]
    for rank in range(6):
        datatype = MPI.INT.Create_darray(6, rank, grid.shape, kinds, [MPI.DISTRIBUTE_DFLT_DARG, 2, 0], [3, 2, 1], flag)
        columns = [column for column in range(9) if column // 2 % 2 == rank % 2]
        assert picked(datatype) == grid[rank // 2 * 3 : rank // 2 * 3 + 3, columns].ravel(order).tolist()


def test_types_that_are_too_large_or_too_deep_are_refused():
    with pytest.raises(OverflowError, match="2\\*\\*62"):
        MPI.DOUBLE.Create_vector(2**40, 2**30, 2**30)
    with pytest.raises(MPI.Exception, match="negative"):
        MPI.INT.Create_indexed([1, -1], [0, 4])
    nested = MPI.INT
    for _ in range(300_000):
        nested = nested.Create_contiguous(1)
    with pytest.raises(RecursionError, match="nested datatype"):
        picked(nested)


def test_a_short_message_fills_the_first_elements():
    target, status, pairs = np.zeros(9, "i"), MPI.Status(), MPI.INT.Create_vector(3, 2, 3).Commit()
    comm.Sendrecv(np.array([1, 2, 3], "i"), 0, 0, [target, 1, pairs], status=status)
    assert target.tolist() == [1, 2, 0, 3, 0, 0, 0, 0, 0]
    assert (status.Get_count(pairs), status.Get_elements(pairs)) == (MPI.UNDEFINED, 3)


def test_a_view_may_mark_the_start_of_a_column():
    grid, column = np.arange(20.0).reshape(4, 5), np.zeros(4)
    comm.Sendrecv([grid[0, 2:], 1, MPI.DOUBLE.Create_vector(4, 1, 5).Commit()], 0, 0, column)
    assert (column == grid[:, 2]).all()
    with pytest.raises(ValueError, match="do not fit"):
        comm.Send([grid[1, 2:], 1, MPI.DOUBLE.Create_vector(4, 1, 5).Commit()], 0)


def test_items_may_overrun_a_view_but_not_the_memory_behind_it():
    memory, every_other = bytearray(range(12)), MPI.BYTE.Create_vector(3, 1, 2).Commit()
    owned = (ctypes.c_char * 4 * 3).from_buffer_copy(memory)
    for view_from in (
        lambda start: memoryview(memory)[start : start + 1],
        lambda start: memoryview(array.array("B", memory))[start:start],
        lambda start: MPI.buffer(memory)[start : start + 1],
        lambda start: np.frombuffer(MPI.buffer(np.array(memory)), "u1", 1, start),
        lambda start: ctypes.c_char.from_buffer(memory, start),
        lambda start: owned[start // 4],
    ):
        comm.Sendrecv([view_from(4), 1, every_other], 0, 0, received := bytearray(3))
        assert list(received) == [4, 6, 8]
        for spec in ([1, every_other], [5, MPI.BYTE]):
            with pytest.raises(ValueError, match="do not fit"):
                comm.Send([view_from(8), *spec], 0)


def test_items_may_overrun_memory_of_unknown_size():
    memory = np.arange(6, dtype="u1")
    for start in (MPI.buffer.fromaddress(memory.ctypes.data, 0), ctypes.c_char.from_address(memory.ctypes.data)):
        comm.Sendrecv([start, 1, MPI.BYTE.Create_vector(3, 1, 2).Commit()], 0, 0, received := bytearray(3))
        assert list(received) == [0, 2, 4]
        with pytest.raises(ValueError, match="do not fit"):
            comm.Send([start, 2**62, MPI.INT], 0)


def test_external32_is_big_endian():
    record = MPI.Datatype.Create_struct([1, 1, 1], [0, 8, 16], [MPI.LONG, MPI.DOUBLE, MPI.LONG_DOUBLE]).Commit()
    record.Pack_external(
        "external32", struct.pack("ld", -2, 0.5) + np.longdouble(-1.5).tobytes(), packed := bytearray(28), 0
    )
    assert packed == struct.pack(">ld", -2, 0.5) + b"\xbf\xff\x80" + bytes(13)


OPERATIONS = {
    "SUM": np.add, "PROD": np.multiply, "MAX": np.maximum, "MIN": np.minimum, "LAND": np.logical_and,
    "LOR": np.logical_or, "LXOR": np.logical_xor, "BAND": np.bitwise_and, "BOR": np.bitwise_or, "BXOR": np.bitwise_xor,
}  # fmt: skip


@pytest.mark.parametrize("code", "?bhilBHILefdgFDG")
def test_built_in_operations(code):
    draw = np.random.default_rng(1)
    scale = 0.25 + 0.5j if code in "FDG" else 0.125 if code in "efdg" else 1
    left, right = (draw.integers(-9, 200, (2, 1003)) * scale).astype(code)
    for name, function in OPERATIONS.items():
        result = right.copy()
        if (code in "efdgFDG" and name[0] == "B") or (code in "FDG" and name not in ("SUM", "PROD")):
            with pytest.raises(MPI.Exception, match=f"{name} is not defined"):
                getattr(MPI, name).Reduce_local(left, result)
        else:
            getattr(MPI, name).Reduce_local(left, result)
            assert (result == function(left, right)).all(), name


def test_half_precision_rounds_as_numpy_does():
    left, right = np.random.default_rng(2).integers(0, 2**16, (2, 50_000)).astype("u2").view("f2")
    with np.errstate(all="ignore"):
        for op, expected in ((MPI.SUM, left + right), (MPI.PROD, left * right)):
            op.Reduce_local(left, result := right.copy())
            np.testing.assert_array_equal(result, expected)


def test_located_extremes_prefer_the_lower_index():
    pair = np.dtype([("value", "f8"), ("index", "i4")], align=True)
    left, right = np.array([(1, 7), (5, 9), (3, 1)], pair), np.array([(2, 8), (5, 2), (3, 4)], pair)
    MPI.MAXLOC.Reduce_local([left, MPI.DOUBLE_INT], [right, MPI.DOUBLE_INT])
    assert right.tolist() == [(2, 8), (5, 2), (3, 1)]


@on_ranks(2, transports=ALL_TRANSPORTS)
def test_long_messages_with_gaps(comm):
    """They are packed and unpacked in pieces, which begin and end in the middle of runs and items."""
    draw, other = np.random.default_rng(3), 1 - comm.rank
    for runs, count in ((1, 9), (1, 400_000), (3, 1000), (700, 2), (700, 300)):
        lengths, gaps = draw.integers(1, 24, (2, runs))
        starts = np.cumsum(lengths + gaps) - lengths
        blocks = MPI.BYTE.Create_indexed(lengths, starts).Create_resized(0, extent := starts[-1] + 30)
        datatype = (blocks.Create_vector(count, 1, 1) if runs == 1 else blocks.Create_contiguous(count)).Commit()
        inside = np.zeros((count, extent), bool)
        for start, length in zip(starts, lengths, strict=True):
            inside[:, start : start + length] = True
        data = draw.integers(1, 256, (2, count, extent), "u1")
        for early in (True, False):
            received = np.zeros_like(data[0])
            request = (
                comm.Irecv([received, 1, datatype], other) if early else comm.Isend([data[other], 1, datatype], other)
            )
            comm.Barrier()
            comm.Send([data[other], 1, datatype], other) if early else comm.Recv([received, 1, datatype], other)
            request.Wait()
            assert (received == data[comm.rank] * inside).all()
