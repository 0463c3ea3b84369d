"""The state of a datatype: its bounds, and where its bytes and elements lie."""

from __future__ import annotations

from pyrte import _engine as engine

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

    Run = tuple[int, int, int, int]  # offset, length, count, stride
    Part = tuple["TypeMap", int, int, int, int]  # type, items per block, displacement, blocks, stride


class TypeMap(engine.Layout):
    """A basic element, or parts: each is equally spaced blocks of consecutive items of another type."""

    handle_class: Any

    def __init__(self, parts: list[Part], bounds: tuple[int, int] | None = None, pad: bool = False) -> None:
        self.parts = [part for part in parts if part[1] and part[3]]
        self.name = self.code = ""
        self.typestr = ""  # of a basic element, as in NumPy
        self.predefined = False
        self.recipe: tuple[TypeMap | None, str, dict[str, Any]] = None, "NAMED", {}
        self.attributes: dict[int, Any] = {}
        self.size = self.elements = 0
        self.alignment = 1
        outer: list[tuple[bool, int, int]] = []
        true: list[tuple[int, int]] = []
        kinds = set()
        for inner, items, start, blocks, stride in self.parts:
            self.size += inner.size * items * blocks
            self.elements += inner.elements * items * blocks
            self.alignment = max(self.alignment, inner.alignment)
            reaches = (items - 1) * inner.extent, (blocks - 1) * stride
            low, high = start + min(reaches[0], 0) + min(reaches[1], 0), start + max(reaches[0], 0) + max(reaches[1], 0)
            outer.append((inner.resized, low + inner.lb, high + inner.lb + inner.extent))
            if inner.size:
                true.append((low + inner.true_lb, high + inner.true_lb + inner.true_extent))
                kinds.add(inner.element)
        self.element = kinds.pop() if len(kinds) == 1 else 0
        self.true_lb = min((low for low, _ in true), default=0)
        self.true_extent = max((high for _, high in true), default=0) - self.true_lb
        # Bounds that were set explicitly hide all others, and are never padded.
        self.resized: bool = bounds is not None or any(resized for resized, _, _ in outer)
        self.lb: int = min((low for resized, low, _ in outer if resized == self.resized), default=0)
        self.extent = max((high for resized, _, high in outer if resized == self.resized), default=0) - self.lb
        if bounds is not None:
            self.lb, self.extent = bounds
        elif pad and not self.resized:
            self.extent += -self.extent % self.alignment

    @classmethod
    def basic(cls, code: str, typestr: str, size: int, alignment: int, element: str) -> TypeMap:
        self = cls([])
        self.size = self.extent = self.true_extent = size
        self.code, self.typestr, self.alignment, self.elements = code, typestr, alignment, 1
        self.element = engine.ELEMENTS[element]
        return self

    def __str__(self) -> str:
        return self.name or f"a {self.recipe[1].lower()} datatype"

    def datatype(self) -> Any:
        return self.handle_class._of(self)

    def runs(self) -> list[Run]:
        if self.typestr:
            return [(0, self.size, 1, 0)]
        runs: list[Run] = []
        known: dict[TypeMap, list[Run]] = {}
        for inner, items, start, blocks, stride in self.parts:
            if inner not in known:
                known[inner] = inner.runs()
            for offset, length, count, step in _repeat(_repeat(known[inner], items, inner.extent), blocks, stride):
                if runs and count == 1 == runs[-1][2] and runs[-1][0] + runs[-1][1] == start + offset:
                    runs[-1] = runs[-1][0], runs[-1][1] + length, 1, 0
                else:
                    runs.append((start + offset, length, count, step))
        return runs

    def signature(self, items: int = 1) -> Iterator[tuple[TypeMap, int]]:
        """The basic elements of that many items, in order, with their counts."""
        if self.typestr:
            yield self, items
        elif len(self.parts) == 1:
            yield from self.parts[0][0].signature(items * self.parts[0][1] * self.parts[0][3])
        else:
            for _ in range(items):
                for inner, per_block, _, blocks, _ in self.parts:
                    yield from inner.signature(per_block * blocks)

    def elements_in(self, size: int) -> int:
        whole, size = divmod(size, self.size) if self.size else (0, 0)
        count = whole * self.elements
        for element, available in self.signature() if size else ():
            taken = min(available, size // element.size)
            count, size = count + taken, size - taken * element.size
            if taken < available:
                break
        return engine.UNDEFINED if size else count

    def size_of_elements(self, count: int) -> int:
        whole, count = divmod(count, self.elements) if self.elements else (0, 0)
        size = whole * self.size
        for element, available in self.signature() if count else ():
            size, count = size + min(available, count) * element.size, count - min(available, count)
        return size


def _repeat(runs: list[Run], times: int, stride: int) -> list[Run]:
    if times == 1:
        return runs
    if len(runs) == 1:
        offset, length, count, step = runs[0]
        if count == 1:
            return [(offset, length * times, 1, 0) if length == stride else (offset, length, times, stride)]
        if count * step == stride:
            return [(offset, length, count * times, step)]
    return [
        (offset + turn * stride, length, count, step) for turn in range(times) for offset, length, count, step in runs
    ]
