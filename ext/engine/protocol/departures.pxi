# What becomes of the operations with a rank or a job that has ended.

cdef int note_departure(Job job, uint32_t vpid, bint failed) except -1:
    global any_failure
    job.finished.add(vpid)
    if failed:
        job.failed.add(vpid)
        any_failure = True
    wake_waiters()
    return 0


cdef int on_farewell(Process peer, uint64_t id, uint64_t failed, Data unused) except -1:
    note_departure(peer.job, <uint32_t>peer.name, failed)
    return notify(peer, FAREWELL_SEEN, 0, 0)


cdef int on_farewell_seen(Process peer, uint64_t id, uint64_t value, Data unused) except -1:
    peer.awaits_farewell = False
    return 0


handle_notice(FAREWELL, on_farewell)
handle_notice(FAREWELL_SEEN, on_farewell_seen)


def ranks_departed(Job job, list departures):
    """Each is (vpid, whether it no longer answers, whether it failed)."""
    if any([gone for _, gone, _ in departures]):
        drain()  # they could not wait to hear that their messages had arrived
    enter_critical()
    try:
        for vpid, gone, failed in departures:
            note_departure(job, vpid, failed)
            if gone and vpid not in job.gone:
                job.gone.add(vpid)
                if vpid in job.peers:
                    part_from(job.peers[vpid], f"{job.peers[vpid]} has exited", True)
    finally:
        leave_critical()


cdef int part_from(Process peer, str reason, bint finished_well) except -1:
    """End all that is under way with a peer. If it `finished_well`, sends end as if it had turned them down."""
    cdef Link link
    cdef Send send
    cdef Fetch fetch
    peer.gone, peer.awaits_farewell = True, False
    for link in peer.links:
        if finished_well and link.queue is not None:
            drop_queue(link)
        if not finished_well or link.reader is not None:
            link.fail(reason)
    for send in list(offered.values()) if peer.job.offers else ():
        if send.peer is peer and finished_well:
            turn_down(send)
        elif send.peer is peer:
            close_offer(send)
            send.fail(errors.ERR_PROC_ABORTED, reason)
    for fetch in list(fetching.values()):
        if fetch.receive.peer is peer:
            fetch.abandon(errors.ERR_PROC_ABORTED, reason)
    return 0


cdef int drop_queue(Link link) except -1:
    cdef Frame frame
    for frame in link.queue[link.queue_start:]:
        if frame.operation is None:
            continue
        if frame_kind(&frame.header) == EAGER and frame.operation.size <= EAGER_LIMIT:
            frame.operation.complete()
        else:
            (<Send?>frame.operation).refused = True
    link.clear_queue()
    return 0


def end_job(Job job, str how, bint died):
    """Take in what `job` has sent, then let go of everything that it holds here."""
    if job.ended is not None:
        return
    for transport in transports if died else ():
        (<Transport>transport).job_died(job)
    drain()
    enter_critical()
    try:
        if job.ended is None:
            release_job(job, how, died)
    finally:
        leave_critical()


cdef int release_job(Job job, str how, bint died) except -1:
    global any_failure
    cdef Process peer
    cdef Arrival arrival
    job.ended, job.died = how, died
    any_failure |= died
    del jobs[job.jobid]
    for peer in list(job.peers.values()):
        job.history[<uint32_t>peer.name] = [
            (link.transport, link.interface, "failed" if died else "used" if link.messages_sent else "connected",
             link.messages_sent, link.bytes_sent) for link in peer.links
        ]
        part_from(peer, f"{peer} is gone: its job {how}", False)
        peer.link, peer.links, peer.offers = None, [], None
    if died:
        for arrival in items_in(&unexpected, True):
            if arrival.peer.job is job and arrival.header.channel & 3 != POINT_TO_POINT:
                take_unexpected(arrival)
    for transport in transports:
        (<Transport>transport).forget(job)
    job.peers.clear()
    wake_waiters()
    return 0
