# Deferred work.

@cython.no_gc
@cython.internal
cdef class Task:
    """Work that was found inside a critical section, and is done afterwards, in order."""

    cdef PyObject* next_task
    cdef bint queued

    cdef int run(self) except -1:
        return 0


cdef PyObject* first_task = NULL
cdef PyObject* last_task = NULL


cdef void defer(Task task) noexcept:
    global first_task, last_task
    if task.queued:
        return
    task.queued = True
    Py_INCREF(task)
    if first_task == NULL:
        first_task = <PyObject*>task
    else:
        (<Task>last_task).next_task = <PyObject*>task
    last_task = <PyObject*>task
    wake_waiters()


cdef int run_tasks() except -1:
    global first_task
    cdef Task task
    require_critical(False)
    while first_task != NULL:
        task = <Task>first_task
        Py_DECREF(task)
        first_task = task.next_task
        task.next_task = NULL
        task.queued = False
        task.run()
    return 0


@cython.no_gc
@cython.final
@cython.internal
cdef class Callback(Task):
    """A call of pyrte's own Python code."""

    cdef object function
    cdef tuple arguments

    def __init__(self, function, tuple arguments):
        self.function, self.arguments = function, arguments

    cdef int run(self) except -1:
        uninterrupted(self.function, *self.arguments)
        return 0


cdef int call_later(function, tuple arguments) except -1:
    defer(Callback(function, arguments))
    return 0
