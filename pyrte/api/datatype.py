"""MPI.Datatype"""

from __future__ import annotations

import operator

from pyrte import _engine as engine
from pyrte import error_classes
from pyrte.api import constants
from pyrte.api.attributes import Attributed, state_of
from pyrte.api.constants import DISTRIBUTE_BLOCK, DISTRIBUTE_DFLT_DARG, DISTRIBUTE_NONE, ORDER_C
from pyrte.api.typemap import TypeMap
from pyrte.errors import MPIError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence
    from typing import Any

    from pyrte.api.typemap import Part

named: dict[str, Datatype] = {}  # filled by named_types
by_code: dict[str, Datatype] = {}
_ADDRESSES = {
    "HVECTOR": "stride",
    "HINDEXED": "displacements",
    "HINDEXED_BLOCK": "displacements",
    "STRUCT": "displacements",
}
_CHARS = {"i1": "b", "i2": "h", "i4": "i", "i8": "l", "u1": "B", "u2": "H", "u4": "I", "u8": "L", "b1": "?"}
_CHARS |= {"f2": "e", "f4": "f", "f8": "d", "f16": "g", "c8": "F", "c16": "D", "c32": "G"}


def integers(values: Iterable[int], length: int | None = None, what: str = "") -> list[int]:
    result = [operator.index(value) for value in values]
    if length is not None and len(result) != length:
        raise ValueError(f"expected {length} {what}, found {len(result)}")
    return result


