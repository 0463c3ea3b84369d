# Cells: blocks of shared memory that change hands with the message in them.
#
# Reading a cell brings its lines into the reader's cache, where that rank can overwrite them without asking
# another CPU. So the last reader keeps a cell for its own next message, and only a full stock gives cells back.
# A sender that finds none free copies into the receiver's queue, so a stalled or dead rank blocks nobody.

cdef enum:
    CELL_PAYLOAD = 32 * KiB
    CELL_SIZE = CELL_PAYLOAD + 2 * LINE  # a line for the count of readers, and one to align the payload
    MOST_CELLS = 64  # of a region: the bits of its `cells_taken`
    CELLS_AT_ONCE = 8
    REGIONS_TO_TRY = 4
    CELLS_PER_SLICE = 4
    SLICE = CELLS_PER_SLICE * CELL_PAYLOAD  # what a collective on a node handles at a time: it stays in the cache
    MOST_HELD = 48  # by unexpected messages

cdef struct Piece:  # what a queue carries in place of the bytes
    uint32_t cell
    uint16_t length
    uint8_t offset
    uint8_t shared  # the cell counts its readers

cdef struct Stock:
    uint32_t cells[MOST_CELLS]  # the warmest last
    int count, limit
    int home, other  # regions to take more from

cdef int cells_held = 0


cdef inline char* cell_at(Segment pool, uint32_t cell) noexcept:
    return pool.cells + cell // MOST_CELLS * pool.region_size + cell % MOST_CELLS * CELL_SIZE


cdef inline char* bytes_of(Segment pool, Piece piece) noexcept:
    return cell_at(pool, piece.cell) + LINE + piece.offset


cdef inline bint has_cell(Segment pool) noexcept:
    return pool.stock.count or restock(pool)


@cython.cdivision(True)
cdef bint restock(Segment pool) noexcept:
    cdef int _
    if take_cells(pool, pool.stock.home):
        return True
    for _ in range(REGIONS_TO_TRY):
        if take_cells(pool, pool.stock.other):
            return True
        pool.stock.other = (pool.stock.other + 1) % pool.ranks
    return False


cdef bint take_cells(Segment pool, int slot) noexcept:
    """Take the first free cells of a region, so that few pages are ever touched."""
    cdef uint64_t* taken = &pool.mailbox(slot).cells_taken
    cdef uint64_t available = ~shared_load(taken) & ~<uint64_t>0 >> (MOST_CELLS - pool.cells_per_rank), rest = available
    cdef int bit, _
    for _ in range(min(<int>CELLS_AT_ONCE, max(pool.stock.limit, 1))):
        rest &= rest - 1
    available &= ~rest
    if available:
        available &= ~shared_or(taken, available)  # pairs with shared_and in release_cell
    while available:
        bit = 63 - leading_zeros(available)
        available ^= <uint64_t>1 << bit
        pool.stock.cells[pool.stock.count] = slot * MOST_CELLS + bit
        pool.stock.count += 1
    return pool.stock.count


cdef inline void release_cell(Segment pool, uint32_t cell) noexcept:
    shared_and(&pool.mailbox(cell // MOST_CELLS).cells_taken, ~(<uint64_t>1 << cell % MOST_CELLS))


cdef void release_stock(Segment pool) noexcept:
    """Keep no more cells: another job may still want them."""
    pool.stock.limit = 0
    while pool.stock.count:
        pool.stock.count -= 1
        release_cell(pool, pool.stock.cells[pool.stock.count])


cdef inline Piece fill_cell(Segment pool, Data source, const char* payload, size_t length) noexcept:
    """Call after `has_cell`. A long payload keeps its offset in the cache line: see `padding_for`."""
    pool.stock.count -= 1
    cdef Piece piece = Piece(pool.stock.cells[pool.stock.count], length,
                             0 if length < ALIGN_FROM else <uintptr_t>payload % LINE, False)
    source.emit(bytes_of(pool, piece), payload, length)
    return piece


cdef inline void done_with(Segment pool, Piece piece, size_t earlier) noexcept:
    """The cell goes below the `earlier` ones of its message. A reply then fills each as far as it is warm."""
    cdef int place = pool.stock.count
    if piece.shared and shared_add(<uint64_t*>cell_at(pool, piece.cell), <uint64_t>-1) > 1:
        return
    if pool.stock.count < pool.stock.limit:
        while place and earlier:
            pool.stock.cells[place] = pool.stock.cells[place - 1]
            place, earlier = place - 1, earlier - 1
        pool.stock.cells[place] = piece.cell
        pool.stock.count += 1
    else:
        release_cell(pool, piece.cell)


@cython.no_gc
@cython.final
@cython.internal
cdef class Multicast(Slice):
    """Bytes that go to several ranks unchanged. The ranks of this node all read the same cells."""

    cdef Piece pieces[CELLS_PER_SLICE]
    cdef size_t count

    def __dealloc__(self):
        cdef size_t i
        for i in range(self.count if unusable is None else 0):  # a forked child owns no cells
            done_with(my_segment, self.pieces[i], i)

    cdef bint share(self, size_t start, size_t rest, Piece* piece) noexcept:
        """Call after `has_cell`. Count one more reader for the cell that begins at `start`, if one can."""
        cdef size_t index = start // CELL_PAYLOAD
        if start % CELL_PAYLOAD or index > self.count or start + rest != self.size or self.size > SLICE:
            return False
        if index < self.count:
            shared_add(<uint64_t*>cell_at(my_segment, self.pieces[index].cell), 1)
        else:
            self.pieces[index] = fill_cell(my_segment, self, self.address + start, min(rest, <size_t>CELL_PAYLOAD))
            self.pieces[index].shared = True
            shared_publish(<uint64_t*>cell_at(my_segment, self.pieces[index].cell), 2)  # this object is one
            self.count += 1
        piece[0] = self.pieces[index]
        return True


cdef Data for_many(Data data):
    """What to send instead of `data`, to several ranks in a row."""
    if type(data) is Pickled:
        (<Pickled>data).encode()
    if data.size <= CELL_FROM or data.parts is not None:
        return data
    cdef Multicast copy = Multicast.__new__(Multicast)
    copy.address, copy.size, copy.owner, copy.continued = data.address, data.size, data, is_continued(data)
    return copy


cdef inline bint hold(Arrival arrival, Piece piece, size_t missing) noexcept:
    """Leave the next bytes of an unexpected message in their cell. The Piece takes their place in the payload."""
    global cells_held
    if cells_held >= min(<int>MOST_HELD, my_segment.cells_per_rank) or piece.length < ALIGN_FROM or (
        arrival.held_bytes + missing != arrival.size
    ):
        return False
    (<Piece*>arrival.payload.address)[arrival.held] = piece
    arrival.held += 1
    arrival.held_bytes += piece.length
    cells_held += 1
    return True


cdef void empty_held(Arrival arrival, Data target, size_t room) noexcept:
    """Give up a message's cells, and store its first `room` bytes."""
    global cells_held
    cdef Piece piece
    cdef size_t offset = 0
    cdef int i
    for i in range(arrival.held):
        piece = (<Piece*>arrival.payload.address)[i]
        if offset < room:
            target.store(offset, bytes_of(my_segment, piece), min(<size_t>piece.length, room - offset))
        offset += piece.length
        done_with(my_segment, piece, i)
    cells_held -= arrival.held
    arrival.held = 0
