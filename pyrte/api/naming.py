"""Names that one user's jobs publish for each other: records in ~/.pyrte/names, with no server.

A record is a line of JSON that says who owns it, and then the pickled value.
"""

from __future__ import annotations

import time
lazy import hashlib
lazy import json
lazy import pickle

from pyrte import _engine as engine
from pyrte import error_classes, home
from pyrte.errors import MPIError, NotFound, PyrteError, TimedOut
from pyrte.names import new_token
from pyrte.rank import runtime
from pyrte.wire import requests

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from pyrte.wire.records import NameRecord

FORMAT = 1
LARGEST_VALUE = 16 << 20


def _path_of(name: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f"a name is a string, found {type(name).__name__}")
    return f"{home.folder('names')}/{hashlib.sha256(name.encode(errors='surrogatepass')).hexdigest()}"


def _header(name: str) -> bytes:
    rank = runtime.current()
    contact = rank.daemon.call(requests.contact())
    owner: NameRecord = {"token": new_token(), "format": FORMAT, "name": name, "job": rank.map.uid, "contact": contact}
    return json.dumps(owner).encode()


def _read(path: str) -> tuple[bytes, NameRecord, bytes] | None:
    """A record's first line, its owner and its value."""
    if (content := home.read_private(path)) is None:
        return None
    line, _, value = content.partition(b"\n")
    try:
        owner = json.loads(line)
        if owner["format"] != FORMAT:
            raise PyrteError(f"{path} was written by a newer pyrte")
    except ValueError, KeyError, TypeError:
        raise PyrteError(f"{path} is damaged: remove it") from None
    return line, owner, value


def _is_alive(owner: NameRecord) -> bool:
    try:
        return runtime.current().daemon.call_other_job(owner["contact"], requests.is_alive(owner["job"]))
    except MPIError as error:
        if error.error_code == error_classes.ERR_PROC_ABORTED:
            return False
        raise PyrteError(
            f'cannot tell whether the job that published "{owner["name"]}" still runs: {error.args[-1]}'
        ) from None


def _live_record(path: str) -> tuple[bytes, NameRecord, bytes] | None:
    """The record at `path`, after any dead job's has been cleared away."""
    while (record := _read(path)) is not None and not _is_alive(record[1]):
        # Whoever wins this second record removes the first, so nobody can remove its successor by mistake.
        lock = f"{path.rpartition('/')[0]}/{record[1]['token']}.clearing"
        if home.claim(lock, _header(record[1]["name"])):
            home.remove_if_starts_with(path, record[0])
            home.remove(lock)
        elif _live_record(lock) is not None:
            engine.wait_until(bool, timeout=0.01)
    return record


def publish(name: str, value: Any) -> None:
    """Make a value known to this user's jobs, until it is unpublished or this job ends. The first publisher wins."""
    path, data = _path_of(name), pickle.dumps(value, 5)
    if len(data) > LARGEST_VALUE:
        raise PyrteError(
            f"a published value may take {LARGEST_VALUE >> 20} MiB, and this one takes {len(data):,} bytes"
        )
    header, rank = _header(name), runtime.current()
    while not home.claim(path, header + b"\n" + data):
        if (record := _live_record(path)) is not None:
            raise PyrteError(f'"{name}" is already published, by a job on {record[1]["contact"]["hostname"]}')
    rank.daemon.call(requests.own_file(rank.map.uid, path, header))


def lookup(name: str, timeout: float | None = 0) -> Any:
    """A published value. Waits up to `timeout` seconds for it, or with None for as long as it takes."""
    path, start, pause = _path_of(name), time.monotonic(), 0.002
    while (record := _live_record(path)) is None:
        if timeout is not None and time.monotonic() - start >= timeout:
            where = f"jobs see each other's names only if they share {home.folder()}"
            if timeout:
                raise TimedOut(f'no job published "{name}" within {timeout:g} s; {where}')
            raise NotFound(f'no running job has published "{name}"; {where}')
        engine.wait_until(bool, timeout=pause)
        pause = min(2 * pause, 0.1)
    return pickle.loads(record[2])


def unpublish(name: str) -> None:
    """Withdraw a name that a rank of this job published."""
    path = _path_of(name)
    record = _read(path)
    if record is None or record[1]["job"] != runtime.current().map.uid:
        raise NotFound(f'this job has not published "{name}"')
    home.remove_if_starts_with(path, record[0])
    runtime.current().daemon.call(requests.disown_file(path, record[0]))
