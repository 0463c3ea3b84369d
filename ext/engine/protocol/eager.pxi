# The eager protocol, as the receiver sees it: a whole message in one frame.

cdef enum Account:  # what an unexpected message counts against
    NOT_YET_COUNTED, IN_WINDOW, IN_POOL


@cython.no_gc
@cython.internal
cdef class EagerArrival(Arrival):
    cdef bint whole, unwanted
    cdef str loss  # why the rest will never come
    cdef Receive receive  # if it was matched before it was whole
    cdef Account account

    def __dealloc__(self):
        if self.account == IN_POOL:
            leave_pool(self.peer, self.size)
        elif self.account == IN_WINDOW:
            self.peer.unmatched -= self.size + MESSAGE_COST

    cdef inline int settle_in(self) except -1:
        """It has to wait for its receive. Once half of the window is taken, the pool keeps the sender going."""
        cdef Process peer = self.peer
        if peer.unmatched > credit_step_of(peer) and peer.unmatched > window_given_to(peer) // 2 and (
            enter_pool(peer, self.size)
        ):
            self.account = IN_POOL
            path_counts.pooled += 1
            return give_credit(peer, self.size)
        self.account = IN_WINDOW
        peer.unmatched += self.size + MESSAGE_COST
        return 0

    cdef int hand_to(self, Receive receive) except -1:
        receive.peer = self.peer
        if self.loss is not None:
            receive.fail(errors.ERR_PROC_ABORTED, self.loss)
        elif not self.whole:
            self.receive = receive
        else:
            self.payload.store_in(receive.data, receive.accept(&self.header, self.size))
            receive.finish()
            self.release()
        return 0

    cdef int decline(self) except -1:
        return self.release()

    cdef inline int release(self) except -1:
        return 0 if self.account == IN_POOL else give_credit(self.peer, self.size)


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
    if arrival.unwanted:
        return arrival.decline()
    return arrival.settle_in() if arrival.nodes[0].item != NULL else 0


cdef void abort_eager(reader, str reason) noexcept:
    if type(reader) is EagerArrival:
        (<EagerArrival>reader).loss = reason
        reader = (<EagerArrival>reader).receive
    if reader is not None:
        (<Receive>reader).fail(errors.ERR_PROC_ABORTED, reason)


frame_handlers[<int>EAGER] = FrameHandler(LARGEST_EAGER, begin_eager, end_eager, abort_eager)
