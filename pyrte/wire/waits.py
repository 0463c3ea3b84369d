"""Asking ranks what they wait for, for --stacks and --timeout."""

# mypy: disable-error-code="empty-body"
from __future__ import annotations

from pyrte.wire.protocol import message

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pyrte.wire.records import FromRank, ToRank

ANSWER_WITHIN = 1.0  # seconds. A rank that computes does not answer.


@message
def describe_waits() -> ToRank:
    """Asks for a `waits_for` of each call that is blocked."""


@message
def waits_for(what: str, place: str) -> FromRank:
    """In the words of a deadlock report. The place is the program's file and line."""
