# Sends and receives, and the way from a completion to the engine.

cdef enum:
    COMPLETIONS_AT_ONCE = 64


cdef char* reserve(void* endpoint, Route* route) noexcept:
    cdef Endpoint self = <Endpoint>endpoint
    return self.idle_sends.data if self.idle_sends != NULL and route.sends < SENDS_PER_PEER else NULL


cdef bint submit(void* endpoint, Route* route, size_t size, bint confirmed) noexcept:
    cdef Endpoint self = <Endpoint>endpoint
    cdef Slot* slot = self.idle_sends
    cdef Slot* next = slot.next
    cdef iovec piece = iovec(slot.data, size)
    cdef fi_msg message = fi_msg(&piece, &self.descriptor, 1, route.address, slot, 0)
    slot.route = route  # first: another thread may see the completion at once
    cdef ssize_t result = fi_sendmsg(
        self.endpoint, &message, FI_COMPLETION | (FI_DELIVERY_COMPLETE if confirmed else 0))
    if result:
        route.error = 0 if result == -FI_EAGAIN else -result
        return False
    route.sends += 1
    self.idle_sends = next
    return True


# With the lock

cdef void post_receives(Endpoint self) noexcept nogil:
    cdef Slot* slot
    while self.posted < self.released + RECEIVES:
        slot = &self.slots[self.posted % RECEIVES]
        if fi_recv(self.endpoint, slot.data, BUFFER_SIZE, self.descriptor, FI_ADDR_UNSPEC, slot):
            return
        self.posted += 1


cdef inline void note_completion(Endpoint self, Slot* slot, size_t size, int error) noexcept nogil:
    if slot.route == NULL:
        slot.size, slot.complete = 0 if error else size, True
    else:
        slot.error, slot.next, self.finished = error, self.finished, slot


cdef bint collect(Endpoint self) noexcept nogil:
    """Let the provider work, and note what it has completed. Returns whether there was any."""
    cdef fi_cq_msg_entry entries[COMPLETIONS_AT_ONCE]
    cdef fi_cq_err_entry failure
    if self.endpoint == NULL:
        return False
    post_receives(self)
    cdef ssize_t i, count = fi_cq_read(self.completions, entries, COMPLETIONS_AT_ONCE)
    for i in range(count):
        note_completion(self, <Slot*>entries[i].op_context, entries[i].len, 0)
    if count == -FI_EAVAIL:
        memset(&failure, 0, sizeof(failure))
        count = fi_cq_readerr(self.completions, &failure, 0)
        if count == 1 and failure.op_context != NULL:
            note_completion(self, <Slot*>failure.op_context, 0, failure.err)
    if count > 0:
        shared_store(&self.has_news, True)  # pairs with the store of `asleep`
    return count > 0


cdef inline Slot* take_received(Endpoint self) noexcept nogil:
    """The oldest message that is still in its buffer, or NULL. It stays there until the next `collect`."""
    cdef Slot* slot = &self.slots[self.released % RECEIVES]
    if not slot.complete:
        return NULL
    slot.complete = False
    self.released += 1
    return slot


cdef void spill(Endpoint self) noexcept nogil:
    """Free the receives' buffers. Without a receive, a provider pins a whole buffer for each message, however small."""
    cdef Slot* slot = &self.slots[self.released % RECEIVES]
    cdef Spilled* spilled
    while slot.complete:
        spilled = <Spilled*>malloc(sizeof(Spilled) + slot.size)
        if spilled == NULL:
            return
        spilled[0] = Spilled(NULL, slot.size)
        memcpy(spilled + 1, take_received(self).data, spilled.size)
        if self.first_spilled == NULL:
            self.first_spilled = spilled
        else:
            self.last_spilled.next = spilled
        self.last_spilled = spilled
        slot = &self.slots[self.released % RECEIVES]


cdef int report_finished(Endpoint self) except -1:
    cdef Slot* slot
    cdef Slot** idle
    while self.finished != NULL:
        slot = self.finished
        idle = &self.idle_sends if slot.owner == NULL else &self.idle_copies
        self.finished, slot.next, idle[0] = slot.next, idle[0], slot
        slot.route.error = slot.route.error or slot.error
        if slot.error:
            self.interface.engine.route_failed()
        if slot.owner == NULL:
            slot.route.sends -= 1
        else:
            slot.route.copies -= 1
            revoke(<void*>self, slot.region)
            self.interface.engine.copied(slot.owner, slot.error)
    return 0


cdef int report_arrivals(Endpoint self) except -1:
    cdef Spilled* spilled
    while self.first_spilled != NULL:
        spilled, self.first_spilled = self.first_spilled, self.first_spilled.next
        try:
            self.interface.engine.arrived(<char*>(spilled + 1), spilled.size)
        finally:
            free(spilled)
    cdef Slot* slot = take_received(self)
    while slot != NULL:
        self.interface.engine.arrived(slot.data, slot.size)
        slot = take_received(self)
    return 0


# For the engine

cdef bint poll(void* endpoint) except -1:
    cdef Endpoint self = <Endpoint>endpoint
    shared_publish(&self.polls, self.polls + 1)
    pthread_mutex_lock(&self.lock)
    try:
        if not (self.has_news or collect(self)):
            return False
        report_finished(self)
        report_arrivals(self)
        shared_publish(&self.has_news, False)
        return True
    finally:
        pthread_mutex_unlock(&self.lock)


cdef bint has_traffic(void* endpoint) noexcept nogil:
    if not shared_load(&(<Endpoint>endpoint).has_news) and not pthread_mutex_trylock(&(<Endpoint>endpoint).lock):
        collect(<Endpoint>endpoint)
        pthread_mutex_unlock(&(<Endpoint>endpoint).lock)
    return shared_load(&(<Endpoint>endpoint).has_news)
