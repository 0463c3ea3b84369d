# Under --profile, a Recorded takes the place of each method that communicates. Other jobs pay nothing for that.

cdef extern from "Python.h":
    ctypedef struct PyFrameObject:
        pass
    ctypedef struct CallableType "PyTypeObject":
        Py_ssize_t tp_vectorcall_offset
        unsigned long tp_flags
        void* tp_call
        PyObject* tp_dict
    unsigned long Py_TPFLAGS_HAVE_VECTORCALL, Py_TPFLAGS_METHOD_DESCRIPTOR
    object PyObject_Vectorcall(object, PyObject**, size_t, PyObject*)
    object PyVectorcall_Call(object, object, object)
    object PyMethod_New(object, object)
    object PyClassMethod_New(object)
    void PyType_Modified(PyTypeObject*)
    object frame_code "(PyObject*)PyFrame_GetCode"(PyFrameObject*)
    unsigned long PyThread_get_thread_ident()

cdef Data ledger_memory
cdef object label_site  # (frame, name of the call) -> bytes, or None for a frame of pyrte's or mpi4py's own
cdef dict site_places = {}  # by label
cdef dict thread_numbers = {}
cdef unsigned long first_thread
cdef list recorded_code = []  # its addresses are keys, so it must stay


@cython.final
@cython.internal
cdef class Recorded:
    cdef void* vectorcall
    cdef readonly object __wrapped__
    cdef str name
    cdef dict sites  # the caller's instruction -> an index in the ledger, or -1 to look at the caller's caller

    def __get__(self, instance, owner):
        return self if instance is None else PyMethod_New(self, instance)

    def __getattr__(self, name):
        return getattr(self.__wrapped__, name)

    cdef int site_of(self, frame) except -2:
        """-1 if the program has not made the call, but a thread of pyrte's."""
        while frame is not None:
            code = frame_code(<PyFrameObject*><PyObject*>frame)
            key = <uint64_t><PyObject*>code >> 4 << 20 ^ <uint64_t>frame.f_lasti
            place = self.sites.get(key)
            if place is None:
                place = self.add_site(frame, code, key)
            if <int>place >= 0:
                return place
            frame = frame.f_back
        return -1

    cdef int add_site(self, frame, code, key) except -2:
        label = uninterrupted(label_site, frame, self.name)
        place = -1 if label is None else site_places.get(label)
        if place is None:
            place = add_site(label)
        if len(recorded_code) < 4 * MOST_SITES:  # a program may keep compiling code
            recorded_code.append(code)
            self.sites[key] = site_places[label] = place
        return place


cdef object call_recorded(Recorded method, PyObject** arguments, size_t count, PyObject* names):
    cdef Call own
    cdef Call* call = current_call()
    cdef void* frame = PyEval_GetFrame() if profiling and call == NULL else NULL
    cdef int site = -1 if frame == NULL else method.site_of(<object><PyObject*>frame)
    if site >= 0:
        call = &own if ledger.open_call.start else &ledger.open_call
        begin_call(call, site)
    elif call != NULL:
        call.nested += 1
    try:
        return PyObject_Vectorcall(method.__wrapped__, arguments, count, names)
    finally:
        if site >= 0:
            end_call(call)
        elif call != NULL:
            call.nested -= 1


cdef inline void begin_call(Call* call, int site) noexcept:
    global threads_in_calls
    memset(call, 0, sizeof(Call))
    call.site, call.site_id, call.endings_seen = site, ledger.sites[site].id, endings
    call.start = call.clock = now()
    if not threads_in_calls:
        ledger.in_calls_since = call.start
    threads_in_calls += 1
    PyThread_tss_set(&call_key, call)


cdef inline void end_call(Call* call) noexcept:
    global threads_in_calls
    cdef double end = now()
    PyThread_tss_set(&call_key, NULL)
    if ledger == NULL:  # the call has forked, and this is the child
        return
    if call.polled and not call.waiting and call.endings_seen == endings:
        call.waiting = end - call.start - call.pickling
    settle_blame(call)
    threads_in_calls -= 1
    if not threads_in_calls:
        ledger.in_calls += end - ledger.in_calls_since
        ledger.in_calls_since = 0
    count_call(&ledger.sites[call.site], call, end)
    if ledger.event_room:
        add_event(event_of(call, end, thread_number()))
    if call.blamed:
        add_blame(call)
    call.start = 0


cdef inline uint16_t thread_number() noexcept:
    cdef unsigned long thread = PyThread_get_thread_ident()
    return 0 if thread == first_thread else thread_numbers.setdefault(thread, min(len(thread_numbers) + 1, 0xffff))


def record_method(type owner, str name, str label):
    """Put a Recorded in the place of a method that this very class defines."""
    cdef dict members = <dict>(<CallableType*>owner).tp_dict
    cdef Recorded method = Recorded.__new__(Recorded)
    cdef CallableType* kind = <CallableType*>Recorded
    original = members[name]
    method.vectorcall, method.name, method.sites = <void*>call_recorded, label, {}
    method.__wrapped__ = getattr(original, "__func__", original)
    # So Python calls it with no bound method and no tuple of arguments, which would double the cost.
    kind.tp_vectorcall_offset = <char*>&method.vectorcall - <char*><PyObject*>method
    kind.tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_METHOD_DESCRIPTOR
    kind.tp_call = <void*>PyVectorcall_Call
    members[name] = PyClassMethod_New(method) if "classmethod" in type(original).__name__ else method
    PyType_Modified(<PyTypeObject*>owner)


def open_ledger(memory, uint32_t events, labeller):
    global ledger, ledger_memory, label_site, first_thread
    if PyThread_tss_create(&call_key):
        raise MemoryError
    ledger_memory, label_site, first_thread = raw_memory(memory, True), labeller, PyThread_get_thread_ident()
    ledger = <Ledger*>ledger_memory.address
    ledger.started, ledger.event_room = now(), events
    set_profiling(True)


def leave_ledger():
    """In a forked child, which has the same memory."""
    global ledger, profiling
    ledger, profiling = NULL, False


def set_profiling(bint on):
    global profiling
    if ledger == NULL or on == profiling:
        return
    if not on:
        ledger.recorded += now() - ledger.recording_since
    profiling, ledger.recording_since = on, now() if on else 0


def read_ledger(memory, double end):
    cdef Data data = raw_memory(memory, False)
    if data.size < sizeof(Ledger):
        raise ValueError(f"a ledger has at least {sizeof(Ledger)} bytes, not {data.size}")
    return contents_of(<Ledger*>data.address, data.size, end)
