# cython: cdivision=True
"""The loops of MPI-IO: over the pieces of a view, over the bytes that an aggregator holds, and over elements."""

cimport cython
from cpython.buffer cimport PyBUF_SIMPLE, PyBUF_WRITABLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.errno cimport EINTR, EIO, errno
from libc.stdint cimport int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memcpy, memset
from posix.unistd cimport pread, pwrite

import os

from pyrte._engine import Status, packed_items, unpack_items


cdef extern from * nogil:
    int trailing_zeros "__builtin_ctzll"(uint64_t)
    uint16_t swap16 "__builtin_bswap16"(uint16_t)
    uint32_t swap32 "__builtin_bswap32"(uint32_t)
    uint64_t swap64 "__builtin_bswap64"(uint64_t)

cdef extern from "<sys/vfs.h>" nogil:
    cdef struct statfs:
        long f_type
    int fstatfs(int, statfs*)

cdef enum:
    NFS_MAGIC = 0x6969
    SIEVE_BYTES = 256 << 10
    CALL_BYTES = 4096  # a system call costs as much as copying this many

cdef int64_t FAR = <int64_t>1 << 62  # no offset is larger, so that the sum of two cannot overflow
NOWHERE = FAR


# System calls. Those without the GIL return a count, or minus an error number.

cdef int64_t write_fully(int fd, char* data, int64_t size, int64_t offset) noexcept nogil:
    cdef int64_t count, done = 0
    while done < size:
        count = pwrite(fd, data + done, size - done, offset + done)
        if count > 0:
            done += count
        elif count == 0 or errno != EINTR:
            return -errno if count else -EIO
    return done


cdef int64_t read_fully(int fd, char* data, int64_t size, int64_t offset) noexcept nogil:
    cdef int64_t count, done = 0
    while done < size:
        count = pread(fd, data + done, size - done, offset + done)
        if count == 0:
            break
        if count > 0:
            done += count
        elif errno != EINTR:
            return -errno
    return done


cdef inline int64_t checked(int64_t result) except -1:
    if result < 0:
        raise OSError(-result, os.strerror(-result))
    return result


def is_on_nfs(int fd):
    cdef statfs facts
    cdef int failed
    with nogil:
        failed = fstatfs(fd, &facts)
    return not failed and facts.f_type == NFS_MAGIC


@cython.final
@cython.internal
@cython.freelist(4)
cdef class Memory:
    """Holds an object's bytes in place."""

    cdef Py_buffer view
    cdef char* address
    cdef int64_t size

    def __dealloc__(self):
        PyBuffer_Release(&self.view)


cdef inline Memory memory_of(obj, bint writable):
    cdef Memory memory = Memory.__new__(Memory)
    PyObject_GetBuffer(obj, &memory.view, PyBUF_WRITABLE if writable else PyBUF_SIMPLE)
    memory.address, memory.size = <char*>memory.view.buf, memory.view.len
    return memory


