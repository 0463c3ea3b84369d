"""A job's shared memory on this node, and the facts about its ranks that decide how they use it."""

from __future__ import annotations

import os

from pyrte._cpuset import CpuSet
from pyrte._engine import Segment
from pyrte._linux import memory_file
from pyrte.errors import PyrteError
from pyrte.locality import Locality

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from pyrte.hardware.topology import Topology
    from pyrte.wire.records import Domain, SharedMemory

MOST_RANKS_WITHOUT_DOMAINS = 16


def is_oversubscribed(masks: list[int], allowed: int) -> bool:
    """Whether ranks with these CPU masks outnumber the node's CPUs, or those that they are bound to."""
    sharing: dict[int, int] = {}
    for mask in masks:
        sharing[mask] = sharing.get(mask, 0) + 1
    return len(masks) > allowed.bit_count() or any(count > mask.bit_count() for mask, count in sharing.items())


def find_domains(masks: list[int], load_topology: Callable[[], Topology]) -> list[Domain] | None:
    """Each rank's package, NUMA node and L3 cache."""
    if len(masks) <= MOST_RANKS_WITHOUT_DOMAINS:
        return None
    try:
        topology = load_topology()
    except PyrteError, OSError:  # domains only make collectives faster, so the job goes on without them
        return None

    def holder(level: Locality, mask: int) -> int:
        indexes, covered = topology.indexes(level, CpuSet.from_mask(mask))
        return indexes[0] if covered and len(indexes) == 1 else -1

    return [(holder(Locality.PACKAGE, mask), holder(Locality.NUMA, mask), holder(Locality.L3, mask)) for mask in masks]


class JobSegment:
    """It has no ranks until `create`, as for a job that has none on this node."""

    def __init__(self) -> None:
        self.description: SharedMemory = {"vpids": [], "oversubscribed": False, "domains": None, "failure": None}
        self._fd = -1

    def create(self, jobid: int, vpids: list[int], oversubscribed: bool, domains: list[Domain] | None) -> None:
        fd, failure = memory_file(f"pyrte-{jobid:08x}"), None
        os.fchmod(fd, 0o600)
        try:
            # The ranks have this process's limits. Trying the mapping here decides for all of them alike.
            Segment(os.dup(fd), len(vpids))
            self._fd = fd
        except OSError as error:
            os.close(fd)
            failure = f"cannot map shared memory: {error.strerror} (see `ulimit -v` and `ulimit -f`)"
        self.description = {"vpids": vpids, "oversubscribed": oversubscribed, "domains": domains, "failure": failure}

    def share(self) -> list[int]:
        """A descriptor to give away, if there is shared memory."""
        return [] if self._fd < 0 else [os.dup(self._fd)]

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
            self._fd = -1
