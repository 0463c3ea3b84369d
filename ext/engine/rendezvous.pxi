# Messages that stay with their sender until they are matched.
#
# Where the receiver can reach the sender's memory it copies the message itself, so the sender may be
# computing; a sender that is waiting copies chunks too. Otherwise the sender streams DATA frames.

cdef struct Region:  # a message's place in its process; `spans` Span structs follow, or if that is 0 its bytes
    uint64_t id
    uint64_t size
    uint64_t spans
    uint64_t manner
    HeapBlock heap

cdef struct PlainRegion:
    Region region
    Span span

cdef enum:
    MOST_SPANS = 2 * MOST_SEPARATE + 1
    LARGEST_REGION = 256 * KiB
    STRIPE = 512 * KiB
    HUGE_PAGES_FROM = 4 * MiB  # in NumPy; the kernel reaches those much faster
    TRIALS = 3  # of the other way in a row, since the first finds the caches cold
    FIRST_TRIAL = 12
    TRIAL_EVERY = 64
    HELP_FROM = 64 * KiB
    CARRIED_UP_TO = 4 * KiB  # a synchronous message this small travels with its offer

cdef dict offered = {}  # id -> send
cdef dict fetching = {}  # id -> Receive
cdef uint64_t last_id = 0


@cython.no_gc
@cython.final
@cython.internal
cdef class Spans(Data):
    """The stretches of memory that hold a message, in this process or another. Its bytes describe them."""

    cdef Region* region
    cdef Span* spans
    cdef PlainRegion plain  # the description, where there is one span
    cdef Data ends  # where there are several: each span's end, as an offset in the message
    cdef bint mapped  # the addresses are valid in this process
    cdef object mapping

    cdef bint read(self, char* description, size_t size, owner) except -1:
        """False if the description is malformed."""
        cdef size_t i, end = 0
        self.address, self.size, self.owner = description, size, owner
        self.region = <Region*>description
        self.spans = <Span*>(self.region + 1)
        if size < sizeof(Region) or not 0 < self.region.spans <= MOST_SPANS or (
            size != sizeof(Region) + self.region.spans * sizeof(Span)
        ):
            return False
        if self.region.spans > 1:
            self.ends = new_data(self.region.spans * sizeof(size_t))
        for i in range(self.region.spans):
            if self.spans[i].size >> 48:
                return False
            end += self.spans[i].size
            if self.ends is not None:
                (<size_t*>self.ends.address)[i] = end
        return end == self.region.size

    cdef Span at(self, size_t offset) noexcept nogil:
        """The rest of the span that holds `offset`, which must lie in the message."""
        if self.region.spans == 1:
            return Span(self.spans[0].address + offset, self.spans[0].size - offset)
        cdef size_t* ends = <size_t*>self.ends.address
        cdef size_t middle, low = 0, high = self.region.spans - 1
        while low < high:
            middle = (low + high) // 2
            if ends[middle] <= offset:
                low = middle + 1
            else:
                high = middle
        return Span(self.spans[low].address + self.spans[low].size - (ends[low] - offset), ends[low] - offset)


cdef Spans spans_of(Data data, size_t size, uint64_t id):
    cdef Spans spans = Spans.__new__(Spans)
    if data.parts is None:
        spans.plain.region = Region(id, size, 1, 0, HeapBlock(0, 0, NULL))
        spans.plain.region.heap = heap_block_around(data.address, size)
        spans.plain.span = Span(data.address, size)
        spans.read(<char*>&spans.plain, sizeof(PlainRegion), None)
        return spans
    cdef size_t i, count = len(data.parts)
    spans.allocate(sizeof(Region) + count * sizeof(Span))
    cdef Region* region = <Region*>spans.address
    region[0] = Region(id, size, count, 0, HeapBlock(0, 0, NULL))
    for i in range(count):
        (<Span*>(region + 1))[i] = Span((<Data>data.parts[i]).address, (<Data>data.parts[i]).size)
    spans.read(spans.address, spans.size, None)
    return spans


cdef Spans spans_in(Data description):
    """None if the description is malformed."""
    cdef Spans spans = Spans.__new__(Spans)
    return spans if spans.read(description.address, description.size, description) else None


cdef inline bint carries_message(Data description) noexcept:
    cdef Region* region = <Region*>description.address
    return description.size >= sizeof(Region) and not region.spans and region.size == description.size - sizeof(Region)


