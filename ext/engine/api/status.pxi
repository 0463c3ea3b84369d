# MPI.Status

cdef class Status:
    """What a receive or a probe found."""

    # tomemory() shows these as six integers, in this order.
    cdef public int source, tag, error
    cdef public bint cancelled
    cdef public int64_t count  # bytes
    cdef object __weakref__

    def __cinit__(self, Status status=None, *args, **kwargs):
        self.source, self.tag = ANY_SOURCE, ANY_TAG
        if status is not None:
            self.__setstate__(status.__getstate__())

    def __init__(self, *args, **kwargs):
        pass

    def __eq__(self, other):
        return self.__getstate__() == other.__getstate__() if isinstance(other, Status) else NotImplemented

    def __reduce__(self):
        return type(self), (), self.__getstate__()

    def __getstate__(self):
        return {name: getattr(self, name) for name in ("source", "tag", "error", "count", "cancelled")}

    def __setstate__(self, state):
        for name, value in state.items():
            setattr(self, name, value)

    def Get_source(self):
        return self.source

    def Set_source(self, source):
        self.source = source

    def Get_tag(self):
        return self.tag

    def Set_tag(self, tag):
        self.tag = tag

    def Get_error(self):
        return self.error

    def Set_error(self, error):
        self.error = error

    def Is_cancelled(self):
        return self.cancelled

    def Set_cancelled(self, flag):
        self.cancelled = flag

    def Get_count(self, datatype=None):
        """The number of whole items, or UNDEFINED."""
        cdef Py_ssize_t size = 1 if datatype is None else layout_of(datatype).size
        return 0 if size == 0 else UNDEFINED if self.count % size else self.count // size

    def Get_elements(self, datatype):
        return layout_of(datatype).elements_in(self.count)

    def Set_elements(self, datatype, count):
        self.count = layout_of(datatype).size_of_elements(integer(count))

    def tomemory(self):
        return memoryview(borrow(<char*>&self.source, 4 * sizeof(int) + sizeof(int64_t), self)).cast("i")

    def py2f(self):
        return self.tomemory().tolist()

    @classmethod
    def f2py(cls, arg):
        cdef Status status = Status.__new__(cls)
        memory = status.tomemory()
        for index, value in enumerate(integer_list(arg, len(memory), "integers")):
            memory[index] = value
        return status


cdef inline void set_status(Status status, int source, int tag, size_t size) noexcept:
    if status is not None:
        status.source, status.tag, status.count, status.error, status.cancelled = source, tag, size, 0, False


cdef inline int report_status(Status status, Operation operation) except -1:
    if type(operation) is Generalized and (<Generalized>operation).on_query is not None and not operation.error:
        set_status(status, ANY_SOURCE, ANY_TAG, 0)
        (<Generalized>operation).on_query(Status() if status is None else status)
        return 0
    if status is None:
        return 0
    if operation is not None and type(operation) is Exchange:
        operation = (<Exchange>operation).receive
    if (type(operation) is Receive or type(operation) is Partitions) and not operation.cancelled:
        set_status(status, operation.rank, operation.tag, operation.size)
    else:
        set_status(status, ANY_SOURCE, ANY_TAG, 0)
    if operation is not None:
        status.error, status.cancelled = operation.error, operation.cancelled
    return 0
