# The reader for what encoder.pxi writes. It gives up on anything else, and pickle takes over.

cdef enum:
    STACK_SIZE = (BATCH + 1) * (MOST_DEPTH + 1)
    REMEMBERED_KEYS = 512
    LONGEST_KEY = 32

cdef struct Decoder:
    const uint8_t* cursor
    const uint8_t* end
    int top
    int marks
    int memos
    int buffers_used
    PyObject* stack[STACK_SIZE]
    PyObject* memo[MOST_MEMOS + 1]
    int mark[MOST_DEPTH + 2]

cdef object UNREAD = object()
cdef list known_keys = [""] * REMEMBERED_KEYS  # dicts mostly come with the same keys, which then keep their hashes


cdef inline bint has(Decoder* source, uint64_t size) noexcept:
    return <uint64_t>(source.end - source.cursor) >= size


cdef inline bint skip(Decoder* source, const char* expected, size_t size) noexcept:
    if not has(source, size) or memcmp(source.cursor, expected, size):
        return False
    source.cursor += size
    return True


cdef inline const char* take_sized(Decoder* source, int width, uint64_t* size) noexcept:
    size[0] = 0
    if not has(source, width):
        return NULL
    memcpy(size, source.cursor, width)
    source.cursor += width
    if not has(source, size[0]):
        return NULL
    source.cursor += size[0]
    return <const char*>source.cursor - size[0]


cdef inline bint take_integer(Decoder* source, int64_t* value) noexcept:
    cdef int32_t narrow
    if has(source, 2) and source.cursor[0] == BININT1:
        value[0] = source.cursor[1]
        source.cursor += 2
    elif has(source, 5) and source.cursor[0] == BININT:
        memcpy(&narrow, source.cursor + 1, 4)
        value[0] = narrow
        source.cursor += 5
    elif has(source, 10) and source.cursor[0] == LONG1 and source.cursor[1] == 8:
        memcpy(value, source.cursor + 2, 8)
        source.cursor += 10
    else:
        return False
    return True


cdef inline object take_number(Decoder* source):
    cdef int64_t wide
    cdef double real
    if has(source, 9) and source.cursor[0] == BINFLOAT:
        memcpy(&wide, source.cursor + 1, 8)
        wide = swap_bytes(wide)
        memcpy(&real, &wide, 8)
        source.cursor += 9
        return real
    return wide if take_integer(source, &wide) else UNREAD


cdef inline bint expects_key(Decoder* source) noexcept:
    cdef int start = source.mark[source.marks - 1] if source.marks else 0
    return start and (source.top - start) % 2 == 0 and type(<object>source.stack[start - 1]) is dict


cdef inline object key_of(const char* data, size_t size):
    cdef size_t i, place = size
    for i in range(size):
        place = place * 31 + <uint8_t>data[i]
    place %= REMEMBERED_KEYS
    key = known_keys[place]
    if not (len(<str>key) == size and PyUnicode_IS_ASCII(key) and memcmp(PyUnicode_DATA(key), data, size) == 0):
        known_keys[place] = key = PyUnicode_DecodeUTF8(data, size, "surrogatepass")
    return key


cdef object take_array(Decoder* source, list buffers):
    cdef Py_ssize_t shape[MOST_DIMENSIONS]
    cdef const char* data = NULL
    cdef uint64_t size = 0
    cdef int64_t length
    cdef double count = 1  # cannot overflow, and is exact as far as it is compared
    cdef int i, ndim = 0
    if not skip(source, "(", 1):
        return UNREAD
    while not skip(source, "t", 1):
        if not take_integer(source, &length) or length < 0 or ndim == MOST_DIMENSIONS:
            return UNREAD
        shape[ndim] = length
        ndim += 1
        count *= length
    if not skip(source, "\x8c\x01", 2) or not has(source, 2):
        return UNREAD
    for i in range(PLAIN_TYPES + 1):
        if i == PLAIN_TYPES:
            return UNREAD
        if plain_types[i].code == source.cursor[0]:
            break
    cdef PlainType* plain = &plain_types[i]
    source.cursor += 2
    if source.cursor[-1] == BYTEARRAY8:
        data = take_sized(source, 8, &size)
        if data == NULL or count * plain.itemsize != size:
            return UNREAD
    elif source.cursor[-1] != NEXT_BUFFER or buffers is None or source.buffers_used == len(buffers):
        return UNREAD
    cdef bint fortran = skip(source, "K\0N\x8c\x01FtR", 8)
    if not fortran and not skip(source, "K\0N\x8c\x01CtR", 8):
        return UNREAD
    if data == NULL:
        source.buffers_used += 1
        return ndarray([shape[i] for i in range(ndim)], <object>plain.dtype, buffers[source.buffers_used - 1], 0, None,
                       "F" if fortran else "C")
    array = empty_array(plain, ndim, shape, fortran)
    memcpy((<ArrayFields*><void*>array).data, data, size)
    return array


cdef object take_instance(Decoder* source, list buffers):
    cdef Py_ssize_t place
    if ndarray is None:
        find_numpy()
    if ndarray is not None and skip(source, PyBytes_AS_STRING(ARRAY_CLASS), len(ARRAY_CLASS)):
        return take_array(source, buffers)
    for place in range(len(scalar_kinds)):
        if skip(source, PyBytes_AS_STRING(SCALAR_CLASSES[place]), len(<bytes>SCALAR_CLASSES[place])):
            first, second = take_number(source), take_number(source)
            if first is UNREAD or not skip(source, "\x85R" if second is UNREAD else "\x86R", 2):
                return UNREAD
            return scalar_kinds[place](first) if second is UNREAD else scalar_kinds[place](first, second)
    return UNREAD


