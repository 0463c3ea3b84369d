"""A machine's packages, NUMA nodes, caches, cores and hardware threads."""

from __future__ import annotations

import os

from pyrte._cpuset import CpuSet, LevelTable, format_ranges
from pyrte.errors import PyrteError
from pyrte.hardware import hwloc
from pyrte.locality import SAME_NODE, Locality

# In the order of hwloc.TYPES, with the prefixes of PMIx's locality strings.
LEVELS = {
    Locality.PACKAGE: "SK",
    Locality.L3: "L3",
    Locality.L2: "L2",
    Locality.L1: "L1",
    Locality.CORE: "CR",
    Locality.HWTHREAD: "HT",
    Locality.NUMA: "NM",
}


class Topology(LevelTable):
    """The objects of a whole machine, by hwloc's logical index, whichever CPUs this job may use."""

    def __init__(self, masks: list[list[int]], boards: int = 1) -> None:
        """`masks` has each object's CPUs, level by level in the order of LEVELS."""
        self.masks = masks
        self._objects = {
            level: [CpuSet.from_mask(mask) for mask in (_smallest_wins(row) if level == Locality.NUMA else row)]
            for level, row in zip(LEVELS, masks, strict=True)
        }
        self.cpus = CpuSet.from_mask(sum(cpus.mask for cpus in self._objects[Locality.HWTHREAD]))
        if boards > 1:
            self._objects[Locality.BOARD] = _boards(masks[0], boards)
        everywhere = SAME_NODE if boards > 1 else SAME_NODE | Locality.BOARD
        super().__init__(self._objects.values(), [int(level) for level in self._objects], everywhere, Locality)

    @classmethod
    def load(cls, source: str | os.PathLike[str] | None = None) -> Topology:
        """This machine, an hwloc XML file, or an hwloc synthetic string such as "pack:2 core:4 pu:2"."""
        return cls(hwloc.Query(None if source is None else os.fspath(source)).masks())

    def objects(self, level: Locality) -> list[CpuSet]:
        """Each object's CPUs. A level that spans the machine has one object."""
        if level in self._objects:
            return self._objects[level]
        return [self.cpus]

    def indexes(self, level: Locality, cpus: CpuSet) -> tuple[list[int], bool]:
        """The objects that meet the CPUs, and whether those objects cover them."""
        if level not in self._objects:
            return [0], True
        return self.touched(list(self._objects).index(level), cpus)

    def locality_string(self, cpus: CpuSet) -> str:
        """As in PMIx: SK0:L30:L22:L12:CR2:HT4-5:NM0."""
        touched = ((prefix, self.indexes(level, cpus)[0]) for level, prefix in LEVELS.items())
        return ":".join(prefix + format_ranges(indexes) for prefix, indexes in touched if indexes)


def _smallest_wins(masks: list[int]) -> list[int]:
    """NUMA nodes may overlap, as a GPU's memory does with its package's. A CPU's is the smallest."""
    own, taken = [0] * len(masks), 0
    for index in sorted(range(len(masks)), key=lambda index: masks[index].bit_count()):
        own[index] = masks[index] & ~taken
        taken |= masks[index]
    return own


def _boards(packages: list[int], count: int) -> list[CpuSet]:
    if not packages or len(packages) % count:
        raise PyrteError(f"boards={count} does not divide the node's {len(packages)} packages")
    size = len(packages) // count
    return [CpuSet.from_mask(sum(packages[start : start + size])) for start in range(0, len(packages), size)]
