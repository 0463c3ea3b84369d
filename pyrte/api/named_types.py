"""The predefined datatypes, for 64-bit Linux, and the type codes that name them."""

from __future__ import annotations

from pyrte import _engine as engine
from pyrte._engine import TypeMap
from pyrte.api.attributes import constant
from pyrte.api.datatype import Datatype, by_code, named


def _define(name: str, state: TypeMap | None) -> Datatype:
    if state is not None:
        state.name, state.predefined, state.committed = f"MPI_{name}", True, True
    named[name] = constant(Datatype, name, state)
    return named[name]


def _basic(name: str, typestr: str, code: str = "", element: str = "") -> Datatype:
    size = 4 if typestr == "U1" else int(typestr[1:])
    alignment = size // 2 if typestr[0] == "c" else size
    datatype = _define(name, TypeMap.basic(code or typestr, typestr, size, alignment, element or typestr))
    if name != "BFLOAT16_T":
        by_code.setdefault(code or typestr, datatype)
    return datatype


def _pair(name: str, value: Datatype) -> Datatype:
    state = TypeMap([(value._live(), 1, 0, 1, 0), (INT._live(), 1, max(value.extent, 4), 1, 0)], pad=True)
    state.element = engine.ELEMENTS[f"{value.typestr}+i4"]
    return _define(name, state)


DATATYPE_NULL = constant(Datatype, "DATATYPE_NULL")
CHAR = _basic("CHAR", "S1", "c", "i1")
WCHAR = _basic("WCHAR", "U1", "U", "i4")
SIGNED_CHAR = _basic("SIGNED_CHAR", "i1", "b")
SHORT = SIGNED_SHORT = _basic("SHORT", "i2", "h")
INT = SIGNED_INT = _basic("INT", "i4", "i")
LONG = SIGNED_LONG = _basic("LONG", "i8", "l")
LONG_LONG = SIGNED_LONG_LONG = _basic("LONG_LONG", "i8", "q")
UNSIGNED_CHAR = _basic("UNSIGNED_CHAR", "u1", "B")
UNSIGNED_SHORT = _basic("UNSIGNED_SHORT", "u2", "H")
UNSIGNED = UNSIGNED_INT = _basic("UNSIGNED", "u4", "I")
UNSIGNED_LONG = _basic("UNSIGNED_LONG", "u8", "L")
UNSIGNED_LONG_LONG = _basic("UNSIGNED_LONG_LONG", "u8", "Q")
FLOAT = _basic("FLOAT", "f4", "f")
DOUBLE = _basic("DOUBLE", "f8", "d")
LONG_DOUBLE = _basic("LONG_DOUBLE", "f16", "g")
C_BOOL = BOOL = _basic("C_BOOL", "b1", "?")
C_FLOAT_COMPLEX = C_COMPLEX = _basic("C_FLOAT_COMPLEX", "c8", "F")
C_DOUBLE_COMPLEX = _basic("C_DOUBLE_COMPLEX", "c16", "D")
C_LONG_DOUBLE_COMPLEX = _basic("C_LONG_DOUBLE_COMPLEX", "c32", "G")

INT8_T, INT16_T, INT32_T, INT64_T = (_basic(f"INT{8 * size}_T", f"i{size}") for size in (1, 2, 4, 8))
UINT8_T, UINT16_T, UINT32_T, UINT64_T = (_basic(f"UINT{8 * size}_T", f"u{size}") for size in (1, 2, 4, 8))
SINT8_T, SINT16_T, SINT32_T, SINT64_T = INT8_T, INT16_T, INT32_T, INT64_T
FLOAT16_T, FLOAT32_T, FLOAT64_T = _basic("FLOAT16_T", "f2", "e"), FLOAT, DOUBLE
BFLOAT16_T = _basic("BFLOAT16_T", "E2", "E", "bf2")
BYTE, PACKED = _basic("BYTE", "u1", "B"), _basic("PACKED", "u1", "B")
AINT, OFFSET, COUNT = (_basic(name, "i8", "p") for name in ("AINT", "OFFSET", "COUNT"))

CXX_BOOL = _basic("CXX_BOOL", "b1", "?")
CXX_FLOAT_COMPLEX = _basic("CXX_FLOAT_COMPLEX", "c8", "F")
CXX_DOUBLE_COMPLEX = _basic("CXX_DOUBLE_COMPLEX", "c16", "D")
CXX_LONG_DOUBLE_COMPLEX = _basic("CXX_LONG_DOUBLE_COMPLEX", "c32", "G")

by_code.update(
    {datatype.typestr: datatype for datatype in reversed(by_code.values()) if datatype.typestr not in by_code}
)
CHARACTER = _basic("CHARACTER", "S1", "c", "i1")
LOGICAL = F_BOOL = _basic("LOGICAL", "i4", "i")
INTEGER = F_INT = _basic("INTEGER", "i4", "i")
REAL = F_FLOAT = _basic("REAL", "f4", "f")
DOUBLE_PRECISION = F_DOUBLE = _basic("DOUBLE_PRECISION", "f8", "d")
COMPLEX = F_COMPLEX = F_FLOAT_COMPLEX = _basic("COMPLEX", "c8", "F")
DOUBLE_COMPLEX = F_DOUBLE_COMPLEX = _basic("DOUBLE_COMPLEX", "c16", "D")
LOGICAL1, LOGICAL2, LOGICAL4, LOGICAL8 = (_basic(f"LOGICAL{size}", f"i{size}") for size in (1, 2, 4, 8))
INTEGER1, INTEGER2, INTEGER4, INTEGER8 = (_basic(f"INTEGER{size}", f"i{size}") for size in (1, 2, 4, 8))
REAL2, REAL4, REAL8, REAL16 = (_basic(f"REAL{size}", f"f{size}") for size in (2, 4, 8, 16))
COMPLEX8, COMPLEX16, COMPLEX32 = (_basic(f"COMPLEX{size}", f"c{size}") for size in (8, 16, 32))
LOGICAL16, INTEGER16, COMPLEX4 = (_define(name, None) for name in ("LOGICAL16", "INTEGER16", "COMPLEX4"))

SHORT_INT, LONG_INT, FLOAT_INT = _pair("SHORT_INT", SHORT), _pair("LONG_INT", LONG), _pair("FLOAT_INT", FLOAT)
DOUBLE_INT, LONG_DOUBLE_INT = _pair("DOUBLE_INT", DOUBLE), _pair("LONG_DOUBLE_INT", LONG_DOUBLE)
INT_INT = TWOINT = _pair("INT_INT", INT)

by_code.update(
    Zf=C_FLOAT_COMPLEX, Zd=C_DOUBLE_COMPLEX, Zg=C_LONG_DOUBLE_COMPLEX, n=COUNT, N=UNSIGNED_LONG, P=UNSIGNED_LONG
)
by_code.update(
    dict.fromkeys(("S", "s", "1s"), CHAR) | dict.fromkeys(("w", "1w"), WCHAR) | dict.fromkeys(("u", "1u"), UINT16_T)
)
by_code.update(dict.fromkeys(("M", "M8", "m", "m8"), INT64_T))
engine.define_typecodes(
    {order + code: datatype._state for code, datatype in by_code.items() for order in ("", "@", "=", "<")}
    | {"byte": BYTE._state, "bf2": BFLOAT16_T._state}
)
