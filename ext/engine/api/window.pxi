# The calls of MPI.Win that programs make in loops.

def open_window(Window window not None, buffer control not None, buffer memory, int64_t unit, int64_t block,
                int64_t node, bint mapped):
    """Collective. `memory` is None in a dynamic window, and `mapped` says that it lies in the block too.

    Returns the lowest rank that gave a unit below 1, to say that it has no part, or None.
    """
    cdef Data own = nothing if memory is None else memory.data
    cdef PartInfo mine = PartInfo(own.size, unit, <int64_t>own.address, block, node)
    cdef bint served = False
    cdef HeadStart start
    cdef int rank
    window.open(control.data, own, memory is None)
    cdef bint head_start = mapped and not window.shared and window.local.size > 1
    if head_start:
        window.parts[window.rank].control.lock = EXCLUSIVE + window.rank
    window.infos = allgather_words(window, <int64_t*>&mine, sizeof(PartInfo) // sizeof(int64_t))
    for rank in range(window.local.size):
        if window.info(rank).unit < 1:
            window.close()
            return rank
        served |= rank != window.rank and not (mapped and block and window.info(rank).node == node)
    if served:
        window.service = Operation.__new__(Operation)
        continue_in_background(window.service)
    if head_start:
        start = HeadStart.__new__(HeadStart)
        start.context = window
        defer(start)
        continue_in_background(start)


cdef inline Layout parse_target_spec(spec, Target* target, Buffer own):
    """mpi4py's (displacement, count, datatype). What is left out is as at the origin."""
    cdef Layout layout = own.layout
    cdef Py_ssize_t fields = len(spec) if type(spec) is tuple or isinstance(spec, (list, tuple)) else -1
    if fields > 3 or (fields < 0 and spec is not None and not PyIndex_Check(spec)):
        raise ValueError(f"expected a displacement or (displacement, count, datatype) as the target, found {spec!r}")
    target.offset = 0 if spec is None or fields == 0 else as_index(spec if fields < 0 else spec[0])
    target.count = as_index(spec[1]) if fields > 1 else items_in_buffer(own)
    if fields > 2:
        layout = layout_of(spec[2])
        if not layout.prepared:
            layout.prepare()
    if target.count < 0:
        raise MPIError(errors.ERR_COUNT, f"the target's count is {target.count}")
    bytes_in(target.count, layout.extent)
    target.size = bytes_in(target.count, layout.size)
    return layout


@cython.cdivision(True)
cdef inline Py_ssize_t items_in_buffer(Buffer data) noexcept:
    return 0 if not data.size else 1 if data.size == <size_t>data.layout.size else data.size // data.layout.size


cdef inline int operation_code(Window window, op, Layout layout, Layout origin) except -1:
    cdef int code = operator_of(op, False).code
    if code < OP_REPLACE and layout.size and (layout.element != origin.element or not is_defined(code, layout.element)):
        if code == OP_USER or layout.element == origin.element:
            raise window.error(errors.ERR_OP, f"a window cannot accumulate {layout} with {OP_NAMES[code]}")
        raise window.error(errors.ERR_TYPE, f"cannot accumulate {origin} into {layout}")
    return code


cdef inline Access access_window(Window window, int kind, origin, result_spec, int rank, spec, op):
    if rank == PROC_NULL:
        return None
    cdef Buffer own = parse_message(origin, kind == GET)
    cdef Data operand = own, result = nothing
    cdef Target target
    cdef Layout layout = parse_target_spec(spec, &target, own)
    cdef int code = OP_REPLACE if kind == PUT else OP_NO_OP if kind == GET else (
        operation_code(window, op, layout, own.layout if own.size else layout))
    if kind == GET or kind == FETCH_AND_ACCUMULATE:
        result = own if kind == GET else parse_message(result_spec, True)
    if code == OP_NO_OP:
        operand = nothing
    elif own.size <= target.size:
        target.size = own.size
    else:
        raise window.error(errors.ERR_TRUNCATE, f"{own.size} bytes do not fit in a target of {target.size}")
    if result is not nothing and result.size < target.size:
        raise window.error(errors.ERR_TRUNCATE, f"a target of {target.size} bytes does not fit in {result.size}")
    target.rank = rank
    return start_access(window, target, layout, kind, code, operand, result)


cdef inline Buffer single_item(spec, bint writable, Buffer like, str name):
    cdef Buffer data = parse_buffer(spec, writable)
    if data.size != <size_t>data.layout.size or data.size > 32:
        raise ValueError(f"{name}: expected a single element, found {data.size} bytes of {data.layout}")
    if like is not None and data.layout is not like.layout and (
        data.layout.element != like.layout.element or data.size != like.size
    ):
        raise ValueError(f"{name}: expected the origin's datatype, {like.layout}, found {data.layout}")
    return data


@cython.no_gc
cdef class WindowHandle(Handle):
    """The compiled part of MPI.Win."""

    _kind = "Win"

    cdef inline Window window(self):
        if not isinstance(self._state, Window):
            raise MPIError(errors.ERR_WIN, "the Win is null or freed")
        return <Window>self._state

    def __getbuffer__(self, Py_buffer* view, int flags):
        cdef Data memory = self.window().memory
        PyBuffer_FillInfo(view, memory, memory.address, memory.size, False, flags)

    def Put(self, origin, int target_rank, target=None):
        access_window(self.window(), PUT, origin, None, target_rank, target, None)

    def Get(self, origin, int target_rank, target=None):
        access_window(self.window(), GET, origin, None, target_rank, target, None)

    def Accumulate(self, origin, int target_rank, target=None, op=None):
        access_window(self.window(), ACCUMULATE, origin, None, target_rank, target, op)

    def Get_accumulate(self, origin, result, int target_rank, target=None, op=None):
        access_window(self.window(), FETCH_AND_ACCUMULATE, origin, result, target_rank, target, op)

    def Rput(self, origin, int target_rank, target=None):
        return request_for(access_window(self.window(), PUT, origin, None, target_rank, target, None))

    def Rget(self, origin, int target_rank, target=None):
        return request_for(access_window(self.window(), GET, origin, None, target_rank, target, None))

    def Raccumulate(self, origin, int target_rank, target=None, op=None):
        return request_for(access_window(self.window(), ACCUMULATE, origin, None, target_rank, target, op))

    def Rget_accumulate(self, origin, result, int target_rank, target=None, op=None):
        return request_for(access_window(self.window(), FETCH_AND_ACCUMULATE, origin, result, target_rank, target, op))

    def Fetch_and_op(self, origin, result, int target_rank, Py_ssize_t target_disp=0, op=None):
        cdef Window window = self.window()
        if target_rank == PROC_NULL:
            return
        cdef Buffer operand = single_item(origin, False, None, "origin")
        start_access(window, Target(target_rank, target_disp, 1, operand.size), operand.layout, FETCH_AND_ACCUMULATE,
                     operation_code(window, op, operand.layout, operand.layout), operand,
                     single_item(result, True, operand, "result"))

    def Compare_and_swap(self, origin, compare, result, int target_rank, Py_ssize_t target_disp=0):
        cdef Window window = self.window()
        if target_rank == PROC_NULL:
            return
        cdef Buffer value = single_item(origin, False, None, "origin")
        cdef Buffer expected = single_item(compare, False, value, "compare")
        cdef Data both = new_data(2 * value.size)
        memcpy(both.address, value.address, value.size)
        memcpy(both.address + value.size, expected.address, value.size)
        start_access(window, Target(target_rank, target_disp, 1, value.size), value.layout, COMPARE_AND_SWAP,
                     OP_REPLACE, both, single_item(result, True, value, "result"))

    def Sync(self):
        synchronise(self.window())

    def Flush(self, int rank):
        self.flush_one(rank, True)

    def Flush_local(self, int rank):
        self.flush_one(rank, False)

    cdef inline int flush_one(self, int rank, bint at_target) except -1:
        cdef Window window = self.window()
        if rank == PROC_NULL:
            return 0
        window.check_rank(rank)
        return flush(window, rank, at_target)

    def Flush_all(self):
        flush_all(self.window(), True)

    def Flush_local_all(self):
        flush_all(self.window(), False)

    def Fence(self, int assertion=0):
        cdef Window window = self.window()
        window.fenced = not assertion & MODE_NOSUCCEED
        try:
            flush_all(window, True)
        except MPIError:  # this rank's own: the others must not be left waiting
            barrier(new_schedule(window, True))
            raise
        barrier(new_schedule(window, True))

    def Lock(self, int rank, int lock_type=LOCK_EXCLUSIVE, int assertion=0):
        cdef Window window = self.window()
        if rank == PROC_NULL:
            return
        if lock_type != LOCK_EXCLUSIVE and lock_type != LOCK_SHARED:
            raise window.error(errors.ERR_LOCKTYPE, f"expected LOCK_EXCLUSIVE or LOCK_SHARED, found {lock_type}")
        if window.part(rank).locked or window.all_locked:
            raise window.error(errors.ERR_RMA_SYNC, f"this rank already holds a lock on rank {rank}")
        window.locks += 1
        try:
            lock_part(window, rank,
                      0 if assertion & MODE_NOCHECK else EXCLUSIVE + window.rank if lock_type == LOCK_EXCLUSIVE else 1)
        finally:
            window.locks -= not window.parts[rank].locked

    def Unlock(self, int rank):
        cdef Window window = self.window()
        if rank == PROC_NULL:
            return
        if not window.part(rank).locked or window.all_locked:
            raise window.error(errors.ERR_RMA_SYNC, f"this rank holds no lock on rank {rank} that Lock has taken")
        window.locks -= 1
        unlock_part(window, rank)

    def Lock_all(self, int assertion=0):
        cdef Window window = self.window()
        cdef int rank
        if window.all_locked or window.locks:
            raise window.error(errors.ERR_RMA_SYNC, "this rank already holds a lock in the window")
        window.all_locked, window.all_unchecked = True, assertion & MODE_NOCHECK
        # What the program may load and store by itself must be locked now.
        for rank in range(window.local.size) if window.shared and not window.all_unchecked else [window.rank]:
            enter_part(window, rank)

    def Unlock_all(self):
        cdef Window window = self.window()
        if not window.all_locked:
            raise window.error(errors.ERR_RMA_SYNC, "Unlock_all needs a Lock_all before it")
        ranks, window.locked, window.all_locked = window.locked, set(), False
        try:
            flush_all(window, True)
        finally:
            for rank in ranks:
                unlock_part(window, rank)

    def _allow_access(self, ranks, bint allowed):
        """For Start and Complete."""
        self.window().fenced = False
        for rank in ranks:
            self.window().part(rank).started = allowed
