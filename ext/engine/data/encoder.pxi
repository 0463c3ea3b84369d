# A pickler for built-in objects, plain arrays and plain instances. It writes ordinary pickles, which any unpickler
# reads, but skips the set-up and the lookups that dominate pickle's time. It runs no Python code, so it can give up
# at any point and leave the object to pickle. Each function returns False if it gives up.

cdef enum:
    BATCH = 256  # items that the reader has on its stack for one container
    MOST_DEPTH = 24
    MEMOIZED_FROM = 256  # bytes. Few small objects have anything in them twice, so the first attempt spares the memos
    MOST_DIMENSIONS = 64
    SEPARATE_FROM = 48 * KiB  # an array this large travels as a part of its own, uncopied
    MOST_SEPARATE = 4096

cdef bytes ARRAY_CLASS = b"cnumpy\nndarray\n("
cdef list SCALAR_CLASSES = [b"cbuiltins\ncomplex\n"] + [f"cnumpy\n{name}\n".encode() for name in NUMPY_SCALARS]

cdef enum:  # places in that list, and in scalar_kinds
    COMPLEX, FLOAT64, INT64, FLOAT32, INT32, NUMPY_BOOL, COMPLEX128

cdef struct Encoder:
    PickleStream stream
    KnownClasses known
    bint memoizes_all  # as in the second attempt
    bint lacks_memo  # for an object that has come up again
    int arrays

cdef PyObject* separate_arrays[MOST_SEPARATE]
cdef object UNSET = object()


cdef bint put_array(Encoder* encoder, obj) noexcept:
    """ndarray(shape, code, data, 0, None, order)"""
    cdef PickleStream* out = &encoder.stream
    cdef size_t count
    cdef ArrayFields* array = <ArrayFields*><void*>obj
    cdef PlainType* plain = plain_type_of(array, &count)
    cdef int axis
    if plain == NULL or array.ndim > MOST_DIMENSIONS or encoder.arrays == MOST_SEPARATE:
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
        separate_arrays[encoder.arrays] = <PyObject*>obj
        encoder.arrays += 1
    elif not make_space(out, size):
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


cdef bint put_scalar(PickleStream* out, obj) except -1:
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


cdef bint put_global(PickleStream* out, obj) except -1:
    module, name = getattr(obj, "__module__", None), obj.__qualname__
    if global_named(module, name) is not obj or not (put_text(out, module) and put_text(out, name)):
        return False
    put(out, STACK_GLOBAL)
    return True


cdef inline bint put_item(Encoder* encoder, PyObject* item, Py_ssize_t number, int depth, uint8_t closing) except -1:
    """One of the items between a MARK and the `closing` that adds them to their container."""
    if number and number % BATCH == 0:
        put(&encoder.stream, closing)
        put(&encoder.stream, MARK)
    return put_object(encoder, item, depth + 1)


cdef bint put_items(Encoder* encoder, container, int depth, uint8_t closing) except -1:
    cdef Py_ssize_t i = 0, position = 0
    cdef PyObject* key
    cdef PyObject* value
    put(&encoder.stream, MARK)
    if closing == SETITEMS:
        while PyDict_Next(container, &position, &key, &value):
            if not put_item(encoder, key, i, depth, closing) or not put_item(encoder, value, i + 1, depth, closing):
                return False
            i += 2
    elif closing == ADDITEMS or closing == FROZENSET:
        if closing == FROZENSET and len(container) > BATCH:
            return False
        for item in container:
            value, item = <PyObject*>item, None  # a reference from here would make it look shared
            if not put_item(encoder, value, i, depth, closing):
                return False
            i += 1
    else:
        if closing == TUPLE and item_count(container) > BATCH:
            return False
        for i in range(item_count(container)):
            if not put_item(encoder, items_of(container)[i], i, depth, closing):
                return False
    put(&encoder.stream, closing)
    return True


cdef bint put_attributes(Encoder* encoder, obj, int depth) except -1:
    """An instance's dict, or None."""
    cdef Py_ssize_t position = 0
    cdef PyObject* key
    cdef PyObject* attributes = <PyObject*>None
    if fields_of(type(obj)).tp_dictoffset:
        own = instance_dict(obj, NULL)
        if type(own) is not dict:
            return False
        while PyDict_Next(own, &position, &key, NULL):
            if type(<object>key) is not str or (len(<str>key) > 4 and (<str>key)[0] == "_" and (<str>key)[1] == "_"):
                return False  # pickle looks for its hooks in the instance too
        attributes, own = <PyObject*>own, None
    return put_object(encoder, attributes, depth)


cdef bint put_slots(Encoder* encoder, obj, int depth) except -1:
    cdef PyObject* pointer
    cdef Py_ssize_t i = 0
    put(&encoder.stream, EMPTY_DICT)
    put(&encoder.stream, MARK)
    for name in <list>inherited(type(obj), "__slotnames__"):
        value = getattr(obj, name, UNSET)
        if value is UNSET:
            continue
        pointer = <PyObject*>value
        if references(pointer) == 1:  # a C type has made it just now
            return False
        value = None
        if not (put_item(encoder, <PyObject*>name, i, depth, SETITEMS) and
                put_item(encoder, pointer, i + 1, depth, SETITEMS)):
            return False
        i += 2
    put(&encoder.stream, SETITEMS)
    put(&encoder.stream, TUPLE2)
    return True


