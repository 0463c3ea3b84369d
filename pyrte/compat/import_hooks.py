"""Adapting a module once the program has imported it, so that a program that does not pays nothing."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


class Watcher:
    def __init__(self) -> None:
        self.actions: dict[str, Callable[[ModuleType], object]] = {}

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        action = self.actions.get(name) or self.actions.get(name.partition(".")[0] + ".")
        if action is None:
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        loader: Any = spec and spec.loader
        if hasattr(loader, "exec_module"):
            execute = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # some loaders serve many modules
                    action(module)

            loader.exec_module = exec_module
        return spec


_watcher = Watcher()


def when_imported(name: str, action: Callable[[ModuleType], object]) -> None:
    """Call `action` with that module, now or later. A name that ends in a dot stands for a package's modules."""
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)
    _watcher.actions[name] = action
    for loaded in [other for other in list(sys.modules) if other.startswith(name)] if name.endswith(".") else [name]:
        if (module := sys.modules.get(loaded)) is not None:
            action(module)
