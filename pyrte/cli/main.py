"""From the command line to a launcher."""

from __future__ import annotations

import os
import sys

from pyrte.cli.arguments import Invocation, help_text
from pyrte.errors import PyrteError
from pyrte.hardware import hwloc
from pyrte.version import VERSION

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn


def main() -> NoReturn:
    for fd in range(3):  # with a standard stream closed, the next file would take its place
        if not os.path.exists(f"/proc/self/fd/{fd}"):
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)
    try:
        status = _dispatch(Invocation(sys.argv[1:]))
    except PyrteError as error:
        sys.stderr.write(f"pyrte: {error}\n")
        status = 2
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
        from pyrte.cli.dry_run import describe

        print(describe(options, programs), end="")
        return 0
    # A step of one task that asks for ranks or hosts is an interactive shell, or a launcher under srun.
    asks = any(program.count or program.host for program in programs) or options.hostfile or options.rankfile
    if os.environ.get("SLURM_STEP_NUM_TASKS", "") not in ("", "1" if asks else ""):
        from pyrte import slurm
        from pyrte.launch.step import run_task

        if slurm.in_unclaimed_step():
            return run_task(options, programs)
    query = hwloc.Query()  # it works while the rest is imported
    from pyrte.launch.launcher import launch

    return launch(options, programs, query)


def _act(action: str, value: str, invocation: Invocation) -> str:
    if action == "help":
        return help_text() + "\n"
    if action == "version":
        return f"pyrte {VERSION}\n"
    if action == "info":
        from pyrte.cli.info import describe

        return describe(invocation.options)
    if action == "write-placement":
        from pyrte.cli.write_placement import write

        return write(value)
    from pyrte.cli import jobs

    return jobs.listing() if action == "ps" else jobs.stacks(value)
