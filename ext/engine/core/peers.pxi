# Who there is to talk to: jobs and their processes.

cdef dict jobs = {}  # jobid -> Job, while it runs
cdef bint any_failure = False  # a job has died or a rank has failed, so polls must ask whether they are in vain
cdef uint64_t my_name = 0
cdef Job my_job = None
cdef bint finished = False  # this rank takes no more messages


@cython.no_gc
@cython.final
cdef class Job:
    """One job, this rank's own or one that it has met."""

    cdef readonly uint32_t jobid
    cdef size_t size  # its ranks
    cdef public object record  # what the Python runtime knows of it
    cdef readonly str ended  # None while it runs; then how it ended
    cdef readonly bint died
    cdef readonly bint related  # it has the same daemons as this rank
    cdef public bint oversubscribed  # it has more ranks on this node than CPUs
    cdef readonly dict peers  # vpid -> Process, for those that were used
    cdef set finished  # vpids whose last message has arrived
    cdef set failed  # those of them that ended with an error
    cdef set gone  # those of them that no longer answer
    cdef Py_ssize_t offers  # of this rank's, which its ranks have yet to answer
    cdef readonly dict history  # once it has ended: vpid -> (transport, interface, state, messages, bytes)
    cdef dict local_ranks  # of those that share memory with this rank: vpid -> its place among them
    cdef public dict domains  # of those, on a large node: vpid -> (package, NUMA node, L3 cache)

    def __init__(self, uint32_t jobid, record, bint related=False):
        self.related = related
        self.jobid = jobid
        self.record = record
        self.peers = {}
        self.finished, self.failed, self.gone = set(), set(), set()
        self.local_ranks, self.domains, self.history = {}, {}, {}

    def shares_memory_with(self, vpid):
        return vpid in self.local_ranks

    cdef Process peer(self, uint32_t vpid):
        cdef Process peer = self.peers.get(vpid)
        if peer is not None:
            return peer
        enter_critical()
        try:
            peer = Process.__new__(Process)
            peer.name = <uint64_t>self.jobid << 32 | vpid
            peer.job, peer.links = self, []
            peer.gone = vpid in self.gone or self.ended is not None
            if self.ended is None:
                self.peers[vpid] = peer
        finally:
            leave_critical()
        return peer


@cython.no_gc
@cython.final
cdef class Process:
    """Another process, or this one."""

    cdef readonly uint64_t name
    cdef readonly Job job
    cdef readonly Link link  # carries every frame whose order matters
    cdef readonly list links  # all, with those that only receive or carry bulk data
    cdef readonly bint gone
    cdef bint awaits_farewell
    cdef uint64_t frames_sent, frames_received
    cdef object causes  # under --profile
    cdef dict offers  # its unmatched ones, by id
    cdef int wanted  # posted receives that name it
    cdef bint shares_memory
    # Flow control, in bytes. Towards it:
    cdef size_t backlog  # sent eagerly, and not yet credited
    cdef size_t window  # the most that the backlog may be; 0 until it is needed
    cdef bint asked_to_widen
    # From it:
    cdef size_t credit, credit_step  # what this rank has yet to report, and from how much on it does
    cdef size_t unmatched  # of its backlog, what waits here
    cdef size_t pooled  # what waits here besides
    cdef bint widened

    cdef inline bint has_failed(self) except -1:
        return self.job.died or <uint32_t>self.name in self.job.failed

    def __str__(self):
        of_job = "" if self.job is my_job else f" of job {self.job.jobid:08x}"
        return f"rank {<uint32_t>self.name}{of_job}"

    def __format__(self, spec):
        """str() checks for signals and collects garbage, which must not happen in a critical section."""
        return format(Process.__str__(self), spec)


cdef Process find_peer(uint64_t name):
    cdef Job job = jobs.get(name >> 32)
    return None if job is None else job.peer(<uint32_t>name)
