# The rendezvous protocol, as the receiver sees it: matching an offer, and choosing how its message moves.
#
# Where this rank can reach the sender's memory it copies the message itself, so the sender may be computing.

cdef dict fetching = {}  # id -> Fetch


@cython.no_gc
@cython.final
@cython.internal
cdef class Fetch(Transfer):
    """A matched message on its way: by a get, by the sender's put, as DATA frames, or by a mix of them."""

    cdef Receive receive
    cdef size_t missing
    cdef uint64_t offer  # the sender's id, if it waits to hear that the copy is done

    cdef int moved(self, size_t count) except -1:
        self.missing -= min(count, self.missing)
        if self.missing == 0 and not self.receive.done:
            del fetching[self.local.region.id]
            self.receive.finish()
            if self.offer:
                notify(self.receive.peer, DONE, self.offer, RECEIVED)
        return 0

    cdef int failed(self, size_t start, size_t end, int error) except -1:
        if self.receive.done:
            return 0
        self.abandon(errors.ERR_OTHER,
                     f"cannot read the message in the memory of {self.receive.peer}: {strerror(error).decode()}")
        return notify(self.receive.peer, DONE, self.offer, UNREADABLE)

    cdef int declined(self) except -1:
        cdef uint64_t offer = self.offer
        self.offer = 0
        return 0 if self.receive.done else notify(self.receive.peer, ACCEPT, offer, 0, self.local)

    cdef int abandon(self, int error, str reason) except -1:
        fetching.pop(self.local.region.id, None)
        self.receive.fail(error, reason)
        return 0


@cython.no_gc
@cython.final
@cython.internal
cdef class Offer(Arrival):
    cdef Region* region
    cdef Spans remote  # None if the offer carries its message
    cdef Receive receive

    cdef int hand_to(self, Receive receive) except -1:
        self.unlist()
        receive.peer, self.receive = self.peer, receive
        defer(self)
        return 0

    cdef int decline(self) except -1:
        self.unlist()
        return notify(self.peer, DONE, self.region.id, REFUSED)

    cdef inline int unlist(self) except -1:
        if self.peer.offers:
            self.peer.offers.pop(self.region.id, None)
        return 0

    cdef int run(self) except -1:
        enter_critical()
        try:
            return start_fetch(self, self.receive)
        finally:
            leave_critical()


cdef int begin_offer(Link link) except -1:
    return has_valid_envelope(link) and (<Offer>Offer.__new__(Offer)).read_from(link)


cdef int end_offer(Link link, reader) except -1:
    cdef Offer offer = <Offer>reader
    if not carries_message(offer.payload):
        offer.remote = spans_in(offer.payload)
        if offer.remote is None:
            return link.broke("it carried a malformed offer")
    offer.region = <Region*>offer.payload.address
    offer.size = offer.region.size
    cdef Receive receive = take_posted(&offer.header)
    if receive is not None:
        return offer.hand_to(receive)
    if finished or is_unwanted(offer.header.channel):
        return offer.decline()
    return keep_offer(offer, offer.region.id, offer.region.flags & THROTTLED != 0)


cdef int make_places(Receive receive, Offer offer) except -1:
    """An object's large arrays each get memory of their own, which the rebuilt arrays keep."""
    cdef size_t i
    if not isinstance(receive.data, Pickled) or offer.region.spans <= 1:
        receive.accept(&offer.header, offer.size)
        return 0
    receive.accept(&offer.header, 0)
    if not receive.error:
        receive.data.parts = [new_data(offer.remote.spans[i].size) for i in range(offer.region.spans)]
        receive.data.address = NULL
        receive.data.size = receive.size = offer.size
    return 0


cdef bint streams_faster(Link link, Offer offer) noexcept:
    """Whether two copies through the cache, one by each side, beat one by the kernel. The sender must be waiting."""
    if offer.remote.mapped or not link.on_node or offer.region.flags & (RECEIVER_COPIES | SENDER_COPIES):
        return False
    return tuning.stream_on_node and (offer.region.flags & BLOCKING or link.peer_waits_for(offer.region.id))


