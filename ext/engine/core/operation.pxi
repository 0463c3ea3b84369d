# Something that a call can wait for.

cdef uint64_t completions = 0
cdef uint32_t background_operations = 0
# Under --profile: how often a peer has ended a wait, and the first to do so since a thread was last idle. Later ones
# may have been there all the time.
cdef uint64_t endings = 0
cdef Process first_ender
cdef Fault first_fault
cdef bint ender_known = False


cdef void note_ending(Process peer, Fault fault) noexcept:
    global endings, first_ender, first_fault, ender_known
    endings += 1
    if not ender_known:
        first_ender, first_fault, ender_known = peer, fault, True


@cython.no_gc
@cython.internal
cdef class Operation(Task):
    cdef bint done
    cdef bint cancelled
    cdef bint has_request  # so another thread could cancel it
    cdef bint in_background  # it must go on while the program is outside the engine
    cdef bint is_collective
    cdef int error
    cdef str reason
    cdef Context context
    cdef int rank  # the other side; for a receive, the actual source once it is known
    cdef int tag
    cdef Data data
    cdef size_t size
    cdef Process peer
    cdef int frames  # queued frames that the operation waits for
    cdef Task continuation  # what to resume when this completes
    cdef Operation sibling  # the next that the same step of a collective waits for

    def __dealloc__(self):
        self.leave_background()
        release_later(self.data)
        release_later(self.context)

    cdef inline void leave_background(self) noexcept:
        global background_operations
        background_operations -= self.in_background
        self.in_background = False

    cdef inline void complete(self) noexcept:
        global completions
        self.done = True
        completions += 1
        if profiling and self.peer is not None:
            note_ending(self.peer, self.fault_of_peer())
        self.leave_background()
        if self.continuation is not None:
            defer(self.continuation)
            self.continuation = None
        wake_waiters()

    cdef void fail(self, int error, str reason) noexcept:
        if not self.done:
            self.error = error
            self.reason = reason
            self.complete()

    cdef inline int check(self) except -1:
        if self.error:
            raise self.exception()
        return 0

    cdef object exception(self):
        return (MPIError if self.context is None else self.context.error)(self.error, self.reason)

    cdef str hopeless(self, bint waiting):
        """Why this can never complete, or None. Unless `waiting`, a rank that merely finished is no reason."""
        return None

    cdef Fault fault_of_peer(self) noexcept:
        return LATE_TO_SERVE

    cdef bint another_thread_could_end(self) noexcept:
        return self.has_request and not self.is_collective

    cdef int give_up_if_hopeless(self, bint waiting) except -1:
        if self.done or self.hopeless(waiting) is None:
            return 0
        if self.hopeless(False) is None and uninterrupted(runtime.keeps_waiting, self.another_thread_could_end()):
            return 0
        reason = None if self.done else self.hopeless(waiting)  # other threads may have run
        if reason is not None:
            self.withdraw()
            self.fail(errors.ERR_PROC_ABORTED, reason)
        return 0

    cdef bint withdraw(self) noexcept:
        """Take back what has not been matched yet."""
        return False

    cdef int cancel(self) except -1:
        return 0

    cdef str describe(self):
        """What a blocked rank waits for, or None if something outside the job could end the wait."""
        return None
