# Views. An "offset" counts the bytes of the file, and a "position" those that a view shows.

cdef enum:
    SIEVE_BYTES = 256 << 10
    STAGE_BYTES = 4 << 20  # items with gaps are packed so many at a time
    CALL_BYTES = 4096  # a system call costs as much as copying this many

cdef int64_t FAR = <int64_t>1 << 62  # no offset is larger, so that the sum of two cannot overflow
NOWHERE = FAR

cdef struct Run:  # equally spaced pieces, as the engine's Layout lists them
    int64_t offset, length, count, stride
    int64_t end  # the position after it

cdef struct Cursor:
    Run* run
    int64_t origin  # of the current tile
    int64_t skip  # bytes of the run that are behind
    int64_t left


cdef inline void copy_each(char* target, int64_t target_step, char* source, int64_t source_step, size_t length,
                           int64_t count) noexcept nogil:
    cdef int64_t i
    for i in range(count):
        memcpy(target + i * target_step, source + i * source_step, length)


cdef void copy_pieces(char* target, int64_t target_step, char* source, int64_t source_step, size_t length,
                      int64_t count) noexcept nogil:
    """A constant length turns each call to memcpy into one move."""
    if length == 8:
        copy_each(target, target_step, source, source_step, 8, count)
    elif length == 4:
        copy_each(target, target_step, source, source_step, 4, count)
    elif length == 16:
        copy_each(target, target_step, source, source_step, 16, count)
    elif length == 1:
        copy_each(target, target_step, source, source_step, 1, count)
    else:
        copy_each(target, target_step, source, source_step, length, count)


