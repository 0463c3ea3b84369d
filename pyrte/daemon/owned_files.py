"""The records in ~/.pyrte that go when their job does: published names, and the job's entry for --ps."""

from __future__ import annotations

import os
import time
lazy import json

from pyrte import home
from pyrte.errors import PyrteError
from pyrte.wire import requests
lazy from pyrte.slurm import visits

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pyrte.daemon.node import Node
    from pyrte.daemon.ranks import JobTable
    from pyrte.daemon.services import Reply
    from pyrte.jobmap import JobMap
    from pyrte.wire.records import JobRecord


class OwnedFiles:
    def __init__(self, node: Node, jobs: JobTable) -> None:
        self._contact = node.record
        self._files: dict[str, tuple[str, bytes]] = {}  # path -> (job's uid, how the record starts)
        node.services.on(requests.own_file)(self._own)
        node.services.on(requests.disown_file)(self._disown)
        jobs.on_job_ended.append(lambda job, _died: self._remove(job.map.uid))
        node.at_exit.append(self._remove)

    def list_job(self, job: JobMap, command: list[str]) -> None:
        """The entry stays until the daemon exits, because jobs that this one has spawned may outlive it."""
        record: JobRecord = {
            "uid": job.uid,
            "jobid": job.jobid,
            "size": job.size,
            "hosts": [node["hostname"] for node in job.nodes],
            "command": command,
            "started": time.time(),
            "contact": self._contact,
        }
        if "SLURM_JOB_ID" in os.environ:
            record["slurm"] = visits.this_job()
        try:
            path = f"{home.folder('jobs')}/{job.uid}.json"
            home.claim(path, json.dumps(record).encode())
        except PyrteError:  # a job must run where the home is read-only; it only goes unlisted
            return
        self._files[path] = "", b""

    def _own(self, reply: Reply[None], uid: str, path: str, beginning: bytes) -> None:
        self._files[path] = uid, beginning
        reply(None)

    def _disown(self, reply: Reply[None], path: str, beginning: bytes) -> None:
        if path in self._files and self._files[path][1] == beginning:
            del self._files[path]
        reply(None)

    def _remove(self, uid: str | None = None) -> None:
        for path, (owner, beginning) in list(self._files.items()):
            if uid in (None, owner):
                del self._files[path]
                home.remove_if_starts_with(path, beginning)
