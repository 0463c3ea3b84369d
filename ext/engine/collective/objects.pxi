# The collectives on objects that take more than one algorithm.

cdef enum:
    FOLLOWS = -1  # in place of the size of a pickle that is not among the joined ones


cdef list awaited_from_each(int count):
    return [awaited() for _ in range(count)]


cdef list loaded(list blocks):
    return [(<Pickled>block).load() for block in blocks]


cdef list pickled_for_each(Py_ssize_t count, objects):
    cdef list values = [None] * count if objects is None else list(objects)
    if len(values) != count:
        raise ValueError(f"expected {count} items, one per rank, found {len(values)}")
    return [pickled(value) for value in values]


cdef inline bint travels_alone(Pickled block) noexcept:
    """True of every pickle that has arrays beside it."""
    return block.size >= SEPARATE_FROM


cdef Pickled join_pickles(list blocks):
    """One message with each pickle's size and bytes, or FOLLOWS."""
    cdef Pickled block, joined = awaited()
    cdef size_t total = 0
    cdef int32_t size
    for block in blocks:
        total += sizeof(size) + (0 if travels_alone(block) else block.size)
    joined.make_room(total)
    cdef char* cursor = joined.address
    for block in blocks:
        size = <int32_t>FOLLOWS if travels_alone(block) else <int32_t>block.size
        memcpy(cursor, &size, sizeof(size))
        cursor += sizeof(size)
        if size > 0:
            memcpy(cursor, block.address, size)
            cursor += size
    return joined


cdef list receive_pickles(Schedule s):
    """What rank 0 broadcasts: the joined pickles, and then each of the others."""
    cdef Pickled block, joined = awaited()
    cdef list blocks = awaited_from_each(s.context.local.size)
    cdef int32_t size
    bcast_within(s, joined, 0)
    cdef char* cursor = joined.address
    for block in blocks:
        memcpy(&size, cursor, sizeof(size))
        cursor += sizeof(size)
        if size == FOLLOWS:
            bcast_within(s, block, 0)
        else:
            block.owner, block.address, block.size = joined, cursor, size
            cursor += size
    return blocks


cdef list allgather_through_first(Schedule s, Pickled mine):
    """Rank 0 passes the pickles on unread: an object must be rebuilt only where it ends up."""
    cdef Pickled block
    cdef int rank
    if s.context.rank:
        s.send(mine, 0)
        return receive_pickles(s)
    cdef list blocks = [mine] + awaited_from_each(s.context.local.size - 1)
    for rank in range(1, len(blocks)):
        s.receive(blocks[rank], rank)
    s.wait()
    bcast_within(s, join_pickles(blocks), 0)
    for block in blocks:
        if travels_alone(block):
            bcast_within(s, block, 0)
    return blocks


cdef list allgather_objects(Schedule s, obj):
    cdef Pickled mine = pickled(obj)
    cdef list blocks
    cdef int rank
    cdef Boards found = boards_for(s, 0)
    cdef Board* board = found.whole
    s.open(ALLGATHER | OF_OBJECTS)
    if board != NULL and post_and_read(s, board, mine, False):
        s.finish()
        return [posted_object(board, rank, mine) for rank in range(s.context.local.size)]
    if gathers_first(s):
        blocks = allgather_through_first(s, mine)
    else:
        blocks = awaited_from_each(s.context.remote.size)
        run_exchange(s, [mine] * len(blocks), blocks)
    s.finish()
    return loaded(blocks)


cdef object reduce_objects(Schedule s, obj, op, int kind):
    cdef Pickled mine = pickled(obj), target = awaited()
    s.operator = operator_of(op, True)
    cdef int rank
    cdef Boards found = boards_for(s, 0) if kind == ALLREDUCE else no_boards
    cdef Board* board = found.flat
    s.open(kind | OF_OBJECTS)
    if board != NULL and post_and_read(s, board, mine, False):
        s.finish()
        total = posted_object(board, 0, mine)
        for rank in range(1, s.context.local.size):
            total = s.operator.apply(total, posted_object(board, rank, mine))
        return total
    if kind == ALLREDUCE:
        run_allreduce(s, mine, target)
    else:
        run_scan(s, mine, target, kind == EXSCAN)
    s.finish()
    return target.load()
