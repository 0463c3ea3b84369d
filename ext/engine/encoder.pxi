# A pickler for small built-in objects and plain arrays. It writes ordinary pickles, which any
# unpickler reads, but skips the set-up that dominates pickle's time. It runs no Python code.

cdef enum:
    MARK = 0x28
    STOP = 0x2e
    BININT = 0x4a
    BININT1 = 0x4b
    NONE = 0x4e
    BINFLOAT = 0x47
    REDUCE = 0x52
    BINUNICODE = 0x58
    BINBYTES = 0x42
    GLOBAL = 0x63
    APPENDS = 0x65
    BINGET = 0x68
    BINPUT = 0x71
    TUPLE = 0x74
    SETITEMS = 0x75
    EMPTY_LIST = 0x5d
    EMPTY_DICT = 0x7d
    PROTO = 0x80
    TUPLE1 = 0x85
    NEWTRUE = 0x88
    NEWFALSE = 0x89
    LONG1 = 0x8a
    SHORT_BINUNICODE = 0x8c
    BYTEARRAY8 = 0x96
    NEXT_BUFFER = 0x97

    MOST_ITEMS = 1024  # past this pickle is as fast, and giving up late would waste more
    MOST_DEPTH = 12
    MOST_MEMOS = 255
    MEMO_SLOTS = 512
    MOST_DIMENSIONS = 64
    SEPARATE_FROM = 48 * KiB  # an array this large travels as a part of its own, uncopied
    MOST_SEPARATE = 4096
    SCRATCH_SIZE = 64 * KiB

cdef bytes ARRAY_CLASS = b"cnumpy\nndarray\n("
cdef bytes FLOAT64_CLASS = b"cnumpy\nfloat64\n"
cdef bytes INT64_CLASS = b"cnumpy\nint64\n"

cdef struct Memo:
    PyObject* obj
    uint64_t generation
    int index  # -1 while a tuple is still being written

cdef struct Encoder:
    char* cursor
    int items
    int memos
    int arrays

cdef char scratch[SCRATCH_SIZE + KiB]  # the slack takes what is written without a check: opcodes and shapes
cdef Memo memo_table[MEMO_SLOTS]
cdef uint64_t memo_generation = 0
cdef PyObject* separate_arrays[MOST_ITEMS]


cdef inline void put(Encoder* out, uint8_t byte) noexcept:
    out.cursor[0] = byte
    out.cursor += 1


cdef inline void put_raw(Encoder* out, const void* data, size_t size) noexcept:
    memcpy(out.cursor, data, size)
    out.cursor += size


cdef inline bint put_sized(Encoder* out, uint8_t opcode, int width, const char* data, uint64_t size) noexcept:
    if <size_t>(out.cursor - scratch) + size > SCRATCH_SIZE:
        return False
    put(out, opcode)
    put_raw(out, &size, width)
    put_raw(out, data, size)
    return True


cdef inline void put_int(Encoder* out, int64_t value) noexcept:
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


cdef inline void put_float(Encoder* out, double value) noexcept:
    cdef uint64_t bits
    memcpy(&bits, &value, 8)
    bits = swap_bytes(bits)
    put(out, BINFLOAT)
    put_raw(out, &bits, 8)


cdef inline void put_letter(Encoder* out, char letter) noexcept:
    put(out, SHORT_BINUNICODE)
    put(out, 1)
    put(out, letter)


cdef bint put_array(Encoder* out, obj) noexcept:
    """ndarray(shape, code, data, 0, None, order)"""
    cdef size_t count
    cdef PlainType* plain = plain_array(obj, &count)
    cdef ArrayFields* array = <ArrayFields*><void*>obj
    cdef int axis
    if plain == NULL or array.ndim > MOST_DIMENSIONS:
        return False
    put_raw(out, PyBytes_AS_STRING(ARRAY_CLASS), len(ARRAY_CLASS))
    put(out, MARK)
    for axis in range(array.ndim):
        put_int(out, array.shape[axis])
    put(out, TUPLE)
    put_letter(out, plain.code)
    if count * plain.itemsize >= SEPARATE_FROM:
        put(out, NEXT_BUFFER)
        separate_arrays[out.arrays] = <PyObject*>obj
        out.arrays += 1
    elif not put_sized(out, BYTEARRAY8, 8, array.data, count * plain.itemsize):
        return False
    put_int(out, 0)
    put(out, NONE)
    put_letter(out, b"C" if array.flags & C_ORDER else b"F")
    put(out, TUPLE)
    put(out, REDUCE)
    return True


