# Making progress, and waiting for it: spin, then yield, then sleep.
#
# One waiting thread, the watcher, looks at the queues and sleeps on the sockets and the doorbell.
# The others sleep until `events` changes.

cdef enum:
    SPINS_WITH_GIL = 128  # a few microseconds: a quick reply does not pay for the GIL
    CHOOSY_TURNS = 1000  # in which a collective leaves early messages in their rings
    CHOOSY_YIELDS = 16
    MOST_EVENTS = 64

cdef double SPIN_SECONDS = 2e-3
cdef double YIELD_EVERY = 20e-6
cdef double STALL_SECONDS = 1
cdef double UPKEEP_EVERY = 0.5

cdef object runtime = None
cdef int poller = -1
cdef char doorbell_address[88]
cdef socklen_t doorbell_size = 0
cdef bint networked = False  # sockets may bring messages, so each turn must ask for them
cdef bint crowded = False
cdef int contention = 0  # while positive, others want this CPU
cdef unsigned turns = 0
cdef double last_tick = 0, next_upkeep = 0

cdef uint64_t changes = 0
cdef uint32_t events = 0
cdef int followers = 0
cdef bint watched = False, watcher_asleep = False, stirred = False
cdef epoll_event noticed[MOST_EVENTS]  # what the watcher saw, for the next turn
cdef int noticed_count = 0
cdef uint64_t stalls = 0
cdef uint64_t interrupted_stall = 0
cdef object interruption = None

cdef struct Waiter:
    double since  # the last progress; 0 before the first pause
    uint64_t stall  # numbers the calls that have been blocked for a second; 0 until this one has
    uint64_t turns  # that it has paused since


cdef inline void stir() noexcept:
    """Tell waiting threads to look again."""
    global stirred, changes
    changes += 1
    if (followers or watched) and not stirred:
        stirred = True
        shared_add32(&events, 1)
        if followers:
            syscall(SYS_futex, &events, FUTEX_WAKE_PRIVATE, 0x7fffffff, NULL, NULL, 0)
        if watcher_asleep:
            ring_doorbell(doorbell_address, doorbell_size)


cdef void watch_fd(int operation, int fd, uint32_t interest) noexcept:
    cdef epoll_event event
    event.events = interest
    event.data.fd = fd
    epoll_ctl(poller, operation, fd, &event)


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
        count = epoll_wait(poller, ready, MOST_EVENTS, 0)
    for i in range(count):
        handler = sockets.get(ready[i].data.fd)
        if type(handler) is TcpLink:
            if ready[i].events & EPOLLOUT:
                (<TcpLink>handler).writable = True
            if ready[i].events & ~EPOLLOUT:
                moved |= (<TcpLink>handler).read()
        elif handler is not None:
            defer(<Chore>handler)
        elif ready[i].data.fd == doorbell and not watched:
            socket_recv(doorbell, &byte, 1, 0)
    return moved


cdef inline bint sockets_due(bint moved) noexcept:
    global turns, last_tick
    turns += 1
    if moved and turns % 32 and not noticed_count:
        return False
    cdef double tick = coarse_now()
    if tick == last_tick:
        return networked or noticed_count  # the daemon's news can wait for the next tick
    last_tick = tick
    if tick > next_upkeep:
        keep_up(tick)
    return True


cdef void keep_up(double time) noexcept:
    """What needs doing now and then, whether the rank waits or polls."""
    global next_upkeep
    next_upkeep = time + UPKEEP_EVERY
    check_links(time)
    release_spares(time - SPARE_SECONDS)
    shrink(&posted)
    shrink(&unexpected)


cdef bint progress(bint choosy=False) except -1:
    """One turn over all transports. Returns whether a peer's bytes moved."""
    cdef bint moved = False
    cdef Py_ssize_t i
    require_running()
    end_bursts()
    enter_critical()
    try:
        if my_mailbox != NULL:
            moved = drain_shared(choosy)
        if fabric != NULL:
            moved |= poll_fabric()
        if sockets_due(moved):
            moved |= poll_sockets()
        for i in range(len(backlogged) - 1, -1, -1):
            moved |= (<Link>backlogged[i]).flush()
    finally:
        leave_critical()
    expect_reply()
    if first_chore != NULL:
        run_chores()
    return moved