cdef bint put_instance(Encoder* encoder, obj, ClassKind kind, PyObject* memo, int depth) except -1:
    """cls.__new__(cls, *items), and then its state."""
    cdef PickleStream* out = &encoder.stream
    if not put_object(encoder, <PyObject*>(<PyObject*>obj).ob_type, depth + 1):
        return False
    if kind != NAMED_TUPLE:
        put(out, EMPTY_TUPLE)
    elif not put_items(encoder, obj, depth, TUPLE):
        return False
    put(out, NEWOBJ)
    remember(out, memo)
    if kind != SLOTTED_CLASS and not fields_of(type(obj)).tp_dictoffset:
        return True
    if not put_attributes(encoder, obj, depth + 1) or (kind == SLOTTED_CLASS and not put_slots(encoder, obj, depth)):
        return False
    put(out, BUILD)
    return True


cdef bint put_special_dict(Encoder* encoder, obj, PyObject* memo, int depth) except -1:
    """Counter(None) or defaultdict(factory), and then its items."""
    cdef PickleStream* out = &encoder.stream
    factory = None if is_of_collections(type(obj), "Counter") else obj.default_factory
    if not put_object(encoder, <PyObject*>(<PyObject*>obj).ob_type, depth + 1):
        return False
    put(out, MARK)
    if not put_object(encoder, <PyObject*>factory, depth + 1):
        return False
    put(out, TUPLE)
    put(out, REDUCE)
    remember(out, memo)
    return put_items(encoder, obj, depth, SETITEMS)


cdef inline bint put_object(Encoder* encoder, PyObject* pointer, int depth) except -1:
    cdef int overflow
    if depth > MOST_DEPTH or not make_space(&encoder.stream, 0):
        return False
    if PyFloat_CheckExact(<object>pointer):
        put_float(&encoder.stream, PyFloat_AS_DOUBLE(<object>pointer))
        return True
    if PyLong_CheckExact(<object>pointer):
        put_int(&encoder.stream, PyLong_AsLongLongAndOverflow(<object>pointer, &overflow))
        return not overflow
    return put_other(encoder, pointer, depth)


cdef bint put_other(Encoder* encoder, PyObject* pointer, int depth) except -1:
    cdef PickleStream* out = &encoder.stream
    cdef bint shared = depth == 0 or references(pointer) > 1  # with one reference it cannot come up again
    cdef PyObject* memo = NULL
    cdef Memo* found
    cdef bint simple
    obj = <object>pointer
    kind = type(obj)
    if obj is None or kind is bool:
        put(out, NONE if obj is None else NEWTRUE if obj is True else NEWFALSE)
        return True

    if shared:
        found = find_memo(out, pointer)
        if found.generation == memo_generation:
            put_reference(out, found.index)
            encoder.lacks_memo = found.index == UNFINISHED
            return not encoder.lacks_memo
        if not take_memo(out, found, pointer):
            return False
        memo = pointer if encoder.memoizes_all or out.cursor - out.start > MEMOIZED_FROM else NULL

    if kind is list or kind is dict or kind is set:
        put(out, EMPTY_LIST if kind is list else EMPTY_DICT if kind is dict else EMPTY_SET)
        remember(out, memo)
        return put_items(encoder, obj, depth, APPENDS if kind is list else SETITEMS if kind is dict else ADDITEMS)
    if kind is str:
        simple = put_text(out, <str>obj)
    elif kind is tuple or kind is frozenset:
        simple = put_items(encoder, obj, depth, TUPLE if kind is tuple else FROZENSET)
    elif kind is ndarray:
        simple = not has_reducer(kind) and put_array(encoder, obj)
    elif kind is bytes:
        simple = put_sized(out, BINBYTES, 4, PyBytes_AS_STRING(obj), len(<bytes>obj))
    elif kind is bytearray:
        simple = put_sized(out, BYTEARRAY8, 8, <char*><bytearray>obj, len(<bytearray>obj))
    elif is_global(obj):
        simple = put_global(out, obj)
    elif isinstance(obj, dict):
        return (is_of_collections(kind, "Counter") or is_of_collections(kind, "defaultdict")) and (
            put_special_dict(encoder, obj, memo, depth))
    elif fields_of(kind).tp_flags & Py_TPFLAGS_HEAPTYPE and kind_of_class(&encoder.known, kind) != OTHER_CLASS:
        return put_instance(encoder, obj, kind_of_class(&encoder.known, kind), memo, depth)
    else:
        simple = put_scalar(out, obj)
    if simple:
        remember(out, memo)
    return simple


cdef bint encode_simple(obj, Encoder* encoder, bint memoizes_all=False) except -1:
    """Pickle `obj`, leaving its large arrays in `separate_arrays`. The caller closes the stream."""
    open_stream(&encoder.stream)
    encoder.memoizes_all, encoder.lacks_memo, encoder.arrays, encoder.known.count = memoizes_all, False, 0, 0
    put(&encoder.stream, PROTO)
    put(&encoder.stream, 5)
    if put_object(encoder, <PyObject*>obj, 0):
        put(&encoder.stream, STOP)
        return True
    if memoizes_all or not encoder.lacks_memo:
        return False
    close_stream(&encoder.stream)
    return encode_simple(obj, encoder, True)
