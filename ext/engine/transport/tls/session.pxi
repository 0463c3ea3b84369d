# One end of a TLS 1.3 connection with a pre-shared key. It has no socket: its owner feeds it, and sends its outbox.
#
# Between ranks the client does not wait for the server, which may be computing: its first bytes go as early data.
# Early data can be replayed wherever its key is accepted, so each such key is for one connection only.

cdef enum:
    TLS_KEY_SIZE = 32
    RECORD = 16 * KiB  # the most plain text that a record holds
    MOST_EARLY_DATA = 1024 * MiB
    IDLE_OUTBOX = KiB  # a larger one is freed when it is empty

cdef void* tls_context = NULL
cdef void* session_bio = NULL  # the kind of BIO by which OpenSSL reads from a session, and writes to it


@cython.no_gc
@cython.final
cdef class TlsSession:
    cdef void* ssl
    cdef bytes key
    cdef readonly bint is_client
    cdef bint early  # the calls for early data are still the ones to use
    cdef bint authenticated  # the other end is known to have the key
    cdef bint awaits_handshake  # the last record could not be written
    cdef size_t early_bytes, records  # that this end has written; the records are those under the present key
    cdef readonly str failure

    cdef const char* fed  # bytes from the network, which OpenSSL has yet to take
    cdef size_t fed_size
    cdef readonly size_t wanted  # how many more it has asked for: the rest of a record's header or body, never more
    cdef char* outbox
    cdef size_t outbox_start, outbox_end, outbox_capacity

    def __init__(self, bytes key not None, bint is_client, bint early_data=False):
        if len(key) != TLS_KEY_SIZE or self.ssl != NULL:
            raise ValueError(f"expected a new session and a key of {TLS_KEY_SIZE} bytes")
        self.key, self.is_client, self.early = key, is_client, early_data
        prepare_tls()
        self.ssl = openssl.SSL_new(tls_context)
        cdef void* bio = openssl.BIO_new(session_bio) if self.ssl != NULL else NULL
        if bio == NULL:
            raise MemoryError
        openssl.BIO_set_data(bio, <void*>self)
        openssl.BIO_set_init(bio, True)
        openssl.SSL_set_bio(self.ssl, bio, bio)
        if is_client:
            openssl.SSL_set_verify(self.ssl, SSL_VERIFY_PEER, NULL)  # no certificate is trusted, so none is accepted
            openssl.SSL_set_connect_state(self.ssl)
        else:
            openssl.SSL_set_accept_state(self.ssl)

    def __dealloc__(self):
        if self.ssl != NULL:
            openssl.SSL_free(self.ssl)
        free(self.outbox)

    cdef bint succeeded(self, int result) except -1:
        """Of a call that began with `wanted` at 0. One that only ran out of bytes to read has not failed."""
        if result <= 0 and not self.wanted:
            self.failure = openssl_error()
        return result > 0

    cdef inline bint early_data_accepted(self) noexcept:
        return openssl.SSL_get_early_data_status(self.ssl) == SSL_EARLY_DATA_ACCEPTED

    cdef bint encrypt(self, const char* data, size_t size) except -1:
        """Put one record into the outbox. False if that must wait for the other end, or if there is a `failure`."""
        self.awaits_handshake = self.failure is not None or not self.write_record(data, size)
        return not self.awaits_handshake

    cdef inline bint write_record(self, const char* data, size_t size) except -1:
        cdef size_t count
        self.wanted = 0
        if self.early and self.is_client and self.early_data_accepted():
            self.early = False  # the handshake's last messages go with this record, whose sender sees it through
        if self.early:
            self.early_bytes += size
            if self.early_bytes > MOST_EARLY_DATA if self.is_client else not self.early_data_accepted():
                return False
            return self.succeeded(openssl.SSL_write_early_data(self.ssl, data, size, &count))
        self.records += 1
        if self.records > tuning.records_per_key and openssl.SSL_is_init_finished(self.ssl):
            self.records = 0
            path_counts.key_update += 1
            if not self.succeeded(openssl.SSL_key_update(self.ssl, SSL_KEY_UPDATE_NOT_REQUESTED)):
                return False
        return self.succeeded(openssl.SSL_write_ex(self.ssl, data, size, &count))

    cdef Py_ssize_t decrypt(self, char* place, size_t room) except -1:
        """The next bytes of a record that has been verified. 0 once all that was fed is taken, or with a `failure`."""
        cdef size_t count = 0
        cdef int result
        if self.failure is not None:
            return 0
        self.wanted = 0
        if self.early and not self.is_client:
            result = openssl.SSL_read_early_data(self.ssl, place, room, &count)
            if result != SSL_READ_EARLY_DATA_FINISH:
                return count if self.succeeded(result) else 0
            self.early = False
            if not self.early_data_accepted():  # OpenSSL would skip it in silence
                self.failure = "early data was refused"
                return 0
        if not self.succeeded(openssl.SSL_read_ex(self.ssl, place, room, &count)):
            return 0
        return count if self.authenticated or self.authenticate() else 0

    cdef bint authenticate(self) except -1:
        """A site's configuration of OpenSSL may name certificates to trust, and only the key must count."""
        self.authenticated = openssl.SSL_session_reused(self.ssl)
        if not self.authenticated:
            self.failure = "the other side did not use the key"
        return self.authenticated

    cdef bint is_inside_record(self) noexcept:
        return openssl.SSL_rstate_string(self.ssl)[1] == b"B"  # "RB" for a body, "RH" for a header

    cdef void note_sent(self, size_t count) noexcept:
        self.outbox_start += count
        if self.outbox_start == self.outbox_end:
            self.outbox_start = self.outbox_end = 0

    cdef void trim_outbox(self) noexcept:
        if self.outbox_capacity > IDLE_OUTBOX and not self.outbox_end:
            free(self.outbox)
            self.outbox, self.outbox_capacity = NULL, 0

    # For daemons, which finish the handshake before they send. After each call they look at `failure`.

    def shake_hands(self, bytes received not None):
        """Returns whether the handshake is complete."""
        self.fed, self.fed_size, self.wanted = received, len(received), 0
        complete = self.succeeded(openssl.SSL_do_handshake(self.ssl)) and self.authenticate()
        self.fed_size = 0
        return complete

    def write(self, bytes data not None):
        cdef Py_ssize_t start
        for start in range(0, len(data), RECORD):
            self.encrypt(<const char*>data + start, min(len(data) - start, <Py_ssize_t>RECORD))

    def read(self, bytes received not None):
        """The plain text of the records that these bytes complete."""
        cdef char place[RECORD]
        cdef list pieces = []
        self.fed, self.fed_size = received, len(received)
        while count := self.decrypt(place, RECORD):
            pieces.append(place[:count])
        self.fed_size = 0
        return b"".join(pieces)

    def take_outbox(self):
        data = PyBytes_FromStringAndSize(self.outbox, self.outbox_end)
        self.note_sent(self.outbox_end)
        self.trim_outbox()
        return data


