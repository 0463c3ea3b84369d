"""What a rank tells its user: tracebacks and source lines without pyrte's own frames."""

from __future__ import annotations

import os
import sys
import weakref

from pyrte import _engine as engine
from pyrte.version import PACKAGE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType, TracebackType

    from pyrte.rank.runtime import Runtime

contexts: weakref.WeakSet[engine.Context] = weakref.WeakSet()


def _is_ours(filename: str) -> bool:
    return filename.startswith((PACKAGE + os.sep, "<frozen ")) or filename.endswith((".pxi", "/runpy.py", "engine.pyx"))


def caller() -> str:
    frame: FrameType | None = sys._getframe()
    while frame is not None and _is_ours(frame.f_code.co_filename):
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
            kept += [entry] * (not _is_ours(entry.tb_frame.f_code.co_filename))
            entry = entry.tb_next
        link.__traceback__ = None
        for entry in reversed(kept):
            entry.tb_next, link.__traceback__ = link.__traceback__, entry
    return error


def report_uncaught(runtime: Runtime, error: BaseException, shown: bool) -> int:
    """End the job over an exception, which has been `shown` already or not. Returns the exit status."""
    import traceback

    status = 130 if isinstance(error, KeyboardInterrupt) else 1
    what = f"raised {type(error).__name__}"
    if not shown:
        what += ":\n" + "".join(traceback.format_exception(without_our_frames(error))).rstrip()
    runtime.fail(status, "" if shown and runtime.map.size == 1 and runtime.parent is None else what, graceful=True)
    return status


def watch_for_uncaught(runtime: Runtime) -> None:
    """For a program that Python runs by itself, where nothing of pyrte's is above it on the stack."""
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        fatal = runtime.admission is not None and not runtime.forked and not (hasattr(sys, "ps1") or sys.flags.inspect)
        alone = runtime.map.size == 1 and runtime.parent is None
        shown = not fatal or alone or previous is not sys.__excepthook__ or sys.excepthook is not hook
        if shown:
            previous(kind, error, trace)
        if fatal:
            report_uncaught(runtime, error, shown)

    sys.excepthook = hook


def flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except (AttributeError, OSError, ValueError):  # replaced, broken or closed by the app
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
