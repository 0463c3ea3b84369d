# The `ofi` transport, over the endpoint of the _ofi module.
#
# A link holds its frames back until a first, empty message is confirmed. If that fails, nothing has been
# sent, and the frames move to TCP as they are.

from ofi_calls cimport EndpointCalls, Route

cdef struct OfiRecord:
    uint64_t token[2]  # the receiver's, which only its job can learn
    uint64_t sender

cdef EndpointCalls* ofi = NULL
cdef uint64_t ofi_token[2]
cdef str ofi_domain = ""
cdef dict ofi_links = {}  # by peer; kept for ever, because a send in flight points at its link's route


@cython.final
@cython.internal
cdef class OfiLink(Link):
    cdef Route route
    cdef OfiRecord prefix
    cdef double deadline  # for the confirmation; 0 until the peer's address is known
    cdef double checked
    cdef bint probed, reported

    cdef size_t write(self, const Header* header, const char* payload, size_t written, Data source) except? 0:
        cdef size_t length, total = HEADER_SIZE + frame_size(header)
        if not self.connected and self.deadline and not self.reported:
            self.probed = self.probed or self.transmit(NULL, NULL, 0, 0)
            self.connected = self.probed and not self.route.in_flight and not self.route.error
        while self.connected and written < total and not self.route.error:
            length = min(total - written, ofi.buffer_size - sizeof(OfiRecord))
            if not self.transmit(header, payload, written, length):
                break
            written += length
        if written < total:
            self.check()
        return written

    cdef bint transmit(self, const Header* header, const char* payload, size_t written, size_t length) noexcept:
        cdef OfiRecord* record = <OfiRecord*>ofi.reserve(ofi.endpoint, &self.route)
        if record == NULL:
            return False
        record[0] = self.prefix
        if length:
            fill_record(<char*>(record + 1), length, header, payload, written, nothing)
        return ofi.submit(ofi.endpoint, &self.route, sizeof(OfiRecord) + length, length == 0)

    cdef int check(self) except -1:
        cdef double time = now()
        if self.deadline and time - self.checked > 0.1:  # this rank was computing, and so has not been waiting
            self.deadline += time - self.checked
        self.checked = time
        if not self.reported and (self.route.error or (not self.connected and 0 < self.deadline < time)):
            self.reported = True
            reason = strerror(self.route.error).decode() if self.route.error else "no answer"
            call_later(runtime.paths.link_broke, (self.peer, self, reason))
        return 0


cdef OfiLink ofi_link(Process peer):
    cdef OfiLink link = ofi_links.get(peer)
    if link is None:
        link = ofi_links[peer] = OfiLink.__new__(OfiLink)
        link.attach(peer, "ofi", ofi_domain)
    return link


@cython.final
@cython.internal
cdef class OfiTransport(Transport):
    cdef Link link_to(self, Process peer):
        if ofi == NULL or not peer.job.related:
            return None
        call_later(runtime.paths.dial, (peer, ofi_link(peer)))
        return ofi_link(peer)

    cdef bint poll(self, bint skip_early) except -1:
        cdef OfiRecord* record
        cdef size_t size
        cdef Process peer
        cdef bint moved = False
        if ofi.poll(ofi.endpoint):
            for link in ofi_links.values():
                (<OfiLink>link).check()
        while True:
            record = <OfiRecord*>ofi.received(ofi.endpoint, &size)
            if record == NULL:
                return moved
            try:
                if size > sizeof(OfiRecord) and not (record.token[0] ^ ofi_token[0]) | (record.token[1] ^ ofi_token[1]):
                    peer, moved = find_peer(record.sender), True
                    if peer is not None:
                        ofi_link(peer).consume(<char*>(record + 1), size - sizeof(OfiRecord))
            finally:
                ofi.release(ofi.endpoint)

    cdef bint holds_completed_sends(self) except -1:
        cdef OfiLink link
        for link in ofi_links.values():
            if link.connected and link.route.in_flight and not link.peer.gone:
                return True
        return False


cdef Transport ofi_transport = OfiTransport()
transports.append(ofi_transport)


def use_fabric(capsule, str domain, bytes token not None):
    global ofi, ofi_domain, blind_spots, longest_sleep
    ofi, ofi_domain = <EndpointCalls*>PyCapsule_GetPointer(capsule, "pyrte.EndpointCalls"), domain
    memcpy(ofi_token, <char*>token, sizeof(ofi_token))
    add_poller(ofi_transport)
    blind_spots, longest_sleep = blind_spots + 1, 1  # the endpoint rings no doorbell


def aim_fabric(Process peer not None, uint64_t address, bytes token not None, double patience):
    cdef OfiLink link = ofi_link(peer)
    link.route.address, link.prefix.sender, link.deadline = address, my_name, now() + patience
    link.checked = now()
    memcpy(link.prefix.token, <char*>token, sizeof(link.prefix.token))


def fall_back(Process peer not None):
    """Move what an unconfirmed link holds to the next transport. It stays, for what the peer may send through it."""
    cdef Link old = peer.link, new = (<Transport>transports[transports.index(ofi_transport) + 1]).link_to(peer)
    cdef Frame frame
    peer.link = new
    new.messages_sent, new.bytes_sent, old.messages_sent, old.bytes_sent = old.messages_sent, old.bytes_sent, 0, 0
    if old.queue is not None:
        for frame in old.queue:
            new.enqueue(&frame.header, frame.payload, 0, frame.owner).operation = frame.operation
        old.clear_queue()
