"""A small event loop. asyncio would double the time that a job takes to start."""

from __future__ import annotations

import heapq
import os
import select
import signal
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    Action = Callable[[], object]

TICK = 0.25  # the loop wakes at least this often while it has a timer
LONGEST_TURN = 2 * TICK  # whatever a turn takes beyond this, the process spent suspended


class Timer:
    def __init__(self, due: float, action: Action) -> None:
        self.due = due
        self.action: Action | None = action

    def __lt__(self, other: Timer) -> bool:
        return self.due < other.due

    def cancel(self) -> None:
        self.action = None


class Loop:
    def __init__(self) -> None:
        self._poller = select.poll()  # unlike epoll, it takes regular files too
        self._readers: dict[int, Action] = {}
        self._writers: dict[int, Action] = {}
        self._timers: list[Timer] = []
        self._sweep_at = 0
        self._signal_actions: dict[int, Callable[[int], object]] = {}
        self._signal_pipe = -1
        self._last_seen: float | None = None  # None while the loop is not running
        self._suspended = 0.0
        self.running = True

    def now(self) -> float:
        """The timers' clock. It stands still while the process does, so that Ctrl-Z runs no timeout out."""
        moment = time.monotonic()
        if self._last_seen is not None:
            self._suspended += max(moment - self._last_seen - LONGEST_TURN, 0)
            self._last_seen = moment
        return moment - self._suspended

    def on_readable(self, fd: int, action: Action | None) -> None:
        self._watch(self._readers, fd, action)

    def on_writable(self, fd: int, action: Action | None) -> None:
        self._watch(self._writers, fd, action)

    def forget(self, fd: int) -> None:
        self.on_readable(fd, None)
        self.on_writable(fd, None)

    def _watch(self, actions: dict[int, Action], fd: int, action: Action | None) -> None:
        if action is not None:
            actions[fd] = action
        elif actions.pop(fd, None) is None:
            return
        interest = select.POLLIN * (fd in self._readers) | select.POLLOUT * (fd in self._writers)
        if interest:
            self._poller.register(fd, interest)
        else:
            self._poller.unregister(fd)

    def after(self, seconds: float, action: Action) -> Timer:
        timer = Timer(self.now() + seconds, action)
        if len(self._timers) > self._sweep_at:  # most are cancelled long before they are due
            self._timers[:] = sorted(own for own in self._timers if own.action is not None)
            self._sweep_at = 2 * len(self._timers) + 64
        heapq.heappush(self._timers, timer)
        return timer

    def on_signal(self, number: int, action: Callable[[int], object]) -> None:
        if self._signal_pipe < 0:
            self._signal_pipe, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
            signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
            self.on_readable(self._signal_pipe, self._handle_signals)
        self._signal_actions[number] = action
        signal.signal(number, lambda *_: None)

    def _handle_signals(self) -> None:
        try:
            numbers = os.read(self._signal_pipe, 256)
        except BlockingIOError:
            return
        for number in numbers:
            if number in self._signal_actions:
                self._signal_actions[number](number)

    def run(self) -> None:
        self._last_seen = time.monotonic()
        while self.running:
            delay = min(max(self._timers[0].due - self.now(), 0), TICK) * 1000 if self._timers else None
            ready = self._poller.poll(delay)
            if self._signal_pipe >= 0:
                self._handle_signals()  # first, since a signal explains the deaths that come with it
            for fd, events in ready:
                if events & ~select.POLLOUT and fd in self._readers:
                    self._readers[fd]()
                if events & ~select.POLLIN and fd in self._writers:
                    self._writers[fd]()
            now = self.now()
            while self._timers and self._timers[0].due <= now:
                action = heapq.heappop(self._timers).action
                if action is not None:
                    action()
