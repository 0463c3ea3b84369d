"""The jobs on this node: who starts their ranks, and who may claim to be one."""

from __future__ import annotations

import os
import resource
import signal

from pyrte._cpuset import CpuSet, format_ranges
from pyrte.daemon.ranks import LocalJob
from pyrte.hardware.topology import Topology
from pyrte.jobmap import JobMap, from_runs, to_runs
from pyrte.placement.binding import bind_tasks
from pyrte.placement.policy import Policy
from pyrte.wire.channel import ServedChannel, peer_process

TYPE_CHECKING = False
if TYPE_CHECKING:
    import socket
    from typing import Any

    from pyrte.daemon.node import Daemon
    from pyrte.daemon.ranks import Departure, Rank
    from pyrte.daemon.reply import Reply
    from pyrte.placement.plan import Placed

    Message = tuple[Any, ...]

LAST_WORDS = 0.5  # seconds that the failing rank gets for its atexit handlers
KEPT_DESCRIPTORS = 8  # for the daemon's own needs


class Task:
    """A process that Slurm or the user started: a rank's nursery, or the rank itself."""

    def __init__(self, channel: ServedChannel, cpus: int, hello: Message | None) -> None:
        self.channel = channel
        self.cpus = cpus
        self.hello = hello  # only a rank that has no nursery sends one


