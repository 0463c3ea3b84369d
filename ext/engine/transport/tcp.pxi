# The `tcp` transport. The node's daemon dials and authenticates; a rank only ever sees ready sockets.
#
# If two ranks dial each other at once, each writes to the socket that it got first and reads both.

cdef extern from "<netinet/in.h>" nogil:
    enum: IPPROTO_TCP

cdef extern from "<netinet/tcp.h>" nogil:
    enum: TCP_NODELAY, TCP_INFO, TCP_CONGESTION
    struct tcp_info:
        uint32_t tcpi_last_ack_recv
        uint8_t tcpi_retransmits
        uint8_t tcpi_probes

cdef extern from "<linux/sockios.h>":
    enum: SIOCOUTQ

cdef enum:
    READ_AHEAD = 32 * KiB
    GATHER_BELOW = 4 * KiB  # below this, one copy costs less than an I/O vector
    READS_PER_TURN = 16
    STRIPED_FROM = 256 * KiB  # with several interfaces, a larger message is worth an offer

cdef char socket_buffer[READ_AHEAD]
cdef char small_frame[GATHER_BELOW]


@cython.final
@cython.internal
cdef class TcpLink(Link):
    cdef int fd
    cdef bint writable
    cdef bint unconfirmed  # the kernel may still hold bytes that were written
    cdef double silent_since
    cdef unsigned burst, burst_turn  # non-blocking sends since the last turn of progress

    cdef void note_burst(self) noexcept:
        """From the third send in a row, let the kernel join them into packets.

        The next turn sends what it holds. If the program computes instead, the peer's acknowledgement does.
        """
        self.burst = self.burst + 1 if self.burst_turn == turns else 1
        self.burst_turn = turns
        if self.burst == 3 and self.fd >= 0:
            self.set_no_delay(False)
            corked.append(self)

    cdef void uncork(self) noexcept:
        self.burst = 0
        self.set_no_delay(True)

    cdef void set_no_delay(self, int on) noexcept:
        setsockopt(self.fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on))

    cdef size_t write(self, const Header* header, const char* payload, size_t written, Data source) except? 0:
        cdef size_t size = frame_size(header)
        cdef iovec pieces[2]
        cdef msghdr message
        cdef ssize_t count
        if not self.writable:
            return written
        if written >= HEADER_SIZE:
            count = socket_send(self.fd, payload + written - HEADER_SIZE, HEADER_SIZE + size - written, MSG_NOSIGNAL)
        elif HEADER_SIZE + size <= GATHER_BELOW:
            memcpy(small_frame, header, HEADER_SIZE)
            memcpy(small_frame + HEADER_SIZE, payload, size)
            count = socket_send(self.fd, small_frame + written, HEADER_SIZE + size - written, MSG_NOSIGNAL)
        else:
            pieces[0] = iovec(<char*>header + written, HEADER_SIZE - written)
            pieces[1] = iovec(<char*>payload, size)
            memset(&message, 0, sizeof(message))
            message.msg_iov, message.msg_iovlen = pieces, 2
            count = sendmsg(self.fd, &message, MSG_NOSIGNAL)
        written += max(count, 0)
        self.unconfirmed = True
        # After a short write or an error, epoll says when to go on; reading reports the error.
        self.writable = written == HEADER_SIZE + size
        return written

    cdef bint serve(self, uint32_t events) except -1:
        if events & EPOLLOUT:
            self.writable = True
        return events & ~EPOLLOUT and self.read()

    cdef bint read(self) except -1:
        cdef ssize_t count
        cdef size_t wanted
        cdef int turn
        for turn in range(READS_PER_TURN):
            wanted = self.room if self.room >= GATHER_BELOW else 0
            count = socket_recv(self.fd, self.target if wanted else socket_buffer, wanted or READ_AHEAD, 0)
            if count <= 0:
                if count == 0 or (errno != EAGAIN and errno != EINTR):
                    self.broke(strerror(errno).decode() if count else "the other side closed it")
                return turn > 0
            if wanted and self.absorber == NULL:
                self.stored(count)
            else:
                self.consume(self.target if wanted else socket_buffer, count)
            if <size_t>count < (wanted or READ_AHEAD) or self.fd < 0 or not self.remaining:
                break
        return True

    cdef void want_room(self, bint wanted) noexcept:
        if self.fd >= 0:
            watch_fd(EPOLL_CTL_MOD, self.fd, EPOLLIN | (EPOLLOUT if wanted else 0))

    cdef void close(self) noexcept:
        if self.fd >= 0:
            watch_fd(EPOLL_CTL_DEL, self.fd, 0)
            close(self.fd)
            sockets.pop(self.fd, None)
        self.fd = -1
        self.writable = False

    cdef double silence(self, double time) except -1:
        """For how long this rank has known its data to go unacknowledged. The time before a send does not count."""
        self.unconfirmed = self.unconfirmed and unacknowledged_bytes(self.fd)
        cdef double seconds = unacknowledged_seconds(self.fd) if self.unconfirmed else 0
        self.silent_since = max(self.silent_since or time, time - seconds) if seconds else 0
        return time - self.silent_since if seconds else 0


