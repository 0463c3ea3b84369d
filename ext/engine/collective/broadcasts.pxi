# Broadcasts: down a tree through the teams, and large ones through a pipeline.

cdef inline int radix_for(Team team, Data data, bint combining) noexcept:
    """The fan-out of a tree. Every member must arrive at the same one, whether it knows the size yet or not."""
    # On a node, a broadcast of any size is written once for all of its readers.
    cdef bint small = type(data) is Pickled or data.size <= EAGER_LIMIT or (team.on_node and not combining)
    if combining and type(data) is Pickled and team.on_node and not team.oversubscribed:
        return 2  # a Python operation can take far longer than a message
    if team.is_flat() and (small or team.oversubscribed):  # a board combines in a row too, so both give the same bits
        return max(team.size, 2)
    return (8 if team.on_node else TREE_RADIX) if small else 2


cdef Data for_many(Data data):
    """What to send instead of `data`, to several ranks in a row."""
    if type(data) is Pickled:
        (<Pickled>data).encode()
    for transport in transports:
        data = (<Transport>transport).for_many(data)
    return data


cdef int team_bcast(Schedule s, Team team, Data data) except -1:
    cdef size_t start = 0
    if not (team.on_node and team.size > 2 and data.size > SLICE and type(data) is not Pickled):
        return pass_down(s, team, data)
    while start < data.size:
        pass_down(s, team, slice_of(data, start, SLICE))
        start += SLICE
    return 0 if team.index == team.leader else s.unpack(data)


@cython.cdivision(True)
cdef int pass_down(Schedule s, Team team, Data data) except -1:
    cdef int64_t digit, reach = 1, radix = radix_for(team, data, False)
    cdef int me = team.distance()
    while reach < team.size and me % (reach * radix) == 0:
        reach *= radix
    if me:
        s.receive(data, team.at_distance(me - me % (reach * radix)))
        s.wait()
    if reach > 1 and team.size > 2 and (s.steps is None or type(data) is not Pickled):  # or its size is still unknown
        data = for_many(data)
    while reach > 1:
        reach //= radix
        for digit in range(1, min(radix, (team.size - me + reach - 1) // reach)):
            s.send(data, team.at_distance(me + digit * reach))
    return s.done_sending(data)


cdef inline bint has_pipeline(Schedule s) except -1:
    return s.context.local.size > 2 and s.spans_nodes()


cdef int pass_along(Schedule s, Team team, Data piece, int64_t fan_out) except -1:
    """A stage of a pipeline. Unlike in `pass_down`, no rank sends more than `fan_out` copies."""
    cdef int64_t child, me = team.distance()
    if me:
        s.receive(piece, team.at_distance((me - 1) // fan_out))
        s.wait()
    for child in range(me * fan_out + 1, min((me + 1) * fan_out + 1, team.size)):
        s.send(piece, team.at_distance(child))
    return 0


cdef int bcast_in_slices(Schedule s, list teams, Data data) except -1:
    """A rank passes one slice on while the next is on its way. With enough slices to fill it, a chain is quickest."""
    cdef size_t start = 0, inner
    cdef Team team
    while start < data.size:
        for team in reversed(teams):
            if not team.on_node:
                pass_along(s, team, slice_of(data, start, NETWORK_SLICE),
                           1 if data.size >= <size_t>team.size * NETWORK_SLICE else 2)
                continue
            inner = start
            while inner < min(start + NETWORK_SLICE, data.size):
                pass_down(s, team, slice_of(data, inner, SLICE))
                inner += SLICE
        path_counts.pipelined_slice += 1
        start += NETWORK_SLICE
        if team.index == team.leader:
            s.wait()
    team = teams[len(teams) - 1]
    return 0 if team.index == team.leader else s.unpack(data)


cdef int bcast_down(Schedule s, list teams, Data data) except -1:
    cdef Py_ssize_t level
    if data.size >= PIPELINED_FROM and type(data) is not Pickled and teams and has_pipeline(s):
        return bcast_in_slices(s, teams, data)
    for level in range(len(teams) - 1, -1, -1):
        team_bcast(s, teams[level], data)
    return 0


cdef int bcast_within(Schedule s, Data data, int root) except -1:
    if type(data) is not Pickled or not has_pipeline(s):
        return bcast_down(s, s.teams(root, data), data)
    if s.context.rank == root:
        return s.then(announce_pickle, (data, root))
    bcast_down(s, s.teams(root, data), data)
    return s.then(await_sizes, (data, root))


cdef int announce_pickle(Schedule s, tuple state) except -1:
    """Only the root knows a pickle's size. For a large one it sends an empty message, its parts' sizes, and those."""
    cdef Pickled data = state[0]
    cdef list teams = s.teams(state[1], data)
    cdef Py_ssize_t index
    data.encode()
    if 0 < data.size < PIPELINED_FROM:
        return bcast_down(s, teams, data)
    cdef list parts = data.parts or [data.slice(0, data.size)]
    cdef Pickled sizes = sized(len(parts) * sizeof(uint64_t))
    for index in range(len(parts)):
        (<uint64_t*>sizes.address)[index] = (<Data>parts[index]).size
    bcast_down(s, teams, sized(0))
    bcast_down(s, teams, sizes)
    for part in parts:
        bcast_within(s, (<Data>part).slice(0, (<Data>part).size), state[1])
    return 0


cdef int await_sizes(Schedule s, tuple state) except -1:
    cdef Pickled data = state[0]
    if data.size:
        return 0
    cdef Pickled sizes = awaited()
    bcast_down(s, s.teams(state[1], sizes), sizes)
    return s.then(await_parts, (data, state[1], sizes))


cdef int await_parts(Schedule s, tuple state) except -1:
    cdef Pickled data = state[0], sizes = state[2]
    cdef size_t index
    cdef Data part
    cdef list parts = [new_data((<uint64_t*>sizes.address)[index]) for index in range(sizes.size // sizeof(uint64_t))]
    data.forget()
    data.size = 0
    for part in parts:
        data.size += part.size
        bcast_within(s, part, state[1])
    if len(parts) == 1:
        data.owner, data.address = part, part.address
    else:
        data.parts = parts
    return 0


cdef inline Pickled sized(size_t size):
    """A message whose size its receiver need not know."""
    cdef Pickled data = awaited()
    data.make_room(size)
    return data


cdef int run_bcast(Schedule s, Data data, int root) except -1:
    if not s.context.inter:
        return bcast_within(s, data, root)
    if root == ROOT:
        s.send(data, 0, True)
    elif root != PROC_NULL:
        if s.context.rank == 0:
            s.receive(data, root, True)
            s.wait()
        bcast_within(s, data, 0)
    return 0
