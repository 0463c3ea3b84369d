# Cells: blocks of shared memory that change hands with the message in them.
#
# Reading a cell brings its lines into the reader's cache, where that rank can overwrite them without asking
# another CPU. So the last reader keeps a cell for its next message, and gives one back only when it has enough.
# A sender that finds none free copies into the receiver's queue, so a stalled or dead rank blocks nobody.

cdef enum:
    CELLS_AT_ONCE = 8
    REGIONS_TO_TRY = 4
    CELLS_PER_SLICE = 4  # SLICE over CELL_PAYLOAD
    ALIGN_FROM = 2 * KiB

cdef struct CellRange:  # what a queue carries in place of the bytes
    uint32_t cell
    uint16_t length
    uint8_t offset
    uint8_t shared  # the cell counts its readers

cdef int cells_held = 0


cdef inline char* cell_at(Segment pool, uint32_t cell) noexcept:
    return pool.cells + cell // MOST_CELLS * pool.region_size + cell % MOST_CELLS * CELL_SIZE


cdef inline char* bytes_of(Segment pool, CellRange piece) noexcept:
    return cell_at(pool, piece.cell) + LINE + piece.offset


cdef inline bint has_cell(Segment pool) noexcept:
    return pool.cache.count or refill_cache(pool)


@cython.cdivision(True)
cdef bint refill_cache(Segment pool) noexcept:
    cdef int _
    if not pool.cells_per_rank:
        return False
    if take_cells(pool, pool.cache.home):
        return True
    for _ in range(REGIONS_TO_TRY):
        if take_cells(pool, pool.cache.other):
            return True
        pool.cache.other = (pool.cache.other + 1) % pool.ranks
    return False


cdef bint take_cells(Segment pool, int local_rank) noexcept:
    """Take the first free cells of a region, so that few pages are ever touched."""
    cdef uint64_t* taken = &pool.mailbox(local_rank).cells_taken
    cdef uint64_t available = ~shared_load(taken) & ~<uint64_t>0 >> (MOST_CELLS - pool.cells_per_rank), rest = available
    cdef int bit, _
    for _ in range(min(<int>CELLS_AT_ONCE, max(pool.cache.limit, 1))):
        rest &= rest - 1
    available &= ~rest
    if available:
        available &= ~shared_or(taken, available)  # pairs with shared_and in release_cell
    while available:
        bit = 63 - leading_zeros(available)
        available ^= <uint64_t>1 << bit
        pool.cache.cells[pool.cache.count] = local_rank * MOST_CELLS + bit
        pool.cache.count += 1
    return pool.cache.count


cdef inline void release_cell(Segment pool, uint32_t cell) noexcept:
    shared_and(&pool.mailbox(cell // MOST_CELLS).cells_taken, ~(<uint64_t>1 << cell % MOST_CELLS))


cdef void release_cache(Segment pool) noexcept:
    """Keep no more cells: another job may still want them."""
    pool.cache.limit = 0
    while pool.cache.count:
        pool.cache.count -= 1
        release_cell(pool, pool.cache.cells[pool.cache.count])


cdef inline CellRange fill_cell(Segment pool, Data source, const char* payload, size_t length) noexcept:
    """Call after `has_cell`. A long payload keeps its offset in the cache line: see `padding_for`."""
    pool.cache.count -= 1
    path_counts.cell += 1
    cdef CellRange piece = CellRange(pool.cache.cells[pool.cache.count], length,
                                     0 if length < ALIGN_FROM else <uintptr_t>payload % LINE, False)
    source.emit(bytes_of(pool, piece), payload, length)
    return piece


cdef inline void finish_reading(Segment pool, CellRange piece, size_t earlier) noexcept:
    """The cell goes below the `earlier` ones of its message. A reply then fills each as far as it is warm."""
    cdef int place = pool.cache.count
    if piece.shared and shared_add(<uint64_t*>cell_at(pool, piece.cell), <uint64_t>-1) > 1:
        return
    if pool.cache.count < pool.cache.limit:
        while place and earlier:
            pool.cache.cells[place] = pool.cache.cells[place - 1]
            place, earlier = place - 1, earlier - 1
        pool.cache.cells[place] = piece.cell
        pool.cache.count += 1
    else:
        release_cell(pool, piece.cell)


@cython.no_gc
@cython.final
@cython.internal
cdef class Multicast(Slice):
    """Bytes that go to several ranks unchanged. The ranks of this node all read the same cells."""

    cdef CellRange pieces[CELLS_PER_SLICE]
    cdef size_t count

    def __dealloc__(self):
        self.renew()

    cdef void renew(self) noexcept:
        cdef size_t i
        for i in range(self.count if unusable is None else 0):  # a forked child owns no cells
            finish_reading(my_segment, self.pieces[i], i)
        self.count = 0

    cdef bint share(self, size_t start, size_t rest, CellRange* piece) noexcept:
        """Call after `has_cell`. Count one more reader for the cell that begins at `start`, if one can."""
        cdef size_t index = start // CELL_PAYLOAD
        if start % CELL_PAYLOAD or index > self.count or start + rest != self.size or self.size > SLICE:
            return False
        if index < self.count:
            shared_add(<uint64_t*>cell_at(my_segment, self.pieces[index].cell), 1)
            path_counts.multicast_cell += 1
        else:
            self.pieces[index] = fill_cell(my_segment, self, self.address + start, min(rest, <size_t>CELL_PAYLOAD))
            self.pieces[index].shared = True
            shared_publish(<uint64_t*>cell_at(my_segment, self.pieces[index].cell), 2)  # this object is one
            self.count += 1
        piece[0] = self.pieces[index]
        return True


@cython.no_gc
@cython.final
@cython.internal
cdef class HeldPayload(Data):
    """An unexpected message whose first bytes stay in their cells. Its own memory lists those, and has the rest."""

    cdef int count
    cdef size_t held_bytes

    def __dealloc__(self):
        if unusable is None:  # a forked child owns no cells
            self.empty_cells(None, 0)

    cdef void store_in(self, Data target, size_t size) noexcept:
        self.empty_cells(target, size)
        if size > self.held_bytes:
            target.store(self.held_bytes, self.address + self.held_bytes, size - self.held_bytes)

    cdef void empty_cells(self, Data target, size_t size) noexcept:
        global cells_held
        cdef CellRange piece
        cdef size_t offset = 0
        cdef int i
        for i in range(self.count):
            piece = (<CellRange*>self.address)[i]
            if offset < size:
                target.store(offset, bytes_of(my_segment, piece), min(<size_t>piece.length, size - offset))
            offset += piece.length
            finish_reading(my_segment, piece, i)
        cells_held -= self.count
        self.count = 0


cdef inline bint hold(Arrival arrival, CellRange piece, size_t offset) except -1:
    """Leave the bytes from `offset` of an unexpected message in their cell, if all before them are in theirs."""
    global cells_held
    cdef HeldPayload held
    if cells_held >= tuning.held_cells or piece.length < ALIGN_FROM:
        return False
    if offset == 0:
        held = HeldPayload.__new__(HeldPayload)
        held.address, held.size, held.owner = arrival.payload.address, arrival.size, arrival.payload
        arrival.payload = held
    elif type(arrival.payload) is HeldPayload and (<HeldPayload>arrival.payload).held_bytes == offset:
        held = <HeldPayload>arrival.payload
    else:
        return False
    (<CellRange*>held.address)[held.count] = piece
    held.count += 1
    held.held_bytes += piece.length
    cells_held += 1
    path_counts.held_cell += 1
    return True
