# What the Python runtime tells the engine: start, meet a job, finish.

def start(Job job, uint32_t vpid, Py_ssize_t size, allowed, double timeout, owner):
    """Become rank `vpid` of `job`. `owner` has `paths`, `stalled()` and `keeps_waiting()`."""
    global my_name, my_job, transports, runtime, poller, doorbell, doorbell_size, unusable, backlog_limit, link_timeout
    cdef sockaddr unnamed = sockaddr(AF_UNIX)
    my_name = <uint64_t>job.jobid << 32 | vpid
    jobs[job.jobid] = my_job = job
    transports = frozenset(allowed)
    runtime, link_timeout = owner, timeout
    backlog_limit = max(MiB, min(backlog_limit, <size_t>256 * MiB // size))
    poller = epoll_create1(EPOLL_CLOEXEC)
    doorbell = socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0)
    doorbell_size = sizeof(doorbell_address)
    # The kernel picks the name, so nobody can take it first. What arrives there is never read.
    if poller < 0 or doorbell < 0 or bind(doorbell, &unnamed, sizeof(unnamed.sa_family)) or (
        getsockname(doorbell, <sockaddr*>doorbell_address, &doorbell_size)
    ):
        PyErr_SetFromErrno(OSError)
    watch_fd(EPOLL_CTL_ADD, doorbell, EPOLLIN)
    unusable = None


def add_job(Job job):
    jobs[job.jobid] = job
    dead_writers.discard(job.jobid)


def find_job(jobid):
    return jobs.get(jobid)


def running_jobs():
    return list(jobs.values())


def share_memory(Job job, int fd, vpids):
    """Map the segment of `job`, whose ranks on this node are `vpids`, and take over `fd`."""
    global crowded
    job.segment = Segment(fd, len(vpids))
    job.slots = {vpid: slot for slot, vpid in enumerate(vpids)}
    if job is my_job:
        open_mailbox(job.segment, job.slots[<uint32_t>my_name])
        crowded = job.crowded


def expect_sockets():
    global networked
    networked = True


def open_link(uint64_t name):
    """The Peer of that name, with its link chosen."""
    cdef Peer peer = find_peer(name)
    connect(peer)
    return peer


def drain():
    """Take in what has arrived."""
    global last_tick
    for _ in range(100_000):  # others may never stop sending
        skip_dead_writers()
        last_tick = -1
        if not progress():
            break


def discard_unreceived(Context context):
    discard_on(context.id)


def finish(listeners, bint failed):
    """Take no more messages, and tell every peer of the jobs in `listeners` that was sent one."""
    global finished
    cdef Arrival arrival
    cdef Job job
    cdef Peer peer
    enter_critical()
    try:
        finished = True
        for job in jobs.values():
            if job.segment is not None:
                release_stock(job.segment)
        for arrival in items_in(&unexpected, True):
            if arrival.header.channel & 3 == POINT_TO_POINT or frame_kind(&arrival.header) == OFFER:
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
    cdef Peer peer
    if job.offers:
        return True
    for peer in job.peers.values():
        if peer.link is not None and not peer.link.failure and (peer.awaits_farewell or peer.link.queue is not None):
            return True
    return False


def completed_sends_need_this_rank():
    """Whether a send that the program takes for done is still in this process's memory."""
    cdef Operation send
    cdef Link link
    cdef Frame frame
    cdef FabricLink remote
    for send in offered.values():
        if send.manner & BUFFERED:
            return True
    for link in backlogged:
        for frame in link.queue[link.queue_start:]:
            if frame.operation is not None and frame.operation.manner & BUFFERED:
                return True
    for remote in fabric_links:
        if remote.connected and remote.route.in_flight and not remote.peer.gone:
            return True
    return False


def awaits_other_families():
    """Whether an operation is pending with a job that has other daemons, even on a communicator that was freed."""
    cdef Operation operation
    cdef Job job
    cdef Link link
    cdef list involved = [link.peer.job for link in list(backlogged)]
    if all([job.related for job in list(jobs.values())]):
        return False
    for operation in [*offered.values(), *fetching.values()]:
        involved.append(operation.peer.job)
    for operation in items_in(&posted, False):
        involved += (<Receive>operation).senders.jobs.values()
    return any([not job.related and job.ended is None for job in involved])


def count_frames():
    """How many this rank has sent to, and received from, the ranks of its family that still answer."""
    cdef Job job
    cdef Peer peer
    cdef list peers = [peer for job in jobs.values() if job.related for peer in job.peers.values() if not peer.gone]
    return sum([peer.frames_sent for peer in peers]), sum([peer.frames_received for peer in peers])


def wake_waiters():
    stir()


def stop(str reason, bint forked):
    """Close this process's descriptors, without shutting any down: after a fork the parent still uses them."""
    global unusable, poller, doorbell, claimed_on_node, claimed_alone
    unusable = reason
    if forked:
        forget_threads()
        claimed_on_node = &claimed_alone  # the claim on the node's budget is the parent's
        claimed_alone = claimed_bytes
    else:
        use_spare_budget(&claimed_alone)
        stir()
    close(poller)
    close(doorbell)
    poller = doorbell = -1
    for handler in list(sockets.values()):
        if type(handler) is TcpLink:
            (<TcpLink>handler).close()
    sockets.clear()
