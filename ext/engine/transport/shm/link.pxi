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
    CellRange piece
    Header header  # if the piece is the first of its frame

cdef enum:
    IN_CELL = 0xffff  # in place of a record's padding
    FIRST_LINE = LINE - RING_PREFIX - HEADER_SIZE  # the payload that arrives with a ring's flag
    CELL_FROM = 2 * KiB  # or from the second line, for a reply
    UNREAD_CELLS = 34  # the most that a stalled reader has of one sender: the largest eager message
    PREFETCHED = KiB
    FRAGMENT = 16 * KiB  # the reader copies one while the writer fills the next
    BULK_FROM = 64 * KiB
    WRITES_BEFORE_RING = 4
    WRITES_BETWEEN_CLAIMS = 64
    DEMAND_LASTS = 1500  # milliseconds: a few rounds of upkeep

cdef void* reply_line = NULL  # where an answer to the latest sender would go
cdef uint32_t copy_tickets = 0
cdef bint cursor_in_use = False


@cython.final
@cython.internal
cdef class SharedLink(Link):
    cdef Segment segment  # the peer's
    cdef Mailbox* mailbox
    cdef inbox inbox
    cdef ring ring
    cdef int ring_number  # + 1, or 0
    cdef bint in_inbox
    cdef bint heard  # the latest record went the other way
    cdef Segment pool  # of cells; both ends choose the same
    cdef unsigned inbox_writes, oldest_cell
    cdef uint64_t frames_at_review
    cdef uint64_t cell_records[UNREAD_CELLS]  # of the latest: the queue position after each, and 1 for the inbox
    cdef bint tried, reachable  # by process_vm_readv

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
        if written > start:
            wake(self.mailbox)
        return written

    cdef void want_room(self, bint wanted) noexcept:
        global blind_spots
        blind_spots += 1 if wanted else -1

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
        path_counts.ring += 1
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
        path_counts.inbox += 1
        if not self.ring_number and self.inbox_writes % WRITES_BETWEEN_CLAIMS == WRITES_BEFORE_RING:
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
        cdef CellRange piece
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
        cdef CellRange piece = record.piece
        cdef char* data = bytes_of(self.pool, piece)
        prefetch_start(data - LINE, piece.length + LINE)
        if self.remaining == 0:
            self.consume(<char*>&record.header, HEADER_SIZE)
        cdef size_t offset = frame_size(&self.header) - self.remaining
        if frame_kind(&self.header) == EAGER and isinstance(self.reader, Arrival) and self.pool is my_segment and (
            hold(<Arrival>self.reader, piece, offset)
        ):
            return self.stored(piece.length)
        self.consume(data, piece.length)
        finish_reading(self.pool, piece, offset // CELL_PAYLOAD)
        return 0

    cdef void claim_ring(self) noexcept:
        cdef RingControl* control
        cdef int index
        for index in range(self.segment.rings):
            control = &self.mailbox.rings[index]
            if not shared_load(&control.writer) and shared_replace(&control.writer, 0, my_name):
                self.ring = self.segment.ring_of(self.mailbox, index)
                self.ring.position = self.ring.consumed_seen = shared_load(&control.consumed)  # the last writer's end
                self.ring_number = index + 1
                return

    cdef void review_ring(self, double time) noexcept:
        """A sender with no ring says how busy it is, and one that is far less busy gives its ring up.

        The demand is  milliseconds:32 | frames since the sender's last review:32.
        """
        cdef uint64_t frames = min(self.peer.frames_sent - self.frames_at_review, <uint64_t>0xffffffffU)
        cdef uint64_t stamp = <uint32_t><uint64_t>(time * 1e3), demand = shared_load(&self.mailbox.ring_demand)
        demand = <uint32_t>demand if abs(<int32_t>(stamp - (demand >> 32))) < DEMAND_LASTS else 0
        self.frames_at_review = self.peer.frames_sent
        cdef int i
        if not self.ring_number:
            if frames >= max(demand, <uint64_t>WRITES_BETWEEN_CLAIMS):
                shared_store(&self.mailbox.ring_demand, stamp << 32 | frames)
        elif 4 * frames < demand and self.uses_ring() and ring_consumed(&self.ring, self.ring.position):
            # The reader has nothing left that names the ring, so the next writer can go on where this one ends.
            shared_store(&self.mailbox.rings[self.ring_number - 1].writer, 0)
            self.ring_number, self.in_inbox, self.inbox_writes = 0, True, WRITES_BEFORE_RING
            for i in range(UNREAD_CELLS):
                self.cell_records[i] = 0

    cdef bint expose(self, Region* region, char* address) noexcept:
        if region.size >= tuning.mapped_from:
            (<HeapBlock*>region.key)[0] = heap_block_around(address, region.size)
        return region.key[0] != 0

    cdef bint can_reach(self, Spans remote) noexcept:
        cdef uint64_t token = 0
        cdef iovec near = iovec(&token, 8), far = iovec(<void*>self.mailbox.token_address, 8)
        cdef HeapBlock block = (<HeapBlock*>remote.region.key)[0]
        cdef Mapping mapping
        if block.offset:
            try:
                remote.mapping = mapping = self.segment.cached(block.offset, block.size)
                remote.spans[0].address = mapping.address + (remote.spans[0].address - block.address)
                remote.mapped = True
                return True
            except OSError:
                pass
        if not self.tried:
            # Containers refuse the call, or give the pid to another process.
            self.tried = True
            self.reachable = process_vm_readv(self.mailbox.pid, &near, 1, &far, 1, 0) == 8 and (
                token == self.mailbox.token)
        return self.reachable

    cdef uint64_t share_next_get(self) noexcept:
        global copy_tickets, cursor_in_use
        if cursor_in_use:  # by another thread
            return 0
        cursor_in_use, copy_tickets = True, copy_tickets % 0xffffffffU + 1
        shared_store(&my_mailbox.copy_cursor, <uint64_t>copy_tickets << 32)
        return copy_tickets

    cdef int get(self, Transfer transfer) except -1:
        global cursor_in_use
        try:
            return self.copy(transfer, &my_mailbox.copy_cursor, False)
        finally:
            if transfer.ticket:
                cursor_in_use = False
                shared_store(&my_mailbox.copy_cursor, 0)

    cdef int put(self, Transfer transfer) except -1:
        return self.copy(transfer, &self.mailbox.copy_cursor, True)

    cdef int copy(self, Transfer transfer, uint64_t* cursor, bint outward) except -1:
        if not transfer.ticket:
            return copy_whole(transfer, self.mailbox.pid, outward)
        # Each of two ranks always starts at the same end, so what goes back and forth stays in one CPU's cache.
        return copy_shared(transfer, cursor, my_name > self.peer.name, self.mailbox.pid, outward)

    cdef bint peer_waits_for(self, uint64_t offer) noexcept:
        return shared_load(&self.mailbox.awaited_offers) >= offer


cdef inline size_t fragment_for(size_t total) noexcept:
    return FRAGMENT if total < BULK_FROM else CELL_PAYLOAD


cdef inline size_t padding_for(size_t prefix, const char* payload, size_t written, size_t total) noexcept:
    """Puts the payload at the offset in its cache line that it has in the sender's memory.

    CPUs copy whole aligned lines without first fetching them from the reader's cache: up to three times as fast.
    """
    return 0 if total - written < ALIGN_FROM else (<uintptr_t>payload + written - HEADER_SIZE - prefix) % LINE


cdef inline void prefetch_start(const char* record, size_t length) noexcept:
    """Ask for the lines after the first all at once, while the header is being matched."""
    cdef size_t offset = LINE
    while offset < min(length, <size_t>PREFETCHED + LINE):
        prefetch(record + offset)
        offset += LINE


cdef dict shared_links = {}  # by the peer's name


cdef SharedLink shared_link(uint64_t name):
    """The link through shared memory, or None if the peer is not on this node."""
    cdef SharedLink link = shared_links.get(name)
    cdef Process peer = None if link is not None or my_segment is None else find_peer(name)
    if peer is None or <uint32_t>name not in peer.job.local_ranks:
        return link
    link = shared_links[name] = SharedLink.__new__(SharedLink)
    link.attach(peer, "sm", "")
    link.segment = segments[peer.job]
    link.mailbox = link.segment.mailbox(peer.job.local_ranks[<uint32_t>name])
    link.inbox = link.segment.inbox_of(link.mailbox)
    link.in_inbox = link.emits = link.on_node = peer.shares_memory = True
    # The cells that a job has when it is killed are lost, so both ends use those of the younger job.
    link.pool = my_segment if (
        (my_segment.header.born, my_job.jobid) > (link.segment.header.born, peer.job.jobid)) else link.segment
    link.large_eager_limit = min(tuning.eager_up_to, link.segment.inbox_size // 32 * 17, <size_t>LARGEST_EAGER)
    return link
