"""Topology, against hwloc-calc."""

import os
import random
import subprocess
from pathlib import Path

import pytest
from harness import require_programs

from pyrte import CpuSet, Locality, PyrteError, Topology
from pyrte.hardware import sysfs

TYPES = {
    Locality.PACKAGE: "package", Locality.NUMA: "numa", Locality.L3: "l3cache", Locality.L2: "l2cache",
    Locality.L1: "l1cache", Locality.CORE: "core", Locality.HWTHREAD: "pu",
}  # fmt: skip
EVERYWHERE = Locality.CLUSTER | Locality.CU | Locality.SWITCH | Locality.NODE | Locality.BOARD
# Real machines as hwloc XML files, where a folder of them is at hand.
MACHINES = sorted(Path(os.environ["TEST_TOPOLOGIES"]).glob("*.xml")) if "TEST_TOPOLOGIES" in os.environ else []


def synthetic(seed):
    draw = random.Random(seed)
    levels = [name for name in ("pack", "l3", "l2", "l1d", "core") if draw.random() < 0.8] + ["pu"]
    levels.insert(draw.randrange(min(len(levels), 3)), "numa")
    return " ".join(f"{name}:{draw.choice((1, 2, 2, 3))}" for name in levels)


def intersecting(source, kind, sets):
    """For each set, the logical indexes of the objects that hwloc-calc says it meets."""
    questions = "".join(" ".join(f"pu:{cpu}" for cpu in cpus) + "\n" for cpus in sets)
    command = ["hwloc-calc", "-i", source, "--whole-system", "--quiet", "--pi", "--lo", "--intersect", kind]
    answers = subprocess.run(command, input=questions, capture_output=True, text=True).stdout.splitlines()
    answers = answers[-len(sets) :] or [""] * len(sets)  # after a banner; none if the machine lacks that level
    return [{int(index) for index in line.split(",") if index.isdigit()} for line in answers]


@pytest.mark.parametrize("source", [*map(str, MACHINES), *map(synthetic, range(12))], ids=os.path.basename)
def test_locality_and_overlap_agree_with_hwloc(source):
    require_programs("hwloc-calc")
    topology, draw = Topology.load(source), random.Random(0)
    cpus = [next(iter(thread)) for thread in topology.objects(Locality.HWTHREAD)]
    owners = {
        level: dict(zip(cpus, intersecting(source, kind, [[cpu] for cpu in cpus]), strict=True))
        for level, kind in TYPES.items()
    }
    nodes = owners[Locality.NUMA]
    sizes = {index: sum(index in own for own in nodes.values()) for index in set().union(*nodes.values())}
    owners[Locality.NUMA] = {
        cpu: set(sorted(own, key=lambda index: (sizes[index], index))[:1]) for cpu, own in nodes.items()
    }
    for _ in range(400):
        start = draw.randrange(len(cpus))
        near = cpus[start : start + draw.choice((1, 2, 4, 16, 64, 999))]
        a, b = (draw.sample(near, draw.randint(1, min(len(near), 3))) for _ in range(2))
        locality = overlap = EVERYWHERE
        for level, owner in owners.items():
            locality |= level * bool(set.intersection(*(owner[cpu] for cpu in a + b)))
            overlap |= level * any(owner[one] & owner[other] for one in a for other in b)
        assert (topology.locality(CpuSet(a), CpuSet(b)), topology.overlap(CpuSet(a), CpuSet(b))) == (
            locality,
            overlap,
        ), (a, b)


def test_locality_strings_and_boards():
    require_programs("hwloc-calc")
    topology = Topology.load("pack:4 numa:1 l3:1 l2:4 l1d:1 core:1 pu:2")
    assert topology.locality_string(CpuSet("4-5")) == "SK0:L30:L22:L12:CR2:HT4-5:NM0"
    assert topology.locality_string(CpuSet("7-8")) == "SK0-1:L30-1:L23-4:L13-4:CR3-4:HT7-8:NM0-1"
    boards = Topology(topology.masks, boards=2)
    assert [Locality.BOARD in boards.locality(CpuSet([0]), CpuSet([cpu])) for cpu in (8, 16)] == [True, False]
    with pytest.raises(PyrteError, match="cannot read the topology"):
        Topology.load("no-such-file.xml")


def test_sysfs_agrees_with_hwloc_on_this_machine():
    require_programs("hwloc-calc")
    assert sysfs.read_masks() == Topology.load().masks


def test_sysfs_numbers_objects_as_hwloc_does(tmp_path):
    """Two packages whose CPU numbers interleave, with siblings n and n + 4."""
    for cpu in range(8):
        package, core = ",".join(map(str, range(cpu % 2, 8, 2))), f"{cpu % 4},{cpu % 4 + 4}"
        files = {"topology/core_siblings_list": package, "topology/thread_siblings_list": core}
        for index, (level, kind, shared) in enumerate(
            ((1, "Data", core), (1, "Instruction", cpu), (3, "Unified", package))
        ):
            files |= {
                f"cache/index{index}/level": level,
                f"cache/index{index}/type": kind,
                f"cache/index{index}/shared_cpu_list": shared,
            }
        for name, value in {**files, "../online": "0-7", f"../../node/node{1 - cpu % 2}/cpulist": package}.items():
            path = Path(os.path.normpath(tmp_path / f"cpu/cpu{cpu}" / name))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{value}\n")
    topology = Topology(sysfs.read_masks(str(tmp_path)))
    assert topology.locality_string(CpuSet([6])) == "SK0:L30:L11:CR1:HT3:NM0"
    assert topology.locality_string(CpuSet([1])) == "SK1:L31:L12:CR2:HT4:NM1"


def test_a_job_runs_without_hwloc(lab):
    code = "import pyrte; print(pyrte.peer(0).locality, pyrte.peer(1).cpuset)"
    outputs = [lab.pyrte("-n", 2, "-c", code, env=env).succeed().stdout for env in ({}, {"PATH": "/nowhere"})]
    assert sorted(outputs[0].splitlines()) == sorted(outputs[1].splitlines())
