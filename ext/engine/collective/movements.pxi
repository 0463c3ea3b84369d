# The algorithms that move data. Each serves buffers and objects, blocking or not.

cdef enum:
    EXCHANGE_WINDOW = 64
    SMALL_BLOCK = 4 * KiB


cdef inline int radix_for(Team team, Data data, bint combining) noexcept:
    """The fan-out of a tree. Every member must arrive at the same one, whether it knows the size yet or not."""
    # On a node, a broadcast of any size is written once for all of its readers.
    cdef bint small = type(data) is Pickled or data.size <= EAGER_LIMIT or (team.on_node and not combining)
    if team.is_flat() and (small or team.oversubscribed):  # a board combines in a row too, so both give the same bits
        return max(team.size, 2)
    return (8 if team.on_node else 4) if small else 2


cdef Data for_many(Data data):
    """What to send instead of `data`, to several ranks in a row."""
    if type(data) is Pickled:
        (<Pickled>data).encode()
    for transport in transports:
        data = (<Transport>transport).for_many(data)
    return data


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
    return s.done_sending(data)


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
    return s.done_sending(outgoing)


cdef int bcast_within(Schedule s, Data data, int root) except -1:
    cdef list teams = s.teams(root, data)
    cdef Py_ssize_t level
    for level in range(len(teams) - 1, -1, -1):
        team_bcast(s, teams[level], data)
    return 0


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


cdef inline bint outgrows_cache(Schedule s, Data block) noexcept:
    """Whether such a block for each rank is too much to pass through the queues, rather than be copied once."""
    cdef size_t ranks = s.context.remote.size
    return ranks > 2 and block.size > EAGER_LIMIT and block.size * ranks > tuning.copy_by_leaves_from


cdef int run_gather(Schedule s, Data mine, list blocks, int root) except -1:
    """`blocks` is None except at the root; `mine` is None where there is nothing to give."""
    cdef int rank
    if root == PROC_NULL:
        return 0
    if blocks is None:
        if outgrows_cache(s, mine):
            s.flags = SENDER_COPIES
        return s.send(mine, root, True)
    for rank in range(len(blocks)):
        if rank != root:
            s.receive(blocks[rank], rank, True)
    return 0 if mine is None else s.copy(blocks[root], mine)


cdef int run_scatter(Schedule s, list blocks, Data mine, int root) except -1:
    cdef int rank
    if blocks is None:
        return 0 if root == PROC_NULL else s.receive(mine, root, True)
    if outgrows_cache(s, blocks[len(blocks) - 1]):
        s.flags = RECEIVER_COPIES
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
        s.flags = RECEIVER_COPIES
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
