"""The standard streams of a node's ranks: output goes to the console's daemon, and input comes from it."""

from __future__ import annotations

import os

from pyrte.daemon.output import WINDOW, Console, Pipe
from pyrte.daemon.setup import LAUNCHED
from pyrte.wire.tree import ROOT

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pyrte.daemon.node import Daemon
    from pyrte.daemon.output import Chunk
    from pyrte.daemon.ranks import Rank


class Streams:
    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon
        self.console = Console(daemon.loop, self._console_broke)
        self._console_daemon = ROOT if daemon.setup.mode == LAUNCHED else daemon.index
        self._pipes: set[Pipe] = set()
        self._in_flight = 0
        self._stdin = -1  # the pipe to rank 0
        daemon.handle(output=self._print, output_written=self._written, stdin=self._feed, stdin_wanted=self._read_stdin)

    def _console_broke(self, error: OSError) -> None:
        if isinstance(error, BrokenPipeError):
            self._daemon.fail(141, "")  # as SIGPIPE ends any program before `| head`
        else:
            self._daemon.fail(1, f"cannot write the job's output: {error.strerror}")

    def connect(self, rank: Rank, stream: int, fd: int) -> None:
        if stream == 0:
            self._stdin = fd
            os.set_blocking(fd, False)
            self._daemon.tree.route(ROOT, ("stdin_wanted", self._daemon.index))
            return
        daemon, writer = self._daemon, rank.job.map.jobid << 32 | rank.vpid

        def emit(data: bytes, final: bool) -> None:
            self._in_flight += len(data)
            daemon.tree.route(
                self._console_daemon, ("output", daemon.index, (stream, -writer if final else writer, data))
            )
            if self._in_flight > WINDOW:
                self._listen(False)

        def closed(pipe: Pipe) -> None:
            self._pipes.discard(pipe)
            rank.pipes.remove(pipe)
            daemon.loop.after(0, rank.job.review)

        pipe = Pipe(daemon.loop, fd, f"[{rank.label}] ".encode() * daemon.options.tag_output, emit, closed)
        self._pipes.add(pipe)
        rank.pipes.append(pipe)
        pipe.listen(self._in_flight <= WINDOW)

    def _listen(self, reading: bool) -> None:
        for pipe in self._pipes:
            if pipe.reading != reading:
                pipe.listen(reading)

    def _print(self, origin: int, chunk: Chunk) -> None:
        self.console.write(chunk, lambda: self._daemon.tree.route(origin, ("output_written", len(chunk[2]))))

    def _written(self, size: int) -> None:
        self._in_flight -= size
        if self._in_flight <= WINDOW < self._in_flight + size:
            self._listen(True)

    def _read_stdin(self, target: int) -> None:
        loop = self._daemon.loop

        def read() -> None:
            loop.forget(0)
            if os.isatty(0) and not _in_foreground():  # reading would stop the launcher
                loop.after(0.2, lambda: self._read_stdin(target))
                return
            try:
                data = os.read(0, 1 << 16)
            except OSError:
                data = b""
            self._daemon.tree.route(target, ("stdin", data))

        loop.on_readable(0, read)

    def _feed(self, data: bytes) -> None:
        loop = self._daemon.loop
        loop.forget(self._stdin)
        try:
            rest = data[os.write(self._stdin, data) :]
        except BlockingIOError:
            rest = data
        except BrokenPipeError:
            data = b""
        if not data:
            os.close(self._stdin)
        elif rest:
            loop.on_writable(self._stdin, lambda: self._feed(rest))
        else:
            self._daemon.tree.route(ROOT, ("stdin_wanted", self._daemon.index))


def _in_foreground() -> bool:
    try:
        return os.tcgetpgrp(0) == os.getpgrp()
    except OSError:  # not the controlling terminal
        return True
