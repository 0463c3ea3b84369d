"""Finding a deadlock, by waves that the root sends down the tree.

A rank answers a wave only while it is blocked and nothing outside the job can wake it. If two waves in a row find the
same ranks in the same waits, and every frame that was sent has arrived, none ever will wake. Their calls then raise, so
that `finally` blocks run, and the job has a little time to end by itself.
"""

from __future__ import annotations

from pyrte.daemon.stacks import group_ranks
from pyrte.wire import from_rank, in_tree, to_rank
from pyrte.wire.tree import EVERYONE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pyrte.daemon.node import Node
    from pyrte.daemon.ranks import JobTable, Rank
    from pyrte.wire.records import BlockedRank, RankLabel

WAVE_INTERVAL = 1.0
MOST_DEADLOCKS = 3
TIME_TO_UNWIND = 20.0  # after a deadlock, unless --grace is given
FINISHED: BlockedRank = {
    "frames_sent": 0,
    "frames_received": 0,
    "stall": 0,
    "waiting": "finished",
    "holds_sends": False,
}


class Deadlocks:
    def __init__(self, node: Node, jobs: JobTable) -> None:
        self._node, self._jobs = node, jobs
        self._wave = 0
        self._unanswered: set[Rank] | None = None
        self._answers: list[tuple[RankLabel, BlockedRank]] = []
        self._previous: list[tuple[RankLabel, BlockedRank]] | None = None
        self._deadlocks = 0
        node.messages.on(in_tree.start_wave)(self._probe_ranks)
        node.messages.on(in_tree.wave_complete)(self._wave_complete)
        node.messages.on(in_tree.all_blocked)(self._all_blocked)
        jobs.messages.on(from_rank.blocked)(self._rank_blocked)
        jobs.on_rank_gone.append(lambda _: self._answer_if_complete())
        jobs.on_job_forgotten.append(lambda _: self._answer_if_complete())

    def next_wave(self) -> None:
        self._node.tree.broadcast(in_tree.start_wave(self._wave + 1))

    def _probe_ranks(self, wave: int) -> None:
        self._wave, self._answers = wave, []
        self._unanswered = set(self._jobs.ranks())
        for rank in self._unanswered:
            rank.send(to_rank.probe(wave))
        self._answer_if_complete()

    def _rank_blocked(self, rank: Rank, wave: int, state: BlockedRank) -> None:
        if wave == self._wave and self._unanswered and rank in self._unanswered:
            self._unanswered.remove(rank)
            self._answers.append((rank.job_and_vpid, state))
            self._answer_if_complete()

    def _answer_if_complete(self) -> None:
        if self._unanswered is not None and all(rank.gone for rank in self._unanswered):
            self._answers += [(rank.job_and_vpid, FINISHED) for rank in self._unanswered if not rank.exited]
            self._unanswered = None
            self._node.tree.fence(in_tree.wave_complete(EVERYONE, self._wave, self._answers))

    def _wave_complete(self, group: int, wave: int, answers: list[tuple[RankLabel, BlockedRank]]) -> None:
        answers.sort(key=lambda answer: answer[0])
        in_flight = sum(state["frames_sent"] - state["frames_received"] for _, state in answers)
        stuck = any(state["stall"] for _, state in answers) and answers == self._previous and not in_flight
        self._previous = None if stuck else answers
        if stuck and any(state["holds_sends"] for _, state in answers):
            self._node.tree.broadcast(in_tree.all_blocked(deadlocked=False))
        elif stuck and not self._node.options.allow_deadlock:
            self._report(group_ranks([(who, state["waiting"]) for who, state in answers], " "))
        self._node.loop.after(WAVE_INTERVAL, self.next_wave)

    def _report(self, waits: str) -> None:
        node = self._node
        self._deadlocks += 1
        if self._deadlocks == MOST_DEADLOCKS:
            node.fail(1, "")
            return
        if self._deadlocks == 1:
            text = "deadlock: every rank is waiting, and no message is on its way\n  " + waits.replace("\n", "\n  ")
            node.tree.tell_root(in_tree.exit_status(1, text, always=True))
            seconds = node.options.grace or TIME_TO_UNWIND
            late = f"the job was killed {seconds:g} s after the deadlock; --grace gives it more time"
            node.loop.after(seconds, lambda: node.fail(1, late))
        node.tree.broadcast(in_tree.all_blocked(deadlocked=True))

    def _all_blocked(self, deadlocked: bool) -> None:
        self._node.stopping |= deadlocked
        for rank in self._jobs.ranks():
            rank.send(to_rank.deadlock() if deadlocked else to_rank.raise_backlog_limit())
