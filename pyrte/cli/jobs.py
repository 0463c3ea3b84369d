"""--ps and --stacks"""

from __future__ import annotations

import json
import os
import shlex
import time
from typing import Any

from pyrte import home
from pyrte.errors import PyrteError
from pyrte.placement.hostlist import compress
from pyrte.wire.dial import Dialer, Unreachable
from pyrte.wire.loop import Loop
from pyrte.wire.stream import Stream

PATIENCE = 5.0


def _ask_all(jobs: list[dict[str, Any]], service: str) -> list[Any]:
    """Each job's answer, or an Unreachable."""
    loop = Loop()
    dialer = Dialer(loop, None, PATIENCE)
    answers: dict[int, Any] = {}

    def ask(index: int, job: dict[str, Any]) -> None:
        def note(answer: Any) -> None:
            answers[index] = answer
            loop.running = len(answers) < len(jobs)

        def done(stream: Stream, reply: tuple[int, Any]) -> None:
            stream.close()
            note(reply[1])

        dialer.call(job["contact"], (service, job["uid"]) if service == "alive" else (service,), done, note)

    for index, job in enumerate(jobs):
        ask(index, job)
    loop.after(2 * PATIENCE, lambda: setattr(loop, "running", False))
    if jobs:
        loop.run()
    return [answers.get(index, Unreachable("it does not answer: is it suspended?")) for index in range(len(jobs))]


def _running() -> list[tuple[dict[str, Any], Any]]:
    """The recorded jobs, oldest first, and whether each answers. The records of dead ones are removed."""
    folder = home.folder("jobs")
    contents = (home.read_private(f"{folder}/{name}") for name in os.listdir(folder) if name.endswith(".json"))
    jobs = sorted((json.loads(content) for content in contents if content), key=lambda job: job["started"])
    found = []
    for job, answer in zip(jobs, _ask_all(jobs, "alive"), strict=True):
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
    (answer,) = _ask_all(jobs, "stacks")
    if isinstance(answer, Unreachable):
        raise PyrteError(f"{answer}. Run this on {jobs[0]['contact']['hostname']}.")
    return f"{answer}\n"
