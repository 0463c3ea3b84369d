# The algorithms behind the collectives. Each serves buffers and objects, blocking or not.
# Operands are always combined in the order of their team, so every rank and every run gets the same bits.

cdef enum:
    SHARE_OUT_FROM = 32 * KiB  # per rank: from here each rank reduces a slice of its own
    NETWORK_SLICE = 512 * KiB
    EXCHANGE_WINDOW = 64
    SMALL_BLOCK = 4 * KiB


cdef inline int radix_for(Team team, Data data, bint combining) noexcept:
    """The fan-out of a tree. Every member must arrive at the same one, whether it knows the size yet or not."""
    # On a node, a broadcast of any size is written once for all of its readers.
    cdef bint small = type(data) is Pickled or data.size <= EAGER_LIMIT or (team.on_node and not combining)
    # On a crowded node each level of a tree costs a round of the scheduler. A board combines in a row too.
    if team.crowded or (small and team.on_node and team.size <= BOARD_RANKS):
        return max(team.size, 2)
    return (8 if team.on_node else 4) if small else 2


cdef int team_bcast(Schedule s, Team team, Data data) except -1:
    cdef size_t start = 0
    if not (s.exact and team.on_node and team.size > 2 and data.size > SLICE):
        return pass_down(s, team, data)
    while start < data.size:
        pass_down(s, team, slice_of(data, start, SLICE))
        start += SLICE
    return 0 if team.index == team.leader else s.unpack(data)


