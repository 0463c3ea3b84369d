# Copying an offered message straight between two processes' memory, and choosing when to.

cdef struct Timing:
    double cost[2]  # seconds per byte: by process_vm_readv, and streamed
    uint64_t count, next_trial
    bint streams

cdef enum:
    HUGE_PAGES_FROM = 4 * MiB  # in NumPy; the kernel reaches those much faster
    TRIALS = 3  # of the other way in a row, since the first finds the caches cold
    FIRST_TRIAL = 12
    TRIAL_EVERY = 64
    HELP_FROM = 64 * KiB
    SIZE_CLASSES = 8  # powers of two from 256 KiB

cdef uint32_t copy_tickets = 0
cdef bint copy_open = False


cdef bint streams_faster(Receive receive, Spans remote) noexcept:
    """Whether two copies through the queues beat one by the kernel.

    That depends on the CPUs, their distance and the size, so each pair times both ways, and keeps checking.
    Only a sender that is waiting can be asked to stream.
    """
    if remote.mapped or remote.region.manner & (ONE_OF_MANY | BY_SENDER):
        return False
    cdef SharedLink link = receive.peer.shared
    if not remote.region.manner & ATTENDED and shared_load(&link.mailbox.attended_through) < remote.region.id:
        return False
    if receive.data.absorbs:
        return True
    cdef int size_class = min(max(45 - leading_zeros(receive.size), 0), SIZE_CLASSES - 1)
    cdef Timing* timing = &link.timings[len(offered) > 0][size_class]
    if not timing.count:
        timing.streams, timing.next_trial = receive.size < HUGE_PAGES_FROM, FIRST_TRIAL
    cdef bint streams = next_way(timing)
    receive.cost, receive.started = &timing.cost[streams], now()
    return streams


cdef bint next_way(Timing* timing) noexcept:
    """Whether to stream: the better way so far, except in a few trials of the other."""
    cdef double other = timing.cost[not timing.streams]
    timing.count += 1
    if timing.count == timing.next_trial + TRIALS:
        timing.streams = timing.cost[True] < timing.cost[False] * 0.95  # it keeps both CPUs busy
        timing.next_trial += TRIAL_EVERY * (8 if timing.cost[not timing.streams] > 1.3 * timing.cost[timing.streams]
                                            else 1)
    elif timing.count < timing.next_trial and 0 < other < timing.cost[timing.streams] / 1.3:
        timing.next_trial = timing.count  # the ranks may have moved to other CPUs
    if timing.count == timing.next_trial:
        timing.cost[not timing.streams] = 0
    return timing.streams != (timing.count >= timing.next_trial)


cdef inline void note_cost(Receive receive) noexcept:
    # One slow transfer usually means that a process lost its CPU, so the estimate rises slowly.
    cdef double cost = (now() - receive.started) / receive.size
    receive.cost[0] = min(cost, receive.cost[0] * 1.2) if receive.cost[0] else cost


cdef int pull(Receive receive, Spans remote) except -1:
    cdef Peer peer = receive.peer
    cdef uint64_t ticket = 0
    cdef Py_ssize_t copied
    cdef int pid = peer.shared.pid if peer.link is peer.shared else 0
    if pid and receive.size >= HELP_FROM and not crowded and not offered:  # or the sender has a copy of its own to make
        ticket = open_shared_copy()
    if ticket:
        try:
            notify(peer, HELP, receive.offer, ticket, receive.spans)
            copied = copy_chunks(&my_mailbox.copy_cursor, ticket, receive.spans, remote, receive.size, pid, None,
                                 my_name > peer.name)
        finally:
            close_shared_copy()
    else:
        copied = receive.size if copy_range(receive.spans, remote, 0, receive.size, pid, False) else -1
    if copied >= 0:
        return count_copied(receive, copied)
    fetching.pop(receive.id, None)
    receive.fail(errors.ERR_OTHER, f"cannot read the message in the memory of {peer}: {strerror(errno).decode()}")
    return notify(peer, UNREADABLE, receive.offer, 0)


