"""Preloaded into the PMIx server, so that pyrte sees each connection before libpmix reads from it.

libpmix listens on a TCP port of the loopback interface, and believes the user id that a client claims.
Like open_mpi_hook.pyx, this is never imported, and the linker keeps only what accept_guard.map names.
"""

from libc cimport errno
from posix.unistd cimport close


cdef extern from "<sys/socket.h>" nogil:
    ctypedef unsigned socklen_t
    struct sockaddr
    int accept4(int listener, sockaddr* address, socklen_t* size, int flags)

cdef public bint (*pyrte_admits)(int fd) noexcept nogil  # set by pyrte/daemon/pmix/server.py


cdef public int accept(int listener, sockaddr* address, socklen_t* size) noexcept nogil:
    cdef int fd = accept4(listener, address, size, 0)
    if fd < 0 or (pyrte_admits and pyrte_admits(fd)):
        return fd
    close(fd)
    errno.errno = errno.EAGAIN
    return -1