class Datatype(engine.Handle, Attributed):
    _kind = "Datatype"

    def _live(self) -> TypeMap:
        return state_of(self, error_classes.ERR_TYPE)  # type: ignore[no-any-return]

    def _reduce(self) -> Any:
        return _rebuild, (*self.decode(), self._live().committed)

    @classmethod
    def _make(
        cls,
        base: TypeMap | None,
        combiner: str,
        parts: list[Part],
        bounds: tuple[int, int] | None = None,
        /,
        **recipe: Any,
    ) -> Datatype:
        if any(items < 0 or blocks < 0 for _, items, _, blocks, _ in parts):
            raise MPIError(error_classes.ERR_COUNT, "a datatype cannot have a negative count or block length")
        state = TypeMap(parts, bounds, pad=combiner == "STRUCT")
        state.recipe = base, combiner, recipe
        return cls._of(state)

    def Dup(self) -> Datatype:
        base = self._live()
        copy = self._make(base, "DUP", [(base, 1, 0, 1, 0)])
        copy._state.committed = base.committed
        self._copy_attributes(copy._state)
        return copy

    def Create_contiguous(self, count: int) -> Datatype:
        base, count = self._live(), operator.index(count)
        return self._make(base, "CONTIGUOUS", [(base, count, 0, 1, 0)], count=count)

    def _vector(self, combiner: str, unit: int, *numbers: int) -> Datatype:
        count, blocklength, stride = integers(numbers)
        parts = [(self._live(), blocklength, 0, count, stride * unit)]
        return self._make(self._live(), combiner, parts, count=count, blocklength=blocklength, stride=stride)

    def Create_vector(self, count: int, blocklength: int, stride: int) -> Datatype:
        return self._vector("VECTOR", self.extent, count, blocklength, stride)

    def Create_hvector(self, count: int, blocklength: int, stride: int) -> Datatype:
        return self._vector("HVECTOR", 1, count, blocklength, stride)

    def _indexed(self, combiner: str, unit: int, lengths: Any, displacements: Sequence[int]) -> Datatype:
        base, starts = self._live(), integers(displacements)
        if combiner.endswith("_BLOCK"):
            recipe: dict[str, Any] = {"blocklength": operator.index(lengths)}
            lengths = [recipe["blocklength"]] * len(starts)
        else:
            recipe = {"blocklengths": (lengths := integers(lengths, len(starts), "block lengths"))}
        parts = [(base, length, start * unit, 1, 0) for length, start in zip(lengths, starts, strict=True)]
        return self._make(base, combiner, parts, **recipe, displacements=starts)

    def Create_indexed(self, blocklengths: Sequence[int], displacements: Sequence[int]) -> Datatype:
        return self._indexed("INDEXED", self.extent, blocklengths, displacements)

    def Create_hindexed(self, blocklengths: Sequence[int], displacements: Sequence[int]) -> Datatype:
        return self._indexed("HINDEXED", 1, blocklengths, displacements)

    def Create_indexed_block(self, blocklength: int, displacements: Sequence[int]) -> Datatype:
        return self._indexed("INDEXED_BLOCK", self.extent, blocklength, displacements)

    def Create_hindexed_block(self, blocklength: int, displacements: Sequence[int]) -> Datatype:
        return self._indexed("HINDEXED_BLOCK", 1, blocklength, displacements)

    @classmethod
    def Create_struct(
        cls, blocklengths: Sequence[int], displacements: Sequence[int], datatypes: Sequence[Datatype]
    ) -> Datatype:
        types = [datatype._live() for datatype in datatypes]
        lengths, starts = (
            integers(blocklengths, len(types), "block lengths"),
            integers(displacements, len(types), "displacements"),
        )
        parts = [(inner, length, start, 1, 0) for inner, length, start in zip(types, lengths, starts, strict=True)]
        return cls._make(None, "STRUCT", parts, blocklengths=lengths, displacements=starts, datatypes=types)

    def _grid(
        self, combiner: str, sizes: list[int], picks: list[list[tuple[int, int, int, int]]], recipe: dict[str, Any]
    ) -> Datatype:
        """Per dimension, the blocks to take: (items each, first item, blocks, stride)."""
        inner = self._live()
        for size, blocks in list(zip(sizes, picks, strict=True))[:: -1 if recipe["order"] == ORDER_C else 1]:
            unit = inner.extent
            inner = TypeMap(
                [(inner, items, first * unit, count, step * unit) for items, first, count, step in blocks],
                (0, size * unit),
            )
        return self._make(self._live(), combiner, [(inner, 1, 0, 1, 0)], **recipe)

    def Create_subarray(
        self, sizes: Sequence[int], subsizes: Sequence[int], starts: Sequence[int], order: int = ORDER_C
    ) -> Datatype:
        sizes = integers(sizes)
        subsizes, starts = integers(subsizes, len(sizes), "subsizes"), integers(starts, len(sizes), "starts")
        if not all(
            0 <= start <= start + part <= size for size, part, start in zip(sizes, subsizes, starts, strict=True)
        ):
            raise MPIError(error_classes.ERR_ARG, f"a subarray of {subsizes} from {starts} does not lie in {sizes}")
        picks = [[(part, start, 1, 0)] for part, start in zip(subsizes, starts, strict=True)]
        return self._grid(
            "SUBARRAY", sizes, picks, {"sizes": sizes, "subsizes": subsizes, "starts": starts, "order": order}
        )

    def Create_darray(
        self, size: int, rank: int, gsizes: Sequence[int], distribs: Sequence[int], dargs: Sequence[int],
        psizes: Sequence[int], order: int = ORDER_C,
    ) -> Datatype:  # fmt: skip
        gsizes = integers(gsizes)
        distribs, dargs, psizes = (
            integers(values, len(gsizes), "values per dimension") for values in (distribs, dargs, psizes)
        )
        picks, below = [], size
        for length, how, block, processes in zip(gsizes, distribs, dargs, psizes, strict=True):
            if processes < 1 or below % processes or not 0 <= rank < size:
                raise MPIError(error_classes.ERR_ARG, f"rank {rank} of {size} is not on a grid of {psizes}")
            below //= processes
            if how == DISTRIBUTE_NONE:
                block = length
            elif block == DISTRIBUTE_DFLT_DARG:
                block = -(-length // processes) if how == DISTRIBUTE_BLOCK else 1
            first, cycle = rank // below % processes * block, max(block * processes, 1)
            whole = max(length - first - block + cycle, 0) // cycle
            picks.append(
                [(block, first, whole, cycle), (max(length - first - whole * cycle, 0), first + whole * cycle, 1, 0)]
            )
        recipe = {"size": size, "rank": rank, "gsizes": gsizes, "distribs": distribs, "dargs": dargs, "psizes": psizes}
        return self._grid("DARRAY", gsizes, picks, {**recipe, "order": order})

    def Create_resized(self, lb: int, extent: int) -> Datatype:
        lb, extent = integers((lb, extent))
        return self._make(self._live(), "RESIZED", [(self._live(), 1, 0, 1, 0)], (lb, extent), lb=lb, extent=extent)

    Create_dup, Resized = Dup, Create_resized

    @classmethod
    def _fortran(cls, combiner: str, choices: list[tuple[bool, str]], **recipe: int) -> Datatype:
        name = next((name for fits, name in choices if fits), None)
        if name is None:
            raise MPIError(error_classes.ERR_ARG, f"no type has that precision and range: {recipe}")
        datatype = cls._make(None, combiner, [(named[name]._live(), 1, 0, 1, 0)], **recipe)
        datatype._state.predefined = datatype._state.committed = True
        return datatype

    @classmethod
    def Create_f90_integer(cls, r: int) -> Datatype:
        return cls._fortran(
            "F90_INTEGER", [(r <= most, f"INTEGER{size}") for most, size in ((2, 1), (4, 2), (9, 4), (18, 8))], r=r
        )

    @classmethod
    def Create_f90_real(cls, p: int, r: int) -> Datatype:
        return cls._fortran("F90_REAL", [(p <= 6 and r <= 37, "REAL4"), (p <= 15 and r <= 307, "REAL8")], p=p, r=r)

    @classmethod
    def Create_f90_complex(cls, p: int, r: int) -> Datatype:
        return cls._fortran(
            "F90_COMPLEX", [(p <= 6 and r <= 37, "COMPLEX8"), (p <= 15 and r <= 307, "COMPLEX16")], p=p, r=r
        )

    @classmethod
    def Match_size(cls, typeclass: int, size: int) -> Datatype:
        kind = next(
            (
                kind
                for kind in ("REAL", "INTEGER", "COMPLEX", "LOGICAL")
                if getattr(constants, f"TYPECLASS_{kind}") == typeclass
            ),
            "",
        )
        if not named.get(f"{kind}{size}"):
            raise MPIError(error_classes.ERR_ARG, f"there is no {kind.lower()} type of {size} bytes")
        return cls(named[f"{kind}{size}"])

    @classmethod
    def Get_value_index(cls, value: Datatype, index: Datatype) -> Datatype:
        name = f"{value._live().name.removeprefix('MPI_')}_{index._live().name.removeprefix('MPI_')}"
        return cls(
            named.get(name)
            if index == named["INT"] and value._live().typestr[:1] in ("i", "f") and name != "SIGNED_INT"
            else None
        )

    def Commit(self) -> Datatype:
        self._live().committed = True
        return self

    def Free(self) -> None:
        if self._live().predefined:
            raise MPIError(error_classes.ERR_TYPE, f"{self._live()} is predefined, and cannot be freed")
        self._delete_attributes()
        self._release()

    def Get_size(self) -> int:
        return self._live().size

    def Get_extent(self) -> tuple[int, int]:
        return self._live().lb, self._live().extent

    def Get_true_extent(self) -> tuple[int, int]:
        return self._live().true_lb, self._live().true_extent

    def decode(self) -> tuple[Datatype, str, dict[str, Any]]:
        """The type that this one was made from, the constructor's name, and its arguments."""
        base, combiner, recipe = self._live().recipe
        if combiner == "NAMED":
            return self, combiner, {}
        arguments = {key: list(value) if isinstance(value, list) else value for key, value in recipe.items()}
        if combiner == "STRUCT":
            arguments["datatypes"] = [inner.datatype() for inner in arguments["datatypes"]]
        return Datatype._of(base), combiner, arguments

    def Get_contents(self) -> tuple[list[int], list[int], list[int], list[Datatype]]:
        base, combiner, arguments = self.decode()
        if combiner == "NAMED":
            raise MPIError(error_classes.ERR_TYPE, f"{self._live()} is predefined, and has no contents")
        types = arguments.pop("datatypes", [base] if base else [])
        numbers: list[int] = []
        addresses: list[int] = []
        length = next(([len(value)] for value in arguments.values() if isinstance(value, list)), [])
        for key, value in arguments.items():
            if key not in ("size", "rank"):
                numbers, length = numbers + length, []
            target = addresses if combiner == "RESIZED" or _ADDRESSES.get(combiner) == key else numbers
            target += value if isinstance(value, list) else [value]
        return numbers, addresses, [], types

    def Get_envelope(self) -> tuple[int, int, int, int, int]:
        numbers, addresses, counts, types = ([], [], [], []) if self.is_named else self.Get_contents()
        return len(numbers), len(addresses), len(counts), len(types), self.combiner

    def Pack(self, inbuf: Any, outbuf: Any, position: int, comm: Any) -> int:
        return engine.pack(inbuf, self, outbuf, position, False)

    def Unpack(self, inbuf: Any, position: int, outbuf: Any, comm: Any) -> int:
        return engine.pack(outbuf, self, inbuf, position, True)

    def Pack_size(self, count: int, comm: Any) -> int:
        return count * self._live().size

    def Pack_external(self, datarep: str, inbuf: Any, outbuf: Any, position: int) -> int:
        from pyrte.api import external32

        return external32.pack(datarep, self, inbuf, outbuf, position)

    def Unpack_external(self, datarep: str, inbuf: Any, position: int, outbuf: Any) -> int:
        from pyrte.api import external32

        return external32.unpack(datarep, self, inbuf, position, outbuf)

    def Pack_external_size(self, datarep: str, count: int) -> int:
        from pyrte.api import external32

        return count * external32.size_of(datarep, self._live())

    def _basic(self) -> TypeMap | None:
        state = self._state
        while state is not None and state.recipe[1].startswith(("DUP", "F90")):
            state = state.parts[0][0]
        return state if state is not None and state.code else None

    def tocode(self) -> str:
        if (basic := self._basic()) is None:
            raise ValueError(f"{self._state or 'a null datatype'} has no type code")
        return basic.code

    @classmethod
    def fromcode(cls, code: str) -> Datatype:
        if code not in by_code:
            raise ValueError(f"no datatype has the type code {code!r}")
        return cls(by_code[code])

    @property
    def typestr(self) -> str:
        basic = self._basic()
        return "" if not self else f"V{self.extent}" if basic is None else basic.typestr

    @property
    def typechar(self) -> str:
        basic = self._basic()
        return "" if not self else "V" if basic is None else _CHARS.get(basic.code, basic.code)

    @property
    def combiner(self) -> int:
        return int(getattr(constants, f"COMBINER_{self._live().recipe[1]}"))

    @property
    def extent(self) -> int:
        return self._live().extent

    size, envelope, contents = property(Get_size), property(Get_envelope), property(Get_contents)
    lb = property(lambda self: self.Get_extent()[0])
    ub = property(lambda self: sum(self.Get_extent()))
    true_lb = property(lambda self: self.Get_true_extent()[0])
    true_extent = property(lambda self: self.Get_true_extent()[1])
    true_ub = property(lambda self: sum(self.Get_true_extent()))
    is_named = property(lambda self: self._live().recipe[1] == "NAMED")
    is_predefined = property(lambda self: not self or self._live().predefined)


TypeMap.handle_class = Datatype


def _rebuild(base: Datatype, combiner: str, arguments: dict[str, Any], committed: bool) -> Datatype:
    datatype: Datatype = getattr(base, f"Create_{combiner.lower()}")(**arguments)
    return datatype.Commit() if committed else datatype


def typecode(datatype: Datatype) -> str | None:
    return datatype.tocode() if datatype._basic() else None


def typealign(datatype: Datatype) -> int | None:
    return datatype._live().alignment if datatype and (datatype._basic() or datatype.is_named) else None
