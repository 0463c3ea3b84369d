/* Notices that Open MPI is starting in this process, and only then asks the daemon for a PMIx server.
 *
 * Open MPI finds its server by environment variables that name a TCP port, and a job that uses no library must open
 * none. Wrappers and dlopen hide which programs will need one. So every rank has this library: by LD_PRELOAD in a
 * command, by dlopen in Python. It is C because it must load where there is no interpreter.
 */
#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define SOCKET_MARK "PYRTE_LIBRARY_SOCKET" /* as in pyrte/compat/libraries.py */
#define HOLDER "PYRTE_LIBRARY_HOLDER"
#define TRIPWIRE "OMPI_MCA_hook"

/* The socket to the daemon; -1 if there is none, or if PMI_FD comes from a launcher that a rank has started. */
static int daemon_socket(void)
{
    const char *mark = getenv(SOCKET_MARK), *fd = getenv("PMI_FD");
    return mark && fd && atoi(mark) == atoi(fd) ? atoi(fd) : -1;
}

static int starts_with(const char *text, const char *prefix)
{
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

static void remove_tripwire(void)
{
    const char *text = getenv(TRIPWIRE);
    if (text && starts_with(text, "pyrte"))
        unsetenv(TRIPWIRE);
}

static int leads_to_the_job(const char *entry)
{
    static const char *const prefixes[] = {
        "PMI_FD=", "MPI_LOCAL", "PMIX_", "OMPI_MCA_ess", "OMPI_MCA_schizo", "OMPI_MCA_orte_", "OMPI_APP_CTX_",
        "PYRTE_LIBRARY_", "PYRTE_TICKET=",
    };
    for (size_t index = 0; index < sizeof prefixes / sizeof *prefixes; index++)
        if (starts_with(entry, prefixes[index]))
            return !starts_with(entry, "PMIX_MCA_");
    return 0;
}

/* The first program of a rank that links an MPI library is the rank. Its children run on their own. */
__attribute__((constructor)) static void keep_children_out(void)
{
    const char *holder = getenv(HOLDER);
    char pid[16];
    if (holder && atoi(holder) != getpid()) {
        char **kept = environ;
        for (char **entry = environ; *entry; entry++)
            if (!leads_to_the_job(*entry))
                *kept++ = *entry;
        *kept = NULL;
    } else if (daemon_socket() >= 0 && dlsym(RTLD_DEFAULT, "MPI_Init")) {
        snprintf(pid, sizeof pid, "%d", (int)getpid());
        setenv(HOLDER, pid, 1);
    }
    if (dlsym(RTLD_DEFAULT, "PMIx_server_init")) /* mpirun would pass it on to other hosts */
        remove_tripwire();
}

static const char *file_of(void *address)
{
    Dl_info found;
    return address && dladdr(address, &found) && found.dli_fname ? found.dli_fname : "";
}

/* The request is a line of fields that end in NUL. The answer has NAME=value in such fields, and then an empty one. */
static int ask_for_server(int fd, void *mpi)
{
    static char answer[1 << 16]; /* the environment keeps pointing into it */
    const char *path = getenv("LD_LIBRARY_PATH");
    char *request;
    size_t size = 0;
    int length = asprintf(&request, "pmix%c%s%c%s%c%s%c\n", 0, file_of(dlsym(mpi, "PMIx_server_init")), 0,
                          file_of(dlsym(mpi, "ompi_mpi_init")), 0, path ? path : "", 0);
    if (length < 0 || send(fd, request, length, MSG_NOSIGNAL) != length)
        return 0;
    free(request);
    while (size < 2 || answer[size - 1] || answer[size - 2]) {
        ssize_t count = read(fd, answer + size, sizeof answer - size);
        if (count == 0 || (count < 0 && errno != EINTR))
            return 0;
        size += count > 0 ? count : 0;
    }
    for (char *entry = answer; *entry; entry += strlen(entry) + 1)
        putenv(entry);
    return 1;
}

/* Open MPI 4 and 5 call this in another of their libraries before they look for a launcher. */
__attribute__((visibility("default"))) int opal_init_util(int *argc, char ***argv)
{
    void *caller = dlopen(file_of(__builtin_return_address(0)), RTLD_LAZY | RTLD_NOLOAD);
    void *real = caller ? dlsym(caller, "opal_init_util") : NULL;
    int fd = daemon_socket();
    remove_tripwire();
    /* mpirun and mpicc call it too, but not from the MPI library. */
    if (real && real != (void *)opal_init_util && dlsym(caller, "ompi_mpi_init") && fd >= 0 &&
        !getenv("PMIX_NAMESPACE") && !ask_for_server(fd, caller)) {
        fprintf(stderr, "pyrte: Open MPI cannot reach its daemon: a wrapper has closed descriptor %d (PMI_FD), or "
                        "`ulimit -n` is too low for the node's ranks\n", fd);
        _exit(1);
    }
    if (!real || real == (void *)opal_init_util)
        real = dlsym(RTLD_NEXT, "opal_init_util");
    return real ? ((int (*)(int *, char ***))real)(argc, argv) : -1;
}
