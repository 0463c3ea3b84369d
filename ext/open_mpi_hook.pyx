"""Notices that Open MPI is starting in this process, and only then asks the daemon for a PMIx server.

Open MPI finds its server by environment variables that name a TCP port, and a job that uses no library must open none.
Wrappers and dlopen hide which programs will need one. So every rank has this library: by LD_PRELOAD in a command, by
dlopen in Python.

It must load where there is no interpreter. So it is never imported, its variables start as zero, and the linker keeps
only what open_mpi_hook.map names. The build fails if that refers to Python.
"""

from libc.errno cimport EINTR, errno
from libc.stdio cimport fprintf, snprintf, stderr
from libc.stdlib cimport atoi, free, getenv
from libc.string cimport strchr, strcmp, strlen, strncmp
from posix.dlfcn cimport RTLD_LAZY, dlopen, dlsym
from posix.stdlib cimport putenv, setenv, unsetenv
from posix.unistd cimport _exit, getpid, read


cdef extern from "<dlfcn.h>" nogil:
    enum: RTLD_NOLOAD
    void* RTLD_DEFAULT
    void* RTLD_NEXT
    ctypedef struct Dl_info:
        const char* dli_fname
    int dladdr(const void* address, Dl_info* found)

cdef extern from "<errno.h>" nogil:
    char* program_invocation_short_name

cdef extern from "<stdio.h>" nogil:
    int asprintf(char** text, const char* format, ...)

cdef extern from "<string.h>" nogil:
    char* strdup(const char* text)
    char* strsep(char** rest, const char* separators)

cdef extern from "<sys/socket.h>" nogil:
    enum: MSG_NOSIGNAL
    ssize_t send(int fd, const void* data, size_t size, int flags)

cdef extern from "<unistd.h>" nogil:
    char** environ

cdef extern from * nogil:
    void* __builtin_return_address(unsigned level)

ctypedef int (*InitUtil)(int* argc, char*** argv) noexcept nogil
ctypedef int (*Execvp)(const char* file, char* const* argv) noexcept nogil

cdef char answer[1 << 16]  # the environment keeps pointing into it
cdef const char* essentials  # in env(1): the variables that must outlast its -i
cdef Execvp next_execvp


cdef int daemon_socket() noexcept nogil:
    """-1 if there is none, or if PMI_FD comes from a launcher that a rank has started."""
    cdef const char* mark = getenv("PYRTE_LIBRARY_SOCKET")  # these names are set in pyrte/compat/libraries.py
    cdef const char* fd = getenv("PMI_FD")
    return atoi(fd) if mark and fd and atoi(mark) == atoi(fd) else -1


cdef bint starts_with(const char* text, const char* prefix) noexcept nogil:
    return text != NULL and strncmp(text, prefix, strlen(prefix)) == 0


cdef void remove_tripwire() noexcept nogil:
    if starts_with(getenv("OMPI_MCA_hook"), "pyrte"):
        unsetenv("OMPI_MCA_hook")


cdef bint leads_to_the_job(const char* entry) noexcept nogil:
    return (
        starts_with(entry, "PMI_FD=") or starts_with(entry, "MPI_LOCAL")
        or starts_with(entry, "PMIX_") and not starts_with(entry, "PMIX_MCA_")
        or starts_with(entry, "OMPI_MCA_ess") or starts_with(entry, "OMPI_MCA_schizo")
        or starts_with(entry, "OMPI_MCA_orte_") or starts_with(entry, "OMPI_APP_CTX_")
        or starts_with(entry, "PYRTE_LIBRARY_") or starts_with(entry, "PYRTE_TICKET=")
    )


cdef void forget_the_job() noexcept nogil:
    cdef size_t index = 0, kept = 0
    while environ[index]:
        if not leads_to_the_job(environ[index]):
            environ[kept] = environ[index]
            kept += 1
        index += 1
    environ[kept] = NULL


