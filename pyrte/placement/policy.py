"""--map-by, --rank-by and --bind-to."""

from __future__ import annotations

from pyrte.errors import PyrteError
from pyrte.locality import Locality, level_named

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pyrte.options import Options

LEVEL_NAMES = "package, numa, l3, l2, l1, core or hwthread"
_IGNORED = ("oversubscribe", "noinherit", "inherit", "corecpus")


def _level(name: str, option: str, others: str) -> Locality:
    level = level_named(name)
    if level is None or level < Locality.NODE or level == Locality.BOARD:
        raise PyrteError(f'{option}: expected {others}{LEVEL_NAMES}, found "{name}"')
    return level


def _number(text: str, what: str) -> int:
    if not text.isdecimal() or not 0 < len(text) < 7 or not int(text):
        raise PyrteError(f'--map-by: expected a positive number in {what}, found "{text}"')
    return int(text)


class Policy:
    def __init__(self, options: Options) -> None:
        self.given = bool(options.map_by or options.bind_to)
        self.per_host, self.oversubscribe, self.cores = options.per_host, options.oversubscribe, options.cores
        self._reader = options.stdin
        self.level = Locality.NODE  # ranks go round the objects of this level
        self.by_node = self.span = self.threads = self.overload = False
        self.per_object: int | None = None
        self.width: int | None = None  # PE
        self.bind: Locality | None = None  # None for even shares; NODE for no binding
        self._parse_map((options.map_by or "slot").lower().split(":"))
        if options.bind_to:
            self._parse_bind(*options.bind_to.lower().split(":"))
        usual = "node" if self.by_node else "span" if self.span else "fill"
        self.rank_by = (options.rank_by or usual).lower()
        if self.rank_by not in ("slot", "node", "fill", "span"):
            raise PyrteError(f'--rank-by: expected slot, node, fill or span, found "{options.rank_by}"')

    def check_size(self, size: int) -> None:
        if self._reader is not None and self._reader >= size:
            raise PyrteError(f'--stdin: expected a rank from 0 to {size - 1}, found "{self._reader}"')

    def _parse_map(self, words: list[str]) -> None:
        first = words.pop(0)
        if first == "ppr":
            if len(words) < 2:
                raise PyrteError("--map-by: expected ppr:N:level, as in ppr:2:package")
            self.per_object = _number(words.pop(0), "ppr:N")
            self.level = _level(words.pop(0), "--map-by ppr", "node, ")
        elif first == "node":
            self.by_node = True
        elif first not in ("slot", ""):
            self.level = _level(first, "--map-by", "slot, node, ppr:N:level, ")
        self.threads = self.level == Locality.HWTHREAD
        for word in ",".join(words).split(",") if words else ():
            if word.startswith("pe="):
                self.width = _number(word[3:], "PE=n")
            elif word == "span":
                self.span = True
            elif word == "hwtcpus":
                self.threads = True
            elif word == "nooversubscribe":
                self.oversubscribe = False
            elif word not in _IGNORED:
                raise PyrteError(f'--map-by: expected PE=n, span or hwtcpus after the colon, found "{word}"')
        if self.width and not self.per_object and self.level == (Locality.HWTHREAD if self.threads else Locality.CORE):
            self.level = Locality.NODE  # a rank of several cores fits in no one core

    def _parse_bind(self, name: str, *modifiers: str) -> None:
        self.bind = Locality.NODE if name == "none" else _level(name, "--bind-to", "none, ")
        self.threads |= self.bind == Locality.HWTHREAD
        self.overload = bool(modifiers)
        if set(modifiers) - {"overload-allowed", "overload"}:
            raise PyrteError(f'--bind-to: expected overload-allowed after the colon, found "{":".join(modifiers)}"')
        if self.width and self.bind not in (Locality.CORE, Locality.HWTHREAD):
            raise PyrteError(f"--map-by :PE={self.width} binds to cores, which --bind-to {name} contradicts")
