"""Collectives move a block whose datatype has gaps without packing the whole buffer."""

import itertools

import numpy as np
from harness import on_ranks
from paths_taken import paths_taken

from pyrte import MPI


def shares(comm, shape, axis):
    edges = [shape[axis] * rank // comm.size for rank in range(comm.size + 1)]
    for start, end in itertools.pairwise(edges):
        sizes, starts = list(shape), [0] * len(shape)
        sizes[axis], starts[axis] = end - start, start
        yield MPI.DOUBLE.Create_subarray(shape, sizes, starts).Commit()


def each_form(comm, name, *arguments):
    """Functions that do the collective: blocking, non-blocking, and twice with one persistent request."""
    yield lambda: getattr(comm, name)(*arguments)
    yield lambda: getattr(comm, "I" + name.lower())(*arguments).Wait()
    request = getattr(comm, name + "_init")(*arguments)
    yield from [lambda: (request.Start(), request.Wait())] * 2


@on_ranks(1, 2, 5, transports=("sm", "tcp"))
def test_a_transpose(comm):
    for side in (7, 33, 90):  # eager, in several cells, and offered
        cube = np.arange(side**3, dtype=float).reshape([side] * 3)
        own = slice(side * comm.rank // comm.size, side * (comm.rank + 1) // comm.size)
        before, after = cube[:, own].copy(), np.zeros_like(cube[:, :, own], order="C")
        specs = [before, [*shares(comm, before.shape, 2)]], [after, [*shares(comm, after.shape, 1)]]
        with paths_taken() as taken:
            for turn, transpose in enumerate(each_form(comm, "Alltoallw", *specs)):
                before[...] = cube[:, own] + turn
                transpose()
                assert (after == cube[:, :, own] + turn).all()
        assert taken["streamed_block"] == 3 * 2 * comm.size * (comm.size > 1)


@on_ranks(2, transports=("sm", "tcp"))
def test_blocks_of_whole_rows_and_of_long_pieces(comm):
    cube = np.arange(6 * 50 * 300.0).reshape(6, 50, 300)
    for sent, received in itertools.permutations(range(3), 2):
        before, expected = (np.split(cube, 2, axis)[comm.rank].copy() for axis in (received, sent))
        after = np.zeros_like(expected)
        with paths_taken() as taken:
            comm.Alltoallw(
                [before, [*shares(comm, before.shape, sent)]], [after, [*shares(comm, after.shape, received)]]
            )
        assert (after == expected).all()
        assert taken["streamed_block"] == (2 if 0 in (sent, received) else 4)  # whole rows have no gaps


@on_ranks(2, 5, transports=("sm", "tcp"))
def test_columns_go_out_and_come_back(comm):
    for rows in (3, 3000, 60_000):
        columns = MPI.DOUBLE.Create_vector(rows, 3, 4 * comm.size).Create_resized(0, 4 * 8).Commit()
        spread = MPI.DOUBLE.Create_vector(rows, 3, 5).Commit()
        matrix, mine = np.arange(rows * comm.size * 4.0).reshape(rows, comm.size, 4), np.full((rows, 5), -1.0)
        result, root = np.full_like(matrix, -1), comm.size - 1
        with paths_taken() as taken:
            for scatter, gather in zip(
                each_form(comm, "Scatter", [matrix, 1, columns], [mine, 1, spread], root),
                each_form(comm, "Gather", [mine, 1, spread], [result, 1, columns], root),
                strict=True,
            ):
                matrix += 1
                scatter()
                assert (mine[:, :3] == matrix[:, comm.rank, :3]).all() and (mine[:, 3:] == -1).all()
                gather()
                assert comm.rank != root or (result[..., :3] == matrix[..., :3]).all()
                assert (result[..., 3] == -1).all()
        assert taken["streamed_block"] == 3 * 2 * comm.size * (comm.rank == root)


@on_ranks(1, 3)
def test_a_short_block_leaves_the_rest_as_it_is(comm):
    every_other = MPI.INT.Create_resized(0, 8).Commit()
    for name in ("Gather", "Alltoallv"):
        target = np.full((comm.size, 6, 2), -1, "i")
        if name == "Gather":
            comm.Gather(np.arange(4, dtype="i"), [target, 6, every_other])
        else:
            comm.Alltoallv([np.tile(np.arange(4, dtype="i"), comm.size), 4], [target, 6, every_other])
        if comm.rank == 0:
            assert (target[..., 0] == [0, 1, 2, 3, -1, -1]).all() and (target[..., 1] == -1).all()


@on_ranks(1, 3)
def test_a_roots_own_block_may_overlap_its_spread_copy(comm):
    data = np.arange(10_000 * (comm.size + 2), dtype="i")
    comm.Scatter([data, 10_000, MPI.INT], [data, 10_000, MPI.INT.Create_resized(0, 8).Commit()])
    assert (data[:20_000:2] == np.arange(10_000) + 10_000 * comm.rank).all()
