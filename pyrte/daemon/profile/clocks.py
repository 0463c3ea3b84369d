"""How a daemon's clock relates to its parent's. Nodes' clocks start at different times, and run at different rates."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from pyrte.wire import profiles
from pyrte.wire.tree import parent_of

if TYPE_CHECKING:
    from collections.abc import Callable

    from pyrte.daemon.node import Node
    from pyrte.wire.profiles import Track

ROUND_TRIPS = 8  # the quickest counts: it has the least room for error
SHORTEST_BASE = 10.0  # seconds between two comparisons from which a rate is worth more than their errors


class Clocks:
    def __init__(self, node: Node) -> None:
        self._tree = node.tree
        self._trips: list[tuple[float, float, float]] = []  # each one's duration, its middle, and the parent's time
        self._pairs: list[tuple[float, float]] = []  # for each comparison, one moment by both clocks
        self._waiting: list[Callable[[], object]] = []
        node.messages.on(profiles.time_wanted)(self._answer)
        node.messages.on(profiles.time_given)(self._answered)

    def compare(self, then: Callable[[], object] = bool) -> None:
        self._waiting.append(then)
        if len(self._waiting) == 1:
            self._ask()

    def _ask(self) -> None:
        self._tree.send(parent_of(self._tree.index), profiles.time_wanted(self._tree.index, time.monotonic()))

    def _answer(self, origin: int, asked: float) -> None:
        self._tree.send(origin, profiles.time_given(asked, time.monotonic()))

    def _answered(self, asked: float, answered: float) -> None:
        now = time.monotonic()
        self._trips.append((now - asked, (now + asked) / 2, answered))
        if len(self._trips) < ROUND_TRIPS:
            self._ask()
            return
        self._pairs.append(min(self._trips)[1:])
        waiting, self._waiting, self._trips = self._waiting, [], []
        for then in waiting:
            then()

    def move_to_parent(self, tracks: list[Track]) -> None:
        (own_first, first), (own_last, last) = self._pairs[0], self._pairs[-1]
        rate = (last - first) / (own_last - own_first) if own_last - own_first > SHORTEST_BASE else 1
        for track in tracks:
            track["scale"] *= rate
            track["shift"] = (track["shift"] - own_last) * rate + last
