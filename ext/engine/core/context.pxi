# Groups of processes, and communicators.

@cython.final
cdef class Members:
    """An ordered set of processes. A Process object is made only for those that are used."""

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

    cdef inline Process peer(self, int rank):
        if self.peers[rank] == NULL:
            self.meet(rank)
        return <Process>self.peers[rank]

    cdef int meet(self, int rank) except -1:
        cdef uint64_t name = self.names[rank]
        cdef Process peer = (<Job>self.jobs[name >> 32]).peer(<uint32_t>name)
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
    PERSISTENT = 3
    REMEMBERED_COLLECTIVES = 16

cdef int (*on_channel_closed)(uint64_t channel) except -1  # a hook, called when nothing can receive there any more


cdef class Context:
    """The state of a communicator.

    A subclass gives `teams(root, small)`, `node_order()` and `spans_nodes()`, and may override `error`.
    """

    cdef readonly uint64_t id
    cdef readonly Members local, remote  # one object, except in an intercommunicator
    cdef readonly int rank
    cdef readonly bint inter
    cdef public object topology
    cdef public bint sole_receiver  # once this object is gone, nothing can receive what is sent to its id
    # For its collectives
    cdef int32_t sequence  # collectives begun, which is the tag of the latest
    cdef int unfinished  # collectives in progress
    cdef uint32_t signatures[REMEMBERED_COLLECTIVES]
    cdef dict teams_by_key
    cdef list last_teams
    cdef int64_t last_key
    cdef object nodes, spread, in_one_segment  # each None until a collective has asked
    cdef list rehearsed  # in a simulation, the collectives that wait to be played; otherwise None
    cdef object neighbours
    cdef dict partitioned  # how many such requests were made: by direction, rank and tag
    cdef object boards
    cdef int small_collectives

    def __init__(self, uint64_t id, Members local, Members remote=None):
        self.id = id & ~<uint64_t>3
        self.local = local
        self.inter = remote is not None
        self.remote = remote if self.inter else local
        self.rank = local.rank

    def __dealloc__(self):
        if self.sole_receiver and unusable is None:
            on_channel_closed(self.id)

    def error(self, code, text):
        """The exception to raise for an error on this communicator."""
        return MPIError(code, text)