cdef object close_mark(Decoder* source, uint8_t opcode):
    """Move the items above the latest mark into their container, and take that off the stack."""
    if not source.marks:
        return UNREAD
    source.marks -= 1
    cdef int i, start = source.mark[source.marks]
    cdef int floor = source.mark[source.marks - 1] if source.marks else 0
    if opcode == TUPLE:
        result = PyTuple_New(source.top - start)
        for i in range(start, source.top):
            PyTuple_SET_ITEM(result, i - start, <object>source.stack[i])  # takes the stack's reference
        source.top = start
        return result
    if start == floor:
        return UNREAD
    result = <object>source.stack[start - 1]
    if opcode == APPENDS and type(result) is list and not result and references(<PyObject*>result) == 2:
        result = PyList_New(source.top - start)  # nothing else knows the empty one
        for i in range(start, source.top):
            PyList_SET_ITEM(result, i - start, <object>source.stack[i])
        source.top = start
    elif opcode == APPENDS and type(result) is list:
        for i in range(start, source.top):
            (<list>result).append(<object>source.stack[i])
    elif opcode == SETITEMS and type(result) is dict and (source.top - start) % 2 == 0:
        for i in range(start, source.top, 2):
            (<dict>result)[<object>source.stack[i]] = <object>source.stack[i + 1]
    else:
        return UNREAD
    pop_to(source, start - 1)
    return result


cdef inline void pop_to(Decoder* source, int top) noexcept:
    while source.top > top:
        source.top -= 1
        Py_XDECREF(source.stack[source.top])


cdef inline int take_numbers(Decoder* source) except -1:
    """All that follow, without going round the loop over all opcodes."""
    cdef int top = source.top
    while top < STACK_SIZE:
        value = take_number(source)
        if value is UNREAD:
            break
        Py_INCREF(value)
        source.stack[top] = <PyObject*>value
        source.top = top = top + 1
    return 0


cdef object run_decoder(Decoder* source, list buffers):
    cdef uint8_t opcode, index
    cdef int before
    cdef uint64_t size
    cdef const char* data
    while has(source, 1):
        opcode = source.cursor[0]
        if opcode == BINFLOAT or opcode == BININT1 or opcode == BININT or opcode == LONG1:
            before = source.top
            take_numbers(source)
            if source.top > before:
                continue
            value = UNREAD
        elif opcode == GLOBAL:
            value = take_instance(source, buffers)
        else:
            source.cursor += 1
            if opcode == STOP:
                return <object>source.stack[0] if source.top == 1 and not source.marks else UNREAD
            elif opcode == SHORT_BINUNICODE or opcode == BINUNICODE:
                data = take_sized(source, 1 if opcode == SHORT_BINUNICODE else 4, &size)
                value = (UNREAD if data == NULL else key_of(data, size) if size <= LONGEST_KEY and expects_key(source)
                         else PyUnicode_DecodeUTF8(data, size, "surrogatepass"))
            elif opcode == BYTEARRAY8:
                data = take_sized(source, 8, &size)
                value = UNREAD if data == NULL else PyByteArray_FromStringAndSize(<char*>data, size)
            elif opcode == BINBYTES:
                data = take_sized(source, 4, &size)
                value = UNREAD if data == NULL else PyBytes_FromStringAndSize(data, size)
            elif opcode == NONE:
                value = None
            elif opcode == NEWTRUE or opcode == NEWFALSE:
                value = opcode == NEWTRUE
            elif opcode == EMPTY_LIST:
                value = []
            elif opcode == EMPTY_DICT:
                value = {}
            elif opcode == TUPLE or opcode == APPENDS or opcode == SETITEMS:
                value = close_mark(source, opcode)
            elif opcode == MARK and source.marks <= MOST_DEPTH:
                source.mark[source.marks] = source.top
                source.marks += 1
                value = None  # close_mark replaces an empty list only if the stack alone holds it
                continue
            elif (opcode == BINPUT or opcode == BINGET) and has(source, 1):
                index = source.cursor[0]
                source.cursor += 1
                while source.memos <= index:
                    source.memo[source.memos] = NULL
                    source.memos += 1
                if opcode == BINGET:
                    value = UNREAD if source.memo[index] == NULL else <object>source.memo[index]
                elif source.top and source.memo[index] == NULL:
                    source.memo[index] = source.stack[source.top - 1]
                    Py_INCREF(<object>source.memo[index])
                    continue
                else:
                    return UNREAD
            else:
                return UNREAD
        if value is UNREAD or source.top == STACK_SIZE:
            return UNREAD
        Py_INCREF(value)
        source.stack[source.top] = <PyObject*>value
        source.top += 1
    return UNREAD


cdef object decode_simple(const char* data, size_t size, list buffers):
    """The object in a pickle, or UNREAD."""
    cdef Decoder source
    cdef int i
    source.cursor = <const uint8_t*>data
    source.end = source.cursor + size
    source.top = source.marks = source.memos = source.buffers_used = 0
    if not skip(&source, "\x80\x05", 2):
        return UNREAD
    try:
        return run_decoder(&source, buffers)
    finally:
        pop_to(&source, 0)
        for i in range(source.memos):
            Py_XDECREF(source.memo[i])


def decode_without_pickle(bytes data not None):
    """For the fuzzer."""
    cdef Data exact = copy_of(data, len(data))  # in a block of its own, whose end a sanitizer knows
    return decode_simple(exact.address, exact.size, None)
