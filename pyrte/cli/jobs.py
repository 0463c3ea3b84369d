"""--ps and --stacks"""

from __future__ import annotations

import json
import os
import shlex
import sys
import time
from typing import TYPE_CHECKING

from pyrte import home
from pyrte.errors import PyrteError
from pyrte.placement.hostlist import compress
from pyrte.slurm import visits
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


def _running() -> list[tuple[JobRecord, str]]:
    """The recorded jobs, oldest first, each with a note if it is not well. The records of dead ones are removed."""
    folder = home.folder("jobs")
    contents = (home.read_private(f"{folder}/{name}") for name in os.listdir(folder) if name.endswith(".json"))
    jobs: list[JobRecord] = [json.loads(content) for content in contents if content]
    jobs.sort(key=lambda job: job["started"])
    answers = _ask_all([(job["contact"], requests.is_alive(job["uid"])) for job in jobs])
    silent = {job["uid"]: answer for job, answer in zip(jobs, answers, strict=True) if isinstance(answer, Unreachable)}
    in_slurm = {job["uid"]: job["slurm"] for job in jobs if job["uid"] in silent and "slurm" in job}
    states = dict(zip(in_slurm, visits.states(list(in_slurm.values())), strict=True))
    found = []
    for job in jobs:
        answer, state = silent.get(job["uid"]), states.get(job["uid"])
        if answer is None or (state == "RUNNING" and _is_behind_slurm(job)):
            found.append((job, ""))
        elif answer.gone or state == "":
            home.remove(f"{folder}/{job['uid']}.json")
        elif state in (None, "RUNNING"):
            found.append((job, "no answer from here; it may have been killed"))
        else:
            found.append((job, str(state).lower()))
    return found


def _is_behind_slurm(job: JobRecord) -> bool:
    """Whether it runs on one other node, where it has opened no port."""
    return "slurm" in job and not job["contact"]["port"] and job["contact"]["hostname"] != os.uname().nodename


def _slurm_names(job: JobRecord) -> list[str]:
    return job["slurm"]["names"] if "slurm" in job else []


def listing() -> str:
    rows = [["JOB", "RANKS", "TIME", "HOSTS", "SLURM", "COMMAND"]]
    for job, note in _running():
        minutes, seconds = divmod(int(time.time() - job["started"]), 60)
        command = " ".join(shlex.join(job["command"][1:]).removeprefix("-m pyrte ").split())[:200]
        age, slurm_id = f"{minutes // 60}:{minutes % 60:02}:{seconds:02}", next(iter(_slurm_names(job)), "-")
        command += f"  ({note})" * bool(note)
        rows.append([f"{job['jobid']:08x}", str(job["size"]), age, compress(job["hosts"]), slurm_id, command])
    columns = range(4 if all(row[4] == "-" for row in rows[1:]) else 5)
    widths = [max(len(row[column]) for row in rows) for column in columns]
    return "".join("  ".join([*map(str.ljust, row, widths, strict=False), row[-1]]) + "\n" for row in rows)


def stacks(name: str) -> str:
    """`name` is a Slurm job or step, which may run several of pyrte's jobs; or how the id of one of those begins."""
    running = [job for job, _ in _running()]
    jobs = [job for job in running if name in _slurm_names(job) or name == job["uid"]]
    if len(jobs) > 1:
        return "\n".join(_one_of_several(job) for job in jobs)
    jobs = jobs or [job for job in running if name and f"{job['jobid']:08x}".startswith(name.lower())]
    if len(jobs) != 1:
        raise PyrteError(f'{"several" if jobs else "no"} running jobs are called "{name}": see `pyrte --ps`')
    return _stacks_of(jobs[0])


def _one_of_several(job: JobRecord) -> str:
    try:
        return f"job {job['jobid']:08x}:\n{_stacks_of(job)}"
    except PyrteError as error:
        return f"job {job['jobid']:08x}: {error}\n"


def _stacks_of(job: JobRecord) -> str:
    advice = f"Run this on {job['contact']['hostname']}."
    if _is_behind_slurm(job) and os.environ.get("SLURMD_NODENAME") != job["slurm"]["node"]:
        try:
            return visits.run_beside(job["slurm"], sys.executable, "-m", "pyrte", "--stacks", job["uid"])
        except PyrteError as error:
            raise PyrteError(f"{error}\n{advice}") from None
    (answer,) = _ask_all([(job["contact"], requests.stacks())])
    if isinstance(answer, Unreachable):
        raise PyrteError(f"{answer}. {advice}")
    return f"{answer}\n"
