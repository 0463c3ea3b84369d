"""The ranks' output: cut into whole lines, held back when the reader is slow, and written in one place."""

from __future__ import annotations

import os
import select
import stat
from collections import deque

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from pyrte.wire.loop import Loop, Timer
    from pyrte.wire.records import Chunk

LONGEST_LINE = 16 << 20
PROMPT_DELAY = 0.05  # an unfinished line shows after this much silence
LONGEST_HOLD = 2.0  # for this long, other ranks' lines wait for it to be finished
WINDOW = 1 << 20  # bytes that a daemon may have on their way to the reader


class Pipe:
    """One stream of one rank."""

    def __init__(
        self, loop: Loop, fd: int, tag: Callable[[], bytes], emit: Callable[[bytes, bool], None],
        closed: Callable[[Pipe], None],
    ) -> None:  # fmt: skip
        self._loop, self._fd, self._tag, self._emit, self._closed = loop, fd, tag, emit, closed
        self._partial = bytearray()
        self._mid_line = False
        self._timer: Timer | None = None
        self.reading = False
        os.set_blocking(fd, False)

    def listen(self, reading: bool) -> None:
        self.reading = reading
        self._loop.on_readable(self._fd, self._read if reading else None)
        self._await_silence()

    def _await_silence(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = self._loop.after(PROMPT_DELAY, self._read) if self._partial and self.reading else None

    def _read(self) -> None:
        try:
            data = os.read(self._fd, 1 << 16)
        except BlockingIOError:
            self._pass_on(len(self._partial), False)
            return
        if not data:
            self.close()
            return
        self._partial += data
        if b"\n" in data or len(self._partial) > LONGEST_LINE:
            self._pass_on(self._partial.rfind(b"\n") + 1 or len(self._partial), False)
        self._await_silence()

    def _pass_on(self, length: int, final: bool) -> None:
        data = bytes(self._partial[:length])
        del self._partial[:length]
        if data and (tag := self._tag()):
            data = tag * (not self._mid_line) + data[:-1].replace(b"\n", b"\n" + tag) + data[-1:]
        if data or (final and self._mid_line):
            self._mid_line = not data.endswith(b"\n")
            self._emit(data, final)

    def close(self) -> None:
        """Take what is in the pipe now; a process that the rank left behind may keep it open for ever."""
        try:
            self._partial += os.read(self._fd, 1 << 20)
        except BlockingIOError:
            pass
        self._closed(self)
        self.listen(False)
        os.close(self._fd)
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
            if data and holder not in (None, abs(writer)):
                data = b"\n" + data
            if data.endswith(b"\n"):
                self._unfinished.pop(self._file[stream], None)
            elif data or holder == abs(writer):
                self._unfinished[self._file[stream]] = max(writer, 0)
            self._queue.append((stream, memoryview(data), written))
        if not self._held and self._hold_timer is not None:
            self._hold_timer.cancel()
            self._hold_timer = None
        self._flush()

    def say(self, text: str) -> None:
        """pyrte's own words, after all that is waiting."""
        self._held.append(((2, -1, text.encode(errors="backslashreplace")), None))
        self._release(impatient=True)

    def _flush(self) -> None:
        self._loop.forget(1)
        self._loop.forget(2)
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
