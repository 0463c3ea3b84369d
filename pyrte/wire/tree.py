"""The protocol between a job's daemons, without sockets: routing, broadcast and numbered fences in a tree."""

# mypy: disable-error-code="empty-body"
from __future__ import annotations

from pyrte.wire.protocol import HandlersWithSender, message

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable

    from pyrte.wire.protocol import Kind
    from pyrte.wire.records import Contribution, InTree, ToDaemon, ToNeighbour, ToRoot

    FenceKey = tuple[object, ...]  # a contribution without its items

FAN_OUT = 16
ROOT = 0
EVERYONE = 0  # the group of all daemons; the others are named by jobid


@message
def routed(target: int, content: InTree) -> ToNeighbour:
    """On its way to one daemon."""


@message
def upward(content: ToDaemon) -> ToNeighbour:
    """A broadcast on its way to the root."""


@message
def downward(content: ToDaemon, scattered: bool) -> ToNeighbour:
    """A broadcast on its way from the root."""


@message
def gathered(content: Contribution) -> ToNeighbour:
    """The contributions of the sender's whole subtree to a fence."""


# These never reach a Tree. They are for whatever carries its packets.
@message
def hello(index: int) -> ToNeighbour:
    """A child tries one of its parent's addresses. The parent answers with a `heartbeat`."""


@message
def attach(index: int) -> ToNeighbour:
    """The child has chosen the connection that this comes by."""


@message
def heartbeat() -> ToNeighbour:
    """The sender is alive."""


@message
def suspension(suspended: bool) -> ToNeighbour:
    """While the sender is suspended, it sends no heartbeats."""


def parent_of(index: int) -> int:
    return (index - 1) // FAN_OUT


def children_of(index: int, count: int) -> range:
    return range(index * FAN_OUT + 1, min(index * FAN_OUT + FAN_OUT + 1, count))


def depth_of(index: int) -> int:
    return 0 if index == ROOT else 1 + depth_of(parent_of(index))


class Tree:
    """One daemon's part. `send(neighbour, packet)` must keep order; `deliver(content)` gets what is for here."""

    def __init__(
        self, index: int, count: int, send: Callable[[int, ToNeighbour], None], deliver: Callable[[InTree], None]
    ) -> None:
        self.index = index
        self.children = children_of(index, count)
        self._send = send
        self._deliver = deliver
        self._contributors: dict[object, set[int]] = {EVERYONE: {index, *self.children}}  # by group
        self._fences: dict[FenceKey, dict[int, Contribution]] = {}
        self.packets: HandlersWithSender[ToNeighbour, int] = HandlersWithSender()
        self.packets.on(routed)(lambda _, target, content: self._route(target, content))
        self.packets.on(upward)(lambda _, content: self.broadcast(content))
        self.packets.on(downward)(lambda _, content, scattered: self._descend(content, scattered))
        self.packets.on(gathered)(self._collect)

    def _towards(self, target: int) -> int:
        while target > self.index:
            if parent_of(target) == self.index:
                return target
            target = parent_of(target)
        return self.index if target == self.index else parent_of(self.index)

    def send(self, target: int, content: ToDaemon) -> None:
        self._route(target, content)

    def tell_root(self, content: ToRoot) -> None:
        self._route(ROOT, content)

    def _route(self, target: int, content: InTree) -> None:
        if target == self.index:
            self._deliver(content)
        else:
            self._send(self._towards(target), routed(target, content))

    def broadcast(self, content: ToDaemon) -> None:
        """To every daemon, by way of the root, so that all see one order."""
        if self.index == ROOT:
            self._descend(content, scattered=False)
        else:
            self._send(parent_of(self.index), upward(content))

    def scatter(self, content: ToDaemon) -> None:
        """The root's broadcast of a message whose last field is a dict by daemon. Each gets only its own entry."""
        self._descend(content, scattered=True)

    def tell_subtree(self, content: ToDaemon) -> None:
        """To this daemon and all below it, for when they are cut off from the root."""
        self._descend(content, scattered=False)

    def _descend(self, content: ToDaemon, scattered: bool) -> None:
        copies = dict.fromkeys((self.index, *self.children), content)
        if scattered:
            assert isinstance(content[-1], dict)
            shares: dict[int, dict[int, object]] = {neighbour: {} for neighbour in copies}
            for target, entry in content[-1].items():
                shares[self._towards(target)][target] = entry
            copies = {neighbour: _with_last_field(content, share) for neighbour, share in shares.items()}
        for child in self.children:
            self._send(child, downward(copies[child], scattered))
        self._deliver(copies[self.index])

    def add_group(self, group: int, members: Iterable[int]) -> None:
        """Say which daemons take part in a group's fences."""
        self._contributors[group] = {self._towards(member) for member in members} & self._contributors[EVERYONE]

    def contributors(self) -> set[int]:
        """This daemon, and those of its children that are not lost."""
        return self._contributors[EVERYONE]

    def drop_group(self, group: int) -> None:
        del self._contributors[group]
        self._fences = {key: parts for key, parts in self._fences.items() if key[1] != group}

    def fence(self, content: Contribution) -> None:
        """Contribute to a fence of the group that the message's first field names.

        When every member has contributed the same message, the root gets it once. If the last field is a list, it may
        differ between members, and the root gets all their items.
        """
        self._collect(self.index, content)

    def _collect(self, contributor: int, content: Contribution) -> None:
        if content[1] in self._contributors:
            key = content[:-1] if isinstance(content[-1], list) else content
            self._fences.setdefault(key, {})[contributor] = content
            self._complete(key)

    def _complete(self, key: FenceKey) -> None:
        if key not in self._fences or not self._contributors[key[1]] <= self._fences[key].keys():
            return
        parts = [part for _, part in sorted(self._fences.pop(key).items())]
        lists = [part[-1] for part in parts if isinstance(part[-1], list)]
        whole = _with_last_field(parts[0], [item for items in lists for item in items]) if lists else parts[0]
        if self.index == ROOT:
            self._deliver(whole)
        else:
            self._send(parent_of(self.index), gathered(whole))

    def give_up_on(self, child: int) -> None:
        """Let fences complete without a lost child's subtree."""
        for contributors in self._contributors.values():
            contributors.discard(child)
        for key in list(self._fences):
            self._complete(key)


def _with_last_field(content: Kind, value: object) -> Kind:
    return (*content[:-1], value)  # type: ignore[return-value]
