# Which node each member is on, and laying a grid over the nodes so that few of its edges cross between them.

def members_by_node(Members members not None, dict nodes):
    """place -> its ranks, ascending. `nodes` has, by jobid, the table of each vpid's node, and each node's place."""
    cdef dict found = {}, lists = {}
    cdef uint64_t name
    cdef int rank
    for jobid, (_, places) in nodes.items():
        lists[jobid] = [found.setdefault(place, []) for place in places]
    for rank in range(members.size):
        name = members.names[rank]
        (<list>lists[name >> 32][nodes[name >> 32][0][<uint32_t>name]]).append(rank)
    return {place: ranks for place, ranks in found.items() if ranks}


def arrange_grid(Grid grid not None, dict by_node):
    """For each cell of the grid, the rank that should have it. Ranks beyond the grid's size are left out.

    The grid is cut in two again and again: between the outermost groups of nodes first, and between nodes last.
    """
    cdef Py_ssize_t size = 1
    for extent in grid.dims:
        size *= extent
    cdef list nodes = [(place, [rank for rank in ranks if rank < size]) for place, ranks in by_node.items()]
    cdef list order = [0] * size, unchanged = list(range(size))
    cdef dict places = {rank: place for place, ranks in nodes for rank in ranks}
    cdef list cells = [(cell, grid.coords(cell)) for cell in range(size)]
    divide(grid, cells, sorted([node for node in nodes if node[1]], key=lambda node: place_as_text(node)), order)
    return order if crossings(grid, order, places) < crossings(grid, unchanged, places) else unchanged


cdef list place_as_text(node):
    return [str(level) for level in node[0]]


cdef tuple crossings(Grid grid, list order, dict places):
    """How many edges leave their node, and how many their switch or CU."""
    cdef Py_ssize_t cell, axis, other, nodes = 0, groups = 0
    for cell in range(len(order)):
        for axis in range(len(grid.dims)):
            other = grid.shift(cell, axis, 1)
            if other != PROC_NULL:
                here, there = places[order[cell]], places[order[other]]
                nodes += here != there
                groups += here[:-1] != there[:-1]
    return nodes, groups


cdef int divide(Grid grid, list cells, list nodes, list order) except -1:
    """Give the cells, each (number, coordinates), to the nodes, each (place, ranks)."""
    if len(nodes) == 1:
        for (cell, _), rank in zip(sorted(cells), nodes[0][1]):
            order[cell] = rank
        return 0
    cdef Py_ssize_t axis, extent, index, count, depth = 1, total = len(cells)
    cdef double edges
    cdef list cuts = []
    while nodes[0][0][:depth] == nodes[len(nodes) - 1][0][:depth]:
        depth += 1
    for axis in range(len(grid.dims)):
        extent, count = len({coords[axis] for _, coords in cells}), 0
        for index in range(1, len(nodes) if extent > 1 else 1):
            count += len(nodes[index - 1][1])
            if nodes[index][0][:depth] != nodes[index - 1][0][:depth]:
                # A cut through a ring crosses it twice. One that is not flat is longer, and leaves awkward shapes.
                edges = <double>total / extent * (2 if grid.periods[axis] and extent == grid.dims[axis] else 1)
                edges *= 2 if count * extent % total else 1
                cuts.append((edges / min(count, total - count), axis, index, count))
    _, axis, index, count = min(cuts)
    cells = [cell for _, cell in sorted([(cell[1][axis], cell) for cell in cells])]
    divide(grid, cells[:count], nodes[:index], order)
    return divide(grid, cells[count:], nodes[index:], order)
