# Under --profile: who kept a call waiting. No clock is compared with another node's.
#
# A call is blamed on the peer whose message ended its last long wait. That peer may itself have been waiting until just
# before, as a tree's inner ranks do. It then says so in a CAUSE ahead of its message, and the blame passes on.

cdef double LONG_WAIT = 0.5e-3  # a shorter one is nobody's fault
cdef double NEGLIGIBLE = 0.05  # of a wait

cdef struct Cause:
    double time  # when it was made, or received
    float waited, age  # the sender's latest long wait, and the time since. The first is 0 if it passes nothing on.
    uint32_t culprit, culprit_site  # of that wait
    uint32_t site  # where the sender is

cdef Cause hindrance  # this rank's latest long wait


@cython.no_gc
@cython.final
@cython.internal
cdef class Causes:
    """What has passed between this rank and one peer."""

    cdef Cause received
    cdef double sent_at
    cdef uint32_t sent_site


cdef inline Causes causes_of(Process peer):
    if peer.causes is None:
        peer.causes = Causes()
    return <Causes>peer.causes


cdef inline void end_stretch(Call* call) noexcept:
    """A stretch is a time in which no byte moved. Short ones belong to a transfer."""
    if call.stretch >= LONG_WAIT:
        call.episode += call.stretch
    call.stretch = 0


cdef void blame(Call* call, Process peer, Cause* cause, Fault fault) noexcept:
    """That peer has ended the wait so far."""
    global hindrance
    end_stretch(call)
    cdef double episode = call.episode
    call.episode = 0
    if episode <= NEGLIGIBLE * call.blamed or fault == NO_FAULT or peer.job is not my_job or peer.name == my_name:
        return
    cdef bint passed_on = cause.time >= call.start and cause.waited > NEGLIGIBLE * episode and cause.age < episode / 4
    if passed_on and cause.culprit == <uint32_t>my_name:  # the peer is only just getting over this rank's lateness
        return
    call.blamed += episode
    call.fault, call.culprit = fault, cause.culprit if passed_on else <uint32_t>peer.name
    call.culprit_site = cause.culprit_site if passed_on else (
        call.site_id if fault == LATE_FOR_COLLECTIVE else cause.site if fault == LATE_TO_SEND else 0)
    hindrance = Cause(call.clock, call.blamed, 0, call.culprit, call.culprit_site, 0)


cdef inline void settle_blame(Call* call) noexcept:
    if call.endings_seen == endings:
        return
    call.endings_seen = endings
    if call.stretch < LONG_WAIT and not call.episode:
        call.stretch = 0
        return
    cdef Causes causes = causes_of(first_ender)
    blame(call, first_ender, &causes.received, LATE_FOR_COLLECTIVE if call.is_collective else first_fault)


cdef inline void begin_idling(Call* call, bint continued, bint collective) noexcept:
    global ender_known
    settle_blame(call)
    ender_known = False
    call.idling, call.is_collective = True, collective
    if not continued or not call.idle_until:
        end_stretch(call)
        call.idle_until = call.clock = now()


cdef inline void end_idling(Call* call) noexcept:
    cdef double time = now()
    call.stretch += time - call.idle_until
    call.waiting += time - call.idle_until
    call.idling, call.idle_until, call.clock = False, time, time


cdef Cause own_cause(Call* call) noexcept:
    settle_blame(call)
    cdef Cause cause = hindrance
    cause.time, cause.age, cause.site = call.clock, call.clock - hindrance.time, call.site_id
    if cause.age > NEGLIGIBLE * cause.waited:
        cause.waited = 0
    return cause


cdef int send_cause(Call* call, Process peer, bint collective) except -1:
    """Ahead of a message, if the peer may have waited long for it and there is something new to say."""
    cdef Causes causes = causes_of(peer)
    cdef Cause cause = own_cause(call)
    cdef bint rested = call.clock - causes.sent_at >= LONG_WAIT
    causes.sent_at = call.clock
    if rested and peer.job is my_job and (cause.waited or not (collective or causes.sent_site == cause.site)):
        causes.sent_site = cause.site
        notify(peer, CAUSE, 0, 0, copy_of(<char*>&cause, sizeof(Cause)))
    return 0


cdef int on_cause(Process peer, uint64_t id, uint64_t value, Data payload) except -1:
    cdef Causes causes = causes_of(peer)
    if payload.size == sizeof(Cause):
        memcpy(&causes.received, payload.address, sizeof(Cause))
        causes.received.time = now()
    return 0


handle_notice(CAUSE, on_cause)
