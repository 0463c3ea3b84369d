# Progress while the program computes or sleeps.
#
# A thread watches over the non-blocking operations. It takes the GIL only when the program has stayed out of the engine
# for a whole tick, and something has arrived or is queued. It starts with the first operation that is not complete at
# once, and sleeps for good while there is none. It has no Python frame, so deadlock detection does not count it.

cdef extern from "<pthread.h>" nogil:
    ctypedef unsigned long pthread_t
    int pthread_create(pthread_t*, void* attributes, void* (*function)(void*) noexcept nogil, void* argument)
    int pthread_join(pthread_t, void** result)
    int pthread_setname_np(pthread_t, const char*)
    int pthread_sigmask(int how, const sigset_t*, sigset_t* previous)

cdef enum ThreadState:
    NO_THREAD, TICKING, PARKED, STOPPING

cdef double SHORTEST_TICK = 125e-6, LONGEST_TICK = 4e-3
cdef double PARK_AFTER = 0.05  # a program that keeps starting operations should not have to wake the thread each time
cdef double HOLD_GIL_FOR = 2e-3, LINGER_FOR = 50e-6  # while bytes move, and after the last did

cdef pthread_t progress_thread
cdef uint32_t thread_state = NO_THREAD
cdef uint32_t background_starts = 0


cdef inline void continue_in_background(Operation operation) noexcept:
    global background_operations, background_starts
    if not (operation.done or operation.in_background):
        operation.in_background = True
        background_operations += 1
        background_starts += 1
        if thread_state != TICKING:
            rouse_progress_thread()


cdef void rouse_progress_thread() noexcept:
    global thread_state
    cdef sigset_t blocked, previous
    if shared_replace32(&thread_state, PARKED, TICKING):
        futex_wake(&thread_state)
    elif thread_state == NO_THREAD and tuning.background_progress:
        # The thread inherits this mask, so that a signal always interrupts one of the program's own threads.
        sigfillset(&blocked)
        sigdelset(&blocked, SIGSEGV)
        sigdelset(&blocked, SIGBUS)
        pthread_sigmask(SIG_BLOCK, &blocked, &previous)
        thread_state = TICKING
        if pthread_create(&progress_thread, NULL, watch_over_operations, NULL):
            thread_state, tuning.background_progress = NO_THREAD, False  # as under `ulimit -u`: calls still progress
        else:
            pthread_setname_np(progress_thread, "pyrte-progress")
        pthread_sigmask(SIG_SETMASK, &previous, NULL)


cdef int stop_progress_thread() except -1:
    """Until the next operation, or `resume_progress`. A fork then finds the process as single-threaded as it was."""
    global thread_state
    if thread_state in (NO_THREAD, STOPPING) or runtime_lock._is_owned():  # the thread may be waiting for that lock
        return 0
    shared_store32(&thread_state, STOPPING)
    futex_wake(&thread_state)
    with nogil:
        pthread_join(progress_thread, NULL)
    thread_state = NO_THREAD
    return 0


cdef int end_background_progress(bint forked=False) except -1:
    global thread_state
    tuning.background_progress = False
    if forked:
        thread_state = NO_THREAD
    return stop_progress_thread()


def resume_progress():
    if background_operations:
        rouse_progress_thread()


cdef void* watch_over_operations(void* unused) noexcept nogil:
    cdef double tick = LONGEST_TICK / 4, needed_at = now()
    cdef uint32_t seen_turns, seen_starts
    cdef bint unsent = False
    cdef epoll_event event
    while shared_load32(&thread_state) != STOPPING:
        seen_turns, seen_starts = shared_load32(&turns), shared_load32(&background_starts)
        futex_wait(&thread_state, TICKING, tick)
        tick = min(2 * tick, LONGEST_TICK)
        if not (unsent or shared_load32(&background_operations)):
            if seen_starts != shared_load32(&background_starts):
                needed_at = now()
            elif now() - needed_at > PARK_AFTER:
                park()
            continue
        needed_at = now()
        if seen_turns != shared_load32(&turns) or watched or followers:
            continue
        if unsent or first_task != NULL or blind_spots or any_traffic() or epoll_wait(epoll, &event, 1, 0) > 0:
            if take_turns(&unsent):
                tick = SHORTEST_TICK
    return NULL


cdef void park() noexcept nogil:
    if not shared_replace32(&thread_state, TICKING, PARKED):
        return
    # A call does not fence between counting its operation and looking at the state. So look again after a moment.
    futex_wait(&thread_state, PARKED, LONGEST_TICK)
    while shared_load32(&thread_state) == PARKED and not shared_load32(&background_operations):
        futex_wait(&thread_state, PARKED, 1e6)
    shared_replace32(&thread_state, PARKED, TICKING)


cdef bint take_turns(bint* unsent) noexcept with gil:
    """Returns whether anything moved. `unsent` tells whether the last answers are still in this process."""
    cdef double start = now(), time = start, moved_at = 0
    cdef uint64_t known
    try:
        while thread_state != STOPPING and unusable is None and time < start + HOLD_GIL_FOR:
            path_counts.background_turn += 1
            known = changes
            if thorough_progress() or changes != known:
                moved_at = now()
            time = now()
            if time > moved_at + LINGER_FOR or watched or followers:
                break
        unsent[0] = bool(backlogged) or any_transport_holds_sends()
    except BaseException as error:  # no call of the program's is there to raise it
        uninterrupted(runtime.fail, 1, f"cannot go on: {error}")
    return moved_at != 0


cdef bint any_transport_holds_sends() except -1:
    for transport in transports:
        if (<Transport>transport).holds_completed_sends():
            return True
    return False
