"""MPI's portable representation: big-endian, with fixed sizes and IEEE quadruple precision for long double."""

from __future__ import annotations

import os

from pyrte import _engine as engine
from pyrte import error_classes
from pyrte.api.arguments import text
from pyrte.errors import MPIError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from pyrte._engine import TypeHandle, TypeMap

_NARROWER = {"MPI_LONG": 4, "MPI_UNSIGNED_LONG": 4, "MPI_WCHAR": 2}
_X87 = os.uname().machine == "x86_64"


def size_of(datarep: str, layout: TypeMap) -> int:
    if text(datarep) != "external32":
        raise MPIError(error_classes.ERR_UNSUPPORTED_DATAREP, f'expected "external32", found "{datarep}"')
    return sum(_NARROWER.get(element.name, element.size) * count for element, count in layout.signature())


def _quad_from_x87(data: bytes) -> bytes:
    fraction = int.from_bytes(data[:8], "little") & ((1 << 63) - 1)
    return (int.from_bytes(data[8:10], "little") << 112 | fraction << 49).to_bytes(16, "big")


def _x87_from_quad(data: bytes) -> bytes:
    top, fraction = int.from_bytes(data[:2], "big"), int.from_bytes(data[2:], "big") >> 49
    return (top << 64 | bool(top & 0x7FFF) << 63 | fraction).to_bytes(16, "little")


def _convert(layout: TypeMap, items: int, data: bytes, outward: bool) -> bytes:
    result, position = bytearray(), 0
    for element, count in layout.signature(items):
        halves = 2 if element.typestr[0] == "c" else 1
        native, signed = element.size // halves, element.typestr[0] == "i"
        portable = _NARROWER.get(element.name, native)
        width = native if outward else portable
        block, position = data[position : position + width * halves * count], position + width * halves * count
        values = (block[start : start + width] for start in range(0, len(block), width))
        if portable != native:
            source, target = ("little", "big") if outward else ("big", "little")
            try:
                for value in values:
                    number = int.from_bytes(value, source, signed=signed)  # type: ignore[arg-type]
                    result += number.to_bytes(portable if outward else native, target, signed=signed)  # type: ignore[arg-type]
            except OverflowError:
                raise MPIError(error_classes.ERR_CONVERSION, f"{number} does not fit external32's {element}") from None
        elif native == 16 and _X87:
            result += b"".join(map(_quad_from_x87 if outward else _x87_from_quad, values))
        else:
            swapped = bytearray(len(block))
            for byte in range(width):
                swapped[byte::width] = block[width - 1 - byte :: width]
            result += swapped
    return bytes(result)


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
    target[:] = _convert(datatype._live(), items, bytes(native), True)
    return position + len(target)


def unpack(datarep: str, datatype: TypeHandle, inbuf: Any, position: int, outbuf: Any) -> int:
    items = _items_in(datatype, outbuf)
    source = _window(engine.buffer(inbuf), position, items * size_of(datarep, datatype._live()))
    engine.pack(outbuf, datatype, _convert(datatype._live(), items, source.tobytes(), False), 0, True)
    return position + len(source)
