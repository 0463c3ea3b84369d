"""Figures that have no peer to compare with: locality, planning, memory and --preload."""

import statistics
import subprocess
import sys
import timeit

from pyrte import CpuSet, Topology
from pyrte.options import Options
from pyrte.placement.binding import Machine
from pyrte.placement.plan import Host, Request
from pyrte.placement.policy import Policy

PYRTE = [sys.executable, "-m", "pyrte"]
RESIDENT = "print(next(line.split()[1] for line in open('/proc/self/status') if line.startswith('VmRSS')))"
ALL_TO_ALL = """
from mpi4py import MPI
import os
comm = MPI.COMM_WORLD
for _ in range(3):
    comm.Alltoall(bytes(1000 * comm.size), bytearray(1000 * comm.size))
comm.Barrier()
if comm.rank == 0:
    paths = [f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd")]
    shared = [os.stat(path) for path in paths if os.path.exists(path) and "memfd:" in os.readlink(path)]
    print(sum({found.st_ino: found.st_blocks * 512 for found in shared}.values()))
"""


def output(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True, timeout=300).stdout


def seconds(function, *arguments, repeats=5):
    return statistics.median(timeit.repeat(lambda: function(*arguments), number=1, repeat=repeats))


def figures():
    topology = Topology.load("package:2 numa:4 l3:3 l2:8 l1:1 core:1 pu:2")
    names = {"locality": topology.locality, "a": CpuSet("370-371"), "b": CpuSet("382-383")}
    each = statistics.median(timeit.repeat("locality(a, b)", globals=names, number=10**6)) / 10**6
    yield f"`Topology.locality` on {len(topology.cpus)} CPUs", f"{each * 1e6:.3f} µs"

    for nodes in (1000, 10_000):
        request = Request([Host(f"n{number}", 100, "") for number in range(nodes)], Policy(Options()), [100 * nodes])
        taken = seconds(lambda own: own.plan([Machine(topology, topology.cpus.mask)] * len(own.hosts)), request)
        yield f"Planning {100 * nodes:,} ranks on {nodes:,} nodes", f"{taken:.2f} s"

    bare = int(output(sys.executable, "-c", RESIDENT))
    ranks = output(*PYRTE, "-n", "2", "-c", f"from mpi4py import MPI; MPI.COMM_WORLD.Barrier(); {RESIDENT}")
    yield "Resident memory that an idle rank adds", f"{(max(map(int, ranks.split())) - bare) * 1024 / 1e6:.1f} MB"
    shared = int(output(*PYRTE, "-n", "256", "-c", ALL_TO_ALL))
    yield "Shared memory of 256 ranks after Alltoall of 1 kB", f"{shared / 2**20:.0f} MiB"

    for flags in ([], ["--preload", "numpy"]):
        taken = seconds(output, *PYRTE, "-n", "16", *flags, "-c", "import numpy; from mpi4py import MPI")
        yield f"16 ranks that import NumPy, {'with' if flags else 'without'} `--preload`", f"{taken:.2f} s"


if __name__ == "__main__":
    print("| Case | Figure |\n|---|---:|")
    for case, figure in figures():
        print(f"| {case} | {figure} |")
