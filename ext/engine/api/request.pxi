# MPI.Request

@cython.internal
cdef class Persistent:
    """The state of a Prequest."""

    cdef Operation active

    cdef Operation start(self):
        """None if it is complete at once."""


cdef inline Operation left_running(Operation operation):
    """Make an operation one that outlives its call. None stands for one that was complete at once."""
    if operation is None:
        operation = Operation.__new__(Operation)
        operation.done = True
    operation.has_request = True
    continue_in_background(operation)
    return operation


cdef inline Request request_for(Operation operation):
    cdef Request request = Request.__new__(Request)
    request._state = left_running(operation)
    return request


def completed_request():
    return request_for(None)


cdef inline Operation active(request):
    if not isinstance(request, Request):
        raise TypeError(f"expected a Request, found {type(request).__name__}")
    state = (<Request>request)._state
    return (<Persistent>state).active if isinstance(state, Persistent) else state


cdef inline object retire(Request request, Operation operation, Status status, bint load):
    """Make a completed request inactive, and return the object that it received, if any."""
    if operation is not None and isinstance(request._state, Persistent):
        (<Persistent>request._state).active = None
    elif operation is not None:
        request.release()
    report_status(status, operation)
    if operation is None:
        return None
    operation.check()
    if type(operation) is Generalized:
        (<Generalized>operation).release()
        return (<Generalized>operation).result
    cdef Data data = operation.data
    operation.data = None  # a copy of the handle must not keep the buffer locked
    if load and type(operation) is Receive and type(data) is Pickled and not operation.cancelled:
        return (<Pickled>data).load()
    return None


cdef inline bint is_complete(Operation operation) except -1:
    if operation is None or operation.done:
        return True
    poll_once()
    if any_failure:
        operation.give_up_if_hopeless(False)
    return operation.done


cdef inline object wait_one(Request request, Status status, bint load):
    cdef Operation operation = active(request)
    uncork_links()
    if operation is not None:
        if is_on_offer(operation):
            announce_wait(1)
        await_done(operation)
    return retire(request, operation, status, load)


cdef list completed_among(list requests, bint block, bint just_one):
    """The indices of completed requests, or None if none is active."""
    cdef Waiter waiter = Waiter(0, False, 0)
    cdef AnyOf subject = AnyOf.__new__(AnyOf)
    cdef Operation operation
    cdef list indices = []
    cdef bint polled = False
    cdef uint64_t known
    subject.operations = []
    for request in requests:
        operation = active(request)
        if operation is not None:
            subject.operations.append(operation)
    if not subject.operations:
        return None
    while True:
        known = completions
        for index, request in enumerate(requests):
            operation = active(request)
            if operation is not None and operation.done:
                indices.append(index)
                if just_one:
                    break
        if indices or polled:
            return indices
        if block:
            while completions == known:
                step(&waiter, subject)
        else:
            polled = True
            poll_all(subject.operations)


cdef int poll_all(list operations) except -1:
    """A turn stops at the first completion on each link, so take as many as there are operations."""
    cdef Operation operation
    cdef uint64_t known
    for operation in operations:
        known = completions
        if not is_complete(operation) and completions == known and not any_failure:
            break
    return 0


cdef Status status_at(statuses, Py_ssize_t index):
    if statuses is None:
        return None
    if isinstance(statuses, list):
        while len(statuses) <= index:
            statuses.append(Status())
    return statuses[index] if index < len(statuses) else None


cdef list retire_each(list requests, indices, statuses, bint load):
    """Retire them all, even if some have failed, and then raise the first error."""
    cdef list objects = []
    cdef Py_ssize_t place = 0
    failure = None
    for request in requests if indices is None else [requests[index] for index in indices]:
        try:
            objects.append(retire(request, active(request), status_at(statuses, place), load))
        except MPIError as error:
            failure = failure or error
        place += 1
    if failure is not None:
        raise failure
    return objects


cdef list wait_all(requests, statuses, bint load):
    cdef list waiting = requests if type(requests) is list else list(requests)
    cdef Operation operation
    uncork_links()
    if offered:
        announce_wait(sum([is_on_offer(active(request)) for request in waiting]))
    for request in waiting:
        operation = active(request)
        if operation is not None:
            await_done(operation)
    return retire_each(waiting, None, statuses, load)


cdef list test_all(requests, statuses, bint load):
    """The objects if all are complete, otherwise None."""
    cdef list waiting = list(requests)
    cdef Operation operation
    cdef list operations = [active(request) for request in waiting if active(request) is not None]
    poll_all(operations)
    for operation in operations:
        if not operation.done:
            return None
    return retire_each(waiting, None, statuses, load)


