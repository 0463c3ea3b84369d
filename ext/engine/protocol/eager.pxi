# The eager protocol, as the receiver sees it: a whole message in one frame.

@cython.no_gc
@cython.final
@cython.internal
cdef class EagerArrival(Arrival):
    cdef bint whole, unwanted
    cdef str loss  # why the rest will never come
    cdef Receive receive  # if it was matched before it was whole

    cdef int hand_to(self, Receive receive) except -1:
        receive.peer = self.peer
        if self.loss is not None:
            receive.fail(errors.ERR_PROC_ABORTED, self.loss)
        elif not self.whole:
            self.receive = receive
        else:
            self.payload.store_in(receive.data, receive.accept(&self.header, self.size))
            receive.finish()
            give_credit(self.peer, self.size)
        return 0

    cdef int decline(self) except -1:
        return give_credit(self.peer, self.size)


cdef int begin_eager(Link link) except -1:
    if not has_valid_envelope(link):
        return 0
    cdef Receive receive = take_posted(&link.header)
    if receive is not None:
        receive.peer = link.peer
        link.reader = receive
        link.room = receive.accept(&link.header, link.remaining)
        link.target, link.absorber = receive.data.address, <PyObject*>receive.data if receive.data.absorbs else NULL
        return 0
    cdef EagerArrival arrival = EagerArrival.__new__(EagerArrival)
    arrival.read_from(link)
    arrival.unwanted = is_unwanted(link.header.channel)
    if not arrival.unwanted:
        keep_unexpected(arrival)
    return 0


cdef int end_eager(Link link, reader) except -1:
    if type(reader) is not EagerArrival:
        (<Receive>reader).finish()
        return give_credit(link.peer, frame_size(&link.header))
    cdef EagerArrival arrival = <EagerArrival>reader
    arrival.whole = True
    if arrival.receive is not None:
        return arrival.hand_to(arrival.receive)
    return arrival.decline() if arrival.unwanted else 0


cdef void abort_eager(reader, str reason) noexcept:
    if type(reader) is EagerArrival:
        (<EagerArrival>reader).loss = reason
        reader = (<EagerArrival>reader).receive
    if reader is not None:
        (<Receive>reader).fail(errors.ERR_PROC_ABORTED, reason)


frame_handlers[<int>EAGER] = FrameHandler(LARGEST_EAGER, begin_eager, end_eager, abort_eager)
