# From a buffer collective's arguments to its algorithm.

cdef enum Form:
    REGULAR, VECTOR, TYPED


cdef inline bint is_in_place(spec) noexcept:
    return spec is in_place or spec is None or (
        type(spec) in (list, tuple) and len(spec) and items_of(spec)[0] == <PyObject*>in_place)


cdef inline bint is_root(Context context, int root) except -1:
    if not 0 <= root < context.remote.size and not (context.inter and root in (ROOT, PROC_NULL)):
        raise context.error(errors.ERR_ROOT, f"the root is {root}, but there are {context.remote.size} ranks")
    return root == (ROOT if context.inter else context.rank)


cdef inline Buffer parse_target(spec, Py_ssize_t blocks=1):
    cdef Buffer data = parse_buffer(spec, True, blocks)
    data.pack()  # a collective may leave part of it as it is
    return data


@cython.final
@cython.internal
cdef class Blocks:
    """A buffer with one block per rank."""

    cdef list blocks
    cdef Buffer whole  # if the blocks are slices of one packed buffer
    cdef size_t count, size  # of those

    cdef list listed(self):
        cdef size_t i
        if self.blocks is None:
            self.blocks = [self.whole.slice(i * self.size, self.size) for i in range(self.count)]
        return self.blocks

    cdef inline int unpack(self, Schedule s) except -1:
        if self.whole is not None and self.whole.address != self.whole.items:
            s.wait()
            s.unpack(self.whole)
        return 0


@cython.cdivision(True)
cdef Blocks parse_per_rank(Schedule s, spec, int form, bint writable):
    cdef Blocks result = Blocks.__new__(Blocks)
    cdef Py_ssize_t count = s.context.remote.size
    if form == REGULAR:
        result.whole = parse_target(spec, count) if writable else parse_buffer(spec, False, count)
        result.count, result.size = count, result.whole.size // count
    else:
        result.blocks = (parse_blocks if form == VECTOR else parse_typed_blocks)(spec, writable, count)
    return result


cdef object barrier(Schedule s):
    s.operator = summation
    cdef bint on_board = has_board(s)
    s.open(BARRIER)
    if on_board:
        post_and_read(s, nothing)
    else:
        run_allreduce(s, nothing, nothing)
    return s.finish()


cdef object bcast(Schedule s, spec, int root):
    cdef bint sending = is_root(s.context, root)
    cdef Data data = nothing if root == PROC_NULL else parse_buffer(spec, not sending)
    s.open(BCAST, root)
    s.size = data.size
    run_bcast(s, data, root)
    return s.finish()


cdef object gather(Schedule s, sendbuf, recvbuf, int root, int form):
    cdef bint at_root = is_root(s.context, root)
    cdef Blocks target = parse_per_rank(s, recvbuf, form, True) if at_root else None
    cdef Data mine = None if root < 0 or (at_root and is_in_place(sendbuf)) else parse_buffer(sendbuf, False)
    s.open(GATHER, root)
    s.exact = form == REGULAR
    run_gather(s, mine, target.listed() if at_root else None, root)
    if at_root:
        target.unpack(s)
    return s.finish()


cdef object scatter(Schedule s, sendbuf, recvbuf, int root, int form):
    cdef bint at_root = is_root(s.context, root)
    cdef list blocks = parse_per_rank(s, sendbuf, form, False).listed() if at_root else None
    cdef Data mine = None if root < 0 or (at_root and is_in_place(recvbuf)) else parse_target(recvbuf)
    s.open(SCATTER, root)
    s.exact = form == REGULAR
    run_scatter(s, blocks, mine, root)
    return s.finish()


cdef object allgather(Schedule s, sendbuf, recvbuf, int form):
    cdef Blocks target = parse_per_rank(s, recvbuf, form, True)
    cdef Data mine = (target.listed()[s.context.rank] if is_in_place(sendbuf) and not s.context.inter else
                      parse_buffer(sendbuf, False))
    cdef bint on_board = form == REGULAR and target.size == mine.size and suits_board(s, mine.size)
    s.open(ALLGATHER)
    if not (on_board and collect_on_board(s, mine, 0, mine.size, target.whole)):
        run_allgather(s, mine, target.listed())
    target.unpack(s)
    return s.finish()


cdef object alltoall(Schedule s, sendbuf, recvbuf, int form):
    cdef Blocks target = parse_per_rank(s, recvbuf, form, True)
    cdef Blocks source = target if is_in_place(sendbuf) and not s.context.inter else (
        parse_per_rank(s, sendbuf, form, False))
    cdef Data block
    cdef bint on_board = form == REGULAR and target.size == source.size and suits_board(s, source.whole.size)
    s.open(ALLTOALL)
    s.exact = form == REGULAR
    if not (on_board and collect_on_board(s, source.whole, s.context.rank * source.size, source.size, target.whole)):
        run_exchange(s, [copy_of(block.address, block.size) for block in target.listed()] if source is target else
                     source.listed(), target.listed())
    target.unpack(s)
    return s.finish()


cdef inline int set_operator(Schedule s, op, Buffer data) except -1:
    s.operator = operator_of(op, False)
    s.layout = data.layout
    return s.operator.check(data.layout)


