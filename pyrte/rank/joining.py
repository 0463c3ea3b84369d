"""How a process finds its job: by a ticket from a daemon, by its Slurm step, or not at all."""

from __future__ import annotations

import faulthandler
import os
import sys
import time

from pyrte import slurm
from pyrte._cpuset import CpuSet
from pyrte.compat import launchers, libraries
from pyrte.errors import PyrteError
from pyrte.ticket import RESERVED, TAKEN, Ticket, remove_tripwire
from pyrte.version import PACKAGE, VERSION
from pyrte.wire import channel as channels
from pyrte.wire import from_rank, to_rank
from pyrte.wire.protocol import Handlers
lazy from pyrte.wire import pmi2
lazy from pyrte.wire.step_socket import StepSocket

TYPE_CHECKING = False
if TYPE_CHECKING:
    import _socket
    from collections.abc import Callable
    from typing import Literal, NoReturn

    from pyrte.options import Options
    from pyrte.wire.channel import Channel
    from pyrte.wire.protocol import T
    from pyrte.wire.records import Greeting, LocalOrders, ToRank, Welcome

    Retry = Literal["retry"]

PACKAGE_PARENT = os.path.dirname(PACKAGE)
DAEMON_CODE = "import sys; sys.path[0] = sys.argv[1]; from pyrte.launch.daemon import main; main()"


class Admission:
    """A daemon's answer to a rank."""

    def __init__(self, socket_name: str, channel: Channel, welcome: Welcome, fds: list[int], vpid: int) -> None:
        self.socket_name = socket_name
        self.channel = channel
        self.welcome = welcome
        self.fds = fds
        self.vpid = vpid
        self.has_nursery = True  # whether a parent watches this process for the daemon
        self.daemon_pid = 0  # if this process started the daemon


class Forked:
    """A process that a nursery has forked, and in which pyrte calls the app. It need not ever import MPI."""

    current: Forked | None = None

    def __init__(self, ticket: Ticket) -> None:
        self.pid = os.getpid()
        self.exit_status = 0
        self.channel = _connect(ticket.socket)  # for stacks and failures, and later for the rank
        self.channel.send(from_rank.forked(ticket.jobid, ticket.vpid))
        faulthandler.enable(self.channel.socket.fileno())
        Forked.current = self

    @classmethod
    def this_process(cls) -> Forked | None:
        return cls.current if cls.current is not None and cls.current.pid == os.getpid() else None


def own_cpus() -> int:
    return CpuSet(os.sched_getaffinity(0)).mask


def _connect(socket_name: str) -> Channel:
    channel = channels.connect(socket_name)
    faulthandler.register(channels.STACK_SIGNAL, channel.socket.fileno())
    return channel


def ask_to_join(socket_name: str, jobid: int, vpid: int) -> Admission | int | Retry:
    """Returns the pid of the other process if one already is this rank, and "retry" if no daemon can take it now."""
    forked = Forked.this_process()
    try:
        channel = _connect(socket_name) if forked is None else forked.channel
    except ConnectionRefusedError:
        return "retry"
    channel.send(from_rank.join(jobid, vpid, os.getpid(), own_cpus()))
    outcomes: list[Admission | int | Retry | SystemExit] = []
    answers: Handlers[ToRank] = Handlers()
    answers.on(to_rank.welcome)(
        lambda details, fds: outcomes.append(Admission(socket_name, channel, details, fds, vpid))
    )
    answers.on(to_rank.already_claimed)(lambda pid: outcomes.append(pid))
    answers.on(to_rank.try_again)(lambda: outcomes.append("retry"))
    answers.on(channels.closed)(lambda: outcomes.append("retry"))
    answers.on(to_rank.job_over)(lambda status: outcomes.append(SystemExit(status)))
    answers.dispatch(next(channel.receive(wait=True)))
    (outcome,) = outcomes
    if forked is None and not isinstance(outcome, Admission):
        faulthandler.unregister(channels.STACK_SIGNAL)
        channel.close()
    if isinstance(outcome, SystemExit):  # the job failed before it began, and the daemon has said why
        raise outcome
    return outcome


def tell_daemon(socket_name: str, greeting: Greeting) -> bool:
    """For a process that is not the rank. Returns whether the daemon has heard it."""
    try:
        channel = channels.connect(socket_name)
    except ConnectionRefusedError:
        return False
    channel.send(greeting)
    next(channel.receive(wait=True))  # the daemon closes the connection when it has acted
    channel.close()
    return True


def stop_job(ticket: Ticket | None, what: str) -> NoReturn:
    """An exception would not do: programs take any that `import MPI` raises to mean "run serially"."""
    if ticket is None or not tell_daemon(ticket.socket, from_rank.abort_for(ticket.jobid, ticket.vpid, 1, what)):
        who = "this process" if ticket is None else f"rank {ticket.vpid} on {os.uname().nodename}"
        os.write(2, os.fsencode(f"pyrte: {who} {what}\n"))
    os._exit(1)


