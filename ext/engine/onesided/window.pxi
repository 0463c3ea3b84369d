# A window: each rank's part of it, and what an access does once it has reached the memory.

cdef enum AccessKind:
    PUT, GET, ACCUMULATE, FETCH_AND_ACCUMULATE, COMPARE_AND_SWAP, FLUSH
    PUT_AND_FLUSH, ACCUMULATE_AND_FLUSH  # only in frames

cdef enum:
    # What is accumulated at a time. Every element's size divides it, so none is ever cut in two.
    ATOMIC_CHUNK = 480 * 128

cdef struct Control:  # beside a rank's part, in memory that its node's other ranks can map
    uint64_t lock  # see locks.pxi
    uint64_t queued  # whether ranks that cannot map it wait for the lock
    uint64_t updater  # the name of the process that is accumulating, or 0

WINDOW_CONTROL_SIZE = (sizeof(Control) + 2 * LINE - 1) & -(2 * LINE)  # CPUs fetch cache lines in pairs

cdef struct PartInfo:  # what a rank tells the others of its part
    int64_t size, unit
    int64_t address
    int64_t block  # where its Control lies in the node's shared memory, or 0
    int64_t node  # equal for the ranks that can map each other's blocks

cdef struct WindowPart:  # what this rank has made of that
    bint known
    bint mapped
    char* memory  # if mapped
    Control* control  # NULL if it is not
    bint started, locked  # the access epochs
    double busy_until  # its owner was slow to answer, and is taken to be computing until then
    uint64_t share  # what this rank has added to the lock
    bint bypassed  # since the latest unlock, an access may have gone past the frames
    uint64_t writes  # by message, since the latest flush
    bint flushes_each  # that flush followed a single write, so the next write will probably be flushed at once too

cdef dict windows = {}  # by id, until Free: other ranks may use one whatever becomes of its handle
cdef char old_values[ATOMIC_CHUNK]
cdef char new_values[ATOMIC_CHUNK]


