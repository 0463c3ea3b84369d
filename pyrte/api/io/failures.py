"""The system's errors as MPI's, and how the ranks of a collective come to raise the same one."""

from __future__ import annotations

import errno

from pyrte import error_classes as codes
from pyrte.api.exchanges import share
from pyrte.api.op import MIN
from pyrte.errors import MPIError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from pyrte._engine import Communicator

    Failure = OSError | MPIError | MemoryError

FAILURES = (OSError, MPIError, MemoryError)
_CLASSES = {
    errno.ENOENT: codes.ERR_NO_SUCH_FILE,
    errno.EEXIST: codes.ERR_FILE_EXISTS,
    errno.ENOSPC: codes.ERR_NO_SPACE,
    errno.EDQUOT: codes.ERR_QUOTA,
    errno.EROFS: codes.ERR_READ_ONLY,
    errno.ENOMEM: codes.ERR_NO_MEM,
    **dict.fromkeys((errno.EACCES, errno.EPERM), codes.ERR_ACCESS),
    **dict.fromkeys((errno.EBUSY, errno.ETXTBSY), codes.ERR_FILE_IN_USE),
    **dict.fromkeys((errno.ENAMETOOLONG, errno.ENOTDIR, errno.EISDIR, errno.ELOOP), codes.ERR_BAD_FILE),
}


def as_mpi_error(failure: Failure, name: str) -> MPIError:
    if isinstance(failure, MPIError):
        return failure
    if isinstance(failure, MemoryError):
        return MPIError(codes.ERR_NO_MEM, f"{name!r}: {str(failure) or 'out of memory'}")
    return MPIError(_CLASSES.get(failure.errno or 0, codes.ERR_IO), f"{name!r}: {failure.strerror or failure}")


def attempt(function: Callable[..., object], *arguments: Any) -> Failure | None:
    try:
        function(*arguments)
    except FAILURES as failure:
        return failure
    return None


def words(count: int) -> memoryview:
    return memoryview(bytearray(8 * count)).cast("q")


class Jury:
    """The ranks that have a file open."""

    def __init__(self, comm: Communicator, name: str) -> None:
        self.comm, self.rank, self.size, self.name = comm, comm.rank, comm.size, name
        self._votes, self._least = words(3), words(3)

    def agree(self, failure: Failure | None = None, first: int = 0, second: int = 0) -> tuple[int, int]:
        """Collective, and a barrier. Raises the failure of the lowest rank that has one, or returns two minima."""
        if self.size == 1:
            if failure is not None:
                raise as_mpi_error(failure, self.name)
            return first, second
        votes, least = self._votes, self._least
        votes[0], votes[1], votes[2] = self.size if failure is None else self.rank, first, second
        self.comm.Allreduce(votes, least, MIN)
        if least[0] == self.size:
            return least[1], least[2]
        error = MPIError() if failure is None else as_mpi_error(failure, self.name)
        code, text = share(self.comm, (error.error_code, error._text), least[0])
        raise MPIError(code, f"{text} (on rank {least[0]})")

    def require_same(self, value: int, what: str, failure: Failure | None = None) -> None:
        least, negated = self.agree(failure, value, ~value)
        if least != ~negated:
            raise MPIError(codes.ERR_NOT_SAME, f"the ranks must give the same {what}, found {least} and {~negated}")

    def delegate(self, function: Callable[..., Any], *arguments: Any) -> int:
        """Collective. Rank 0 makes the call, and all get its failure or the number that it returns."""
        result, failure = 0, None
        if self.rank == 0:
            try:
                result = function(*arguments) or 0
            except FAILURES as error:
                failure = error
        return -self.agree(failure, -result)[0]
