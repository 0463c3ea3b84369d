"""MPI.Info"""

from __future__ import annotations

import os
import sys

from pyrte import error_classes
from pyrte._engine import Handle, integer
from pyrte.api.arguments import text
from pyrte.api.attributes import constant, state_of
from pyrte.api.constants import MAX_INFO_KEY
from pyrte.errors import MPIError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator, Mapping, Sequence
    from typing import Any

    Items = Mapping[str, str] | Iterable[tuple[str, str]] | Any


class Info(Handle):
    """Hints: a mapping of strings. A null one reads as empty."""

    _kind = "Info"

    @classmethod
    def Create(cls, items: Items | None = None) -> Info:
        info = cls._of({})
        if items is not None:
            info.update(items)
        return info

    @classmethod
    def Create_env(cls, args: Sequence[str] | None = None) -> Info:
        words = [args] if isinstance(args, (str, bytes)) else args
        command, *arguments = map(text, words or sys.orig_argv or [sys.executable])
        return cls.Create({"command": command, "argv": " ".join(arguments), "wdir": os.getcwd()})

    def _live(self) -> dict[str, str]:
        return state_of(self, error_classes.ERR_INFO)  # type: ignore[no-any-return]

    def _entries(self, key: object = None) -> dict[str, str]:
        if self._state is None:
            raise KeyError(key)
        return self._live()

    def _reduce(self) -> Any:
        return type(self).Create, (self.items(),)

    def Free(self) -> None:
        self._live()
        self._release()

    def Dup(self) -> Info:
        return self._of(dict(self._live()))

    def Get(self, key: str) -> str | None:
        return self._live().get(text(key))

    def Set(self, key: str, value: str) -> None:
        key, value = text(key), text(value)
        if not 0 < len(key) <= MAX_INFO_KEY:
            raise MPIError(error_classes.ERR_INFO_KEY, f"a key has 1 to {MAX_INFO_KEY} characters")
        self._live()[key] = value

    def Delete(self, key: str) -> None:
        if self._live().pop(text(key), None) is None:
            raise MPIError(error_classes.ERR_INFO_NOKEY, repr(key))

    def Get_nkeys(self) -> int:
        return len(self._live())

    def Get_nthkey(self, n: int) -> str:
        n = integer(n)
        if not 0 <= n < self.Get_nkeys():
            raise MPIError(error_classes.ERR_ARG, f"there is no key number {n}")
        return self.keys()[n]

    def __len__(self) -> int:
        return len(self._state or ())

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __contains__(self, key: str) -> bool:
        return self._state is not None and text(key) in self._state

    def __getitem__(self, key: str) -> str:
        return self._entries(key)[text(key)]

    def __setitem__(self, key: str, value: str) -> None:
        self._entries(key)
        self.Set(key, value)

    def __delitem__(self, key: str) -> None:
        del self._entries(key)[text(key)]

    def get(self, key: str, default: str | None = None) -> str | None:
        return self[key] if key in self else default

    def keys(self) -> list[str]:
        return list(self._state or ())

    def values(self) -> list[str]:
        return [self[key] for key in self]

    def items(self) -> list[tuple[str, str]]:
        return [(key, self[key]) for key in self]

    def update(self, items: Items = (), **more: str) -> None:
        self._entries()
        for key, value in dict(items, **more).items():
            self.Set(key, value)

    def pop(self, key: str, *default: Any) -> Any:
        return (self._state or {}).pop(text(key) if self else key, *default)

    def popitem(self) -> tuple[str, str]:
        return self._entries().popitem()

    def copy(self) -> Info:
        return self.Dup() if self else self._of(None)

    def clear(self) -> None:
        if self:
            self._live().clear()


INFO_NULL = constant(Info, "INFO_NULL")
INFO_ENV = constant(Info, "INFO_ENV", {})
