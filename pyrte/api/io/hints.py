"""The hints that shape collective access, and the ranks that they choose as aggregators."""

from __future__ import annotations

from itertools import zip_longest

from pyrte import error_classes
from pyrte._fileio import NOWHERE
from pyrte.errors import MPIError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pyrte._engine import Members

_SMALLEST_BUFFER, _LARGEST_BUFFER = 1 << 20, 16 << 20  # by default. The smallest stays in a CPU's cache.
_BUFFER_PER_RANK = 64 << 10  # with less, the messages that fill a block cost more than its bytes
_LARGE_PIECE = 64 << 10
_SMALL_SPAN = 256 << 10  # ranks that share a page cache read this much sooner than they exchange it
_RANKS_PER_AGGREGATOR = 16
_NUMBERS = ("cb_buffer_size", "cb_nodes", "striping_unit")
_SWITCHES = ("romio_cb_read", "romio_cb_write")


def _positive(hints: dict[str, str], key: str) -> int:
    value = hints.get(key, "").strip()
    return int(value) if value.isdecimal() and len(value) < 19 else 0


def understood(hints: dict[str, str]) -> dict[str, str]:
    """MPI lets a hint that makes no sense be ignored, and programs pass those of other libraries."""
    known = {key: str(_positive(hints, key)) for key in _NUMBERS if _positive(hints, key)}
    if hints.get("collective_buffering") in ("true", "false"):
        known |= dict.fromkeys(_SWITCHES, "automatic" if hints["collective_buffering"] == "true" else "disable")
    return known | {key: hints[key] for key in _SWITCHES if hints.get(key) in ("enable", "disable", "automatic")}


def permissions(hints: dict[str, str]) -> int:
    value = hints.get("file_perm", "666")
    if not (value and set(value) <= set("01234567") and int(value, 8) <= 0o7777):
        raise MPIError(error_classes.ERR_INFO_VALUE, f"expected an octal mode in the hint file_perm, found {value!r}")
    return int(value, 8)


def ranks_by_node(members: Members) -> list[range] | list[list[int]]:
    records = {jobid: job.record for jobid, job in members.jobs.items()}
    if None in records.values():
        raise MPIError(error_classes.ERR_PROC_ABORTED, "a job of the communicator has ended")
    if len({node["node"] for record in records.values() for node in record.nodes}) == 1:
        return [range(members.size)]
    nodes: dict[object, list[int]] = {}
    for rank, name in enumerate(members.names):
        nodes.setdefault(records[name >> 32].node_of(name & 0xFFFFFFFF)["node"], []).append(rank)
    return list(nodes.values())


class Plan:
    """The file is cut into blocks of `width` bytes, which the aggregators take in turn. All ranks have the same."""

    def __init__(self, hints: dict[str, str], nodes: list[range] | list[list[int]]) -> None:
        self.hints = hints
        size, unit = sum(map(len, nodes)), int(hints["striping_unit"])
        default = min(max(size * _BUFFER_PER_RANK, _SMALLEST_BUFFER), _LARGEST_BUFFER)
        width = min(int(hints.get("cb_buffer_size", max(default, unit))), 1 << 30)
        self.width = width - width % unit if width >= unit else width
        self.reads, self.writes = wishes = [hints.get(key, "automatic") for key in _SWITCHES]
        # For reading and for writing: the pieces from which, and the span up to which, a rank does its own access.
        limits = {"enable": NOWHERE, "disable": 0, "automatic": max(_LARGE_PIECE, unit)}
        self.large_piece = [limits[wish] for wish in wishes]
        self.small_span = [_SMALL_SPAN if self.reads == "automatic" and len(nodes) == 1 else 0, 0]
        count = min(int(hints.get("cb_nodes", 0)), size)
        spread = []
        for ranks in nodes:
            own = -(-count // len(nodes)) if count else max(len(ranks) // _RANKS_PER_AGGREGATOR, 2)
            own = min(own, len(ranks))
            spread.append([ranks[index * len(ranks) // own] for index in range(own)])
        self.aggregators = [rank for turn in zip_longest(*spread) for rank in turn if rank is not None][: count or None]

    def in_effect(self) -> dict[str, str]:
        return self.hints | {
            "cb_buffer_size": str(self.width),
            "cb_nodes": str(len(self.aggregators)),
            "romio_cb_read": self.reads,
            "romio_cb_write": self.writes,
        }
