# The calls of MPI.Win that programs make in loops.

cdef uint64_t HELD_EXCLUSIVELY = 1ULL << 63  # in a rank's lock word; otherwise the word counts the shared holders


cdef class WindowMemory:
    """Every rank's part of a window, and its lock."""

    cdef readonly Communicator comm
    cdef readonly list parts  # (buffer, displacement unit)
    cdef buffer locks
    cdef list held  # what this rank has added to each lock word, or None

    def __init__(self, Communicator comm not None, buffer locks not None, list parts not None):
        self.comm, self.locks, self.parts, self.held = comm, locks, parts, [None] * len(parts)

    cpdef int checked(self, int rank) except -1:
        if not 0 <= rank < len(self.parts):
            raise MPIError(errors.ERR_RANK, f"there is no rank {rank} among {len(self.parts)}")
        return rank

    cdef inline uint64_t* lock_of(self, int rank) noexcept:
        return <uint64_t*>self.locks.data.address + rank

    cdef int access(self, origin, int rank, target, bint outward) except -1:
        if rank == PROC_NULL:
            return 0
        memory, unit = <tuple>self.parts[self.checked(rank)]
        cdef Data own = parse_buffer(origin, not outward), whole = (<buffer>memory).data, place
        cdef bint listed = isinstance(target, (list, tuple)) and len(target) > 0
        cdef Py_ssize_t start = bytes_in(as_index(target[0] if listed else target or 0), unit)
        if not 0 <= start <= whole.size:
            raise ValueError(f"byte {start} lies outside rank {rank}'s window of {whole.size} bytes")
        place = borrow(whole.address + start, whole.size - start, None)  # with no owner, items cannot reach beyond it
        if listed and len(target) > 1:
            place = parse_buffer([place, *target[1:]], outward)
        elif own.size <= place.size:
            place.size = own.size
        else:
            raise ValueError(f"{own.size} bytes from byte {start} do not fit in a window of {whole.size} bytes")
        cdef Data source = own if outward else place, sink = place if outward else own
        if source.size > sink.size:
            raise MPIError(errors.ERR_TRUNCATE, f"{source.size} bytes do not fit in {sink.size}")
        sink.assign(source)
        sink.filled(source.size)
        return 0


cdef inline bint try_lock(uint64_t* word, uint64_t amount) noexcept:
    cdef uint64_t seen = 0
    while not shared_replace(word, seen, seen + amount):
        seen = shared_load(word)
        if seen >= (1 if amount == HELD_EXCLUSIVELY else HELD_EXCLUSIVELY):
            return False
    return True


@cython.no_gc
cdef class WindowHandle(Handle):
    """The compiled part of MPI.Win."""

    _kind = "Win"

    cdef inline WindowMemory memory(self):
        if not isinstance(self._state, WindowMemory):
            raise MPIError(errors.ERR_WIN, "the Win is null or freed")
        return <WindowMemory>self._state

    def Put(self, origin, int target_rank, target=None):
        self.memory().access(origin, target_rank, target, True)

    def Get(self, origin, int target_rank, target=None):
        self.memory().access(origin, target_rank, target, False)

    def Sync(self):
        self.memory()
        shared_fence()

    def Flush(self, int rank):
        self.memory()
        shared_fence()

    def Fence(self, int assertion=0):
        cdef Communicator comm = self.memory().comm
        shared_fence()
        barrier(comm.blocking())

    def Lock(self, int rank, int lock_type=LOCK_EXCLUSIVE, int assertion=0):
        cdef WindowMemory memory = self.memory()
        cdef Condition subject
        cdef Waiter waiter
        if rank == PROC_NULL:
            return
        if memory.held[memory.checked(rank)] is not None:
            raise MPIError(errors.ERR_RMA_SYNC, f"this rank already holds a lock on rank {rank}")
        cdef uint64_t amount = 0 if assertion & MODE_NOCHECK else HELD_EXCLUSIVELY if lock_type == LOCK_EXCLUSIVE else 1
        if amount and not try_lock(memory.lock_of(rank), amount):
            subject, waiter = Condition.__new__(Condition), Waiter(now(), False, 0)
            subject.description = f"in Win.Lock, waiting for the lock on rank {rank}"
            while not try_lock(memory.lock_of(rank), amount):
                if not progress():
                    pause(&waiter, subject, now() + 1e-6)  # nobody rings the doorbell for a lock
        memory.held[rank] = amount

    def Unlock(self, int rank):
        cdef WindowMemory memory = self.memory()
        if rank == PROC_NULL:
            return
        if not 0 <= rank < len(memory.held) or memory.held[rank] is None:
            raise MPIError(errors.ERR_RMA_SYNC, f"this rank holds no lock on rank {rank}")
        shared_add(memory.lock_of(rank), -<uint64_t>memory.held[rank])
        memory.held[rank] = None
