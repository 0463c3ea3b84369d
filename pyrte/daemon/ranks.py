"""What a daemon knows of its jobs, and of their ranks on this node."""

from __future__ import annotations

import os
import resource
import signal

from pyrte._cpuset import format_ranges
from pyrte.daemon.services import reply_over_wire
from pyrte.jobmap import from_runs
from pyrte.wire import from_rank, in_tree, to_rank, with_nursery
from pyrte.wire.channel import STACK_SIGNAL, fault_text, pid_of_other_end
from pyrte.wire.protocol import Fds, HandlersWithSender, Malformed

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from pyrte.daemon.node import Node
    from pyrte.daemon.output import Pipe
    from pyrte.daemon.segment import JobSegment
    from pyrte.daemon.services import Reply
    from pyrte.jobmap import JobMap
    from pyrte.wire.channel import ServedChannel
    from pyrte.wire.records import Departure, FromRank, JobDetails, Packet, RankLabel, Request, ToRank

LONGEST_TEXT = 1 << 20
KEPT_DESCRIPTORS = 8  # for the daemon's own needs


class LocalJob:
    """A job as one daemon knows it, whether or not it has ranks here."""

    def __init__(self, node: Node, job_map: JobMap, details: JobDetails, spawned: bool, segment: JobSegment) -> None:
        self._node = node
        self.map = job_map
        self.details = details
        self.spawned = spawned
        self.segment = segment
        self.ranks: dict[int, Rank] = {}
        self.ended = self.cancelled = False
        self.departures: dict[int, Departure] = {}  # by vpid
        self.closing: set[int] = set()  # ranks that have exited, but whose last bytes are still on their way
        self.spawn_errors: list[str] = []
        self._member = any(record["daemon"] == node.index for record in job_map.nodes)
        self._told_ready, self._told_finished, self._told_exited = not spawned, False, False

    def report_progress(self) -> None:
        """Tell the root of each stage that all ranks here have reached."""
        if not self._member:
            return
        tree, jobid, ranks, errors = self._node.tree, self.map.jobid, self.ranks.values(), self.spawn_errors
        if not self._told_ready and (errors or all(rank.ready for rank in ranks)):
            self._told_ready = True
            tree.fence(in_tree.spawn_ready(jobid, errors[:1]))
        if not (self._told_finished or self._node.aborting or errors) and all(rank.finished for rank in ranks):
            self._told_finished = True
            tree.fence(in_tree.ranks_finished(jobid))
        if not self._told_exited and all(rank.exited and not rank.pipes for rank in ranks):
            self._told_exited = True
            tree.fence(in_tree.ranks_exited(jobid))


class Rank:
    """A rank's state, and the ways to reach its process: by a message or by a signal."""

    def __init__(self, node: Node, job: LocalJob, vpid: int, program: int, cpus: int) -> None:
        self._node = node
        self.job = job
        self.vpid = vpid
        self.name = job.map.jobid << 32 | vpid
        self.program = program
        self.cpus = cpus
        self.pid = 0  # as the rank sees it
        self._local_pid = 0  # as the daemon sees it; 0 if it is in another pid namespace
        self.channel: ServedChannel | None = None
        self.first_channel: ServedChannel | None = None  # of the process that the nursery forked, until it joins
        self.nursery: ServedChannel | None = None
        self.pipes: list[Pipe] = []
        self.text = bytearray()  # from faulthandler
        self.ready = False  # a spawned rank has met its parent
        self.finished = self.failed = self.exited = False
        self.gone = False  # it no longer answers; its process may still be there
        self.returned = False  # its program has ended in an orderly way, without finishing MPI
        self.awaits_job_end = False  # its interpreter is gone, and its process stays until the channel closes
        self.has_child_with_mpi = False  # which had to be a world of one, because the rank was reserved
        self.met_jobs: set[str] = set()  # the uids of the other jobs whose news it gets
        self.kept_sockets: list[int] = []
        self.library_readers: list[Callable[[], None]] = []  # one for each of its processes that may start a library
        self.library_stage = 0  # grows at its MPI library's MPI_Init and MPI_Finalize, alike in all ranks
        self.library_wait = ""  # names that call, while the rank may be in it and has no other thread
        self._calls: dict[int, Reply[object]] = {}
        self._unsent: list[ToRank] = []

    @property
    def label(self) -> str:
        return f"{self.job.map.jobid:08x}.{self.vpid}" if self.job.spawned else str(self.vpid)

    @property
    def job_and_vpid(self) -> RankLabel:
        return f"{self.job.map.jobid:08x}" if self.job.spawned else "", self.vpid

    def __str__(self) -> str:
        of_job = f" of spawned job {self.job.map.jobid:08x}" if self.job.spawned else ""
        return f"rank {self.vpid}{of_job} on {self._node.host}"

    # Messages

    def note_fork(self, channel: ServedChannel) -> None:
        self.first_channel = channel
        self._local_pid = pid_of_other_end(channel.socket) or 0

    def connect(self, channel: ServedChannel, pid: int, welcome: ToRank) -> None:
        self.channel, self.pid = channel, pid
        self._local_pid = (pid_of_other_end(channel.socket) or 0) if channel.open else 0
        for packet in (welcome, *self._unsent):
            channel.send(packet)
        self._unsent.clear()

    def send(self, packet: ToRank) -> None:
        """A rank that has not joined yet gets the message when it does."""
        if self.channel is not None:
            self.channel.send(packet)
        elif not self.gone:
            self._unsent.append(packet)

    def discard_unsent(self) -> None:
        for packet in self._unsent:
            for fd in packet[-1] if isinstance(packet[-1], Fds) else ():
                os.close(fd)
        self._unsent.clear()

    def serve(self, number: int, request: Request) -> None:
        def answer(error: int, value: object, fds: Sequence[int]) -> None:
            self._calls.pop(number, None)
            self.send(to_rank.reply(number, error, value, Fds(fds)))

        self._calls[number] = reply_over_wire(answer)
        self._node.services.serve(request, self._calls[number])

    def withdraw(self, number: int) -> None:
        if number in self._calls:
            self._calls.pop(number).withdraw()

    def withdraw_all(self) -> None:
        for number in list(self._calls):
            self.withdraw(number)

    def add_text(self, text: bytes) -> None:
        if len(self.text) < LONGEST_TEXT:
            self.text += text

    def release_if_job_ended(self) -> None:
        if self.awaits_job_end and self.job.ended and self.channel is not None:
            self.channel.close()

    # Signals

    def signal(self, number: int, whole_group: bool = False) -> None:
        if self.exited:
            return
        if self.nursery is not None:
            self.nursery.send(with_nursery.signal_rank(self.job.map.jobid, self.vpid, int(number), whole_group))
        else:
            self._signal_directly(number)

    @property
    def _is_connected(self) -> bool:
        channel = self.channel or self.first_channel
        return channel is not None and channel.open

    def _signal_directly(self, number: int) -> None:
        if self._local_pid and self._is_connected:
            try:
                os.kill(self._local_pid, number)
            except ProcessLookupError:
                pass

    def dump_stack(self) -> None:
        """Only a connected process has the handler. That may be the child of a wrapper, not of the nursery."""
        if self._local_pid:
            self._signal_directly(STACK_SIGNAL)
        elif self._is_connected:
            self.signal(STACK_SIGNAL)

    def kill(self) -> None:
        if self.nursery is None and not self.exited:
            # Slurm kills the daemon with the node's last task, perhaps before its report is written. So a rank that is
            # itself the task counts as dead now, and is really killed when the daemon exits.
            self.exited = self.gone = True
            self._node.at_exit.append(self._kill_task)
            self.job.report_progress()
        self.signal(signal.SIGKILL)

    def _kill_task(self) -> None:
        if not self.failed:  # a rank that has failed exits by itself, with its own status
            self._signal_directly(signal.SIGKILL)


