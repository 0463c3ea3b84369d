"""An open file: its life, its size, its view and its pointers."""

from __future__ import annotations

import os

from pyrte import error_classes as codes
from pyrte._fileio import NOWHERE, Aggregation, Descriptor
from pyrte.api import constants
from pyrte.api.comm import Intracomm
from pyrte.api.constants import MODE_RDONLY, MODE_SEQUENTIAL, MODE_WRONLY, SEEK_CUR, SEEK_END, SEEK_SET
from pyrte.api.errhandler import ERRORS_RETURN, Reaction
from pyrte.api.exchanges import share
from pyrte.api.io import hints, storage
from pyrte.api.io.access import Setting
from pyrte.api.io.failures import FAILURES, Jury, as_mpi_error, attempt
from pyrte.api.io.shared import Shared
from pyrte.api.named_types import BYTE
from pyrte.errors import MPIError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Self

    from pyrte._engine import TypeHandle
    from pyrte.api.context import CommState
    from pyrte.api.io.failures import Failure

_AS_BYTES = Setting(0, BYTE._live(), BYTE._live(), "native")


class OpenFile(Descriptor):
    """In a `with` statement, errors become MPI's and go to the file's handler."""

    handle_class: Any
    reaction: Reaction = ERRORS_RETURN._state
    atomic = False

    def __init__(self, parent: CommState, name: str, amode: int, given: dict[str, str]) -> None:
        """Collective."""
        if parent.inter:
            raise MPIError(codes.ERR_COMM, "a file needs an intracommunicator: Merge this one first")
        self.fd, self.name, self.amode = -1, name, amode
        self.context = parent.child(parent.next_id(), parent.local)
        self.context.reaction = ERRORS_RETURN._state
        self.jury = Jury(self.context.bare(), name)
        try:
            self._open(given)
        except BaseException:
            if self.fd >= 0:
                os.close(self.fd)
            self.context.unregister()
            raise

    def _open(self, given: dict[str, str]) -> None:
        jury, amode = self.jury, self.amode
        self._nodes = hints.ranks_by_node(self.context.local)
        self.spans_nodes = len(self._nodes) > 1
        jury.require_same(amode, "amode", attempt(self._check, given))
        jury.agree(attempt(self._take_descriptor) if jury.rank == 0 else None)
        failure = attempt(self._take_descriptor) if jury.rank else None
        inode = 0 if failure is not None else self._facts.st_ino & (NOWHERE - 1)
        least, negated = jury.agree(failure, inode, ~inode)
        # Ranks that have opened a file each, such as copies on their nodes' disks, cannot access them for each other.
        self._one_file = least == ~negated
        self._plan({"striping_unit": str(self._facts.st_blksize or 1)}, given)
        self.shared = Shared(Intracomm._of(self.context))
        self._adopt(_AS_BYTES)
        self.pointer = jury.delegate(self._start_shared_pointer)

    def _check(self, given: dict[str, str]) -> None:
        storage.check_mode(self.amode)
        self.path, self._permissions = storage.path_of(self.name), hints.permissions(given)

    def _take_descriptor(self) -> None:
        if self.jury.rank:
            self.fd = storage.open_again(self.path, self.amode)
        else:
            self.fd = storage.open_first(self.path, self.amode, self._permissions)
        self._facts = os.fstat(self.fd)
        if self.spans_nodes and not self.amode & MODE_RDONLY:
            storage.bypass_nfs_cache(self.fd)

    def _start_shared_pointer(self) -> int:
        position = self._facts.st_size if self.amode & constants.MODE_APPEND else 0
        self.shared.seek(position)
        return position

    def _plan(self, before: dict[str, str], given: dict[str, str]) -> None:
        """Collective. Rank 0's hints hold for all, because ranks with different blocks would not meet."""
        merged = share(self.jury.comm, before | hints.understood(given), 0)
        if not hasattr(self, "plan") or merged != self.plan.hints:
            self.plan: hints.Plan = hints.Plan(merged, self._nodes)
            self.aggregation = Aggregation(self.jury, self.plan) if self.jury.size > 1 and self._one_file else None

    def _adopt(self, setting: Setting) -> None:
        self.setting, self.view, self.unit = setting, setting.view, setting.unit
        plain = setting.representation is None and not (self.atomic or self.amode & MODE_SEQUENTIAL or self.fd < 0)
        self.plain_reads = plain and not self.amode & MODE_WRONLY
        self.plain_writes = plain and not self.amode & MODE_RDONLY

    def __enter__(self) -> Self:
        if self.fd < 0:
            raise MPIError(codes.ERR_FILE, f"{self.name!r} was closed through another handle")
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and isinstance(error, FAILURES):
            failure = self.failure(error)
            if failure is not error:
                raise failure from None

    def failure(self, cause: Failure) -> MPIError:
        error = as_mpi_error(cause, self.name)
        self.reaction.react(self.handle_class._of(self), error)
        return error

    def settle(self) -> None:
        """Complete the non-blocking calls, whose requests the program may have freed."""
        self.independents.drain()
        self.collectives.drain()

    def close(self) -> None:
        """Collective. Afterwards it is closed, even if this raises."""
        self.settle()
        fd, self.fd = self.fd, -1
        self._adopt(_AS_BYTES)
        try:
            failure = attempt(os.close, fd)
            self.shared.free()
            failure = attempt(self.jury.agree, failure)
            if self.amode & constants.MODE_DELETE_ON_CLOSE:
                removal = attempt(os.unlink, self.path) if self.jury.rank == 0 else None
                removal = attempt(self.jury.agree, removal)
                failure = failure or removal
            if failure is not None:
                raise failure
        finally:
            self.context.unregister()
            self.aggregation = None

    def refresh(self) -> None:
        if self.spans_nodes:
            storage.refresh(self.path, self.amode)

    def sync(self) -> None:
        self.settle()
        dirty, self.dirty = self.dirty, False
        self.jury.agree(attempt(storage.flush, self.fd) if dirty else None)
        self.refresh()

    def size(self) -> int:
        self.refresh()
        return os.fstat(self.fd).st_size

    def resize(self, size: int, allocate: bool) -> None:
        self.settle()
        failure = attempt(self.permit, True, True)
        if not 0 <= size < NOWHERE:
            size, failure = 0, MPIError(codes.ERR_ARG, f"expected a size from 0 to 2**62, found {size}")
        self.jury.require_same(size, "size", failure)
        if self.spans_nodes:  # what a node has yet to write back must not land after the file is cut
            self.sync()
        self.jury.delegate(self._resize, size, allocate)
        self.refresh()

    def _resize(self, size: int, allocate: bool) -> None:
        self.dirty = True
        if not allocate:
            os.ftruncate(self.fd, size)
        elif size:
            os.posix_fallocate(self.fd, 0, size)

    def permit(self, writing: bool, seeks: bool) -> None:
        if writing and self.amode & MODE_RDONLY:
            raise MPIError(codes.ERR_READ_ONLY, f"{self.name!r} was opened with MODE_RDONLY")
        if not writing and self.amode & MODE_WRONLY:
            raise MPIError(codes.ERR_ACCESS, f"{self.name!r} was opened with MODE_WRONLY")
        if seeks and self.amode & MODE_SEQUENTIAL:
            raise MPIError(codes.ERR_UNSUPPORTED_OPERATION, "MODE_SEQUENTIAL allows only shared and ordered access")

    def set_hints(self, given: dict[str, str]) -> None:
        self.settle()
        self._plan(self.plan.hints, given)

    def set_atomicity(self, flag: bool) -> None:
        self.settle()
        self.jury.require_same(flag, "atomicity")
        if flag and self.spans_nodes:
            self.sync()
        self.atomic = flag
        self._adopt(self.setting)

    def set_view(self, disp: int, etype: TypeHandle, filetype: TypeHandle, datarep: str, given: dict[str, str]) -> None:
        self.settle()
        if self.amode & MODE_SEQUENTIAL:
            self.jury.agree()
        setting, failure = self.setting, None
        try:
            if disp == constants.DISPLACEMENT_CURRENT and self.amode & MODE_SEQUENTIAL:
                disp = self.byte_offset(self.shared.advance(0) // self.unit)
            setting = Setting(disp, etype._live(), filetype._live(), datarep)
        except FAILURES as error:
            failure = error
        self.jury.agree(failure)
        self._plan(self.plan.hints, given)
        self._adopt(setting)
        self.pointer = self.jury.delegate(self.shared.seek, 0)

    def byte_offset(self, offset: int) -> int:
        position = offset * self.unit
        if position >= 0 and not self.view.size:
            return self.setting.disp
        if not (0 <= position < NOWHERE and self.view.reaches(position, 1)):
            raise MPIError(codes.ERR_ARG, f"the offset {offset} is negative, or lies beyond byte 2**62")
        return self.view.offset_of(position)

    def _sought(self, offset: int, whence: int, current: int) -> int:
        self.permit(bool(self.amode & MODE_WRONLY), True)
        if whence not in (SEEK_SET, SEEK_CUR, SEEK_END):
            raise MPIError(codes.ERR_ARG, f"expected SEEK_SET, SEEK_CUR or SEEK_END, found {whence}")
        if whence == SEEK_END:
            current = self.view.position_of(self.size())
        offset += 0 if whence == SEEK_SET else -(-current // self.unit)
        if not 0 <= offset * self.unit < NOWHERE:
            raise MPIError(codes.ERR_ARG, f"cannot seek to the offset {offset}")
        return offset * self.unit

    def seek(self, offset: int, whence: int) -> None:
        self.pointer = self._sought(offset, whence, self.pointer)

    def seek_shared(self, offset: int, whence: int) -> None:
        self.settle()
        self.jury.require_same(max(min(offset, NOWHERE), -NOWHERE), "offset")
        self.jury.delegate(lambda: self.shared.seek(self._sought(offset, whence, self.shared.advance(0))))
