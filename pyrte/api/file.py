"""MPI.File. The work is done in pyrte.api.io, which is imported at the first use."""

from __future__ import annotations

import os

from pyrte import error_classes
from pyrte._engine import Handle, integer
from pyrte.api import settings
from pyrte.api.arguments import text
from pyrte.api.attributes import constant, state_of
from pyrte.api.comm import Intracomm
from pyrte.api.constants import MODE_RDONLY, SEEK_SET
from pyrte.api.datatype import Datatype
from pyrte.api.errhandler import ERRORS_ABORT, ERRORS_ARE_FATAL, ERRORS_RETURN, Errhandler, HasErrhandler, Reaction
from pyrte.api.group import Group
from pyrte.api.info import INFO_NULL, Info
from pyrte.api.named_types import BYTE
from pyrte.errors import MPIError
lazy from pyrte.api.io import failures, representation, storage
lazy from pyrte.api.io.failures import FAILURES, as_mpi_error
lazy from pyrte.api.io.transfers import FileState

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, NoReturn, Self

    from pyrte._engine import Request, Status

    Name = os.PathLike[str] | os.PathLike[bytes] | str | bytes

READ, WRITE = False, True
_HANDLERS = {"exception": ERRORS_RETURN, "abort": ERRORS_ABORT, "fatal": ERRORS_ARE_FATAL}  # by mpi4py.rc.errors


class _NoFile:
    """FILE_NULL's error handler takes the errors that have no open file."""

    reaction: Reaction = ERRORS_RETURN._state


def _fail(error: MPIError) -> NoReturn:
    _NoFile.reaction.react(File(), error)
    raise error from None


def _expect(value: Any, kind: type[Any]) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"expected {kind.__name__}, found {type(value).__name__}")
    return value


def _hints(info: Info) -> dict[str, str]:
    return dict(_expect(info, Info).items())