cdef class Window(Context):
    """The state of an MPI.Win. A subclass gives `reach(rank)`: the Control and memory there that can be mapped."""

    cdef Data infos
    cdef WindowPart* parts
    cdef list mappings
    cdef Data memory  # this rank's
    cdef list regions  # in a dynamic window instead, by address
    cdef bint fenced, all_locked, all_unchecked
    cdef public bint shared  # the program loads and stores in all parts
    cdef int locks  # that Lock has taken
    cdef set locked  # the ranks whose locks Lock_all has taken
    cdef dict pending  # rank -> its accesses that may not be complete
    cdef set unconfirmed  # ranks that were sent a write since they last answered
    cdef dict opened  # this rank's memory -> its Spans with a key, or None if it cannot have one
    cdef dict keys  # rank -> the same of its part
    cdef dict questions  # number -> the transfer that waits for a key
    cdef list lock_queue, lock_waits  # others' requests for this rank's lock, and this rank's for theirs
    cdef str refusal  # an error that a target has reported, until a synchronisation raises it
    cdef Operation service  # keeps progress going, if others reach this rank's part by messages
    cdef unsigned polls

    def __dealloc__(self):
        free(self.parts)

    cdef int open(self, Data control, Data memory, bint dynamic) except -1:
        """From now on this rank's part may be used."""
        self.parts = <WindowPart*>calloc(self.local.size, sizeof(WindowPart))
        if self.parts == NULL:
            raise MemoryError
        self.memory, self.regions, self.mappings = memory, [] if dynamic else None, [control]
        self.locked, self.pending, self.unconfirmed, self.lock_queue, self.lock_waits = set(), {}, set(), [], []
        self.opened, self.keys, self.questions = {}, {}, {}
        cdef WindowPart* own = &self.parts[self.rank]
        own.known, own.mapped, own.memory, own.control = True, True, memory.address, <Control*>control.address
        windows[self.id] = self
        return 0

    def close(self):
        windows.pop(self.id, None)
        if self.service is not None:
            self.service.complete()
        for memory in list(self.opened or ()):
            self.revoke(memory)

    cdef int revoke(self, Data memory) except -1:
        cdef Spans opened = self.opened.pop(memory, None)
        if opened is not None:
            opened.revoke()
        return 0

    cdef inline PartInfo* info(self, int rank) noexcept:
        return <PartInfo*>self.infos.address + rank

    def describe_part(self, int rank):
        """Its size, its unit, and its block if this rank can map that."""
        self.check_rank(rank)
        cdef PartInfo* info = self.info(rank)
        return info.size, info.unit, info.block if info.node == self.info(self.rank).node else 0

    cdef inline int check_rank(self, int rank) except -1:
        if not 0 <= rank < self.local.size:
            raise self.error(errors.ERR_RANK, f"the window has no rank {rank}: there are {self.local.size}")
        return 0

    cdef inline WindowPart* part(self, int rank) except NULL:
        self.check_rank(rank)
        if not self.parts[rank].known:
            self.meet(rank)
        return &self.parts[rank]

    cdef int meet(self, int rank) except -1:
        cdef buffer control, memory
        control, memory = self.reach(rank)
        cdef WindowPart* part = &self.parts[rank]
        if not part.known:  # another thread may have been quicker
            self.mappings += [control, memory]
            part.known, part.mapped = True, memory is not None
            part.control = NULL if control is None else <Control*>control.data.address
            part.memory = NULL if memory is None else memory.data.address
        return 0

    cdef Py_ssize_t regions_up_to(self, char* address) noexcept:
        cdef Py_ssize_t middle, low = 0, high = len(self.regions)
        while low < high:
            middle = (low + high) // 2
            if (<Data>self.regions[middle]).address <= address:
                low = middle + 1
            else:
                high = middle
        return low

    def attach(self, memory):
        cdef Data data = raw_memory(memory, True), other
        cdef Py_ssize_t index = self.regions_up_to(data.address)
        for other in self.regions[max(index - 1, 0):index + 1]:
            if other.address < data.address + data.size and data.address < other.address + other.size:
                raise self.error(errors.ERR_RMA_ATTACH, "this memory overlaps some that is attached already")
        self.regions.insert(index, data)

    def detach(self, memory):
        cdef Data data = raw_memory(memory, False)
        cdef Py_ssize_t index = self.regions_up_to(data.address) - 1
        if index < 0 or (<Data>self.regions[index]).address != data.address:
            raise self.error(errors.ERR_RMA_ATTACH, "this memory is not attached to the window")
        data = self.regions.pop(index)
        self.revoke(data)

    cdef Data memory_around(self, Span span):
        """This rank's memory that holds all of the span, or None."""
        cdef Py_ssize_t count = 0 if self.regions is None else self.regions_up_to(span.address)
        cdef Data data = self.regions[count - 1] if count else self.memory
        cdef size_t start = span.address - data.address
        return data if start <= data.size and span.size <= data.size - start else None

    cdef set memory_of(self, Layout layout, char* items, Py_ssize_t count):
        """All the memory that holds some items, or None if any byte lies outside this rank's part."""
        cdef set found = {self.memory_around(layout.reach(items, count))}
        cdef Py_ssize_t item, index, piece
        cdef Run run
        if None not in found or self.regions is None:
            return None if None in found else found
        found.clear()
        for item in range(count):  # a datatype of addresses may span several regions
            for index in range(layout.table_size):
                run = layout.table[index]
                for piece in range(run.count):
                    found.add(self.memory_around(
                        Span(items + item * layout.extent + run.offset + piece * run.stride, run.length)))
                    if None in found:
                        return None
        return found


cdef void await_updater(Control* control) noexcept:
    """It holds the word for one chunk, and never waits meanwhile, unless it has lost its CPU or died."""
    cdef uint64_t updater
    cdef unsigned tries = 0
    while True:
        updater, tries = shared_load(&control.updater), tries + 1
        if (not updater or (tries > 1000 and updater >> 32 not in jobs)) and (
            shared_replace(&control.updater, updater, my_name)
        ):
            return
        if tries > 100:
            sched_yield()
        cpu_relax()


cdef inline void update(Control* control, Layout layout, char* items, size_t start, size_t size, int kind, int op,
                        int element, char* operand, char* result) noexcept:
    """Accumulate into at most ATOMIC_CHUNK bytes of the items, atomically, and give `result` what was there.

    To compare and swap, the value to compare with follows the operand.
    """
    cdef char* values = items + start
    if not shared_replace(&control.updater, 0, my_name):
        await_updater(control)
    if result != NULL or not layout.dense:
        layout.transfer(items, old_values, start, size, False)
        values = old_values
    if op == OP_REPLACE:
        if kind != COMPARE_AND_SWAP or memcmp(values, operand + size, size) == 0:
            layout.transfer(items, operand, start, size, True)
    elif op != OP_NO_OP:
        combine_vectorised(op, element, items + start if layout.dense else <char*>new_values, values, operand, size)
        if not layout.dense:
            layout.transfer(items, new_values, start, size, True)
    shared_publish(&control.updater, 0)  # pairs with shared_replace above
    if result != NULL:
        move_piece(old_values, result, size, False)


def serves_windows():
    """Whether other ranks may still send accesses to this one."""
    return any([(<Window>window).service is not None for window in windows.values()])
