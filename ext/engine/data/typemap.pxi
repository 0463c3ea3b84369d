# The state of a datatype: its bounds, and where its bytes and elements lie.

cdef struct Part:  # equally spaced blocks of consecutive items of another type
    PyObject* inner
    Py_ssize_t items, start, blocks, stride


cdef inline int check_span(double size) except -1:
    if fabs(size) > 2.0 ** 62:
        raise OverflowError("a datatype cannot hold or span more than 2**62 bytes")
    return 0


@cython.final
@cython.trashcan(True)
cdef class TypeMap(Layout):
    """A basic element, or parts."""

    cdef public str name, code
    cdef readonly str typestr  # of a basic element, as in NumPy
    cdef public bint predefined
    cdef readonly Py_ssize_t lb, elements, alignment
    cdef readonly TypeMap base  # with `combiner` and `arguments`, how it was made
    cdef readonly str combiner
    cdef readonly tuple arguments
    cdef dict cached_attributes
    cdef bint resized
    cdef Part* part_table
    cdef Part only_part
    cdef Py_ssize_t part_count
    cdef object inners  # keeps the parts' types alive

    def __cinit__(self):
        self.name = self.code = self.typestr = ""
        self.combiner, self.arguments, self.alignment = "NAMED", (), 1
        self.part_table = &self.only_part

    def __init__(self, parts, bounds=None, bint pad=False):
        """Each part is (type, items per block, displacement, blocks, stride)."""
        self.reserve(len(parts), [part[0] for part in parts])
        for inner, items, start, blocks, stride in parts:
            self.add(inner, items, start, blocks, stride)
        if bounds is not None:
            self.resize(bounds[0], bounds[1])
        elif pad:
            self.pad()

    def __dealloc__(self):
        if self.part_table != &self.only_part:
            free(self.part_table)

    @staticmethod
    def basic(str code, str typestr, Py_ssize_t size, Py_ssize_t alignment, str element):
        cdef TypeMap self = TypeMap.__new__(TypeMap)
        self.size = self.extent = self.true_extent = size
        self.code, self.typestr, self.alignment, self.elements = code, typestr, alignment, 1
        self.element = ELEMENTS[element]
        return self

    cdef int reserve(self, Py_ssize_t parts, inners) except -1:
        self.inners = inners
        if parts > 1:
            self.part_table = <Part*>malloc(parts * sizeof(Part))
            if self.part_table == NULL:
                raise MemoryError
        return 0

    cdef int add(self, TypeMap inner, Py_ssize_t items, Py_ssize_t start, Py_ssize_t blocks,
                 Py_ssize_t stride) except -1:
        if items < 0 or blocks < 0:
            raise MPIError(errors.ERR_COUNT, "a datatype cannot have a negative count or block length")
        if not (items and blocks):
            return 0
        check_span(self.size + <double>items * blocks * inner.size)
        check_span(fabs(start) + fabs(<double>items * inner.extent) + fabs(<double>blocks * stride) + fabs(inner.lb) +
                   fabs(inner.true_lb) + inner.true_extent)
        cdef Py_ssize_t along = (items - 1) * inner.extent, across = (blocks - 1) * stride
        cdef Py_ssize_t low = start + min(along, 0) + min(across, 0), high = start + max(along, 0) + max(across, 0)
        if inner.resized >= self.resized:  # bounds that were set explicitly hide all others
            widen_bounds(&self.lb, &self.extent, self.part_count > 0 and inner.resized == self.resized,
                         low + inner.lb, high + inner.lb + inner.extent)
            self.resized = inner.resized
        if inner.size:
            widen_bounds(&self.true_lb, &self.true_extent, self.size > 0, low + inner.true_lb,
                         high + inner.true_lb + inner.true_extent)
            self.element = inner.element if not self.size or self.element == inner.element else MIXED
        self.size += inner.size * items * blocks
        self.elements += inner.elements * items * blocks
        self.alignment = max(self.alignment, inner.alignment)
        self.part_table[self.part_count] = Part(<PyObject*>inner, items, start, blocks, stride)
        self.part_count += 1
        return 0

    cdef inline void resize(self, Py_ssize_t lb, Py_ssize_t extent) noexcept:
        self.lb, self.extent, self.resized = lb, extent, True

    cdef inline int pad(self) except -1:
        if not self.resized:
            self.extent += -self.extent % self.alignment
        return 0

    cdef int list_runs(self) except -1:
        cdef Py_ssize_t i
        if self.typestr:
            return self.append(Run(0, self.size, 1, 0, 0))
        Py_EnterRecursiveCall(" in a nested datatype")
        try:
            for i in range(self.part_count):
                self.append_part(self.part_table[i])
        finally:
            Py_LeaveRecursiveCall()
        return 0

    cdef int append_part(self, Part part) except -1:
        cdef TypeMap inner = <TypeMap>part.inner
        cdef Py_ssize_t block, item, i
        cdef Run run
        inner.make_table()
        cdef Run* runs = inner.table
        cdef Run single
        if inner.table_size == 1:
            single, runs = runs[0], &single
            if repeat_run(runs, part.items, inner.extent):
                part.items = 1
                if repeat_run(runs, part.blocks, part.stride):
                    part.blocks = 1
        for block in range(part.blocks if inner.table_size else 0):
            for item in range(part.items):
                for i in range(inner.table_size):
                    run = runs[i]
                    run.offset += part.start + block * part.stride + item * inner.extent
                    self.append(run)
        return 0

    @property
    def attributes(self):
        if self.cached_attributes is None:
            self.cached_attributes = {}
        return self.cached_attributes

    @property
    def first_inner(self):
        return <TypeMap>self.part_table[0].inner if self.part_count else None

    def __str__(self):
        return self.name or f"a {self.combiner.lower()} datatype"

    def datatype(self):
        return handle_of(datatype_class, self)

    def signature(self, items=1):
        """The basic elements of that many items, in order, with their counts."""
        cdef Py_ssize_t i
        cdef Part part
        if self.typestr:
            yield self, items
        for _ in range(items if self.part_count > 1 else 1):
            for i in range(self.part_count):
                part = self.part_table[i]
                count = (1 if self.part_count > 1 else items) * <object>part.items * part.blocks
                yield from (<TypeMap>part.inner).signature(count)

    def elements_in(self, size):
        whole, size = divmod(size, self.size) if self.size else (0, 0)
        count = whole * self.elements
        for element, available in self.signature() if size else ():
            taken = min(available, size // element.size)
            count, size = count + taken, size - taken * element.size
            if taken < available:
                break
        return <int>UNDEFINED if size else count

    def size_of_elements(self, count):
        whole, count = divmod(count, self.elements) if self.elements else (0, 0)
        size = whole * self.size
        for element, available in self.signature() if count else ():
            size, count = size + min(available, count) * element.size, count - min(available, count)
        return size


cdef inline void widen_bounds(Py_ssize_t* start, Py_ssize_t* length, bint known, Py_ssize_t low,
                              Py_ssize_t high) noexcept:
    if known:
        low, high = min(low, start[0]), max(high, start[0] + length[0])
    start[0], length[0] = low, high - low


cdef inline bint repeat_run(Run* run, Py_ssize_t times, Py_ssize_t stride) noexcept:
    """Make one run of that many, if they can be one."""
    if times == 1:
        pass
    elif run.count == 1 and run.length == stride:
        run.length *= times
    elif run.count == 1:
        run.count, run.stride = times, stride
    elif run.count * run.stride == stride:
        run.count *= times
    else:
        return False
    return True


cdef object datatype_class = None


def define_datatype_class(cls):
    global datatype_class
    datatype_class = cls
