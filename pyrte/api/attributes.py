"""Names and cached attributes, which communicators, datatypes and windows have alike."""

from __future__ import annotations

import itertools

from pyrte import error_classes
from pyrte._engine import integer
from pyrte.api.arguments import text
from pyrte.api.constants import KEYVAL_INVALID, MAX_OBJECT_NAME
from pyrte.errors import MPIError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, ClassVar

    from pyrte._engine import Handle


def constant[H: Handle](cls: type[H], name: str, state: object = None) -> H:
    """A predefined handle."""
    handle = cls._of(state)
    handle._constant = name
    return handle


def state_of(handle: Any, error: int) -> Any:
    if handle._state is None:
        raise MPIError(error, f"the {handle._kind} is null or freed")
    return handle._state


class Keyval:
    def __init__(self, copy: Callable[..., Any] | bool | None, delete: Callable[..., Any] | None) -> None:
        self.copy = copy
        self.delete = delete


_keyvals: dict[int, Keyval] = {}
_numbers = itertools.count(100)


def _call_back(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except MPIError:
        raise
    except Exception as error:  # mpi4py prints it, and turns it into an MPI error
        import traceback

        traceback.print_exc()
        raise MPIError(error_classes.ERR_OTHER, f"an attribute's callback raised {error!r}") from error


class Attributed:
    """The state has `name`, and `attributes`: number -> (Keyval, value)."""

    __slots__ = ()
    _kind: ClassVar[str]
    _state: Any

    def _live(self) -> Any:
        raise NotImplementedError

    @classmethod
    def Create_keyval(
        cls, copy_fn: Callable[..., Any] | bool | None = None, delete_fn: Callable[..., Any] | None = None,
        nopython: bool = False,
    ) -> int:  # fmt: skip
        number = next(_numbers)
        _keyvals[number] = Keyval(copy_fn, delete_fn)
        return number

    @classmethod
    def Free_keyval(cls, keyval: int) -> int:
        keyval = integer(keyval)
        _known(keyval)
        del _keyvals[keyval]
        return KEYVAL_INVALID

    def Get_attr(self, keyval: int) -> Any:
        keyval = integer(keyval)
        if keyval == KEYVAL_INVALID:
            _known(keyval)
        return self._live().attributes.get(keyval, (None, None))[1]

    def Set_attr(self, keyval: int, attrval: Any) -> None:
        keyval = integer(keyval)
        entry = _known(keyval), attrval
        self.Delete_attr(keyval)
        self._live().attributes[keyval] = entry

    def Delete_attr(self, keyval: int) -> None:
        keyval = integer(keyval)
        if keyval in self._live().attributes:
            known, value = self._live().attributes.pop(keyval)
            if known.delete is not None:
                _call_back(known.delete, self, keyval, value)

    def _copy_attributes(self, target: Any) -> None:
        for keyval, (known, value) in list(self._live().attributes.items()):
            if known.copy:
                copied = value if known.copy is True else _call_back(known.copy, self, keyval, value)
                if copied is not NotImplemented:
                    target.attributes[keyval] = known, copied

    def _delete_attributes(self) -> None:
        for keyval in reversed(list(self._live().attributes)):
            self.Delete_attr(keyval)

    def Get_name(self) -> str:
        return f"MPI_{self._kind.upper()}_NULL" if self._state is None else str(self._state.name)

    def Set_name(self, name: str) -> None:
        self._live().name = text(name)[: MAX_OBJECT_NAME - 1]

    name = property(Get_name, Set_name)


def _known(keyval: int) -> Keyval:
    if keyval not in _keyvals:
        raise MPIError(error_classes.ERR_KEYVAL, f"{keyval} was not made by Create_keyval, or has been freed")
    return _keyvals[keyval]
