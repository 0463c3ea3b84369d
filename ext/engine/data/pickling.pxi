# Objects as messages, and MPI.pickle.
#
# A message is always one valid pickle. Large arrays are not copied into it: the message is then a
# list of parts, [head, array, joint, array, ..., tail], that together spell
#     functools.partial(pickle.loads, skeleton, buffers=[bytearray, ...])()
# A receiver that wants the object gives each array memory of its own and reads only the skeleton.

from _pickle import dumps as pickle_dumps, loads as pickle_loads  # the pickle module would import re

cdef bytes PARTED_HEAD = b"\x80\x05cfunctools\npartial\ncpickle\nloads\n\x8e"
cdef bytes PARTED_MIDDLE = b"\x86}\x8c\x07buffers("
cdef bytes PARTED_TAIL = b"ls\x92)R."

cdef enum:
    HIGHEST_PROTOCOL = 5
    INLINE_SIZE = 96

cdef list NO_ARRAYS = []
cdef object default_protocol = HIGHEST_PROTOCOL, default_threshold = 256 * KiB


cdef class Pickle:
    """How objects are turned into bytes and back."""

    cdef object custom_dumps, custom_loads, protocol
    cdef Py_ssize_t threshold
    cdef bint dumps_as_usual  # with pickle's own function and protocol 5
    cdef bint is_usual  # and it loads with pickle's too

    def __cinit__(self, *args, **kwargs):
        self.PROTOCOL = self.THRESHOLD = None

    def __init__(self, dumps=None, loads=None, protocol=None, threshold=None):
        self.custom_dumps = None if dumps is pickle_dumps else dumps
        self.custom_loads = None if loads is pickle_loads else loads
        self.PROTOCOL = protocol
        self.THRESHOLD = threshold

    @property
    def THRESHOLD(self):
        return self.threshold

    @THRESHOLD.setter
    def THRESHOLD(self, threshold):
        self.threshold = default_threshold if threshold is None else integer(threshold)

    @property
    def PROTOCOL(self):
        return self.protocol

    @PROTOCOL.setter
    def PROTOCOL(self, protocol):
        self.protocol = default_protocol if protocol is None and self.custom_dumps is None else protocol
        self.dumps_as_usual = self.custom_dumps is None and self.protocol in (HIGHEST_PROTOCOL, -1)
        self.is_usual = self.dumps_as_usual and self.custom_loads is None

    def dumps(self, obj):
        dumps = self.custom_dumps or pickle_dumps
        return dumps(obj) if self.protocol is None else dumps(obj, self.protocol)

    def loads(self, data):
        return (self.custom_loads or pickle_loads)(data)

    def dumps_oob(self, obj):
        """A pickle, and the buffers of at least THRESHOLD bytes that were kept out of it."""
        buffers = []

        def keep_large(pickle_buffer):
            if memoryview(pickle_buffer).nbytes < self.THRESHOLD:
                return True
            buffers.append(buffer.frombuffer(pickle_buffer.raw(), memoryview(pickle_buffer).readonly))
            return False

        return (self.custom_dumps or pickle_dumps)(obj, HIGHEST_PROTOCOL, buffer_callback=keep_large), buffers

    def loads_oob(self, data, buffers):
        return (self.custom_loads or pickle_loads)(data, buffers=buffers)


cdef Pickle pickler = Pickle()
pickle = pickler


def set_pickle_defaults(protocol, threshold):
    """For MPI.pickle and every later Pickle. None leaves a default as it is."""
    global default_protocol, default_threshold
    if protocol is not None:
        pickler.PROTOCOL = default_protocol = protocol
    if threshold is not None:
        pickler.THRESHOLD = default_threshold = threshold


