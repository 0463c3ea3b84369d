# Sending and receiving: eager messages, flow control, and what each kind of frame sets off.

cdef enum:
    MESSAGE_COST = 384  # what an unexpected message takes besides its payload
    SMALLEST_CHARGE = 16  # what a message counts against the backlog limit besides its payload
    REMEMBERED_CHANNELS = 4096
    CREDIT_STEP = 64 * KiB
    CREDIT_STEP_BY_NETWORK = 256 * KiB
    SMALLEST_WINDOW = 3 * CREDIT_STEP
    ROOMY_BACKLOG = MiB

cdef enum Manner:
    MATCHED_FIRST = 1  # a synchronous send
    ATTENDED = 2  # the sender stays in the call until the send is complete
    DROPPABLE = 4  # it is offered only because of the backlog
    ONE_OF_MANY = 64  # the sender has so much for other ranks too that each should copy its own
    BY_SENDER = 128  # the receiver expects so much from other ranks too that the sender should copy it
    UNWRITTEN = 32  # its sender packs it on the way, so it cannot be copied from there

cdef double next_patience = 0
cdef size_t backlog_limit = 32 * MiB  # per peer; start() lowers it for a large job
cdef bint finished = False
cdef str unusable = "pyrte has not started"
cdef uint64_t closed_channels[REMEMBERED_CHANNELS]  # the latest, for what is still on its way to them


cdef inline int require_running() except -1:
    if unusable is not None:
        raise MPIError(errors.ERR_OTHER, unusable)
    return require_critical(False)


@cython.no_gc
@cython.final
@cython.internal
cdef class Arrival(Chore):
    """A frame that was kept: an unexpected message, an offer, or a notice."""

    cdef Header header
    cdef Peer peer
    cdef Node nodes[PATTERNS]
    cdef Data payload
    cdef size_t size  # of the message
    cdef bint whole, unwanted
    cdef str loss  # why the rest will never come
    cdef Receive receive  # once matched
    cdef Spans remote  # of an offer that does not carry its message
    cdef int held  # cells that still have the first `held_bytes`
    cdef size_t held_bytes

    def __dealloc__(self):
        if self.held and unusable is None:
            empty_held(self, None, 0)

    cdef int run(self) except -1:
        cdef int kind = frame_kind(&self.header)
        enter_critical()
        try:
            if kind == OFFER:
                fetch_offered(self)
            elif kind == FAREWELL:
                note_departure(self.peer.job, <uint32_t>self.peer.name, notice_value(&self.header))
                notify(self.peer, FAREWELL_SEEN, 0, 0)
            elif kind == FAREWELL_SEEN:
                self.peer.awaits_farewell = False
            else:
                continue_rendezvous(self, kind, notice_value(&self.header))
        finally:
            leave_critical()
        return 0

    cdef int hand_to(self, Receive receive) except -1:
        cdef size_t room
        receive.peer = self.peer
        if self.loss is not None:
            receive.fail(errors.ERR_PROC_ABORTED, self.loss)
        elif frame_kind(&self.header) == OFFER:
            self.receive = receive
            defer(self)
        elif not self.whole:
            self.receive = receive
        else:
            room = receive.accept(&self.header, self.size)
            if self.held:
                empty_held(self, receive.data, room)
            if room > self.held_bytes:
                receive.data.store(self.held_bytes, self.payload.address + self.held_bytes, room - self.held_bytes)
            receive.finish()
            give_credit(self.peer, self.size)
        return 0


cdef int notify(Peer peer, int kind, uint64_t id, uint64_t value, Data payload=nothing) except -1:
    cdef Header header = notice_header(kind, id, value, payload.size)
    enter_critical()
    try:
        if peer.job.ended is None and not peer.gone and route(peer).failure is None:
            peer.link.send(&header, payload.address, payload)
    finally:
        leave_critical()
    return 0


cdef inline int give_credit(Peer peer, size_t size) except -1:
    peer.credit += size + MESSAGE_COST
    peer.credit_messages += 1
    if peer.credit < (CREDIT_STEP if peer.shared is not None else <size_t>CREDIT_STEP_BY_NETWORK):
        return 0
    cdef size_t credit = peer.credit, messages = peer.credit_messages
    peer.credit = peer.credit_messages = 0
    return notify(peer, CREDIT, messages, credit)


cdef inline bint is_over_backlog_limit(Peer peer) noexcept:
    """The limit is on payload: programs count on other MPIs to buffer any number of tiny messages."""
    return peer.backlog > backlog_limit + peer.backlog_messages * (MESSAGE_COST - SMALLEST_CHARGE)


