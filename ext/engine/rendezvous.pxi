# Messages that stay with their sender until they are matched.
#
# Where the receiver can reach the sender's memory it copies the message itself, so the sender may be
# computing; a sender that is waiting copies chunks too. Otherwise the sender streams DATA frames.

cdef enum:
    STRIPE = 512 * KiB
    CARRIED_UP_TO = 4 * KiB  # a message this small travels with its offer

cdef dict offered = {}  # id -> send
cdef dict fetching = {}  # id -> Receive
cdef uint64_t last_id = 0


cdef inline bint is_carried(Operation send) noexcept:
    """Whether the bytes go with the offer. A thread has only one blocking send, so those cannot pile up."""
    return send.data.parts is None and (
        send.size <= CARRIED_UP_TO or send.manner & (DROPPABLE | ATTENDED) == DROPPABLE | ATTENDED)


cdef int offer(Operation send, Header* header) except -1:
    global last_id
    cdef Data description
    cdef int manner = send.manner
    last_id += 1
    send.id = last_id
    offered[send.id] = send
    send.peer.job.offers += 1
    if not manner & ATTENDED or send.peer.link is not send.peer.shared:
        send.data.write_out()  # the receiver may want to copy it while this rank computes
    if is_carried(send):
        description = new_data(sizeof(Region) + send.size)
        (<Region*>description.address)[0] = Region(send.id, send.size, 0, 0, HeapBlock(0, 0, NULL))
        send.data.emit(description.address + sizeof(Region), send.data.address, send.size)
    else:
        description = spans_of(send.data, send.size, send.id)
    (<Region*>description.address).manner = manner | (UNWRITTEN if send.data.unwritten else 0)
    header.kind_and_size = <uint32_t>OFFER << 24 | description.size
    send.peer.link.send(header, description.address, description)
    return 0


cdef inline int close_offer(Operation send) except -1:
    del offered[send.id]
    send.peer.job.offers -= 1
    return 0


cdef int turn_down(Operation send) except -1:
    """The receiver will never match this offer."""
    close_offer(send)
    if send.retracting or send.manner & DROPPABLE:
        send.cancelled = send.retracting
        send.complete()
    else:
        send.refused = True
        stir()
    return 0


cdef list held_sends():
    """The small sends that wait only because of the backlog limit, although the receiver has their bytes."""
    cdef Operation send
    return [send for send in list(offered.values()) if not send.done and send.manner & DROPPABLE and is_carried(send)]


def holds_sends():
    return bool(held_sends())


def raise_backlog_limit():
    """For when the limit alone keeps a job from going on."""
    global backlog_limit
    cdef Operation send
    for send in held_sends():
        send.complete()
    backlog_limit *= 4


cdef inline void attend(Py_ssize_t awaited_offers) noexcept:
    """Tell receivers that this rank stays until all of its offers are taken, so that they may have it stream them."""
    if awaited_offers == len(offered) and my_mailbox != NULL:
        shared_publish(&my_mailbox.attended_through, last_id)


cdef int match_offer(Link link, Arrival arrival) except -1:
    if not carries_message(arrival.payload):
        arrival.remote = spans_in(arrival.payload)
        if arrival.remote is None:
            return link_broke(link, "it carried a malformed offer")
    arrival.size = (<Region*>arrival.payload.address).size
    cdef Receive receive = take_posted(&arrival.header)
    if receive is not None:
        arrival.hand_to(receive)
    elif finished or is_unwanted(arrival.header.channel):
        refuse(arrival)
    else:
        if link.peer.offers is None:
            link.peer.offers = {}
        link.peer.offers[(<Region*>arrival.payload.address).id] = arrival
        keep_unexpected(arrival)
    return 0


cdef int refuse(Arrival arrival) except -1:
    return notify(arrival.peer, REFUSE, (<Region*>arrival.payload.address).id, 0)


cdef int make_places(Receive receive, Arrival arrival, Spans remote) except -1:
    cdef size_t i
    if not isinstance(receive.data, Pickled) or remote is None or remote.region.spans == 1:
        receive.accept(&arrival.header, arrival.size)
        return 0
    receive.accept(&arrival.header, 0)
    if not receive.error:
        receive.data.parts = [new_data(remote.spans[i].size) for i in range(remote.region.spans)]
        receive.data.address = NULL
        receive.data.size = receive.size = arrival.size
    return 0


