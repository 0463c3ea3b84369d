"""Whether a program is still in its opening imports, so that starting it again would repeat nothing else."""

from __future__ import annotations

import ast
import sys
import threading
from typing import TYPE_CHECKING

from pyrte.version import PACKAGE

if TYPE_CHECKING:
    from types import FrameType

RUNNERS = ("mpi4py", "mpi4py.futures", "pyrte")  # packages whose __main__ only runs another program


def is_in_opening_imports(code: str | None) -> bool:
    """`code` is the program's text, if it was given by -c."""
    if threading.current_thread() is not threading.main_thread():
        return False
    frames: list[FrameType] = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    # The launcher's own main program is above a forked rank's.
    launcher = next((place for place, frame in enumerate(frames) if frame.f_code.co_filename == _FORKED), len(frames))
    mains = [frame for frame in frames[:launcher] if frame.f_globals.get("__name__") == "__main__"]
    mains = [frame for frame in mains if frame.f_globals.get("__package__") not in RUNNERS]
    if not mains:  # `-m package.module` imports the package first
        return any(frame.f_code.co_name == "_get_module_details" for frame in frames)
    return all(frame.f_code.co_name == "<module>" and _has_only_imported(frame, code) for frame in mains)


_FORKED = f"{PACKAGE}/rank/app.py"


def _has_only_imported(frame: FrameType, code: str | None) -> bool:
    source: str | bytes
    try:
        if frame.f_code.co_filename == "<string>" and code is not None:
            source = code
        elif hasattr(loader := frame.f_globals.get("__loader__"), "archive"):  # a zip file
            source = loader.get_data(frame.f_code.co_filename)  # type: ignore[union-attr]
        else:
            with open(frame.f_code.co_filename, "rb") as file:
                source = file.read()
        body = ast.parse(source).body
    except OSError, SyntaxError, ValueError:
        return False
    return _reaches_import(body, frame)


def _position(frame: FrameType) -> tuple[int, int]:
    """The line and column of what runs. Under -X no_debug_ranges there are no columns, so it is the end of the line."""
    line, _, column, _ = list(frame.f_code.co_positions())[frame.f_lasti // 2]
    if line is not None and column is not None:
        return line, column
    return frame.f_lineno, sys.maxsize


def _contains(node: ast.stmt | ast.ExceptHandler, frame: FrameType) -> bool:
    line, column = _position(frame)
    if column != sys.maxsize:
        return (node.lineno, node.col_offset) <= (line, column) < (node.end_lineno or 0, node.end_col_offset or 0)
    if isinstance(node, (ast.Import, ast.ImportFrom)) and node.lineno == line:
        return _is_loading(node)  # of several statements on the line
    return node.lineno <= line <= (node.end_lineno or 0)


def _modules_of(node: ast.Import | ast.ImportFrom) -> list[str]:
    return [alias.name for alias in node.names] if isinstance(node, ast.Import) else [node.module or ""]


def _is_loading(node: ast.Import | ast.ImportFrom) -> bool:
    names = _modules_of(node)
    submodules = [f"{names[0]}.{alias.name}" for alias in node.names] if isinstance(node, ast.ImportFrom) else []
    specs = [getattr(sys.modules.get(name), "__spec__", None) for name in names + submodules]
    return any(name not in sys.modules for name in names) or any(getattr(spec, "_initializing", 0) for spec in specs)


def _reaches_import(body: list[ast.stmt], frame: FrameType) -> bool:
    """Whether the frame is at an import in `body`, with nothing but harmless statements before it."""
    for statement in body:
        if not _contains(statement, frame):
            if not _is_harmless(statement):
                return False
        elif isinstance(statement, ast.Try):
            blocks = [statement.body, *(handler.body for handler in statement.handlers), statement.orelse]
            current = next((block for block in blocks if any(_contains(each, frame) for each in block)), [])
            return (current is statement.body or all(map(_is_harmless, statement.body))) and _reaches_import(
                current, frame
            )
        elif isinstance(statement, ast.If):
            taken = statement.body if any(_contains(each, frame) for each in statement.body) else statement.orelse
            return _is_plain(statement.test) and _reaches_import(taken, frame)
        elif isinstance(statement, ast.With):
            return _suppresses(statement) and _reaches_import(statement.body, frame)
        else:
            return isinstance(statement, (ast.Import, ast.ImportFrom))
    return False


def _is_harmless(statement: ast.stmt) -> bool:
    """An import, or what stands around imports: a docstring, a guard, a flag that tells how the guard came out."""
    if isinstance(statement, (ast.Expr, ast.Assign, ast.AnnAssign)):
        return statement.value is None or _is_plain(statement.value)
    if isinstance(statement, ast.If):
        return _is_plain(statement.test) and all(map(_is_harmless, statement.body + statement.orelse))
    if isinstance(statement, ast.With):
        return _suppresses(statement) and all(map(_is_harmless, statement.body))
    if isinstance(statement, ast.Try):
        imports = [each for each in statement.body if isinstance(each, (ast.Import, ast.ImportFrom))]
        succeeded = imports and all(name in sys.modules for each in imports for name in _modules_of(each))
        handled = [] if succeeded else [each for handler in statement.handlers for each in handler.body]
        return all(map(_is_harmless, statement.body + handled + statement.orelse + statement.finalbody))
    return isinstance(statement, (ast.Import, ast.ImportFrom, ast.Pass))


def _is_plain(expression: ast.expr) -> bool:
    return not any(isinstance(node, (ast.Call, ast.comprehension)) for node in ast.walk(expression))


def _suppresses(statement: ast.With) -> bool:
    calls = [item.context_expr for item in statement.items]
    return all(isinstance(call, ast.Call) and ast.unparse(call.func).endswith("suppress") for call in calls)
