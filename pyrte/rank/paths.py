"""Setting up a rank's links to other nodes, and what happens when one fails."""

from __future__ import annotations

import os

from pyrte import _engine as engine
from pyrte.jobmap import FABRIC

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from pyrte._ofi import Endpoint
    from pyrte.rank.runtime import Runtime

FABRIC_PATIENCE = 3.0  # for a first send, where TCP can take over


def _host_of(peer: engine.Peer) -> str:
    return str(peer.job.record.node_of(peer.name & 0xFFFFFFFF)["hostname"])


class Paths:
    def __init__(self, rank: Runtime) -> None:
        self._rank = rank
        self.dialling: set[int] = set()
        self.failures: dict[int, list[tuple[str, str, str]]] = {}  # peer -> (transport, interface, why)
        self.endpoint: Endpoint | None = None
        self._no_fabric: str | None = None

    def open_fabric(self) -> None:
        """Leave the endpoint's address with the daemon, or the reason why there is none."""
        rank, token = self._rank, os.urandom(16)
        try:
            from pyrte._ofi import Endpoint

            self.endpoint = Endpoint(rank.options.interfaces or ())
            engine.use_fabric(self.endpoint.capsule(), self.endpoint.domain_name, token)
        except ImportError:
            self._no_fabric = "pyrte was built without libfabric's headers"
        except OSError as error:
            self._no_fabric = str(error)
        entry = self._no_fabric if self.endpoint is None else (self.endpoint.address, token)
        rank.call("put", rank.map.jobid, rank.vpid, FABRIC, entry)

    def close(self) -> None:
        if self.endpoint is not None:
            self.endpoint.close()

    def why_not_fabric(self, job: engine.Job) -> str | None:
        if "ofi" not in self._rank.options.transports:
            return None
        return (
            "ofi failed: " + self._no_fabric
            if self._no_fabric
            else None
            if job.related
            else "ofi does not reach another job"
        )

    def dial(self, peer: engine.Peer, link: engine.Link) -> None:
        """The engine needs a link made."""
        rank = self._rank
        if link.transport == "ofi":
            request = "get", peer.job.jobid, peer.name & 0xFFFFFFFF, FABRIC, None
            rank.call_later(request, lambda entry: self._aim(peer, link, entry))
        elif "tcp" in rank.options.transports:
            self.dialling.add(peer.name)
            engine.expect_sockets()
            rank.send("dial", peer.name)
        else:
            reasons = [f"{kind} failed: {why}" for kind, _, why in self.failures.get(peer.name, ())]
            why = "".join(f"; {reason}" for reason in (*reasons, self.why_not_fabric(peer.job)) if reason)
            allowed = ",".join(rank.options.transports)
            text = f"has no path to {peer} on {_host_of(peer)}: none of --transports {allowed} reaches there{why}"
            if rank.finished:  # the peer may have closed its endpoint because the job is over, which the daemon knows
                rank.send("link_broke", peer.name, text)
            else:
                rank.fail(1, text)

    def _aim(self, peer: engine.Peer, link: engine.Link, entry: Any) -> None:
        options = self._rank.options
        try:
            if self.endpoint is None or isinstance(entry, str):
                raise OSError(f"at the peer: {entry}")
            patience = FABRIC_PATIENCE if "tcp" in options.transports else options.node_timeout
            engine.aim_fabric(peer, self.endpoint.insert(entry[0]), entry[1], patience)
        except OSError as error:
            self.link_broke(peer, link, str(error))

    def dialled(self, name: int, error: str | None, passed_over: list[tuple[str, str]]) -> None:
        self.dialling.discard(name)
        for interface, reason in passed_over:
            self.failures.setdefault(name, []).append(("tcp", interface, reason))
        job = engine.find_job(name >> 32)
        if error is not None and job is not None:
            peer = engine.open_link(name)
            if peer.gone or (peer.link is not None and peer.link.connected):  # it has dialled too, and got through
                return
            if job.related:
                self._rank.send("link_broke", name, f"has no path to {peer}: {error}")
            else:
                engine.end_job(job, f"is out of reach ({error})", True)

    def link_broke(self, peer: engine.Peer, link: engine.Link, reason: str) -> None:
        if peer.gone:
            return
        if link.transport == "ofi" and not link.connected:
            self.failures.setdefault(peer.name, []).append(("ofi", link.interface, reason))
            engine.fall_back_to_tcp(peer)
        else:
            text = f"lost its connection to {peer} on {_host_of(peer)} over {link.interface}: {reason}"
            self._rank.send("link_broke", peer.name, text)

    def forget(self, jobid: int) -> None:
        self.dialling = {name for name in self.dialling if name >> 32 != jobid}
        self.failures = {name: failures for name, failures in self.failures.items() if name >> 32 != jobid}
