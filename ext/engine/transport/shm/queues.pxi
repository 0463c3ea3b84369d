# The lock-free queues of queues.h.

cdef extern from "queues.h" nogil:
    enum: RING_PREFIX
    ctypedef struct ring:
        char* lines
        uint64_t position, consumed_seen
    ctypedef struct inbox:
        uint64_t position
    uint64_t lines_for(size_t bytes)
    ring ring_view(char* lines, void* consumed, uint64_t capacity)
    void* ring_at(const ring*, uint64_t position)
    char* ring_reserve(ring*, size_t* length)
    bint ring_consumed(ring*, uint64_t position)
    void ring_publish(ring*, size_t length, size_t padding)
    bint ring_ready(const ring*)
    char* ring_peek(const ring*, size_t* length, size_t* padding)
    void ring_consume(ring*, size_t length)
    inbox inbox_view(char* lines, void* claims, void* head, void* consumed, uint64_t capacity)
    char* inbox_reserve(inbox*, uint32_t owner, size_t* length)
    void inbox_publish(inbox*)
    bint inbox_consumed(inbox*, uint64_t position)
    bint inbox_delivered(inbox*)
    bint inbox_ready(const inbox*)
    uint32_t inbox_writer(const inbox*)
    char* inbox_peek(const inbox*)
    void inbox_consume(inbox*)
