"""pyrte's exceptions."""

from __future__ import annotations

from pyrte import error_classes


class PyrteError(Exception):
    """Something that the user can put right. The launcher prints the text without a traceback."""


class NotFound(PyrteError, KeyError):
    """A name or modex key that nobody has published."""

    def __str__(self) -> str:
        return str(self.args[0])


class TimedOut(NotFound, TimeoutError):
    """A name or modex key that did not appear in time."""


class MPIError(RuntimeError):
    """An MPI error: a code, as in mpi4py, and a text that says what went wrong."""

    def __init__(self, ierr: int = error_classes.SUCCESS, text: str | None = None) -> None:
        if isinstance(ierr, (str, bytes)):
            raise TypeError(f"expected an error code, found {ierr!r}")
        ierr = int(ierr)
        super().__init__(ierr) if text is None else super().__init__(ierr, text)
        self._code = ierr if ierr >= 0 else error_classes.ERR_UNKNOWN
        self._text = text

    def Get_error_code(self) -> int:
        return self.error_code

    def Get_error_class(self) -> int:
        return error_classes.class_of.get(self.error_code, error_classes.ERR_UNKNOWN)

    def Get_error_string(self) -> str:
        general = error_classes.texts.get(self.error_code, "unknown error")
        return general if self._text is None else f"{general}: {self._text}"

    @property
    def error_code(self) -> int:
        return self._code

    error_class = property(Get_error_class)
    error_string = property(Get_error_string)
    __str__ = Get_error_string

    def __repr__(self) -> str:
        return f"MPI.Exception({self.error_code})"

    def __int__(self) -> int:
        return self.error_code

    def __bool__(self) -> bool:
        return self.error_code != error_classes.SUCCESS

    def __hash__(self) -> int:
        return hash(self.error_code)

    def __eq__(self, other: object) -> bool:
        return self.error_code == (other.error_code if isinstance(other, MPIError) else other)

    def __lt__(self, other: int | MPIError) -> bool:
        return self.error_code < int(other)

    def __le__(self, other: int | MPIError) -> bool:
        return self.error_code <= int(other)

    def __gt__(self, other: int | MPIError) -> bool:
        return self.error_code > int(other)

    def __ge__(self, other: int | MPIError) -> bool:
        return self.error_code >= int(other)


MPIError.__module__, MPIError.__name__, MPIError.__qualname__ = "pyrte.MPI", "Exception", "Exception"
