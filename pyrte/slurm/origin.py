"""What started this process: srun, a batch script, or somebody at a shell.

Slurm's variables cannot tell, since sbatch and salloc pass those of an outer step on to a new job, and a command that
is typed into a task's shell has the task's. So the kernel is asked, and the variables are believed where it is silent.
"""

from __future__ import annotations

import os
import signal
from itertools import pairwise

from pyrte.errors import PyrteError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

BATCH = "batch"
BATCH_NUMBER = 0xFFFFFFFB
FIRST_SPECIAL_NUMBER = 0xFFFFFFF0  # from here on, step ids stand for the batch, interactive and extern steps


def variable(name: str) -> str:
    if name not in os.environ:
        raise PyrteError(f"this process is in a Slurm job, but {name} is not set: start it with Slurm's environment")
    return os.environ[name]


def step_id() -> str | None:
    if "SLURM_STEP_NUM_TASKS" not in os.environ or not step_is_current():
        return None
    return f"{job_ids()[0]}.{variable('SLURM_STEP_ID')}"


def group_variable(name: str, group: int) -> str | None:
    """For a component of a heterogeneous job. A job that srun allocated may have only the older spelling."""
    return os.environ.get(f"{name}_HET_GROUP_{group}") or os.environ.get(f"{name}_PACK_GROUP_{group}")


def job_ids() -> list[str]:
    """The id of each component of the job, the leader's first."""
    own = variable("SLURM_JOB_ID")
    count = int(os.environ.get("SLURM_HET_SIZE") or 0)
    ids = [found for group in range(count) if (found := group_variable("SLURM_JOB_ID", group))]
    return ids if own in ids else [own]  # a job that was submitted from a heterogeneous one has its variables too


def step_is_current() -> bool:
    """Whether the SLURM_STEP_* variables describe a step that srun started in this job."""
    number = variable("SLURM_STEP_ID")
    if not number.isdecimal() or int(number) >= FIRST_SPECIAL_NUMBER:
        return False
    job, step = _enclosing_step()
    return not _is_outer(job) and not (step == BATCH and _has_ids_of_a_script())


def in_batch_script() -> bool:
    if "SLURM_JOB_ID" not in os.environ or not _has_ids_of_a_script():
        return False
    job, step = _enclosing_step()
    return not _is_outer(job) and (step == BATCH or (not step and "SLURM_STEP_NUM_TASKS" not in os.environ))


def inside_job() -> bool:
    """Whether Slurm started an ancestor for this job. That is not so for the local shell of salloc."""
    return "SLURMD_NODENAME" in os.environ and not _is_outer(_enclosing_step()[0])


def was_typed() -> bool:
    """Whether an interactive shell in the step's first task started this process, and so in no other task."""
    if os.environ.get("SLURM_PROCID") != "0":
        return False
    # The session's leader counts too, for a command in the background whose parent has gone.
    return any(map(_is_interactive_shell, [*_ancestors(os.environ.get("SLURM_TASK_PID")), str(os.getsid(0))]))


def _has_ids_of_a_script() -> bool:
    return os.environ.get("SLURM_PROCID") == os.environ.get("SLURM_GTIDS") == "0"


def _is_outer(job: str) -> bool:
    """Whether this job was asked for from within that one. Later ids may be components that no variable names."""
    ids = job_ids()
    return job.isdecimal() and job not in ids and ids[0].isdecimal() and int(job) < int(ids[0])


def _read(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read())
    except OSError:  # the process has gone, or hidepid hides it
        return ""


def _stat(pid: str) -> list[str]:
    """The fields after the command's name: state, parent, process group, session, terminal, ..."""
    return _read(f"/proc/{pid}/stat").rpartition(")")[2].split()


def _ancestors(last: str | None = None) -> Iterator[str]:
    pid, fields = str(os.getpid()), _stat("self")
    while fields and pid != last and (pid := fields[1]) != "0":
        yield pid
        fields = _stat(pid)


def _is_interactive_shell(pid: str) -> bool:
    """Shells with job control have a terminal and ignore Ctrl-Z. Wrappers such as `timeout` do not ignore it."""
    fields = _stat(pid)
    if not fields or fields[4] == "0" or int(fields[2]) == os.getpgrp():
        return False
    ignored = _read(f"/proc/{pid}/status").partition("\nSigIgn:")[2].split()
    if not ignored or not int(ignored[0], 16) >> (signal.SIGTSTP - 1) & 1:
        return False
    # Every task runs the command of `bash -ic COMMAND` or `bash -i SCRIPT`, though only the first has a terminal.
    words = _read(f"/proc/{pid}/cmdline").split("\0")[1:]
    for word, following in pairwise(words):
        flags = word[1:] if word.startswith("-") and word[1:].isalpha() else ""
        if "c" in flags or ("i" in flags and following[:1] not in ("", "-", "+")):
            return False
    return True


def _enclosing_step() -> tuple[str, str]:
    """The job and step that hold this process, such as ("12", "batch"). Either is empty if it is unknown."""
    return _by_title() or _by_cgroup() or _by_sockets() or ("", "")


def _by_title() -> tuple[str, str] | None:
    """A step's tasks are children of "slurmstepd: [12.0]". Under hidepid or in a container it may be out of sight."""
    for pid in _ancestors():
        program, _, title = _read(f"/proc/{pid}/cmdline").partition(": [")
        if program == "slurmstepd":
            job, _, step = title.partition("]")[0].partition(" ")[0].partition(".")
            return job, step
    return None


def _by_cgroup() -> tuple[str, str] | None:
    for line in _read("/proc/self/cgroup").splitlines():
        for parent, name in pairwise(line.split("/")):
            if name.startswith("step_"):  # newer versions do not name the parent after the job's number
                return parent[4:] if parent.startswith("job_") else "", name.removeprefix("step_")
    return None


def _by_sockets() -> tuple[str, str] | None:
    """Each slurmstepd listens on a Unix socket that is named NODE_JOB.STEP, so a step that has none is not here."""
    prefix = f"/{os.environ.get('SLURMD_NODENAME')}_"
    names = [line.rpartition(prefix)[2] for line in _read("/proc/self/net/unix").splitlines() if prefix in line]
    steps = [(job, rest[0]) for job, *rest in (name.split(".") for name in names) if job.isdecimal() and rest]
    ids, number = job_ids(), os.environ.get("SLURM_STEP_ID") if "SLURM_STEP_NUM_TASKS" in os.environ else None
    if any(step == number and not _is_outer(job) and (job in ids or len(ids) > 1) for job, step in steps):
        return None
    return (ids[0], BATCH) if (ids[0], str(BATCH_NUMBER)) in steps else None
