# Datatypes as the engine sees them: where an item's bytes lie, and how to pack them.

cdef struct Run:
    Py_ssize_t offset
    Py_ssize_t length
    Py_ssize_t count
    Py_ssize_t stride


cdef class Layout:
    """The memory layout of one item of a datatype. A subclass gives `runs()`."""

    cdef public Py_ssize_t size, extent, true_lb, true_extent
    cdef public int element  # what reductions take the packed bytes for; 0 if they are mixed
    cdef public bint committed
    cdef bint prepared
    cdef bint dense  # items are one unbroken stretch from the buffer's start
    cdef Run* table
    cdef Py_ssize_t table_size

    def __dealloc__(self):
        free(self.table)

    cdef int prepare(self) except -1:
        cdef Py_ssize_t i
        if not self.committed:
            raise MPIError(errors.ERR_TYPE, "call Commit() on a derived datatype before using it")
        runs = self.runs()
        if self.prepared:  # by another thread
            return 0
        self.table = <Run*>calloc(len(runs) + 1, sizeof(Run))
        if self.table == NULL:
            raise MemoryError
        self.table_size = len(runs)
        for i in range(self.table_size):
            self.table[i].offset, self.table[i].length, self.table[i].count, self.table[i].stride = runs[i]
        self.dense = self.size == 0 or (
            self.table_size == 1 and self.table[0].offset == 0 and self.table[0].length == self.size == self.extent
        )
        self.prepared = True
        return 0

    @cython.cdivision(True)
    cdef void transfer(self, char* items, char* packed, Py_ssize_t size, bint unpack) noexcept:
        """Copy `size` bytes between their packed form and the items at `items`."""
        cdef Py_ssize_t i, whole
        cdef Run run
        if self.dense:
            move_pieces(items, 0, packed, size, 1, unpack)
            return
        if self.table_size == 1 and self.table[0].count == 1:
            whole = size // self.size
            move_pieces(items + self.table[0].offset, self.extent, packed, self.size, whole, unpack)
            items += whole * self.extent
            packed += whole * self.size
            size -= whole * self.size
        while size > 0:
            for i in range(self.table_size):
                run = self.table[i]
                whole = run.count if run.count * run.length <= size else size // run.length
                move_pieces(items + run.offset, run.stride, packed, run.length, whole, unpack)
                packed += whole * run.length
                size -= whole * run.length
                if whole < run.count:
                    move_pieces(items + run.offset + whole * run.stride, 0, packed, size, 1, unpack)
                    return
            items += self.extent


cdef inline void move_each(char* spread, Py_ssize_t stride, char* packed, size_t length, Py_ssize_t count,
                           bint unpack) noexcept nogil:
    cdef Py_ssize_t i
    if unpack:
        for i in range(count):
            memcpy(spread + i * stride, packed + i * length, length)
    else:
        for i in range(count):
            memcpy(packed + i * length, spread + i * stride, length)


cdef void move_pieces(char* spread, Py_ssize_t stride, char* packed, size_t length, Py_ssize_t count,
                      bint unpack) noexcept nogil:
    # A constant length turns the call to memcpy into one move.
    if length == 8:
        move_each(spread, stride, packed, 8, count, unpack)
    elif length == 4:
        move_each(spread, stride, packed, 4, count, unpack)
    elif length == 16:
        move_each(spread, stride, packed, 16, count, unpack)
    elif length:
        move_each(spread, stride, packed, length, count, unpack)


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
    return layout_of_code(datatype)


cdef Layout layout_of_code(str code):
    layout = layouts_by_code.get(code)
    if layout is None:
        if code[:1] in (">", "!"):
            raise BufferError(f"the buffer's format {code!r} is not in this machine's byte order")
        raise ValueError(f"no MPI datatype matches the format {code!r}: give one, as in [buffer, MPI.BYTE]")
    return layout