cdef int help_copy(Operation send, Spans remote, uint64_t ticket) except -1:
    """Without a ticket, all of the copying is left to this rank."""
    cdef SharedLink link = send.peer.shared
    cdef Py_ssize_t copied = remote.region.size
    if link is None or link.failure is not None:
        return 0
    cdef Segment _mapped = send.peer.job.segment  # another thread may drop the job meanwhile
    cdef Spans local = spans_of(send.data, send.size, 0)
    cdef bint reached = link.reach(remote)
    if ticket:
        if not reached:
            return 0
        copied = copy_chunks(&link.mailbox.copy_cursor, ticket, local, remote, copied, link.pid, send,
                             my_name > send.peer.name)
    elif not reached or not copy_range(local, remote, 0, copied, link.pid, True):
        return stream(send, local, remote.region.id, 0, copied, False)
    if copied:
        notify(send.peer, HELPED, remote.region.id, copied)
    return 0


cdef Py_ssize_t copy_chunks(uint64_t* cursor, uint64_t ticket, Spans local, Spans remote, size_t size, int pid,
                            Operation send, bint from_back) except -2:
    """Copy chunks until the other side has claimed the rest. Returns the bytes copied, or -1.

    Each of two ranks always starts at the same end, so what goes back and forth stays in one CPU's cache.
    """
    cdef size_t chunk = min(<size_t>(2 * MiB), size // (2 if size <= MiB else 4))
    chunk = (max(chunk, size >> 15) + 4095) & ~<size_t>4095
    cdef size_t start, end, copied = 0, chunks = (size + chunk - 1) // chunk
    cdef uint64_t claim
    cdef uint16_t front, back
    while True:
        claim = shared_load(cursor)
        front, back = <uint16_t>claim, <uint16_t>(claim >> 16)
        if claim >> 32 != ticket or front + back >= chunks:
            return copied
        if not shared_replace(cursor, claim, claim + (1 << 16 if from_back else 1)):
            continue
        start = chunk * (chunks - 1 - back if from_back else front)
        end = min(start + chunk, size)
        if copy_range(local, remote, start, end, pid, send is not None):
            copied += end - start
        elif send is None:
            return -1
        else:
            stream(send, local, remote.region.id, start, end, False)


cdef bint copy_range(Spans local, Spans remote, size_t start, size_t end, int pid, bint outward) noexcept:
    cdef Span near, far
    cdef ssize_t count = 1
    leave_critical()  # other threads may run during a long copy
    with nogil:
        while start < end and count > 0:
            near, far = local.at(start), remote.at(start)
            count = near.size = far.size = min(near.size, far.size, end - start, <size_t>1024 * MiB)
            if remote.mapped:
                if outward:
                    near, far = far, near
                if local.region.size >= PAST_CACHE_FROM:
                    copy_past_cache(near.address, far.address, count)
                else:
                    memmove(near.address, far.address, count)
            elif outward:
                count = process_vm_writev(pid, <iovec*>&near, 1, <iovec*>&far, 1, 0)
            else:
                count = process_vm_readv(pid, <iovec*>&near, 1, <iovec*>&far, 1, 0)
            start += count
    enter_critical()
    return count > 0


cdef uint64_t open_shared_copy() noexcept:
    """A ticket for the cursor that both sides claim chunks from, or 0 while another thread has it."""
    global copy_tickets, copy_open
    if copy_open:
        return 0
    copy_open = True
    copy_tickets = copy_tickets % 0xffffffffU + 1
    shared_store(&my_mailbox.copy_cursor, <uint64_t>copy_tickets << 32)
    return copy_tickets


cdef void close_shared_copy() noexcept:
    global copy_open
    copy_open = False
    shared_store(&my_mailbox.copy_cursor, 0)
