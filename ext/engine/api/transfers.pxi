# From the arguments of a point-to-point call to its operation.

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
    if mode != BUFFERED or send is None or send.done:
        return send
    continue_in_background(send)
    return None


cdef inline Operation send_buffer(Context context, spec, int dest, int tag, int mode):
    return send_to(context, nothing if dest == PROC_NULL else parse_message(spec, False), dest, tag, mode)


cdef inline Operation send_object(Context context, obj, int dest, int tag, int mode):
    cdef Pickled data = awaited()
    if dest != PROC_NULL:
        data.dump(obj)
        if not mode & (BLOCKING | BUFFERED):
            data.capture()
    return send_to(context, data, dest, tag, mode)


cdef inline Receive wanted_from(Context context, Data data, int source, int tag):
    cdef Receive receive = Receive.__new__(Receive)
    receive.aim(context, context.remote, source, tag, data)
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
            half.continuation = self
        return 0

    cdef str hopeless(self, bint waiting):
        return self.pending().hopeless(waiting)

    cdef bint withdraw(self) noexcept:
        return self.receive.withdraw()

    cdef str describe(self):
        return self.pending().describe()

    cdef Exchange started(self):
        self.context = self.receive.context
        self.run()
        return self

    cdef inline object conclude(self, Status status):
        result = conclude(self.receive, status)
        wait_or_withdraw(self.send)
        return result


cdef inline Exchange exchange(Context context, Data outgoing, int dest, int sendtag, Data incoming, int source,
                              int recvtag, int mode):
    cdef Exchange both = Exchange.__new__(Exchange)
    both.receive = wanted_from(context, incoming, source, recvtag)
    both.send = send_to(context, outgoing, dest, sendtag, mode)
    if not both.receive.done:
        start_receive(both.receive, context.id)
    return both


cdef inline Exchange exchange_buffers(Context context, sendbuf, int dest, int sendtag, recvbuf, int source, int recvtag,
                                      int mode):
    cdef Data data = nothing if dest == PROC_NULL else parse_message(sendbuf, False)
    cdef Data target = target_buffer(recvbuf, source)
    if data.size and target.size and overlap(reach_of(<Buffer>data), reach_of(<Buffer>target)):
        mode |= OVERWRITTEN
    return exchange(context, data, dest, sendtag, target, source, recvtag, mode)
