# A job's shared memory on one node: one sparse memfd with a region per rank, and a heap behind them.
#
#   page 0    SegmentHeader
#   region    Mailbox | boards | the inbox's claim words | the inbox | rings, one per busy sender | cells
#   heap      blocks of Alloc_mem and of shared windows; offsets are never used twice

cdef enum:
    BOARD_AREA = 3 * PAGE  # left to the collectives
    CELL_PAYLOAD = 32 * KiB
    CELL_SIZE = CELL_PAYLOAD + 2 * LINE  # a line for the count of readers, and one to align the payload

cdef enum:
    AWAKE, ASLEEP, ASLEEP_FOR_ROOM

cdef struct SegmentHeader:
    uint64_t heap_size
    uint64_t born  # when the segment was first mapped
    uint64_t spare_bytes  # what the ranks keep for reuse

cdef struct RingControl:
    uint64_t writer  # a process name, or 0
    char apart[120]
    uint64_t consumed
    char apart2[120]

cdef struct Mailbox:  # words that different processes write lie in different pairs of cache lines
    uint64_t sleeping
    uint64_t pid
    uint64_t token  # a random word, which a peer must find at `token_address` to trust `pid`
    uint64_t token_address
    Doorbell doorbell
    uint64_t room_wanted
    uint64_t ring_demand  # of the busiest sender that has no ring: see SharedLink.review_ring
    char apart[112]
    uint64_t awaited_offers
    char apart2[120]
    uint64_t copy_cursor  # see copy_shared
    char apart3[120]
    uint64_t inbox_head
    char apart4[120]
    uint64_t inbox_consumed
    char apart5[120]
    uint64_t cells_taken  # a bit each
    char apart6[120]
    RingControl rings[MOST_RINGS]

cdef struct CellCache:  # the free cells that this rank has taken for itself
    uint32_t cells[MOST_CELLS]  # the warmest last
    int count, limit
    int home, other  # regions to take more from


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
    cdef size_t size, region_size, inbox_size, ring_size, rings_offset
    cdef int ranks, rings, cells_per_rank
    cdef char* cells  # of the first region
    cdef CellCache cache
    cdef SegmentHeader* header
    cdef dict mappings  # offset -> Mapping, of other ranks' heap blocks
    cdef Mapping latest

    def __cinit__(self, int fd, int ranks):
        """Map the segment of a job with `ranks` ranks on this node, and take over `fd`."""
        self.fd = fd
        self.ranks = ranks
        self.mappings = {}
        cdef Tuning sizes = tuning_for(ranks, False)
        self.rings, self.ring_size, self.inbox_size = sizes.rings, sizes.ring_size, sizes.inbox_size
        self.cells_per_rank = sizes.cells
        self.cache.limit = self.cells_per_rank // 2  # so that caches alone never use up the cells
        self.rings_offset = PAGE + BOARD_AREA + self.inbox_size // 8 + self.inbox_size
        cdef size_t cells_offset = self.rings_offset + self.rings * self.ring_size
        self.region_size = (cells_offset + self.cells_per_rank * CELL_SIZE + PAGE - 1) // PAGE * PAGE
        self.size = PAGE + ranks * self.region_size
        extend_file(fd, self.size)
        self.base = map_shared(fd, 0, self.size)
        self.header, self.cells = <SegmentHeader*>self.base, self.base + PAGE + cells_offset
        shared_replace(&self.header.born, 0, <uint64_t>(now() * 1e9))

    def __dealloc__(self):
        if self.base != NULL:
            munmap(self.base, self.size)
        close(self.fd)

    cdef inline Mailbox* mailbox(self, int local_rank) noexcept:
        return <Mailbox*>(self.base + PAGE + local_rank * self.region_size)

    cdef inbox inbox_of(self, Mailbox* mailbox) noexcept:
        cdef char* claims = <char*>mailbox + PAGE + BOARD_AREA
        return inbox_view(claims + self.inbox_size // 8, claims, &mailbox.inbox_head, &mailbox.inbox_consumed,
                          self.inbox_size // LINE)

    cdef ring ring_of(self, Mailbox* mailbox, int index) noexcept:
        return ring_view(<char*>mailbox + self.rings_offset + index * self.ring_size, &mailbox.rings[index].consumed,
                         self.ring_size // LINE)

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
            if len(self.mappings) >= tuning.cached_mappings:
                del self.mappings[next(iter(self.mappings))]
        self.mappings[offset] = self.latest = mapping
        return mapping


cdef dict segments = {}  # by Job
cdef Segment my_segment = None
cdef Mailbox* my_mailbox = NULL


cdef inline void wake(Mailbox* mailbox) noexcept:
    if mailbox.sleeping and shared_exchange(&mailbox.sleeping, AWAKE) != AWAKE:
        ring_doorbell(&mailbox.doorbell)


@cython.no_gc
@cython.final
@cython.internal
cdef class Mapping(Data):
    """Another rank's block of a segment's heap."""

    cdef uint64_t offset

    def __dealloc__(self):
        if self.address != NULL:
            munmap(self.address, self.size)
