# A pickler for built-in objects and plain arrays. It writes ordinary pickles, which any
# unpickler reads, but skips the set-up that dominates pickle's time. It runs no Python code.

import copyreg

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
    TUPLE2 = 0x86
    NEWTRUE = 0x88
    NEWFALSE = 0x89
    LONG1 = 0x8a
    SHORT_BINUNICODE = 0x8c
    BYTEARRAY8 = 0x96
    NEXT_BUFFER = 0x97

    BATCH = 256  # items that the reader has on its stack for one container
    MOST_DEPTH = 12
    MOST_MEMOS = 255
    MEMO_SLOTS = 512
    MOST_DIMENSIONS = 64
    SEPARATE_FROM = 48 * KiB  # an array this large travels as a part of its own, uncopied
    MOST_SEPARATE = 4096
    SCRATCH_SIZE = 512 * KiB  # giving up any later would waste too much

cdef bytes ARRAY_CLASS = b"cnumpy\nndarray\n("
cdef list SCALAR_CLASSES = [b"cbuiltins\ncomplex\n"] + [f"cnumpy\n{name}\n".encode() for name in NUMPY_SCALARS]

cdef enum:  # places in that list, and in scalar_kinds
    COMPLEX, FLOAT64, INT64, FLOAT32, INT32, NUMPY_BOOL, COMPLEX128

cdef struct Memo:
    PyObject* obj
    uint64_t generation
    int index  # -1 while a tuple is still being written

cdef struct Encoder:
    char* cursor
    bint memoizes  # most objects have nothing in them twice, so the first attempt does not
    bint repeats
    int memos
    int arrays

cdef dict reducers = copyreg.dispatch_table
cdef object COMPLEX_REDUCER = getattr(copyreg, "pickle_complex", None)  # Python registers this one itself

cdef char scratch[SCRATCH_SIZE + 2 * KiB]  # the slack takes what is written without a check: opcodes and shapes
cdef Memo memo_table[MEMO_SLOTS]
cdef uint64_t memo_generation = 0
cdef PyObject* separate_arrays[MOST_SEPARATE]


cdef inline bint has_reducer(kind) except -1:
    """Whether the program has told copyreg how to pickle this type."""
    return reducers.get(kind) is not (COMPLEX_REDUCER if kind is complex else None)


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
    cdef ArrayFields* array = <ArrayFields*><void*>obj
    cdef PlainType* plain = plain_type_of(array, &count)
    cdef int axis
    if plain == NULL or array.ndim > MOST_DIMENSIONS or out.arrays == MOST_SEPARATE:
        return False
    for axis in range(1, 0 if array.ndim < 3 or array.flags & (C_ORDER | FORTRAN_ORDER) else array.ndim):
        if array.strides[axis - 1] < array.strides[axis]:  # NumPy may keep such an order of the axes
            return False
    cdef uint64_t size = count * plain.itemsize
    put_raw(out, PyBytes_AS_STRING(ARRAY_CLASS), len(ARRAY_CLASS))
    put(out, MARK)
    for axis in range(array.ndim):
        put_int(out, array.shape[axis])
    put(out, TUPLE)
    put_letter(out, plain.code)
    if size >= SEPARATE_FROM:
        put(out, NEXT_BUFFER)
        separate_arrays[out.arrays] = <PyObject*>obj
        out.arrays += 1
    elif <size_t>(out.cursor - scratch) + size > SCRATCH_SIZE:
        return False
    elif array.flags & (C_ORDER | FORTRAN_ORDER):
        put_sized(out, BYTEARRAY8, 8, array.data, size)
    else:
        put(out, BYTEARRAY8)
        put_raw(out, &size, 8)
        out.cursor = pack_strided(out.cursor, array.data, array, 0, plain.itemsize)
    put_int(out, 0)
    put(out, NONE)
    put_letter(out, b"F" if array.flags & (C_ORDER | FORTRAN_ORDER) == FORTRAN_ORDER else b"C")
    put(out, TUPLE)
    put(out, REDUCE)
    return True


cdef inline Memo* find_memo(PyObject* obj) noexcept:
    cdef size_t index = (<uintptr_t>obj * 0x9e3779b97f4a7c15ULL) >> 55
    while memo_table[index].generation == memo_generation and memo_table[index].obj != obj:
        index = (index + 1) % MEMO_SLOTS
    return &memo_table[index]


cdef inline void remember(Encoder* out, Memo* memo, int index) noexcept:
    if memo != NULL and out.memoizes:
        memo.index = index
        put(out, BINPUT)
        put(out, index)


cdef bint put_scalar(Encoder* out, obj) except -1:
    """kind(number) or kind(real, imaginary)"""
    cdef Py_ssize_t place = 0
    while scalar_kinds[place] is not type(obj):
        place += 1
        if place == len(scalar_kinds):
            return False
    if has_reducer(type(obj)):
        return False
    put_raw(out, PyBytes_AS_STRING(SCALAR_CLASSES[place]), len(<bytes>SCALAR_CLASSES[place]))
    if place == COMPLEX or place == COMPLEX128:
        put_float(out, PyComplex_RealAsDouble(obj))
        put_float(out, PyComplex_ImagAsDouble(obj))
    elif place == FLOAT64 or place == FLOAT32:
        if place == FLOAT32 and isnan(obj):  # widening may change its bits
            return False
        put_float(out, obj)
    else:
        put_int(out, bool(obj) if place == NUMPY_BOOL else obj.__index__())
    put(out, TUPLE2 if place == COMPLEX or place == COMPLEX128 else TUPLE1)
    put(out, REDUCE)
    return True


