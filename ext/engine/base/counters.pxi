# How often this rank has taken each path, so that a test can assert which one ran.

cdef struct PathCounts:
    # Records that it wrote to shared memory, and the cells that those named
    uint64_t inbox, ring, cell, multicast_cell
    uint64_t held_cell, pooled, pulled  # as the receiver
    # Messages that it sent
    uint64_t eager, offer, carried_offer, stream
    # Direct copies that it made: how it reached the memory, in which direction, and whether the peer took part
    uint64_t mapped_copy, kernel_copy, get, put, shared_copy
    uint64_t rdma_bytes  # that its gets and puts moved over a fabric
    uint64_t granted, revoked  # how often it opened memory to a fabric, and closed it again
    uint64_t window_message  # accesses that the target had to serve
    uint64_t write_and_flush  # those that carried their flush
    uint64_t board  # rounds
    uint64_t bundle, pipelined_slice, halving  # of collectives between nodes: sent or received, passed on, and rounds
    uint64_t background_turn
    uint64_t encoded, decoded  # objects that did not need pickle
    uint64_t streamed_block  # of a collective, with gaps, and never packed as a whole
    uint64_t socket_poll  # by a turn
    uint64_t encrypted, key_update  # frames that it sent through TLS, and how often it changed a link's key

cdef PathCounts path_counts


def count_paths():
    return path_counts
