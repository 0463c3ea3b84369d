# Datatypes as the engine sees them: where an item's bytes lie, and how to pack them.

cdef struct Run:
    Py_ssize_t offset
    Py_ssize_t length
    Py_ssize_t count
    Py_ssize_t stride
    Py_ssize_t end  # in the packed item


cdef class Layout:
    """The memory layout of one item of a datatype. A subclass lists its runs."""

    cdef public Py_ssize_t size, extent, true_lb, true_extent
    cdef public int element  # what reductions take the packed bytes for; 0 if they are mixed
    cdef public bint committed
    cdef bint listed, prepared
    cdef bint dense  # items are one unbroken stretch from the buffer's start
    cdef Run* table
    cdef Py_ssize_t table_size

    def __dealloc__(self):
        free(self.table)

    cdef int list_runs(self) except -1:
        return 0

    cdef int append(self, Run run) except -1:
        cdef Run* last = self.table + self.table_size - 1
        cdef Run* larger
        if self.table_size and run.count == 1 == last.count and last.offset + last.length == run.offset:
            last.length += run.length
            last.end += run.length
            return 0
        run.end = run.length * run.count + (last.end if self.table_size else 0)
        if self.table_size & (self.table_size - 1) == 0:
            larger = <Run*>realloc(self.table, max(2 * self.table_size, 1) * sizeof(Run))
            if larger == NULL:
                raise MemoryError
            self.table = larger
        self.table[self.table_size] = run
        self.table_size += 1
        return 0

    cdef int make_table(self) except -1:
        if not self.listed:
            self.table_size = 0
            self.list_runs()
            self.listed = True
        return 0

    def runs(self):
        """The table of an item's runs, in the order of packing, as the bytes of Run structs."""
        self.make_table()
        return (<char*>self.table)[:self.table_size * sizeof(Run)] if self.table_size else b""

    cdef int prepare(self) except -1:
        if not self.committed:
            raise MPIError(errors.ERR_TYPE, "call Commit() on a derived datatype before using it")
        self.make_table()
        self.dense = self.size == 0 or (
            self.table_size == 1 and self.table[0].offset == 0 and self.table[0].length == self.size == self.extent
        )
        self.prepared = True
        return 0

    @cython.cdivision(True)
    cdef void transfer(self, char* items, char* packed, Py_ssize_t start, Py_ssize_t size, bint unpack) noexcept:
        """Copy between `packed` and the items at `items`: the `size` bytes from `start` of their packed form."""
        cdef Run* run = self.table
        cdef Run* last = run + self.table_size - 1
        cdef Py_ssize_t count
        if self.dense or not size:
            move_piece(items + start, packed, size, unpack)
            return
        if run == last and run.count == 1:
            move_run(items, Run(run.offset, run.length, 0, self.extent, 0), packed, start, size, unpack)
            return
        if start:
            items += start // self.size * self.extent
            start %= self.size
            run = self.run_around(start)
            start -= run.end - run.length * run.count
        while size:
            while run < last and run.count == 1 and run.length < size and not start:
                move_piece(items + run.offset, packed, run.length, unpack)
                packed, size, run = packed + run.length, size - run.length, run + 1
            count = min(run.length * run.count - start, size)
            if run.count == 1:
                move_piece(items + run.offset + start, packed, count, unpack)
            else:
                move_run(items, run[0], packed, start, count, unpack)
            packed, size, start, run = packed + count, size - count, 0, run + 1
            if run > last:
                items, run = items + self.extent, self.table

    cdef inline bint is_one_piece(self, Py_ssize_t count) noexcept:
        return self.table_size == 1 and self.table[0].count == 1 and (count == 1 or self.size == self.extent)

    @cython.cdivision(True)
    cdef Span piece_at(self, char* items, Py_ssize_t position) noexcept:
        """The bytes in a row from that position of the packed form on."""
        items += position // self.size * self.extent
        position %= self.size
        cdef Run* run = self.run_around(position)
        position -= run.end - run.length * run.count
        items += run.offset + position // run.length * run.stride
        return Span(items + position % run.length, run.length - position % run.length)

    cdef inline Span reach(self, char* items, Py_ssize_t count) noexcept:
        """From the first to the last byte of one or more items."""
        cdef Py_ssize_t last = (count - 1) * self.extent
        return Span(items + self.true_lb + min(last, 0), max(last, -last) + self.true_extent)

    cdef Run* run_around(self, Py_ssize_t position) noexcept:
        cdef Py_ssize_t middle, low = 0, high = self.table_size - 1
        while low < high:
            middle = (low + high) >> 1
            if self.table[middle].end <= position:
                low = middle + 1
            else:
                high = middle
        return self.table + low


