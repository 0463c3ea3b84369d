# A collective is straight-line code that calls send, receive, wait, copy and combine on a Schedule.
# A blocking collective performs each step at once; a non-blocking one records them for progress to play. A
# persistent one records them once, and each start plays them again. Steps that depend on what has arrived are
# written in a sequel, which is called when its turn comes.

cdef enum Action:
    SEND, RECEIVE, WAIT, WAIT_FOR_LATEST, COPY, COMBINE, COMBINE_REST, UNPACK, RENEW, SEQUEL, USE

cdef enum:
    COMBINE_ON_ARRIVAL_FROM = 256
    CACHED_ROOTS = 64
    IN_RANK_ORDER = -1  # in place of a root: one team of all ranks

cdef list NO_STEPS = []


@cython.no_gc
@cython.final
@cython.internal
@cython.freelist(32)
cdef class Step:
    cdef int action, rank
    cdef bint across
    cdef Data data, left, right


ctypedef int (*SequelFunction)(Schedule s, tuple state) except -1


@cython.no_gc
@cython.final
@cython.internal
cdef class Sequel(Data):
    cdef SequelFunction function
    cdef tuple state  # a persistent collective calls it again, so it must leave this as it is


@cython.no_gc
@cython.final
@cython.internal
cdef class Schedule(Operation):
    cdef list steps  # None if blocking
    cdef Py_ssize_t played
    cdef bint playing, counted, persistent
    cdef bint exact  # each message must have the size that its receiver expects
    cdef uint32_t signature
    cdef Operator operator
    cdef Layout layout
    cdef Operation outstanding
    cdef int flags  # of its sends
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
            self.outstanding.continuation = None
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

    cdef inline int done_sending(self, Data data) except -1:
        """Let go of the shared cells that `data` may hold. Other schedules drop it with its steps."""
        return self.add(RENEW, data, None, None, 0, False) if self.persistent and isinstance(data, Slice) else 0

    cdef int then(self, SequelFunction function, tuple state) except -1:
        """Wait for all messages so far, and go on with the steps that `function` gives at that time."""
        self.wait()
        if self.steps is None:
            return function(self, state)
        cdef Sequel sequel = Sequel.__new__(Sequel)
        sequel.function, sequel.state = function, state
        return self.add(SEQUEL, sequel, None, None, 0, False)

    cdef int will_read(self, list blocks) except -1:
        """Name what only a sequel sends, so that each start of a persistent collective packs it again."""
        for block in blocks if self.persistent else ():
            self.add(USE, block, None, None, 0, False)
        return 0

    cdef int insert_steps(self, Sequel sequel) except -1:
        cdef list later = self.steps[self.played + 1:]
        self.steps = self.steps[:self.played + 1]  # a persistent collective plays the old list again
        sequel.function(self, sequel.state)
        self.steps += later
        return 0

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
        if action == RENEW:
            data.renew()
            return 0
        if action == SEQUEL or action == USE:
            return 0 if action == USE else self.insert_steps(<Sequel>data)
        if action == COPY:
            data.assign(left)
        data.filled(min(data.size, left.size) if action == COPY else data.size)
        return 0

    cdef int transfer(self, bint outward, Data data, int rank, bint across) except -1:
        cdef Context context = self.context
        cdef Members members = context.remote if across else context.local
        cdef bint within = context.inter and not across
        # Persistent collectives may start in any order, so their messages must not be taken for strays.
        cdef uint64_t channel = context.id + (PERSISTENT if self.persistent else WITHIN_GROUP if within else COLLECTIVE)
        cdef int tag = (2 * self.tag + within) & 0x7fffffff if self.persistent else self.tag
        cdef Operation operation
        cdef CollectiveReceive receive
        cdef uint32_t signature = self.signature | (CONTINUED if is_continued(data) else 0)
        if outward:
            if type(data) is Pickled:
                (<Pickled>data).encode()
            operation = start_send(context, channel, members.peer(rank), tag, data,
                                   self.flags | (BLOCKING if self.steps is None else 0), signature)
            if operation is None:
                return 0
        else:
            if type(data) is Operand:
                data.allocate(data.size)
                data.absorbed = 0
                data.absorbs = self.operator.code != OP_USER and (
                    not (<Operand>data).overwrites_sent or self.settled(WAIT))
            operation = receive = CollectiveReceive.__new__(CollectiveReceive)
            receive.aim(context, members, rank, tag, data)
            receive.signature, receive.whole_size = signature, self.size
            receive.exact = self.exact and type(data) is not Pickled
            start_receive(receive, channel)
        if self.steps is not None and not operation.done:
            operation.continuation = self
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

    cdef Schedule finish(self):
        """End a blocking collective, or start a non-blocking one and return it. A persistent one is only planned."""
        global spare_schedule
        if self.outstanding is not None or self.steps is not None:
            self.wait()
        if self.steps is not None:
            if self.context.rehearsed is not None:
                self.context.rehearsed.append(self)
            elif self.persistent:
                self.close()
            else:
                self.run()
            return self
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
                if not self.persistent:
                    self.steps[self.played] = None  # its memory is free for the next
                self.played += 1
        except BaseException as error:  # it belongs to whoever waits for this request
            self.error, self.raised = errors.ERR_OTHER, error
        finally:
            self.playing = False
        self.close()
        self.steps = NO_STEPS
        self.complete()
        return 0

    cdef object exception(self):
        return Operation.exception(self) if self.raised is None else self.raised

    cdef str hopeless(self, bint waiting):
        # The others may have given up already, so the death of any member dooms a collective.
        reason = self.context.local.casualty() or self.context.remote.casualty()
        cdef Operation operation = self.outstanding
        while reason is None and operation is not None:
            reason = operation.reason if operation.done else operation.hopeless(waiting)
            operation = operation.sibling
        return None if reason is None else f"{name_collective(self.signature, -1)} cannot complete: {reason}"

    cdef bint withdraw(self) noexcept:
        self.close()
        return True

    cdef str describe(self):
        cdef Operation operation = self.outstanding
        while operation is not None and operation.done:
            operation = operation.sibling
        if operation is None:
            return None
        return self.waiting_for(operation.peer or (<Receive>operation).senders.peer(operation.rank))

    cdef str waiting_for(self, Process other):
        return f"in {name_collective(self.signature, <Py_ssize_t>self.size or -1)}, waiting for {other}"

    cdef inline list teams(self, int root, Data data=None):
        """The levels that this rank takes part in, from the nearest ranks upwards, led so that they end at `root`.

        If `data` is small, a large node has levels of its own.
        """
        cdef Context context = self.context
        cdef bint small = data is not None and context.local.size > tuning.flat_ranks and (
            type(data) is Pickled or data.size <= tuning.small_collective)
        cdef int64_t key = 2 * <int64_t>root + small
        if context.last_teams is not None and context.last_key == key:
            return context.last_teams
        if context.teams_by_key is None or len(context.teams_by_key) > CACHED_ROOTS:
            context.teams_by_key = {}
        teams = context.teams_by_key.get(key)
        if teams is None:
            context.teams_by_key[key] = teams = uninterrupted(context.teams, root, small)
        context.last_teams, context.last_key = teams, key
        return teams

    cdef inline Team everyone(self):
        return self.teams(IN_RANK_ORDER)[0]

    cdef inline list ordered_teams(self, int root, Data data):
        """As `teams`, but in rank order where the operation needs that. The root is then rank 0."""
        if self.operator is None or (self.operator.commutative and self.exact):
            return self.teams(root, data)
        return self.teams(0 if self.spans_nodes() and self.nodes().is_rank_order else IN_RANK_ORDER)

    cdef inline bint spans_nodes(self) except -1:
        """Of an intercommunicator, both groups come to the same answer."""
        if self.context.spread is None:
            self.context.spread = uninterrupted(self.context.spans_nodes)
        return self.context.spread is True

    cdef inline bint goes_by_node(self, int ranks) except -1:
        """Whether the blocks of so many ranks should be collected on their way, which takes fewer connections."""
        return ranks > tuning.direct_ranks and self.spans_nodes()

    cdef NodeOrder nodes(self):
        if self.context.nodes is None:
            self.context.nodes = uninterrupted(self.context.node_order)
        return <NodeOrder>self.context.nodes

    cdef Team node_team(self):
        """The ranks of this node, led by the first."""
        cdef Team team = self.teams(0)[0]
        return team if team.on_node else Team([self.context.rank], 0, 0, False, True, False)


cdef Schedule spare_schedule = None  # of the latest blocking collective: making one takes a fifth of a Barrier


def prepare_to_exit():
    """The spare schedule may hold a user's operation, and with that the program's globals, whose finalizers are due."""
    global spare_schedule
    end_background_progress()
    spare_schedule = None


cdef inline Schedule new_schedule(Context context, bint blocking):
    global spare_schedule
    cdef Schedule schedule = spare_schedule
    spare_schedule = None
    if schedule is None or references(<PyObject*>schedule) > 1:
        schedule = Schedule.__new__(Schedule)
        schedule.is_collective = True
    schedule.size, schedule.flags, schedule.operator, schedule.layout = 0, 0, None, None
    require_running()
    schedule.context = context
    if not blocking or context.rehearsed is not None:
        schedule.steps = []
    return schedule
