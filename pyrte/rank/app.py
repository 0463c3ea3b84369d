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
from pyrte.compat import libraries, restart
from pyrte.options import Options, Program
from pyrte.rank import joining, reporting, runtime, threads
from pyrte.ticket import ENGINE, OPEN, Ticket, reserve_for, set_tripwire
from pyrte.wire import from_rank

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

    from pyrte.wire.records import StartOrder

_launcher_main: list[object] = []  # its globals are still in use, further up the stack


def become_rank(order: StartOrder, program: Program, options: Options) -> NoReturn:
    if options.output_dir is not None:
        _redirect_output(options.output_dir, order["label"])
    os.environ.update(program.environment)
    ticket = Ticket(order["socket"], order["jobid"], order["vpid"], order["size"])
    ticket.export(OPEN)
    if order["oversubscribed"]:  # Intel MPI learns that only from its own launcher, and would spin
        os.environ.setdefault("I_MPI_THREAD_YIELD", "2")
    threads.limit_pools(order["oversubscribed"])
    if options.engine != "auto":
        os.environ[ENGINE] = options.engine
    if ticket.size > 1 and options.engine != "library":
        set_tripwire()
    reporting.announce_parallel_run(order["vpid"], order["size"], order["local"])
    try:
        if program.directory is not None:
            os.chdir(program.directory)
        if program.kind == "command":
            _execute(program, ticket)
    except OSError as error:
        print(f"pyrte: cannot run {program.target}: {error}", file=sys.stderr, flush=True)
        os._exit(127)
    _reopen_streams()
    runtime.forbidden = None
    try:
        forked = joining.Forked(ticket)
    except ConnectionRefusedError:  # the job is over already
        os._exit(1)
    libraries.offer(ticket.socket, ticket.jobid, ticket.vpid, forked.channel)
    restart.remember_start(program)
    try:
        if options.preconnect:
            from pyrte import preconnect

            preconnect()
        _run(program)
        raise SystemExit(0)
    except SystemExit as end:
        forked.exit_status = reporting.exit_status_of(end)
        if forked.pid == os.getpid() and runtime.joined() is None:
            forked.channel.send(from_rank.returned())
        raise
    except BaseException as error:
        forked.exit_status = _report_uncaught(error, forked, ticket.size == 1 and "." not in order["label"])
    raise SystemExit(forked.exit_status)


def _report_uncaught(error: BaseException, forked: joining.Forked, alone: bool) -> int:
    in_child = forked.pid != os.getpid()
    shown = in_child or sys.excepthook is not sys.__excepthook__
    if shown:
        sys.excepthook(type(error), reporting.without_our_frames(error), error.__traceback__)
    if in_child:
        return 1
    status, what = reporting.describe_uncaught(error, shown, alone)
    if (rank := runtime.joined()) is not None:
        rank.ending.fail(status, what, graceful=True)
    else:
        reporting.flush()
        forked.channel.send(from_rank.failed(status, what, graceful=True))
    return status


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
        buffer = raw if old.write_through and fd else io.BufferedWriter(raw) if fd else io.BufferedReader(raw)
        new = io.TextIOWrapper(buffer, old.encoding, old.errors, "\n", bool(fd), old.write_through)
        new.mode = old.mode  # type: ignore[misc]
        setattr(sys, name, new)
        setattr(sys, f"__{name}__", new)


def _isolating_flags(program: Program) -> list[str]:
    """The flags by which a Python command ignores PYTHONPATH or its site-packages."""
    flags: list[str] = []
    words = iter(program.arguments if os.path.basename(program.target).startswith("python") else ())
    for word in words:
        if not word.startswith("-") or word.startswith("--"):
            break
        for place, letter in enumerate(word[1:], 2):
            if letter in "cm":
                return flags
            if letter in "WX":  # the rest is its value, or else the next word is
                word[place:] or next(words, None)
                break
            flags += [f"-{letter}"] * (letter in "IES")
    return flags


def _execute(program: Program, ticket: Ticket) -> NoReturn:
    os.environ.setdefault("PYTHONUNBUFFERED", "1")  # what it prints before it imports MPI must not be lost either
    compat.export()
    if ticket.size > 1 and os.environ.get(ENGINE) != "library" and (flags := _isolating_flags(program)):
        probe = [program.target, *flags, "-c", "import sys; sys.exit('pyrte.compat' not in sys.modules)"]
        if os.waitpid(os.posix_spawnp(program.target, probe, os.environ), 0)[1]:
            joining.stop_job(
                ticket,
                f"would be a world of one: under {' '.join(flags)}, {program.target} does not load pyrte. "
                "Install pyrte for that Python, or leave the flag out.",
            )
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and exec would keep that
        signal.signal(number, signal.SIG_DFL)
    os.environ.update(libraries.for_command(ticket.socket, ticket.jobid, ticket.vpid, os.environ))
    os.execvp(program.target, [program.target, *program.arguments])


def _run(program: Program) -> None:
    _launcher_main.append(sys.modules["__main__"])
    main = sys.modules["__main__"] = type(sys)("__main__")
    vars(main).update(__builtins__=builtins)
    target = program.target
    is_file = program.kind == "script" and not os.path.isdir(target) and not target.endswith((".zip", ".pyz"))
    home = {"code": "", "module": os.getcwd()}.get(program.kind, os.path.abspath(target))
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(target)) if is_file else home
    elif program.kind == "script" and not is_file:
        sys.path.insert(0, home)
    compat.install()
    sys.argv = [{"code": "-c", "module": "-m"}.get(program.kind, target), *program.arguments]
    if program.kind == "code":
        reserve_for(os.fsencode(target))
        exec(compile(target, "<string>", "exec", dont_inherit=True), vars(main))
    elif is_file:
        vars(main).update(__file__=home, __loader__=SourceFileLoader("__main__", home))
        with open(home, "rb") as file:
            source = file.read()
        reserve_for(source)
        exec(compile(source, home, "exec", dont_inherit=True), vars(main))
    else:  # what the interpreter itself calls for -m, a folder or a zip file
        runpy._run_module_as_main(*((target,) if program.kind == "module" else ("__main__", False)))  # type: ignore[attr-defined]
