# mpi4py's ways to name a buffer: `array`, `[array, count]`, `[array, (counts, displacements), type]`, ...

cdef enum:
    # A copy between two datatypes with gaps packs straight into a long piece, and otherwise through the first cache.
    LONG_PIECE = KiB
    BOUNCE = 16 * KiB

cdef enum Use:  # of items with gaps
    PACKED_WHOLE, PACKED_AS_SENT, UNPACKED_AS_RECEIVED, DIVIDED


@cython.no_gc
@cython.final
@cython.internal
cdef class Buffer(Data):
    """Items in a user's memory. Where they are not dense, `address` is a packed copy."""

    cdef Layout layout
    cdef char* items
    cdef Use use
    cdef Py_buffer view

    def __dealloc__(self):
        self.owner = None  # here a pending exception is set aside, which a DLPack deleter needs
        if self.view.obj is not None and <void*>self.view.obj != NULL:
            PyBuffer_Release(&self.view)

    cdef void filled(self, size_t size) noexcept:
        if self.address != self.items:
            self.absorb(self.address + self.absorbed, size - self.absorbed)
            self.absorbed = 0

    cdef void absorb(self, const char* source, size_t size) noexcept:
        self.layout.transfer(self.items, <char*>source, self.absorbed, size, True)
        self.absorbed += size

    cdef void produce(self, char* place, size_t offset, size_t size) noexcept:
        self.layout.transfer(self.items, place, offset, size, False)

    cdef inline void pack(self) noexcept:
        if self.address != self.items:
            self.produce(self.address, 0, self.size)

    cdef void renew(self) noexcept:
        if self.use == PACKED_WHOLE:
            self.pack()
        elif self.use != DIVIDED:
            self.for_one_message(self.use == UNPACKED_AS_RECEIVED)

    cdef int assign(self, Data source) except -1:
        cdef size_t count, size = min(source.size, self.size)
        cdef Span piece
        if not self.absorbs:
            return Data.assign(self, source)
        if not source.unwritten:
            self.absorb(source.address, size)
        while self.absorbed < size:
            piece = self.layout.piece_at(self.items, self.absorbed)
            count = min(size - self.absorbed, piece.size if piece.size >= LONG_PIECE else <size_t>BOUNCE)
            source.produce(piece.address if piece.size >= LONG_PIECE else self.address, self.absorbed, count)
            if piece.size >= LONG_PIECE:
                self.absorbed += count
            else:
                self.absorb(self.address, count)
        return 0

    @cython.cdivision(True)
    cdef Buffer part(self, size_t start, size_t size):
        """The whole items with gaps that have these bytes of the packed form."""
        cdef Buffer part = Buffer.__new__(Buffer)
        part.owner, part.layout, part.address, part.size = self, self.layout, self.address + start, size
        part.items = self.items + <Py_ssize_t>start // self.layout.size * self.layout.extent
        self.use = DIVIDED
        return part

    cdef inline Buffer for_one_message(self, bint incoming):
        """Nothing else needs the packed copy, so a transport may pack and unpack in its own memory."""
        if self.address != self.items:
            self.unwritten, self.absorbs, self.absorbed = not incoming, incoming, 0
            self.use = UNPACKED_AS_RECEIVED if incoming else PACKED_AS_SENT
        return self

    cdef int expose(self, obj, bint writable, bint typed) except -1:
        """Take all of `obj`'s memory; if `typed`, find its layout too."""
        cdef size_t count
        cdef PlainType* plain = plain_array(obj, &count)
        cdef ArrayFields* array = <ArrayFields*><void*>obj
        if plain != NULL and (array.flags & WRITEABLE or not writable):
            self.owner = obj
            self.address = array.data
            self.size = count * plain.itemsize
            self.layout = <Layout>plain.layout
        elif obj is None or obj is bottom:
            self.layout = byte_layout
        elif PyObject_CheckBuffer(obj):
            if ndarray is None and type(obj).__name__ == "ndarray":
                find_numpy()
            PyObject_GetBuffer(obj, &self.view, PyBUF_ANY_CONTIGUOUS | (PyBUF_FORMAT if typed else 0)
                               | (PyBUF_WRITABLE if writable else 0))
            self.address = <char*>self.view.buf
            self.size = self.view.len
            if typed:
                self.layout = layout_of_format(self.view.format, self.view.itemsize)
        elif hasattr(obj, "__dlpack__") or hasattr(obj, "__cuda_array_interface__"):
            code = (view_tensor if hasattr(obj, "__dlpack__") else view_cuda_array)(self, obj, writable)
            if typed:
                self.layout = layout_of_code(code)
        else:
            raise TypeError(f"expected a buffer such as a NumPy array, found {type(obj).__name__}; "
                            "the lower-case methods send any Python object")
        self.items = self.address
        return 0

    cdef int select(self, Py_ssize_t count, Py_ssize_t offset, Data memory) except -1:
        """Narrow to `count` items that start `offset` bytes into `memory`."""
        cdef Layout layout = self.layout
        cdef Span reach
        if count < 0:
            raise MPIError(errors.ERR_COUNT, f"the count is {count}")
        if not layout.prepared:
            layout.prepare()
        if count and layout.size:
            if memory.address == NULL:
                if layout.true_lb + offset < 4096:  # BOTTOM goes with absolute addresses
                    raise ValueError(f"{count} items were asked of an empty buffer")
            else:
                reach = layout.reach(memory.address + offset, count)
                if count > (<Py_ssize_t>1 << 62) // max(layout.size, layout.extent, -layout.extent) or (
                    (reach.address < memory.address or reach.address + reach.size > memory.address + memory.size)
                    and leaves_memory(memory, reach)
                ):
                    raise ValueError(f"{count} items of {layout.extent} bytes from byte {offset} "
                                     f"do not fit in a buffer of {memory.size} bytes")
        self.items = self.address = memory.address + offset
        self.size = count * layout.size
        if layout.dense:
            return 0
        if layout.is_one_piece(count):  # such as a subarray of whole rows
            self.items = self.address = self.items + layout.table[0].offset
        else:
            self.allocate(self.size)
        return 0

    cdef Py_ssize_t offset_of(self, Py_ssize_t displacement) except -1:
        cdef Py_ssize_t offset = bytes_in(displacement, self.layout.extent)
        if displacement and (displacement < 0 or not 0 < offset <= <Py_ssize_t>self.size):
            raise ValueError(f"a displacement of {displacement} items of {self.layout.extent} bytes "
                             f"lies outside the buffer of {self.size} bytes")
        return offset

    @cython.cdivision(True)
    cdef Py_ssize_t items_from(self, Py_ssize_t offset, Py_ssize_t blocks) except -1:
        """The count per block, where the user gave none."""
        cdef Py_ssize_t size = <Py_ssize_t>self.size - offset, extent = self.layout.extent
        if size == 0:
            return 0
        if extent <= 0 or size % extent:
            raise ValueError(f"cannot infer a count: {size} bytes are not a multiple of the datatype's {extent}")
        if blocks > 1 and size // extent % blocks:
            raise ValueError(f"cannot infer a count: {size // extent} items do not divide among {blocks} ranks")
        return size // extent // blocks


