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
    """A buffer with one block per rank. Its user must either `pack` it, or take its blocks `as_messages`."""

    cdef list blocks
    cdef Buffer whole  # if the blocks are slices of one packed buffer
    cdef size_t count, size  # of those

    cdef list listed(self):
        cdef size_t i
        if self.blocks is None:
            self.blocks = [self.whole.slice(i * self.size, self.size) for i in range(self.count)]
        return self.blocks

    cdef inline Blocks pack(self):
        """A buffer to receive in is packed too, since a collective may leave part of it as it is."""
        if self.whole is not None:
            self.whole.pack()
        else:
            for block in self.blocks:
                (<Buffer>block).pack()
        return self

    cdef list as_messages(self, bint incoming):
        """For blocks that are each sent, received or copied once. Items with gaps then need no packed copy."""
        cdef size_t i
        if self.whole is not None:
            if self.whole.address == self.whole.items:
                return self.listed()
            self.blocks = [self.whole.part(i * self.size, self.size) for i in range(self.count)]
            self.whole = None
        for block in self.blocks:
            path_counts.streamed_block += (<Buffer>block).for_one_message(incoming).use != PACKED_WHOLE
        return self.blocks

    cdef int narrow(self, size_t size) except -1:
        """Use only the first `size` bytes of each of the equal blocks."""
        self.blocks = [(<Data>block).slice(0, size) for block in self.listed()]
        return 0

    cdef inline Span reach(self) noexcept:
        return reach_of_all(self.blocks) if self.whole is None else reach_of(self.whole)

    cdef list listed_clear_of(self, Span written, int spared):
        """The blocks to send, with copies of those that writing there could change, except the `spared` one."""
        if not overlap(self.reach(), written):
            return self.as_messages(False)
        cdef list blocks = self.pack().listed()
        cdef int rank
        for rank in range(len(blocks)):
            if rank != spared:
                blocks[rank] = clear_of(blocks[rank], written)
        return blocks

    cdef inline Data contribution(self, Data mine, Context context):
        """What to send of `mine` while these blocks are received. In this rank's own block it is safe."""
        if not lies_in(mine, self.reach()) or (
            not context.inter and mine.address == (<Data>self.listed()[context.rank]).address
        ):
            return mine
        return snapshot(mine)

    cdef inline int unpack(self, Schedule s) except -1:
        if self.whole is not None and self.whole.address != self.whole.items:
            s.wait()
            s.unpack(self.whole)
        return 0


@cython.cdivision(True)
cdef Blocks parse_per_rank(Schedule s, spec, int form, bint writable, Py_ssize_t count=-1):
    cdef Blocks result = Blocks.__new__(Blocks)
    if count < 0:
        count = s.context.remote.size
    if not count:
        result.blocks = []
    elif form == REGULAR:
        result.whole = locate_items(spec, writable, count)
        result.count, result.size = count, result.whole.size // count
    else:
        result.blocks = (parse_blocks if form == VECTOR else parse_typed_blocks)(spec, writable, count)
    return result


cdef Schedule barrier(Schedule s):
    s.operator = summation
    cdef Boards found = boards_for(s, 0)
    s.open(BARRIER)
    if not allreduce_on_boards(s, found, nothing, nothing):
        run_allreduce(s, nothing, nothing)
    return s.finish()


cdef Schedule bcast(Schedule s, spec, int root):
    cdef bint sending = is_root(s.context, root)
    cdef Data data = nothing if root == PROC_NULL else parse_buffer(spec, not sending)
    s.open(BCAST, root)
    s.size = data.size
    run_bcast(s, data, root)
    return s.finish()


cdef Schedule gather(Schedule s, sendbuf, recvbuf, int root, int form):
    cdef bint at_root = is_root(s.context, root)
    cdef Blocks target = parse_per_rank(s, recvbuf, form, True) if at_root else None
    cdef Data mine = None if root < 0 or (at_root and is_in_place(sendbuf)) else parse_buffer(sendbuf, False)
    cdef list blocks = target.as_messages(True) if at_root else None
    if at_root and mine is not None:
        mine = target.contribution(mine, s.context)
    s.open(GATHER, root)
    s.exact = False  # a block may have room to spare
    run_gather(s, mine, blocks, root)
    return s.finish()


cdef Schedule scatter(Schedule s, sendbuf, recvbuf, int root, int form):
    cdef bint at_root = is_root(s.context, root)
    cdef Blocks source = parse_per_rank(s, sendbuf, form, False) if at_root else None
    cdef Buffer mine = None if root < 0 or (at_root and is_in_place(recvbuf)) else parse_message(recvbuf, True)
    cdef list blocks = None
    if at_root and mine is None:
        blocks = source.as_messages(False)
    elif at_root:  # without gaps, its own block moves in one step, which may overlap
        blocks = source.listed_clear_of(reach_of(mine), -1 if mine.absorbs else root)
    s.open(SCATTER, root)
    s.exact = False  # a receive buffer may have room to spare
    run_scatter(s, blocks, mine, root)
    return s.finish()


