"""How a process finds its job: by a ticket from a daemon, by its Slurm step, or not at all."""

from __future__ import annotations

import faulthandler
import os
import sys
import time

from pyrte import slurm
from pyrte._cpuset import CpuSet
from pyrte.errors import PyrteError
from pyrte.version import PACKAGE
from pyrte.wire import channel as channels

TYPE_CHECKING = False
if TYPE_CHECKING:
    import socket
    from collections.abc import Callable
    from typing import Any

    from pyrte.options import Options
    from pyrte.wire.channel import Channel

TICKET = "PYRTE_TICKET"  # "socket jobid vpid", for a program that a daemon starts with exec
PACKAGE_PARENT = os.path.dirname(PACKAGE)
DAEMON_CODE = "import sys; sys.path[0] = sys.argv[1]; from pyrte.launch.daemon import main; main()"


class Admission:
    """A daemon's answer to a rank."""

    def __init__(self, channel: Channel, welcome: dict[str, Any], fds: list[int], vpid: int) -> None:
        self.channel = channel
        self.welcome = welcome
        self.fds = fds
        self.vpid = vpid
        self.nursed = True  # whether a parent watches this process for the daemon
        self.daemon_pid = 0  # if this process started the daemon


def hello(kind: str, jobid: int, vpid: int) -> tuple[Any, ...]:
    return kind, jobid, vpid, os.getpid(), CpuSet(os.sched_getaffinity(0)).mask


def knock(socket_name: str, jobid: int, vpid: int) -> Admission | str:
    """Returns the reason if the daemon turns this process away."""
    try:
        channel = channels.connect(socket_name)
    except ConnectionRefusedError:
        return "retry"
    faulthandler.register(channels.STACK_SIGNAL, channel.socket.fileno())
    channel.send(hello("join", jobid, vpid))
    (kind, *fields), fds = next(channel.receive(wait=True))
    if kind == "welcome":
        return Admission(channel, fields[0], fds, vpid)
    faulthandler.unregister(channels.STACK_SIGNAL)
    channel.close()
    if kind == "quit":  # the job failed before it began, and the daemon has said why
        raise SystemExit(fields[0])
    return str(fields[0]) if kind == "refused" else "retry"


def by_ticket(ticket: str) -> Admission | None:
    socket_name, jobid, vpid = ticket.split()
    admission = knock(socket_name, int(jobid), int(vpid))
    return admission if isinstance(admission, Admission) else None


def keep_trying(step: slurm.Step, options: Options, attempt: Callable[[], Any]) -> Any:
    """Repeat an attempt while it says "retry": the node's daemon may not be there yet."""
    deadline, pause = time.monotonic() + options.join_timeout, 0.001
    while (outcome := attempt()) == "retry":
        if time.monotonic() > deadline:
            raise PyrteError(
                f"rank {step.rank} on {os.uname().nodename} found no daemon within {options.join_timeout:g} s "
                f"(--join-timeout). Rank {step.local_ranks[0]} starts it: every task must run pyrte, "
                "and a node's tasks must share a network namespace."
            )
        time.sleep(pause)
        pause = min(2 * pause, 0.05)
    return outcome


def take_part_in_pmi(step: slurm.Step, options: Options) -> int | None:
    """Slurm's fence needs every task. Returns PMI's descriptor if it is for the daemon that this task starts."""
    for name in [name for name in os.environ if name.startswith(("PMI_", "PMIX_"))]:
        del os.environ[name]  # an MPI program that the rank starts must not join the step
    if step.pmi_fd is None or step.node_count == 1:
        return None
    if step.starts_daemon:
        return step.pmi_fd
    from pyrte.wire import pmi2

    try:
        client = pmi2.Client(step.pmi_fd, step.id, step.rank, options.join_timeout * pmi2.SHARE_OF_JOIN_TIMEOUT)
        client.fence()
        client.close()
    except TimeoutError:  # the daemons find out who is missing
        pass
    return None


def listen_for_tasks(step: slurm.Step) -> socket.socket | None:
    try:
        return channels.listen(step.socket_name)
    except OSError:  # another process is this rank, or the step's previous program is still ending
        return None


def by_step(options: Options) -> Admission | None:
    """Join as `srun python app.py`."""
    step = slurm.Step()
    os.environ[slurm.CLAIMED] = step.id
    pmi_fd = take_part_in_pmi(step, options)
    daemon_pid = 0

    def attempt() -> Admission | str:
        nonlocal daemon_pid
        if daemon_pid and os.waitpid(daemon_pid, os.WNOHANG)[0]:
            raise PyrteError(f"the daemon on {os.uname().nodename} has died")
        if step.starts_daemon and not daemon_pid and (listener := listen_for_tasks(step)):
            daemon_pid = start_daemon(listener, {"pmi_fd": pmi_fd}, [] if pmi_fd is None else [pmi_fd])
        return knock(step.socket_name, 0, step.rank)

    admission = keep_trying(step, options, attempt)
    if not isinstance(admission, Admission):
        return None
    admission.nursed, admission.daemon_pid = False, daemon_pid
    return admission


def with_own_daemon(jobid: int) -> Admission:
    """For a world of one that spawns, or meets another job."""
    socket_name = f"{os.geteuid()}-{os.urandom(16).hex()}"
    daemon_pid = start_daemon(channels.listen(socket_name), {"jobid": jobid, "socket": socket_name}, [])
    admission = knock(socket_name, 0, 0)
    if not isinstance(admission, Admission):
        raise PyrteError("pyrte's daemon did not start")
    admission.nursed, admission.daemon_pid = False, daemon_pid
    return admission


def start_daemon(listener: socket.socket, orders: dict[str, Any], fds: list[int]) -> int:
    """In a new interpreter: this one may be large by now, and have threads."""
    fds = [listener.detach(), *fds]
    for fd in fds:
        os.set_inheritable(fd, True)
    try:
        orders = {**orders, "listener": fds[0], "command": sys.orig_argv}
        return os.posix_spawn(
            sys.executable,
            [sys.executable, "-c", DAEMON_CODE, PACKAGE_PARENT, channels.encode(orders).hex()],
            os.environ,
            file_actions=[(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)],
        )
    finally:
        for fd in fds:
            os.close(fd)
