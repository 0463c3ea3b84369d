"""Finding a deadlock, by waves that the root sends down the tree.

A rank answers a wave only while it is blocked and nothing outside the job can wake it. If two waves in a row find the
same ranks in the same waits, and every frame that was sent has arrived, none ever will wake. Their calls then raise, so
that `finally` blocks run, and the job has a little time to end by itself.

A rank in an MPI library's MPI_Init or MPI_Finalize cannot answer, so its daemon does. Its frames cannot be counted, so
the waves must then stay equal for longer than any frame may take.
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
QUIET_WAVES = 3  # on one node, where no network holds frames up
MOST_DEADLOCKS = 3
TIME_TO_UNWIND = 20.0  # after a deadlock, unless --grace is given
FINISHED: BlockedRank = {
    "frames_sent": 0,
    "frames_received": 0,
    "stall": 0,
    "waiting": "finished",
    "holds_sends": False,
}


def _answer_for(rank: Rank) -> BlockedRank:
    return FINISHED if rank.gone else {**FINISHED, "waiting": rank.library_wait, "library": (rank.library_stage, True)}


def _wait_in_library_for_each_other(answers: list[tuple[RankLabel, BlockedRank]]) -> bool:
    """Whether each rank in its library waits for a rank of its job that has not come as far."""
    stages = [(job, *state["library"]) for (job, _), state in answers if "library" in state]
    least = {job: stage for job, stage, _ in sorted(stages, reverse=True)}
    return all(stage > least[job] for job, stage, waits in stages if waits)


class Deadlocks:
    def __init__(self, node: Node, jobs: JobTable) -> None:
        self._node, self._jobs = node, jobs
        self._wave = 0
        self._unanswered: set[Rank] | None = None
        self._answers: list[tuple[RankLabel, BlockedRank]] = []
        self._previous: list[tuple[RankLabel, BlockedRank]] | None = None
        self._equal_waves = 0
        self._deadlocks = 0
        node.messages.on(in_tree.start_wave)(self._probe_ranks)
        node.messages.on(in_tree.wave_complete)(self._wave_complete)
        node.messages.on(in_tree.all_blocked)(self._all_blocked)
        jobs.messages.on(from_rank.blocked)(self._rank_blocked)
        jobs.on_rank_gone.append(lambda _: self._answer_if_complete())
        jobs.on_library_wait.append(self._answer_if_complete)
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
            state["library"] = rank.library_stage, False
            self._answers.append((rank.job_and_vpid, state))
            self._answer_if_complete()

    def _answer_if_complete(self) -> None:
        if self._unanswered is not None and all(rank.gone or rank.library_wait for rank in self._unanswered):
            self._answers += [(rank.job_and_vpid, _answer_for(rank)) for rank in self._unanswered if not rank.exited]
            self._unanswered = None
            self._node.tree.fence(in_tree.wave_complete(EVERYONE, self._wave, self._answers))

    def _wave_complete(self, group: int, wave: int, answers: list[tuple[RankLabel, BlockedRank]]) -> None:
        answers.sort(key=lambda answer: answer[0])
        self._equal_waves = self._equal_waves + 1 if answers == self._previous else 1
        stuck = any(state["stall"] for _, state in answers) and self._equal_waves > 1 and self._is_final(answers)
        self._previous = None if stuck else answers
        if stuck and any(state["holds_sends"] for _, state in answers):
            self._node.tree.broadcast(in_tree.all_blocked(deadlocked=False))
        elif stuck and not self._node.options.allow_deadlock:
            self._report(group_ranks([(who, state["waiting"]) for who, state in answers], " "))
        self._node.loop.after(WAVE_INTERVAL, self.next_wave)

    def _is_final(self, answers: list[tuple[RankLabel, BlockedRank]]) -> bool:
        """Whether nothing is on its way that could end a wait."""
        if not any(state.get("library", (0, False))[1] for _, state in answers):
            return not sum(state["frames_sent"] - state["frames_received"] for _, state in answers)
        network = 0 if self._node.mesh is None else self._node.options.node_timeout / WAVE_INTERVAL
        return self._equal_waves >= QUIET_WAVES + network and _wait_in_library_for_each_other(answers)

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
