# Every threshold that chooses between two paths, and the sizes of a node's shared memory.
#
# Tests and benchmarks override them, alike for all ranks, with PYRTE_TUNING=name=value,name=value.

cdef enum:
    EAGER_LIMIT = 65 * KiB  # a send up to this size never waits for its receive: 64 KiB, and a pickle's framing
    PAST_CACHE_FROM = 12 * MiB  # a copy this large would only push everything else out of the cache
    SLICE = 128 * KiB  # what a collective on a node handles at a time: it stays in the cache
    NETWORK_SLICE = 512 * KiB  # the same between nodes, a multiple of SLICE
    PIPELINED_FROM = 2 * NETWORK_SLICE + 1
    MOST_RINGS = 16
    MOST_CELLS = 64  # the bits of a word
    MOST_BOARD_RANKS = 256

cdef struct Tuning:  # sizes are in bytes
    bint oversubscribed  # ranks share CPUs, so a waiting rank yields, and each level of a tree costs a time slice
    bint background_progress
    size_t records_per_key  # TLS 1.3 allows AES-GCM about 24 million
    # What each rank has in shared memory
    int rings, cells
    size_t ring_size, inbox_size
    int cached_mappings  # of other ranks' Alloc_mem blocks
    # Messages
    size_t eager_up_to  # above EAGER_LIMIT, and only while the receiver keeps up
    size_t carried_up_to  # a synchronous send's bytes travel with its offer
    size_t mapped_from  # Alloc_mem memory is copied straight from a mapping
    bint stream_on_node  # a sender that waits streams its offered message, rather than have the kernel copy it
    size_t shared_copy_from  # the sender copies half
    size_t multicast_from  # the readers of a broadcast share its cells
    int held_cells  # how many may stay occupied by unexpected messages
    size_t rdma_from  # a fabric moves an offered message, a Put or a Get straight between the programs' memory
    bint served_on_node  # a window's prompt owner serves a Put or Get sooner than the kernel copies it
    size_t packed_up_to  # a file takes more items with gaps than this in pieces
    size_t unexpected_limit  # what a rank holds of messages that no receive has matched, from all senders together
    # Collectives
    int board_after  # small collectives on one communicator
    int flat_ranks  # up to so many ranks of a node combine in one step; where they share CPUs, all do
    size_t small_collective  # up to this size, more ranks than that combine by cache, NUMA node and package
    size_t share_out_from  # per rank: each rank reduces a share of its own
    size_t copy_by_leaves_from  # in all: a root's many peers each copy their own block
    # Collectives of several nodes
    int direct_ranks  # up to so many ranks send their blocks straight to each other
    int mesh_nodes  # up to so many each send a share of a large reduction to each other
    size_t relayed_up_to  # a block of a gather or scatter goes along the tree; a KiB per rank if that is less
    size_t routed_up_to  # a block of an all-to-all goes by way of other ranks
    size_t tree_up_to  # in all: an allgather or a Reduce_scatter goes up the tree and down again


cdef Tuning default_tuning(int ranks, bint oversubscribed) noexcept:
    """For a job with that many ranks on this node. A rank's shared memory shrinks as they get more."""
    cdef bint large = ranks > 64
    cdef int cells = max(min(3072 // ranks, <int>MOST_CELLS), 8) if large else MOST_CELLS
    return Tuning(
        oversubscribed=oversubscribed, background_progress=True, records_per_key=1 << 23,
        rings=MOST_RINGS // 2 if large else MOST_RINGS, cells=cells, ring_size=(32 if large else 64) * KiB,
        inbox_size=(512 if large else 2048) * KiB, cached_mappings=max(32, 4 * ranks),
        eager_up_to=(272 if large else 1088) * KiB, carried_up_to=4 * KiB, mapped_from=128 * KiB,
        stream_on_node=True, shared_copy_from=64 * KiB, multicast_from=2 * KiB, held_cells=cells * 3 // 4,
        rdma_from=EAGER_LIMIT,
        served_on_node=not oversubscribed, board_after=8, flat_ranks=32, small_collective=2 * KiB,
        share_out_from=32 * KiB, copy_by_leaves_from=(8 if oversubscribed else 3) * MiB, packed_up_to=MiB,
        unexpected_limit=256 * MiB,
        direct_ranks=4, mesh_nodes=8, relayed_up_to=64 * KiB, routed_up_to=4 * KiB, tree_up_to=256 * KiB,
    )


cdef Tuning tuning = default_tuning(1, False)


cpdef Tuning tuning_for(int ranks, bint oversubscribed) except *:
    cdef dict values = default_tuning(ranks, oversubscribed), chosen = {}
    for setting in filter(None, environ.get("PYRTE_TUNING", "").split(",")):
        name, _, value = setting.partition("=")
        if name not in values or not value.isdecimal():
            raise PyrteError(f'PYRTE_TUNING: expected NAME=NUMBER, found "{setting}". The names: {", ".join(values)}')
        chosen[name] = int(value)
    cdef Tuning result = values | chosen
    if result.rings > MOST_RINGS or result.cells > MOST_CELLS or not (
        {result.ring_size, result.inbox_size} <= {2**power for power in range(15, 31)}
    ):
        raise PyrteError(f"PYRTE_TUNING: a rank has at most {MOST_RINGS} rings and {MOST_CELLS} cells, and the size of "
                         "a queue is a power of two from 32768")
    return result


def current_tuning():
    return tuning
