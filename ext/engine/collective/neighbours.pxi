# Neighbourhood collectives: an exchange along the edges of a communicator's topology.

@cython.final
@cython.internal
cdef class Neighbours:
    cdef list sources, destinations  # PROC_NULL beyond a grid's edge
    cdef bint opposite


cdef inline Neighbours neighbours_in(Context context):
    cdef Neighbours found
    if context.neighbours is None:
        if context.topology is None:
            raise context.error(errors.ERR_TOPOLOGY, "this communicator has no topology")
        found = Neighbours()
        found.sources, found.destinations = context.topology.neighbours(context.rank)
        found.opposite = context.topology.has_directions
        context.neighbours = found
    return <Neighbours>context.neighbours


cdef int exchange_with(Schedule s, Neighbours neighbours, list outgoing, list incoming) except -1:
    """In a grid, what is sent in one direction arrives from the opposite one, even where one rank lies in both."""
    cdef Py_ssize_t index, place
    cdef int rank
    s.exact = False
    for index in range(len(outgoing)):
        rank = neighbours.destinations[index]
        if rank != PROC_NULL:
            s.send(outgoing[index], rank)
    for index in range(len(incoming)):
        place = index ^ neighbours.opposite
        rank = neighbours.sources[place]
        if rank != PROC_NULL:
            s.receive(incoming[place], rank)
    return 0


cdef Schedule neighbour_allgather(Schedule s, sendbuf, recvbuf, int form):
    cdef Neighbours neighbours = neighbours_in(s.context)
    cdef Blocks target = parse_per_rank(s, recvbuf, form, True, len(neighbours.sources))
    cdef Data mine = clear_of(parse_buffer(sendbuf, False), target.reach())
    if len(neighbours.destinations) > 2:
        mine = for_many(mine)
    s.open(NEIGHBOUR_ALLGATHER)
    exchange_with(s, neighbours, [mine] * len(neighbours.destinations), target.as_messages(True))
    s.done_sending(mine)
    return s.finish()


cdef Schedule neighbour_alltoall(Schedule s, sendbuf, recvbuf, int form):
    cdef Neighbours neighbours = neighbours_in(s.context)
    cdef Blocks target = parse_per_rank(s, recvbuf, form, True, len(neighbours.sources))
    cdef Blocks source = parse_per_rank(s, sendbuf, form, False, len(neighbours.destinations))
    cdef list outgoing = source.listed_clear_of(target.reach(), -1)
    s.open(NEIGHBOUR_ALLTOALL)
    exchange_with(s, neighbours, outgoing, target.as_messages(True))
    return s.finish()


cdef list exchange_objects(Schedule s, obj, int kind):
    cdef Neighbours neighbours = neighbours_in(s.context)
    cdef Py_ssize_t count = len(neighbours.destinations)
    cdef list outgoing = [pickled(obj)] * count if kind == NEIGHBOUR_ALLGATHER else pickled_for_each(count, obj)
    cdef list incoming = awaited_from_each(len(neighbours.sources))
    s.open(kind | OF_OBJECTS)
    exchange_with(s, neighbours, outgoing, incoming)
    s.finish()
    return loaded(incoming)
