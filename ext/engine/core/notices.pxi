# Notices: the small frames by which protocols talk to each other. Each is handled as deferred work, so that its
# handler may answer, or copy for long.

ctypedef int (*NoticeHandler)(Process sender, uint64_t id, uint64_t value, Data payload) except -1

cdef NoticeHandler notice_handlers[256]  # by kind


@cython.no_gc
@cython.final
@cython.internal
cdef class Notice(Task):
    cdef Header header
    cdef Process sender
    cdef Data payload

    cdef int run(self) except -1:
        enter_critical()
        try:
            return notice_handlers[frame_kind(&self.header)](
                self.sender, self.header.channel, notice_value(&self.header), self.payload)
        finally:
            leave_critical()


cdef int begin_notice(Link link) except -1:
    cdef Notice notice = Notice.__new__(Notice)
    notice.header, notice.sender, notice.payload = link.header, link.peer, link.read_into_new(notice)
    return 0


cdef int end_notice(Link link, reader) except -1:
    defer(<Notice>reader)
    return 0


cdef void handle_notice(int kind, NoticeHandler handler) noexcept:
    frame_handlers[kind] = FrameHandler(LARGEST_REGION, begin_notice, end_notice, NULL)
    notice_handlers[kind] = handler


cdef int notify(Process peer, int kind, uint64_t id, uint64_t value, Data payload=nothing) except -1:
    cdef Header header = notice_header(kind, id, value, payload.size)
    enter_critical()
    try:
        if not peer.gone and route(peer).failure is None:
            peer.link.send(&header, payload.address, payload)
    finally:
        leave_critical()
    return 0
