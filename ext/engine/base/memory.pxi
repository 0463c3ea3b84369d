# The bytes of a message, and the memory behind them.

cdef enum:
    SPARE_FROM = 32 * KiB
    RETURNED_FROM = MiB
    HUGE_PAGE = 2 * MiB

cdef struct Span:
    char* address
    size_t size


cdef Span take_block(size_t size) noexcept:
    """At least `size` bytes; the address is NULL if there is no memory."""
    if size < SPARE_FROM:
        return Span(<char*>malloc(size or 1), size)
    cdef HeapBlock block = take_spare(size, free_block)
    if block.address != NULL:
        return Span(block.address, block.size)
    if posix_memalign(<void**>&block.address, HUGE_PAGE if size >= HUGE_PAGE else LINE, size):
        block.address = NULL
    elif size >= HUGE_PAGE:
        madvise(block.address, size, MADV_HUGEPAGE)
    return Span(block.address, size)


cdef void return_block(Span block) noexcept:
    if block.size < SPARE_FROM:
        free(block.address)
    else:
        keep_spare(HeapBlock(0, block.size, block.address), free_block)


cdef void free_block(HeapBlock block) noexcept:
    cdef size_t skipped = -<uintptr_t>block.address % PAGE
    if block.size >= RETURNED_FROM:  # malloc would keep the pages of a block in the middle of its heap
        madvise(block.address + skipped, (block.size - skipped) // PAGE * PAGE, MADV_DONTNEED)
    free(block.address)


cdef inline void copy_bytes(char* target, const char* source, size_t size) noexcept:
    if size < MiB or critical_depth:
        memmove(target, source, size)
    else:
        with nogil:
            if size >= PAST_CACHE_FROM and (target + size <= source or source + size <= target):
                copy_past_cache(target, source, size)
            else:
                memmove(target, source, size)


@cython.no_gc
@cython.internal
cdef class Data:
    """What one message carries: contiguous bytes, or for a large object a list of parts."""

    cdef char* address
    cdef size_t size
    cdef list parts  # of Data; `size` is their sum and `address` is unused
    cdef Span block  # memory that this object owns
    cdef object owner  # keeps memory alive that it does not own
    cdef bint unwritten  # until `write_out`, only `emit` can give the bytes
    cdef bint absorbs  # bytes that arrive in order are best given to `absorb`
    cdef size_t absorbed

    def __dealloc__(self):
        if self.block.address != NULL:
            return_block(self.block)

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, self, self.address, self.size, False, flags)

    cdef int allocate(self, size_t size) except -1:
        if self.block.address != NULL:
            return_block(self.block)
        self.block = take_block(size)
        if self.block.address == NULL:
            raise MemoryError(f"cannot allocate {size} bytes for a message")
        self.address = self.block.address
        self.size = size
        return 0

    cdef size_t make_room(self, size_t size) except? 0:
        """Get ready for a message of `size` bytes, and say how many of them fit."""
        return min(size, self.size)

    cdef void absorb(self, const char* source, size_t size) noexcept:
        """Use the bytes after the first `absorbed` at once, which spares a copy to `address`."""

    cdef inline void store(self, size_t offset, const char* source, size_t size) noexcept:
        if self.absorbs and offset == self.absorbed:
            self.absorb(source, size)
        else:
            memcpy(self.address + offset, source, size)

    cdef void produce(self, char* place, size_t offset, size_t size) noexcept:
        """Make some of the unwritten bytes."""

    cdef inline void emit(self, char* place, const char* source, size_t size) noexcept:
        """Copy the bytes that belong at `source`."""
        if self.unwritten:
            self.produce(place, source - self.address, size)
        else:
            memcpy(place, source, size)

    cdef inline void write_out(self) noexcept:
        if self.unwritten:
            self.produce(self.address, 0, self.size)
            self.unwritten = False

    cdef void store_in(self, Data target, size_t size) noexcept:
        """Hand the first `size` bytes of an unexpected message to its receive."""
        target.store(0, self.address, size)

    cdef void filled(self, size_t size) noexcept:
        """The first `size` bytes have arrived."""

    cdef void renew(self) noexcept:
        """Get ready for another run of a persistent collective: what this was made from may have changed."""

    cdef int assign(self, Data source) except -1:
        if source.unwritten:
            source.produce(self.address, 0, min(source.size, self.size))
        elif source.address != self.address:
            copy_bytes(self.address, source.address, min(source.size, self.size))
        return 0

    cdef Data blank(self):
        """A place for another value like this one."""
        return new_data(self.size) if self.size else nothing

    cdef Data slice(self, size_t start, size_t size):
        return borrow(self.address + start, size, self)


@cython.no_gc
@cython.internal
cdef class Slice(Data):
    """One of the messages that a collective cuts a large buffer into."""

    cdef bint continued  # it is not the last


cdef inline bint is_continued(Data data) noexcept:
    return isinstance(data, Slice) and (<Slice>data).continued


cdef Data slice_of(Data data, size_t start, size_t most):
    if data.size <= most and start == 0:
        return data
    cdef Slice part = Slice.__new__(Slice)
    start = min(start, data.size)
    part.address, part.size, part.owner = data.address + start, min(data.size - start, most), data
    part.continued = start + part.size < data.size
    return part


cdef Data stand_in(Data data):
    """Other memory for the same message."""
    cdef Slice part = Slice.__new__(Slice)
    part.allocate(data.size)
    part.continued = is_continued(data)
    return part


cdef inline Data new_data(size_t size):
    cdef Data data = Data.__new__(Data)
    data.allocate(size)
    return data


cdef inline Data borrow(char* address, size_t size, owner):
    cdef Data data = Data.__new__(Data)
    data.address = address
    data.size = size
    data.owner = owner
    return data


cdef Data copy_of(const char* address, size_t size):
    cdef Data data = new_data(size)
    copy_bytes(data.address, address, size)
    return data


cdef Data flattened(Data data):
    if data.parts is None:
        return data
    cdef Data whole = new_data(data.size), part
    cdef size_t offset = 0
    for part in data.parts:
        copy_bytes(whole.address + offset, part.address, part.size)
        offset += part.size
    return whole


cdef Data nothing = Data.__new__(Data)
