"""From the command line to a launcher."""

from __future__ import annotations

import gc
import os
import sys

from pyrte.cli.arguments import Invocation, help_text
from pyrte.compat import launchers
from pyrte.errors import PyrteError
from pyrte.hardware import hwloc
from pyrte.limits import explain
from pyrte.placement.policy import Policy
from pyrte.ticket import OPEN, VARIABLE, Ticket, remove_tripwire
from pyrte.version import VERSION
lazy from pyrte import slurm
lazy from pyrte.cli import dry_run, info, jobs
lazy from pyrte.cli.write_placement import write
lazy from pyrte.daemon.output_patterns import is_per_rank
lazy from pyrte.launch.launcher import launch
lazy from pyrte.launch.step import run_task

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

    from pyrte.options import Options


def main() -> NoReturn:
    # Imports leave little garbage, so collecting during them only slows the start. The daemon turns the collector on
    # again when it runs, and a nursery before its first fork.
    gc.disable()
    for fd in range(3):  # with a standard stream closed, the next file would take its place
        if not os.path.exists(f"/proc/self/fd/{fd}"):
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)
    try:
        status = _dispatch(Invocation(sys.argv[1:]))
    except PyrteError as error:
        sys.stderr.write(f"pyrte: {error}\n")
        status = 2
    except OSError as error:
        sys.stderr.write(f"pyrte: cannot start the job: {explain(error)}\n")
        status = 1
    except KeyboardInterrupt:
        status = 130
    for stream in (sys.stdout, sys.stderr):
        if stream is not None:
            stream.flush()
    os._exit(status)  # tearing the interpreter down would be a tenth of a short job's time


def _dispatch(invocation: Invocation) -> int:
    options, programs = invocation.options, invocation.programs
    if invocation.action is not None:
        print(_act(*invocation.action, invocation), end="")
        return 0
    if options.output_dir is not None and not options.dry_run:
        try:
            os.makedirs(options.output_dir, exist_ok=True)
        except OSError as error:
            raise PyrteError(f"--output-dir: cannot create {options.output_dir}: {error.strerror}") from None
    if options.dry_run:
        print(dry_run.describe(options, programs), end="")
        return 0
    _refuse_many_jobs()
    # A step of one task that asks for ranks or hosts is an interactive shell, or a launcher under srun.
    asks = any(program.count or program.host for program in programs)
    asks |= any((options.host, options.hostfile, options.rankfile, options.per_host))
    if os.environ.get("SLURM_STEP_NUM_TASKS", "") not in ("", "1" if asks else ""):
        if slurm.in_unclaimed_step():
            step = slurm.Step()
            _check_for_srun(options, step.size, step.node_count)
            return run_task(options, programs)
    launchers.forget_launcher()
    query = hwloc.Query()  # it works while the rest is imported
    return launch(options, programs, query)


def _check_for_srun(options: Options, size: int, node_count: int) -> None:
    if options.cores or options.skip_this_host:
        option = "--cpu-set" if options.cores else "--nolocal"
        raise PyrteError(f"{option} has no effect under srun, which has placed the tasks already")
    for pattern in filter(None, (options.stdout_pattern, options.stderr_pattern)):
        if node_count > 1 and not is_per_rank(pattern):
            raise PyrteError(f"under srun the nodes cannot share {pattern}: put %r in its name, or use srun's --output")
    Policy(options).check_size(size)


def _refuse_many_jobs() -> None:
    """A launcher that another one has started several times would run the whole job as many times."""
    launchers.refuse_other_launcher()
    ticket = Ticket.inherited()
    if ticket is not None and ticket.state == OPEN and ticket.size > 1:
        raise PyrteError(
            f"this launcher was started as one of {ticket.size} ranks of another pyrte job, and each would run the "
            f"whole job. Give the app itself to the outer launcher; or if you do mean that, unset {VARIABLE}"
        )
    os.environ.pop(VARIABLE, None)
    remove_tripwire()


def _act(action: str, value: str, invocation: Invocation) -> str:
    if action == "help":
        return help_text() + "\n"
    if action == "version":
        return f"pyrte {VERSION}\n"
    if action == "info":
        return info.describe(invocation.options)
    if action == "write-placement":
        return write(value)
    return jobs.listing() if action == "ps" else jobs.stacks(value)
