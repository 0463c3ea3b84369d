# Registering the program's memory, and reading or writing a peer's.
#
# The side that starts a copy may register through the provider's cache, and tells nobody the key. The side whose memory
# is reached must hand its key out, so its registration has to end with the grant, and cover no byte more.

cdef enum:
    LARGEST_COPY = 64 << 20  # the next piece is registered while this one moves

# The verbs provider would keep a closed registration valid in its cache, and answer with a larger one if it has that.
# This flag is among those that libfabric leaves to providers. In its source it is OFI_MR_NOCACHE, from 1.9 to 2.6.
cdef uint64_t PAST_THE_CACHE = <uint64_t>1 << 60


cdef int register_memory(Endpoint self, char* address, size_t size, uint64_t access, uint64_t flags,
                         fid_mr** region) noexcept:
    """0, or a negative error."""
    cdef uint64_t key = 0
    cdef fid_mr* made
    if not self.registration_mode & FI_MR_PROV_KEY and getrandom(&key, sizeof(key), 0) < 0:
        return -errno
    cdef int result = fi_mr_reg(self.domain, address, size, access, 0, key & self.key_mask, flags, &made, NULL)
    if not result and self.registration_mode & FI_MR_ENDPOINT:
        result = fi_mr_bind(made, &self.endpoint.fid, 0) or fi_mr_enable(made)
        if result:
            fi_close(&made.fid)
    region[0] = NULL if result else made
    return result


cdef void* grant(void* endpoint, char* address, size_t size, bint writable, RemoteKey* key) noexcept:
    cdef Endpoint self = <Endpoint>endpoint
    cdef fid_mr* region
    cdef uint64_t access = FI_REMOTE_READ | (FI_REMOTE_WRITE if writable else 0)
    if register_memory(self, address, size, access, self.grant_flags, &region):
        return NULL
    key[0] = RemoteKey(fi_mr_key(region), <uint64_t>address if self.registration_mode & FI_MR_VIRT_ADDR else 0)
    return region


cdef void revoke(void* endpoint, void* region) noexcept:
    if region != NULL and (<Endpoint>endpoint).endpoint != NULL:
        fi_close(&(<fid_mr*>region).fid)


cdef int copy(void* endpoint, Route* route, char* address, size_t size, RemoteKey remote, bint outward,
              void* owner) noexcept:
    cdef Endpoint self = <Endpoint>endpoint
    cdef Slot* slot = self.idle_copies
    cdef void* descriptor = NULL
    cdef ssize_t result
    if slot == NULL or route.copies >= COPIES_PER_PEER:
        return EAGAIN
    cdef Slot* next = slot.next
    slot.route, slot.owner, slot.region = route, owner, NULL
    if self.registration_mode & FI_MR_LOCAL:
        if register_memory(self, address, size, FI_WRITE if outward else FI_READ, 0, &slot.region):
            return ENOMEM
        descriptor = fi_mr_desc(slot.region)
    cdef iovec near = iovec(address, size)
    cdef fi_rma_iov far = fi_rma_iov(remote.address, size, remote.key)
    cdef fi_msg_rma message = fi_msg_rma(&near, &descriptor, 1, route.address, &far, 1, slot, 0)
    if outward:  # a write is complete only once its bytes are in the peer's memory
        result = fi_writemsg(self.endpoint, &message, FI_COMPLETION | FI_DELIVERY_COMPLETE)
    else:
        result = fi_readmsg(self.endpoint, &message, FI_COMPLETION)
    if result:
        revoke(endpoint, slot.region)
        return -result
    route.copies += 1
    self.idle_copies = next
    return 0
