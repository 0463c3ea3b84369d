"""What the ranks of a file share: a pointer, and the lock of atomic mode.

Both are in a window at rank 0, which serves them while it computes. File locks would need a mount option on Lustre and
a lock daemon on NFS.
"""

from __future__ import annotations

from _thread import allocate_lock

from pyrte.api.constants import LOCK_EXCLUSIVE, LOCK_SHARED, MODE_NOCHECK
from pyrte.api.io.failures import words
from pyrte.api.op import REPLACE, SUM
from pyrte.api.window import Win

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from pyrte.api.comm import Intracomm


class Shared:
    def __init__(self, comm: Intracomm) -> None:
        """Collective. It cannot wait for the first use, because that may be one rank's Write_shared."""
        self._threads = allocate_lock()  # a window's lock is held by a process, not by a thread
        self._pointer = 0  # if there is no window
        self._window: Win | None = None
        if comm.size > 1:
            self._window = Win.Allocate(0 if comm.rank else 8, 8, comm=comm)

    def _update(self, operand: int, op: Any) -> int:
        given, found = words(1), words(1)
        given[0] = operand
        with self._threads:
            if self._window is None:
                found[0], self._pointer = self._pointer, operand + (self._pointer if op is SUM else 0)
            else:
                self._window.Lock(0, LOCK_SHARED, MODE_NOCHECK)  # the update is atomic by itself
                try:
                    self._window.Fetch_and_op(given, found, 0, 0, op)
                finally:
                    self._window.Unlock(0)
        return found[0]

    def advance(self, size: int) -> int:
        """Returns the position before."""
        return self._update(size, SUM)

    def seek(self, position: int) -> None:
        self._update(position, REPLACE)

    def under_lock(self, exclusive: bool, function: Callable[..., int], *arguments: Any) -> int:
        with self._threads:
            if self._window is None:
                return function(*arguments)
            self._window.Lock(0, LOCK_EXCLUSIVE if exclusive else LOCK_SHARED)
            try:
                return function(*arguments)
            finally:
                self._window.Unlock(0)

    def free(self) -> None:
        """Collective."""
        if self._window is not None:
            self._window.Free()