cdef int start_fetch(Offer offer, Receive receive) except -1:
    global last_id
    cdef Process peer = offer.peer
    cdef uint64_t flags = offer.region.flags
    try:
        make_places(receive, offer)
    except MemoryError as error:
        receive.error, receive.reason, receive.size = errors.ERR_NO_MEM, str(error), 0
    if receive.size == 0 or offer.remote is None:
        receive.data.store(0, <char*>(offer.region + 1), receive.size)
        receive.finish()
        return notify(peer, DONE, offer.region.id, RECEIVED)
    if peer.gone or route(peer).failure is not None:
        receive.fail(errors.ERR_PROC_ABORTED, f"{peer} is gone, and its message with it")
        return 0
    cdef Link link = peer.link
    cdef Fetch fetch = Fetch.__new__(Fetch)
    last_id += 1
    fetch.receive, fetch.size, fetch.missing, fetch.remote = receive, receive.size, receive.size, offer.remote
    fetch.local = exposed_spans(link, receive.data, receive.size, last_id)
    fetching[last_id] = fetch
    if flags & PACKED_ON_THE_WAY or not link.can_reach(offer.remote) or streams_faster(link, offer):
        return notify(peer, ACCEPT, offer.region.id, 0, fetch.local)
    fetch.offer = offer.region.id
    if flags & SENDER_COPIES and flags & BLOCKING and link.on_node:
        return notify(peer, HELP, fetch.offer, 0, fetch.local)
    # If this rank has something on offer too, the sender probably has a copy of its own to make.
    if fetch.size >= tuning.shared_copy_from and not tuning.oversubscribed and not offered:
        fetch.ticket = link.share_next_get()
    if fetch.ticket:
        notify(peer, HELP, fetch.offer, fetch.ticket, fetch.local)
    path_counts.get += 1
    return link.get(fetch)


cdef int begin_data(Link link) except -1:
    cdef Fetch fetch = fetching.get(link.header.channel)
    cdef uint64_t offset = notice_value(&link.header)
    if fetch is None:
        return 0
    if fetch.receive.peer is not link.peer or offset >= fetch.size or link.remaining > fetch.local.at(offset).size:
        return link.broke("it carried data that nobody asked for")
    cdef Data data = fetch.receive.data
    link.reader, link.target, link.room = fetch, fetch.local.at(offset).address, link.remaining
    link.past_cache = fetch.size >= PAST_CACHE_FROM
    link.absorber = <PyObject*>data if data.absorbs and offset == data.absorbed else NULL
    return 0


cdef int end_data(Link link, reader) except -1:
    return (<Fetch>reader).moved(frame_size(&link.header))


cdef void abort_data(reader, str reason) noexcept:
    (<Fetch>reader).abandon(errors.ERR_PROC_ABORTED, reason)


cdef int on_helped(Process peer, uint64_t id, uint64_t count, Data unused) except -1:
    cdef Fetch fetch = fetching.get(id)
    return fetch.moved(count) if fetch is not None and fetch.receive.peer is peer else 0


cdef int on_retract(Process peer, uint64_t id, uint64_t value, Data unused) except -1:
    cdef Arrival offer = peer.offers.pop(id, None) if peer.offers else None
    if offer is not None and offer.nodes[0].item != NULL:  # unless a matched probe has set it aside
        take_unexpected(offer)
        notify(peer, DONE, id, RETRACTED)
    return 0


def no_peer_is_writing():
    """Whether no sender could be putting bytes into this rank's memory."""
    return not pieces_in_flight and not any([(<Fetch>fetch).offer for fetch in fetching.values()])


frame_handlers[<int>OFFER] = FrameHandler(LARGEST_REGION, begin_offer, end_offer, NULL)
frame_handlers[<int>DATA] = FrameHandler(LARGEST_FRAME, begin_data, end_data, abort_data)
handle_notice(HELPED, on_helped)
handle_notice(RETRACT, on_retract)
