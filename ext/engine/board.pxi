# The fast path of small collectives among one node's ranks: each posts its part in its own mailbox, and
# reads all the others'. That takes one cache miss, or on a crowded node one turn of the scheduler.
#
# A rank's postings take turns. Nobody can be two rounds ahead of a rank that is still reading, so the posting after
# next is idle, and its owner can fetch it early. A rank never reads its own: that would take it from the others.

cdef enum:
    CALLS_BEFORE_BOARD = 8
    POSTING_PREFIX = 16
    TOO_LARGE = 0xffff
    REDUCED_BY_EACH = 64 * KiB  # above this, all reading everything costs more than a second round

cdef Board boards[BOARDS]  # never reused: a slow rank may still read the last posting of a freed communicator
cdef int boards_taken = 0
cdef uint64_t awaited_boards = 0  # a bit each


cdef inline Posting* posting_of(Board* board, int rank, int ahead=0) noexcept nogil:
    return board.postings[rank] + (board.round + ahead) % POSTINGS


cdef inline char* posted_bytes(Board* board, int rank) noexcept:
    cdef Posting* posting = posting_of(board, rank)
    if posting.size <= POSTING_SIZE:
        return posting.payload
    return bytes_of(my_segment, (<Piece*>posting.payload)[0])


cdef inline bint is_missing(Board* board, int rank) noexcept nogil:
    return rank != board.rank and shared_load(&posting_of(board, rank).round) < board.round


cdef inline int first_missing(Board* board) noexcept nogil:
    """A rank that has not posted in this round, or -1."""
    cdef int rank
    for rank in range(board.size):
        if is_missing(board, rank):
            return rank
    return -1


cdef inline bint a_board_is_full() noexcept nogil:
    cdef uint64_t rest = awaited_boards
    while rest:
        if first_missing(&boards[trailing_zeros(rest)]) < 0:
            return True
        rest &= rest - 1
    return False


cdef int set_up_board(Schedule s) except -1:
    """Collective. Every member comes to the same answer."""
    global boards_taken
    cdef Context context = s.context
    cdef Members members = context.local
    cdef int rank, index
    if context.inter or not 2 <= members.size <= CROWDED_BOARD_RANKS or "sm" not in transports or not all(
        [name >> 32 == my_job.jobid and name & 0xffffffff in my_job.slots for name in members.names]
    ) or (members.size > BOARD_RANKS and not (<Team>s.teams(-1)[0]).crowded):
        return 0
    index = boards_taken  # a second thread may take a board while Python runs above, so read this only now
    boards_taken = min(index + 1, <int>BOARDS)
    indexes = bytearray(members.size)
    allgather(new_schedule(context, True), bytes([index]), indexes, REGULAR)
    if max(indexes) < BOARDS:
        context.board = &boards[index]
        context.board.size, context.board.rank = members.size, members.rank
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
            set_up_board(s)
    return context.board != NULL


cdef int await_board(Schedule s, Board* board) except -1:
    global awaited_boards
    cdef Waiter waiter = Waiter(0, False, 0)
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


cdef inline bint suits_board(Schedule s, size_t size) except -1:
    """Call before `open`, with a size that all ranks agree on. A pair has nothing to gain from sharing a cell."""
    return size <= (CELL_PAYLOAD if s.context.local.size > 2 else POSTING_SIZE) and has_board(s)


cdef bint fills_without_this_cpu(Board* board, int cpu) noexcept:
    """On a crowded node, spin if all the missing ranks run elsewhere: nobody else here has anything to do."""
    cdef int rank
    for rank in range(board.size):
        if is_missing(board, rank) and posting_of(board, rank, -1).cpu == cpu:
            return False
    cdef double deadline = now() + YIELD_EVERY
    while first_missing(board) >= 0:
        if shared_traffic() or now() > deadline:
            return False
    return True


cdef inline bint fills_soon(Board* board, int cpu) noexcept:
    cdef int _
    if followers or watched:
        return False
    if crowded:
        return board.size == my_segment.ranks and fills_without_this_cpu(board, cpu)
    for _ in range(0 if contention else 32):
        if first_missing(board) < 0:
            return True
        cpu_relax()
    return False


