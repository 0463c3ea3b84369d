# Who works with whom in a collective. pyrte/api/hierarchy.py makes these from the jobs' maps.

cdef enum:
    TREE_RADIX = 4  # between nodes. All small collectives use the same tree, and so the same connections


@cython.final
cdef class Team:
    """Ranks of a communicator's own group that do one level of a collective together."""

    cdef readonly object ranks  # None for all of them, in order
    cdef object bounds  # where the ranks that each member stands for begin in the NodeOrder, and where the last end
    cdef int size, index, leader
    cdef bint top  # there is no level above
    cdef bint on_node, oversubscribed

    def __init__(self, ranks, int index, int leader, bint top, bint on_node, bint oversubscribed, bounds=None):
        self.ranks = None if isinstance(ranks, range) else ranks
        self.size = len(ranks)
        self.bounds = range(self.size + 1) if bounds is None else bounds
        self.index, self.leader, self.top = index, leader, top
        self.on_node, self.oversubscribed = on_node, oversubscribed

    cdef inline bint is_flat(self) noexcept:
        """Whether small parts should meet in one step. Where ranks share CPUs, each step costs a time slice."""
        return self.oversubscribed or (self.on_node and self.size <= tuning.flat_ranks)

    cdef inline int member(self, int index) except -1:
        return index if self.ranks is None else self.ranks[index]

    @cython.cdivision(True)
    cdef inline int distance(self) noexcept:
        """This rank's place, counted from the leader."""
        return (self.index - self.leader + self.size) % self.size

    @cython.cdivision(True)
    cdef inline int at_distance(self, int64_t distance) except -1:
        return self.member((distance + self.leader) % self.size)


@cython.final
cdef class NodeOrder:
    """The ranks of a communicator's own group, node by node. The nodes of a switch or CU stand together."""

    cdef list ranks, leaders  # all in that order, and each node's first
    cdef list starts  # where each node's ranks begin, and where the last end
    cdef int count, fewest, most  # the nodes, and the ranks of the smallest and of the largest
    cdef bint is_rank_order
    cdef int* node_of  # by rank
    cdef int* place_of  # among its node's ranks

    def __init__(self, list nodes):
        cdef int rank, node, place
        self.ranks = [rank for ranks in nodes for rank in ranks]
        self.leaders, self.starts, self.count = [ranks[0] for ranks in nodes], [0], len(nodes)
        self.fewest, self.most = min(map(len, nodes)), max(map(len, nodes))
        self.node_of = <int*>calloc(2 * len(self.ranks), sizeof(int))
        if self.node_of == NULL:
            raise MemoryError
        self.place_of, self.is_rank_order = self.node_of + len(self.ranks), True
        for node in range(self.count):
            for place, rank in enumerate(nodes[node]):
                self.node_of[rank], self.place_of[rank] = node, place
                self.is_rank_order &= rank == self.starts[node] + place
            self.starts.append(self.starts[node] + len(nodes[node]))

    def __dealloc__(self):
        free(self.node_of)

    cdef inline list ranks_on(self, int node):
        return self.ranks[self.starts[node]:self.starts[node + 1]]

    cdef inline int position(self, int rank) except -1:
        return self.starts[self.node_of[rank]] + self.place_of[rank]

    cdef Team of_leaders(self, int rank):
        return Team(self.leaders, self.node_of[rank], 0, True, False, False, self.starts)


@cython.no_gc
@cython.final
@cython.internal
cdef class Branch:
    """A child in a tree, and the ranks that it stands for."""

    cdef int rank
    cdef bint on_node
    cdef list stretches  # of the NodeOrder, each (start, end). A tree that is rooted at rank 0 has one


@cython.no_gc
@cython.final
@cython.internal
cdef class Tree:
    """A rank's place in the tree through all its teams: flat on a node, and with TREE_RADIX between nodes."""

    cdef int parent  # PROC_NULL at the top
    cdef list children  # the nearest first


@cython.cdivision(True)
cdef Tree tree_through(list teams):
    cdef Tree tree = Tree.__new__(Tree)
    cdef Team team
    cdef int64_t me, first, reach, radix
    tree.parent, tree.children = PROC_NULL, []
    for team in teams:
        me, reach, radix = team.distance(), 1, max(team.size, 2) if team.on_node else TREE_RADIX
        while reach < team.size and me % (reach * radix) == 0:
            first = me + reach
            while first < min(me + radix * reach, team.size):
                tree.children.append(branch_of(team, first, min(reach, team.size - first)))
                first += reach
            reach *= radix
        if me:
            tree.parent = team.at_distance(me - me % (reach * radix))
    return tree


@cython.cdivision(True)
cdef Branch branch_of(Team team, int distance, int members):
    cdef Branch branch = Branch.__new__(Branch)
    cdef int first = (distance + team.leader) % team.size, end = first + members
    branch.rank, branch.on_node = team.member(first), team.on_node
    branch.stretches = [(team.bounds[first], team.bounds[min(end, team.size)])]
    if end > team.size:
        branch.stretches.append((team.bounds[0], team.bounds[end - team.size]))
    return branch


def neighbours_in_tree(list teams):
    """This rank's parent, or PROC_NULL, and its children, the farthest first."""
    cdef Tree tree = tree_through(teams)
    return tree.parent, [(<Branch>child).rank for child in reversed(tree.children)]
