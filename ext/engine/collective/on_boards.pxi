# Which collectives use a board, and what they do there. Each returns False if all ranks must use messages instead.

@cython.final
@cython.internal
cdef class Boards:
    """A communicator's. A pointer is NULL where there is none."""

    cdef Board* whole  # of all its ranks
    cdef Board* flat  # the same, if each of them should combine all the parts itself
    cdef bint oversubscribed
    cdef list teams  # for small reductions
    cdef Board* levels[MOST_LEVELS]  # of those teams


cdef Boards no_boards = Boards()


cdef inline bint is_few_in_one_segment(Context context) except -1:
    """Whether a message from each rank to each costs next to nothing. Even empty ones then show that sizes agree."""
    if context.in_one_segment is None:
        context.in_one_segment = not context.inter and context.local.size <= tuning.flat_ranks and all(
            [shares_my_segment(name) for name in context.local.names])
    return context.in_one_segment is True


cdef Board* take_board(Schedule s, Team team) except? NULL:
    """Collective over the team. Every member comes to the same answer."""
    global boards_taken
    cdef int i
    if not (team.on_node and 2 <= team.size <= MOST_BOARD_RANKS):
        return NULL
    names = [s.context.local.names[team.member(i)] for i in range(team.size)]
    if not all([shares_my_segment(name) for name in names]):
        return NULL
    cdef int number = boards_taken  # a second thread may take a board while Python runs above, so read this only now
    boards_taken = min(number + 1, <int>BOARDS)
    if not number:
        add_poller(BoardPoller())
    cdef Data numbers = new_data(team.size)
    numbers.address[team.index] = number
    if team.index != team.leader:
        s.send(numbers.slice(team.index, 1), team.member(team.leader))
    for i in range(team.size if team.index == team.leader else 0):
        if i != team.index:
            s.receive(numbers.slice(i, 1), team.member(i))
    s.wait()
    team_bcast(s, team, numbers)
    if BOARDS in numbers.address[:team.size]:
        return NULL
    cdef Board* board = &boards[number]
    board.size, board.index = team.size, team.index
    for i in range(team.size):
        board.ranks[i] = team.member(i)
        board.mailboxes[i] = my_segment.mailbox(my_job.local_ranks[names[i] & 0xffffffff])
        board.postings[i] = <Posting*>(<char*>board.mailboxes[i] + PAGE) + numbers.address[i] * POSTINGS
    return board


cdef Boards set_up_boards(Context context):
    """Collective."""
    cdef Schedule s = new_schedule(context, True)
    cdef Boards found = Boards()
    cdef Team team = s.everyone()
    cdef int level
    s.open(ALLGATHER)
    found.whole, found.teams = take_board(s, team), s.teams(0, nothing)
    if team.is_flat():
        found.flat, found.oversubscribed = found.whole, team.oversubscribed
    for level in range(0 if team.is_flat() else len(found.teams)):
        if (<Team>found.teams[level]).is_flat():
            found.levels[level] = take_board(s, found.teams[level])
    s.finish()
    return found


cdef inline Boards boards_for(Schedule s, size_t size):
    """Call before `open`, with a size that all ranks agree on. A pair has nothing to gain from sharing a cell."""
    cdef Context context = s.context
    if s.steps is not None or context.inter or size > (CELL_PAYLOAD if context.local.size > 2 else POSTING_SIZE):
        return no_boards
    if context.boards is None:
        context.small_collectives += 1
        if context.small_collectives <= tuning.board_after:
            return no_boards
        context.boards = set_up_boards(context)
    return <Boards>context.boards


cdef inline Boards boards_to_reduce(Schedule s, Data whole, size_t share):
    """A user's operation could run Python, and another thread's round, in the middle of reading a board."""
    cdef bint small = share <= tuning.small_collective or share * s.context.local.size <= REDUCED_BY_EACH
    return boards_for(s, whole.size) if small and s.operator.code != OP_USER else no_boards


cdef inline bint reduce_on_board(Schedule s, Board* board, Data whole, size_t start, Data target) except -1:
    """Combine what all members have from `start` on."""
    if board == NULL or not post_and_read(s, board, whole, True):
        return False
    cdef bint intact = board.index <= 1 or whole.address + start != target.address  # when its turn comes
    cdef char* total = NULL
    cdef char* operand
    cdef int index
    for index in range(board.size if target.size else 0):
        operand = (whole.address if index == board.index and intact else posted_bytes(board, index)) + start
        if index:
            combine_vectorised(s.operator.code, s.layout.element, target.address, total, operand, target.size)
        total = target.address if index else operand
    return True


cdef inline bint allreduce_on_boards(Schedule s, Boards found, Data mine, Data target) except -1:
    if found.flat != NULL:
        return reduce_on_board(s, found.flat, mine, 0, target)
    return found is not no_boards and mine.size <= tuning.small_collective and allreduce_by_levels(
        s, found, mine, target)


cdef bint allreduce_by_levels(Schedule s, Boards found, Data mine, Data target) except -1:
    """As `run_allreduce`, but a team that has a board uses it: once on the way up, and once on the way down."""
    cdef Team team
    cdef Board* board
    cdef Py_ssize_t level, levels = len(found.teams)
    for level in range(levels):
        team = found.teams[level]
        if reduce_on_board(s, found.levels[level], mine, 0, target):
            mine = target
        elif team.top:
            team_allreduce(s, team, mine, target)
        else:
            mine = team_reduce(s, team, mine, target)
    for level in range(levels - 1 - team.top, -1, -1):
        team, board = found.teams[level], found.levels[level]
        if board == NULL or not post_and_read(s, board, target if team.index == team.leader else nothing, False):
            team_bcast(s, team, target)
        elif team.index != team.leader:
            memcpy(target.address, posted_bytes(board, team.leader), target.size)
    return True


cdef inline bint collect_on_board(Schedule s, Board* board, Data whole, size_t start, size_t size,
                                  Data target) except -1:
    """Put the `size` bytes that each member has at `start` in a row."""
    cdef int index
    if board == NULL or not post_and_read(s, board, whole, True):
        return False
    for index in range(board.size):
        memmove(target.address + index * size,
                (whole.address if index == board.index else posted_bytes(board, index)) + start, size)
    return True


cdef inline object posted_object(Board* board, int index, Pickled mine):
    if index == board.index:
        return mine.load()
    cdef size_t size = posting_of(board, index).size
    cdef double start = begin_pickling()
    value = unpickle(posted_bytes(board, index), size, None) if pickler.custom_loads is None else (
        pickler.custom_loads(posted_bytes(board, index)[:size]))
    note_pickling(start, size, True)
    return value
