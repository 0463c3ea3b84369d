"""Messages, and file descriptors with them, between one user's processes on a node."""

from __future__ import annotations

import errno
import marshal
import os
import signal
import socket
import sys
import time
from collections import deque

from pyrte.errors import PyrteError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Sequence
    from typing import Any

    from pyrte.wire.loop import Loop

    Message = tuple[Any, ...]

PACKET = 32 * 1024
LARGEST_MESSAGE = 1 << 30
LAST, MORE = b"\0", b"\1"
EXIT_STATUS = b"\2"  # then one byte, sent when the interpreter is gone
# Any other packet is text, which faulthandler writes from a signal handler.
STACK_SIGNAL = signal.SIGRTMIN + 7  # asks a rank for that text


def encode(message: object) -> bytes:
    return marshal.dumps(message, 4)  # type: ignore[arg-type]


def decode(data: bytes | bytearray) -> Any:
    """Only for bytes from a process that has proved to be this user's."""
    return marshal.loads(data)


def local_address(name: str) -> str:
    """An abstract socket: it is no file, so nothing is left behind and containers can reach it."""
    return f"\0pyrte-{name}"


def peer_process(sock: socket.socket) -> int | None:
    """The pid at the other end (0 if it is in another namespace), or None if that is another user."""
    credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    pid, uid = (int.from_bytes(credentials[start : start + 4], sys.byteorder) for start in (0, 4))
    return pid if uid == os.geteuid() else None


def listen(name: str, kind: int = socket.SOCK_SEQPACKET) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX, kind)
    try:
        listener.bind(local_address(name))
    except OSError:
        listener.close()
        raise
    listener.listen(4096)
    listener.setblocking(False)
    return listener


def connect(name: str) -> Channel:
    sock = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    sock.setblocking(True)  # whatever default timeout the app has set
    try:
        sock.connect(local_address(name))
        if peer_process(sock) is None:
            raise PyrteError(f"another user holds the address of this job's daemon (pyrte-{name})")
    except BaseException:
        sock.close()
        raise
    return Channel(sock)


class Channel:
    """A connection whose `send` blocks."""

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        self._outbox: deque[tuple[bytes, Sequence[int]]] = deque()
        self._pieces = bytearray()

    def send(self, message: Message, fds: Sequence[int] = ()) -> None:
        """Send a message and give away `fds`. A closed connection shows when reading, not here."""
        data = encode(message)
        for start in range(0, len(data), PACKET):
            last = start + PACKET >= len(data)
            self._outbox.append(((LAST if last else MORE) + data[start : start + PACKET], fds if last else ()))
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
        packet, fds = self._outbox[0]
        rights = b"".join(fd.to_bytes(4, sys.byteorder) for fd in fds)
        try:
            self.socket.sendmsg(
                [packet], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, rights)] * bool(fds), socket.MSG_NOSIGNAL
            )
        except ConnectionError:
            pass
        self._outbox.popleft()
        for fd in fds:
            os.close(fd)

    def receive(self, wait: bool = False) -> Iterator[tuple[Message, list[int]]]:
        """The messages that have arrived; with `wait`, all until the end. The last is ("closed",)."""
        while True:
            try:
                packet, extras, flags, _ = self.socket.recvmsg(
                    PACKET + 1, 64, socket.MSG_CMSG_CLOEXEC | (0 if wait else socket.MSG_DONTWAIT)
                )
            except BlockingIOError:
                return
            except ConnectionResetError:  # it left something unread; what it sent is still there
                continue
            rights = b"".join(data for _, _, data in extras)
            fds = [int.from_bytes(rights[start : start + 4], sys.byteorder) for start in range(0, len(rights), 4)]
            if flags & socket.MSG_CTRUNC:
                raise PyrteError("a process of this job ran out of file descriptors: raise `ulimit -n`")
            if not packet or len(self._pieces) > LARGEST_MESSAGE:
                yield ("closed",), fds
                return
            if packet[:1] not in (LAST, MORE):
                yield ("exit_status", packet[-1]) if packet[:1] == EXIT_STATUS else ("text", packet), fds
                continue
            self._pieces += packet[1:]
            if packet[:1] == LAST:
                whole, self._pieces = self._pieces, bytearray()
                yield decode(whole), fds

    def close(self) -> None:
        while self._outbox:
            for fd in self._outbox.popleft()[1]:
                os.close(fd)
        self.socket.close()


class ServedChannel(Channel):
    """A daemon's end: it never blocks, and hands what arrives to `handle`."""

    def __init__(self, sock: socket.socket, loop: Loop, handle: Callable[[Message, list[int]], None]) -> None:
        super().__init__(sock)
        self.handle = handle
        self.open = True
        self._loop = loop
        sock.setblocking(False)
        loop.on_readable(sock.fileno(), self.read)

    def read(self) -> None:
        for message, fds in self.receive() if self.open else ():
            if message[0] == "closed":
                self.close()
            self.handle(message, fds)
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
