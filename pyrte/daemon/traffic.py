"""What the reports at a job's end have in common: the entries of the connection map, sizes, and files."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from pyrte.errors import PyrteError

if TYPE_CHECKING:
    from collections.abc import Iterable

    from pyrte.jobmap import JobMap
    from pyrte.wire.records import PathReport


class Entry(NamedTuple):
    source: int
    job: str | None  # the peer's, if it is another
    rank: int
    hostname: str
    transport: str
    interface: str | None
    state: str
    messages_sent: int
    bytes_sent: int
    reason: str | None

    @property
    def path(self) -> str:
        return f"{self.transport} {self.interface}" if self.interface else self.transport


def entries_in(job: JobMap, reported: dict[int, list[PathReport]]) -> list[Entry]:
    return [
        Entry(source, None if path[0] == job.jobid else f"{path[0]:08x}", *path[1:])
        for source, own in sorted(reported.items())
        for path in own
    ]


def write_report(path: str, pieces: Iterable[str]) -> None:
    try:
        with open(path, "w", encoding="utf-8", errors="backslashreplace") as file:
            file.writelines(pieces)
    except OSError as error:
        raise PyrteError(f"cannot write {path}: {error.strerror}") from None


def amount(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if size < 999.5 or unit == "TB":
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    raise AssertionError
