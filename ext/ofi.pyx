"""A reliable, ordered libfabric endpoint. The library is the site's own, loaded when it is first needed.

Messages are copied through one registered block, so no provider has to register the program's memory.
"""

cimport cython
from cpython.pycapsule cimport PyCapsule_New
from ofi_calls cimport EndpointCalls, Route
from libc.stdint cimport uint32_t, uint64_t
from libc.stdlib cimport free
from libc.string cimport memset
from posix.dlfcn cimport RTLD_NOW, dlerror, dlopen, dlsym
from posix.stdlib cimport posix_memalign
from posix.uio cimport iovec
from posix.unistd cimport usleep

import os


cdef extern from "<pthread.h>" nogil:
    ctypedef unsigned long pthread_t
    int pthread_create(pthread_t*, const void*, void* (*)(void*) noexcept nogil, void*)
    int pthread_join(pthread_t, void**)

cdef extern from "atomics.h" nogil:
    uint64_t shared_load(uint64_t*)
    void shared_store(uint64_t*, uint64_t)

cdef extern from "<rdma/fabric.h>" nogil:
    const uint64_t FI_MSG, FI_SEND, FI_RECV, FI_TRANSMIT, FI_REMOTE_COMM, FI_CONTEXT, FI_CONTEXT2, FI_ORDER_SAS
    const uint64_t FI_COMPLETION, FI_DELIVERY_COMPLETE, FI_ADDR_UNSPEC
    enum: FI_EP_RDM, FI_THREAD_SAFE, FI_RM_ENABLED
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
    struct fi_fabric_attr:
        char* prov_name
    struct fi_info:
        fi_info* next
        uint64_t caps, mode
        fi_tx_attr* tx_attr
        fi_rx_attr* rx_attr
        fi_ep_attr* ep_attr
        fi_domain_attr* domain_attr
        fi_fabric_attr* fabric_attr
    struct fid_fabric:
        fid fid
    int fi_close(fid*)

cdef extern from "<rdma/fi_errno.h>":
    enum: FI_EAGAIN, FI_EAVAIL

cdef extern from "<rdma/fi_domain.h>" nogil:
    enum: FI_CQ_FORMAT_MSG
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
    struct fi_cq_attr:
        size_t size
        int format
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

cdef extern from "<rdma/fi_cm.h>":
    int fi_getname(fid*, void*, size_t*)


cdef enum:
    BUFFER_SIZE = 16000  # below the eager limit of the utility providers
    RECEIVES = 64
    SENDS = 128
    SENDS_PER_PEER = 16  # so that a receiver that is computing cannot hold them all

cdef struct Slot:
    fi_context2 context  # first: the provider's scratch space, whose address names the operation
    char* data
    Route* route  # of a send
    size_t size
    bint complete

cdef struct Library:  # the functions that are not inline in the headers
    int (*getinfo)(uint32_t, const char*, const char*, uint64_t, const fi_info*, fi_info**) noexcept
    fi_info* (*dupinfo)(const fi_info*) noexcept
    void (*freeinfo)(fi_info*) noexcept
    int (*fabric)(fi_fabric_attr*, fid_fabric**, void*) noexcept
    const char* (*strerror)(int) noexcept

cdef Library library
SOFTWARE_PROVIDERS = ("tcp", "udp", "net", "sockets", "shm", "sm2")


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


cdef fi_info* find_providers() except NULL:
    load()
    cdef fi_info* found
    cdef fi_info* hints = library.dupinfo(NULL)
    hints.caps = FI_MSG | FI_REMOTE_COMM
    hints.mode = FI_CONTEXT | FI_CONTEXT2
    hints.ep_attr.type = FI_EP_RDM
    hints.ep_attr.max_msg_size = BUFFER_SIZE
    hints.tx_attr.msg_order = hints.rx_attr.msg_order = FI_ORDER_SAS
    hints.domain_attr.threading = FI_THREAD_SAFE
    hints.domain_attr.resource_mgmt = FI_RM_ENABLED
    hints.domain_attr.mr_mode = FI_MR_LOCAL | FI_MR_ENDPOINT | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_VIRT_ADDR
    cdef int result = library.getinfo(FI_VERSION(1, 9), NULL, NULL, 0, hints, &found)
    library.freeinfo(hints)
    check("fi_getinfo", result)
    return found


