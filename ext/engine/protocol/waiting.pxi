# Waiting for an operation: spin, then yield, then sleep.

cdef enum:
    SPINS_WITH_GIL = 128  # a few microseconds: a quick reply does not pay for the GIL
    SKIPPING_TURNS = 1000  # in which a collective leaves early messages where they are
    SKIPPING_YIELDS = 16
    LONGEST_SLEEP = 200  # in milliseconds

cdef double SPIN_SECONDS = 2e-3
cdef double YIELD_EVERY = 20e-6
cdef double STALL_SECONDS = 1

cdef uint64_t stalls = 0
cdef uint64_t interrupted_stall = 0
cdef object interruption = None
cdef object wait_observer = None

cdef struct Waiter:
    double since  # the last progress; 0 before the first pause
    uint64_t stall  # numbers the calls that have been blocked for a second; 0 until this one has
    uint64_t turns  # that it has paused since


cdef int spin(epoll_event* ready, uint32_t seen, double until, bint briefly) noexcept nogil:
    """Until there is something to do or the time is up. Returns how many sockets are in `ready`."""
    cdef double time, next_yield = now() + YIELD_EVERY
    cdef int count, _
    while True:
        if shares_cpu():
            yield_cpu()
        for _ in range(1 if shares_cpu() else 4 if sockets_are_busy() else 32):
            if any_traffic() or shared_load32(&events) != seen:
                return 0
            cpu_relax()
        if networked:
            count = epoll_wait(epoll, ready, MOST_EVENTS, 0)
            if count > 0:
                return count
        time = now()
        if briefly or time > until:
            return 0
        if time > next_yield:
            yield_cpu()
            next_yield = time + YIELD_EVERY


cdef int sleep(epoll_event* ready, int milliseconds) noexcept nogil:
    cdef char byte
    cdef int i, count = 0
    cdef double until = now() + 1e-6
    # A sender does not fence between its record and its look at `sleeping`. So its record may surface
    # just after it saw this rank awake: look for a moment longer, and keep the first nap short.
    while now() < until and not any_traffic():
        cpu_relax()
    if not any_traffic():
        count = epoll_wait(epoll, ready, MOST_EVENTS, 1)
        if count == 0 and not any_traffic():
            count = epoll_wait(epoll, ready, MOST_EVENTS, milliseconds - 1)
    count = max(count, 0)
    for i in range(count):
        if ready[i].data.fd == doorbell:
            socket_recv(doorbell, &byte, 1, 0)
            ready[i] = ready[count - 1]
            return count - 1
    return count


cdef inline int pause(Waiter* waiter, Operation subject, double limit=INFINITY) except -1:
    """Wait until another turn may get somewhere, and no longer than until `limit`."""
    cdef Call* call = current_call()
    if call == NULL:
        return idle(waiter, subject, limit)
    begin_idling(call, waiter.turns != 0, subject.is_collective)
    try:
        return idle(waiter, subject, limit)
    finally:
        end_idling(call)


cdef int idle(Waiter* waiter, Operation subject, double limit) except -1:
    global followers, watched, watcher_asleep, woken, noticed_count
    cdef int count, milliseconds = 0, i, _
    cdef epoll_event ready[MOST_EVENTS]
    cdef bint blocked = blind_spots > 0
    if first_task != NULL:
        return 0
    # Only at first: traffic that a turn does not clear, such as another thread's board, would keep the GIL here.
    # Where this rank's other threads wait too, they are the contention, and yielding to them would gain nothing.
    waiter.turns += 1
    if waiter.turns == 1 and not (
        waiter.since or tuning.oversubscribed or blocked or sockets_are_busy()
        or (contention and not (watched or followers))
    ):
        for _ in range(SPINS_WITH_GIL):
            if any_traffic():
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
        if wait_observer is not None:
            uninterrupted(wait_observer, subject.describe())
        if time - waiter.since > STALL_SECONDS:
            stalled(waiter, subject)
        milliseconds = <int>min(10 if blocked else LONGEST_SLEEP, (limit - time) * 1e3 + 1)
    if changes != known or noticed_count:
        return 0

    woken = False
    cdef uint32_t seen = events
    if watched:
        followers += 1
        with nogil:
            futex_wait(&events, seen, max(milliseconds, 0) * 1e-3)
        followers -= 1
        return leave_if_stopped()
    watched = True
    if milliseconds > 0:
        watcher_asleep = True
        for i in range(poller_count):
            (<Poller>pollers[i]).announce_sleep(True)
        with nogil:
            count = sleep(ready, milliseconds)
        for i in range(poller_count):
            (<Poller>pollers[i]).announce_sleep(False)
        watcher_asleep = False
    else:
        with nogil:
            count = spin(ready, seen, min(waiter.since + SPIN_SECONDS, limit), blocked)
    memcpy(noticed, ready, count * sizeof(epoll_event))
    noticed_count = count
    watched = False
    if followers:
        woken = False
        wake_waiters()  # one of them must take over
    return leave_if_stopped()


cdef inline int leave_if_stopped() except -1:
    """A thread that still waits when another has finalized MPI ends without a traceback."""
    if unusable is not None:
        raise SystemExit
    return 0


cdef int stalled(Waiter* waiter, Operation subject) except -1:
    global stalls
    if not waiter.stall:
        waiter.stall = stalls = stalls + 1
    uninterrupted(runtime.stalled, subject.describe(), waiter.stall)
    return 0


def observe_waits(observer):
    """Have each call that is about to sleep tell `observer` what it waits for, until this is called with None."""
    global wait_observer
    wait_observer = observer


def interrupt_wait(uint64_t stall, make_error):
    """Have the call that `runtime.stalled` knows by that number raise, if it still waits."""
    global interrupted_stall, interruption
    interrupted_stall, interruption = stall, make_error
    wake_waiters()


cdef inline int step(Waiter* waiter, Operation subject) except -1:
    """One round of a loop that waits for `subject`."""
    cdef uint64_t known = changes
    if progress(True, subject.is_collective and waiter.turns < (SKIPPING_YIELDS if shares_cpu() else SKIPPING_TURNS)):
        waiter.since = waiter.turns = 0
    elif changes == known:
        pause(waiter, subject)
    return leave_if_stopped()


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
        if not returned and not operation.withdraw() and isinstance(operation, Receive) and unusable is None:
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


@cython.final
@cython.internal
cdef class AnyOf(Operation):
    """Stands for several operations while a call waits for the first of them."""

    cdef list operations

    cdef int give_up_if_hopeless(self, bint waiting) except -1:
        cdef Operation operation
        cdef bint doomed = True
        for operation in self.operations:
            doomed = doomed and operation.hopeless(True) is not None
        for operation in self.operations:
            operation.give_up_if_hopeless(doomed)
            if operation.done:
                break
        return 0

    cdef str describe(self):
        cdef Operation operation
        waits = [operation.describe() for operation in self.operations if not operation.done]
        return " or ".join(waits[:3]) + (f" or {len(waits) - 3} more" if len(waits) > 3 else "")
