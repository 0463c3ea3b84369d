# What the engine and the optional _ofi module need of each other. The module hands it over in a capsule.

from libc.stdint cimport uint64_t

cdef struct Route:  # to one peer
    uint64_t address
    int sends, copies  # in flight
    int error  # an errno, once one of them has failed

cdef struct RemoteKey:  # what a peer needs to reach some memory
    uint64_t key
    uint64_t address  # of its first byte, as the provider counts

cdef struct EngineCalls:
    int (*arrived)(char* message, size_t size) except -1
    int (*copied)(void* owner, int error) except -1
    int (*route_failed)() except -1
    void (*wake)() noexcept nogil

cdef struct EndpointCalls:
    void* endpoint
    EngineCalls engine  # which fills it in
    size_t buffer_size
    size_t largest_copy  # 0 if the program's memory must not be registered

    char* (*reserve)(void* endpoint, Route* route) noexcept  # a buffer to fill, or NULL
    bint (*submit)(void* endpoint, Route* route, size_t size, bint confirmed) noexcept  # False: try again later

    void* (*grant)(void* endpoint, char* address, size_t size, bint writable, RemoteKey* key) noexcept  # or NULL
    void (*revoke)(void* endpoint, void* grant) noexcept
    # 0 if it has started, EAGAIN to try again later, or another errno if this memory cannot be used.
    int (*copy)(void* endpoint, Route* route, char* address, size_t size, RemoteKey remote, bint outward,
                void* owner) noexcept

    bint (*poll)(void* endpoint) except -1  # makes the engine's calls, and returns whether there were any
    bint (*has_traffic)(void* endpoint) noexcept nogil
    void (*announce_sleep)(void* endpoint, bint asleep) noexcept
