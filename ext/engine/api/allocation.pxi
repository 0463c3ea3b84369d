# Memory that the node's other ranks can map: Alloc_mem, and the parts of shared windows.

def allocate_shared(size_t size):
    """Zeroed memory that the node's other ranks can map, and its offset for them. None without a segment."""
    if my_segment is None or unusable is not None:
        return None
    cdef OwnBlock block = take_own_block(size, True)
    cdef uint64_t offset = block.place.offset
    return buffer_over(block, None, False), offset


def map_block(Job job, uint64_t offset, size_t size):
    """What a rank of `job` on this node got from allocate_shared."""
    return buffer_over((<Segment?>segments[job]).map(offset, size + 1).slice(0, size), None, False)


cdef dict allocations = {}  # by address: they live until Free_mem, even if only the address is kept


def Alloc_mem(int64_t size, info=None):
    """Memory that the node's other ranks can map, so that a message from it takes one plain copy."""
    cdef Data data
    if size < 0:
        raise MPIError(errors.ERR_ARG, f"cannot allocate {size} bytes")
    cdef bint shared = <size_t>size >= tuning.mapped_from and own_count < MOST_SHARED_ALLOCATIONS and not has_forked
    try:
        data = take_own_block(size, False) if shared and my_segment is not None and unusable is None else new_data(size)
    except (OSError, MemoryError) as error:
        raise MPIError(errors.ERR_NO_MEM, f"cannot allocate {size} bytes: {error}") from None
    allocations[<uintptr_t>data.address] = data
    return buffer_over(data, None, False)


def Free_mem(mem):
    cdef Data data = (<buffer>mem).data if type(mem) is buffer else raw_memory(mem, False)
    if allocations.pop(<uintptr_t>data.address, None) is None:
        raise MPIError(errors.ERR_BASE, "this memory is not from Alloc_mem, or has been freed")
    if type(mem) is buffer:
        (<buffer>mem).release()


cdef int make_allocations_private() except -1:
    """Make the memory of Alloc_mem private for good, so that a child's writes stay in the child, as with malloc.

    Nothing is copied: the file's pages become the unchanging base of private mappings, until the job ends.
    """
    global has_forked
    if has_forked:
        return 0
    if unusable is None:
        wait_until(no_peer_is_writing, timeout=10)
    has_forked = True
    release_spares(INFINITY)
    for data in list(allocations.values()):
        if type(data) is OwnBlock and not is_open_to_fabric(data):  # the card would stay with the old pages
            make_private(data)
    return 0


def prepare_to_fork():
    stop_progress_thread()
    make_allocations_private()
