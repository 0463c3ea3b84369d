# MPI.buffer

@cython.final
cdef class buffer:
    """A stretch of bytes in memory."""

    cdef Data data
    cdef readonly object obj
    cdef readonly bint readonly

    def __cinit__(self, *args):
        self.data = nothing
        if args:
            obj, = args
            self.view(obj, False)
            self.readonly = (<Buffer>self.data).view.readonly or (type(obj) is ndarray and not obj.flags.writeable)

    cdef int view(self, obj, bint writable) except -1:
        if obj is None:
            raise TypeError("expected a buffer, found None")
        self.data = raw_memory(obj, writable)
        self.obj = obj
        return 0

    @staticmethod
    def allocate(int64_t nbytes, bint clear=False):
        if nbytes < 0:
            raise ValueError(f"cannot allocate {nbytes} bytes")
        cdef Data data = new_data(nbytes)
        if clear:
            memset(data.address, 0, nbytes)
        return buffer_over(data, data, False)

    @staticmethod
    def frombuffer(obj, bint readonly=False):
        cdef buffer result = buffer()
        result.view(obj, not readonly)
        result.readonly = readonly
        return result

    @staticmethod
    def fromaddress(uintptr_t address, int64_t nbytes, bint readonly=False):
        if nbytes < 0 or (nbytes and not address):
            raise ValueError(f"there are no {nbytes} bytes at address {address}")
        return buffer_over(borrow(<char*>address, nbytes, UNKNOWN_OWNER), None, readonly)

    def __getbuffer__(self, Py_buffer* view, int flags):
        # The view holds the memory itself, so that release() cannot pull it away from an array.
        PyBuffer_FillInfo(view, self.data, self.data.address, self.data.size, self.readonly, flags)

    def __releasebuffer__(self, Py_buffer* view):
        """NumPy keeps its view only of a type that has this."""

    @property
    def address(self):
        return <uintptr_t>self.data.address

    @property
    def nbytes(self):
        return self.data.size

    @property
    def format(self):
        return "B"

    @property
    def itemsize(self):
        return 1

    def cast(self, format, shape=None):
        return memoryview(self).cast(format) if shape is None or shape is ... else memoryview(self).cast(format, shape)

    def tobytes(self, order=None):
        return PyBytes_FromStringAndSize(self.data.address, self.data.size)

    def toreadonly(self):
        return buffer_over(self.data, self.obj, True)

    cpdef release(self):
        self.data = nothing
        self.obj = None
        self.readonly = False

    def __len__(self):
        return self.data.size

    cdef Data part(self, item):
        span = range(self.data.size)[item]
        if not isinstance(span, range):
            return self.data.slice(span, 1)
        if span.step != 1:
            raise IndexError("a slice of a buffer cannot have a step")
        return self.data.slice(span.start, len(span))

    def __getitem__(self, item):
        cdef Data part = self.part(item)
        return buffer_over(part, self.obj, self.readonly) if isinstance(item, slice) else <uint8_t>part.address[0]

    def __setitem__(self, item, value):
        if self.readonly:
            raise TypeError("the buffer is read-only")
        cdef Data part = self.part(item), source
        if isinstance(value, int):
            memset(part.address, <uint8_t>value, part.size)
            return
        source = raw_memory(value, False)
        if source.size != part.size:
            raise ValueError(f"cannot assign {source.size} bytes to a slice of {part.size}")
        part.assign(source)


cdef buffer buffer_over(Data data, obj, bint readonly):
    cdef buffer result = buffer.__new__(buffer)
    result.data = data
    result.obj = obj
    result.readonly = readonly
    return result


def address_of(obj):
    return int(obj) if isinstance(obj, Marker) else <uintptr_t>raw_memory(obj, False).address
