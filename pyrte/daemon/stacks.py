"""Collecting every rank's Python stack, for --stacks and --timeout."""

from __future__ import annotations

from pyrte._cpuset import format_ranges
from pyrte.daemon.services import Reply
from pyrte.version import PACKAGE
from pyrte.wire import in_tree, requests
from pyrte.wire.tree import EVERYONE, ROOT

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pyrte.daemon.node import Node
    from pyrte.daemon.ranks import JobTable, Rank
    from pyrte.wire.records import RankLabel

MOST_GROUPS = 40


def group_ranks(texts: list[tuple[RankLabel, str]], separator: str) -> str:
    """One entry per distinct text, under the ranks that have it."""
    groups: dict[tuple[str, str], list[int]] = {}
    for (job, vpid), text in sorted(texts):
        groups.setdefault((job, text), []).append(vpid)
    entries = [
        f"rank{'s' * (len(vpids) > 1)} {format_ranges(vpids)}{f' of job {job}' if job else ''}:{separator}{text}"
        for (job, text), vpids in groups.items()
    ]
    return "\n".join(entries[:MOST_GROUPS] + [f"and {len(entries) - MOST_GROUPS} more"] * (len(entries) > MOST_GROUPS))


def _tidy_stack(dump: bytes) -> str:
    """faulthandler's dump without thread ids and pyrte's own frames, so that equal stacks compare equal."""
    threads = []
    for thread in dump.decode(errors="replace").strip().split("\n\n"):
        frames = [line for line in thread.splitlines()[1:] if f'"{PACKAGE}/' not in line and "runpy" not in line]
        threads.append("\n".join(reversed(frames)) or "  (finished, or in pyrte)")
    return "\n  another thread:\n".join(reversed(threads))


class Stacks:
    def __init__(self, node: Node, jobs: JobTable) -> None:
        self._node, self._jobs = node, jobs
        self._requests: dict[int, Reply[str]] = {}
        self._dumps = 0
        node.messages.on(in_tree.dump_stacks)(self._dump)
        node.messages.on(in_tree.stacks_dumped)(self._dumped)
        if node.index == ROOT:
            node.services.on(requests.stacks)(self._stacks)
        else:
            node.services.leave_to(ROOT, requests.stacks)

    def time_out(self) -> None:
        """At the root: end the job, and show where its ranks were."""
        node = self._node
        text = f"the job was ended after {node.options.timeout:g} s (--timeout). Its ranks were here:\n"
        self._stacks(Reply(lambda stacks, _fds: node.fail(124, text + stacks), lambda _, why: node.fail(124, why)))

    def _stacks(self, reply: Reply[str]) -> None:
        self._dumps += 1
        self._requests[self._dumps] = reply
        self._node.tree.broadcast(in_tree.dump_stacks(self._dumps))

    def _dump(self, number: int) -> None:
        loop, ranks = self._node.loop, self._jobs.ranks()
        for rank in ranks:
            rank.text.clear()
            rank.dump_stack()
        loop.after(0.1, lambda: self._collect(number, ranks, -1, loop.now() + 2))

    def _collect(self, number: int, ranks: list[Rank], before: int, deadline: float) -> None:
        """A dump has no end marker, so wait until every rank has written something and the text has stopped growing."""
        loop, size = self._node.loop, sum(len(rank.text) for rank in ranks)
        if (size != before or not all(rank.text or rank.exited for rank in ranks)) and loop.now() < deadline:
            loop.after(0.05, lambda: self._collect(number, ranks, size, deadline))
            return
        stacks = [
            (rank.job_and_vpid, _tidy_stack(bytes(rank.text)) if rank.text else "  (no answer)") for rank in ranks
        ]
        for rank in ranks:
            rank.text.clear()
        self._node.tree.fence(in_tree.stacks_dumped(EVERYONE, number, stacks))

    def _dumped(self, group: int, number: int, stacks: list[tuple[RankLabel, str]]) -> None:
        self._requests.pop(number)(group_ranks(stacks, "\n"))
