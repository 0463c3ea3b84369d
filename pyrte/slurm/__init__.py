"""What a process can learn about its Slurm job. Outside a job, nothing but this file is loaded."""

from __future__ import annotations

import os

from pyrte.hardware.network import node_identity
lazy from pyrte.placement import hostlist, sitefile, textfile
lazy from pyrte.slurm import job, origin
lazy from pyrte.slurm.origin import variable
lazy from pyrte.wire import pmi2

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pyrte.jobmap import NodeRecord

CLAIMED = "PYRTE_CLAIMED_STEP"  # set for a rank's children, which see its Slurm variables
PLUGIN = "PYRTE_NODE_PLACEMENT"  # a line of a placement file, from slurm/task_prolog.sh


def step_id() -> str | None:
    """The step of srun that this process descends from. Neither a batch script nor the shell of salloc has one."""
    if "SLURM_STEP_NUM_TASKS" not in os.environ:
        return None
    return origin.step_id()


def in_claimed_step() -> bool:
    return CLAIMED in os.environ and os.environ[CLAIMED] == step_id()


def in_unclaimed_step() -> bool:
    """Whether this process stands for a task that srun started, so that the other tasks run the same command."""
    if step_id() in (None, os.environ.get(CLAIMED)):
        return False
    return not origin.was_typed()


class Step:
    """This task's view of its step."""

    def __init__(self) -> None:
        self.id = str(step_id())
        self.size = int(variable("SLURM_STEP_NUM_TASKS"))
        self.rank = int(variable("SLURM_PROCID"))
        self.local_ranks = sorted(int(rank) for rank in variable("SLURM_GTIDS").split(","))
        self.starts_daemon = self.rank == self.local_ranks[0]
        self.node_count = int(variable("SLURM_STEP_NUM_NODES"))
        self.socket_name = f"{os.geteuid()}-slurm-{self.id}-{variable('SLURM_NODEID')}"
        self.pmi_fd = self._find_pmi()

    def _find_pmi(self) -> int | None:
        # PMI_FD may be left over from a launcher further out.
        ours = os.environ.get("PMI_RANK") == str(self.rank) and os.environ.get("PMI_SIZE") == str(self.size)
        if not ours or self.node_count == 1 or not os.environ.get("PMI_FD", "").isdecimal():
            return None
        fd = int(os.environ["PMI_FD"])
        return fd if pmi2.leads_to_slurm(fd) else None

    def nodes(self) -> tuple[list[str], int]:
        """The step's nodes, and which of them this is."""
        name = variable("SLURMD_NODENAME")
        if self.node_count == 1:
            return [name], 0
        names = hostlist.expand(variable("SLURM_STEP_NODELIST"), "SLURM_STEP_NODELIST")
        if len(names) == self.node_count and len(set(names)) < len(names):  # components that share a node
            return names, int(variable("SLURM_NODEID"))
        names = list(dict.fromkeys(names))  # under -m arbitrary a node is listed once per task
        return names, names.index(name)


def allocation() -> list[tuple[str, int]]:
    """The nodes of the allocation that this process runs in, with their slots. A rank's children have none."""
    if not ("SLURM_JOB_NODELIST" in os.environ or "SLURM_JOB_NODELIST_HET_GROUP_0" in os.environ) or in_claimed_step():
        return []
    return job.slots()


def leaf_switch(address: str, pattern: str, node: str) -> str | None:
    """From a node's place in Slurm's topology, such as "spine.leaf1.n3" with the pattern "switch.switch.node"."""
    if not address.endswith(f".{node}"):
        return None
    path = address.removesuffix(f".{node}")
    parts = path.split(".")
    levels = pattern.split(".")[:-1] if pattern else ["switch"] * len(parts)
    if levels[-1:] not in (["switch"], ["block"]) or not parts[-1]:  # a place on a ring or torus is no switch
        return None
    # Where names have dots, nothing tells where the leaf's begins. The whole path is as unique as that name.
    return parts[-1] if len(parts) == len(levels) else path.lstrip(".")


def _add_known_place(record: NodeRecord) -> None:
    """Switch, CU and boards as far as Slurm and the plugin tell. Values inherited from another node do not count."""
    name = os.environ.get("SLURMD_NODENAME")
    if not name:
        return
    address, pattern = (os.environ.get(f"SLURM_TOPOLOGY_{part}", "") for part in ("ADDR", "ADDR_PATTERN"))
    record["switch"] = leaf_switch(address, pattern, name)
    if os.environ.get(PLUGIN):
        sitefile.apply(sitefile.parse([(PLUGIN, textfile.split_words(os.environ[PLUGIN]))]), record, name)


def describe_node(daemon_id: str, index: int) -> NodeRecord:
    """This node's record, before any port is open and before a placement file is applied."""
    record: NodeRecord = {
        "id": daemon_id, "node": node_identity(), "hostname": os.uname().nodename, "port": 0, "addresses": [],
        "daemon": index, "switch": None, "cu": None, "boards": 1,
    }  # fmt: skip
    _add_known_place(record)
    return record
