"""Telling the daemon what this rank's blocked calls wait for, when the user asks for its stack."""

from __future__ import annotations

import time
from _thread import get_ident

from pyrte import _engine as engine
from pyrte.rank import reporting
from pyrte.wire import waits

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pyrte.rank.daemon_link import DaemonLink


def describe_when_asked(daemon: DaemonLink) -> None:
    def describe() -> None:
        until = time.monotonic() + waits.ANSWER_WITHIN
        told: set[tuple[int, str]] = set()

        def observe(what: str | None) -> None:
            if what is not None and (key := (get_ident(), reporting.caller())) not in told:
                told.add(key)
                daemon.send(waits.waits_for(what, key[1]))
            if time.monotonic() > until:
                engine.observe_waits(None)

        engine.observe_waits(observe)

    daemon.messages.on(waits.describe_waits)(describe)
