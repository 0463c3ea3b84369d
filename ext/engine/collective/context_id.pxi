# The ids of communicators. They travel in every message, so every build on every Python must compute the same ones.

cdef inline uint64_t mix(uint64_t state, uint64_t word) noexcept:
    """A step of SplitMix64, in which each bit of the input changes half of the result's."""
    state = (state ^ word) + 0x9e3779b97f4a7c15ULL
    state = (state ^ state >> 30) * 0xbf58476d1ce4e5b9ULL
    state = (state ^ state >> 27) * 0x94d049bb133111ebULL
    return state ^ state >> 31


cdef uint64_t mix_all(uint64_t state, parts) except? 0:
    cdef int overflow
    cdef int64_t word
    state = mix(state, len(parts))
    for part in parts:
        if not isinstance(part, int):
            state = mix_all(state, part)
            continue
        word = PyLong_AsLongLongAndOverflow(part, &overflow)
        state = mix_all(state, divmod(part, 1 << 32)) if overflow else mix(state, word)
    return state


def context_id(*parts):
    """A hash of integers and of sequences of them, such as bytes.

    An id is a hash of how its communicator was made, so all members find the same one without a message.
    """
    return mix_all(0, parts) & ~<uint64_t>3
