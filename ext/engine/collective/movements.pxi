# The algorithms that move a block for each rank. Each serves buffers and objects, blocking or not.

cdef enum:
    EXCHANGE_WINDOW = 64
    SMALL_BLOCK = 4 * KiB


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


cdef inline bint outgrows_cache(Schedule s, Data block) noexcept:
    """Whether such a block for each rank is too much to pass through the queues, rather than be copied once."""
    cdef size_t ranks = s.context.remote.size
    return ranks > 2 and block.size > EAGER_LIMIT and block.size * ranks > tuning.copy_by_leaves_from


cdef int run_gather(Schedule s, Data mine, list blocks, int root) except -1:
    """`blocks` is None except at the root; `mine` is None where there is nothing to give."""
    cdef int rank
    if root == PROC_NULL:
        return 0
    if blocks is None and outgrows_cache(s, mine):
        s.flags = SENDER_COPIES
    if s.goes_by_node(s.context.local.size if blocks is None else len(blocks)):
        return relay_gather(s, mine, blocks, root)
    if blocks is None:
        return s.send(mine, root, True)
    for rank in range(len(blocks)):
        if rank != root:
            s.receive(blocks[rank], rank, True)
    return 0 if mine is None else s.copy(blocks[root], mine)


cdef int run_scatter(Schedule s, list blocks, Data mine, int root) except -1:
    cdef int rank
    if root == PROC_NULL:
        return 0
    if blocks is not None and outgrows_cache(s, blocks[len(blocks) - 1]):
        s.flags = RECEIVER_COPIES
    if s.goes_by_node(s.context.local.size if blocks is None else len(blocks)):
        return relay_scatter(s, blocks, mine, root)
    if blocks is None:
        return s.receive(mine, root, True)
    for rank in range(len(blocks)):
        if rank != root:
            s.send(blocks[rank], rank, True)
    return 0 if mine is None else s.copy(mine, blocks[root])


@cython.cdivision(True)
cdef int run_exchange(Schedule s, list outgoing, list incoming) except -1:
    """Every rank sends to every other, starting with its neighbour so that nobody is rushed. None is no message."""
    cdef int other, distance, size = len(incoming), rank = s.context.rank % size
    cdef bint inter = s.context.inter
    if outgoing[rank] is not None and outgrows_cache(s, outgoing[rank]):
        s.flags = RECEIVER_COPIES
    for distance in range(not inter, size):
        other = (rank + distance) % size
        if outgoing[other] is not None:
            s.send(outgoing[other], other, True)
        other = (rank - distance + size) % size
        if incoming[other] is not None:
            s.receive(incoming[other], other, True)
        if distance % EXCHANGE_WINDOW == 0 and not inter and (s.steps is not None or s.outstanding is not None):
            s.wait()
    return 0 if inter or outgoing[rank] is None else s.copy(incoming[rank], outgoing[rank])


cdef list without_empty(Schedule s, list blocks):
    """An empty block needs no message, and so no connection. A rank's own stays, to have its size checked."""
    cdef int rank, own = -1 if s.context.inter else s.context.rank
    return [blocks[rank] if rank == own or (<Data>blocks[rank]).size else None for rank in range(len(blocks))]
