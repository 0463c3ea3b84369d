# Starting a receive, and dropping the messages that nothing will ever receive.

cdef enum:
    REMEMBERED_CHANNELS = 4096

cdef uint64_t closed_channels[REMEMBERED_CHANNELS]  # the latest, for what is still on its way to them


cdef inline int start_receive(Receive receive, uint64_t channel) except -1:
    require_running()
    if receive.rank != ANY_SOURCE:
        receive.senders.peer(receive.rank)  # first: a finalizer that ran after the look could take in the message
    cdef Arrival arrival = find_unexpected(channel, receive.rank, receive.tag)
    if arrival is None:
        return post(receive, channel)
    take_unexpected(arrival)
    return receive_matched(receive, arrival)


cdef inline int receive_matched(Receive receive, Arrival arrival) except -1:
    enter_critical()
    try:
        return arrival.hand_to(receive)
    finally:
        leave_critical()


cdef inline bint is_unwanted(uint64_t channel) noexcept:
    return channel & 3 == POINT_TO_POINT and (
        finished or closed_channels[channel // 4 % REMEMBERED_CHANNELS] == channel)


cdef int close_channel(uint64_t channel) except -1:
    """Drop what was sent to a communicator that is gone, and never received."""
    closed_channels[channel // 4 % REMEMBERED_CHANNELS] = channel
    return discard_on(channel)


on_channel_closed = close_channel


cdef int discard_on(uint64_t channel) except -1:
    cdef Arrival arrival = find_unexpected(channel, ANY_SOURCE, ANY_TAG)
    while arrival is not None:
        discard(arrival)
        arrival = find_unexpected(channel, ANY_SOURCE, ANY_TAG)
    return 0


cdef int discard(Arrival arrival) except -1:
    take_unexpected(arrival)
    return arrival.decline()


def discard_unreceived(Context context):
    discard_on(context.id)


cdef inline bint has_valid_envelope(Link link) except -1:
    """A negative source or tag would be filed as a wildcard."""
    return (link.header.source >= 0 and link.header.tag >= 0) or link.broke("it carried a malformed frame")
