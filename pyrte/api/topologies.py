"""Cartesian and graph topologies: making them, and what their communicators answer."""

from __future__ import annotations

import math
import operator

from pyrte import error_classes
from pyrte._engine import PROC_NULL, UNDEFINED, Communicator, Grid, Members, arrange_grid, integer, integers
from pyrte.api import constants
from pyrte.api.arguments import is_sequence
from pyrte.api.comm_base import CommBase
from pyrte.api.exchanges import deliver
from pyrte.errors import MPIError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

    from pyrte.api.context import CommState


class Graph:
    kind, has_directions = constants.GRAPH, False

    def __init__(self, index: Sequence[int], edges: Sequence[int]) -> None:
        self.index, self.edges = integers(index), integers(edges)
        if len(self.index) > 1 and self.index[0] == 0 and self.index[-1] == len(self.edges):
            del self.index[0]  # mpi4py also takes the index as offsets that start at 0

    def neighbours(self, rank: int) -> tuple[list[int], list[int]]:
        ranks = self.edges[self.index[rank - 1] if rank else 0 : self.index[rank]]
        return ranks, list(ranks)


class Adjacency:
    kind, has_directions = constants.DIST_GRAPH, False

    def __init__(self, sources: list[int], targets: list[int], weights: tuple[list[int], list[int]] | None) -> None:
        self.sources, self.targets, self.weights = sources, targets, weights

    def neighbours(self, rank: int) -> tuple[list[int], list[int]]:
        return list(self.sources), list(self.targets)


class TopologyQueries(CommBase):
    _shape: Any = (Grid, Graph, Adjacency)

    def _topology(self) -> Any:
        return self._live().topology

    def _checked(self, rank: int) -> int:
        rank = integer(rank)
        if not 0 <= rank < self.size:
            raise self._live().error(error_classes.ERR_RANK, f"there is no rank {rank} among {self.size}")
        return rank

    inoutedges = property(lambda self: self._topology().neighbours(self.rank))
    inedges = property(lambda self: self.inoutedges[0])
    outedges = property(lambda self: self.inoutedges[1])
    degrees = property(lambda self: (self.indegree, self.outdegree))
    indegree = property(lambda self: len(self.inedges))
    outdegree = property(lambda self: len(self.outedges))


class CartQueries(TopologyQueries):
    _shape = Grid

    def Get_dim(self) -> int:
        return len(self._topology().dims)

    def Get_topo(self) -> tuple[list[int], list[int], list[int]]:
        return list(self._topology().dims), list(self._topology().periods), self.Get_coords(self.rank)

    Get_cart_rank, Get_coords, Shift = Communicator._cart_rank, Communicator._coords, Communicator._shift

    dim = ndim = property(Get_dim)
    topo = property(Get_topo)
    dims = property(lambda self: self.Get_topo()[0])
    periods = property(lambda self: self.Get_topo()[1])
    coords = property(lambda self: self.Get_topo()[2])


class GraphQueries(TopologyQueries):
    _shape = Graph

    def Get_dims(self) -> tuple[int, int]:
        return len(self._topology().index), len(self._topology().edges)

    def Get_topo(self) -> tuple[list[int], list[int]]:
        return list(self._topology().index), list(self._topology().edges)

    def Get_neighbors(self, rank: int) -> list[int]:
        return integers(self._topology().neighbours(self._checked(rank))[0])

    def Get_neighbors_count(self, rank: int) -> int:
        return len(self.Get_neighbors(rank))

    dims, topo = property(Get_dims), property(Get_topo)
    nnodes = property(lambda self: self.Get_dims()[0])
    nedges = property(lambda self: self.Get_dims()[1])
    index = property(lambda self: self.Get_topo()[0])
    edges = property(lambda self: self.Get_topo()[1])
    neighbors = property(lambda self: self.Get_neighbors(self.rank))
    nneighbors = property(lambda self: len(self.neighbors))


class DistGraphQueries(TopologyQueries):
    _shape = Adjacency

    def Get_dist_neighbors_count(self) -> tuple[int, int, bool]:
        return self.indegree, self.outdegree, self._topology().weights is not None

    def Get_dist_neighbors(self) -> tuple[list[int], list[int], tuple[list[int], list[int]] | None]:
        weights = self._topology().weights
        return self.inedges, self.outedges, weights and (list(weights[0]), list(weights[1]))


def _check_room(state: CommState, size: int) -> None:
    if size > state.local.size:
        raise state.error(error_classes.ERR_ARG, f"the topology needs {size} ranks, but there are {state.local.size}")


def _with_topology(
    state: CommState, topology: Grid | Graph | Adjacency, size: int, order: list[int] | None = None
) -> CommState | None:
    """None for the ranks that the topology has no room for."""
    _check_room(state, size)
    id, members = state.next_id(), state.local
    if state.rank >= size:
        return None
    if order is not None or size < members.size:
        members = Members(members.names[:size] if order is None else map(members.names.__getitem__, order))
    child = state.child(id, members)
    child.topology = topology
    return child


def _grid(state: CommState, dims: Sequence[int], periods: Any) -> Grid:
    sizes = integers(dims)
    if min(sizes, default=1) < 1:
        raise state.error(error_classes.ERR_DIMS, f"a grid of {sizes} has no room for a rank")
    _check_room(state, math.prod(sizes))
    flags = [bool(periods)] * len(sizes) if periods is None or isinstance(periods, bool) else map(bool, periods)
    return Grid(sizes, integers(map(int, flags), len(sizes), "periods"))