cdef inline bint is_unwanted(uint64_t channel) noexcept:
    return channel & 3 == POINT_TO_POINT and (
        finished or closed_channels[channel // 4 % REMEMBERED_CHANNELS] == channel)


cdef int close_channel(uint64_t channel) except -1:
    """Drop what was sent to a communicator that is gone, and never received."""
    closed_channels[channel // 4 % REMEMBERED_CHANNELS] = channel
    return discard_on(channel)


cdef int discard_on(uint64_t channel) except -1:
    cdef Arrival arrival = find_unexpected(channel, ANY_SOURCE, ANY_TAG)
    while arrival is not None:
        discard(arrival)
        arrival = find_unexpected(channel, ANY_SOURCE, ANY_TAG)
    return 0


cdef int discard(Arrival arrival) except -1:
    take_unexpected(arrival)
    return refuse(arrival) if frame_kind(&arrival.header) == OFFER else give_credit(arrival.peer, arrival.size)


cdef inline int begin_frame(Link link) except -1:
    """Find the place for the payload of the frame whose header has just been read."""
    cdef Header* header = &link.header
    cdef int kind = frame_kind(header)
    cdef size_t size = frame_size(header)
    cdef Receive receive
    cdef Arrival arrival
    if kind == DATA:
        return begin_data(link)
    if not 0 < kind < KINDS or size > (LARGEST_EAGER if kind == EAGER else LARGEST_REGION) or (
        kind <= OFFER and (header.source < 0 or header.tag < 0)
    ):
        return link_broke(link, "it carried a malformed frame")
    if kind == EAGER:
        receive = take_posted(header)
        if receive is not None:
            receive.peer = link.peer
            link.reader = receive
            link.room = receive.accept(header, size)
            link.target, link.absorbing = receive.data.address, receive.data.absorbs
            return 0
    elif kind == CREDIT:
        link.peer.backlog -= min(notice_value(header), link.peer.backlog)
        link.peer.backlog_messages -= min(header.channel, link.peer.backlog_messages)
        return 0
    arrival = Arrival.__new__(Arrival)
    arrival.header, arrival.peer, arrival.size = header[0], link.peer, size
    arrival.payload = new_data(size) if size else nothing
    link.reader, link.target, link.room = arrival, arrival.payload.address, size
    if kind == EAGER:
        arrival.unwanted = is_unwanted(header.channel)
        if not arrival.unwanted:
            keep_unexpected(arrival)
    return 0


cdef inline int end_frame(Link link) except -1:
    # A reply to this very process comes straight back in, so nothing of the link is read after one.
    cdef Chore reader = link.reader
    cdef int kind = frame_kind(&link.header)
    cdef size_t size = frame_size(&link.header)
    cdef Arrival arrival
    link.reader = None
    if reader is None:
        return 0
    if type(reader) is Receive:
        if kind == DATA:
            return count_copied(<Receive>reader, size)
        (<Receive>reader).finish()
        return give_credit(link.peer, size)
    arrival = <Arrival>reader
    arrival.whole = True
    if kind == OFFER:
        return match_offer(link, arrival)
    if kind != EAGER:
        defer(arrival)
    elif arrival.receive is not None:
        arrival.hand_to(arrival.receive)
    elif arrival.unwanted:
        give_credit(link.peer, size)
    return 0


cdef inline Operation new_send(Context context, Peer peer, int tag, Data data, int manner):
    cdef Operation send = Operation.__new__(Operation)
    send.context, send.peer, send.tag, send.data, send.size = context, peer, tag, data, data.size
    send.manner = manner
    return send


cdef bint goes_eagerly(Link link, Data data, int manner) except -1:
    """For a message above the eager limit. Where there is room, a handshake would cost more than it saves."""
    cdef Peer peer = link.peer
    return (
        data.size <= link.roomy_limit and peer.backlog <= ROOMY_BACKLOG and link.queue is None and data.parts is None
        and not manner & (MATCHED_FIRST | ONE_OF_MANY | BY_SENDER)
        and not heap_block_around(data.address, data.size).offset
        and not (peer.job.finished and <uint32_t>peer.name in peer.job.finished)  # it would drop it in silence
    )


cdef inline size_t window_for(size_t size) noexcept:
    """The backlog from which a sender would rather wait."""
    return min(max(16 * size, <size_t>SMALLEST_WINDOW), <size_t>ROOMY_BACKLOG)


cdef int await_credit(Peer peer, size_t window, bint collective) except -1:
    """Let a receiver on this node catch up, so that the messages between the two stay in the caches.

    It may not be receiving at all. A wait in vain is therefore short, and is not tried again for fifty times as long.
    """
    global next_patience
    cdef double time = now(), patience = 10e-3 if collective else 4e-3 if crowded else 0.3e-3
    cdef double deadline = time + patience
    cdef size_t before = peer.backlog
    if time < next_patience:
        return 0
    while peer.backlog > window and peer.job.ended is None:
        if peer.backlog < before:
            before, deadline = peer.backlog, now() + patience
        elif now() > deadline:
            next_patience = deadline + 50 * patience
            break
        poll_once()
    return 0


cdef Operation start_send(Context context, uint64_t channel, Peer peer, int tag, Data data, int manner,
                          uint32_t signature):
    """Send a message. Returns None if that is already complete."""
    cdef Header header = Header(channel, context.rank, tag, <uint32_t>EAGER << 24 | <uint32_t>data.size, signature)
    cdef bint small = data.size <= EAGER_LIMIT and not manner & MATCHED_FIRST
    require_running()
    if peer.backlog > SMALLEST_WINDOW and not peer.gone:
        if manner & ATTENDED and peer.link is peer.shared and peer.backlog > window_for(data.size):
            await_credit(peer, window_for(data.size), signature != 0)
        if (is_over_backlog_limit(peer) if small else peer.backlog > ROOMY_BACKLOG):
            progress()  # credit may be waiting
    if peer.link is None:
        connect(peer)
    if own_count and manner == ATTENDED and not signature and peer.link is peer.shared is not None and (
        not peer.gone and lend(peer.shared, &header, data)
    ):
        return None
    enter_critical()
    try:
        return transmit(context, peer, &header, data, manner, small)
    finally:
        leave_critical()


cdef int connect(Peer peer) except -1:
    enter_critical()
    try:
        if peer.job.ended is None and not peer.gone:
            route(peer)
    finally:
        leave_critical()
    return run_chores()  # asks the daemon for a socket


cdef inline Operation transmit(Context context, Peer peer, Header* header, Data data, int manner, bint small):
    cdef Link link = peer.link
    cdef Operation send
    if peer.gone or peer.job.ended is not None or link.failure is not None:
        return undeliverable(new_send(context, peer, header.tag, data, manner), small)
    link.messages_sent += 1
    link.bytes_sent += data.size
    if small and data.parts is not None:
        data = flattened(data)
    if (is_over_backlog_limit(peer) if small else not goes_eagerly(link, data, manner)):
        send = new_send(context, peer, header.tag, data, manner | (DROPPABLE if small else 0))
        offer(send, header)
        return send
    if not manner & ATTENDED:
        link.note_burst()
    else:
        end_bursts()
    peer.backlog += data.size + MESSAGE_COST
    peer.backlog_messages += 1
    cdef Frame frame = link.send(header, data.address, data)
    if frame is None:
        return None
    frame.operation = send = new_send(context, peer, header.tag, data, manner)
    send.frames = 1
    return send


cdef Operation undeliverable(Operation send, bint small):
    cdef Peer peer = send.peer
    if peer.job.died or not (peer.gone or peer.job.ended is not None):
        send.fail(errors.ERR_PROC_ABORTED, f"cannot send to {peer}: "
                  f"{peer.link.failure if peer.job.ended is None else 'its job ' + peer.job.ended}")
    elif small:
        return None
    else:
        send.refused = True
    return send


cdef inline Receive new_receive(Context context, Members senders, int source, int tag, Data data):
    cdef Receive receive = Receive.__new__(Receive)
    receive.context, receive.senders, receive.rank, receive.tag, receive.data = context, senders, source, tag, data
    return receive


cdef inline int start_receive(Receive receive, uint64_t channel) except -1:
    require_running()
    if receive.rank != ANY_SOURCE:
        receive.senders.peer(receive.rank)  # making the Peer could let a finalizer take in the message after the look
    cdef Arrival arrival = find_unexpected(channel, receive.rank, receive.tag)
    if arrival is None:
        return post(receive, channel)
    take_unexpected(arrival)
    return receive_matched(receive, arrival)


cdef inline int receive_matched(Receive receive, Arrival arrival) except -1:
    enter_critical()
    try:
        return arrival.hand_to(receive)
    finally:
        leave_critical()
