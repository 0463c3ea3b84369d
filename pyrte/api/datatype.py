"""MPI.Datatype"""

from __future__ import annotations

from pyrte import _engine as engine
from pyrte import error_classes
from pyrte._engine import TypeMap, integer, integers
from pyrte.api import constants, external32
from pyrte.api.attributes import Attributed
from pyrte.api.constants import DISTRIBUTE_BLOCK, DISTRIBUTE_DFLT_DARG, DISTRIBUTE_NONE, ORDER_C
from pyrte.errors import MPIError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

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
_ARGUMENTS = {
    "NAMED": "",
    "DUP": "",
    "CONTIGUOUS": "count",
    "VECTOR": "count blocklength stride",
    "HVECTOR": "count blocklength stride",
    "INDEXED": "blocklengths displacements",
    "HINDEXED": "blocklengths displacements",
    "INDEXED_BLOCK": "blocklength displacements",
    "HINDEXED_BLOCK": "blocklength displacements",
    "STRUCT": "blocklengths displacements datatypes",
    "SUBARRAY": "sizes subsizes starts order",
    "DARRAY": "size rank gsizes distribs dargs psizes order",
    "RESIZED": "lb extent",
    "F90_INTEGER": "r",
    "F90_REAL": "p r",
    "F90_COMPLEX": "p r",
}


class Datatype(engine.TypeHandle, Attributed):
    """The common constructors are inherited from the engine."""

    def _reduce(self) -> Any:
        return _rebuild, (*self.decode(), self._live().committed)

    def Dup(self) -> Datatype:
        base = self._live()
        copy = self._make(TypeMap([(base, 1, 0, 1, 0)]), "DUP", base)
        copy._state.committed = base.committed
        self._copy_attributes(copy._state)
        return copy

    def Create_darray(
        self, size: int, rank: int, gsizes: Sequence[int], distribs: Sequence[int], dargs: Sequence[int],
        psizes: Sequence[int], order: int = ORDER_C,
    ) -> Datatype:  # fmt: skip
        size, rank, gsizes, order = integer(size), integer(rank), integers(gsizes), integer(order)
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
        inner = self._live()
        for length, blocks in list(zip(gsizes, picks, strict=True))[:: -1 if order == ORDER_C else 1]:
            unit = inner.extent
            parts = [(inner, items, first * unit, count, step * unit) for items, first, count, step in blocks]
            inner = TypeMap(parts, (0, length * unit))
        arguments = size, rank, gsizes, distribs, dargs, psizes, order
        return self._make(TypeMap([(inner, 1, 0, 1, 0)]), "DARRAY", self._live(), *arguments)

    Create_dup, Resized = Dup, engine.TypeHandle.Create_resized

    @classmethod
    def _fortran(cls, combiner: str, choices: list[tuple[bool, str]], **recipe: int) -> Datatype:
        name = next((name for fits, name in choices if fits), None)
        if name is None:
            raise MPIError(error_classes.ERR_ARG, f"no type has that precision and range: {recipe}")
        datatype = cls._make(TypeMap([(named[name]._live(), 1, 0, 1, 0)]), combiner, None, *recipe.values())
        datatype._state.predefined = datatype._state.committed = True
        return datatype

    @classmethod
    def Create_f90_integer(cls, r: int) -> Datatype:
        r = integer(r)
        return cls._fortran(
            "F90_INTEGER", [(r <= most, f"INTEGER{size}") for most, size in ((2, 1), (4, 2), (9, 4), (18, 8))], r=r
        )

    @classmethod
    def Create_f90_real(cls, p: int, r: int) -> Datatype:
        p, r = integer(p), integer(r)
        return cls._fortran("F90_REAL", [(p <= 6 and r <= 37, "REAL4"), (p <= 15 and r <= 307, "REAL8")], p=p, r=r)

    @classmethod
    def Create_f90_complex(cls, p: int, r: int) -> Datatype:
        p, r = integer(p), integer(r)
        return cls._fortran(
            "F90_COMPLEX", [(p <= 6 and r <= 37, "COMPLEX8"), (p <= 15 and r <= 307, "COMPLEX16")], p=p, r=r
        )

    @classmethod
    def Match_size(cls, typeclass: int, size: int) -> Datatype:
        typeclass, size = integer(typeclass), integer(size)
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

    def Get_true_extent(self) -> tuple[int, int]:
        return self._live().true_lb, self._live().true_extent

    def decode(self) -> tuple[Datatype, str, dict[str, Any]]:
        """The type that this one was made from, the constructor's name, and its arguments."""
        state = self._live()
        combiner, recipe = state.combiner, zip(_ARGUMENTS[state.combiner].split(), state.arguments, strict=True)
        if combiner == "NAMED":
            return self, combiner, {}
        arguments = {key: list(value) if isinstance(value, list) else value for key, value in recipe}
        if combiner == "STRUCT":
            arguments["datatypes"] = [inner.datatype() for inner in arguments["datatypes"]]
        return Datatype._of(state.base), combiner, arguments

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
        return integer(count) * self._live().size

    def Pack_external(self, datarep: str, inbuf: Any, outbuf: Any, position: int) -> int:
        return external32.pack(datarep, self, inbuf, outbuf, integer(position))

    def Unpack_external(self, datarep: str, inbuf: Any, position: int, outbuf: Any) -> int:
        return external32.unpack(datarep, self, inbuf, integer(position), outbuf)

    def Pack_external_size(self, datarep: str, count: int) -> int:
        return integer(count) * external32.size_of(datarep, self._live())

    def _basic(self) -> TypeMap | None:
        state = self._state
        while state is not None and state.combiner.startswith(("DUP", "F90")):
            state = state.first_inner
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
        return int(getattr(constants, f"COMBINER_{self._live().combiner}"))

    envelope, contents = property(Get_envelope), property(Get_contents)
    lb = property(lambda self: self.Get_extent()[0])
    ub = property(lambda self: sum(self.Get_extent()))
    true_lb = property(lambda self: self.Get_true_extent()[0])
    true_extent = property(lambda self: self.Get_true_extent()[1])
    true_ub = property(lambda self: sum(self.Get_true_extent()))
    is_named = property(lambda self: self._live().combiner == "NAMED")
    is_predefined = property(lambda self: not self or self._live().predefined)


engine.define_datatype_class(Datatype)


def _rebuild(base: Datatype, combiner: str, arguments: dict[str, Any], committed: bool) -> Datatype:
    datatype: Datatype = getattr(base, f"Create_{combiner.lower()}")(**arguments)
    return datatype.Commit() if committed else datatype


def typecode(datatype: Datatype) -> str | None:
    return datatype.tocode() if datatype._basic() else None


def typealign(datatype: Datatype) -> int | None:
    return datatype._live().alignment if datatype and (datatype._basic() or datatype.is_named) else None
