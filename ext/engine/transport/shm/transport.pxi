# The `sm` transport's part in progress, and in the life of a rank.

cdef set dead_jobs = set()  # the ids of those that may have left an unfinished record in the inbox


@cython.final
@cython.internal
cdef class SharedTransport(Transport):
    cdef Link link_to(self, Process peer):
        return shared_link(peer.name) if "sm" in allowed_transports else None

    cdef Data for_many(self, Data data):
        if data.size <= tuning.multicast_from or data.parts is not None or my_segment is None:
            return data
        cdef Multicast copy = Multicast.__new__(Multicast)
        copy.address, copy.size, copy.owner, copy.continued = data.address, data.size, data, is_continued(data)
        return copy

    cdef bint poll(self, bint skip_early) except -1:
        global reply_line
        while dead_jobs and inbox_writer(&my_inbox) in dead_jobs:
            inbox_consume(&my_inbox)
        cdef bint moved = read_queues(skip_early)
        if reply_line != NULL:
            # Take that line from the peer while Python runs. Any earlier, the peer's polling would have it back.
            prefetch_to_write(reply_line)
            reply_line = NULL
        return moved

    cdef bint has_traffic(self) noexcept nogil:
        cdef int index
        for index in range(rings_in_use):
            if ring_ready(&my_rings[index]):
                return True
        return inbox_ready(&my_inbox)

    cdef void announce_sleep(self, bint asleep) noexcept:
        shared_store(&my_mailbox.sleeping, AWAKE if not asleep else ASLEEP_FOR_ROOM if backlogged else ASLEEP)
        for link in backlogged if asleep else ():
            if type(link) is SharedLink:
                shared_store(&(<SharedLink>link).mailbox.room_wanted, True)

    cdef int keep_up(self, double time) except -1:
        for link in shared_links.values():
            (<SharedLink>link).review_ring(time)
        return 0

    cdef int job_died(self, Job job) except -1:
        if job in segments:
            dead_jobs.add(job.jobid)
        return 0

    cdef int forget(self, Job job) except -1:
        if my_segment is not None:
            release_rings_of(job)
        for peer in job.peers.values():
            shared_links.pop((<Process>peer).name, None)
        job.local_ranks.clear()
        segments.pop(job, None)
        return 0

    cdef int finish(self) except -1:
        for segment in segments.values():
            release_cache(segment)
        return 0


cdef Transport shared_transport = SharedTransport()
transports.append(shared_transport)


cdef bint shares_my_segment(uint64_t name) except -1:
    return "sm" in allowed_transports and name >> 32 == my_job.jobid and <uint32_t>name in my_job.local_ranks


def share_memory(Job job, int fd, vpids):
    """Map the segment of `job`, whose ranks on this node are `vpids`, and take over `fd`."""
    global tuning
    segments[job] = segment = Segment(fd, len(vpids))
    job.local_ranks = {vpid: local_rank for local_rank, vpid in enumerate(vpids)}
    dead_jobs.discard(job.jobid)
    cdef Tuning chosen = tuning_for(len(vpids), job.oversubscribed)
    job.oversubscribed = chosen.oversubscribed
    if job is my_job:
        tuning = chosen
        open_mailbox(segment, job.local_ranks[<uint32_t>my_name])
        add_poller(shared_transport)