def providers():
    """(name, whether it drives hardware) for each provider that would do, best first."""
    cdef fi_info* first = find_providers()
    cdef fi_info* info = first
    names = {}
    while info != NULL:
        name = info.fabric_attr.prov_name.decode()
        names[name] = name.partition(";")[0] not in SOFTWARE_PROVIDERS
        info = info.next
    library.freeinfo(first)
    return list(names.items())


@cython.final
cdef class Endpoint:
    cdef readonly str provider, domain_name
    cdef readonly bytes address
    cdef fid_fabric* fabric
    cdef fid_domain* domain
    cdef fid_av* addresses
    cdef fid_cq* completions
    cdef fid_ep* endpoint
    cdef fid_mr* region
    cdef void* descriptor
    cdef char* memory
    cdef Slot slots[RECEIVES + SENDS]
    cdef Slot* idle[SENDS]
    cdef int idle_count
    cdef uint64_t posted, released  # receives, which are read in the order of posting, not of completion
    cdef pthread_t driver
    cdef uint64_t driving
    cdef EndpointCalls interface

    def __init__(self, domains):
        """Use the best provider; if one of its domains is named in `domains`, that one."""
        cdef fi_info* first = find_providers()
        cdef fi_info* info = first
        while info != NULL and info.domain_attr.name.decode() not in domains:
            info = info.next
        try:
            self.open(first if info == NULL else info)
        except OSError:
            self.close()
            raise
        finally:
            library.freeinfo(first)

    cdef int open(self, fi_info* info) except -1:
        cdef fi_av_attr table
        cdef fi_cq_attr queue
        cdef char name[256]
        cdef size_t length = sizeof(name), size = (RECEIVES + SENDS) * BUFFER_SIZE
        cdef int i
        memset(&table, 0, sizeof(table))
        memset(&queue, 0, sizeof(queue))
        (<int*>&table.type)[0], (<int*>&queue.format)[0] = info.domain_attr.av_type, FI_CQ_FORMAT_MSG
        queue.size = 2 * (RECEIVES + SENDS)
        self.provider, self.domain_name = info.fabric_attr.prov_name.decode(), info.domain_attr.name.decode()
        check("fi_fabric", library.fabric(info.fabric_attr, &self.fabric, NULL))
        check("fi_domain", fi_domain(self.fabric, info, &self.domain, NULL))
        check("fi_av_open", fi_av_open(self.domain, &table, &self.addresses, NULL))
        check("fi_cq_open", fi_cq_open(self.domain, &queue, &self.completions, NULL))
        check("fi_endpoint", fi_endpoint(self.domain, info, &self.endpoint, NULL))
        check("fi_ep_bind", fi_ep_bind(self.endpoint, &self.addresses.fid, 0))
        check("fi_ep_bind", fi_ep_bind(self.endpoint, &self.completions.fid, FI_TRANSMIT | FI_RECV))
        check("fi_enable", fi_enable(self.endpoint))
        check("posix_memalign", -posix_memalign(<void**>&self.memory, 65536, size))
        if info.domain_attr.mr_mode & FI_MR_LOCAL:
            check("fi_mr_reg",
                  fi_mr_reg(self.domain, self.memory, size, FI_SEND | FI_RECV, 0, 0, 0, &self.region, NULL))
            if info.domain_attr.mr_mode & FI_MR_ENDPOINT:
                check("fi_mr_bind", fi_mr_bind(self.region, &self.endpoint.fid, 0))
                check("fi_mr_enable", fi_mr_enable(self.region))
            self.descriptor = fi_mr_desc(self.region)
        check("fi_getname", fi_getname(&self.endpoint.fid, name, &length))
        self.address = name[:length]
        for i in range(RECEIVES + SENDS):
            self.slots[i].data = self.memory + i * BUFFER_SIZE
        for i in range(SENDS):
            self.idle[i] = &self.slots[RECEIVES + i]
        self.idle_count = SENDS
        post_receives(self)
        self.interface = EndpointCalls(<void*>self, BUFFER_SIZE, reserve, submit, poll, received, release)
        self.driving = True
        if pthread_create(&self.driver, NULL, drive, <void*>self):
            self.driving = False
            raise OSError("cannot start the progress thread")
        return 0

    def capsule(self):
        return PyCapsule_New(&self.interface, "pyrte.EndpointCalls", NULL)

    def insert(self, bytes address not None):
        """The handle by which sends name the endpoint at `address`."""
        cdef uint64_t handle
        if len(address) != len(self.address) or fi_av_insert(self.addresses, <char*>address, 1, &handle, 0, NULL) != 1:
            raise OSError(f"{self.provider} cannot use the peer's address")
        return handle

    def close(self):
        """Call once."""
        cdef fid* opened[6]
        if self.driving:
            shared_store(&self.driving, False)
            pthread_join(self.driver, NULL)
        opened[:] = [<fid*>self.endpoint, <fid*>self.region, <fid*>self.completions, <fid*>self.addresses,
                     <fid*>self.domain, <fid*>self.fabric]
        for one in opened:
            if one != NULL:
                fi_close(one)
        free(self.memory)


