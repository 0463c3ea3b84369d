"""The root's part in debugging: ranks that have stopped take turns at the launcher's terminal."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from pyrte.daemon.keyboard import Keyboard, open_terminal
from pyrte.daemon.output import size_of_terminal
from pyrte.daemon.streams import in_foreground
from pyrte.wire import terminal

if TYPE_CHECKING:
    from pyrte.daemon.node import Node
    from pyrte.daemon.streams import Streams
    from pyrte.wire.loop import Timer
    from pyrte.wire.records import Stop

# A rank that steps keeps its turn, but not for longer than this: its line may wait for a rank that wants the terminal.
LONGEST_STEP = 1.0


class Turns:
    def __init__(self, node: Node, streams: Streams) -> None:
        self._node, self._streams = node, streams
        self._waiting: dict[Stop, int] = {}  # in order, each with its rank's name
        self._current: Stop | None = None
        self._last_rank = 0
        self._step: Timer | None = None  # while the turn is kept for that rank
        self._typed_ahead = b""
        self._keyboard: Keyboard | None = None
        self._fd = self._stream = -1
        node.messages.on(terminal.turn_over)(self._over)
        node.messages.on(terminal.prompt_output)(self._show)
        node.messages.on(terminal.keys_unread)(self._pass_on)

    def _open(self) -> Keyboard | None:
        if self._keyboard is None and (fd := open_terminal()) is not None:
            self._fd, self._stream = fd, self._node.console.add_terminal(fd)
            self._keyboard = Keyboard(self._node.loop, fd, self._typed)
            self._node.at_exit.append(self._keyboard.give_back)
            self._streams.on_suspension.append(self._suspension)
        return self._keyboard

    def wanted(self, stop: Stop, who: int, label: str, has_input: bool) -> None:
        if (has_input and not os.isatty(0)) or self._open() is None:
            self._node.tree.send(stop[0], terminal.turn_refused(stop[1]))
            return
        if not (self._waiting or self._current or in_foreground(self._fd)):
            self._node.console.say(f"pyrte: {label} is in the debugger. Bring the job to the foreground to type.\n")
        self._waiting[stop] = who
        if self._step is not None and who == self._last_rank:
            self._step.cancel()
            self._step = None
            self._begin(stop)
        elif self._step is None:
            self._next()

    def _next(self) -> None:
        self._step = None
        if self._waiting and self._current is None and not self._node.aborting:
            self._begin(next(iter(self._waiting)))

    def _begin(self, stop: Stop) -> None:
        assert self._keyboard is not None
        self._current, self._last_rank = stop, self._waiting.pop(stop)
        self._streams.input_is_lent = True
        self._keyboard.take()
        self._node.console.begin_prompt(self._stream)
        self._node.tree.send(stop[0], terminal.turn_begins(stop[1], size_of_terminal(self._fd)))
        keys, self._typed_ahead = self._typed_ahead, b""
        self._pass_on(keys)

    def _over(self, stop: Stop, stepping: bool) -> None:
        self._waiting.pop(stop, None)
        if stop != self._current:
            return
        assert self._keyboard is not None
        self._current = None
        self._streams.input_is_lent = False
        self._keyboard.give_back()
        self._node.console.end_prompt(self._stream)
        self._step = self._node.loop.after(LONGEST_STEP * stepping, self._next)

    def _typed(self, keys: bytes) -> None:
        if keys:
            self._pass_on(keys)
        else:
            self._node.fail(1, "the terminal was closed while a rank was in the debugger")

    def _pass_on(self, keys: bytes) -> None:
        if self._current is None:
            self._typed_ahead += keys
        elif keys:
            self._node.tree.send(self._current[0], terminal.keys_typed(self._current[1], keys))

    def _show(self, stop: Stop, data: bytes) -> None:
        self._node.console.write_prompt(
            self._stream, data, lambda: self._node.tree.send(stop[0], terminal.prompt_output_written(stop[1]))
        )

    def _suspension(self, suspended: bool) -> None:
        if self._keyboard is None or self._current is None:
            return
        if suspended:
            self._keyboard.give_back()
        else:
            self._keyboard.take()
