# The hooks by which transports take part in progress and in a rank's life. The layers above know them by these alone.

@cython.no_gc
@cython.internal
cdef class Poller:
    """A source of traffic that no socket announces."""

    cdef bint poll(self, bint skip_early) except -1:
        """Take in what has arrived, and return whether there was any.

        With `skip_early`, a collective's message that no receive asks for yet may stay where it is, which saves a copy.
        """
        return False

    cdef bint has_traffic(self) noexcept nogil:
        return False

    cdef void announce_sleep(self, bint asleep) noexcept:
        """While this rank is asleep, whoever brings it traffic must ring its doorbell."""


@cython.no_gc
@cython.internal
cdef class Transport(Poller):
    cdef Link link_to(self, Process peer):
        """None if this transport is not allowed, or does not reach that far."""
        return None

    cdef Data for_many(self, Data data):
        """What to send instead of `data`, to several ranks in a row."""
        return data

    cdef int keep_up(self, double time) except -1:
        """Called about twice a second, while the rank waits or polls."""
        return 0

    cdef bint holds_completed_sends(self) except -1:
        """Whether bytes that `write` has taken still need this process to poll."""
        return False

    cdef int job_died(self, Job job) except -1:
        """Called before the job's last messages are taken in."""
        return 0

    cdef int forget(self, Job job) except -1:
        return 0

    cdef int finish(self) except -1:
        """This rank will start no more sends."""
        return 0


cdef list transports = []  # the most preferred first
cdef frozenset allowed_transports = frozenset()
cdef double link_timeout = INFINITY  # for how many seconds a peer's node may be silent
cdef PyObject* pollers[8]  # those that are in use, which can be asked without the GIL
cdef int poller_count = 0
cdef int blind_spots = 0  # how many things are awaited that only `poll` or `flush` can notice
cdef uint64_t unpublished = 0
cdef uint64_t* awaited_offers = &unpublished  # where peers can see the latest offer that this rank is waiting for


cdef void add_poller(Poller poller) noexcept:
    global poller_count
    Py_INCREF(poller)
    pollers[poller_count] = <PyObject*>poller
    poller_count += 1


cdef inline bint any_traffic() noexcept nogil:
    cdef int i
    for i in range(poller_count):
        if (<Poller>pollers[i]).has_traffic():
            return True
    return False


cdef Link route(Process peer):
    """The link to a peer, from the first transport that reaches it."""
    cdef Transport transport
    if peer.link is None:
        require_critical(True)
        for transport in transports:
            peer.link = transport.link_to(peer)
            if peer.link is not None:
                break
    return peer.link
