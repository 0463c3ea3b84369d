# libfabric's interface, and loading the site's library.

cdef extern from "<rdma/fabric.h>" nogil:
    const uint64_t FI_MSG, FI_SEND, FI_RECV, FI_TRANSMIT, FI_CONTEXT, FI_CONTEXT2, FI_ORDER_SAS
    const uint64_t FI_RMA, FI_READ, FI_WRITE, FI_REMOTE_READ, FI_REMOTE_WRITE
    const uint64_t FI_COMPLETION, FI_DELIVERY_COMPLETE, FI_ADDR_UNSPEC
    enum: FI_EP_RDM, FI_THREAD_SAFE, FI_RM_ENABLED, FI_GETWAIT, FI_SOCKADDR, FI_SOCKADDR_IN, FI_SOCKADDR_IN6
    enum: FI_MR_LOCAL, FI_MR_ENDPOINT, FI_MR_ALLOCATED, FI_MR_PROV_KEY, FI_MR_VIRT_ADDR
    uint32_t FI_VERSION(int, int)
    struct fid:
        pass
    struct fi_context2:
        pass
    struct fi_tx_attr:
        uint64_t msg_order
    struct fi_rx_attr:
        uint64_t msg_order
        size_t size
    struct fi_ep_attr:
        int type
        size_t max_msg_size
    struct fi_domain_attr:
        char* name
        int threading, resource_mgmt, mr_mode, av_type
        size_t mr_key_size
    struct fi_fabric_attr:
        char* prov_name
    struct fi_info:
        fi_info* next
        uint64_t caps, mode
        uint32_t addr_format
        size_t src_addrlen
        void* src_addr
        fi_tx_attr* tx_attr
        fi_rx_attr* rx_attr
        fi_ep_attr* ep_attr
        fi_domain_attr* domain_attr
        fi_fabric_attr* fabric_attr
    struct fid_fabric:
        fid fid
    int fi_close(fid*)
    int fi_control(fid*, int, void*)

cdef extern from "<rdma/fi_errno.h>":
    enum: FI_EAGAIN, FI_EAVAIL

cdef extern from "<rdma/fi_domain.h>" nogil:
    enum: FI_CQ_FORMAT_MSG, FI_WAIT_NONE, FI_WAIT_FD
    struct fid_domain:
        fid fid
    struct fid_av:
        fid fid
    struct fid_cq:
        fid fid
    struct fid_mr:
        fid fid
    struct fi_av_attr:
        int type
        size_t count
    struct fi_cq_attr:
        size_t size
        int format, wait_obj
    struct fi_cq_msg_entry:
        void* op_context
        size_t len
    struct fi_cq_err_entry:
        void* op_context
        int err
    int fi_domain(fid_fabric*, fi_info*, fid_domain**, void*)
    int fi_av_open(fid_domain*, fi_av_attr*, fid_av**, void*)
    int fi_av_insert(fid_av*, const void*, size_t, uint64_t*, uint64_t, void*)
    int fi_cq_open(fid_domain*, fi_cq_attr*, fid_cq**, void*)
    ssize_t fi_cq_read(fid_cq*, void*, size_t)
    ssize_t fi_cq_readerr(fid_cq*, fi_cq_err_entry*, uint64_t)
    int fi_mr_reg(fid_domain*, const void*, size_t, uint64_t, uint64_t, uint64_t, uint64_t, fid_mr**, void*)
    int fi_mr_bind(fid_mr*, fid*, uint64_t)
    int fi_mr_enable(fid_mr*)
    void* fi_mr_desc(fid_mr*)
    uint64_t fi_mr_key(fid_mr*)
    int fi_trywait(fid_fabric*, fid**, int)

cdef extern from "<rdma/fi_endpoint.h>" nogil:
    struct fid_ep:
        fid fid
    struct fi_msg:
        const iovec* msg_iov
        void** desc
        size_t iov_count
        uint64_t addr
        void* context
        uint64_t data
    int fi_endpoint(fid_domain*, fi_info*, fid_ep**, void*)
    int fi_ep_bind(fid_ep*, fid*, uint64_t)
    int fi_enable(fid_ep*)
    ssize_t fi_recv(fid_ep*, void*, size_t, void*, uint64_t, void*)
    ssize_t fi_sendmsg(fid_ep*, const fi_msg*, uint64_t)