# Views. An "offset" counts the bytes of the file, and a "position" those that a view shows.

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

    def bytes_before(self, int64_t offset, int64_t position, int64_t size):
        """How many of the `size` bytes from `position` lie before `offset`."""
        if size:
            self.require(position, size)
        return self.count_before(offset, position, size)

    def position_of(self, int64_t offset):
        """That of the first byte at or after `offset`."""
        if not self.size or offset <= self.origin:
            return 0
        tiles = <object>((offset - self.origin) // self.extent + 1)
        return self.count_before(offset, 0, min(tiles * self.size, <object>FAR))

    def excerpt(self, int64_t position, int64_t size):
        """A description of these bytes for an aggregator: their number, the extent, and at most one tile of runs."""
        self.require(position, size)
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
        cdef int64_t result, size = memory.size
        cdef char* held = NULL
        if not writing and self.piece < min(size, CALL_BYTES) and position + size <= self.ordered:
            held = <char*>malloc(SIEVE_BYTES)
        with nogil:
            if held == NULL:
                result = self.piece_by_piece(fd, writing, position, memory.address, size)
            else:
                result = self.sieve(fd, position, memory.address, size, held)
                free(held)
        return checked(result)


@cython.final
cdef class Excerpt:
    """What one rank accesses of an aggregator's block."""

    cdef View view
    cdef int64_t position
    cdef readonly int64_t size, first, end

    def __init__(self, View view not None, int64_t position, int64_t size):
        view.require(position, size)
        if size < 1 or position + size > view.ordered:
            raise ValueError("an excerpt needs bytes that lie in order")
        self.view, self.position, self.size = view, position, size
        self.first, self.end = view.locate(position), view.locate(position + size - 1) + 1

    @staticmethod
    def parse(description):
        """The inverse of `View.excerpt`."""
        cdef bytes table = bytes(description)
        cdef int64_t* header = <int64_t*>PyBytes_AS_STRING(table)
        cdef View view = View.__new__(View)
        if len(table) < 2 * sizeof(int64_t) + sizeof(Run):
            raise ValueError(f"{len(table)} bytes describe no part of a view")
        view.take(table, 2 * sizeof(int64_t), 0, header[1])
        view.ordered = FAR
        return Excerpt(view, 0, header[0])


# Aggregation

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
cdef class Block:
    """An aggregator's copy of `width` bytes of the file, from a multiple of that."""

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

    def begin(self, int64_t offset):
        if self.low < self.high:
            memset(self.owned + (self.low >> 6), 0, 8 * ((self.high >> 6) - (self.low >> 6) + 1))
        self.offset, self.low, self.high = offset, self.width, 0

    cpdef int admit(self, Excerpt part) except -1:
        if part is None or not self.offset <= part.first < part.end <= self.offset + self.width:
            raise ValueError("an excerpt lies outside its block")
        self.low, self.high = min(self.low, part.first - self.offset), max(self.high, part.end - self.offset)
        return 0

    def place(self, Excerpt part not None, data):
        cdef Memory memory = memory_of(data, False)
        cdef Cursor at = part.view.cursor(part.position, min(part.size, memory.size))
        cdef char* source = memory.address
        cdef uint64_t* owned = self.owned
        cdef Run run
        cdef int64_t i, start
        self.admit(part)
        while at.left:
            run = part.view.advance(&at)
            start = run.offset - self.offset
            copy_pieces(self.held + start, run.stride, source, run.length, run.length, run.count)
            for i in range(run.count):
                mark(owned, start + i * run.stride, run.length)
            source += run.end

    cdef int64_t write_owned(self, int fd) noexcept nogil:
        cdef int64_t end, result = 0, start = self.low
        while start < self.high and result >= 0:
            end = next_bit(self.owned, start, self.high, False)
            result = write_fully(fd, self.held + start, end - start, self.offset + start)
            start = next_bit(self.owned, end, self.high, True)
        return result

    def store(self, Descriptor file not None):
        """Write the bytes that were placed, and no others."""
        cdef int64_t result
        with nogil:
            result = self.write_owned(file.fd)
        file.dirty = True
        checked(result)

    def load(self, Descriptor file not None):
        """Read what the admitted excerpts span. Returns where the file ended, or NOWHERE."""
        cdef int64_t result, size = max(self.high - self.low, 0)
        with nogil:
            result = read_fully(file.fd, self.held + self.low, size, self.offset + self.low)
        self.high = self.low
        self.high += checked(result)
        return FAR if result == size else self.offset + self.high

    def extract(self, Excerpt part not None, data):
        """Copy out as much of an admitted excerpt as was loaded, and return how much."""
        cdef Memory memory = memory_of(data, True)
        cdef int64_t size = part.view.count_before(self.offset + self.high, part.position, min(part.size, memory.size))
        if part.first < self.offset + self.low:
            raise ValueError("an excerpt lies outside its block")
        part.view.gather(part.position, memory.address, size, self.held, self.offset)
        return size


def survey(spans):
    """Of pairs of a first and an end offset: how many are not empty, and the least first offset."""
    cdef Memory memory = memory_of(spans, False)
    cdef int64_t* pairs = <int64_t*>memory.address
    cdef int64_t i, count = 0, least = FAR
    for i in range(memory.size // 16):
        count, least = count + (pairs[2 * i] < pairs[2 * i + 1]), min(least, pairs[2 * i])
    return count, least


def ranks_within(spans, int64_t first, int64_t end):
    """The indices of the pairs that meet this one."""
    cdef Memory memory = memory_of(spans, False)
    cdef int64_t* pairs = <int64_t*>memory.address
    cdef int64_t i
    return [i for i in range(memory.size // 16) if max(pairs[2 * i], first) < min(pairs[2 * i + 1], end)]


# Independent access

cdef class Descriptor:
    """An open file with its view. A subclass gives `access_in_general` and `failure`."""

    cdef public int fd
    cdef public View view
    cdef public int64_t unit  # the size of an etype in the file
    cdef public int64_t pointer  # this rank's own, as a position
    cdef public bint dirty  # it was written since the last Sync
    cdef public bint plain_reads, plain_writes  # they are allowed, and need no conversion and no lock

    def move(self, bint writing, View view not None, int64_t position, data):
        """Returns the number of bytes, which is less only at the end of the file."""
        cdef Memory memory = memory_of(data, not writing)
        if not memory.size:
            return 0
        view.require(position, memory.size)
        try:
            return view.move(self.fd, writing, position, memory)
        finally:
            self.dirty |= writing

    def access(self, bint writing, offset, buf, status, bint at_pointer=False):
        """A blocking call of one rank. Only the ordinary case is here, where Python would cost as much as the I/O."""
        cdef View view = self.view
        cdef int64_t count, position = self.pointer
        if not (self.plain_writes if writing else self.plain_reads) or not (status is None or type(status) is Status):
            return self.access_in_general(writing, offset, buf, status, at_pointer)
        try:
            data = (<tuple>packed_items(buf, not writing))[0]
            if not at_pointer:
                position = offset
                position = position * self.unit if 0 <= position < FAR // self.unit else -1
        except Exception:  # the general path raises it again, through the error handler
            position = -1
        cdef Memory memory = None if position < 0 else memory_of(data, not writing)
        if memory is None or memory.size % self.unit or not view.reaches(position, memory.size) or (
            position + memory.size > view.ordered
        ):
            return self.access_in_general(writing, offset, buf, status, at_pointer)
        try:
            count = view.move(self.fd, writing, position, memory)
        except OSError as error:
            raise self.failure(error) from None
        finally:
            self.dirty |= writing
        if not writing:
            unpack_items(data, count)
        if at_pointer:
            self.pointer = position + (count + self.unit - 1) // self.unit * self.unit
        if status is not None:
            status.count, status.cancelled = count, False


# external32

cdef enum Form:
    REVERSED, SIGNED, UNSIGNED, X87

cdef struct Field:  # numbers of one kind in a row
    Form form
    int64_t native, portable, count


cdef void reverse_each(uint8_t* target, uint8_t* source, int64_t width, int64_t count) noexcept nogil:
    cdef int64_t i, byte
    if width == 8:
        for i in range(count):
            (<uint64_t*>target)[i] = swap64((<uint64_t*>source)[i])
    elif width == 4:
        for i in range(count):
            (<uint32_t*>target)[i] = swap32((<uint32_t*>source)[i])
    elif width == 2:
        for i in range(count):
            (<uint16_t*>target)[i] = swap16((<uint16_t*>source)[i])
    elif width == 1:
        memcpy(target, source, count)
    else:
        for i in range(count):
            for byte in range(width):
                target[i * width + byte] = source[(i + 1) * width - 1 - byte]


cdef inline int64_t truncated(uint64_t number, int64_t width, bint is_signed) noexcept nogil:
    cdef int spare = 64 - 8 * width
    return <int64_t>(number << spare) >> spare if is_signed else <int64_t>(number << spare >> spare)


cdef int resize_integer(uint8_t* target, uint8_t* source, Field* field, bint outward) except -1:
    cdef int64_t number = 0
    cdef bint is_signed = field.form == SIGNED
    if outward:
        memcpy(&number, source, field.native)
        number = truncated(number, field.native, is_signed)
        if number != truncated(number, field.portable, is_signed):
            raise OverflowError(f"{number if is_signed else <object><uint64_t>number} does not fit "
                                f"the {field.portable} bytes that its type has in external32")
        reverse_each(target, <uint8_t*>&number, field.portable, 1)
    else:
        reverse_each(<uint8_t*>&number, source, field.portable, 1)
        number = truncated(number, field.portable, is_signed)
        memcpy(target, &number, field.native)
    return 0


cdef void convert_x87(uint64_t* target, uint64_t* source, bint outward) noexcept nogil:
    """Both have 16 bits of sign and exponent. x87 then has an explicit one and 63 bits, and IEEE 112 bits."""
    cdef uint64_t top, fraction
    if outward:
        fraction = source[0] << 1
        target[0], target[1] = swap64(source[1] << 48 | fraction >> 16), swap64(fraction << 48)
    else:
        top, fraction = swap64(source[0]) >> 48, swap64(source[0]) << 16 | swap64(source[1]) >> 48
        target[0], target[1] = <uint64_t>(top & 0x7fff != 0) << 63 | fraction >> 1, top


@cython.final
cdef class Converter:
    """Between packed items and their big-endian form."""

    cdef Field* fields
    cdef int64_t field_count
    cdef readonly int64_t native_size, portable_size  # of the signature

    def __cinit__(self, signature, dict narrower not None, bint x87):
        """`narrower` gives the portable sizes of the integers that have another, by name."""
        cdef list entries = list(signature)
        cdef Field field
        self.fields = <Field*>malloc((len(entries) + 1) * sizeof(Field))
        if self.fields == NULL:
            raise MemoryError
        for element, count in entries:
            kind, halves = element.typestr[0], 2 if element.typestr[0] == "c" else 1
            field.native, field.count = element.size // halves, count * halves
            field.portable = narrower.get(element.name, field.native)
            if field.portable != field.native:
                field.form = SIGNED if kind == "i" else UNSIGNED
            else:
                field.form = X87 if x87 and field.native == 16 else REVERSED
            self.fields[self.field_count] = field
            self.field_count += 1
            self.native_size += field.native * field.count
            self.portable_size += field.portable * field.count

    def __dealloc__(self):
        free(self.fields)

    def convert(self, source, target, bint outward):
        """Repeat the signature over the whole numbers that both have room for. Returns the bytes that were made."""
        cdef Memory given = memory_of(source, False), made = memory_of(target, True)
        cdef int64_t i, count, wanted, width, new_width, taken = 0, done = 0, index = 0
        cdef uint8_t* old
        cdef uint8_t* new
        cdef Field* field
        while self.native_size:
            field, old, new = self.fields + index, <uint8_t*>given.address + taken, <uint8_t*>made.address + done
            width, new_width = (field.native, field.portable) if outward else (field.portable, field.native)
            count = wanted = field.count if self.field_count > 1 else given.size + 1
            if count * width > given.size - taken or count * new_width > made.size - done:
                count = min((given.size - taken) // width, (made.size - done) // new_width)
            if field.form == REVERSED:
                reverse_each(new, old, width, count)
            elif field.form == X87:
                for i in range(count):
                    convert_x87(<uint64_t*>new + 2 * i, <uint64_t*>old + 2 * i, outward)
            else:
                for i in range(count):
                    resize_integer(new + i * new_width, old + i * width, field, outward)
            taken, done = taken + count * width, done + count * new_width
            if count < wanted:
                break
            index = index + 1 if index + 1 < self.field_count else 0
        return done
