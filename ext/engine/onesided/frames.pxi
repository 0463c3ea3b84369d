# Accesses by message, for memory that the origin cannot reach itself. The target serves them as they arrive, in order.
#
# An ACCESS names its window and an offset. Its signature is  kind:3 | shaped:1 | operation:4 | element:24,  with the
# size in place of the element if it brings no operand. If it is shaped, the SHAPE before it has said where the items
# lie, and the offset is one in their packed form. All but PUT and ACCUMULATE get one REPLY each.

cdef struct Shape:  # the Run structs of the datatype follow
    int64_t offset, count, extent

cdef enum:
    SHAPED = 1 << 28


@cython.no_gc
@cython.final
@cython.internal
cdef class Access(Operation):
    """What an origin waits for: its frames to be written, or their replies."""

    cdef Data result
    cdef size_t replies
    cdef size_t awaited, received  # bytes of the result

    cdef str hopeless(self, bint waiting):
        if self.peer.gone or self.peer.has_failed() or self.peer.link.failure is not None:
            return f"cannot reach the window of {self.peer}: {self.context.local.departure(self.rank) or 'it is lost'}"
        return None

    cdef str describe(self):
        return f"waiting for the window of {self.peer}"


@cython.no_gc
@cython.final
@cython.internal
cdef class Conversation:
    """What goes on with one peer, across all windows."""

    cdef Access first, last  # that await replies, linked by `sibling`
    cdef list shape_frames
    cdef Layout layout  # of the latest shape; None if that lies outside its window
    cdef char* items
    cdef size_t size
    cdef set memory  # that holds the items, even if it is detached meanwhile
    cdef uint64_t refused  # a window in which an access was refused since the latest reply, or 0


cdef dict conversations = {}  # by Process


cdef Conversation conversation_with(Process peer):
    cdef Conversation conversation = conversations.get(peer)
    if conversation is None:
        for gone in [other for other in conversations if (<Process>other).job.ended] if peer.job is not my_job else ():
            release_later(conversations.pop(gone))
        conversation = conversations[peer] = Conversation()
        conversation.shape_frames = []
    return conversation


# The origin

cdef int send_shape(Link link, Window window, Layout layout, Py_ssize_t offset, Py_ssize_t count) except -1:
    cdef Data shape = new_data(sizeof(Shape) + layout.table_size * sizeof(Run))
    cdef size_t start = 0, size
    cdef Header header
    (<Shape*>shape.address)[0] = Shape(offset, count, layout.extent)
    memcpy(shape.address + sizeof(Shape), layout.table, shape.size - sizeof(Shape))
    while start < shape.size:
        size = min(shape.size - start, <size_t>LARGEST_FRAME)
        header = notice_header(SHAPE, window.id, shape.size - start - size, size)
        link.send(&header, shape.address + start, shape)
        start += size
    return 0


cdef int send_access(Access access, int kind, uint32_t detail, uint64_t offset, Data operand, size_t start,
                     size_t size) except -1:
    cdef Header header = notice_header(ACCESS, access.context.id, offset, size)
    cdef Conversation conversation
    header.signature = <uint32_t>kind << 29 | detail
    cdef Frame frame = access.peer.link.send(&header, operand.address + start, operand)
    if gets_reply(&header):
        access.replies += 1
        if access.replies == 1:
            conversation = conversation_with(access.peer)
            if conversation.first is None:
                conversation.first = access
            else:
                conversation.last.sibling = access
            conversation.last = access
    elif frame is not None:
        frame.operation = access
        access.frames += 1
    return 0


cdef int begin_reply(Link link) except -1:
    cdef Access access = conversation_with(link.peer).first
    if access is None or link.remaining > access.awaited - access.received:
        return link.broke("it carried data that nobody asked for")
    link.reader, link.target, link.room = access, access.result.address + access.received, link.remaining
    link.past_cache = access.size >= PAST_CACHE_FROM
    return 0


cdef int end_reply(Link link, reader) except -1:
    cdef Access access = <Access>reader
    cdef Conversation conversation = conversation_with(link.peer)
    cdef Window window = windows.get(link.header.channel) if link.header.channel else None
    if window is not None:
        window.refusal = f"an access lies outside the memory that {link.peer} has in the window"
    access.received += frame_size(&link.header)
    access.replies -= 1
    if access.replies:
        return 0
    conversation.first, access.sibling = <Access>access.sibling, None
    if conversation.first is None:
        conversation.last = None
    if access.received < access.awaited:
        access.fail(errors.ERR_RMA_RANGE, (<Window>access.context).refusal or "the window is gone")
        (<Window>access.context).refusal = None
    elif not access.done:
        access.result.filled(access.awaited)
        access.complete()
    release_later(access.result)
    access.result = None
    return 0


# The target

cdef int begin_shape(Link link) except -1:
    conversation_with(link.peer).shape_frames.append(link.read_into_new(link.peer))
    return 0


cdef int end_shape(Link link, reader) except -1:
    if notice_value(&link.header):  # more follows
        return 0
    cdef Conversation conversation = conversation_with(link.peer)
    cdef bytes description = b"".join(conversation.shape_frames)
    cdef Shape* shape = <Shape*><char*>description
    cdef Window window = windows.get(link.header.channel)
    cdef Layout layout = layout_from(shape, len(description))
    conversation.shape_frames.clear()
    if layout is None:
        return link.broke("it carried a malformed datatype")
    release_later(conversation.memory)
    conversation.items, conversation.size = NULL, shape.count * layout.size
    if window is not None:
        conversation.items = window.memory.address + shape.offset
    conversation.memory = None if window is None else window.memory_of(layout, conversation.items, shape.count)
    conversation.layout = None if conversation.memory is None else layout
    return 0


