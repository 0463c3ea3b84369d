"""The daemon's core: its place in the tree, the wire-up, and the end of everything."""

from __future__ import annotations

import os
import resource
import signal
import time

from pyrte import error_classes, slurm
from pyrte.daemon.diagnosis import Diagnosis
from pyrte.daemon.gateway import Gateway
from pyrte.daemon.jobs import Jobs
from pyrte.daemon.meetings import Meetings
from pyrte.daemon.modex import Modex
from pyrte.daemon.reply import Reply
from pyrte.daemon.root import Root
from pyrte.daemon.setup import ALONE, LAUNCHED, STEP
from pyrte.daemon.streams import Streams
from pyrte.errors import PyrteError
from pyrte.hardware import hwloc
from pyrte.hardware.topology import Topology
from pyrte.names import new_token
from pyrte.wire.loop import Loop
from pyrte.wire.tree import EVERYONE, ROOT, Tree, depth_of, parent_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    import socket
    from collections.abc import Callable
    from typing import Any

    from pyrte.daemon.mesh import Mesh
    from pyrte.daemon.setup import Setup

    Message = tuple[Any, ...]

EARLY_FAILURE = 3.0  # how long a job that fails before it is wired up waits for the nodes that should hear of it


class Daemon:
    """Its parts register what they handle: messages of the tree, and services that answer a Reply."""

    def __init__(self, setup: Setup, listener: socket.socket, nursery: socket.socket) -> None:
        self.setup = setup
        self.options = setup.options
        self.index = setup.index
        self.loop = Loop()
        self.tree = Tree(setup.index, len(setup.hosts), self._send, self._deliver)
        self.record = slurm.describe_node(new_token(), setup.index)
        self.host = self.record["hostname"]
        # Deeper daemons give up first, so that their report arrives before the root's own.
        self.deadline = time.monotonic() + self.options.join_timeout * (1 - 0.05 * depth_of(setup.index))
        self.wired = self.aborting = self.stopping = False
        self.status = 1
        self.at_exit: list[Callable[[], object]] = []
        self._handlers: dict[str, Callable[..., object]] = {}
        self._services: dict[str, Callable[..., object]] = {}
        self._asked: dict[int, Reply] = {}
        self._questions = 0
        self._mesh: Mesh | None = None
        self._topology: Topology | None = None
        self._quitting = False
        self.handle(
            ask=self._asked_by, answer=self._answered, abort=self._abort, quit=self.quit, signal=self._signalled
        )
        self.streams = Streams(self)
        self.jobs = Jobs(self, listener, nursery)
        self.gateway = Gateway(self)
        self.meetings = Meetings(self)
        self.modex = Modex(self)
        self.diagnosis = Diagnosis(self)
        self.root = Root(self) if setup.index == ROOT else None

    def handle(self, **handlers: Callable[..., object]) -> None:
        self._handlers.update(handlers)

    def offer(self, **services: Callable[..., object]) -> None:
        self._services.update(services)

    def _send(self, neighbour: int, packet: Message) -> None:
        if self._mesh is not None:
            self._mesh.send(neighbour, packet)

    def _deliver(self, message: Message) -> None:
        try:
            self._handlers[message[0]](*message[1:])
        except PyrteError as error:
            self.fail(1, str(error))
        except OSError as error:
            self.fail(1, f"the daemon on {self.host} cannot go on: {error}")

    def serve(self, reply: Reply, request: Message) -> None:
        try:
            self._services[request[0]](reply, *request[1:])
        except (PyrteError, OSError) as error:
            reply.fail(error_classes.ERR_OTHER, str(error))

    def ask(self, target: int, request: Message, reply: Reply) -> None:
        """Have a daemon of the tree serve a request."""
        if target == self.index:
            self.serve(reply, request)
            return
        self._questions += 1
        self._asked[self._questions] = reply
        self.tree.route(target, ("ask", self.index, self._questions, request))

    def _asked_by(self, origin: int, number: int, request: Message) -> None:
        self.serve(Reply(lambda error, value, _: self.tree.route(origin, ("answer", number, error, value))), request)

    def _answered(self, number: int, error: int, value: Any) -> None:
        self._asked.pop(number)(value, error=error)

    @property
    def topology(self) -> Topology:
        if self._topology is None:
            self._topology = Topology((self.setup.topology_query or hwloc.Query()).masks())
        return self._topology

    def run(self) -> int:
        """Serve until the job is over, and return its exit status."""
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        try:
            self._start()
        except PyrteError as error:
            self.fail(1, str(error))
        self.loop.run()
        if self._mesh is not None:
            self._mesh.close()
        for action in self.at_exit:
            action()
        return self.status

    def _start(self) -> None:
        if len(self.setup.hosts) > 1:
            from pyrte.daemon import wireup

            self._mesh = wireup.connect_daemons(self)
        self.loop.after(self.deadline - time.monotonic(), self._check_wire_up)
        if self.setup.mode != ALONE:  # a world of one takes its signals as any Python program does
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
                if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                    self.loop.on_signal(number, self._caught)
        if self.setup.mode == LAUNCHED and self.root is not None:
            self.loop.on_signal(signal.SIGTSTP, self._suspend)
        if self.setup.on_start is not None:
            self.setup.on_start(self)
        if self._mesh is not None:
            self.gateway.expose()
        if self.setup.mode == LAUNCHED:
            self.report_node({"masks": self.topology.masks, "allowed": self.jobs.cpus})

    def report_node(self, details: dict[str, Any]) -> None:
        self.tree.fence("nodes", EVERYONE, 0, [(self.record, details)])

    def _check_wire_up(self) -> None:
        if self.wired or self._quitting:
            return
        from pyrte._cpuset import format_ranges
        from pyrte.placement.hostlist import compress

        joined = self._mesh.joined if self._mesh is not None else set()
        within = f"within {self.options.join_timeout:g} s (--join-timeout)"
        advice = "Every task of the step must run pyrte."
        if self.setup.mode == STEP and self.setup.pmi_fd is None:
            advice += " If the nodes do not share ~/.pyrte, add --mpi=pmi2 to srun."
        elif self.setup.mode == LAUNCHED:
            advice = "The nodes must be able to open TCP connections to each other."
        if self.index != ROOT and parent_of(self.index) not in joined:
            parent = self.setup.hosts[parent_of(self.index)]
            self._end_here(1, f"{self.host} got no answer from {parent} {within}. {advice}")
        elif missing := [self.setup.hosts[child] for child in self.tree.children if child not in joined]:
            self.fail(1, f"{compress(missing)} did not join the job {within}. {advice}")
        elif absent := self.jobs.absent_tasks():
            self.fail(1, f"rank {format_ranges(absent)} on {self.host} did not join the job {within}. {advice}")
        elif self.root is not None:
            self.fail(1, f"the nodes did not all report {within}. {advice}")

    def _caught(self, number: int) -> None:
        # Slurm signals every process of a step by itself; the launcher passes a signal on.
        forward = self.setup.mode == LAUNCHED
        if number in (signal.SIGUSR1, signal.SIGUSR2):
            if forward and self.root is not None:
                self.tree.broadcast(("signal", number, False))
            return
        self.stopping = True
        self.tree.route(ROOT, ("interrupted", number, self.index, forward))

    def _suspend(self, _: int) -> None:
        self.tree.broadcast(("signal", signal.SIGSTOP, False))
        time.sleep(0.05)  # for the message to leave
        os.kill(os.getpid(), signal.SIGSTOP)
        self.tree.broadcast(("signal", signal.SIGCONT, False))

    def _signalled(self, number: int, stopping: bool) -> None:
        self.stopping |= stopping
        for rank in self.jobs.ranks():
            rank.signal(number, whole_group=number not in (signal.SIGUSR1, signal.SIGUSR2))

    def fail(self, status: int, text: str) -> None:
        """End the job everywhere. The first failure to reach the root is the one that is reported."""
        if self.aborting:
            return
        if self.root is None and self._mesh is None:
            self._end_here(status, text)
            return
        if self.root is None and not self.wired:
            self.loop.after(EARLY_FAILURE, lambda: self._end_here(status, text))
        self.tree.route(ROOT, ("failure", status, text))

    def _abort(self) -> None:
        if not self.aborting:
            self.aborting = True
            self.jobs.abort()

    def lose_neighbour(self, neighbour: int, reason: str) -> None:
        text = f"lost {self.setup.hosts[neighbour]}: {reason}"
        if self._quitting:
            return
        if neighbour in self.tree.children:
            self.fail(1, text + self.jobs.describe_ranks_under(neighbour))
            self.tree.give_up_on(neighbour)
        else:  # whoever is on the root's side reports; if that is nobody, its first child does
            self._end_here(1, text if self.setup.mode == STEP and self.index == 1 and not self.aborting else "")

    def _end_here(self, status: int, text: str) -> None:
        """End this daemon's subtree, which is cut off from the root."""
        if self._quitting:
            return
        if text:
            self.streams.console.say(f"pyrte: {text}\n")
        for child in self.tree.children:
            self._send(child, ("down", ("quit", status), None))
        self.quit(status)

    def quit(self, status: int) -> None:
        self.status, self.aborting, self._quitting = status, True, True
        self.deadline = min(self.deadline, time.monotonic() + EARLY_FAILURE * (self.setup.mode == STEP))
        self.jobs.dismiss(status)
        self._leave_when_written()

    def _leave_when_written(self) -> None:
        told = (
            self._mesh is None or self._mesh.joined.issuperset(self.tree.children) or time.monotonic() > self.deadline
        )
        if (told and self.streams.console.idle) or (self.root is not None and self.root.killed):
            self.loop.running = False
        else:
            self.loop.after(0.005, self._leave_when_written)
