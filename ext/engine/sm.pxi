# The `sm` transport. A sender starts in the receiver's inbox, and claims a ring once it is busy.
#
# What the ring has no room for goes to the inbox. Order holds because the reader empties a sender's
# ring before it takes that sender's inbox record, and the sender returns to the ring only when that
# record is consumed. A record has the bytes themselves, or names the cell that they are in.

cdef struct InboxRecord:
    uint64_t sender
    uint32_t length
    uint16_t padding
    uint16_t ring  # the sender's ring + 1, or 0

cdef struct CellRecord:
    Piece piece
    Header header  # if the piece is the first of its frame

cdef enum:
    IN_CELL = 0xffff  # in place of a record's padding
    ON_LOAN = 0xfffe
    FIRST_LINE = LINE - RING_PREFIX - HEADER_SIZE  # the payload that arrives with a ring's flag
    CELL_FROM = 2 * KiB  # or from the second line, for a reply
    UNREAD_CELLS = 34  # the most that a stalled reader has of one sender: the largest eager message
    PREFETCHED = KiB
    FRAGMENT = 16 * KiB  # the reader copies one while the writer fills the next
    BULK_FROM = 64 * KiB
    ALIGN_FROM = 2 * KiB
    SENDS_BEFORE_RING = 4


@cython.final
@cython.internal
cdef class SharedLink(Link):
    cdef Mailbox* mailbox
    cdef inbox inbox
    cdef ring ring
    cdef int ring_number  # + 1, or 0
    cdef bint in_inbox
    cdef bint heard  # the latest record went the other way
    cdef Segment pool  # of cells; both ends choose the same
    cdef unsigned inbox_writes, oldest_cell, sends_before_loan
    cdef uint64_t cell_records[UNREAD_CELLS]  # of the latest: the queue position after each, and 1 for the inbox
    cdef int pid
    cdef bint tried, reachable  # by process_vm_readv
    cdef Timing timings[2][SIZE_CLASSES]  # while this rank has nothing on offer itself, and while it has

    cdef size_t write(self, const Header* header, const char* payload, size_t written, Data source) except? 0:
        cdef size_t length, start = written, total = HEADER_SIZE + frame_size(header)
        cdef bint by_cell = frame_size(header) > (FIRST_LINE if self.heard else CELL_FROM)
        while written < total:
            if by_cell and not self.has_room_for_cell():
                if frame_kind(header) == DATA:  # a stream can wait
                    break
                by_cell = False
            by_cell = by_cell and has_cell(self.pool)
            length = self.write_to_ring(header, payload, written, source, by_cell) if self.uses_ring() else 0
            if length == 0 and (self.in_inbox or frame_kind(header) != DATA):
                length = self.write_to_inbox(header, payload, written, source, by_cell)
            if length == 0:
                break
            written += length
        self.heard = False
        if written > start and self.mailbox.sleeping:
            wake(self.mailbox)
        return written

    cdef inline bint has_room_for_cell(self) noexcept:
        cdef uint64_t oldest = self.cell_records[self.oldest_cell]
        return inbox_consumed(&self.inbox, oldest >> 1) if oldest & 1 else ring_consumed(&self.ring, oldest >> 1)

    cdef inline void note_cell(self, uint64_t position, bint in_inbox) noexcept:
        self.cell_records[self.oldest_cell] = (position + 1) << 1 | in_inbox
        self.oldest_cell = (self.oldest_cell + 1) % UNREAD_CELLS

    cdef inline bint uses_ring(self) noexcept:
        if self.in_inbox and self.ring_number:
            self.in_inbox = not inbox_delivered(&self.inbox)
        return not self.in_inbox

    cdef inline size_t write_to_ring(self, const Header* header, const char* payload, size_t written, Data source,
                                     bint by_cell) noexcept:
        cdef size_t total = HEADER_SIZE + frame_size(header)
        cdef size_t padding = IN_CELL if by_cell else padding_for(RING_PREFIX, payload, written, total)
        cdef size_t length = sizeof(CellRecord) if by_cell else min(padding + total - written,
                                                                    fragment_for(total) - RING_PREFIX)
        cdef char* place = ring_reserve(&self.ring, &length)
        if place == NULL:
            return 0
        if by_cell:
            self.note_cell(self.ring.position, False)
            written = self.write_to_cell(<CellRecord*>place, header, payload, written, source)
        else:
            if length < padding + HEADER_SIZE:
                padding, length = 0, min(length, total - written)
            fill_record(place + padding, length - padding, header, payload, written, source)
            written = length - padding
        ring_publish(&self.ring, length, padding)
        self.fetch_ahead(lines_for(RING_PREFIX + length))
        return written

    cdef inline void fetch_ahead(self, size_t lines) noexcept:
        """In a burst of such records, ask for the lines of the one after next. The next is being polled."""
        cdef size_t line
        if self.heard or lines > PREFETCHED // LINE + 1:
            prefetch(ring_at(&self.ring, self.ring.position + lines))  # ring_publish looks at it
        else:
            for line in range(lines + 1, 2 * lines + 1):
                prefetch_to_write(ring_at(&self.ring, self.ring.position + line))

    cdef size_t write_to_inbox(self, const Header* header, const char* payload, size_t written, Data source,
                               bint by_cell) noexcept:
        cdef size_t total = HEADER_SIZE + frame_size(header)
        cdef size_t padding = padding_for(sizeof(InboxRecord), payload, written, total)
        cdef size_t length = LINE if by_cell else min(sizeof(InboxRecord) + padding + total - written,
                                                      fragment_for(total))
        cdef InboxRecord* record = <InboxRecord*>inbox_reserve(&self.inbox, my_name >> 32, &length)
        if record == NULL:
            return 0
        self.inbox_writes += 1
        if not self.ring_number and self.inbox_writes % 1024 == SENDS_BEFORE_RING:
            self.claim_ring()
        length -= sizeof(InboxRecord)
        if by_cell:
            self.note_cell(self.inbox.position, True)
            record[0] = InboxRecord(my_name, 0, IN_CELL, self.ring_number)
            length = self.write_to_cell(<CellRecord*>(record + 1), header, payload, written, source)
        else:
            if length < padding + HEADER_SIZE:
                padding = 0
            length = min(length - padding, total - written)
            record[0] = InboxRecord(my_name, length, padding, self.ring_number)
            fill_record(<char*>(record + 1) + padding, length, header, payload, written, source)
        inbox_publish(&self.inbox)
        self.in_inbox = self.connected = True
        return length

    cdef inline size_t write_to_cell(self, CellRecord* record, const Header* header, const char* payload,
                                     size_t written, Data source) noexcept:
        cdef size_t size = frame_size(header), start = written - HEADER_SIZE if written else 0
        cdef Piece piece
        if not (type(source) is Multicast and self.pool is my_segment and
                (<Multicast>source).share(payload + start - source.address, size - start, &piece)):
            piece = fill_cell(self.pool, source, payload + start, min(size - start, <size_t>CELL_PAYLOAD))
        record.piece, record.header = piece, header[0]
        return HEADER_SIZE + start + piece.length - written

    cdef inline int read(self, char* record, size_t length, size_t padding) except -1:
        global reply_line
        if not self.heard:
            self.heard = True
            reply_line = ring_at(&self.ring, self.ring.position) if self.ring_number else NULL
        if padding == IN_CELL:
            return self.read_cell(<CellRecord*>record)
        prefetch_start(record, length)
        return self.consume(record + padding, length - padding)

    cdef inline int read_cell(self, CellRecord* record) except -1:
        cdef Piece piece = record.piece
        cdef char* data = bytes_of(self.pool, piece)
        prefetch_start(data - LINE, piece.length + LINE)
        if self.remaining == 0:
            self.consume(<char*>&record.header, HEADER_SIZE)
        if type(self.reader) is Arrival and frame_kind(&self.header) == EAGER and self.pool is my_segment and (
            hold(<Arrival>self.reader, piece, self.remaining)
        ):
            return self.stored(piece.length)
        cdef size_t earlier = (frame_size(&self.header) - self.remaining) // CELL_PAYLOAD
        self.consume(data, piece.length)
        done_with(self.pool, piece, earlier)
        return 0

    cdef void claim_ring(self) noexcept:
        cdef Segment segment = self.peer.job.segment
        cdef int index
        for index in range(segment.rings):
            if shared_replace(&self.mailbox.rings[index].writer, 0, my_name):
                self.ring = segment.ring_of(self.mailbox, index)
                self.ring_number = index + 1
                return

    cdef bint reach(self, Spans remote) noexcept:
        cdef uint64_t token = 0
        cdef iovec near = iovec(&token, 8), far = iovec(<void*>self.mailbox.token_address, 8)
        cdef HeapBlock block = remote.region.heap
        cdef Mapping mapping
        self.pid = self.mailbox.pid
        if block.offset:
            try:
                remote.mapping = mapping = self.peer.job.segment.cached(block.offset, block.size)
                remote.spans[0].address = mapping.address + (remote.spans[0].address - block.address)
                remote.mapped = True
                return True
            except OSError:
                pass
        if not self.tried:
            # Containers refuse the call, or give the pid to another process.
            self.tried = True
            self.reachable = process_vm_readv(self.pid, &near, 1, &far, 1, 0) == 8 and token == self.mailbox.token
        return self.reachable


