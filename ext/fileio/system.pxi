# System calls. Those without the GIL return a count, or minus an error number.

cdef extern from "<sys/vfs.h>" nogil:
    cdef struct statfs:
        long f_type
    int fstatfs(int, statfs*)

cdef enum:
    NFS_MAGIC = 0x6969


cdef int64_t write_fully(int fd, char* data, int64_t size, int64_t offset) noexcept nogil:
    cdef int64_t count, done = 0
    while done < size:
        count = pwrite(fd, data + done, size - done, offset + done)
        if count > 0:
            done += count
        elif count == 0 or errno != EINTR:
            return -errno if count else -EIO
    return done


cdef int64_t read_fully(int fd, char* data, int64_t size, int64_t offset) noexcept nogil:
    cdef int64_t count, done = 0
    while done < size:
        count = pread(fd, data + done, size - done, offset + done)
        if count == 0:
            break
        if count > 0:
            done += count
        elif errno != EINTR:
            return -errno
    return done


cdef object system_error(int number):
    return OSError(number, os.strerror(number))


cdef inline int64_t checked(int64_t result) except -1:
    if result < 0:
        raise system_error(-result)
    return result


def is_on_nfs(int fd):
    cdef statfs facts
    cdef int failed
    with nogil:
        failed = fstatfs(fd, &facts)
    return not failed and facts.f_type == NFS_MAGIC


@cython.final
@cython.internal
@cython.freelist(4)
cdef class Memory:
    """Holds an object's bytes in place."""

    cdef Py_buffer view
    cdef char* address
    cdef int64_t size
    cdef object scattered  # items with gaps, in place of an address

    def __dealloc__(self):
        PyBuffer_Release(&self.view)


cdef inline Memory memory_of(obj, bint writable):
    cdef Memory memory = Memory.__new__(Memory)
    if type(obj) is Scattered:
        memory.scattered, memory.size = obj, len(obj)
        return memory
    PyObject_GetBuffer(obj, &memory.view, PyBUF_WRITABLE if writable else PyBUF_SIMPLE)
    memory.address, memory.size = <char*>memory.view.buf, memory.view.len
    return memory
