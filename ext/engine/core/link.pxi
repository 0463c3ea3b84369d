# The interface between the engine and a transport: an ordered stream of bytes in each direction, and where the
# transport can offer it, access to the peer's memory.
#
# A transport gives `write`, and hands what it reads to `consume`. The framing is done here.

cdef struct FrameHandler:  # the hook by which a protocol takes one kind of frame
    size_t largest
    int (*begin)(Link link) except -1  # the header has been read: set `reader`, and where the payload goes
    int (*end)(Link link, reader) except -1  # the payload is complete
    void (*abort)(reader, str reason) noexcept  # it never will be

cdef FrameHandler frame_handlers[256]  # by kind
cdef list backlogged = []  # links with queued frames
cdef list corked = []  # links that hold small frames back, to send them together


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
        release_later(self.owner)


@cython.no_gc
cdef class Link:
    cdef readonly str transport, interface
    cdef readonly str failure
    cdef public uint64_t messages_sent, bytes_sent
    cdef readonly bint connected
    cdef Process peer
    cdef bint on_node  # its peer answers within microseconds
    cdef bint carries_bulk
    cdef bint needs_keys  # it reaches the memory that its peer has granted
    cdef bint emits  # `write` can take unwritten data
    cdef size_t large_eager_limit  # a message up to this size goes eagerly too, while the backlog is small
    cdef list queue
    cdef Py_ssize_t queue_start

    cdef Header header  # of the frame being read
    cdef size_t header_read
    cdef size_t remaining  # of its payload
    cdef char* target
    cdef size_t room  # what does not fit is dropped
    cdef bint past_cache
    cdef PyObject* absorber  # the reader's Data, if that takes the payload instead of `target`
    cdef object reader  # what the frame's handler keeps from its beginning to its end

    # What a transport gives

    cdef size_t write(self, const Header* header, const char* payload, size_t written, Data source) except? 0:
        """Send what fits of a frame, without blocking. `written` and the result count the header too."""
        return written

    cdef void want_room(self, bint wanted) noexcept:
        """Frames are now queued, or no longer."""

    cdef bint serve(self, uint32_t events) except -1:
        """Its socket is ready. Returns whether bytes arrived."""
        return False

    cdef void note_burst(self) noexcept:
        """A non-blocking send is about to be written, and more may follow at once."""

    cdef void uncork(self) noexcept:
        pass

    cdef void close(self) noexcept:
        pass

    # What a transport with remote memory access gives

    cdef bint expose(self, Region* region, char* address) noexcept:
        """Fill in the key for this rank's memory. True if the peer can then reach it without any overhead."""
        return False

    cdef Spans grant(self, Spans local, bint writable):
        """Open this rank's memory until `revoke`, and describe it with its keys. None if that is not done."""
        return None

    cdef bint can_reach(self, Spans remote) noexcept:
        """Whether `get` and `put` work on that memory of the peer's."""
        return False

    cdef int get(self, Transfer transfer) except -1:
        """Start to copy from the peer's memory. The transfer hears how it went, now or in a later turn."""
        raise NotImplementedError

    cdef int put(self, Transfer transfer) except -1:
        raise NotImplementedError

    cdef uint64_t share_next_get(self) noexcept:
        """A ticket with which this rank's get and the peer's put divide one transfer between them, or 0."""
        return 0

    cdef bint peer_waits_for(self, uint64_t offer) noexcept:
        """Whether the peer is known to stay in the engine until that offer is taken."""
        return False

    # Sending

    cdef void attach(self, Process peer, str transport, str interface) noexcept:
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
            wake_waiters()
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

    # Receiving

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
                self.begin_frame()
            count = min(size, self.remaining)
            if self.room and self.absorber != NULL:
                (<Data>self.absorber).absorb(data, min(count, self.room))
            elif self.room and self.past_cache:
                copy_past_cache(self.target, data, min(count, self.room))
            elif self.room:
                memcpy(self.target, data, min(count, self.room))
            data += count
            size -= count
            self.stored(count)
        return 0

    cdef inline int begin_frame(self) except -1:
        cdef FrameHandler* handler = &frame_handlers[frame_kind(&self.header)]
        self.remaining = frame_size(&self.header)
        self.room, self.past_cache, self.absorber = 0, False, NULL
        if handler.begin == NULL or self.remaining > handler.largest:
            return self.broke("it carried a malformed frame")
        return handler.begin(self)

    cdef inline Data read_into_new(self, reader):
        cdef Data payload = new_data(self.remaining) if self.remaining else nothing
        self.reader, self.target, self.room = reader, payload.address, self.remaining
        return payload

    cdef inline int stored(self, size_t count) except -1:
        self.target += count
        self.room -= min(count, self.room)
        self.remaining -= count
        if self.remaining:
            return 0
        self.peer.frames_received += 1
        # A reply to this very process comes straight back in, so a handler reads nothing of the link after one.
        reader, self.reader = self.reader, None
        return 0 if reader is None else frame_handlers[frame_kind(&self.header)].end(self, reader)

    # Failing

    cdef int broke(self, str reason) except -1:
        """Stop using the link. Operations stay as they are: the runtime will learn whether the peer died, and how."""
        self.room = 0
        self.remaining = <size_t>-1  # drops whatever else was read
        self.close()
        return call_later(runtime.paths.link_broke, (self.peer, self, reason))

    cdef void fail(self, str reason) noexcept:
        """Close the link, and end every operation that it was in the middle of."""
        cdef Frame frame
        if self.failure is None:
            self.failure = reason
        self.close()
        if self.queue is not None:
            for frame in self.queue[self.queue_start:]:
                if frame.operation is not None:
                    frame.operation.fail(errors.ERR_PROC_ABORTED, reason)
            self.clear_queue()
        if self.reader is not None and frame_handlers[frame_kind(&self.header)].abort != NULL:
            frame_handlers[frame_kind(&self.header)].abort(self.reader, reason)
        self.reader = None
        self.room = 0


cdef inline void uncork_links() noexcept:
    while corked:
        (<Link>corked.pop()).uncork()