cdef extern from "<rdma/fi_rma.h>" nogil:
    struct fi_rma_iov:
        uint64_t addr
        size_t len
        uint64_t key
    struct fi_msg_rma:
        const iovec* msg_iov
        void** desc
        size_t iov_count
        uint64_t addr
        const fi_rma_iov* rma_iov
        size_t rma_iov_count
        void* context
        uint64_t data
    ssize_t fi_readmsg(fid_ep*, const fi_msg_rma*, uint64_t)
    ssize_t fi_writemsg(fid_ep*, const fi_msg_rma*, uint64_t)

cdef extern from "<rdma/fi_cm.h>":
    int fi_getname(fid*, void*, size_t*)

cdef struct Library:  # the functions that are not inline in the headers
    int (*getinfo)(uint32_t, const char*, const char*, uint64_t, const fi_info*, fi_info**) noexcept
    fi_info* (*dupinfo)(const fi_info*) noexcept
    void (*freeinfo)(fi_info*) noexcept
    int (*fabric)(fi_fabric_attr*, fid_fabric**, void*) noexcept
    const char* (*strerror)(int) noexcept

cdef Library library


cdef int load() except -1:
    if library.strerror != NULL:
        return 0
    for name in ("IPATH_NO_BACKTRACE", "HFI_NO_BACKTRACE"):  # or the PSM libraries take over the signal handlers
        os.environ.setdefault(name, "1")
    cdef void* handle = dlopen("libfabric.so.1", RTLD_NOW)
    if handle == NULL:
        raise OSError(dlerror().decode())
    (<void**>&library.getinfo)[0] = dlsym(handle, "fi_getinfo")
    (<void**>&library.dupinfo)[0] = dlsym(handle, "fi_dupinfo")
    (<void**>&library.freeinfo)[0] = dlsym(handle, "fi_freeinfo")
    (<void**>&library.fabric)[0] = dlsym(handle, "fi_fabric")
    (<void**>&library.strerror)[0] = dlsym(handle, "fi_strerror")
    return 0


cdef int check(str call, int result) except -1:
    if result < 0:
        raise OSError(f"{call}: {library.strerror(-result).decode()}")
    return 0


cdef fi_info* find_cards(str provider) except NULL:
    """All that would do, best first: of one provider, or with None of any."""
    load()
    cdef fi_info* found
    cdef fi_info* hints = library.dupinfo(NULL)
    hints.caps = FI_MSG | FI_RMA
    hints.mode = FI_CONTEXT | FI_CONTEXT2
    hints.ep_attr.type = FI_EP_RDM
    hints.ep_attr.max_msg_size = BUFFER_SIZE
    hints.tx_attr.msg_order = hints.rx_attr.msg_order = FI_ORDER_SAS
    hints.domain_attr.threading = FI_THREAD_SAFE
    hints.domain_attr.resource_mgmt = FI_RM_ENABLED
    hints.domain_attr.mr_mode = FI_MR_LOCAL | FI_MR_ENDPOINT | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_VIRT_ADDR
    if provider is not None:
        hints.fabric_attr.prov_name = strdup(provider.encode())
    cdef int result = library.getinfo(FI_VERSION(1, 9), NULL, NULL, 0, hints, &found)
    library.freeinfo(hints)
    check("fi_getinfo", result)
    return found


cdef tuple describe(fi_info* info):
    cdef char text[64]
    cdef bint has_ip = (
        info.src_addr != NULL and info.addr_format in (FI_SOCKADDR, FI_SOCKADDR_IN, FI_SOCKADDR_IN6)
        and not getnameinfo(<sockaddr*>info.src_addr, info.src_addrlen, text, sizeof(text), NULL, 0, NI_NUMERICHOST))
    address = (<bytes>text).decode().partition("%")[0] if has_ip else ""
    return info.fabric_attr.prov_name.decode(), info.domain_attr.name.decode(), address


def cards(str provider):
    """(provider, domain, IP address or "") for each way to open an endpoint, in libfabric's order of preference."""
    cdef fi_info* first = find_cards(provider)
    cdef fi_info* info = first
    found = {}
    while info != NULL:
        found[describe(info)] = None
        info = info.next
    library.freeinfo(first)
    return list(found)


def kernel_copies_pinned_pages():
    """Whether the verbs library knows that a fork gives the child copies of registered pages."""
    cdef void* verbs = dlopen("libibverbs.so.1", RTLD_NOW)
    cdef void* ask = NULL if verbs == NULL else dlsym(verbs, "ibv_is_fork_initialized")
    return ask != NULL and (<int (*)() noexcept>ask)() == IBV_FORK_UNNEEDED
