"""--info"""

from __future__ import annotations

import os
import platform
import subprocess
import sys
from importlib import metadata

from pyrte import slurm
from pyrte._cpuset import CpuSet
from pyrte.hardware import fabrics
from pyrte.hardware.hwloc import find_program
from pyrte.hardware.network import local_addresses
from pyrte.hardware.sysfs import read_text
from pyrte.hardware.topology import LEVELS, Topology
from pyrte.options import Options
from pyrte.version import PACKAGE, VERSION


def plugin_path() -> str:
    """A wheel has the plugin inside the package, a checkout beside it."""
    inside = f"{PACKAGE}/task_prolog.sh"
    return inside if os.path.exists(inside) else f"{os.path.dirname(PACKAGE)}/slurm/task_prolog.sh"


def _package(name: str, without: str) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return f"missing: {without}"


def _program(name: str, without: str) -> str:
    if find_program(name) is None:
        return f"missing: {without}"
    shown = subprocess.run([name, "--version"], capture_output=True, text=True, stdin=subprocess.DEVNULL)
    return f"{(shown.stdout.split() or ['unknown version'])[-1]} ({find_program(name)})"


def _slurm_place() -> str:
    if slurm.in_unclaimed_step() or slurm.in_claimed_step():
        return (
            f"in step {slurm.step_id()}, task {os.environ.get('SLURM_PROCID')} of {os.environ['SLURM_STEP_NUM_TASKS']}"
        )
    nodes = slurm.allocation()
    return (
        f"in an allocation of {len(nodes)} nodes with {sum(slots for _, slots in nodes)} slots"
        if nodes
        else "in no job"
    )


def describe(options: Options) -> str:
    topology, node = Topology.load(), slurm.describe_node("", 0)
    providers = fabrics.providers()
    yama = read_text("/proc/sys/kernel/yama/ptrace_scope") not in ("", "0", "1")
    sections = {
        "Versions": {
            "pyrte": f"{VERSION} ({PACKAGE})",
            "Python": f"{platform.python_version()} ({sys.executable})",
            "pyzmq": _package("pyzmq", "jobs cannot span nodes"),
            "NumPy": _package("numpy", "optional"),
            "mpi4py": _package("mpi4py", "only mpi4py.futures and mpi4py.util need it"),
            "hwloc": _program("hwloc-calc", "the topology is read from sysfs"),
        },
        f"Topology of {node['hostname']}": {
            **{str(level.name).lower(): str(sum(map(bool, topology.objects(level)))) for level in sorted(LEVELS)},
            "allowed CPUs": str(CpuSet(os.sched_getaffinity(0))),
            "switch": node["switch"] or "unknown",
            "CU": node["cu"] or "unknown",
        },
        "Interfaces": {
            f"{interface} {address}/{prefix}": "InfiniBand"
            if speed >= 10**8
            else f"{speed} Mb/s"
            if speed > 1
            else "speed unknown"
            for interface, address, prefix, speed in local_addresses(options.interfaces)
        }
        or {"none": "jobs cannot leave this node"},
        "Transports": {
            "allowed": ", ".join(options.transports),
            "sm": "large messages are copied twice: Yama forbids process_vm_readv" if yama else "available",
            "ofi": providers
            if isinstance(providers, str)
            else f"{', '.join(providers)}. {fabrics.advice(providers)}".strip(". "),
            "verbs": fabrics.describe_devices(),
            "tcp": "available",
        },
        "Slurm": {
            "srun": _program("srun", "use --host or --hostfile for several nodes"),
            "this process": _slurm_place(),
            "pyslurm": _package("pyslurm", "--write-placement uses sinfo"),
            "plugin": plugin_path(),
        },
    }
    return "".join(
        f"{title}\n" + "".join(f"  {name:14} {value}\n" for name, value in rows.items())
        for title, rows in sections.items()
    )
