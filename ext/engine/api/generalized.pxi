# MPI.Grequest, and the requests that pyrte's own Python code builds on others.

@cython.no_gc
@cython.final
@cython.internal
cdef class Generalized(Operation):
    cdef object on_query, on_free, on_cancel  # each a function, or None
    cdef object result
    cdef Operation awaited  # if this completes with another operation

    cdef int run(self) except -1:
        if not self.awaited.done:
            self.awaited.continuation = self
        elif not self.done:
            self.error = self.awaited.error
            self.complete()
        return 0

    cdef object exception(self):
        return self.awaited.exception()

    cdef int give_up_if_hopeless(self, bint waiting) except -1:
        return 0 if self.awaited is None else self.awaited.give_up_if_hopeless(waiting)

    cdef int cancel(self) except -1:
        if self.on_cancel is not None:
            self.on_cancel(self.done)
        return 0

    cdef int release(self) except -1:
        on_free, self.on_free = self.on_free, None
        if on_free is not None:
            on_free()
        return 0

    cdef str describe(self):
        return "waiting for a generalised request" if self.awaited is None else self.awaited.describe()


def request_after(Request request, query):
    """A request that completes with `request`, which may be None. `query(status)` then fills in its status, or raises.

    As with any generalised request, that may be asked more than once.
    """
    cdef Generalized operation = Generalized.__new__(Generalized)
    operation.on_query, operation.awaited = query, active(request or completed_request())
    operation.run()
    return request_for(operation)


cdef object callback(function, tuple args, dict kwargs):
    """As in mpi4py, a callback's exception is printed, and the call that it served raises an MPI error."""
    def call(*first):
        try:
            function(*first, *args, **kwargs)
        except Exception as error:
            import traceback
            traceback.print_exc()
            raise MPIError(error.error_code if isinstance(error, MPIError) else errors.ERR_OTHER,
                           f"a generalised request's callback raised {error!r}") from error
    return None if function is None else call


@cython.no_gc
cdef class Grequest(Request):
    """A request that the program completes itself."""

    def _suits(self):
        return type(self._state) is Generalized

    @classmethod
    def Start(cls, query_fn=None, free_fn=None, cancel_fn=None, args=None, kwargs=None):
        cdef Generalized operation = Generalized.__new__(Generalized)
        args, kwargs = tuple(args or ()), dict(kwargs or ())
        operation.on_query, operation.on_free, operation.on_cancel = [
            callback(function, args, kwargs) for function in (query_fn, free_fn, cancel_fn)]
        return handle_of(cls, operation)

    def Complete(self):
        if type(self._state) is not Generalized or (<Generalized>self._state).done:
            raise MPIError(errors.ERR_REQUEST, "only a generalised request that is under way can be completed")
        (<Generalized>self._state).complete()

    def complete(self, obj=None):
        Grequest.Complete(self)
        (<Generalized>self._state).result = obj
