# The rendezvous protocol, as the sender sees it: the message stays here, on offer, until it is matched.
#
# The receiver then answers DONE once it has fetched the message itself, HELP to have this rank put some or all of it
# there, or ACCEPT to have it streamed as DATA frames.

cdef enum SendFlag:
    STANDARD = 0
    SYNCHRONOUS = 1
    BUFFERED = 2
    BLOCKING = 4  # the sender stays in the call until the send is complete
    THROTTLED = 8  # it is offered only because of the backlog
    PACKED_ON_THE_WAY = 16  # its bytes are not in a row anywhere, so they cannot be fetched
    RECEIVER_COPIES = 32  # the sender has so much for other ranks too that each should copy its own
    SENDER_COPIES = 64  # the receiver expects so much from other ranks too that the sender should copy it
    OVERWRITTEN = 128  # its memory changes once the send has started, so what cannot leave at once is copied

cdef enum:
    STRIPE = 512 * KiB

cdef dict offered = {}  # id -> Send
cdef uint64_t last_id = 0


@cython.no_gc
@cython.final
@cython.internal
cdef class Send(Operation):
    """A send that was not complete at once."""

    cdef int flags
    cdef uint64_t id  # once it is offered
    cdef Spans granted  # while it is on offer, if the link had to open its memory
    cdef bint retracting
    cdef bint refused  # it stays open, because it can still be cancelled

    cdef Fault fault_of_peer(self) noexcept:
        return LATE_TO_RECEIVE

    cdef str hopeless(self, bint waiting):
        if self.refused and (waiting or self.peer.has_failed()):
            return (f"{self.peer} will never receive this message of {self.size} bytes with tag {self.tag}: "
                    "it has finished, or has freed the communicator")
        return None

    cdef int cancel(self) except -1:
        if self.done:
            return 0
        if self.refused:
            self.cancelled = True
            self.complete()
        elif self.id:
            self.retracting = True
            notify(self.peer, RETRACT, self.id, 0)
        return 0

    cdef str describe(self):
        return f"sending to {self.peer} with tag {self.tag}"


cdef inline bint is_carried(Send send) noexcept:
    """Whether the bytes go with the offer. A receiver that has no room gets no more of them than an envelope takes."""
    return send.data.parts is None and send.size <= (MESSAGE_COST if send.flags & THROTTLED else tuning.carried_up_to)


cdef int offer(Send send, Header* header) except -1:
    global last_id
    cdef Link link = send.peer.link
    cdef Data description
    last_id += 1
    send.id = last_id
    offered[send.id] = send
    send.peer.job.offers += 1
    if not (send.flags & BLOCKING and link.on_node):
        send.data.write_out()  # the receiver may want to copy it while this rank computes
    if is_carried(send):
        path_counts.carried_offer += 1
        description = new_data(sizeof(Region) + send.size)
        (<Region*>description.address)[0] = new_region(send.id, send.size, 0)
        send.data.emit(description.address + sizeof(Region), send.data.address, send.size)
    else:
        path_counts.offer += 1
        description = exposed_spans(link, send.data, send.size, send.id)
        if send.size >= tuning.rdma_from and not send.data.unwritten:
            send.granted = link.grant(<Spans>description, False)
            description = description if send.granted is None else send.granted
    (<Region*>description.address).flags = send.flags | (PACKED_ON_THE_WAY if send.data.unwritten else 0)
    header.kind_and_size = <uint32_t>OFFER << 24 | description.size
    link.send(header, description.address, description)
    return 0


cdef Spans exposed_spans(Link link, Data data, size_t size, uint64_t id):
    cdef Spans spans = spans_of(data, size, id)
    if data.parts is None:
        link.expose(spans.region, data.address)
    return spans


cdef inline int close_offer(Send send) except -1:
    del offered[send.id]
    if send.granted is not None:
        send.granted.revoke()
    send.peer.job.offers -= 1
    return 0


cdef int turn_down(Send send) except -1:
    """The receiver will never match this offer."""
    close_offer(send)
    if send.retracting or send.flags & THROTTLED:
        send.cancelled = send.retracting
        send.complete()
    else:
        send.refused = True
        wake_waiters()
    return 0


cdef inline bint is_on_offer(Operation operation) noexcept:
    return type(operation) is Send and (<Send>operation).id and not (operation.done or (<Send>operation).refused)


cdef inline void announce_wait(Py_ssize_t offers) noexcept:
    """If this rank now waits for all of its offers, tell their receivers, who may then have it stream them."""
    if offers == len(offered):
        shared_publish(awaited_offers, last_id)


cdef int stream(Send send, Spans local, uint64_t receive_id, size_t start, size_t end, bint completes) except -1:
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
    path_counts.stream += 1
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


@cython.no_gc
@cython.final
@cython.internal
cdef class Push(Transfer):
    """The sender's part in copying a message to its receive."""

    cdef Send send

    cdef int moved(self, size_t count) except -1:
        return notify(self.send.peer, HELPED, self.remote.region.id, count)

    cdef int failed(self, size_t start, size_t end, int error) except -1:
        return stream(self.send, self.local, self.remote.region.id, start, end, False)


cdef inline Send offered_to(Process peer, uint64_t id):
    cdef Send send = offered.get(id)
    return send if send is not None and send.peer is peer else None


cdef Push push_for(Send send, Data reply):
    """None if there is no such send, or the reply does not describe a place for it."""
    if send is None:
        return None
    cdef Push push = Push.__new__(Push)
    push.send, push.local, push.remote = send, spans_of(send.data, send.size, 0), spans_in(reply)
    if push.remote is None or push.remote.region.size > send.size:
        send.peer.link.broke("it carried a malformed reply")
        return None
    push.size = push.remote.region.size
    return push


cdef int on_accept(Process peer, uint64_t id, uint64_t unused, Data reply) except -1:
    cdef Push push = push_for(offered_to(peer, id), reply)
    if push is not None:
        close_offer(push.send)
        stream(push.send, push.local, push.remote.region.id, 0, push.size, True)
    return 0


cdef int on_help(Process peer, uint64_t id, uint64_t ticket, Data reply) except -1:
    """Without a ticket, all of the copying is left to this rank."""
    cdef Push push = push_for(offered_to(peer, id), reply)
    cdef Link link = peer.link
    if push is None or link.failure is not None:
        return 0
    push.ticket = ticket
    if link.can_reach(push.remote):
        path_counts.put += 1
        return link.put(push)
    return 0 if ticket else push.failed(0, push.size, 0)


cdef int on_outcome(Process peer, uint64_t id, uint64_t outcome, Data unused) except -1:
    cdef Send send = offered_to(peer, id)
    if send is None:
        return 0
    if outcome == REFUSED:
        return turn_down(send)
    close_offer(send)
    if outcome == UNREADABLE:
        send.fail(errors.ERR_OTHER, f"{peer} could not read this message from this rank's memory")
    else:
        send.cancelled = outcome == RETRACTED
        send.complete()
    return 0


handle_notice(ACCEPT, on_accept)
handle_notice(HELP, on_help)
handle_notice(DONE, on_outcome)
