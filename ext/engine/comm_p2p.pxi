# A communicator's point-to-point methods, and MPI.Message.

cdef inline int check_destination(Context context, int dest, int tag) except -1:
    if not 0 <= dest < context.remote.size:
        if dest == PROC_NULL:
            return 0
        raise context.error(errors.ERR_RANK, f"cannot send to rank {dest}: there are {context.remote.size} ranks")
    if tag < 0:
        raise context.error(errors.ERR_TAG, f"cannot send with tag {tag}: a tag is 0 or more")
    return 0


cdef inline Operation send_to(Context context, Data data, int dest, int tag, int mode):
    """None if the send is already complete."""
    check_destination(context, dest, tag)
    if dest == PROC_NULL:
        return None
    if mode == BUFFERED:
        data.write_out()
        data = flattened(data) if data.parts is not None else copy_of(data.address, data.size)
    cdef Operation send = start_send(context, context.id, context.remote.peer(dest), tag, data, mode, 0)
    return None if mode == BUFFERED and send is not None and not send.done else send


cdef inline Operation send_buffer(Context context, spec, int dest, int tag, int mode):
    return send_to(context, nothing if dest == PROC_NULL else parse_message(spec, False), dest, tag, mode)


cdef inline Operation send_object(Context context, obj, int dest, int tag, int mode):
    cdef Pickled data = awaited()
    if dest != PROC_NULL:
        data.dump(obj)
        if not mode & (ATTENDED | BUFFERED):
            data.capture()
    return send_to(context, data, dest, tag, mode)


cdef inline Receive wanted_from(Context context, Data data, int source, int tag):
    cdef Receive receive = new_receive(context, context.remote, source, tag, data)
    if not 0 <= source < context.remote.size and source != ANY_SOURCE:
        if source != PROC_NULL:
            raise context.error(errors.ERR_RANK,
                                f"cannot receive from rank {source}: there are {context.remote.size} ranks")
        receive.tag, receive.done = ANY_TAG, True
    if tag < ANY_TAG:
        raise context.error(errors.ERR_TAG, f"cannot receive with tag {tag}: a tag is 0 or more, or ANY_TAG")
    return receive


cdef inline Receive receive_from(Context context, Data data, int source, int tag):
    cdef Receive receive = wanted_from(context, data, source, tag)
    if not receive.done:
        start_receive(receive, context.id)
    return receive


cdef inline Data target_buffer(spec, int source):
    return nothing if source == PROC_NULL else parse_message(spec, True)


cdef inline object conclude(Receive receive, Status status):
    """Wait for the receive of a blocking call, and return its object, if any."""
    try:
        wait_or_withdraw(receive)
    finally:
        report_status(status, receive)
    return (<Pickled>receive.data).load() if type(receive.data) is Pickled else None


@cython.final
@cython.internal
cdef class Exchange(Operation):
    """The two halves of Sendrecv."""

    cdef Operation send  # None if it was complete at once
    cdef Receive receive

    cdef inline Operation pending(self):
        return self.send if self.receive.done and self.send is not None else self.receive

    cdef int run(self) except -1:
        cdef Operation half = self.pending()
        if self.receive.error or half.error:
            half = self.receive if self.receive.error else half
            self.fail(half.error, half.reason)
        elif half.done:
            self.complete()
        else:
            half.sequel = self
        return 0

    cdef str hopeless(self, bint waiting):
        return self.pending().hopeless(waiting)

    cdef bint withdraw(self) noexcept:
        return self.receive.withdraw()

    cdef str describe(self):
        return self.pending().describe()

    cdef Request request(self):
        self.context = self.receive.context
        self.run()
        return request_for(self)

    cdef inline object conclude(self, Status status):
        result = conclude(self.receive, status)
        wait_or_withdraw(self.send)
        return result


cdef inline Exchange exchange(Context context, Data outgoing, int dest, int sendtag, Data incoming, int source,
                              int recvtag, int mode, bint overwritten=False):
    """`overwritten` says that the receive may change items that are still to be packed for the send."""
    cdef Exchange both = Exchange.__new__(Exchange)
    both.receive = wanted_from(context, incoming, source, recvtag)
    # Both sides may wait for their loans to be read, so their receives must be ready.
    cdef bint may_lend = own_count and heap_block_around(outgoing.address, outgoing.size).offset
    if may_lend and not both.receive.done:
        check_destination(context, dest, sendtag)  # before the receive can take a message
        start_receive(both.receive, context.id)
    try:
        both.send = send_to(context, outgoing, dest, sendtag, mode)
    except BaseException:
        both.receive.withdraw()
        raise
    # Packing only now costs nothing in the usual case: a halo's columns interleave, and their send is complete at once.
    if overwritten and both.send is not None:
        outgoing.write_out()
    if not may_lend and not both.receive.done:
        start_receive(both.receive, context.id)
    return both


