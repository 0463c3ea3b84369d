# The `tcp` transport. The node's daemon dials and authenticates; a rank only ever sees ready sockets.
#
# If two ranks dial each other at once, each writes to the socket that it got first and reads both.
#
# A TLS session cannot move between processes. So an encrypted socket comes with a key, and the ranks start their own.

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
    ENCRYPTED_BATCH = 3 * RECORD  # for one system call: the peer decrypts these while the next are encrypted
    ENCRYPTED_READ_AHEAD = 256 * KiB
    FILLER_SIZE = RECORD + KiB  # more than any record's header can promise
    CHECKS_BEFORE_FILLER = 3

cdef char socket_buffer[READ_AHEAD]
cdef char small_frame[GATHER_BELOW]
cdef char first_record[RECORD]
cdef char encrypted_input[ENCRYPTED_READ_AHEAD]
cdef char filler[FILLER_SIZE]


@cython.final
@cython.internal
cdef class TcpLink(Link):
    cdef int fd
    cdef bint writable
    cdef bint unconfirmed  # the kernel may still hold bytes that were written
    cdef double silent_since
    cdef unsigned burst, burst_turn  # non-blocking sends since the last turn of progress
    cdef TlsSession tls
    cdef size_t in_outbox  # bytes of the frame being written that are encrypted, but not yet all with the kernel
    cdef unsigned idle_checks  # in a row that found half a record, and nothing new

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
        note_socket_use()
        if self.tls is not None:
            return self.write_encrypted(header, payload, written)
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
        return events & ~EPOLLOUT and (self.read() if self.tls is None else self.read_encrypted())

    cdef bint read(self) except -1:
        cdef ssize_t count
        cdef size_t wanted
        cdef int turn
        for turn in range(READS_PER_TURN):
            wanted = self.room if self.room >= GATHER_BELOW else 0
            count = socket_recv(self.fd, self.target if wanted else socket_buffer, wanted or READ_AHEAD, 0)
            if count <= 0:
                self.nothing_read(count)
                return turn > 0
            if wanted and self.absorber == NULL:
                self.stored(count)
            else:
                self.consume(self.target if wanted else socket_buffer, count)
            if <size_t>count < (wanted or READ_AHEAD) or self.fd < 0 or not self.remaining:
                break
        return True

    cdef int nothing_read(self, ssize_t result) except -1:
        if result == 0 or (errno != EAGAIN and errno != EINTR):
            self.broke(strerror(errno).decode() if result else "the other side closed it")
        return 0

    # With TLS

    cdef size_t write_encrypted(self, const Header* header, const char* payload, size_t written) except? 0:
        """Bytes count as written only once the kernel has them, so a completed send needs no more of this process."""
        cdef size_t size = HEADER_SIZE + frame_size(header)
        path_counts.encrypted += not (written or self.in_outbox)
        while written < size:
            self.in_outbox = self.in_outbox or self.encrypt_batch(header, payload, written)
            if not (self.in_outbox and self.send_outbox()):
                self.writable = False
                return written
            written += self.in_outbox
            self.in_outbox = 0
        self.tls.trim_outbox()
        return size

    cdef size_t encrypt_batch(self, const Header* header, const char* payload, size_t written) except? 0:
        """Returns how many bytes of the frame it has put into the outbox."""
        cdef size_t end = min(HEADER_SIZE + frame_size(header), written + ENCRYPTED_BATCH), place = written, count
        while place < end:
            count = min(end - place, <size_t>RECORD)
            if place == 0:
                memcpy(first_record, header, HEADER_SIZE)
                memcpy(first_record + HEADER_SIZE, payload, count - HEADER_SIZE)
            if not self.tls.encrypt(payload + place - HEADER_SIZE if place else first_record, count):
                break
            place += count
        if self.tls.failure is not None:
            self.distrust(self.tls.failure)
            return 0
        return place - written

    cdef bint send_outbox(self) noexcept:
        """Returns whether it is empty now."""
        cdef TlsSession tls = self.tls
        if tls.outbox_end:
            self.unconfirmed = True
            tls.note_sent(max(
                socket_send(self.fd, tls.outbox + tls.outbox_start, tls.outbox_end - tls.outbox_start, MSG_NOSIGNAL), 0
            ))
        return not tls.outbox_end

    cdef bint read_encrypted(self) except -1:
        """Every whole record is taken in, because no socket would announce one that stayed behind."""
        cdef TlsSession tls = self.tls
        cdef size_t wanted
        cdef ssize_t count = socket_recv(self.fd, encrypted_input, sizeof(encrypted_input), 0)
        if count <= 0:
            return self.nothing_read(count)
        tls.fed, tls.fed_size, self.idle_checks = encrypted_input, count, 0
        try:
            while self.fd >= 0:
                # Only with room for a whole record, so that OpenSSL keeps no part of one.
                wanted = self.room if self.room >= RECORD and self.absorber == NULL else 0
                count = tls.decrypt(self.target if wanted else socket_buffer, wanted or READ_AHEAD)
                if count and wanted:
                    self.stored(count)
                elif count:
                    self.consume(socket_buffer, count)
                if not (count and tls.fed_size):
                    break
        finally:
            tls.fed_size = 0
        if tls.failure is not None:
            self.distrust(tls.failure)
        elif self.writable:
            self.send_outbox()  # the server's half of the handshake
        return True

    cdef int distrust(self, str why) except -1:
        """No death explains this, so it is reported at once, and even if the peer has exited since."""
        if self.fd < 0:
            return 0
        reason = f"what arrived was altered or replayed (TLS: {why})"
        if self.peer.job.related:
            host = self.peer.job.record.node_of(<uint32_t>self.peer.name)["hostname"]
            call_later(runtime.fail, (1, f"ended its link to {self.peer} on {host} over {self.interface}: {reason}"))
        return self.broke(reason)

    cdef int check_unfinished_record(self) except -1:
        """A record whose length was altered upwards is verified only when more bytes come, which they may never do.

        Its sender may just as well be suspended in mid-record. So rather than give up, ask it for more bytes.
        """
        self.idle_checks = self.idle_checks + 1 if self.tls.is_inside_record() and not self.peer.gone else 0
        if self.idle_checks == CHECKS_BEFORE_FILLER:
            send_filler(self, True)
        # Filler cannot be sent in the middle of a handshake. But a handshake's messages reach the kernel whole.
        elif self.idle_checks > CHECKS_BEFORE_FILLER + 2 * link_timeout and self.tls.awaits_handshake:
            self.distrust("the handshake stops in mid-record")
        return 0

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
            if type(link) is not TcpLink:
                continue
            if (<TcpLink>link).silence(time) > link_timeout:
                (<TcpLink>link).broke(f"nothing was acknowledged for {link_timeout:g} s")
            elif (<TcpLink>link).tls is not None:
                (<TcpLink>link).check_unfinished_record()
        return 0


