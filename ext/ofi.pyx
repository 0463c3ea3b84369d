# cython: embedsignature.format=clinic
"""A reliable, ordered libfabric endpoint. The library is the site's own, loaded when it is first needed.

Small messages are copied through one registered block. Reads and writes go straight to the program's memory.
"""

cimport cython
from cpython.pycapsule cimport PyCapsule_New
from ofi_calls cimport EndpointCalls, RemoteKey, Route
from libc.errno cimport EAGAIN, ENOMEM, errno
from libc.stdint cimport uint32_t, uint64_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy, memset, strdup
from posix.dlfcn cimport RTLD_NOW, dlerror, dlopen, dlsym
from posix.mman cimport MADV_DONTFORK, MAP_ANONYMOUS, MAP_FAILED, MAP_PRIVATE, PROT_READ, PROT_WRITE
from posix.mman cimport madvise, mmap, munmap
from posix.signal cimport SIG_BLOCK, SIG_SETMASK, sigdelset, sigfillset, sigset_t
from libc.signal cimport SIGBUS, SIGSEGV
from posix.uio cimport iovec
from posix.unistd cimport close, usleep

import os


cdef extern from "<pthread.h>" nogil:
    ctypedef unsigned long pthread_t
    ctypedef struct pthread_mutex_t:
        pass
    int pthread_create(pthread_t*, const void*, void* (*)(void*) noexcept nogil, void*)
    int pthread_join(pthread_t, void**)
    int pthread_setname_np(pthread_t, const char*)
    int pthread_sigmask(int, const sigset_t*, sigset_t*)
    int pthread_mutex_init(pthread_mutex_t*, const void*)
    int pthread_mutex_lock(pthread_mutex_t*)
    int pthread_mutex_trylock(pthread_mutex_t*)
    int pthread_mutex_unlock(pthread_mutex_t*)

cdef extern from "<poll.h>" nogil:
    enum: POLLIN
    struct pollfd:
        int fd
        short events, revents
    int poll_fds "poll"(pollfd*, unsigned long, int)

cdef extern from "<sys/eventfd.h>" nogil:
    enum: EFD_CLOEXEC, EFD_NONBLOCK
    int eventfd(unsigned, int)
    int eventfd_read(int, uint64_t*)
    int eventfd_write(int, uint64_t)

cdef extern from "<sys/random.h>" nogil:
    ssize_t getrandom(void*, size_t, unsigned)

cdef extern from "<netdb.h>" nogil:
    enum: NI_NUMERICHOST
    struct sockaddr:
        pass
    int getnameinfo(const sockaddr*, unsigned, char*, unsigned, char*, unsigned, int)

cdef extern from "atomics.h" nogil:
    uint64_t shared_load(uint64_t*)
    void shared_store(uint64_t*, uint64_t)
    void shared_publish(uint64_t*, uint64_t)

cdef enum:
    BUFFER_SIZE = 16384 + 128  # a message of 16 KiB and its headers
    RECEIVES = 64
    SENDS = 128
    SENDS_PER_PEER = 16  # so that one slow receiver cannot hold them all
    COPIES = 32  # reads and writes
    COPIES_PER_PEER = 8
    IBV_FORK_UNNEEDED = 2

LARGEST_SEND = BUFFER_SIZE

include "ofi/library.pxi"
include "ofi/endpoint.pxi"
include "ofi/messages.pxi"
include "ofi/memory.pxi"
include "ofi/driver.pxi"
