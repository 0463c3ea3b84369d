# How far the memory behind a buffer goes.
#
# A buffer may only mark where the items start: programs name a column as `[grid[0, 1:], 1, column_type]`. So items
# that overrun their buffer are a mistake only if they also leave the object that owns the memory.

from cpython.buffer cimport PyBUF_STRIDES
from cpython.object cimport PyObject_TypeCheck

cdef enum:
    OWNS_DATA = 4  # among an array's flags

cdef object UNKNOWN_OWNER = object()


cdef bint leaves_memory(Data memory, Span items) except -1:
    """False also where nobody knows how far the memory goes, as for a bare address."""
    cdef Span whole = owned_memory(memory)
    cdef bint known = whole.address != NULL and whole.address <= memory.address <= whole.address + whole.size
    return known and (items.address < whole.address or items.address + items.size > whole.address + whole.size)


cdef Span owned_memory(obj) except *:
    """The memory of the object that `obj` is a view of, or NULL."""
    cdef Py_buffer view
    cdef Span whole = Span(NULL, 0)
    while obj is not UNKNOWN_OWNER:
        viewed = viewed_by(obj)
        if viewed is None:
            # With strides and no format, any array can answer.
            PyObject_GetBuffer(obj, &view, PyBUF_STRIDES)
            whole = Span(<char*>view.buf, view.len)
            PyBuffer_Release(&view)
            break
        obj = viewed
    return whole


cdef object viewed_by(obj):
    """The object whose memory `obj` shows, None if it owns its memory, or UNKNOWN_OWNER."""
    cdef ArrayFields* array = <ArrayFields*><void*>obj
    if isinstance(obj, Data):
        if type(obj) is Buffer and <void*>(<Buffer>obj).view.obj != NULL and (<Buffer>obj).view.obj is not None:
            return (<Buffer>obj).view.obj
        return (<Data>obj).owner
    if find_numpy() and PyObject_TypeCheck(obj, <PyTypeObject*>ndarray):
        return None if array.flags & OWNS_DATA else UNKNOWN_OWNER if array.base == NULL else <object>array.base
    if type(obj) is buffer:
        return (<buffer>obj).data
    if type(obj) is memoryview:
        return UNKNOWN_OWNER if obj.obj is None else obj.obj
    if isinstance(obj, (bytes, bytearray)) or any([kind.__module__ in ("array", "mmap") for kind in type(obj).__mro__]):
        return None
    if hasattr(obj, "_b_needsfree_"):
        return viewed_by_ctypes(obj)
    return UNKNOWN_OWNER


cdef object viewed_by_ctypes(obj):
    if obj._b_base_ is not None:
        return obj._b_base_
    if obj._b_needsfree_:
        return None
    kept = obj._objects  # from_buffer leaves a memoryview here, and from_address nothing
    for view in kept.values() if isinstance(kept, dict) else [kept]:
        if type(view) is memoryview:
            return view
    return UNKNOWN_OWNER
