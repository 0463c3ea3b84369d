# What an aggregator holds of a file.

cdef extern from * nogil:
    int trailing_zeros "__builtin_ctzll"(uint64_t)


@cython.final
@cython.internal
@cython.freelist(8)
cdef class Excerpt:
    """What one rank accesses of a block."""

    cdef View view
    cdef int rank
    cdef int64_t position, size


cdef Excerpt excerpt_of(int rank, View view, int64_t position, int64_t size):
    cdef Excerpt part = Excerpt.__new__(Excerpt)
    part.rank, part.view, part.position, part.size = rank, view, position, size
    return part


cdef Excerpt described(int rank, bytes description):
    """The inverse of `View.describe`."""
    cdef int64_t* header = <int64_t*>PyBytes_AS_STRING(description)
    cdef View view = View.__new__(View)
    if len(description) >= 2 * sizeof(int64_t) + sizeof(Run):
        view.take(description, 2 * sizeof(int64_t), 0, header[1])
    if not (view.size and header[0] and view.reaches(0, header[0])):
        raise RuntimeError(f"rank {rank} has described no bytes of the file")
    return excerpt_of(rank, view, 0, header[0])


cdef inline void mark(uint64_t* bits, uint64_t start, uint64_t length) noexcept nogil:
    cdef uint64_t last = start + length - 1, ones = ~(<uint64_t>0)
    cdef uint64_t head = ones << (start & 63), tail = ones >> (63 - (last & 63))
    start, last = start >> 6, last >> 6
    if start == last:
        bits[start] |= head & tail
        return
    bits[start] |= head
    bits[last] |= tail
    if last > start + 1:
        memset(bits + start + 1, 0xff, 8 * (last - start - 1))


cdef inline int64_t next_bit(uint64_t* bits, int64_t start, int64_t end, bint value) noexcept nogil:
    """The first from `start` that has this value, or else `end`."""
    cdef uint64_t flip = 0 if value else ~(<uint64_t>0), word
    while start < end:
        word = (bits[start >> 6] ^ flip) >> (start & 63)
        if word:
            return min(start + trailing_zeros(word), end)
        start = (start | 63) + 1
    return end


@cython.final
@cython.internal
cdef class Block:
    """A copy of `width` bytes of the file, from a multiple of that."""

    cdef char* held
    cdef uint64_t* owned  # a bit for each byte that was placed. A sum of sizes would miss a gap if ranks overlap.
    cdef int64_t width, offset
    cdef int64_t low, high  # the part that is in use

    def __cinit__(self, int64_t width):
        if width > 0:
            self.held, self.owned = <char*>malloc(width), <uint64_t*>calloc(width // 64 + 1, 8)
        if self.held == NULL or self.owned == NULL:
            raise MemoryError(f"cannot allocate {width} bytes for a collective access")
        self.width = self.low = width

    def __dealloc__(self):
        free(self.held)
        free(self.owned)

    cdef void begin(self, int64_t offset) noexcept:
        if self.low < self.high:
            memset(self.owned + (self.low >> 6), 0, 8 * ((self.high >> 6) - (self.low >> 6) + 1))
        self.offset, self.low, self.high = offset, self.width, 0

    cdef int admit(self, Excerpt part) except -1:
        cdef int64_t first = part.view.locate(part.position) - self.offset
        cdef int64_t end = part.view.locate(part.position + part.size - 1) + 1 - self.offset
        if not 0 <= first < end <= self.width or part.size > end - first:
            raise RuntimeError(f"rank {part.rank} has described bytes outside this rank's block of the file")
        self.low, self.high = min(self.low, first), max(self.high, end)
        return 0

    cdef void place(self, Excerpt part, char* source) noexcept:
        cdef Cursor at = part.view.cursor(part.position, part.size)
        cdef uint64_t* owned = self.owned
        cdef Run run
        cdef int64_t i, start
        while at.left:
            run = part.view.advance(&at)
            start = run.offset - self.offset
            copy_pieces(self.held + start, run.stride, source, run.length, run.length, run.count)
            for i in range(run.count):
                mark(owned, start + i * run.stride, run.length)
            source += run.end

    cdef int64_t store(self, int fd) noexcept nogil:
        """Write the bytes that were placed, and no others."""
        cdef int64_t end, result = 0, start = self.low
        while start < self.high and result >= 0:
            end = next_bit(self.owned, start, self.high, False)
            result = write_fully(fd, self.held + start, end - start, self.offset + start)
            start = next_bit(self.owned, end, self.high, True)
        return result

    cdef int64_t load(self, int fd) noexcept nogil:
        """Read what the admitted excerpts span. Returns where the file ended, or FAR."""
        cdef int64_t size = max(self.high - self.low, 0)
        cdef int64_t result = read_fully(fd, self.held + self.low, size, self.offset + self.low)
        self.high = self.low + max(result, 0)
        return result if result < 0 else FAR if result == size else self.offset + self.high

    cdef int64_t extract(self, Excerpt part, char* target) noexcept:
        """Copy out as much of an excerpt as was loaded, and return how much."""
        cdef int64_t size = part.view.count_before(self.offset + self.high, part.position, part.size)
        part.view.gather(part.position, target, size, self.held, self.offset)
        return size
