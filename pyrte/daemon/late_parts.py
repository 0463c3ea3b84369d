"""The parts of a daemon that a short job on one node does without.

They are loaded by the first message that no other part handles, or once the job has run for a moment. So none of them
may rely on having seen the job's earlier events.
"""

from __future__ import annotations

from pyrte.daemon.deadlocks import WAVE_INTERVAL, Deadlocks
from pyrte.daemon.dials import Dials
from pyrte.daemon.gateway import Gateway
from pyrte.daemon.job_news import NewsOfJobs
from pyrte.daemon.meetings import Meetings
from pyrte.daemon.modex import Modex
from pyrte.daemon.owned_files import OwnedFiles
from pyrte.daemon.ports import Ports
from pyrte.daemon.stacks import Stacks
from pyrte.wire.dial import Dialer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pyrte.daemon.node import Node
    from pyrte.daemon.ranks import JobTable
    from pyrte.jobmap import JobMap


class LateParts:
    def __init__(self, node: Node, jobs: JobTable) -> None:
        self._loop, self._timeout = node.loop, node.options.timeout
        gateway = self.gateway = Gateway(node, jobs)
        dialer = Dialer(node.loop, node.options.interfaces, node.options.node_timeout, node.options.encrypt)
        self._files = OwnedFiles(node, jobs)  # before the news: a job's names must be gone when others hear of its end
        news = NewsOfJobs(node.loop, jobs, dialer, gateway.purposes)
        Meetings(node, jobs, dialer, news)
        Dials(node, jobs, dialer, news, gateway.purposes)
        Ports(node.services, jobs, gateway.expose)
        Modex(node, jobs)
        self._deadlocks = Deadlocks(node, jobs)
        self._stacks = Stacks(node, jobs)

    def oversee(self, job: JobMap, command: list[str], started: float) -> None:
        """At the root, for the first job. `started` is by the loop's clock."""
        elapsed = self._loop.now() - started
        self._files.list_job(job, command)
        self._loop.after(WAVE_INTERVAL - elapsed, self._deadlocks.next_wave)
        if self._timeout is not None:
            self._loop.after(self._timeout - elapsed, self._stacks.time_out)