cdef object reduce(Schedule s, sendbuf, recvbuf, op, int root):
    cdef Buffer target = parse_target(recvbuf) if is_root(s.context, root) else None, mine = target
    if root >= 0 and not (target is not None and is_in_place(sendbuf)):
        mine = parse_buffer(sendbuf, False)
        if target is not None:
            check_alike(mine, target)
    if mine is not None:
        set_operator(s, op, mine)
    s.open(REDUCE_TO_ROOT, root)
    run_reduce(s, mine, target, root)
    if target is not None:
        s.wait()
        s.unpack(target)
    return s.finish()


cdef object reduce_everywhere(Schedule s, sendbuf, recvbuf, op, int kind):
    """Allreduce, Scan and Exscan."""
    cdef Buffer mine, target
    if kind == EXSCAN and recvbuf is None and s.context.rank == 0:
        mine = target = parse_buffer(sendbuf, False)  # never written
    else:
        mine = target = parse_target(recvbuf)
        if not is_in_place(sendbuf) or s.context.inter:
            mine = parse_buffer(sendbuf, False)
            check_alike(mine, target)
    set_operator(s, op, mine)
    cdef bint on_board = kind == ALLREDUCE and reduces_on_board(s, mine, mine.size)
    s.open(kind)
    s.size = mine.size
    if kind != ALLREDUCE:
        run_scan(s, mine, target, kind == EXSCAN)
    elif not (on_board and reduce_on_board(s, mine, 0, target)):
        run_allreduce(s, mine, target)
    if recvbuf is not None:
        s.unpack(target)
    return s.finish()


@cython.cdivision(True)
cdef object reduce_scatter(Schedule s, sendbuf, recvbuf, counts, op, bint equal):
    cdef Context context = s.context
    cdef Py_ssize_t ranks = context.local.size
    cdef bint overwrite = is_in_place(sendbuf) and not context.inter
    cdef Buffer target = parse_target(recvbuf, ranks if overwrite and equal else 1)
    cdef Buffer whole = target if overwrite else parse_buffer(sendbuf, False, ranks if equal else 1)
    if equal:
        sizes = [whole.size // ranks] * ranks
    elif counts is not None:
        sizes = [count * whole.layout.size for count in per_rank(counts, ranks, "counts")]
    elif overwrite:
        raise ValueError("Reduce_scatter in place needs recvcounts")
    else:
        sizes = allgather_objects(new_schedule(context, True), target.size, True)
    if sum(sizes) != whole.size or min(sizes) < 0 or not (overwrite or sizes[context.rank] == target.size):
        raise ValueError(f"the shares of {sizes} bytes do not match a send buffer of {whole.size} bytes "
                         f"and a receive buffer of {target.size}")
    if whole.layout.element != target.layout.element:
        check_alike(whole, target)
    set_operator(s, op, whole)
    cdef Data share = target.slice(0, sizes[context.rank])
    cdef bint on_board = equal and reduces_on_board(s, whole, share.size)
    s.open(REDUCE_SCATTER)
    if not (on_board and reduce_on_board(s, whole, context.rank * share.size, share)):
        run_reduce_scatter(s, whole, sizes, share, overwrite)
    s.unpack(target)
    return s.finish()


cdef list awaited_from_each(int count):
    return [awaited() for _ in range(count)]


cdef list loaded(list blocks):
    return [(<Pickled>block).load() for block in blocks]


cdef list pickled_for_each(Context context, objects):
    cdef list values = [None] * context.remote.size if objects is None else list(objects)
    if len(values) != context.remote.size:
        raise ValueError(f"expected {context.remote.size} items, one per rank, found {len(values)}")
    return [pickled(value) for value in values]


cdef list allgather_objects(Schedule s, obj, bint within):
    """`within` keeps an intercommunicator's collective on this side."""
    cdef Context context = s.context
    cdef Pickled mine = pickled(obj), everything
    cdef list blocks
    cdef int rank
    cdef bint on_board = has_board(s)
    s.open(ALLGATHER | OF_OBJECTS)
    if on_board and post_and_read(s, mine):
        s.finish()
        return [posted_object(s, rank, mine) for rank in range(context.local.size)]
    if not gathers_first(s) and not (within and context.inter):
        blocks = awaited_from_each(context.remote.size)
        run_exchange(s, [mine] * len(blocks), blocks)
        s.finish()
        return loaded(blocks)
    if context.rank:
        s.send(mine, 0)
        everything = awaited()
    else:
        blocks = [mine] + awaited_from_each(context.local.size - 1)
        for rank in range(1, len(blocks)):
            s.receive(blocks[rank], rank)
        s.wait()
        blocks = loaded(blocks)
        everything = pickled(blocks)
    bcast_within(s, everything, 0)
    s.finish()
    return everything.load() if context.rank else blocks


cdef object reduce_objects(Schedule s, obj, op, int kind):
    cdef Pickled mine = pickled(obj), target = awaited()
    s.operator = operator_of(op, True)
    cdef int rank
    cdef bint on_board = kind == ALLREDUCE and has_board(s)
    s.open(kind | OF_OBJECTS)
    if on_board and post_and_read(s, mine):
        s.finish()
        total = posted_object(s, 0, mine)
        for rank in range(1, s.context.local.size):
            total = s.operator.apply(total, posted_object(s, rank, mine))
        return total
    if kind == ALLREDUCE:
        run_allreduce(s, mine, target)
    else:
        run_scan(s, mine, target, kind == EXSCAN)
    s.finish()
    return target.load()
