# Collective access in two phases: ranks exchange their pieces with aggregators, which access whole blocks.
#
# First all ranks learn each other's spans of the file. In a round, each aggregator then has one block, and every rank
# whose span meets that block tells it which bytes it means. A round ends with an agreement on failures and on the next
# byte that anybody wants, so gaps in the file cost nothing.

cdef enum:
    EXCERPT_TAG = 1
    DATA_TAG = 2
    FAILED = -1  # in place of a span

cdef struct Span:
    int64_t first, end


@cython.final
@cython.internal
@cython.freelist(2)
cdef class Part:
    """This rank's part in one collective call."""

    cdef int fd
    cdef bint writing
    cdef View view
    cdef Memory memory
    cdef object data  # the same bytes, for slicing. Of items with gaps, it has only those of one round.
    cdef int64_t data_start
    cdef int64_t position, done
    cdef int64_t own_start, own_size  # its bytes in its own block of this round
    cdef int64_t file_end
    cdef object failure

    cdef inline object bytes_at(self, int64_t start, int64_t size):
        return self.data[start - self.data_start:start - self.data_start + size]

    cdef inline char* own_bytes(self) except NULL:
        return memory_of(self.data, False).address + self.own_start - self.data_start

    cdef int stage(self, int64_t end) except -1:
        """Pack or unpack this round's items with gaps, as far as they lie before that offset in the file."""
        cdef int64_t start = self.data_start
        cdef int64_t size = self.view.count_before(end, self.position + start, self.memory.size - start)
        self.memory.scattered.transfer(start, self.data[:size], not self.writing)
        return 0


