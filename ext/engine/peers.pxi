# Who there is to talk to: jobs, their processes, groups of them, and communicators.

cdef dict jobs = {}  # jobid -> Job, while it runs
cdef bint any_failure = False  # a job has died or a rank has failed, so polls must ask whether they are in vain
cdef uint64_t my_name = 0
cdef Job my_job = None


@cython.no_gc
@cython.final
cdef class Job:
    """One job, this rank's own or one that it has met."""

    cdef readonly uint32_t jobid
    cdef public object record  # what the Python runtime knows of it
    cdef readonly str ended  # None while it runs; then how it ended
    cdef readonly bint died
    cdef readonly bint related  # it has the same daemons as this rank
    cdef public bint crowded  # it has more ranks on this node than CPUs
    cdef readonly dict peers  # vpid -> Peer, for those that were used
    cdef set finished  # vpids whose last message has arrived
    cdef set failed  # those of them that ended with an error
    cdef set gone  # those of them that no longer answer
    cdef Py_ssize_t offers  # of this rank's, which its ranks have yet to answer
    cdef readonly dict history  # once it has ended: vpid -> (transport, interface, state, messages, bytes)
    cdef Segment segment
    cdef dict slots  # vpid -> its region of the segment

    def __init__(self, uint32_t jobid, record, bint related=False):
        self.related = related
        self.jobid = jobid
        self.record = record
        self.peers = {}
        self.finished, self.failed, self.gone = set(), set(), set()
        self.slots = {}
        self.history = {}

    def shares_memory_with(self, vpid):
        return vpid in self.slots

    cdef Peer peer(self, uint32_t vpid):
        cdef Peer peer = self.peers.get(vpid)
        if peer is not None:
            return peer
        enter_critical()
        try:
            peer = Peer.__new__(Peer)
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
cdef class Peer:
    """Another process, or this one."""

    cdef readonly uint64_t name
    cdef readonly Job job
    cdef readonly Link link  # carries every frame whose order matters
    cdef readonly list links  # all, with those that only receive or carry bulk data
    cdef readonly bint gone
    cdef bint awaits_farewell
    cdef uint64_t frames_sent, frames_received
    cdef dict offers  # its unmatched ones, by id
    cdef int wanted  # posted receives that name it
    cdef SharedLink shared
    cdef FabricLink fabric
    cdef size_t backlog  # bytes sent eagerly that it has not yet matched
    cdef size_t backlog_messages
    cdef size_t credit  # bytes of its eager messages that were matched here, and not yet reported
    cdef size_t credit_messages

    cdef inline bint has_failed(self) except -1:
        return self.job.died or <uint32_t>self.name in self.job.failed

    def __str__(self):
        of_job = "" if self.job is my_job else f" of job {self.job.jobid:08x}"
        return f"rank {<uint32_t>self.name}{of_job}"


cdef Peer find_peer(uint64_t name):
    cdef Job job = jobs.get(name >> 32)
    return None if job is None else job.peer(<uint32_t>name)


@cython.final
cdef class Members:
    """An ordered set of processes. A Peer is made only for those that are used."""

    cdef readonly object names  # a range or a tuple
    cdef readonly int size
    cdef readonly int rank  # of this process, or UNDEFINED
    cdef readonly dict jobs
    cdef PyObject** peers

    def __init__(self, names):
        self.take(names)

    cdef int take(self, names) except -1:
        cdef Job job
        cdef uint64_t name, jobid = <uint64_t>-1
        cdef int rank
        cdef bint in_a_row = type(names) is range  # and so of one job
        self.names = names if in_a_row else tuple(names)
        self.size = len(self.names)
        self.rank = names.index(my_name) if in_a_row and my_name in names else UNDEFINED
        self.jobs = {}
        for rank in range(min(self.size, 1) if in_a_row else self.size):
            name = self.names[rank]
            if name == my_name:
                self.rank = rank
            if name >> 32 != jobid:
                jobid = name >> 32
                job = jobs.get(jobid) or self.jobs.get(jobid)
                if job is None:
                    job = Job(jobid, None)
                    job.ended = "has ended"
                self.jobs[jobid] = job
        self.peers = <PyObject**>calloc(self.size + 1, sizeof(PyObject*))
        if self.peers == NULL:
            raise MemoryError
        return 0

    def __dealloc__(self):
        cdef int i
        if self.peers != NULL:
            for i in range(self.size):
                Py_XDECREF(self.peers[i])
            free(self.peers)

    cdef inline Peer peer(self, int rank):
        if self.peers[rank] == NULL:
            self.meet(rank)
        return <Peer>self.peers[rank]

    cdef int meet(self, int rank) except -1:
        cdef uint64_t name = self.names[rank]
        cdef Peer peer = (<Job>self.jobs[name >> 32]).peer(<uint32_t>name)
        Py_INCREF(peer)
        self.peers[rank] = <PyObject*>peer
        return 0

    cdef str departure(self, int rank):
        """Why that member will send nothing more, or None."""
        cdef uint64_t name = self.names[rank]
        cdef Job job = self.jobs[name >> 32]
        if job.ended is not None:
            return f"its job {job.jobid:08x} {job.ended}"
        if <uint32_t>name not in job.finished:
            return None
        return "it has finished with an error" if <uint32_t>name in job.failed else "it has finished"

    cdef str casualty(self):
        cdef Job job
        for job in self.jobs.values():
            if job.died:
                return f"job {job.jobid:08x} {job.ended}"
        return None


cdef inline Members new_members(names):
    cdef Members members = Members.__new__(Members)
    members.take(names)
    return members


cdef enum:
    # Added to a context's id, which is a multiple of 4.
    POINT_TO_POINT = 0
    COLLECTIVE = 1
    WITHIN_GROUP = 2  # the part of an intercommunicator's collective that stays on one side
    REMEMBERED_COLLECTIVES = 16


cdef class Context:
    """The state of a communicator. A subclass gives `teams(root)` and may override `error`."""

    cdef readonly uint64_t id
    cdef readonly Members local, remote  # one object, except in an intercommunicator
    cdef readonly int rank
    cdef readonly bint inter
    cdef public object topology
    cdef public bint sole_receiver  # once this object is gone, nothing can receive what is sent to its id
    cdef int32_t sequence  # collectives begun, which is the tag of the latest
    cdef int unfinished  # collectives in progress
    cdef uint32_t signatures[REMEMBERED_COLLECTIVES]
    cdef dict teams_by_root
    cdef list last_teams
    cdef int last_root
    cdef Board* board
    cdef int small_collectives

    def __init__(self, uint64_t id, Members local, Members remote=None):
        self.id = id & ~<uint64_t>3
        self.local = local
        self.inter = remote is not None
        self.remote = remote if self.inter else local
        self.rank = local.rank

    def __dealloc__(self):
        if self.sole_receiver and unusable is None:
            close_channel(self.id)

    def error(self, code, text):
        """The exception to raise for an error on this communicator."""
        return MPIError(code, text)
