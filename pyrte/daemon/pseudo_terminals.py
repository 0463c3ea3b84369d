"""The pseudo-terminals that stand for the launcher's terminal in a rank."""

from __future__ import annotations

import fcntl
import os
import struct
import termios

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pyrte.wire.records import TerminalSize

OUTPUT_MODES, LOCAL_MODES, SPECIAL_KEYS = 1, 3, 6  # in what tcgetattr returns


def open_pair(size: TerminalSize) -> tuple[int, int]:
    """The daemon's end and the rank's. Output passes unchanged, because the real terminal will translate it."""
    master, slave = os.openpty()
    modes = termios.tcgetattr(slave)
    modes[OUTPUT_MODES] &= ~termios.OPOST
    termios.tcsetattr(slave, termios.TCSANOW, modes)
    resize(master, size)
    return master, slave


def resize(fd: int, size: TerminalSize) -> None:
    columns, rows = size
    fcntl.ioctl(fd, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))


def take_unread_input(slave: int) -> bytes:
    """All of it, also a line that is not finished."""
    modes = termios.tcgetattr(slave)
    modes[LOCAL_MODES] &= ~termios.ICANON
    modes[SPECIAL_KEYS][termios.VMIN] = modes[SPECIAL_KEYS][termios.VTIME] = 0
    termios.tcsetattr(slave, termios.TCSANOW, modes)
    return b"".join(iter(lambda: os.read(slave, 4096), b""))
