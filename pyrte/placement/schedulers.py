"""The nodes of a PBS, LSF or SGE job, from the variables and files that the scheduler gives it."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import NamedTuple

from pyrte.errors import PyrteError
from pyrte.placement.hostfile import Hosts, read_hostfile
from pyrte.placement.hostlist import compress
from pyrte.placement.plan import Host
from pyrte.placement.textfile import positive


def _from_file(variable: str) -> list[Host]:
    path = os.environ[variable]
    if not os.path.exists(path):
        raise PyrteError(
            f"{variable} names {path}, which does not exist on {os.uname().nodename}. If it is left over from "
            "another job, unset it; otherwise name the hosts with --host or --hostfile"
        )
    try:
        return read_hostfile(path, lines_are_slots=True)
    except PyrteError as error:
        raise PyrteError(f"{variable}: {error}") from None


def _from_pairs(variable: str) -> list[Host]:
    hosts, words = Hosts(), os.environ[variable].split()
    if len(words) % 2:
        raise PyrteError(f'{variable}: expected pairs of a host and its slots, found "{os.environ[variable][:80]}"')
    for name, count in zip(words[::2], words[1::2], strict=True):
        hosts.add(name, variable, positive(count, "slots", variable))
    return hosts.result(variable)


def _from_names(variable: str) -> list[Host]:
    hosts = Hosts()
    for name in os.environ[variable].split():
        hosts.add(name, variable, 1)
    return hosts.result(variable)


class _Source(NamedTuple):
    scheduler: str
    variable: str
    read: Callable[[str], list[Host]]
    job: str  # the variable with the job's id
    total: str  # the variable with its number of slots


# Of one scheduler's variables the first that is set counts. LSB_HOSTS comes last: it cannot hold a large job.
SOURCES = [
    _Source("PBS", "PBS_NODEFILE", _from_file, "PBS_JOBID", "PBS_NP"),
    _Source("LSF", "LSB_MCPU_HOSTS", _from_pairs, "LSB_JOBID", "LSB_DJOB_NUMPROC"),
    _Source("LSF", "LSB_DJOB_HOSTFILE", _from_file, "LSB_JOBID", "LSB_DJOB_NUMPROC"),
    _Source("LSF", "LSB_HOSTS", _from_names, "LSB_JOBID", "LSB_DJOB_NUMPROC"),
    _Source("SGE", "PE_HOSTFILE", _from_file, "JOB_ID", "NSLOTS"),
]


def _choose_source() -> _Source:
    present = [source for source in SOURCES if os.environ.get(source.variable)]
    first, *others = [source for source in present if os.environ.get(source.job)] or present
    for other in others:
        if other.scheduler != first.scheduler:
            raise PyrteError(
                f"both {first.variable} and {other.variable} are set: unset the one that is left over from another "
                "job, or name the hosts with --host or --hostfile"
            )
    return first


def _short(name: str) -> str:
    return name.lower().partition(".")[0]


class Allocation:
    """Call only if one of the variables is set."""

    def __init__(self) -> None:
        self._source = _choose_source()
        self.hosts = self._source.read(self._source.variable)
        own = os.uname().nodename.lower()
        # A scheduler may give a node's name with its domain where the node has none, and the reverse.
        here = [host for host in self.hosts if host.name.lower() in (own, "localhost")]
        here = here or [host for host in self.hosts if _short(host.name) == _short(own)]
        self._has_this_host = len(here) == 1
        if self._has_this_host:
            here[0].here = True
        vouched = self._has_this_host or os.environ.get(self._source.job)
        self.scheduler = self._source.scheduler if vouched else None

    def report_doubts(self) -> None:
        """Neither is an error: some sites run job scripts on a node apart, and some scripts cut the list down."""
        variable, total = self._source.variable, os.environ.get(self._source.total, "")
        if not self._has_this_host:
            sys.stderr.write(
                f"pyrte: using {compress(host.name for host in self.hosts)} from {variable}, though "
                f"{os.uname().nodename} is not among them. If the variable is left over from another job, unset it.\n"
            )
        slots = sum(host.slots or 0 for host in self.hosts)
        if total.isdecimal() and len(total) < 10 and slots < int(total):
            sys.stderr.write(f"pyrte: {variable} has only {slots} of the job's {total} slots ({self._source.total}).\n")
