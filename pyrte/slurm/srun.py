"""The srun commands with which pyrte starts steps of its own in an allocation."""

from __future__ import annotations

import os

from pyrte.placement import hostlist
from pyrte.slurm import job

# srun reads these as options. They describe the user's tasks, of which a daemon may start any number.
TASK_OPTIONS = (
    "SLURM_CPUS_PER_", "SLURM_GPUS", "SLURM_GRES", "SLURM_HINT", "SLURM_MEM_PER_", "SLURM_NCORES_PER_", "SLURM_NPROCS",
    "SLURM_NSOCKETS_PER_", "SLURM_NTASKS", "SLURM_OVERCOMMIT", "SLURM_THREADS", "SLURM_TRES_PER_", "SRUN_CPUS_PER_",
)  # fmt: skip
# And these say how to run one step, perhaps the one that the launcher is in.
STEP_OPTIONS = (
    "PMI_", "PMIX_", "SLURM_ARBITRARY_NODELIST", "SLURM_BCAST", "SLURM_CPU_BIND", "SLURM_DIST", "SLURM_EXACT",
    "SLURM_EXCLUSIVE", "SLURM_EXPORT_ENV", "SLURM_GPU_BIND", "SLURM_HOSTFILE", "SLURM_KILL_BAD_EXIT", "SLURM_LABELIO",
    "SLURM_MEM_BIND", "SLURM_MPI_TYPE", "SLURM_PTY_", "SLURM_REMOTE_CWD", "SLURM_RESV_PORTS", "SLURM_SEND_LIBS",
    "SLURM_SRUN_MULTI", "SLURM_STDERRMODE", "SLURM_STDINMODE", "SLURM_STDOUTMODE", "SLURM_TIMELIMIT", "SLURM_TRES_BIND",
    "SLURM_UNBUFFEREDIO", "SLURM_WAIT", "SLURM_WORKING_DIR", "SRUN_ERROR", "SRUN_EXPORT_ENV", "SRUN_INPUT",
    "SRUN_OUTPUT",
)  # fmt: skip
# From Slurm 23.11 this gives a step all that the job has on its nodes. Unlike the option, older versions ignore it.
EXTERNAL_LAUNCHER = "SLURM_EXTERNAL_LAUNCHER"
FIRST_WITH_EXTERNAL_LAUNCHER = (23, 11)


class Srun:
    """A step that runs a program once on each of `nodes`, beside whatever else runs there.

    It has the job's generic resources, or else `resources` on each node, in the form that --gres takes.
    """

    def __init__(self, component: job.Component, nodes: list[str], resources: str | None) -> None:
        self.nodes = hostlist.compress(nodes)
        self.options = ["--whole", "--overlap", "--mem=0", "--mpi=none", "--input=all", "--export=ALL", "--wait=0"]
        self.options += ["--kill-on-bad-exit=0", "--quiet", f"--nodelist={self.nodes}", f"--nodes={len(nodes)}"]
        if component.group is not None:
            self.options.append(f"--het-group={component.group}")
        items = resources.split(",") if resources else []
        gpus = sum(int(item[4:]) for item in items if item.startswith("gpu:"))
        if others := [item for item in items if not item.startswith("gpu:")]:
            self.options.append(f"--gres={','.join(others)}")
        if gpus:
            # Slurm may refuse --gres=gpu:N if other nodes of the job have fewer, so each GPU gets a task instead. The
            # node's first is bound to all of them, as --gpu-bind=none would lose CUDA_VISIBLE_DEVICES in 22.05.
            self.options += ["--gpus-per-task=1", f"--gpu-bind=per_task:{gpus}", "--overcommit"]
        self._tasks_per_node = max(gpus, 1)
        self.options += [f"--ntasks-per-node={self._tasks_per_node}", f"--ntasks={self._tasks_per_node * len(nodes)}"]
        self.environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(TASK_OPTIONS + STEP_OPTIONS)
            and not (component.group is None and _is_about_components(name))
        }
        self.environment[EXTERNAL_LAUNCHER] = "1"
        # Programs read these too, for instance to count their threads, so the ranks get them back.
        self.withheld = {name: value for name, value in os.environ.items() if name.startswith(TASK_OPTIONS)}
        if component.group is not None:
            suffix = f"_HET_GROUP_{component.group}"
            own = {name.removesuffix(suffix): value for name, value in self.withheld.items() if name.endswith(suffix)}
            self.withheld = {name: value for name, value in self.withheld.items() if "_GROUP_" in name} | own

    def command(self, *program: str) -> list[str]:
        if self._tasks_per_node == 1:
            return ["srun", *self.options, *program]
        # The other tasks leave at once. Slurm complains on their standard error that no GPU is left for them.
        first_only = '[ "$SLURM_LOCALID" != 0 ] || exec "$@" 2>&1'
        return ["srun", *self.options, "--error=/dev/null", "/bin/sh", "-c", first_only, "sh", *program]


def _is_about_components(name: str) -> bool:
    """A job that was submitted from a heterogeneous one has these variables, and srun would believe them."""
    return name.startswith("SLURM_") and any(
        part in name for part in ("_HET_SIZE", "_HET_GROUP_", "_PACK_SIZE", "_PACK_GROUP_")
    )


def restore(withheld: dict[str, str]) -> None:
    """In a daemon: replace what describes its own step by what the launcher had."""
    binding = ("SLURM_CPU_BIND", "SLURM_GPU_BIND", "SLURM_TRES_BIND")
    for name in [name for name in os.environ if name.startswith((*TASK_OPTIONS, *binding, EXTERNAL_LAUNCHER))]:
        if name != "SLURM_GPUS_ON_NODE":
            del os.environ[name]
    os.environ.update({name: value for name, value in withheld.items() if name != "SLURM_GPUS_ON_NODE"})


def for_daemons(nodes: list[str]) -> list[Srun]:
    """Steps that together give each of these nodes a task with all that the job has there."""
    steps, wanted = [], set(nodes)
    lines = (line.partition("=") for line in job.ask("scontrol", "show", "config").splitlines())
    config = {name.strip(): value.strip() for name, _, value in lines}
    version = tuple(int(part) for part in config.get("SLURM_VERSION", "").split(".")[:2] if part.isdecimal())
    old = version < FIRST_WITH_EXTERNAL_LAUNCHER
    for component in job.components():
        # There a step inherits --gpus and --gpus-per-task unless it asks for a count, the same on all its nodes.
        resources = component.resources() if old and not component.asked_per_node() else {}
        alike: dict[str | None, list[str]] = {}
        for node in component.nodes:
            if node in wanted:
                alike.setdefault(resources.get(node, "none") if resources else None, []).append(node)
        steps += [Srun(component, names, own) for own, names in alike.items()]
    if config.get("TaskPlugin") not in ("task/none", "(null)"):  # without a plugin, srun complains of the option
        for step in steps:
            step.options.append("--cpu-bind=none")
    return steps
