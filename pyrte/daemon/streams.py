"""The standard streams of a node's ranks: output goes to the console's daemon, and input comes from it."""

from __future__ import annotations

import os

from pyrte.daemon.output import WINDOW, Pipe
from pyrte.daemon.setup import LAUNCHED
from pyrte.wire import in_tree
from pyrte.wire.tree import ROOT

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pyrte.daemon.node import Node
    from pyrte.daemon.output_patterns import OutputPatterns
    from pyrte.daemon.ranks import Rank
    from pyrte.wire.records import Chunk


class Streams:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._console_daemon = ROOT if node.mode == LAUNCHED else node.index
        self._pipes: set[Pipe] = set()
        self._in_flight = 0
        self._stdin = -1  # the pipe to the rank that gets the input
        self._patterns: OutputPatterns | None = None
        if node.options.has_output_patterns:
            from pyrte.daemon import output_patterns

            self._patterns = output_patterns.OutputPatterns(node)
        node.messages.on(in_tree.output)(self._print)
        node.messages.on(in_tree.output_written)(self._written)
        node.messages.on(in_tree.stdin)(self._feed)
        node.messages.on(in_tree.stdin_wanted)(self._read_stdin)

    def connect(self, rank: Rank, stream: int, fd: int) -> None:
        if stream == 0:
            self._stdin = fd
            os.set_blocking(fd, False)
            self._node.tree.tell_root(in_tree.stdin_wanted(self._node.index))
            return
        node, writer, patterns = self._node, rank.name, self._patterns
        stream = 1 if node.options.merge_stderr else stream
        usual_tag = f"[{rank.label}] ".encode() * node.options.tag_output

        def tag() -> bytes:
            return (patterns and patterns.tag(rank)) or usual_tag

        def emit(data: bytes, final: bool) -> None:
            if patterns is not None and patterns.divert(stream, data, rank):
                return
            self._in_flight += len(data)
            node.tree.send(
                self._console_daemon, in_tree.output(node.index, (stream, -writer if final else writer, data))
            )
            if self._in_flight > WINDOW:
                self._listen(False)

        def closed(pipe: Pipe) -> None:
            self._pipes.discard(pipe)
            rank.pipes.remove(pipe)
            if patterns is not None and not rank.pipes:
                node.loop.after(0, lambda: patterns.forget(rank))  # after the pipe's last bytes
            node.loop.after(0, rank.job.report_progress)

        pipe = Pipe(node.loop, fd, tag, emit, closed)
        self._pipes.add(pipe)
        rank.pipes.append(pipe)
        pipe.listen(self._in_flight <= WINDOW)

    def _listen(self, reading: bool) -> None:
        for pipe in self._pipes:
            if pipe.reading != reading:
                pipe.listen(reading)

    def _print(self, origin: int, chunk: Chunk) -> None:
        def written() -> None:
            self._node.tree.send(origin, in_tree.output_written(len(chunk[2])))

        if self._patterns is not None and self._patterns.divert(chunk[0], chunk[2], None):
            self._node.loop.after(0, written)
        else:
            self._node.console.write(chunk, written)

    def _written(self, size: int) -> None:
        self._in_flight -= size
        if self._in_flight <= WINDOW < self._in_flight + size:
            self._listen(True)

    def _read_stdin(self, target: int) -> None:
        loop = self._node.loop

        def read() -> None:
            loop.forget(0)
            if os.isatty(0) and not _in_foreground():  # reading would stop the launcher
                loop.after(0.2, lambda: self._read_stdin(target))
                return
            try:
                data = os.read(0, 1 << 16)
            except OSError:
                data = b""
            self._node.tree.send(target, in_tree.stdin(data))

        loop.on_readable(0, read)

    def _feed(self, data: bytes) -> None:
        loop = self._node.loop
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
            self._node.tree.tell_root(in_tree.stdin_wanted(self._node.index))


def _in_foreground() -> bool:
    try:
        return os.tcgetpgrp(0) == os.getpgrp()
    except OSError:  # not the controlling terminal
        return True
