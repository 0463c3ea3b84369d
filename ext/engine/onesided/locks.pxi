# The lock of a rank's part of a window.
#
# Its word counts the shared holders, or is EXCLUSIVE plus the holder's rank. Ranks that can map the word take it
# themselves. The others ask its owner, which queues what it cannot grant at once.

cdef uint64_t EXCLUSIVE = 1ULL << 63


cdef inline bint try_lock(Control* control, uint64_t share) noexcept:
    cdef uint64_t seen = 0
    while not shared_replace(&control.lock, seen, seen + share):
        seen = shared_load(&control.lock)
        if seen >= (1 if share >= EXCLUSIVE else EXCLUSIVE):
            return False
    return True


cdef inline bint try_lock_in_turn(Control* control, uint64_t share) noexcept:
    """A neighbour that locks again and again must not starve the ranks in the queue."""
    return not (share >= EXCLUSIVE and shared_load(&control.queued)) and try_lock(control, share)


@cython.no_gc
@cython.final
@cython.internal
cdef class LockWait(Operation):
    cdef uint64_t share
    cdef Control* control

    cdef str hopeless(self, bint waiting):
        cdef Members members = self.context.local
        cdef int holder = self.holder()
        reason = members.casualty()
        if self.control == NULL and self.peer.gone:
            reason = "that rank has exited"
        elif holder >= 0 and members.departure(holder) and self.holder() == holder:
            reason = f"rank {holder} holds it, and {members.departure(holder)}"
        return None if reason is None else f"the lock on rank {self.rank} will never be granted: {reason}"

    cdef Fault fault_of_peer(self) noexcept:
        return NO_FAULT  # the owner grants the lock, but only it knows who held it

    cdef int holder(self) noexcept:
        cdef uint64_t word = 0 if self.control == NULL else shared_load(&self.control.lock)
        return word - EXCLUSIVE if EXCLUSIVE <= word < EXCLUSIVE + self.context.local.size else -1

    cdef str describe(self):
        held = "" if self.holder() < 0 else f", which rank {self.holder()} holds"
        return f"in Win.Lock, waiting for the lock on rank {self.rank}{held}"


cdef int await_lock(Window window, int rank, uint64_t share) except -1:
    cdef LockWait wait = LockWait.__new__(LockWait)
    cdef Waiter waiter = Waiter(now(), False, 0)
    cdef int holder = -1
    wait.context, wait.rank, wait.peer = window, rank, window.local.peer(rank)
    wait.share, wait.control = share, window.parts[rank].control
    if wait.control != NULL:
        while not try_lock_in_turn(wait.control, share):
            holder = wait.holder()
            if not progress():
                pause(&waiter, wait, now() + 1e-6)  # nobody rings the doorbell for a lock
            wait.check()
        if profiling and holder >= 0:
            note_ending(window.local.peer(holder), LATE_TO_UNLOCK)
        return 0
    window.lock_waits.append(wait)
    try:
        notify(wait.peer, LOCK, window.id, share)
        await_done(wait)
    except BaseException:
        if wait.done and not wait.error:
            notify(wait.peer, UNLOCK, window.id, share)
        raise
    finally:
        window.lock_waits.remove(wait)
    return wait.check()


cdef int on_grant(Process peer, uint64_t id, uint64_t share, Data unused) except -1:
    cdef Window window = windows.get(id)
    cdef LockWait wait
    for wait in () if window is None else window.lock_waits:
        if wait.peer is peer and wait.share == share and not wait.done:
            wait.complete()
            return 0
    return notify(peer, UNLOCK, id, share)  # the call that asked for it was interrupted


cdef int on_lock(Process peer, uint64_t id, uint64_t share, Data unused) except -1:
    cdef Window window = windows.get(id)
    if window is None:
        return 0
    window.lock_queue.append((peer, share))
    return release_own_lock(window, 0)


cdef int on_unlock(Process peer, uint64_t id, uint64_t share, Data unused) except -1:
    """With no share, a rank that maps the word has released it."""
    return release_own_lock(windows[id], share) if id in windows else 0


cdef int release_own_lock(Window window, uint64_t share) except -1:
    """Take that much off this rank's lock, and grant what then can be."""
    cdef Control* control = window.parts[window.rank].control
    cdef list waiting = []
    enter_critical()
    try:
        # In this order, a neighbour that releases the lock after the tries below sees that it must say so.
        shared_exchange(&control.queued, len(window.lock_queue))
        shared_add(&control.lock, -share)
        for request in window.lock_queue:
            if try_lock(control, request[1]):
                notify(request[0], GRANT, window.id, request[1])
            else:
                waiting.append(request)
        window.lock_queue = waiting
        shared_store(&control.queued, len(waiting))
    finally:
        leave_critical()
    return 0


cdef inline int release_mapped_lock(Window window, int rank, uint64_t share) except -1:
    cdef Control* control = window.parts[rank].control
    shared_add(&control.lock, -share)
    if not shared_load(&control.queued):
        return 0
    return release_own_lock(window, 0) if rank == window.rank else notify(window.local.peer(rank), UNLOCK, window.id, 0)


@cython.no_gc
@cython.final
@cython.internal
cdef class HeadStart(Operation):
    """The owner's lock on memory that it has just allocated, until its next turn of progress.

    Programs fill that memory at once, with no barrier, because other MPIs serve nobody before the owner's next call.
    """

    cdef int run(self) except -1:
        self.complete()
        return release_own_lock(<Window>self.context, EXCLUSIVE + self.context.rank)


handle_notice(LOCK, on_lock)
handle_notice(GRANT, on_grant)
handle_notice(UNLOCK, on_unlock)
