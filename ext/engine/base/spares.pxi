# Freed blocks that are kept for reuse, because fresh pages cost more to fault in than to fill.
#
# A node's ranks share one budget. Each claims a part of it as it needs one, and gives that back with its blocks
# once they have lain unused for a while.

cdef enum:
    SPARE_BLOCKS = 24
    SPARE_BYTES_PER_RANK = 64 * MiB
    SPARE_BYTES_PER_NODE = 256 * MiB

cdef double SPARE_SECONDS = 1

cdef struct HeapBlock:
    uint64_t offset  # in the segment's file; 0 for private memory
    uint64_t size
    char* address

ctypedef void (*Release)(HeapBlock block) noexcept

cdef struct Spare:
    HeapBlock block
    Release release  # also tells the kinds of memory apart
    double since

cdef Spare spares[SPARE_BLOCKS]  # the oldest first
cdef int spare_count = 0
cdef size_t spare_bytes = 0, claimed_bytes = 0
cdef uint64_t claimed_alone = 0
cdef uint64_t* claimed_on_node = &claimed_alone


cdef inline HeapBlock remove_spare(int index) noexcept:
    global spare_count, spare_bytes
    cdef HeapBlock block = spares[index].block
    spare_count -= 1
    spare_bytes -= block.size
    memmove(spares + index, spares + index + 1, (spare_count - index) * sizeof(Spare))
    return block


cdef inline void release_oldest_spare() noexcept:
    cdef Release release = spares[0].release
    release(remove_spare(0))


cdef HeapBlock take_spare(size_t size, Release release) noexcept:
    """The warmest block of about that size; its address is NULL if there is none."""
    cdef int index
    for index in range(spare_count - 1, -1, -1):
        if spares[index].release == release and size <= spares[index].block.size <= size + size // 2:
            return remove_spare(index)
    return HeapBlock(0, 0, NULL)


cdef bint claim_spare_bytes(size_t total) noexcept:
    """Whether this rank may keep that much."""
    global claimed_bytes
    cdef uint64_t seen
    while claimed_bytes < total <= SPARE_BYTES_PER_RANK:
        seen = shared_load(claimed_on_node)
        if seen + total - claimed_bytes > SPARE_BYTES_PER_NODE:
            break
        if shared_replace(claimed_on_node, seen, seen + total - claimed_bytes):
            claimed_bytes = total
    return total <= claimed_bytes


cdef void keep_spare(HeapBlock block, Release release) noexcept:
    global spare_count, spare_bytes
    if not claim_spare_bytes(block.size):
        release(block)
        return
    while spare_count == SPARE_BLOCKS or not claim_spare_bytes(spare_bytes + block.size):
        release_oldest_spare()
    spares[spare_count] = Spare(block, release, coarse_now())
    spare_count += 1
    spare_bytes += block.size


cdef void release_spares(double unused_since) noexcept:
    global claimed_bytes
    while spare_count and spares[0].since < unused_since:
        release_oldest_spare()
    if claimed_bytes > spare_bytes:
        shared_add(claimed_on_node, spare_bytes - claimed_bytes)
        claimed_bytes = spare_bytes


cdef void use_spare_budget(uint64_t* counter) noexcept:
    global claimed_on_node
    release_spares(INFINITY)
    claimed_on_node = counter
