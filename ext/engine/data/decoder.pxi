# The reader for what encoder.pxi writes. It gives up on anything else, and pickle takes over. So it runs none of
# the program's code that could be seen to run twice: only the hashing and comparing of keys.

cdef enum:
    STACK_SIZE = 12 * BATCH
    FIRST_MEMOS = 128
    REMEMBERED_KEYS = 512
    LONGEST_KEY = 32

cdef struct Decoder:
    const uint8_t* cursor
    const uint8_t* end
    int top
    int marks
    int memos, memo_room
    int buffers_used
    PyObject* stack[STACK_SIZE]
    PyObject** memo
    PyObject* first_memos[FIRST_MEMOS]
    KnownClasses known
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


cdef object take_array_or_scalar(Decoder* source, list buffers):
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


cdef inline bint is_state_of_instance(Decoder* source, int start) except -1:
    """Whether the items from `start` on would go into a dict only to be copied from there into an instance."""
    cdef int i
    if not (has(source, 1) and source.cursor[0] == BUILD) or (source.top - start) % 2:
        return False
    for i in range(start, source.top, 2):
        if type(<object>source.stack[i]) is not str:
            return False
    cdef bint unshared = references(source.stack[start - 1]) == 2  # the stack's, and close_mark's
    state, cls = <object>source.stack[start - 1], type(<object>source.stack[start - 2])
    return unshared and type(state) is dict and not <dict>state and fields_of(cls).tp_dictoffset and (
        kind_of_class(&source.known, cls) != OTHER_CLASS)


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
    if opcode == FROZENSET:
        result = frozenset([<object>source.stack[i] for i in range(start, source.top)])
        pop_to(source, start)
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
    elif opcode == SETITEMS and start - floor >= 2 and is_state_of_instance(source, start):
        attributes, result = instance_dict(<object>source.stack[start - 2], NULL), None  # BUILD has nothing left to do
        for i in range(start, source.top, 2):
            PyDict_SetItem(attributes, interned(source.stack[i]), <object>source.stack[i + 1])
    elif opcode == SETITEMS and isinstance(result, dict) and (source.top - start) % 2 == 0:
        for i in range(start, source.top, 2):
            PyDict_SetItem(result, <object>source.stack[i], <object>source.stack[i + 1])
    elif opcode == ADDITEMS and type(result) is set:
        for i in range(start, source.top):
            (<set>result).add(<object>source.stack[i])
    else:
        return UNREAD
    pop_to(source, start - 1)
    return result


cdef inline void pop_to(Decoder* source, int top) noexcept:
    while source.top > top:
        source.top -= 1
        Py_XDECREF(source.stack[source.top])


cdef object combine_pair(Decoder* source, uint8_t opcode):
    """For the opcodes that take the two objects at the top of the stack."""
    if source.top - (source.mark[source.marks - 1] if source.marks else 0) < 2:
        return UNREAD
    first, second = <object>source.stack[source.top - 2], <object>source.stack[source.top - 1]
    pop_to(source, source.top - 2)
    if opcode == NEWOBJ:
        return new_instance(kind_of_class(&source.known, first), first, second)
    if opcode == BUILD:
        return first if set_state(kind_of_class(&source.known, type(first)), first, second) else UNREAD
    if opcode == TUPLE2:
        return first, second
    if opcode == STACK_GLOBAL:
        found = global_named(first, second)
        # While another thread is still importing the module, pickle waits for it.
        importing = found is not None and getattr(attribute_of_module(first, "__spec__"), "_initializing", False)
        return UNREAD if found is None or importing else found
    if type(second) is tuple and len(<tuple>second) == 1 and (is_of_collections(first, "defaultdict") or (
        is_of_collections(first, "Counter") and (<tuple>second)[0] is None
    )):
        return first((<tuple>second)[0])
    return UNREAD


cdef inline object new_instance(ClassKind kind, cls, items):
    if type(items) is not tuple or kind == OTHER_CLASS:
        return UNREAD
    if kind != NAMED_TUPLE:
        return UNREAD if <tuple>items else (<PyTypeObject*>cls).tp_new(<type>cls, <PyObject*>items, NULL)
    names = inherited(cls, "_fields")
    if type(names) is not tuple or len(<tuple>names) != len(<tuple>items):  # the class differs from the sender's
        return UNREAD
    arguments = (items,)
    return (<PyTypeObject*>tuple).tp_new(<type>cls, <PyObject*>arguments, NULL)


