"""The parent of ranks: it forks them from a warm interpreter, signals them, and tells the daemon how they ended.

It is a process of its own, so that ranks inherit nothing of the daemon's, least of all ZeroMQ's threads.
Under srun each task is the nursery of its one rank.
"""

from __future__ import annotations

import os
import select
import signal
import sys
import time
lazy import fcntl
lazy import termios

from pyrte._cpuset import CpuSet
from pyrte._linux import die_with_parent
from pyrte.limits import explain
from pyrte.wire import to_rank, with_nursery
from pyrte.wire.channel import closed
from pyrte.wire.protocol import Fds, Handlers
lazy from pyrte.daemon import pseudo_terminals

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Literal

    from pyrte.wire.channel import Channel
    from pyrte.wire.records import StartOrder, ToNursery

    # The job's exit status; or that the daemon refused this task for now, or for good, or has died.
    Outcome = int | Literal["retry", "claimed", "died"]

JOB_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
SAME_SIGNAL_WITHIN = 2.0  # seconds, for copies of one signal that take different ways


class Nursery:
    def __init__(self, channel: Channel, prepare: Callable[[StartOrder], None]) -> None:
        """`prepare` runs before each fork."""
        self._channel = channel
        self._prepare = prepare
        self._children: dict[int, tuple[int, int]] = {}  # pid -> (jobid, vpid)
        self._groups: list[int] = []
        self._caught: dict[int, float] = {}  # signal -> when
        self._order: StartOrder | None = None  # in a new child
        self.outcome: Outcome | None = None
        self._messages: Handlers[ToNursery] = Handlers()
        self._messages.on(with_nursery.start_rank)(self._fork)
        self._messages.on(with_nursery.signal_rank)(self._signal)
        self._messages.on(to_rank.job_over)(lambda status: self._end(status))
        self._messages.on(to_rank.try_again)(lambda: self._end("retry"))
        self._messages.on(to_rank.already_claimed)(lambda pid: self._end("claimed"))
        self._messages.on(closed)(lambda: self._end("died"))

    def serve(self) -> StartOrder | None:
        """Returns None when the job is over; in a new child, returns its order."""
        signalled, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        # Slurm and terminals signal whole process groups. Only the daemon decides when this process ends.
        handlers = {number: signal.signal(number, lambda *_: None) for number in (*JOB_SIGNALS, signal.SIGCHLD)}
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        poller = select.poll()
        poller.register(signalled, select.POLLIN)
        poller.register(self._channel.socket, select.POLLIN)
        while True:
            if any(fd == signalled for fd, _ in poller.poll()):
                self._caught.update(dict.fromkeys(os.read(signalled, 4096), time.monotonic()))
                self._reap()
            for packet in self._channel.receive():
                self._messages.dispatch(packet)
                if self.outcome is not None:
                    return None
                if self._order is not None:
                    signal.set_wakeup_fd(-1)
                    for number, handler in handlers.items():
                        signal.signal(number, handler)
                    os.close(signalled)
                    os.close(wakeup)
                    signal.pthread_sigmask(signal.SIG_UNBLOCK, JOB_SIGNALS)
                    return self._order

    def _fork(self, order: StartOrder) -> None:
        name = order["jobid"], order["vpid"]
        parent = os.getpid()
        try:
            self._prepare(order)
            pipes = _open_streams(order)
            sys.stdout.flush()
            signal.pthread_sigmask(signal.SIG_BLOCK, JOB_SIGNALS)  # until the child has its own handlers
            pid = os.fork()
        except Exception as error:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, JOB_SIGNALS)
            self._channel.send(with_nursery.not_started(*name, explain(error)))
            return
        if pid == 0:
            self._channel.close()
            _become_rank(order, pipes, parent)
            self._order = order
            return
        signal.pthread_sigmask(signal.SIG_UNBLOCK, JOB_SIGNALS)
        self._children[pid] = name
        if order["own_group"]:
            self._groups.append(pid)
        for theirs, _ in pipes.values():
            os.close(theirs)
        self._channel.send(with_nursery.started(*name, list(pipes), Fds(ours for _, ours in pipes.values())))

    def _signal(self, jobid: int, vpid: int, number: int, whole_group: bool) -> None:
        if number in self._caught and time.monotonic() - self._caught[number] < SAME_SIGNAL_WITHIN:
            # The nursery has its own process group, and has got the signal too. So the sender signals every process
            # of the job, as Slurm does, and the rank must not get a second copy.
            return
        for pid, child in self._children.items():
            if child == (jobid, vpid) and not (whole_group and pid in self._groups and _signal_group(pid, number)):
                os.kill(pid, number)

    def _reap(self) -> None:
        while self._children and (ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)):
            pid = ended.si_pid
            if pid in self._groups:
                _signal_group(pid, signal.SIGTERM)  # not SIGKILL yet: multiprocessing's tracker must tidy /dev/shm
            code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            # Forget groups that are empty: their ids may be reused by processes that must not get our signals.
            self._groups = [group for group in self._groups if group in self._children or _signal_group(group, 0)]
            if pid in self._groups and not _signal_group(pid, 0):
                self._groups.remove(pid)
            if pid in self._children:
                self._channel.send(with_nursery.exited(*self._children.pop(pid), code))

    def _end(self, outcome: Outcome) -> None:
        self.outcome = outcome
        for pid in self._children:
            os.kill(pid, signal.SIGKILL)
        for group in self._groups:
            _signal_group(group, signal.SIGTERM)
        for pid in self._children:
            os.waitpid(pid, 0)
        deadline = time.monotonic() + 0.3
        while time.monotonic() < deadline and any(_signal_group(group, 0) for group in self._groups):
            time.sleep(0.005)
        for group in self._groups:
            _signal_group(group, signal.SIGKILL)


