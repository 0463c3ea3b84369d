"""The daemon's end of its nurseries: it has them start ranks, and hears what becomes of those."""

from __future__ import annotations

import signal

from pyrte.daemon.setup import LAUNCHED
from pyrte.wire import with_nursery
from pyrte.wire.channel import ServedChannel, closed
from pyrte.wire.protocol import HandlersWithSender, Malformed
from pyrte.wire.tree import ROOT

TYPE_CHECKING = False
if TYPE_CHECKING:
    import _socket

    from pyrte.daemon.exits import Exits
    from pyrte.daemon.node import Node
    from pyrte.daemon.ranks import JobTable, Rank
    from pyrte.daemon.streams import Streams
    from pyrte.wire.protocol import Fds
    from pyrte.wire.records import FromNursery, Packet, StartOrder


class Nurseries:
    """The daemon has one of its own. Under srun, each task is one too."""

    def __init__(
        self, node: Node, jobs: JobTable, exits: Exits, streams: Streams, own: _socket.socket, socket_name: str
    ) -> None:
        self._node, self._jobs, self._exits, self._streams, self._socket_name = node, jobs, exits, streams, socket_name
        self.own = ServedChannel(own, node.loop, lambda packet: self.receive("the parent of the ranks", packet))
        self._messages: HandlersWithSender[FromNursery, str] = HandlersWithSender()
        self._messages.on(with_nursery.started)(self._started)
        self._messages.on(with_nursery.not_started)(self._not_started)
        self._messages.on(with_nursery.exited)(self._exited)
        self._messages.on(closed)(self._closed)

    def start(self, rank: Rank, nursery: ServedChannel) -> None:
        node, job = self._node, rank.job
        launched = node.mode == LAUNCHED
        reads_stdin = rank.vpid == node.options.stdin and not job.spawned
        piped = (launched or node.options.edits_output) and node.options.output_dir is None
        rank.nursery = nursery
        order: StartOrder = {
            "socket": self._socket_name,
            "jobid": job.map.jobid,
            "vpid": rank.vpid,
            "label": rank.label,
            "size": job.map.size,
            "local": list(job.ranks),
            "cpus": rank.cpus,
            "oversubscribed": job.segment.description["oversubscribed"],
            "program": job.details["programs"][rank.program] if job.details["programs"] else None,
            "pipes": [0] * (launched and reads_stdin and node.index != ROOT) + [1, 2] * piped,
            "terminal": self._streams.terminal_for(rank) if launched and piped else None,
            "reads_stdin": reads_stdin,
            "own_group": launched,  # Slurm tracks and signals a task by its process group
        }
        nursery.send(with_nursery.start_rank(order))

    def receive(self, who: str, packet: Packet) -> None:
        """`who` names the nursery in a report."""
        try:
            self._messages.dispatch(who, packet)
        except Malformed as error:
            self._node.fail(1, f"the daemon on {self._node.host}, reading from {who}, {error}")

    def _started(self, _who: str, jobid: int, vpid: int, streams: list[int], fds: Fds) -> None:
        for stream, fd in zip(streams, fds, strict=True):
            self._streams.connect(self._jobs.by_id[jobid].ranks[vpid], stream, fd)

    def _not_started(self, _who: str, jobid: int, vpid: int, reason: str) -> None:
        self._exits.not_started(self._jobs.by_id[jobid].ranks[vpid], reason)

    def _exited(self, _who: str, jobid: int, vpid: int, code: int) -> None:
        self._exits.exited(self._jobs.by_id[jobid].ranks[vpid], code)

    def _closed(self, who: str) -> None:
        self._node.fail(1, f"{who} on {self._node.host} was killed")
        for rank in self._jobs.ranks():
            if rank.nursery is not None and not rank.nursery.open:  # the kernel kills a rank with its nursery
                self._exits.exited(rank, -signal.SIGKILL)
