# The interface between the engine and a transport: an ordered stream of bytes in each direction.
# A transport gives `write`, and hands what it reads to `consume`. The framing is done here.

cdef struct Header:
    uint64_t channel  # in a notice, the id of the operation that it concerns
    int32_t source  # with `tag`, a notice's 64-bit value
    int32_t tag
    uint32_t kind_and_size
    uint32_t signature

cdef enum:
    HEADER_SIZE = 24
    LARGEST_FRAME = 8 * MiB
    LARGEST_EAGER = MiB + 64 * KiB

cdef enum Kind:
    EAGER = 1  # a whole message
    OFFER  # the envelope of a message that stays with its sender until it is matched
    DATA  # bytes of an offered message, at an offset; the only kind that may take any link
    ACCEPT  # send the offered message as DATA
    HELP  # the receiver is copying the message; copy with it
    HELPED  # the sender has copied this many bytes
    DONE
    REFUSE  # the offer will never be matched
    UNREADABLE  # it was matched, but could not be copied
    RETRACT
    RETRACTED
    CREDIT  # this many eager messages, and bytes, have been matched
    FAREWELL  # the sender has finished, and no message follows
    FAREWELL_SEEN
    KINDS


cdef inline uint32_t frame_size(const Header* header) noexcept:
    return header.kind_and_size & 0xffffff


cdef inline int frame_kind(const Header* header) noexcept:
    return header.kind_and_size >> 24


cdef inline Header notice_header(int kind, uint64_t id, uint64_t value, size_t size) noexcept:
    return Header(id, <int32_t>value, <int32_t>(value >> 32), <uint32_t>kind << 24 | size, 0)


cdef inline uint64_t notice_value(const Header* header) noexcept:
    return <uint64_t><uint32_t>header.tag << 32 | <uint32_t>header.source


@cython.no_gc
@cython.final
@cython.internal
cdef class Frame:
    """A frame that its link could not take at once."""

    cdef Header header
    cdef const char* payload
    cdef size_t written
    cdef Data owner
    cdef Operation operation

    def __dealloc__(self):
        bury(self.owner)


cdef list backlogged = []  # links with queued frames


