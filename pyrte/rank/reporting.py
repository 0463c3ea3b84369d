"""What a rank tells its user: tracebacks and source lines without pyrte's own frames."""

from __future__ import annotations

import os
import sys
from _weakrefset import WeakSet  # weakref's own; the rest of that module would slow every start
from sys import _getframe
lazy import dis
lazy import traceback

from pyrte import _engine as engine
from pyrte.compat.import_hooks import when_imported
from pyrte.version import PACKAGE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType, TracebackType

    from pyrte.rank.state import RankState

contexts: WeakSet[engine.Context] = WeakSet()
in_debugger = False  # at its prompt, or in a command that was typed there


def is_ours(filename: str) -> bool:
    return filename.startswith((PACKAGE + os.sep, "<frozen ")) or filename.endswith((".pxi", "/runpy.py", "engine.pyx"))


def caller() -> str:
    frame: FrameType | None = _getframe()
    while frame is not None and is_ours(frame.f_code.co_filename):
        frame = frame.f_back
    return "exit" if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"


def without_our_frames(error: BaseException) -> BaseException:
    pending, seen = [error], set()
    while pending:
        link = pending.pop()
        if id(link) in seen:
            continue
        seen.add(id(link))
        pending += [other for other in (link.__cause__, link.__context__) if other is not None]
        kept, entry = [], link.__traceback__
        while entry is not None:
            kept += [entry] * (not is_ours(entry.tb_frame.f_code.co_filename))
            entry = entry.tb_next
        link.__traceback__ = None
        for entry in reversed(kept):
            entry.tb_next, link.__traceback__ = link.__traceback__, entry
    return error


def hide_frames_from_pytest() -> None:
    """It leaves out the frames of a module that has this mark, except under --full-trace."""
    when_imported("pytest", lambda _: when_imported("pyrte.", lambda ours: setattr(ours, "__tracebackhide__", True)))


def _traceback_of(error: BaseException) -> str:
    return "".join(traceback.format_exception(without_our_frames(error))).rstrip()


def describe_uncaught(error: BaseException, shown: bool, alone: bool) -> tuple[int, str]:
    """The exit status and the report for an exception, which has been `shown` already or not."""
    what = f"raised {type(error).__name__}" + ("" if shown else f":\n{_traceback_of(error)}")
    return 130 if isinstance(error, KeyboardInterrupt) else 1, "" if shown and alone else what


def exit_status_of(end: SystemExit) -> int:
    return end.code & 255 if isinstance(end.code, int) else int(end.code is not None)


def while_handling() -> str:
    """For a call that is stuck in a `finally` or `except` block: that exception is the likely cause."""
    error = sys.exc_info()[1]
    return "" if error is None else f", while handling {error!r}"


def cause_of_finalize() -> tuple[str, bool]:
    """Of the exception that is being handled, if any: a description, and whether it will end the program."""
    error = sys.exc_info()[1]
    if error is None or error.__traceback__ is None or (isinstance(error, SystemExit) and not exit_status_of(error)):
        return "", False
    # An `except` block ends by dropping its exception; `finally` and `with` end by raising it again.
    frame = error.__traceback__.tb_frame
    ahead = (step.opname for step in dis.get_instructions(frame.f_code) if step.offset > frame.f_lasti)
    ending = next((name for name in ahead if name in ("POP_EXCEPT", "RERAISE", "RAISE_VARARGS")), "RERAISE")
    frames = [entry for entry in traceback.extract_tb(error.__traceback__) if not is_ours(entry.filename)]
    lines = traceback.format_list(frames) + traceback.format_exception_only(error)
    return f"called Finalize while it was handling this:\n{''.join(lines).rstrip()}", ending != "POP_EXCEPT"


def watch_for_uncaught(rank: RankState, fail: Callable[[int, str, bool], None]) -> None:
    """For a program that Python runs by itself, where nothing of pyrte's is above it on the stack."""
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        fatal = rank.admission is not None and not rank.forked and not (hasattr(sys, "ps1") or sys.flags.inspect)
        shown = not fatal or rank.alone or previous is not sys.__excepthook__ or sys.excepthook is not hook
        if shown:
            previous(kind, error, trace)
        if fatal:
            fail(*describe_uncaught(error, shown, rank.alone), True)

    sys.excepthook = hook


def say(text: str) -> None:
    os.write(2, os.fsencode(f"pyrte: {text}\n"))


def flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except AttributeError, OSError, ValueError:  # replaced, broken or closed by the app
            pass


def announce_parallel_run(vpid: int, size: int, local: list[int]) -> None:
    """Libraries look at these variables to decide whether to use MPI at all. Also have each line leave at once."""
    values = {"SIZE": size, "RANK": vpid, "LOCAL_SIZE": len(local), "LOCAL_RANK": local.index(vpid)}
    os.environ.update({f"OMPI_COMM_WORLD_{name}": str(value) for name, value in values.items()})
    os.environ.update(PMI_SIZE=str(size), PMI_RANK=str(vpid))  # without PMI_FD, no MPI library acts on these
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(line_buffering=True)


def find_disagreement() -> str | None:
    return next(filter(None, map(engine.find_disagreement, list(contexts))), None)
