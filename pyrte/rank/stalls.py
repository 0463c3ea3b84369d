"""A rank's part in finding deadlocks: it says when it is blocked, and nothing outside the job could wake it."""

from __future__ import annotations

import signal

from pyrte import _engine as engine
from pyrte import error_classes
from pyrte.errors import MPIError
from pyrte.rank import reporting, threads
from pyrte.wire import from_rank, to_rank

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pyrte.rank.daemon_link import DaemonLink
    from pyrte.rank.state import RankState
    from pyrte.wire.records import BlockedRank


class Stalls:
    def __init__(self, rank: RankState, daemon: DaemonLink) -> None:
        self._rank, self._daemon = rank, daemon
        self._wave: int | None = None  # that is yet to be answered
        self._reported_stall = 0
        daemon.messages.on(to_rank.probe)(self._probe)
        daemon.messages.on(to_rank.deadlock)(self._deadlock)
        daemon.messages.on(to_rank.raise_backlog_limit)(engine.raise_backlog_limit)

    def _probe(self, wave: int) -> None:
        self._wave = wave

    def _deadlock(self) -> None:
        text = "deadlock: every rank is waiting, and no message is on its way"
        if not self._rank.finished:
            engine.interrupt_wait(self._reported_stall, lambda: MPIError(error_classes.ERR_OTHER, text))

    def stalled(self, waiting: str | None, stall: int) -> None:
        """A call has been blocked for a second, and still is."""
        rank = self._rank
        if waiting is None or (rank.admission is not None and self._wave is None):
            return
        held = engine.holds_sends()
        if held and (rank.admission is None or self._could_be_woken()):
            # Flow control may be all that blocks this rank. No wave will find that out, so ask from here.
            engine.ask_for_room()
        elif self._could_be_woken():
            return
        elif self._wave is not None:
            sent, received = engine.count_frames()
            where = "" if rank.finished else f", at {reporting.caller()}{reporting.while_handling()}"
            state: BlockedRank = {
                "frames_sent": sent,
                "frames_received": received,
                "stall": stall,
                "waiting": waiting + where,
                "holds_sends": held,
            }
            self._daemon.send(from_rank.blocked(self._wave, state))
            self._wave, self._reported_stall = None, stall
        elif not rank.options.allow_deadlock:
            raise MPIError(error_classes.ERR_OTHER, f"deadlock: the job's only rank is {waiting}")

    def _could_be_woken(self) -> bool:
        if reporting.in_debugger:  # by Ctrl-C
            return True
        unrelated = (job for job in engine.running_jobs() if not job.related)
        if any(map(self._rank.is_connected_to, unrelated)) or engine.awaits_other_families():
            return True
        return not self._rank.finished and (threads.there_are_others() or signal.getitimer(signal.ITIMER_REAL)[0] > 0)
