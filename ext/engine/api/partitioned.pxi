# Partitioned sends and receives. Each of the sender's partitions is a message of its own, sent as soon as it is ready.
#
# The two sides match in the order in which they are made, and so both can compute a channel that is theirs alone. On
# it the sender first tells how it has cut its buffer, because the receiver may have cut its own otherwise.

cdef struct Cut:
    int64_t count, size


@cython.final
@cython.internal
cdef class Partitioned(Persistent):
    cdef Context context
    cdef Buffer data
    cdef bint sends
    cdef int rank, tag, count
    cdef uint64_t channel
    cdef Data cut  # the sender's
    cdef Operation greeting  # that carries it

    cdef Operation start(self):
        cdef Partitions run = Partitions.__new__(Partitions)
        run.plan, run.context, run.rank, run.tag = self, self.context, self.rank, self.tag
        if self.rank == PROC_NULL:
            run.done, run.tag = True, ANY_TAG
        else:
            run.run()
        return run


@cython.no_gc
@cython.final
@cython.internal
cdef class Partitions(Operation):
    """One run, from Start until all partitions have been sent or have arrived."""

    cdef Partitioned plan
    cdef Cut cut
    cdef list parts  # an Operation each: None until it is ready, and True once it is settled
    cdef Py_ssize_t settled  # all before this one are

    cdef int run(self) except -1:
        if self.parts is None and self.plan.greeting.done and not self.plan.greeting.error:
            self.begin()
        while self.parts is not None and self.settled < len(self.parts) and self.settle(self.settled):
            self.settled += 1
        cdef Operation awaited_part = self.awaited()
        if self.parts is not None and self.settled == len(self.parts):
            self.finish(0, None)
        elif awaited_part is not None and awaited_part.error:
            self.finish(awaited_part.error, awaited_part.reason)
        elif awaited_part is not None:
            awaited_part.continuation = self
        return 0

    cdef void finish(self, int error, str reason) noexcept:
        if not self.done:
            self.error, self.reason = error, reason
            self.complete()

    cdef Operation awaited(self):
        if self.parts is None:
            return self.plan.greeting
        part = self.parts[self.settled] if self.settled < len(self.parts) else None
        return part if isinstance(part, Operation) else None

    cdef int begin(self) except -1:
        cdef Partitioned plan = self.plan
        cdef Receive receive
        cdef Py_ssize_t index
        self.cut = (<Cut*>plan.cut.address)[0]
        self.size = bytes_in(self.cut.count, self.cut.size)
        if self.size > plan.data.size:
            self.finish(errors.ERR_TRUNCATE, f"{self.size} bytes from rank {self.rank} do not fit in {plan.data.size}")
            return 0
        self.parts = [None] * self.cut.count
        for index in range(0 if plan.sends else self.cut.count):
            self.parts[index] = receive = Receive.__new__(Receive)
            receive.aim(plan.context, plan.context.remote, plan.rank, index + 1,
                        plan.data.slice(index * self.cut.size, self.cut.size))
            start_receive(receive, plan.channel)
        return 0

    cdef bint settle(self, Py_ssize_t index) except -1:
        """Whether that partition of the sender's is complete. If its items have gaps, they are unpacked now."""
        cdef Buffer data = self.plan.data
        cdef size_t start = index * self.cut.size
        part = self.parts[index]
        if isinstance(part, Operation) and (<Operation>part).done and not (<Operation>part).error:
            if not self.plan.sends and data.address != data.items:
                data.layout.transfer(data.items, data.address + start, start, self.cut.size, True)
            self.parts[index] = part = True
        return part is True

    cdef int check_partition(self, int index) except -1:
        if not 0 <= index < self.plan.count:
            raise self.context.error(errors.ERR_ARG, f"there is no partition {index} among {self.plan.count}")
        return 0

    cdef int mark_ready(self, int index) except -1:
        cdef Partitioned plan = self.plan
        self.check_partition(index)
        if self.rank == PROC_NULL:
            return 0
        if self.parts[index] is not None:
            raise self.context.error(errors.ERR_ARG, f"partition {index} is ready already")
        cdef Data part = plan.data.slice(index * self.cut.size, self.cut.size)
        if plan.data.address != plan.data.items:
            plan.data.produce(part.address, index * self.cut.size, part.size)
        self.parts[index] = start_send(plan.context, plan.channel, plan.context.remote.peer(plan.rank), index + 1, part,
                                       STANDARD, 0) or True
        return self.run()

    cdef bint has_arrived(self, int index) except -1:
        cdef size_t size = self.plan.data.size // self.plan.count
        cdef Py_ssize_t other
        self.check_partition(index)
        if is_complete(self) or self.parts is None or not self.cut.size:
            return self.done and not self.check()
        for other in range(index * size // self.cut.size, min(((index + 1) * size - 1) // self.cut.size + 1,
                                                              len(self.parts))):
            if not self.settle(other):
                return False
        return True

    cdef str hopeless(self, bint waiting):
        return None if self.awaited() is None else self.awaited().hopeless(waiting)

    cdef str describe(self):
        peer = self.context.remote.peer(self.rank)
        if self.awaited() is None:
            return f"sending to {peer} with tag {self.tag}, but partition {self.settled} is not ready"
        doing = "sending partitions to" if self.plan.sends else "receiving partitions from"
        return f"{doing} {peer} with tag {self.tag}"


cdef Partitions partitions_of(Request request, bint sends):
    cdef Operation operation = active(request)
    if type(operation) is not Partitions or (<Partitions>operation).plan.sends != sends:
        raise MPIError(errors.ERR_REQUEST, f"expected a partitioned {'send' if sends else 'receive'} that has started")
    return <Partitions>operation


cdef Partitioned partitioned(Context context, spec, int count, int rank, int tag, bint sends):
    cdef Partitioned plan = Partitioned.__new__(Partitioned)
    cdef Receive receive = Receive.__new__(Receive)
    if count < 1:
        raise context.error(errors.ERR_ARG, f"expected at least one partition, found {count}")
    if rank != PROC_NULL and (not 0 <= rank < context.remote.size or tag < 0):
        raise context.error(errors.ERR_TAG if tag < 0 <= rank else errors.ERR_RANK, f"expected one of "
                            f"{context.remote.size} ranks and a tag, with no wildcard, found rank {rank} and tag {tag}")
    plan.context, plan.sends, plan.rank, plan.tag, plan.count = context, sends, rank, tag, count
    plan.data = locate_items(None if rank == PROC_NULL else spec, not sends, count)
    if rank == PROC_NULL:
        return plan
    if context.partitioned is None:
        context.partitioned = {}
    number = context.partitioned[sends, rank, tag] = context.partitioned.get((sends, rank, tag), 0) + 1
    plan.channel = mix_all(context.id, (tag, number)) | PERSISTENT
    plan.cut = new_data(sizeof(Cut))
    (<Cut*>plan.cut.address)[0] = Cut(count, plan.data.size // count)
    plan.greeting = receive
    if sends:
        receive.done = True
        left_running(start_send(context, plan.channel, context.remote.peer(rank), 0, plan.cut, STANDARD, 0))
    else:
        receive.aim(context, context.remote, rank, 0, plan.cut)
        start_receive(receive, plan.channel)
    return plan
