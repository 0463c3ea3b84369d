# The compiled part of an open file.

cdef class Descriptor:
    """An open file with its view. A subclass gives `access_in_general` and `failure`."""

    cdef public int fd
    cdef public View view
    cdef public int64_t unit  # the size of an etype in the file
    cdef public int64_t pointer  # this rank's own, as a position
    cdef public bint dirty  # it was written since the last Sync
    cdef public bint plain_reads, plain_writes  # they are allowed, and need no conversion and no lock
    cdef public Aggregation aggregation  # None if the ranks cannot access the file for each other
    cdef readonly Worker independents, collectives  # of the non-blocking calls

    def __cinit__(self):
        self.independents, self.collectives = Worker(), Worker()

    def move(self, bint writing, View view not None, int64_t position, data, bint together=False):
        """Returns the number of bytes, which is less only at the end of the file."""
        cdef Memory memory = memory_of(data, not writing)
        if memory.size:
            view.require(position, memory.size)
        return self.transfer(writing, view, position, data, memory, together and self.aggregation is not None)

    cdef inline int64_t transfer(self, bint writing, View view, int64_t position, data, Memory memory,
                                 bint together) except -1:
        try:
            if together:
                return self.aggregation.run(self.fd, writing, view, position, data, memory)
            return view.move(self.fd, writing, position, memory) if memory.size else 0
        finally:
            self.dirty |= writing

    def access(self, bint writing, bint at_pointer, offset, buf, status, bint together=False):
        """A blocking call. Only the ordinary case is here, in which Python would cost more than the system call."""
        cdef View view = self.view
        cdef int64_t count, position = self.pointer
        cdef Memory memory = None
        if (self.plain_writes if writing else self.plain_reads) and (status is None or type(status) is Status) and (
            not together or (self.aggregation is not None and not self.collectives.tasks)
        ):
            try:
                if not at_pointer:
                    position = offset
                    position = position * self.unit if 0 <= position < FAR // self.unit else -1
                data = (<tuple>packed_items(buf, not writing))[0]
                memory = memory_of(data, not writing)
            except Exception:  # the general path meets it again, and knows whom to tell
                pass
        if memory is None or memory.size % self.unit or not view.reaches(position, memory.size) or (
            position + memory.size > view.ordered
        ):
            return self.access_in_general(writing, at_pointer, offset, buf, status, together)
        try:
            count = self.transfer(writing, view, position, data, memory, together)
        except (OSError, MPIError) as error:
            raise self.failure(error) from None
        if not writing:
            unpack_items(data, count)
        if at_pointer:
            self.pointer = position + (count + self.unit - 1) // self.unit * self.unit
        if status is not None:
            status.count, status.cancelled = count, False
