"""Letting an MPI library in a rank's process find the job, and keeping the job from the rank's children.

The process has one socket to its daemon, which stays silent until a library starts. MPICH's family speaks PMI-1 on it.
For Open MPI, ext/open_mpi_hook.pyx asks on it for a PMIx server. Nothing tells when a library will start, so a Python
rank has PMI_FD from its beginning: in the C library's environment, but not in os.environ.
"""

from __future__ import annotations

import _posixsubprocess
import _socket
import os
import sys

from pyrte import _linux, ticket
from pyrte.version import PACKAGE
from pyrte.wire import channel as channels
from pyrte.wire import from_rank
from pyrte.wire.protocol import Fds

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from typing import Any

HOOK = _linux.__file__.replace("/_linux.", "/_open_mpi_hook.")
MARK = "PYRTE_LIBRARY_SOCKET"  # "FD INODE"; site/pyrte_hook.py and the hook read it too
LEADS_TO_THE_JOB = (b"PMI_", b"PMIX_", b"OMPI_", b"MPI_LOCAL", b"PYRTE_LIBRARY_")
LOWEST_INHERITED = 32  # shell scripts take low descriptors for their own ends
ASAN_ALLOWS_PRELOAD = "verify_asan_link_order=0"
# Without the hook, Open MPI would be a world of one. The hook removes this, and otherwise Open MPI fails for want of a
# component of that name, which it quotes.
TRIPWIRE, TRIPWIRE_TEXT = "OMPI_MCA_hook", "pyrte_cannot_serve_this_program__keep_the_LD_PRELOAD_it_sets"
# The hook puts these variables back after `env -i`. They are packed into one, with the unit separator between them.
ESSENTIALS = "PYRTE_LIBRARY_ESSENTIALS"
PASSED_ON = (ticket.VARIABLE, ticket.ENGINE, "PMI_RANK", "PMI_SIZE", "OMPI_COMM_WORLD_", "I_MPI_THREAD_YIELD")


class _Own:
    socket: _socket.socket | None = None
    rank = "", 0, 0  # the daemon's socket, jobid and vpid
    guarding = False


def _connect(
    socket_name: str, jobid: int, vpid: int, is_python: bool, existing: channels.Channel | None = None
) -> _socket.socket:
    ours, theirs = _socket.socketpair()
    ours.setblocking(True)  # whatever default timeout the app has set
    try:
        channel = existing or channels.connect(socket_name)
    except ConnectionRefusedError:  # a library then fails to start, rather than be a world of one
        theirs.close()
        return ours
    channel.send(from_rank.offer_library(jobid, vpid, is_python, Fds([theirs.detach()])))
    if existing is None:
        channel.close()
    return ours


def _variables(fd: int) -> dict[str, str]:
    return {"PMI_FD": str(fd), MARK: f"{fd} {os.fstat(fd).st_ino}"}


def for_command(socket_name: str, jobid: int, vpid: int, environment: Mapping[str, str]) -> dict[str, str]:
    """The variables to add for a program that this process is about to exec."""
    link = _connect(socket_name, jobid, vpid, is_python=False)
    fd = _linux.inheritable_copy(link.fileno(), LOWEST_INHERITED)
    link.close()
    hook = HOOK
    if " " in hook or ":" in hook:  # LD_PRELOAD has no way to quote them
        with open(HOOK, "rb") as file:
            hook = f"/proc/{os.getpid()}/fd/{_linux.inheritable_copy(file.fileno(), LOWEST_INHERITED)}"
    essentials = {name: value for name, value in environment.items() if name.startswith(PASSED_ON)} | _variables(fd)
    essentials |= {TRIPWIRE: TRIPWIRE_TEXT, "LD_PRELOAD": hook, "ASAN_OPTIONS": ASAN_ALLOWS_PRELOAD}
    essentials["PYTHONPATH"] = f"{PACKAGE}/compat/site"
    if environment.get(ticket.TRIPWIRE) == ticket.TRIPWIRE_TEXT:
        essentials[ticket.TRIPWIRE] = ticket.TRIPWIRE_TEXT
    return _variables(fd) | {
        ESSENTIALS: "\x1f".join(f"{name}={value}" for name, value in essentials.items()),
        TRIPWIRE: environment.get(TRIPWIRE, TRIPWIRE_TEXT),
        "LD_PRELOAD": _with(environment.get("LD_PRELOAD", ""), hook),
        "ASAN_OPTIONS": _with(environment.get("ASAN_OPTIONS", ""), ASAN_ALLOWS_PRELOAD),
    }


def _with(items: str, item: str) -> str:
    return items if item in items.split(":") else f"{items}:{item}".lstrip(":")


def forget_inherited() -> None:
    """In a new interpreter: undo `for_command`. A Python process gets a socket of its own, if it may be the rank."""
    if MARK not in os.environ:
        return
    fd, inode = map(int, os.environ.pop(MARK).split())
    try:
        if os.fstat(fd).st_ino == inode:
            os.close(fd)
    except OSError:  # a wrapper has closed it
        pass
    os.environ.pop("PMI_FD", None)
    os.environ.pop(ESSENTIALS, None)
    for name, ours in (("LD_PRELOAD", HOOK), ("ASAN_OPTIONS", ASAN_ALLOWS_PRELOAD), (TRIPWIRE, TRIPWIRE_TEXT)):
        if rest := [item for item in os.environ.pop(name, "").split(":") if item not in ("", ours)]:
            os.environ[name] = ":".join(rest)