cdef inline void offer_cpu() noexcept nogil:
    """Yield, and note whether anyone took the CPU: then spinning would only keep a peer waiting."""
    global contention
    cdef double start = 0 if crowded else now()
    sched_yield()
    if not crowded:
        contention = 16 if now() - start > 2e-6 else max(contention - 1, 0)


cdef int poll_once() except -1:
    """What a polling call does when it has found nothing."""
    if not progress() and (crowded or contention or turns % 256 == 0):
        with nogil:
            offer_cpu()
    return 0


cdef int spin(epoll_event* ready, uint32_t seen, double until, bint briefly) noexcept nogil:
    """Until there is something to do or the time is up. Returns how many sockets are in `ready`."""
    cdef double time, next_yield = now() + YIELD_EVERY
    cdef int count, _
    while True:
        if crowded or contention:
            offer_cpu()
        for _ in range(1 if crowded or contention else 4 if networked else 32):
            if shared_traffic() or shared_load32(&events) != seen:
                return 0
            cpu_relax()
        if networked:
            count = epoll_wait(poller, ready, MOST_EVENTS, 0)
            if count > 0:
                return count
        time = now()
        if briefly or time > until:
            return 0
        if time > next_yield:
            offer_cpu()
            next_yield = time + YIELD_EVERY


cdef int sleep(epoll_event* ready, int milliseconds) noexcept nogil:
    cdef char byte
    cdef int i, count = 0
    cdef double until = now() + 1e-6
    # A sender does not fence between its record and its look at `sleeping`. So its record may surface
    # just after it saw this rank awake: look for a moment longer, and keep the first nap short.
    while now() < until and not shared_traffic():
        cpu_relax()
    if not shared_traffic():
        count = epoll_wait(poller, ready, MOST_EVENTS, 1)
        if count == 0 and not shared_traffic():
            count = epoll_wait(poller, ready, MOST_EVENTS, milliseconds - 1)
    count = max(count, 0)
    for i in range(count):
        if ready[i].data.fd == doorbell:
            socket_recv(doorbell, &byte, 1, 0)
            ready[i] = ready[count - 1]
            return count - 1
    return count


cdef int pause(Waiter* waiter, Operation subject, double limit=INFINITY) except -1:
    """Wait until another turn may get somewhere, and no longer than until `limit`."""
    global followers, watched, watcher_asleep, stirred, noticed_count
    cdef int count, milliseconds = 0, _
    cdef timespec timeout
    cdef epoll_event ready[MOST_EVENTS]
    # Neither room in a queue nor a message on the fabric can be seen without the GIL, and the fabric rings no bell.
    cdef bint blocked = fabric != NULL or shared_backlog()
    if first_chore != NULL:
        return 0
    # Only at first: traffic that a turn does not clear, such as another thread's board, would keep the GIL here.
    # Where this rank's other threads wait too, they are the contention, and yielding to them would gain nothing.
    waiter.turns += 1
    if waiter.turns == 1 and not (
        waiter.since or crowded or networked or blocked or (contention and not (watched or followers))
    ):
        for _ in range(SPINS_WITH_GIL):
            if shared_traffic():
                return 0
            cpu_relax()

    # From here Python code may run, and other threads: note what has been seen before it does.
    cdef uint64_t known = changes
    cdef double time = now()
    if not waiter.since:
        waiter.since = time
    check_signals()
    forget_threads_at_exit()
    if waiter.stall and waiter.stall == interrupted_stall:
        raise interruption()
    if time - waiter.since > SPIN_SECONDS or watched:
        subject.give_up_if_hopeless(True)
        if dead_writers:
            skip_dead_writers()
        if time - waiter.since > STALL_SECONDS:
            stalled(waiter, subject)
        milliseconds = <int>min(1 if fabric != NULL else 10 if blocked else 200, (limit - time) * 1e3 + 1)
    if changes != known or noticed_count:
        return 0

    stirred = False
    cdef uint32_t seen = events
    if watched:
        timeout = timespec(0, max(milliseconds, 0) * 1000000)
        followers += 1
        with nogil:
            syscall(SYS_futex, &events, FUTEX_WAIT_PRIVATE, seen, &timeout, NULL, 0)
        followers -= 1
        return leave_if_stopped()
    watched = True
    if milliseconds > 0:
        watcher_asleep = True
        if my_mailbox != NULL:
            announce_sleep(blocked)
        with nogil:
            count = sleep(ready, milliseconds)
        if my_mailbox != NULL:
            shared_store(&my_mailbox.sleeping, AWAKE)
        watcher_asleep = False
    else:
        with nogil:
            count = spin(ready, seen, min(waiter.since + SPIN_SECONDS, limit), blocked)
    memcpy(noticed, ready, count * sizeof(epoll_event))
    noticed_count = count
    watched = False
    if followers:
        stirred = False
        stir()  # one of them must take over
    return leave_if_stopped()


