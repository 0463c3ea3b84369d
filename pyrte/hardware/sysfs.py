"""The table that hwloc-calc would give, read from sysfs where hwloc is not installed."""

from __future__ import annotations

import os

from pyrte._cpuset import CpuSet


def read_text(path: str) -> str:
    """A sysfs or procfs value; empty if the kernel has none."""
    try:
        with open(path) as file:
            return file.read().strip()
    except OSError:
        return ""


def _numbered(folder: str, prefix: str) -> list[str]:
    names = os.listdir(folder) if os.path.isdir(folder) else []
    numbers = sorted(int(name[len(prefix) :]) for name in names if name.removeprefix(prefix).isdecimal())
    return [f"{folder}/{prefix}{number}" for number in numbers]


def read_masks(root: str = "/sys/devices/system") -> list[list[int]]:
    online = CpuSet(read_text(f"{root}/cpu/online") or os.sched_getaffinity(0))

    def mask(path: str) -> int:
        return CpuSet(read_text(path)).mask & online.mask

    # Per CPU: its package, L3, L2, L1, core and thread.
    rows = {}
    for cpu in online:
        base = f"{root}/cpu/cpu{cpu}"
        caches = {
            read_text(f"{cache}/level"): mask(f"{cache}/shared_cpu_list")
            for cache in _numbered(f"{base}/cache", "index")
            if read_text(f"{cache}/type") != "Instruction"
        }
        package, core = mask(f"{base}/topology/core_siblings_list"), mask(f"{base}/topology/thread_siblings_list")
        rows[cpu] = [package, *(caches.get(level, 0) for level in "321"), core, 1 << cpu]
    nodes = [mask(f"{node}/cpulist") for node in _numbered(f"{root}/node", "node")] or [online.mask]

    # hwloc numbers objects depth first, and orders an object's children by their lowest CPU.
    def path_from_the_top(cpu: int) -> list[int]:
        around = {mask for mask in rows[cpu] + nodes if mask >> cpu & 1}
        return [mask & -mask for mask in sorted(around, key=int.bit_count, reverse=True)]

    order = sorted(online, key=path_from_the_top)
    levels = [list(dict.fromkeys(rows[cpu][level] for cpu in order if rows[cpu][level])) for level in range(6)]
    return [*levels, list(dict.fromkeys(node for cpu in order for node in nodes if node >> cpu & 1))]
