# What the engine needs of the optional _ofi module, which hands it over in a capsule.

from libc.stdint cimport uint64_t

cdef struct Route:  # to one peer
    uint64_t address
    int in_flight
    int error  # an errno, once a send has failed

cdef struct EndpointCalls:
    void* endpoint
    size_t buffer_size
    char* (*reserve)(void* endpoint, Route* route) noexcept  # a buffer to fill, or NULL
    bint (*submit)(void* endpoint, Route* route, size_t size, bint confirmed) noexcept  # False: try again later
    bint (*poll)(void* endpoint) noexcept  # True if a send has failed
    char* (*received)(void* endpoint, size_t* size) noexcept  # the oldest message, or NULL
    void (*release)(void* endpoint) noexcept
