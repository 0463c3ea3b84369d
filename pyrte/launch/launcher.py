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
from pyrte.placement.plan import Host, Request
from pyrte.placement.policy import Policy
from pyrte.wire import channel as channels

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pyrte.hardware.hwloc import Query
    from pyrte.options import Options, Program


def is_this_host(name: str) -> bool:
    own = os.uname().nodename.lower()
    return name.lower() in (
        "localhost",
        "127.0.0.1",
        "::1",
        own,
        own.partition(".")[0],
        os.environ.get("SLURMD_NODENAME", own).lower(),
    )


def make_request(options: Options, programs: list[Program]) -> Request:
    """Read everything that the user gave about hosts, so that a mistake shows before anything starts."""
    allocated = [Host(name, slots, "the Slurm allocation") for name, slots in slurm.allocation()]
    policy, counts = Policy(options), [program.count for program in programs]
    if options.placement is not None:
        from pyrte.placement import sitefile

        sitefile.read(options.placement)
    if not (options.host or options.hostfile or options.rankfile or any(program.host for program in programs)):
        return Request(allocated or [Host(os.uname().nodename, None, "this machine")], policy, counts)
    from pyrte.placement import hostfile

    hosts = hostfile.read_hostfile(options.hostfile) if options.hostfile else []
    if allocated:
        hosts = _among(hosts, allocated) or allocated
    own = [hostfile.parse_hosts(text) if (text := program.host or options.host) else None for program in programs]
    named = {host.name.lower(): host for chosen in own for host in chosen or ()}
    if hosts and named:  # --host picks among them, and a bare name keeps its slots
        picked = _among(list(named.values()), hosts, keep_slots=True)
        hosts = picked if all(own) else hosts
        narrowing = True
    else:
        hosts, narrowing = hosts or list(named.values()), False
    pins = hostfile.read_rankfile(options.rankfile, hosts) if options.rankfile else None
    index_of = {host.name.lower(): index for index, host in enumerate(hosts)}
    subsets = [
        chosen
        and {index_of[host.name.lower()]: None if narrowing and host.slots == 1 else host.slots for host in chosen}
        for chosen in own
    ]
    return Request(hosts, policy, counts, [subset or None for subset in subsets], pins)


def _among(hosts: list[Host], known: list[Host], keep_slots: bool = False) -> list[Host]:
    by_name = {host.name.lower(): host for host in known}
    for host in hosts:
        if (match := by_name.get(host.name.lower())) is None:
            from pyrte.placement.hostlist import compress

            raise PyrteError(
                f'{host.source}: unknown host "{host.name}": the job has {compress(h.name for h in known)}'
            )
        host.name = match.name
        if keep_slots or host.slots is None:
            host.slots, host.limit = match.slots, host.limit or match.limit
    return hosts


def launch(options: Options, programs: list[Program], query: Query) -> int:
    request, allocated = make_request(options, programs), bool(slurm.allocation())
    names = [os.uname().nodename]
    setup = Setup(LAUNCHED, options, f"{os.geteuid()}-{new_token()}", names)
    elsewhere = []
    for host in request.hosts:
        if not is_this_host(host.name) or (allocated and _needs_a_step(host.name, len(request.hosts))):
            setup.host_daemons.append(len(names))
            names.append(host.name)
            elsewhere.append(host)
        elif 0 in setup.host_daemons:
            raise PyrteError(f'{host.source}: "{host.name}" is this machine, which was already named "{names[0]}"')
        else:
            setup.host_daemons.append(0)
            names[0] = host.name
    setup.request, setup.programs, setup.topology_query = request, [program.to_wire() for program in programs], query
    if elsewhere:
        from pyrte.launch import remote

        remote.prepare(setup, elsewhere, allocated)
    elif allocated:
        from pyrte.slurm import origin

        if origin.in_batch_script():
            from pyrte.launch import signal_relay

            setup.relay_signals = signal_relay.start
    if (step := slurm.step_id()) is not None:
        os.environ[slurm.CLAIMED] = step
    return run_daemon(setup, channels.listen(setup.socket_name))


def _needs_a_step(node: str, host_count: int) -> bool:
    """Whether ranks on this node must be started through srun, to get what the job has here."""
    from pyrte.slurm import job, origin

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
