# The collectives on objects that take more than one algorithm.

cdef list awaited_from_each(int count):
    return [awaited() for _ in range(count)]


cdef list loaded(list blocks):
    return [(<Pickled>block).load() for block in blocks]


cdef list pickled_for_each(Py_ssize_t count, objects):
    cdef list values = [None] * count if objects is None else list(objects)
    if len(values) != count:
        raise ValueError(f"expected {count} items, one per rank, found {len(values)}")
    return [pickled(value) for value in values]


cdef int allgather_in_bundles(Schedule s, Pickled mine, list blocks) except -1:
    """Rank 0 passes the pickles on unread: an object must be rebuilt only where it ends up."""
    cdef Tree tree = tree_for(s, 0)
    if s.context.rank == 0:
        return s.then(share_pickles, (bundles_from_children(s, tree), mine, blocks))
    cdef Pickled bundle = awaited()
    send_up(s, tree, mine, 0, relay_limit(s))
    bcast_within(s, bundle, 0)
    return s.then(take_pickles, (bundle, mine, blocks))


cdef int share_pickles(Schedule s, tuple state) except -1:
    bundles, mine, blocks = state
    cdef Pickled bundle = joined(bundles, mine, 0, relay_limit(s))
    bcast_within(s, bundle, 0)
    return take_pickles(s, (bundle, mine, blocks))


cdef int take_pickles(Schedule s, tuple state) except -1:
    """The small ones stay in the bundle. All ranks now know the sizes of the others, which then go as buffers do."""
    cdef Pickled block, bundle = state[0], mine = state[1]
    cdef list blocks = state[2], large = []
    cdef Entry entry = before_first(bundle)
    cdef Row row = Row.__new__(Row)
    cdef size_t size = 0
    row.offsets = [0]
    while next_entry(s, bundle, &entry):  # they are in the NodeOrder
        block = blocks[entry.source]
        if entry.follows:
            large.append((entry.source, size))
            size += entry.size
        block.owner, block.address, block.size = bundle, entry.start + sizeof(Label), entry.size
        row.offsets.append(size)
    if not large:
        return 0
    if not s.spans_nodes():  # where their arrays arrive in memory of their own, with no further copy
        for rank, _ in large:
            blocks[rank] = mine if rank == s.context.rank else awaited()
            bcast_within(s, blocks[rank], rank)
        return 0
    row.whole = new_data(size)
    for rank, size in large:
        block = blocks[rank]
        block.owner, block.address = row.whole, row.whole.address + size
    allgather_by_node(s, flattened(mine).slice(0, mine.size) if mine.size > relay_limit(s) else nothing, row)
    return s.then(separate_arrays_of, tuple([blocks[rank] for rank, _ in large]))


cdef int separate_arrays_of(Schedule s, tuple blocks) except -1:
    """Give flattened pickles their parts again. The arrays then get spare memory, which has its pages already."""
    cdef Pickled block
    cdef size_t start, end, size
    cdef list parts
    for block in blocks:
        if block.size < len(PARTED_HEAD) + 8 or block.address[:len(PARTED_HEAD)] != PARTED_HEAD:
            continue
        memcpy(&size, block.address + len(PARTED_HEAD), 8)
        parts, start, end = [], 0, len(PARTED_HEAD) + 8 + min(size, block.size) + len(PARTED_MIDDLE) + 9
        while end <= block.size and block.address[end - 9] == <char>0x96:
            memcpy(&size, block.address + end - 8, 8)
            size = min(size, block.size - end)
            parts += [borrow(block.address + start, end - start, block.owner), copy_of(block.address + end, size)]
            start, end = end + size, end + size + 9
        if block.address[start:block.size] == PARTED_TAIL:
            block.parts = parts + [borrow(block.address + start, block.size - start, block.owner)]
    return 0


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
    blocks = awaited_from_each(s.context.remote.size)
    if gathers_first(s):
        allgather_in_bundles(s, mine, blocks)
    elif all_go_by_node(s):
        allgather_between_groups(s, mine, blocks)
    else:
        run_exchange(s, [mine] * len(blocks), blocks)
    s.finish()
    return loaded(blocks)


cdef object combine_posted(Operator operator, Board* board, Pickled mine, int first, int count, bint in_a_row):
    """In the order of `team_reduce`, so that a board gives the same bits as messages do."""
    cdef int index
    if in_a_row or count <= 3:
        total = posted_object(board, first, mine)
        for index in range(first + 1, first + count):
            total = operator.apply(total, posted_object(board, index, mine))
        return total
    cdef int half = 1 << (63 - leading_zeros(count - 1))
    total = combine_posted(operator, board, mine, first, half, False)
    return operator.apply(total, combine_posted(operator, board, mine, first + half, count - half, False))


cdef inline bint is_cheap_to_combine(obj, Pickled mine, int ranks) noexcept:
    """On a board, every rank rebuilds and combines the objects of all."""
    return ranks == 2 or mine.size <= INLINE_SIZE or (type(obj) is ndarray and mine.size * ranks <= REDUCED_BY_EACH)


cdef object reduce_objects(Schedule s, obj, op, int kind):
    cdef Pickled mine = pickled(obj), target = awaited()
    s.operator = operator_of(op, True)
    cdef Boards found = boards_for(s, 0) if kind == ALLREDUCE else no_boards
    cdef Board* board = found.flat
    s.open(kind | OF_OBJECTS)
    if board != NULL and post_and_read(s, board, mine, False, is_cheap_to_combine(obj, mine, board.size)):
        operator = s.operator
        s.finish()
        return combine_posted(operator, board, mine, 0, board.size, found.oversubscribed)
    if kind == ALLREDUCE:
        run_allreduce(s, mine, target)
    else:
        run_scan(s, mine, target, kind == EXSCAN)
    s.finish()
    return target.load()
