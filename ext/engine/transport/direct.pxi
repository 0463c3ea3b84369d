# Copying straight between this process's memory and that of another on its node, or its own.

cdef bint copy_directly(Transfer transfer, size_t start, size_t end, int pid, bint outward) except -1:
    """Through a mapping if there is one, or else by the kernel. A failure is reported to the transfer."""
    cdef Spans local = transfer.local, remote = transfer.remote
    cdef Span near, far
    cdef size_t offset = start
    cdef ssize_t count = 1
    cdef int error
    leave_critical()  # other threads may run during a long copy
    with nogil:
        while offset < end and count > 0:
            near, far = local.at(offset), remote.at(offset)
            count = near.size = far.size = min(near.size, far.size, end - offset, <size_t>1024 * MiB)
            if remote.mapped:
                if outward:
                    near, far = far, near
                if local.region.size >= PAST_CACHE_FROM:
                    copy_past_cache(near.address, far.address, count)
                else:
                    memmove(near.address, far.address, count)
            elif outward:
                count = process_vm_writev(pid, <iovec*>&near, 1, <iovec*>&far, 1, 0)
            else:
                count = process_vm_readv(pid, <iovec*>&near, 1, <iovec*>&far, 1, 0)
            offset += count
        error = errno
    enter_critical()
    path_counts.mapped_copy += remote.mapped
    path_counts.kernel_copy += not remote.mapped
    if count <= 0:
        transfer.failed(start, end, error)
    return count > 0


cdef int copy_whole(Transfer transfer, int pid, bint outward) except -1:
    return transfer.moved(transfer.size) if copy_directly(transfer, 0, transfer.size, pid, outward) else 0


cdef int copy_shared(Transfer transfer, uint64_t* cursor, bint from_back, int pid, bint outward) except -1:
    """Claim and copy chunks until the other side has claimed the rest.

    The cursor is  ticket:32 | chunks claimed from the back:16 | from the front:16.
    """
    cdef size_t size = transfer.size, chunk = min(<size_t>(2 * MiB), size // (2 if size <= MiB else 4))
    chunk = (max(chunk, size >> 15) + 4095) & ~<size_t>4095
    cdef size_t start, end, copied = 0, chunks = (size + chunk - 1) // chunk
    cdef uint64_t claim
    cdef uint16_t front, back
    path_counts.shared_copy += 1
    while True:
        claim = shared_load(cursor)
        front, back = <uint16_t>claim, <uint16_t>(claim >> 16)
        if claim >> 32 != transfer.ticket or front + back >= chunks:
            return transfer.moved(copied) if copied else 0
        if shared_replace(cursor, claim, claim + (1 << 16 if from_back else 1)):
            start = chunk * (chunks - 1 - back if from_back else front)
            end = min(start + chunk, size)
            if copy_directly(transfer, start, end, pid, outward):
                copied += end - start
