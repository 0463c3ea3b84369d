# Probes, and MPI.Message.

cdef object NO_PROC = object()  # the state of MESSAGE_NO_PROC
NO_PROC_STATE = NO_PROC


cdef object probe(Context context, int source, int tag, Status status, bint block):
    """An Arrival, NO_PROC or None."""
    cdef Arrival arrival = find_unexpected(context.id, source, tag)
    cdef Receive subject
    cdef Waiter waiter = Waiter(0, False, 0)
    if arrival is None:
        subject = wanted_from(context, None, source, tag)
        if subject.done:
            set_status(status, PROC_NULL, ANY_TAG, 0)
            return NO_PROC
        while arrival is None:
            if block:
                step(&waiter, subject)
            else:
                is_complete(subject)
            arrival = find_unexpected(context.id, source, tag)
            if arrival is None:
                subject.check()
                if not block:
                    return None
        if profiling:
            note_ending(arrival.peer, LATE_TO_SEND)
    set_status(status, arrival.header.source, arrival.header.tag, arrival.size)
    return arrival


cdef Message claim(cls, Context context, int source, int tag, Status status, bint block):
    found = probe(context, source, tag, status, block)
    if found is None:
        return None
    if found is not NO_PROC:
        take_unexpected(found)
    cdef Message message = cls.__new__(cls)
    message._state = found
    return message


@cython.no_gc
cdef class Message(Handle):
    """A message that a matched probe has set aside for one receiver."""

    _kind = "Message"

    cdef Receive start(self, spec, bint as_object):
        cdef Receive receive = Receive.__new__(Receive)
        if self._state is None:
            raise MPIError(errors.ERR_REQUEST, "the message is null, or was received already")
        cdef bint nobody = self._state is NO_PROC
        receive.aim(None, None, PROC_NULL, ANY_TAG,
                    awaited() if as_object else nothing if nobody else parse_message(spec, True))
        if nobody:
            receive.done = True
        else:
            receive_matched(receive, <Arrival?>self._state)
        self.finish()
        return receive

    cdef inline int finish(self) except -1:
        if self._state is not NO_PROC:
            return self.release()
        if self._constant is None:  # MESSAGE_NO_PROC keeps its number
            self._state = None
        return 0

    @classmethod
    def Probe(cls, PointToPoint comm not None, int source=ANY_SOURCE, int tag=ANY_TAG, Status status=None):
        return claim(cls, comm.context(), source, tag, status, True)

    @classmethod
    def Iprobe(cls, PointToPoint comm not None, int source=ANY_SOURCE, int tag=ANY_TAG, Status status=None):
        return claim(cls, comm.context(), source, tag, status, False)

    @classmethod
    def probe(cls, PointToPoint comm not None, int source=ANY_SOURCE, int tag=ANY_TAG, Status status=None):
        return claim(cls, comm.context(), source, tag, status, True)

    @classmethod
    def iprobe(cls, PointToPoint comm not None, int source=ANY_SOURCE, int tag=ANY_TAG, Status status=None):
        return claim(cls, comm.context(), source, tag, status, False)

    def Recv(self, buf, Status status=None):
        conclude(self.start(buf, False), status)

    def Irecv(self, buf):
        return request_for(self.start(buf, False))

    def recv(self, Status status=None):
        return conclude(self.start(None, True), status)

    def irecv(self):
        return request_for(self.start(None, True))

    def free(self):
        if self._state is NO_PROC:
            self.finish()
