"""The launcher's keyboard, while a debugger has it."""

from __future__ import annotations

import os
import termios
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from pyrte.daemon.pseudo_terminals import LOCAL_MODES, SPECIAL_KEYS
from pyrte.daemon.streams import in_foreground

if TYPE_CHECKING:
    from collections.abc import Callable

    from pyrte.wire.loop import Loop, Timer

CHECK_EVERY = 0.2  # nothing tells a job that `fg` has given it the terminal


def open_terminal() -> int | None:
    """None if no standard stream is a terminal: under nohup or in a script, nobody would see a prompt."""
    own = [f"/proc/self/fd/{fd}" for fd in range(3) if os.isatty(fd)]
    for path in own and ["/dev/tty", *own]:
        with suppress(OSError):
            return os.open(path, os.O_RDWR | os.O_NOCTTY)
    return None


class Keyboard:
    """It passes each key on at once and unseen, because the debugger's own terminal edits and echoes the line."""

    def __init__(self, loop: Loop, fd: int, typed: Callable[[bytes], None]) -> None:
        """`typed` gets no bytes when the terminal has gone."""
        self._loop, self._fd, self._typed = loop, fd, typed
        os.set_blocking(fd, False)  # a rank may read the same terminal, and be quicker
        self._usual_modes: list[Any] | None = None
        self._timer: Timer | None = None

    def take(self) -> None:
        """Now, or once the job is in the foreground."""
        self.give_back()
        if not in_foreground(self._fd):
            self._timer = self._loop.after(CHECK_EVERY, self.take)
            return
        with suppress(termios.error):  # then reading fails too
            self._usual_modes, modes = termios.tcgetattr(self._fd), termios.tcgetattr(self._fd)
            modes[LOCAL_MODES] &= ~(termios.ICANON | termios.ECHO | termios.IEXTEN)
            keys = modes[SPECIAL_KEYS]
            keys[termios.VMIN], keys[termios.VTIME] = 1, 0
            keys[termios.VINTR] = 0  # Ctrl-C is for the debugger. Ctrl-Z still stops the job.
            termios.tcsetattr(self._fd, termios.TCSANOW, modes)
        self._loop.on_readable(self._fd, self._read)

    def give_back(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._loop.on_readable(self._fd, None)
        if self._usual_modes is not None and in_foreground(self._fd):
            with suppress(termios.error):
                termios.tcsetattr(self._fd, termios.TCSANOW, self._usual_modes)
        self._usual_modes = None

    def _read(self) -> None:
        if not in_foreground(self._fd):  # reading would stop the launcher
            self.take()
            return
        try:
            keys = os.read(self._fd, 1024)
        except BlockingIOError:
            return
        except OSError:
            keys = b""
        if not keys:
            self.give_back()
        self._typed(keys)
