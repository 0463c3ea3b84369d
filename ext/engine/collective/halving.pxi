# Large reductions among many nodes, by recursive halving: each has about log2(n) partners rather than n - 1.
#
# The players are a power of two: each of the first few plays for the member after it too. Partners are first neighbours
# and then ever farther apart, so operands are combined in the team's order.

cdef inline bint is_too_large_for_mesh(Team team) noexcept:
    return not team.on_node and team.size > max(tuning.mesh_nodes, 2)


cdef inline int players_in(Team team) noexcept:
    return 1 << 63 - leading_zeros(team.size)


cdef inline int index_of_player(Team team, int player) noexcept:
    return player + min(player, team.size - players_in(team))


cdef inline int player_for(Team team, int index) noexcept:
    return max(index // 2, index - (team.size - players_in(team)))


cdef inline int mirrored(int player, int players) noexcept:
    """With its bits reversed. That is the piece that a player ends up with, and also the player that has a piece."""
    cdef int result = 0
    while players > 1:
        result, player, players = 2 * result + (player & 1), player >> 1, players >> 1
    return result


cdef inline Data pieces_in(Data data, list cuts, int first, int count):
    return data.slice(cuts[first], cuts[first + count] - cuts[first])


cdef bint halve(Schedule s, Team team, Data mine, Data work, list cuts) except -1:
    """Leave this player's piece of the result in `work`. `cuts` makes one per player. False if it sits out."""
    cdef int me = player_for(team, team.index), count = players_in(team), first = 0, bit = 1, partner
    cdef bint upper
    if index_of_player(team, me) != team.index:
        s.send(mine, team.member(team.index - 1))
        s.wait()
        return False
    if index_of_player(team, me + 1) > team.index + 1:
        s.receive_and_combine(work, mine, team.member(team.index + 1), False, False)
        mine = work
    while count > 1:
        count, upper, partner = count // 2, me & bit != 0, team.member(index_of_player(team, me ^ bit))
        s.send(pieces_in(mine, cuts, first + (0 if upper else count), count), partner)
        first += count if upper else 0
        s.receive_and_combine(pieces_in(work, cuts, first, count), pieces_in(mine, cuts, first, count), partner, upper,
                              False)
        s.wait()
        path_counts.halving += 1
        mine, bit = work, 2 * bit
    return True


cdef int allreduce_by_halving(Schedule s, Team team, Data mine, Data target) except -1:
    """The same partners then swap their results, in the reverse order."""
    cdef int me = player_for(team, team.index), players = players_in(team), count = 1, partner
    cdef int first = mirrored(me, players)
    cdef size_t piece, unit = s.layout.size or 1, items = mine.size // unit
    cdef list cuts = [items * piece // players * unit for piece in range(players + 1)]
    if not halve(s, team, mine, target, cuts):
        s.receive(target, team.member(team.index - 1))
        return s.wait()
    while count < players:
        partner = team.member(index_of_player(team, me ^ players // (2 * count)))
        s.receive(pieces_in(target, cuts, first ^ count, count), partner)
        s.send(pieces_in(target, cuts, first, count), partner)
        s.wait()
        first, count = first & ~count, 2 * count
    return s.send(target, team.member(team.index + 1)) if index_of_player(team, me + 1) > team.index + 1 else 0


cdef int reduce_scatter_by_halving(Schedule s, Team team, Data mine, list shares, Data result) except -1:
    """`shares` says where each member's begins. A player's piece is the shares of the members that one plays for."""
    cdef int index, player, players = players_in(team), piece = mirrored(player_for(team, team.index), players)
    cdef int holder = index_of_player(team, piece)
    cdef Data work = mine.blank() if index_of_player(team, player_for(team, team.index)) == team.index else None
    if halve(s, team, mine, work, [shares[index_of_player(team, player)] for player in range(players + 1)]):
        for index in range(index_of_player(team, piece), index_of_player(team, piece + 1)):
            if index == team.index:
                s.copy(result, pieces_in(work, shares, index, 1))
            else:
                s.send(pieces_in(work, shares, index, 1), team.member(index))
    if holder != team.index:
        s.receive(result, team.member(holder))
    return s.wait()