cdef inline Exchange exchange_buffers(Context context, sendbuf, int dest, int sendtag, recvbuf, int source, int recvtag,
                                      int mode):
    cdef Data data = nothing if dest == PROC_NULL else parse_message(sendbuf, False)
    cdef Data target = target_buffer(recvbuf, source)
    cdef bint overwritten = data.size and target.size and overlap(reach_of(<Buffer>data), reach_of(<Buffer>target))
    if overwritten and not data.unwritten:
        data = copy_of(data.address, data.size)
    return exchange(context, data, dest, sendtag, target, source, recvtag, mode, overwritten)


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
        cdef Receive receive
        if self._state is None:
            raise MPIError(errors.ERR_REQUEST, "the message is null, or was received already")
        cdef bint nobody = self._state is NO_PROC
        receive = new_receive(None, None, PROC_NULL, ANY_TAG,
                              awaited() if as_object else nothing if nobody else parse_message(spec, True))
        if nobody:
            receive.done = True
        else:
            receive_matched(receive, <Arrival>self._state)
        self.finish()
        return receive

    cdef inline int finish(self) except -1:
        if self._state is not NO_PROC:
            return self.release()
        if self._constant is None:  # MESSAGE_NO_PROC keeps its number
            self._state = None
        return 0

    @classmethod
    def Probe(cls, Endpoint comm not None, int source=ANY_SOURCE, int tag=ANY_TAG, Status status=None):
        return claim(cls, comm.context(), source, tag, status, True)

    @classmethod
    def Iprobe(cls, Endpoint comm not None, int source=ANY_SOURCE, int tag=ANY_TAG, Status status=None):
        return claim(cls, comm.context(), source, tag, status, False)

    @classmethod
    def probe(cls, Endpoint comm not None, int source=ANY_SOURCE, int tag=ANY_TAG, Status status=None):
        return claim(cls, comm.context(), source, tag, status, True)

    @classmethod
    def iprobe(cls, Endpoint comm not None, int source=ANY_SOURCE, int tag=ANY_TAG, Status status=None):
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


