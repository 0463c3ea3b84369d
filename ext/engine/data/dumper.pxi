# pickle's own pickler, for all that encoder.pxi gives up on. It differs from pickle.dumps only for NumPy's arrays:
# they arrive writable, and large ones stay out of the pickle.

from _pickle import PickleBuffer, Pickler

cdef enum:
    REUSED_UP_TO = 4 * KiB  # a larger pickle may leave a large memo, which each later one would pay to clear


class OverridablePickler(Pickler):
    __slots__ = ("reducer_override",)


@cython.final
@cython.internal
cdef class Dumper:
    """A pickler, the file that it writes to, and its callbacks."""

    cdef object dump, clear_memo
    cdef object written  # bytes, or a bytearray once there were several pieces
    cdef list arrays  # the memory of those that stay out, or None if all go in
    cdef object separate  # the PickleBuffer of the latest of those

    def __cinit__(self):
        inner = OverridablePickler(self, HIGHEST_PROTOCOL, buffer_callback=self.goes_in)
        inner.reducer_override = self.reduce_array
        self.dump, self.clear_memo = inner.dump, inner.clear_memo

    def write(self, piece):
        if self.written is None and type(piece) is bytes:
            self.written = piece
            return
        if type(self.written) is not bytearray:
            self.written = bytearray(self.written or b"")
        self.written += piece.raw() if type(piece) is PickleBuffer else piece

    def reduce_array(self, obj):
        if type(obj) is not ndarray or has_reducer(ndarray):
            return NotImplemented
        recipe = obj.__reduce_ex__(HIGHEST_PROTOCOL)
        arguments = recipe[1]
        if type(arguments[0]) is not PickleBuffer:  # NumPy has made a copy, which arrives writable
            return recipe
        cdef Data memory = raw_memory(arguments[0], False)
        writable = PickleBuffer(memory)  # a Data never says that it is read-only
        if memory.size >= SEPARATE_FROM and self.arrays is not None and len(self.arrays) < MOST_SEPARATE:
            self.arrays.append(memory)
            self.separate = writable
        return (recipe[0], (writable, *arguments[1:]), *recipe[2:])

    def goes_in(self, pickle_buffer):
        return pickle_buffer is not self.separate


cdef Dumper spare_dumper = None  # making one takes as long as pickling a small object


cdef object dump_with_pickle(obj, list arrays):
    """The pickle of `obj`. Unless `arrays` is None, the memory of large arrays is added to it instead."""
    global spare_dumper
    if ndarray is None and not find_numpy():
        return pickle_dumps(obj, HIGHEST_PROTOCOL)
    cdef Dumper dumper = spare_dumper
    cdef bint reusable = False
    spare_dumper = None  # another thread, or the object's own __reduce__, may send meanwhile
    if dumper is None:
        dumper = Dumper.__new__(Dumper)
    dumper.arrays = arrays
    try:
        dumper.dump(obj)
        written = dumper.written
        reusable = len(written) <= REUSED_UP_TO
        return written
    finally:
        dumper.written = dumper.arrays = dumper.separate = None
        if reusable:
            dumper.clear_memo()
            spare_dumper = dumper
        else:
            dumper.dump = dumper.clear_memo = None  # the pickler refers back to it, and holds on to the object
