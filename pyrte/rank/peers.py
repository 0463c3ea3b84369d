"""What a rank knows of other processes, of its own job or of one that it has met."""

from __future__ import annotations

import _thread
from functools import cache, cached_property

from pyrte import _engine as engine
from pyrte import error_classes
from pyrte._cpuset import CpuSet
from pyrte.errors import MPIError
from pyrte.hardware.topology import Topology
from pyrte.jobmap import JobMap
from pyrte.locality import Locality
from pyrte.names import ProcessName
from pyrte.rank import runtime
from pyrte.wire import requests

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pyrte.jobmap import JobWire

_meeting = _thread.allocate_lock()
_node_ids: dict[str, int] = {}


def meet(wire: JobWire) -> None:
    """Get ready to talk to a job: through shared memory, to those of its ranks that are on this node."""
    rank, other = runtime.current(), JobMap(*wire)
    with _meeting:
        if (known := engine.find_job(other.jobid)) is not None:
            if known.record.uid != other.uid:
                raise MPIError(error_classes.ERR_OTHER, other.describe_clash())
            return
        if rank.map.needs_tls_with(other):
            engine.load_openssl()
        job = engine.Job(other.jobid, other, other.family == rank.map.family)
        engine.add_job(job)
        try:
            (memory, departures), fds = rank.daemon.call_with_fds(requests.meet(rank.map.jobid, rank.vpid, wire))
            rank.use_shared_memory(job, memory, fds)
            rank.paths.fabric.meet(job)
            engine.ranks_departed(job, departures)
        except BaseException:
            engine.end_job(job, "could not be reached", True)
            raise
    if len(memory["vpids"]) < other.size:
        engine.expect_sockets()


@cache
def topology() -> Topology:
    rank = runtime.current()
    masks = Topology.load().masks if rank.admission is None else rank.daemon.call(requests.topology())
    return Topology(masks, rank.node["boards"])


def own_place(level: Locality) -> tuple[str | int, ...] | None:
    """Equal for exactly those ranks that share the level with this one; None if no one object holds this rank."""
    rank = runtime.current()
    named = {Locality.CLUSTER: "cluster", Locality.CU: rank.node["cu"], Locality.SWITCH: rank.node["switch"]}.get(level)
    if named is not None:
        return ("named", named)
    if level <= Locality.NODE:
        return ("node", rank.node["node"])
    indexes, covered = topology().indexes(level, rank.cpus)
    return (rank.node["node"], indexes[0]) if covered and len(indexes) == 1 else None


def _node_id(identity: str) -> int:
    """The nodes of this job count from 0, in its order of hosts. Other jobs' follow as they are met."""
    if not _node_ids:
        for node in runtime.current().map.nodes:
            _node_ids.setdefault(node["node"], len(_node_ids))
    return _node_ids.setdefault(identity, len(_node_ids))


class Peer:
    """Where a process is. Only `pid` and `cpuset` ask its daemon; on this node, `locality` and `overlap` do too."""

    def __init__(self, job: JobMap, vpid: int) -> None:
        self._job = job
        self._node = job.node_of(vpid)
        self.name = ProcessName(job.jobid, vpid)
        self.node_id = _node_id(self._node["node"])
        self.hostname = self._node["hostname"]
        self.switch = self._node["switch"]
        self.cu = self._node["cu"]

    def __repr__(self) -> str:
        return f"<pyrte.Peer {self.name} on {self.hostname}>"

    @cached_property
    def _process(self) -> tuple[int, CpuSet]:
        rank, request = runtime.current(), requests.get_process(self._job.jobid, self.name.vpid)
        if int(self.name) == rank.name:
            return rank.pid, rank.cpus
        related = self._job.family == rank.map.family
        pid, cpus = rank.daemon.call(request) if related else rank.daemon.call_other_job(self._node, request)
        return pid, CpuSet.from_mask(cpus)

    @property
    def pid(self) -> int:
        return self._process[0]

    @property
    def cpuset(self) -> CpuSet:
        return self._process[1]

    def _between_nodes(self) -> Locality | None:
        own = runtime.current().node
        if own["node"] == self._node["node"]:
            return None
        switch = Locality.SWITCH if self.switch is not None and self.switch == own["switch"] else Locality.CLUSTER
        return (
            Locality.CLUSTER
            | switch
            | (Locality.CU if self.cu is not None and self.cu == own["cu"] else Locality.CLUSTER)
        )

    @property
    def locality(self) -> Locality:
        """The levels at which one object contains all CPUs of both processes."""
        return self._between_nodes() or topology().locality(runtime.current().cpus, self.cpuset)

    @property
    def overlap(self) -> Locality:
        """The levels at which the two processes may contend for an object."""
        return self._between_nodes() or topology().overlap(runtime.current().cpus, self.cpuset)
