"""How a control message is declared, built and handled, so that mypy checks both of its ends.

A message is declared by a function that has no body. Its parameters are the fields, and its return type says who may
receive it (see records.pyi). For a request the return type is `Call[R]`, where R is the type of the reply.

    @message
    def probe(wave: int) -> ToRank: ...

    rank.send(to_rank.probe(7))                  # builds the tuple ("probe", 7)
    handlers.on(to_rank.probe)(self._on_probe)   # the handler takes the same fields, by the same names
"""

from __future__ import annotations

from pyrte.errors import PyrteError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Concatenate, Generic, ParamSpec, TypeVar

    from pyrte.wire.records import Packet

    Fields = ParamSpec("Fields")
    Kind = TypeVar("Kind", bound=Packet)
    Built = TypeVar("Built", bound=Packet, covariant=True)
    Sender = TypeVar("Sender")
    T = TypeVar("T")
else:  # Importing typing would add a tenth to the time that a job takes to start.
    Fields = Kind = Built = Sender = T = None

    class Generic:
        def __class_getitem__(cls, _):
            return cls


__all__ = [
    "Fds",
    "Fields",
    "Generic",
    "Handlers",
    "HandlersWithSender",
    "Kind",
    "Malformed",
    "Message",
    "T",
    "Table",
    "message",
]


class Malformed(PyrteError):
    """What arrived is not a message that the receiver takes."""


class Fds(list[int]):
    """File descriptors, as the last field of a message on a node. Sending the message closes them in the sender."""


class Message(Generic[Fields, Built]):
    """A declared message. Calling it with the fields builds one."""

    def __init__(self, declaration: Callable[Fields, Built]) -> None:
        code = declaration.__code__
        self.name = code.co_name
        self.fields = code.co_varnames

    def __call__(self, /, *values: Fields.args, **named: Fields.kwargs) -> Built:
        if named:
            return (self.name, *values, *(named[field] for field in self.fields[len(values) :]))  # type: ignore[return-value]
        return (self.name, *values)  # type: ignore[return-value]

    def matches(self, packet: object) -> bool:
        return type(packet) is tuple and len(packet) == len(self.fields) + 1 and packet[0] == self.name


message = Message


class Table:
    """Handlers by the name of their message. The subclasses say what a handler's signature must be."""

    def __init__(self, load_more: Callable[[], object] = bool) -> None:
        """`load_more` is called for a message that has no handler yet, and may add one."""
        self._entries: dict[str, tuple[tuple[str, ...], Callable[..., object]]] = {}
        self._load_more = load_more

    def _adder(self, declared: Message[..., Packet]) -> Callable[[Callable[..., object]], None]:
        """Adding a handler takes two calls, because mypy would not count its parameters if one call took both."""
        assert declared.name not in self._entries, f"{declared.name} has a handler already"
        return lambda handler: self._entries.__setitem__(declared.name, (declared.fields, handler))

    def _call(self, packet: Packet, *leading: object) -> None:
        if type(packet) is not tuple or not packet or type(name := packet[0]) is not str:
            raise Malformed(f"expected a control message, found {packet!r:.80}")
        if name not in self._entries:
            self._load_more()
            if name not in self._entries:
                raise Malformed(f'got the unknown control message "{name:.80}": is one version of pyrte everywhere?')
        fields, handler = self._entries[name]
        if len(packet) != len(fields) + 1:
            raise Malformed(
                f'expected the control message "{name}" to have the fields ({", ".join(fields)}), found '
                f"{len(packet) - 1}: is one version of pyrte everywhere?"
            )
        handler(*leading, *packet[1:])


class Handlers(Table, Generic[Kind]):
    """Each handler takes its message's fields."""

    def on(self, declared: Message[Fields, Kind]) -> Callable[[Callable[Fields, object]], None]:
        return self._adder(declared)

    def dispatch(self, packet: Packet) -> None:
        self._call(packet)


class HandlersWithSender(Table, Generic[Kind, Sender]):
    """Each handler takes whoever sent the message, and then its fields."""

    def on(self, declared: Message[Fields, Kind]) -> Callable[[Callable[Concatenate[Sender, Fields], object]], None]:
        return self._adder(declared)

    def dispatch(self, sender: Sender, packet: Packet) -> None:
        self._call(packet, sender)
