# Critical sections: where the engine changes its queues and tables, no Python code runs.
#
# The GIL is the engine's only lock, and Python code could hand it to another thread, call back into the engine, or
# raise. So a section keeps the GIL, and postpones the release of users' objects. The garbage collector runs only
# between bytecodes, and where Python checks for signals.
# The rule is checked both ways: a frame can only be sent inside a section, and the engine's entry points refuse to
# run inside one.

cdef int critical_depth = 0
cdef list pending_releases = []  # objects that are kept alive until the section ends
cdef str unusable = "pyrte has not started"  # why no call can be served, or None


cdef inline void enter_critical() noexcept:
    global critical_depth
    critical_depth += 1


cdef inline void leave_critical() noexcept:
    """Finalizers may run here, so the caller's state must be consistent."""
    global critical_depth
    critical_depth -= 1
    if not critical_depth and pending_releases:
        release_pending()


cdef inline void release_later(obj) noexcept:
    """Call before dropping what may hold a user's object, so that its finalizer waits for the section's end."""
    if critical_depth and obj is not None:
        pending_releases.append(obj)


cdef void release_pending() noexcept:
    while pending_releases and not runtime_depth:
        pending_releases.pop()


cdef inline int require_critical(bint inside) except -1:
    if (critical_depth > 0) != inside:
        raise SystemError(f"a bug in pyrte: this must happen {'inside' if inside else 'outside'} a critical section")
    return 0


cdef inline int require_running() except -1:
    if unusable is not None:
        raise MPIError(errors.ERR_OTHER, unusable)
    return require_critical(False)


def in_critical_section():
    """For tests, which ask wherever Python code can be made to run."""
    return critical_depth > 0


def require_gil():
    if not sys._is_gil_enabled():
        raise PyrteError("pyrte needs the GIL, which was forced off: unset PYTHON_GIL, and leave out -X gil=0")
