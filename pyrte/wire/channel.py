"""Messages, and file descriptors with them, between one user's processes on a node.

Whatever every job imports uses `_socket`. The `socket` module adds only conveniences, and a tenth to the start-up time.
"""

# mypy: disable-error-code="empty-body"
from __future__ import annotations

import _socket
import errno
import marshal
import os
import signal
import sys
import time
from collections import deque

from pyrte.errors import PyrteError
from pyrte.wire.protocol import Fds, Malformed, message

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Sequence
    from typing import Any

    from pyrte.wire.loop import Loop
    from pyrte.wire.records import ChannelEvent, Packet

PIECE = 32 * 1024
LARGEST_MESSAGE = 1 << 30
LAST, MORE = b"\0", b"\1"
EXIT_STATUS = b"\2"  # then one byte, sent when the interpreter is gone
STACK_SIGNAL = signal.SIGRTMIN + 7  # has a rank's faulthandler write its stack


@message
def closed() -> ChannelEvent:
    """The other end has closed the connection. Nothing follows."""


@message
def fault_text(text: bytes) -> ChannelEvent:
    """A stack dump or crash report, which faulthandler writes to the socket as plain text from a signal handler."""


@message
def interpreter_gone(status: int) -> ChannelEvent:
    """The exit status, from a C exit handler. The process then waits until the daemon closes the connection."""


def encode(value: object) -> bytes:
    return marshal.dumps(value, 4)  # type: ignore[arg-type]


def decode(data: bytes | bytearray) -> Any:
    """Only for bytes from a process that has proved to be this user's."""
    try:
        return marshal.loads(data)
    except EOFError, TypeError, ValueError:
        raise Malformed(f"expected a control message, found {bytes(data[:40])!r}") from None


def local_address(name: str) -> str:
    """An abstract socket: it is no file, so nothing is left behind and containers can reach it."""
    return f"\0pyrte-{name}"


def gateway_name(daemon_id: str) -> str:
    return f"gateway-{daemon_id}"


def pid_of_other_end(sock: _socket.socket) -> int | None:
    """The pid at the other end (0 if it is in another namespace), or None if that is another user."""
    credentials = sock.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
    pid, uid = (int.from_bytes(credentials[start : start + 4], sys.byteorder) for start in (0, 4))
    return pid if uid == os.geteuid() else None


def listen(name: str, kind: int = _socket.SOCK_SEQPACKET) -> _socket.socket:
    listener = _socket.socket(_socket.AF_UNIX, kind)
    try:
        listener.bind(local_address(name))
    except OSError:
        listener.close()
        raise
    listener.listen(4096)
    listener.setblocking(False)
    return listener


def accept(listener: _socket.socket) -> _socket.socket:
    return _socket.socket(fileno=listener._accept()[0])  # type: ignore[attr-defined]


def connect(name: str) -> Channel:
    sock = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    sock.setblocking(True)  # whatever default timeout the app has set
    try:
        sock.connect(local_address(name))
        if pid_of_other_end(sock) is None:
            raise PyrteError(f"another user holds the address of this job's daemon (pyrte-{name})")
    except BaseException:
        sock.close()
        raise
    return Channel(sock)


class Channel:
    """A connection whose `send` blocks."""

    def __init__(self, sock: _socket.socket) -> None:
        self.socket = sock
        self._outbox: deque[tuple[bytes, Sequence[int]]] = deque()
        self._pieces = bytearray()

    def send(self, packet: Packet) -> None:
        """Send a message, and give away its Fds. A closed connection shows when reading, not here."""
        fds = packet[-1] if isinstance(packet[-1], Fds) else None
        data = encode(packet if fds is None else (*packet[:-1], []))
        for start in range(0, len(data), PIECE):
            last = start + PIECE >= len(data)
            self._outbox.append(((LAST if last else MORE) + data[start : start + PIECE], fds if last and fds else ()))
        self.flush()

    def flush(self) -> None:
        while self._outbox:
            try:
                self._send_first()
            except OSError as error:
                if error.errno != errno.ETOOMANYREFS:
                    raise
                time.sleep(0.01)

    def _send_first(self) -> None:
        piece, fds = self._outbox[0]
        rights = b"".join(fd.to_bytes(4, sys.byteorder) for fd in fds)
        try:
            self.socket.sendmsg(
                [piece], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, rights)] * bool(fds), _socket.MSG_NOSIGNAL
            )
        except ConnectionError:
            pass
        self._outbox.popleft()
        for fd in fds:
            os.close(fd)

    def receive(self, wait: bool = False) -> Iterator[Packet]:
        """The messages that have arrived; with `wait`, all until the end. The last is `closed`."""
        while True:
            try:
                piece, extras, flags, _ = self.socket.recvmsg(
                    PIECE + 1, 64, _socket.MSG_CMSG_CLOEXEC | (0 if wait else _socket.MSG_DONTWAIT)
                )
            except BlockingIOError:
                return
            except ConnectionResetError:  # the other end closed with our messages unread, but its own can still be read
                continue
            rights = b"".join(data for _, _, data in extras)
            fds = [int.from_bytes(rights[start : start + 4], sys.byteorder) for start in range(0, len(rights), 4)]
            if flags & _socket.MSG_CTRUNC:
                raise PyrteError("a process of this job ran out of file descriptors: raise `ulimit -n`")
            if not piece or len(self._pieces) > LARGEST_MESSAGE:
                yield closed()
                return
            if piece[:1] not in (LAST, MORE):
                yield interpreter_gone(piece[-1]) if piece[:1] == EXIT_STATUS else fault_text(piece)
                continue
            self._pieces += piece[1:]
            if piece[:1] == LAST:
                whole, self._pieces = self._pieces, bytearray()
                yield (*decode(whole)[:-1], Fds(fds)) if fds else decode(whole)  # type: ignore[misc]

    def close(self) -> None:
        while self._outbox:
            for fd in self._outbox.popleft()[1]:
                os.close(fd)
        self.socket.close()


class ServedChannel(Channel):
    """A daemon's end: it never blocks, and hands what arrives to `handle`."""

    def __init__(self, sock: _socket.socket, loop: Loop, handle: Callable[[Packet], None]) -> None:
        super().__init__(sock)
        self.handle = handle
        self.open = True
        self._loop = loop
        sock.setblocking(False)
        loop.on_readable(sock.fileno(), self.read)

    def read(self) -> None:
        for packet in self.receive() if self.open else ():
            if closed.matches(packet):
                self.close()
            self.handle(packet)
            if not self.open:
                return

    def flush(self) -> None:
        if not self.open:
            super().close()
            return
        retry = None
        try:
            while self._outbox:
                self._send_first()
        except BlockingIOError:
            retry = self.flush
        except OSError as error:
            if error.errno != errno.ETOOMANYREFS:  # descriptors in flight count against the user's limit
                raise
            self._loop.after(0.02, self.flush)
        self._loop.on_writable(self.socket.fileno(), retry)

    def close(self) -> None:
        if self.open:
            self.open = False
            self._loop.forget(self.socket.fileno())
        super().close()
