"""Collecting every rank's Python stack, for --stacks and --timeout."""

from __future__ import annotations

from pyrte._cpuset import format_ranges
from pyrte.daemon.services import Reply
from pyrte.version import PACKAGE
from pyrte.wire import in_tree, requests, waits
from pyrte.wire.tree import EVERYONE, ROOT

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pyrte.daemon.node import Node
    from pyrte.daemon.ranks import JobTable, Rank
    from pyrte.wire.records import RankLabel

MOST_GROUPS = 40
ANOTHER_THREAD = "\n  another thread:\n"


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
    return ANOTHER_THREAD.join(reversed(threads))


def _waits_in(stack: str, answers: list[tuple[str, str]]) -> str:
    """Only those that the stack ends in. A rank that was computing may have begun to wait since."""
    innermost = [thread.rpartition("\n")[2] for thread in stack.split(ANOTHER_THREAD)]
    found = []
    for what, place in answers:
        file, _, line = place.encode("ascii", "backslashreplace").decode().rpartition(":")  # as faulthandler has it
        if any(f'"{file}", line {line} in' in frame for frame in innermost):
            found.append(f"{what}, at {place}")
    return "; and ".join(sorted(found))


def _report(ranks: list[tuple[RankLabel, str, str]]) -> str:
    """Ranks with one stack are shown together, and below it what each of them waits for."""
    waiting: dict[tuple[str, str], list[tuple[RankLabel, str]]] = {}
    for who, stack, wait in ranks:
        waiting.setdefault((who[0], stack), []).extend([(who, wait)] * bool(wait))
    below = {key: "".join(f"\n  {line}" for line in group_ranks(own, " ").splitlines()) for key, own in waiting.items()}
    texts = {key: key[1] + lines for key, lines in below.items()}
    return group_ranks([(who, texts[who[0], stack]) for who, stack, _ in ranks], "\n")


class Stacks:
    def __init__(self, node: Node, jobs: JobTable) -> None:
        self._node, self._jobs = node, jobs
        self._requests: dict[int, Reply[str]] = {}
        self._dumps = 0
        self._asked: list[int] = []  # the dumps that are being collected
        self._waits: dict[Rank, list[tuple[str, str]]] = {}
        jobs.messages.on(waits.waits_for)(lambda rank, what, place: self._waits.get(rank, []).append((what, place)))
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
        self._asked.append(number)
        if len(self._asked) > 1:  # the dump that is under way serves both
            return
        loop, ranks = self._node.loop, self._jobs.ranks()
        self._waits = {rank: [] for rank in ranks if rank.channel is not None and not rank.gone}
        for rank in ranks:
            rank.text.clear()
            rank.dump_stack()
        for rank in self._waits:
            rank.send(waits.describe_waits())
        loop.after(0.1, lambda: self._collect(ranks, -1, loop.now() + 2))

    def _collect(self, ranks: list[Rank], before: int, deadline: float) -> None:
        """A dump has no end marker, so wait until every rank has written something and the text has stopped growing."""
        loop, size = self._node.loop, sum(len(rank.text) for rank in ranks)
        if (size != before or not all(rank.text or rank.exited for rank in ranks)) and loop.now() < deadline:
            loop.after(0.05, lambda: self._collect(ranks, size, deadline))
            return
        stacks = {rank: _tidy_stack(bytes(rank.text)) if rank.text else "  (no answer)" for rank in ranks}
        for rank in ranks:
            rank.text.clear()
        loop.after(waits.ANSWER_WITHIN if self._waits else 0, lambda: self._conclude(stacks))

    def _conclude(self, stacks: dict[Rank, str]) -> None:
        found = [(rank.job_and_vpid, own, _waits_in(own, self._waits.get(rank, []))) for rank, own in stacks.items()]
        asked, self._asked, self._waits = self._asked, [], {}
        for number in asked:
            self._node.tree.fence(in_tree.stacks_dumped(EVERYONE, number, found))

    def _dumped(self, group: int, number: int, stacks: list[tuple[RankLabel, str, str]]) -> None:
        self._requests.pop(number)(_report(stacks))