@cython.no_gc
@cython.final
@cython.internal
cdef class Pickled(Data):
    """An object on its way: its pickle, its value, or both."""

    cdef object value  # a private copy, once `decoded`
    cdef bint decoded
    cdef bint borrowed  # the parts are the sender's own arrays
    cdef char small[INLINE_SIZE]

    cdef size_t make_room(self, size_t size) except? 0:
        self.forget()
        self.reserve(size)
        return size

    cdef inline int reserve(self, size_t size) except -1:
        if size > INLINE_SIZE:
            return self.allocate(size)
        self.address, self.size = self.small, size
        return 0

    cdef inline void forget(self) noexcept:
        if self.parts is not None or self.value is not None or self.owner is not None:
            release_later(self.parts)
            release_later(self.value)
            release_later(self.owner)
            self.parts = self.value = self.owner = None
        self.address = NULL
        self.decoded = self.borrowed = False

    cdef int assign(self, Data source) except -1:
        cdef Pickled other = <Pickled>source
        if other is self:
            return 0
        if other.decoded and is_immutable(other.value):
            self.hold(other.value)
            return 0
        other.encode()
        if other.parts is None:
            self.make_room(other.size)
            copy_bytes(self.address, other.address, other.size)
        else:
            self.forget()
            self.parts, self.size, self.borrowed = other.parts, other.size, True
            self.capture()  # the source's arrays will lie in its parts, and an operation may change them
        return 0

    cdef Data blank(self):
        return Pickled.__new__(Pickled)

    cdef inline void hold(self, value) noexcept:
        self.forget()
        self.value = value
        self.decoded = True

    cdef inline int encode(self) except -1:
        if self.address == NULL and self.parts is None:
            self.dump(self.value)
        return 0

    cdef inline int dump(self, obj) except -1:
        cdef double start = begin_pickling()
        self.write_pickle(obj)
        note_pickling(start, self.size, False)
        return 0

    cdef int write_pickle(self, obj) except -1:
        cdef list arrays = None
        if not pickler.is_usual:  # a program's own `loads` must see the whole object, as pickle writes it
            return self.adopt(dump_with_pickle(obj, None) if pickler.dumps_as_usual else pickler.dumps(obj))
        enter_critical()  # the encoder has one scratch buffer, and only notes where the arrays are
        try:
            arrays = self.dump_simple(obj)
        finally:
            leave_critical()
        if arrays is None:
            arrays = []
            self.adopt(dump_with_pickle(obj, arrays))
        elif arrays:
            arrays = [array_memory(array) for array in arrays]
        return self.assemble(arrays) if arrays else 0

    cdef inline list dump_simple(self, obj):
        """Returns the arrays that stay out of the pickle, or None if `obj` is not simple."""
        cdef Encoder encoder
        cdef PickleStream* out = &encoder.stream
        cdef int i
        try:
            if not encode_simple(obj, &encoder):
                return None
            if out.block.address != NULL:
                self.block, out.block = out.block, self.block
                self.address, self.size = out.start, out.cursor - out.start
            else:
                self.reserve(out.cursor - out.start)
                memcpy(self.address, out.start, self.size)
        finally:
            close_stream(out)
        path_counts.encoded += 1
        return [<object>separate_arrays[i] for i in range(encoder.arrays)] if encoder.arrays else NO_ARRAYS

    cdef int adopt(self, pickled) except -1:
        cdef Data data = raw_memory(pickled, False)
        self.owner, self.address, self.size = data, data.address, data.size
        return 0

    cdef int assemble(self, list arrays) except -1:
        cdef Data array, part
        cdef list parts = []
        joint = b"".join((PARTED_HEAD, length_field(self.size), self.address[:self.size], PARTED_MIDDLE))
        for array in arrays:
            parts.append(raw_memory(joint + b"\x96" + length_field(array.size), False))
            parts.append(array)
            joint = b""
        parts.append(raw_memory(PARTED_TAIL, False))
        self.parts, self.borrowed, self.address, self.size = parts, True, NULL, 0
        for part in parts:
            self.size += part.size
        return 0

    cdef int capture(self) except -1:
        """Stop depending on the sender's arrays."""
        cdef Data part
        if self.borrowed:
            self.parts = [copy_of(part.address, part.size) for part in self.parts]
            self.borrowed = False
        return 0

    cdef object load(self):
        """The object, as a copy of its own."""
        cdef double start
        if not self.decoded:
            start = begin_pickling()
            self.value = self.decode()
            self.decoded = True
            note_pickling(start, self.size, True)
        return self.value

    cdef object decode(self):
        cdef Data whole, head
        cdef size_t start = len(PARTED_HEAD) + 8
        if self.size == 0:
            return None
        if pickler.custom_loads is not None:
            whole = flattened(self)
            return pickler.custom_loads(whole.address[:whole.size])
        if self.parts is None:
            return unpickle(self.address, self.size, None)
        self.capture()
        head = self.parts[0]
        return unpickle(head.address + start, max(head.size, start) - start, self.parts[1::2])


cdef Data array_memory(obj):
    """An array's own memory, or for a view with gaps a copy in C order."""
    cdef ArrayFields* array = <ArrayFields*><void*>obj
    cdef size_t count
    if array.flags & (C_ORDER | FORTRAN_ORDER):
        return raw_memory(obj, False)
    cdef size_t itemsize = plain_type_of(array, &count).itemsize
    cdef Data copy = new_data(count * itemsize)
    pack_strided(copy.address, array.data, array, 0, itemsize)
    return copy


cdef inline bytes length_field(uint64_t size):
    return (<char*>&size)[:8]


cdef object unpickle(char* data, size_t size, list buffers):
    value = decode_simple(data, size, buffers)
    if value is not UNREAD:
        path_counts.decoded += 1
        return value
    view = borrow(data, size, None)
    return pickle_loads(view) if buffers is None else pickle_loads(view, buffers=buffers)


cdef inline bint is_immutable(obj) except -1:
    """Whether `obj` itself can stand for its unpickled copy."""
    kind = type(obj)
    return pickler.is_usual and (kind is float or kind is int or kind is bool or (
        kind is float64 and not has_reducer(kind)))


cdef inline Pickled pickled(obj):
    cdef Pickled data = Pickled.__new__(Pickled)
    data.dump(obj)
    if is_immutable(obj):
        data.value = obj
        data.decoded = True
    return data


cdef inline Pickled awaited():
    return Pickled.__new__(Pickled)
