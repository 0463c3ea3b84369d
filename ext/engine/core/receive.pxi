# A receive, and a message that has come before its receive.

@cython.no_gc
@cython.internal
cdef class Receive(Operation):
    cdef Node node
    cdef uint64_t order  # of posting
    cdef Members senders

    cdef Fault fault_of_peer(self) noexcept:
        return LATE_TO_SEND

    cdef size_t accept(self, Header* header, size_t size) except? 0:
        """Take on a matching message, and return how many of its bytes to store."""
        self.rank = header.source
        self.tag = header.tag
        self.size = self.data.make_room(size)
        if self.size < size:
            self.error = errors.ERR_TRUNCATE
            self.reason = f"a message of {size} bytes from rank {self.rank} does not fit in {self.size} bytes"
        return self.size

    cdef inline void aim(self, Context context, Members senders, int source, int tag, Data data) noexcept:
        self.context, self.senders, self.rank, self.tag, self.data = context, senders, source, tag, data

    cdef inline void finish(self) noexcept:
        self.data.filled(self.size)
        self.complete()

    cdef str hopeless(self, bint waiting):
        cdef int rank
        cdef bint failure = False
        if self.peer is not None:  # matched: the loss of its link ends it
            return None
        if self.rank != ANY_SOURCE:
            reason = self.senders.departure(self.rank)
            if reason is None or not (waiting or self.senders.peer(self.rank).has_failed()):
                return None
            return f"rank {self.rank} will never send what this call waits for: {reason}"
        reason = self.senders.casualty()
        if reason is not None or self.senders.rank == 0 == self.senders.size - 1:
            return reason
        for rank in range(self.senders.size):
            if rank != self.senders.rank:
                if self.senders.departure(rank) is None:
                    return None
                failure = failure or self.senders.peer(rank).has_failed()
        if not (waiting or failure):
            return None
        return "no rank is left to send what this call waits for: all others have finished"

    cdef bint another_thread_could_end(self) noexcept:
        return self.has_request or (self.rank == ANY_SOURCE and self.senders.rank != UNDEFINED)

    cdef bint withdraw(self) noexcept:
        if self.node.item == NULL:
            return False
        unpost(self)
        return True

    cdef int cancel(self) except -1:
        if self.withdraw():
            self.cancelled = True
            self.complete()
        return 0

    cdef str describe(self):
        source = self.peer or ("any rank" if self.rank == ANY_SOURCE else self.senders.peer(self.rank))
        return f"receiving from {source} with {'any tag' if self.tag == ANY_TAG else f'tag {self.tag}'}"


@cython.no_gc
@cython.internal
cdef class Arrival(Task):
    """An unexpected message. Each protocol has its own kind."""

    cdef Header header
    cdef Process peer
    cdef Node nodes[PATTERNS]
    cdef Data payload  # of the frame
    cdef size_t size  # of the message

    cdef inline int read_from(self, Link link) except -1:
        """Become the place for the frame whose header the link has just read."""
        self.header, self.peer, self.size = link.header, link.peer, frame_size(&link.header)
        self.payload = link.read_into_new(self)
        return 0

    cdef int hand_to(self, Receive receive) except -1:
        return 0

    cdef int decline(self) except -1:
        """Tell the sender, as far as it needs to know, that the message will never be received."""
        return 0
