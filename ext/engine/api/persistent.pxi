# MPI.Prequest: a send, a receive or a collective that can be started again and again.

cdef enum:
    RECEIVING = -1  # in place of a send's flags


@cython.final
@cython.internal
cdef class PersistentTransfer(Persistent):
    cdef Context context
    cdef Buffer data
    cdef int mode, rank, tag

    cdef Operation start(self):
        if self.mode == RECEIVING:
            return receive_from(self.context, self.data.for_one_message(True), self.rank, self.tag)
        return send_to(self.context, self.data.for_one_message(False), self.rank, self.tag, self.mode)


cdef Prequest persistent(Context context, spec, int rank, int tag, int mode):
    cdef PersistentTransfer plan = PersistentTransfer.__new__(PersistentTransfer)
    plan.context, plan.rank, plan.tag, plan.mode = context, rank, tag, mode
    plan.data = locate_items(None if rank == PROC_NULL else spec, mode == RECEIVING, 1)
    return handle_of(Prequest, plan)


@cython.final
@cython.internal
cdef class PersistentCollective(Persistent):
    cdef Schedule plan
    cdef Schedule latest  # the next start uses it again, unless something still holds it
    cdef list inputs  # all the Data of its steps, each after what it is made from

    cdef int note_input(self, data, set seen) except -1:
        if isinstance(data, Data) and id(data) not in seen:
            seen.add(id(data))
            self.note_input((<Data>data).owner, seen)
            if type(data) is Operand:
                self.note_input((<Operand>data).out, seen)
                self.note_input((<Operand>data).mine, seen)
            if type(data) is not Data:
                self.inputs.append(data)
        return 0

    cdef Operation start(self):
        cdef Schedule plan = self.plan, s = self.latest
        require_running()
        for data in self.inputs:
            (<Data>data).renew()
        self.latest = None
        if s is None or references(<PyObject*>s) > 1 or s.error:
            s = Schedule.__new__(Schedule)
            s.context, s.tag, s.signature, s.size = plan.context, plan.tag, plan.signature, plan.size
            s.exact, s.operator, s.layout = plan.exact, plan.operator, plan.layout
            s.persistent = s.is_collective = True
        self.latest, s.steps, s.played, s.done, s.flags = s, plan.steps, 0, False, plan.flags
        s.run()
        return s


cdef Prequest persistent_collective(Schedule plan):
    cdef PersistentCollective state = PersistentCollective.__new__(PersistentCollective)
    cdef Step one
    cdef set seen = set()
    state.plan, state.inputs = plan, []
    for one in plan.steps:
        for data in (one.data, one.left, one.right):
            state.note_input(data, seen)
    return handle_of(Prequest, state)


@cython.no_gc
cdef class Prequest(Request):
    """An operation that can be started again and again."""

    def _suits(self):
        return isinstance(self._state, Persistent)

    def Start(self):
        if not isinstance(self._state, Persistent) or (<Persistent>self._state).active is not None:
            raise MPIError(errors.ERR_REQUEST, "only an inactive persistent request can be started")
        cdef Persistent plan = <Persistent>self._state
        plan.active = left_running(plan.start())

    @classmethod
    def Startall(cls, requests):
        for request in requests:
            Prequest.Start(request)

    def Pready(self, int partition):
        partitions_of(self, True).mark_ready(partition)

    def Pready_range(self, int partition_low, int partition_high):
        Prequest.Pready_list(self, range(partition_low, partition_high + 1))

    def Pready_list(self, partitions):
        for partition in partitions:
            partitions_of(self, True).mark_ready(partition)

    def Parrived(self, int partition):
        return active(self) is None or partitions_of(self, False).has_arrived(partition)
