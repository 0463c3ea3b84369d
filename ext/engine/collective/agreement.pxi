# pyrte's own exchanges for making communicators. They use buffers: the program may have replaced the pickler.

cdef Data allgather_words(Context context, int64_t* words, size_t count):
    cdef Data everyone = new_data(context.remote.size * count * sizeof(int64_t))
    allgather(new_schedule(context, True), borrow(<char*>words, count * sizeof(int64_t), None), everyone, REGULAR)
    return everyone


cdef list allgather_sizes(Context context, int64_t size):
    cdef Data everyone = allgather_words(context, &size, 1)
    return [(<int64_t*>everyone.address)[rank] for rank in range(context.remote.size)]


def members_of_color(Context context not None, int64_t color, int64_t key):
    """Collective: the (remote) ranks that give the same color, by their keys."""
    cdef int64_t[2] mine = [color, key]
    cdef Data everyone = allgather_words(context, mine, 2)
    cdef int64_t* pairs = <int64_t*>everyone.address
    cdef int rank
    cdef list chosen = [(pairs[2 * rank + 1], rank) for rank in range(context.remote.size) if pairs[2 * rank] == color]
    chosen.sort()
    return new_members([context.remote.names[pair[1]] for pair in chosen])


def allgather_bytes(Context context not None, bytes mine not None):
    """Collective: every (remote) rank's bytes."""
    cdef list sizes = allgather_sizes(context, len(mine))
    cdef Data whole = new_data(sum(sizes))
    cdef list parts = []
    cdef size_t size, start = 0
    allgather(new_schedule(context, True), mine, [whole, sizes], VECTOR)
    for size in sizes:
        parts.append(whole.address[start:start + size])
        start += size
    return parts
