"""`python -m pyrte -n 4 app`: the launcher is the root daemon."""

from __future__ import annotations

import os
import sys

from pyrte import slurm
from pyrte.daemon.setup import LAUNCHED, Setup
from pyrte.errors import PyrteError
from pyrte.hardware.hwloc import find_program
from pyrte.launch.node import run_daemon
from pyrte.names import new_token
from pyrte.placement import hosts
from pyrte.wire import channel as channels
lazy from pyrte.daemon.encryption import require_encryption
lazy from pyrte.launch import remote, signal_relay
lazy from pyrte.placement import access
lazy from pyrte.slurm import job, origin

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pyrte.hardware.hwloc import Query
    from pyrte.options import Options, Program
    from pyrte.placement.plan import Request


def make_request(options: Options, programs: list[Program]) -> Request:
    return hosts.make_request(options, programs, slurm.allocation(), slurm.in_claimed_step())


def launch(options: Options, programs: list[Program], query: Query) -> int:
    request, allocated = make_request(options, programs), bool(slurm.allocation())
    names = [os.uname().nodename]
    setup = Setup(LAUNCHED, options, f"{os.geteuid()}-{new_token()}", names)
    elsewhere = []
    for host in request.hosts:
        if not hosts.is_here(host) or (allocated and _needs_a_step(host.name, len(request.hosts))):
            setup.host_daemons.append(len(names))
            names.append(host.name)
            elsewhere.append(host)
        elif 0 in setup.host_daemons:
            raise PyrteError(f'{host.source}: "{host.name}" is this machine, which was already named "{names[0]}"')
        else:
            setup.host_daemons.append(0)
            names[0] = host.name
    setup.request, setup.programs, setup.topology_query = request, [program.to_wire() for program in programs], query
    options.settle_encryption(request.scheduler is not None, len(request.hosts))
    if options.encrypts_own_links:  # each daemon asks too, but by then the others have been started
        require_encryption(options)
    hosts.claim_allocation()
    if elsewhere:
        access.prepare(options, request, names)
        remote.prepare(setup, elsewhere, allocated)
    elif allocated:
        if origin.in_batch_script():
            setup.relay_signals = signal_relay.start
    if (step := slurm.step_id()) is not None:
        os.environ[slurm.CLAIMED] = step
    return run_daemon(setup, channels.listen(setup.socket_name))


def _needs_a_step(node: str, host_count: int) -> bool:
    """Whether ranks on this node must be started through srun, to get what the job has here."""
    missing = job.missing_here(node)
    if missing is None:
        return False
    # A step would start outside the container, where this interpreter is not.
    contained = any(name in os.environ for name in ("APPTAINER_CONTAINER", "SINGULARITY_CONTAINER"))
    if find_program("srun") is not None and not (contained and host_count == 1):
        return True
    if origin.inside_job():
        sys.stderr.write(
            f"pyrte: the ranks get this task's {missing}, not all that the job has on {node}, since srun cannot start "
            "them from here. To use all, run pyrte in a batch script or as `srun python -m pyrte`.\n"
        )
    return False
