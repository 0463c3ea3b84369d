"""`python -m pyrte -n 4 app`: the launcher is the root daemon."""

from __future__ import annotations

import os

from pyrte import slurm
from pyrte.daemon.setup import LAUNCHED, Setup
from pyrte.errors import PyrteError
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
    request = make_request(options, programs)
    names = [os.uname().nodename]
    setup = Setup(LAUNCHED, options, f"{os.geteuid()}-{new_token()}", names)
    for host in request.hosts:
        if not is_this_host(host.name):
            names.append(host.name)
        elif 0 in setup.host_daemons:
            raise PyrteError(f'{host.source}: "{host.name}" is this machine, which was already named "{names[0]}"')
        else:
            names[0] = host.name
        setup.host_daemons.append(0 if is_this_host(host.name) else len(names) - 1)
    setup.request, setup.programs, setup.topology_query = request, [vars(program) for program in programs], query
    if len(names) > 1:
        from pyrte.launch import remote

        remote.prepare(setup, [host for host in request.hosts if not is_this_host(host.name)])
    return run_daemon(setup, channels.listen(setup.socket_name))
