# The algorithms behind the collectives. Each serves buffers and objects, blocking or not.
# Operands are always combined in the order of their team, so every rank and every run gets the same bits.

cdef enum:
    SHARE_OUT_FROM = 32 * KiB  # per rank: from here each rank reduces a slice of its own
    SLICE = 512 * KiB  # reduced while it is still in the cache
    EXCHANGE_WINDOW = 64
    SMALL_BLOCK = 4 * KiB


cdef inline int radix_for(Team team, Data data) noexcept:
    """The fan-out of a tree. Every member must arrive at the same one, whether it knows the size yet or not."""
    cdef bint small = type(data) is Pickled or data.size <= EAGER_LIMIT
    # On a crowded node each level of a tree costs a round of the scheduler. A board combines in a row too.
    if team.crowded or (small and team.on_node and team.size <= BOARD_RANKS):
        return max(team.size, 2)
    return (8 if team.on_node else 4) if small else 2


@cython.cdivision(True)
cdef int team_bcast(Schedule s, Team team, Data data) except -1:
    cdef int64_t digit, reach = 1, radix = radix_for(team, data)
    cdef int me = (team.index - team.leader + team.size) % team.size
    while reach < team.size and me % (reach * radix) == 0:
        reach *= radix
    if me:
        s.receive(data, team.member((me - me % (reach * radix) + team.leader) % team.size))
        s.wait()
    while reach > 1:
        reach //= radix
        for digit in range(1, min(radix, (team.size - me + reach - 1) // reach)):
            s.send(data, team.member((me + digit * reach + team.leader) % team.size))
    return 0


@cython.cdivision(True)
cdef Data team_reduce(Schedule s, Team team, Data mine, Data target):
    """Reduce to the team's leader. Returns where the partial result is: `mine`, or `target` if given."""
    cdef int64_t digit, reach = 1, radix = radix_for(team, mine)
    cdef int me = (team.index - team.leader + team.size) % team.size
    cdef Data theirs = None
    while reach < team.size and me % (reach * radix) == 0:
        for digit in range(1, min(radix, (team.size - me + reach - 1) // reach)):
            if theirs is None or type(theirs) is Pickled:
                theirs = mine.blank()
            if target is None:
                target = mine.blank()
            s.receive(theirs, team.member((me + digit * reach + team.leader) % team.size))
            s.wait()
            s.combine(target, mine, theirs)
            mine = target
        reach *= radix
    if me:
        s.send(mine, team.member((me - me % (reach * radix) + team.leader) % team.size))
        s.wait()
    return mine


cdef int fold(Schedule s, Data target, list operands) except -1:
    """target = operands[0] op operands[1] op ...  All but one, which may be `target`, are scratch."""
    cdef Data total = operands[0], scratch
    cdef Py_ssize_t i, last = len(operands) - 1
    if last == 0:
        return s.copy(target, total)
    scratch = target.blank() if last > 1 else None
    for i in range(1, last + 1):
        s.combine(target if i == last else scratch, total, operands[i])
        total = scratch
    return 0


@cython.cdivision(True)
cdef int team_allreduce_large(Schedule s, Team team, Data mine, Data target) except -1:
    """Each member reduces one slice and passes it round: every byte crosses each way once."""
    cdef size_t unit = s.layout.size, start = 0, items, share
    cdef size_t batch = max(<size_t>1, SLICE // unit) * team.size
    cdef int i, other
    cdef size_t place = (min(batch, mine.size // unit) // team.size + 1) * unit + LINE - 1 & ~<size_t>(LINE - 1)
    cdef Data places = new_data(place * (team.size - 1))
    cdef list bounds, operands
    while start < mine.size:
        items = min(batch, (mine.size - start) // unit)
        bounds = [start + items * i // team.size * unit for i in range(team.size + 1)]
        share = bounds[team.index + 1] - bounds[team.index]
        operands = [None] * team.size
        operands[team.index] = mine.slice(bounds[team.index], share)
        for i in range(1, team.size):
            other = (team.index + i) % team.size
            operands[other] = places.slice((i - 1) * place, share)
            s.receive(operands[other], team.member(other))
            s.send(mine.slice(bounds[other], bounds[other + 1] - bounds[other]), team.member(other))
        s.wait()
        fold(s, target.slice(bounds[team.index], share), operands)
        for i in range(1, team.size):
            other = (team.index + i) % team.size
            s.receive(target.slice(bounds[other], bounds[other + 1] - bounds[other]), team.member(other))
            s.send(target.slice(bounds[team.index], share), team.member(other))
        start += items * unit
    return s.wait()


cdef int team_allreduce(Schedule s, Team team, Data mine, Data target) except -1:
    cdef Data theirs
    cdef int other
    if s.exact and mine.size >= <size_t>SHARE_OUT_FROM * team.size and team.size > 1:
        return team_allreduce_large(s, team, mine, target)
    if team.size != 2:
        mine = team_reduce(s, team, mine, target)
        if team.index == team.leader:
            s.copy(target, mine)
        return team_bcast(s, team, target)
    other = team.member(1 - team.index)
    s.send(mine, other)
    theirs = mine.blank()
    s.receive(theirs, other)
    s.wait()
    return s.combine(target, theirs, mine) if team.index else s.combine(target, mine, theirs)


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


cdef int run_scan(Schedule s, Data mine, Data target, bint exclusive) except -1:
    """Recursive doubling. After each round, `window` covers the ranks up to this one, as far back as `reach`."""
    cdef int rank = s.context.rank, size = s.context.local.size
    cdef int64_t reach = 1
    if s.context.inter:
        raise s.context.error(errors.ERR_COMM, "a scan needs an intracommunicator")
    cdef Data earlier, again, window = mine.blank() if exclusive else target
    s.copy(window, mine)
    while reach < size:
        if rank + reach < size:
            s.send(window, rank + reach)
        if rank >= reach:
            earlier = mine.blank()
            s.receive(earlier, rank - reach)
        s.wait()
        if rank >= reach:
            if exclusive and reach == 1:
                s.copy(target, earlier)
            elif exclusive:
                again = mine.blank()  # a user's operation may change its operands
                s.copy(again, earlier)
                s.combine(target, again, target)
            s.combine(window, earlier, window)
        reach *= 2
    return 0


cdef int run_gather(Schedule s, Data mine, list blocks, int root) except -1:
    """`blocks` is None except at the root; `mine` is None where there is nothing to give."""
    cdef int rank
    if blocks is None:
        return 0 if root == PROC_NULL else s.send(mine, root, True)
    for rank in range(len(blocks)):
        if rank != root:
            s.receive(blocks[rank], rank, True)
    return 0 if mine is None else s.copy(blocks[root], mine)


cdef int run_scatter(Schedule s, list blocks, Data mine, int root) except -1:
    cdef int rank
    if blocks is None:
        return 0 if root == PROC_NULL else s.receive(mine, root, True)
    for rank in range(len(blocks)):
        if rank != root:
            s.send(blocks[rank], rank, True)
    return 0 if mine is None else s.copy(mine, blocks[root])


@cython.cdivision(True)
cdef int run_exchange(Schedule s, list outgoing, list incoming) except -1:
    """Every rank sends to every other, starting with its neighbour so that nobody is rushed."""
    cdef int distance, size = len(incoming), rank = s.context.rank % size
    cdef bint inter = s.context.inter
    for distance in range(not inter, size):
        s.send(outgoing[(rank + distance) % size], (rank + distance) % size, True)
        s.receive(incoming[(rank - distance + size) % size], (rank - distance + size) % size, True)
        if distance % EXCHANGE_WINDOW == 0 and not inter:
            s.wait()
    return 0 if inter else s.copy(incoming[rank], outgoing[rank])


cdef inline bint gathers_first(Schedule s) noexcept:
    """Whether small blocks should meet at one rank, in 2n messages rather than n squared."""
    return not s.context.inter and s.context.local.size > 4


cdef int run_allgather(Schedule s, Data mine, list blocks) except -1:
    cdef Data block, whole
    cdef size_t offset = 0
    cdef list places = []
    for block in blocks:
        offset += block.size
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


cdef int run_reduce_scatter(Schedule s, Data whole, list sizes, Data target) except -1:
    cdef size_t size, offset = 0
    cdef list outgoing = [], incoming
    cdef Data total = None
    if s.context.inter:
        total = whole.blank()
        run_allreduce(s, whole, total)
    for size in sizes:
        outgoing.append((whole if total is None else total).slice(offset, size))
        offset += size
    if total is not None:
        return s.copy(target, outgoing[s.context.rank])
    incoming = [target.blank() for size in sizes]
    run_exchange(s, outgoing, incoming)
    s.wait()
    return fold(s, target, incoming)
