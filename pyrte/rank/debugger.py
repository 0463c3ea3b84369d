"""pdb in a rank: whenever it stops, it waits for its turn at the launcher's terminal.

The class itself is adapted, so this holds for breakpoint(), pdb.set_trace(), post mortems and pytest's debugger alike.
pdb, with readline, does the line editing, on a pseudo-terminal that takes the place of the standard streams meanwhile.
"""

from __future__ import annotations

import functools
import importlib
import os
import signal
import sys
import threading
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any
lazy import ctypes

from pyrte.rank import joining, reporting
from pyrte.ticket import Ticket
from pyrte.wire import channel as channels
from pyrte.wire import terminal
from pyrte.wire.protocol import Handlers, Malformed

if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType, ModuleType

    from pyrte.wire.protocol import Fds
    from pyrte.wire.records import ToDebugger

WORD_BREAKS = " \t\n`@#%^&*()=+[{]}\\|;:'\",<>?"  # for completion, as pdb sets them

_streams_lock = threading.Lock()  # threads share the standard streams, so they stop one at a time
_readline_lock = threading.RLock()


def _renew_locks() -> None:
    global _streams_lock, _readline_lock
    _streams_lock, _readline_lock = threading.Lock(), threading.RLock()


class Stop(ExitStack):
    """From where a debugger stops until the program goes on."""

    def __init__(self, debugger: Any, ticket: Ticket) -> None:
        super().__init__()
        self._debugger, self._ticket = debugger, ticket
        self._has_asked = False

    def ask_for_terminal(self) -> None:
        if self._has_asked:
            return
        self._has_asked, ticket = True, self._ticket
        self.enter_context(_streams_lock)
        try:
            source = os.fstat((sys.stdin if self._debugger.use_rawinput else self._debugger.stdin).fileno())
            channel = channels.connect(ticket.socket)
        except AttributeError, OSError, ValueError:  # its commands come from no file, or the job is over
            return
        self.callback(channel.close)
        reporting.flush()
        inode = None if os.path.samestat(source, os.stat(os.devnull)) else source.st_ino
        channel.send(terminal.debugger_stopped(ticket.jobid, ticket.vpid, inode))
        answers: Handlers[ToDebugger] = Handlers()
        answers.on(terminal.use_terminal)(lambda label, fds: self._use_terminal(channel, label, fds))
        answers.on(terminal.no_terminal)(self._use_own_input)
        with suppress(Malformed):  # the job is ending, or is not this process's
            answers.dispatch(next(channel.receive(wait=True)))

    def _replace(self, owner: object, name: str, value: object) -> None:
        """Until the program goes on. pytest's `continue` puts streams of its own in place, and those must stay."""
        old = getattr(owner, name)
        setattr(owner, name, value)
        self.callback(lambda: setattr(owner, name, old) if getattr(owner, name) is value else None)

    def _use_own_input(self, label: str, advice: str) -> None:
        if not advice:
            return
        debugger = self._debugger

        def end_of_input(_: str) -> None:
            reporting.flush()
            place = f"{debugger.curframe.f_code.co_filename}:{debugger.curframe.f_lineno}"
            joining.stop_job(
                self._ticket,
                f"stopped in the debugger at {place}, and has no input. {advice}. "
                "PYTHONBREAKPOINT=0 turns breakpoint() off.",
            )

        # srun passes on only whole lines.
        ending = "\n" * ("SLURM_STEP_ID" in os.environ and not os.isatty(1))
        self._replace(debugger, "prompt", f"[{label}] {debugger.prompt}{ending}")
        if not os.isatty(0):
            self._replace(debugger, "do_EOF", end_of_input)

    def _use_terminal(self, channel: channels.Channel, label: str, fds: Fds) -> None:
        debugger, (own,) = self._debugger, fds
        self.callback(self._resume, channel)
        self.callback(os.close, own)
        for fd, name in enumerate(("stdin", "stdout", "stderr")):
            self.callback(_put_back, os.dup(fd), fd, own)
            os.dup2(own, fd)
            stream = open(fd, "w" if fd else "r", buffering=1, errors="backslashreplace", closefd=False)
            self._replace(sys, name, stream)
            if hasattr(debugger, name):
                self._replace(debugger, name, stream)
            self.callback(stream.flush)
        self.callback(reporting.flush)
        self._replace(debugger, "prompt", f"[{label}] {debugger.prompt}")
        self._replace(reporting, "in_debugger", True)
        debugger.nosigint = True  # once the program goes on, Ctrl-C is for the whole job
        _start_readline()
        signal.raise_signal(signal.SIGWINCH)  # has readline ask for the size

    def _resume(self, channel: channels.Channel) -> None:
        debugger = self._debugger
        continues = debugger.stoplineno == -1 and debugger.stopframe is debugger.botframe
        channel.send(terminal.debugger_resumes(not (continues or debugger.quitting)))
        next(channel.receive(wait=True))


