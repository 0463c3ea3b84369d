# cython: embedsignature.format=clinic
"""The few Linux calls that the standard library lacks."""

from cpython.exc cimport PyErr_SetFromErrno
from libc.errno cimport EINTR, errno
from libc.stdio cimport fflush
from posix.dlfcn cimport dlopen, dlsym
from posix.fcntl cimport F_DUPFD, fcntl
from posix.unistd cimport getpid, read, write
from posix.wait cimport waitpid


cdef extern from "<sys/prctl.h>":
    enum: PR_SET_PDEATHSIG, PR_SET_PTRACER
    int prctl(int, unsigned long, unsigned long, unsigned long, unsigned long)

cdef extern from "<unistd.h>":
    char** environ

cdef extern from "<stdlib.h>":
    int on_exit(void (*handler)(int status, void* argument) noexcept nogil, void* argument)

cdef extern from "<sys/syscall.h>":
    enum: SYS_memfd_create
    long syscall(long, ...)

cdef extern from "<linux/memfd.h>":
    enum: MFD_CLOEXEC

cdef extern from "<netinet/in.h>":
    enum: AF_INET, AF_INET6
    struct sockaddr:
        unsigned short sa_family
    struct sockaddr_in:
        char sin_addr
    struct sockaddr_in6:
        char sin6_addr

cdef extern from "<net/if.h>":
    enum: IFF_UP, IFF_RUNNING, IFF_LOOPBACK

cdef extern from "<ifaddrs.h>":
    struct ifaddrs:
        ifaddrs* ifa_next
        char* ifa_name
        unsigned ifa_flags
        sockaddr* ifa_addr
        sockaddr* ifa_netmask
    int getifaddrs(ifaddrs**)
    void freeifaddrs(ifaddrs*)


def memory_file(str name):
    """memfd_create, which Pythons that were built for an old C library, like conda's, do not have."""
    cdef bytes text = name.encode()
    cdef long fd = syscall(SYS_memfd_create, <char*>text, <int>MFD_CLOEXEC)
    if fd < 0:
        PyErr_SetFromErrno(OSError)
    return fd


def inheritable_copy(int fd, int lowest):
    """fcntl's F_DUPFD. Importing that module would slow the start of every rank."""
    cdef int copy = fcntl(fd, F_DUPFD, lowest)
    if copy < 0:
        PyErr_SetFromErrno(OSError)
    return copy


def die_with_parent(int signal):
    prctl(PR_SET_PDEATHSIG, signal, 0, 0, 0)


def allow_memory_access(int pid):
    """Under Yama, let the descendants of `pid` use process_vm_readv on this process."""
    prctl(PR_SET_PTRACER, pid, 0, 0, 0)


cdef struct Farewell:
    int fd, pid, child
    char packet[2]

cdef Farewell farewell


cdef void send_status(int status, void* unused) noexcept nogil:
    cdef ssize_t count = 1
    if getpid() != farewell.pid:
        return
    farewell.packet[1] = status
    fflush(NULL)
    if write(farewell.fd, farewell.packet, 2) == 2:
        while count > 0 or (count < 0 and errno == EINTR):
            count = read(farewell.fd, farewell.packet, 2)
    if farewell.child:
        waitpid(farewell.child, NULL, 0)


def send_status_at_exit(int fd, bytes prefix, int child):
    """Write the prefix and the exit status to `fd`, then wait until the other end closes, and for `child` if not 0."""
    farewell.fd, farewell.pid, farewell.child, farewell.packet[0] = fd, getpid(), child, prefix[0]
    on_exit(send_status, NULL)


cdef bytes packed(sockaddr* address, int family):
    if family == AF_INET:
        return (<char*>&(<sockaddr_in*>address).sin_addr)[:4]
    return (<char*>&(<sockaddr_in6*>address).sin6_addr)[:16]


def interface_addresses():
    """(interface, packed address, packed netmask, is loopback) for each IP address whose link is up."""
    cdef ifaddrs* first
    cdef ifaddrs* entry
    cdef int family
    if getifaddrs(&first):
        PyErr_SetFromErrno(OSError)
    found = []
    entry = first
    while entry != NULL:
        family = entry.ifa_addr.sa_family if entry.ifa_addr != NULL and entry.ifa_netmask != NULL else 0
        if family in (AF_INET, AF_INET6) and entry.ifa_flags & IFF_UP and entry.ifa_flags & IFF_RUNNING:
            found.append((entry.ifa_name.decode(), packed(entry.ifa_addr, family), packed(entry.ifa_netmask, family),
                          bool(entry.ifa_flags & IFF_LOOPBACK)))
        entry = entry.ifa_next
    freeifaddrs(first)
    return found


def library_reaches(bytes path, bytes symbol, int flags):
    """Whether a shared library, or one that it links, defines `symbol`. The library stays loaded."""
    cdef void* library = dlopen(path, flags)
    return library != NULL and dlsym(library, symbol) != NULL


def environment():
    """The C library's NAME=value entries. os.environ lacks those that os.putenv and C code have set."""
    cdef char** entry = environ
    entries = []
    while entry != NULL and entry[0] != NULL:
        entries.append(<bytes>entry[0])
        entry += 1
    return entries
