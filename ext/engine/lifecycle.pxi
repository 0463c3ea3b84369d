# What the Python runtime tells the engine: start, meet a job, lose one, finish.

def start(Job job, uint32_t vpid, Py_ssize_t size, allowed, owner):
    """Become rank `vpid` of `job`. `owner` has `paths` and `stalled()`."""
    global my_name, my_job, transports, runtime, poller, doorbell, doorbell_size, unusable, backlog_limit
    cdef sockaddr unnamed = sockaddr(AF_UNIX)
    my_name = <uint64_t>job.jobid << 32 | vpid
    jobs[job.jobid] = my_job = job
    transports = frozenset(allowed)
    runtime = owner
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
    route(peer)
    run_chores()
    return peer


def lose_peer(Peer peer, str reason):
    """Fail all that is under way with a peer, and all that follows."""
    cdef Link link
    for link in peer.links:
        link.fail(reason)
    abandon_rendezvous(peer, reason)
    stir()


def drain():
    """Take in what has arrived."""
    global last_tick
    for _ in range(100_000):  # others may never stop sending
        skip_dead_writers()
        last_tick = -1
        if not progress():
            break


def end_job(Job job, str how, bint died):
    """Take in what `job` has sent, then let go of everything that it holds here."""
    global dead_jobs
    cdef Peer peer
    cdef Arrival arrival
    if job.ended is not None:
        return
    if died and job.segment is not None:
        dead_writers.add(job.jobid)
    drain()
    if job.ended is not None:
        return
    job.ended, job.died = how, died
    dead_jobs += died
    del jobs[job.jobid]
    for peer in list(job.peers.values()):
        job.history[<uint32_t>peer.name] = [
            (link.transport, link.interface, "failed" if died else "used" if link.messages_sent else "connected",
             link.messages_sent, link.bytes_sent) for link in peer.links
        ]
        lose_peer(peer, f"{peer} is gone: its job {how}")
        peer.awaits_farewell = False
        peer.link = peer.shared = peer.fabric = None
        peer.links = []
    if died:
        for arrival in all_unexpected():
            if arrival.peer.job is job and arrival.header.channel & 3 != POINT_TO_POINT:
                take_unexpected(arrival)
    if my_segment is not None:
        release_rings_of(job.jobid)
    job.peers.clear()
    job.slots.clear()
    job.segment = None
    stir()


def discard_unreceived(Context context):
    """Drop what was sent on a freed communicator and never received."""
    cdef Arrival arrival = find_unexpected(context.id, ANY_SOURCE, ANY_TAG)
    while arrival is not None:
        discard(arrival)
        arrival = find_unexpected(context.id, ANY_SOURCE, ANY_TAG)


cdef int discard(Arrival arrival) except -1:
    take_unexpected(arrival)
    return refuse(arrival) if frame_kind(&arrival.header) == OFFER else give_credit(arrival.peer, arrival.size)


def finish(listeners):
    """Take no more messages, and tell every peer of the jobs in `listeners` that was sent one."""
    global finished
    cdef Arrival arrival
    cdef Job job
    cdef Peer peer
    finished = True
    for job in jobs.values():
        if job.segment is not None:
            release_stock(job.segment)
    for arrival in all_unexpected():
        if arrival.header.channel & 3 == POINT_TO_POINT or frame_kind(&arrival.header) == OFFER:
            discard(arrival)
    for job in listeners:
        for peer in list(job.peers.values()):
            if peer.link is not None and peer.link.messages_sent and peer.name != my_name:
                peer.awaits_farewell = True
                notify(peer, FAREWELL, 0, 0)


def owes(Job job):
    """Whether a peer of `job` still needs this rank: to take its last messages, or to fetch one."""
    cdef Peer peer
    cdef Operation send
    for peer in job.peers.values():
        if peer.link is not None and not peer.link.failure and (peer.awaits_farewell or peer.link.queue is not None):
            return True
    for send in offered.values():
        if send.peer.job is job:
            return True
    return False


def wake_waiters():
    stir()


def stop(str reason):
    """Close this process's descriptors, without shutting any down: after a fork the parent still uses them."""
    global unusable, poller, doorbell, followers, watched
    unusable = reason
    close(poller)
    close(doorbell)
    poller = doorbell = -1
    followers, watched = 0, False
    for handler in list(sockets.values()):
        if type(handler) is TcpLink:
            (<TcpLink>handler).close()
    sockets.clear()
