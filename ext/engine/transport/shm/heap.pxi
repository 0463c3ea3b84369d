# This rank's blocks in its segment's heap: the memory of Alloc_mem and of shared windows.

cdef enum:
    MOST_SHARED_ALLOCATIONS = 1024  # each is a mapping, of which a process may have about 65,000

cdef HeapBlock* own_blocks = NULL  # by address
cdef size_t own_count = 0, own_room = 0
cdef bint has_forked = False


@cython.no_gc
@cython.final
@cython.internal
cdef class OwnBlock(Data):
    cdef HeapBlock place
    cdef bint is_window  # other ranks use it without asking, even after this one has finished
    cdef bint copy_on_write

    def __dealloc__(self):
        if self.is_window and finished:
            return
        if self.copy_on_write:
            munmap(self.place.address, self.place.size)
        elif self.place.offset and not (self.is_window or has_forked):
            keep_spare(self.place, drop_block)  # it stays mapped in the peers too
        elif self.place.offset:
            drop_block(self.place)


cdef inline size_t blocks_up_to(char* address) noexcept:
    """How many of this rank's blocks begin at or before `address`."""
    cdef size_t middle, low = 0, high = own_count
    while low < high:
        middle = (low + high) // 2
        if own_blocks[middle].address <= address:
            low = middle + 1
        else:
            high = middle
    return low


cdef inline HeapBlock heap_block_around(char* address, size_t size) noexcept:
    cdef size_t count = blocks_up_to(address)
    if count and address + size <= own_blocks[count - 1].address + own_blocks[count - 1].size:
        return own_blocks[count - 1]
    return HeapBlock(0, 0, NULL)


cdef int make_block(HeapBlock* block, size_t size) except -1:
    global own_blocks, own_count, own_room
    cdef HeapBlock* larger
    if own_count == own_room:
        larger = <HeapBlock*>realloc(own_blocks, (2 * own_room + 16) * sizeof(HeapBlock))
        if larger == NULL:
            raise MemoryError
        own_blocks, own_room = larger, 2 * own_room + 16
    cdef uint64_t offset = my_segment.size + shared_add(&my_segment.header.heap_size, size)
    extend_file(my_segment.fd, offset + size)
    cdef char* address = map_shared(my_segment.fd, offset, size)
    block[0] = HeapBlock(offset, size, address)
    cdef size_t index = blocks_up_to(block.address)
    memmove(own_blocks + index + 1, own_blocks + index, (own_count - index) * sizeof(HeapBlock))
    own_blocks[index] = block[0]
    own_count += 1
    return 0


cdef void unlist_block(HeapBlock block) noexcept:
    global own_count
    cdef size_t after = blocks_up_to(block.address)
    memmove(own_blocks + after - 1, own_blocks + after, (own_count - after) * sizeof(HeapBlock))
    own_count -= 1


cdef void drop_block(HeapBlock block) noexcept:
    unlist_block(block)
    munmap(block.address, block.size)
    if my_segment is not None and my_mailbox.pid == getpid():  # a forked child must leave the pages to its parent
        fallocate(my_segment.fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, block.offset, block.size)


cdef OwnBlock take_own_block(size_t size, bint is_window):
    cdef OwnBlock block = OwnBlock.__new__(OwnBlock)
    cdef size_t rounded = (size + PAGE) // PAGE * PAGE
    if not is_window:
        block.place = take_spare(rounded, drop_block)
    if block.place.address == NULL:
        make_block(&block.place, rounded)
    block.address, block.size, block.is_window = block.place.address, size, is_window
    return block


cdef int make_private(OwnBlock block) except -1:
    cdef HeapBlock place = block.place
    if mmap(place.address, place.size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED, my_segment.fd,
            place.offset) == MAP_FAILED:
        PyErr_SetFromErrno(OSError)
    unlist_block(place)
    block.copy_on_write = True
    return 0
