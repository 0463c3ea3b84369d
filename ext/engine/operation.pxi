# Work in progress.

@cython.no_gc
@cython.internal
cdef class Chore:
    """Work that was found inside a critical section, and is done afterwards, in order."""

    cdef PyObject* next_chore
    cdef bint queued

    cdef int run(self) except -1:
        return 0


cdef PyObject* first_chore = NULL
cdef PyObject* last_chore = NULL


cdef void defer(Chore chore) noexcept:
    global first_chore, last_chore
    if chore.queued:
        return
    chore.queued = True
    Py_INCREF(chore)
    if first_chore == NULL:
        first_chore = <PyObject*>chore
    else:
        (<Chore>last_chore).next_chore = <PyObject*>chore
    last_chore = <PyObject*>chore
    stir()


cdef int run_chores() except -1:
    global first_chore
    cdef Chore chore
    require_critical(False)
    while first_chore != NULL:
        chore = <Chore>first_chore
        Py_DECREF(chore)
        first_chore = chore.next_chore
        chore.next_chore = NULL
        chore.queued = False
        chore.run()
    return 0


cdef struct Node:
    Node* next
    Node* previous
    PyObject* item  # NULL while the node is in no table
    uint64_t channel
    int32_t source
    int32_t tag


@cython.no_gc
@cython.internal
cdef class Operation(Chore):
    """Something that a call can wait for. Used as it is, it is a send."""

    cdef bint done
    cdef bint cancelled
    cdef bint has_request  # so another thread could cancel it
    cdef bint retracting, refused  # of a send; a refused one stays open, because it can still be cancelled
    cdef int manner  # of a send, or of a collective's sends
    cdef int error
    cdef str reason
    cdef Context context
    cdef int rank  # the other side; for a receive, the actual source once it is known
    cdef int tag
    cdef Data data
    cdef size_t size
    cdef Peer peer
    cdef uint64_t id  # during a rendezvous
    cdef int frames  # queued frames that the operation waits for
    cdef Chore sequel  # what to resume when this completes
    cdef Operation sibling  # the next that the same step of a collective waits for

    def __dealloc__(self):
        bury(self.data)
        bury(self.context)

    cdef inline void complete(self) noexcept:
        global completions
        self.done = True
        completions += 1
        if self.sequel is not None:
            defer(self.sequel)
            self.sequel = None
        stir()

    cdef void fail(self, int error, str reason) noexcept:
        if not self.done:
            self.error = error
            self.reason = reason
            self.complete()

    cdef inline int check(self) except -1:
        if self.error:
            raise self.exception()
        return 0

    cdef object exception(self):
        return (MPIError if self.context is None else self.context.error)(self.error, self.reason)

    cdef str hopeless(self, bint waiting):
        """Why this can never complete, or None. Unless `waiting`, a rank that merely finished is no reason."""
        if self.refused and (waiting or self.peer.has_failed()):
            return (f"{self.peer} will never receive this message of {self.size} bytes with tag {self.tag}: "
                    "it has finished, or has freed the communicator")
        return None

    cdef bint another_thread_could_end(self) noexcept:
        return self.has_request

    cdef int give_up_if_hopeless(self, bint waiting) except -1:
        if self.done or self.hopeless(waiting) is None:
            return 0
        if self.hopeless(False) is None and uninterrupted(runtime.keeps_waiting, self.another_thread_could_end()):
            return 0
        reason = None if self.done else self.hopeless(waiting)  # other threads may have run
        if reason is not None:
            self.withdraw()
            self.fail(errors.ERR_PROC_ABORTED, reason)
        return 0

    cdef bint withdraw(self) noexcept:
        """Take back what has not been matched yet."""
        return False

    cdef int cancel(self) except -1:
        if self.done:
            return 0
        if self.refused:
            self.cancelled = True
            self.complete()
        elif self.id:
            self.retracting = True
            notify(self.peer, RETRACT, self.id, 0)
        return 0

    cdef str describe(self):
        """What a blocked rank waits for, or None if something outside the job could end the wait."""
        return f"sending to {self.peer} with tag {self.tag}"


