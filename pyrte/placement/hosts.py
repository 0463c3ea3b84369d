"""Which hosts a job has: those that the user named, those of a scheduler's allocation, or this machine."""

from __future__ import annotations

import os

from pyrte.errors import PyrteError
from pyrte.placement.plan import Host, Request, UnknownHost
from pyrte.placement.policy import Policy
lazy from pyrte.placement import hostfile, sitefile
lazy from pyrte.placement.hostlist import compress
lazy from pyrte.placement.schedulers import Allocation

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pyrte.options import Options, Program

NODE_VARIABLES = ("PBS_NODEFILE", "LSB_MCPU_HOSTS", "LSB_DJOB_HOSTFILE", "LSB_HOSTS", "PE_HOSTFILE")
CLAIMED = "PYRTE_CLAIMED_ALLOCATION"  # set for a rank's children, which see the scheduler's variables too


def is_here(host: Host) -> bool:
    own = os.uname().nodename.lower()
    names = "localhost", "127.0.0.1", "::1", own, own.partition(".")[0], os.environ.get("SLURMD_NODENAME", own).lower()
    return host.here or host.name.lower() in names


def _allocation_id() -> str:
    """Empty outside PBS, LSF and SGE. A job that a rank submits with its own environment gets another."""
    present = [name for name in NODE_VARIABLES if os.environ.get(name)]
    if not present:
        return ""
    return ",".join(present + [os.environ.get(name, "") for name in ("PBS_JOBID", "LSB_JOBID", "JOB_ID")])


def claim_allocation() -> None:
    if allocation := _allocation_id():
        os.environ[CLAIMED] = allocation


def make_request(
    options: Options, programs: list[Program], slurm_nodes: list[tuple[str, int]], in_slurm_rank: bool
) -> Request:
    """Read everything that the user gave about hosts, so that a mistake shows before anything starts."""
    if options.placement is not None:
        sitefile.read(options.placement)
    if slurm_nodes:
        allocated = [Host(name, slots, "the Slurm allocation") for name, slots in slurm_nodes]
        return _request(options, programs, allocated, "Slurm")
    if in_slurm_rank or _allocation_id() in ("", os.environ.get(CLAIMED)):
        return _request(options, programs, [], None)
    if not (options.host or options.hostfile or options.rankfile or all(program.host for program in programs)):
        allocation = Allocation()
        allocation.report_doubts()
        return _request(options, programs, allocation.hosts, allocation.scheduler)
    # Hosts that were named win: ssh reaches those outside the allocation too, which srun does not.
    try:
        allocation = Allocation()
    except PyrteError:
        return _request(options, programs, [], None)
    try:
        return _request(options, programs, allocation.hosts, allocation.scheduler)
    except UnknownHost:
        return _request(options, programs, [], None)


def _request(options: Options, programs: list[Program], allocated: list[Host], scheduler: str | None) -> Request:
    policy, counts = Policy(options), [program.count for program in programs]
    if not (options.host or options.hostfile or options.rankfile or any(program.host for program in programs)):
        hosts = _without_this_host(allocated or [Host(os.uname().nodename, None, "this machine")], options)
        return Request(hosts, policy, counts, scheduler=scheduler)
    hosts = hostfile.read_hostfile(options.hostfile) if options.hostfile else []
    if allocated:
        hosts = _among(hosts, allocated) or allocated
    own = [
        _without_this_host(hostfile.parse_hosts(text), options) if (text := program.host or options.host) else None
        for program in programs
    ]
    named = {host.name.lower(): host for chosen in own for host in chosen or ()}
    narrowing = bool(hosts and named)
    if narrowing:  # --host picks among them, and a bare name keeps its slots
        picked = _among(list(named.values()), hosts, keep_slots=True)
        hosts = picked if all(own) else hosts
    hosts = _without_this_host(hosts or list(named.values()), options)
    pins = hostfile.read_rankfile(options.rankfile, hosts) if options.rankfile else None
    if not narrowing and not any(program.host for program in programs):  # the programs share the slots
        return Request(hosts, policy, counts, (), pins, scheduler)
    index_of = {host.name.lower(): index for index, host in enumerate(hosts)}
    subsets = [
        {
            index_of[host.name.lower()]: None if narrowing and host.slots == 1 else host.slots
            for host in chosen or ()
            if host.name.lower() in index_of
        }
        for chosen in own
    ]
    return Request(hosts, policy, counts, [subset or None for subset in subsets], pins, scheduler)


def _without_this_host(hosts: list[Host], options: Options) -> list[Host]:
    if not options.skip_this_host or not hosts:
        return hosts
    if not (others := [host for host in hosts if not is_here(host)]):
        raise PyrteError("--nolocal leaves no host to run on: name others with --host or --hostfile")
    return others


def _among(hosts: list[Host], known: list[Host], keep_slots: bool = False) -> list[Host]:
    by_name = {host.name.lower(): host for host in known}
    for host in hosts:
        if (match := by_name.get(host.name.lower())) is None:
            raise UnknownHost(
                f'{host.source}: unknown host "{host.name}": the job has {compress(h.name for h in known)}'
            )
        host.name, host.here, host.access = match.name, match.here, match.access | host.access
        if keep_slots or host.slots is None:
            host.slots, host.limit = match.slots, host.limit or match.limit
    return hosts
