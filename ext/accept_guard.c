/* Preloaded into the PMIx server, so that pyrte sees each connection before libpmix reads from it.
 *
 * libpmix listens on a TCP port of the loopback interface, and believes the user id that a client claims.
 */
#include <errno.h>
#include <sys/socket.h>
#include <unistd.h>

__attribute__((visibility("default"))) int (*pyrte_admits)(int fd); /* set by pyrte/daemon/pmix/server.py */

__attribute__((visibility("default"))) int accept(int listener, struct sockaddr *restrict address, socklen_t *restrict size)
{
    int fd = accept4(listener, address, size, 0);
    if (fd < 0 || (pyrte_admits && pyrte_admits(fd)))
        return fd;
    close(fd);
    errno = EAGAIN;
    return -1;
}
