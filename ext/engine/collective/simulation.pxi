# For tests and benchmarks: the collectives of many ranks, played in one process.
#
# The schedules are the real ones, and their bytes really move. Only the sending and matching is done here instead.

@cython.final
cdef class SimulatedRank:
    """Makes `context` that of the process `name`. Its collectives then return at once, and wait for `simulate`."""

    cdef Context context
    cdef uint64_t name
    cdef list receives  # that are open, each (sender, tag, signature, Data)
    cdef dict inbox  # (sender, tag) -> its messages, each (signature, Data, round)
    cdef list sent  # since the last wait
    cdef dict allocations  # by id: the Data with memory of their own that its steps have used
    cdef bint runnable
    cdef readonly set peers  # the names of those that it sent to or received from
    cdef readonly size_t rounds  # the longest chain of messages that led here
    cdef readonly size_t bytes_sent
    cdef readonly size_t memory  # the most bytes that those had at one time

    def __init__(self, Context context not None, uint64_t name):
        self.context, self.name, self.receives, self.inbox, self.peers = context, name, [], {}, set()
        self.sent, self.allocations = [], {}
        context.rank, context.rehearsed = context.local.names.index(name), []

    cdef int count(self, data) except -1:
        if isinstance(data, (list, tuple)):
            for item in data:
                self.count(item)
        elif type(data) is Sequel:
            self.count((<Sequel>data).state)
        elif isinstance(data, Data):
            if (<Data>data).block.address != NULL:
                self.allocations[id(data)] = data
            self.count((<Data>data).parts)
            if isinstance((<Data>data).owner, Data):
                self.count((<Data>data).owner)
        return 0

    cdef int measure(self) except -1:
        cdef size_t total = 0
        for key in list(self.allocations):
            kept = self.allocations[key]
            if references(<PyObject*>kept) == 2:  # these two, and so the collective has let go of it
                del self.allocations[key]
            else:
                total += (<Data>kept).block.size
        self.memory = max(self.memory, total)
        return 0

    cdef bint take(self, Schedule s, Py_ssize_t index) except -1:
        """Complete an open receive, if its message is here and no earlier receive asks for the same."""
        cdef Data data, message
        key, signature, data = self.receives[index]
        cdef list waiting = self.inbox.get(key)
        if not waiting:
            return False
        theirs, message, number = waiting.pop(0)
        if theirs != signature or data.make_room(message.size) < message.size or (s.exact and data.size > message.size):
            raise MPIError(errors.ERR_OTHER, disagreement(self.context.rank, signature, data.size, key[0] & 0xffffffff,
                                                          theirs, message.size))
        put_bytes(data.address, message)
        data.filled(message.size)
        self.count(data)
        self.rounds = max(self.rounds, number)
        del self.receives[index]
        return True

    cdef bint settled(self, Schedule s) except -1:
        cdef Py_ssize_t index = 0
        while index < len(self.receives):
            index += not self.take(s, index)
        return not self.receives

    cdef int transfer(self, Schedule s, Step step, dict ranks, list runnable) except -1:
        cdef SimulatedRank other = ranks[(s.context.remote if step.across else s.context.local).names[step.rank]]
        cdef Data data = step.data, copy
        signature = s.signature | (CONTINUED if is_continued(data) else 0)
        self.peers.add(other.name)
        if step.action == RECEIVE:
            if type(data) is Operand:
                data.allocate(data.size)
            self.receives.append(((other.name, s.tag), signature, data))
            return 0
        if type(data) is Pickled:
            (<Pickled>data).encode()
        copy = new_data(data.size)
        put_bytes(copy.address, data)
        other.inbox.setdefault((self.name, s.tag), []).append((signature, copy, self.rounds + 1))
        self.sent.append(data)
        self.bytes_sent += data.size
        if not other.runnable:
            other.runnable = True
            runnable.append(other)
        return 0

    cdef int play(self, dict ranks, list runnable) except -1:
        cdef Schedule s
        cdef Step step
        while self.context.rehearsed:
            s = self.context.rehearsed[0]
            while s.played < len(s.steps):
                step = s.steps[s.played]
                if step.action == SEND or step.action == RECEIVE:
                    self.transfer(s, step, ranks, runnable)
                elif step.action != WAIT and step.action != WAIT_FOR_LATEST:
                    s.perform(step.action, step.data, step.left, step.right, step.rank, step.across)
                elif not self.settled(s):
                    return 0
                else:
                    self.measure()
                    self.sent.clear()
                self.count((step.data, step.left, step.right))
                s.steps[s.played] = None
                s.played += 1
            self.allocations.clear()
            del self.context.rehearsed[0]
        return 0


def simulate(list simulated):
    """Play every collective that those ranks have called. It is an error if one is stuck, or a message is left."""
    cdef SimulatedRank rank
    cdef dict ranks = {rank.name: rank for rank in simulated}
    cdef list runnable = simulated[::-1]
    for rank in simulated:
        rank.runnable = True
    while runnable:
        rank = runnable.pop()
        rank.runnable = False
        rank.play(ranks, runnable)
    for rank in simulated:
        if rank.context.rehearsed or any(rank.inbox.values()):
            raise MPIError(errors.ERR_OTHER, f"rank {rank.context.rank} is stuck, or has messages that it never took")
