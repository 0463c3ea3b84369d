"""The allocation: its components, their nodes, and what the job has on each."""

from __future__ import annotations

import functools
import os
import re
lazy import subprocess

from pyrte.errors import PyrteError
from pyrte.placement import hostlist
from pyrte.placement.plan import distribute
from pyrte.slurm import origin


class Component:
    """A job, or one part of a heterogeneous job."""

    def __init__(self, job_id: str, group: int | None) -> None:
        self.job_id = job_id
        self.group = group
        self.nodes = hostlist.expand(self._require("SLURM_JOB_NODELIST"), "SLURM_JOB_NODELIST")

    def variable(self, name: str) -> str | None:
        return os.environ.get(name) if self.group is None else origin.group_variable(name, self.group)

    def _require(self, name: str) -> str:
        return self.variable(name) or origin.variable(name if self.group is None else f"{name}_HET_GROUP_{self.group}")

    def _per_node(self, name: str) -> list[int]:
        counts = hostlist.expand_counts(self._require(name))
        if len(counts) != len(self.nodes):
            raise PyrteError(
                f"expected {name} to have a count for each node of {hostlist.compress(self.nodes)}, "
                f'found "{self.variable(name)}": leave Slurm\'s variables as they are, and choose nodes with --host'
            )
        return counts

    def cpus(self) -> list[int]:
        return self._per_node("SLURM_JOB_CPUS_PER_NODE")

    def slots(self) -> list[int]:
        listed = self.variable("SLURM_TASKS_PER_NODE")
        if not listed or (self.group is None and _describes_a_step(listed)):
            return self._slots_from_a_step()
        return hostlist.expand_counts(listed)

    def _slots_from_a_step(self) -> list[int]:
        """The job's tasks, spread over its CPUs as Slurm would spread them."""
        fields = dict(re.findall(r"\b(NumTasks|CPUs/Task|NtasksPerN:B:S:C)=(\d+)", _describe(self.job_id)))
        width = int(fields.get("CPUs/Task") or self.variable("SLURM_CPUS_PER_TASK") or 1)
        room = [max(count // max(width, 1), 1) for count in self.cpus()]
        if per_node := int(fields.get("NtasksPerN:B:S:C", 0)):
            room = [per_node] * len(room)
        tasks = int(fields.get("NumTasks", 0))
        if tasks <= len(room):  # Slurm shows one task per node for a job that named no count
            return room
        return distribute(tasks, room, [tasks] * len(room), [1] * len(room))

    def asked_per_node(self) -> bool:
        """Whether the job asked for no generic resources but a count for each node, as with --gres."""
        return not re.search(
            r"TresPer(?:Job|Socket|Task)=\S*(?:gres|gpu)|NtasksPerTRES:?=?[1-9]", _describe(self.job_id)
        )

    def resources(self) -> dict[str, str]:
        """The generic resources, such as GPUs, of each node that has any, in the form that --gres takes."""
        found = {}
        for nodes, listed in re.findall(r"^\s*Nodes=(\S+) CPU_IDs=.* GRES=(\S+)", _describe(self.job_id), re.MULTILINE):
            if counted := _without_types(listed):
                found.update(dict.fromkeys(hostlist.expand(nodes, "scontrol show job"), counted))
        return found


def _without_types(listed: str) -> str:
    """From "gpu:a100:2(IDX:0-1),disk(CNT:3)" to "gpu:2,disk:3". A step may name a type only if its job did."""
    counts: dict[str, int] = {}
    for item in re.sub(r"\([^)]*\)", "", re.sub(r"\(CNT:(\d+)\)", r":\1", listed)).split(","):
        name, count = item.partition(":")[0], item.rpartition(":")[2]
        if count.isdecimal() and int(count):
            counts[name] = counts.get(name, 0) + int(count)
    return ",".join(f"{name}:{count}" for name, count in counts.items())


def _describes_a_step(tasks_per_node: str) -> bool:
    """srun overwrites the job's count with its own. For the shell of salloc, that depends on the site's options."""
    if "SLURM_STEP_NUM_TASKS" not in os.environ or origin.in_batch_script():
        return False
    return origin.step_id() is not None or tasks_per_node == "1"


def components() -> list[Component]:
    ids = origin.job_ids() if "SLURM_JOB_ID" in os.environ else [""]
    return [Component(job_id, group if len(ids) > 1 else None) for group, job_id in enumerate(ids)]


def slots() -> list[tuple[str, int]]:
    found: dict[str, int] = {}
    for component in components():
        for name, count in zip(component.nodes, component.slots(), strict=False):
            if name in found:
                raise PyrteError(
                    f"expected each component of the job on nodes of its own, found two on {name}: "
                    "start the ranks with srun, as in `srun python -m pyrte app : python -m pyrte app`"
                )
            found[name] = count
    return [(name, count) for name, count in found.items() if count]


def missing_here(node: str) -> str | None:
    """What the job has on `node`, which is this one, that this process's children may not get."""
    if origin.in_batch_script() or "SLURM_JOB_ID" not in os.environ:
        return None
    if not origin.inside_job():
        return "CPUs"
    (component,) = (component for component in components() if node in component.nodes)
    cpus = component.cpus()[component.nodes.index(node)]
    if len(os.sched_getaffinity(0)) < min(cpus, os.cpu_count() or cpus):
        return "CPUs"
    if not origin.step_id() or (resources := component.resources().get(node)) is None:
        return None
    alone = "," not in os.environ.get("SLURM_GTIDS", "")  # or each task may be bound to some of the step's
    return None if alone and resources == f"gpu:{os.environ.get('SLURM_GPUS_ON_NODE')}" else "GPUs"


def ask(*command: str) -> str:
    """What a command of Slurm prints, or nothing: a container may not have it."""
    try:
        done = subprocess.run(command, capture_output=True, errors="replace", stdin=subprocess.DEVNULL, timeout=20)
    except OSError, subprocess.TimeoutExpired:
        return ""
    return done.stdout


@functools.cache
def _describe(job_id: str) -> str:
    if not job_id.isdecimal():
        return ""
    # The id of a heterogeneous job's leader, or of an array's last task, brings up the others too.
    records = ask("scontrol", "--details", "show", "job", job_id).split("\n\n")
    return next((record for record in records if record.lstrip().startswith(f"JobId={job_id} ")), "")
