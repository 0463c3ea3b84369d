# Each message of a collective says which call it belongs to, so ranks that disagree get an error, not wrong data.

cdef enum Collective:
    BARRIER = 1
    BCAST, GATHER, SCATTER, ALLGATHER, ALLTOALL, NEIGHBOUR_ALLGATHER, NEIGHBOUR_ALLTOALL
    REDUCE_TO_ROOT, ALLREDUCE, REDUCE_SCATTER, SCAN, EXSCAN
    OF_OBJECTS = 16

cdef tuple COLLECTIVE_NAMES = (None, "Barrier", "Bcast", "Gather", "Scatter", "Allgather", "Alltoall",
                               "Neighbor_allgather", "Neighbor_alltoall", "Reduce", "Allreduce", "Reduce_scatter",
                               "Scan", "Exscan")

cdef enum:
    NO_ROOT = 0x7fffff
    CONTINUED = 15 << 23  # in place of the operation, in a Slice that is not the last
    ROUTED = 1 << 23  # in place of the operation, in an all-to-all whose blocks are small enough for that
    ANOTHER_SIZE = -2


cdef str name_collective(uint32_t signature, Py_ssize_t size):
    """A signature travels in each message of a collective: kind:5 | operation:4 | root:23."""
    cdef int kind = signature >> 27 & ~OF_OBJECTS, op = signature >> 23 & 15, root = signature & NO_ROOT
    if not BARRIER <= kind <= EXSCAN:
        return "an unknown collective"
    name = COLLECTIVE_NAMES[kind].lower() if signature >> 27 & OF_OBJECTS else COLLECTIVE_NAMES[kind]
    details = (f", op={OP_NAMES[op]}" if kind >= REDUCE_TO_ROOT and op <= OP_NO_OP else "") + (
        "" if root == NO_ROOT else f", root={root}")
    if size != -1 and kind != BARRIER:
        details += ", another size" if size == ANOTHER_SIZE else f", {size} bytes"
    return f"{name}({details[2:]})"


cdef str disagreement(int rank, uint32_t signature, Py_ssize_t size, int other, uint32_t other_signature,
                      Py_ssize_t other_size):
    return (f"the ranks disagree on a collective: rank {rank} called {name_collective(signature, size)}, "
            f"but rank {other} called {name_collective(other_signature, other_size)}")


cdef str stray_collective(Context context):
    """A message that none of the completed collectives took shows that its sender made another call."""
    cdef Arrival stray = find_unexpected(context.id + COLLECTIVE, ANY_SOURCE, ANY_TAG)
    if stray is None or context.unfinished:
        return None
    cdef uint32_t age = (context.sequence - stray.header.tag) & 0x7fffffff
    if age >> 30:  # its sender is ahead
        return None
    discard(stray)
    cdef uint32_t mine = context.signatures[stray.header.tag % REMEMBERED_COLLECTIVES]
    return disagreement(context.rank, mine if age < REMEMBERED_COLLECTIVES else 0, -1, stray.header.source,
                        stray.header.signature, stray.size if mine == stray.header.signature else -1)


def find_disagreement(Context context):
    return stray_collective(context)


@cython.no_gc
@cython.final
@cython.internal
cdef class CollectiveReceive(Receive):
    cdef uint32_t signature
    cdef bint exact  # any other size is an error
    cdef size_t whole_size  # of the collective's buffer, or 0

    cdef size_t accept(self, Header* header, size_t size) except? 0:
        if header.signature == self.signature and (size == self.data.size or not self.exact):
            return Receive.accept(self, header, size)
        cdef Py_ssize_t own = -1, theirs = -1
        if self.exact:  # a slice's size says little of the other rank's buffer
            own = self.whole_size or self.data.size
            if own == self.data.size and header.signature & CONTINUED != CONTINUED:
                theirs = size
            elif size != self.data.size or self.signature | CONTINUED == header.signature | CONTINUED:
                theirs = ANOTHER_SIZE
        if self.signature >> 27 == ALLTOALL and self.signature ^ header.signature == ROUTED:
            own, theirs = self.whole_size or self.data.size, ANOTHER_SIZE
        self.error = errors.ERR_TRUNCATE if header.signature == self.signature else errors.ERR_OTHER
        self.reason = disagreement(self.context.rank, self.signature, own, header.source, header.signature, theirs)
        return 0
