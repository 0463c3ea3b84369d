"""Values that ranks put. Each stays with its owner's daemon, and is fetched when someone asks."""

from __future__ import annotations

from pyrte import error_classes
from pyrte.daemon.reply import Reply
from pyrte.jobmap import PROCESS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from pyrte.daemon.node import Daemon
    from pyrte.daemon.ranks import Rank


class Modex:
    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon
        self._values: dict[int, dict[tuple[int, str | int], Any]] = {}  # jobid -> (vpid, key) -> value
        self._readers: dict[tuple[int, int], dict[str | int, dict[Reply, None]]] = {}  # by the rank that they wait for
        self._fences: dict[tuple[int, int], list[Reply]] = {}
        daemon.offer(put=self._put, get=self._get, fence=self._fence)
        daemon.handle(all_fenced=self._all_fenced, fenced=self._fenced)

    def rank_joined(self, rank: Rank) -> None:
        self._store(rank.job.map.jobid, rank.vpid, PROCESS, (rank.pid, rank.cpus))

    def rank_finished(self, rank: Rank) -> None:
        for readers in list(self._readers.pop((rank.job.map.jobid, rank.vpid), {}).values()):
            for reply in list(readers):
                reply.fail(error_classes.ERR_NAME, "it has finished")

    def forget(self, jobid: int) -> None:
        self._values.pop(jobid, None)

    def _store(self, jobid: int, vpid: int, key: str | int, value: Any) -> None:
        self._values.setdefault(jobid, {})[vpid, key] = value
        for reply in list(self._readers.get((jobid, vpid), {}).get(key, ())):
            reply(value)

    def _put(self, reply: Reply, jobid: int, vpid: int, key: str, value: bytes) -> None:
        self._store(jobid, vpid, key, value)
        reply()

    def _get(self, reply: Reply, jobid: int, vpid: int, key: str | int, wait: float | None) -> None:
        """`wait` is None for as long as it takes."""
        job = self._daemon.jobs.by_id.get(jobid)
        if job is None:
            reply.fail(error_classes.ERR_NAME, "its job has ended")
        elif vpid not in job.ranks:
            self._daemon.ask(job.map.node_of(vpid)["daemon"], ("get", jobid, vpid, key, wait), reply)
        elif (vpid, key) in self._values.get(jobid, {}):
            reply(self._values[jobid][vpid, key])
        elif job.ranks[vpid].finished:
            reply.fail(error_classes.ERR_NAME, "it has finished")
        else:
            self._await_value(reply, jobid, vpid, key, wait)

    def _await_value(self, reply: Reply, jobid: int, vpid: int, key: str | int, wait: float | None) -> None:
        readers = self._readers.setdefault((jobid, vpid), {})

        def forget() -> None:
            if timer is not None:
                timer.cancel()
            del readers[key][reader]
            if not readers[key]:
                del readers[key]

        def answer(error: int, value: Any, _fds: object) -> None:
            forget()
            reply(value, error=error)

        reader = Reply(answer)
        readers.setdefault(key, {})[reader] = None
        timer = (
            None if wait is None else self._daemon.loop.after(wait, lambda: reader.fail(error_classes.ERR_PENDING, ""))
        )
        reader.on_withdrawal, reply.on_withdrawal = forget, reader.withdraw

    def _fence(self, reply: Reply, jobid: int, number: int) -> None:
        waiting = self._fences.setdefault((jobid, number), [])
        waiting.append(reply)
        if len(waiting) == len(self._daemon.jobs.by_id[jobid].ranks):
            self._daemon.tree.fence("all_fenced", jobid, number, [])

    def _all_fenced(self, jobid: int, number: int, _items: list[Any]) -> None:
        self._daemon.tree.broadcast(("fenced", jobid, number))

    def _fenced(self, jobid: int, number: int) -> None:
        for reply in self._fences.pop((jobid, number), ()):
            reply()
