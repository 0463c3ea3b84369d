"""Values that ranks put. Each stays with its owner's daemon, and is fetched when someone asks."""

from __future__ import annotations

from pyrte import error_classes
from pyrte.daemon.services import Reply
from pyrte.wire import in_tree, requests
from pyrte.wire.protocol import Generic, T
from pyrte.wire.tree import ROOT

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from pyrte.daemon.node import Node
    from pyrte.daemon.ranks import JobTable, Rank
    from pyrte.wire.records import Call, OfiAddress


class Store(Generic[T]):
    """Values of one type, by rank and key, and the readers that wait for them."""

    def __init__(self, node: Node, jobs: JobTable) -> None:
        self._node, self._jobs = node, jobs
        self._values: dict[int, dict[tuple[int, str], T]] = {}  # jobid -> (vpid, key) -> value
        self._readers: dict[tuple[int, int], dict[str, dict[Reply[T], None]]] = {}  # by the rank that they wait for
        jobs.on_rank_finished.append(self._rank_finished)
        jobs.on_job_forgotten.append(lambda job: self._values.pop(job.map.jobid, None))

    def _rank_finished(self, rank: Rank) -> None:
        for readers in list(self._readers.pop((rank.job.map.jobid, rank.vpid), {}).values()):
            for reply in list(readers):
                reply.fail(error_classes.ERR_NAME, "it has finished")

    def put(self, jobid: int, vpid: int, key: str, value: T) -> None:
        self._values.setdefault(jobid, {})[vpid, key] = value
        for reply in list(self._readers.get((jobid, vpid), {}).get(key, ())):
            reply(value)

    def get(
        self, reply: Reply[T], request: Call[T], jobid: int, vpid: int, key: str = "", timeout: float | None = None
    ) -> None:
        """If the rank is on another node, `request` is passed on to its daemon."""
        job = self._jobs.by_id.get(jobid)
        if job is None:
            reply.fail(error_classes.ERR_NAME, "its job has ended")
        elif vpid not in job.ranks:
            self._node.services.ask(job.map.node_of(vpid)["daemon"], request, reply)
        elif (vpid, key) in self._values.get(jobid, {}):
            reply(self._values[jobid][vpid, key])
        elif job.ranks[vpid].finished:
            reply.fail(error_classes.ERR_NAME, "it has finished")
        else:
            self._await_value(reply, jobid, vpid, key, timeout)

    def _await_value(self, reply: Reply[T], jobid: int, vpid: int, key: str, timeout: float | None) -> None:
        readers, loop = self._readers.setdefault((jobid, vpid), {}), self._node.loop

        def forget() -> None:
            if timer is not None:
                timer.cancel()
            del readers[key][reader]
            if not readers[key]:
                del readers[key]

        def answer(value: T, _fds: Sequence[int]) -> None:
            forget()
            reply(value)

        def refuse(error: int, text: str) -> None:
            forget()
            reply.fail(error, text)

        reader = Reply(answer, refuse)
        readers.setdefault(key, {})[reader] = None
        timer = None if timeout is None else loop.after(timeout, lambda: reader.fail(error_classes.ERR_PENDING, ""))
        reader.on_withdrawal, reply.on_withdrawal = forget, reader.withdraw


class Modex:
    def __init__(self, node: Node, jobs: JobTable) -> None:
        self._node, self._tree, self._jobs = node, node.tree, jobs
        self._fabric_reported = False
        self._values: Store[bytes] = Store(node, jobs)  # the program's
        self._processes: Store[tuple[int, int]] = Store(node, jobs)
        self._ofi_addresses: Store[OfiAddress | str] = Store(node, jobs)
        self._fences: dict[tuple[int, int], list[Reply[None]]] = {}
        node.services.on(requests.put)(self._put)
        node.services.on(requests.get)(self._get)
        node.services.on(requests.fence)(self._fence)
        node.services.on(requests.get_process)(self._get_process)
        node.services.on(requests.put_ofi_address)(self._put_ofi_address)
        node.services.on(requests.get_ofi_address)(self._get_ofi_address)
        node.services.on(requests.report_fabric)(self._report_fabric)
        node.messages.on(in_tree.fence_entered)(self._fence_entered)
        node.messages.on(in_tree.fence_complete)(self._fence_complete)
        jobs.on_rank_joined.append(self._rank_joined)
        for job in jobs.by_id.values():
            for rank in job.ranks.values():
                if rank.channel is not None:  # it joined before this part was loaded
                    self._rank_joined(rank)

    def _rank_joined(self, rank: Rank) -> None:
        self._processes.put(rank.job.map.jobid, rank.vpid, "", (rank.pid, rank.cpus))

    def _get_process(self, reply: Reply[tuple[int, int]], jobid: int, vpid: int) -> None:
        self._processes.get(reply, requests.get_process(jobid, vpid), jobid, vpid)

    def _put_ofi_address(self, reply: Reply[None], jobid: int, vpid: int, address: OfiAddress | str) -> None:
        self._ofi_addresses.put(jobid, vpid, "", address)
        reply(None)

    def _get_ofi_address(self, reply: Reply[OfiAddress | str], jobid: int, vpid: int) -> None:
        self._ofi_addresses.get(reply, requests.get_ofi_address(jobid, vpid), jobid, vpid)

    def _report_fabric(self, reply: Reply[None], text: str) -> None:
        first, self._fabric_reported = not self._fabric_reported, True
        if first and self._node.index != ROOT:
            self._node.services.ask(ROOT, requests.report_fabric(text), reply)
            return
        if first:
            self._node.console.say(f"pyrte: {text}\n")
        reply(None)

    def _put(self, reply: Reply[None], jobid: int, vpid: int, key: str, value: bytes) -> None:
        self._values.put(jobid, vpid, key, value)
        reply(None)

    def _get(self, reply: Reply[bytes], jobid: int, vpid: int, key: str, timeout: float | None) -> None:
        self._values.get(reply, requests.get(jobid, vpid, key, timeout), jobid, vpid, key, timeout)

    def _fence(self, reply: Reply[None], jobid: int, number: int) -> None:
        waiting = self._fences.setdefault((jobid, number), [])
        waiting.append(reply)
        if len(waiting) == len(self._jobs.by_id[jobid].ranks):
            self._tree.fence(in_tree.fence_entered(jobid, number))

    def _fence_entered(self, jobid: int, number: int) -> None:
        self._tree.broadcast(in_tree.fence_complete(jobid, number))

    def _fence_complete(self, jobid: int, number: int) -> None:
        for reply in self._fences.pop((jobid, number), ()):
            reply(None)
