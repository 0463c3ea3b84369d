"""A job at a pseudo-terminal, and what its user would see there."""

import fcntl
import os
import pty
import select
import struct
import termios
import time

import pyte
from harness import PYRTE


class Terminal:
    def __init__(self, lab, columns=100, rows=300):
        self._lab = lab
        self._master, self.slave = pty.openpty()
        self._screen = pyte.Screen(columns, rows)
        self._stream = pyte.ByteStream(self._screen)
        self.received = b""
        self.resize(columns, rows)
        self.usual_modes = self.modes()

    def run(self, *command, cluster=None, env=(), **streams):
        """As the foreground job of a new session."""
        options = dict.fromkeys(("stdin", "stdout", "stderr"), self.slave) | streams
        options["env"] = {"TERM": "xterm", "COLUMNS": None, "LINES": None, "NO_COLOR": None, "INPUTRC": os.devnull}
        options["env"] |= dict(env)
        words = "setsid", "-cw", *command
        self.job = cluster.start(self._lab, *words, **options) if cluster else self._lab.start(*words, **options)
        return self.job

    def pyrte(self, *words, **options):
        return self.run(*PYRTE, *words, **options)

    def resize(self, columns, rows):
        self._screen.resize(rows, columns)
        fcntl.ioctl(self._master, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def modes(self):
        return termios.tcgetattr(self._master)

    def type(self, keys):
        os.write(self._master, keys.encode())

    @property
    def lines(self):
        rows = (self._screen.buffer[number] for number in range(self._screen.lines))
        texts = ("".join(row[column].data for column in range(max(row, default=-1) + 1)).rstrip() for row in rows)
        return [text for text in texts if text]

    @property
    def text(self):
        return "\n".join(self.lines)

    def _read(self, seconds):
        if not select.select([self._master], [], [], seconds)[0]:
            return False
        data = os.read(self._master, 1 << 16)
        self.received += data
        self._stream.feed(data)
        return True

    def until(self, condition, seconds=60):
        deadline = time.monotonic() + seconds
        while not (result := condition()):
            assert time.monotonic() < deadline, f"the screen shows:\n{self.text}"
            self._read(0.05)
        return result

    def expect(self, text, count=1):
        self.until(lambda: self.text.count(text) >= count)

    def prompt(self):
        """Waits for a debugger's prompt with nothing typed at it, and returns the rank that it names."""
        last = self.until(lambda: next((line for line in self.lines[-1:] if line.endswith("] (Pdb)")), None))
        return int(last.removeprefix("[rank ").partition("]")[0])

    def command(self, keys):
        """Type a line at the next prompt."""
        rank, before = self.prompt(), self.text.count("(Pdb) ")
        self.type(keys + "\r")
        self.until(lambda: self.text.count("(Pdb) ") > before)
        return rank

    def finish(self):
        self.until(lambda: self.job.poll() is not None)
        while self._read(0):
            pass
        return self.job.returncode

    def close(self):
        os.close(self._master)
        os.close(self.slave)
