# The bytes of a pickle that is being written, and its memo of the objects that could come up again.

cdef enum:  # pickle's opcodes
    MARK = 0x28
    EMPTY_TUPLE = 0x29
    STOP = 0x2e
    BINBYTES = 0x42
    BINFLOAT = 0x47
    BININT = 0x4a
    BININT1 = 0x4b
    NONE = 0x4e
    REDUCE = 0x52
    BINUNICODE = 0x58
    EMPTY_LIST = 0x5d
    BUILD = 0x62
    GLOBAL = 0x63
    APPENDS = 0x65
    BINGET = 0x68
    LONG_BINGET = 0x6a
    TUPLE = 0x74
    SETITEMS = 0x75
    EMPTY_DICT = 0x7d
    PROTO = 0x80
    NEWOBJ = 0x81
    TUPLE1 = 0x85
    TUPLE2 = 0x86
    NEWTRUE = 0x88
    NEWFALSE = 0x89
    LONG1 = 0x8a
    SHORT_BINUNICODE = 0x8c
    EMPTY_SET = 0x8f
    ADDITEMS = 0x90
    FROZENSET = 0x91
    STACK_GLOBAL = 0x93
    MEMOIZE = 0x94
    BYTEARRAY8 = 0x96
    NEXT_BUFFER = 0x97

cdef enum:
    SCRATCH_SIZE = 256 * KiB
    SLACK = 2 * KiB  # takes what is written without a check: opcodes, numbers and shapes
    LONGEST_PICKLE = 1024 * MiB  # a longer one is left to pickle, so every length and index fits in four bytes
    FIRST_MEMO_BITS = 10
    UNFINISHED = -1  # in place of a memo's index: the reader has not been told to remember the object

cdef struct Memo:
    PyObject* obj
    uint64_t generation  # it is free unless this is the current pickle's
    int index

cdef struct PickleStream:
    char* start
    char* cursor
    char* limit
    Span block  # once the scratch buffer is too small
    Memo* memos
    int memo_bits, memos_taken, memos_written

cdef char scratch[SCRATCH_SIZE + SLACK]
cdef Memo first_memos[1 << FIRST_MEMO_BITS]
cdef uint64_t memo_generation = 0


cdef inline void open_stream(PickleStream* out) noexcept:
    global memo_generation
    memo_generation += 1
    out[0] = PickleStream(&scratch[0], &scratch[0], &scratch[SCRATCH_SIZE], Span(NULL, 0), &first_memos[0],
                          FIRST_MEMO_BITS, 0, 0)


cdef inline void close_stream(PickleStream* out) noexcept:
    if out.memos != first_memos:
        free(out.memos)
    if out.block.address != NULL:
        return_block(out.block)


cdef inline bint make_space(PickleStream* out, size_t size) noexcept:
    return <Py_ssize_t>size <= out.limit - out.cursor or enlarge_stream(out, size)


cdef bint enlarge_stream(PickleStream* out, size_t size) noexcept:
    cdef size_t used = out.cursor - out.start, needed = used + size
    if needed > LONGEST_PICKLE:
        return False
    cdef Span block = take_block(max(2 * used, needed + needed // 4) + SLACK)
    if block.address == NULL:
        return False
    memcpy(block.address, out.start, used)
    if out.block.address != NULL:
        return_block(out.block)
    out.block, out.start, out.cursor = block, block.address, block.address + used
    out.limit = block.address + block.size - SLACK
    return True


cdef inline void put(PickleStream* out, uint8_t byte) noexcept:
    out.cursor[0] = byte
    out.cursor += 1


cdef inline void put_raw(PickleStream* out, const void* data, size_t size) noexcept:
    memcpy(out.cursor, data, size)
    out.cursor += size


cdef inline bint put_sized(PickleStream* out, uint8_t opcode, int width, const char* data, uint64_t size) noexcept:
    if not make_space(out, size):
        return False
    put(out, opcode)
    put_raw(out, &size, width)
    put_raw(out, data, size)
    return True


cdef inline void put_int(PickleStream* out, int64_t value) noexcept:
    if 0 <= value < 256:
        put(out, BININT1)
        put(out, value)
    elif value == <int32_t>value:
        put(out, BININT)
        put_raw(out, &value, 4)
    else:
        put(out, LONG1)
        put(out, 8)
        put_raw(out, &value, 8)


cdef inline void put_float(PickleStream* out, double value) noexcept:
    cdef uint64_t bits
    memcpy(&bits, &value, 8)
    bits = swap_bytes(bits)
    put(out, BINFLOAT)
    put_raw(out, &bits, 8)


cdef inline void put_letter(PickleStream* out, char letter) noexcept:
    put(out, SHORT_BINUNICODE)
    put(out, 1)
    put(out, letter)


cdef bint put_text(PickleStream* out, str text) except -1:
    cdef Py_ssize_t size
    cdef const char* data
    if not (PyUnicode_IS_ASCII(text) or PyUnicode_KIND(text) == 1 or is_encodable(text)):
        return False
    data = PyUnicode_AsUTF8AndSize(text, &size)
    return put_sized(out, SHORT_BINUNICODE, 1, data, size) if size < 256 else put_sized(out, BINUNICODE, 4, data, size)


cdef bint is_encodable(str text) noexcept:
    """Asking would make an exception."""
    cdef Py_UCS4 letter
    for letter in text:
        if 0xd800 <= <uint32_t>letter <= 0xdfff:
            return False
    return True


cdef inline Memo* find_memo(PickleStream* out, PyObject* obj) noexcept:
    """The object's memo, or the free one where it belongs. It may move when another is taken."""
    cdef size_t index = (<uintptr_t>obj * 0x9e3779b97f4a7c15ULL) >> (64 - out.memo_bits)
    while out.memos[index].generation == memo_generation and out.memos[index].obj != obj:
        index = (index + 1) & ((<size_t>1 << out.memo_bits) - 1)
    return &out.memos[index]


cdef inline bint take_memo(PickleStream* out, Memo* memo, PyObject* obj) noexcept:
    memo[0] = Memo(obj, memo_generation, UNFINISHED)
    out.memos_taken += 1
    return out.memos_taken >> (out.memo_bits - 1) == 0 or enlarge_memos(out)


cdef bint enlarge_memos(PickleStream* out) noexcept:
    cdef Memo* old = out.memos
    cdef size_t index, count = <size_t>1 << out.memo_bits
    cdef Memo* larger = <Memo*>calloc(4 * count, sizeof(Memo))
    if larger == NULL:
        return False
    out.memos, out.memo_bits = larger, out.memo_bits + 2
    for index in range(count):
        if old[index].generation == memo_generation:
            find_memo(out, old[index].obj)[0] = old[index]
    if old != first_memos:
        free(old)
    return True


cdef inline void remember(PickleStream* out, PyObject* obj) noexcept:
    """The reader has just made `obj`. NULL stands for an object that has taken no memo."""
    if obj != NULL:
        find_memo(out, obj).index = out.memos_written
        out.memos_written += 1
        put(out, MEMOIZE)


cdef inline void put_reference(PickleStream* out, int index) noexcept:
    if index < 256:
        put(out, BINGET)
        put(out, index)
    else:
        put(out, LONG_BINGET)
        put_raw(out, &index, 4)