cdef Layout layout_of_format(const char* format, Py_ssize_t itemsize):
    if format == NULL or (format[0] == b"B" and format[1] == 0):
        return layouts_by_code["B"]
    cdef Layout layout = layout_of_code(format.decode())
    if layout.extent != itemsize and layout.size != 1:  # '<l' is 4 bytes to struct and 8 to ctypes
        return layout_of_code(f"{'u' if format.decode().isupper() else 'i'}{itemsize}")
    return layout


cdef inline bint is_type_name(obj) except -1:
    return is_datatype(obj) or isinstance(obj, str)


cdef Buffer open_spec(spec, bint writable, bint vector, PyObject** counts, PyObject** displacements):
    """Split a spec. The Buffer spans all of its memory, and the two results are borrowed from `spec`."""
    cdef Buffer whole = Buffer.__new__(Buffer)
    cdef PyObject** fields
    cdef Py_ssize_t size
    counts[0] = displacements[0] = <PyObject*>None
    if not isinstance(spec, (list, tuple)):
        whole.expose(spec, writable, True)
        return whole
    size = len(spec)
    fields = items_of(spec)
    if not 1 <= size <= 4:
        raise ValueError(f"a buffer specification has 1 to 4 items, found {size}")
    datatype = None
    if size > 2 or (size == 2 and is_type_name(<object>fields[1])):
        size -= 1
        datatype = <object>fields[size]
    if size == 3:
        counts[0], displacements[0] = fields[1], fields[2]
    elif size == 2:
        amount = <object>fields[1]
        counts[0] = fields[1]
        if isinstance(amount, tuple) or (isinstance(amount, list) and not vector):
            if len(amount) == 2:
                counts[0], displacements[0] = items_of(amount)[0], items_of(amount)[1]
            elif not vector:
                raise ValueError(f"expected a count or (count, displacement), found {amount!r}")
    whole.expose(<object>fields[0], writable, datatype is None)
    if datatype is None:
        return whole
    if is_datatype(datatype) and (<Handle>datatype)._state is None and (
        (counts[0] == <PyObject*>None and whole.size) or (not vector and <object>displacements[0])
    ):
        raise ValueError("a datatype that is null or freed has no extent to count or displace by")
    whole.layout = layout_of(datatype)
    return whole


