# A communicator's point-to-point methods.

@cython.no_gc
cdef class PointToPoint(Handle):
    """The point-to-point half of MPI.Comm. Upper-case methods take buffers, lower-case ones objects."""

    _kind = "Comm"

    cdef inline Context context(self):
        if not isinstance(self._state, Context):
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
        wait_or_withdraw(send_buffer(self.context(), buf, dest, tag, BLOCKING))

    def Ssend(self, buf, int dest, int tag=0):
        wait_or_withdraw(send_buffer(self.context(), buf, dest, tag, SYNCHRONOUS | BLOCKING))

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

    def Psend_init(self, buf, int partitions, int dest, int tag=0, info=None):
        return handle_of(Prequest, partitioned(self.context(), buf, partitions, dest, tag, True))

    def Precv_init(self, buf, int partitions, int source=ANY_SOURCE, int tag=ANY_TAG, info=None):
        return handle_of(Prequest, partitioned(self.context(), buf, partitions, source, tag, False))

    def Sendrecv(self, sendbuf, int dest, int sendtag=0, recvbuf=None, int source=ANY_SOURCE, int recvtag=ANY_TAG,
                 Status status=None):
        exchange_buffers(self.context(), sendbuf, dest, sendtag, recvbuf, source, recvtag, BLOCKING).conclude(status)

    def Isendrecv(self, sendbuf, int dest, int sendtag=0, recvbuf=None, int source=ANY_SOURCE, int recvtag=ANY_TAG):
        return request_for(
            exchange_buffers(self.context(), sendbuf, dest, sendtag, recvbuf, source, recvtag, STANDARD).started())

    def Sendrecv_replace(self, buf, int dest, int sendtag=0, int source=ANY_SOURCE, int recvtag=ANY_TAG,
                         Status status=None):
        exchange_buffers(self.context(), buf, dest, sendtag, buf, source, recvtag, BLOCKING).conclude(status)

    def Isendrecv_replace(self, buf, int dest, int sendtag=0, int source=ANY_SOURCE, int recvtag=ANY_TAG):
        return PointToPoint.Isendrecv(self, buf, dest, sendtag, buf, source, recvtag)

    def send(self, obj, int dest, int tag=0):
        wait_or_withdraw(send_object(self.context(), obj, dest, tag, BLOCKING))

    def ssend(self, obj, int dest, int tag=0):
        wait_or_withdraw(send_object(self.context(), obj, dest, tag, SYNCHRONOUS | BLOCKING))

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
                        source, recvtag, BLOCKING).conclude(status)

    def Probe(self, int source=ANY_SOURCE, int tag=ANY_TAG, Status status=None):
        return probe(self.context(), source, tag, status, True) is not None

    def Iprobe(self, int source=ANY_SOURCE, int tag=ANY_TAG, Status status=None):
        return probe(self.context(), source, tag, status, False) is not None

    def Mprobe(self, int source=ANY_SOURCE, int tag=ANY_TAG, Status status=None):
        return claim(Message, self.context(), source, tag, status, True)

    def Improbe(self, int source=ANY_SOURCE, int tag=ANY_TAG, Status status=None):
        return claim(Message, self.context(), source, tag, status, False)