cdef int offer(Operation send, Header* header, int manner) except -1:
    global last_id
    cdef Data description
    last_id += 1
    send.id = last_id
    offered[send.id] = send
    if not manner & ATTENDED or send.peer.link is not send.peer.shared:
        send.data.write_out()  # the receiver may want to copy it while this rank computes
    if manner & MATCHED_FIRST and send.size <= CARRIED_UP_TO and send.data.parts is None:
        description = new_data(sizeof(Region) + send.size)
        (<Region*>description.address)[0] = Region(send.id, send.size, 0, 0, HeapBlock(0, 0, NULL))
        send.data.emit(description.address + sizeof(Region), send.data.address, send.size)
    else:
        description = spans_of(send.data, send.size, send.id)
    (<Region*>description.address).manner = manner | (UNWRITTEN if send.data.unwritten else 0)
    header.kind_and_size = <uint32_t>OFFER << 24 | description.size
    send.peer.link.send(header, description.address, description)
    return 0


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
    elif finished:
        refuse(arrival)
    else:
        keep_unexpected(arrival)
    return 0


cdef int refuse(Arrival arrival) except -1:
    cdef Region* region = <Region*>arrival.payload.address
    return notify(arrival.peer, DONE if region.manner & DROPPABLE else REFUSE, region.id, 0)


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
    if peer.job.ended is not None or route(peer).failure is not None:
        receive.fail(errors.ERR_PROC_ABORTED, f"{peer} is gone, and its message with it")
        return 0
    if receive.size == 0 or remote is None:
        receive.data.store(0, <char*>(region + 1), receive.size)
        receive.finish()
        return notify(peer, DONE, region.id, 0)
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


cdef bint streams_faster(Receive receive, Spans remote) noexcept:
    """Whether two copies through the queues beat one by the kernel.

    That depends on the CPUs, their distance and the size, so each pair times both ways, and keeps checking.
    Only a sender that is waiting can be asked to stream.
    """
    if remote.mapped or remote.region.manner & (ONE_OF_MANY | BY_SENDER):
        return False
    cdef SharedLink link = receive.peer.shared
    if not remote.region.manner & ATTENDED and shared_load(&link.mailbox.attended_through) < remote.region.id:
        return False
    if receive.data.absorbs:
        return True
    cdef int size_class = min(max(45 - leading_zeros(receive.size), 0), SIZE_CLASSES - 1)
    cdef Timing* timing = &link.timings[len(offered) > 0][size_class]
    if not timing.count:
        timing.streams, timing.next_trial = receive.size < HUGE_PAGES_FROM, FIRST_TRIAL
    cdef bint streams = next_way(timing)
    receive.cost, receive.started = &timing.cost[streams], now()
    return streams


cdef bint next_way(Timing* timing) noexcept:
    """Whether to stream: the better way so far, except in a few trials of the other."""
    cdef double other = timing.cost[not timing.streams]
    timing.count += 1
    if timing.count == timing.next_trial + TRIALS:
        timing.streams = timing.cost[True] < timing.cost[False] * 0.95  # it keeps both CPUs busy
        timing.next_trial += TRIAL_EVERY * (8 if timing.cost[not timing.streams] > 1.3 * timing.cost[timing.streams]
                                            else 1)
    elif timing.count < timing.next_trial and 0 < other < timing.cost[timing.streams] / 1.3:
        timing.next_trial = timing.count  # the ranks may have moved to other CPUs
    if timing.count == timing.next_trial:
        timing.cost[not timing.streams] = 0
    return timing.streams != (timing.count >= timing.next_trial)


cdef inline void note_cost(Receive receive) noexcept:
    # One slow transfer usually means that a process lost its CPU, so the estimate rises slowly.
    cdef double cost = (now() - receive.started) / receive.size
    receive.cost[0] = min(cost, receive.cost[0] * 1.2) if receive.cost[0] else cost


cdef int pull(Receive receive, Spans remote) except -1:
    cdef Peer peer = receive.peer
    cdef uint64_t ticket = 0
    cdef Py_ssize_t copied
    cdef int pid = peer.shared.pid if peer.link is peer.shared else 0
    if pid and receive.size >= HELP_FROM and not crowded and not offered:  # or the sender has a copy of its own to make
        ticket = open_shared_copy()
    if ticket:
        try:
            notify(peer, HELP, receive.offer, ticket, receive.spans)
            copied = copy_chunks(&my_mailbox.copy_cursor, ticket, receive.spans, remote, receive.size, pid, None,
                                 my_name > peer.name)
        finally:
            close_shared_copy()
    else:
        copied = receive.size if copy_range(receive.spans, remote, 0, receive.size, pid, False) else -1
    if copied >= 0:
        return count_copied(receive, copied)
    fetching.pop(receive.id, None)
    receive.fail(errors.ERR_OTHER, f"cannot read the message in the memory of {peer}: {strerror(errno).decode()}")
    return notify(peer, REFUSE, receive.offer, 0)


