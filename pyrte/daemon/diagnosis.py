"""Finding out what a job is doing: deadlocks, stacks, --timeout, and its record for --ps."""

from __future__ import annotations

import time

from pyrte import home
from pyrte._cpuset import format_ranges
from pyrte.daemon.reply import Reply
from pyrte.errors import PyrteError
from pyrte.version import PACKAGE
from pyrte.wire.tree import EVERYONE, ROOT

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from pyrte.daemon.node import Daemon
    from pyrte.daemon.ranks import Rank
    from pyrte.jobmap import JobMap

    Who = tuple[str, int]  # "" or the jobid of a spawned job, and the vpid

WAVE_INTERVAL = 1.0
MOST_GROUPS = 40
MOST_DEADLOCKS = 3
TIME_TO_UNWIND = 20.0  # after a deadlock, unless --grace is given


def group_ranks(texts: list[tuple[Who, str]], separator: str) -> str:
    """One entry per distinct text, under the ranks that have it."""
    groups: dict[tuple[str, str], list[int]] = {}
    for (job, vpid), text in sorted(texts):
        groups.setdefault((job, text), []).append(vpid)
    entries = [
        f"rank{'s' * (len(vpids) > 1)} {format_ranges(vpids)}{f' of job {job}' if job else ''}:{separator}{text}"
        for (job, text), vpids in groups.items()
    ]
    return "\n".join(entries[:MOST_GROUPS] + [f"and {len(entries) - MOST_GROUPS} more"] * (len(entries) > MOST_GROUPS))


def _who(rank: Rank) -> Who:
    return f"{rank.job.map.jobid:08x}" if rank.job.spawned else "", rank.vpid


def _tidy_stack(dump: bytes) -> str:
    """faulthandler's dump without thread ids and pyrte's own frames, so that equal stacks compare equal."""
    threads = []
    for thread in dump.decode(errors="replace").strip().split("\n\n"):
        frames = [line for line in thread.splitlines()[1:] if f'"{PACKAGE}/' not in line and "runpy" not in line]
        threads.append("\n".join(reversed(frames)) or "  (finished, or in pyrte)")
    return "\n  another thread:\n".join(reversed(threads))


