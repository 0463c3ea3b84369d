# A rank's profile. It lies in memory that the daemon maps too, and so outlives a rank that is killed.
#
# An entry is complete before the count that takes it in goes up.

cdef enum:
    MOST_SITES = 4096  # the last stands for all that had no room
    MOST_BLAMES = 16384
    LABEL_SIZE = 256

cdef struct Site:  # a line of the program, and the MPI call that it makes
    uint64_t calls, bytes
    double seconds, waiting, pickling
    uint32_t id
    char label[LABEL_SIZE]

cdef struct Blame:
    uint32_t site, fault, culprit, culprit_site
    double seconds

cdef struct Event:  # one call
    double start
    float seconds, waiting
    uint16_t site, thread
    uint32_t culprit  # + 1, or 0
    uint64_t bytes

EVENT_FORMAT = "dffHHIQ"
FAULT_NAMES = {<int>LATE_FOR_COLLECTIVE: "collective", <int>LATE_TO_SEND: "send", <int>LATE_TO_RECEIVE: "receive",
               <int>LATE_TO_SERVE: "serve", <int>LATE_TO_UNLOCK: "unlock"}

cdef struct Ledger:
    double started
    double recorded, recording_since  # Pcontrol may stop the clock; the second is 0 while it has
    double in_calls, in_calls_since  # the time in which any thread was in a call
    uint32_t site_count, blame_count, event_count, event_room
    Call open_call  # the first thread's call that has not returned; its start is 0 if there is none
    Site sites[MOST_SITES]
    Blame blames[MOST_BLAMES]
    # The events follow, as a heap with the shortest on top.

cdef Ledger* ledger = NULL
cdef dict blame_places = {}
cdef int threads_in_calls = 0


def ledger_size(uint32_t events):
    return sizeof(Ledger) + events * sizeof(Event)


cdef inline Event* events_of(Ledger* book) noexcept:
    return <Event*>(book + 1)


cdef uint32_t add_site(bytes label) noexcept:
    if ledger.site_count >= MOST_SITES - 1:
        label = b"other calls"
    cdef uint32_t byte, index = min(ledger.site_count, <uint32_t>MOST_SITES - 1)
    cdef Site* site = &ledger.sites[index]
    site.id = 2166136261U
    for byte in label:  # FNV-1a
        site.id = (site.id ^ byte) * 16777619U
    memcpy(site.label, <char*>label, min(len(label), LABEL_SIZE - 1))
    ledger.site_count = index + 1
    return index


cdef int add_blame(Call* call) except -1:
    key = call.site, <int>call.fault, call.culprit, call.culprit_site
    place = blame_places.get(key)
    if place is None and ledger.blame_count < MOST_BLAMES:
        place = blame_places[key] = ledger.blame_count
        ledger.blames[place] = Blame(call.site, call.fault, call.culprit, call.culprit_site, 0)
        ledger.blame_count += 1
    if place is not None:
        ledger.blames[place].seconds += call.blamed
    return 0


cdef inline void add_event(Event event) noexcept:
    """Once there is no more room, an event takes the place of the shortest."""
    cdef Event* heap = events_of(ledger)
    cdef uint32_t child, place = ledger.event_count
    if place < ledger.event_room:
        while place and heap[(place - 1) // 2].seconds > event.seconds:
            heap[place] = heap[(place - 1) // 2]
            place = (place - 1) // 2
        heap[place] = event
        ledger.event_count += 1
    elif event.seconds > heap[0].seconds:
        place, child = 0, 1
        while child < ledger.event_count:
            child += child + 1 < ledger.event_count and heap[child + 1].seconds < heap[child].seconds
            if heap[child].seconds >= event.seconds:
                break
            heap[place] = heap[child]
            place, child = child, 2 * child + 1
        heap[place] = event


cdef inline Event event_of(Call* call, double end, uint16_t thread) noexcept:
    return Event(call.start, end - call.start, call.waiting, call.site, thread, call.culprit + 1 if call.blamed else 0,
                 max(call.bytes[0], call.bytes[1]))


cdef inline void count_call(Site* site, Call* call, double end) noexcept:
    site.calls += 1
    site.bytes += max(call.bytes[0], call.bytes[1])
    site.seconds += end - call.start
    site.waiting += call.waiting
    site.pickling += call.pickling


cdef dict contents_of(Ledger* book, size_t size, double end):
    """As they were at the time `end`. A call that has not returned counts until then."""
    cdef Call call = book.open_call
    cdef Site site
    cdef Event last
    cdef uint32_t index
    cdef list sites = []
    cdef bytes events = (<char*>events_of(book))[:min(book.event_count * sizeof(Event), size - sizeof(Ledger))]
    if call.idling:
        call.waiting += end - call.idle_until
    for index in range(min(book.site_count, <uint32_t>MOST_SITES)):
        site = book.sites[index]
        if call.start and call.site == index:
            count_call(&site, &call, end)
            last = event_of(&call, end, 0)
            events += (<char*>&last)[:sizeof(Event) if book.event_room else 0]
        sites.append(site)
    return {
        "started": book.started,
        "seconds": book.recorded + (end - book.recording_since if book.recording_since else 0),
        "in_calls": book.in_calls + (end - book.in_calls_since if book.in_calls_since else 0),
        "sites": sites,
        "blames": [book.blames[index] for index in range(min(book.blame_count, <uint32_t>MOST_BLAMES))],
        "events": events,
    }