@cython.no_gc
cdef class Endpoint(Handle):
    """The point-to-point half of MPI.Comm. Upper-case methods take buffers, lower-case ones objects."""

    _kind = "Comm"

    cdef inline Context context(self):
        if self._state is None:
            raise MPIError(errors.ERR_COMM, "the communicator is null or freed")
        return <Context>self._state

    def Get_rank(self):
        return self.context().rank

    def Get_size(self):
        return self.context().local.size

    @property
    def rank(self):
        return self.context().rank

    @property
    def size(self):
        return self.context().local.size

    def Send(self, buf, int dest, int tag=0):
        wait_or_withdraw(send_buffer(self.context(), buf, dest, tag, ATTENDED))

    def Ssend(self, buf, int dest, int tag=0):
        wait_or_withdraw(send_buffer(self.context(), buf, dest, tag, SYNCHRONOUS | ATTENDED))

    def Bsend(self, buf, int dest, int tag=0):
        wait_or_withdraw(send_buffer(self.context(), buf, dest, tag, BUFFERED))

    def Isend(self, buf, int dest, int tag=0):
        return request_for(send_buffer(self.context(), buf, dest, tag, STANDARD))

    def Issend(self, buf, int dest, int tag=0):
        return request_for(send_buffer(self.context(), buf, dest, tag, SYNCHRONOUS))

    def Ibsend(self, buf, int dest, int tag=0):
        return request_for(send_buffer(self.context(), buf, dest, tag, BUFFERED))

    def Send_init(self, buf, int dest, int tag=0):
        return persistent(self.context(), buf, dest, tag, STANDARD)

    def Ssend_init(self, buf, int dest, int tag=0):
        return persistent(self.context(), buf, dest, tag, SYNCHRONOUS)

    def Bsend_init(self, buf, int dest, int tag=0):
        return persistent(self.context(), buf, dest, tag, BUFFERED)

    def Recv(self, buf, int source=ANY_SOURCE, int tag=ANY_TAG, Status status=None):
        conclude(receive_from(self.context(), target_buffer(buf, source), source, tag), status)

    def Irecv(self, buf, int source=ANY_SOURCE, int tag=ANY_TAG):
        return request_for(receive_from(self.context(), target_buffer(buf, source), source, tag))

    def Recv_init(self, buf, int source=ANY_SOURCE, int tag=ANY_TAG):
        return persistent(self.context(), buf, source, tag, RECEIVING)

    def Sendrecv(self, sendbuf, int dest, int sendtag=0, recvbuf=None, int source=ANY_SOURCE, int recvtag=ANY_TAG,
                 Status status=None):
        exchange_buffers(self.context(), sendbuf, dest, sendtag, recvbuf, source, recvtag, ATTENDED).conclude(status)

    def Isendrecv(self, sendbuf, int dest, int sendtag=0, recvbuf=None, int source=ANY_SOURCE, int recvtag=ANY_TAG):
        return exchange_buffers(self.context(), sendbuf, dest, sendtag, recvbuf, source, recvtag, STANDARD).request()

    def Sendrecv_replace(self, buf, int dest, int sendtag=0, int source=ANY_SOURCE, int recvtag=ANY_TAG,
                         Status status=None):
        exchange_buffers(self.context(), buf, dest, sendtag, buf, source, recvtag, ATTENDED).conclude(status)

    def Isendrecv_replace(self, buf, int dest, int sendtag=0, int source=ANY_SOURCE, int recvtag=ANY_TAG):
        return exchange_buffers(self.context(), buf, dest, sendtag, buf, source, recvtag, STANDARD).request()

    def send(self, obj, int dest, int tag=0):
        wait_or_withdraw(send_object(self.context(), obj, dest, tag, ATTENDED))

    def ssend(self, obj, int dest, int tag=0):
        wait_or_withdraw(send_object(self.context(), obj, dest, tag, SYNCHRONOUS | ATTENDED))

    def bsend(self, obj, int dest, int tag=0):
        wait_or_withdraw(send_object(self.context(), obj, dest, tag, BUFFERED))

    def isend(self, obj, int dest, int tag=0):
        return request_for(send_object(self.context(), obj, dest, tag, STANDARD))

    def issend(self, obj, int dest, int tag=0):
        return request_for(send_object(self.context(), obj, dest, tag, SYNCHRONOUS))

    def ibsend(self, obj, int dest, int tag=0):
        return request_for(send_object(self.context(), obj, dest, tag, BUFFERED))

    def recv(self, buf=None, int source=ANY_SOURCE, int tag=ANY_TAG, Status status=None):
        """Receive an object of any size. As in mpi4py, `buf` is deprecated; it is not used."""
        if buf is not None:
            PyErr_WarnEx(UserWarning, "recv() needs no buffer, and its 'buf' argument is deprecated", 1)
        return conclude(receive_from(self.context(), awaited(), source, tag), status)

    def irecv(self, buf=None, int source=ANY_SOURCE, int tag=ANY_TAG):
        """Start to receive an object of any size. `buf` is not needed, and not used."""
        return request_for(receive_from(self.context(), awaited(), source, tag))

    def sendrecv(self, sendobj, int dest, int sendtag=0, recvbuf=None, int source=ANY_SOURCE, int recvtag=ANY_TAG,
                 Status status=None):
        return exchange(self.context(), nothing if dest == PROC_NULL else pickled(sendobj), dest, sendtag, awaited(),
                        source, recvtag, ATTENDED).conclude(status)

    def Probe(self, int source=ANY_SOURCE, int tag=ANY_TAG, Status status=None):
        return probe(self.context(), source, tag, status, True) is not None

    def Iprobe(self, int source=ANY_SOURCE, int tag=ANY_TAG, Status status=None):
        return probe(self.context(), source, tag, status, False) is not None

    def Mprobe(self, int source=ANY_SOURCE, int tag=ANY_TAG, Status status=None):
        return claim(Message, self.context(), source, tag, status, True)

    def Improbe(self, int source=ANY_SOURCE, int tag=ANY_TAG, Status status=None):
        return claim(Message, self.context(), source, tag, status, False)
