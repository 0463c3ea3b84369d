# MPI's matching rules, in constant time however deep the queues are.
#
# A posted receive is filed under its own (channel, source, tag), wildcards included. An unexpected
# message is filed under all four patterns that could ask for it. Each key keeps its order.

cdef struct Node:
    Node* next
    Node* previous
    PyObject* item  # NULL while the node is in no table
    uint64_t channel
    int32_t source
    int32_t tag

cdef struct Bucket:
    Node* first
    Node* last

cdef struct Table:
    Bucket* buckets
    size_t mask
    size_t count

cdef enum:
    WILD_SOURCE = 1
    WILD_TAG = 2
    PATTERNS = 4
    FEWEST_BUCKETS = 256

cdef Table posted = Table(<Bucket*>calloc(FEWEST_BUCKETS, sizeof(Bucket)), FEWEST_BUCKETS - 1, 0)
cdef Table unexpected = Table(<Bucket*>calloc(FEWEST_BUCKETS, sizeof(Bucket)), FEWEST_BUCKETS - 1, 0)
cdef size_t posted_with[PATTERNS]
cdef uint64_t postings = 0


cdef inline Bucket* bucket_of(Table* table, uint64_t channel, int32_t source, int32_t tag) noexcept:
    # Consecutive tags get neighbouring buckets, which share cache lines. The tag's higher bits are mixed in.
    cdef uint64_t key = (channel + (<uint64_t><uint32_t>source << 32) + (<uint32_t>tag >> 6)) * 0x9e3779b97f4a7c15ULL
    return &table.buckets[((key ^ key >> 32) * 0x9e3779b97f4a7c15ULL >> 32) + (tag & 63) & table.mask]


cdef inline void append_node(Table* table, Node* node) noexcept:
    cdef Bucket* bucket = bucket_of(table, node.channel, node.source, node.tag)
    node.next = NULL
    node.previous = bucket.last
    if bucket.last == NULL:
        bucket.first = node
    else:
        bucket.last.next = node
    bucket.last = node


cdef void resize(Table* table, size_t size) noexcept:
    cdef Table old = table[0]
    cdef size_t i
    cdef Bucket* buckets = <Bucket*>calloc(size, sizeof(Bucket))
    cdef Node* node
    cdef Node* following
    if buckets == NULL:
        return
    table.buckets, table.mask = buckets, size - 1
    for i in range(old.mask + 1):
        node = old.buckets[i].first
        while node != NULL:
            following = node.next
            append_node(table, node)
            node = following
    free(old.buckets)


cdef void shrink(Table* table) noexcept:
    if table.mask >= FEWEST_BUCKETS and table.count < table.mask // 16:
        resize(table, (table.mask + 1) // 4)


cdef inline void file_node(Table* table, Node* node, item, uint64_t channel, int32_t source, int32_t tag) noexcept:
    node.item, node.channel, node.source, node.tag = <PyObject*>item, channel, source, tag
    table.count += 1
    if table.count > 2 * table.mask:
        resize(table, 4 * (table.mask + 1))
    append_node(table, node)


cdef inline void unfile_node(Table* table, Node* node) noexcept:
    cdef Bucket* bucket = bucket_of(table, node.channel, node.source, node.tag)
    if node.previous == NULL:
        bucket.first = node.next
    else:
        node.previous.next = node.next
    if node.next == NULL:
        bucket.last = node.previous
    else:
        node.next.previous = node.previous
    node.item = NULL
    table.count -= 1


cdef inline PyObject* oldest(Table* table, uint64_t channel, int32_t source, int32_t tag) noexcept:
    cdef Node* node = bucket_of(table, channel, source, tag).first
    while node != NULL:
        if node.channel == channel and node.source == source and node.tag == tag:
            return node.item
        node = node.next
    return NULL


cdef inline int pattern_of(Node* node) noexcept:
    return WILD_SOURCE * (node.source == ANY_SOURCE) + WILD_TAG * (node.tag == ANY_TAG)


cdef inline int post(Receive receive, uint64_t channel) except -1:
    global postings
    cdef Process sender = None if receive.rank == ANY_SOURCE else receive.senders.peer(receive.rank)
    if sender is not None:
        sender.wanted += 1
    postings += 1
    receive.order = postings
    Py_INCREF(receive)
    file_node(&posted, &receive.node, receive, channel, receive.rank, receive.tag)
    posted_with[pattern_of(&receive.node)] += 1
    return 0


cdef inline void unpost(Receive receive) noexcept:
    unfile_node(&posted, &receive.node)
    posted_with[pattern_of(&receive.node)] -= 1
    if receive.node.source != ANY_SOURCE:
        (<Process>receive.senders.peers[receive.node.source]).wanted -= 1
    Py_DECREF(receive)


cdef inline Receive take_posted(Header* header):
    """The earliest posted receive that matches, or None."""
    cdef PyObject* best = NULL
    cdef PyObject* found
    cdef int pattern
    for pattern in range(PATTERNS):
        if posted_with[pattern]:
            found = oldest(&posted, header.channel, ANY_SOURCE if pattern & WILD_SOURCE else header.source,
                           ANY_TAG if pattern & WILD_TAG else header.tag)
            if found != NULL and (best == NULL or (<Receive>found).order < (<Receive>best).order):
                best = found
    if best == NULL:
        return None
    cdef Receive receive = <Receive>best
    unpost(receive)
    return receive


cdef inline void keep_unexpected(Arrival arrival) noexcept:
    cdef Header* header = &arrival.header
    cdef int pattern
    Py_INCREF(arrival)
    for pattern in range(PATTERNS):
        file_node(&unexpected, &arrival.nodes[pattern], arrival, header.channel,
                  ANY_SOURCE if pattern & WILD_SOURCE else header.source, ANY_TAG if pattern & WILD_TAG else header.tag)
    wake_waiters()


cdef inline Arrival find_unexpected(uint64_t channel, int source, int tag):
    cdef PyObject* found = oldest(&unexpected, channel, source, tag) if unexpected.count else NULL
    return None if found == NULL else <Arrival>found


cdef inline void take_unexpected(Arrival arrival) noexcept:
    cdef int pattern
    for pattern in range(PATTERNS):
        unfile_node(&unexpected, &arrival.nodes[pattern])
    Py_DECREF(arrival)


cdef list items_in(Table* table, bint exact):
    """With `exact`, only what is filed under no wildcard: that is each unexpected message once."""
    cdef list items = []  # first: making it may run a finalizer
    cdef size_t i
    cdef Node* node
    for i in range(table.mask + 1):
        node = table.buckets[i].first
        while node != NULL:
            if not exact or pattern_of(node) == 0:
                items.append(<object>node.item)
            node = node.next
    return items


def longest_chain():
    """For tests: the most posted receives that share a bucket."""
    cdef size_t i, length, longest = 0
    cdef Node* node
    for i in range(posted.mask + 1):
        node, length = posted.buckets[i].first, 0
        while node != NULL:
            node, length = node.next, length + 1
        longest = max(longest, length)
    return longest
