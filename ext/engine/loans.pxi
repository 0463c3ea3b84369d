# Loans: a blocking send from Alloc_mem memory puts only its place in the ring, and the receiver copies from there.
#
# A small send must complete without its receiver. So the sender takes back a loan that stays unread for about as
# long as copying would take, and sends the bytes instead. One compare-and-swap decides which of the two happens.

cdef enum:
    LENT, BORROWED, TAKEN_BACK
    LEND_FROM = 6 * KiB
    LEND_UP_TO = 192 * KiB  # above this, a handshake for both sides to copy pays
    SENDS_AFTER_TAKING_BACK = 32

cdef struct Loan:
    uint32_t state
    uint32_t block_pages
    uint64_t block_offset, start
    Header header


cdef bint lend(SharedLink link, const Header* header, Data data) except -1:
    """Whether the receiver has copied the message. If not, it has seen nothing of it."""
    if not LEND_FROM <= data.size <= LEND_UP_TO or data.parts is not None or link.peer.backlog > ROOMY_BACKLOG:
        return False
    cdef HeapBlock block = heap_block_around(data.address, data.size)
    cdef size_t length = sizeof(Loan)
    cdef bint taken_back
    if not block.offset or crowded or contention or link.peer.job is not my_job or link.queue is not None or (
        link.mailbox.sleeping or not link.uses_ring()
    ):
        return False
    if link.sends_before_loan:
        link.sends_before_loan -= 1
        return False
    cdef Loan* loan = <Loan*>ring_reserve(&link.ring, &length)
    if loan == NULL:
        return False
    loan.state, loan.block_pages, loan.block_offset = LENT, block.size // PAGE, block.offset
    loan.start, loan.header = data.address - block.address, header[0]
    ring_publish(&link.ring, sizeof(Loan), ON_LOAN)
    link.heard = False
    cdef uint64_t end = link.ring.position
    enter_critical()  # nothing else may be sent meanwhile
    try:
        taken_back = not read_soon(link, end, 2e-6 + data.size * 4e-11) and (
            shared_replace32(&loan.state, LENT, TAKEN_BACK) or shared_load32(&loan.state) == TAKEN_BACK)
    finally:
        leave_critical()
    if taken_back:
        link.sends_before_loan = SENDS_AFTER_TAKING_BACK
        return False
    if ring_consumed(&link.ring, end) and shared_load(&link.mailbox.rings[link.ring_number - 1].declined) == end:
        link.sends_before_loan = SENDS_AFTER_TAKING_BACK
        return False
    link.peer.frames_sent += 1
    link.peer.backlog += data.size + MESSAGE_COST
    link.peer.backlog_messages += 1
    link.messages_sent += 1
    link.bytes_sent += data.size
    cdef Waiter waiter = Waiter(0, False, 0)
    while not ring_consumed(&link.ring, end):  # the receiver has lost its CPU in the middle of the copy
        if not progress():
            pause(&waiter, Condition.__new__(Condition), now() + 1e-6)
    return True


cdef bint read_soon(SharedLink link, uint64_t end, double seconds) except -1:
    """The receiver may be lending to this rank too."""
    cdef double deadline = 0
    cdef bint traffic
    cdef unsigned spins = 0
    while True:
        traffic = shared_traffic()  # first: a reply must stay in its ring until this rank has asked for it
        if ring_consumed(&link.ring, end):
            return True
        if traffic:
            drain_shared(False)
        spins += 1
        if spins % 16 == 0:
            if not deadline:
                deadline = now() + seconds
            elif now() > deadline:
                return False
        cpu_relax()


cdef int borrow_loan(SharedLink link, Loan* loan, int ring_index) except -1:
    cdef Mapping mapping = None
    try:
        mapping = my_segment.cached(loan.block_offset, <size_t>loan.block_pages * PAGE)
    except OSError:
        shared_store(&my_mailbox.rings[ring_index].declined, my_rings[ring_index].position + 1)
    if shared_replace32(&loan.state, LENT, TAKEN_BACK if mapping is None else BORROWED) and mapping is not None:
        link.consume(<char*>&loan.header, HEADER_SIZE)
        link.consume(mapping.address + loan.start, frame_size(&loan.header))
    return 0
