"""The picture of --report-bindings and --dry-run."""

from __future__ import annotations

from pyrte._cpuset import CpuSet, format_ranges
from pyrte.hardware.topology import Topology
from pyrte.locality import Locality


def draw_node(name: str, details: str, topology: Topology, ranks: list[tuple[int, int]]) -> str:
    """A row per rank: packages in brackets, cores between slashes, and B for each thread that it may use."""
    threads = topology.objects(Locality.HWTHREAD)
    cores = topology.objects(Locality.CORE) or threads
    packages = [
        [[thread.mask for thread in threads if thread <= core] for core in cores if core <= package]
        for package in topology.objects(Locality.PACKAGE) or [topology.cpus]
    ]
    rows: dict[int, list[int]] = {}
    for vpid, mask in ranks:
        rows.setdefault(mask, []).append(vpid)
    labels = {mask: f"rank{'s' * (len(vpids) > 1)} {format_ranges(vpids)}" for mask, vpids in rows.items()}
    width = min(max(map(len, labels.values()), default=0), 24)
    sizes = ", ".join(
        f"{count} {noun}{'s' * (count != 1)}"
        for count, noun in ((len(packages), "package"), (len(cores), "core"), (len(threads), "thread"))
    )
    lines = [f"{name}: {sizes}{details}"]
    for mask, label in labels.items():
        boxes = "".join(
            "[" + "/".join("".join("B" if thread & mask else "." for thread in core) for core in package) + "]"
            for package in packages
        )
        lines.append(f"  {label:{width}}  {boxes}  cpus {CpuSet.from_mask(mask)}")
    return "\n".join(lines) + "\n"


def describe_place(switch: str | None, cu: str | None) -> str:
    return "".join(f", {what} {name}" for what, name in (("switch", switch), ("CU", cu)) if name)
