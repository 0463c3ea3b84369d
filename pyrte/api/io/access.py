"""What Set_view was given, and one call's bytes on their way through that view."""

from __future__ import annotations

from pyrte import _engine as engine
from pyrte import error_classes as codes
from pyrte._fileio import NOWHERE, View
from pyrte.api.io import representation
from pyrte.errors import MPIError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from pyrte._engine import Status, TypeMap


class Setting:
    def __init__(self, disp: int, etype: TypeMap, filetype: TypeMap, datarep: str) -> None:
        self.disp, self.etype, self.filetype, self.datarep = disp, etype, filetype, datarep
        self.representation = representation.named(datarep)
        if not 0 <= disp < NOWHERE:
            raise MPIError(codes.ERR_ARG, f"expected a displacement from 0 to 2**62, found {disp}")
        for role, layout in (("etype", etype), ("filetype", filetype)):
            if not layout.committed:
                raise MPIError(codes.ERR_TYPE, f"call Commit() on the {role} before Set_view")
        if not etype.size:
            raise MPIError(codes.ERR_TYPE, "the etype is empty, so offsets would have no unit")
        if filetype.size % etype.size:
            raise MPIError(codes.ERR_TYPE, f"a filetype of {filetype.size} bytes is not made of etypes of {etype.size}")
        self.unit, tile = self.in_file(etype).size, self.in_file(filetype)
        try:
            self.view = View(disp, tile.runs(), tile.extent)
        except ValueError as error:
            raise MPIError(codes.ERR_TYPE, f"{filetype} cannot be a filetype: {error}") from None

    def in_file(self, layout: TypeMap) -> TypeMap:
        return layout if self.representation is None else self.representation.in_file(layout)


class Access:
    """`data` has the bytes as the file holds them: in a row, or Scattered."""

    __slots__ = ("_items", "_layout", "_setting", "data", "position", "size", "view", "writing")

    def __init__(self, setting: Setting, writing: bool, buf: Any) -> None:
        self._setting, self.view, self.writing, self.position = setting, setting.view, writing, 0
        self._layout: Any
        form = setting.representation
        self._items, self._layout = engine.packed_items(buf, not writing, whole=form is not None)
        data = self._items if isinstance(self._items, engine.Scattered) else memoryview(self._items)
        self.data: Any = data
        if form is not None and data:
            size = len(data) // self._layout.size * form.size_of(self._layout)
            self.data = memoryview(engine.buffer.allocate(size))
            if writing:
                form.convert(self._layout, data, self.data, True)
        self.size = len(self.data)
        if self.size % setting.unit:
            raise MPIError(codes.ERR_TYPE, f"expected whole etypes of {setting.unit} bytes, found {self.size} bytes")
        if self.size and not self.view.size:
            if writing:
                raise MPIError(codes.ERR_TYPE, f"cannot write {self.size} bytes through an empty filetype")
            self.data, self.size = memoryview(bytearray()), 0

    def aim(self, position: int) -> None:
        self.position = position
        if position < 0:
            raise MPIError(codes.ERR_ARG, f"the offset {position // self._setting.unit} is negative")
        if self.size and (position >= NOWHERE or not self.view.reaches(position, self.size)):
            raise MPIError(codes.ERR_ARG, f"the offset {position // self._setting.unit} lies beyond byte 2**62")
        if self.writing and self.size and position + self.size > self.view.ordered:
            where = "itself" if not self.view.ordered else "its next repetition"
            raise MPIError(codes.ERR_TYPE, f"cannot write through a filetype that overlaps {where}")

    def finish(self, moved: int) -> int:
        """Give the program what was read. Returns the bytes that `moved` of the file's are in memory."""
        form = self._setting.representation
        if form is not None and moved:
            if self.writing:
                return len(memoryview(self._items))
            moved = form.convert(self._layout, self.data[:moved], self._items, False)
        if not self.writing:
            engine.unpack_items(self._items, moved)
        return moved


def check_status(status: object) -> None:
    if status is not None and not isinstance(status, engine.Status):
        raise TypeError(f"expected a Status or None, found {type(status).__name__}")


def report(status: Status | None, count: int) -> None:
    if status is not None:
        status.count, status.cancelled = count, False
