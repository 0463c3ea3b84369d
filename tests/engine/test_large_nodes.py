"""Nodes with many ranks, as if each had a CPU of its own."""

import numpy as np
import pytest
from collective_checks import check_buffer_collectives, check_object_collectives, check_order_and_bits
from harness import on_ranks
from paths_taken import paths_taken

from pyrte import MPI
from pyrte._engine import tuning_for


def check_levels(comm):
    """A small Allreduce gives the same bits before it has boards and after. Returns this rank's rounds on them."""
    inexact, totals = np.random.default_rng(comm.rank).normal(size=100) * 10.0 ** (comm.rank % 9), set()
    for _ in range(12):
        with paths_taken() as taken:
            comm.Allreduce(MPI.IN_PLACE, total := inexact.copy())
        totals.add(total.tobytes())
    assert len(set().union(*comm.allgather(totals))) == 1 and not taken["eager"]
    return taken["board"]


@pytest.mark.timeout(400)
@pytest.mark.parametrize("ranks", [40, 256])
def test_messages_and_collectives(lab, ranks):
    def program(comm):
        after, before = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
        with paths_taken() as taken:
            for count in (1, 1, 1, 1, 1, 1, 500, 9000, 30_000, 200_000):
                comm.Sendrecv_replace(data := np.full(count, comm.rank), after, source=before)
                assert (data == before).all()
        assert taken["ring"] and taken["cell"] and taken["offer"]
        assert check_levels(comm) == (3 if comm.rank % 16 == 0 else 2)
        with paths_taken() as taken:
            comm.Allgather(np.array([comm.rank]), everyone := np.zeros(comm.size, int))
        assert taken["board"] == 1 and everyone.tolist() == list(range(comm.size))
        check_buffer_collectives(comm, (1, 300))
        check_object_collectives(comm, 100)
        check_order_and_bits(comm, (1, 100))
        comm.Bcast(data := np.full(300_000, comm.rank), 7)
        comm.Allreduce(MPI.IN_PLACE, data)
        assert (data == 7 * comm.size).all()

    lab.run(ranks, "--preload", "numpy", program, timeout=380, oversubscribed=False)


@on_ranks(16, oversubscribed=False, flat_ranks=4)
def test_small_collectives_combine_by_cache_numa_node_and_package(comm):
    """The ranks are dealt to the packages in turn, so that rank order would be the worst choice."""
    (job,) = comm._state.local.jobs.values()
    job.domains = {rank: (rank % 2, rank % 4, rank % 8) for rank in range(16)}
    me, teams = comm.rank, [team.ranks for team in comm._state.teams(0, True)]
    expected = [[me % 8, me % 8 + 8], [me % 4, me % 4 + 4], [me % 2, me % 2 + 2], [0, 1]]
    assert teams == expected[: 1 + (me < 8) + (me < 4) + (me < 2)]
    assert check_levels(comm) == 2 * len(teams) - (me < 2)
    check_buffer_collectives(comm, (0, 1, 3, 70, 71, 255, 256, 257))  # each with another root
    check_object_collectives(comm, 100)
    check_levels(comm.Split(me % 3 == 0, -me))


@on_ranks(9, oversubscribed=False, flat_ranks=2, cells=0, board_after=0)
def test_levels_that_have_no_board_or_no_cell_use_messages(comm):
    check_buffer_collectives(comm, (0, 1, 70, 71, 256, 257))
    check_order_and_bits(comm, (1, 50))


@pytest.mark.parametrize("ranks", [1, 64, 65, 128, 256, 1024])
def test_every_rank_has_cells_for_two_slices_and_a_mapping_for_each_peer(ranks):
    tuning = tuning_for(ranks, False)
    assert tuning["cells"] >= 8 and tuning["cached_mappings"] >= ranks
