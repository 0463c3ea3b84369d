# Where a message lies in its process, as one rank describes it to another, and a copy to or from there.

from ofi_calls cimport RemoteKey

# A message's place in its process. `spans` Span structs follow, and after Link.grant as many RemoteKey structs. If
# there are no spans, the message's bytes follow.
cdef struct Region:
    uint64_t id
    uint64_t size
    uint64_t spans
    uint64_t flags
    uint64_t key[3]  # what the transport needs to reach the memory: see Link.expose

cdef struct PlainRegion:
    Region region
    Span span

cdef enum:
    MOST_SPANS = 2 * MOST_SEPARATE + 1
    LARGEST_REGION = 256 * KiB

cdef size_t pieces_in_flight = 0  # of transfers, for which a card holds on to this rank's pages


@cython.no_gc
@cython.internal
cdef class Spans(Data):
    """The stretches of memory that hold a message, in this process or another. Its bytes describe them."""

    cdef Region* region
    cdef Span* spans
    cdef RemoteKey* keys  # or NULL
    cdef PlainRegion plain  # the description, where there is one span
    cdef Data ends  # where there are several: each span's end, as an offset in the message
    cdef bint mapped  # the addresses are valid in this process
    cdef object mapping

    cdef bint read(self, char* description, size_t size, owner) except -1:
        """False if the description is malformed."""
        cdef size_t i, end = 0
        self.address, self.size, self.owner = description, size, owner
        self.region = <Region*>description
        self.spans = <Span*>(self.region + 1)
        if size < sizeof(Region) or not 0 < self.region.spans <= MOST_SPANS:
            return False
        if size == sizeof(Region) + self.region.spans * (sizeof(Span) + sizeof(RemoteKey)):
            self.keys = <RemoteKey*>(self.spans + self.region.spans)
        elif size != sizeof(Region) + self.region.spans * sizeof(Span):
            return False
        if self.region.spans > 1:
            self.ends = new_data(self.region.spans * sizeof(size_t))
        for i in range(self.region.spans):
            if self.spans[i].size >> 48:
                return False
            end += self.spans[i].size
            if self.ends is not None:
                (<size_t*>self.ends.address)[i] = end
        return end == self.region.size

    cdef inline Span at(self, size_t offset) noexcept nogil:
        """The rest of the span that holds `offset`, which must lie in the message."""
        if self.region.spans == 1:
            return Span(self.spans[0].address + offset, self.spans[0].size - offset)
        cdef size_t index = self.index_at(offset), rest = (<size_t*>self.ends.address)[index] - offset
        return Span(self.spans[index].address + self.spans[index].size - rest, rest)

    cdef inline size_t index_at(self, size_t offset) noexcept nogil:
        cdef size_t middle, low = 0, high = self.region.spans - 1
        while low < high:
            middle = (low + high) // 2
            if (<size_t*>self.ends.address)[middle] <= offset:
                low = middle + 1
            else:
                high = middle
        return low

    cdef Spans part(self, Span span):
        """Some of one span that has a key. None unless it lies in that."""
        cdef size_t skipped = span.address - self.spans[0].address
        if self.keys == NULL or skipped > self.spans[0].size or span.size > self.spans[0].size - skipped:
            return None
        cdef Data description = new_data(sizeof(PlainRegion) + sizeof(RemoteKey))
        cdef PlainRegion* plain = <PlainRegion*>description.address
        plain[0] = PlainRegion(new_region(0, span.size, 1), span)
        (<RemoteKey*>(plain + 1))[0] = RemoteKey(self.keys[0].key, self.keys[0].address + skipped)
        return spans_in(description)

    cdef void revoke(self) noexcept:
        """Close what a `grant` has opened. Its keys are then worth nothing."""


cdef inline Region new_region(uint64_t id, size_t size, size_t spans) noexcept:
    cdef Region region
    memset(&region, 0, sizeof(Region))
    region.id, region.size, region.spans = id, size, spans
    return region


cdef Spans spans_of(Data data, size_t size, uint64_t id):
    cdef Spans spans = Spans.__new__(Spans)
    if data.parts is None:
        spans.plain.region = new_region(id, size, 1)
        spans.plain.span = Span(data.address, size)
        spans.read(<char*>&spans.plain, sizeof(PlainRegion), None)
        return spans
    cdef size_t i, count = len(data.parts)
    spans.allocate(sizeof(Region) + count * sizeof(Span))
    cdef Region* region = <Region*>spans.address
    region[0] = new_region(id, size, count)
    for i in range(count):
        (<Span*>(region + 1))[i] = Span((<Data>data.parts[i]).address, (<Data>data.parts[i]).size)
    spans.read(spans.address, spans.size, None)
    return spans


cdef Spans spans_in(Data description):
    """None if the description is malformed."""
    cdef Spans spans = Spans.__new__(Spans)
    return spans if spans.read(description.address, description.size, description) else None


cdef inline bint carries_message(Data description) noexcept:
    cdef Region* region = <Region*>description.address
    return description.size >= sizeof(Region) and not region.spans and region.size == description.size - sizeof(Region)


@cython.no_gc
@cython.internal
cdef class Transfer:
    """One get or put. Its link calls these methods, inside a critical section, until every byte is accounted for."""

    cdef Spans local, remote
    cdef size_t size
    cdef uint64_t ticket  # from Link.share_next_get: the peer moves, and accounts for, some of the bytes

    cdef int moved(self, size_t count) except -1:
        return 0

    cdef int failed(self, size_t start, size_t end, int error) except -1:
        """These bytes could not be moved; `error` is an errno."""
        return 0

    cdef int declined(self) except -1:
        """The link cannot do this one after all, and has reported no byte of it. Frames must carry it."""
        return self.failed(0, self.size, 0)
