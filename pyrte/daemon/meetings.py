"""Introducing a rank to another job, and carrying its requests to that job's daemons."""

from __future__ import annotations

from pyrte import error_classes
from pyrte.daemon.segment import JobSegment
from pyrte.daemon.services import Reply
from pyrte.jobmap import JobMap
from pyrte.wire import requests

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from pyrte.daemon.job_news import NewsOfJobs
    from pyrte.daemon.node import Node
    from pyrte.daemon.ranks import JobTable
    from pyrte.jobmap import Contact, JobWire
    from pyrte.wire.dial import Dialer, Unreachable
    from pyrte.wire.protocol import T
    from pyrte.wire.records import Call, Departure, Request, SharedMemory


class Meetings:
    def __init__(self, node: Node, jobs: JobTable, dialer: Dialer, news: NewsOfJobs) -> None:
        self._record, self._jobs, self._dialer, self._news = node.record, jobs, dialer, news
        node.services.on(requests.meet)(self._meet)
        node.services.on(requests.shared_memory)(self._shared_memory)
        node.services.on(requests.is_alive)(lambda reply, uid: reply(jobs.running(uid) is not None))
        node.services.on(requests.relay)(self._relay)

    def _shared_memory(self, reply: Reply[SharedMemory], uid: str) -> None:
        job = self._jobs.running(uid)
        if job is None:
            reply.fail(error_classes.ERR_PROC_ABORTED, "the other job has ended")
        else:
            reply(job.segment.description, job.segment.share())

    def _relay(self, reply: Reply[object], contact: Contact, request: Request) -> None:
        self._call(reply, contact, request)  # type: ignore[arg-type]  # only the rank knows the reply's type

    def _call(self, reply: Reply[T], contact: Contact, request: Call[T]) -> None:
        def failed(error: Unreachable) -> None:
            reply.fail(error_classes.ERR_PROC_ABORTED if error.gone else error_classes.ERR_OTHER, str(error))

        reply.on_withdrawal = self._dialer.call(contact, request, reply, reply.fail, failed).cancel

    def _meet(self, reply: Reply[tuple[SharedMemory, list[Departure]]], jobid: int, vpid: int, other: JobWire) -> None:
        rank, job = self._jobs.by_id[jobid].ranks[vpid], JobMap(*other)
        known = self._news.map_of(job.jobid)
        if known is not None and known.uid != job.uid:
            reply.fail(error_classes.ERR_OTHER, job.describe_clash())
            return
        rank.met_jobs.add(job.uid)

        def answer(memory: SharedMemory, fds: Sequence[int]) -> None:
            reply((memory, list(self._news.departures_of(job.jobid).values())), fds)

        met = Reply(answer, reply.fail)
        if job.family == rank.job.map.family:
            self._shared_memory(met, job.uid)
            return
        here = next((record for record in job.nodes if record["node"] == self._record["node"]), None)
        if known is None:
            self._news.watch(job, here or job.nodes[self._record["daemon"] % len(job.nodes)])
        if here is None:
            met(JobSegment().description)
        else:
            self._call(met, here, requests.shared_memory(job.uid))