class JobTable:
    """The jobs that run now. A part handles their ranks' messages with `messages`, and follows them by the hooks."""

    def __init__(self, node: Node, load_more: Callable[[], object]) -> None:
        self._node = node
        self.by_id: dict[int, LocalJob] = {}
        self.first: LocalJob | None = None  # the others are spawned
        self.messages: HandlersWithSender[FromRank, Rank] = HandlersWithSender(load_more)
        self.on_job_added: list[Callable[[LocalJob], object]] = []  # before it has ranks
        self.on_rank_joined: list[Callable[[Rank], object]] = []
        self.on_rank_finished: list[Callable[[Rank], object]] = []
        self.on_rank_leaving: list[Callable[[Rank, int], object]] = []  # in an orderly way, with that status
        self.on_rank_gone: list[Callable[[Rank], object]] = []
        self.on_library_wait: list[Callable[[], object]] = []
        self.on_departures: list[Callable[[LocalJob, list[Departure]], object]] = []  # of ranks on any node
        self.on_job_ended: list[Callable[[LocalJob, bool], object]] = []  # the flag says whether it died
        self.on_job_forgotten: list[Callable[[LocalJob], object]] = []
        self.messages.on(from_rank.call)(Rank.serve)
        self.messages.on(from_rank.withdraw)(Rank.withdraw)
        self.messages.on(fault_text)(Rank.add_text)

    def receive(self, rank: Rank, packet: Packet) -> None:
        try:
            self.messages.dispatch(rank, packet)
        except Malformed as error:
            self._node.fail(1, f"the daemon of {rank} {error}")

    def ranks(self) -> list[Rank]:
        """Those on this node that have not exited."""
        return [rank for job in self.by_id.values() for rank in job.ranks.values() if not rank.exited]

    def running(self, uid: str) -> LocalJob | None:
        return next((job for job in self.by_id.values() if job.map.uid == uid and not job.ended), None)

    def spare_descriptors(self) -> int:
        """How many may go to connections, with enough left for the ranks that have yet to join."""
        try:
            os.close(lowest_free := os.dup(0))
        except OSError:
            return 0
        awaited = sum(rank.channel is None and rank.first_channel is None for rank in self.ranks())
        return resource.getrlimit(resource.RLIMIT_NOFILE)[0] - lowest_free - awaited - KEPT_DESCRIPTORS

    def describe_ranks_under(self, index: int) -> str:
        nodes = zip(self.first.map.nodes, self.first.map.ranks, strict=True) if self.first else ()
        vpids = next((from_runs(runs) for node, runs in nodes if node["daemon"] == index), [])
        return f"; it ran rank {format_ranges(vpids)}" if vpids else ""
