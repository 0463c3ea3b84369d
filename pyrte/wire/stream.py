"""Running a handshake script on a non-blocking socket."""

from __future__ import annotations

import os
import socket

from pyrte.wire.handshake import Rejected
from pyrte.wire.tls import Carrier

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from pyrte.wire.handshake import Script
    from pyrte.wire.loop import Loop
    from pyrte.wire.protocol import T
    from pyrte.wire.tls import OnWire


def say(data: bytes) -> Script[None]:
    yield data


class Stream:
    """A socket in a loop. `failed(error)` is called if it breaks or a script rejects it; it is then closed."""

    def __init__(self, loop: Loop, sock: socket.socket, failed: Callable[[Exception], object]) -> None:
        self.socket = sock
        self.failed = failed
        self.fds: list[int] = []  # received, or to go with the next bytes sent
        self.has_written = False
        self._loop = loop
        self._carrier = Carrier()
        self._script: OnWire[object] | None = None
        self._received = bytearray()
        sock.setblocking(False)

    def run(self, script: Script[T], done: Callable[[T], object]) -> None:
        self._script = self._carrier.carry(script)
        self._done: Callable[..., object] = done
        self._step: bytes | memoryview | int = b""
        self._advance()

    def await_close(self) -> None:
        """Have `failed` called when the other side goes."""

        def listen() -> Script[None]:
            yield 1
            raise Rejected("it spoke out of turn")

        self.run(listen(), lambda _: None)

    def _advance(self) -> None:
        if self._script is None:
            return
        script, fd = self._script, self.socket.fileno()
        self._loop.forget(fd)
        try:
            while True:
                if isinstance(self._step, int):
                    self._step = script.send(self._read(self._step))
                elif self._step:
                    self._step = memoryview(self._step)[self._write(self._step) :]
                else:
                    self._step = next(script)
        except BlockingIOError:
            (self._loop.on_readable if isinstance(self._step, int) else self._loop.on_writable)(fd, self._advance)
            return
        except (OSError, EOFError, Rejected) as error:
            self.close()
            self.failed(error)
            return
        except StopIteration as end:
            result = end.value
        self._script = None
        self._done(result)

    def _read(self, count: int) -> bytes:
        while len(self._received) < count:
            size = min(count - len(self._received), 1 << 20)
            data, fds, _, _ = socket.recv_fds(self.socket, size, 1)
            for fd in fds:
                os.set_inheritable(fd, False)
            self.fds += fds
            if not data:
                raise EOFError("it closed the connection")
            self._received += data
        whole, self._received = bytes(self._received), bytearray()
        return whole

    def _write(self, data: bytes | memoryview) -> int:
        if self.fds:
            count = socket.send_fds(self.socket, [data], self.fds)
            self._close_fds()
        else:
            count = self.socket.send(data, socket.MSG_NOSIGNAL)
        self.has_written = True
        return count

    def _close_fds(self) -> None:
        while self.fds:
            os.close(self.fds.pop())

    def keep_alive(self, seconds: float) -> None:
        """Have the kernel notice a node that vanishes. A job that is merely suspended still answers."""
        if self.socket.family != socket.AF_UNIX:
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            interval = min(max(int(seconds / 4), 1), 32767)
            for option, value in (
                (socket.TCP_KEEPIDLE, interval),
                (socket.TCP_KEEPINTVL, interval),
                (socket.TCP_KEEPCNT, 3),
            ):
                self.socket.setsockopt(socket.IPPROTO_TCP, option, value)

    def detach(self) -> int:
        self._loop.forget(self.socket.fileno())
        self._script = None
        return self.socket.detach()

    def close(self) -> None:
        self._close_fds()
        if self.socket.fileno() >= 0:
            os.close(self.detach())
