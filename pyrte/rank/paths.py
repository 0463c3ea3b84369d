"""Setting up a rank's links to other nodes, and what happens when one fails."""

from __future__ import annotations

import os

from pyrte import _engine as engine
from pyrte.wire import from_rank, requests, to_rank

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from pyrte import _ofi
    from pyrte.rank.daemon_link import DaemonLink
    from pyrte.rank.state import RankState
    from pyrte.wire.records import OfiAddress

OFI_FIRST_SEND_TIMEOUT = 3.0  # where TCP can take over


def _host_of(peer: engine.Process) -> str:
    return str(peer.job.record.node_of(peer.name & 0xFFFFFFFF)["hostname"])


class Paths:
    def __init__(self, rank: RankState, daemon: DaemonLink, fail: Callable[[int, str], None]) -> None:
        self._rank, self._daemon, self._fail = rank, daemon, fail
        self.dialling: set[int] = set()
        self.failures: dict[int, list[tuple[str, str, str]]] = {}  # peer -> (transport, interface, why)
        self.ofi_endpoint: _ofi.Endpoint | None = None
        self._no_ofi: str | None = None  # why there is no endpoint
        daemon.messages.on(to_rank.connected)(
            lambda name, interface, tls, fds: engine.adopt_socket(name, fds[0], interface, tls)
        )
        daemon.messages.on(to_rank.dialled)(self._dialled)

    def open(self) -> None:
        """With ofi, leave libfabric's address with the daemon, or the reason why there is none."""
        if "ofi" not in self._rank.options.transports:
            return
        rank, token = self._rank, os.urandom(16)
        try:
            from pyrte._ofi import Endpoint

            self.ofi_endpoint = Endpoint(rank.options.interfaces or ())
            engine.use_fabric(self.ofi_endpoint.capsule(), self.ofi_endpoint.domain_name, token)
        except ImportError:
            self._no_ofi = "pyrte was built without libfabric's headers"
        except OSError as error:
            self._no_ofi = str(error)
        address = str(self._no_ofi) if self.ofi_endpoint is None else (self.ofi_endpoint.address, token)
        self._daemon.call(requests.put_ofi_address(rank.map.jobid, rank.vpid, address))

    def close(self) -> None:
        if self.ofi_endpoint is not None:
            self.ofi_endpoint.close()

    def why_not_ofi(self, job: engine.Job) -> str | None:
        if "ofi" not in self._rank.options.transports:
            return None
        return (
            "ofi failed: " + self._no_ofi if self._no_ofi else None if job.related else "ofi does not reach another job"
        )

    def dial(self, peer: engine.Process, link: engine.Link) -> None:
        """The engine needs a link made."""
        rank = self._rank
        if link.transport == "ofi":

            def connect(address: OfiAddress | str) -> None:
                self._connect_ofi(peer, link, address)

            self._daemon.call_later(requests.get_ofi_address(peer.job.jobid, peer.name & 0xFFFFFFFF), connect, connect)
        elif "tcp" in rank.options.transports:
            self.dialling.add(peer.name)
            engine.expect_sockets()
            self._daemon.send(from_rank.dial(peer.name))
        else:
            reasons = [f"{kind} failed: {why}" for kind, _, why in self.failures.get(peer.name, ())]
            why = "".join(f"; {reason}" for reason in (*reasons, self.why_not_ofi(peer.job)) if reason)
            allowed = ",".join(rank.options.transports)
            text = f"has no path to {peer} on {_host_of(peer)}: none of --transports {allowed} reaches there{why}"
            if rank.finished:  # the peer may have closed its endpoint because the job is over, which the daemon knows
                self._daemon.send(from_rank.link_broke(peer.name, text))
            else:
                self._fail(1, text)

    def _connect_ofi(self, peer: engine.Process, link: engine.Link, address: OfiAddress | str) -> None:
        """A string says why the peer has no address."""
        options = self._rank.options
        try:
            if self.ofi_endpoint is None or isinstance(address, str):
                raise OSError(f"at the peer: {address}")
            timeout = OFI_FIRST_SEND_TIMEOUT if "tcp" in options.transports else options.node_timeout
            engine.aim_fabric(peer, self.ofi_endpoint.insert(address[0]), address[1], timeout)
        except OSError as error:
            self.link_broke(peer, link, str(error))

    def _dialled(self, name: int, error: str | None, passed_over: list[tuple[str, str]]) -> None:
        self.dialling.discard(name)
        for interface, reason in passed_over:
            self.failures.setdefault(name, []).append(("tcp", interface, reason))
        job = engine.find_job(name >> 32)
        if error is not None and job is not None:
            peer = engine.open_link(name)
            if peer.gone or (peer.link is not None and peer.link.connected):  # it has dialled too, and got through
                return
            if job.related:
                self._daemon.send(from_rank.link_broke(name, f"has no path to {peer}: {error}"))
            else:
                engine.end_job(job, f"is out of reach ({error})", True)

    def link_broke(self, peer: engine.Process, link: engine.Link, reason: str) -> None:
        if peer.gone:
            return
        if link.transport == "ofi" and not link.connected:
            self.failures.setdefault(peer.name, []).append(("ofi", link.interface, reason))
            engine.fall_back(peer)
        else:
            text = f"lost its connection to {peer} on {_host_of(peer)} over {link.interface}: {reason}"
            self._daemon.send(from_rank.link_broke(peer.name, text))

    def forget(self, jobid: int) -> None:
        self.dialling = {name for name in self.dialling if name >> 32 != jobid}
        self.failures = {name: failures for name, failures in self.failures.items() if name >> 32 != jobid}
