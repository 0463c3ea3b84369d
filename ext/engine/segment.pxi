# A job's shared memory on one node: one sparse memfd with a region per rank, and a heap behind them.
#
#   page 0    the heap's counter, when the segment was first mapped, and the bytes that ranks keep as spares
#   region    Mailbox | the inbox's claim words | the inbox | rings, one per busy sender | cells
#   heap      blocks of Alloc_mem and of shared windows; offsets are never used twice

cdef enum:
    MOST_RINGS = 16
    BOARDS = 24
    BOARD_RANKS = 32
    CROWDED_BOARD_RANKS = 256  # there a tree would cost a round of the scheduler for each level
    POSTING_SIZE = 560
    POSTINGS = 4
    CACHED_MAPPINGS = 32

cdef enum:
    AWAKE, ASLEEP, ASLEEP_FOR_ROOM

cdef struct RingControl:
    uint64_t writer  # a process name, or 0
    char apart[120]
    uint64_t consumed
    uint64_t declined  # the end of the latest loan that the reader could not map
    char apart2[112]

cdef struct Posting:  # see board.pxi
    uint64_t round
    uint32_t signature
    uint16_t size
    uint16_t cpu
    char payload[POSTING_SIZE]  # or if it is larger, a Piece

cdef struct Mailbox:  # words that different processes write lie in different pairs of cache lines
    uint64_t sleeping
    uint64_t pid
    uint64_t token  # a random word, which a peer must find at `token_address` to trust `pid`
    uint64_t token_address
    uint64_t doorbell_size
    char doorbell[88]
    uint64_t room_wanted
    char apart[120]
    uint64_t attended_through  # the rank is waiting for all of its offers up to this id
    char apart6[120]
    uint64_t copy_cursor  # ticket:32 | chunks claimed from the back:16 | from the front:16
    char apart2[120]
    uint64_t inbox_head
    char apart3[120]
    uint64_t inbox_consumed
    char apart4[120]
    uint64_t cells_taken  # a bit each
    char apart5[120]
    RingControl rings[MOST_RINGS]
    Posting postings[BOARDS][POSTINGS]

cdef struct Board:
    int size, rank
    uint64_t round
    bint lending  # the latest posting is in `piece`
    Piece piece
    bint unread  # the latest round was interrupted
    Posting* postings[CROWDED_BOARD_RANKS]
    Mailbox* mailboxes[CROWDED_BOARD_RANKS]


cdef char* map_shared(int fd, size_t offset, size_t size) except NULL:
    cdef void* address = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, offset)
    if address == MAP_FAILED:
        PyErr_SetFromErrno(OSError)
    return <char*>address


cdef int extend_file(int fd, size_t size) except -1:
    # Unlike ftruncate, this cannot shrink the file under a rank that has just grown it.
    if fallocate(fd, 0, size - 1, 1):
        PyErr_SetFromErrno(OSError)
    return 0


@cython.no_gc
@cython.final
cdef class Segment:
    cdef int fd
    cdef char* base
    cdef size_t size, region_size, inbox_size, ring_size
    cdef int ranks, rings, cells_per_rank
    cdef char* cells  # of the first region
    cdef Stock stock
    cdef uint64_t born
    cdef dict mappings  # offset -> Mapping, of other ranks' heap blocks
    cdef Mapping latest

    def __cinit__(self, int fd, int ranks):
        """Map the segment of a job with `ranks` ranks on this node, and take over `fd`."""
        self.fd = fd
        self.ranks = ranks
        self.mappings = {}
        if ranks <= 64:
            self.rings, self.ring_size, self.inbox_size = MOST_RINGS, 64 * KiB, 2 * MiB
        else:
            self.rings, self.ring_size, self.inbox_size = 8, 32 * KiB, 512 * KiB
        self.cells_per_rank = MOST_CELLS if ranks <= 64 else 24 if ranks <= 128 else 3
        self.stock.limit = self.cells_per_rank // 2  # so that stocks alone never use up the cells
        cdef size_t queues = PAGE + self.inbox_size // 8 + self.inbox_size + self.rings * self.ring_size
        self.region_size = queues + (self.cells_per_rank * CELL_SIZE + PAGE - 1) // PAGE * PAGE
        self.size = PAGE + ranks * self.region_size
        extend_file(fd, self.size)
        self.base = map_shared(fd, 0, self.size)
        shared_replace(<uint64_t*>self.base + 1, 0, <uint64_t>(now() * 1e9))
        self.born = shared_load(<uint64_t*>self.base + 1)
        self.cells = self.base + PAGE + queues

    def __dealloc__(self):
        if self.base != NULL:
            munmap(self.base, self.size)
        close(self.fd)

    cdef inline Mailbox* mailbox(self, int slot) noexcept:
        return <Mailbox*>(self.base + PAGE + slot * self.region_size)

    cdef inbox inbox_of(self, Mailbox* mailbox) noexcept:
        cdef char* claims = <char*>mailbox + PAGE
        return inbox_view(claims + self.inbox_size // 8, claims, &mailbox.inbox_head, &mailbox.inbox_consumed,
                          self.inbox_size // LINE)

    cdef ring ring_of(self, Mailbox* mailbox, int index) noexcept:
        cdef char* rings = <char*>mailbox + PAGE + self.inbox_size // 8 + self.inbox_size
        return ring_view(rings + index * self.ring_size, &mailbox.rings[index].consumed, self.ring_size // LINE)

    cdef Mapping map(self, uint64_t offset, size_t size):
        cdef Mapping mapping = Mapping.__new__(Mapping)
        mapping.address = map_shared(self.fd, offset, size)
        mapping.size, mapping.offset = size, offset
        return mapping

    cdef Mapping cached(self, uint64_t offset, size_t size):
        if self.latest is not None and self.latest.offset == offset:
            return self.latest
        cdef Mapping mapping = self.mappings.pop(offset, None)
        if mapping is None:
            mapping = self.map(offset, size)
            if len(self.mappings) == CACHED_MAPPINGS:
                del self.mappings[next(iter(self.mappings))]
        self.mappings[offset] = self.latest = mapping
        return mapping


cdef Segment my_segment = None


@cython.no_gc
@cython.final
@cython.internal
cdef class Mapping(Data):
    """Another rank's block of a segment's heap."""

    cdef uint64_t offset

    def __dealloc__(self):
        if self.address != NULL:
            munmap(self.address, self.size)