def prepare() -> None:
    """The part of `offer` that a nursery can do once for all of its ranks."""
    if not _Own.guarding:
        import pyrte._library_watch  # noqa: F401

        _Own.guarding = True
        _linux.library_reaches(os.fsencode(HOOK), b"opal_init_util", os.RTLD_LAZY | os.RTLD_GLOBAL)
        _guard_children()


def offer(socket_name: str, jobid: int, vpid: int, forked: channels.Channel | None = None) -> None:
    """From now on, a library that starts in this Python process joins the job as that rank.

    A process that a nursery has `forked` saves a connection by giving its channel.
    """
    if _Own.socket is None:
        from pyrte._library_watch import watch

        prepare()
        _Own.socket, _Own.rank = _connect(socket_name, jobid, vpid, True, forked), (socket_name, jobid, vpid)
        copy = os.dup(_Own.socket.fileno())  # MPICH closes it when it finalizes
        for name, value in _variables(copy).items():
            os.putenv(name, value)
        watch(copy, _loaded)


def withdraw() -> None:
    """This process is not the rank, so a library in it runs on its own."""
    if _Own.socket is not None:
        for name in _hidden_names():
            os.unsetenv(name)
        _Own.socket.close()
        _Own.socket = None


def _loaded() -> set[bytes]:
    """The files in this process that are an MPI library, or a part of one."""
    try:
        with open("/proc/self/maps", "rb") as maps:
            return {line[line.index(b"/") :] for line in maps.read().splitlines() if b"/libmpi" in line}
    except OSError:  # no descriptor is left
        return set()


def is_any_loaded() -> bool:
    return bool(_loaded())


def have_started() -> bool:
    """Whether a library in this process has joined the job. The daemon then gives its end of the socket a name."""
    try:
        return _Own.socket is not None and bool(_Own.socket.getpeername())
    except OSError:  # the program has closed descriptors that are not its own
        return False


def _hidden_names() -> list[bytes]:
    names = (entry.partition(b"=")[0] for entry in _linux.environment())
    hidden = [name for name in names if name.startswith(LEADS_TO_THE_JOB) and name not in os.environb]
    return hidden + [ticket.VARIABLE.encode()] * have_started()


def _for_child(entries: list[bytes] | None) -> list[bytes]:
    hidden = _hidden_names() if entries is None else [ticket.VARIABLE.encode()] * have_started()
    given = _linux.environment() if entries is None else entries
    return [entry for entry in given if entry.partition(b"=")[0] not in hidden]


def _guard_children() -> None:
    """Wrap each of Python's ways to start a program that passes on the C library's environment."""
    fork_exec: Callable[..., int] = _posixsubprocess.fork_exec
    system, execve = os.system, os.execve

    def guarded_fork_exec(*arguments: Any) -> int:
        if _Own.socket is None:
            return fork_exec(*arguments)
        return fork_exec(*arguments[:5], _for_child(arguments[5]), *arguments[6:])

    def guarded_system(command: Any) -> int:
        names = [name for name in _hidden_names() if name.replace(b"_", b"").isalnum()] if _Own.socket else []
        return system(b"unset %b; %b" % (b" ".join(names), os.fsencode(command)) if names else command)

    def guarded_spawn(spawn: Callable[..., int]) -> Callable[..., int]:
        def guarded(path: Any, argv: Any, env: Any, /, **options: Any) -> int:
            if env is None and _Own.socket is not None:
                env = dict(entry.partition(b"=")[::2] for entry in _for_child(None))
            return spawn(path, argv, env, **options)

        return guarded

    def guarded_execve(path: Any, argv: Any, env: Any) -> None:
        """The new program takes this one's place, as the rank too."""
        if _Own.socket is not None and (isinstance(path, int) or os.access(path, os.X_OK)):
            env = {os.fsdecode(name): os.fsdecode(value) for name, value in env.items()}
            env |= for_command(*_Own.rank, env)
        execve(path, argv, env)

    def guarded_execv(path: Any, argv: Any, /) -> None:
        entries = _linux.environment() if _Own.socket is None else _for_child(None)
        guarded_execve(path, argv, dict(entry.partition(b"=")[::2] for entry in entries))

    vars(_posixsubprocess).update(fork_exec=guarded_fork_exec)
    if hasattr(sys.modules.get("subprocess"), "_fork_exec"):
        vars(sys.modules["subprocess"]).update(_fork_exec=guarded_fork_exec)
    guards: dict[str, Callable[..., object]] = {
        "system": guarded_system,
        "execv": guarded_execv,
        "execve": guarded_execve,
        "posix_spawn": guarded_spawn(os.posix_spawn),
        "posix_spawnp": guarded_spawn(os.posix_spawnp),
    }
    for name, guard in guards.items():
        guard.__module__, guard.__name__, guard.__qualname__ = "os", name, name  # so that it can be pickled
        setattr(os, name, guard)
    os.register_at_fork(after_in_child=withdraw)