cpdef int unacknowledged_bytes(int fd) noexcept:
    cdef int count = 0
    ioctl(fd, SIOCOUTQ, &count)
    return count


cpdef double unacknowledged_seconds(int fd) noexcept:
    """0 unless the kernel is repeating itself in vain. A peer that is not reading, or is stopped, still answers."""
    cdef tcp_info info
    cdef socklen_t size = sizeof(info)
    if getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &size) or (not info.tcpi_retransmits and info.tcpi_probes <= 1):
        return 0
    return info.tcpi_last_ack_recv / 1000.0


cdef TcpLink new_tcp_link(Process peer, str interface):
    cdef TcpLink link = TcpLink.__new__(TcpLink)
    link.fd = -1
    link.attach(peer, "tcp", interface)
    link.large_eager_limit = LARGEST_EAGER
    return link


@cython.final
@cython.internal
cdef class TcpTransport(Transport):
    cdef Link link_to(self, Process peer):
        """As the last resort it gives a link even if it is not allowed. The runtime then reports that no path is."""
        for link in peer.links:
            if type(link) is TcpLink:
                return link
        link = new_tcp_link(peer, "")
        call_later(runtime.paths.dial, (peer, link))
        return link

    cdef int keep_up(self, double time) except -1:
        for link in list(sockets.values()):
            if type(link) is TcpLink and (<TcpLink>link).silence(time) > link_timeout:
                (<TcpLink>link).broke(f"nothing was acknowledged for {link_timeout:g} s")
        return 0


transports.append(TcpTransport())


def adopt_socket(uint64_t name, int fd, str interface):
    """Take over a connected socket to a peer."""
    global networked
    cdef Process peer = find_peer(name)
    cdef TcpLink link
    cdef Link other
    if peer is None:
        close(fd)
        return
    if type(peer.link) is TcpLink and not peer.link.connected and peer.link.failure is None:
        link = <TcpLink>peer.link
        link.interface = interface
    else:
        link = new_tcp_link(peer, interface)
    link.carries_bulk = True
    for other in peer.links:
        if other is not link and type(other) is TcpLink and other.interface == interface:
            link.carries_bulk = False
        elif other is not link and type(other) is TcpLink:
            link.large_eager_limit = other.large_eager_limit = STRIPED_FROM
    link.fd, link.connected, link.writable = fd, True, True
    link.set_no_delay(True)
    if interface == "lo":  # nothing can be congested, and BBR's pacing would cost a fifth of the bandwidth
        setsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, <char*>"reno", 4)
    sockets[fd] = link
    watch_fd(EPOLL_CTL_ADD, fd, EPOLLIN | (0 if link.queue is None else EPOLLOUT))
    networked = True


def unconfirmed_sockets():
    """The sockets whose last bytes would be lost if this process ended now."""
    return [fd for fd, link in list(sockets.items()) if type(link) is TcpLink and unacknowledged_bytes(fd)]
