# The `ofi` transport, over the endpoint of the _ofi module.
#
# A link holds its frames back until a first, empty message is confirmed. If that fails, nothing has been
# sent, and the frames move to TCP as they are.

cdef struct FabricRecord:
    uint64_t token[2]  # the receiver's, which only its job can learn
    uint64_t sender

cdef Fabric* fabric = NULL
cdef uint64_t fabric_token[2]
cdef list fabric_links = []  # kept for ever: a send in flight points at its link's route


@cython.final
@cython.internal
cdef class FabricLink(Link):
    cdef Route route
    cdef FabricRecord prefix
    cdef double deadline  # for the confirmation; 0 until the peer's address is known
    cdef double checked
    cdef bint probed, reported

    cdef size_t write(self, const Header* header, const char* payload, size_t written, Data source) except? 0:
        cdef size_t length, total = HEADER_SIZE + frame_size(header)
        if not self.connected and self.deadline and not self.reported:
            self.probed = self.probed or self.transmit(NULL, NULL, 0, 0)
            self.connected = self.probed and not self.route.in_flight and not self.route.error
        while self.connected and written < total and not self.route.error:
            length = min(total - written, fabric.buffer_size - sizeof(FabricRecord))
            if not self.transmit(header, payload, written, length):
                break
            written += length
        if written < total:
            self.check()
        return written

    cdef bint transmit(self, const Header* header, const char* payload, size_t written, size_t length) noexcept:
        cdef FabricRecord* record = <FabricRecord*>fabric.reserve(fabric.endpoint, &self.route)
        if record == NULL:
            return False
        record[0] = self.prefix
        if length:
            fill_record(<char*>(record + 1), length, header, payload, written, nothing)
        return fabric.submit(fabric.endpoint, &self.route, sizeof(FabricRecord) + length, length == 0)

    cdef int check(self) except -1:
        cdef double time = now()
        if self.deadline and time - self.checked > 0.1:  # this rank was computing, and so has not been waiting
            self.deadline += time - self.checked
        self.checked = time
        if not self.reported and (self.route.error or (not self.connected and 0 < self.deadline < time)):
            self.reported = True
            report(self, strerror(self.route.error).decode() if self.route.error else "no answer")
        return 0


cdef FabricLink fabric_link(Peer peer):
    if peer.fabric is None:
        peer.fabric = FabricLink.__new__(FabricLink)
        peer.fabric.attach(peer, "ofi", fabric_domain)
        fabric_links.append(peer.fabric)
    return peer.fabric


cdef str fabric_domain = ""


cdef bint poll_fabric() except -1:
    cdef FabricRecord* record
    cdef size_t size
    cdef Peer peer
    cdef bint moved = False
    if fabric.poll(fabric.endpoint):
        for link in fabric_links:
            (<FabricLink>link).check()
    while True:
        record = <FabricRecord*>fabric.received(fabric.endpoint, &size)
        if record == NULL:
            return moved
        try:
            if size > sizeof(FabricRecord) and not (
                    (record.token[0] ^ fabric_token[0]) | (record.token[1] ^ fabric_token[1])):
                peer, moved = find_peer(record.sender), True
                if peer is not None:
                    fabric_link(peer).consume(<char*>(record + 1), size - sizeof(FabricRecord))
        finally:
            fabric.release(fabric.endpoint)


def use_fabric(capsule, str domain, bytes token not None):
    global fabric, fabric_domain
    fabric, fabric_domain = <Fabric*>PyCapsule_GetPointer(capsule, "pyrte.Fabric"), domain
    memcpy(fabric_token, <char*>token, sizeof(fabric_token))


def aim_fabric(Peer peer not None, uint64_t address, bytes token not None, double patience):
    cdef FabricLink link = fabric_link(peer)
    link.route.address, link.prefix.sender, link.deadline = address, my_name, now() + patience
    link.checked = now()
    memcpy(link.prefix.token, <char*>token, sizeof(link.prefix.token))


def fall_back_to_tcp(Peer peer not None):
    """Move what an unconfirmed link holds. It stays, for what the peer may send through it."""
    cdef Link old = peer.link, new = tcp_link(peer)
    cdef Frame frame
    peer.link = new
    new.messages_sent, new.bytes_sent, old.messages_sent, old.bytes_sent = old.messages_sent, old.bytes_sent, 0, 0
    if old.queue is not None:
        for frame in old.queue:
            new.enqueue(&frame.header, frame.payload, 0, frame.owner).operation = frame.operation
        old.clear_queue()
