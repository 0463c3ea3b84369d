"""Reaching a daemon's gateway: all of its addresses are raced, and the handshake says who answered."""

from __future__ import annotations

import errno
import socket
from functools import cached_property

from pyrte import error_classes, home
from pyrte.errors import PyrteError
from pyrte.hardware.network import candidate_paths, family_of, local_addresses, node_identity
from pyrte.wire import handshake
from pyrte.wire.channel import decode, encode, gateway_name, local_address, pid_of_other_end
from pyrte.wire.stream import Stream

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from pyrte.jobmap import Address, Contact
    from pyrte.wire.handshake import Script
    from pyrte.wire.loop import Loop
    from pyrte.wire.protocol import T
    from pyrte.wire.records import Call, JobNews, Request, ToGateway

    Path = tuple[str, str, int]  # local interface, remote address ("" for the Unix socket), speed class
    Signer = Callable[[Request | ToGateway], Script[None]]  # makes the rest of the handshake

WAIT_FOR_BETTER = 0.3  # how long a working path waits for a better one


class Unreachable(PyrteError):
    """No path led to the daemon. If `gone`, its address refused, or answered as another job.

    If `transient`, one of the two daemons was only too busy.
    """

    def __init__(self, text: str, gone: bool = False, transient: bool = False) -> None:
        super().__init__(text)
        self.gone = gone
        self.transient = transient


class Dialer:
    def __init__(self, loop: Loop, interfaces: list[str] | None, timeout: float, encrypt: str = "auto") -> None:
        self.loop = loop
        self.encrypt = encrypt
        self.timeout = timeout
        self.node = node_identity()
        self.interfaces = interfaces
        self.failed_paths: dict[tuple[str, str], str] = {}  # (daemon id, address) -> why; nobody waits for these

    @cached_property
    def addresses(self) -> list[Address]:
        return local_addresses(self.interfaces)

    def paths_to(self, contact: Contact, network: bool) -> list[Path]:
        if contact["node"] == self.node:
            return [("lo", "127.0.0.1" if network else "", 0)]
        paths = candidate_paths(self.addresses, contact["addresses"]) if contact["port"] else []
        return [path for path in paths if path[0]] or paths if self.interfaces else paths

    def call(
        self, contact: Contact, request: Call[T], done: Callable[[T, list[int]], object],
        refused: Callable[[int, str], object], failed: Callable[[Unreachable], object],
    ) -> Race:  # fmt: skip
        """Make one request of another daemon of this user. `done` gets the reply, or `refused` the daemon's error."""

        def answered(stream: Stream, data: bytes) -> None:
            fds, stream.fds = stream.fds, []
            stream.close()
            error, value = decode(data)
            if error == error_classes.SUCCESS:
                done(value, fds)
            else:
                refused(error, value)

        return self._open(contact, request, answered, failed, patient=False)

    def subscribe(
        self, contact: Contact, purpose: ToGateway, heard: Callable[[Stream, JobNews], object],
        failed: Callable[[Unreachable], object],
    ) -> None:  # fmt: skip
        """Have `heard` called with each message that the daemon sends, until it closes the stream."""

        def received(stream: Stream, data: bytes) -> None:
            heard(stream, decode(data))
            if stream.socket.fileno() >= 0:  # by way of the loop, or a long backlog would overflow the stack
                stream.run(handshake.read_frame(), lambda more: self.loop.after(0, lambda: received(stream, more)))

        self._open(contact, purpose, received, failed, patient=True)

    def _open(
        self, contact: Contact, first: Request | ToGateway, answered: Callable[[Stream, bytes], object],
        failed: Callable[[Unreachable], object], patient: bool,
    ) -> Race:  # fmt: skip
        def broke(error: Exception) -> None:
            if isinstance(error, handshake.Rejected):
                failed(Unreachable(f"cannot reach {contact['hostname']}: {error}"))
            else:
                failed(Unreachable(f"the job on {contact['hostname']} has ended", True))

        def send(stream: Stream, _interface: str, signed: Signer, _encrypted: bool) -> None:
            stream.failed = broke
            stream.keep_alive(self.timeout)
            stream.run(_exchange(signed(first)), lambda data: answered(stream, data))

        return Race(self, contact, None, False, send, lambda error, _: error is None or failed(error), patient)


def _exchange(request: Script[None]) -> Script[bytes]:
    yield from request
    return (yield from handshake.read_frame())


