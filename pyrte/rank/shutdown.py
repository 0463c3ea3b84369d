"""Hooks into the end of a Python process, which let MPI work for as long as any of the program's code can run."""

from __future__ import annotations

import atexit
import gc
import os
import signal
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType
    from typing import NoReturn

exit_at_once = os._exit
# Besides the modules that pyrte's own name: what those use in turn while a rank finishes.
_INDIRECTLY_USED = ("enum", "_signal", "_socket", "_weakrefset", "functools", "posixpath")


class _WhenDropped:
    def __init__(self, action: Callable[[], object]) -> None:
        self._action = action

    def __del__(self) -> None:
        self._action()


def at_exit(after_handlers: Callable[[], object], after_finalizers: Callable[[], object]) -> None:
    """Call one function when all atexit handlers have run, and one when the program's modules have been torn down."""

    def prepare() -> None:
        after_handlers()
        spared = _spare_our_modules()
        # Python clears the sys module after all others.
        sys._pyrte_at_exit = _WhenDropped(lambda: _conclude(after_finalizers, spared))  # type: ignore[attr-defined]

    atexit.register(id, _WhenDropped(prepare))  # atexit drops its arguments after the last handler, whichever that is


def _spare_our_modules() -> list[ModuleType]:
    """Python empties the modules that it finds in sys.modules. Copies take the place of those that MPI needs."""
    kind = type(sys)
    ours = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] == "pyrte" and module]
    used = [value for module in ours for value in vars(module).values() if type(value) is kind]
    spared = {id(module): module for module in (*ours, *used, *map(sys.modules.get, _INDIRECTLY_USED)) if module}
    for name, module in list(sys.modules.items()):
        if id(module) in spared and name not in ("sys", "builtins"):
            sys.modules[name] = kind(name)
            vars(sys.modules[name]).update(vars(module))
    return list(spared.values())


def _conclude(action: Callable[[], object], spared: list[ModuleType]) -> None:
    for name in ("excepthook", "unraisablehook", "displayhook", "breakpointhook"):
        setattr(sys, name, getattr(sys, f"__{name}__"))  # a hook of the program's keeps all its globals alive
    gc.collect()
    action()
    for module in spared:  # attributes and error handlers may hold the program's files, which are yet to be flushed
        if module.__name__.startswith(("pyrte.api.", "pyrte.MPI")):
            vars(module).clear()


def keep_surviving_signals() -> None:
    """Python drops its signal handlers before the teardown. A signal that was handled must not kill the rank then."""
    for number in range(1, signal.NSIG):
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_IGN)


def before_os_exit(action: Callable[[], object]) -> None:
    """Call a function when the program leaves by os._exit(0)."""

    def _exit(status: int) -> NoReturn:
        try:
            if status == 0:
                action()
        finally:
            exit_at_once(status)

    os._exit = _exit