cdef Schedule allgather(Schedule s, sendbuf, recvbuf, int form):
    cdef Blocks target = parse_per_rank(s, recvbuf, form, True).pack()
    cdef Data mine = (target.listed()[s.context.rank] if is_in_place(sendbuf) and not s.context.inter else
                      target.contribution(parse_buffer(sendbuf, False), s.context))
    cdef Boards found = boards_for(s, mine.size) if form == REGULAR and target.size == mine.size else no_boards
    if form == REGULAR and mine.size < target.size and not s.context.inter:
        target.narrow(mine.size)  # there is room to spare, and every rank sends as much as this one
    s.open(ALLGATHER)
    if form == REGULAR and not s.context.inter and all_go_by_node(s):
        s.size = mine.size
    if s.size and target.size == mine.size and s.nodes().is_rank_order:  # which spares an object for each rank
        allgather_by_node(s, mine, row_of_equal(target.whole.slice(0, target.whole.size), mine.size))
    elif not collect_on_board(s, found.whole, mine, 0, mine.size, target.whole):
        run_allgather(s, mine, target.listed())
    target.unpack(s)
    return s.finish()


cdef Schedule alltoall(Schedule s, sendbuf, recvbuf, int form):
    cdef Blocks target = parse_per_rank(s, recvbuf, form, True)
    cdef Blocks source = target if is_in_place(sendbuf) and not s.context.inter else (
        parse_per_rank(s, sendbuf, form, False))
    cdef Data block
    cdef bint alike = form == REGULAR and target.size == source.size
    cdef Boards found = boards_for(s, source.whole.size) if alike else no_boards
    cdef list outgoing, incoming
    s.open(ALLTOALL)
    s.exact = form == REGULAR
    if form == REGULAR and all_go_by_node(s) and max(source.size, target.size) <= tuning.routed_up_to:
        s.signature, s.size = s.signature | ROUTED, source.size
        block = snapshot(source.pack().whole) if source is target else clear_of(source.pack().whole, target.reach())
        run_routed(s, row_of_equal(block, source.size), row_of_equal(target.pack().whole, target.size))
    elif found.whole == NULL or not collect_on_board(
        s, found.whole, source.pack().whole if source is target else clear_of(source.pack().whole, target.reach()),
        s.context.rank * source.size, source.size, target.whole
    ):
        outgoing = [snapshot(block) for block in target.pack().listed()] if source is target else (
            source.listed_clear_of(target.reach(), -1))
        incoming = target.listed() if source is target else target.as_messages(True)
        if form == REGULAR or is_few_in_one_segment(s.context):
            run_exchange(s, outgoing, incoming)
        else:
            run_exchange(s, without_empty(s, outgoing), without_empty(s, incoming))
    target.unpack(s)
    return s.finish()


cdef inline int set_operator(Schedule s, op, Buffer data) except -1:
    s.operator = operator_of(op, False)
    s.layout = data.layout
    return s.operator.check(data.layout)


cdef Schedule reduce(Schedule s, sendbuf, recvbuf, op, int root):
    cdef Buffer target = parse_target(recvbuf) if is_root(s.context, root) else None, mine = target
    if root >= 0 and not (target is not None and is_in_place(sendbuf)):
        mine = parse_buffer(sendbuf, False)
        if target is not None:
            check_alike(mine, target)
    if mine is not None:
        set_operator(s, op, mine)
    s.open(REDUCE_TO_ROOT, root)
    run_reduce(s, mine if target is None else operand_for(target, mine), target, root)
    if target is not None:
        s.wait()
        s.unpack(target)
    return s.finish()


cdef Schedule reduce_everywhere(Schedule s, sendbuf, recvbuf, op, int kind):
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
    # Between two groups, one's result arrives while the other's operand is still being sent.
    cdef Data operand = clear_of(mine, reach_of(target)) if s.context.inter else operand_for(target, mine)
    cdef Boards found = boards_to_reduce(s, mine, mine.size) if kind == ALLREDUCE else no_boards
    s.open(kind)
    s.size = mine.size
    if kind != ALLREDUCE:
        run_scan(s, operand, target, kind == EXSCAN)
    elif not allreduce_on_boards(s, found, operand, target):
        run_allreduce(s, operand, target)
    if recvbuf is not None:
        s.unpack(target)
    return s.finish()


@cython.cdivision(True)
cdef Schedule reduce_scatter(Schedule s, sendbuf, recvbuf, counts, op, bint equal):
    cdef Context context = s.context
    cdef Py_ssize_t ranks = context.local.size
    cdef bint overwrite = is_in_place(sendbuf) and not context.inter
    cdef Buffer target = parse_target(recvbuf, ranks if overwrite and equal else 1)
    cdef Buffer whole = target if overwrite else parse_buffer(sendbuf, False, ranks if equal else 1)
    if equal:
        sizes = [whole.size // ranks] * ranks
    elif counts is not None:
        sizes = [integer(count) * whole.layout.size for count in per_rank(counts, ranks, "counts")]
    elif overwrite:
        raise ValueError("Reduce_scatter in place needs recvcounts")
    else:
        sizes = allgather_sizes(context.local_side()._state if context.inter else context, target.size)
    if sum(sizes) != whole.size or min(sizes) < 0 or not (overwrite or sizes[context.rank] == target.size):
        raise ValueError(f"the shares of {sizes} bytes do not match a send buffer of {whole.size} bytes "
                         f"and a receive buffer of {target.size}")
    if whole.layout.element != target.layout.element:
        check_alike(whole, target)
    set_operator(s, op, whole)
    cdef Data share = target.slice(0, sizes[context.rank])
    cdef Data operand = whole if overwrite else clear_of(whole, reach_of(target))
    cdef Boards found = boards_to_reduce(s, whole, share.size) if equal else no_boards
    s.open(REDUCE_SCATTER)
    if not reduce_on_board(s, found.whole, operand, context.rank * share.size, share):
        run_reduce_scatter(s, operand, sizes, share, overwrite)
    s.unpack(target)
    return s.finish()
