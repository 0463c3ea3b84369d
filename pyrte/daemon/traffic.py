"""The entries of the connection map, which its text and its heat map both show."""

from __future__ import annotations

from typing import NamedTuple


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


def amount(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if size < 999.5 or unit == "TB":
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    raise AssertionError
