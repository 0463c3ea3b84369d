"""--ps and --stacks"""

from __future__ import annotations

import json
import os
import shlex
import time
from typing import TYPE_CHECKING

from pyrte import home
from pyrte.errors import PyrteError
from pyrte.placement.hostlist import compress
from pyrte.wire import requests
from pyrte.wire.dial import Dialer, Unreachable
from pyrte.wire.loop import Loop

if TYPE_CHECKING:
    from pyrte.jobmap import Contact
    from pyrte.wire.protocol import T
    from pyrte.wire.records import Call, JobRecord

TIMEOUT = 5.0


def _ask_all(questions: list[tuple[Contact, Call[T]]]) -> list[T | Unreachable]:
    """Each daemon's answer, or why there is none."""
    loop = Loop()
    dialer = Dialer(loop, None, TIMEOUT)
    answers: dict[int, T | Unreachable] = {}

    def ask(index: int, contact: Contact, request: Call[T]) -> None:
        def note(answer: T | Unreachable) -> None:
            answers[index] = answer
            loop.running = len(answers) < len(questions)

        dialer.call(contact, request, lambda value, _fds: note(value), lambda _, text: note(Unreachable(text)), note)

    for index, (contact, request) in enumerate(questions):
        ask(index, contact, request)
    loop.after(2 * TIMEOUT, lambda: setattr(loop, "running", False))
    if questions:
        loop.run()
    return [answers.get(index, Unreachable("it does not answer: is it suspended?")) for index in range(len(questions))]


def _running() -> list[tuple[JobRecord, bool | Unreachable]]:
    """The recorded jobs, oldest first, and whether each answers. The records of dead ones are removed."""
    folder = home.folder("jobs")
    contents = (home.read_private(f"{folder}/{name}") for name in os.listdir(folder) if name.endswith(".json"))
    jobs: list[JobRecord] = [json.loads(content) for content in contents if content]
    jobs.sort(key=lambda job: job["started"])
    answers = _ask_all([(job["contact"], requests.is_alive(job["uid"])) for job in jobs])
    found = []
    for job, answer in zip(jobs, answers, strict=True):
        if isinstance(answer, Unreachable) and answer.gone:
            home.remove(f"{folder}/{job['uid']}.json")
        else:
            found.append((job, answer))
    return found


def listing() -> str:
    rows = [("JOB", "RANKS", "TIME", "HOSTS", "COMMAND")]
    for job, answer in _running():
        minutes, seconds = divmod(int(time.time() - job["started"]), 60)
        command = " ".join(shlex.join(job["command"][1:]).removeprefix("-m pyrte ").split())
        note = "  (no answer from here; it may have been killed)" * isinstance(answer, Unreachable)
        age = f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
        rows.append((f"{job['jobid']:08x}", str(job["size"]), age, compress(job["hosts"]), command[:200] + note))
    widths = [max(len(row[column]) for row in rows) for column in range(4)]
    return "".join("  ".join([*map(str.ljust, row[:4], widths), row[4]]) + "\n" for row in rows)


def stacks(name: str) -> str:
    jobs = [job for job, _ in _running() if name and f"{job['jobid']:08x}".startswith(name.lower())]
    if len(jobs) != 1:
        raise PyrteError(f'{"several" if jobs else "no"} running jobs are called "{name}": see `pyrte --ps`')
    (answer,) = _ask_all([(jobs[0]["contact"], requests.stacks())])
    if isinstance(answer, Unreachable):
        raise PyrteError(f"{answer}. Run this on {jobs[0]['contact']['hostname']}.")
    return f"{answer}\n"
