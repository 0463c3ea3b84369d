"""The daemon's core: its place in the tree, the wire-up, and the end of everything."""

from __future__ import annotations

import resource

from pyrte import error_classes, slurm
from pyrte.daemon.diagnosis import Diagnosis
from pyrte.daemon.dials import Dials
from pyrte.daemon.gateway import Gateway
from pyrte.daemon.jobs import Jobs
from pyrte.daemon.meetings import Meetings
from pyrte.daemon.modex import Modex
from pyrte.daemon.reply import Reply
from pyrte.daemon.root import Root
from pyrte.daemon.setup import LAUNCHED, STEP
from pyrte.daemon.signals import Signals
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
        self.deadline = self.loop.now() + self.options.join_timeout * (1 - 0.05 * depth_of(setup.index))
        self.wired = self.aborting = self.stopping = False
        self.status = 1
        self.at_exit: list[Callable[[], object]] = []
        self._handlers: dict[str, Callable[..., object]] = {}
        self._services: dict[str, Callable[..., object]] = {}
        self._asked: dict[int, Reply] = {}
        self._serving: dict[tuple[int, int], Reply] = {}  # for other daemons
        self._questions = 0
        self._mesh: Mesh | None = None
        self._topology: Topology | None = None
        self._quitting = False
        self.handle(ask=self._asked_by, unask=self._unasked, answer=self._answered, abort=self._abort, quit=self.quit)
        self.signals = Signals(self)
        self.streams = Streams(self)
        self.jobs = Jobs(self, listener, nursery)
        self.gateway = Gateway(self)
        self.meetings = Meetings(self)
        self.dials = Dials(self)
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
        number = self._questions = self._questions + 1
        self._asked[number] = reply

        def withdraw() -> None:
            del self._asked[number]
            self.tree.route(target, ("unask", self.index, number))

        reply.on_withdrawal = withdraw
        self.tree.route(target, ("ask", self.index, number, request))

    def _asked_by(self, origin: int, number: int, request: Message) -> None:
        def answer(error: int, value: Any, _fds: object) -> None:
            del self._serving[origin, number]
            self.tree.route(origin, ("answer", number, error, value))

        self._serving[origin, number] = Reply(answer)
        self.serve(self._serving[origin, number], request)

    def _unasked(self, origin: int, number: int) -> None:
        if (origin, number) in self._serving:
            self._serving.pop((origin, number)).withdraw()

    def _answered(self, number: int, error: int, value: Any) -> None:
        if number in self._asked:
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
            if self.setup.mode == LAUNCHED:  # the user may stop the launcher in ways that give no warning
                self._mesh.may_be_suspended.add(ROOT)
        self.loop.after(self.deadline - self.loop.now(), self._check_wire_up)
        self.signals.listen()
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
            advice += " The nodes must share ~/.pyrte, unless this is the first program of an `srun --mpi=pmi2`."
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

    def tell_neighbours_of_suspension(self, suspended: bool) -> None:
        if self._mesh is not None and self.index != ROOT:
            self._mesh.announce_suspension(suspended)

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
        self.deadline = min(self.deadline, self.loop.now() + EARLY_FAILURE * (self.setup.mode == STEP))
        self.jobs.dismiss(status)
        self._leave_when_written()

    def _leave_when_written(self) -> None:
        told = self._mesh is None or self._mesh.joined.issuperset(self.tree.children) or self.loop.now() > self.deadline
        if (told and self.streams.console.idle) or (self.root is not None and self.root.killed):
            self.loop.running = False
        else:
            self.loop.after(0.005, self._leave_when_written)