cdef int give_fed_bytes(void* bio, char* place, int room) noexcept:
    cdef TlsSession session = <TlsSession>openssl.BIO_get_data(bio)
    cdef size_t count = min(<size_t>room, session.fed_size)
    if not count:
        session.wanted = room
        openssl.BIO_set_flags(bio, BIO_RETRY_READ)
        return -1
    openssl.BIO_clear_flags(bio, BIO_RETRY_READ)
    memcpy(place, session.fed, count)
    session.fed += count
    session.fed_size -= count
    return count


cdef int add_to_outbox(void* bio, const char* data, int size) noexcept:
    cdef TlsSession session = <TlsSession>openssl.BIO_get_data(bio)
    cdef size_t needed = session.outbox_end + size
    cdef char* larger
    if needed > session.outbox_capacity:
        larger = <char*>realloc(session.outbox, 2 * needed)
        if larger == NULL:
            openssl.BIO_clear_flags(bio, BIO_RETRY_READ)
            return -1
        session.outbox, session.outbox_capacity = larger, 2 * needed
    memcpy(session.outbox + session.outbox_end, data, size)
    session.outbox_end = needed
    return size


cdef long control_bio(void* bio, int command, long number, void* pointer) noexcept:
    return command == BIO_CTRL_FLUSH