@cython.no_gc
cdef class Link:
    cdef readonly str transport, interface
    cdef readonly str failure
    cdef public uint64_t messages_sent, bytes_sent
    cdef readonly bint connected
    cdef Peer peer
    cdef bint carries_bulk
    cdef bint emits  # `write` can take unwritten data
    cdef size_t roomy_limit  # a message up to this size goes eagerly too, while the backlog is small
    cdef list queue
    cdef Py_ssize_t queue_start

    cdef Header header  # of the frame being read
    cdef size_t header_read
    cdef size_t remaining  # of its payload
    cdef char* target
    cdef size_t room  # what does not fit is dropped
    cdef bint past_cache
    cdef bint absorbing  # the reader's data takes the payload, instead of `target`
    cdef Chore reader  # the Receive or Arrival that the payload is for

    cdef size_t write(self, const Header* header, const char* payload, size_t written, Data source) except? 0:
        """Send what fits of a frame, without blocking. `written` and the result count the header too."""
        return written

    cdef void want_room(self, bint wanted) noexcept:
        pass

    cdef bint reach(self, Spans remote) noexcept:
        """Whether the peer's memory can be copied directly."""
        return False

    cdef void note_burst(self) noexcept:
        """A non-blocking send is about to be written, and more may follow at once."""

    cdef void close(self) noexcept:
        pass

    cdef void attach(self, Peer peer, str transport, str interface) noexcept:
        self.peer = peer
        self.transport = transport
        self.interface = interface
        peer.links.append(self)

    cdef inline Frame send(self, const Header* header, const char* payload, Data owner):
        """None if the frame is on its way and needs nothing more of this process."""
        cdef size_t written = 0
        require_critical(True)
        self.peer.frames_sent += 1
        if not self.emits:
            owner.write_out()
        if self.queue is None:
            written = self.write(header, payload, 0, owner)
            if written == HEADER_SIZE + frame_size(header):
                return None
        return self.enqueue(header, payload, written, owner)

    cdef Frame enqueue(self, const Header* header, const char* payload, size_t written, Data owner):
        cdef Frame frame = Frame.__new__(Frame)
        frame.header, frame.payload, frame.written, frame.owner = header[0], payload, written, owner
        if self.queue is None:
            self.queue = []
            backlogged.append(self)
            self.want_room(True)
            stir()
        self.queue.append(frame)
        return frame

    cdef bint flush(self) except -1:
        """Write queued frames. Returns whether anything moved."""
        cdef Frame frame
        cdef size_t before
        cdef bint moved = False
        while self.queue_start < len(self.queue):
            frame = self.queue[self.queue_start]
            before = frame.written
            frame.written = self.write(&frame.header, frame.payload, before, frame.owner)
            if frame.written < HEADER_SIZE + frame_size(&frame.header):
                if self.queue_start > 1024 and self.queue_start > len(self.queue) // 2:
                    del self.queue[:self.queue_start]
                    self.queue_start = 0
                return moved or frame.written > before
            moved = True
            self.queue[self.queue_start] = None
            self.queue_start += 1
            if frame.operation is not None:
                frame.operation.frames -= 1
                if frame.operation.frames == 0:
                    frame.operation.complete()
        self.clear_queue()
        return moved

    cdef void clear_queue(self) noexcept:
        self.queue = None
        self.queue_start = 0
        backlogged.remove(self)
        self.want_room(False)

    cdef int consume(self, const char* data, size_t size) except -1:
        cdef size_t count
        while size and self.failure is None:
            if self.remaining == 0:
                if self.header_read == 0 and size >= HEADER_SIZE:
                    count = HEADER_SIZE
                    memcpy(&self.header, data, HEADER_SIZE)
                else:
                    count = min(size, HEADER_SIZE - self.header_read)
                    memcpy(<char*>&self.header + self.header_read, data, count)
                    self.header_read = (self.header_read + count) % HEADER_SIZE
                    if self.header_read:
                        break
                data += count
                size -= count
                self.remaining = frame_size(&self.header)
                self.room, self.past_cache, self.absorbing = 0, False, False
                begin_frame(self)
            count = min(size, self.remaining)
            if self.room and self.absorbing:
                (<Receive>self.reader).data.absorb(data, min(count, self.room))
            elif self.room and self.past_cache:
                copy_past_cache(self.target, data, min(count, self.room))
            elif self.room:
                memcpy(self.target, data, min(count, self.room))
            data += count
            size -= count
            self.stored(count)
        return 0

    cdef inline int stored(self, size_t count) except -1:
        self.target += count
        self.room -= min(count, self.room)
        self.remaining -= count
        if self.remaining == 0:
            self.peer.frames_received += 1
            end_frame(self)
        return 0

    cdef void fail(self, str reason) noexcept:
        """Close the link, and end every operation that it was in the middle of."""
        cdef Frame frame
        cdef Receive receive
        if self.failure is None:
            self.failure = reason
        self.close()
        if self.queue is not None:
            for frame in self.queue[self.queue_start:]:
                if frame.operation is not None:
                    frame.operation.fail(errors.ERR_PROC_ABORTED, reason)
            self.clear_queue()
        receive = (<Arrival>self.reader).receive if isinstance(self.reader, Arrival) else <Receive>self.reader
        if isinstance(self.reader, Arrival):
            (<Arrival>self.reader).loss = reason
        if receive is not None:
            receive.fail(errors.ERR_PROC_ABORTED, reason)
        self.reader = None
        self.room = 0


@cython.final
@cython.internal
cdef class SelfLink(Link):
    cdef size_t write(self, const Header* header, const char* payload, size_t written, Data source) except? 0:
        self.consume(<const char*>header, HEADER_SIZE)
        self.consume(payload, frame_size(header))
        return HEADER_SIZE + frame_size(header)

    cdef bint reach(self, Spans remote) noexcept:
        remote.mapped = True
        return True


cdef frozenset transports = frozenset()


cdef Link route(Peer peer):
    """The link to a peer: the first of self, sm, ofi and tcp that is allowed and reaches it."""
    cdef Link link
    if peer.link is not None:
        return peer.link
    require_critical(True)
    if peer.name == my_name:
        link = SelfLink.__new__(SelfLink)
        link.attach(peer, "self", "")
        link.connected = True
    elif "sm" in transports and shared_link(peer) is not None:
        link = peer.shared
    elif fabric != NULL and peer.job.related:
        link = fabric_link(peer)
        report(link, None)
    else:
        link = tcp_link(peer)
    peer.link = link
    return link


@cython.final
@cython.internal
cdef class LinkEvent(Chore):
    """Tells the runtime that a link needs setting up, or has broken."""

    cdef Link link
    cdef str reason

    cdef int run(self) except -1:
        if self.reason is None:
            uninterrupted(runtime.paths.dial, self.link.peer, self.link)
        else:
            uninterrupted(runtime.paths.link_broke, self.link.peer, self.link, self.reason)
        return 0


cdef int report(Link link, str reason) except -1:
    cdef LinkEvent event = LinkEvent.__new__(LinkEvent)
    event.link, event.reason = link, reason
    defer(event)
    return 0


cdef int link_broke(Link link, str reason) except -1:
    """Stop using a link. Operations stay as they are: the runtime will learn whether the peer died, and how."""
    link.room = 0
    link.remaining = <size_t>-1  # drops whatever else was read
    if type(link) is TcpLink:
        link.close()
    return report(link, reason)
