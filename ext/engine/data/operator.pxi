# MPI.Op as the engine sees it: applied to buffers, to objects, or to a message while it arrives.

cdef inline bint is_defined(int op, int element) noexcept:
    """Whether there is a kernel for that."""
    if op >= OP_MAXLOC:
        return I2_INT <= element <= F16_INT
    return op != OP_USER and MIXED < element <= (
        BOOLEAN if op >= OP_BAND else C32 if op == OP_SUM or op == OP_PROD else F16)


cdef class Operator:
    """The state of an MPI.Op: one of the built-in operations, or a user's function."""

    cdef readonly int code
    cdef readonly object function
    cdef readonly bint commutative

    def __init__(self, int code, function=None, bint commutative=True):
        self.code = code
        self.function = function
        self.commutative = commutative

    @property
    def predefined(self):
        return self.code != OP_USER

    cpdef object apply(self, x, y):
        """Combine two Python objects."""
        cdef int op = self.code
        if op == OP_SUM:
            return x + y
        if op == OP_MAX:
            return y if y > x else x
        if op == OP_MIN:
            return y if y < x else x
        if op == OP_PROD:
            return x * y
        if op == OP_LAND:
            return bool(x) and bool(y)
        if op == OP_LOR:
            return bool(x) or bool(y)
        if op == OP_LXOR:
            return bool(x) != bool(y)
        if op == OP_BAND:
            return x & y
        if op == OP_BOR:
            return x | y
        if op == OP_BXOR:
            return x ^ y
        if op == OP_MAXLOC or op == OP_MINLOC:
            (a, a_index), (b, b_index) = x, y
            if (b > a if op == OP_MAXLOC else b < a) or (a == b and b_index < a_index):
                return b, b_index
            return a, a_index
        if op == OP_USER:
            return self.function(x, y, None)
        return y if op == OP_REPLACE else x

    cdef int check(self, Layout layout) except -1:
        if OP_USER < self.code < OP_REPLACE and layout.size and not is_defined(self.code, layout.element):
            raise MPIError(errors.ERR_OP, f"MPI.{OP_NAMES[self.code]} is not defined for {layout}")
        return 0

    cdef int combine(self, Data out, Data left, Data right, Layout layout) except -1:
        """out = left op right. `out` may be either of the two."""
        if type(out) is Pickled:
            value = self.apply((<Pickled>left).load(), (<Pickled>right).load())
            (<Pickled>out).hold(value)
        elif out.size == 0:
            pass
        elif self.code == OP_USER:
            self.call_function(out, left, right, layout)
        elif out.size < MiB:
            combine_vectorised(self.code, layout.element, out.address, left.address, right.address, out.size)
        else:
            with nogil:
                combine_vectorised(self.code, layout.element, out.address, left.address, right.address, out.size)
        return 0

    cdef int call_function(self, Data out, Data left, Data right, Layout layout) except -1:
        """The function expects the datatype's own layout, and leaves its result in the second buffer."""
        cdef Py_ssize_t count = out.size // layout.size, before = max(-layout.true_lb, 0)
        cdef Py_ssize_t size = max(count * layout.extent,
                                   (count - 1) * layout.extent + layout.true_lb + layout.true_extent)
        cdef Data a = new_data(before + size).slice(before, size), b = new_data(before + size).slice(before, size)
        layout.transfer(a.address, left.address, 0, out.size, True)
        layout.transfer(b.address, right.address, 0, out.size, True)
        self.function(buffer_over(a, None, False), buffer_over(b, None, False), layout.datatype())
        layout.transfer(b.address, out.address, 0, out.size, False)
        return 0

    def reduce_local(self, source_spec, target_spec):
        cdef Buffer source = parse_buffer(source_spec, False), target = parse_buffer(target_spec, True)
        check_alike(source, target)
        self.check(target.layout)
        target.pack()
        self.combine(target, operand_for(target, source), target, target.layout)
        target.filled(target.size)


@cython.no_gc
@cython.final
@cython.internal
cdef class Operand(Slice):
    """A message that is combined with `mine` into `out`, as far as possible while it arrives."""

    cdef Data out, mine
    cdef bint comes_first
    cdef bint overwrites_sent  # `out` must wait for the sends before it
    cdef Operator operator
    cdef Layout layout

    @cython.cdivision(True)
    cdef void absorb(self, const char* source, size_t size) noexcept:
        """An item that is cut in two waits at `address` for its other part."""
        cdef size_t unit = self.layout.size, start = self.absorbed
        cdef size_t head = min((unit - start % unit) % unit, size) if start else 0, tail = (size - head) % unit
        self.absorbed += size
        if head:
            memmove(self.address + start, source, head)
            if (start + head) % unit == 0:
                self.apply(self.address + start + head - unit, start + head - unit, unit)
        self.apply(source + head, start + head, size - head - tail)
        if tail:
            memmove(self.address + self.absorbed - tail, source + size - tail, tail)

    cdef inline void apply(self, const char* theirs, size_t offset, size_t size) noexcept:
        cdef const char* mine = self.mine.address + offset
        combine_vectorised(self.operator.code, self.layout.element, self.out.address + offset,
                           theirs if self.comes_first else mine, mine if self.comes_first else theirs, size)

    @cython.cdivision(True)
    cdef int combine_rest(self) except -1:
        if self.absorbed == self.size:
            return 0
        cdef size_t start = self.absorbed - self.absorbed % self.layout.size, size = self.size - start
        cdef Data theirs = self.slice(start, size), mine = self.mine.slice(start, size)
        return self.operator.combine(self.out.slice(start, size), theirs if self.comes_first else mine,
                                     mine if self.comes_first else theirs, self.layout)


cdef int check_alike(Buffer sent, Buffer received) except -1:
    if sent.layout is not received.layout and sent.layout.element != received.layout.element:
        raise ValueError(f"the buffers of a reduction must have one datatype, found {sent.layout} "
                         f"and {received.layout}")
    if sent.size != received.size:
        raise ValueError(f"the buffers of a reduction must have one size, found {sent.size} and {received.size} bytes")
    return 0


@cython.final
@cython.internal
cdef class Callable(Operator):
    """A plain function of two objects, which the object reductions take in place of an MPI.Op."""

    cpdef object apply(self, x, y):
        return self.function(x, y)


cdef Operator summation = Operator(OP_SUM)


cdef inline Operator operator_of(op, bint objects):
    if op is None:
        return summation
    if isinstance(op, Handle) and isinstance((<Handle>op)._state, Operator):
        return <Operator>(<Handle>op)._state
    if isinstance(op, Handle):
        raise MPIError(errors.ERR_OP, "the operation is null or freed")
    if objects and callable(op):
        return Callable(OP_USER, op, False)
    raise TypeError(f"expected an MPI.Op, found {type(op).__name__}")
