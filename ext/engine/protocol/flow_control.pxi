# Flow control. A receiver holds at most `unexpected_limit` of unmatched messages, however many ranks send to it.
#
# An eighth of that is dealt out evenly as windows to the ranks of its node, and an eighth to those of other nodes. A
# sender may fill its window without asking. In a large job the windows are small, so a third eighth widens them for the
# first senders that ask. The rest is a pool: the receiver moves small messages there, and so frees their window.
# A message that does not fit in its window stays with its sender, on offer: see held_back.pxi.

cdef enum:
    MESSAGE_COST = 384  # what an unexpected message takes besides its payload
    SMALLEST_CHARGE = 16  # what it counts against one sender's part of the pool besides its payload
    CREDIT_STEP = 64 * KiB
    CREDIT_STEP_BY_NETWORK = 256 * KiB
    SMALLEST_WINDOW = 3 * CREDIT_STEP
    SMALL_BACKLOG = MiB
    WIDENING = MiB + 256 * KiB  # room for the largest eager message

cdef enum RoomNotice:
    PLEASE_WIDEN, WIDENED, STUCK

cdef double next_patience = 0
cdef size_t widened_by = 0, pool_used = 0
cdef int pool_doublings = 0, part_doublings = 0  # of the whole pool, and of what one sender may have of it


cdef size_t first_window(Process peer) except? 0:
    """Both sides come to the same answer."""
    cdef Job job = peer.job
    cdef size_t senders = max(job.size, my_job.size)
    if <uint32_t>peer.name in job.local_ranks:
        senders = len(job.local_ranks) + (0 if job is my_job else len(my_job.local_ranks))
    return max(tuning.unexpected_limit // 8 // max(senders, 4), 1)


cdef inline bint fits_window(Process peer, size_t size) noexcept:
    return peer.backlog + size + MESSAGE_COST <= peer.window


cdef int seek_room(Process peer, size_t size) except -1:
    """For a message that does not fit in the window, as far as this rank knows."""
    if not peer.window:
        peer.window = first_window(peer)
    if peer.gone or fits_window(peer, size):
        return 0
    if peer.window < WIDENING and not peer.asked_to_widen:
        peer.asked_to_widen = True
        notify(peer, ROOM, PLEASE_WIDEN, 0)
    progress()  # credit may be waiting
    return 0


cdef int widen_window_of(Process peer) except -1:
    global widened_by
    if peer.widened or widened_by + WIDENING > tuning.unexpected_limit // 8:
        return 0
    peer.widened, peer.credit_step = True, 0
    widened_by += WIDENING
    return notify(peer, ROOM, WIDENED, 0)


cdef inline int give_credit(Process peer, size_t size) except -1:
    peer.credit += size + MESSAGE_COST
    return 0 if peer.credit < peer.credit_step else report_credit(peer)


cdef int report_credit(Process peer) except -1:
    cdef size_t credit = peer.credit
    if credit < credit_step_of(peer):
        return 0
    peer.credit = 0
    return notify(peer, CREDIT, 0, credit)


cdef inline size_t credit_step_of(Process peer) except? 0:
    if not peer.credit_step:
        peer.credit_step = min(CREDIT_STEP if peer.shares_memory else <size_t>CREDIT_STEP_BY_NETWORK,
                               window_given_to(peer) // 4 + 1)
    return peer.credit_step


cdef inline size_t window_given_to(Process peer) except? 0:
    return first_window(peer) + WIDENING * peer.widened


cdef int take_credit(Link link) except -1:
    link.peer.backlog -= min(notice_value(&link.header), link.peer.backlog)
    return 0


frame_handlers[<int>CREDIT] = FrameHandler(0, take_credit, NULL, NULL)


cdef inline bint fits_pool(size_t size) noexcept:
    return (pool_used + size + MESSAGE_COST) >> pool_doublings <= tuning.unexpected_limit // 8 * 5


cdef inline bint fits_part_of(Process peer, size_t size) noexcept:
    """This limit is on payload: programs count on other MPIs to buffer very many tiny messages."""
    return (peer.pooled + size + SMALLEST_CHARGE) >> part_doublings <= tuning.unexpected_limit // 8


cdef inline bint enter_pool(Process peer, size_t size) noexcept:
    global pool_used
    if size > EAGER_LIMIT or not (fits_pool(size) and fits_part_of(peer, size)):
        return False
    pool_used += size + MESSAGE_COST
    peer.pooled += size + SMALLEST_CHARGE
    return True


cdef inline void leave_pool(Process peer, size_t size) noexcept:
    global pool_used
    pool_used -= size + MESSAGE_COST
    peer.pooled -= size + SMALLEST_CHARGE


cdef inline size_t comfortable_backlog(size_t size) noexcept:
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
