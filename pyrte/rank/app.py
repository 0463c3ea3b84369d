"""Turning a freshly forked process into the user's program, run as `python app.py` would run it."""

from __future__ import annotations

import builtins
import io
import os
import runpy
import signal
import sys
from importlib.machinery import SourceFileLoader

from pyrte import compat
from pyrte.options import Options, Program
from pyrte.rank import joining, reporting, runtime

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

_launcher_main: list[object] = []  # its globals are still in use, further up the stack


def become_rank(order: dict[str, Any], program: Program, options: Options) -> NoReturn:
    if options.output_dir is not None:
        _redirect_output(options.output_dir, order["label"])
    os.environ.update(program.environment)
    try:
        if program.directory is not None:
            os.chdir(program.directory)
        if program.kind == "command":
            _execute(program, f"{order['socket']} {order['jobid']} {order['vpid']}", order)
    except OSError as error:
        print(f"pyrte: cannot run {program.target}: {error}", file=sys.stderr, flush=True)
        os._exit(127)
    _reopen_streams()
    runtime.forbidden = None
    admission = joining.knock(order["socket"], order["jobid"], order["vpid"])
    if isinstance(admission, str):  # the job is over already
        os._exit(1)
    rank = runtime.Runtime(admission, options)
    if "numpy.random" in sys.modules:  # preloaded: Python reseeds only its own generator at a fork
        sys.modules["numpy.random"].seed()
    try:
        if options.preconnect:
            from pyrte import preconnect

            preconnect()
        _run(program)
    except SystemExit as end:
        rank.exit_status = end.code & 255 if isinstance(end.code, int) else int(end.code is not None)
        raise
    except BaseException as error:
        shown = rank.forked or sys.excepthook is not sys.__excepthook__
        if shown:
            sys.excepthook(type(error), reporting.without_our_frames(error), error.__traceback__)
        raise SystemExit(1 if rank.forked else reporting.report_uncaught(rank, error, shown)) from None
    raise SystemExit(0)


def _redirect_output(folder: str, label: str) -> None:
    os.makedirs(folder, exist_ok=True)
    for stream, suffix in ((1, "out"), (2, "err")):
        file = os.open(f"{folder}/rank-{label}.{suffix}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
        os.dup2(file, stream)
        os.close(file)


def _reopen_streams() -> None:
    """The launcher's stream objects remember its files: whether they can seek, and where."""
    for fd, name in enumerate(("stdin", "stdout", "stderr")):
        old = getattr(sys, name)
        if old is None:
            continue
        raw = io.FileIO(fd, "w" if fd else "r", closefd=False)
        raw.name = f"<{name}>"
        buffer: Any = raw if old.write_through and fd else io.BufferedWriter(raw) if fd else io.BufferedReader(raw)
        new = io.TextIOWrapper(buffer, old.encoding, old.errors, "\n", bool(fd), old.write_through)
        new.mode = old.mode  # type: ignore[misc]
        setattr(sys, name, new)
        setattr(sys, f"__{name}__", new)


def _execute(program: Program, ticket: str, order: dict[str, Any]) -> NoReturn:
    os.environ[joining.TICKET] = ticket
    os.environ.setdefault("PYTHONUNBUFFERED", "1")  # what it prints before it imports MPI must not be lost either
    reporting.announce_parallel_run(order["vpid"], order["size"], order["local"])
    compat.export()
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and exec would keep that
        signal.signal(number, signal.SIG_DFL)
    os.execvp(program.target, [program.target, *program.arguments])


def _run(program: Program) -> None:
    _launcher_main.append(sys.modules["__main__"])
    main = sys.modules["__main__"] = type(sys)("__main__")
    vars(main).update(__builtins__=builtins)
    if sys.version_info < (3, 14):
        vars(main).update(__annotations__={})
    target = program.target
    is_file = program.kind == "script" and not os.path.isdir(target) and not target.endswith((".zip", ".pyz"))
    home = {"code": "", "module": os.getcwd()}.get(program.kind, os.path.abspath(target))
    if not getattr(sys.flags, "safe_path", sys.flags.isolated):
        sys.path[0] = os.path.dirname(os.path.realpath(target)) if is_file else home
    elif program.kind == "script" and not is_file:
        sys.path.insert(0, home)
    compat.install()
    sys.argv = [{"code": "-c", "module": "-m"}.get(program.kind, target), *program.arguments]
    if program.kind == "code":
        exec(compile(target, "<string>", "exec", dont_inherit=True), vars(main))
    elif is_file:
        vars(main).update(__file__=home, __loader__=SourceFileLoader("__main__", home))
        if sys.version_info < (3, 15):
            vars(main).update(__cached__=None)
        with open(home, "rb") as file:
            code = compile(file.read(), home, "exec", dont_inherit=True)
        exec(code, vars(main))
    else:  # what the interpreter itself calls for -m, a folder or a zip file
        runpy._run_module_as_main(*((target,) if program.kind == "module" else ("__main__", False)))  # type: ignore[attr-defined]
