# The algorithms that combine. Each serves buffers and objects, blocking or not.
# Operands are always combined in the order of their team, so every rank and every run gets the same bits.

@cython.cdivision(True)
cdef Data team_reduce(Schedule s, Team team, Data mine, Data target):
    """Reduce to the team's leader. Returns where the partial result is: `mine`, or `target` if given."""
    cdef int64_t digit, reach = 1, radix = radix_for(team, mine, True)
    cdef int me = team.distance()
    while reach < team.size and me % (reach * radix) == 0:
        for digit in range(1, min(radix, (team.size - me + reach - 1) // reach)):
            if target is None:
                target = mine.blank()
            s.receive_and_combine(target, mine, team.at_distance(me + digit * reach), False, False)
            mine = target
        reach *= radix
    if me:
        s.send(mine, team.at_distance(me - me % (reach * radix)))
        s.wait()
    return mine


cdef inline size_t slice_size(Schedule s, Team team) noexcept:
    """A whole number of items."""
    cdef size_t size = NETWORK_SLICE if not team.on_node else 2 * SLICE if team.size == 2 else SLICE
    return max(size - size % s.layout.size, <size_t>s.layout.size) if s.layout.size else size


@cython.cdivision(True)
cdef int reduce_shares(Schedule s, Team team, list shares, Data result, size_t start, size_t size) except -1:
    """One slice of each member's share goes to that member, which combines them in order into its `result`."""
    cdef int i, other
    for i in range(1, team.size):
        other = (team.index + i) % team.size
        if reaches(shares[other], start):
            s.send(slice_of(shares[other], start, size), team.member(other))
    if not reaches(result, start):
        return 0
    cdef Data mine = slice_of(shares[team.index], start, size), target = slice_of(result, start, size)
    cdef Data total = mine, earlier = target
    if team.index > 1:
        if mine.address == target.address:
            earlier = stand_in(target)
        s.receive(earlier, team.member(0))
        s.wait_for_latest()
        for i in range(1, team.index):
            s.receive_and_combine(earlier, earlier, team.member(i), False, False)
        s.combine(target, earlier, mine)
        total = target
    for i in range(team.index if team.index > 1 else 0, team.size):
        if i != team.index:
            s.receive_and_combine(target, total, team.member(i), i < team.index, False)
            total = target
    return s.copy(target, mine) if team.size == 1 else 0


@cython.cdivision(True)
cdef list shares_of(Data data, size_t unit, int count):
    cdef size_t i, start, items = data.size // unit
    cdef list shares = []
    for i in range(count):
        start = items * i // count * unit
        shares.append(data.slice(start, items * (i + 1) // count * unit - start))
    return shares


cdef int team_allreduce_large(Schedule s, Team team, Data mine, Data target) except -1:
    """Each member reduces one share and passes it round: every byte crosses each way once."""
    cdef list shares = shares_of(mine, s.layout.size, team.size), results = shares_of(target, s.layout.size, team.size)
    cdef size_t start = 0, size = slice_size(s, team), end = largest_of(shares)
    while start < end:
        reduce_shares(s, team, shares, results[team.index], start, size)
        spread_blocks(s, team, results[team.index], results, start, size)
        s.wait()
        start += size
    return 0


cdef int team_allreduce(Schedule s, Team team, Data mine, Data target) except -1:
    if s.exact and is_too_large_for_mesh(team):
        if mine.size >= tuning.share_out_from * min(team.size, 16):
            return allreduce_by_halving(s, team, mine, target)
    elif s.exact and team.size > 1 and mine.size >= tuning.share_out_from * (5 if team.size == 2 else team.size):
        return team_allreduce_large(s, team, mine, target)
    if team.size == 2:  # swapping everything moves no more bytes, and takes one step
        s.send(mine, team.member(1 - team.index))
        return s.receive_and_combine(target, mine, team.member(1 - team.index), team.index, True)
    mine = team_reduce(s, team, mine, target)
    if team.index == team.leader:
        s.copy(target, mine)
    return team_bcast(s, team, target)


cdef Data reduce_within(Schedule s, list teams, Data mine, Data target):
    cdef Team team
    cdef Data partial
    for team in teams:
        partial = team_reduce(s, team, mine, target)
        if partial is not mine:
            mine = target = partial
    return mine


cdef int run_reduce(Schedule s, Data mine, Data target, int root) except -1:
    """`target` is None except at the root."""
    cdef Context context = s.context
    if root == PROC_NULL:
        return 0
    if root == ROOT:
        return s.receive(target, 0, True)
    cdef bint rooted = not context.inter and s.operator.commutative and s.exact
    cdef int leader = root if rooted else 0
    mine = reduce_within(s, s.ordered_teams(leader, mine), mine, target if context.rank == leader else None)
    if not context.inter and context.rank == leader == root:
        s.copy(target, mine)
    elif context.rank == leader:
        s.send(mine, root, True)
    elif target is not None:
        s.receive(target, leader)
    return 0


cdef int run_allreduce(Schedule s, Data mine, Data target) except -1:
    cdef list teams = s.ordered_teams(0, mine)
    cdef Py_ssize_t below = len(teams) - (<Team>teams[len(teams) - 1]).top
    if s.context.inter:
        mine = reduce_within(s, teams, mine, None)
        if s.context.rank == 0:
            s.receive(target, 0, True)
            s.send(mine, 0, True)
            s.wait()
        return bcast_within(s, target, 0)
    if below:
        mine = reduce_within(s, teams[:below], mine, target)
    if below < len(teams):
        team_allreduce(s, teams[below], mine, target)
    return bcast_down(s, teams[:below], target) if below else 0


cdef int team_reduce_scatter(Schedule s, Team team, list shares, Data result) except -1:
    cdef size_t start = 0, size = slice_size(s, team), end = largest_of(shares)
    while start < end or start == 0:
        reduce_shares(s, team, shares, result, start, size)
        s.wait()
        start += size
    return 0


cdef int reduce_scatter_by_node(Schedule s, Row row, Data target) except -1:
    """A node's first rank reduces all that its node has, gets its node's shares from the others, and deals them out."""
    cdef NodeOrder nodes = s.nodes()
    cdef Team team = s.node_team(), leaders = nodes.of_leaders(s.context.rank)
    cdef int index, first = nodes.position(s.context.rank)
    row.whole = team_reduce(s, team, row.whole, None)
    if team.index:
        return s.receive(target, team.member(0))
    cdef list shares = [row.between(nodes.starts[index], nodes.starts[index + 1]) for index in range(nodes.count)]
    cdef Data ours = (<Data>shares[leaders.index]).blank()
    if is_too_large_for_mesh(leaders):
        reduce_scatter_by_halving(s, leaders, row.whole, [row.offset(start) for start in nodes.starts], ours)
    else:
        team_reduce_scatter(s, leaders, shares, ours)
    for index in range(first + 1, first + team.size):
        s.send(ours.slice(row.offset(index) - row.offset(first), row.offset(index + 1) - row.offset(index)),
               team.member(index - first))
    return s.copy(target, ours.slice(0, target.size))


cdef int run_reduce_scatter(Schedule s, Data whole, list sizes, Data target, bint in_place) except -1:
    cdef Data total
    cdef bint by_node = not s.context.inter and s.goes_by_node(len(sizes))
    if s.context.inter or (by_node and (whole.size <= tuning.tree_up_to or not (
        s.operator.commutative or s.nodes().is_rank_order
    ))):
        total = whole.blank()
        run_allreduce(s, whole, total)
        return s.copy(target, total.slice(sum(sizes[:s.context.rank]), target.size))
    cdef Row row = row_of_sizes(whole, sizes)
    if by_node and s.nodes().is_rank_order:
        return reduce_scatter_by_node(s, row, target)
    cdef size_t rank
    cdef list shares = [row.between(rank, rank + 1) for rank in range(len(sizes))]
    if by_node:
        row = row_for(s.nodes(), shares)
        for rank in range(len(sizes) if row.is_copy else 0):
            s.copy(row[s.nodes().position(rank)], shares[rank])
        return reduce_scatter_by_node(s, row, target)
    total = target.blank() if in_place else target  # the result would overwrite the first rank's share
    team_reduce_scatter(s, s.everyone(), shares, total)
    return s.copy(target, total)
