# What the Python runtime tells the engine: start, meet a job, finish.

def start(Job job, uint32_t vpid, Py_ssize_t size, allowed, double timeout, owner):
    """Become rank `vpid` of `job`. `owner` has `paths`, `stalled()`, `keeps_waiting()` and `fail()`."""
    global my_name, my_job, allowed_transports, runtime, unusable, link_timeout, tuning
    tuning = tuning_for(1, False)
    my_name = <uint64_t>job.jobid << 32 | vpid
    jobs[job.jobid] = my_job = job
    allowed_transports = frozenset(allowed)
    runtime, link_timeout = owner, timeout
    job.size = size
    open_sockets()
    unusable = None


def add_job(Job job):
    job.size = job.record.size
    jobs[job.jobid] = job


def find_job(jobid):
    return jobs.get(jobid)


def running_jobs():
    return list(jobs.values())


def open_link(uint64_t name):
    """The Process of that name, with its link chosen."""
    cdef Process peer = find_peer(name)
    connect(peer)
    return peer


def finish(listeners, bint failed):
    """Take no more messages, and tell every peer of the jobs in `listeners` that was sent one."""
    global finished
    cdef Arrival arrival
    cdef Job job
    cdef Process peer
    end_background_progress()
    enter_critical()
    try:
        finished = True
        for transport in transports:
            (<Transport>transport).finish()
        for arrival in items_in(&unexpected, True):
            if arrival.header.channel & 3 == POINT_TO_POINT or type(arrival) is not EagerArrival:
                discard(arrival)
        for job in listeners:
            for peer in list(job.peers.values()):
                if peer.link is not None and peer.link.messages_sent and peer.name != my_name and not peer.gone:
                    peer.awaits_farewell = True
                    notify(peer, FAREWELL, 0, failed)
    finally:
        leave_critical()


def owes(Job job):
    """Whether a peer of `job` still needs this rank: to take its last messages, or to fetch one."""
    cdef Process peer
    if job.offers:
        return True
    for peer in job.peers.values():
        if peer.link is not None and not peer.link.failure and (peer.awaits_farewell or peer.link.queue is not None):
            return True
    return False


def completed_sends_need_this_rank():
    """Whether a send that the program takes for done is still in this process's memory."""
    cdef Send send
    cdef Link link
    cdef Frame frame
    for send in offered.values():
        if send.flags & BUFFERED:
            return True
    for link in backlogged:
        for frame in link.queue[link.queue_start:]:
            if type(frame.operation) is Send and (<Send>frame.operation).flags & BUFFERED:
                return True
    return any_transport_holds_sends()


def awaits_other_families():
    """Whether an operation is pending with a job that has other daemons, even on a communicator that was freed."""
    cdef Operation operation
    cdef Job job
    cdef Link link
    cdef list involved = [link.peer.job for link in list(backlogged)]
    if all([job.related for job in list(jobs.values())]):
        return False
    involved += [(<Send>send).peer.job for send in list(offered.values())]
    involved += [(<Fetch>fetch).receive.peer.job for fetch in list(fetching.values())]
    for operation in items_in(&posted, False):
        involved += (<Receive>operation).senders.jobs.values()
    return any([not job.related and job.ended is None for job in involved])


def count_frames():
    """How many this rank has sent to, and received from, the ranks of its family that still answer."""
    cdef Job job
    cdef Process peer
    cdef list peers = [peer for job in jobs.values() if job.related for peer in job.peers.values() if not peer.gone]
    return sum([peer.frames_sent for peer in peers]), sum([peer.frames_received for peer in peers])


def stop(str reason, bint forked):
    global unusable, claimed_on_node, claimed_alone
    end_background_progress(forked)
    unusable = reason
    if forked:
        forget_threads()
        claimed_on_node = &claimed_alone  # the claim on the node's budget is the parent's
        claimed_alone = claimed_bytes
    else:
        use_spare_budget(&claimed_alone)
        wake_waiters()
    close_sockets()
