"""The daemon as a whole: it puts its parts together, joins the tree, and runs until the job is over."""

from __future__ import annotations

import gc
import resource

from pyrte._cpuset import format_ranges
from pyrte.daemon.admission import Admission
from pyrte.daemon.exits import Exits
from pyrte.daemon.jobs import JobControl
from pyrte.daemon.node import EARLY_FAILURE, Node
from pyrte.daemon.nurseries import Nurseries
from pyrte.daemon.planner import Planner
from pyrte.daemon.ranks import JobTable
from pyrte.daemon.root import Root
from pyrte.daemon.setup import LAUNCHED, STEP
from pyrte.daemon.signals import Interruptions, Signals
from pyrte.daemon.streams import Streams
from pyrte.errors import PyrteError
from pyrte.wire import in_tree, requests, terminal
from pyrte.wire.tree import EVERYONE, ROOT, depth_of, parent_of
lazy from pyrte.daemon import wireup
lazy from pyrte.daemon.debuggers import Debuggers
lazy from pyrte.daemon.encryption import require_encryption
lazy from pyrte.daemon.late_parts import LateParts
lazy from pyrte.daemon.libraries import Libraries
lazy from pyrte.daemon.profile.collection import Collection
lazy from pyrte.placement.hostlist import compress

TYPE_CHECKING = False
if TYPE_CHECKING:
    import _socket

    from pyrte.daemon.library_sockets import LibrarySocket
    from pyrte.daemon.ranks import LocalJob
    from pyrte.daemon.setup import Setup

SHORT_JOB = 0.1  # a job that is over by then has not paid for the late parts, unless it used one


