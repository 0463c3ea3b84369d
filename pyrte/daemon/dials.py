"""The TCP connections that a daemon makes and takes for its ranks, a few at a time."""

from __future__ import annotations

import os
import socket
from collections import deque

from pyrte.wire.dial import Race, hand_over

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from pyrte.daemon.node import Daemon
    from pyrte.daemon.ranks import Rank
    from pyrte.jobmap import JobMap
    from pyrte.wire.dial import Unreachable
    from pyrte.wire.stream import Stream

MOST_AT_ONCE = 32
MOST_ATTEMPTS = 8
KEPT_FOR_CALLERS = 6  # descriptors: two daemons that spent all of theirs on dialling could not answer each other
RETRY_DELAY = 0.02


class Dials:
    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon
        self._queue: deque[tuple[Rank, int, int]] = deque()  # who asks, for whom, and which attempt this is
        self._running = 0
        self._due = False

    def dial(self, rank: Rank, name: int, attempt: int = 1) -> None:
        self._queue.append((rank, name, attempt))
        self._resume_after(0)

    def _resume_after(self, seconds: float) -> None:
        if not self._due:
            self._due = True
            self._daemon.loop.after(seconds, self._resume)

    def _resume(self) -> None:
        self._due = False
        while self._queue and self._running < MOST_AT_ONCE:
            if self._daemon.jobs.spare_descriptors() <= KEPT_FOR_CALLERS:  # ranks that compute have not taken theirs
                self._resume_after(RETRY_DELAY)
                return
            rank, name, attempt = self._queue.popleft()
            if (job := self._daemon.meetings.map_of(name >> 32)) is not None and not rank.exited:
                self._start(rank, job, name, attempt)

    def _start(self, rank: Rank, job: JobMap, name: int, attempt: int) -> None:
        daemon, own_name = self._daemon, rank.job.map.jobid << 32 | rank.vpid
        node = job.node_of(name & 0xFFFFFFFF)
        if node["id"] == daemon.record["id"]:
            ends = _loopback_pair()
            rank.send(("socket", name, "lo"), [ends[0]])
            self._hand_to(job.uid, name, own_name, "lo", ends[1])
            rank.send(("dialled", name, None, []))
            return

        def won(stream: Stream, interface: str, signed: Callable[[object], bytes]) -> None:
            stream.failed = lambda error: rank.send(("dialled", name, f"cannot reach {node['hostname']}: {error}", []))
            request = signed(("data", job.uid, name, own_name))
            hand_over(stream, request, lambda fd: rank.send(("socket", name, interface), [fd]))

        def over(error: Unreachable | None, passed_over: list[tuple[str, str]]) -> None:
            self._running -= 1
            self._resume_after(0)
            if error is not None and error.transient and attempt < MOST_ATTEMPTS:
                daemon.loop.after(RETRY_DELAY * 2**attempt, lambda: self.dial(rank, name, attempt + 1))
            else:
                rank.send(("dialled", name, error and str(error), passed_over))

        self._running += 1
        key = daemon.gateway.family_key if job.family == rank.job.map.family else None
        Race(daemon.gateway.dialer, node, key, True, won, over, patient=True)

    def accept(self, stream: Stream, uid: str, name: int, sender: int) -> None:
        address = stream.socket.getsockname()[0].removeprefix("::ffff:")
        interface = next((own[0] for own in self._daemon.record["addresses"] if own[1] == address), "lo")
        self._hand_to(uid, name, sender, interface, stream.detach())

    def _hand_to(self, uid: str, name: int, sender: int, interface: str, fd: int) -> None:
        job = self._daemon.jobs.by_id.get(name >> 32)
        rank = job.ranks.get(name & 0xFFFFFFFF) if job is not None and job.map.uid == uid else None
        if rank is None or rank.gone:
            os.close(fd)
        else:
            rank.send(("socket", sender, interface), [fd])

    def link_broke(self, rank: Rank, name: int, text: str) -> None:
        daemon = self._daemon
        job = daemon.jobs.by_id.get(name >> 32)
        if daemon.meetings.has_left(name) or daemon.meetings.map_of(name >> 32) is None:
            return
        if job is None:
            rank.send(("job_ended", name >> 32, f"is out of reach ({text})", True))
        elif not (job.ended or rank.job.ended):
            daemon.fail(1, f"{rank} {text}")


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
