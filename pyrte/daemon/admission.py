"""The processes that connect to their node's daemon, and which of them may be a rank."""

from __future__ import annotations

import os
import resource

from pyrte._cpuset import CpuSet
from pyrte.daemon.library_sockets import LibrarySocket
from pyrte.jobmap import to_runs
from pyrte.wire import from_rank, in_tree, terminal, to_rank, with_nursery
from pyrte.wire.channel import ServedChannel, accept, closed, pid_of_other_end
from pyrte.wire.protocol import Fds, HandlersWithSender, Malformed
from pyrte.wire.tree import EVERYONE

TYPE_CHECKING = False
if TYPE_CHECKING:
    import _socket
    from collections.abc import Callable

    from pyrte.daemon.exits import Exits
    from pyrte.daemon.node import Node
    from pyrte.daemon.nurseries import Nurseries
    from pyrte.daemon.ranks import JobTable, Rank
    from pyrte.wire.records import Greeting, NodeResources, Packet, Welcome


class Task:
    """A process that Slurm or the user started: a rank's nursery, or the rank itself."""

    def __init__(self, channel: ServedChannel, cpus: int, rank_pid: int | None) -> None:
        self.channel = channel
        self.cpus = cpus
        self.rank_pid = rank_pid  # None for a nursery


class Admission:
    def __init__(
        self, node: Node, jobs: JobTable, exits: Exits, nurseries: Nurseries, listener: _socket.socket,
        expected_tasks: list[int], serve_library: Callable[[LibrarySocket, bytes], None],
    ) -> None:  # fmt: skip
        self._node, self._jobs, self._exits, self._nurseries = node, jobs, exits, nurseries
        self._listener = listener
        self._expected_tasks = expected_tasks
        self._serve_library = serve_library
        self.tasks: dict[int, Task] = {}  # by vpid
        self._greetings: HandlersWithSender[Greeting, ServedChannel] = HandlersWithSender()
        self._greetings.on(from_rank.forked)(self._forked)
        self._greetings.on(from_rank.join)(self._join)
        self._greetings.on(from_rank.abort_for)(self._abort_for)
        self._greetings.on(from_rank.child_imported_mpi)(self._child_imported_mpi)
        self._greetings.on(from_rank.offer_library)(self._offer_library)
        self._greetings.on(with_nursery.offer_task)(self._offer_task)
        jobs.messages.on(from_rank.met_parent)(self._met_parent)
        node.loop.on_readable(listener.fileno(), self._accept)

    def absent_tasks(self) -> list[int]:
        return [vpid for vpid in self._expected_tasks if vpid not in self.tasks]

    def on_debugger(self, admit: Callable[[Rank, ServedChannel, int | None], None]) -> None:
        def stopped(channel: ServedChannel, jobid: int, vpid: int, input_inode: int | None) -> None:
            if (rank := self._rank_for(channel, jobid, vpid)) is not None:
                admit(rank, channel, input_inode)

        self._greetings.on(terminal.debugger_stopped)(stopped)

    def close(self) -> None:
        self._node.loop.forget(self._listener.fileno())
        self._listener.close()

    def _accept(self) -> None:
        node = self._node
        try:
            sock = accept(self._listener)
        except BlockingIOError:
            return
        except OSError as error:
            node.loop.forget(self._listener.fileno())
            node.fail(1, f"the daemon on {node.host} cannot take another rank: {error.strerror}; raise `ulimit -n`")
            return
        if pid_of_other_end(sock) is None:
            sock.close()
            return
        channel: ServedChannel = ServedChannel(sock, node.loop, lambda packet: self._greet(channel, packet))
        channel.read()

    def _greet(self, channel: ServedChannel, packet: Packet) -> None:
        try:
            self._greetings.dispatch(channel, packet)
        except Malformed:  # this process is no part of the job yet, so the job need not end because of it
            self._turn_away(channel, 0)

    def _turn_away(self, channel: ServedChannel, jobid: int) -> None:
        """It is a task's child, which Slurm's variables mislead; or the step's next program, which is too early."""
        first = self._jobs.first
        over = jobid or self._node.aborting or (first is not None and first.ended)
        channel.send(to_rank.try_again() if over else to_rank.already_claimed(0))
        channel.close()

    def _rank_for(self, channel: ServedChannel, jobid: int, vpid: int) -> Rank | None:
        """If there is no such rank on this node, the process is turned away."""
        job = self._jobs.by_id.get(jobid)
        if job is None or vpid not in job.ranks:
            self._turn_away(channel, jobid)
            return None
        return job.ranks[vpid]

    def _forked(self, channel: ServedChannel, jobid: int, vpid: int) -> None:
        """Hear of stacks and failures from a process that may never import MPI, or may leave that to another."""
        if (rank := self._rank_for(channel, jobid, vpid)) is None:
            return

        def handle(packet: Packet) -> None:
            if from_rank.join.matches(packet) or from_rank.offer_library.matches(packet):
                self._greet(channel, packet)
            elif rank.channel is None and not closed.matches(packet):
                self._jobs.receive(rank, packet)

        channel.handle = handle
        rank.note_fork(channel)

    def _join(self, channel: ServedChannel, jobid: int, vpid: int, pid: int, cpus: int) -> None:
        if not jobid:
            self._register(vpid, Task(channel, cpus, pid))
        elif (rank := self._rank_for(channel, jobid, vpid)) is not None:
            self.admit(rank, channel, pid)

    def admit(self, rank: Rank, channel: ServedChannel, pid: int) -> None:
        """The first process that asks is the rank."""
        if rank.channel is not None or rank.gone:
            channel.send(to_rank.already_claimed(rank.pid))
            if channel is not rank.first_channel:
                channel.close()
            return
        job = rank.job
        welcome: Welcome = {
            "map": job.map.to_wire(),
            "memory": job.segment.description,
            "cpus": rank.cpus,
            "options": vars(self._node.options),
            "appnum": rank.program,
            "universe": job.details["universe"],
            "parent": job.details["parent"],
        }
        channel.handle = lambda packet: self._jobs.receive(rank, packet)
        rank.connect(channel, pid, to_rank.welcome(welcome, Fds(job.segment.share())))
        for hook in self._jobs.on_rank_joined:
            hook(rank)

    def _met_parent(self, rank: Rank) -> None:
        rank.ready = True
        rank.job.report_progress()

    def _abort_for(self, channel: ServedChannel, jobid: int, vpid: int, status: int, what: str) -> None:
        if (rank := self._rank_for(channel, jobid, vpid)) is not None:
            self._exits.abort(rank, status, what)
            channel.close()

    def _child_imported_mpi(self, channel: ServedChannel, jobid: int, vpid: int) -> None:
        if (rank := self._rank_for(channel, jobid, vpid)) is not None:
            rank.has_child_with_mpi = True
            channel.close()

    def _offer_library(self, channel: ServedChannel, jobid: int, vpid: int, is_python: bool, fds: Fds) -> None:
        """Few Python ranks use a library, so they go without its socket where the job would not fit otherwise."""
        rank = self._rank_for(channel, jobid, vpid)
        if rank is not None and channel is not rank.first_channel:
            channel.close()
        ranks = sum(len(job.ranks) for job in self._jobs.by_id.values())
        fits = not is_python or 4 * ranks + 40 <= resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        for fd in fds:
            if rank is not None and fits:
                LibrarySocket(self._node.loop, rank, is_python, fd, self._serve_library)
            else:
                os.close(fd)

    def _offer_task(self, channel: ServedChannel, vpid: int, cpus: int) -> None:
        self._register(vpid, Task(channel, cpus, None))

    def _register(self, vpid: int, task: Task) -> None:
        """When the node's last task is here, report the node to the root."""
        node = self._node
        if vpid not in self.absent_tasks():
            self._turn_away(task.channel, 0)
            return
        self.tasks[vpid] = task
        task.channel.handle = lambda packet: self._nurseries.receive(f"the task of rank {vpid}", packet)
        if self.absent_tasks():
            return
        node.cpus = 0
        for other in self.tasks.values():
            node.cpus |= other.cpus
        os.sched_setaffinity(0, CpuSet.from_mask(node.cpus))  # rather than share one task's CPU
        resources: NodeResources = {"masks": [], "allowed": node.cpus, "tasks": to_runs(self._expected_tasks)}
        node.tree.fence(in_tree.report_nodes(EVERYONE, [(node.record, resources)]))