class Jobs:
    def __init__(self, daemon: Daemon, listener: socket.socket, nursery: socket.socket) -> None:
        self._daemon = daemon
        self._listener = listener
        self.nursery = ServedChannel(nursery, daemon.loop, lambda *got: self._from_nursery(None, *got))
        self.by_id: dict[int, LocalJob] = {}
        self.first: LocalJob | None = None
        self.cpus = CpuSet(os.sched_getaffinity(0)).mask  # all that the job has on this node
        self._tasks: dict[int, Task] = {}
        daemon.loop.on_readable(listener.fileno(), self._accept)
        daemon.handle(
            job=self._add, job_ended=self._ended, job_gone=self._gone, departed=self._departed, cancel=self._cancel,
            closing=self._closing,
        )  # fmt: skip
        daemon.offer(topology=self._topology)

    def ranks(self) -> list[Rank]:
        return [rank for job in self.by_id.values() for rank in job.ranks.values() if not rank.exited]

    def spare_descriptors(self) -> int:
        """How many may go to connections, with enough left for the ranks that have yet to join."""
        try:
            os.close(lowest_free := os.dup(0))
        except OSError:
            return 0
        awaited = sum(rank.channel is None and rank.first_channel is None for rank in self.ranks())
        return resource.getrlimit(resource.RLIMIT_NOFILE)[0] - lowest_free - awaited - KEPT_DESCRIPTORS

    def absent_tasks(self) -> list[int]:
        return [vpid for vpid in self._daemon.setup.tasks if vpid not in self._tasks]

    def describe_ranks_under(self, index: int) -> str:
        nodes = zip(self.first.map.nodes, self.first.map.ranks, strict=True) if self.first else ()
        vpids = next((from_runs(runs) for node, runs in nodes if node["daemon"] == index), [])
        return f"; it ran rank {format_ranges(vpids)}" if vpids else ""

    def _topology(self, reply: Reply) -> None:
        reply(self._daemon.topology.masks)

    def _accept(self) -> None:
        try:
            sock, _ = self._listener.accept()
        except BlockingIOError:
            return
        except OSError as error:
            self._daemon.loop.forget(self._listener.fileno())
            self._daemon.fail(
                1, f"the daemon on {self._daemon.host} cannot take another rank: {error.strerror}; raise `ulimit -n`"
            )
            return
        if peer_process(sock) is None:
            sock.close()
            return
        channel: ServedChannel = ServedChannel(
            sock, self._daemon.loop, lambda message, _: self._greet(channel, message)
        )
        channel.read()

    def _greet(self, channel: ServedChannel, message: Message) -> None:
        kind, jobid, vpid, *details = message if len(message) > 2 else ("closed", 0, 0)
        job = self.by_id.get(jobid)
        rank = None if job is None else job.ranks.get(vpid)
        if rank is not None and kind == "forked":
            rank.attend(channel, message)
            return
        if rank is not None and kind == "join" and rank.join(channel, message):
            return
        if not jobid and kind in ("join", "nurse") and vpid in self.absent_tasks():
            self._register(vpid, Task(channel, details[1], message if kind == "join" else None))
            return
        if rank is not None and kind == "abort":
            rank.abort(*details)
        elif rank is not None and kind == "child_imported_mpi":
            rank.has_child_with_mpi = True
        elif rank is None:  # a child of a task; or the step's next program, for which this daemon is the wrong one
            over = jobid or self._daemon.aborting or (self.first is not None and self.first.ended)
            channel.send(("refused", "retry" if over else "claimed"))
        channel.close()

    def _register(self, vpid: int, task: Task) -> None:
        self._tasks[vpid] = task
        task.channel.handle = lambda *got: self._from_nursery(vpid, *got)
        if self.absent_tasks():
            return
        self.cpus = 0
        for other in self._tasks.values():
            self.cpus |= other.cpus
        os.sched_setaffinity(0, CpuSet.from_mask(self.cpus))  # rather than share one task's CPU
        self._daemon.report_node({"tasks": to_runs(self._daemon.setup.tasks), "cpus": self.cpus.bit_count()})

    def _from_nursery(self, task: int | None, message: Message, fds: list[int]) -> None:
        daemon = self._daemon
        if message[0] == "closed":
            who = "the parent of the ranks" if task is None else f"the task of rank {task}"
            daemon.fail(1, f"{who} on {daemon.host} was killed")
            for rank in self.ranks():
                if rank.nursery is not None and not rank.nursery.open:
                    rank.exit(-signal.SIGKILL)
            return
        kind, (jobid, vpid), detail = message
        rank = self.by_id[jobid].ranks[vpid]
        if kind == "started":
            for stream, fd in zip(detail, fds, strict=True):
                daemon.streams.connect(rank, stream, fd)
        elif kind == "unstarted":
            rank.could_not_start(detail)
        else:
            rank.exit(detail)

    def _add(self, wire: Message, details: dict[str, Any], placed: list[Placed] | None) -> None:
        daemon = self._daemon
        job_map = JobMap(*wire)
        daemon.wired = True
        daemon.gateway.admit(details["secret"])
        daemon.tree.add_group(job_map.jobid, [node["daemon"] for node in job_map.nodes])
        own = next((node for node in job_map.nodes if node["daemon"] == daemon.index), None)
        tasks = self._tasks if self.first is None else {}
        job = self.by_id[job_map.jobid] = LocalJob(daemon, job_map, details, spawned=self.first is not None)
        self.first = self.first or job
        if own is None:
            return
        try:
            if daemon.aborting:
                return
            if own["boards"] > 1:
                Topology(daemon.topology.masks, own["boards"])
            job.populate(
                self._bind(tasks) if tasks else [(vpid, app, cpus or self.cpus) for vpid, app, cpus in placed or ()]
            )
        finally:
            job.review()
        for vpid, rank in job.ranks.items():
            task = tasks.get(vpid)
            if task is not None and task.hello is not None:
                rank.join(task.channel, task.hello)
            else:
                rank.start(self.nursery if task is None else task.channel)
        if daemon.options.report_bindings:
            from pyrte.placement.picture import describe_place, draw_node

            ranks = [(vpid, rank.cpus) for vpid, rank in job.ranks.items()]
            picture = draw_node(daemon.host, describe_place(own["switch"], own["cu"]), daemon.topology, ranks)
            daemon.tree.fence("pictures", job_map.jobid, 0, [(daemon.index, picture)])

    def _bind(self, tasks: dict[int, Task]) -> list[Placed]:
        daemon, vpids = self._daemon, sorted(tasks)
        masks = [tasks[vpid].cpus for vpid in vpids]
        policy = Policy(daemon.options)
        if policy.given or len(set(masks)) < len(masks):
            masks = bind_tasks(daemon.topology, masks, policy, daemon.host)
        return [(vpid, 0, mask) for vpid, mask in zip(vpids, masks, strict=True)]

    def _departed(self, news: list[tuple[int, Departure]]) -> None:
        for job in self.by_id.values():
            if own := [departure for jobid, departure in news if jobid == job.map.jobid]:
                job.departures.update((departure[0], departure) for departure in own)
                for rank in job.ranks.values():
                    rank.send(("departed", job.map.jobid, own))
                self._daemon.meetings.announce(job.map.uid, ("departed", job.map.jobid, own))

    def _closing(self, jobid: int, vpid: int) -> None:
        if jobid in self.by_id:
            self.by_id[jobid].closing.add(vpid)

    def _ended(self, jobid: int) -> None:
        self.by_id[jobid].end()
        self._daemon.meetings.job_ended(self.by_id[jobid].map, "has finished", False)

    def _cancel(self, jobid: int) -> None:
        if jobid in self.by_id:
            self.by_id[jobid].cancel()

    def _gone(self, jobid: int) -> None:
        job = self.by_id.pop(jobid)
        if not job.ended:
            job.end()
            self._daemon.meetings.job_ended(job.map, "has died", True)
        self._daemon.tree.drop_group(jobid)
        self._daemon.modex.forget(jobid)
        self._daemon.diagnosis.review()

    def abort(self) -> None:
        # Ranks that wait can still say which connections they had.
        delay = 0.3 if self._daemon.options.wants_connections else 0
        for rank in self.ranks():
            rank.send(("report_connections",))
            self._daemon.loop.after(LAST_WORDS if rank.failed else delay, rank.kill)

    def dismiss(self, status: int) -> None:
        self._daemon.loop.forget(self._listener.fileno())
        self._listener.close()
        for rank in self.ranks():
            rank.kill()
        for task in self._tasks.values():
            task.channel.send(("quit", status))
        self.nursery.send(("quit", status))
