# This rank's end of shared memory: reading its queues.

cdef enum:
    RECORDS_PER_TURN = 256

cdef inbox my_inbox
cdef ring my_rings[MOST_RINGS]
cdef PyObject* ring_senders[MOST_RINGS]  # SharedLink, or NULL
cdef int rings_in_use = 0  # no ring from here on has a sender
cdef uint64_t my_token


cdef int open_mailbox(Segment segment, int local_rank) except -1:
    global my_segment, my_mailbox, my_inbox, my_token, awaited_offers
    cdef int index
    cdef Mailbox* mailbox = segment.mailbox(local_rank)
    my_token = int.from_bytes(urandom(8), "little")
    mailbox.pid, mailbox.token, mailbox.token_address = getpid(), my_token, <uintptr_t>&my_token
    mailbox.doorbell = my_doorbell
    my_inbox = segment.inbox_of(mailbox)
    for index in range(segment.rings):
        my_rings[index] = segment.ring_of(mailbox, index)
    segment.cache.home = segment.cache.other = local_rank
    my_segment, my_mailbox, awaited_offers = segment, mailbox, &mailbox.awaited_offers
    use_spare_budget(&segment.header.spare_bytes)
    return 0


cdef inline int read_ring(int index) except -1:
    cdef size_t length, padding
    cdef char* record = ring_peek(&my_rings[index], &length, &padding)
    try:
        if ring_senders[index] != NULL:
            (<SharedLink>ring_senders[index]).read(record, length, padding)
    finally:
        ring_consume(&my_rings[index], length)
    return 0


cdef int read_inbox() except -1:
    global rings_in_use
    cdef InboxRecord* record = <InboxRecord*>inbox_peek(&my_inbox)
    cdef SharedLink link = shared_link(record.sender)
    if link is not None and record.ring:
        ring_senders[record.ring - 1] = <PyObject*>link
        rings_in_use = max(rings_in_use, <int>record.ring)
        if ring_ready(&my_rings[record.ring - 1]):
            return read_ring(record.ring - 1)
    try:
        if link is not None:
            link.read(<char*>(record + 1), record.padding + record.length, record.padding)
    finally:
        inbox_consume(&my_inbox)
    return 0


cdef inline bint is_early(int index) noexcept:
    """Whether a ready ring starts with a collective's message, from a rank that no receive names."""
    cdef size_t length, padding
    cdef char* record = ring_peek(&my_rings[index], &length, &padding)
    if ring_senders[index] == NULL or (<Link>ring_senders[index]).peer.wanted or (
        (<Link>ring_senders[index]).remaining
    ):
        return False
    cdef Header* header = &(<CellRecord*>record).header if padding == IN_CELL else <Header*>(record + padding)
    return frame_kind(header) == EAGER and header.channel & 3 != POINT_TO_POINT


cdef inline bint read_queues(bint skip_early) except -1:
    """Read from each queue until an operation completes: the message after that may soon have its receive."""
    cdef int index, records = 0, limit
    cdef uint64_t before
    for index in range(rings_in_use):
        before, limit = completions, records + RECORDS_PER_TURN
        while completions == before and records < limit and ring_ready(&my_rings[index]) and not (
            skip_early and is_early(index)
        ):
            read_ring(index)
            records += 1
    before, limit = completions, records + RECORDS_PER_TURN
    while completions == before and records < limit and inbox_ready(&my_inbox):
        read_inbox()
        records += 1
    if records and my_mailbox.room_wanted:
        wake_writers()
    return records > 0


cdef void wake_writers() noexcept:
    cdef Segment segment
    cdef int local_rank
    shared_store(&my_mailbox.room_wanted, False)
    for segment in segments.values():
        for local_rank in range(segment.ranks):
            if shared_load(&segment.mailbox(local_rank).sleeping) == ASLEEP_FOR_ROOM:
                wake(segment.mailbox(local_rank))


cdef void release_rings_of(Job job) noexcept:
    """It may have died in the middle of a record, so its rings start afresh."""
    cdef int index
    for index in range(my_segment.rings):
        if ring_senders[index] != NULL and (<Link>ring_senders[index]).peer.job is job:
            ring_senders[index] = NULL
        if shared_load(&my_mailbox.rings[index].writer) >> 32 == job.jobid:
            my_rings[index] = my_segment.ring_of(my_mailbox, index)
            memset(my_rings[index].lines, 0, my_segment.ring_size)
            shared_store(&my_mailbox.rings[index].consumed, 0)
            shared_store(&my_mailbox.rings[index].writer, 0)