def find_job(options: Options) -> Admission | None:
    """None for a world of one."""
    remove_tripwire()
    try:
        launchers.refuse_other_launcher()
    except PyrteError as error:
        stop_job(None, f"cannot start MPI: {error}")
    ticket = Ticket.inherited()
    admission = None if ticket is None else _by_ticket(ticket)
    admission = admission or (by_step(options) if slurm.in_unclaimed_step() else None)
    if admission is None:
        libraries.withdraw()
    else:
        libraries.offer(admission.socket_name, admission.welcome["map"][0], admission.vpid)
    return admission


def _by_ticket(ticket: Ticket) -> Admission | None:
    if not ticket.is_for_this_process:
        if ticket.state == RESERVED and ticket.size > 1:
            tell_daemon(ticket.socket, from_rank.child_imported_mpi(ticket.jobid, ticket.vpid))
        return None
    if ticket.state == TAKEN:
        why = "called exec after it had imported MPI, and cannot join the job twice: import MPI after the exec"
    elif ticket.version != VERSION:
        why = f"has pyrte {VERSION} in {sys.executable}, but the job was started by pyrte {ticket.version}"
    elif isinstance(answer := ask_to_join(ticket.socket, ticket.jobid, ticket.vpid), Admission):
        ticket.export(TAKEN)
        return answer
    elif answer == "retry":
        if slurm.in_unclaimed_step():  # the ticket came along with srun's environment
            return None
        why = "cannot reach its daemon: the job is over, or a wrapper has left the node or its network namespace"
    elif _descends_from(answer):  # the rank started this process with a copy of its environment from before it joined
        return None
    else:
        why = (
            f"imported MPI in two processes, {answer} and then {os.getpid()}, and only the first can be the rank. "
            "Start one MPI program per job, and import MPI before starting a child that does"
        )
    if ticket.size > 1:
        stop_job(ticket, why)
    return None


def _descends_from(ancestor: int) -> bool:
    pid = os.getppid()
    try:
        while pid and pid != ancestor:
            with open(f"/proc/{pid}/stat", "rb") as file:
                pid = int(file.read().rpartition(b")")[2].split()[1])
    except OSError:
        return False
    return pid != 0


def keep_trying(step: slurm.Step, options: Options, attempt: Callable[[], T | Retry]) -> T:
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
    launchers.forget_launcher()
    if step.pmi_fd is None or step.node_count == 1:
        return None
    if step.starts_daemon:
        return step.pmi_fd
    try:
        client = pmi2.Client(step.pmi_fd, step.id, step.rank, options.join_timeout * pmi2.SHARE_OF_JOIN_TIMEOUT)
        client.fence()
        client.close()
    except TimeoutError:  # the daemons find out who is missing
        pass
    return None


def by_step(options: Options) -> Admission | None:
    """Join as `srun python app.py`."""
    step = slurm.Step()
    door = StepSocket(step.socket_name)
    os.environ[slurm.CLAIMED] = step.id
    pmi_fd = take_part_in_pmi(step, options)
    daemon_pid = 0

    def attempt() -> Admission | int | Retry:
        nonlocal daemon_pid
        if daemon_pid and os.waitpid(daemon_pid, os.WNOHANG)[0]:
            raise PyrteError(f"the daemon on {os.uname().nodename} has died")
        if step.starts_daemon and not daemon_pid and (listener := door.listen()):
            daemon_pid = start_daemon(listener, pmi_fd, None)
        return "retry" if (name := door.find()) is None else ask_to_join(name, 0, step.rank)

    admission = keep_trying(step, options, attempt)
    if not isinstance(admission, Admission):
        return None
    admission.has_nursery, admission.daemon_pid = False, daemon_pid
    return admission


def with_own_daemon(jobid: int) -> Admission:
    """For a world of one that spawns, or meets another job."""
    socket_name = f"{os.geteuid()}-{os.urandom(16).hex()}"
    daemon_pid = start_daemon(channels.listen(socket_name), None, (jobid, socket_name))
    admission = ask_to_join(socket_name, 0, 0)
    if not isinstance(admission, Admission):
        raise PyrteError("pyrte's daemon did not start")
    admission.has_nursery, admission.daemon_pid = False, daemon_pid
    return admission


def start_daemon(listener: _socket.socket, pmi_fd: int | None, alone: tuple[int, str] | None) -> int:
    """In a new interpreter: this one may be large by now, and have threads."""
    fds = [listener.detach()] + ([] if pmi_fd is None else [pmi_fd])
    for fd in fds:
        os.set_inheritable(fd, True)
    try:
        orders: LocalOrders = {"listener": fds[0], "command": sys.orig_argv, "pmi_fd": pmi_fd, "alone": alone}
        return os.posix_spawn(
            sys.executable,
            [sys.executable, "-c", DAEMON_CODE, PACKAGE_PARENT, channels.encode(orders).hex()],
            os.environ,
            file_actions=[(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)],
        )
    finally:
        for fd in fds:
            os.close(fd)
