# This rank's end of shared memory: reading its queues, and waking and being woken.

cdef enum:
    RECORDS_PER_TURN = 256

cdef Mailbox* my_mailbox = NULL
cdef inbox my_inbox
cdef ring my_rings[MOST_RINGS]
cdef PyObject* ring_senders[MOST_RINGS]  # SharedLink, or NULL
cdef int rings_in_use = 0  # no ring from here on has a sender
cdef void* reply_line = NULL  # where an answer to the latest sender would go
cdef int doorbell = -1
cdef uint64_t my_token
cdef set dead_writers = set()


cdef int open_mailbox(Segment segment, int slot) except -1:
    global my_segment, my_mailbox, my_inbox, my_token
    cdef int index
    cdef Mailbox* mailbox = segment.mailbox(slot)
    my_token = int.from_bytes(urandom(8), "little")
    mailbox.pid, mailbox.token, mailbox.token_address = getpid(), my_token, <uintptr_t>&my_token
    memcpy(mailbox.doorbell, doorbell_address, doorbell_size)
    mailbox.doorbell_size = doorbell_size
    my_inbox = segment.inbox_of(mailbox)
    for index in range(segment.rings):
        my_rings[index] = segment.ring_of(mailbox, index)
    segment.stock.home = segment.stock.other = slot
    my_segment, my_mailbox = segment, mailbox
    use_spare_budget(<uint64_t*>segment.base + 2)
    return 0


cdef inline bint shared_traffic() noexcept nogil:
    cdef int index
    for index in range(rings_in_use):
        if ring_ready(&my_rings[index]):
            return True
    return my_mailbox != NULL and (inbox_ready(&my_inbox) or a_board_is_full())


cdef inline int read_ring(int index) except -1:
    cdef size_t length, padding
    cdef char* record = ring_peek(&my_rings[index], &length, &padding)
    try:
        if ring_senders[index] == NULL:
            pass
        elif padding == ON_LOAN:
            borrow_loan(<SharedLink>ring_senders[index], <Loan*>record, index)
        else:
            (<SharedLink>ring_senders[index]).read(record, length, padding)
    finally:
        ring_consume(&my_rings[index], length)
    return 0


cdef int read_inbox() except -1:
    global rings_in_use
    cdef InboxRecord* record = <InboxRecord*>inbox_peek(&my_inbox)
    cdef Peer peer = find_peer(record.sender)
    cdef SharedLink link = None if peer is None else shared_link(peer)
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
    if ring_senders[index] == NULL or (<Link>ring_senders[index]).peer.wanted or padding == ON_LOAN or (
        <Link>ring_senders[index]
    ).remaining:
        return False
    cdef Header* header = &(<CellRecord*>record).header if padding == IN_CELL else <Header*>(record + padding)
    return frame_kind(header) == EAGER and header.channel & 3 != POINT_TO_POINT


cdef inline bint drain_shared(bint choosy) except -1:
    """Read from each queue until an operation completes: the message after that may soon have its receive.

    So may an early message, which a `choosy` turn leaves where it is.
    """
    cdef int index, records = 0, limit
    cdef uint64_t before
    for index in range(rings_in_use):
        before, limit = completions, records + RECORDS_PER_TURN
        while completions == before and records < limit and ring_ready(&my_rings[index]) and not (
            choosy and is_early(index)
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


cdef inline void expect_reply() noexcept:
    """Take that line from the peer while Python runs. Any earlier, the peer's polling would have it back in time."""
    global reply_line
    if reply_line != NULL:
        prefetch_to_write(reply_line)
        reply_line = NULL


cdef int skip_dead_writers() except -1:
    while my_mailbox != NULL and inbox_writer(&my_inbox) in dead_writers:
        inbox_consume(&my_inbox)
    return 0


cdef void release_rings_of(uint32_t jobid) noexcept:
    cdef int index
    for index in range(my_segment.rings):
        if shared_load(&my_mailbox.rings[index].writer) >> 32 == jobid:
            ring_senders[index] = NULL
            my_rings[index] = my_segment.ring_of(my_mailbox, index)
            memset(my_rings[index].lines, 0, my_segment.ring_size)
            shared_store(&my_mailbox.rings[index].consumed, 0)
            shared_store(&my_mailbox.rings[index].writer, 0)


cdef void wake(Mailbox* mailbox) noexcept:
    if shared_exchange(&mailbox.sleeping, AWAKE) != AWAKE:
        ring_doorbell(mailbox.doorbell, mailbox.doorbell_size)


cdef void ring_doorbell(const char* address, size_t size) noexcept:
    cdef int other
    if sendto(doorbell, "", 1, MSG_DONTWAIT, <sockaddr*>address, size) < 0 and errno == EAGAIN:
        # Datagrams count against their sender until they are read, so hundreds of sleepers fill it.
        other = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0)
        sendto(other, "", 1, MSG_DONTWAIT, <sockaddr*>address, size)
        close(other)


cdef void wake_writers() noexcept:
    cdef Job job
    cdef Py_ssize_t position = 0
    cdef PyObject* value
    cdef int slot
    shared_store(&my_mailbox.room_wanted, False)
    while PyDict_Next(jobs, &position, NULL, &value):
        job = <Job>value
        for slot in range(0 if job.segment is None else job.segment.ranks):
            if shared_load(&job.segment.mailbox(slot).sleeping) == ASLEEP_FOR_ROOM:
                wake(job.segment.mailbox(slot))


cdef void announce_sleep(bint blocked) noexcept:
    shared_store(&my_mailbox.sleeping, ASLEEP_FOR_ROOM if blocked else ASLEEP)
    for link in backlogged:
        if type(link) is SharedLink:
            shared_store(&(<SharedLink>link).mailbox.room_wanted, True)