cdef inline void move_ends(char* target, const char* source, size_t length, size_t width) noexcept nogil:
    """For a `length` from `width` to twice that. A constant width turns each call to memcpy into one move."""
    memcpy(target, source, width)
    memcpy(target + length - width, source + length - width, width)


cdef inline void move_piece(char* spread, char* packed, size_t length, bint unpack) noexcept nogil:
    cdef char* target = spread if unpack else packed
    cdef char* source = packed if unpack else spread
    if length > 64 or length < 4:
        memcpy(target, source, length)
    elif length > 32:
        move_ends(target, source, length, 32)
    elif length > 16:
        move_ends(target, source, length, 16)
    elif length >= 8:
        move_ends(target, source, length, 8)
    else:
        move_ends(target, source, length, 4)


cdef inline void move_each(char* spread, Py_ssize_t stride, char* packed, size_t length, Py_ssize_t count,
                           bint unpack) noexcept nogil:
    cdef Py_ssize_t _, i
    for _ in range(count >> 2):  # the compiler unrolls the inner loop
        for i in range(4):
            move_piece(spread + i * stride, packed + i * length, length, unpack)
        spread, packed = spread + 4 * stride, packed + 4 * length
    for i in range(count & 3):
        move_piece(spread + i * stride, packed + i * length, length, unpack)


@cython.cdivision(True)
cdef void move_run(char* items, Run run, char* packed, Py_ssize_t start, Py_ssize_t size, bint unpack) noexcept nogil:
    """The `size` bytes from `start` of a run's packed form."""
    cdef char* spread = items + run.offset
    cdef Py_ssize_t count
    if start:
        spread += start // run.length * run.stride
        start %= run.length
    if start:
        count = min(run.length - start, size)
        move_piece(spread + start, packed, count, unpack)
        spread, packed, size = spread + run.stride, packed + count, size - count
    count = run.count if size == run.count * run.length else size // run.length
    if run.length == 8:
        move_each(spread, run.stride, packed, 8, count, unpack)
    elif run.length == 4:
        move_each(spread, run.stride, packed, 4, count, unpack)
    elif run.length == 16:
        move_each(spread, run.stride, packed, 16, count, unpack)
    else:
        move_each(spread, run.stride, packed, run.length, count, unpack)
    if size > count * run.length:
        move_piece(spread + count * run.stride, packed + count * run.length, size - count * run.length, unpack)


cdef inline bint is_datatype(obj) except -1:
    if not isinstance(obj, Handle):
        return False
    return isinstance((<Handle>obj)._state, Layout) or obj._kind == "Datatype"


cdef dict layouts_by_code = {}  # struct and NumPy type codes, filled by define_typecodes
cdef Layout byte_layout


def define_typecodes(dict layouts):
    global byte_layout
    cdef Layout layout
    for layout in set(layouts.values()):
        layout.prepare()
    layouts_by_code.update(layouts)
    byte_layout = layouts["byte"]


cdef Layout layout_of(datatype):
    cdef Layout layout
    if is_datatype(datatype):
        layout = (<Handle>datatype)._state
        if layout is None:
            raise MPIError(errors.ERR_TYPE, "the datatype is null or freed")
        return layout
    if not isinstance(datatype, str):
        raise TypeError(f"expected a datatype or a type code, found {type(datatype).__name__}")
    layout = layouts_by_code.get(datatype)
    if layout is None:
        raise KeyError(f"no MPI datatype has the type code {datatype!r}")
    return layout


cdef Layout layout_of_code(str code):
    layout = layouts_by_code.get(code)
    if layout is None:
        if code[:1] in (">", "!"):
            raise BufferError(f"the buffer's format {code!r} is not in this machine's byte order")
        raise ValueError(f"no MPI datatype matches the format {code!r}: give one, as in [buffer, MPI.BYTE]")
    return layout


cdef inline Py_ssize_t bytes_in(Py_ssize_t count, Py_ssize_t unit) except? -1:
    check_span(<double>count * unit)
    return count * unit