def _best_order(state: CommState, grid: Grid) -> list[int] | None:
    by_node = state.hierarchy().by_node
    return arrange_grid(grid, by_node) if len(by_node) > 1 else None


def create_cart(state: CommState, dims: Sequence[int], periods: Any, reorder: bool) -> CommState | None:
    grid = _grid(state, dims, periods)
    return _with_topology(state, grid, math.prod(grid.dims), _best_order(state, grid) if reorder else None)


def map_to_grid(state: CommState, dims: Sequence[int], periods: Any) -> int:
    grid = _grid(state, dims, periods)
    if state.rank >= math.prod(grid.dims):
        return UNDEFINED
    order = _best_order(state, grid)
    return state.rank if order is None else order.index(state.rank)


def sub_grid(state: CommState, remain_dims: Sequence[bool]) -> CommState:
    grid: Grid = state.topology
    keep = integers(map(bool, remain_dims), len(grid.dims), "flags")
    members = grid.sub(state.local, keep)
    child = state.child(state.next_id(members.names[0]), members)
    child.topology = Grid(
        *([value for value, kept in zip(values, keep, strict=True) if kept] for values in (grid.dims, grid.periods))
    )
    return child


def create_graph(state: CommState, index: Sequence[int], edges: Sequence[int]) -> CommState | None:
    graph = Graph(index, edges)
    _check_ranks(state, graph.edges, len(graph.index))
    return _with_topology(state, graph, len(graph.index))


def _check_ranks(state: CommState, ranks: list[int], size: int) -> None:
    known = set(ranks) - {PROC_NULL}
    for rank in (min(known, default=0), max(known, default=0)):
        if known and not 0 <= rank < size:
            raise state.error(error_classes.ERR_RANK, f"an edge names rank {rank}, but the topology has {size} ranks")


def _weights(given: Any, count: int) -> list[int] | None:
    if given is None or given is constants.UNWEIGHTED:
        return None
    return integers([] if given is constants.WEIGHTS_EMPTY else given, count, "weights")


def create_adjacent(
    state: CommState, sources: Any, targets: Any, source_weights: Any, target_weights: Any
) -> CommState | None:
    sources, targets = integers([] if sources is None else sources), integers([] if targets is None else targets)
    _check_ranks(state, sources + targets, state.local.size)
    inward, outward = _weights(source_weights, len(sources)), _weights(target_weights, len(targets))
    weights = None if inward is None and outward is None else (inward or [], outward or [])
    return _with_topology(state, Adjacency(sources, targets, weights), state.local.size)


def create_distributed(state: CommState, sources: Any, degrees: Any, targets: Any, weights: Any) -> CommState | None:
    starts = [
        source for source, degree in zip(integers(sources), integers(degrees), strict=True) for _ in range(degree)
    ]
    given = _weights(weights, len(starts))
    ends = integers(targets, len(starts), "destinations")
    _check_ranks(state, starts + ends, state.local.size)
    by_rank: dict[int, list[tuple[int, int, int]]] = {}  # an edge goes only to the two ranks that it joins
    for edge in zip(starts, ends, given or [0] * len(starts), strict=True):
        for rank in set(edge[:2]) - {PROC_NULL}:
            by_rank.setdefault(rank, []).append(edge)
    edges = [edge for part in deliver(state.child(state.next_id(), state.local).bare(), by_rank) for edge in part]
    inward, outward = (
        [edge for edge in edges if edge[1] == state.rank],
        [edge for edge in edges if edge[0] == state.rank],
    )
    found = None if given is None else ([edge[2] for edge in inward], [edge[2] for edge in outward])
    return _with_topology(state, Adjacency([e[0] for e in inward], [e[1] for e in outward], found), state.local.size)


def Compute_dims(nnodes: int, dims: int | Sequence[int]) -> list[int]:
    """Fill the zeros of `dims` with factors of `nnodes` that are as equal as possible, largest first."""
    nnodes = integer(nnodes)
    sizes = integers(dims) if is_sequence(dims) else [0] * operator.index(dims)  # type: ignore[arg-type]
    fixed, free = math.prod(size for size in sizes if size), sizes.count(0)
    if nnodes < 1 or min(sizes, default=0) < 0 or nnodes % fixed or (not free and fixed != nnodes):
        raise MPIError(error_classes.ERR_DIMS, f"{nnodes} ranks do not make a grid of {sizes}")
    low = [factor for factor in range(1, math.isqrt(nnodes // fixed) + 1) if nnodes // fixed % factor == 0]
    divisors = sorted({*low, *(nnodes // fixed // factor for factor in low)})

    def splits(number: int, count: int, most: int) -> list[list[int]]:
        if count == 0:
            return [[]] if number == 1 else []
        usable = (factor for factor in divisors if factor <= most and number % factor == 0 and factor**count >= number)
        return [[factor, *rest] for factor in usable for rest in splits(number // factor, count - 1, factor)]

    best = iter(min(splits(nnodes // fixed, free, nnodes), key=lambda split: (split and split[0] - split[-1], split)))
    return [size or next(best) for size in sizes]