cdef inline Memo* find_memo(PyObject* obj) noexcept:
    cdef size_t slot = (<uintptr_t>obj * 0x9e3779b97f4a7c15ULL) >> 55
    while memo_table[slot].generation == memo_generation and memo_table[slot].obj != obj:
        slot = (slot + 1) % MEMO_SLOTS
    return &memo_table[slot]


cdef inline void remember(Encoder* out, Memo* memo, int index) noexcept:
    if memo != NULL:
        memo.index = index
        put(out, BINPUT)
        put(out, index)


cdef bint put_items(Encoder* out, sequence, Py_ssize_t count, int depth, uint8_t closing) except -1:
    cdef Py_ssize_t i
    if count > MOST_ITEMS:
        return False
    put(out, MARK)
    for i in range(count):
        if not put_object(out, items_of(sequence)[i], depth + 1):
            return False
    put(out, closing)
    return True


cdef bint put_object(Encoder* out, PyObject* pointer, int depth) except -1:
    """False if the object is not one of the simple kinds."""
    cdef bint shared = depth == 0 or references(pointer) > 1  # with one reference it cannot come up again
    cdef Memo* memo = NULL
    cdef int index = 0, overflow
    cdef Py_ssize_t size, position = 0
    cdef PyObject* key
    cdef PyObject* value
    cdef const char* text
    obj = <object>pointer
    kind = type(obj)
    out.items += 1
    if out.items > MOST_ITEMS or depth > MOST_DEPTH or out.cursor - scratch > SCRATCH_SIZE:
        return False
    if kind is float:
        put_float(out, PyFloat_AS_DOUBLE(obj))
        return True
    if kind is int:
        put_int(out, PyLong_AsLongLongAndOverflow(obj, &overflow))
        return not overflow
    if obj is None or kind is bool:
        put(out, NONE if obj is None else NEWTRUE if obj is True else NEWFALSE)
        return True

    if shared and (depth or kind is list or kind is dict or kind is tuple):
        memo = find_memo(pointer)
        if memo.generation == memo_generation:
            put(out, BINGET)
            put(out, memo.index)
            return memo.index >= 0
        if out.memos == MOST_MEMOS:
            return False
        memo[0] = Memo(pointer, memo_generation, -1)
        index = out.memos
        out.memos += 1

    if kind is list:
        put(out, EMPTY_LIST)
        remember(out, memo, index)
        return put_items(out, obj, len(<list>obj), depth, APPENDS)
    if kind is dict:
        if len(<dict>obj) > MOST_ITEMS // 2:
            return False
        put(out, EMPTY_DICT)
        remember(out, memo, index)
        put(out, MARK)
        while PyDict_Next(obj, &position, &key, &value):
            if not put_object(out, key, depth + 1) or not put_object(out, value, depth + 1):
                return False
        put(out, SETITEMS)
        return True

    if kind is str:
        if len(<str>obj) > SCRATCH_SIZE or not PyUnicode_IS_ASCII(obj):
            return False
        text = PyUnicode_AsUTF8AndSize(obj, &size)
        if not (put_sized(out, SHORT_BINUNICODE, 1, text, size) if size < 256 else
                put_sized(out, BINUNICODE, 4, text, size)):
            return False
    elif kind is tuple:
        if not put_items(out, obj, len(<tuple>obj), depth, TUPLE):
            return False
    elif kind is ndarray:
        if not put_array(out, obj):
            return False
    elif kind is bytes:
        if not put_sized(out, BINBYTES, 4, PyBytes_AS_STRING(obj), len(<bytes>obj)):
            return False
    elif kind is float64:
        put_raw(out, PyBytes_AS_STRING(FLOAT64_CLASS), len(FLOAT64_CLASS))
        put_float(out, PyFloat_AS_DOUBLE(obj))
        put(out, TUPLE1)
        put(out, REDUCE)
    elif kind is int64:
        put_raw(out, PyBytes_AS_STRING(INT64_CLASS), len(INT64_CLASS))
        put_int(out, obj.__index__())
        put(out, TUPLE1)
        put(out, REDUCE)
    else:
        return False
    remember(out, memo, index)
    return True


cdef bint encode_simple(obj, Encoder* out) except -1:
    """Pickle `obj` into `scratch`, leaving its large arrays in `separate_arrays`."""
    global memo_generation
    memo_generation += 1
    out[0] = Encoder(&scratch[0], 0, 0, 0)
    put(out, PROTO)
    put(out, 5)
    if not put_object(out, <PyObject*>obj, 0):
        return False
    put(out, STOP)
    return True
