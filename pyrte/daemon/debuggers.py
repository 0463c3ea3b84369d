"""The debuggers that have stopped on this node. In its turn, each gets a pseudo-terminal that leads to the root."""

from __future__ import annotations

import os
import signal
import termios
from contextlib import suppress
from typing import TYPE_CHECKING

from pyrte.daemon import pseudo_terminals
from pyrte.daemon.output import read_available
from pyrte.daemon.setup import LAUNCHED
from pyrte.daemon.turns import Turns
from pyrte.wire import terminal
from pyrte.wire.channel import closed, pid_of_other_end
from pyrte.wire.protocol import Fds, Handlers

if TYPE_CHECKING:
    from pyrte.daemon.node import Node
    from pyrte.daemon.ranks import Rank
    from pyrte.daemon.streams import Streams
    from pyrte.wire.channel import ServedChannel
    from pyrte.wire.records import FromDebugger, TerminalSize

CTRL_C = b"\x03"


class Debugger:
    """One stop of one process, which may be a rank's child."""

    def __init__(self, rank: Rank, channel: ServedChannel) -> None:
        self.rank, self.channel = rank, channel
        self.label = f"rank {rank.label}"
        self.wants_turn = False
        self.master = self.slave = -1  # until its turn
        self.keys = b""  # that its terminal has had no room for
        self._pid = pid_of_other_end(channel.socket)

    def signal(self, number: int) -> None:
        if self._pid:
            with suppress(ProcessLookupError):
                os.kill(self._pid, number)


class Debuggers:
    def __init__(self, node: Node, streams: Streams) -> None:
        self._node, self._streams = node, streams
        self._stopped: dict[int, Debugger] = {}
        self._stops = 0
        node.messages.on(terminal.turn_begins)(self._begin)
        node.messages.on(terminal.turn_refused)(self._refuse)
        node.messages.on(terminal.keys_typed)(self._type)
        node.messages.on(terminal.prompt_output_written)(self._listen)
        streams.on_resize.append(self._resize)
        self.turns = Turns(node, streams)  # only the root is asked for one

    def admit(self, rank: Rank, channel: ServedChannel, input_inode: int | None) -> None:
        node, debugger = self._node, Debugger(rank, channel)
        number = self._stops = self._stops + 1
        self._stopped[number] = debugger
        messages: Handlers[FromDebugger] = Handlers()
        messages.on(terminal.debugger_resumes)(lambda stepping: self._end(number, stepping))
        messages.on(closed)(lambda: self._end(number, False))
        channel.handle = messages.dispatch
        if node.mode != LAUNCHED:
            self._refuse(number)
        elif input_inode not in (None, self._streams.input_inode):  # the program has given it input of its own
            channel.send(terminal.no_terminal(debugger.label, ""))
        else:
            for pipe in list(rank.pipes):  # what the rank has printed comes before its prompt
                pipe.drain()
            stop, debugger.wants_turn = (node.index, number), True
            node.tree.tell_root(terminal.turn_wanted(stop, rank.name, debugger.label, input_inode is not None))

    def _refuse(self, number: int) -> None:
        if (debugger := self._stopped.get(number)) is None:
            return
        rank = debugger.rank
        advice = "Run the job at a terminal" if self._node.mode == LAUNCHED else (
            "srun gives the ranks no terminal. Run `python -m pyrte` without srun, in the shell of salloc"
        )  # fmt: skip
        if not rank.job.spawned:
            option = "--stdin" if rank.nursery is not None else "srun --input"
            advice += f", or give pdb's commands as the job's input, with {option} {rank.vpid}"
        debugger.channel.send(terminal.no_terminal(debugger.label, advice))

    def _begin(self, number: int, size: TerminalSize) -> None:
        if (debugger := self._stopped.get(number)) is not None:
            debugger.master, debugger.slave = pseudo_terminals.open_pair(size)
            os.set_blocking(debugger.master, False)
            debugger.channel.send(terminal.use_terminal(debugger.label, Fds([os.dup(debugger.slave)])))
            self._listen(number)

    def _listen(self, number: int) -> None:
        if (debugger := self._stopped.get(number)) is not None:
            self._node.loop.on_readable(debugger.master, lambda: self._relay(number, debugger))

    def _relay(self, number: int, debugger: Debugger) -> None:
        self._node.loop.on_readable(debugger.master, None)
        self._node.tree.tell_root(terminal.prompt_output((self._node.index, number), read_available(debugger.master)))

    def _type(self, number: int, keys: bytes) -> None:
        if (debugger := self._stopped.get(number)) is None:
            self._node.tree.tell_root(terminal.keys_unread(keys))
            return
        if CTRL_C in keys:  # the kernel signals only the processes whose controlling terminal this is
            termios.tcflush(debugger.slave, termios.TCIFLUSH)
            debugger.signal(signal.SIGINT)
            debugger.keys, keys = b"", keys.rpartition(CTRL_C)[2]
        debugger.keys += keys
        with suppress(BlockingIOError):
            debugger.keys = debugger.keys[os.write(debugger.master, debugger.keys) :]
        self._node.loop.on_writable(debugger.master, (lambda: self._type(number, b"")) if debugger.keys else None)

    def _resize(self, size: TerminalSize) -> None:
        for debugger in self._stopped.values():
            if debugger.master >= 0:
                pseudo_terminals.resize(debugger.master, size)
                debugger.signal(signal.SIGWINCH)

    def _end(self, number: int, stepping: bool) -> None:
        node, debugger, unread = self._node, self._stopped.pop(number), b""
        if debugger.master >= 0:
            node.loop.forget(debugger.master)
            node.tree.tell_root(terminal.prompt_output((node.index, number), read_available(debugger.master)))
            unread = pseudo_terminals.take_unread_input(debugger.slave) + debugger.keys
            os.close(debugger.master)
            os.close(debugger.slave)
        if debugger.wants_turn:
            node.tree.tell_root(terminal.turn_over((node.index, number), stepping))
            node.tree.tell_root(terminal.keys_unread(unread))
        debugger.channel.close()