@cython.cdivision(True)
cdef int pass_down(Schedule s, Team team, Data data) except -1:
    cdef int64_t digit, reach = 1, radix = radix_for(team, data, False)
    cdef int me = (team.index - team.leader + team.size) % team.size
    while reach < team.size and me % (reach * radix) == 0:
        reach *= radix
    if me:
        s.receive(data, team.member((me - me % (reach * radix) + team.leader) % team.size))
        s.wait()
    if reach > 1 and team.size > 2:
        data = for_many(data)
    while reach > 1:
        reach //= radix
        for digit in range(1, min(radix, (team.size - me + reach - 1) // reach)):
            s.send(data, team.member((me + digit * reach + team.leader) % team.size))
    return 0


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
    """Whole items, if the collective combines them."""
    cdef size_t size = NETWORK_SLICE if not team.on_node else 2 * SLICE if team.size == 2 else SLICE
    return size if s.layout is None or not s.layout.size else max(size - size % s.layout.size, <size_t>s.layout.size)


cdef size_t largest_of(list blocks) except? 0:
    cdef size_t largest = 0
    cdef Data block
    for block in blocks:
        largest = max(largest, block.size)
    return largest


cdef inline bint reaches(Data block, size_t start) noexcept:
    """Whether a block has a slice at `start`. An empty block has one, which shows that the ranks agree."""
    return start < block.size or start == 0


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
cdef int spread_blocks(Schedule s, Team team, Data mine, list blocks, size_t start, size_t size) except -1:
    """One slice of each member's block goes to all the others."""
    cdef Data outgoing = slice_of(mine, start, size)
    cdef int i, other
    if team.size > 2:
        outgoing = for_many(outgoing)
    for i in range(1, team.size):
        if reaches(mine, start):
            s.send(outgoing, team.member((team.index + i) % team.size))
        other = (team.index - i + team.size) % team.size
        if reaches(blocks[other], start):
            s.receive(slice_of(blocks[other], start, size), team.member(other))
    return 0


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
    if s.exact and team.size > 1 and mine.size >= <size_t>SHARE_OUT_FROM * (5 if team.size == 2 else team.size):
        return team_allreduce_large(s, team, mine, target)
    if team.size == 2:  # swapping everything moves no more bytes, and takes one step
        s.send(mine, team.member(1 - team.index))
        return s.receive_and_combine(target, mine, team.member(1 - team.index), team.index, True)
    mine = team_reduce(s, team, mine, target)
    if team.index == team.leader:
        s.copy(target, mine)
    return team_bcast(s, team, target)


cdef int bcast_within(Schedule s, Data data, int root) except -1:
    cdef list teams = s.teams(root)
    cdef Py_ssize_t level
    for level in range(len(teams) - 1, -1, -1):
        team_bcast(s, teams[level], data)
    return 0


cdef Data reduce_within(Schedule s, list teams, Data mine, Data target):
    cdef Team team
    cdef Data partial
    for team in teams:
        partial = team_reduce(s, team, mine, target)
        if partial is not mine:
            mine = target = partial
    return mine


cdef int run_bcast(Schedule s, Data data, int root) except -1:
    if not s.context.inter:
        return bcast_within(s, data, root)
    if root == ROOT:
        s.send(data, 0, True)
    elif root != PROC_NULL:
        if s.context.rank == 0:
            s.receive(data, root, True)
            s.wait()
        bcast_within(s, data, 0)
    return 0


cdef int run_reduce(Schedule s, Data mine, Data target, int root) except -1:
    """`target` is None except at the root."""
    cdef Context context = s.context
    if root == PROC_NULL:
        return 0
    if root == ROOT:
        return s.receive(target, 0, True)
    cdef bint rooted = not context.inter and s.operator.commutative and s.exact
    cdef int leader = root if rooted else 0
    mine = reduce_within(s, s.ordered_teams(leader), mine, target if context.rank == leader else None)
    if not context.inter and context.rank == leader == root:
        s.copy(target, mine)
    elif context.rank == leader:
        s.send(mine, root, True)
    elif target is not None:
        s.receive(target, leader)
    return 0


cdef int run_allreduce(Schedule s, Data mine, Data target) except -1:
    cdef list teams = s.ordered_teams(0)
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
    if not exclusive and s.exact and mine.size >= SMALL_BLOCK and (<Team>s.teams(-1)[0]).crowded:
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


cdef inline bint outgrows_cache(Schedule s, Data block) noexcept:
    """Whether such a block for each rank is too much to pass through the queues, rather than be copied once."""
    return s.context.remote.size > 2 and block.size > SLICE and block.size * s.context.remote.size > 3 * MiB


cdef int run_gather(Schedule s, Data mine, list blocks, int root) except -1:
    """`blocks` is None except at the root; `mine` is None where there is nothing to give."""
    cdef int rank
    if blocks is None:
        if root != PROC_NULL and outgrows_cache(s, mine):
            s.manner = BY_SENDER
        return 0 if root == PROC_NULL else s.send(mine, root, True)
    for rank in range(len(blocks)):
        if rank != root:
            s.receive(blocks[rank], rank, True)
    return 0 if mine is None else s.copy(blocks[root], mine)


cdef int run_scatter(Schedule s, list blocks, Data mine, int root) except -1:
    cdef int rank
    if blocks is None:
        return 0 if root == PROC_NULL else s.receive(mine, root, True)
    if outgrows_cache(s, blocks[len(blocks) - 1]):
        s.manner = ONE_OF_MANY
    for rank in range(len(blocks)):
        if rank != root:
            s.send(blocks[rank], rank, True)
    return 0 if mine is None else s.copy(mine, blocks[root])


@cython.cdivision(True)
cdef int run_exchange(Schedule s, list outgoing, list incoming) except -1:
    """Every rank sends to every other, starting with its neighbour so that nobody is rushed."""
    cdef int distance, size = len(incoming), rank = s.context.rank % size
    cdef bint inter = s.context.inter
    if outgrows_cache(s, outgoing[rank]):
        s.manner = ONE_OF_MANY
    for distance in range(not inter, size):
        s.send(outgoing[(rank + distance) % size], (rank + distance) % size, True)
        s.receive(incoming[(rank - distance + size) % size], (rank - distance + size) % size, True)
        if distance % EXCHANGE_WINDOW == 0 and not inter:
            s.wait()
    return 0 if inter else s.copy(incoming[rank], outgoing[rank])


cdef inline bint gathers_first(Schedule s) noexcept:
    """Whether small blocks should meet at one rank, in 2n messages rather than n squared."""
    return not s.context.inter and s.context.local.size > 4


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
    cdef Team team = None if s.context.inter or len(blocks) <= 2 else s.teams(-1)[0]
    for block in blocks:
        offset += block.size
    if team is not None and team.on_node and (team.size <= BOARD_RANKS or offset > SMALL_BLOCK * <size_t>team.size):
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
    cdef Team team = s.teams(-1)[0]
    cdef size_t end = largest_of(shares)
    total = target.blank() if in_place else target  # the result would overwrite the first rank's share
    start, size = 0, slice_size(s, team)
    while start < end or start == 0:
        reduce_shares(s, team, shares, total, start, size)
        s.wait()
        start += size
    return s.copy(target, total)
