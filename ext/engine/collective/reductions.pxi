# The algorithms that combine. Each serves buffers and objects, blocking or not.
# Operands are always combined in the order of their team, so every rank and every run gets the same bits.

cdef enum:
    NETWORK_SLICE = 512 * KiB


@cython.cdivision(True)
cdef Data team_reduce(Schedule s, Team team, Data mine, Data target):
    """Reduce to the team's leader. Returns where the partial result is: `mine`, or `target` if given."""
    cdef int64_t digit, reach = 1, radix = radix_for(team, mine, True)
    cdef int me = (team.index - team.leader + team.size) % team.size
    while reach < team.size and me % (reach * radix) == 0:
        for digit in range(1, min(radix, (team.size - me + reach - 1) // reach)):
            if target is None:
                target = mine.blank()
            s.receive_and_combine(target, mine, team.member((me + digit * reach + team.leader) % team.size), False,
                                  False)
            mine = target
        reach *= radix
    if me:
        s.send(mine, team.member((me - me % (reach * radix) + team.leader) % team.size))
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
    if s.exact and team.size > 1 and mine.size >= tuning.share_out_from * (5 if team.size == 2 else team.size):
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
    cdef Py_ssize_t level, below = len(teams) - (<Team>teams[len(teams) - 1]).top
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
    for level in range(below - 1, -1, -1):
        team_bcast(s, teams[level], target)
    return 0


cdef int scan_in_a_row(Schedule s, Data mine, Data target) except -1:
    """The least work, which is what counts where ranks share CPUs."""
    cdef int rank = s.context.rank
    if rank:
        s.receive_and_combine(target, mine, rank - 1, True, False)
    else:
        s.copy(target, mine)
    return s.send(target, rank + 1) if rank + 1 < s.context.local.size else 0


cdef int run_scan(Schedule s, Data mine, Data target, bint exclusive) except -1:
    """Recursive doubling. After each round, `window` covers the ranks up to this one, as far back as `reach`."""
    cdef int rank = s.context.rank, size = s.context.local.size
    cdef int64_t reach = 1
    if s.context.inter:
        raise s.context.error(errors.ERR_COMM, "a scan needs an intracommunicator")
    if not exclusive and s.exact and mine.size >= SMALL_BLOCK and s.everyone().oversubscribed:
        return scan_in_a_row(s, mine, target)
    cdef Data earlier, again, window = mine.blank() if exclusive else target
    s.copy(window, mine)
    while reach < size:
        if rank + reach < size:
            s.send(window, rank + reach)
        if rank < reach:
            s.wait()
        elif not exclusive:
            s.receive_and_combine(window, window, rank - reach, True, True)
        else:
            earlier = mine.blank()
            s.receive(earlier, rank - reach)
            s.wait()
            if reach == 1:
                s.copy(target, earlier)
            else:
                again = mine.blank()  # a user's operation may change its operands
                s.copy(again, earlier)
                s.combine(target, again, target)
            s.combine(window, earlier, window)
        reach *= 2
    return 0


cdef int run_reduce_scatter(Schedule s, Data whole, list sizes, Data target, bint in_place) except -1:
    cdef size_t size, start = 0
    cdef list shares = []
    cdef Data total = None
    if s.context.inter:
        total = whole.blank()
        run_allreduce(s, whole, total)
    for size in sizes:
        shares.append((whole if total is None else total).slice(start, size))
        start += size
    if total is not None:
        return s.copy(target, shares[s.context.rank])
    cdef Team team = s.everyone()
    cdef size_t end = largest_of(shares)
    total = target.blank() if in_place else target  # the result would overwrite the first rank's share
    start, size = 0, slice_size(s, team)
    while start < end or start == 0:
        reduce_shares(s, team, shares, total, start, size)
        s.wait()
        start += size
    return s.copy(target, total)