class Race:
    """Tries every path. `won` gets the best that works; with `stripe`, one per interface of that class.

    With it, `won` gets the interface, the way to make a request, and whether that will be encrypted.

    A `patient` race outlasts the timeout while a connection stands: the daemon behind it is suspended or busy.
    """

    def __init__(
        self, dialer: Dialer, contact: Contact, family_key: bytes | None, stripe: bool,
        won: Callable[[Stream, str, Signer, bool], object],
        over: Callable[[Unreachable | None, list[tuple[str, str]]], object], patient: bool,
    ) -> None:  # fmt: skip
        self._dialer, self._contact, self._stripe, self._won, self._over = dialer, contact, stripe, won, over
        self._pending: dict[Path, Stream] = {}
        self._verified: dict[Path, tuple[Stream, bytes]] = {}
        self._errors: dict[Path, Exception] = {}
        self._timer = dialer.loop.after(dialer.timeout, self._wait_on if patient else self._conclude)
        self._starting = True
        paths, same_host = dialer.paths_to(contact, stripe), contact["node"] == dialer.node
        self._wish = handshake.SAME_HOST if same_host else handshake.ELSEWHERE
        if handshake.wants_tls(dialer.encrypt, same_host) and paths and paths[0][1]:
            self._wish = handshake.WANTS_TLS
        try:
            self._kind, self._key = (
                (handshake.SAME_UID, b"") if paths and not paths[0][1]
                else (handshake.FAMILY_KEY, family_key) if family_key
                else (handshake.USER_KEY, home.user_key())
            )  # fmt: skip
        except PyrteError as error:
            self._timer.cancel()
            over(Unreachable(str(error)), [])
            return
        for path in paths:
            self._try(path)
        self._starting = False
        self._review()

    def _try(self, path: Path) -> None:
        sock = None
        try:
            sock = socket.socket(family_of(path[1]) if path[1] else socket.AF_UNIX)
            sock.setblocking(False)
            if path[1]:
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                sock.connect((path[1], self._contact["port"]))
            else:
                sock.connect(local_address(gateway_name(self._contact["id"])))
                if pid_of_other_end(sock) is None:
                    raise handshake.Rejected("it belongs to another user")
        except (OSError, handshake.Rejected) as error:
            if not (path[1] and isinstance(error, BlockingIOError)):
                if sock is not None:
                    sock.close()
                self._errors[path] = error
                return
        assert sock is not None
        stream = self._pending[path] = Stream(self._dialer.loop, sock, lambda error: self._settle(path, error))
        script = handshake.challenge(self._contact["id"], self._kind, self._key, self._wish)
        stream.run(script, lambda said: self._settle(path, said))

    def _settle(self, path: Path, outcome: bytes | Exception) -> None:
        stream = self._pending.pop(path)
        if isinstance(outcome, Exception):
            self._errors[path] = outcome
        else:
            if not self._verified:
                self._timer.cancel()
                self._timer = self._dialer.loop.after(WAIT_FOR_BETTER, self._conclude)
            self._verified[path] = stream, outcome
        self._review()

    def _review(self) -> None:
        if self._starting:
            return
        best = max((path[2] for path in self._verified), default=None)
        awaited = [
            path for path in self._pending
            if best is None or (
                path[2] + self._stripe > best and (self._contact["id"], path[1]) not in self._dialer.failed_paths
            )
        ]  # fmt: skip
        if not awaited:
            self._conclude()

    def _wait_on(self) -> None:
        for path, stream in list(self._pending.items()):
            if stream.has_written:
                stream.keep_alive(self._dialer.timeout)
            else:
                stream.close()
                self._settle(path, TimeoutError("no answer"))

    def _conclude(self) -> None:
        self._timer.cancel()
        best = max((path[2] for path in self._verified), default=0)
        for path, stream in self._pending.items():
            stream.close()
            if path[2] >= best:
                self._errors[path] = TimeoutError("no answer")
        self._pending = {}
        used: set[str] = set()
        for path, (stream, transcript) in sorted(self._verified.items(), key=lambda item: (":" in item[0][1], item[0])):
            interface = path[0] or self._interface_of(stream.socket)
            if path[2] < best or interface in used or (used and not self._stripe):
                stream.close()
                continue
            used.add(interface)
            self._won(stream, interface, self._signer(transcript), handshake.uses_tls(transcript))
        failures = [(path, getattr(error, "strerror", None) or str(error)) for path, error in self._errors.items()]
        self._dialer.failed_paths.update({(self._contact["id"], path[1]): reason for path, reason in failures})
        passed_over = [
            (path[0], f"{path[1]}: {reason}") for path, reason in failures if path[0] and path[0] not in used
        ]
        self._over(None if used else self._failure(failures), passed_over)

    def _signer(self, transcript: bytes) -> Signer:
        return lambda request: handshake.submit(transcript, self._key, encode(request))

    def _interface_of(self, sock: socket.socket) -> str:
        source = sock.getsockname()[0]
        return next((own[0] for own in local_addresses() if own[1] == source), "lo")

    def _failure(self, failures: list[tuple[Path, str]]) -> Unreachable:
        contact = self._contact
        tried = "; ".join(
            f"{path[1] or 'its local socket'}{f' by {path[0]}' * bool(path[0] and path[1])}: {reason}"
            for path, reason in failures
        )
        if not failures:
            theirs = ", ".join(address[1] for address in contact["addresses"]) or "none"
            tried = (
                f"no address of it is usable from here (it has {theirs})" if contact["port"] else "it has no open port"
            )
        kinds = [type(error) for error in self._errors.values()]
        gone = handshake.Rejected not in kinds and any(
            kind in (ConnectionRefusedError, handshake.AnotherDaemon) for kind in kinds
        )
        transient = any(
            isinstance(error, (EOFError, ConnectionResetError)) or getattr(error, "errno", None) == errno.EMFILE
            for error in self._errors.values()
        )
        return Unreachable(f"cannot reach {contact['hostname']}: {tried}", gone, transient)

    def cancel(self) -> None:
        self._timer.cancel()
        for stream in (*self._pending.values(), *(stream for stream, _ in self._verified.values())):
            stream.close()
