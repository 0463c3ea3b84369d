# Flow control: a sender's backlog is what it has sent eagerly and the receiver has not yet matched.

cdef enum:
    MESSAGE_COST = 384  # what an unexpected message takes besides its payload
    SMALLEST_CHARGE = 16  # what a message counts against the backlog limit besides its payload
    CREDIT_STEP = 64 * KiB
    CREDIT_STEP_BY_NETWORK = 256 * KiB
    SMALLEST_WINDOW = 3 * CREDIT_STEP
    SMALL_BACKLOG = MiB

cdef double next_patience = 0
cdef size_t backlog_limit = 32 * MiB  # per peer; start() lowers it for a large job


cdef inline int give_credit(Process peer, size_t size) except -1:
    peer.credit += size + MESSAGE_COST
    peer.credit_messages += 1
    if peer.credit < (CREDIT_STEP if peer.shares_memory else <size_t>CREDIT_STEP_BY_NETWORK):
        return 0
    cdef size_t credit = peer.credit, messages = peer.credit_messages
    peer.credit = peer.credit_messages = 0
    return notify(peer, CREDIT, messages, credit)


cdef int take_credit(Link link) except -1:
    link.peer.backlog -= min(notice_value(&link.header), link.peer.backlog)
    link.peer.backlog_messages -= min(link.header.channel, link.peer.backlog_messages)
    return 0


frame_handlers[<int>CREDIT] = FrameHandler(0, take_credit, NULL, NULL)


cdef inline bint is_over_backlog_limit(Process peer) noexcept:
    """The limit is on payload: programs count on other MPIs to buffer any number of tiny messages."""
    return peer.backlog > backlog_limit + peer.backlog_messages * (MESSAGE_COST - SMALLEST_CHARGE)


cdef inline size_t window_for(size_t size) noexcept:
    """The backlog from which a sender would rather wait."""
    return min(max(16 * size, <size_t>SMALLEST_WINDOW), <size_t>SMALL_BACKLOG)


cdef int await_credit(Process peer, size_t window, bint collective) except -1:
    """Let a receiver on this node catch up, so that the messages between the two stay in the caches.

    It may not be receiving at all. A wait in vain is therefore short, and is not tried again for fifty times as long.
    """
    global next_patience
    cdef double time = now(), patience = 10e-3 if collective else 4e-3 if tuning.oversubscribed else 0.3e-3
    cdef double deadline = time + patience
    cdef size_t before = peer.backlog
    if time < next_patience:
        return 0
    while peer.backlog > window and peer.job.ended is None:
        if peer.backlog < before:
            before, deadline = peer.backlog, now() + patience
        elif now() > deadline:
            next_patience = deadline + 50 * patience
            break
        poll_once()
    return 0
