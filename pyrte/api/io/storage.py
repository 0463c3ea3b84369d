"""One rank's dealings with the file system, other than reads and writes."""

from __future__ import annotations

import errno
import os
import stat
lazy import fcntl

from pyrte import error_classes as codes
from pyrte._fileio import is_on_nfs
from pyrte.api import constants
from pyrte.api.constants import MODE_CREATE, MODE_EXCL, MODE_RDONLY, MODE_RDWR, MODE_SEQUENTIAL, MODE_WRONLY
from pyrte.errors import MPIError

# With these, ROMIO is told which of its drivers to use. They are no part of the name.
_DRIVERS = ("ufs", "nfs", "lustre", "gpfs", "xfs", "panfs", "pvfs2", "beegfs")
_ACCESS = {MODE_RDONLY: os.O_RDONLY, MODE_WRONLY: os.O_WRONLY, MODE_RDWR: os.O_RDWR}
_ALL_MODES = MODE_CREATE | MODE_EXCL | MODE_SEQUENTIAL | sum(_ACCESS)
_ALL_MODES |= constants.MODE_APPEND | constants.MODE_DELETE_ON_CLOSE | constants.MODE_UNIQUE_OPEN


def path_of(name: str) -> str:
    """Absolute, because the program may change its directory while the file is open."""
    driver, colon, rest = name.partition(":")
    path = rest if colon and driver.lower() in _DRIVERS else name
    if not path or "\0" in path:
        raise MPIError(codes.ERR_BAD_FILE, f"{name!r} is not the name of a file")
    return path if os.path.isabs(path) else os.path.join(os.getcwd(), path)


def check_mode(amode: int) -> None:
    if amode & ~_ALL_MODES:
        problem = f"{amode} is not a sum of the modes of a file"
    elif amode & sum(_ACCESS) not in _ACCESS:
        problem = "expected exactly one of MODE_RDONLY, MODE_WRONLY and MODE_RDWR"
    elif amode & MODE_RDONLY and amode & (MODE_CREATE | MODE_EXCL):
        problem = "MODE_RDONLY goes with neither MODE_CREATE nor MODE_EXCL"
    elif amode & MODE_RDWR and amode & MODE_SEQUENTIAL:
        problem = "MODE_SEQUENTIAL does not go with MODE_RDWR"
    else:
        return
    raise MPIError(codes.ERR_AMODE, problem)


def open_first(path: str, amode: int, permissions: int) -> int:
    """For the one rank that may create the file."""
    flags = _ACCESS[amode & sum(_ACCESS)]
    if amode & MODE_CREATE:
        flags |= os.O_CREAT | (os.O_EXCL if amode & MODE_EXCL else 0)
    fd = os.open(path, flags, permissions)
    if stat.S_ISDIR(os.fstat(fd).st_mode):
        os.close(fd)
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    return fd


def open_again(path: str, amode: int) -> int:
    """For the others. If they created it too, a folder that is not shared would get a part of it on each node."""
    flags = _ACCESS[amode & sum(_ACCESS)]
    try:
        return os.open(path, flags)
    except FileNotFoundError:
        refresh(os.path.dirname(path))  # NFS may remember that there was no such name
    try:
        return os.open(path, flags)
    except FileNotFoundError:
        hint = "rank 0 has opened it, but this rank finds none: all must name one file, in a folder that they share"
        raise OSError(errno.ENOENT, hint) from None


def bypass_nfs_cache(fd: int) -> None:
    """Linux's NFS client may write back all of a cached page, and with it bytes that another node has changed."""
    if is_on_nfs(fd):
        fcntl.fcntl(fd, fcntl.F_SETFL, fcntl.fcntl(fd, fcntl.F_GETFL) | os.O_DIRECT)


def refresh(path: str, amode: int = MODE_RDONLY) -> None:
    """Close-to-open consistency shows a node what others have flushed only when it opens the file."""
    try:
        os.close(os.open(path, _ACCESS[amode & sum(_ACCESS)] | os.O_NONBLOCK))
    except OSError:
        pass  # it was renamed or removed, which does not harm the descriptor


def flush(fd: int) -> None:
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno != errno.EINVAL:  # a device such as /dev/null has nothing to flush
            raise