cdef inline int leave_if_stopped() except -1:
    """A thread that still waits when another has finalized MPI ends without a traceback."""
    if unusable is not None:
        raise SystemExit
    return 0


cdef inline bint shared_backlog() noexcept:
    for link in backlogged:
        if type(link) is SharedLink:
            return True
    return False


cdef int stalled(Waiter* waiter, Operation subject) except -1:
    global stalls
    if not waiter.stall:
        waiter.stall = stalls = stalls + 1
    uninterrupted(runtime.stalled, subject.describe(), waiter.stall)
    return 0


def interrupt_wait(uint64_t stall, make_error):
    """Have the call that `runtime.stalled` knows by that number raise, if it still waits."""
    global interrupted_stall, interruption
    interrupted_stall, interruption = stall, make_error
    stir()


cdef inline int step(Waiter* waiter, Operation subject) except -1:
    """One round of a loop that waits for `subject`."""
    cdef uint64_t known = changes
    cdef uint64_t choosy_turns = CHOOSY_YIELDS if crowded or contention else CHOOSY_TURNS
    if progress(type(subject) is Schedule and waiter.turns < choosy_turns):
        waiter.since = waiter.turns = 0
    elif changes == known:
        pause(waiter, subject)
    return 0


cdef inline int await_done(Operation operation) except -1:
    cdef Waiter waiter = Waiter(0, False, 0)
    while not operation.done:
        step(&waiter, operation)
    return 0


cdef inline int wait_or_withdraw(Operation operation) except -1:
    """Wait for the operation of a blocking call.

    An interrupted receive must not take a later message, nor write to its buffer once the call has raised.
    """
    cdef bint returned = False
    if operation is None:
        return 0
    try:
        await_done(operation)
        returned = True
    finally:
        if not returned and not operation.withdraw() and type(operation) is Receive and unusable is None:
            await_done(operation)  # it is matched, so the rest is on its way
    return operation.check()


@cython.final
@cython.internal
cdef class Condition(Operation):
    cdef str description

    cdef str describe(self):
        return self.description


def wait_until(predicate, str description=None, timeout=None):
    """Drive progress until `predicate()` holds, and return whether it did.

    Give a description only if nothing but this job's ranks can end the wait: it then counts for deadlocks.
    """
    cdef Condition subject = Condition.__new__(Condition)
    cdef double limit = INFINITY if timeout is None else now() + timeout
    cdef Waiter waiter = Waiter(now() - SPIN_SECONDS, False, 0)  # daemons do not answer in microseconds
    subject.description = description if timeout is None else None
    while not predicate():
        if progress():
            waiter.since = waiter.turns = 0
        elif predicate():
            break
        elif now() < limit:
            pause(&waiter, subject, limit)
        if now() >= limit:
            return bool(predicate())
    return True


def watch(int fd, function):
    """Call `function()` from a turn whenever `fd` is readable."""
    sockets[fd] = Callback(function)
    watch_fd(EPOLL_CTL_ADD, fd, EPOLLIN)