def _signal_group(group: int, number: int) -> bool:
    try:
        os.killpg(group, number)
    except OSError:
        return False
    return True


def _open_streams(order: StartOrder) -> dict[int, tuple[int, int]]:
    """By standard stream: the rank's end, and the daemon's. Where 1 and 2 share a terminal, 2 is left out."""
    pipes, streams = {}, order["pipes"]
    if (terminal := order["terminal"]) is not None:
        try:
            master, slave = pseudo_terminals.open_pair(terminal["size"])
        except OSError:  # the node has none left, and pipes lose only the colours
            order["terminal"] = None
        else:
            pipes[terminal["streams"][0]] = slave, master
            streams = [stream for stream in streams if stream not in terminal["streams"]]
    for stream in streams:
        reader, writer = os.pipe()
        pipes[stream] = (writer, reader) if stream else (reader, writer)
    return pipes


def _become_rank(order: StartOrder, pipes: dict[int, tuple[int, int]], parent: int) -> None:
    die_with_parent(signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)
    for stream, (ours, theirs) in pipes.items():
        os.dup2(ours, stream)
        os.close(ours)
        os.close(theirs)
    if (terminal := order["terminal"]) is not None:
        os.dup2(terminal["streams"][0], terminal["streams"][-1])
        os.environ.update(terminal["environment"])
    if not order["reads_stdin"]:
        null = os.open(os.devnull, os.O_RDONLY)
        os.dup2(null, 0)
        os.close(null)
    if order["own_group"]:
        os.setpgid(0, 0)
        if os.isatty(0):
            _leave_terminal()
    try:
        os.sched_setaffinity(0, CpuSet.from_mask(order["cpus"]))
    except OSError:  # none of those CPUs exists, as when HWLOC_SYNTHETIC describes another machine
        pass


def _leave_terminal() -> None:
    """Outside the foreground group, only a process whose controlling terminal it is not may read it."""
    try:
        fcntl.ioctl(0, termios.TIOCNOTTY)
    except OSError:
        pass
