# Waking the threads that wait in the engine.
#
# One of them, the watcher, looks at the transports, and sleeps on the sockets and the doorbell. The others, its
# followers, sleep until `events` changes.

cdef uint64_t changes = 0  # counts whatever a waiting call could be waiting for
cdef uint32_t events = 0
cdef int followers = 0
cdef bint watched = False, watcher_asleep = False, woken = False

cdef struct Doorbell:  # the address of a datagram socket, by which any process of the node can wake a watcher
    socklen_t size
    char address[88]

cdef int doorbell = -1
cdef Doorbell my_doorbell


cdef int open_doorbell() except -1:
    """The kernel picks the name, so nobody can take it first. What a datagram holds is ignored."""
    global doorbell
    cdef sockaddr unnamed = sockaddr(AF_UNIX)
    doorbell = socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0)
    my_doorbell.size = sizeof(my_doorbell.address)
    if doorbell < 0 or bind(doorbell, &unnamed, sizeof(unnamed.sa_family)) or (
        getsockname(doorbell, <sockaddr*>my_doorbell.address, &my_doorbell.size)
    ):
        PyErr_SetFromErrno(OSError)
    return 0


cdef void ring_doorbell(const Doorbell* bell) noexcept nogil:
    cdef int other
    if sendto(doorbell, "", 1, MSG_DONTWAIT, <sockaddr*>bell.address, bell.size) < 0 and errno == EAGAIN:
        # Datagrams count against their sender until they are read, so hundreds of sleepers fill it.
        other = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0)
        sendto(other, "", 1, MSG_DONTWAIT, <sockaddr*>bell.address, bell.size)
        close(other)


cpdef inline void wake_waiters() noexcept:
    """Tell waiting threads to look again."""
    global woken, changes
    changes += 1
    if (followers or watched) and not woken:
        woken = True
        shared_add32(&events, 1)
        if followers:
            futex_wake(&events)
        if watcher_asleep:
            ring_doorbell(&my_doorbell)
