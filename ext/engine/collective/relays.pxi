# Gathers and scatters of several nodes: the blocks go in bundles, by node and then along the tree.
#
# Between two groups, the tree of the many is rooted at their rank 0, whose parent is the root.

cdef inline size_t relay_limit(Schedule s) noexcept:
    """The more ranks there are, the more copying it is worth to spare the root a connection to each."""
    return min(tuning.relayed_up_to, <size_t>max(s.context.local.size, s.context.remote.size) * KiB)


cdef inline Tree tree_for(Schedule s, int root):
    return tree_through(s.teams(0 if s.context.inter else root))


cdef inline list bundles_from_children(Schedule s, Tree tree):
    return receive_bundles(s, [(<Branch>child).rank for child in tree.children])


cdef int relay_gather(Schedule s, Data mine, list blocks, int root) except -1:
    if root == ROOT:
        return s.then(take_gathered, (receive_bundles(s, [0], True), blocks))
    cdef Tree tree = tree_for(s, root)
    if blocks is None:
        send_up(s, tree, mine, root, relay_limit(s))
        return s.send(mine, root, True) if mine.size > relay_limit(s) else 0
    cdef list bundles = bundles_from_children(s, tree)
    if mine is not None:
        s.copy(blocks[root], mine)
    return s.then(take_gathered, (bundles, blocks))


cdef int send_up(Schedule s, Tree tree, Data mine, int root, size_t limit) except -1:
    """`root` is the rank of the remote group that the top of the tree sends to."""
    s.will_read([mine])
    return s.then(send_joined, (bundles_from_children(s, tree), mine, tree.parent, root, limit))


cdef int send_joined(Schedule s, tuple state) except -1:
    bundles, mine, parent, root, limit = state
    return s.send(joined(bundles, mine, s.context.rank, limit), root if parent == PROC_NULL else parent,
                  parent == PROC_NULL)


cdef int take_gathered(Schedule s, tuple state) except -1:
    cdef list blocks = state[1]
    cdef Entry entry
    cdef Data bundle
    for bundle in state[0]:
        entry = before_first(bundle)
        while next_entry(s, bundle, &entry):
            take_block_of(s, &entry, blocks[entry.source])
    return 0


cdef int relay_scatter(Schedule s, list blocks, Data mine, int root) except -1:
    cdef Tree tree = None if root == ROOT else tree_for(s, root)
    cdef int rank
    if blocks is None:
        bundles = receive_bundles(s, [root if tree.parent == PROC_NULL else tree.parent], tree.parent == PROC_NULL)
        return s.then(take_scattered, (tree, bundles[0], mine))
    s.will_read(blocks)
    s.then(hand_down, (tree, blocks, s.context.rank))
    for rank in range(len(blocks)):
        if rank != root and (<Data>blocks[rank]).size > relay_limit(s):
            s.send(blocks[rank], rank, True)
    return 0 if mine is None else s.copy(mine, blocks[root])


cdef int hand_down(Schedule s, tuple state) except -1:
    """Send each child the blocks of the ranks that it stands for. The root of an intercommunicator has no tree."""
    cdef Tree tree = state[0]
    cdef Branch child
    blocks, source = state[1:]
    if tree is None:
        return s.send(bundle_for(range(len(blocks)), blocks, source, relay_limit(s)), 0, True)
    for child in reversed(tree.children):
        targets = [rank for start, end in child.stretches for rank in s.nodes().ranks[start:end]]
        s.send(bundle_for(targets, blocks, source, relay_limit(s)), child.rank)
    return 0


cdef int take_scattered(Schedule s, tuple state) except -1:
    cdef Data bundle = state[1]
    cdef Entry entry = before_first(bundle), own = entry
    cdef dict blocks = {}
    while next_entry(s, bundle, &entry):
        if entry.target == s.context.rank:
            own = entry
        else:  # one that follows is too large for anyone to look for its bytes
            blocks[entry.target] = borrow(entry.start + sizeof(Label), entry.size, bundle)
    hand_down(s, (state[0], blocks, own.source))
    return take_block_of(s, &own, state[2])
