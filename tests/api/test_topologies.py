"""Neighbourhood collectives, and grids that follow the nodes."""

import itertools
import math

import numpy as np
import pytest
from harness import on_ranks
from hypothesis import given
from hypothesis import strategies as st
from paths_taken import paths_taken

from pyrte import MPI
from pyrte._engine import Grid, arrange_grid


def check_exchange(comm, sent_as):
    """Block i that a rank sends is full of 100 * rank + i. `sent_as[j]` is the i of the block that arrives as j."""
    sources, destinations = comm.inoutedges
    expected = [None if rank < 0 else 100 * rank + index for rank, index in zip(sources, sent_as, strict=True)]
    numbers = [100 * comm.rank + index for index in range(len(destinations))]
    assert comm.neighbor_alltoall(numbers) == expected
    assert comm.neighbor_allgather(comm.rank) == [None if rank < 0 else rank for rank in sources]
    for count, form in itertools.product((1, 5000, 200_000), ("Neighbor_{}", "Ineighbor_{}", "Neighbor_{}_init")):
        outgoing = np.repeat(np.array(numbers, int), count)
        for name, data, wanted in (
            ("alltoall", outgoing, [-1 if value is None else value for value in expected]),
            ("alltoallv", outgoing, [-1 if value is None else value for value in expected]),
            ("allgather", np.full(count, comm.rank), [max(rank, -1) for rank in sources]),
        ):
            request = getattr(comm, form.format(name))(data, incoming := np.full((len(sources), count), -1))
            if isinstance(request, MPI.Prequest):
                request.Start()
            assert (request is None or request.Wait()) and (incoming.T == wanted).all(), (form, name)


@on_ranks(1, 2, 6, transports=("sm", "tcp"))
def test_on_a_grid_each_block_arrives_from_the_opposite_direction(comm):
    """Along a periodic axis of one or two ranks, both neighbours are the same rank."""
    for periods in ([True, True, True], [False, True, False]):
        check_exchange(comm.Create_cart(MPI.Compute_dims(comm.size, 3), periods), [1, 0, 3, 2, 5, 4])


@on_ranks(5)
def test_on_a_graph_with_double_edges_and_a_rank_that_has_none(comm):
    edges = [(0, 1), (0, 1), (0, 0), (1, 2), (3, 0), (2, 1)]
    given = edges if comm.rank == 4 else []
    graph = comm.Create_dist_graph([a for a, _ in given], [1] * len(given), [b for _, b in given])
    assert graph.inoutedges == ([a for a, b in edges if b == comm.rank], [b for a, b in edges if a == comm.rank])
    sent_as = [sum(other == a for other, _ in edges[:index]) for index, (a, b) in enumerate(edges) if b == comm.rank]
    check_exchange(graph, sent_as)
    with pytest.raises(MPI.Exception, match="names rank 5"):
        comm.Create_dist_graph_adjacent([5], [])


@on_ranks(6, cells=0, eager_up_to=0)
def test_an_edge_goes_only_to_the_ranks_that_it_joins(comm):
    ends = [1] * 50_000 * (comm.rank == 0)
    with paths_taken() as taken:
        graph = comm.Create_dist_graph([comm.rank], [len(ends)], ends, [7] * len(ends))
    assert graph.degrees == (50_000 * (comm.rank == 1), 50_000 * (comm.rank == 0))
    assert taken["offer"] == 2 * (comm.rank == 0)


def crossings(dims, periods, place_of_cell):
    cells = np.array(place_of_cell).reshape(dims)
    differs = (np.moveaxis(cells != np.roll(cells, 1, axis), axis, 0) for axis in range(len(dims)))
    return sum(int(edges[0 if periodic else 1 :].sum()) for edges, periodic in zip(differs, periods, strict=True))


def arranged(dims, periods, node_of, switch_of):
    by_node = {}
    for rank, node in enumerate(node_of):
        by_node.setdefault((None, f"switch{switch_of(node)}", f"node{node}"), []).append(rank)
    order = arrange_grid(Grid(dims, periods), by_node)
    assert sorted(order) == list(range(math.prod(dims)))
    nodes = [node_of[rank] for rank in order]
    return crossings(dims, periods, nodes), crossings(dims, periods, list(map(switch_of, nodes)))


@pytest.mark.parametrize(
    ("dims", "periodic", "nodes", "best"),
    [
        ([8, 8], False, 4, (16, 8)),
        ([6, 6], False, 9, (24, None)),
        ([16, 16, 16], True, 64, (3072, 512)),
        ([32, 16, 16], False, 64, (3840, 256)),
        ([100], True, 4, (4, 2)),
    ],
)
def test_grids_are_cut_within_a_tenth_of_the_best(dims, periodic, nodes, best):
    """The ranks are dealt to the nodes in turn, and the nodes to two switches."""
    node_of = [rank % nodes for rank in range(math.prod(dims))]
    found = arranged(dims, [periodic] * len(dims), node_of, lambda node: node % 2 if best[1] else 0)
    assert found[0] <= 1.1 * best[0] and found[1] == (best[1] or 0)


@given(st.lists(st.tuples(st.integers(1, 6), st.booleans()), min_size=1, max_size=3), st.randoms(), st.integers(1, 9))
def test_reordering_never_cuts_more_edges(axes, draw, nodes):
    dims, periods = map(list, zip(*axes, strict=True))
    node_of = [draw.randrange(nodes) for _ in range(math.prod(dims) + draw.randrange(3))]
    if draw.random() < 0.5:
        node_of.sort()
    before = crossings(dims, periods, node_of[: math.prod(dims)])
    assert arranged(dims, periods, node_of, lambda node: node // 3)[0] <= before


def test_a_reordered_grid_follows_nodes_and_switches(lab, cluster):
    def program(comm):
        import pyrte

        grid = comm.Create_cart([4, 4], reorder=True)
        assert grid.rank == comm.Cart_map([4, 4]) and grid.allgather(grid.rank) == list(range(16))
        peers = [pyrte.peer(rank, grid) for rank in range(16)]
        assert crossings([4, 4], [False] * 2, [peer.node_id for peer in peers]) == 8
        assert crossings([4, 4], [False] * 2, [peer.switch for peer in peers]) == 4
        assert comm.Create_cart([4, 4]).rank == comm.rank
        check_exchange(grid, [1, 0, 3, 2])

    cluster.srun(lab, "-N4 -n16 -O -m cyclic", program).succeed()
