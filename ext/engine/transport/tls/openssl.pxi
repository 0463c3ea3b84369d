# OpenSSL, loaded when a job first needs it. Building takes no headers, and a wheel carries no copy that could go stale.
#
# These functions and numbers are part of OpenSSL's ABI, the same in every version from 1.1.1.

from posix.dlfcn cimport RTLD_NOW, dlopen, dlsym

cdef enum:
    TLS1_3_VERSION = 0x0304
    SSL_CTRL_MODE = 33
    SSL_CTRL_SET_SESS_CACHE_MODE = 44
    SSL_CTRL_SET_GROUPS_LIST = 92
    SSL_CTRL_SET_MIN_PROTO_VERSION = 123
    SSL_MODE_RELEASE_BUFFERS = 0x10
    SSL_OP_ENABLE_MIDDLEBOX_COMPAT = 0x100000
    SSL_VERIFY_PEER = 1
    SSL_READ_EARLY_DATA_FINISH = 2
    SSL_EARLY_DATA_ACCEPTED = 2
    SSL_KEY_UPDATE_NOT_REQUESTED = 0
    BIO_TYPE_SOURCE_SINK = 0x400
    BIO_CTRL_FLUSH = 11
    BIO_RETRY_READ = 0x09  # BIO_FLAGS_READ and BIO_FLAGS_SHOULD_RETRY

cdef struct OpenSsl:
    void* (*TLS_method)() noexcept
    void* (*SSL_CTX_new)(void* method) noexcept
    long (*SSL_CTX_ctrl)(void* context, int command, long number, const void* pointer) noexcept
    uint64_t (*SSL_CTX_clear_options)(void* context, uint64_t options) noexcept
    int (*SSL_CTX_set_ciphersuites)(void* context, const char* names) noexcept
    int (*SSL_CTX_set_num_tickets)(void* context, size_t count) noexcept
    int (*SSL_CTX_set_max_early_data)(void* context, uint32_t size) noexcept
    int (*SSL_CTX_set_recv_max_early_data)(void* context, uint32_t size) noexcept
    void (*SSL_CTX_set_psk_use_session_callback)(void* context, void* callback) noexcept
    void (*SSL_CTX_set_psk_find_session_callback)(void* context, void* callback) noexcept
    void* (*SSL_new)(void* context) noexcept
    void (*SSL_free)(void* ssl) noexcept
    void (*SSL_set_bio)(void* ssl, void* reading, void* writing) noexcept
    void* (*SSL_get_rbio)(void* ssl) noexcept
    void (*SSL_set_verify)(void* ssl, int mode, void* callback) noexcept
    void (*SSL_set_connect_state)(void* ssl) noexcept
    void (*SSL_set_accept_state)(void* ssl) noexcept
    int (*SSL_do_handshake)(void* ssl) noexcept
    int (*SSL_is_init_finished)(void* ssl) noexcept
    int (*SSL_session_reused)(void* ssl) noexcept
    int (*SSL_get_early_data_status)(void* ssl) noexcept
    int (*SSL_key_update)(void* ssl, int kind) noexcept
    const char* (*SSL_rstate_string)(void* ssl) noexcept
    int (*SSL_read_ex)(void* ssl, void* place, size_t room, size_t* count) noexcept
    int (*SSL_read_early_data)(void* ssl, void* place, size_t room, size_t* count) noexcept
    int (*SSL_write_ex)(void* ssl, const void* data, size_t size, size_t* count) noexcept
    int (*SSL_write_early_data)(void* ssl, const void* data, size_t size, size_t* count) noexcept
    void* (*SSL_CIPHER_find)(void* ssl, const char* code) noexcept
    void* (*SSL_SESSION_new)() noexcept
    void (*SSL_SESSION_free)(void* session) noexcept
    int (*SSL_SESSION_set1_master_key)(void* session, const char* key, size_t size) noexcept
    int (*SSL_SESSION_set_cipher)(void* session, void* cipher) noexcept
    int (*SSL_SESSION_set_protocol_version)(void* session, int version) noexcept
    int (*SSL_SESSION_set_max_early_data)(void* session, uint32_t size) noexcept
    void* (*BIO_meth_new)(int kind, const char* name) noexcept
    int (*BIO_meth_set_read)(void* method, void* callback) noexcept
    int (*BIO_meth_set_write)(void* method, void* callback) noexcept
    int (*BIO_meth_set_ctrl)(void* method, void* callback) noexcept
    void* (*BIO_new)(void* method) noexcept
    void (*BIO_set_init)(void* bio, int ready) noexcept
    void (*BIO_set_data)(void* bio, void* data) noexcept
    void* (*BIO_get_data)(void* bio) noexcept
    void (*BIO_set_flags)(void* bio, int flags) noexcept
    void (*BIO_clear_flags)(void* bio, int flags) noexcept
    unsigned long (*ERR_peek_last_error)() noexcept
    const char* (*ERR_reason_error_string)(unsigned long error) noexcept
    void (*ERR_clear_error)() noexcept

