"""The daemon's end of its PMIx servers: one for each job whose ranks on this node have started Open MPI."""

from __future__ import annotations

import _socket
import itertools
import os
import signal
import sys

from pyrte import _linux, error_classes
from pyrte._cpuset import CpuSet, format_ranges
from pyrte.daemon.nursery import JOB_SIGNALS
from pyrte.daemon.services import Reply
from pyrte.errors import PyrteError
from pyrte.version import PACKAGE
from pyrte.wire import with_pmix
from pyrte.wire.channel import ServedChannel, closed
from pyrte.wire.protocol import Handlers

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from pyrte.daemon.library_jobs import LibraryJob
    from pyrte.daemon.node import Node
    from pyrte.daemon.ranks import Rank
    from pyrte.wire.records import FromPmix, PmixJob, Request

CODE = "import sys; sys.path.insert(0, sys.argv[1]); from pyrte.daemon.pmix.server import main; main()"
GUARD = _linux.__file__.replace("/_linux.", "/_accept_guard.")


class PmixHost:
    def __init__(self, node: Node, shared: LibraryJob, libpmix: str, libmpi: str, library_path: str) -> None:
        """The paths are those of the first rank that asks. `libpmix` is empty if Open MPI loads it by a plugin."""
        self._node, self._shared, self._job = node, shared, shared.job
        self._clients: dict[int, Callable[[list[bytes]], None]] = {}  # by vpid
        self._fetches: dict[int, Reply[bytes]] = {}
        self._numbers = itertools.count(1)
        messages: Handlers[FromPmix] = Handlers()
        messages.on(with_pmix.client_added)(self._client_added)
        messages.on(with_pmix.data_fetched)(self._data_fetched)
        messages.on(with_pmix.server_fence)(self._fence)
        messages.on(with_pmix.server_call)(self._call)
        messages.on(with_pmix.client_finalized)(lambda vpid: shared.finalized(self._job.ranks[vpid]))
        messages.on(with_pmix.client_failed)(
            lambda vpid, status, what: shared.fail(self._job.ranks[vpid], status, what)
        )
        messages.on(with_pmix.server_failed)(self._failed)
        messages.on(closed)(lambda: self._failed("its PMIx server has died"))
        ours, theirs = _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
        self._pid = self._spawn(theirs.fileno(), library_path)
        theirs.close()
        self.channel = ServedChannel(ours, node.loop, messages.dispatch)
        beside = [f"{os.path.dirname(libmpi)}/libpmix.so.2"]
        libraries = [libpmix] * bool(libpmix) + beside + ["libpmix.so.2"]
        self.channel.send(with_pmix.start_server(self._describe(), libraries))

    def _spawn(self, channel: int, library_path: str) -> int:
        programs = self._job.details["programs"]
        environment = {**os.environ, **(programs[0]["environment"] if programs else {})}
        guard = os.open(GUARD, os.O_RDONLY)
        try:
            # By a descriptor, since LD_PRELOAD has no way to quote a path.
            environment["LD_PRELOAD"] = f"{environment.get('LD_PRELOAD', '')}:/proc/self/fd/3".lstrip(":")
            environment["LD_LIBRARY_PATH"] = library_path
            # The other stores are files that ranks in containers may not see, and that differ between versions.
            environment.setdefault("PMIX_MCA_gds", "hash")
            return os.posix_spawn(
                sys.executable,
                [sys.executable, "-S", "-c", CODE, os.path.dirname(PACKAGE)],
                environment,
                file_actions=[(os.POSIX_SPAWN_DUP2, *pair) for pair in ((channel, 0), (2, 1), (guard, 3))],
                setsigmask=(*JOB_SIGNALS, signal.SIGTSTP, signal.SIGTTOU),  # it ends with its daemon
            )
        finally:
            os.close(guard)

    def _describe(self) -> PmixJob:
        job = self._job
        hosts = [record["hostname"] for record in job.map.nodes]
        if len(set(hosts)) < len(hosts):  # PMIx knows a node by its name, and each daemon needs to be one
            hosts = [f"node{index}-{host}" for index, host in enumerate(hosts)]
        return {
            "jobid": job.map.jobid,
            "name": f"pyrte-{job.map.uid}",
            "size": job.map.size,
            "universe": job.details["universe"],
            "programs": len(job.details["programs"]) or 1,
            "hosts": hosts,
            "ranks": job.map.ranks,
            "node": job.map.index_of(next(iter(job.ranks))),
            "local": {vpid: self._place_of(rank) for vpid, rank in job.ranks.items()},
            "oversubscribed": job.segment.description["oversubscribed"],
        }

    def _place_of(self, rank: Rank) -> tuple[int, str, str]:
        cpus = CpuSet.from_mask(rank.cpus)
        try:
            locality = self._node.topology.locality_string(cpus)
        except PyrteError, OSError:  # Open MPI then knows only that the ranks share the node
            locality = ""
        return rank.program, format_ranges(list(cpus)), locality

    def add_client(self, rank: Rank, start: int, then: Callable[[list[bytes]], None]) -> None:
        self._clients[rank.vpid] = then
        self.channel.send(with_pmix.add_client(start, rank.vpid))

    def _client_added(self, vpid: int, variables: list[bytes]) -> None:
        uid = self._job.map.uid
        for_open_mpi_4 = [
            "OMPI_MCA_ess=pmi",
            "OMPI_MCA_schizo=ompi",  # its other components would declare a world of one, or look for Slurm's PMI
            "OMPI_MCA_orte_bound_at_launch=1",
            f"OMPI_MCA_orte_precondition_transports={uid[:16]}-{uid[16:]}",  # Omni-Path's key for the job
            *["OMPI_MCA_mpi_oversubscribe=1"] * self._job.segment.description["oversubscribed"],
        ]
        self._clients.pop(vpid)(variables + [entry.encode() for entry in for_open_mpi_4])

    def fetch_data(self, reply: Reply[bytes], start: int, vpid: int) -> None:
        number = next(self._numbers)
        self._fetches[number] = reply
        self.channel.send(with_pmix.fetch_data(number, start, vpid))

    def _data_fetched(self, number: int, data: bytes | None) -> None:
        if data is None:
            self._fetches.pop(number).fail(error_classes.ERR_NAME, "libpmix has no such data")
        else:
            self._fetches.pop(number)(data)

    def _fence(self, number: int, data: bytes) -> None:
        self._shared.fence(data, lambda parts: self.channel.send(with_pmix.outcome(number, True, b"".join(parts))))

    def _call(self, number: int, request: Request) -> None:
        reply: Reply[object] = Reply(
            lambda value, _fds: self.channel.send(with_pmix.outcome(number, True, value)),
            lambda _error, text: self.channel.send(with_pmix.outcome(number, False, text)),
        )
        self._node.services.serve(request, reply)

    def _failed(self, reason: str) -> None:
        self._node.fail(1, f"cannot serve Open MPI on {self._node.host}: {reason}")

    def stop(self) -> None:
        if self._pid:
            self.channel.close()
            os.waitpid(self._pid, 0)
            self._pid = 0
