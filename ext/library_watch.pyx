"""Tells the daemon when this Python process is inside its MPI library's MPI_Init or MPI_Finalize.

Both wait for all ranks, and no Python code can run meanwhile. The daemon sends SIGURG when the library first speaks to
it. MPI_Finalize begins by deleting the attributes of MPI_COMM_SELF, so one is set as soon as MPI_Init has returned.
The lines that go to the daemon are read in pyrte/daemon/library_jobs.py.
"""

from libc cimport errno
from libc.signal cimport SIG_DFL, SIGURG
from libc.string cimport memset, strlen
from posix.dlfcn cimport RTLD_LAZY, dlopen, dlsym
from posix.signal cimport SA_RESTART, sigaction, sigaction_t
from posix.unistd cimport getpid


ctypedef int (*PendingCall)(void* argument) except -1

cdef extern from "Python.h" nogil:
    ctypedef struct PyInterpreterState
    ctypedef struct PyThreadState
    bint Py_IsInitialized()
    PyInterpreterState* PyInterpreterState_Main()
    PyThreadState* PyInterpreterState_ThreadHead(PyInterpreterState* interpreter)
    PyThreadState* PyThreadState_Next(PyThreadState* thread)
    PyThreadState* PyThreadState_Get()
    int Py_AddPendingCall(PendingCall function, void* argument)

cdef extern from "<dlfcn.h>":
    enum: RTLD_NOLOAD

cdef extern from "<sys/socket.h>" nogil:
    enum: MSG_DONTWAIT, MSG_NOSIGNAL
    ctypedef unsigned socklen_t
    struct sockaddr:
        unsigned short sa_family
    int getpeername(int fd, sockaddr* address, socklen_t* size)
    ssize_t send(int fd, const void* data, size_t size, int flags)

cdef enum:
    MPICH_COMM_SELF = 0x44000001

# A handle is a pointer in Open MPI, and an int in MPICH's family. Either is passed in one register.
ctypedef int (*Query)(int* flag) noexcept nogil
ctypedef int (*CreateKeyval)(void* copy, void* delete, int* keyval, void* state) noexcept nogil
ctypedef int (*FreeKeyval)(int* keyval) noexcept nogil
ctypedef int (*SetAttr)(void* comm, int keyval, void* value) noexcept nogil

cdef int daemon, watched_pid
cdef bint has_started
cdef PyThreadState* main_thread
cdef object list_libraries


cdef void tell(const char* line) noexcept nogil:
    if getpid() == watched_pid:
        send(daemon, line, strlen(line), MSG_DONTWAIT | MSG_NOSIGNAL)


cdef void tell_if_alone() noexcept nogil:
    """Another thread could still send messages. The newest is the head of the list."""
    if Py_IsInitialized() and PyInterpreterState_ThreadHead(PyInterpreterState_Main()) == main_thread:
        tell("pyrte alone\n")


cdef bint has_spoken() noexcept nogil:
    """The daemon names its end of the socket before it sends the signal. Any other SIGURG means nothing."""
    cdef sockaddr name
    cdef socklen_t size = sizeof(name)
    return getpeername(daemon, &name, &size) == 0 and size > sizeof(name.sa_family)


cdef void library_starts(int number) noexcept nogil:
    global has_started
    cdef int saved = errno.errno
    if not has_started and Py_IsInitialized() and has_spoken():
        has_started = True
        tell_if_alone()
        Py_AddPendingCall(back_in_python, NULL)
    errno.errno = saved


cdef int back_in_python(void* unused) except -1:
    tell("pyrte returned\n")
    for path in list_libraries():
        if set_attribute(path):
            break
    return 0


cdef bint holds(void* library, const char* question) noexcept:
    cdef Query query = <Query>dlsym(library, question)
    cdef int flag = False
    return query != NULL and query(&flag) == 0 and flag


cdef bint set_attribute(bytes path):
    cdef void* library = dlopen(path, RTLD_LAZY | RTLD_NOLOAD)
    cdef void* comm_self
    cdef int keyval
    if not library or not holds(library, "PMPI_Initialized") or holds(library, "PMPI_Finalized"):
        return False
    comm_self = dlsym(library, "ompi_mpi_comm_self")
    if not comm_self and b".so.12" in path.rpartition(b"/")[2]:  # the version that MPICH's family has agreed on
        comm_self = <void*>MPICH_COMM_SELF
    if not comm_self or not holds(library, "PMPI_Is_thread_main"):
        return False
    if (<CreateKeyval>dlsym(library, "PMPI_Comm_create_keyval"))(<void*>never_copy, <void*>deleted, &keyval, NULL) == 0:
        (<SetAttr>dlsym(library, "PMPI_Comm_set_attr"))(comm_self, keyval, NULL)
        (<FreeKeyval>dlsym(library, "PMPI_Comm_free_keyval"))(&keyval)  # it lasts as long as its attribute
    return True


cdef int never_copy(void* comm, int keyval, void* state, void* value, void* copy, int* copied) noexcept nogil:
    copied[0] = False
    return 0


cdef int deleted(void* comm, int keyval, void* value, void* state) noexcept nogil:
    tell("pyrte finalizing\n")
    tell_if_alone()
    return 0


def watch(int fd, libraries):
    """`fd` is the library's socket to the daemon, and `libraries()` lists the files that may be the library."""
    global daemon, watched_pid, main_thread, list_libraries
    cdef sigaction_t action
    daemon, watched_pid, main_thread, list_libraries = fd, getpid(), PyThreadState_Get(), libraries
    while PyThreadState_Next(main_thread):
        main_thread = PyThreadState_Next(main_thread)
    sigaction(SIGURG, NULL, &action)
    if action.sa_handler == SIG_DFL:
        memset(&action, 0, sizeof(action))
        action.sa_handler, action.sa_flags = library_starts, SA_RESTART
        sigaction(SIGURG, &action, NULL)
