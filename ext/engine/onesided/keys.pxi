# Large puts and gets over a link that needs a key to reach the target's memory.
#
# The target opens its part, or the attached region, when an origin first asks for the key, and closes it in Free or
# Detach. An origin keeps the key of a part. In a dynamic window it asks each time, because the region may be gone.

cdef uint64_t last_question = 0


@cython.no_gc
@cython.final
@cython.internal
cdef class KeyedTransfer(Transfer):
    cdef Access access
    cdef Data operand
    cdef Layout layout
    cdef Py_ssize_t offset, count
    cdef Span place  # in the target's process

    cdef int start(self, Spans opened) except -1:
        """`opened` is the target's memory around the place, or None if it has not opened that."""
        cdef Link link = self.access.peer.link
        cdef bint outward = self.operand is not nothing
        self.remote = None if opened is None else opened.part(self.place)
        if self.remote is None or not link.can_reach(self.remote):
            return self.declined()
        self.local = spans_of(self.operand if outward else self.access.result, self.size, 0)
        path_counts.put += outward
        path_counts.get += not outward
        return link.put(self) if outward else link.get(self)

    cdef int moved(self, size_t count) except -1:
        if not self.access.done:
            self.access.peer.link.messages_sent += 1
            self.access.peer.link.bytes_sent += self.operand.size
            self.access.result.filled(self.size)
            self.access.complete()
        return 0

    cdef int declined(self) except -1:
        """A flush may be waiting already, and would not know to confirm the frames. So they get replies."""
        cdef bint outward = self.operand is not nothing
        if self.access.done or self.access.hopeless(False) is not None:
            return 0
        send_shape(self.access.peer.link, <Window>self.access.context, self.layout, self.offset, self.count)
        return send_in_frames(self.access, PUT_AND_FLUSH if outward else GET, OP_REPLACE if outward else OP_NO_OP,
                              byte_layout, -1, self.operand)


cdef int transfer_with_key(Access access, Layout layout, Py_ssize_t offset, Py_ssize_t count, Data operand) except -1:
    global last_question
    cdef Window window = <Window>access.context
    cdef KeyedTransfer transfer = KeyedTransfer.__new__(KeyedTransfer)
    transfer.access, transfer.operand, transfer.size = access, operand, access.size
    transfer.layout, transfer.offset, transfer.count = layout, offset, count
    transfer.place = Span(<char*>window.info(access.rank).address + offset, access.size)
    window.parts[access.rank].bypassed = True
    # A question is answered after the frames before it, so the transfer does not overtake an accumulate.
    if access.rank in window.keys and not (
        access.rank in window.unconfirmed or conversation_with(access.peer).first is not None
    ):
        return transfer.start(window.keys[access.rank])
    last_question += 1
    window.questions[last_question] = transfer
    return notify(access.peer, WANT_KEY, window.id, last_question, copy_of(<char*>&transfer.place, sizeof(Span)))


cdef int on_want_key(Process peer, uint64_t id, uint64_t question, Data place) except -1:
    cdef Window window = windows.get(id)
    cdef Data memory = None
    cdef Spans opened = None
    if window is not None and place.size == sizeof(Span) and not peer.gone and route(peer).needs_keys:
        memory = window.memory_around((<Span*>place.address)[0])
    if memory is not None and memory.size:
        if memory not in window.opened:
            window.opened[memory] = peer.link.grant(spans_of(memory, memory.size, 0), True)
        opened = window.opened[memory]
    return notify(peer, KEY, id, question, nothing if opened is None else opened)


cdef int on_key(Process peer, uint64_t id, uint64_t question, Data description) except -1:
    cdef Window window = windows.get(id)
    cdef KeyedTransfer transfer = None if window is None else window.questions.get(question)
    if transfer is None or transfer.access.peer is not peer:
        return 0
    del window.questions[question]
    if transfer.access.hopeless(False) is not None:
        return 0
    cdef Spans opened = spans_in(description)
    if window.regions is None:
        window.keys[transfer.access.rank] = opened
    return transfer.start(opened)


cdef bint is_open_to_fabric(Data data) except -1:
    """Whether a card may have some of these pages, as part of a window."""
    cdef Data memory
    for window in list(windows.values()):
        for memory, opened in list((<Window>window).opened.items()):
            if opened is not None and memory.address < data.address + data.size and (
                data.address < memory.address + memory.size
            ):
                return True
    return False


handle_notice(WANT_KEY, on_want_key)
handle_notice(KEY, on_key)