cdef inline Buffer parse_buffer(spec, bint writable, Py_ssize_t blocks=1):
    """The buffer of a message, or of `blocks` equal ones. A buffer to send is packed."""
    cdef Buffer data = locate_items(spec, writable, blocks)
    if not writable:
        data.pack()
    return data


cdef inline Buffer parse_message(spec, bint incoming):
    return locate_items(spec, incoming, 1).for_one_message(incoming)


cdef Buffer locate_items(spec, bint writable, Py_ssize_t blocks):
    cdef PyObject* count
    cdef PyObject* displacement
    cdef Buffer data = open_spec(spec, writable, False, &count, &displacement)
    cdef Py_ssize_t offset = 0, items
    if count == displacement == <PyObject*>None and data.layout.dense and blocks == 1 and (
        data.layout.size and data.size & (data.layout.size - 1) == 0 == data.layout.size & (data.layout.size - 1)
    ):
        note_bytes(data.size, writable)
        return data  # a whole number of dense items: spare the division
    if displacement != <PyObject*>None:
        offset = data.offset_of(as_index(<object>displacement))
    items = data.items_from(offset, blocks) if count == <PyObject*>None else as_index(<object>count)
    if items < 0:
        raise ValueError(f"the count is {items}")
    data.select(items * blocks, offset, data)
    note_bytes(data.size, writable)
    return data


cdef Buffer block_of(Buffer whole, Layout layout, Py_ssize_t count, Py_ssize_t offset, bint writable):
    cdef Buffer block = Buffer.__new__(Buffer)
    block.owner = whole
    block.layout = layout
    block.select(count, offset, whole)
    note_bytes(block.size, writable)
    return block


cdef list per_rank(values, Py_ssize_t blocks, str what):
    cdef list result = values.tolist() if type(values) is ndarray else list(values)
    if len(result) != blocks:
        raise ValueError(f"expected {blocks} {what}, one per rank, found {len(result)}")
    return result


cdef inline bint is_number(obj) except -1:
    return PyIndex_Check(obj) and not getattr(obj, "ndim", 0)


cdef inline object whole_number(number):
    """Programs for older versions of mpi4py give counts as the floats of np.zeros(size)."""
    whole = PyNumber_Index(number) if type(number) is ndarray else integer(number)
    if whole is not number and whole != number:
        raise TypeError(f"expected a whole number as a count or displacement, found {number}")
    return whole


cdef list parse_blocks(spec, bint writable, Py_ssize_t blocks):
    """One Buffer per rank, not yet packed, from the spec of a v-form collective."""
    cdef PyObject* given_counts
    cdef PyObject* given_displacements
    cdef Buffer whole = open_spec(spec, writable, True, &given_counts, &given_displacements)
    cdef Py_ssize_t i, items, count, position = 0, extent = whole.layout.extent
    cdef list result = []
    counts, displacements = <object>given_counts, <object>given_displacements
    if counts is None:
        items = whole.items_from(0, 1)
        counts = [items // blocks + (i < items % blocks) for i in range(blocks)]
    counts = [counts] * blocks if is_number(counts) else per_rank(counts, blocks, "counts")
    if is_number(displacements):
        displacements = [displacements * i for i in range(blocks)]
    elif displacements is not None:
        displacements = per_rank(displacements, blocks, "displacements")
    for i in range(blocks):
        count = whole_number(counts[i])
        if displacements is not None:
            position = whole_number(displacements[i])
        result.append(block_of(whole, whole.layout, count, bytes_in(position, extent), writable))
        position += count
    return result


cdef list parse_typed_blocks(spec, bint writable, Py_ssize_t blocks):
    """One Buffer per rank, from the spec of Alltoallw: displacements are bytes, and each has its type."""
    if not isinstance(spec, (list, tuple)):
        raise TypeError(f"expected [buffer, counts, displacements, datatypes], found {type(spec).__name__}")
    if not 2 <= len(spec) <= 4:
        raise ValueError(f"this buffer specification has 2 to 4 items, found {len(spec)}")
    counts, displacements = (None, None) if len(spec) == 2 else spec[1] if len(spec) == 3 else spec[1:3]
    if counts is None and displacements is None:
        counts, displacements = [1] * blocks, [0] * blocks
    elif counts is None or displacements is None:
        raise ValueError("expected both counts and displacements, or neither")
    cdef Buffer whole = Buffer.__new__(Buffer)
    whole.expose(spec[0], writable, False)
    return [
        block_of(whole, layout_of(datatype), count, offset, writable)
        for count, offset, datatype in zip(per_rank(counts, blocks, "counts"),
                                           per_rank(displacements, blocks, "displacements"),
                                           per_rank(spec[len(spec) - 1], blocks, "datatypes"))
    ]


cdef Data raw_memory(obj, bint writable):
    cdef Buffer data = Buffer.__new__(Buffer)
    data.expose(obj, writable, False)
    return data
