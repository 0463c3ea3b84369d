"""The sockets on which the MPI libraries of this node's ranks would speak. In most jobs they stay silent."""

from __future__ import annotations

import _socket
import os
import signal

from pyrte.wire.channel import pid_of_other_end

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from pyrte.daemon.ranks import Rank
    from pyrte.wire.loop import Loop

LONGEST_LINE = 1 << 16


class LibrarySocket:
    def __init__(
        self, loop: Loop, rank: Rank, is_python: bool, fd: int, serve: Callable[[LibrarySocket, bytes], None]
    ) -> None:
        """`serve` gets each line."""
        self.rank = rank
        self.is_python = is_python
        self.open = True
        self._has_spoken = False
        self._loop, self._serve = loop, serve
        self._socket = _socket.socket(fileno=fd)
        self._socket.setblocking(False)
        self._unread = b""
        self._listening = True
        rank.library_readers.append(self.read)
        loop.on_readable(fd, self.read)

    def read(self) -> None:
        if not self.open:
            return
        try:
            data = self._socket.recv(LONGEST_LINE)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self._loop.forget(self._socket.fileno())
            self._socket.close()
            self.rank.library_readers.remove(self.read)
            self.open = False
            return
        if not self._has_spoken:
            self._socket.bind("")  # by this name, the process can tell that a library in it has started
            self._have_it_watched()
        *lines, self._unread = (self._unread + data).split(b"\n")
        if len(self._unread) > LONGEST_LINE:
            lines, self._unread = [*lines, self._unread], b""
        self._has_spoken = True
        for line in lines:
            if self._listening:
                self._serve(self, line)

    def _have_it_watched(self) -> None:
        """By ext/library_watch.pyx. A process without that handler ignores the signal."""
        try:
            if self.is_python and (pid := pid_of_other_end(self._socket)):
                os.kill(pid, signal.SIGURG)
        except OSError:  # it has died
            pass

    def send(self, data: bytes) -> None:
        """A library waits for each answer, so there is room for it unless the process has gone."""
        try:
            self._socket.send(data, _socket.MSG_NOSIGNAL)
        except OSError:
            pass

    def ignore(self) -> None:
        """The job is ending. Closing the socket would only have the library add errors of its own."""
        self._listening = False
