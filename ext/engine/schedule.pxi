# A collective is straight-line code that calls send, receive, wait, copy and combine on a Schedule.
# A blocking collective performs each step at once; a non-blocking one records them for progress to play.

cdef enum Action:
    SEND, RECEIVE, WAIT, WAIT_FOR_LATEST, COPY, COMBINE, COMBINE_REST, UNPACK

cdef enum Collective:
    BARRIER = 1
    BCAST, GATHER, SCATTER, ALLGATHER, ALLTOALL, REDUCE_TO_ROOT, ALLREDUCE, REDUCE_SCATTER, SCAN, EXSCAN
    OF_OBJECTS = 16

cdef tuple COLLECTIVE_NAMES = (None, "Barrier", "Bcast", "Gather", "Scatter", "Allgather", "Alltoall", "Reduce",
                               "Allreduce", "Reduce_scatter", "Scan", "Exscan")

cdef enum:
    NO_ROOT = 0x7fffff
    CONTINUED = 15 << 23  # in place of the operation, in a Slice that is not the last
    ANOTHER_SIZE = -2
    COMBINE_ON_ARRIVAL_FROM = 256
    CACHED_ROOTS = 64


cdef str name_collective(uint32_t signature, Py_ssize_t size):
    """A signature travels in each message of a collective: kind:5 | operation:4 | root:23."""
    cdef int kind = signature >> 27 & ~OF_OBJECTS, op = signature >> 23 & 15, root = signature & NO_ROOT
    if not BARRIER <= kind <= EXSCAN:
        return "an unknown collective"
    name = COLLECTIVE_NAMES[kind].lower() if signature >> 27 & OF_OBJECTS else COLLECTIVE_NAMES[kind]
    details = (f", op={OP_NAMES[op]}" if kind >= REDUCE_TO_ROOT and op <= OP_NO_OP else "") + (
        "" if root == NO_ROOT else f", root={root}")
    if size != -1 and kind != BARRIER:
        details += ", another size" if size == ANOTHER_SIZE else f", {size} bytes"
    return f"{name}({details[2:]})"


cdef str disagreement(int rank, uint32_t signature, Py_ssize_t size, int other, uint32_t other_signature,
                      Py_ssize_t other_size):
    return (f"the ranks disagree on a collective: rank {rank} called {name_collective(signature, size)}, "
            f"but rank {other} called {name_collective(other_signature, other_size)}")


cdef str stray_collective(Context context):
    """A message that none of the completed collectives took shows that its sender made another call."""
    cdef Arrival stray = find_unexpected(context.id + COLLECTIVE, ANY_SOURCE, ANY_TAG)
    if stray is None or context.unfinished:
        return None
    cdef uint32_t age = (context.sequence - stray.header.tag) & 0x7fffffff
    if age >> 30:  # its sender is ahead
        return None
    discard(stray)
    cdef uint32_t mine = context.signatures[stray.header.tag % REMEMBERED_COLLECTIVES]
    return disagreement(context.rank, mine if age < REMEMBERED_COLLECTIVES else 0, -1, stray.header.source,
                        stray.header.signature, stray.size if mine == stray.header.signature else -1)


def find_disagreement(Context context):
    return stray_collective(context)


@cython.final
cdef class Team:
    """Ranks of a communicator's own group that do one level of a collective together."""

    cdef object ranks  # None for all of them, in order
    cdef int size, index, leader
    cdef bint top  # there is no level above
    cdef bint on_node, crowded

    def __init__(self, ranks, int index, int leader, bint top, bint on_node, bint crowded):
        self.ranks = None if isinstance(ranks, range) else ranks
        self.size = len(ranks)
        self.index, self.leader, self.top, self.on_node, self.crowded = index, leader, top, on_node, crowded

    cdef inline int member(self, int index) except -1:
        return index if self.ranks is None else self.ranks[index]


@cython.no_gc
@cython.final
@cython.internal
cdef class Step:
    cdef int action, rank
    cdef bint across
    cdef Data data, left, right


