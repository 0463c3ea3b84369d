"""MPI.Op"""

from __future__ import annotations

from pyrte import _engine as engine
from pyrte import error_classes
from pyrte.api.attributes import constant, state_of
from pyrte.errors import MPIError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


class Op(engine.Handle):
    """A reduction operation. Calling it combines two Python objects."""

    _kind = "Op"

    def _live(self) -> engine.Operator:
        return state_of(self, error_classes.ERR_OP)  # type: ignore[no-any-return]

    def __call__(self, x: Any, y: Any, /) -> Any:
        if self._state is None:
            raise ValueError("the operation is null or freed")
        return self._state.apply(x, y)

    def _reduce(self) -> Any:
        return type(self).Create, (self._live().function, self._live().commutative)

    @classmethod
    def Create(cls, function: Callable[[Any, Any, Any], Any], commute: bool = False) -> Op:
        """`function(a, b, datatype)` leaves a op b in the buffer b; for objects it gets no datatype and returns it."""
        return cls._of(engine.Operator(0, function, commute))

    def Free(self) -> None:
        if self._live().predefined:
            raise MPIError(error_classes.ERR_OP, "a predefined operation cannot be freed")
        self._release()

    def Is_commutative(self) -> bool:
        return self._live().commutative

    def Reduce_local(self, inbuf: Any, inoutbuf: Any) -> None:
        self._live().reduce_local(inbuf, inoutbuf)

    is_commutative = property(Is_commutative)

    @property
    def is_predefined(self) -> bool:
        return self._state is None or self._live().predefined


def _builtin(name: str, commutative: bool = True) -> Op:
    return constant(Op, name, engine.Operator(engine.OP_NAMES.index(name), None, commutative))


OP_NULL = constant(Op, "OP_NULL")
MAX, MIN, SUM, PROD, MAXLOC, MINLOC = map(_builtin, ("MAX", "MIN", "SUM", "PROD", "MAXLOC", "MINLOC"))
LAND, LOR, LXOR, BAND, BOR, BXOR = map(_builtin, ("LAND", "LOR", "LXOR", "BAND", "BOR", "BXOR"))
REPLACE, NO_OP = _builtin("REPLACE", False), _builtin("NO_OP", False)
