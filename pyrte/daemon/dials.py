"""The TCP connections that a daemon makes and takes for its ranks, a few at a time."""

from __future__ import annotations

import os
import socket
from collections import deque

from pyrte.wire import from_rank, requests, to_rank
from pyrte.wire.dial import Race, Unreachable
from pyrte.wire.handshake import wants_tls
from pyrte.wire.protocol import Fds

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pyrte.daemon.job_news import NewsOfJobs
    from pyrte.daemon.node import Node
    from pyrte.daemon.ranks import JobTable, Rank
    from pyrte.jobmap import JobMap
    from pyrte.wire.dial import Dialer, Signer
    from pyrte.wire.protocol import HandlersWithSender
    from pyrte.wire.records import ToGateway, ToRank
    from pyrte.wire.stream import Stream

MOST_AT_ONCE = 32
MOST_ATTEMPTS = 8
KEPT_FOR_CALLERS = 6  # descriptors: two daemons that spent all of theirs on dialling could not answer each other
RETRY_DELAY = 0.02
BROKEN_LINK_DELAY = 1.0  # a link usually breaks because its peer has died, and that report says more


class Dials:
    def __init__(
        self, node: Node, jobs: JobTable, dialer: Dialer, news: NewsOfJobs,
        purposes: HandlersWithSender[ToGateway, Stream],
    ) -> None:  # fmt: skip
        self._node, self._jobs, self._dialer, self._news = node, jobs, dialer, news
        self._queue: deque[tuple[Rank, int, int]] = deque()  # who asks, for whom, and which attempt this is
        self._running = 0
        self._due = False
        jobs.messages.on(from_rank.dial)(self._dial)
        jobs.messages.on(from_rank.link_broke)(self._link_broke)
        purposes.on(requests.open_link)(self._accept)

    def _dial(self, rank: Rank, name: int, attempt: int = 1) -> None:
        self._queue.append((rank, name, attempt))
        self._resume_after(0)

    def _resume_after(self, seconds: float) -> None:
        if not self._due:
            self._due = True
            self._node.loop.after(seconds, self._resume)

    def _resume(self) -> None:
        self._due = False
        while self._queue and self._running < MOST_AT_ONCE:
            # A socket stays open here until its rank takes it, which a rank that computes does not.
            if self._jobs.spare_descriptors() <= KEPT_FOR_CALLERS:
                self._resume_after(RETRY_DELAY)
                return
            rank, name, attempt = self._queue.popleft()
            if (job := self._news.map_of(name >> 32)) is not None and not rank.exited:
                self._start(rank, job, name, attempt)

    def _start(self, rank: Rank, job: JobMap, name: int, attempt: int) -> None:
        target = job.node_of(name & 0xFFFFFFFF)
        if target["id"] == self._node.record["id"]:
            (near, far), key = _loopback_pair(), _new_key(wants_tls(self._dialer.encrypt, same_host=True))
            rank.send(_connected(name, "lo", key, True, near))
            self._hand_to(job.uid, name, rank.name, "lo", key, far)
            rank.send(to_rank.dialled(name, None, []))
            return
        pending = 1  # the race, and each of its winners that has yet to get through TLS
        failure: Unreachable | None = None
        passed_over: list[tuple[str, str]] = []

        def won(stream: Stream, interface: str, signed: Signer, encrypted: bool) -> None:
            nonlocal pending
            pending += 1
            key = _new_key(encrypted)

            def hand_over(_: None) -> None:
                stream.socket.setsockopt(
                    socket.SOL_SOCKET, socket.SO_KEEPALIVE, 0
                )  # an idle link may ride out a glitch
                rank.send(_connected(name, interface, key, True, stream.detach()))
                over(None, [])

            stream.failed = lambda error: over(Unreachable(f"cannot reach {target['hostname']}: {error}"), [])
            stream.keep_alive(self._dialer.timeout)
            stream.run(signed(requests.open_link(job.uid, name, rank.name, key)), hand_over)

        def over(error: Unreachable | None, failed_paths: list[tuple[str, str]]) -> None:
            nonlocal pending, failure
            pending, failure = pending - 1, failure or error
            passed_over.extend(failed_paths)
            if pending:
                return
            self._running -= 1
            self._resume_after(0)
            if failure is not None and failure.transient and attempt < MOST_ATTEMPTS:
                self._node.loop.after(RETRY_DELAY * 2**attempt, lambda: self._dial(rank, name, attempt + 1))
            else:
                rank.send(to_rank.dialled(name, None if failure is None else str(failure), passed_over))

        self._running += 1
        secret = rank.job.details["secret"] if job.family == rank.job.map.family else None
        Race(self._dialer, target, secret, True, won, over, patient=True)

    def _accept(self, stream: Stream, uid: str, name: int, sender: int, key: bytes | None) -> None:
        address = stream.socket.getsockname()[0].removeprefix("::ffff:")
        interface = next((own[0] for own in self._node.record["addresses"] if own[1] == address), "lo")
        self._hand_to(uid, name, sender, interface, key, stream.detach())

    def _hand_to(self, uid: str, name: int, sender: int, interface: str, key: bytes | None, fd: int) -> None:
        job = self._jobs.by_id.get(name >> 32)
        rank = job.ranks.get(name & 0xFFFFFFFF) if job is not None and job.map.uid == uid else None
        if rank is None or rank.gone:
            os.close(fd)
        else:
            rank.send(_connected(sender, interface, key, False, fd))

    def _link_broke(self, rank: Rank, name: int, text: str) -> None:
        self._node.loop.after(BROKEN_LINK_DELAY, lambda: self._report_broken_link(rank, name, text))

    def _report_broken_link(self, rank: Rank, name: int, text: str) -> None:
        job = self._jobs.by_id.get(name >> 32)
        if self._news.has_exited(name) or self._news.map_of(name >> 32) is None:
            return
        if job is None:
            rank.send(to_rank.other_job_ended(name >> 32, f"is out of reach ({text})", died=True))
        elif not (job.ended or rank.job.ended):
            self._node.fail(1, f"{rank} {text}")


def _new_key(encrypted: bool) -> bytes | None:
    return os.urandom(32) if encrypted else None


def _connected(peer: int, interface: str, key: bytes | None, has_dialled: bool, fd: int) -> ToRank:
    return to_rank.connected(peer, interface, None if key is None else (key, has_dialled), Fds([fd]))


def _loopback_pair() -> tuple[int, int]:
    """Two ends of a TCP connection, with no port left open."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        near = socket.create_connection(listener.getsockname())
        while True:
            far, address = listener.accept()
            if address == near.getsockname():
                break
            far.close()
    near.setblocking(False)
    far.setblocking(False)
    return near.detach(), far.detach()