cdef int fetch_offered(Arrival arrival) except -1:
    global last_id
    cdef Receive receive = arrival.receive
    cdef Peer peer = arrival.peer
    cdef Spans remote = arrival.remote
    cdef Region* region = <Region*>arrival.payload.address
    try:
        make_places(receive, arrival, remote)
    except MemoryError as error:
        receive.error, receive.reason, receive.size = errors.ERR_NO_MEM, str(error), 0
    if receive.size == 0 or remote is None:
        receive.data.store(0, <char*>(region + 1), receive.size)
        receive.finish()
        return notify(peer, DONE, region.id, 0)
    if peer.job.ended is not None or peer.gone or route(peer).failure is not None:
        receive.fail(errors.ERR_PROC_ABORTED, f"{peer} is gone, and its message with it")
        return 0
    last_id += 1
    receive.id, receive.missing = last_id, receive.size
    receive.spans = spans_of(receive.data, receive.size, receive.id)
    fetching[receive.id] = receive
    if remote.region.manner & UNWRITTEN or not peer.link.reach(remote) or streams_faster(receive, remote):
        return notify(peer, ACCEPT, remote.region.id, 0, receive.spans)
    receive.offer = remote.region.id
    if region.manner & BY_SENDER and region.manner & ATTENDED:
        return notify(peer, HELP, receive.offer, 0, receive.spans)
    return pull(receive, remote)


cdef int count_copied(Receive receive, size_t size) except -1:
    receive.missing -= min(size, receive.missing)
    if receive.missing == 0 and not receive.done:
        del fetching[receive.id]
        if receive.cost != NULL and receive.peer.shared is not None:
            note_cost(receive)
        receive.finish()
        if receive.offer:
            notify(receive.peer, DONE, receive.offer, 0)
    return 0


cdef int begin_data(Link link) except -1:
    cdef Receive receive = fetching.get(link.header.channel)
    cdef uint64_t offset = notice_value(&link.header)
    if receive is None:
        return 0
    if receive.peer is not link.peer or offset >= receive.size or link.remaining > receive.spans.at(offset).size:
        return link_broke(link, "it carried data that nobody asked for")
    link.reader, link.target, link.room = receive, receive.spans.at(offset).address, link.remaining
    link.past_cache = receive.size >= PAST_CACHE_FROM
    link.absorbing = receive.data.absorbs and offset == receive.data.absorbed
    return 0


cdef int stream(Operation send, Spans local, uint64_t receive_id, size_t start, size_t end, bint completes) except -1:
    """Send part of a message as DATA frames, striped over the peer's links."""
    cdef Link link, first = send.peer.link
    cdef list links = [link for link in send.peer.links if link is first or (
        link.carries_bulk and link.transport is first.transport and link.interface != first.interface
        and not link.failure)]
    cdef size_t stripes = len(links) * ((end - start) // (len(links) * STRIPE) + 1)
    cdef size_t stripe = LARGEST_FRAME if len(links) == 1 else (end - start + stripes - 1) // stripes
    cdef Py_ssize_t turn = 0
    cdef Span span
    cdef Header header
    cdef Frame frame
    while start < end:
        span = local.at(start)
        span.size = min(span.size, end - start, stripe)
        link = links[turn % len(links)]
        first.bytes_sent -= span.size
        link.bytes_sent += span.size
        header = notice_header(DATA, receive_id, start, span.size)
        frame = link.send(&header, span.address, send.data)
        if frame is not None and completes:
            frame.operation = send
            send.frames += 1
        start += span.size
        turn += 1
    if completes and not send.frames:
        send.complete()
    return 0


cdef int continue_rendezvous(Arrival notice, int kind, uint64_t value) except -1:
    cdef uint64_t id = notice.header.channel
    cdef Operation operation = (fetching if kind == HELPED else offered).get(id)
    cdef Spans remote
    cdef Arrival arrival
    if kind == RETRACT:
        arrival = None if notice.peer.offers is None else notice.peer.offers.get(id)
        if arrival is not None:
            take_unexpected(arrival)
            notify(notice.peer, RETRACTED, id, 0)
        return 0
    if operation is None or operation.peer is not notice.peer:
        return 0
    if kind == HELPED:
        return count_copied(<Receive>operation, value)
    if kind == ACCEPT or kind == HELP:
        remote = spans_in(notice.payload)
        if remote is None or remote.region.size > operation.size:
            return link_broke(operation.peer.link, "it carried a malformed reply")
        if kind == HELP:
            return help_copy(operation, remote, value)
        close_offer(operation)
        return stream(operation, spans_of(operation.data, operation.size, id), remote.region.id, 0,
                      remote.region.size, True)
    if kind == REFUSE:
        return turn_down(operation)
    close_offer(operation)
    if kind == UNREADABLE:
        operation.fail(errors.ERR_OTHER, f"{notice.peer} could not read this message from this rank's memory")
    else:
        operation.cancelled = kind == RETRACTED
        operation.complete()
    return 0
