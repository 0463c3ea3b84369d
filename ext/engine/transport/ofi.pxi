# The `ofi` transport, over the endpoint of the _ofi module.
#
# A link holds its frames and transfers back until a first, empty message is confirmed. If that fails, nothing has been
# sent, and they move to TCP as they are.

cdef struct OfiRecord:
    uint64_t token[2]  # the receiver's, which only its daemon hands out
    uint64_t sender

cdef uint64_t ofi_token[2]
cdef str ofi_domain = ""
cdef set ofi_jobs = set()  # those whose ranks are tried over the fabric
cdef dict ofi_links = {}  # by peer; one stays for as long as an operation in flight points at its route
cdef list links_with_transfers = []  # that have yet to be started


@cython.final
@cython.internal
cdef class OfiLink(Link):
    cdef Route route
    cdef OfiRecord prefix
    cdef double deadline  # for the confirmation; 0 until the peer's address is known
    cdef double checked
    cdef bint probed, reported
    cdef list transfers  # of Rdma, with pieces that have yet to be started

    cdef bint is_ready(self) noexcept:
        if not self.connected and self.deadline and not self.reported:
            self.probed = self.probed or self.transmit(NULL, NULL, 0, 0)
            self.connected = self.probed and not self.route.sends and not self.route.error
        return self.connected and not self.route.error

    cdef size_t write(self, const Header* header, const char* payload, size_t written, Data source) except? 0:
        cdef size_t length, total = HEADER_SIZE + frame_size(header)
        while written < total and self.is_ready():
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

    cdef void want_room(self, bint wanted) noexcept:
        """A provider that is still connecting refuses an operation, and does not say when to try again."""
        global blind_spots
        blind_spots += 1 if wanted else -1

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

    cdef void close(self) noexcept:
        if self.transfers is not None:
            self.take_transfers()

    cdef Spans grant(self, Spans local, bint writable):
        return register_spans(local, writable)

    cdef bint can_reach(self, Spans remote) noexcept:
        return remote.keys != NULL and self.needs_keys

    cdef int get(self, Transfer transfer) except -1:
        return self.start(new_rdma(transfer, self.peer, False))

    cdef int put(self, Transfer transfer) except -1:
        return self.start(new_rdma(transfer, self.peer, True))

    cdef int start(self, Rdma rdma) except -1:
        if self.transfers is None:
            if self.is_ready() and rdma.start_pieces(&self.route):
                return 0
            self.transfers = []
            links_with_transfers.append(self)
            self.want_room(True)
            wake_waiters()
        self.transfers.append(rdma)
        return 0

    cdef int resume_transfers(self) except -1:
        if self.peer.gone:  # their operations have ended, so the memory is the program's again
            self.transfers.clear()
        while self.transfers and self.is_ready() and (<Rdma>self.transfers[0]).start_pieces(&self.route):
            del self.transfers[0]
        if self.transfers:
            return self.check()
        self.take_transfers()
        return 0

    cdef list take_transfers(self):
        taken, self.transfers = self.transfers, None
        links_with_transfers.remove(self)
        self.want_room(False)
        return taken


cdef OfiLink ofi_link(Process peer):
    cdef OfiLink link = ofi_links.get(peer)
    if link is None:
        link = ofi_links[peer] = OfiLink.__new__(OfiLink)
        link.attach(peer, "ofi", ofi_domain)
        link.needs_keys = ofi.largest_copy != 0
    return link


@cython.final
@cython.internal
cdef class OfiTransport(Transport):
    cdef Link link_to(self, Process peer):
        if peer.job not in ofi_jobs:
            return None
        call_later(runtime.paths.dial, (peer, ofi_link(peer)))
        return ofi_link(peer)

    cdef bint poll(self, bint skip_early) except -1:
        cdef bint moved = ofi.poll(ofi.endpoint)
        cdef Py_ssize_t i
        for i in range(len(links_with_transfers) - 1, -1, -1):
            (<OfiLink>links_with_transfers[i]).resume_transfers()
        return moved

    cdef bint has_traffic(self) noexcept nogil:
        return ofi.has_traffic(ofi.endpoint)

    cdef void announce_sleep(self, bint asleep) noexcept:
        ofi.announce_sleep(ofi.endpoint, asleep)

    cdef bint holds_completed_sends(self) except -1:
        cdef OfiLink link
        for link in ofi_links.values():
            if link.connected and link.route.sends and not link.peer.gone:
                return True
        return False

    cdef int forget(self, Job job) except -1:
        cdef OfiLink link
        ofi_jobs.discard(job)
        for link in list(ofi_links.values()):
            if link.peer.job.ended is not None and not (link.route.sends or link.route.copies):
                del ofi_links[link.peer]
        return 0


cdef Transport ofi_transport = OfiTransport()
transports.append(ofi_transport)


cdef int record_arrived(char* message, size_t size) except -1:
    cdef OfiRecord* record = <OfiRecord*>message
    if size <= sizeof(OfiRecord) or (record.token[0] ^ ofi_token[0]) | (record.token[1] ^ ofi_token[1]):
        return 0
    cdef Process peer = find_peer(record.sender)
    return 0 if peer is None else ofi_link(peer).consume(<char*>(record + 1), size - sizeof(OfiRecord))


cdef int check_ofi_links() except -1:
    for link in ofi_links.values():
        (<OfiLink>link).check()
    return 0


cdef void wake_watcher() noexcept nogil:
    ring_doorbell(&my_doorbell)


def use_fabric(capsule, str domain, bytes token not None):
    global ofi, ofi_domain
    ofi, ofi_domain = <EndpointCalls*>PyCapsule_GetPointer(capsule, "pyrte.EndpointCalls"), domain
    ofi.engine = EngineCalls(record_arrived, piece_copied, check_ofi_links, wake_watcher)
    memcpy(ofi_token, <char*>token, sizeof(ofi_token))
    add_poller(ofi_transport)


def try_fabric_with(Job job not None):
    ofi_jobs.add(job)


def aim_fabric(Process peer not None, uint64_t address, bytes token not None, double patience):
    if peer.gone:
        return
    cdef OfiLink link = ofi_link(peer)
    link.route.address, link.prefix.sender, link.deadline = address, my_name, now() + patience
    link.checked = now()
    memcpy(link.prefix.token, <char*>token, sizeof(link.prefix.token))


def fall_back(Process peer not None):
    """Move what an unconfirmed link holds to the next transport. It stays, for what the peer may send through it."""
    cdef OfiLink old = <OfiLink?>peer.link
    cdef Link new
    cdef Frame frame
    cdef Rdma rdma
    enter_critical()
    try:
        peer.link = new = (<Transport>transports[transports.index(ofi_transport) + 1]).link_to(peer)
        new.messages_sent, new.bytes_sent, old.messages_sent, old.bytes_sent = old.messages_sent, old.bytes_sent, 0, 0
        if old.queue is not None:
            for frame in old.queue:
                new.enqueue(&frame.header, frame.payload, 0, frame.owner).operation = frame.operation
            old.clear_queue()
        for rdma in old.take_transfers() if old.transfers is not None else ():
            rdma.decline()
    finally:
        leave_critical()
