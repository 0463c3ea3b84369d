"""Being the launcher of the ranks' MPI libraries. This part is loaded when the first of them speaks."""

from __future__ import annotations

import os

from pyrte import error_classes
from pyrte._cpuset import format_ranges
from pyrte.daemon.engine_choice import EngineChoice
from pyrte.daemon.library_jobs import LibraryJob
from pyrte.daemon.pmi1 import Pmi1
from pyrte.daemon.service_names import ServiceNames
from pyrte.wire import in_tree, requests
lazy from pyrte.daemon.pmix.host import PmixHost

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pyrte.daemon.exits import Exits
    from pyrte.daemon.library_sockets import LibrarySocket
    from pyrte.daemon.node import Node
    from pyrte.daemon.ranks import JobTable, LocalJob
    from pyrte.daemon.services import Reply

NEWS = b"pyrte "  # from ext/library_watch.pyx
PMIX_REQUEST = b"pmix\0"  # from ext/open_mpi_hook.pyx


class Libraries:
    def __init__(self, node: Node, jobs: JobTable, exits: Exits) -> None:
        self._node, self._jobs, self._exits = node, jobs, exits
        self._shared: dict[int, LibraryJob] = {}  # all by jobid
        self._pmi1: dict[int, Pmi1] = {}
        self._pmix: dict[int, PmixHost] = {}
        self._early_readers: dict[int, list[tuple[Reply[bytes], int, int]]] = {}  # of data, before there is a server
        node.messages.on(in_tree.library_started)(self._started_elsewhere)
        node.messages.on(in_tree.library_awaits)(self._give_notice)
        node.messages.on(in_tree.library_finalizing)(self._finalizing_elsewhere)
        node.messages.on(in_tree.library_deserted)(self._deserted)
        node.messages.on(in_tree.library_fence_entered)(self._fence_entered)
        node.messages.on(in_tree.library_fence_complete)(self._fence_complete)
        node.services.on(requests.get_pmix_data)(self._get_pmix_data)
        jobs.on_rank_finished.append(lambda rank: self._of(rank.job).check_absence(rank))
        jobs.on_rank_leaving.append(lambda rank, status: self._of(rank.job).leaves(rank, status))
        jobs.on_rank_joined.append(lambda rank: self._of(rank.job).hear(rank, b"returned"))  # it is running Python
        jobs.on_rank_gone.append(lambda rank: self._of(rank.job).check_desertion(rank))
        jobs.on_job_forgotten.append(self._forget)
        node.at_exit.append(self._stop_servers)
        ServiceNames(node)
        EngineChoice(node, jobs)

    def _of(self, job: LocalJob) -> LibraryJob:
        if job.map.jobid not in self._shared:
            self._shared[job.map.jobid] = LibraryJob(self._node, self._jobs, self._exits, job)
        return self._shared[job.map.jobid]

    def serve(self, client: LibrarySocket, line: bytes) -> None:
        rank, job = client.rank, client.rank.job
        if self._jobs.by_id.get(job.map.jobid) is not job:  # a process that the rank has left behind
            return
        if not self._of(job).is_speaker(client):
            client.ignore()
            self._of(job).fail(rank, 1, "started an MPI library in two processes at once, and only one can be the rank")
        elif line.startswith(NEWS):
            self._of(job).hear(rank, line.removeprefix(NEWS))
        elif line.startswith(PMIX_REQUEST):
            self._start_open_mpi(client, [os.fsdecode(field) for field in line.split(b"\0")[1:-1]])
        else:
            if job.map.jobid not in self._pmi1:
                self._pmi1[job.map.jobid] = Pmi1(self._node, self._of(job))
            self._pmi1[job.map.jobid].serve(client, line)

    def _start_open_mpi(self, client: LibrarySocket, paths: list[str]) -> None:
        shared, jobid = self._of(client.rank.job), client.rank.job.map.jobid
        if len(paths) != 3:
            shared.fail(client.rank, 1, "has a line break in LD_LIBRARY_PATH, or in the path of its MPI library")
            return
        start = shared.start(client.rank, "PMIx (Open MPI)", client.is_python)
        if jobid not in self._pmix:
            try:
                self._pmix[jobid] = PmixHost(self._node, shared, *paths)
            except OSError as error:
                self._node.fail(1, f"cannot serve Open MPI on {self._node.host}: {error}")
                return
            shared.catch_up = self._pmix[jobid].channel.read
            for reader in self._early_readers.pop(jobid, ()):
                self._pmix[jobid].fetch_data(*reader)
        self._pmix[jobid].add_client(client.rank, start, lambda entries: client.send(b"\0".join(entries) + b"\0\0"))

    def _get_pmix_data(self, reply: Reply[bytes], jobid: int, start: int, vpid: int) -> None:
        job = self._jobs.by_id.get(jobid)
        if job is None:
            reply.fail(error_classes.ERR_NAME, "its job has ended")
        elif vpid not in job.ranks:
            self._node.services.ask(job.map.node_of(vpid)["daemon"], requests.get_pmix_data(jobid, start, vpid), reply)
        elif jobid in self._pmix:
            self._pmix[jobid].fetch_data(reply, start, vpid)
        else:
            self._early_readers.setdefault(jobid, []).append((reply, start, vpid))

    def _started_elsewhere(self, jobid: int, start: int, protocol: str, who: str) -> None:
        if jobid in self._jobs.by_id:
            self._of(self._jobs.by_id[jobid]).started_elsewhere(start, protocol, who)

    def _finalizing_elsewhere(self, jobid: int, start: int) -> None:
        if jobid in self._jobs.by_id:
            self._of(self._jobs.by_id[jobid]).finalizing_elsewhere(start)

    def _deserted(self, jobid: int, start: int, who: str) -> None:
        if jobid in self._shared:
            self._shared[jobid].deserted(start, who)

    def _give_notice(self, jobid: int, start: int, who: str, vpids: list[int]) -> None:
        """They may only be slow, so the job goes on."""
        if vpids and not self._node.aborting:
            awaited = f"rank{'s' * (len(vpids) > 1)} {format_ranges(sorted(vpids))}"
            self._node.console.say(f"pyrte: {who} has started an MPI library, and waits for {awaited} to do so too\n")

    def _fence_entered(self, jobid: int, number: int, parts: list[bytes]) -> None:
        self._node.tree.broadcast(in_tree.library_fence_complete(jobid, number, parts))

    def _fence_complete(self, jobid: int, number: int, parts: list[bytes]) -> None:
        if jobid in self._shared:
            self._shared[jobid].fence_complete(number, parts)

    def _forget(self, job: LocalJob) -> None:
        for table in (self._shared, self._pmi1, self._early_readers):
            table.pop(job.map.jobid, None)
        if job.map.jobid in self._pmix:
            self._pmix.pop(job.map.jobid).stop()

    def _stop_servers(self) -> None:
        for host in self._pmix.values():
            host.stop()
