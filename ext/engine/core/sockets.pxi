# The descriptors that the engine waits on: the doorbell, the daemon's channel, and links.

cdef enum:
    MOST_EVENTS = 64
    BUSY_TURNS = 32

cdef int epoll = -1
cdef dict sockets = {}  # fd -> a Link to serve, or a Task to run
cdef bint networked = False  # sockets may bring messages, so turns must ask for them
cdef uint32_t turns = 0  # of progress
cdef uint32_t socket_turn = 0  # the latest in which a link's socket was written or read
cdef epoll_event noticed[MOST_EVENTS]  # what the watcher saw, for the next turn
cdef int noticed_count = 0


cdef inline void note_socket_use() noexcept:
    global socket_turn
    socket_turn = turns


cdef inline bint sockets_are_busy() noexcept nogil:
    """If they are not, a wait looks at shared memory first: a system call takes as long as a message on a node."""
    return networked and turns - socket_turn < BUSY_TURNS


cdef void watch_fd(int operation, int fd, uint32_t interest) noexcept:
    cdef epoll_event event
    event.events = interest
    event.data.fd = fd
    epoll_ctl(epoll, operation, fd, &event)


cdef int open_sockets() except -1:
    global epoll
    epoll = epoll_create1(EPOLL_CLOEXEC)
    if epoll < 0:
        PyErr_SetFromErrno(OSError)
    open_doorbell()
    watch_fd(EPOLL_CTL_ADD, doorbell, EPOLLIN)
    return 0


cdef int close_sockets() except -1:
    """None is shut down or unwatched: after a fork the parent still uses them."""
    global epoll, doorbell
    close(epoll)
    close(doorbell)
    epoll = doorbell = -1
    for handler in list(sockets.values()):
        if isinstance(handler, Link):
            (<Link>handler).close()
    sockets.clear()
    return 0


cdef bint poll_sockets() except -1:
    """Serve the sockets that are ready. Returns whether a peer's bytes moved."""
    global noticed_count
    cdef epoll_event ready[MOST_EVENTS]
    cdef int i, count = noticed_count
    cdef bint moved = False
    cdef char byte
    if count:
        memcpy(ready, noticed, count * sizeof(epoll_event))
        noticed_count = 0
    else:
        path_counts.socket_poll += 1
        count = epoll_wait(epoll, ready, MOST_EVENTS, 0)
    for i in range(count):
        handler = sockets.get(ready[i].data.fd)
        if isinstance(handler, Link):
            note_socket_use()
            moved |= (<Link>handler).serve(ready[i].events)
        elif handler is not None:
            defer(<Task>handler)
        elif ready[i].data.fd == doorbell and not watched:
            socket_recv(doorbell, &byte, 1, 0)
    return moved


def watch(int fd, function):
    """Call `function()` from a turn whenever `fd` is readable."""
    sockets[fd] = Callback(function, ())
    watch_fd(EPOLL_CTL_ADD, fd, EPOLLIN)


def expect_sockets():
    global networked
    networked = True
