# The blocks of all ranks in one buffer, so that those of a node, or of several, are one message.

@cython.final
@cython.internal
cdef class Row:
    """A buffer that has a block for each rank, without an object for each."""

    cdef Data whole
    cdef size_t size  # of each block, if they are equal
    cdef list offsets  # otherwise: where each begins, and where the last ends
    cdef bint is_copy

    cdef inline size_t offset(self, size_t position) except? 0:
        return position * self.size if self.offsets is None else self.offsets[position]

    cdef inline Data between(self, size_t start, size_t end):
        return self.whole.slice(self.offset(start), self.offset(end) - self.offset(start))

    def __getitem__(self, size_t position):
        return self.between(position, position + 1)


cdef Row row_of_equal(Data whole, size_t size):
    cdef Row row = Row.__new__(Row)
    row.whole, row.size = whole, size
    return row


cdef Row row_of_sizes(Data whole, list sizes):
    cdef Row row = Row.__new__(Row)
    cdef size_t size, offset = 0
    row.whole, row.offsets = whole, [0]
    for size in sizes:
        offset += size
        row.offsets.append(offset)
    return row


cdef Row row_for(NodeOrder nodes, list blocks):
    """In the NodeOrder. It is the blocks' own memory if they lie in that order with no gaps."""
    cdef Row row = Row.__new__(Row)
    cdef Data block, first = nothing
    cdef size_t offset = 0
    row.offsets = [0]
    for rank in nodes.ranks:
        block = blocks[rank]
        if not offset:
            first = block
        row.is_copy |= block.size and block.address != first.address + offset
        offset += block.size
        row.offsets.append(offset)
    row.whole = new_data(offset) if row.is_copy else borrow(first.address, offset, first)
    return row
