"""`srun python -m pyrte app`: each task forks its rank, and stays to report how that ends."""

from __future__ import annotations

import os
import sys

from pyrte import slurm
from pyrte.daemon.setup import STEP, Setup
from pyrte.errors import PyrteError
from pyrte.launch.node import run_daemon, run_nursery
from pyrte.placement.policy import Policy
from pyrte.rank import joining
from pyrte.wire import channel as channels
from pyrte.wire import with_nursery
from pyrte.wire.step_socket import StepSocket, name_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    import _socket

    from pyrte.daemon.nursery import Outcome
    from pyrte.options import Options, Program


def setup_for(step: slurm.Step, options: Options, pmi_fd: int | None, listener: _socket.socket) -> Setup:
    setup = Setup(STEP, options, name_of(listener), *step.nodes())
    setup.tasks, setup.size, setup.pmi_fd = step.local_ranks, step.size, pmi_fd
    setup.salt = step.id
    options.settle_encryption(True, step.node_count)
    return setup


def run_task(options: Options, programs: list[Program]) -> int:
    step = slurm.Step()
    _check(step, options, programs)
    os.environ[slurm.CLAIMED] = step.id
    pmi_fd = joining.take_part_in_pmi(step, options)
    door, daemon = StepSocket(step.socket_name), 0

    def attempt() -> Outcome:
        nonlocal daemon
        if step.starts_daemon and not daemon and (listener := door.listen()):
            daemon = _fork_daemon(setup_for(step, options, pmi_fd, listener), listener)
        try:
            channel = None if (name := door.find()) is None else channels.connect(name)
        except ConnectionRefusedError:
            channel = None
        if channel is None:
            return "died" if daemon else "retry"
        channel.send(with_nursery.offer_task(step.rank, joining.own_cpus()))
        nursery = run_nursery(channel, options, programs[0], programs[0].kind != "command")
        channel.close()
        return "died" if nursery.outcome is None else nursery.outcome

    outcome: Outcome = joining.keep_trying(step, options, attempt)
    status = os.waitstatus_to_exitcode(os.waitpid(daemon, 0)[1]) if daemon else 1
    if outcome == "claimed":
        raise PyrteError(f"another process already is rank {step.rank} of this step")
    # With several nodes, another daemon notices and reports.
    if status < 0 and step.node_count == 1:
        print(f"pyrte: the daemon on {os.uname().nodename} has died", file=sys.stderr)
    return max(status, 1) if outcome == "died" else int(outcome)


def _check(step: slurm.Step, options: Options, programs: list[Program]) -> None:
    if len(programs) > 1:
        raise PyrteError(
            "under srun, give several programs to srun itself: srun -n 1 python -m pyrte a : -n 3 python -m pyrte b"
        )
    if (programs[0].count or step.size) != step.size:
        raise PyrteError(f"-n {programs[0].count} contradicts srun, which started {step.size} tasks: leave -n out")
    for name in ("host", "hostfile", "rankfile"):
        if getattr(options, name):
            raise PyrteError(f"--{name} has no effect under srun, which has placed the tasks already")
    Policy(options)


def _fork_daemon(setup: Setup, listener: _socket.socket) -> int:
    pid = os.fork()
    if pid == 0:
        null = os.open(os.devnull, os.O_RDONLY)
        os.dup2(null, 0)
        os.close(null)
        os._exit(run_daemon(setup, listener))
    listener.close()
    if setup.pmi_fd is not None:
        os.close(setup.pmi_fd)
    return pid