cdef public void at_load() noexcept nogil:
    """The first program of a rank that links an MPI library is the rank. Its children run on their own."""
    global essentials, next_execvp
    cdef const char* holder = getenv("PYRTE_LIBRARY_HOLDER")
    cdef char pid[16]
    next_execvp = <Execvp>dlsym(RTLD_NEXT, "execvp")  # now, since the child of a fork must not take the loader's lock
    if holder and atoi(holder) != getpid():
        forget_the_job()
    elif daemon_socket() >= 0 and dlsym(RTLD_DEFAULT, "MPI_Init"):
        snprintf(pid, sizeof(pid), "%d", <int>getpid())
        setenv("PYRTE_LIBRARY_HOLDER", pid, True)
    elif daemon_socket() >= 0 and not getenv("PMIX_NAMESPACE") and strcmp(program_invocation_short_name, "env") == 0:
        essentials = getenv("PYRTE_LIBRARY_ESSENTIALS")
    if dlsym(RTLD_DEFAULT, "PMIx_server_init"):  # mpirun would pass it on to other hosts
        remove_tripwire()


cdef void restore_essentials() noexcept nogil:
    cdef char* rest = strdup(essentials)
    cdef char* entry
    cdef char* equals
    setenv("PYRTE_LIBRARY_ESSENTIALS", essentials, True)
    while rest:
        entry = strsep(&rest, "\x1f")
        equals = strchr(entry, c"=")
        if equals:
            equals[0] = 0
            setenv(entry, equals + 1, False)


cdef public int execvp(const char* file, char* const* argv) noexcept nogil:
    """A program behind `env -i` would silently be a world of one, so it gets back what leads to the job."""
    if essentials and not getenv("PYRTE_LIBRARY_ESSENTIALS") and not getenv("PYRTE_LIBRARY_SOCKET"):
        restore_essentials()
    if next_execvp:
        return next_execvp(file, argv)
    return (<Execvp>dlsym(RTLD_NEXT, "execvp"))(file, argv)  # for a library that was initialised before this one


cdef const char* file_of(void* address) noexcept nogil:
    cdef Dl_info found
    if address and dladdr(address, &found) and found.dli_fname:
        return found.dli_fname
    return ""


cdef bint ask_for_server(int fd, void* mpi) noexcept nogil:
    """The request is a line of fields that end in NUL. The answer has NAME=value in such fields, then an empty one."""
    cdef const char* path = getenv("LD_LIBRARY_PATH")
    cdef char* request
    cdef char* entry = answer
    cdef size_t size = 0
    cdef ssize_t count
    if not path:
        path = ""
    count = asprintf(&request, "pmix%c%s%c%s%c%s%c\n", 0, file_of(dlsym(mpi, "PMIx_server_init")), 0,
                     file_of(dlsym(mpi, "ompi_mpi_init")), 0, path, 0)
    if count < 0 or send(fd, request, count, MSG_NOSIGNAL) != count:
        return False
    free(request)
    while size < 2 or answer[size - 1] or answer[size - 2]:
        count = read(fd, &answer[size], sizeof(answer) - size)
        if count > 0:
            size += count
        elif count == 0 or errno != EINTR:
            return False
    while entry[0]:
        putenv(entry)
        entry += strlen(entry) + 1
    return True


cdef public int opal_init_util(int* argc, char*** argv) noexcept nogil:
    """Open MPI 4 and 5 call this in another of their libraries before they look for a launcher."""
    cdef void* caller = dlopen(file_of(__builtin_return_address(0)), RTLD_LAZY | RTLD_NOLOAD)
    cdef void* real = dlsym(caller, "opal_init_util") if caller else NULL
    cdef int fd = daemon_socket()
    remove_tripwire()
    if not real or real == <void*>opal_init_util:
        real = dlsym(RTLD_NEXT, "opal_init_util")
    # mpirun and mpicc call it too, but not from the MPI library.
    elif dlsym(caller, "ompi_mpi_init") and fd >= 0 and not getenv("PMIX_NAMESPACE") and not ask_for_server(fd, caller):
        fprintf(stderr, "pyrte: Open MPI cannot reach its daemon: a wrapper has closed descriptor %d (PMI_FD), or "
                        "`ulimit -n` is too low for the node's ranks\n", fd)
        _exit(1)
    return (<InitUtil>real)(argc, argv) if real else -1
