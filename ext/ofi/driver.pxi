# The thread that keeps the provider going while the rank computes or sleeps.
#
# Most providers accept a connection, and some move data, only inside a call. While the rank makes those calls itself,
# the thread just looks now and then whether it still does. Otherwise it sleeps on the provider's descriptor, and wakes
# a sleeping rank when there is something for it.

cdef enum:  # in milliseconds
    TICK = 4
    BLIND_TICK = 1  # for a provider that has no descriptor
    LONGEST_SLEEP = 500

cdef enum:
    EAGER_RETRIES = 1000  # of fi_trywait, which refuses for as long as the provider puts off a connection request


cdef void block_signals(sigset_t* previous) noexcept:
    """New threads inherit the mask, so that a signal always interrupts one of the program's own."""
    cdef sigset_t blocked
    sigfillset(&blocked)
    sigdelset(&blocked, SIGSEGV)
    sigdelset(&blocked, SIGBUS)
    pthread_sigmask(SIG_BLOCK, &blocked, previous)


cdef int start_driver(Endpoint self) except -1:
    cdef sigset_t previous
    block_signals(&previous)
    self.driving = True
    cdef int error = pthread_create(&self.driver, NULL, drive, <void*>self)
    pthread_sigmask(SIG_SETMASK, &previous, NULL)
    self.driving = not error
    check("pthread_create", -error)
    pthread_setname_np(self.driver, "pyrte-fabric")
    return 0


cdef void stop_driver(Endpoint self) noexcept:
    if self.driving:
        shared_store(&self.driving, False)
        eventfd_write(self.nudge, 1)
        pthread_join(self.driver, NULL)


cdef void announce_sleep(void* endpoint, bint asleep) noexcept:
    shared_store(&(<Endpoint>endpoint).asleep, asleep)  # pairs with the store of `has_news`
    if asleep:
        eventfd_write((<Endpoint>endpoint).nudge, 1)


cdef void* drive(void* endpoint) noexcept nogil:
    cdef uint64_t polls, seen = 0
    cdef int refusals = 0
    while shared_load(&(<Endpoint>endpoint).driving):
        polls = shared_load(&(<Endpoint>endpoint).polls)
        if polls != seen and not shared_load(&(<Endpoint>endpoint).asleep):
            rest(<Endpoint>endpoint, -1, TICK)
        elif work(<Endpoint>endpoint):
            refusals = 0
        elif (<Endpoint>endpoint).wait_fd < 0:
            rest(<Endpoint>endpoint, -1, BLIND_TICK)
        elif may_sleep(<Endpoint>endpoint):
            refusals = 0
            rest(<Endpoint>endpoint, (<Endpoint>endpoint).wait_fd, LONGEST_SLEEP)
        else:
            refusals += 1
            if refusals > EAGER_RETRIES:
                usleep(100)
        seen = polls
    return NULL


cdef bint work(Endpoint self) noexcept nogil:
    pthread_mutex_lock(&self.lock)
    if self.slots[(self.released + RECEIVES // 2) % RECEIVES].complete:
        spill(self)
    cdef bint found = collect(self)
    pthread_mutex_unlock(&self.lock)
    if found and shared_load(&self.asleep):
        self.interface.engine.wake()
    return found


cdef bint may_sleep(Endpoint self) noexcept nogil:
    cdef fid* queue = &self.completions.fid
    return fi_trywait(self.fabric, &queue, 1) == 0


cdef void rest(Endpoint self, int fd, int milliseconds) noexcept nogil:
    cdef uint64_t count
    cdef pollfd watched[2]
    watched[0], watched[1] = pollfd(self.nudge, POLLIN, 0), pollfd(fd, POLLIN, 0)
    if poll_fds(watched, 2, milliseconds) > 0 and watched[0].revents:
        eventfd_read(self.nudge, &count)
