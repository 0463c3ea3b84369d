# Scans, of buffers and objects. They combine in rank order.

cdef int scan_in_a_row(Schedule s, Team team, Data mine, Data target) except -1:
    """The least work, which is what counts where ranks share CPUs."""
    if team.index:
        s.receive_and_combine(target, mine, team.member(team.index - 1), True, False)
    else:
        s.copy(target, mine)
    return s.send(target, team.member(team.index + 1)) if team.index + 1 < team.size else 0


cdef Data team_scan(Schedule s, Team team, Data mine, Data target, bint exclusive):
    """Recursive doubling. After each round, `window` covers the members up to this one, as far back as `reach`.

    Returns the inclusive result.
    """
    cdef int rank = team.index, size = team.size
    cdef int64_t reach = 1
    if not exclusive and s.exact and mine.size >= SMALL_BLOCK and team.oversubscribed:
        scan_in_a_row(s, team, mine, target)
        return target
    cdef Data earlier, again, window = mine.blank() if exclusive else target
    s.copy(window, mine)
    while reach < size:
        if rank + reach < size:
            s.send(window, team.member(rank + reach))
        if rank < reach:
            s.wait()
        elif not exclusive:
            s.receive_and_combine(window, window, team.member(rank - reach), True, True)
        else:
            earlier = mine.blank()
            s.receive(earlier, team.member(rank - reach))
            s.wait()
            if reach == 1:
                s.copy(target, earlier)
            else:
                again = mine.blank()  # a user's operation may change its operands
                s.copy(again, earlier)
                s.combine(target, again, target)
            s.combine(window, earlier, window)
        reach *= 2
    return window


cdef int scan_by_node(Schedule s, Data mine, Data target, bint exclusive) except -1:
    """Each node scans its own ranks, and then puts the total of the earlier nodes in front."""
    cdef NodeOrder nodes = s.nodes()
    cdef Team team = s.node_team()
    cdef Data total = team_scan(s, team, mine, target, exclusive), earlier = mine.blank()
    if team.size > 1 and team.index == team.size - 1:
        s.send(total, team.member(0))
    elif team.size > 1 and team.index == 0:
        total = mine.blank()
        s.receive(total, team.member(team.size - 1))
    s.wait()
    if team.index == 0:
        team_scan(s, nodes.of_leaders(s.context.rank), total, earlier, True)
    if nodes.node_of[s.context.rank] == 0:
        return 0
    team_bcast(s, team, earlier)
    s.wait()
    return s.copy(target, earlier) if exclusive and team.index == 0 else s.combine(target, earlier, target)


cdef int run_scan(Schedule s, Data mine, Data target, bint exclusive) except -1:
    if s.context.inter:
        raise s.context.error(errors.ERR_COMM, "a scan needs an intracommunicator")
    if s.goes_by_node(s.context.local.size) and s.nodes().is_rank_order and s.nodes().most > 1:
        return scan_by_node(s, mine, target, exclusive)
    team_scan(s, s.everyone(), mine, target, exclusive)
    return 0