@cython.no_gc
@cython.final
@cython.internal
cdef class Schedule(Operation):
    cdef list steps  # None if blocking
    cdef Py_ssize_t played
    cdef bint playing, counted
    cdef bint exact  # each message must have the size that its receiver expects
    cdef uint32_t signature
    cdef Operator operator
    cdef Layout layout
    cdef Operation outstanding
    cdef Board* board  # while it waits for one
    cdef object raised

    def __dealloc__(self):
        self.close()

    cdef inline void open(self, int kind, int root=NO_ROOT) noexcept:
        """Take the next place in the communicator's order of collectives, once the arguments are known good."""
        cdef Context context = self.context
        self.tag = context.sequence = (context.sequence + 1) & 0x7fffffff
        self.signature = <uint32_t>kind << 27 | (NO_ROOT if context.inter else root & NO_ROOT) | (
            0 if self.operator is None else self.operator.code << 23)
        context.signatures[self.tag % REMEMBERED_COLLECTIVES] = self.signature
        context.unfinished += 1
        self.counted = True
        self.exact = not kind & OF_OBJECTS

    cdef inline void close(self) noexcept:
        """Leave the order of collectives. If this one was cut short, its receives must take nothing later."""
        while self.outstanding is not None:
            self.outstanding.withdraw()
            self.outstanding.sequel = None
            self.outstanding = self.pop()
        if self.counted:
            self.counted = False
            self.context.unfinished -= 1

    cdef inline Operation pop(self):
        cdef Operation rest = self.outstanding.sibling
        self.outstanding.sibling = None
        return rest

    cdef inline int send(self, Data data, int rank, bint across=False) except -1:
        return self.add(SEND, data, None, None, rank, across)

    cdef inline int receive(self, Data data, int rank, bint across=False) except -1:
        return self.add(RECEIVE, data, None, None, rank, across)

    cdef inline int wait(self) except -1:
        return self.add(WAIT, None, None, None, 0, False)

    cdef inline int wait_for_latest(self) except -1:
        return self.add(WAIT_FOR_LATEST, None, None, None, 0, False)

    cdef inline int check_fit(self, Data target, Data source) except -1:
        if type(target) is not Pickled and (source.size > target.size or (self.exact and source.size < target.size)):
            raise self.context.error(errors.ERR_TRUNCATE, f"in {name_collective(self.signature, -1)} this rank "
                                     f"sends itself {source.size} bytes but expects {target.size}")
        return 0

    cdef inline int copy(self, Data target, Data source) except -1:
        if target is source:
            return 0
        self.check_fit(target, source)
        return self.add(COPY, target, source, None, 0, False)

    cdef inline int combine(self, Data target, Data left, Data right) except -1:
        return self.add(COMBINE, target, left, right, 0, False)

    cdef int receive_and_combine(self, Data target, Data mine, int rank, bint theirs_first, bint sent) except -1:
        """Combine `mine` with what `rank` sends. It waits for earlier messages too only if `mine` was `sent`."""
        cdef Data theirs
        cdef Operand operand
        if not self.exact or mine.size < COMBINE_ON_ARRIVAL_FROM:
            theirs = mine.blank()
            self.receive(theirs, rank)
            self.add(WAIT if sent else WAIT_FOR_LATEST, None, None, None, 0, False)
            return self.combine(target, theirs, mine) if theirs_first else self.combine(target, mine, theirs)
        operand = Operand.__new__(Operand)
        operand.size, operand.continued = mine.size, is_continued(target)
        operand.out, operand.mine, operand.comes_first = target, mine, theirs_first
        operand.operator, operand.layout = self.operator, self.layout
        operand.overwrites_sent = sent and target.address == mine.address
        self.receive(operand, rank)
        self.add(WAIT if sent else WAIT_FOR_LATEST, None, None, None, 0, False)
        return self.add(COMBINE_REST, operand, None, None, 0, False)

    cdef inline int unpack(self, Data data) except -1:
        if type(data) is not Buffer or data.address == (<Buffer>data).items:
            return 0
        return self.add(UNPACK, data, None, None, 0, False)

    cdef inline int add(self, int action, Data data, Data left, Data right, int rank, bint across) except -1:
        cdef Step step
        if self.steps is None:
            return self.perform(action, data, left, right, rank, across)
        step = Step.__new__(Step)
        step.action, step.data, step.left, step.right, step.rank, step.across = action, data, left, right, rank, across
        self.steps.append(step)
        return 0

    cdef inline int perform(self, int action, Data data, Data left, Data right, int rank, bint across) except -1:
        if action == SEND or action == RECEIVE:
            return self.transfer(action == SEND, data, rank, across)
        if action == WAIT or action == WAIT_FOR_LATEST:
            return self.block(action)
        if action == COMBINE_REST:
            return (<Operand>data).combine_rest()
        if action == COMBINE:
            return self.operator.combine(data, left, right, self.layout)
        if action == COPY:
            data.assign(left)
        data.filled(data.size)
        return 0

    cdef int transfer(self, bint outward, Data data, int rank, bint across) except -1:
        cdef Context context = self.context
        cdef Members members = context.remote if across else context.local
        cdef uint64_t channel = context.id + (COLLECTIVE if across or not context.inter else WITHIN_GROUP)
        cdef Operation operation
        cdef Receive receive
        cdef uint32_t signature = self.signature | (CONTINUED if is_continued(data) else 0)
        if outward:
            if type(data) is Pickled:
                (<Pickled>data).encode()
            operation = start_send(context, channel, members.peer(rank), self.tag, data,
                                   self.manner | (ATTENDED if self.steps is None else 0), signature)
            if operation is None:
                return 0
        else:
            if type(data) is Operand:
                data.allocate(data.size)
                data.absorbs = self.operator.code != OP_USER and (
                    not (<Operand>data).overwrites_sent or self.settled(WAIT))
            operation = receive = new_receive(context, members, rank, self.tag, data)
            receive.signature, receive.exact, receive.whole_size = signature, self.exact, self.size
            start_receive(receive, channel)
        if self.steps is not None and not operation.done:
            operation.sequel = self
        operation.sibling = self.outstanding
        self.outstanding = operation
        return 0

    cdef inline bint settled(self, int action) except -1:
        """Whether every message so far is complete, or for WAIT_FOR_LATEST the receive that was started last."""
        while self.outstanding is not None and self.outstanding.done:
            self.outstanding.check()
            self.outstanding = self.pop()
            if action == WAIT_FOR_LATEST:
                return True
        return self.outstanding is None

    cdef int block(self, int action) except -1:
        cdef Waiter waiter = Waiter(0, False, 0)
        while not self.settled(action):
            step(&waiter, self)
            self.check()
        return 0

    cdef object finish(self):
        """End a blocking collective, or start a non-blocking one and return its request."""
        global spare_schedule
        if self.outstanding is not None or self.steps is not None:
            self.wait()
        if self.steps is not None:
            self.run()
            return request_for(self)
        self.close()
        if unexpected.count:
            reason = stray_collective(self.context)
            if reason is not None:
                raise self.context.error(errors.ERR_OTHER, reason)
        spare_schedule = self
        return None

    cdef int run(self) except -1:
        if self.operator is not None and self.operator.code == OP_USER:
            uninterrupted(self._play)  # a signal handler's exception is not the operation's
            return 0
        return self.play()

    def _play(self):
        self.play()

    cdef int play(self) except -1:
        cdef Step next_step
        if self.playing or self.done:
            return 0
        self.playing = True
        try:
            while self.played < len(self.steps):
                next_step = self.steps[self.played]
                if next_step.action != WAIT and next_step.action != WAIT_FOR_LATEST:
                    self.perform(next_step.action, next_step.data, next_step.left, next_step.right, next_step.rank,
                                 next_step.across)
                elif not self.settled(next_step.action):
                    return 0
                self.steps[self.played] = None  # its memory is free for the next
                self.played += 1
        except BaseException as error:  # it belongs to whoever waits for this request
            self.error, self.raised = errors.ERR_OTHER, error
        finally:
            self.playing = False
        self.close()
        self.steps.clear()
        self.complete()
        return 0

    cdef object exception(self):
        return Operation.exception(self) if self.raised is None else self.raised

    cdef str hopeless(self, bint waiting):
        # The others may have given up already, so the death of any member dooms a collective.
        reason = self.context.local.casualty() or self.context.remote.casualty()
        cdef Operation operation = self.outstanding
        cdef int rank
        for rank in range(0 if self.board == NULL else self.board.size):
            if self.context.local.departure(rank) and is_missing(self.board, rank) and (
                waiting or self.context.local.peer(rank).has_failed()
            ):
                reason = f"rank {rank} has finished"
        while reason is None and operation is not None:
            reason = operation.reason if operation.done else operation.hopeless(waiting)
            operation = operation.sibling
        return None if reason is None else f"{name_collective(self.signature, -1)} cannot complete: {reason}"

    cdef bint another_thread_could_end(self) noexcept:
        return False

    cdef bint withdraw(self) noexcept:
        self.close()
        return True

    cdef str describe(self):
        cdef Operation operation = self.outstanding
        while operation is not None and operation.done:
            operation = operation.sibling
        if self.board != NULL and first_missing(self.board) >= 0:
            other = self.context.local.peer(first_missing(self.board))
        elif operation is not None:
            other = (<Receive>operation).senders.peer(operation.rank) if operation.peer is None else operation.peer
        else:
            return None
        return f"in {name_collective(self.signature, <Py_ssize_t>self.size or -1)}, waiting for {other}"

    cdef inline list teams(self, int root):
        """The levels that this rank takes part in, from its node upwards, led so that they end at `root`."""
        cdef Context context = self.context
        if context.last_teams is not None and context.last_root == root:
            return context.last_teams
        if context.teams_by_root is None or len(context.teams_by_root) > CACHED_ROOTS:
            context.teams_by_root = {}
        teams = context.teams_by_root.get(root)
        if teams is None:
            context.teams_by_root[root] = teams = uninterrupted(context.teams, root)
        context.last_teams, context.last_root = teams, root
        return teams

    cdef inline list ordered_teams(self, int root):
        """As `teams`, but one level in rank order where the operation needs that."""
        if self.operator is None or (self.operator.commutative and self.exact):
            return self.teams(root)
        return self.teams(-1)


cdef Schedule spare_schedule = None  # of the latest blocking collective: making one takes a fifth of a Barrier


def forget_last_collective():
    """It may hold a user's operation, and with that the program's globals, whose finalizers are due."""
    global spare_schedule
    spare_schedule = None


cdef inline Schedule new_schedule(Context context, bint blocking):
    global spare_schedule
    cdef Schedule schedule = spare_schedule
    spare_schedule = None
    if schedule is None or references(<PyObject*>schedule) > 1:
        schedule = Schedule.__new__(Schedule)
    schedule.size, schedule.manner, schedule.operator, schedule.layout = 0, 0, None, None
    require_running()
    schedule.context = context
    if not blocking:
        schedule.steps = []
    return schedule
