# The shape of a Cartesian communicator.

@cython.final
cdef class Grid:
    cdef readonly list dims, periods

    has_directions = True

    def __init__(self, list dims not None, list periods not None):
        self.dims, self.periods = dims, periods

    @cython.cdivision(True)
    cpdef list coords(self, int rank):
        cdef list coords = [0] * len(self.dims)
        cdef Py_ssize_t axis
        cdef int size
        for axis in range(len(self.dims) - 1, -1, -1):
            size = self.dims[axis]
            coords[axis] = rank % size
            rank //= size
        return coords

    cdef int rank(self, list coords) except -2:
        """PROC_NULL for a place outside."""
        cdef Py_ssize_t axis, size, position, rank = 0
        for axis in range(len(self.dims)):
            size, position = self.dims[axis], coords[axis]
            if not 0 <= position < size and not self.periods[axis]:
                return PROC_NULL
            rank = rank * size + position % size
        return rank

    cdef int shift(self, int rank, Py_ssize_t axis, int64_t distance) except -2:
        cdef int64_t size = self.dims[axis], step = 1, position
        cdef Py_ssize_t inner
        for inner in range(axis + 1, len(self.dims)):
            step *= <int64_t>self.dims[inner]
        position = rank // step % size
        if not 0 <= position + distance < size and not self.periods[axis]:
            return PROC_NULL
        return rank + ((position + distance) % size - position) * step

    def sub(self, Members members not None, list keep not None):
        """The members that differ from this rank only along the axes that are kept."""
        cdef list ranks = [0]
        for size, kept, own in zip(self.dims, keep, self.coords(members.rank)):
            ranks = [rank * size + position for rank in ranks for position in (range(size) if kept else [own])]
        return new_members([members.names[rank] for rank in ranks])

    def neighbours(self, int rank):
        ranks = [self.shift(rank, axis, distance) for axis in range(len(self.dims)) for distance in (-1, 1)]
        return ranks, list(ranks)


cdef inline Grid grid_of(Context context):
    return <Grid?>context.topology


cdef tuple shifted(Context context, Py_ssize_t direction, int distance):
    cdef Grid grid = grid_of(context)
    if not 0 <= direction < len(grid.dims):
        raise context.error(errors.ERR_DIMS, f"the grid has no direction {direction}")
    return grid.shift(context.rank, direction, -<int64_t>distance), grid.shift(context.rank, direction, distance)


cdef list coords_of(Context context, int rank):
    if not 0 <= rank < context.local.size:
        raise context.error(errors.ERR_RANK, f"there is no rank {rank} among {context.local.size}")
    return grid_of(context).coords(rank)


cdef object rank_at(Context context, coords):
    cdef Grid grid = grid_of(context)
    cdef int rank = grid.rank(integer_list(coords, len(grid.dims), "coordinates"))
    if rank == PROC_NULL:
        raise context.error(errors.ERR_ARG, f"{list(coords)} lies outside the grid of {grid.dims}")
    return rank
