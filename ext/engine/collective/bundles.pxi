# A bundle is one message with the blocks of many ranks, for others to pass on.
#
# It says how large each block is, so ranks that do not know each other's sizes can still agree on a route. A block that
# is too large to be worth the detour is only announced, and then goes straight to the rank that it is for.

cdef struct Label:  # the block's bytes come next, unless it follows
    int32_t source, target
    uint64_t size_and_follows

cdef struct Entry:
    int source, target
    size_t size
    bint follows
    char* start  # of its label
    char* end

cdef size_t UNLIMITED = <size_t>-1


cdef inline size_t bundled_size(Data block, size_t limit) noexcept:
    return sizeof(Label) + (block.size if block.size <= limit else 0)


cdef inline char* put_bytes(char* cursor, Data data) noexcept:
    if data.parts is None:
        if data.size:
            data.emit(cursor, data.address, data.size)
        return cursor + data.size
    for part in data.parts:
        cursor = put_bytes(cursor, <Data>part)
    return cursor


cdef char* put_block(char* cursor, int source, int target, Data block, size_t limit) noexcept:
    cdef Label label = Label(source, target, 2 * block.size + (block.size > limit))
    memcpy(cursor, &label, sizeof(Label))
    return put_bytes(cursor + sizeof(Label), block) if block.size <= limit else cursor + sizeof(Label)


cdef Pickled new_bundle(size_t size):
    path_counts.bundle += 1
    return sized(size)


cdef Pickled bundle_for(targets, blocks, int source, size_t limit):
    """`blocks` has one for each of those ranks."""
    cdef size_t size = 0
    for target in targets:
        size += bundled_size(blocks[target], limit)
    cdef Pickled bundle = new_bundle(size)
    cdef char* cursor = bundle.address
    for target in targets:
        cursor = put_block(cursor, source, target, blocks[target], limit)
    return bundle


cdef Pickled joined(list bundles, Data block=None, int source=0, size_t limit=0):
    """One bundle of all those, with `block` in front."""
    cdef size_t size = 0 if block is None else bundled_size(block, limit)
    cdef Data part
    if block is None and len(bundles) == 1:
        return bundles[0]
    for part in bundles:
        size += part.size
    cdef Pickled bundle = new_bundle(size)
    cdef char* cursor = bundle.address if block is None else put_block(bundle.address, source, 0, block, limit)
    for part in bundles:
        cursor = put_bytes(cursor, part)
    return bundle


cdef inline Entry before_first(Data bundle) noexcept:
    return Entry(0, 0, 0, False, bundle.address, bundle.address)


cdef inline bint next_entry(Schedule s, Data bundle, Entry* entry) except -1:
    """Its source is a rank of the remote group, and its target one of this rank's own."""
    cdef size_t rest = bundle.address + bundle.size - entry.end
    cdef Label label = Label(-1, -1, 0)
    if not rest:
        return False
    if rest >= sizeof(Label) and bundle.parts is None:
        memcpy(&label, entry.end, sizeof(Label))
    entry.source, entry.target, entry.start = label.source, label.target, entry.end
    entry.size, entry.follows = label.size_and_follows >> 1, label.size_and_follows & 1
    if not (0 <= entry.source < s.context.remote.size and 0 <= entry.target < s.context.local.size) or (
        not entry.follows and entry.size > rest - sizeof(Label)
    ):
        raise s.context.error(errors.ERR_INTERN, f"{name_collective(s.signature, -1)} got a malformed message")
    entry.end += sizeof(Label) + (0 if entry.follows else entry.size)
    return True


cdef int unbundle(Schedule s, Entry* entry, Data block) except -1:
    """Store a block as its own message would have been, with the same errors."""
    if block.make_room(entry.size) < entry.size and not s.exact:
        raise s.context.error(errors.ERR_TRUNCATE, f"a message of {entry.size} bytes from rank {entry.source} "
                              f"does not fit in {block.size} bytes")
    if s.exact and block.size != entry.size:
        raise s.context.error(errors.ERR_TRUNCATE, disagreement(s.context.rank, s.signature, block.size, entry.source,
                                                                s.signature, entry.size))
    if entry.size:
        memcpy(block.address, entry.start + sizeof(Label), entry.size)
    block.filled(entry.size)
    return 0


cdef int take_block_of(Schedule s, Entry* entry, Data block) except -1:
    return s.receive(block, entry.source, True) if entry.follows else unbundle(s, entry, block)


cdef list receive_bundles(Schedule s, ranks, bint across=False):
    cdef list bundles = []
    for rank in ranks:
        bundles.append(awaited())
        s.receive(bundles[len(bundles) - 1], rank, across)
    return bundles
