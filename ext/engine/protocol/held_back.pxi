# A small message that did not fit in its window is offered instead, and still need not wait for its receive.
#
# Its receiver pulls it into the pool, which completes the send. Only if the pool is full does it stay with the sender.
# Should that be all that keeps the job from going on, the pool grows.

cdef double GROWTH_INTERVAL = 1  # in seconds: many senders may be stuck at once
cdef double next_growth = 0, next_complaint = 0


@cython.no_gc
@cython.final
@cython.internal
cdef class HeldBack(EagerArrival):
    """Stands for such an offer among the unexpected messages."""

    cdef Arrival offer  # None once it is being pulled
    cdef Receive pulling

    cdef int hand_to(self, Receive receive) except -1:
        return EagerArrival.hand_to(self, receive) if self.offer is None else self.offer.hand_to(receive)

    cdef int decline(self) except -1:
        return 0 if self.offer is None else self.offer.decline()

    cdef bint pull(self) except -1:
        """False if there is no room."""
        cdef Arrival offer = self.offer
        if not enter_pool(self.peer, self.size):
            return False
        path_counts.pulled += 1
        self.account, self.payload = IN_POOL, new_data(self.size)
        self.offer, self.pulling = None, Receive.__new__(Receive)
        self.pulling.data, self.pulling.continuation = self.payload, self
        offer.hand_to(self.pulling)
        return True

    cdef int run(self) except -1:
        """The pull has ended."""
        enter_critical()
        try:
            self.whole, self.loss, self.pulling = True, self.pulling.reason, None
            return 0 if self.receive is None else self.hand_to(self.receive)
        finally:
            leave_critical()


cdef int keep_offer(Arrival offer, uint64_t id, bint throttled) except -1:
    """For an offer that no receive asks for yet."""
    cdef HeldBack held = None
    cdef Process peer = offer.peer
    if throttled and offer.size <= EAGER_LIMIT:
        held = HeldBack.__new__(HeldBack)
        held.header, held.peer, held.size, held.offer = offer.header, peer, offer.size, offer
        offer = held
    if peer.offers is None:
        peer.offers = {}
    peer.offers[id] = offer
    keep_unexpected(offer)
    return held is not None and held.pull()


cdef void grow_pool(bint whole, bint parts) noexcept:
    global next_growth, pool_doublings, part_doublings
    if now() >= next_growth:
        next_growth = now() + GROWTH_INTERVAL
        pool_doublings, part_doublings = min(pool_doublings + whole, 40), min(part_doublings + parts, 40)


cdef int pull_from_stuck(Process peer) except -1:
    cdef HeldBack held
    for offer in list(peer.offers.values()) if peer.offers else ():
        held = <HeldBack>offer if type(offer) is HeldBack else None
        if held is not None and not held.pull():
            grow_pool(not fits_pool(held.size), not fits_part_of(peer, held.size))
            if not held.pull():
                break
    return 0


cdef int on_room(Process peer, uint64_t notice, uint64_t value, Data unused) except -1:
    if notice == WIDENED:
        peer.window = first_window(peer) + WIDENING
        return 0
    return widen_window_of(peer) if notice == PLEASE_WIDEN else pull_from_stuck(peer)


handle_notice(ROOM, on_room)


cdef set receivers_that_hold_back():
    cdef Send send
    return {send.peer for send in list(offered.values()) if not send.done and send.flags & THROTTLED}


def holds_sends():
    """Whether a small send waits only because its receiver has no room."""
    return bool(receivers_that_hold_back())


def ask_for_room():
    """For when that may be all that blocks this rank."""
    global next_complaint
    if now() >= next_complaint:
        next_complaint = now() + GROWTH_INTERVAL
        for peer in receivers_that_hold_back():
            notify(peer, ROOM, STUCK, 0)


def raise_backlog_limit():
    """For when that is all that blocks the job. Every rank makes room, or each in turn might stop it again."""
    grow_pool(True, True)
    ask_for_room()
