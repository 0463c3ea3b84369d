# All-to-alls of several nodes, where small blocks travel together rather than over a connection for each pair.
#
# The first ranks of all nodes form a lane, so do the second, and so on for as many as the smallest node has. Blocks go
# to their node within the sender's lane, by Bruck's algorithm, and then to their rank through shared memory.

cdef size_t routing_limit(Schedule s) except? 0:
    """Where nodes differ, a lane carries the blocks of several ranks, and so only smaller ones."""
    cdef NodeOrder nodes = s.nodes()
    return tuning.routed_up_to * nodes.fewest // nodes.most


cdef int run_routed(Schedule s, outgoing, incoming) except -1:
    """Both are Rows, or lists of objects."""
    s.will_read([(<Row>outgoing).whole] if type(outgoing) is Row else outgoing)
    return s.then(start_routing, (outgoing, incoming))


cdef int start_routing(Schedule s, tuple blocks) except -1:
    """Between two groups, a rank first hands all its blocks to one of the other group."""
    cdef Context context = s.context
    cdef Pickled own = bundle_for(range(context.remote.size), blocks[0], context.rank, routing_limit(s))
    if not context.inter:
        return join_lane(s, (blocks, [own]))
    s.send(own, context.rank % context.remote.size, True)
    return s.then(join_lane, (blocks, receive_bundles(s, range(context.rank, context.remote.size, context.local.size),
                                                      True)))


cdef int join_lane(Schedule s, tuple state) except -1:
    cdef NodeOrder nodes = s.nodes()
    cdef int place = nodes.place_of[s.context.rank]
    cdef list neighbours = nodes.ranks_on(nodes.node_of[s.context.rank])
    blocks, held = state
    if place >= nodes.fewest:
        s.send(joined(held), neighbours[place % nodes.fewest])
        return s.then(take_routed, (blocks, receive_bundles(s, neighbours[:nodes.fewest])))
    return s.then(route_further, (blocks, held + receive_bundles(s, neighbours[place + nodes.fewest::nodes.fewest]), 1))


cdef int route_further(Schedule s, tuple state) except -1:
    """One round. What this rank holds is for nodes that lie a multiple of `reach` ahead."""
    cdef NodeOrder nodes = s.nodes()
    cdef int rank = s.context.rank, node = nodes.node_of[rank], place = nodes.place_of[rank], digit
    cdef int64_t reach = state[2]
    cdef list senders = []
    if reach >= nodes.count:
        return route_on_node(s, state[0], state[1])
    cdef list bundles = sort_entries(s, state[1], min(<int>TREE_RADIX, (nodes.count - 1) // reach + 1), reach)
    for digit in range(1, len(bundles)):
        s.send(bundles[digit], nodes.ranks[nodes.starts[(node + digit * reach) % nodes.count] + place])
        senders.append(nodes.ranks[nodes.starts[(node - digit * reach + nodes.count) % nodes.count] + place])
    return s.then(route_further, (state[0], bundles[:1] + receive_bundles(s, senders), reach * TREE_RADIX))


cdef int route_on_node(Schedule s, tuple blocks, list held) except -1:
    cdef NodeOrder nodes = s.nodes()
    cdef int step, place = nodes.place_of[s.context.rank]
    cdef list neighbours = nodes.ranks_on(nodes.node_of[s.context.rank])
    cdef list bundles = sort_entries(s, held, len(neighbours), 0)
    for step in range(place + 1, place + len(neighbours)):
        s.send(bundles[step % len(neighbours)], neighbours[step % len(neighbours)])
    senders = neighbours[:place] + neighbours[place + 1:nodes.fewest]
    return s.then(take_routed, (blocks, [bundles[place]] + receive_bundles(s, senders)))


@cython.cdivision(True)
cdef list sort_entries(Schedule s, list bundles, int count, int reach):
    """Into `count` bundles: by a digit of the distance to their node, or if `reach` is 0 by their rank's place."""
    cdef NodeOrder nodes = s.nodes()
    cdef Data bundle, ends = new_data(count * sizeof(size_t))
    cdef size_t* sizes = <size_t*>ends.address
    cdef int key, here = nodes.node_of[s.context.rank]
    cdef list result = None
    cdef Entry entry
    for _ in range(2):  # first to find the sizes, and then to copy
        memset(sizes, 0, ends.size)
        for bundle in bundles:
            entry = before_first(bundle)
            while next_entry(s, bundle, &entry):
                key = (nodes.place_of[entry.target] % count if not reach else
                       (nodes.node_of[entry.target] - here + nodes.count) % nodes.count // reach % TREE_RADIX)
                if result is not None:
                    memcpy((<Data>result[key]).address + sizes[key], entry.start, entry.end - entry.start)
                sizes[key] += entry.end - entry.start
        result = result or [new_bundle(sizes[key]) for key in range(count)]
    return result


cdef int take_routed(Schedule s, tuple state) except -1:
    """The blocks that were only announced now go straight to their ranks."""
    cdef list expected = [None] * s.context.remote.size, large = expected[:]
    cdef size_t limit = routing_limit(s)
    cdef Data bundle
    cdef Entry entry
    cdef int rank
    outgoing, incoming = state[0]
    for bundle in state[1]:
        entry = before_first(bundle)
        while next_entry(s, bundle, &entry):
            if entry.follows:
                expected[entry.source] = incoming[entry.source]
            else:
                unbundle(s, &entry, incoming[entry.source])
    for rank in range(0 if type(outgoing) is Row and (<Row>outgoing).size <= limit else len(large)):
        if (<Data>outgoing[rank]).size > limit:
            large[rank] = outgoing[rank]
    return run_exchange(s, large, expected)
