"""MPI.Errhandler, and the error codes that a program adds."""

from __future__ import annotations

from pyrte import error_classes as codes
from pyrte._engine import Handle, integer
from pyrte.api.arguments import text
from pyrte.api.attributes import constant, state_of
from pyrte.errors import MPIError
from pyrte.rank import runtime

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


class Reaction:
    def __init__(self, function: Callable[[Any, int], object] | None = None, fatal: bool = False) -> None:
        self.function = function
        self.fatal = fatal
        self.predefined = function is None

    def react(self, handle: Any, error: MPIError) -> None:
        if self.fatal:
            runtime.current().fail(error.Get_error_class() & 255 or 1, f"had a fatal MPI error: {error}")
        if self.function is not None:
            self.function(handle, error.error_code)


class Errhandler(Handle):
    _kind = "Errhandler"

    def Free(self) -> None:
        state_of(self, codes.ERR_ARG)
        self._release()


ERRHANDLER_NULL = constant(Errhandler, "ERRHANDLER_NULL")
ERRORS_RETURN = constant(Errhandler, "ERRORS_RETURN", Reaction())
ERRORS_ABORT = constant(Errhandler, "ERRORS_ABORT", Reaction(fatal=True))
ERRORS_ARE_FATAL = constant(Errhandler, "ERRORS_ARE_FATAL", Reaction(fatal=True))


class HasErrhandler:
    """The methods of a handle whose state has a `reaction`."""

    __slots__ = ()
    _live: Callable[[], Any]

    @classmethod
    def Create_errhandler(cls, errhandler_fn: Callable[[Any, int], object]) -> Errhandler:
        return Errhandler._of(Reaction(errhandler_fn))

    def Get_errhandler(self) -> Errhandler:
        return Errhandler._of(self._live().reaction)

    def Set_errhandler(self, errhandler: Errhandler) -> None:
        self._live().reaction = state_of(errhandler, codes.ERR_ARG)

    def Call_errhandler(self, errorcode: int) -> None:
        self._live().reaction.react(self, MPIError(integer(errorcode)))


def last_used_code() -> int:
    return max(codes.class_of)


def Get_error_class(errorcode: int) -> int:
    return MPIError(integer(errorcode)).Get_error_class()


def Get_error_string(errorcode: int) -> str:
    return MPIError(integer(errorcode)).Get_error_string()


def Add_error_class() -> int:
    return Add_error_code(last_used_code() + 1)


def Add_error_code(errorclass: int) -> int:
    code = last_used_code() + 1
    codes.class_of[code], codes.texts[code] = integer(errorclass), ""
    return code


def _added(code: int) -> int:
    code = integer(code)
    if code <= codes.ERR_LASTCODE or code not in codes.class_of:
        raise MPIError(codes.ERR_ARG, f"{code} is not an error code that this program added")
    return code


def Add_error_string(errorcode: int, string: str) -> None:
    codes.texts[_added(errorcode)] = text(string)


def Remove_error_string(errorcode: int) -> None:
    Add_error_string(errorcode, "")


def Remove_error_code(errorcode: int) -> None:
    errorcode = _added(errorcode)
    if codes.texts[errorcode] or any(code != errorcode == own for code, own in codes.class_of.items()):
        raise MPIError(codes.ERR_OTHER, f"{errorcode} still has a string or codes of its own")
    del codes.class_of[errorcode], codes.texts[errorcode]


def Remove_error_class(errorclass: int) -> None:
    Remove_error_code(errorclass)
