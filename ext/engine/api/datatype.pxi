# The calls of MPI.Datatype that programs make in loops.

cdef inline TypeMap made_by(str combiner, TypeMap base, tuple arguments, Py_ssize_t parts=1):
    cdef TypeMap result = TypeMap.__new__(TypeMap)
    result.combiner, result.base, result.arguments = combiner, base, arguments
    result.reserve(parts, None)
    return result


@cython.no_gc
cdef class TypeHandle(Handle):
    """The compiled part of MPI.Datatype."""

    _kind = "Datatype"

    def _live(self):
        return self.live()

    cdef inline TypeMap live(self):
        if self._state is None:
            raise MPIError(errors.ERR_TYPE, "the Datatype is null or freed")
        return <TypeMap>self._state

    @classmethod
    def _make(cls, TypeMap state not None, str combiner, TypeMap base, *arguments):
        state.combiner, state.base, state.arguments = combiner, base, arguments
        return handle_of(cls, state)

    def Create_contiguous(self, count):
        cdef TypeMap result = made_by("CONTIGUOUS", self.live(), (integer(count),))
        result.add(result.base, result.arguments[0], 0, 1, 0)
        return handle_of(type(self), result)

    cdef object vector(self, str combiner, Py_ssize_t unit, count, blocklength, stride):
        count, blocklength, stride = integer(count), integer(blocklength), integer(stride)
        cdef TypeMap result = made_by(combiner, self.live(), (count, blocklength, stride))
        result.add(result.base, blocklength, 0, count, bytes_in(stride, unit))
        return handle_of(type(self), result)

    def Create_vector(self, count, blocklength, stride):
        return self.vector("VECTOR", self.live().extent, count, blocklength, stride)

    def Create_hvector(self, count, blocklength, stride):
        return self.vector("HVECTOR", 1, count, blocklength, stride)

    cdef object indexed(self, str combiner, Py_ssize_t unit, lengths, displacements, bint alike):
        cdef list starts = integer_list(displacements)
        cdef Py_ssize_t i
        lengths = integer(lengths) if alike else integer_list(lengths, len(starts), "block lengths")
        cdef TypeMap result = made_by(combiner, self.live(), (lengths, starts), len(starts))
        for i in range(len(starts)):
            result.add(result.base, lengths if alike else (<list>lengths)[i], bytes_in(starts[i], unit), 1, 0)
        return handle_of(type(self), result)

    def Create_indexed(self, blocklengths, displacements):
        return self.indexed("INDEXED", self.live().extent, blocklengths, displacements, False)

    def Create_hindexed(self, blocklengths, displacements):
        return self.indexed("HINDEXED", 1, blocklengths, displacements, False)

    def Create_indexed_block(self, blocklength, displacements):
        return self.indexed("INDEXED_BLOCK", self.live().extent, blocklength, displacements, True)

    def Create_hindexed_block(self, blocklength, displacements):
        return self.indexed("HINDEXED_BLOCK", 1, blocklength, displacements, True)

    @classmethod
    def Create_struct(cls, blocklengths, displacements, datatypes):
        cdef list types = [(<TypeHandle?>datatype).live() for datatype in datatypes]
        cdef list lengths = integer_list(blocklengths, len(types), "block lengths")
        cdef list starts = integer_list(displacements, len(types), "displacements")
        cdef TypeMap result = made_by("STRUCT", None, (lengths, starts, types), len(types))
        cdef Py_ssize_t i
        for i in range(len(types)):
            result.add(types[i], lengths[i], starts[i], 1, 0)
        result.pad()
        return handle_of(cls, result)

    def Create_subarray(self, sizes, subsizes, starts, int order=ORDER_C):
        cdef list whole = integer_list(sizes)
        cdef list parts = integer_list(subsizes, len(whole), "subsizes")
        cdef list firsts = integer_list(starts, len(whole), "starts")
        cdef TypeMap inner = self.live(), outer
        cdef Py_ssize_t i, axis, size, part, first
        for i in range(len(whole)):
            axis = len(whole) - 1 - i if order == ORDER_C else i
            size, part, first = whole[axis], parts[axis], firsts[axis]
            if not (0 <= first <= size and 0 <= part <= size - first):
                raise MPIError(errors.ERR_ARG, f"a subarray of {parts} from {firsts} does not lie in {whole}")
            outer = made_by("SUBARRAY", inner, ())
            outer.add(inner, part, bytes_in(first, inner.extent), 1, 0)
            outer.resize(0, bytes_in(size, inner.extent))
            inner = outer
        if not whole:
            inner = TypeMap([(inner, 1, 0, 1, 0)])
        inner.inners = inner.base or inner.inners
        inner.combiner, inner.base, inner.arguments = "SUBARRAY", self.live(), (whole, parts, firsts, order)
        return handle_of(type(self), inner)

    def Create_resized(self, lb, extent):
        cdef TypeMap result = made_by("RESIZED", self.live(), (integer(lb), integer(extent)))
        result.add(result.base, 1, 0, 1, 0)
        result.resize(result.arguments[0], result.arguments[1])
        return handle_of(type(self), result)

    def Commit(self):
        self.live().committed = True
        return self

    def Free(self):
        cdef TypeMap state = self.live()
        if state.predefined:
            raise MPIError(errors.ERR_TYPE, f"{state} is predefined, and cannot be freed")
        if state.cached_attributes:
            self._delete_attributes()
        self.release()

    def Get_size(self):
        return self.live().size

    def Get_extent(self):
        return self.live().lb, self.live().extent

    @property
    def size(self):
        return self.live().size

    @property
    def extent(self):
        return self.live().extent
