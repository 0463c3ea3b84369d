"""Signals to a job: each reaches every rank once, and the ranks decide what becomes of it."""

from __future__ import annotations

import os
import signal

from pyrte._cpuset import format_ranges
from pyrte.daemon.nursery import JOB_SIGNALS, SAME_SIGNAL_WITHIN
from pyrte.daemon.ranks import signal_name
from pyrte.daemon.setup import ALONE, LAUNCHED
from pyrte.wire.tree import EVERYONE, ROOT

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from pyrte.daemon.node import Daemon
    from pyrte.daemon.root import Root
    from pyrte.wire.loop import Timer

USER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
GATHER_FOR = 0.02  # `timeout` and others signal a process and then its group
NOTICE_AFTER = 3.0
LAST_PACKETS = 0.05  # time for the packets to leave before this process stops


class Signals:
    """Every daemon's part."""

    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon
        self._stop: Timer | None = None  # from SIGTSTP to SIGCONT
        daemon.handle(signal=self._deliver, roll_call=self._roll_call)

    def listen(self) -> None:
        loop, mode = self._daemon.loop, self._daemon.setup.mode
        # A world of one takes its signals as any Python program does.
        actions: dict[int, Callable[[int], None]] = dict.fromkeys(JOB_SIGNALS if mode != ALONE else (), self.caught)
        if mode == LAUNCHED:
            actions |= {signal.SIGTSTP: self._suspend, signal.SIGCONT: self._resume}
        for number, action in actions.items():
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                loop.on_signal(number, action)

    def caught(self, number: int, source: str = "") -> None:
        """`source` tells apart the ways by which one daemon may learn of the same signal."""
        self._daemon.stopping |= number not in USER_SIGNALS
        self._daemon.tree.route(ROOT, ("caught", int(number), f"{self._daemon.index}{source}"))

    def _deliver(self, number: int) -> None:
        self._daemon.stopping |= number in JOB_SIGNALS and number not in USER_SIGNALS
        if self._daemon.setup.mode == LAUNCHED:  # Slurm signals every process of a step by itself
            for rank in self._daemon.jobs.ranks():
                rank.signal(number, whole_group=number not in USER_SIGNALS)

    def _roll_call(self) -> None:
        running = [rank.vpid for rank in self._daemon.jobs.ranks() if not (rank.finished or rank.job.spawned)]
        self._daemon.tree.fence("still_running", EVERYONE, 0, running)

    def _suspend(self, _: int) -> None:
        """Ctrl-Z stops the whole job through the root. `scontrol suspend` tells each of its nodes."""
        if self._stop is None:
            self._daemon.tell_neighbours_of_suspension(True)
            self._spread(signal.SIGSTOP)
            self._stop = self._daemon.loop.after(LAST_PACKETS, lambda: os.kill(os.getpid(), signal.SIGSTOP))

    def _resume(self, _: int) -> None:
        if self._stop is not None:
            self._stop.cancel()
            self._stop = None
            self._daemon.tell_neighbours_of_suspension(False)
            self._spread(signal.SIGCONT)

    def _spread(self, number: int) -> None:
        if self._daemon.index == ROOT:
            self._daemon.tree.broadcast(("signal", int(number)))
        else:
            self._deliver(number)


class Interruptions:
    """The root's part. One `scancel` reaches many daemons, so it tells copies of a signal from a second one."""

    def __init__(self, daemon: Daemon, root: Root) -> None:
        self._daemon = daemon
        self._root = root
        self._latest: dict[int, tuple[float, set[str]]] = {}  # by number: when it first came, and from where since
        self._first: int | None = None  # the signal that asked the job to stop
        daemon.handle(caught=self._caught, still_running=self._give_notice)

    def _caught(self, number: int, source: str) -> None:
        loop = self._daemon.loop
        since, sources = self._latest.get(number, (-SAME_SIGNAL_WITHIN, set()))
        if loop.now() - since < (GATHER_FOR if source in sources else SAME_SIGNAL_WITHIN):
            sources.add(source)
            return
        self._latest[number] = loop.now(), {source}
        # A terminal that closes sends SIGHUP twice.
        again = self._first is not None and number != signal.SIGHUP
        if number not in USER_SIGNALS and (again or not self._root.is_running):
            self._root.kill(128 + number, f"the job was killed by {'a second ' * again}{signal_name(number)}")
        else:
            loop.after(GATHER_FOR, lambda: self._pass_on(number))

    def _pass_on(self, number: int) -> None:
        daemon, grace = self._daemon, self._daemon.options.grace
        daemon.tree.broadcast(("signal", number))
        if number in USER_SIGNALS or self._first is not None:
            return
        self._first = number
        daemon.loop.after(NOTICE_AFTER, lambda: daemon.tree.broadcast(("roll_call",)))
        if grace is not None:
            late = f"the job was killed {grace:g} s after {signal_name(number)} (--grace)"
            daemon.loop.after(grace, lambda: daemon.fail(128 + number, late))

    def _give_notice(self, _group: int, _number: int, vpids: list[int]) -> None:
        if not vpids or self._first is None or self._daemon.aborting:
            return
        who = f"ranks {format_ranges(sorted(vpids))} are" if len(vpids) > 1 else f"rank {vpids[0]} is"
        how = (
            "press Ctrl-C again" if self._first == signal.SIGINT else f"run `kill {os.getpid()}` on {self._daemon.host}"
        )
        if self._daemon.setup.mode != LAUNCHED:
            how = f"run `scancel {os.environ.get('SLURM_JOB_ID')}.{os.environ.get('SLURM_STEP_ID')}`"
        self._daemon.streams.console.say(
            f"pyrte: {who} still running after {signal_name(self._first)}. To end the job now, {how}.\n"
        )
