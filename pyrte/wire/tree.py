"""The protocol between a job's daemons, without sockets: routing, broadcast and numbered fences in a tree."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any

    Message = tuple[Any, ...]

FAN_OUT = 16
ROOT = 0
EVERYONE = 0  # the group of all daemons; the others are named by jobid


def parent_of(index: int) -> int:
    return (index - 1) // FAN_OUT


def children_of(index: int, count: int) -> range:
    return range(index * FAN_OUT + 1, min(index * FAN_OUT + FAN_OUT + 1, count))


def depth_of(index: int) -> int:
    return 0 if index == ROOT else 1 + depth_of(parent_of(index))


class Tree:
    """One daemon's part. `send(neighbour, packet)` must keep order; `deliver(message)` gets what is for here."""

    def __init__(
        self, index: int, count: int, send: Callable[[int, Message], None], deliver: Callable[[Message], None]
    ) -> None:
        self.index = index
        self.children = children_of(index, count)
        self._send = send
        self._deliver = deliver
        self._contributors = {EVERYONE: {index, *self.children}}  # per group: this daemon and its children
        self._fences: dict[Message, dict[int, list[Any]]] = {}

    def _towards(self, target: int) -> int:
        while target > self.index:
            if parent_of(target) == self.index:
                return target
            target = parent_of(target)
        return self.index if target == self.index else parent_of(self.index)

    def route(self, target: int, message: Message) -> None:
        if target == self.index:
            self._deliver(message)
        else:
            self._send(self._towards(target), ("route", target, message))

    def broadcast(self, message: Message, parcels: dict[int, Any] | None = None) -> None:
        """To every daemon, by way of the root, so that all see one order.

        With `parcels`, which only the root gives, each daemon gets its own (or None) as a last field.
        """
        if self.index == ROOT:
            self._descend(message, parcels)
        else:
            self._send(parent_of(self.index), ("up", message))

    def _descend(self, message: Message, parcels: dict[int, Any] | None) -> None:
        shares: dict[int, dict[int, Any]] = {neighbour: {} for neighbour in (self.index, *self.children)}
        for target, parcel in (parcels or {}).items():
            shares[self._towards(target)][target] = parcel
        for child in self.children:
            self._send(child, ("down", message, None if parcels is None else shares[child]))
        self._deliver(message if parcels is None else (*message, parcels.get(self.index)))

    def add_group(self, group: int, members: Iterable[int]) -> None:
        """Say which daemons take part in a group's fences."""
        self._contributors[group] = {self._towards(member) for member in members} & self._contributors[EVERYONE]

    def drop_group(self, group: int) -> None:
        del self._contributors[group]
        self._fences = {key: parts for key, parts in self._fences.items() if key[1] != group}

    def fence(self, name: str, group: int, number: int, items: list[Any]) -> None:
        """Contribute. When all members have, the root is delivered (name, group, number, everyone's items)."""
        self._collect(self.index, (name, group, number), items)

    def _collect(self, contributor: int, key: Message, items: list[Any]) -> None:
        if key[1] in self._contributors:
            self._fences.setdefault(key, {})[contributor] = items
            self._complete(key)

    def _complete(self, key: Message) -> None:
        if key not in self._fences or not self._contributors[key[1]] <= self._fences[key].keys():
            return
        items = [item for _, part in sorted(self._fences.pop(key).items()) for item in part]
        if self.index == ROOT:
            self._deliver((*key, items))
        else:
            self._send(parent_of(self.index), ("fence", key, items))

    def give_up_on(self, child: int) -> None:
        """Let fences complete without a lost child's subtree."""
        for contributors in self._contributors.values():
            contributors.discard(child)
        for key in list(self._fences):
            self._complete(key)

    def receive(self, neighbour: int, packet: Message) -> None:
        kind, *fields = packet
        if kind == "route":
            self.route(*fields)
        elif kind == "up":
            self.broadcast(*fields)
        elif kind == "down":
            self._descend(*fields)
        else:
            self._collect(neighbour, *fields)
