"""Setting up a rank's links to other nodes, and what happens when one fails."""

from __future__ import annotations

from pyrte import _engine as engine
from pyrte.rank.fabric import Fabric
from pyrte.wire import from_rank, to_rank

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from pyrte.rank.daemon_link import DaemonLink
    from pyrte.rank.state import RankState


def _host_of(peer: engine.Process) -> str:
    return str(peer.job.record.node_of(peer.name & 0xFFFFFFFF)["hostname"])


class Paths:
    def __init__(self, rank: RankState, daemon: DaemonLink, fail: Callable[[int, str], None]) -> None:
        self._rank, self._daemon, self._fail = rank, daemon, fail
        self.dialling: set[int] = set()
        self.failures: dict[int, list[tuple[str, str, str]]] = {}  # peer -> (transport, interface, why)
        self.fabric = Fabric(rank, daemon)
        daemon.messages.on(to_rank.connected)(
            lambda name, interface, tls, fds: engine.adopt_socket(name, fds[0], interface, tls)
        )
        daemon.messages.on(to_rank.dialled)(self._dialled)

    def open(self) -> None:
        self.fabric.meet(self._rank.job)

    def close(self) -> None:
        self.fabric.close()

    def dial(self, peer: engine.Process, link: engine.Link) -> None:
        """The engine needs a link made."""
        rank = self._rank
        if link.transport == "ofi":
            self.fabric.dial(peer, lambda reason: self.link_broke(peer, link, reason))
        elif "tcp" in rank.options.transports:
            self.dialling.add(peer.name)
            engine.expect_sockets()
            self._daemon.send(from_rank.dial(peer.name))
        else:
            reasons = [f"{kind} failed: {why}" for kind, _, why in self.failures.get(peer.name, ())]
            why = "".join(f"; {reason}" for reason in (*reasons, self.fabric.failure) if reason)
            allowed = ",".join(rank.options.transports)
            text = f"has no path to {peer} on {_host_of(peer)}: none of --transports {allowed} reaches there{why}"
            if rank.finished:  # the peer may have closed its endpoint because the job is over, which the daemon knows
                self._daemon.send(from_rank.link_broke(peer.name, text))
            else:
                self._fail(1, text)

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
        if link.transport == "ofi" and link is peer.link and not link.connected:
            self.failures.setdefault(peer.name, []).append(("ofi", link.interface, reason))
            self.fabric.report(f"cannot reach {peer} on {_host_of(peer)} over {link.interface}: {reason}")
            engine.fall_back(peer)
        else:
            text = f"lost its connection to {peer} on {_host_of(peer)} over {link.interface}: {reason}"
            self._daemon.send(from_rank.link_broke(peer.name, text))

    def forget(self, jobid: int) -> None:
        self.dialling = {name for name in self.dialling if name >> 32 != jobid}
        self.failures = {name: failures for name, failures in self.failures.items() if name >> 32 != jobid}