# The fields of OpenSsl, in their order
cdef bytes OPENSSL_FUNCTIONS = b"""
    TLS_method SSL_CTX_new SSL_CTX_ctrl SSL_CTX_clear_options SSL_CTX_set_ciphersuites SSL_CTX_set_num_tickets
    SSL_CTX_set_max_early_data SSL_CTX_set_recv_max_early_data SSL_CTX_set_psk_use_session_callback
    SSL_CTX_set_psk_find_session_callback SSL_new SSL_free SSL_set_bio SSL_get_rbio SSL_set_verify SSL_set_connect_state
    SSL_set_accept_state SSL_do_handshake SSL_is_init_finished SSL_session_reused SSL_get_early_data_status
    SSL_key_update SSL_rstate_string SSL_read_ex SSL_read_early_data SSL_write_ex SSL_write_early_data SSL_CIPHER_find
    SSL_SESSION_new SSL_SESSION_free SSL_SESSION_set1_master_key SSL_SESSION_set_cipher SSL_SESSION_set_protocol_version
    SSL_SESSION_set_max_early_data BIO_meth_new BIO_meth_set_read BIO_meth_set_write BIO_meth_set_ctrl BIO_new
    BIO_set_init BIO_set_data BIO_get_data BIO_set_flags BIO_clear_flags ERR_peek_last_error ERR_reason_error_string
    ERR_clear_error
"""
cdef tuple SYSTEM_LIBSSL = (b"libssl.so.3", b"libssl.so.4", b"libssl.so.1.1")

cdef OpenSsl openssl
cdef bint has_openssl = False


cdef bint take_functions_from(const char* path) except -1:
    """A lookup in a library also searches those that it is linked to. NULL stands for the interpreter."""
    cdef void* library = dlopen(path, RTLD_NOW)
    cdef void** fields = <void**>&openssl
    if library == NULL:
        return False
    for index, name in enumerate(OPENSSL_FUNCTIONS.split()):
        fields[index] = dlsym(library, <bytes>name)
        if fields[index] == NULL:
            return False
    return True


cpdef int load_openssl() except -1:
    """Take the library that Python's ssl module uses. A Python that has it built in hides it: then the system's."""
    global has_openssl
    cdef bytes module = None
    if has_openssl:
        return 0
    try:
        import _ssl
        from os import fsencode

        module = fsencode(_ssl.__file__)
    except (ImportError, AttributeError):
        pass
    if not has_openssl:  # another thread may have run during the import
        has_openssl = take_functions_from(NULL) if module is None else take_functions_from(module)
    for name in SYSTEM_LIBSSL:
        has_openssl = has_openssl or take_functions_from(<bytes>name)
    if not has_openssl:
        raise PyrteError(
            f"{sys.executable} has no shared OpenSSL of version 1.1.1 or later, and the system has no libssl.so.3. "
            "Install OpenSSL; or if you trust the network, add --encrypt never"
        )
    return 0


cdef str openssl_error():
    """Why the last call failed. Python's ssl module shares the queue of errors, so that is left empty."""
    cdef const char* reason = openssl.ERR_reason_error_string(openssl.ERR_peek_last_error())
    openssl.ERR_clear_error()
    return "no reason given" if reason == NULL else reason.decode()