@cython.final
cdef class View:
    """The bytes of a file that a rank sees: a tile of runs, repeated every `extent` bytes from `origin`."""

    cdef bytes table
    cdef Run* runs
    cdef Run endless  # stands for the table if all tiles together are one run
    cdef int64_t run_count, origin, extent
    cdef readonly int64_t size  # of a tile
    cdef readonly int64_t piece  # the mean length of its pieces
    cdef readonly int64_t ordered  # up to this position, each byte lies after the one before

    def __init__(self, int64_t origin, bytes runs not None, int64_t extent):
        """Raises ValueError with what is wrong with the tile."""
        cdef int64_t i, pieces = 0, start = 0, end = 0
        cdef Run* run
        self.take(runs, 0, origin, extent)
        self.ordered = FAR
        if not self.size:
            return
        if extent <= 0:
            raise ValueError(f"its extent is {extent}")
        for i in range(self.run_count):
            run = self.runs + i
            if run.offset < 0:
                raise ValueError(f"it has the negative displacement {run.offset}")
            if run.offset < start or (run.count > 1 and run.stride < 0):
                raise ValueError(f"its displacements decrease after byte {max(start, run.offset)}")
            if run.offset < end or (run.count > 1 and run.stride < run.length):
                self.ordered = 0
            start = run.offset + (run.count - 1) * run.stride
            end = max(end, start + run.length)
            pieces += run.count
        if end - self.runs.offset > extent:
            self.ordered = min(self.ordered, self.size)
        self.piece = self.size // pieces
        if self.run_count == 1 and (self.runs.count == 1 or self.runs.count * self.runs.stride == extent):
            self.join_tiles()

    cdef int take(self, bytes table, size_t skip, int64_t origin, int64_t extent) except -1:
        self.table, self.origin, self.extent = table, origin, extent
        self.runs = <Run*>(PyBytes_AS_STRING(table) + skip)
        self.run_count = (len(table) - skip) // sizeof(Run)
        self.size = self.runs[self.run_count - 1].end if self.run_count else 0
        return 0

    cdef void join_tiles(self) noexcept:
        cdef int64_t length = self.runs.length, stride = self.extent // self.runs.count
        if length == stride:
            length = stride = self.piece = FAR
        cdef int64_t count = FAR // max(length, stride)
        self.endless = Run(self.runs.offset, length, count, stride, count * length)
        self.runs, self.size, self.extent = &self.endless, count * length, count * stride

    cdef inline Cursor cursor(self, int64_t position, int64_t size) noexcept nogil:
        cdef int64_t middle, low = 0, high = self.run_count - 1, origin = self.origin
        if position >= self.size:
            origin += position // self.size * self.extent
            position %= self.size
        while low < high:
            middle = (low + high) >> 1
            if self.runs[middle].end <= position:
                low = middle + 1
            else:
                high = middle
        return Cursor(self.runs + low, origin, position - (self.runs[low - 1].end if low else 0), size)

    cdef inline Run advance(self, Cursor* at) noexcept nogil:
        """The next whole pieces of one run, or a part of one piece. Its `end` is the number of their bytes."""
        cdef Run found = at.run[0]
        cdef int64_t index = 0, within = at.skip, whole = found.length * found.count
        if within >= found.length:
            index, within = within // found.length, within % found.length
        found.offset += at.origin + index * found.stride + within
        if within or at.left < found.length:
            found.length, found.count = min(found.length - within, at.left), 1
        else:
            found.count = found.count - index if at.left >= whole - at.skip else at.left // found.length
        found.end = found.length * found.count
        at.left -= found.end
        at.skip += found.end
        if at.skip == whole:
            at.run, at.skip = at.run + 1, 0
            if at.run == self.runs + self.run_count:
                at.run, at.origin = self.runs, at.origin + self.extent
        return found

    cdef inline int64_t locate(self, int64_t position) noexcept nogil:
        cdef Cursor at = self.cursor(position, 1)
        return self.advance(&at).offset

    cdef int64_t count_before(self, int64_t offset, int64_t position, int64_t size) noexcept nogil:
        """How many of the `size` bytes from `position` lie before `offset`."""
        cdef int64_t middle, low = 0, high = size
        if not size or self.locate(position + size - 1) < offset:
            return size
        while low < high:
            middle = (low + high) >> 1
            if self.locate(position + middle) < offset:
                low = middle + 1
            else:
                high = middle
        return low

    cpdef bint reaches(self, int64_t position, int64_t size) noexcept:
        """Whether these bytes have offsets. The other methods take only those that do."""
        if not (self.size and 0 <= position < FAR and 0 <= size < FAR - position):
            return False
        cdef int64_t last = position + max(size - 1, 0)
        return self.origin + <double>(last // self.size) * self.extent < FAR and 0 <= self.locate(last) < FAR

    cdef inline int require(self, int64_t position, int64_t size) except -1:
        if not self.reaches(position, size):
            raise OverflowError(f"the view has no {size} bytes at position {position}")
        return 0

    def offset_of(self, int64_t position):
        self.require(position, 1)
        return self.locate(position)

    def position_of(self, int64_t offset):
        """That of the first byte at or after `offset`."""
        if not self.size or offset <= self.origin:
            return 0
        tiles = <object>((offset - self.origin) // self.extent + 1)
        return self.count_before(offset, 0, min(tiles * self.size, <object>FAR))

    cdef bytes describe(self, int64_t position, int64_t size):
        """A description of these bytes for an aggregator: their number, the extent, and at most one tile of runs."""
        cdef Cursor start = self.cursor(position, min(size, self.size)), at = start
        cdef int64_t i, count = 0
        while at.left:
            self.advance(&at)
            count += 1
        cdef bytes result = PyBytes_FromStringAndSize(NULL, 2 * sizeof(int64_t) + count * sizeof(Run))
        cdef int64_t* header = <int64_t*>PyBytes_AS_STRING(result)
        cdef Run* runs = <Run*>(header + 2)
        header[0], header[1] = size, self.extent
        for i in range(count):
            runs[i] = self.advance(&start)
            runs[i].end += runs[i - 1].end if i else 0
        return result

    cdef int64_t piece_by_piece(self, int fd, bint writing, int64_t position, char* data, int64_t size) noexcept nogil:
        """One system call for each stretch of adjacent pieces."""
        cdef Cursor at = self.cursor(position, size)
        cdef Run run = Run(0, 0, 0, 0, 0)
        cdef int64_t count, start = 0, length = 0, done = 0
        while done < size:
            if not run.count and at.left:
                run = self.advance(&at)
            if run.count and (not length or run.offset == start + length):
                start, length = run.offset - length, length + run.length
                run.offset, run.count = run.offset + run.stride, run.count - 1
                continue
            count = (write_fully if writing else read_fully)(fd, data + done, length, start)
            if count < length:
                return count if count < 0 else done + count
            done, length = done + length, 0
        return done

    cdef void gather(self, int64_t position, char* data, int64_t size, char* held, int64_t offset) noexcept nogil:
        """`held` has the file's bytes from `offset`."""
        cdef Cursor at = self.cursor(position, size)
        cdef Run run
        while at.left:
            run = self.advance(&at)
            copy_pieces(data, run.length, held + (run.offset - offset), run.stride, run.length, run.count)
            data += run.end

    cdef int64_t sieve(self, int fd, int64_t position, char* data, int64_t size, char* held) noexcept nogil:
        """Read across the gaps wherever that is cheaper than a system call for each piece."""
        cdef int64_t first, wanted, span, count, done = 0
        while done < size:
            first = self.locate(position + done)
            wanted = self.count_before(first + SIEVE_BYTES, position + done, min(size - done, SIEVE_BYTES))
            span = self.locate(position + done + wanted - 1) + 1 - first
            if wanted < span < wanted // self.piece * CALL_BYTES:
                count = read_fully(fd, held, span, first)
                if count > 0:
                    count = self.count_before(first + count, position + done, wanted)
                    self.gather(position + done, data + done, count, held, first)
            else:
                count = self.piece_by_piece(fd, False, position + done, data + done, wanted)
            if count < wanted:
                return count if count < 0 else done + count
            done += count
        return done

    cdef int64_t move(self, int fd, bint writing, int64_t position, Memory memory) except -1:
        if memory.scattered is None:
            return self.move_row(fd, writing, position, memory)
        cdef int64_t count, done = 0
        stage = memoryview(buffer.allocate(min(memory.size, STAGE_BYTES)))
        while done < memory.size:
            row = stage[:memory.size - done]
            if writing:
                memory.scattered.transfer(done, row, False)
            count = self.move_row(fd, writing, position + done, memory_of(row, True))
            if not writing:
                memory.scattered.transfer(done, row[:count], True)
            done += count
            if count < len(row):
                break
        return done

    cdef int64_t move_row(self, int fd, bint writing, int64_t position, Memory memory) except -1:
        cdef int64_t result, size = memory.size
        cdef char* held = NULL
        if not writing and self.piece < min(size, CALL_BYTES) and position + size <= self.ordered:
            held = <char*>malloc(min(SIEVE_BYTES, self.locate(position + size - 1) + 1 - self.locate(position)))
        with nogil:
            if held == NULL:
                result = self.piece_by_piece(fd, writing, position, memory.address, size)
            else:
                result = self.sieve(fd, position, memory.address, size, held)
                free(held)
        return checked(result)
