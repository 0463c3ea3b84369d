"""Signals to a job: each reaches every rank once, and the ranks decide what becomes of it."""

from __future__ import annotations

import os
import signal

from pyrte._cpuset import format_ranges
from pyrte.daemon.exits import signal_name
from pyrte.daemon.nursery import JOB_SIGNALS, SAME_SIGNAL_WITHIN
from pyrte.daemon.setup import ALONE, LAUNCHED
from pyrte.wire import in_tree
from pyrte.wire.tree import EVERYONE, ROOT

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from pyrte.daemon.node import Node
    from pyrte.daemon.ranks import JobTable
    from pyrte.daemon.root import Root
    from pyrte.daemon.streams import Streams
    from pyrte.wire.loop import Timer

USER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
GATHER_FOR = 0.02  # `timeout` and others signal a process and then its group, which must count as one signal
NOTICE_AFTER = 3.0
LAST_PACKETS = 0.05  # time for the packets to leave before this process stops


class Signals:
    """Every daemon's part."""

    def __init__(self, node: Node, jobs: JobTable, streams: Streams) -> None:
        self._node, self._jobs, self._streams = node, jobs, streams
        self._stop: Timer | None = None  # from SIGTSTP to SIGCONT
        node.messages.on(in_tree.signal_ranks)(self._deliver)
        node.messages.on(in_tree.list_running)(self._list_running)

    def listen(self) -> None:
        loop, mode = self._node.loop, self._node.mode
        # A world of one takes its signals as any Python program does.
        actions: dict[int, Callable[[int], None]] = dict.fromkeys(JOB_SIGNALS if mode != ALONE else (), self.caught)
        if mode == LAUNCHED:
            actions |= {signal.SIGTSTP: self._suspend, signal.SIGCONT: self._resume}
            actions[signal.SIGWINCH] = lambda _: self._streams.follow_size()
        for number, action in actions.items():
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                loop.on_signal(number, action)

    def caught(self, number: int, source: str = "") -> None:
        """`source` tells apart the ways by which one daemon may learn of the same signal."""
        self._node.stopping |= number not in USER_SIGNALS
        self._node.tree.tell_root(in_tree.signal_caught(int(number), f"{self._node.index}{source}"))

    def _deliver(self, number: int) -> None:
        self._node.stopping |= number in JOB_SIGNALS and number not in USER_SIGNALS
        if self._node.mode == LAUNCHED:  # Slurm signals every process of a step by itself
            for rank in self._jobs.ranks():
                rank.signal(number, whole_group=number not in USER_SIGNALS)

    def _list_running(self) -> None:
        running = [rank.vpid for rank in self._jobs.ranks() if not (rank.finished or rank.job.spawned)]
        self._node.tree.fence(in_tree.still_running(EVERYONE, running))

    def _suspend(self, _: int) -> None:
        """Ctrl-Z stops the whole job through the root. `scontrol suspend` tells each of its nodes."""
        if self._stop is None:
            self._streams.note_suspension(True)
            self._tell_neighbours(True)
            self._spread(signal.SIGSTOP)
            self._stop = self._node.loop.after(LAST_PACKETS, lambda: os.kill(os.getpid(), signal.SIGSTOP))

    def _resume(self, _: int) -> None:
        if self._stop is not None:
            self._stop.cancel()
            self._stop = None
            self._tell_neighbours(False)
            self._spread(signal.SIGCONT)
        self._streams.note_suspension(False)

    def _tell_neighbours(self, suspended: bool) -> None:
        if self._node.mesh is not None and self._node.index != ROOT:  # the root always counts as perhaps suspended
            self._node.mesh.announce_suspension(suspended)

    def _spread(self, number: int) -> None:
        if self._node.index == ROOT:
            self._node.tree.broadcast(in_tree.signal_ranks(int(number)))
        else:
            self._deliver(number)


class Interruptions:
    """The root's part. One `scancel` reaches many daemons, so it tells copies of a signal from a second one."""

    def __init__(self, node: Node, root: Root) -> None:
        self._node = node
        self._root = root
        self._latest: dict[int, tuple[float, set[str]]] = {}  # by number: when it first came, and from where since
        self._first: int | None = None  # the signal that asked the job to stop
        node.messages.on(in_tree.signal_caught)(self._caught)
        node.messages.on(in_tree.still_running)(self._give_notice)

    def _caught(self, number: int, source: str) -> None:
        loop = self._node.loop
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
        node, grace = self._node, self._node.options.grace
        node.tree.broadcast(in_tree.signal_ranks(number))
        if number in USER_SIGNALS or self._first is not None:
            return
        self._first = number
        node.loop.after(NOTICE_AFTER, lambda: node.tree.broadcast(in_tree.list_running()))
        if grace is not None:
            late = f"the job was killed {grace:g} s after {signal_name(number)} (--grace)"
            node.loop.after(grace, lambda: node.fail(128 + number, late))

    def _give_notice(self, group: int, vpids: list[int]) -> None:
        if not vpids or self._first is None or self._node.aborting:
            return
        who = f"ranks {format_ranges(sorted(vpids))} are" if len(vpids) > 1 else f"rank {vpids[0]} is"
        how = "press Ctrl-C again" if self._first == signal.SIGINT else f"run `kill {os.getpid()}` on {self._node.host}"
        if self._node.mode != LAUNCHED:
            how = f"run `scancel {os.environ.get('SLURM_JOB_ID')}.{os.environ.get('SLURM_STEP_ID')}`"
        self._node.console.say(
            f"pyrte: {who} still running after {signal_name(self._first)}. To end the job now, {how}.\n"
        )