cdef inline size_t fragment_for(size_t total) noexcept:
    return FRAGMENT if total < BULK_FROM else CELL_PAYLOAD


cdef inline size_t padding_for(size_t prefix, const char* payload, size_t written, size_t total) noexcept:
    """Puts the payload at the offset in its cache line that it has in the sender's memory.

    CPUs copy whole aligned lines without first fetching them from the reader's cache: up to three times as fast.
    """
    return 0 if total - written < ALIGN_FROM else (<uintptr_t>payload + written - HEADER_SIZE - prefix) % LINE


cdef inline void fill_record(char* place, size_t length, const Header* header, const char* payload,
                             size_t written, Data source) noexcept:
    if written:
        source.emit(place, payload + written - HEADER_SIZE, length)
    else:
        # The line that the reader polls is written last, so that it is taken from it only once.
        source.emit(place + HEADER_SIZE, payload, length - HEADER_SIZE)
        memcpy(place, header, HEADER_SIZE)


cdef inline void prefetch_start(const char* record, size_t length) noexcept:
    """Ask for the lines after the first all at once, while the header is being matched."""
    cdef size_t offset = LINE
    while offset < min(length, <size_t>PREFETCHED + LINE):
        prefetch(record + offset)
        offset += LINE


cdef SharedLink shared_link(Peer peer):
    """The link through shared memory, or None if the peer is not on this node."""
    cdef SharedLink link
    slot = peer.job.slots.get(<uint32_t>peer.name) if peer.shared is None else None
    if slot is not None and my_segment is not None:
        peer.shared = link = SharedLink.__new__(SharedLink)
        link.attach(peer, "sm", "")
        link.mailbox = peer.job.segment.mailbox(slot)
        link.inbox = peer.job.segment.inbox_of(link.mailbox)
        link.in_inbox = link.emits = True
        # The cells that a job has when it is killed are lost, so a job that outlives its visitors lends none.
        link.pool = my_segment if (
            (my_segment.born, my_job.jobid) > (peer.job.segment.born, peer.job.jobid)) else peer.job.segment
        link.roomy_limit = min(<size_t>LARGEST_EAGER, peer.job.segment.inbox_size // 32 * 17)
    return peer.shared