cdef Layout layout_from(Shape* shape, size_t size):
    """None unless it is well formed, with numbers so small that nothing overflows."""
    cdef Layout layout = Layout.__new__(Layout)
    cdef double largest = 2.0 ** 56
    cdef Py_ssize_t index, last, end = 0
    cdef Run run
    if size <= sizeof(Shape) or (size - sizeof(Shape)) % sizeof(Run) or shape.count < 1:
        return None
    for index in range((size - sizeof(Shape)) // sizeof(Run)):
        run = (<Run*>(shape + 1))[index]
        if run.length < 1 or run.count < 1 or fabs(run.offset) + (fabs(run.stride) + run.length) * run.count + (
            layout.size
        ) > largest:
            return None
        last = (run.count - 1) * run.stride
        if not index:
            layout.true_lb = end = run.offset
        layout.true_lb = min(layout.true_lb, run.offset + min(last, 0))
        end = max(end, run.offset + max(last, 0) + run.length)
        layout.size += run.length * run.count
        layout.append(run)
    if (fabs(shape.extent) + layout.size) * shape.count > largest:
        return None
    layout.extent, layout.true_extent, layout.listed, layout.committed = shape.extent, end - layout.true_lb, True, True
    layout.prepare()
    return layout


@cython.no_gc
@cython.final
@cython.internal
cdef class Service:
    """An ACCESS that is being read."""

    cdef Window window
    cdef Layout layout  # None if it is refused
    cdef char* items
    cdef size_t start, size
    cdef object memory
    cdef Data operand

    def __dealloc__(self):
        release_later(self.memory)
        release_later(self.window)


cdef inline int access_kind(const Header* header) noexcept:
    cdef int kind = header.signature >> 29
    return PUT if kind == PUT_AND_FLUSH else ACCUMULATE if kind == ACCUMULATE_AND_FLUSH else kind


cdef inline bint gets_reply(const Header* header) noexcept:
    return header.signature >> 29 not in (PUT, ACCUMULATE)


cdef int begin_access(Link link) except -1:
    cdef Service service = Service.__new__(Service)
    cdef Conversation conversation
    cdef uint32_t signature = link.header.signature, kind = access_kind(&link.header), op = signature >> 24 & 15
    cdef uint64_t offset = notice_value(&link.header)
    service.window = windows.get(link.header.channel)
    service.size = signature & 0xffffff if op == OP_NO_OP else link.remaining >> (kind == COMPARE_AND_SWAP)
    if not OP_USER < op <= OP_NO_OP or (kind == PUT and op != OP_REPLACE) or (
        kind == COMPARE_AND_SWAP and op != OP_REPLACE
    ) or service.size > (LARGEST_FRAME if kind <= GET else <size_t>ATOMIC_CHUNK) or (
        op < OP_REPLACE and not is_defined(op, signature & 0xffffff)
    ):
        return link.broke("it carried a malformed access")
    if service.window is not None and signature & SHAPED:
        conversation = conversation_with(link.peer)
        if offset <= conversation.size and service.size <= conversation.size - offset:
            service.layout, service.items, service.memory = conversation.layout, conversation.items, conversation.memory
            service.start = offset
    elif service.window is not None and kind != FLUSH:
        service.items = service.window.memory.address + offset
        service.memory = service.window.memory_around(Span(service.items, service.size))
        service.layout = None if service.memory is None else byte_layout
    if kind == PUT and service.layout is not None and service.layout.dense:
        link.reader, link.target, link.room = service, service.items + service.start, link.remaining
        link.past_cache = link.remaining == LARGEST_FRAME
    else:
        service.operand = link.read_into_new(service)
    return 0


cdef int end_access(Link link, reader) except -1:
    cdef Service service = <Service>reader
    cdef Window window = service.window
    cdef Layout layout = service.layout
    cdef Header header = link.header
    cdef int kind = access_kind(&header)
    cdef Data result = nothing
    if kind == FLUSH:
        if window is not None and notice_value(&header):
            release_own_lock(window, notice_value(&header))
    elif layout is None:
        conversation_with(link.peer).refused = header.channel
    elif kind == PUT:
        if service.operand is not None:
            layout.transfer(service.items, service.operand.address, service.start, service.size, True)
    elif kind == GET and layout.dense:
        result = borrow(service.items + service.start, service.size, service.memory)
    elif kind == GET:
        result = new_data(service.size)
        layout.transfer(service.items, result.address, service.start, service.size, False)
    else:
        result = nothing if kind == ACCUMULATE else new_data(service.size)
        update(window.parts[window.rank].control, layout, service.items, service.start, service.size, kind,
               header.signature >> 24 & 15, header.signature & 0xffffff, service.operand.address, result.address)
    if not gets_reply(&header):
        return 0
    cdef Conversation conversation = conversation_with(link.peer)
    refused, conversation.refused = conversation.refused, 0
    return notify(link.peer, REPLY, refused, 0, result)


frame_handlers[<int>SHAPE] = FrameHandler(LARGEST_FRAME, begin_shape, end_shape, NULL)
frame_handlers[<int>ACCESS] = FrameHandler(LARGEST_FRAME, begin_access, end_access, NULL)
frame_handlers[<int>REPLY] = FrameHandler(LARGEST_FRAME, begin_reply, end_reply, NULL)