class Daemon:
    def __init__(self, setup: Setup, listener: _socket.socket, nursery: _socket.socket) -> None:
        self._setup = setup
        self._late_parts: LateParts | None = None
        self._libraries: Libraries | None = None
        self._has_warned = False
        load_more = self._load_all_parts
        node = Node(setup.mode, setup.options, setup.index, len(setup.hosts), setup.topology_query, load_more)
        jobs = JobTable(node, load_more)
        self._streams = Streams(node, jobs)
        exits = Exits(node, jobs)
        nurseries = Nurseries(node, jobs, exits, self._streams, nursery, setup.socket_name)
        self._node, self._jobs, self._exits = node, jobs, exits
        self._admission = Admission(node, jobs, exits, nurseries, listener, setup.tasks, self._serve_library)
        self._control = JobControl(node, jobs, self._admission, nurseries)
        self._signals = Signals(node, jobs, self._streams)
        self._debuggers: Debuggers | None = None
        self._admission.on_debugger(lambda *stop: self._load_debuggers().admit(*stop))
        profile = None
        if setup.options.wants_profile:
            profile = Collection(node, jobs)
        self._root = Root(node, setup.command, profile) if setup.index == ROOT else None
        if self._root is not None:
            Planner(node, self._root, setup)
            Interruptions(node, self._root)
        else:
            node.services.leave_to(ROOT, requests.spawn)
        node.services.on(requests.topology)(lambda reply: reply(node.topology.masks))
        node.messages.on(terminal.turn_wanted)(lambda *wish: self._load_debuggers().turns.wanted(*wish))
        node.messages.on(in_tree.shut_down)(self._shut_down)
        jobs.on_job_added.append(self._job_added)
        # Deeper daemons give up first, so that their report arrives before the root's own.
        self._deadline = node.loop.now() + setup.options.join_timeout * (1 - 0.05 * depth_of(setup.index))

    def _load_late_parts(self) -> LateParts:
        if self._late_parts is None:
            self._late_parts = LateParts(self._node, self._jobs)
        return self._late_parts

    def _load_debuggers(self) -> Debuggers:
        if self._debuggers is None:
            self._debuggers = Debuggers(self._node, self._streams)
        return self._debuggers

    def _load_libraries(self) -> Libraries:
        if self._libraries is None:
            self._libraries = Libraries(self._node, self._jobs, self._exits)
        return self._libraries

    def _serve_library(self, sock: LibrarySocket, said: bytes) -> None:
        self._warn_of_library()
        self._load_libraries().serve(sock, said)

    def _warn_of_library(self) -> None:
        if self._node.options.encrypts_own_links and not self._has_warned:
            self._has_warned = True
            self._node.tree.tell_root(in_tree.library_unprotected())

    def _load_all_parts(self) -> None:
        self._load_late_parts()
        self._load_libraries()

    def _job_added(self, job: LocalJob) -> None:
        node, started = self._node, self._node.loop.now()
        if node.index == ROOT and not job.spawned:
            node.loop.after(
                min(SHORT_JOB, node.options.timeout or SHORT_JOB),
                lambda: self._load_late_parts().oversee(job.map, self._setup.command, started),
            )

    def run(self) -> int:
        """Serve until the job is over, and return its exit status."""
        node = self._node
        gc.freeze()  # what the imports have made is there to stay
        gc.enable()
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        try:
            self._start()
        except PyrteError as error:
            node.fail(1, str(error))
        node.loop.run()
        if node.mesh is not None:
            node.mesh.close()
        for action in node.at_exit:
            action()
        return node.status

    def _start(self) -> None:
        node, setup = self._node, self._setup
        if len(setup.hosts) > 1:
            node.mesh = wireup.connect_daemons(node, setup, self._deadline, self._lose_neighbour)
            if node.mode == LAUNCHED:  # the user may stop the launcher in ways that give no warning
                node.mesh.may_be_suspended.add(ROOT)
        node.loop.after(self._deadline - node.loop.now(), self._check_wire_up)
        self._signals.listen()
        if node.options.encrypts_own_links:
            require_encryption(node.options)
        if node.options.engine == "library":
            self._warn_of_library()
        if setup.relay_signals is not None:
            node.at_exit.append(setup.relay_signals(node.loop, lambda number: self._signals.caught(number, "relay")))
        if node.mesh is not None:
            self._load_late_parts().gateway.expose()
        if node.mode == LAUNCHED:
            masks = node.topology.masks
            node.tree.fence(
                in_tree.report_nodes(EVERYONE, [(node.record, {"masks": masks, "allowed": node.cpus, "tasks": []})])
            )

    def _check_wire_up(self) -> None:
        node, hosts = self._node, self._setup.hosts
        if node.wired or node.quitting:
            return
        joined = node.mesh.joined if node.mesh is not None else set()
        within = f"within {node.options.join_timeout:g} s (--join-timeout)"
        advice = "Every task of the step must run pyrte."
        if node.mode == STEP and self._setup.pmi_fd is None:
            advice += " The nodes must share ~/.pyrte, unless this is the first program of an `srun --mpi=pmi2`."
        elif node.mode == LAUNCHED:
            advice = "The nodes must be able to open TCP connections to each other."
        if node.index != ROOT and parent_of(node.index) not in joined:
            node.end_subtree(1, f"{node.host} got no answer from {hosts[parent_of(node.index)]} {within}. {advice}")
        elif missing := [hosts[child] for child in node.tree.children if child not in joined]:
            node.fail(1, f"{compress(missing)} did not join the job {within}. {advice}")
        elif absent := self._admission.absent_tasks():
            node.fail(1, f"rank {format_ranges(absent)} on {node.host} did not join the job {within}. {advice}")
        elif node.index == ROOT:
            node.fail(1, f"the nodes did not all report {within}. {advice}")

    def _lose_neighbour(self, neighbour: int, reason: str) -> None:
        node, text = self._node, f"lost {self._setup.hosts[neighbour]}: {reason}"
        if node.quitting:
            return
        if neighbour in node.tree.children:
            node.fail(1, text + self._jobs.describe_ranks_under(neighbour))
            node.tree.give_up_on(neighbour)
        else:
            # The parent is lost, and the root's side of the cut reports that. Under srun nobody would report the loss
            # of the root itself, so its first child does.
            node.end_subtree(1, text if node.mode == STEP and node.index == 1 and not node.aborting else "")

    def _shut_down(self, status: int) -> None:
        node = self._node
        node.status, node.aborting, node.quitting = status, True, True
        self._deadline = min(self._deadline, node.loop.now() + EARLY_FAILURE * (node.mode == STEP))
        self._control.dismiss(status)
        self._leave_when_written()

    def _leave_when_written(self) -> None:
        node = self._node
        told = node.mesh is None or node.mesh.joined.issuperset(node.tree.children) or node.loop.now() > self._deadline
        if (told and node.console.idle) or (self._root is not None and self._root.killed):
            node.loop.running = False
        else:
            node.loop.after(0.005, self._leave_when_written)