cdef uint64_t completions = 0


@cython.no_gc
@cython.final
@cython.internal
cdef class Receive(Operation):
    cdef Node node
    cdef uint64_t order  # of posting
    cdef Members senders
    cdef uint32_t signature  # of its collective, or 0
    cdef bint exact  # any other size is an error
    cdef size_t whole_size  # of its collective's buffer, or 0
    cdef Spans spans
    cdef size_t missing
    cdef double* cost  # where to note how long the transfer took, since `started`
    cdef double started
    cdef uint64_t offer  # the sender's id, if it waits to hear that the copy is done

    cdef size_t accept(self, Header* header, size_t size) except? 0:
        """Take on a matching message, and return how many of its bytes to store."""
        self.rank = header.source
        self.tag = header.tag
        if self.signature and (header.signature != self.signature or (self.exact and size != self.data.size)):
            self.error = errors.ERR_TRUNCATE if header.signature == self.signature else errors.ERR_OTHER
            self.reason = self.disagreement(header, size)
            return 0
        self.size = self.data.make_room(size)
        if self.size < size:
            self.error = errors.ERR_TRUNCATE
            self.reason = f"a message of {size} bytes from rank {self.rank} does not fit in {self.size} bytes"
        return self.size

    cdef str disagreement(self, Header* header, size_t size):
        if not self.exact:
            return disagreement(self.context.rank, self.signature, -1, header.source, header.signature, -1)
        cdef size_t own = self.whole_size or self.data.size
        cdef bint alike = own == self.data.size and header.signature & CONTINUED != CONTINUED
        return disagreement(self.context.rank, self.signature, own, header.source, header.signature,
                            size if alike else ANOTHER_SIZE if size != self.data.size or (
                                self.signature | CONTINUED == header.signature | CONTINUED) else -1)

    cdef inline void finish(self) noexcept:
        self.data.filled(self.size)
        self.complete()

    cdef str hopeless(self, bint waiting):
        cdef int rank
        cdef bint failure = False
        if self.peer is not None:  # matched: the loss of its link ends it
            return None
        if self.rank != ANY_SOURCE:
            reason = self.senders.departure(self.rank)
            if reason is None or not (waiting or self.senders.peer(self.rank).has_failed()):
                return None
            return f"rank {self.rank} will never send what this call waits for: {reason}"
        reason = self.senders.casualty()
        if reason is not None or self.senders.rank == 0 == self.senders.size - 1:
            return reason
        for rank in range(self.senders.size):
            if rank != self.senders.rank:
                if self.senders.departure(rank) is None:
                    return None
                failure = failure or self.senders.peer(rank).has_failed()
        if not (waiting or failure):
            return None
        return "no rank is left to send what this call waits for: all others have finished"

    cdef bint another_thread_could_end(self) noexcept:
        return self.has_request or (self.rank == ANY_SOURCE and self.senders.rank != UNDEFINED)

    cdef bint withdraw(self) noexcept:
        if self.node.item == NULL:
            return False
        unpost(self)
        return True

    cdef int cancel(self) except -1:
        if self.withdraw():
            self.cancelled = True
            self.complete()
        return 0

    cdef str describe(self):
        source = self.peer or ("any rank" if self.rank == ANY_SOURCE else self.senders.peer(self.rank))
        return f"receiving from {source} with {'any tag' if self.tag == ANY_TAG else f'tag {self.tag}'}"


@cython.final
@cython.internal
cdef class AnyOf(Operation):
    """Stands for several operations while a call waits for the first of them."""

    cdef list operations

    cdef int give_up_if_hopeless(self, bint waiting) except -1:
        cdef Operation operation
        cdef bint doomed = True
        for operation in self.operations:
            doomed = doomed and operation.hopeless(True) is not None
        for operation in self.operations:
            operation.give_up_if_hopeless(doomed)
            if operation.done:
                break
        return 0

    cdef str describe(self):
        cdef Operation operation
        waits = [operation.describe() for operation in self.operations if not operation.done]
        return " or ".join(waits[:3]) + (f" or {len(waits) - 3} more" if len(waits) > 3 else "")
