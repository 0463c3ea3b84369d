# Boards: the fast path of small collectives within a node. Each member of a team posts its part in its own shared
# memory, and reads all the others'. That takes one cache miss, or where ranks share CPUs one turn of the scheduler.
#
# A rank's postings take turns. Nobody can be two rounds ahead of a rank that is still reading, so the posting after
# next is idle, and its owner can fetch it early. A rank never reads its own: that would take it from the others.

cdef enum:
    POSTING_PREFIX = 16
    POSTING_SIZE = 560
    POSTINGS = 4
    BOARDS = 64  # the bits of a word; BOARD_AREA has room for them
    MOST_LEVELS = 8
    TOO_LARGE = 0xffff
    REDUCED_BY_EACH = 64 * KiB  # above this, all reading everything costs more than a second round

cdef struct Posting:
    uint64_t round
    uint32_t signature
    uint16_t size
    uint16_t cpu
    char payload[POSTING_SIZE]  # or if it is larger, a CellRange
    Cause cause  # under --profile
    char padding[32]  # to whole cache lines

cdef struct Board:  # this rank's view; its arrays are by the members' index in the team
    int size, index
    uint64_t round
    bint in_cell  # the latest posting is in `piece`
    CellRange piece
    bint unread  # the latest round was interrupted
    Posting* postings[MOST_BOARD_RANKS]
    Mailbox* mailboxes[MOST_BOARD_RANKS]
    int ranks[MOST_BOARD_RANKS]

cdef Board boards[BOARDS]  # never reused: a slow rank may still read the last posting of a freed communicator
cdef int boards_taken = 0
cdef uint64_t awaited_boards = 0  # a bit each


cdef inline Posting* posting_of(Board* board, int index, int ahead=0) noexcept nogil:
    return board.postings[index] + (board.round + ahead) % POSTINGS


cdef inline char* posted_bytes(Board* board, int index) noexcept:
    cdef Posting* posting = posting_of(board, index)
    if posting.size <= POSTING_SIZE:
        return posting.payload
    return bytes_of(my_segment, (<CellRange*>posting.payload)[0])


cdef inline bint is_missing(Board* board, int index) noexcept nogil:
    return index != board.index and shared_load(&posting_of(board, index).round) < board.round


cdef inline int first_missing(Board* board) noexcept nogil:
    """A member that has not posted in this round, or -1."""
    cdef int index
    for index in range(board.size):
        if is_missing(board, index):
            return index
    return -1


@cython.final
@cython.internal
cdef class BoardPoller(Poller):
    cdef bint has_traffic(self) noexcept nogil:
        cdef uint64_t rest = awaited_boards
        while rest and first_missing(&boards[trailing_zeros(rest)]) >= 0:
            rest &= rest - 1
        return rest != 0


@cython.no_gc
@cython.final
@cython.internal
cdef class BoardWait(Operation):
    cdef Schedule schedule
    cdef Board* board

    cdef str hopeless(self, bint waiting):
        cdef Members members = self.context.local
        cdef int index, rank
        for index in range(self.board.size):
            rank = self.board.ranks[index]
            if members.departure(rank) and is_missing(self.board, index) and (
                waiting or members.peer(rank).has_failed()
            ):
                return f"{name_collective(self.schedule.signature, -1)} cannot complete: rank {rank} has finished"
        return self.schedule.hopeless(waiting)

    cdef str describe(self):
        cdef int index = first_missing(self.board)
        return None if index < 0 else self.schedule.waiting_for(self.context.local.peer(self.board.ranks[index]))


cdef int await_board(Schedule s, Board* board) except -1:
    global awaited_boards
    cdef Waiter waiter = Waiter(0, False, 0)
    cdef BoardWait subject = BoardWait.__new__(BoardWait)
    cdef uint64_t bit = <uint64_t>1 << (board - boards)
    subject.schedule, subject.board, subject.context, subject.is_collective = s, board, s.context, True
    awaited_boards |= bit
    try:
        while first_missing(board) >= 0:
            step(&waiter, subject)
            subject.check()
    finally:
        awaited_boards &= ~bit
    if current_call() != NULL:
        blame_last_to_post(current_call(), s.context.local, board)
    return 0


