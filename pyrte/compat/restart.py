"""Starting a rank's program again in the same process, which keeps its pid, its CPUs and its streams."""

from __future__ import annotations

import os
import sys
lazy import subprocess

from pyrte import ticket

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

    from pyrte.options import Program


class Start:
    pid = 0
    program: Program | None = None  # None if Python has run it by itself
    environment: dict[bytes, bytes]
    directory: str | None = None
    has_read_input = False


def remember_start(program: Program | None) -> None:
    """Call before the program runs."""
    Start.pid, Start.program = os.getpid(), program
    Start.environment = os.environ._data.copy()  # type: ignore[attr-defined]  # os.environb would convert each entry
    try:
        Start.directory = os.getcwd()
    except OSError:  # it has been removed
        pass
    if sys.stdin is not None:
        _notice_reading(sys.stdin.buffer.raw)  # type: ignore[union-attr]


def _notice_reading(raw: Any) -> None:
    def first(name: str) -> Any:
        def read(*arguments: object) -> object:
            Start.has_read_input = True
            vars(raw).pop(name, None)
            return getattr(raw, name)(*arguments)

        return read

    vars(raw).update({name: first(name) for name in ("read", "readinto", "readall")})


def command() -> list[str]:
    """The arguments of Python that run the program."""
    if Start.program is None:
        return sys.orig_argv[1:]
    flags: list[str] = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    way = {"module": ["-m"], "code": ["-c"]}.get(Start.program.kind, [])
    return [*flags, *way, Start.program.target, *Start.program.arguments]


def code_of_command() -> str | None:
    """What follows -c."""
    if Start.program is not None:
        return Start.program.target if Start.program.kind == "code" else None
    return sys.orig_argv[-len(sys.argv)] if sys.argv[0] == "-c" else None


def on_the_library(site: str) -> NoReturn:
    """`site` is the folder by which a new interpreter finds pyrte."""
    environment = {os.fsdecode(name): os.fsdecode(value) for name, value in Start.environment.items()}
    if environment.get(ticket.TRIPWIRE) == ticket.TRIPWIRE_TEXT:
        del environment[ticket.TRIPWIRE]
    environment[ticket.ENGINE] = "library"
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, (site, environment.get("PYTHONPATH"))))
    if Start.directory is not None:
        os.chdir(Start.directory)
    os.execve(sys.executable, [sys.executable, *command()], environment)
