# Non-blocking access: a thread that does a file's calls in order, and lives only while there are some.
#
# A rank with a second Python thread never counts as deadlocked. So this one is compiled, and has no Python frame while
# it waits for ranks that have not made a collective call yet, and may never.

@cython.final
cdef class Worker:
    cdef list tasks  # the first is under way
    cdef object lock

    def __cinit__(self):
        self.tasks, self.lock = [], allocate_lock()

    def start(self, task, gate=None):
        """Once the request `gate` is complete, call `task` with its error or None. The task must not raise."""
        request = Grequest.Start()
        with self.lock:
            self.tasks.append((task, gate, Grequest(request)))
            idle = len(self.tasks) == 1
        if idle:
            try:
                start_new_thread(self._work, ())
            except RuntimeError:  # as under `ulimit -u`, or at exit
                self._work()
        return request

    def _work(self):
        cdef bint more = True
        while more:
            task, gate, request = self.tasks[0]
            failure = None
            try:
                if gate is not None:
                    gate.Wait()
            except MPIError as error:
                failure = error
            task(failure)
            with self.lock:
                del self.tasks[0]
                more = bool(self.tasks)
            request.Complete()

    def drain(self):
        for _, _, request in self.tasks[-1:]:
            Request(request).Wait()
