"""What Slurm tells a process through its environment."""

from __future__ import annotations

import os

from pyrte.errors import PyrteError
from pyrte.hardware.network import node_identity

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pyrte.jobmap import NodeRecord

CLAIMED = "PYRTE_CLAIMED_STEP"  # set for a rank's children, which see its Slurm variables
PLUGIN = "PYRTE_NODE_PLACEMENT"  # a line of a placement file, from slurm/task_prolog.sh


def _variable(name: str) -> str:
    if name not in os.environ:
        raise PyrteError(f"this is a task of a Slurm step, but {name} is not set: start it with srun's environment")
    return os.environ[name]


def step_id() -> str | None:
    """Set only in a step. A batch script has a rank and a task count too, but not this variable."""
    if "SLURM_STEP_NUM_TASKS" not in os.environ:
        return None
    job = os.environ.get("SLURM_HET_JOB_ID") or os.environ.get("SLURM_JOB_ID_HET_GROUP_0") or _variable("SLURM_JOB_ID")
    return f"{job}.{_variable('SLURM_STEP_ID')}"


def in_unclaimed_step() -> bool:
    return step_id() not in (None, os.environ.get(CLAIMED))


class Step:
    """This task's view of its step."""

    def __init__(self) -> None:
        self.id = str(step_id())
        self.size = int(_variable("SLURM_STEP_NUM_TASKS"))
        self.rank = int(_variable("SLURM_PROCID"))
        self.local_ranks = sorted(int(rank) for rank in _variable("SLURM_GTIDS").split(","))
        self.starts_daemon = self.rank == self.local_ranks[0]
        self.node_count = int(_variable("SLURM_STEP_NUM_NODES"))
        self.socket_name = f"{os.geteuid()}-slurm-{self.id}-{_variable('SLURM_NODEID')}"
        # PMI_FD may be left over from a launcher further out.
        ours = os.environ.get("PMI_RANK") == str(self.rank) and os.environ.get("PMI_SIZE") == str(self.size)
        self.pmi_fd = int(os.environ["PMI_FD"]) if ours and "PMI_FD" in os.environ else None

    def nodes(self) -> tuple[list[str], int]:
        """The step's nodes, and which of them this is."""
        name = _variable("SLURMD_NODENAME")
        if self.node_count == 1:
            return [name], 0
        from pyrte.placement import hostlist

        names = hostlist.expand(_variable("SLURM_STEP_NODELIST"), "SLURM_STEP_NODELIST")
        if len(names) == self.node_count and len(set(names)) < len(names):  # components that share a node
            return names, int(_variable("SLURM_NODEID"))
        names = list(dict.fromkeys(names))  # under -m arbitrary a node is listed once per task
        return names, names.index(name)


def allocation() -> list[tuple[str, int]]:
    """The nodes of the allocation that this process runs in, with their slots."""
    if "SLURM_JOB_NODELIST" not in os.environ or os.environ.get(CLAIMED, "") == step_id():
        return []
    from pyrte.placement import hostlist

    names = hostlist.expand(_variable("SLURM_JOB_NODELIST"), "SLURM_JOB_NODELIST")
    # Inside a step, SLURM_TASKS_PER_NODE describes the step.
    tasks = None if step_id() else os.environ.get("SLURM_TASKS_PER_NODE")
    counts = hostlist.expand_counts(tasks or _variable("SLURM_JOB_CPUS_PER_NODE"))
    return [(name, count) for name, count in zip(names, counts, strict=False) if count]


def _add_known_place(record: NodeRecord) -> None:
    """Switch, CU and boards as far as Slurm and the plugin tell. Values inherited from another node do not count."""
    name = os.environ.get("SLURMD_NODENAME")
    path = os.environ.get("SLURM_TOPOLOGY_ADDR", "").split(".")
    if len(path) > 1 and path[-1] == name and path[-2]:
        record["switch"] = path[-2]
    if name and os.environ.get(PLUGIN):
        from pyrte.placement import sitefile, textfile

        sitefile.apply(sitefile.parse([(PLUGIN, textfile.split_words(os.environ[PLUGIN]))]), record, name)


def describe_node(daemon_id: str, index: int) -> NodeRecord:
    """This node's record, before any port is open and before a placement file is applied."""
    record: NodeRecord = {
        "id": daemon_id, "node": node_identity(), "hostname": os.uname().nodename, "port": 0, "addresses": [],
        "daemon": index, "switch": None, "cu": None, "boards": 1,
    }  # fmt: skip
    _add_known_place(record)
    return record
