# Declarations from C, and the constants that the hot paths compare with.

cimport cython
from cpython.buffer cimport (
    PyBUF_ANY_CONTIGUOUS, PyBUF_FORMAT, PyBUF_WRITABLE, PyBuffer_FillInfo, PyBuffer_Release,
    PyObject_CheckBuffer, PyObject_GetBuffer,
)
from cpython.bytearray cimport PyByteArray_FromStringAndSize
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.complex cimport PyComplex_ImagAsDouble, PyComplex_RealAsDouble
from cpython.dict cimport PyDict_Next, PyDict_SetItem
from cpython.exc cimport PyErr_CheckSignals, PyErr_SetFromErrno, PyErr_WarnEx
from cpython.float cimport PyFloat_AS_DOUBLE, PyFloat_CheckExact
from cpython.list cimport PyList_New, PyList_SET_ITEM
from cpython.long cimport PyLong_AsLongLongAndOverflow, PyLong_CheckExact
from cpython.number cimport PyIndex_Check, PyNumber_Index
from cpython.object cimport PyObject, PyTypeObject
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid
from cpython.ref cimport Py_DECREF, Py_INCREF, Py_XDECREF
from cpython.tuple cimport PyTuple_New, PyTuple_SET_ITEM
from cpython.unicode cimport PyUnicode_DecodeUTF8
from libc.errno cimport EAGAIN, EINTR, errno
from libc.math cimport INFINITY, NAN, copysign, fabs, frexp, isnan, ldexp, rint
from libc.signal cimport SIGBUS, SIGSEGV
from libc.stdint cimport (
    int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t, uintptr_t,
)
from libc.stdlib cimport calloc, free, malloc, realloc
from libc.string cimport memcmp, memcpy, memmove, memset, strerror
from posix.ioctl cimport ioctl
from posix.mman cimport (
    MADV_DONTNEED, MAP_FAILED, MAP_FIXED, MAP_PRIVATE, MAP_SHARED, PROT_READ, PROT_WRITE, madvise, mmap, munmap,
)
from posix.signal cimport SIG_BLOCK, SIG_SETMASK, sigaction, sigaction_t, sigdelset, sigfillset, sigset_t
from posix.stdlib cimport posix_memalign
from posix.time cimport CLOCK_MONOTONIC, CLOCK_MONOTONIC_COARSE, clock_gettime, timespec
from posix.uio cimport iovec
from posix.unistd cimport close, getpid, write

import sys
from os import environ, pipe, urandom

from pyrte import error_classes as errors
from pyrte.errors import MPIError, PyrteError


cdef extern from "Python.h":
    Py_ssize_t references "Py_REFCNT"(PyObject*)
    PyObject** items_of "PySequence_Fast_ITEMS"(object)
    Py_ssize_t item_count "PySequence_Fast_GET_SIZE"(object)
    int Py_EnterRecursiveCall(const char* where) except *
    void Py_LeaveRecursiveCall()
    bint Py_IsInitialized()
    int Py_AddPendingCall(int (*function)(void*) except -1, void* argument)
    void* PyEval_GetFrame()
    int PyGC_Enable()
    int PyGC_Disable()
    bint PyUnicode_IS_ASCII(object)
    int PyUnicode_KIND(object)
    void PyUnicode_InternInPlace(PyObject**)
    void* PyUnicode_DATA(object)
    const char* PyUnicode_AsUTF8AndSize(object, Py_ssize_t*) except NULL

cdef extern from "queues.h":
    enum: LINE  # the size of a cache line

cdef extern from "atomics.h" nogil:
    uint64_t shared_load(uint64_t*)
    void shared_store(uint64_t*, uint64_t)
    void shared_publish(uint64_t*, uint64_t)
    uint64_t shared_exchange(uint64_t*, uint64_t)
    uint64_t shared_add(uint64_t*, uint64_t)
    uint64_t shared_or(uint64_t*, uint64_t)
    uint64_t shared_and(uint64_t*, uint64_t)
    uint32_t shared_load32 "shared_load"(uint32_t*)
    void shared_store32 "shared_store"(uint32_t*, uint32_t)
    uint32_t shared_add32 "shared_add"(uint32_t*, uint32_t)
    bint shared_replace(uint64_t*, uint64_t expected, uint64_t value)
    bint shared_replace32 "shared_replace"(uint32_t*, uint32_t expected, uint32_t value)
    void shared_fence()

