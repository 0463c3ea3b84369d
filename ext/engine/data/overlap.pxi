# Buffers that overlap. MPI forbids them, but programs have them, and get the result of sending a copy.

cdef inline Span reach_of(Buffer data) noexcept:
    """From the first to the last byte of the items in the user's memory."""
    if data.address == data.items or not data.size:
        return Span(data.items, data.size)
    return data.layout.reach(data.items, data.size // data.layout.size)


cdef Span reach_of_all(list buffers) noexcept:
    cdef Span one, hull = Span(NULL, 0)
    cdef char* end
    for data in buffers:
        one = reach_of(<Buffer>data)
        if not hull.size:
            hull = one
        elif one.size:
            end = max(hull.address + hull.size, one.address + one.size)
            hull.address = min(hull.address, one.address)
            hull.size = end - hull.address
    return hull


cdef inline bint overlap(Span a, Span b) noexcept:
    return a.address < b.address + b.size and b.address < a.address + a.size and a.size != 0 and b.size != 0


cdef inline bint lies_in(Data source, Span written) noexcept:
    """Items with gaps never do once they are packed."""
    return overlap(Span(source.address, source.size), written)


@cython.no_gc
@cython.final
@cython.internal
cdef class Snapshot(Data):
    """A copy of its owner."""

    cdef void renew(self) noexcept:
        copy_bytes(self.address, (<Data>self.owner).address, self.size)


cdef Data snapshot(Data source):
    cdef Snapshot copy = Snapshot.__new__(Snapshot)
    copy.owner = source
    copy.allocate(source.size)
    copy.renew()
    return copy


cdef inline Data clear_of(Data source, Span written):
    """`source`, or a copy if writing there could change it."""
    return snapshot(source) if lies_in(source, written) else source


cdef inline Data operand_for(Buffer target, Buffer source):
    """A reduction can work in place, but not on operands that are shifted against each other."""
    return target if source.address == target.address else clear_of(source, reach_of(target))
