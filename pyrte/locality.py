"""How near two processes are."""

from __future__ import annotations

import enum


class Locality(enum.IntFlag):
    """What two processes share. The bits are independent, and an unset one may mean "unknown"."""

    CLUSTER = 1
    CU = 2
    SWITCH = 4
    NODE = 8
    BOARD = 16
    PACKAGE = 32
    SOCKET = 32
    NUMA = 64
    L3 = 128
    L2 = 256
    L1 = 512
    CORE = 1024
    HWTHREAD = 2048


SAME_NODE = Locality.CLUSTER | Locality.CU | Locality.SWITCH | Locality.NODE

_NAMES = {name.lower(): level for name, level in Locality.__members__.items()} | {
    "numanode": Locality.NUMA,
    "l3cache": Locality.L3,
    "l2cache": Locality.L2,
    "l1cache": Locality.L1,
    "pu": Locality.HWTHREAD,
    "machine": Locality.NODE,
}


def level_named(name: str) -> Locality | None:
    """A level by its name here, in Open MPI or in hwloc."""
    return _NAMES.get(name.lower())
