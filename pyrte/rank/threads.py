"""A rank's other threads: how many its libraries start, and whether one could end a wait that no rank can."""

from __future__ import annotations

import os
import sys
import time
from _thread import get_ident
from sys import _current_frames

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

RECENT = 0.5  # a waiting thread asks at least every 0.2 s
SETTLED = 1.0  # a thread that has just been woken looks blocked until it gets the GIL


def limit_pools(oversubscribed: bool) -> None:
    """Call before the program's libraries are loaded: each would start a thread per CPU, in every rank.

    OpenBLAS, MKL and BLIS heed OpenMP's variable unless their own is set, so any of the user's settings wins.
    """
    if oversubscribed:
        os.environ.setdefault("OMP_NUM_THREADS", "1")


def _waits_for_another_thread(frame: FrameType) -> bool:
    """Whether it is in join(), or at an event, a queue or an empty pool, with no timeout."""
    place = frame.f_globals.get("__name__"), frame.f_code.co_name
    if place == ("concurrent.futures.thread", "_worker"):
        return True
    blocking = ("wait", "join", "_wait_for_tstate_lock", "_shutdown")
    return place[0] == "threading" and place[1] in blocking and frame.f_locals.get("timeout") in (None, -1)


def _is_daemon() -> bool:
    threading = sys.modules.get("threading")
    return threading is not None and bool(threading.current_thread().daemon)


def there_are_others() -> bool:
    return len(_current_frames()) > 1 and not sys.is_finalizing()


class HopelessWaits:
    def __init__(self) -> None:
        self._asked: dict[int, float] = {}  # by thread
        self._last_hope = 0.0

    def go_on(self, cancellable: bool) -> bool:
        """Whether this thread should go on waiting for ranks that have finished well, rather than raise.

        Another thread may cancel its request, and a daemon thread is expected to be waiting when the program ends.
        """
        if not there_are_others() or not (cancellable or _is_daemon()):
            return False
        now = time.monotonic()
        self._asked = {thread: when for thread, when in self._asked.items() if now - when < RECENT}
        newcomer = get_ident() not in self._asked
        self._asked[get_ident()] = now
        others = (frame for thread, frame in _current_frames().items() if thread not in self._asked)
        if newcomer or not all(map(_waits_for_another_thread, others)):
            self._last_hope = now
        return now - self._last_hope < SETTLED
