"""The answer to a request that a daemon serves."""

from __future__ import annotations

import os

from pyrte import error_classes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import Any


class Reply:
    """The way back to whoever made a request: a rank, another daemon of the tree, or another job."""

    def __init__(self, send: Callable[[int, Any, Sequence[int]], object]) -> None:
        self._send = send
        self.wanted = True  # until it is answered, or the asker goes away
        self.on_withdrawal: Callable[[], object] | None = None

    def __call__(self, value: Any = None, fds: Sequence[int] = (), error: int = error_classes.SUCCESS) -> None:
        if self.wanted:
            self.wanted = False
            self._send(error, value, fds)
        else:
            for fd in fds:
                os.close(fd)

    def fail(self, error: int, text: str) -> None:
        self(text, error=error)

    def withdraw(self) -> None:
        """The asker no longer waits."""
        if self.wanted:
            self.wanted = False
            if self.on_withdrawal is not None:
                self.on_withdrawal()
