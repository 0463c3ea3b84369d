"""MPI's portable representation: big-endian, with fixed sizes and IEEE quadruple precision for long double."""

from __future__ import annotations

import os

from pyrte import _engine as engine
from pyrte import error_classes
from pyrte.api.arguments import text
from pyrte.errors import MPIError
lazy from pyrte._fileio import Converter

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from pyrte._engine import TypeHandle, TypeMap

_NARROWER = {"MPI_LONG": 4, "MPI_UNSIGNED_LONG": 4, "MPI_WCHAR": 2}
_X87 = os.uname().machine == "x86_64"


def width_of(element: TypeMap) -> int:
    return _NARROWER.get(element.name, element.size)


def size_of(datarep: str, layout: TypeMap) -> int:
    if text(datarep) != "external32":
        raise MPIError(error_classes.ERR_UNSUPPORTED_DATAREP, f'expected "external32", found "{datarep}"')
    return size_with(width_of, layout)


def size_with(width: Callable[[TypeMap], int], layout: TypeMap) -> int:
    period = period_of(layout)
    size = sum(width(element) * count for element, count in period.signature())
    return layout.size and layout.size // period.size * size


def period_of(layout: TypeMap) -> TypeMap:
    """The innermost type whose signature this one only repeats."""
    while layout.base is not None:
        layout = layout.base
    return layout


def convert(layout: TypeMap, source: Any, target: Any, outward: bool) -> int:
    """From packed items to their portable form, or back. Returns the number of bytes that were made."""
    try:
        return Converter(period_of(layout).signature(), _NARROWER, _X87).convert(source, target, outward)
    except OverflowError as error:
        raise MPIError(error_classes.ERR_CONVERSION, str(error)) from None


def _items_in(datatype: TypeHandle, buffer: Any) -> int:
    return len(engine.buffer(buffer)) // datatype.extent if datatype.extent else 0


def _window(buffer: engine.buffer, position: int, size: int) -> engine.buffer:
    if not 0 <= position <= len(buffer) - size:
        raise MPIError(error_classes.ERR_TRUNCATE, f"{size} bytes from position {position} do not fit in {len(buffer)}")
    return buffer[position : position + size]


def pack(datarep: str, datatype: TypeHandle, inbuf: Any, outbuf: Any, position: int) -> int:
    items = _items_in(datatype, inbuf)
    target = _window(engine.buffer.frombuffer(outbuf), position, items * size_of(datarep, datatype._live()))
    native = bytearray(items * datatype.size)
    engine.pack(inbuf, datatype, native, 0, False)
    convert(datatype._live(), native, target, True)
    return position + len(target)


def unpack(datarep: str, datatype: TypeHandle, inbuf: Any, position: int, outbuf: Any) -> int:
    items = _items_in(datatype, outbuf)
    source = _window(engine.buffer(inbuf), position, items * size_of(datarep, datatype._live()))
    native = bytearray(items * datatype.size)
    convert(datatype._live(), source, native, False)
    engine.pack(outbuf, datatype, native, 0, True)
    return position + len(source)
