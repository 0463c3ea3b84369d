# Opening and closing an endpoint.

cdef struct Slot:  # one operation
    fi_context2 context  # first: the provider's scratch space, whose address names the operation
    Slot* next  # among the idle, or the finished
    char* data  # of a send or a receive
    Route* route  # of a send or a copy
    void* owner  # of a copy
    fid_mr* region  # likewise
    size_t size
    int error
    bint complete

cdef struct Spilled:  # a message that was moved out of its receive's buffer; its bytes follow
    Spilled* next
    size_t size

cdef size_t BLOCK_SIZE = (RECEIVES + SENDS) * BUFFER_SIZE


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
    cdef int registration_mode
    cdef uint64_t key_mask, grant_flags
    cdef Slot slots[RECEIVES + SENDS + COPIES]
    cdef Slot* idle_sends
    cdef Slot* idle_copies
    cdef EndpointCalls interface

    # Threads that lack the GIL read completions too. The lock guards what they leave for the engine.
    cdef pthread_mutex_t lock
    cdef Slot* finished
    cdef Spilled* first_spilled
    cdef Spilled* last_spilled
    cdef uint64_t posted, released  # receives, which are read in the order of posting, not of completion
    cdef uint64_t has_news

    cdef pthread_t driver
    cdef int nudge  # an eventfd that the driver waits on
    cdef int wait_fd  # the provider's, or -1
    cdef uint64_t driving, polls, asleep

    def __init__(self, tuple card not None, size_t peers, bint may_register):
        """`card` is one of `cards()`. Without `may_register`, the program's memory is never handed to the provider."""
        cdef fi_info* first = find_cards(card[0])
        cdef fi_info* info = first
        cdef sigset_t previous
        self.nudge = self.wait_fd = -1
        pthread_mutex_init(&self.lock, NULL)
        block_signals(&previous)  # the provider may start threads
        try:
            while info != NULL and describe(info) != card:
                info = info.next
            if info == NULL:
                raise OSError(f"{card[1]} is gone")
            self.open(info, peers)
            self.make_slots()
            self.interface = EndpointCalls(
                <void*>self, self.interface.engine, BUFFER_SIZE,
                min(info.ep_attr.max_msg_size, <size_t>LARGEST_COPY) if may_register else 0,
                reserve, submit, grant, revoke, copy, poll, has_traffic, announce_sleep)
            self.resume()
        except OSError:
            self.close()
            raise
        finally:
            pthread_sigmask(SIG_SETMASK, &previous, NULL)
            library.freeinfo(first)

    cdef int open(self, fi_info* info, size_t peers) except -1:
        cdef fi_av_attr table
        cdef char name[256]
        cdef size_t length = sizeof(name), key_size = info.domain_attr.mr_key_size
        memset(&table, 0, sizeof(table))
        (<int*>&table.type)[0], table.count = info.domain_attr.av_type, peers
        self.provider, self.domain_name, _ = describe(info)
        self.registration_mode = info.domain_attr.mr_mode
        self.key_mask = ~<uint64_t>0 >> (64 - 8 * key_size if 0 < key_size < 8 else 0)
        self.grant_flags = PAST_THE_CACHE if self.provider.startswith("verbs;") else 0
        check("fi_fabric", library.fabric(info.fabric_attr, &self.fabric, NULL))
        check("fi_domain", fi_domain(self.fabric, info, &self.domain, NULL))
        check("fi_av_open", fi_av_open(self.domain, &table, &self.addresses, NULL))
        if self.open_queue(FI_WAIT_FD):  # providers need not offer it
            check("fi_cq_open", self.open_queue(FI_WAIT_NONE))
        elif fi_control(&self.completions.fid, FI_GETWAIT, &self.wait_fd):
            self.wait_fd = -1
        check("fi_endpoint", fi_endpoint(self.domain, info, &self.endpoint, NULL))
        check("fi_ep_bind", fi_ep_bind(self.endpoint, &self.addresses.fid, 0))
        check("fi_ep_bind", fi_ep_bind(self.endpoint, &self.completions.fid, FI_TRANSMIT | FI_RECV))
        check("fi_enable", fi_enable(self.endpoint))
        check("fi_getname", fi_getname(&self.endpoint.fid, name, &length))
        self.address = name[:length]
        self.nudge = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)
        return check("eventfd", -errno if self.nudge < 0 else 0)

    cdef int open_queue(self, int wait_object) noexcept:
        cdef fi_cq_attr queue
        memset(&queue, 0, sizeof(queue))
        (<int*>&queue.format)[0], (<int*>&queue.wait_obj)[0] = FI_CQ_FORMAT_MSG, wait_object
        queue.size = 2 * (RECEIVES + SENDS + COPIES)
        return fi_cq_open(self.domain, &queue, &self.completions, NULL)

    cdef int make_slots(self) except -1:
        cdef int i
        cdef Slot** idle
        cdef void* block = mmap(NULL, BLOCK_SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
        check("mmap", -errno if block == MAP_FAILED else 0)
        self.memory = <char*>block
        madvise(block, BLOCK_SIZE, MADV_DONTFORK)  # or a fork could move this process off the pages that the card has
        if self.registration_mode & FI_MR_LOCAL:
            check("fi_mr_reg", register_memory(self, self.memory, BLOCK_SIZE, FI_SEND | FI_RECV, 0, &self.region))
            self.descriptor = fi_mr_desc(self.region)
        for i in range(RECEIVES + SENDS):
            self.slots[i].data = self.memory + i * BUFFER_SIZE
        for i in range(RECEIVES, RECEIVES + SENDS + COPIES):
            idle = &self.idle_sends if i < RECEIVES + SENDS else &self.idle_copies
            self.slots[i].next, idle[0] = idle[0], &self.slots[i]
        post_receives(self)
        return 0

    def capsule(self):
        return PyCapsule_New(&self.interface, "pyrte.EndpointCalls", NULL)

    def insert(self, bytes address not None):
        """The handle by which sends name the endpoint at `address`."""
        cdef uint64_t handle
        if len(address) != len(self.address) or fi_av_insert(self.addresses, <char*>address, 1, &handle, 0, NULL) != 1:
            raise OSError(f"{self.provider} cannot use the peer's address")
        return handle

    def pause(self):
        """End the driver until `resume`, so that a fork finds no thread inside libfabric."""
        stop_driver(self)

    def resume(self):
        if self.endpoint != NULL and not self.driving:
            start_driver(self)

    def close(self):
        cdef fid* opened[6]
        stop_driver(self)
        pthread_mutex_lock(&self.lock)
        opened[:] = [<fid*>self.endpoint, <fid*>self.region, <fid*>self.completions, <fid*>self.addresses,
                     <fid*>self.domain, <fid*>self.fabric]
        if self.registration_mode & FI_MR_ENDPOINT:  # a region that is bound to the endpoint must go first
            opened[0], opened[1] = opened[1], opened[0]
        self.endpoint, self.region, self.completions, self.addresses = NULL, NULL, NULL, NULL
        self.domain, self.fabric = NULL, NULL
        for one in opened:
            if one != NULL:
                fi_close(one)
        if self.memory != NULL:
            munmap(self.memory, BLOCK_SIZE)
        close(self.nudge)
        self.memory, self.nudge = NULL, -1
        pthread_mutex_unlock(&self.lock)
