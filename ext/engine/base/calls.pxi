# Under --profile, what is known of the call that a thread is making. Each layer adds what it sees.

cdef extern from "Python.h":
    ctypedef struct Py_tss_t:
        pass
    int PyThread_tss_create(Py_tss_t*)
    int PyThread_tss_set(Py_tss_t*, void*)
    void* PyThread_tss_get(Py_tss_t*)

cdef enum Fault:  # what the rank that kept a call waiting was late for
    NO_FAULT, LATE_FOR_COLLECTIVE, LATE_TO_SEND, LATE_TO_RECEIVE, LATE_TO_SERVE, LATE_TO_UNLOCK

cdef struct Call:
    double start
    double clock  # the latest time that was read in the call
    double waiting, pickling
    uint64_t bytes[2]  # outgoing and incoming
    uint32_t site, site_id  # its index in this rank's ledger, and its hash, which all ranks agree on
    int nested  # the calls that this one makes are part of it
    bint idling, polled, is_collective
    # Who is to blame for the waiting: see protocol/blame.pxi
    uint64_t endings_seen
    double idle_until, stretch, episode, blamed
    Fault fault
    uint32_t culprit, culprit_site

cdef bint profiling = False
cdef Py_tss_t call_key


cdef inline Call* current_call() noexcept:
    """NULL in the progress thread, and whenever nothing is recorded."""
    return <Call*>PyThread_tss_get(&call_key) if profiling else NULL


cdef inline void note_bytes(size_t size, bint incoming) noexcept:
    cdef Call* call = current_call()
    if call != NULL and not call.nested:
        call.bytes[incoming] += size


cdef inline double begin_pickling() noexcept:
    return now() if profiling else 0


cdef inline void note_pickling(double start, size_t size, bint incoming) noexcept:
    cdef Call* call = current_call()
    if call != NULL and start:
        call.clock = now()
        call.pickling += call.clock - start
        note_bytes(size, incoming)
