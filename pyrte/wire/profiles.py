"""The messages of --profile."""

# mypy: disable-error-code="empty-body"
from __future__ import annotations

from pyrte.wire.protocol import message

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import TypedDict

    from pyrte.wire.protocol import Fds
    from pyrte.wire.records import FromRank, ToDaemon

    Extreme = tuple[float, int]  # seconds, and the rank that has them
    BlameKey = tuple[int, str, int, int]  # the site that waited, the fault, the culprit, and the culprit's site or 0

    class SiteTally(TypedDict):
        """Sums over the ranks, but for the extremes."""

        label: str  # the call, the line and the file, with a space between them
        ranks: int
        calls: int
        bytes: int
        seconds: float
        waiting: float
        pickling: float
        most_seconds: Extreme
        most_pickling: Extreme

    class BlameTally(TypedDict):
        ranks: int  # that waited
        seconds: float
        most_seconds: Extreme

    class Track(TypedDict):
        """A rank's timeline. A time t of it is `t * scale + shift` by the clock of the daemon that has the track."""

        vpid: int
        scale: float
        shift: float
        started: float
        calls: int  # with those for which `events` had no room
        sites: list[int]  # the ids of those that the events give by their index
        events: bytes

    class Tally(TypedDict):
        """The profile of some ranks. Without tracks, its size does not depend on how many they are."""

        ranks: int
        computing: float
        waiting: float
        transferring: float
        pickling: float
        least_computing: Extreme
        most_computing: Extreme
        sites: dict[int, SiteTally]
        blames: dict[BlameKey, BlameTally]
        tracks: list[Track]


@message
def ledger_opened(fds: Fds) -> FromRank:
    """The memory in which the rank keeps its profile."""


@message
def collect_profile() -> ToDaemon:
    """Asks each daemon to send its parent a `subtree_profile`."""


@message
def subtree_profile(origin: int, tally: Tally | None) -> ToDaemon:
    """Its times are by the receiver's clock. None if no rank there has kept a profile."""


@message
def time_wanted(origin: int, asked: float) -> ToDaemon:
    """A child compares its clock with its parent's."""


@message
def time_given(asked: float, answered: float) -> ToDaemon:
    """The first time is the child's, and the second the parent's."""
