"""--dry-run"""

from __future__ import annotations

import os

from pyrte import slurm
from pyrte._cpuset import CpuSet
from pyrte.hardware import hwloc
from pyrte.hardware.topology import Topology
from pyrte.launch.launcher import make_request
from pyrte.options import Options, Program
from pyrte.placement import sitefile
from pyrte.placement.binding import Machine
from pyrte.placement.hosts import is_here
from pyrte.placement.picture import describe_place, draw_node


def describe(options: Options, programs: list[Program]) -> str:
    """No other host is asked: each is taken to be like this machine, or like hwloc's pretended one."""
    request, topology = make_request(options, programs), Topology.load()
    alone = len(request.hosts) == 1 and is_here(request.hosts[0]) and not hwloc.pretended_source()
    machine = Machine(topology, (CpuSet(os.sched_getaffinity(0)) if alone else topology.cpus).mask)
    places = sitefile.read(options.placement) if options.placement else {}
    blank = slurm.describe_node("", 0)
    pictures = []
    for host, placed in zip(request.hosts, request.plan([machine] * len(request.hosts)), strict=True):
        record = blank.copy()
        if not is_here(host):
            record.update({"hostname": host.name, "switch": None, "cu": None, "boards": 1})
        sitefile.apply(places, record, host.name, packages=len(topology.masks[0]))
        if placed:
            ranks = [(vpid, mask) for vpid, _, mask in placed]
            pictures.append(draw_node(host.name, describe_place(record["switch"], record["cu"]), topology, ranks))
    return "".join(pictures)