cdef int find_key(void* ssl, const char* identity, size_t size, void** found) noexcept:
    """OpenSSL takes a pre-shared key in the form of a session to resume."""
    cdef TlsSession session = <TlsSession>openssl.BIO_get_data(openssl.SSL_get_rbio(ssl))
    cdef void* cipher = openssl.SSL_CIPHER_find(ssl, b"\x13\x01")  # TLS_AES_128_GCM_SHA256
    cdef void* key = openssl.SSL_SESSION_new()
    if (
        key != NULL and cipher != NULL and openssl.SSL_SESSION_set_cipher(key, cipher)
        and openssl.SSL_SESSION_set1_master_key(key, session.key, TLS_KEY_SIZE)
        and openssl.SSL_SESSION_set_protocol_version(key, TLS1_3_VERSION)
        and openssl.SSL_SESSION_set_max_early_data(key, MOST_EARLY_DATA if session.early else 0)
    ):
        found[0] = key
        return True
    openssl.SSL_SESSION_free(key)
    return False


cdef int offer_key(void* ssl, void* digest, const char** identity, size_t* size, void** found) noexcept:
    identity[0] = b"pyrte"
    size[0] = 5
    return find_key(ssl, NULL, 0, found)


cpdef int prepare_tls() except -1:
    """Raises an error that says why, if this process cannot use TLS."""
    global tls_context, session_bio
    load_openssl()
    if tls_context != NULL:
        return 0
    cdef void* context = openssl.SSL_CTX_new(openssl.TLS_method())
    session_bio = openssl.BIO_meth_new(BIO_TYPE_SOURCE_SINK, b"pyrte")
    if not (
        context != NULL and session_bio != NULL
        and openssl.SSL_CTX_ctrl(context, SSL_CTRL_SET_MIN_PROTO_VERSION, TLS1_3_VERSION, NULL)
        and openssl.SSL_CTX_set_ciphersuites(context, b"TLS_AES_128_GCM_SHA256")
        # With one group, which FIPS allows too, no server asks for another. That would cost the early data.
        and openssl.SSL_CTX_ctrl(context, SSL_CTRL_SET_GROUPS_LIST, 0, <const char*>b"P-256")
    ):
        raise PyrteError(f"OpenSSL refuses TLS 1.3 with AES-128-GCM and P-256: {openssl_error()}")
    openssl.SSL_CTX_set_num_tickets(context, 0)  # so that nothing follows the handshake on a socket that changes hands
    openssl.SSL_CTX_ctrl(context, SSL_CTRL_SET_SESS_CACHE_MODE, 0, NULL)
    openssl.SSL_CTX_ctrl(context, SSL_CTRL_MODE, SSL_MODE_RELEASE_BUFFERS, NULL)  # a rank may have many idle links
    openssl.SSL_CTX_clear_options(context, SSL_OP_ENABLE_MIDDLEBOX_COMPAT)
    openssl.SSL_CTX_set_max_early_data(context, MOST_EARLY_DATA)
    openssl.SSL_CTX_set_recv_max_early_data(context, MOST_EARLY_DATA)
    openssl.SSL_CTX_set_psk_use_session_callback(context, <void*>offer_key)
    openssl.SSL_CTX_set_psk_find_session_callback(context, <void*>find_key)
    openssl.BIO_meth_set_read(session_bio, <void*>give_fed_bytes)
    openssl.BIO_meth_set_write(session_bio, <void*>add_to_outbox)
    openssl.BIO_meth_set_ctrl(session_bio, <void*>control_bio)
    tls_context = context
    return 0
