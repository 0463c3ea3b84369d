"""Reaching a job that has no network port, from a login node. Slurm knows if it runs, and lets only its user in."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING
lazy import subprocess

from pyrte.errors import PyrteError

if TYPE_CHECKING:
    from pyrte.wire.records import SlurmJob

PATIENCE = 30


def this_job() -> SlurmJob:
    """The Slurm job that this process is in, with all the names that its user may know it by."""
    own = os.environ["SLURM_JOB_ID"]
    names = [own]
    if "SLURM_ARRAY_TASK_ID" in os.environ:
        names.insert(0, f"{os.environ.get('SLURM_ARRAY_JOB_ID')}_{os.environ['SLURM_ARRAY_TASK_ID']}")
    if "SLURM_STEP_NUM_TASKS" in os.environ and os.environ.get("SLURM_STEP_ID", "").isdecimal():
        names += [f"{name}.{os.environ['SLURM_STEP_ID']}" for name in names]
    node = os.environ.get("SLURMD_NODENAME") or os.uname().nodename
    return {"id": own, "names": names, "node": node, "cluster": os.environ.get("SLURM_CLUSTER_NAME", "")}


def _run(*command: str) -> str:
    # The variables of another allocation, and the user's defaults, would change what these commands select.
    environment = {
        name: value
        for name, value in os.environ.items()
        if name.startswith("SLURM_CONF") or not name.startswith(("SLURM_", "SQUEUE_", "SRUN_"))
    }
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", env=environment, timeout=PATIENCE
        )
    except OSError as error:
        raise PyrteError(f"cannot run {command[0]}: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise PyrteError(f"{command[0]} gave no answer within {PATIENCE} s") from None
    if done.returncode:
        raise PyrteError(f"{command[0]} failed: {done.stderr.strip()}")
    return done.stdout


def states(jobs: list[SlurmJob]) -> list[str | None]:
    """Each job's state, such as RUNNING; empty if it is over, and None if this host's Slurm cannot tell."""
    if not jobs:
        return []
    try:
        rows = _run("squeue", "--noheader", "--all", f"--user={os.getuid()}", "--format=%A %T").splitlines()
        settings = (line.split() for line in _run("scontrol", "show", "config").splitlines())
    except PyrteError:
        return [None] * len(jobs)
    known = dict(row.partition(" ")[::2] for row in rows)
    cluster = next((words[-1] for words in settings if words[:1] == ["ClusterName"]), None)  # several may share a home
    return [known.get(job["id"], "") if job["cluster"] == cluster else None for job in jobs]


def run_beside(job: SlurmJob, *command: str) -> str:
    """The output of a command on the job's node, in a step that takes nothing from the job."""
    options = "--overlap", "--nodes=1", "--ntasks=1", "--mem=0", "--gres=none", "--mpi=none", "--export=ALL", "--quiet"
    return _run(
        "srun", f"--jobid={job['id']}", f"--nodelist={job['node']}", "--job-name=pyrte-stacks", *options, *command
    )
