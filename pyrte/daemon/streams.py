"""The standard streams of a node's ranks: output goes to the console's daemon, and input comes from it."""

from __future__ import annotations

import os
import select
import signal

from pyrte.daemon.output import WINDOW, Pipe, size_of_terminal
from pyrte.daemon.setup import LAUNCHED
from pyrte.wire import in_tree, terminal
from pyrte.wire.tree import ROOT
lazy from pyrte.daemon import output_patterns, pseudo_terminals

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from pyrte.daemon.node import Node
    from pyrte.daemon.output_patterns import OutputPatterns
    from pyrte.daemon.ranks import JobTable, Rank
    from pyrte.wire.records import Chunk, Terminal, TerminalSize

MOST_TERMINALS = 512  # for a job on a node. By default, all users of a node share 4,096.


class Streams:
    def __init__(self, node: Node, jobs: JobTable) -> None:
        self._node, self._jobs = node, jobs
        self._console_daemon = ROOT if node.mode == LAUNCHED else node.index
        self._pipes: set[Pipe] = set()
        self._in_flight = 0
        self._stdin = -1  # the pipe to the rank that gets the input
        self.input_inode = os.fstat(0).st_ino  # of what that rank reads
        self.input_is_lent = False  # a debugger has the terminal
        self._size: TerminalSize | None = None  # once it has changed
        self.on_resize: list[Callable[[TerminalSize], object]] = []
        self.on_suspension: list[Callable[[bool], object]] = []
        self._patterns: OutputPatterns | None = None
        if node.options.has_output_patterns:
            self._patterns = output_patterns.OutputPatterns(node)
        node.messages.on(in_tree.output)(self._print)
        node.messages.on(in_tree.output_written)(self._written)
        node.messages.on(in_tree.stdin)(self._feed)
        node.messages.on(in_tree.stdin_wanted)(self._read_stdin)
        node.messages.on(terminal.terminal_resized)(self._resize)

    def terminal_for(self, rank: Rank) -> Terminal | None:
        """What the rank is to see of the launcher's terminal."""
        options, whole = self._node.options, rank.job.details["terminal"]
        if whole is None or len(rank.job.ranks) > MOST_TERMINALS:
            return None
        patterns = {1: options.stdout_pattern, 2: options.stderr_pattern}
        shown = [stream for stream in whole["streams"] if not patterns[stream]]
        streams = [1, 2] * (1 in shown) if options.merge_stderr else shown
        return {**whole, "streams": streams, "size": self._beside_tag(rank, whole["size"])} if streams else None

    def _tag(self, rank: Rank) -> bytes:
        usual = f"[{rank.label}] ".encode() if self._node.options.tag_output else b""
        return (self._patterns and self._patterns.tag(rank)) or usual

    def _beside_tag(self, rank: Rank, size: TerminalSize) -> TerminalSize:
        return max(size[0] - len(self._tag(rank)), 1), size[1]

    def follow_size(self) -> None:
        fd = next(filter(os.isatty, (1, 2, 0)), None)
        if fd is not None and self._node.index == ROOT and self._node.wired:
            self._node.tree.broadcast(terminal.terminal_resized(size_of_terminal(fd)))

    def note_suspension(self, suspended: bool) -> None:
        for hook in self.on_suspension:
            hook(suspended)
        if not suspended:  # the shell was told of any change meanwhile
            self.follow_size()

    def _resize(self, size: TerminalSize) -> None:
        self._size = size
        for rank in self._jobs.ranks():
            self._fit(rank)
        for hook in self.on_resize:
            hook(size)

    def _fit(self, rank: Rank) -> None:
        for pipe in rank.pipes:
            if pipe.is_terminal and self._size is not None:
                pseudo_terminals.resize(pipe.fd, self._beside_tag(rank, self._size))
                rank.signal(signal.SIGWINCH, whole_group=True)

    def connect(self, rank: Rank, stream: int, fd: int) -> None:
        if stream == 0:
            self._stdin, self.input_inode = fd, os.fstat(fd).st_ino
            os.set_blocking(fd, False)
            self._node.tree.tell_root(in_tree.stdin_wanted(self._node.index))
            return
        node, writer, patterns = self._node, rank.name, self._patterns
        stream = 1 if node.options.merge_stderr else stream

        def is_only_writer() -> bool:
            """Then it changes no byte of a file or pipe when a bar is passed on before its line ends."""
            alone = rank.job.map.size == 1 and len(self._jobs.by_id) == 1
            return alone and not (node.options.merge_stderr or node.console.has_one_file)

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

        pipe = Pipe(node.loop, fd, lambda: self._tag(rank), is_only_writer, emit, closed)
        self._pipes.add(pipe)
        rank.pipes.append(pipe)
        pipe.listen(self._in_flight <= WINDOW)
        self._fit(rank)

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
            # In the background, reading would stop the launcher. A debugger may also have taken what was typed.
            if os.isatty(0) and (self.input_is_lent or not in_foreground(0) or not select.select([0], [], [], 0)[0]):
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


def in_foreground(fd: int) -> bool:
    try:
        return os.tcgetpgrp(fd) == os.getpgrp()
    except OSError:  # not the controlling terminal
        return True