cdef extern from "intrinsics.h" nogil:
    int trailing_zeros "__builtin_ctzll"(uint64_t)
    void cpu_relax()
    void prefetch "__builtin_prefetch"(const void*)
    void prefetch_to_write(const void*)
    void copy_past_cache(char* target, const char* source, size_t size)
    int leading_zeros "__builtin_clzll"(uint64_t)
    uint64_t swap_bytes "__builtin_bswap64"(uint64_t)
    void combine_vectorised(int op, int element, char* out, const char* left, const char* right, size_t size)

cdef extern from "<sys/epoll.h>" nogil:
    enum: EPOLLIN, EPOLLOUT, EPOLL_CTL_ADD, EPOLL_CTL_MOD, EPOLL_CTL_DEL, EPOLL_CLOEXEC
    ctypedef union epoll_data_t:
        int fd
    struct epoll_event:
        uint32_t events
        epoll_data_t data
    int epoll_create1(int flags)
    int epoll_ctl(int poller, int operation, int fd, epoll_event*)
    int epoll_wait(int poller, epoll_event*, int count, int milliseconds)

cdef extern from "<sys/socket.h>" nogil:
    enum: AF_UNIX, SOCK_DGRAM, SOCK_NONBLOCK, SOCK_CLOEXEC, MSG_NOSIGNAL, MSG_DONTWAIT
    ctypedef unsigned socklen_t
    struct sockaddr:
        unsigned short sa_family
    struct msghdr:
        iovec* msg_iov
        size_t msg_iovlen
    int socket(int family, int kind, int protocol)
    int bind(int fd, const sockaddr*, socklen_t)
    int getsockname(int fd, sockaddr*, socklen_t*)
    int getsockopt(int fd, int level, int option, void* value, socklen_t*)
    int setsockopt(int fd, int level, int option, const void* value, socklen_t)
    ssize_t socket_recv "recv"(int fd, void*, size_t, int flags)
    ssize_t socket_send "send"(int fd, const void*, size_t, int flags)
    ssize_t sendmsg(int fd, const msghdr*, int flags)
    ssize_t sendto(int fd, const void*, size_t, int flags, const sockaddr*, socklen_t)

cdef extern from "<sys/uio.h>" nogil:
    ssize_t process_vm_readv(int pid, const iovec*, unsigned long, const iovec*, unsigned long, unsigned long)
    ssize_t process_vm_writev(int pid, const iovec*, unsigned long, const iovec*, unsigned long, unsigned long)

cdef extern from "<sys/syscall.h>" nogil:
    enum: SYS_futex, SYS_gettid
    long syscall(long, ...)

cdef extern from "<linux/futex.h>":
    enum: FUTEX_WAIT_PRIVATE, FUTEX_WAKE_PRIVATE

cdef extern from "<fcntl.h>" nogil:
    enum: FALLOC_FL_PUNCH_HOLE, FALLOC_FL_KEEP_SIZE
    int fallocate(int fd, int mode, int64_t offset, int64_t length)

cdef extern from "<sys/mman.h>":
    enum: MADV_HUGEPAGE

cdef extern from "<sched.h>" nogil:
    int sched_getcpu()
    int sched_yield()


cpdef enum:
    ANY_SOURCE = -2
    ANY_TAG = -1
    PROC_NULL = -1
    ROOT = -3
    UNDEFINED = -32766
    ORDER_C = 0
    LOCK_EXCLUSIVE = 1
    LOCK_SHARED = 2
    MODE_NOCHECK = 1024
    MODE_NOSUCCEED = 16384

cdef enum:
    KiB = 1024
    MiB = 1024 * 1024
    PAGE = 64 * KiB  # the largest page of any supported machine


cdef inline double now() noexcept nogil:
    cdef timespec time
    clock_gettime(CLOCK_MONOTONIC, &time)
    return time.tv_sec + time.tv_nsec * 1e-9


cdef inline double coarse_now() noexcept nogil:
    """As `now`, to a few milliseconds, and several times cheaper."""
    cdef timespec time
    clock_gettime(CLOCK_MONOTONIC_COARSE, &time)
    return time.tv_sec + time.tv_nsec * 1e-9


cdef inline void futex_wait(uint32_t* word, uint32_t seen, double seconds) noexcept nogil:
    """Sleep while the word is as `seen`, until `futex_wake`, and for no longer than `seconds`."""
    cdef timespec timeout = timespec(<long>seconds, <long>((seconds - <long>seconds) * 1e9))
    syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, seen, &timeout, NULL, 0)


cdef inline void futex_wake(uint32_t* word) noexcept nogil:
    syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, 0x7fffffff, NULL, NULL, 0)


def Wtime():
    """Seconds since a fixed moment, on this node's monotonic clock."""
    return now()
