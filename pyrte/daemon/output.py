"""The ranks' output: cut into whole lines, held back when the reader is slow, and written in one place."""

from __future__ import annotations

import os
import select
import stat
from collections import deque

lazy from pyrte.daemon.screen import Screen

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from pyrte.wire.loop import Loop, Timer
    from pyrte.wire.records import Chunk, Terminal, TerminalSize

LONGEST_LINE = 16 << 20
PROMPT_DELAY = 0.05  # an unfinished line shows after this much silence
FRAME = 0.03  # a line that is being redrawn shows this often
LONGEST_HOLD = 2.0  # for this long, other ranks' lines wait for it to be finished
WINDOW = 1 << 20  # bytes that a daemon may have on their way to the reader
PROMPT = 1 << 64  # as a writer: the debugger whose turn it is
# Nobody could type to a pager that a rank starts.
NO_PAGER = {"PAGER": "cat", "MANPAGER": "cat", "GIT_PAGER": "cat"}


def size_of_terminal(fd: int) -> TerminalSize:
    try:
        columns, rows = os.get_terminal_size(fd)
    except OSError:  # it has hung up
        columns = rows = 0
    return columns or 80, rows or 24


def read_available(fd: int) -> bytes:
    """Up to a window's worth. A pseudo-terminal gives only a few KiB at a time."""
    data = b""
    try:
        while len(data) < WINDOW and (more := os.read(fd, WINDOW)):
            data += more
    except OSError:  # nothing is there; or nobody has the pseudo-terminal's other end
        pass
    return data


def _redraws(data: bytes | bytearray) -> bool:
    return b"\r" in data or b"\x1b" in data


