# Epochs, as the origin sees them: when an access is allowed, and waiting until accesses are complete.

cdef double PROMPT_ANSWER = 100e-6, PROMPT_BYTE = 0.15e-9  # seconds


cdef inline WindowPart* enter_part(Window window, int rank) except NULL:
    cdef WindowPart* part = window.part(rank)
    if part.locked or part.started:
        return part
    if window.all_locked:  # each lock is taken when its part is first used, so that Lock_all sends nothing
        lock_part(window, rank, not window.all_unchecked)
    elif not window.fenced:
        raise window.error(errors.ERR_RMA_SYNC, f"rank {rank}'s window is used outside an epoch: "
                           "call Fence, Start, Lock or Lock_all first")
    return part


cdef inline int lock_part(Window window, int rank, uint64_t share) except -1:
    """A share of 0 opens the epoch without the lock."""
    cdef WindowPart* part = &window.parts[rank]
    if share and not (part.control != NULL and try_lock_in_turn(part.control, share)):
        await_lock(window, rank, share)
    part.locked, part.share = True, part.share + share  # under Lock_all, two threads may both have come here
    if window.all_locked:
        window.locked.add(rank)
    return 0


cdef inline int unlock_part(Window window, int rank) except -1:
    cdef WindowPart* part = &window.parts[rank]
    cdef uint64_t share = part.share
    part.locked, part.share = False, 0
    if part.control == NULL:
        part.writes, part.flushes_each = 0, not share and part.writes == 1  # a lock takes a frame to release anyway
        try:
            if share and part.bypassed:  # the frame that releases the lock must not overtake it
                part.bypassed = False
                await_accesses(window, rank)
        finally:
            ask_to_confirm(window, rank, share)
        return await_accesses(window, rank)
    try:
        return flush(window, rank, True)
    finally:
        if share:
            release_mapped_lock(window, rank, share)


cdef Access new_access(Window window, int rank):
    """Call outside a critical section."""
    cdef Access access = Access.__new__(Access)
    access.context, access.rank, access.peer, access.result = window, rank, window.local.peer(rank), nothing
    require_running()
    if access.peer.link is None:
        connect(access.peer)
    if access.hopeless(False) is not None:
        raise window.error(errors.ERR_PROC_ABORTED, access.hopeless(False))
    return access


cdef int keep_pending(Window window, Access access) except -1:
    if not access.done or access.error:
        window.pending.setdefault(access.rank, []).append(access)
    return 0


cdef int ask_to_confirm(Window window, int rank, uint64_t released_share) except -1:
    if not released_share and rank not in window.unconfirmed:
        return 0
    cdef Access access = new_access(window, rank)
    enter_critical()
    try:
        window.unconfirmed.discard(rank)
        send_access(access, FLUSH, OP_NO_OP << 24, released_share, nothing, 0, 0)
        return keep_pending(window, access)
    finally:
        leave_critical()


cdef int await_accesses(Window window, int rank) except -1:
    """They stay listed meanwhile, because another thread's flush must wait for them too."""
    cdef Access access, failed = None
    cdef list accesses = window.pending.get(rank)
    cdef double start, waited, allowed = PROMPT_ANSWER
    if accesses is not None:
        start = now()
        for access in accesses[:]:
            await_done(access)
            allowed += access.size * PROMPT_BYTE
            if failed is None and access.error and not access.has_request:
                failed = access
        waited = now() - start
        if waited > allowed:
            window.parts[rank].busy_until = start + 30 * waited
        for access in window.pending.pop(rank, ()):
            if not access.done:
                keep_pending(window, access)
    if failed is not None:
        failed.check()
    refusal, window.refusal = window.refusal, None
    if refusal is not None:
        raise window.error(errors.ERR_RMA_RANGE, refusal)
    return 0


cdef inline int flush(Window window, int rank, bint at_target) except -1:
    cdef WindowPart* part = &window.parts[rank]
    if part.mapped:
        return synchronise(window)
    if rank not in window.pending and rank not in window.unconfirmed:
        return synchronise(window)  # or two ranks that both found the other slow would never serve each other again
    if part.writes:
        part.writes, part.flushes_each = 0, at_target and part.writes == 1
    if at_target:
        ask_to_confirm(window, rank, 0)
    return await_accesses(window, rank)


cdef int flush_all(Window window, bint at_target) except -1:
    """The first error is raised once all is complete."""
    failure = None
    for rank in list(window.unconfirmed) if at_target and window.unconfirmed else ():
        ask_to_confirm(window, rank, 0)
    for rank in list(window.pending) if window.pending else ():
        try:
            await_accesses(window, rank)
        except MPIError as error:
            failure = failure or error
    if failure is not None:
        raise failure
    return synchronise(window)


cdef inline int synchronise(Window window) except -1:
    """A program that polls a window's memory may be keeping the rank that it waits for from its CPU, or its answer."""
    shared_fence()
    window.polls += 1
    if window.polls % (4 if window.service is not None else 64) == 0:
        poll_once()
    return 0
