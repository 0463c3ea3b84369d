# Running pyrte's own Python code in the middle of a user's call.
#
# That code takes sockets and news from the daemon, and half of such a step cannot be repeated. So it runs in one
# thread at a time, with the garbage collector off, and the program's signal handlers wait until it has returned.
# Blocking the signals would not do: another thread would take them, and Python would still run the handlers here.

import _signal
from _thread import RLock

cdef object runtime = None  # the rank's Python side
cdef object runtime_lock = RLock()
cdef int runtime_depth = 0
cdef bint threads_are_gone = False
cdef dict replaced_handlers = None  # by signal, while the program's handlers are deferred
cdef list deferred_signals = []  # signal numbers, and exceptions that handlers raised while they were being replaced


def _note_signal(number, frame):
    deferred_signals.append(number)


cdef object note_signal = _note_signal


cdef object swap_handler(int number, handler):
    """Replace a signal's Python handler, and leave what the kernel calls as it is: a C library may have set that."""
    cdef sigaction_t action
    while True:
        sigaction(number, NULL, &action)
        try:
            previous = _signal.signal(number, handler)
        except BaseException as error:  # it first runs the handlers that are due
            deferred_signals.append(error)
        else:
            sigaction(number, &action, NULL)
            return previous


cdef bint defer_handlers() except -1:
    """False if they are deferred already, or if this is not the main thread, which alone runs them."""
    global replaced_handlers
    cdef int number
    if replaced_handlers is not None or syscall(SYS_gettid) != getpid():
        return False
    replaced_handlers = {}
    for number in range(1, _signal.NSIG):
        if callable(_signal.getsignal(number)):
            replaced_handlers[number] = swap_handler(number, note_signal)
    return True


cdef int restore_handlers() except -1:
    global replaced_handlers
    for number, handler in replaced_handlers.items():
        swap_handler(number, handler)
    replaced_handlers = None
    if deferred_signals:
        Py_AddPendingCall(run_deferred_handlers, NULL)
    return 0


cdef int run_deferred_handlers(void* unused) except -1:
    if replaced_handlers is not None:  # they would only be noted again
        return 0
    try:
        while deferred_signals:
            due = deferred_signals.pop(0)
            if isinstance(due, BaseException):
                raise due
            handler = _signal.getsignal(due)
            if callable(handler):
                handler(due, None if PyEval_GetFrame() == NULL else <object>PyEval_GetFrame())
    finally:
        if deferred_signals:
            Py_AddPendingCall(run_deferred_handlers, NULL)
    return 0


cdef inline int check_signals() except -1:
    if deferred_signals and syscall(SYS_gettid) == getpid():
        run_deferred_handlers(NULL)
    return PyErr_CheckSignals()


def uninterrupted(function, *arguments):
    """Call `function`, which must not wait for other ranks. No signal handler's exception comes out of this call."""
    global runtime_depth
    require_critical(False)
    forget_threads_at_exit()
    cdef bint deferred = defer_handlers()
    lock = runtime_lock
    lock.acquire()
    runtime_depth += 1
    cdef bint collects = PyGC_Disable()
    try:
        return function(*arguments)
    finally:
        if collects:
            PyGC_Enable()
        runtime_depth -= 1
        lock.release()
        if deferred:
            restore_handlers()
        release_pending()


cdef void forget_threads() noexcept:
    """After a fork, and at the interpreter's end, the other threads stop wherever they are."""
    global runtime_lock, runtime_depth, followers, watched, watcher_asleep
    if not runtime_lock._is_owned():
        runtime_lock, runtime_depth = RLock(), 0
        if replaced_handlers is not None:
            restore_handlers()
    followers, watched, watcher_asleep = 0, False, False


cdef inline void forget_threads_at_exit() noexcept:
    global threads_are_gone
    if not Py_IsInitialized() and not threads_are_gone:
        threads_are_gone = True
        forget_threads()
