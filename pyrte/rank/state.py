"""What a rank knows of itself and its job. The parts of the runtime share this."""

from __future__ import annotations

import os

from pyrte import _engine as engine
from pyrte._cpuset import CpuSet

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from pyrte.jobmap import JobMap, NodeRecord
    from pyrte.options import Options
    from pyrte.rank.joining import Admission
    from pyrte.wire.records import GroupOffer


class RankState:
    def __init__(self, options: Options, job_map: JobMap, vpid: int) -> None:
        self.options = options
        self.map = job_map
        self.vpid = vpid
        self.name = job_map.jobid << 32 | vpid
        self.job = engine.Job(job_map.jobid, job_map, True)
        self.admission: Admission | None = None  # None while this is a world of one that has no daemon
        self.pid, self.cpus = os.getpid(), CpuSet(os.sched_getaffinity(0))
        self.appnum, self.universe = 0, len(self.cpus)
        self.parent: GroupOffer | None = None
        self.no_shared_memory: str | None = None  # why
        self.ended_jobs: list[engine.Job] = []  # kept only for the connection map
        self.finished = False  # this rank has begun to finalize
        self.ended = False  # the whole job has finished
        self.failed = False
        self.forked = False  # this process is a rank's child, made by fork
        self._communicators: dict[int, int] = {}  # jobid of another job -> how many include it

    @property
    def alone(self) -> bool:
        return self.map.size == 1 and self.parent is None

    @property
    def node(self) -> NodeRecord:
        return self.map.node_of(self.vpid)

    # Two jobs are connected, in MPI's sense, while the program holds a communicator that has ranks of both.

    def hold_jobs(self, jobids: Iterable[int]) -> None:
        for jobid in jobids:
            self._communicators[jobid] = self._communicators.get(jobid, 0) + 1

    def release_jobs(self, jobids: Iterable[int]) -> None:
        for jobid in jobids:
            if jobid in self._communicators:
                self._communicators[jobid] -= 1

    def is_connected_to(self, job: engine.Job) -> bool:
        return bool(self._communicators.get(job.jobid))

    def note_end_of(self, job: engine.Job) -> None:
        self.ended_jobs += [job] * self.options.wants_connections
        self._communicators.pop(job.jobid, None)