cdef inline bint post_and_read(Schedule s, Data mine) except -1:
    """Post `mine` and wait for all. False if some rank's part had no room, so that all must use messages."""
    cdef Board* board = s.context.board
    cdef size_t line
    cdef int rank, cpu = sched_getcpu() if crowded else 0
    if board.unread:
        await_board(s, board)
    cdef bint fits = mine.parts is None and (
        mine.size <= POSTING_SIZE or (mine.size <= CELL_PAYLOAD and has_cell(my_segment)))
    cdef bint was_lending = board.lending
    cdef Piece previous = board.piece
    board.round += 1
    board.unread, board.lending = True, fits and mine.size > POSTING_SIZE
    cdef Posting* posting = posting_of(board, s.context.rank)
    if board.lending:
        (<Piece*>posting.payload)[0] = board.piece = fill_cell(my_segment, mine, mine.address, mine.size)
    elif fits and mine.size:
        memcpy(posting.payload, mine.address, mine.size)
    posting.signature, posting.size, posting.cpu = s.signature, mine.size if fits else TOO_LARGE, cpu
    shared_publish(&posting.round, board.round)
    for line in range(0 if crowded or board.lending or not fits else lines_for(POSTING_PREFIX + mine.size)):
        prefetch_to_write(<char*>posting_of(board, board.rank, 2) + line * LINE)
    if not fills_soon(board, cpu):
        await_board(s, board)
    board.unread = False
    if was_lending:
        done_with(my_segment, previous, 0)
    for rank in range(board.size):
        if rank == board.rank:
            continue
        posting = posting_of(board, rank)
        if posting.size <= POSTING_SIZE:
            prefetch_start(<char*>posting, POSTING_PREFIX + posting.size)
        if board.mailboxes[rank].sleeping:
            wake(board.mailboxes[rank])
        if posting.signature != s.signature or (s.exact and mine.size != posting.size != TOO_LARGE):
            raise s.context.error(errors.ERR_OTHER, disagreement(
                s.context.rank, s.signature, mine.size if s.exact else -1,
                rank, posting.signature, posting.size if s.exact and posting.size != TOO_LARGE else -1))
        fits &= posting.size != TOO_LARGE
    return fits


cdef inline object posted_object(Schedule s, int rank, Pickled mine):
    if rank == s.context.rank:
        return mine.load()
    cdef size_t size = posting_of(s.context.board, rank).size
    if pickler.custom_loads is not None:
        return pickler.custom_loads(posted_bytes(s.context.board, rank)[:size])
    return unpickle(posted_bytes(s.context.board, rank), size, None)


cdef inline bint reduces_on_board(Schedule s, Data whole, size_t share) except -1:
    return (s.operator.code != OP_USER and share * s.context.local.size <= REDUCED_BY_EACH and
            suits_board(s, whole.size))


cdef inline bint reduce_on_board(Schedule s, Data whole, size_t start, Data target) except -1:
    """Combine what all ranks have from `start` on. False if they must use messages."""
    cdef Board* board = s.context.board
    cdef bint intact = board.rank <= 1 or whole.address + start != target.address  # when its turn comes
    cdef char* total = NULL
    cdef char* operand
    cdef int rank
    if not post_and_read(s, whole):
        return False
    for rank in range(board.size):
        operand = (whole.address if rank == board.rank and intact else posted_bytes(board, rank)) + start
        if rank:
            combine_vectorised(s.operator.code, s.layout.element, target.address, total, operand, target.size)
        total = target.address if rank else operand
    return True


cdef inline bint collect_on_board(Schedule s, Data whole, size_t start, size_t size, Data target) except -1:
    """Put the `size` bytes that each rank has at `start` in a row. False if they must use messages."""
    cdef Board* board = s.context.board
    cdef int rank
    if not post_and_read(s, whole):
        return False
    for rank in range(board.size):
        memmove(target.address + rank * size,
                (whole.address if rank == board.rank else posted_bytes(board, rank)) + start, size)
    return True