transports.append(TcpTransport())


cdef int send_filler(Link link, bint asks) except -1:
    cdef Header header = notice_header(FILLER, 0, asks, FILLER_SIZE)
    link.send(&header, filler, nothing)
    return 0


cdef int begin_filler(Link link) except -1:
    return send_filler(link, False) if notice_value(&link.header) and not link.peer.gone else 0


frame_handlers[<int>FILLER] = FrameHandler(FILLER_SIZE, begin_filler, NULL, NULL)


@cython.final
@cython.internal
cdef class SilentSocket(Link):
    """An encrypted socket on which the dialling rank has not yet spoken, as it may not until it has done computing.

    TLS lets this end write only after that, so no send may choose the socket yet.
    """

    cdef int fd
    cdef uint64_t name
    cdef TlsSession tls

    cdef bint serve(self, uint32_t events) except -1:
        watch_fd(EPOLL_CTL_DEL, self.fd, 0)
        del sockets[self.fd]
        cdef TcpLink link = link_socket(self.name, self.fd, self.interface, self.tls)
        return link is not None and link.serve(events)

    cdef void close(self) noexcept:
        watch_fd(EPOLL_CTL_DEL, self.fd, 0)
        close(self.fd)


def adopt_socket(uint64_t name, int fd, str interface, tuple tls=None):
    """Take over a connected socket to a peer. `tls` has its key, and whether this rank is the one that dialled."""
    global networked
    cdef TlsSession session = None if tls is None else TlsSession(tls[0], tls[1], early_data=True)
    cdef SilentSocket silent
    cdef TcpLink link
    networked = True
    if session is not None and not session.is_client:
        silent = sockets[fd] = SilentSocket.__new__(SilentSocket)
        silent.name, silent.fd, silent.interface, silent.tls = name, fd, interface, session
        watch_fd(EPOLL_CTL_ADD, fd, EPOLLIN)
        return
    link = link_socket(name, fd, interface, session)
    if link is not None and session is not None:
        if not session.encrypt(filler, 0):  # begins the handshake
            raise PyrteError(f"OpenSSL cannot begin a handshake: {session.failure}")
        link.send_outbox()


cdef TcpLink link_socket(uint64_t name, int fd, str interface, TlsSession tls):
    cdef Process peer = find_peer(name)
    cdef TcpLink link
    cdef Link other
    if peer is None:
        close(fd)
        return None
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
    link.fd, link.tls, link.connected, link.writable = fd, tls, True, True
    link.set_no_delay(True)
    if interface == "lo":  # nothing can be congested, and BBR's pacing would cost a fifth of the bandwidth
        setsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, <char*>"reno", 4)
    sockets[fd] = link
    watch_fd(EPOLL_CTL_ADD, fd, EPOLLIN | (0 if link.queue is None else EPOLLOUT))
    return link


def unconfirmed_sockets():
    """The sockets whose last bytes would be lost if this process ended now."""
    return [fd for fd, link in list(sockets.items()) if type(link) is TcpLink and unacknowledged_bytes(fd)]
