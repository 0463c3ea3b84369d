"""Data representations: what items look like in a file that does not hold them as memory does."""

from __future__ import annotations

from pyrte import error_classes as codes
from pyrte._engine import TypeMap, buffer, integer
from pyrte.api import external32
from pyrte.api.constants import MAX_DATAREP_STRING
from pyrte.errors import MPIError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


class Representation:
    """This one is external32."""

    def width_of(self, element: TypeMap) -> int:
        return external32.width_of(element)

    def size_of(self, layout: TypeMap) -> int:
        return external32.size_with(self.width_of, layout)

    def convert(self, layout: TypeMap, source: Any, target: Any, outward: bool) -> int:
        """From packed items to the file's form, or back. Returns the number of bytes that were made."""
        return external32.convert(layout, source, target, outward)

    def in_file(self, layout: TypeMap) -> TypeMap:
        """The same type of the file's elements. Displacements in items scale with them, those in bytes stay."""
        if layout.typestr:
            return TypeMap.basic(layout.code, layout.typestr, self.width_of(layout), 1, "u1")
        datatype = layout.datatype()
        if layout.predefined:  # a pair, or a type of Fortran 90
            parts, start = [], 0
            for element, count in layout.signature():
                parts.append((self.in_file(element), count, start, 1, 0))
                start += self.width_of(element) * count
            return TypeMap(parts)
        base, combiner, arguments = datatype.decode()
        if combiner == "STRUCT":
            scaled = {inner: self.in_file(inner).datatype() for inner in set(layout.arguments[2])}
            arguments["datatypes"] = [scaled[inner] for inner in layout.arguments[2]]
        else:
            base = self.in_file(base._state).datatype()
        result: TypeMap = getattr(base, f"Create_{combiner.lower()}")(**arguments)._state
        return result


class Registered(Representation):
    """The program's own. Its functions get packed elements of one predefined type at a time."""

    def __init__(
        self, read: Callable[..., object] | None, write: Callable[..., object] | None, extent: Callable[[Any], int]
    ) -> None:
        self._read, self._write, self._extent = read, write, extent

    def width_of(self, element: TypeMap) -> int:
        width = integer(_call_back(self._extent, element.datatype()))
        if width < 1:
            raise MPIError(codes.ERR_CONVERSION, f"expected a positive extent for {element}, found {width}")
        return width

    def convert(self, layout: TypeMap, source: Any, target: Any, outward: bool) -> int:
        items, stored = (buffer(source), buffer(target)) if outward else (buffer(target), buffer(source))
        function, period = self._write if outward else self._read, external32.period_of(layout)
        in_items = in_file = 0
        for element, wanted in period.signature(len(items) // period.size) if len(items) else ():
            width = self.width_of(element)
            count = min(wanted, (len(stored) - in_file) // width)
            own, theirs = items[in_items : in_items + count * element.size], stored[in_file : in_file + count * width]
            if function is not None:
                _call_back(function, own, element.datatype(), count, theirs, 0)
            elif width != element.size:
                raise MPIError(codes.ERR_CONVERSION, f"{element} has {width} bytes in the file, so it needs a function")
            else:
                (theirs if outward else own)[:] = own if outward else theirs
            in_items, in_file = in_items + len(own), in_file + len(theirs)
            if count < wanted:
                break
        return in_file if outward else in_items


def _call_back(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except Exception as error:
        raise MPIError(codes.ERR_CONVERSION, f"a function of the data representation raised {error!r}") from error


_known: dict[str, Representation | None] = {"native": None, "internal": None, "external32": Representation()}


def named(name: str) -> Representation | None:
    """None if the file holds items as memory does."""
    if name not in _known:
        raise MPIError(codes.ERR_UNSUPPORTED_DATAREP, f"expected one of {', '.join(_known)}, found {name!r}")
    return _known[name]


def register(name: str, representation: Registered) -> None:
    if not 0 < len(name) <= MAX_DATAREP_STRING:
        raise MPIError(codes.ERR_ARG, f"the name of a data representation has 1 to {MAX_DATAREP_STRING} characters")
    if _known.setdefault(name, representation) is not representation:
        raise MPIError(codes.ERR_DUP_DATAREP, f"there is a data representation {name!r} already")
