"""Carrying out the root's orders for a job on this node: to start it, to end it, and to forget it."""

from __future__ import annotations

import resource

from pyrte.daemon.ranks import LocalJob, Rank
from pyrte.daemon.segment import JobSegment, find_domains, is_oversubscribed
from pyrte.errors import PyrteError
from pyrte.hardware.topology import Topology
from pyrte.jobmap import JobMap
from pyrte.placement.binding import bind_tasks
from pyrte.placement.policy import Policy
from pyrte.wire import in_tree, to_rank
lazy from pyrte.placement.picture import describe_place, draw_node

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pyrte.daemon.admission import Admission, Task
    from pyrte.daemon.node import Node
    from pyrte.daemon.nurseries import Nurseries
    from pyrte.daemon.ranks import JobTable
    from pyrte.jobmap import JobWire, Placed
    from pyrte.wire.records import Departure, JobDetails

TIME_FOR_ATEXIT = 0.5  # seconds that the failing rank gets for its atexit handlers


class JobControl:
    def __init__(self, node: Node, jobs: JobTable, admission: Admission, nurseries: Nurseries) -> None:
        self._node, self._jobs, self._admission, self._nurseries = node, jobs, admission, nurseries
        node.messages.on(in_tree.start_job)(self._start)
        node.messages.on(in_tree.cancel_job)(self._cancel)
        node.messages.on(in_tree.departures)(self._departures)
        node.messages.on(in_tree.rank_closing)(self._rank_closing)
        node.messages.on(in_tree.end_job)(lambda jobid: self._end(jobs.by_id[jobid], died=False))
        node.messages.on(in_tree.forget_job)(self._forget)
        node.messages.on(in_tree.abort)(self._abort)

    def _start(self, job: JobWire, details: JobDetails, placed: dict[int, list[Placed]]) -> None:
        node, jobs, job_map = self._node, self._jobs, JobMap(*job)
        node.wired = True
        node.tree.add_group(job_map.jobid, [record["daemon"] for record in job_map.nodes])
        own = next((record for record in job_map.nodes if record["daemon"] == node.index), None)
        local = jobs.by_id[job_map.jobid] = LocalJob(node, job_map, details, jobs.first is not None, JobSegment())
        jobs.first = jobs.first or local
        tasks = {} if local.spawned else self._admission.tasks
        for hook in jobs.on_job_added:
            hook(local)
        if own is None:
            return
        try:
            if node.aborting:
                return
            if own["boards"] > 1:
                Topology(node.topology.masks, own["boards"])  # raises if the boards do not divide the packages
            self._populate(local, self._bind(tasks) if tasks else placed.get(node.index, []))
        finally:
            local.report_progress()
        for vpid, rank in local.ranks.items():
            task = tasks.get(vpid)
            if task is not None and task.rank_pid is not None:
                self._admission.admit(rank, task.channel, task.rank_pid)
            else:
                self._nurseries.start(rank, self._nurseries.own if task is None else task.channel)
        if node.options.report_bindings:
            ranks = [(vpid, rank.cpus) for vpid, rank in local.ranks.items()]
            picture = draw_node(node.host, describe_place(own["switch"], own["cu"]), node.topology, ranks)
            node.tree.fence(in_tree.bindings(job_map.jobid, [(node.index, picture)]))

    def _bind(self, tasks: dict[int, Task]) -> list[Placed]:
        node, vpids = self._node, sorted(tasks)
        masks = [tasks[vpid].cpus for vpid in vpids]
        policy = Policy(node.options)
        if policy.given or len(set(masks)) < len(masks):
            masks = bind_tasks(node.topology, masks, policy, node.host)
        return [(vpid, 0, mask) for vpid, mask in zip(vpids, masks, strict=True)]

    def _populate(self, job: LocalJob, placed: list[Placed]) -> None:
        node = self._node
        needed = 3 * (len(placed) + len(self._jobs.ranks())) + 40  # a socket and two pipes each, and the daemon's own
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        if needed > limit:
            text = f"{len(placed)} ranks on {node.host} need {needed} open files, but `ulimit -n` allows {limit}"
            if not job.spawned:
                raise PyrteError(text)
            job.spawn_errors.append(text)
            return
        job.ranks = {vpid: Rank(node, job, vpid, program, cpus or node.cpus) for vpid, program, cpus in placed}
        job.segment.create(
            job.map.jobid,
            list(job.ranks),
            is_oversubscribed([rank.cpus for rank in self._jobs.ranks()], node.cpus),
            find_domains([rank.cpus for rank in job.ranks.values()], lambda: node.topology),
        )

    def _cancel(self, jobid: int) -> None:
        if (job := self._jobs.by_id.get(jobid)) is not None:
            job.cancelled = True
            for rank in job.ranks.values():
                rank.kill()

    def _departures(self, news: list[tuple[int, Departure]]) -> None:
        for job in self._jobs.by_id.values():
            if own := [departure for jobid, departure in news if jobid == job.map.jobid]:
                job.departures.update((departure[0], departure) for departure in own)
                for rank in job.ranks.values():
                    rank.send(to_rank.ranks_departed(job.map.jobid, own))
                for hook in self._jobs.on_departures:
                    hook(job, own)

    def _rank_closing(self, jobid: int, vpid: int) -> None:
        if jobid in self._jobs.by_id:
            self._jobs.by_id[jobid].closing.add(vpid)

    def _end(self, job: LocalJob, died: bool) -> None:
        job.ended = True
        for rank in job.ranks.values():
            rank.send(to_rank.all_finished())
            rank.release_if_job_ended()
        job.segment.close()
        for hook in self._jobs.on_job_ended:
            hook(job, died)

    def _forget(self, jobid: int) -> None:
        job = self._jobs.by_id.pop(jobid)
        if not job.ended:
            self._end(job, died=True)
        self._node.tree.drop_group(jobid)
        for hook in self._jobs.on_job_forgotten:
            hook(job)

    def _abort(self) -> None:
        if self._node.aborting:
            return
        self._node.aborting = True
        # Ranks that wait can still say which connections they had.
        delay = 0.3 if self._node.options.wants_connections else 0
        for rank in self._jobs.ranks():
            rank.send(to_rank.report_connections())
            self._node.loop.after(TIME_FOR_ATEXIT if rank.failed else delay, rank.kill)

    def dismiss(self, status: int) -> None:
        """The daemon is about to exit, and so must every process that it has on this node."""
        self._admission.close()
        for rank in self._jobs.ranks():
            rank.kill()
        for task in self._admission.tasks.values():
            task.channel.send(to_rank.job_over(status))
        self._nurseries.own.send(to_rank.job_over(status))
