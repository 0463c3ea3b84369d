# The fast path of small collectives among one node's ranks: each posts its part in its own mailbox, and
# reads all the others'. That takes one cache miss, or on a crowded node one turn of the scheduler.
#
# A rank's two postings alternate: nobody can be two rounds ahead of a rank that is still reading.

cdef enum:
    CALLS_BEFORE_BOARD = 8
    TOO_LARGE = 0xffffffff

cdef Board boards[BOARDS]  # never reused: a slow rank may still read the last posting of a freed communicator
cdef int boards_taken = 0
cdef uint64_t awaited_boards = 0  # a bit each


cdef inline Posting* posting_of(Board* board, int rank) noexcept nogil:
    return board.postings[rank] + (board.round & 1)


cdef inline int first_missing(Board* board) noexcept nogil:
    """A rank that has not posted in this round, or -1."""
    cdef int rank
    for rank in range(board.size):
        if shared_load(&posting_of(board, rank).round) < board.round:
            return rank
    return -1


cdef inline bint a_board_is_full() noexcept nogil:
    cdef uint64_t rest = awaited_boards
    while rest:
        if first_missing(&boards[trailing_zeros(rest)]) < 0:
            return True
        rest &= rest - 1
    return False


cdef int set_up_board(Context context) except -1:
    """Collective. Every member comes to the same answer."""
    global boards_taken
    cdef Members members = context.local
    cdef int rank, index = boards_taken
    if context.inter or not 2 <= members.size <= BOARD_RANKS or "sm" not in transports or not all(
        [name >> 32 == my_job.jobid and name & 0xffffffff in my_job.slots for name in members.names]
    ):
        return 0
    boards_taken = min(index + 1, <int>BOARDS)
    indexes = bytearray(members.size)
    allgather(new_schedule(context, True), bytes([index]), indexes, REGULAR)
    if max(indexes) < BOARDS:
        context.board = &boards[index]
        context.board.size = members.size
        for rank in range(members.size):
            context.board.mailboxes[rank] = my_segment.mailbox(my_job.slots[members.names[rank] & 0xffffffff])
            context.board.postings[rank] = &context.board.mailboxes[rank].postings[indexes[rank]][0]
    return 0


cdef inline bint has_board(Schedule s) except -1:
    """Call before `open`, and only for what would go on a board."""
    cdef Context context = s.context
    if s.steps is not None:
        return False
    if context.board == NULL and context.small_collectives <= CALLS_BEFORE_BOARD:
        context.small_collectives += 1
        if context.small_collectives > CALLS_BEFORE_BOARD:
            set_up_board(context)
    return context.board != NULL


cdef int await_board(Schedule s, Board* board) except -1:
    global awaited_boards
    cdef Waiter waiter = Waiter(0, False)
    cdef uint64_t bit = <uint64_t>1 << (board - boards)
    awaited_boards |= bit
    s.board = board
    try:
        while first_missing(board) >= 0:
            step(&waiter, s)
            s.check()
    finally:
        awaited_boards &= ~bit
        s.board = NULL
    return 0


cdef inline bint post_and_read(Schedule s, Data mine) except -1:
    """Post `mine` and wait for all. False if some rank's part was too large, so that all must use messages."""
    cdef Board* board = s.context.board
    cdef Posting* posting
    cdef int rank, _
    cdef bint fits = mine.size <= POSTING_SIZE and mine.parts is None
    if board.unread:
        await_board(s, board)
    board.round += 1
    board.unread = True
    posting = posting_of(board, s.context.rank)
    if fits:
        memcpy(posting.payload, mine.address, mine.size)
    posting.signature, posting.size = s.signature, mine.size if fits else TOO_LARGE
    shared_publish(&posting.round, board.round)
    for _ in range(0 if crowded or contention or followers or watched else 16):
        if first_missing(board) < 0:
            break
        cpu_relax()
    else:
        await_board(s, board)
    board.unread = False
    for rank in range(board.size):
        posting = posting_of(board, rank)
        if board.mailboxes[rank].sleeping:
            wake(board.mailboxes[rank])
        if posting.signature != s.signature or (s.exact and posting.size != mine.size):
            raise s.context.error(errors.ERR_OTHER, disagreement(
                s.context.rank, s.signature, mine.size if s.exact else -1,
                rank, posting.signature, posting.size if s.exact else -1))
        fits &= posting.size != TOO_LARGE
    return fits


cdef inline object posted_object(Schedule s, int rank):
    cdef Posting* posting = posting_of(s.context.board, rank)
    if pickler.custom_loads is not None:
        return pickler.custom_loads(posting.payload[:posting.size])
    return unpickle(posting.payload, posting.size, None)


cdef inline bint reduces_on_board(Schedule s, Data mine) except -1:
    return mine.size <= POSTING_SIZE and s.operator.code != OP_USER and has_board(s)


cdef inline int allreduce_on_board(Schedule s, Data mine, Data target) except -1:
    cdef Board* board = s.context.board
    cdef int rank
    post_and_read(s, mine)
    for rank in range(1, board.size):
        combine_vectorised(s.operator.code, s.layout.element, target.address,
                           target.address if rank > 1 else posting_of(board, 0).payload,
                           posting_of(board, rank).payload, mine.size)
    return 0
