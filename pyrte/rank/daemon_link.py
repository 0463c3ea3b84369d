"""A rank's connection to its daemon: messages both ways, and requests that wait for a reply."""

from __future__ import annotations

import itertools
import os

from pyrte import _engine as engine
from pyrte import error_classes
from pyrte.errors import MPIError
from pyrte.wire import from_rank, requests, to_rank
from pyrte.wire.protocol import Handlers

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from pyrte.jobmap import Contact
    from pyrte.rank.state import RankState
    from pyrte.wire.protocol import Fds, T
    from pyrte.wire.records import Call, FromRank, ToRank


class DaemonLink:
    def __init__(self, rank: RankState, need_daemon: Callable[[], None], fail: Callable[[int, str], None]) -> None:
        self._rank, self._need_daemon, self._fail = rank, need_daemon, fail
        self._numbers = itertools.count()
        self._replies: dict[int, tuple[int, object, Fds] | None] = {}
        self._callbacks: dict[int, tuple[Callable[..., object], Callable[[str], object]]] = {}
        self.messages: Handlers[ToRank] = Handlers()
        self.messages.on(to_rank.reply)(self._reply)

    def send(self, packet: FromRank) -> None:
        if self._rank.admission is not None and not self._rank.forked:
            engine.uninterrupted(self._rank.admission.channel.send, packet)

    def call_with_fds(
        self, request: Call[T], waiting: str | None = None, unless: Callable[[], object] = bool
    ) -> tuple[T, list[int]]:
        """Make a request, and drive progress until the reply is here.

        `waiting` describes a wait that may deadlock. `unless` says when a wait for another job has become hopeless.
        """
        self._need_daemon()
        number = next(self._numbers)
        self._replies[number] = None
        try:
            self.send(from_rank.call(number, request))
            engine.wait_until(lambda: self._replies[number] is not None or unless(), waiting)
        finally:
            reply = self._replies.pop(number)
            if reply is None:
                self.send(from_rank.withdraw(number))
        if reply is None:
            raise MPIError(error_classes.ERR_PROC_ABORTED, "the other job has ended")
        error, value, fds = reply
        if error:
            raise MPIError(error, str(value))
        return value, fds  # type: ignore[return-value]  # the daemon's handler is checked against the same T

    def call(self, request: Call[T], waiting: str | None = None, unless: Callable[[], object] = bool) -> T:
        return self.call_with_fds(request, waiting, unless)[0]

    def call_other_job(self, contact: Contact, request: Call[T], unless: Callable[[], object] = bool) -> T:
        """Make one of `requests.PUBLIC` of another job's daemon."""
        return self.call(requests.relay(contact, request), unless=unless)  # type: ignore[return-value]

    def call_later(self, request: Call[T], done: Callable[[T], object], failed: Callable[[str], object]) -> None:
        """Make a request without waiting. `failed` gets the text of an error."""
        number = next(self._numbers)
        self._callbacks[number] = done, failed
        self.send(from_rank.call(number, request))

    def read(self) -> None:
        """The engine calls this by `engine.uninterrupted`, so no other thread or signal handler runs meanwhile."""
        assert self._rank.admission is not None
        try:
            for packet in self._rank.admission.channel.receive():
                self.messages.dispatch(packet)
                engine.wake_waiters()
                if self._rank.ended:
                    return
        except Exception as error:  # a message is lost, and some rank may wait for it for ever
            self._fail(1, f"cannot go on: {error}")

    def _reply(self, number: int, error: int, value: object, fds: Fds) -> None:
        if number in self._callbacks:
            done, failed = self._callbacks.pop(number)
            if error:
                failed(str(value))
            else:
                done(value)
        elif number in self._replies:
            self._replies[number] = error, value, fds
        else:  # the request was withdrawn
            for fd in fds:
                os.close(fd)