cdef bint put_text(Encoder* out, str text) except -1:
    cdef Py_ssize_t size
    cdef const char* data
    if len(text) > SCRATCH_SIZE or not (PyUnicode_IS_ASCII(text) or PyUnicode_KIND(text) == 1 or is_encodable(text)):
        return False
    data = PyUnicode_AsUTF8AndSize(text, &size)
    return put_sized(out, SHORT_BINUNICODE, 1, data, size) if size < 256 else put_sized(out, BINUNICODE, 4, data, size)


cdef bint is_encodable(str text) noexcept:
    """Asking would make an exception, and so could run a finalizer."""
    cdef Py_UCS4 letter
    for letter in text:
        if 0xd800 <= <uint32_t>letter <= 0xdfff:
            return False
    return True


cdef inline bint put_item(Encoder* out, PyObject* item, Py_ssize_t number, int depth, uint8_t closing) except -1:
    """One of the items between a MARK and the `closing` that adds them to their container."""
    if number and number % BATCH == 0:
        put(out, closing)
        put(out, MARK)
    return put_object(out, item, depth + 1)


cdef bint put_items(Encoder* out, container, int depth, uint8_t closing) except -1:
    cdef Py_ssize_t i = 0, position = 0, count = len(container)
    cdef PyObject* key
    cdef PyObject* value
    if count > (BATCH if closing == TUPLE else SCRATCH_SIZE // 12):
        return False
    put(out, MARK)
    if closing == SETITEMS:
        while PyDict_Next(container, &position, &key, &value):
            if not put_item(out, key, i, depth, closing) or not put_item(out, value, i + 1, depth, closing):
                return False
            i += 2
    else:
        for i in range(count):
            if not put_item(out, items_of(container)[i], i, depth, closing):
                return False
    put(out, closing)
    return True


cdef inline bint put_object(Encoder* out, PyObject* pointer, int depth) except -1:
    """False if the object is not one of the simple kinds."""
    cdef int overflow
    if depth > MOST_DEPTH or out.cursor - scratch > SCRATCH_SIZE:
        return False
    if PyFloat_CheckExact(<object>pointer):
        put_float(out, PyFloat_AS_DOUBLE(<object>pointer))
        return True
    if PyLong_CheckExact(<object>pointer):
        put_int(out, PyLong_AsLongLongAndOverflow(<object>pointer, &overflow))
        return not overflow
    return put_other(out, pointer, depth)


cdef bint put_other(Encoder* out, PyObject* pointer, int depth) except -1:
    cdef bint shared = depth == 0 or references(pointer) > 1  # with one reference it cannot come up again
    cdef Memo* memo = NULL
    cdef int index = 0
    cdef bint simple
    obj = <object>pointer
    kind = type(obj)
    if obj is None or kind is bool:
        put(out, NONE if obj is None else NEWTRUE if obj is True else NEWFALSE)
        return True

    if shared and (depth or kind is list or kind is dict or kind is tuple):
        memo = find_memo(pointer)
        if memo.generation == memo_generation:
            out.repeats = True
            put(out, BINGET)
            put(out, memo.index)
            return memo.index >= 0
        if out.memos == MOST_MEMOS:
            return False
        memo[0] = Memo(pointer, memo_generation, -1)
        index = out.memos
        out.memos += 1

    if kind is list or kind is dict:
        put(out, EMPTY_LIST if kind is list else EMPTY_DICT)
        remember(out, memo, index)
        return put_items(out, obj, depth, APPENDS if kind is list else SETITEMS)
    if kind is str:
        simple = put_text(out, <str>obj)
    elif kind is tuple:
        simple = put_items(out, obj, depth, TUPLE)
    elif kind is ndarray:
        simple = not has_reducer(kind) and put_array(out, obj)
    elif kind is bytes:
        simple = put_sized(out, BINBYTES, 4, PyBytes_AS_STRING(obj), len(<bytes>obj))
    elif kind is bytearray:
        simple = put_sized(out, BYTEARRAY8, 8, <char*><bytearray>obj, len(<bytearray>obj))
    else:
        simple = put_scalar(out, obj)
    remember(out, memo, index)
    return simple


cdef bint encode_simple(obj, Encoder* out, bint memoizes=False) except -1:
    """Pickle `obj` into `scratch`, leaving its large arrays in `separate_arrays`."""
    global memo_generation
    memo_generation += 1
    out[0] = Encoder(&scratch[0], memoizes, False, 0, 0)
    put(out, PROTO)
    put(out, 5)
    if not put_object(out, <PyObject*>obj, 0):
        return out.repeats and not memoizes and encode_simple(obj, out, True)
    put(out, STOP)
    return True