cdef void* drive(void* endpoint) noexcept nogil:
    """Most providers move data only inside a call. A read of no entries is such a call, while the rank computes."""
    while shared_load(&(<Endpoint>endpoint).driving):
        fi_cq_read((<Endpoint>endpoint).completions, NULL, 0)
        usleep(2000)
    return NULL


cdef void post_receives(Endpoint self) noexcept:
    cdef Slot* slot
    while self.posted < self.released + RECEIVES:
        slot = &self.slots[self.posted % RECEIVES]
        if fi_recv(self.endpoint, slot.data, BUFFER_SIZE, self.descriptor, FI_ADDR_UNSPEC, slot):
            return
        self.posted += 1


cdef char* reserve(void* endpoint, Route* route) noexcept:
    cdef Endpoint self = <Endpoint>endpoint
    return self.idle[self.idle_count - 1].data if self.idle_count and route.in_flight < SENDS_PER_PEER else NULL


cdef bint submit(void* endpoint, Route* route, size_t size, bint confirmed) noexcept:
    cdef Endpoint self = <Endpoint>endpoint
    cdef Slot* slot = self.idle[self.idle_count - 1]
    cdef iovec piece = iovec(slot.data, size)
    cdef fi_msg message = fi_msg(&piece, &self.descriptor, 1, route.address, slot, 0)
    cdef ssize_t result = fi_sendmsg(
        self.endpoint, &message, FI_COMPLETION | (FI_DELIVERY_COMPLETE if confirmed else 0))
    if result:
        route.error = 0 if result == -FI_EAGAIN else -result
        return False
    slot.route = route
    route.in_flight += 1
    self.idle_count -= 1
    return True


cdef void complete(Endpoint self, Slot* slot, size_t size, int error) noexcept:
    if slot.route == NULL:
        slot.size, slot.complete = 0 if error else size, True
        return
    slot.route.in_flight -= 1
    slot.route.error = slot.route.error or error
    self.idle[self.idle_count] = slot
    self.idle_count += 1


cdef bint poll(void* endpoint) noexcept:
    cdef Endpoint self = <Endpoint>endpoint
    cdef fi_cq_msg_entry entries[32]
    cdef fi_cq_err_entry failure
    cdef ssize_t i, count = fi_cq_read(self.completions, entries, 32)
    for i in range(count):
        complete(self, <Slot*>entries[i].op_context, entries[i].len, 0)
    post_receives(self)
    memset(&failure, 0, sizeof(failure))
    if count != -FI_EAVAIL or fi_cq_readerr(self.completions, &failure, 0) != 1 or failure.op_context == NULL:
        return False
    complete(self, <Slot*>failure.op_context, 0, failure.err)
    return True


cdef char* received(void* endpoint, size_t* size) noexcept:
    cdef Endpoint self = <Endpoint>endpoint
    cdef Slot* slot = &self.slots[self.released % RECEIVES]
    size[0] = slot.size
    return slot.data if slot.complete else NULL


cdef void release(void* endpoint) noexcept:
    cdef Endpoint self = <Endpoint>endpoint
    self.slots[self.released % RECEIVES].complete = False
    self.released += 1