class File(Handle, HasErrhandler):
    """A file that a group of ranks has open. Offsets count the etypes of this rank's view."""

    _kind = "File"
    _state: FileState | None

    def _live(self) -> FileState:
        return self._state or _fail(MPIError(error_classes.ERR_FILE, "the File is null or closed"))

    @classmethod
    def Open(cls, comm: Intracomm, filename: Name, amode: int = MODE_RDONLY, info: Info = INFO_NULL) -> Self:
        name = os.fsdecode(filename)
        try:
            state = FileState(_expect(comm, Intracomm)._live(), name, integer(amode), _hints(info))
        except FAILURES as failure:
            _fail(as_mpi_error(failure, name))
        handler = _HANDLERS.get(settings.read_rc()["errors"])
        state.handle_class, state.reaction = File, _NoFile.reaction if handler is None else handler._state
        return cls._of(state)

    def Close(self) -> None:
        state = self._live()
        try:
            with state:
                state.close()
        finally:
            if state.fd < 0:
                self._release()

    def free(self) -> None:
        if self:
            self.Close()

    @classmethod
    def Delete(cls, filename: Name, info: Info = INFO_NULL) -> None:
        name = os.fsdecode(filename)
        _hints(info)
        try:
            os.unlink(storage.path_of(name))
        except failures.FAILURES as failure:
            _fail(failures.as_mpi_error(failure, name))

    def Get_errhandler(self) -> Errhandler:
        return Errhandler._of((self._state or _NoFile).reaction)

    def Set_errhandler(self, errhandler: Errhandler) -> None:
        (self._state or _NoFile).reaction = state_of(_expect(errhandler, Errhandler), error_classes.ERR_ARG)

    def Call_errhandler(self, errorcode: int) -> None:
        (self._state or _NoFile).reaction.react(self, MPIError(integer(errorcode)))

    def Set_size(self, size: int) -> None:
        with self._live() as file:
            file.resize(integer(size), False)

    def Preallocate(self, size: int) -> None:
        with self._live() as file:
            file.resize(integer(size), True)

    def Get_size(self) -> int:
        with self._live() as file:
            return file.size()

    def Sync(self) -> None:
        with self._live() as file:
            file.sync()

    def Get_amode(self) -> int:
        return self._live().amode

    def Get_group(self) -> Group:
        return Group._of(self._live().context.local)

    def Set_info(self, info: Info) -> None:
        with self._live() as file:
            file.set_hints(_hints(info))

    def Get_info(self) -> Info:
        return Info.Create(self._live().plan.in_effect() | {"filename": self._live().name})

    def Set_atomicity(self, flag: bool) -> None:
        with self._live() as file:
            file.set_atomicity(bool(flag))

    def Get_atomicity(self) -> bool:
        return self._live().atomic

    size, amode, group = property(Get_size), property(Get_amode), property(Get_group)
    info, atomicity = property(Get_info, Set_info), property(Get_atomicity, Set_atomicity)
    group_rank = property(lambda self: self._live().jury.rank)
    group_size = property(lambda self: self._live().jury.size)

    # Views and pointers

    def Set_view(
        self, disp: int = 0, etype: Datatype = BYTE, filetype: Datatype | None = None, datarep: str = "native",
        info: Info = INFO_NULL,
    ) -> None:  # fmt: skip
        etype, filetype = _expect(etype, Datatype), _expect(etype if filetype is None else filetype, Datatype)
        with self._live() as file:
            file.set_view(integer(disp), etype, filetype, "native" if datarep is None else text(datarep), _hints(info))

    def Get_view(self) -> tuple[int, Datatype, Datatype, str]:
        setting = self._live().setting
        etype, filetype = (
            layout.datatype() if layout.predefined else layout.datatype().Dup()
            for layout in (setting.etype, setting.filetype)
        )
        return setting.disp, etype, filetype, setting.datarep

    def Get_type_extent(self, datatype: Datatype) -> int:
        with self._live() as file:
            return file.setting.in_file(_expect(datatype, Datatype)._live()).extent

    def Get_byte_offset(self, offset: int) -> int:
        with self._live() as file:
            return file.byte_offset(integer(offset))

    def Seek(self, offset: int, whence: int = SEEK_SET) -> None:
        with self._live() as file:
            file.seek(integer(offset), integer(whence))

    def Get_position(self) -> int:
        with self._live() as file:
            return file.pointer // file.unit

    def Seek_shared(self, offset: int, whence: int = SEEK_SET) -> None:
        with self._live() as file:
            file.seek_shared(integer(offset), integer(whence))

    def Get_position_shared(self) -> int:
        with self._live() as file:
            return file.shared.advance(0) // file.unit

    # At an explicit offset

    def Read_at(self, offset: int, buf: Any, status: Status | None = None) -> None:
        (self._state or self._live()).access(READ, False, offset, buf, status)

    def Write_at(self, offset: int, buf: Any, status: Status | None = None) -> None:
        (self._state or self._live()).access(WRITE, False, offset, buf, status)

    def Read_at_all(self, offset: int, buf: Any, status: Status | None = None) -> None:
        (self._state or self._live()).access(READ, False, offset, buf, status, True)

    def Write_at_all(self, offset: int, buf: Any, status: Status | None = None) -> None:
        (self._state or self._live()).access(WRITE, False, offset, buf, status, True)

    def Iread_at(self, offset: int, buf: Any) -> Request:
        return self._live().start_independent(READ, "offset", offset, buf)

    def Iwrite_at(self, offset: int, buf: Any) -> Request:
        return self._live().start_independent(WRITE, "offset", offset, buf)

    def Iread_at_all(self, offset: int, buf: Any) -> Request:
        return self._live().start_collective(READ, "offset", offset, buf)

    def Iwrite_at_all(self, offset: int, buf: Any) -> Request:
        return self._live().start_collective(WRITE, "offset", offset, buf)

    def Read_at_all_begin(self, offset: int, buf: Any) -> None:
        self._live().begin(READ, "offset", offset, buf)

    def Read_at_all_end(self, buf: Any, status: Status | None = None) -> None:
        self._live().end(READ, "offset", status)

    def Write_at_all_begin(self, offset: int, buf: Any) -> None:
        self._live().begin(WRITE, "offset", offset, buf)

    def Write_at_all_end(self, buf: Any, status: Status | None = None) -> None:
        self._live().end(WRITE, "offset", status)

    # At this rank's own pointer

    def Read(self, buf: Any, status: Status | None = None) -> None:
        (self._state or self._live()).access(READ, True, 0, buf, status)

    def Write(self, buf: Any, status: Status | None = None) -> None:
        (self._state or self._live()).access(WRITE, True, 0, buf, status)

    def Read_all(self, buf: Any, status: Status | None = None) -> None:
        (self._state or self._live()).access(READ, True, 0, buf, status, True)

    def Write_all(self, buf: Any, status: Status | None = None) -> None:
        (self._state or self._live()).access(WRITE, True, 0, buf, status, True)

    def Iread(self, buf: Any) -> Request:
        return self._live().start_independent(READ, "pointer", 0, buf)

    def Iwrite(self, buf: Any) -> Request:
        return self._live().start_independent(WRITE, "pointer", 0, buf)

    def Iread_all(self, buf: Any) -> Request:
        return self._live().start_collective(READ, "pointer", 0, buf)

    def Iwrite_all(self, buf: Any) -> Request:
        return self._live().start_collective(WRITE, "pointer", 0, buf)

    def Read_all_begin(self, buf: Any) -> None:
        self._live().begin(READ, "pointer", 0, buf)

    def Read_all_end(self, buf: Any, status: Status | None = None) -> None:
        self._live().end(READ, "pointer", status)

    def Write_all_begin(self, buf: Any) -> None:
        self._live().begin(WRITE, "pointer", 0, buf)

    def Write_all_end(self, buf: Any, status: Status | None = None) -> None:
        self._live().end(WRITE, "pointer", status)

    # At the shared pointer

    def Read_shared(self, buf: Any, status: Status | None = None) -> None:
        self._live().independent(READ, "shared", 0, buf, status)

    def Write_shared(self, buf: Any, status: Status | None = None) -> None:
        self._live().independent(WRITE, "shared", 0, buf, status)

    def Iread_shared(self, buf: Any) -> Request:
        return self._live().start_independent(READ, "shared", 0, buf)

    def Iwrite_shared(self, buf: Any) -> Request:
        return self._live().start_independent(WRITE, "shared", 0, buf)

    def Read_ordered(self, buf: Any, status: Status | None = None) -> None:
        self._live().collective(READ, "ordered", 0, buf, status)

    def Write_ordered(self, buf: Any, status: Status | None = None) -> None:
        self._live().collective(WRITE, "ordered", 0, buf, status)

    def Read_ordered_begin(self, buf: Any) -> None:
        self._live().begin(READ, "ordered", 0, buf)

    def Read_ordered_end(self, buf: Any, status: Status | None = None) -> None:
        self._live().end(READ, "ordered", status)

    def Write_ordered_begin(self, buf: Any) -> None:
        self._live().begin(WRITE, "ordered", 0, buf)

    def Write_ordered_end(self, buf: Any, status: Status | None = None) -> None:
        self._live().end(WRITE, "ordered", status)


FILE_NULL = constant(File, "FILE_NULL")


def Register_datarep(
    datarep: str, read_fn: Callable[..., object] | None, write_fn: Callable[..., object] | None,
    extent_fn: Callable[[Datatype], int],
) -> None:  # fmt: skip
    try:
        representation.register(text(datarep), representation.Registered(read_fn, write_fn, extent_fn))
    except MPIError as error:
        _fail(error)
