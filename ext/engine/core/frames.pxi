# What travels on a link: frames, each a header and a payload.

cdef struct Header:
    uint64_t channel  # in a notice, the id of the operation that it concerns
    int32_t source  # with `tag`, a notice's 64-bit value
    int32_t tag
    uint32_t kind_and_size
    uint32_t signature  # of a collective, or 0

cdef enum:
    HEADER_SIZE = 24
    LARGEST_FRAME = 8 * MiB
    LARGEST_EAGER = MiB + 64 * KiB

cdef enum Kind:
    EAGER = 1  # a whole message
    OFFER  # the envelope of a message that stays with its sender until it is matched
    DATA  # bytes of an offered message, at an offset; the only kind that may take any link
    ACCEPT  # send the offered message as DATA
    HELP  # the receiver is copying the message; copy with it
    HELPED  # the sender has copied this many bytes
    DONE  # the offer is closed, with this Outcome
    RETRACT  # the sender wants to cancel its offer
    CREDIT  # this many eager messages, and bytes, have been matched
    FAREWELL  # the sender has finished, and no message follows
    FAREWELL_SEEN
    SHAPE, ACCESS, REPLY, LOCK, GRANT, UNLOCK, WANT_KEY, KEY  # of windows
    FILLER  # bytes that mean nothing; with a value, it asks for the same in return
    CAUSE  # under --profile, why the next message is late
    ROOM  # about the receiver's room for unexpected messages

cdef enum Outcome:
    RECEIVED
    REFUSED  # it will never be matched
    UNREADABLE  # it was matched, but could not be copied
    RETRACTED


cdef inline uint32_t frame_size(const Header* header) noexcept:
    return header.kind_and_size & 0xffffff


cdef inline int frame_kind(const Header* header) noexcept:
    return header.kind_and_size >> 24


cdef inline Header notice_header(int kind, uint64_t id, uint64_t value, size_t size) noexcept:
    return Header(id, <int32_t>value, <int32_t>(value >> 32), <uint32_t>kind << 24 | size, 0)


cdef inline uint64_t notice_value(const Header* header) noexcept:
    return <uint64_t><uint32_t>header.tag << 32 | <uint32_t>header.source


cdef inline void fill_record(char* place, size_t length, const Header* header, const char* payload,
                             size_t written, Data source) noexcept:
    """Copy the `length` bytes of a frame that follow the first `written`. A header is never cut."""
    if written:
        source.emit(place, payload + written - HEADER_SIZE, length)
    else:
        # The line that the reader polls is written last, so that it is taken from it only once.
        source.emit(place + HEADER_SIZE, payload, length - HEADER_SIZE)
        memcpy(place, header, HEADER_SIZE)
