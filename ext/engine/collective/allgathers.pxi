# Allgathers. Over several nodes each byte enters a node once, and only a node's first rank uses the network.

cdef inline bint all_go_by_node(Schedule s) except -1:
    return s.goes_by_node(max(s.context.local.size, s.context.remote.size))


cdef int allgather_blocks(Schedule s, Data mine, list blocks) except -1:
    cdef NodeOrder nodes = s.nodes()
    cdef Row row = row_for(nodes, blocks)
    cdef size_t position
    allgather_by_node(s, mine, row)
    for position in range(len(blocks)):
        if row.is_copy:
            s.copy(blocks[nodes.ranks[position]], row.between(position, position + 1))
        else:
            s.unpack(blocks[nodes.ranks[position]])
    return 0


cdef int allgather_by_node(Schedule s, Data mine, Row row) except -1:
    cdef NodeOrder nodes = s.nodes()
    cdef bint small = row.whole.size <= tuning.tree_up_to
    cdef Team team = None if small else s.node_team()
    cdef Tree tree = tree_through(s.teams(0) if small else [team])
    cdef Branch child
    cdef size_t start, first = nodes.position(s.context.rank), end = first + 1
    s.check_fit(row.between(first, end), mine)
    if tree.children or tree.parent == PROC_NULL:
        s.copy(row.between(first, end), mine)
    for child in tree.children:
        start, end = child.stretches[0]
        s.receive(row.between(start, end), child.rank)
    s.wait()
    if tree.parent != PROC_NULL:
        s.send(row.between(first, end) if tree.children else mine, tree.parent)
        s.wait()
    if small:
        return bcast_within(s, row.whole, 0)
    if team.index == team.leader:
        disseminate(s, nodes.of_leaders(s.context.rank), row)
    return team_bcast(s, team, row.whole)


cdef int disseminate(Schedule s, Team team, Row row) except -1:
    """Bruck's allgather. A member has the blocks of the `reach` members from itself on, and each round doubles that."""
    cdef int count, reach = 1
    while reach < team.size:
        count = min(reach, team.size - reach)
        for piece in pieces_of(team, row, (team.index + reach) % team.size, count):
            s.receive(piece, team.member((team.index + reach) % team.size))
        for piece in pieces_of(team, row, team.index, count):
            s.send(piece, team.member((team.index - reach + team.size) % team.size))
        s.wait()
        reach *= 2
    return 0


cdef list pieces_of(Team team, Row row, int first, int members):
    return [row.between(start, end) for start, end in branch_of(team, first, members).stretches]


cdef int allgather_between_groups(Schedule s, Data mine, list blocks) except -1:
    """A group does not know the sizes of its own blocks. Its rank 0 swaps one bundle with the other's."""
    cdef Pickled theirs = awaited()
    send_up(s, tree_for(s, 0), mine, 0, UNLIMITED)
    if s.context.rank == 0:
        s.receive(theirs, 0, True)
    s.wait()
    bcast_within(s, theirs, 0)
    return s.then(take_gathered, ([theirs], blocks))


cdef inline bint gathers_first(Schedule s) noexcept:
    """Whether small blocks should meet at one rank, in 2n messages rather than n squared."""
    return not s.context.inter and s.context.local.size > tuning.direct_ranks


cdef int allgather_on_node(Schedule s, Team team, Data mine, list blocks) except -1:
    cdef size_t start = 0, end = largest_of(blocks)
    cdef Data own = blocks[team.index]
    s.check_fit(own, mine)
    while start < end or start == 0:
        spread_blocks(s, team, mine, blocks, start, SLICE)
        if own is not mine and reaches(own, start):
            s.copy(slice_of(own, start, SLICE), slice_of(mine, start, SLICE))
        s.wait()
        start += SLICE
    for own in blocks if end > SLICE else ():
        s.unpack(own)
    return 0


cdef int run_allgather(Schedule s, Data mine, list blocks) except -1:
    cdef Data block, whole
    cdef size_t offset = 0
    cdef list places = []
    if all_go_by_node(s):
        return allgather_between_groups(s, mine, blocks) if s.context.inter else allgather_blocks(s, mine, blocks)
    cdef Team team = None if s.context.inter or len(blocks) <= 2 else s.everyone()
    for block in blocks:
        offset += block.size
    if team is not None and team.on_node and (team.size <= tuning.flat_ranks or offset > SMALL_BLOCK * len(blocks)):
        return allgather_on_node(s, team, mine, blocks)
    if not gathers_first(s) or offset > SMALL_BLOCK * <size_t>len(blocks):
        return run_exchange(s, [mine] * len(blocks), blocks)
    whole = new_data(offset)
    offset = 0
    for block in blocks:
        places.append(whole.slice(offset, block.size))
        offset += block.size
    run_gather(s, mine, None if s.context.rank else places, 0)
    s.wait()
    bcast_within(s, whole, 0)
    for block, place in zip(blocks, places):
        s.copy(block, place)
    return 0
