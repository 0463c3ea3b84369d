# Remote memory through libfabric: opening this rank's to its peers, and the reads and writes that move a Transfer.

from ofi_calls cimport EndpointCalls, EngineCalls, Route

cdef enum:
    MOST_GRANTED_SPANS = 4096  # their keys must fit in an offer

cdef EndpointCalls* ofi = NULL


@cython.no_gc
@cython.final
@cython.internal
cdef class RegisteredSpans(Spans):
    cdef Data registrations  # a pointer for each span

    cdef void revoke(self) noexcept:
        cdef size_t i
        if self.registrations is None or unusable is not None:  # a forked child would end its parent's registrations
            return
        for i in range(self.region.spans):
            ofi.revoke(ofi.endpoint, (<void**>self.registrations.address)[i])
        self.registrations = None
        path_counts.revoked += 1


cdef Spans register_spans(Spans plain, bint writable):
    """The same with keys, or None if the memory cannot be registered, as under a small `ulimit -l`."""
    cdef size_t i, count = plain.region.spans
    if not ofi.largest_copy or count > MOST_GRANTED_SPANS:
        return None
    cdef RegisteredSpans spans = RegisteredSpans.__new__(RegisteredSpans)
    spans.allocate(plain.size + count * sizeof(RemoteKey))
    memset(spans.address, 0, spans.size)
    memcpy(spans.address, plain.address, plain.size)
    spans.read(spans.address, spans.size, None)
    spans.registrations = new_data(count * sizeof(void*))
    cdef void** made = <void**>memset(spans.registrations.address, 0, count * sizeof(void*))
    path_counts.granted += 1
    for i in range(count):
        if spans.spans[i].size:
            made[i] = ofi.grant(ofi.endpoint, spans.spans[i].address, spans.spans[i].size, writable, &spans.keys[i])
            if made[i] == NULL:
                spans.revoke()
                return None
    return spans


@cython.no_gc
@cython.final
@cython.internal
cdef class Rdma:
    """A Transfer on its way, in pieces. It hears of them all at once, so that it can still be sent in another way."""

    cdef Transfer transfer
    cdef Process peer
    cdef bint outward
    cdef size_t started
    cdef int pieces  # in flight
    cdef bint declined, lost

    def __dealloc__(self):
        release_later(self.transfer)

    cdef bint start_pieces(self, Route* route) except -1:
        """Returns whether none is left to start."""
        global pieces_in_flight
        cdef Spans remote = self.transfer.remote
        cdef Span near, far
        cdef RemoteKey key
        cdef size_t size, index
        cdef int error
        while self.started < self.transfer.size and not self.declined:
            near, far = self.transfer.local.at(self.started), remote.at(self.started)
            size = min(near.size, far.size, self.transfer.size - self.started, ofi.largest_copy)
            index = remote.index_at(self.started)
            key = RemoteKey(remote.keys[index].key, remote.keys[index].address + remote.spans[index].size - far.size)
            error = ofi.copy(ofi.endpoint, route, near.address, size, key, self.outward, <void*>self)
            if error == EAGAIN:
                return False
            if error:
                self.decline()
            else:
                Py_INCREF(self)
                self.started += size
                self.pieces += 1
                pieces_in_flight += 1
        return True

    cdef int decline(self) except -1:
        self.declined = True
        return self.conclude()

    cdef int conclude(self) except -1:
        if self.pieces or not (self.declined or self.started == self.transfer.size):
            return 0
        self.peer.frames_received += 1
        if self.lost:  # with the link, whose failure ends the operation
            return 0
        if self.declined:
            return self.transfer.declined()
        path_counts.rdma_bytes += self.transfer.size
        return self.transfer.moved(self.transfer.size)


cdef Rdma new_rdma(Transfer transfer, Process peer, bint outward):
    cdef Rdma rdma = Rdma.__new__(Rdma)
    rdma.transfer, rdma.peer, rdma.outward = transfer, peer, outward
    peer.frames_sent += 1  # until it concludes, deadlock detection sees something under way
    return rdma


cdef int piece_copied(void* owner, int error) except -1:
    global pieces_in_flight
    cdef Rdma rdma = <Rdma>owner
    Py_DECREF(rdma)
    rdma.pieces -= 1
    pieces_in_flight -= 1
    rdma.lost = rdma.lost or error != 0
    return rdma.conclude()
