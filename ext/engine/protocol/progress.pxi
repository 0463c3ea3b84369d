# One turn of progress: every transport is polled, queued frames are written, and deferred work is done.

cdef double UPKEEP_EVERY = 0.5

cdef int contention = 0  # while positive, others want this CPU
cdef double last_tick = 0, next_upkeep = 0


cdef inline bint sockets_due(bint moved, bint waiting) except -1:
    global turns, last_tick
    turns += 1
    if moved and turns % 32 and not noticed_count:
        return False
    cdef double tick = coarse_now()
    if tick == last_tick:  # the daemon's news can wait for the next tick, and a wait watches the sockets as it spins
        return noticed_count or (networked and (not waiting or sockets_are_busy() or turns % 128 == 0))
    last_tick = tick
    if tick > next_upkeep:
        keep_up(tick)
    return True


cdef int keep_up(double time) except -1:
    """What needs doing now and then, whether the rank waits or polls."""
    global next_upkeep
    next_upkeep = time + UPKEEP_EVERY
    for transport in transports:
        (<Transport>transport).keep_up(time)
    release_spares(time - SPARE_SECONDS)
    shrink(&posted)
    shrink(&unexpected)
    return 0


cdef bint progress(bint waiting=False, bint skip_early=False) except -1:
    """Returns whether a peer's bytes moved."""
    cdef bint moved = False
    cdef Py_ssize_t i
    require_running()
    uncork_links()
    enter_critical()
    try:
        for i in range(poller_count):
            moved |= (<Poller>pollers[i]).poll(skip_early)
        if sockets_due(moved, waiting):
            moved |= poll_sockets()
        for i in range(len(backlogged) - 1, -1, -1):
            moved |= (<Link>backlogged[i]).flush()
    finally:
        leave_critical()
    if first_task != NULL:
        run_tasks()
    return moved


cdef bint thorough_progress() except -1:
    """A turn that also asks the sockets that could otherwise wait for the next tick."""
    global last_tick
    last_tick = -1
    return progress()


def drain():
    """Take in what has arrived."""
    for _ in range(100_000):  # others may never stop sending
        if not thorough_progress():
            break


cdef inline bint shares_cpu() noexcept nogil:
    return tuning.oversubscribed or contention


cdef inline void yield_cpu() noexcept nogil:
    """Note whether anyone took the CPU: then spinning would only keep a peer waiting."""
    global contention
    cdef double start = 0 if tuning.oversubscribed else now()
    sched_yield()
    if not tuning.oversubscribed:
        contention = 16 if now() - start > 2e-6 else max(contention - 1, 0)


cdef int poll_once() except -1:
    """What a polling call does when it has found nothing."""
    if progress():
        return 0
    cdef Call* call = current_call()
    if call != NULL:
        call.polled = True
    if shares_cpu() or turns % 256 == 0:
        with nogil:
            yield_cpu()
    return 0
