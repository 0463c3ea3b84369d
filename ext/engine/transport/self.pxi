# The `self` transport: a rank's messages to itself.

@cython.final
@cython.internal
cdef class SelfLink(Link):
    cdef size_t write(self, const Header* header, const char* payload, size_t written, Data source) except? 0:
        self.consume(<const char*>header, HEADER_SIZE)
        self.consume(payload, frame_size(header))
        return HEADER_SIZE + frame_size(header)

    cdef bint can_reach(self, Spans remote) noexcept:
        remote.mapped = True
        return True

    cdef int get(self, Transfer transfer) except -1:
        return copy_whole(transfer, 0, False)

    cdef int put(self, Transfer transfer) except -1:
        return copy_whole(transfer, 0, True)


@cython.final
@cython.internal
cdef class SelfTransport(Transport):
    cdef Link link_to(self, Process peer):
        if peer.name != my_name:
            return None
        cdef Link link = SelfLink.__new__(SelfLink)
        link.attach(peer, "self", "")
        link.connected = True
        return link


transports.append(SelfTransport())