@cython.final
cdef class Aggregation:
    cdef object jury, comm, status, gather_spans, own_span_bytes, all_span_bytes
    cdef list aggregators
    cdef int rank, size
    cdef int turn  # this rank's place among the aggregators, or -1
    cdef int64_t width
    cdef int64_t large_piece[2]  # for reading and writing. A rank with pieces of this length does its own access,
    cdef int64_t small_span[2]  # and so does one whose span is no longer than this.
    cdef Span* own_span
    cdef Span* spans
    cdef Block block
    cdef object transit  # for one other rank's bytes of the block

    def __init__(self, jury, plan):
        self.jury, self.comm, self.rank, self.size, self.status = jury, jury.comm, jury.rank, jury.size, Status()
        self.aggregators, self.width = plan.aggregators, plan.width
        self.large_piece, self.small_span = plan.large_piece, plan.small_span
        self.turn = self.aggregators.index(self.rank) if self.rank in self.aggregators else -1
        self.gather_spans = self.comm.Allgather
        self.own_span_bytes, self.all_span_bytes = bytearray(sizeof(Span)), bytearray(self.size * sizeof(Span))
        self.own_span, self.spans = <Span*><char*>self.own_span_bytes, <Span*><char*>self.all_span_bytes

    def fail(self, failure):
        """Take part in a call only to make it raise on every rank."""
        self.own_span[0] = Span(FAILED, FAILED)
        self.gather_spans(self.own_span_bytes, self.all_span_bytes)
        self.jury.agree(failure)

    cdef int64_t run(self, int fd, bint writing, View view, int64_t position, data, Memory memory) except -1:
        """Returns the number of bytes that were moved."""
        cdef Span span = self.span_to_share(writing, view, position, memory.size)
        cdef int64_t moved = 0, start = FAR
        cdef int rank, takers = 0
        try:
            if span.first == FAR and memory.size:
                moved = view.move(fd, writing, position, memory)
            if memory.scattered is not None:  # it takes only as many pages as this rank has bytes in a round
                data = buffer.allocate(0 if span.first == FAR else min(memory.size, self.round_bytes()))
            if self.block is None and self.turn >= 0:
                self.transit = memoryview(buffer.allocate(self.width))
                self.block = Block(self.width)
        except (OSError, MemoryError) as error:
            self.fail(error)
        self.own_span[0] = span
        self.gather_spans(self.own_span_bytes, self.all_span_bytes)
        for rank in range(self.size):
            takers, start = takers + (self.spans[rank].first < FAR), min(start, self.spans[rank].first)
        if start == FAILED:
            self.jury.agree()
        if not takers:
            return moved
        if takers == 1:
            try:
                moved = moved if span.first == FAR else view.move(fd, writing, position, memory)
            except OSError as error:
                self.jury.agree(error)
            self.jury.agree()
            return moved
        cdef Part part = Part.__new__(Part)
        part.fd, part.writing, part.view, part.position, part.memory = fd, writing, view, position, memory
        part.data, part.file_end = memoryview(data), FAR
        part.done = memory.size if span.first == FAR else 0
        while start < part.file_end:
            start = self.do_round(part, start // self.width)
        return moved if span.first == FAR else view.count_before(part.file_end, position, memory.size)

    cdef inline int64_t round_bytes(self) noexcept:
        return len(self.aggregators) * self.width

    cdef int64_t do_round(self, Part part, int64_t first) except -1:
        """`first` is the number of its first block. Returns the next offset that any rank wants."""
        cdef int64_t end = min(first * self.width + self.round_bytes(), FAR)
        if part.memory.scattered is not None:
            part.data_start = part.done
            if part.writing:
                part.stage(end)
        self.exchange(part, first)
        cdef int64_t start = part.view.locate(part.position + part.done) if part.done < part.memory.size else FAR
        start, part.file_end = self.jury.agree(part.failure, start, part.file_end)
        if part.memory.scattered is not None and not part.writing:
            part.stage(min(end, part.file_end))
        return start

    cdef Span span_to_share(self, bint writing, View view, int64_t position, int64_t size) noexcept:
        """Empty and at FAR if this rank needs no aggregator."""
        cdef Span span
        if size and position + size <= view.ordered and min(view.piece, size) < self.large_piece[writing]:
            span = Span(view.locate(position), view.locate(position + size - 1) + 1)
            if span.end - span.first > self.small_span[writing]:
                return span
        return Span(FAR, FAR)

    cdef int exchange(self, Part part, int64_t first) except -1:
        cdef int64_t result, count = len(self.aggregators)
        cdef list requests = self.announce(part, first), parts = None
        if self.turn >= 0:
            self.block.begin((first + (self.turn + count - first % count) % count) * self.width)
            parts = self.collect(part)
            if not part.writing:
                self.distribute(part, parts)
        # The other aggregators may need this rank to move its bytes, which it cannot do in a system call.
        if requests:
            Request.Waitall(requests)
        if self.turn >= 0 and part.writing:
            with nogil:
                result = self.block.store(part.fd)
            if result < 0:
                part.failure = system_error(-result)
        return 0

    cdef list announce(self, Part part, int64_t first):
        """Start this rank's messages to and from the other aggregators of a round."""
        cdef int64_t number, size, position, count = len(self.aggregators), last = (self.own_span.end - 1) // self.width
        cdef list requests = []
        part.own_size = 0
        if part.done == part.memory.size:
            return requests
        for number in range(max(first, self.own_span.first // self.width), min(first + count, last + 1)):
            aggregator, position = self.aggregators[number % count], part.position + part.done
            size = part.view.count_before((number + 1) * self.width, position, part.memory.size - part.done)
            if number % count == self.turn:
                part.own_start, part.own_size = part.done, size
            elif size:
                requests.append(self.comm.Isend(part.view.describe(position, size), aggregator, EXCERPT_TAG))
                start = self.comm.Isend if part.writing else self.comm.Irecv
                requests.append(start(part.bytes_at(part.done, size), aggregator, DATA_TAG))
            else:
                requests.append(self.comm.Isend(b"", aggregator, EXCERPT_TAG))
            part.done += size
        return requests

    cdef list collect(self, Part part):
        """Take in what the ranks write to this rank's block, or return what they read of it.

        It goes by rank, so where ranks overlap the same one wins in every block.
        """
        cdef Block block = self.block
        cdef Excerpt excerpt
        cdef list wanted = []
        cdef int rank
        for rank in range(self.size):
            if self.spans[rank].first >= min(block.offset + self.width, FAR) or self.spans[rank].end <= block.offset:
                continue
            excerpt = self.excerpt_from(rank, part)
            if excerpt is None:
                continue
            block.admit(excerpt)
            if not part.writing:
                wanted.append(excerpt)
            elif rank == self.rank:
                block.place(excerpt, part.own_bytes())
            else:
                self.comm.Recv(self.transit, rank, DATA_TAG)
                block.place(excerpt, memory_of(self.transit, False).address)
        return wanted

    cdef Excerpt excerpt_from(self, int rank, Part part):
        if rank == self.rank:
            return excerpt_of(rank, part.view, part.position + part.own_start, part.own_size) if part.own_size else None
        self.comm.Probe(rank, EXCERPT_TAG, self.status)
        description = bytearray(self.status.count)
        self.comm.Recv(description, rank, EXCERPT_TAG)
        return described(rank, bytes(description)) if description else None

    cdef int distribute(self, Part part, list wanted) except -1:
        cdef Excerpt excerpt, own = None
        cdef int64_t result
        with nogil:
            result = self.block.load(part.fd)
        if result < 0:
            part.failure = system_error(-result)
        else:
            part.file_end = min(part.file_end, result)
        for excerpt in wanted:
            if excerpt.rank == self.rank:
                own = excerpt
            else:
                result = self.block.extract(excerpt, memory_of(self.transit, True).address)
                self.comm.Send(self.transit[:result], excerpt.rank, DATA_TAG)
        if own is not None:
            self.block.extract(own, part.own_bytes())
        return 0
