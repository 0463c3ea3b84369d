"""How a job's other hosts are reached: a hostfile's user=, port= and ifhn=, and the environment that goes along."""

from __future__ import annotations

import ipaddress
import os
import shlex
import socket
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

from pyrte.errors import PyrteError

if TYPE_CHECKING:
    from pyrte.options import Options
    from pyrte.placement.plan import Host, Request

# These describe one host, login or process, and would be wrong elsewhere.
LOCAL_VARIABLES = (
    "HOST", "HOSTNAME", "HOME", "USER", "LOGNAME", "PWD", "OLDPWD", "SHLVL", "_", "TMP", "TMPDIR", "DISPLAY",
    "XAUTHORITY", "KRB5CCNAME", "DBUS_*", "SSH_*", "XDG_RUNTIME_DIR", "XDG_SESSION_*", "*_VISIBLE_DEVICES", "SLURM*",
    "PBS_NODENUM", "PBS_TASKNUM", "PBS_VNODENUM",
)  # fmt: skip


def prepare(options: Options, request: Request, names: list[str]) -> None:
    """Put into `options` what the daemons, whose hosts are `names`, need to know of each other."""
    options.ssh_arguments = {
        host.name: [word for key, flag in (("user", "-l"), ("port", "-p")) if key in own for word in (flag, own[key])]
        for host in request.hosts
        if (own := host.access)
    }
    if chosen := {host.name: _addresses(host) for host in request.hosts if "ifhn" in host.access}:
        options.interfaces_by_host = {name: chosen.get(name, options.interfaces) for name in names}
        options.settle_on(names[0])
    # In a job script, what was exported holds for the whole job. srun sees to that by itself.
    wanted = options.forward_environment
    if request.scheduler != "Slurm" and (request.scheduler is not None if wanted is None else wanted):
        withheld = (*LOCAL_VARIABLES, *options.withheld_variables)
        options.forwarded = tuple(name for name in os.environ if not any(fnmatchcase(name, p) for p in withheld))


def _addresses(host: Host) -> list[str]:
    name = host.access["ifhn"]
    try:
        found = {str(info[4][0]) for info in socket.getaddrinfo(name, None)}
    except OSError, UnicodeError:
        raise PyrteError(f"{host.source}: cannot find the address of ifhn={name}") from None
    if not (usable := sorted(address for address in found if not ipaddress.ip_address(address).is_loopback)):
        raise PyrteError(f"{host.source}: ifhn={name} is a loopback address, which other hosts cannot reach")
    return usable


def ssh_command(options: Options, host: str, remote: list[str]) -> list[str]:
    """The command that runs `remote` on `host`. No host starts with "-": hostlist.expand sees to that."""
    program, *arguments = shlex.split(options.ssh)
    own = (options.ssh_arguments or {}).get(host, [])
    if os.path.basename(program) == "ssh":
        # ssh keeps the first user and port that it is given. A question would hang the job.
        arguments = [*own, *arguments, "-x", "-T", "-o", "BatchMode=yes"]
    else:
        arguments += own
    if "LD_LIBRARY_PATH" in options.forwarded:  # it is read only when a program starts, and Python itself may need it
        remote = ["env", f"LD_LIBRARY_PATH={os.environ['LD_LIBRARY_PATH']}", *remote]
    return [program, *arguments, host, "exec " + shlex.join(remote)]