class Pipe:
    """One stream of one rank."""

    def __init__(
        self, loop: Loop, fd: int, tag: Callable[[], bytes], is_only_writer: Callable[[], bool],
        emit: Callable[[bytes, bool], None], closed: Callable[[Pipe], None],
    ) -> None:  # fmt: skip
        self._loop, self.fd, self._tag, self._emit, self._closed = loop, fd, tag, emit, closed
        self._is_only_writer = is_only_writer
        self.is_terminal = os.isatty(fd)
        self._frame: Timer | None = None
        self._partial = bytearray()
        self._mid_line = False
        self._timer: Timer | None = None
        self.reading = False
        os.set_blocking(fd, False)

    def listen(self, reading: bool) -> None:
        self.reading = reading
        self._loop.on_readable(self.fd, self._read if reading else None)
        self._await_silence()

    def _await_silence(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = self._loop.after(PROMPT_DELAY, self._read) if self._partial and self.reading else None

    def _read(self) -> None:
        try:
            data = os.read(self.fd, 1 << 16)
        except BlockingIOError:
            self._pass_on(len(self._partial), False)
            return
        except OSError:  # the end of a pseudo-terminal
            data = b""
        if not data:
            self.close()
            return
        self._partial += data
        if b"\n" in data and self.is_terminal and _redraws(self._partial):
            self._pass_on(len(self._partial), False)  # a bar of several rows would flicker without its last
        elif b"\n" in data or len(self._partial) > LONGEST_LINE:
            self._pass_on(self._partial.rfind(b"\n") + 1 or len(self._partial), False)
        if self._frame is None and self._partial and _redraws(data) and (self.is_terminal or self._is_only_writer()):
            self._frame = self._loop.after(FRAME, self._show_frame)
        self._await_silence()

    def _show_frame(self) -> None:
        self._frame = None
        if _redraws(self._partial):
            self._pass_on(len(self._partial), False)

    def drain(self) -> None:
        """Pass on all that the rank has written so far."""
        self._partial += read_available(self.fd)
        self._pass_on(len(self._partial), False)

    def _pass_on(self, length: int, final: bool) -> None:
        data = bytes(self._partial[:length])
        del self._partial[:length]
        if data and (tag := self._tag()):
            data = tag * (not self._mid_line) + data[:-1].replace(b"\n", b"\n" + tag) + data[-1:]
            if self.is_terminal:  # a bar must not draw over its tag, or erase it
                data = data.replace(b"\r", b"\r" + tag).replace(b"\x1b[2K", b"\x1b[2K\r" + tag)
        if data or (final and (self._mid_line or self.is_terminal)):
            self._mid_line = not data.endswith(b"\n")
            self._emit(data, final)

    def close(self) -> None:
        """Take what is in the pipe now; a process that the rank left behind may keep it open for ever."""
        self._partial += read_available(self.fd)
        self._closed(self)
        self.listen(False)
        os.close(self.fd)
        self._pass_on(len(self._partial), True)


class Console:
    """This process's stdout and stderr. It never blocks: a stalled reader must not stop the heartbeats."""

    def __init__(self, loop: Loop, broken: Callable[[OSError], None]) -> None:
        self._loop = loop
        self._broken = broken
        self._queue: deque[tuple[int, memoryview, Callable[[], None] | None]] = deque()
        self._held: deque[tuple[Chunk, Callable[[], None] | None]] = deque()
        self._hold_timer: Timer | None = None
        files = {stream: os.fstat(stream) for stream in (1, 2)}
        self._file = {stream: (status.st_dev, status.st_ino) for stream, status in files.items()}
        self._regular = {stream: stat.S_ISREG(status.st_mode) for stream, status in files.items()}
        self._unfinished: dict[tuple[int, int], int] = {}  # file -> whose line is open in it
        self._dead: set[int] = set()
        self._terminals = [stream for stream in (1, 2) if os.isatty(stream)]
        self._screens: dict[tuple[int, int], Screen] = {}  # by file, from the first bar or prompt on a terminal

    @property
    def has_one_file(self) -> bool:
        return self._file[1] == self._file[2]

    def describe_terminal(self) -> Terminal | None:
        streams = list(filter(os.isatty, (1, 2)))[: 1 + self.has_one_file]
        if not streams:
            return None
        kind = {name: os.environ[name] for name in ("TERM", "COLORTERM", "NO_COLOR") if name in os.environ}
        return {"streams": streams, "size": size_of_terminal(streams[0]), "environment": kind | NO_PAGER}

    def add_terminal(self, fd: int) -> int:
        """The stream for prompts: `fd`, if neither stdout nor stderr is a terminal."""
        if not self._terminals:
            self._file[fd], self._regular[fd] = (0, fd), False
            self._terminals.append(fd)
        return self._terminals[-1]

    def begin_prompt(self, stream: int) -> None:
        """From now on, the ranks' lines go above the prompt."""
        self._release(impatient=True)
        self._queue.append((stream, memoryview(self._break_line(stream)), None))
        self._screen(stream).prompt = PROMPT

    def write_prompt(self, stream: int, data: bytes, written: Callable[[], None]) -> None:
        self.write((stream, PROMPT, data), written)

    def end_prompt(self, stream: int) -> None:
        self._screen(stream).prompt = None
        self.write((stream, -PROMPT, b""))

    def _screen(self, stream: int) -> Screen:
        if self._file[stream] not in self._screens:
            self._screens[self._file[stream]] = Screen(lambda: size_of_terminal(stream)[1], self._loop.now)
        return self._screens[self._file[stream]]

    @property
    def idle(self) -> bool:
        return not self._queue and not self._held

    def write(self, chunk: Chunk, written: Callable[[], None] | None = None) -> None:
        self._held.append((chunk, written))
        if len(self._held) == 1 or abs(chunk[1]) in self._unfinished.values():
            self._release()

    def _release(self, impatient: bool = False) -> None:
        while self._held:
            waiting: set[int] = set()
            for index, ((stream, writer, data), written) in enumerate(self._held):  # noqa: B007
                holder = self._unfinished.get(self._file[stream])
                if impatient or (holder in (None, 0, abs(writer)) and abs(writer) not in waiting):
                    break
                waiting.add(abs(writer))
            else:
                self._hold_timer = self._hold_timer or self._loop.after(LONGEST_HOLD, lambda: self._release(True))
                break
            del self._held[index]
            self._queue.append((stream, memoryview(self._compose(stream, writer, data)), written))
        if not self._held and self._hold_timer is not None:
            self._hold_timer.cancel()
            self._hold_timer = None
        self._flush()

    def _break_line(self, stream: int) -> bytes:
        holder, screen = self._unfinished.pop(self._file[stream], None), self._screens.get(self._file[stream])
        return b"" if holder is None else b"\n" if screen is None else screen.write(holder, b"\n")

    def _compose(self, stream: int, writer: int, data: bytes) -> bytes:
        """The bytes that put a chunk into its file. Notes whose line is open there."""
        file = self._file[stream]
        holder, shared = self._unfinished.get(file), file in self._screens
        before = self._break_line(stream) if holder != abs(writer) and (data or shared) else b""
        if shared or (stream in self._terminals and _redraws(data) and os.environ.get("TERM") != "dumb"):
            screen = self._screen(stream)
            data = screen.write(abs(writer), data, final=writer < 0)
            self._unfinished.pop(file, None)
            if screen.has_open_line(abs(writer)):
                self._unfinished[file] = abs(writer)
        elif data.endswith(b"\n"):
            self._unfinished.pop(file, None)
        elif data or holder == abs(writer):
            self._unfinished[file] = max(writer, 0)
        return before + data

    def say(self, text: str) -> None:
        """pyrte's own words, after all that is waiting."""
        self._held.append(((2, -1, text.encode(errors="backslashreplace")), None))
        self._release(impatient=True)

    def _flush(self) -> None:
        for stream in self._file:
            self._loop.on_writable(stream, None)
        while self._queue:
            stream, data, written = self._queue[0]
            if data and stream not in self._dead:
                if not self._regular[stream] and not select.select([], [stream], [], 0)[1]:
                    self._loop.on_writable(stream, self._flush)
                    return
                try:
                    # A writable pipe takes this much without blocking. The descriptor's mode is not ours to set.
                    count = os.write(stream, data if self._regular[stream] else data[: select.PIPE_BUF])
                    self._queue[0] = stream, data[count:], written
                except BlockingIOError:
                    pass
                except OSError as error:
                    self._dead.add(stream)
                    self._loop.after(0, lambda error=error: self._broken(error))  # type: ignore[misc]
                continue
            self._queue.popleft()
            if written is not None:
                self._loop.after(0, written)