cdef inline bint set_state(ClassKind kind, obj, state) except -1:
    cdef Py_ssize_t position = 0
    cdef PyObject* key
    cdef PyObject* value
    slots = None
    if kind == SLOTTED_CLASS and type(state) is tuple and len(<tuple>state) == 2:
        state, slots = <tuple>state
    if kind == OTHER_CLASS or not (slots is None or type(slots) is dict) or not (
        state is None or (type(state) is dict and fields_of(type(obj)).tp_dictoffset)
    ):
        return False
    if state is not None:
        attributes = instance_dict(obj, NULL)
        while PyDict_Next(state, &position, &key, &value):
            if type(<object>key) is not str:
                return False
            PyDict_SetItem(attributes, interned(key), <object>value)
    position = 0
    while slots is not None and PyDict_Next(slots, &position, &key, &value):
        if type(<object>key) is not str:
            return False
        name = interned(key)
        if fields_of(type(inherited(type(obj), name))) != &PyMemberDescr_Type:
            return False
        setattr(obj, name, <object>value)
    return True


cdef inline object interned(PyObject* name):
    """As pickle does with the names of attributes, which Python then finds by their address."""
    Py_INCREF(<object>name)
    PyUnicode_InternInPlace(&name)
    result = <object>name
    Py_DECREF(result)
    return result


cdef int memoize(Decoder* source) except -1:
    cdef PyObject** larger
    if source.memos == source.memo_room:
        larger = <PyObject**>malloc(2 * <size_t>source.memos * sizeof(PyObject*))
        if larger == NULL:
            raise MemoryError
        memcpy(larger, source.memo, source.memos * sizeof(PyObject*))
        if source.memo != source.first_memos:
            free(source.memo)
        source.memo, source.memo_room = larger, 2 * source.memos
    source.memo[source.memos] = source.stack[source.top - 1]
    Py_INCREF(<object>source.memo[source.memos])
    source.memos += 1
    return 0


cdef inline object take_reference(Decoder* source, int width):
    cdef uint32_t index = 0
    if not has(source, width):
        return UNREAD
    memcpy(&index, source.cursor, width)
    source.cursor += width
    return <object>source.memo[index] if index < <uint32_t>source.memos else UNREAD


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
    cdef uint8_t opcode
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
            value = take_array_or_scalar(source, buffers)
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
            elif opcode == EMPTY_SET:
                value = set()
            elif opcode == EMPTY_TUPLE:
                value = ()
            elif opcode in (NEWOBJ, BUILD, TUPLE2, STACK_GLOBAL, REDUCE):
                value = combine_pair(source, opcode)
            elif opcode in (TUPLE, APPENDS, SETITEMS, ADDITEMS, FROZENSET):
                value = close_mark(source, opcode)
            elif opcode == MARK:
                if source.marks > MOST_DEPTH:
                    return UNREAD
                source.mark[source.marks] = source.top
                source.marks += 1
                value = None  # close_mark replaces an empty list only if the stack alone holds it
                continue
            elif opcode == MEMOIZE:
                if not source.top:
                    return UNREAD
                memoize(source)
                continue
            elif opcode == BINGET:
                value = take_reference(source, 1)
            elif opcode == LONG_BINGET:
                value = take_reference(source, 4)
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
    source.top = source.marks = source.memos = source.buffers_used = source.known.count = 0
    source.memo, source.memo_room = source.first_memos, FIRST_MEMOS
    if size > LONGEST_PICKLE or not skip(&source, "\x80\x05", 2):
        return UNREAD
    try:
        return run_decoder(&source, buffers)
    finally:
        pop_to(&source, 0)
        for i in range(source.memos):
            Py_XDECREF(source.memo[i])
        if source.memo != source.first_memos:
            free(source.memo)


def decode_without_pickle(bytes data not None):
    """For the fuzzer."""
    cdef Data exact = copy_of(data, len(data))  # in a block of its own, whose end a sanitizer knows
    return decode_simple(exact.address, exact.size, None)
