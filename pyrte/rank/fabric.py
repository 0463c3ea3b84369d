"""Whether a rank uses libfabric, and how it finds its peers there."""

from __future__ import annotations

import _thread
import os

from pyrte import _engine as engine
from pyrte.wire import requests
lazy from pyrte.hardware import fabrics

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from pyrte import _ofi
    from pyrte.rank.daemon_link import DaemonLink
    from pyrte.rank.state import RankState
    from pyrte.wire.records import OfiAddress

FIRST_SEND_SHARE = 0.1  # of --node-timeout, where TCP can take over


def may_use_fabric(rank: RankState, job: engine.Job) -> bool:
    """With the ranks of `job`, which is the rank's own or one that it has met."""
    if job is not rank.job and rank.map.needs_tls_with(job.record):
        return False
    return "ofi" in rank.options.transports or "verbs" in rank.options.transports


def _ignore(_outcome: object) -> None:
    pass


class Fabric:
    def __init__(self, rank: RankState, daemon: DaemonLink) -> None:
        self._rank, self._daemon = rank, daemon
        self._lock = _thread.allocate_lock()
        self._endpoint: _ofi.Endpoint | None = None
        self._tried = self._published = self._reported = False
        self.failure: str | None = None  # why there is no endpoint, if there should be one

    def meet(self, job: engine.Job) -> None:
        """Call once it is known which of the job's ranks share memory with this one."""
        wanted = may_use_fabric(self._rank, job) and not self._is_within_shared_memory(job)
        with self._lock:
            if wanted and not self._tried:
                self._tried = True
                self._publish(self._open(job))
            elif job is not self._rank.job and not self._published:  # it may have other options, and ask all the same
                self._publish("it does not use ofi")
        if wanted and self._endpoint is not None:
            engine.try_fabric_with(job)

    def _is_within_shared_memory(self, job: engine.Job) -> bool:
        rank = self._rank
        others = (vpid for vpid in range(job.record.size) if job is not rank.job or vpid != rank.vpid)
        return all("sm" in rank.options.transports and job.shares_memory_with(vpid) for vpid in others)

    def _publish(self, address: OfiAddress | str) -> None:
        self._published = True
        request = requests.put_ofi_address(self._rank.map.jobid, self._rank.vpid, address)
        self._daemon.call_later(request, _ignore, _ignore)

    def _open(self, job: engine.Job) -> OfiAddress | str:
        rank, token = self._rank, os.urandom(16)
        any_provider = "ofi" in rank.options.transports
        if not (any_provider or fabrics.devices()):
            return "it has no RDMA device"
        peers = rank.map.size + (0 if job is rank.job else job.record.size)
        try:
            endpoint = fabrics.open_endpoint(any_provider, rank.options.interfaces, rank.cpus.mask, rank.vpid, peers)
        except OSError as error:
            self.failure = f"ofi failed: {error}"
            self.report(f"cannot use its fabric: {error}")
            return str(error)
        if endpoint is None:
            return "--interfaces leaves out its RDMA devices"
        self._endpoint = endpoint
        engine.use_fabric(endpoint.capsule(), endpoint.domain_name, token)
        os.register_at_fork(before=endpoint.pause, after_in_parent=self._resume)
        return endpoint.address, token

    def _resume(self) -> None:
        if self._endpoint is not None and not self._rank.forked:
            self._endpoint.resume()

    def close(self) -> None:
        if self._endpoint is not None:
            self._endpoint.close()

    def card_for(self, job: engine.Job) -> str | None:
        return self._endpoint.domain_name if self._endpoint is not None and may_use_fabric(self._rank, job) else None

    def report(self, what: str) -> None:
        """Tell the user why TCP takes over."""
        rank = self._rank
        if "tcp" in rank.options.transports and not (self._reported or rank.finished):
            self._reported = True
            who = f"rank {rank.vpid} on {rank.node['hostname']}"
            text = f"{who} {what}. It goes on over TCP; --transports ^ofi does so at once"
            self._daemon.call_later(requests.report_fabric(text), _ignore, _ignore)

    def dial(self, peer: engine.Process, failed: Callable[[str], object]) -> None:
        options, vpid = self._rank.options, peer.name & 0xFFFFFFFF

        def aim(address: OfiAddress | str) -> None:
            """A string says why the peer has no address."""
            try:
                if self._endpoint is None or isinstance(address, str):
                    raise OSError(f"at the peer: {address}")
                patience = options.node_timeout * (FIRST_SEND_SHARE if "tcp" in options.transports else 1)
                engine.aim_fabric(peer, self._endpoint.insert(address[0]), address[1], patience)
            except OSError as error:
                failed(str(error))

        request = requests.get_ofi_address(peer.job.jobid, vpid)
        if peer.job.related:
            self._daemon.call_later(request, aim, aim)
        else:
            self._daemon.call_later(requests.relay(peer.job.record.node_of(vpid), request), aim, aim)  # type: ignore[arg-type]