cdef tuple complete_any(requests, Status status, bint block, bint load):
    """(index, whether the call is over, object)"""
    cdef list waiting = list(requests)
    cdef list indices = completed_among(waiting, block, True)
    if indices is None:
        report_status(status, None)
    if not indices:
        return UNDEFINED, indices is None, None
    request = waiting[indices[0]]
    return indices[0], True, retire(request, active(request), status, load)


cdef tuple complete_some(requests, statuses, bint block, bint load):
    cdef list waiting = list(requests)
    cdef list indices = completed_among(waiting, block, False)
    return (None, None) if indices is None else (indices, retire_each(waiting, indices, statuses, load))


@cython.no_gc
cdef class Request(Handle):
    """A non-blocking operation. The lower-case methods also return the objects that were received."""

    _kind = "Request"

    def Wait(self, Status status=None):
        wait_one(self, status, False)
        return True

    def wait(self, Status status=None):
        return wait_one(self, status, True)

    def Test(self, Status status=None):
        if not is_complete(active(self)):
            return False
        retire(self, active(self), status, False)
        return True

    def test(self, Status status=None):
        return (True, retire(self, active(self), status, True)) if is_complete(active(self)) else (False, None)

    def Get_status(self, Status status=None):
        """Like Test, but the request stays as it is."""
        if not is_complete(active(self)):
            return False
        report_status(status, active(self))
        return True

    def get_status(self, Status status=None):
        return Request.Get_status(self, status)

    def Cancel(self):
        if self._state is None:
            raise MPIError(errors.ERR_REQUEST, "cannot cancel a null request")
        if active(self) is not None:
            active(self).cancel()

    def cancel(self):
        Request.Cancel(self)

    def Free(self):
        """Drop the handle. The operation goes on."""
        if self._state is None:
            raise MPIError(errors.ERR_REQUEST, "cannot free a null request")
        state = self._state
        self.release()
        if type(state) is Generalized:
            (<Generalized>state).release()

    @classmethod
    def Waitall(cls, requests, statuses=None):
        wait_all(requests, statuses, False)
        return True

    @classmethod
    def waitall(cls, requests, statuses=None):
        return wait_all(requests, statuses, True)

    @classmethod
    def Testall(cls, requests, statuses=None):
        return test_all(requests, statuses, False) is not None

    @classmethod
    def testall(cls, requests, statuses=None):
        objects = test_all(requests, statuses, True)
        return objects is not None, objects

    @classmethod
    def Waitany(cls, requests, Status status=None):
        return complete_any(requests, status, True, False)[0]

    @classmethod
    def waitany(cls, requests, Status status=None):
        return complete_any(requests, status, True, True)[::2]

    @classmethod
    def Testany(cls, requests, Status status=None):
        return complete_any(requests, status, False, False)[:2]

    @classmethod
    def testany(cls, requests, Status status=None):
        return complete_any(requests, status, False, True)

    @classmethod
    def Waitsome(cls, requests, statuses=None):
        return complete_some(requests, statuses, True, False)[0]

    @classmethod
    def waitsome(cls, requests, statuses=None):
        return complete_some(requests, statuses, True, True)

    @classmethod
    def Testsome(cls, requests, statuses=None):
        return complete_some(requests, statuses, False, False)[0]

    @classmethod
    def testsome(cls, requests, statuses=None):
        return complete_some(requests, statuses, False, True)

    @classmethod
    def Get_status_any(cls, requests, Status status=None):
        cdef list waiting = list(requests)
        indices = completed_among(waiting, False, True)
        if indices != []:
            report_status(status, active(waiting[indices[0]]) if indices else None)
        return indices[0] if indices else UNDEFINED, indices != []

    @classmethod
    def Get_status_all(cls, requests, statuses=None):
        return all([Request.Get_status(request, status_at(statuses, index)) for index, request in enumerate(requests)])

    @classmethod
    def Get_status_some(cls, requests, statuses=None):
        cdef list waiting = list(requests)
        indices = completed_among(waiting, False, False)
        for place, index in enumerate(indices or ()):
            report_status(status_at(statuses, place), active(waiting[index]))
        return indices

    @classmethod
    def get_status_any(cls, requests, Status status=None):
        return Request.Get_status_any(requests, status)

    @classmethod
    def get_status_all(cls, requests, statuses=None):
        return Request.Get_status_all(requests, statuses)

    @classmethod
    def get_status_some(cls, requests, statuses=None):
        return Request.Get_status_some(requests, statuses)