class Diagnosis:
    """A rank answers a wave only while it is stalled and nothing outside the job can wake it. If two waves in a
    row find the same ranks in the same waits, and every frame that was sent has arrived, none ever will wake.
    Their calls then raise, so that `finally` blocks run, and the job has a little time to end by itself.
    """

    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon
        self._wave = 0
        self._unanswered: set[Rank] | None = None
        self._answers: list[tuple[Who, tuple[Any, ...]]] = []
        self._previous: list[Any] | None = None
        self._stack_requests: dict[int, Reply] = {}
        self._dumps = self._deadlocks = 0
        daemon.handle(probe=self._probe, wave=self._wave_done, stuck=self._stuck, dump=self._dump, dumped=self._dumped)
        daemon.offer(stacks=self._stacks)

    def begin(self, job: JobMap) -> None:
        """At the root, when the first job starts."""
        loop, options = self._daemon.loop, self._daemon.options
        loop.after(0.1, lambda: self._leave_record(job))  # a job that is over by then is spared the file
        loop.after(WAVE_INTERVAL, self._next_wave)
        if options.timeout is not None:
            text = f"the job was ended after {options.timeout:g} s (--timeout). Its ranks were here:\n"
            report = Reply(lambda _error, stacks, _fds: self._daemon.fail(124, text + stacks))
            loop.after(options.timeout, lambda: self._stacks(report))

    def _leave_record(self, job: JobMap) -> None:
        import json

        daemon = self._daemon
        record = {
            "uid": job.uid,
            "jobid": job.jobid,
            "size": job.size,
            "hosts": [node["hostname"] for node in job.nodes],
            "command": daemon.setup.command,
            "started": time.time(),
            "contact": daemon.record,
        }
        try:
            path = f"{home.folder('jobs')}/{job.uid}.json"
            home.claim(path, json.dumps(record).encode())
        except PyrteError:  # a job must run where the home is read-only; it only goes unlisted
            return
        daemon.meetings.own_file(None, "", path, b"")

    def _next_wave(self) -> None:
        self._daemon.tree.broadcast(("probe", self._wave + 1))

    def _probe(self, wave: int) -> None:
        self._wave, self._answers = wave, []
        self._unanswered = set(self._daemon.jobs.ranks())
        for rank in self._unanswered:
            rank.send(("probe", wave))
        self.review()

    def rank_idle(self, rank: Rank, wave: int, state: tuple[Any, ...]) -> None:
        if wave == self._wave and self._unanswered and rank in self._unanswered:
            self._unanswered.remove(rank)
            self._answers.append((_who(rank), state))
            self.review()

    def review(self) -> None:
        if self._unanswered is not None and all(rank.gone for rank in self._unanswered):
            self._answers += [
                (_who(rank), (0, 0, 0, "finished", False)) for rank in self._unanswered if not rank.exited
            ]
            self._unanswered = None
            self._daemon.tree.fence("wave", EVERYONE, self._wave, self._answers)

    def _wave_done(self, _group: int, _wave: int, answers: list[Any]) -> None:
        answers.sort()
        in_flight = sum(state[0] - state[1] for _, state in answers)
        stuck = any(state[2] for _, state in answers) and answers == self._previous and not in_flight
        self._previous = None if stuck else answers
        if stuck and any(state[4] for _, state in answers):
            self._daemon.tree.broadcast(("stuck", "raise_backlog_limit"))
        elif stuck and not self._daemon.options.allow_deadlock:
            self._deadlocked(group_ranks([(who, state[3]) for who, state in answers], " "))
        self._daemon.loop.after(WAVE_INTERVAL, self._next_wave)

    def _deadlocked(self, waits: str) -> None:
        daemon = self._daemon
        self._deadlocks += 1
        if self._deadlocks == MOST_DEADLOCKS:
            daemon.fail(1, "")
            return
        if self._deadlocks == 1:
            text = "deadlock: every rank is waiting, and no message is on its way\n  " + waits.replace("\n", "\n  ")
            daemon.tree.route(ROOT, ("status", 1, text, True))
            seconds = daemon.options.grace or TIME_TO_UNWIND
            late = f"the job was killed {seconds:g} s after the deadlock; --grace gives it more time"
            daemon.loop.after(seconds, lambda: daemon.fail(1, late))
        daemon.tree.broadcast(("stuck", "deadlock"))

    def _stuck(self, order: str) -> None:
        self._daemon.stopping |= order == "deadlock"
        for rank in self._daemon.jobs.ranks():
            rank.send((order,))

    def _stacks(self, reply: Reply) -> None:
        if self._daemon.index != ROOT:
            self._daemon.ask(ROOT, ("stacks",), reply)
            return
        self._dumps += 1
        self._stack_requests[self._dumps] = reply
        self._daemon.tree.broadcast(("dump", self._dumps))

    def _dump(self, number: int) -> None:
        ranks = self._daemon.jobs.ranks()
        for rank in ranks:
            rank.text.clear()
            rank.dump_stack()
        self._daemon.loop.after(0.1, lambda: self._collect(number, ranks, -1, self._daemon.loop.now() + 2))

    def _collect(self, number: int, ranks: list[Rank], before: int, deadline: float) -> None:
        size = sum(len(rank.text) for rank in ranks)
        if (
            size != before or not all(rank.text or rank.exited for rank in ranks)
        ) and self._daemon.loop.now() < deadline:
            self._daemon.loop.after(0.05, lambda: self._collect(number, ranks, size, deadline))
            return
        stacks = [(_who(rank), _tidy_stack(bytes(rank.text)) if rank.text else "  (no answer)") for rank in ranks]
        for rank in ranks:
            rank.text.clear()
        self._daemon.tree.fence("dumped", EVERYONE, number, stacks)

    def _dumped(self, _group: int, number: int, stacks: list[tuple[Who, str]]) -> None:
        self._stack_requests.pop(number)(group_ranks(stacks, "\n"))