@functools.cache
def _start_readline() -> None:
    """Python's readline may be libedit, which edits only if it found a terminal in its usual mode when imported."""
    with _readline_lock, suppress(ImportError):
        if getattr(sys.modules.get("readline"), "backend", "") == "editline":  # pytest imports it early
            # Each import chains its handler of SIGWINCH to the one before, which must not be that same handler.
            try:
                signal.signal(signal.SIGWINCH, signal.getsignal(signal.SIGWINCH) or signal.SIG_DFL)
            except ValueError:  # this is not the main thread
                ctypes.pythonapi.PyOS_setsig(signal.SIGWINCH, None)
            del sys.modules["readline"]
        importlib.import_module("readline").set_completer_delims(WORD_BREAKS)


def _put_off_line_editing(pdb: ModuleType) -> None:
    """A new debugger would set up pyrepl and readline on the rank's own streams, before it has its turn."""
    create = pdb.Pdb.__init__

    @functools.wraps(create)
    def create_without_readline(*arguments: object, **named: object) -> None:
        with _readline_lock, ExitStack() as stack:
            if "readline" not in sys.modules:
                sys.modules["readline"] = None  # type: ignore[assignment]  # which makes its import fail
                stack.callback(sys.modules.pop, "readline")
            create(*arguments, **named)

    vars(pdb)["_pyrepl_available"] = lambda: False
    pdb.Pdb.__init__ = create_without_readline


def _put_back(saved: int, fd: int, terminal_fd: int) -> None:
    if os.path.sameopenfile(fd, terminal_fd):
        os.dup2(saved, fd)
    os.close(saved)


def _hide_our_frames(debugger_class: Any) -> None:
    """`step` and `next` do not stop in pyrte, and `where` begins with the program, as under `python app.py`."""
    stop_here, get_stack = debugger_class.stop_here, debugger_class.get_stack

    def is_users(frame: FrameType) -> bool:
        return not reporting.is_ours(frame.f_code.co_filename)

    def users_stack(debugger: Any, *arguments: object) -> tuple[list[tuple[FrameType, int]], int]:
        stack, current = get_stack(debugger, *arguments)
        first = next((index for index, (frame, _) in enumerate(stack[: current + 1]) if is_users(frame)), 0)
        return stack[first:], current - first

    debugger_class.stop_here = lambda debugger, frame: is_users(frame) and stop_here(debugger, frame)
    debugger_class.get_stack = users_stack


def adapt(pdb: ModuleType, own_ticket: Ticket | None = None) -> None:
    """A task of `srun python app.py` has no ticket in its environment, so it brings its own."""
    # The module may be the program's own, with that name; or it has been adapted already.
    if not hasattr(getattr(pdb, "Pdb", None), "_cmdloop") or hasattr(pdb.Pdb._cmdloop, "__wrapped__"):
        return
    _hide_our_frames(pdb.Pdb)
    if own_ticket or Ticket.inherited():
        _put_off_line_editing(pdb)
    os.register_at_fork(after_in_child=_renew_locks)
    thread = threading.local()
    interaction = pdb.Pdb.interaction

    @functools.wraps(interaction)
    def stop(debugger: Any, *arguments: object, **named: object) -> object:
        ticket = own_ticket or Ticket.inherited()
        if ticket is None or getattr(thread, "stop", None) is not None:  # pdb's `debug` stays within the turn
            return interaction(debugger, *arguments, **named)
        try:
            with Stop(debugger, ticket) as thread.stop:
                return interaction(debugger, *arguments, **named)
        finally:
            thread.stop = None

    def at_terminal(method: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(method)
        def call(*arguments: object, **named: object) -> object:
            if getattr(thread, "stop", None) is not None:
                thread.stop.ask_for_terminal()
            return method(*arguments, **named)

        return call

    # Only before the first output, and not when the stop begins: pytest gives the standard streams back in between.
    pdb.Pdb.interaction = stop
    pdb.Pdb.print_stack_entry = at_terminal(pdb.Pdb.print_stack_entry)
    pdb.Pdb._cmdloop = at_terminal(pdb.Pdb._cmdloop)
