# Starting an access: by loads and stores where the target's memory is mapped, by the link's get or put, or by message.

cdef struct Target:
    int rank
    Py_ssize_t offset  # in bytes
    Py_ssize_t count
    size_t size  # that the access moves


@cython.no_gc
@cython.final
@cython.internal
cdef class WindowTransfer(Transfer):
    cdef Access access
    cdef Data origin

    cdef int moved(self, size_t count) except -1:
        self.access.received += count
        if self.access.received == self.size:
            self.access.result.filled(self.size)
            self.access.complete()
        return 0

    cdef int failed(self, size_t start, size_t end, int error) except -1:
        self.access.fail(errors.ERR_OTHER, f"cannot reach the window of {self.access.peer}: {strerror(error).decode()}")
        return 0


cdef inline int check_target(Window window, Target* target, Layout layout) except -1:
    """Turn the displacement into an offset. Only its owner knows what a dynamic window holds, so that checks it."""
    cdef PartInfo* info = window.info(target.rank)
    cdef Py_ssize_t displacement = target.offset
    target.offset = bytes_in(displacement, info.unit)
    if not target.size:
        return 0
    cdef Span reach = Span(<char*>target.offset, target.count * layout.size) if layout.dense else (
        layout.reach(<char*>target.offset, target.count))
    if window.regions is None:
        if <size_t>reach.address <= <size_t>info.size and reach.size <= info.size - <size_t>reach.address:
            return 0
        raise window.error(errors.ERR_RMA_RANGE, f"{reach.size} bytes from byte {<Py_ssize_t>reach.address} "
                           f"lie outside rank {target.rank}'s window of {info.size} bytes")
    if target.rank == window.rank and window.memory_of(layout, <char*>target.offset, target.count) is None:
        raise window.error(errors.ERR_RMA_RANGE, f"address {displacement:#x} and the {reach.size} bytes from it "
                           "lie outside the memory that this rank has attached")
    return 0


cdef inline Access start_access(Window window, Target target, Layout layout, int kind, int op, Data operand,
                                Data result):
    """None if it is complete. `operand` or `result` is `nothing` if the access has none."""
    cdef WindowPart* part = enter_part(window, target.rank)
    check_target(window, &target, layout)
    if not target.size:
        return None
    if not part.mapped:
        return access_remotely(window, target, layout, kind, op, operand, result)
    cdef char* items = part.memory + target.offset
    cdef size_t start = 0, size = target.size
    if kind == PUT and layout.dense and operand.unwritten:
        operand.emit(items, operand.address, size)
    elif kind == GET and layout.dense and result.absorbs:
        result.store(0, items, size)
    elif kind <= GET and layout.dense:
        copy_bytes(items if kind == PUT else result.address, operand.address if kind == PUT else items, size)
    elif kind <= GET:
        operand.write_out()
        layout.transfer(items, (result if kind == GET else operand).address, 0, size, kind == PUT)
    else:
        operand.write_out()
        while start < size:
            update(part.control, layout, items, start, min(size - start, <size_t>ATOMIC_CHUNK), kind, op,
                   layout.element, operand.address + start, NULL if result is nothing else result.address + start)
            start += ATOMIC_CHUNK
    result.filled(size)
    return None


cdef Access access_remotely(Window window, Target target, Layout layout, int kind, int op, Data operand, Data result):
    cdef Access access = new_access(window, target.rank)
    cdef Link link = access.peer.link
    cdef bint plain = layout.dense and window.regions is None
    cdef bint direct = plain and kind <= GET and (
        not tuning.served_on_node or now() < window.parts[target.rank].busy_until)
    access.result, access.size, access.awaited = result, target.size, 0 if result is nothing else target.size
    operand.write_out()
    enter_critical()
    try:
        if link.needs_keys and layout.dense and kind <= GET and target.size >= tuning.rdma_from:
            transfer_with_key(access, layout, target.offset, target.count, operand)
        elif not (direct and transfer_directly(link, access, target.offset, operand, kind == PUT)):
            if not plain:
                send_shape(link, window, layout, target.offset, target.count)
            send_in_frames(access, kind, op, layout, target.offset if plain else -1, operand)
        keep_pending(window, access)
    finally:
        leave_critical()
    if link.queue is not None:
        progress()
    return access


cdef bint transfer_directly(Link link, Access access, Py_ssize_t offset, Data operand, bint outward) except -1:
    cdef WindowTransfer transfer = WindowTransfer.__new__(WindowTransfer)
    cdef char* address = <char*>(<Window>access.context).info(access.rank).address + offset
    transfer.remote = spans_of(borrow(address, access.size, None), access.size, 0)
    if not link.can_reach(transfer.remote):
        return False
    transfer.access, transfer.size, transfer.origin = access, access.size, operand if outward else access.result
    transfer.local = spans_of(transfer.origin, access.size, 0)
    path_counts.put += outward
    path_counts.get += not outward
    link.put(transfer) if outward else link.get(transfer)
    return True


cdef int send_in_frames(Access access, int kind, int op, Layout layout, Py_ssize_t offset, Data operand) except -1:
    """The offset is negative after a shape."""
    cdef Window window = <Window>access.context
    cdef size_t size, start = 0, most = LARGEST_FRAME if kind <= GET and layout.dense else <size_t>ATOMIC_CHUNK
    cdef uint32_t detail = (SHAPED if offset < 0 else 0) | op << 24
    cdef WindowPart* part = &window.parts[access.rank]
    if kind == PUT or kind == ACCUMULATE:
        part.writes += 1
        if part.flushes_each and part.writes == 1 and access.size <= most:  # one frame then does for both
            kind = PUT_AND_FLUSH if kind == PUT else ACCUMULATE_AND_FLUSH
            path_counts.write_and_flush += 1
    path_counts.window_message += 1
    access.peer.link.messages_sent += 1
    access.peer.link.bytes_sent += operand.size
    access.peer.link.note_burst()
    while start < access.size:
        size = min(access.size - start, most)
        send_access(access, kind, detail | (size if op == OP_NO_OP else layout.element), max(offset, 0) + start,
                    operand, start, 0 if op == OP_NO_OP else 2 * size if kind == COMPARE_AND_SWAP else size)
        start += size
    if access.replies:  # they confirm all that came before
        window.unconfirmed.discard(access.rank)
    else:
        window.unconfirmed.add(access.rank)
        if not access.frames:
            access.complete()
    return 0
