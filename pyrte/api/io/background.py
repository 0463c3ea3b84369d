"""Non-blocking access: a thread that does a file's calls in order, and lives only while there are some."""

from __future__ import annotations

from _thread import allocate_lock

from pyrte._engine import Grequest, Request

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable


class Worker:
    def __init__(self) -> None:
        self._lock = allocate_lock()
        self.tasks: list[tuple[Callable[[], None], Grequest]] = []  # the first is under way

    def start(self, task: Callable[[], None]) -> Request:
        """The task must not raise."""
        import threading

        request = Grequest.Start()
        with self._lock:
            self.tasks.append((task, Grequest(request)))
            idle = len(self.tasks) == 1
        if idle:
            try:
                threading.Thread(target=self._work, name="pyrte-file", daemon=False).start()
            except RuntimeError:  # as under `ulimit -u`, or at exit
                self._work()
        return request

    def _work(self) -> None:
        more = True
        while more:
            task, request = self.tasks[0]
            task()
            with self._lock:
                del self.tasks[0]
                more = bool(self.tasks)
            request.Complete()

    def drain(self) -> None:
        for _, request in self.tasks[-1:]:
            Request(request).Wait()
