# Starting a send: eagerly, or as an offer.

cdef inline Send new_send(Context context, Process peer, int tag, Data data, int flags):
    cdef Send send = Send.__new__(Send)
    send.context, send.peer, send.tag, send.data, send.size = context, peer, tag, data, data.size
    send.flags = flags
    return send


cdef bint goes_eagerly(Link link, Data data, int flags) except -1:
    """For a message above the eager limit. Where there is room, a handshake would cost more than it saves."""
    cdef Process peer = link.peer
    cdef Region region = new_region(0, data.size, 1)
    return (
        data.size <= link.large_eager_limit and peer.backlog <= SMALL_BACKLOG and fits_window(peer, data.size)
        and link.queue is None and data.parts is None and not flags & (SYNCHRONOUS | RECEIVER_COPIES | SENDER_COPIES)
        and not link.expose(&region, data.address)  # one plain copy would beat two
        and not (peer.job.finished and <uint32_t>peer.name in peer.job.finished)  # it would drop it in silence
    )


cdef Send start_send(Context context, uint64_t channel, Process peer, int tag, Data data, int flags,
                     uint32_t signature):
    """Send a message. Returns None if that is already complete."""
    cdef Header header = Header(channel, context.rank, tag, <uint32_t>EAGER << 24 | <uint32_t>data.size, signature)
    cdef bint small = data.size <= EAGER_LIMIT and not flags & SYNCHRONOUS
    require_running()
    if peer.backlog > SMALLEST_WINDOW and not peer.gone:
        if flags & BLOCKING and peer.link.on_node and peer.backlog > comfortable_backlog(data.size):
            await_credit(peer, comfortable_backlog(data.size), signature != 0)
        if not small and peer.backlog > SMALL_BACKLOG:
            progress()  # credit may be waiting
    if peer.link is None:
        connect(peer)
    if current_call() != NULL:
        send_cause(current_call(), peer, signature != 0)
    if not fits_window(peer, data.size) and data.size <= LARGEST_EAGER and not flags & SYNCHRONOUS:
        seek_room(peer, data.size)
    enter_critical()
    try:
        return transmit(context, peer, &header, data, flags, small)
    finally:
        leave_critical()


cdef int connect(Process peer) except -1:
    enter_critical()
    try:
        if not peer.gone:
            route(peer)
    finally:
        leave_critical()
    return run_tasks()  # asks the daemon for a socket


cdef inline Send transmit(Context context, Process peer, Header* header, Data data, int flags, bint small):
    cdef Link link = peer.link
    cdef Send send
    if peer.gone or link.failure is not None:
        return undeliverable(new_send(context, peer, header.tag, data, flags), small)
    link.messages_sent += 1
    link.bytes_sent += data.size
    if small and data.parts is not None:
        data = flattened(data)
    if not (fits_window(peer, data.size) if small else goes_eagerly(link, data, flags)):
        data = set_aside(data) if flags & OVERWRITTEN else data
        send = new_send(context, peer, header.tag, data, flags | (THROTTLED if small else 0))
        offer(send, header)
        return send
    if not flags & BLOCKING:
        link.note_burst()
    else:
        uncork_links()
    path_counts.eager += 1
    peer.backlog += data.size + MESSAGE_COST
    cdef Frame frame = link.send(header, data.address, data)
    if frame is None:
        return None
    if flags & OVERWRITTEN:
        frame.owner = set_aside(data)
        frame.payload = frame.owner.address
    frame.operation = send = new_send(context, peer, header.tag, data, flags)
    send.frames = 1
    return send


cdef Data set_aside(Data data):
    if not data.unwritten:
        return copy_of(data.address, data.size)
    data.write_out()
    return data


cdef Send undeliverable(Send send, bint small):
    cdef Process peer = send.peer
    if peer.job.died or not peer.gone:
        send.fail(errors.ERR_PROC_ABORTED, f"cannot send to {peer}: "
                  f"{peer.link.failure if peer.job.ended is None else 'its job ' + peer.job.ended}")
    elif small:
        return None
    else:
        send.refused = True
    return send
