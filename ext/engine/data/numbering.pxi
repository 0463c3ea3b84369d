# The integers that stand for handles. A state gets one when it is first asked for, and no other state ever gets it.

cdef enum:
    # A C or Fortran MPI library must reject these numbers. Open MPI's own are small, and MPICH's start at 2**30.
    FIRST_NUMBER = 0x1000000

# Freeing one of these ends it for every handle. Other states live on wherever they are used, as a communicator's group
# does, and keep their number for so long.
cdef tuple ENDED_BY_RELEASE = ("Comm", "Win", "Request", "Message")

cdef dict numbers = {}  # id of a state -> its number
cdef dict numbered = {}  # number -> (kind, state)
cdef set released = set()  # the numbers of states that were freed while something else used them
cdef Py_ssize_t next_sweep = 0
cdef int64_t next_number = FIRST_NUMBER


cdef object number_of(str kind, state):
    global next_number
    next_number += 1
    fresh = next_number
    number = numbers.setdefault(id(state), fresh)
    if number not in numbered:
        numbered[number] = kind, state
    return number


cdef object state_numbered(str kind, number):
    drop_if_unused(number)
    found, state = numbered.get(number, (None, None))
    if found is None:
        raise ValueError(f"expected the handle of a {kind}, found {number}, which pyrte did not make or has freed")
    if found != kind:
        raise ValueError(f"expected the handle of a {kind}, found {number}, which is that of a {found}")
    return state


cdef int release_number(PyObject* state) except -1:
    """Call when a handle has let go of `state`, which need not exist any more."""
    global next_sweep
    number = numbers.get(<uintptr_t>state)
    entry = numbered.get(number)
    if entry is None:
        return 0
    if entry[0] in ENDED_BY_RELEASE:
        return drop_number(number)
    released.add(number)
    drop_if_unused(number)
    if len(released) > next_sweep:
        for number in list(released):
            drop_if_unused(number)
        next_sweep = 2 * len(released)
    return 0


cdef int drop_if_unused(number) except -1:
    if number in released and references(items_of(numbered[number])[1]) == 1:
        drop_number(number)
    return 0


cdef int drop_number(number) except -1:
    released.discard(number)
    entry = numbered.pop(number)  # the state may run finalizers as it goes, so it must outlive its traces
    del numbers[id(entry[1])]
    return 0
