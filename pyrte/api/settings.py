"""mpi4py's settings: `mpi4py.rc`, and the MPI4PY_* variables of the environment."""

from __future__ import annotations

import os
import sys
lazy import warnings

from pyrte import _engine as engine

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_SWITCH = (True, False, "yes", "no")
# What each setting may be, with its default first.
_CHOICES: dict[str, tuple[Any, ...]] = {
    "initialize": _SWITCH,
    "threads": _SWITCH,
    "thread_level": ("multiple", "serialized", "funneled", "single"),
    "finalize": (None, *_SWITCH),
    "fast_reduce": _SWITCH,
    "recv_mprobe": _SWITCH,
    "irecv_bufsz": (32768,),  # or any other size
    "errors": ("exception", "default", "abort", "fatal"),
}
_TRUTH = dict.fromkeys(("1", "y", "yes", "on", "true"), True)
_TRUTH |= dict.fromkeys(("", "0", "n", "no", "off", "false"), False)


def _variable(name: str) -> str | None:
    return None if sys.flags.ignore_environment else os.environ.get(f"MPI4PY_{name.upper()}")


def _setting(rc: object, name: str) -> Any:
    """The environment wins over `rc`, and is written to it."""
    choices, word = _CHOICES[name], _variable(f"rc_{name}")
    is_size = type(choices[0]) is int
    if word is None:
        value = getattr(rc, name, choices[0])
    else:
        value = int(word) if is_size and word.strip().isdecimal() else _TRUTH.get(word.lower(), word.lower())
        if rc is not None:
            setattr(rc, name, value)
    if (type(value) is int and value >= 0) if is_size else value in choices:
        return value
    expected = "a number of bytes" if is_size else f"one of {choices}"
    warnings.warn(f"mpi4py.rc.{name} is ignored: expected {expected}, found {value!r}", RuntimeWarning, stacklevel=1)
    return choices[0]


def read_rc() -> dict[str, Any]:
    rc = getattr(sys.modules.get("mpi4py"), "rc", None)
    return {name: _setting(rc, name) for name in _CHOICES}


def _number(name: str) -> int | None:
    word = _variable(name)
    try:
        return None if word is None else int(word)
    except ValueError:
        raise ValueError(f"expected an integer in MPI4PY_{name}, found {word!r}: correct or unset it") from None


def configure_pickle() -> None:
    engine.set_pickle_defaults(_number("PICKLE_PROTOCOL"), _number("PICKLE_THRESHOLD"))