cdef void blame_last_to_post(Call* call, Members members, Board* board) noexcept:
    cdef int index, last = 1 if board.index == 0 else 0
    if call.stretch < LONG_WAIT and not call.episode:
        return
    for index in range(board.size):
        if index != board.index and posting_of(board, index).cause.time > posting_of(board, last).cause.time:
            last = index
    blame(call, members.peer(board.ranks[last]), &posting_of(board, last).cause, LATE_FOR_COLLECTIVE)


cdef bint fills_without_this_cpu(Board* board, int cpu) noexcept:
    """Where ranks share CPUs, spin if all the missing ones run elsewhere: nobody else here has anything to do."""
    cdef int index
    for index in range(board.size):
        if is_missing(board, index) and posting_of(board, index, -1).cpu == cpu:
            return False
    cdef double deadline = now() + YIELD_EVERY
    while first_missing(board) >= 0:
        if any_traffic() or now() > deadline:
            return False
    return True


cdef inline bint fills_soon(Board* board, int cpu) noexcept:
    cdef int _
    if followers or watched:
        return False
    if tuning.oversubscribed:
        return board.size == my_segment.ranks and fills_without_this_cpu(board, cpu)
    for _ in range(0 if contention else 32):
        if first_missing(board) < 0:
            return True
        cpu_relax()
    return False


cdef inline bint post_and_read(Schedule s, Board* board, Data mine, bint same_sizes, bint willing=True) except -1:
    """Post `mine` and wait for all. False if a member had no room or was not `willing`: all must then use messages."""
    cdef size_t line
    cdef int index, cpu = sched_getcpu() if tuning.oversubscribed else 0
    if board.unread:
        await_board(s, board)
    cdef bint fits = willing and mine.parts is None and (
        mine.size <= POSTING_SIZE or (mine.size <= CELL_PAYLOAD and has_cell(my_segment)))
    cdef bint was_in_cell = board.in_cell
    cdef CellRange previous = board.piece
    path_counts.board += 1
    board.round += 1
    board.unread, board.in_cell = True, fits and mine.size > POSTING_SIZE
    cdef Posting* posting = posting_of(board, board.index)
    if board.in_cell:
        (<CellRange*>posting.payload)[0] = board.piece = fill_cell(my_segment, mine, mine.address, mine.size)
    elif fits and mine.size:
        memcpy(posting.payload, mine.address, mine.size)
    posting.signature, posting.size, posting.cpu = s.signature, mine.size if fits else TOO_LARGE, cpu
    if current_call() != NULL:
        posting.cause = own_cause(current_call())
    shared_publish(&posting.round, board.round)
    if fits and not (tuning.oversubscribed or board.in_cell):
        for line in range(lines_for(POSTING_PREFIX + mine.size)):
            prefetch_to_write(<char*>posting_of(board, board.index, 2) + line * LINE)
    if not fills_soon(board, cpu):
        await_board(s, board)
    board.unread = False
    if was_in_cell:
        finish_reading(my_segment, previous, 0)
    for index in range(board.size):
        if index == board.index:
            continue
        posting = posting_of(board, index)
        if posting.size <= POSTING_SIZE:
            prefetch_start(<char*>posting, POSTING_PREFIX + posting.size)
        wake(board.mailboxes[index])
        if posting.signature != s.signature or (same_sizes and mine.size != posting.size != TOO_LARGE):
            raise s.context.error(errors.ERR_OTHER, disagreement(
                s.context.rank, s.signature, mine.size if same_sizes else -1, board.ranks[index], posting.signature,
                posting.size if same_sizes and posting.size != TOO_LARGE else -1))
        fits &= posting.size != TOO_LARGE
    return fits
