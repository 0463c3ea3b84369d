"""Small values that a job's ranks leave for each other with their daemons."""

from __future__ import annotations

import itertools
import pickle
from typing import Any

from pyrte import error_classes
from pyrte.errors import MPIError, NotFound, PyrteError, TimedOut
from pyrte.rank import runtime
from pyrte.wire import requests

LARGEST_VALUE = 16 << 20
_fences = itertools.count()


def _checked(key: str) -> str:
    if not isinstance(key, str):
        raise TypeError(f"a modex key is a string, found {type(key).__name__}")
    return str(key)


def put(key: str, value: Any) -> None:
    """Leave a copy of `value` under this rank's `key`, in place of any earlier one."""
    rank, data = runtime.current(), pickle.dumps(value, 5)
    if len(data) > LARGEST_VALUE:
        raise PyrteError(f"a modex value may take {LARGEST_VALUE >> 20} MiB, and this one takes {len(data):,} bytes")
    rank.daemon.call(requests.put(rank.map.jobid, rank.vpid, _checked(key), data))


def fence() -> None:
    """Collective over the job: returns when every rank has made the puts that came before its own call."""
    rank = runtime.current()
    rank.daemon.call(requests.fence(rank.map.jobid, next(_fences)), waiting="in modex.fence()")


def get(rank: int, key: str, timeout: float | None = None) -> Any:
    """What a rank of this job has put. Waits up to `timeout` seconds for it, or until that rank finishes."""
    own = runtime.current()
    if not 0 <= rank < own.map.size:
        raise ValueError(f"there is no rank {rank} among {own.map.size}")
    waiting = f"in modex.get({rank}, {key!r})" if timeout is None else None
    request = requests.get(own.map.jobid, int(rank), _checked(key), None if timeout is None else float(timeout))
    try:
        data = own.daemon.call(request, waiting=waiting)
    except MPIError as error:
        if error.error_code == error_classes.ERR_PENDING:
            raise TimedOut(f'rank {rank} did not put "{key}" within {timeout:g} s') from None
        raise NotFound(f'rank {rank} has not put "{key}", and {error.args[-1]}') from None
    return pickle.loads(data)