cdef Py_ssize_t copy_chunks(uint64_t* cursor, uint64_t ticket, Spans local, Spans remote, size_t size, int pid,
                            Operation send, bint from_back) except -2:
    """Copy chunks until the other side has claimed the rest. Returns the bytes copied, or -1.

    Each of two ranks always starts at the same end, so what goes back and forth stays in one CPU's cache.
    """
    cdef size_t chunk = min(<size_t>(2 * MiB), size // (2 if size <= MiB else 4))
    chunk = (max(chunk, size >> 15) + 4095) & ~<size_t>4095
    cdef size_t start, end, copied = 0, chunks = (size + chunk - 1) // chunk
    cdef uint64_t claim
    cdef uint16_t front, back
    while True:
        claim = shared_load(cursor)
        front, back = <uint16_t>claim, <uint16_t>(claim >> 16)
        if claim >> 32 != ticket or front + back >= chunks:
            return copied
        if not shared_replace(cursor, claim, claim + (1 << 16 if from_back else 1)):
            continue
        start = chunk * (chunks - 1 - back if from_back else front)
        end = min(start + chunk, size)
        if copy_range(local, remote, start, end, pid, send is not None):
            copied += end - start
        elif send is None:
            return -1
        else:
            stream(send, local, remote.region.id, start, end, False)


cdef bint copy_range(Spans local, Spans remote, size_t start, size_t end, int pid, bint outward) noexcept:
    cdef Span near, far
    cdef ssize_t count = 1
    with nogil:
        while start < end and count > 0:
            near, far = local.at(start), remote.at(start)
            count = near.size = far.size = min(near.size, far.size, end - start, <size_t>1024 * MiB)
            if remote.mapped:
                if outward:
                    near, far = far, near
                if local.region.size >= PAST_CACHE_FROM:
                    copy_past_cache(near.address, far.address, count)
                else:
                    memmove(near.address, far.address, count)
            elif outward:
                count = process_vm_writev(pid, <iovec*>&near, 1, <iovec*>&far, 1, 0)
            else:
                count = process_vm_readv(pid, <iovec*>&near, 1, <iovec*>&far, 1, 0)
            start += count
    return count > 0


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
        for arrival in all_unexpected():
            if arrival.peer is notice.peer and frame_kind(&arrival.header) == OFFER and (
                (<Region*>arrival.payload.address).id == id
            ):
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
        del offered[id]
        return stream(operation, spans_of(operation.data, operation.size, id), remote.region.id, 0,
                      remote.region.size, True)
    del offered[id]
    if kind == REFUSE:
        operation.fail(errors.ERR_PROC_ABORTED, f"{notice.peer} will never receive this message of "
                                                f"{operation.size} bytes with tag {operation.tag}: it has finished")
    else:
        operation.cancelled = kind == RETRACTED
        operation.complete()
    return 0


cdef int help_copy(Operation send, Spans remote, uint64_t ticket) except -1:
    """Without a ticket, all of the copying is left to this rank."""
    cdef SharedLink link = send.peer.shared
    cdef Py_ssize_t copied = remote.region.size
    if link is None or link.failure is not None:
        return 0
    cdef Segment _mapped = send.peer.job.segment  # another thread may drop the job meanwhile
    cdef Spans local = spans_of(send.data, send.size, 0)
    if ticket:
        copied = link.reach(remote) and copy_chunks(&link.mailbox.copy_cursor, ticket, local, remote, copied, link.pid,
                                                    send, my_name > send.peer.name)
    elif not link.reach(remote) or not copy_range(local, remote, 0, copied, link.pid, True):
        return stream(send, local, remote.region.id, 0, copied, False)
    if copied:
        notify(send.peer, HELPED, remote.region.id, copied)
    return 0


cdef int abandon_rendezvous(Peer peer, str reason) except -1:
    cdef Operation operation
    for table in (offered, fetching):
        for operation in list(table.values()):
            if operation.peer is peer:
                del table[operation.id]
                operation.fail(errors.ERR_PROC_ABORTED, reason)
    return 0
