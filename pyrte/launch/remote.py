"""Starting daemons on other hosts: with srun inside an allocation, otherwise over ssh, as a tree.

A daemon's orders, with the job's secret, go through its standard input and never a command line.
"""

from __future__ import annotations

import os
import shlex
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from pyrte import slurm
from pyrte._linux import memory_file
from pyrte.daemon.setup import LAUNCHED, Setup
from pyrte.errors import PyrteError
from pyrte.hardware.network import local_addresses
from pyrte.names import new_token
from pyrte.options import Options
from pyrte.placement.access import ssh_command
from pyrte.rank.joining import DAEMON_CODE, PACKAGE_PARENT
from pyrte.slurm import srun
from pyrte.wire.channel import decode, encode
from pyrte.wire.tree import ROOT, parent_of

if TYPE_CHECKING:
    from pyrte.daemon.node import Node
    from pyrte.placement.plan import Host
    from pyrte.wire.records import RemoteOrders

DAEMON = [sys.executable, "-c", DAEMON_CODE, PACKAGE_PARENT]
# Over ssh, besides -x; srun forwards everything. Without the user's numbers of threads, a node might choose its own.
FORWARDED = ("PYTHON", "PYRTE_", "OMPI_MCA_", *(f"{pool}_NUM_THREADS" for pool in ("OMP", "OPENBLAS", "MKL", "BLIS")))


def prepare(setup: Setup, hosts: list[Host], allocated: bool) -> None:
    setup.secret, setup.salt = os.urandom(32), new_token()
    if allocated:
        setup.start_children = _start_with_srun
        return
    setup.start_children = _start_with_ssh
    with ThreadPoolExecutor(16) as pool:
        for host, known in zip(hosts, pool.map(lambda host: _is_known(host.name, setup.options), hosts), strict=True):
            if not known:
                pool.shutdown(cancel_futures=True)
                raise PyrteError(f'{host.source}: unknown host "{host.name}"')


def _resolves(name: str) -> bool:
    try:
        return bool(socket.getaddrinfo(name, None))
    except OSError, UnicodeError:
        return False


def _is_known(name: str, options: Options) -> bool:
    """By the resolver, or as an alias in ssh's configuration."""
    if _resolves(name.rpartition("@")[2]):
        return True
    command = shlex.split(options.ssh)
    if os.path.basename(command[0]) != "ssh":  # it has its own idea of hosts
        return True
    try:
        shown = subprocess.run([*command, "-G", name], capture_output=True, text=True, stdin=subprocess.DEVNULL).stdout
    except OSError:
        return False
    settings = dict(line.partition(" ")[::2] for line in shown.splitlines())
    return "proxycommand" in settings or "proxyjump" in settings or _resolves(settings.get("hostname", name))


def _orders(setup: Setup, port: int, index: int | None) -> RemoteOrders:
    """For one child; or, without `index`, for all daemons of an srun."""
    forwarded = [name for name in os.environ if name.startswith(FORWARDED) or name in setup.options.forwarded]
    return {
        "options": vars(setup.options),
        "hosts": setup.hosts,
        "index": index,
        "secret": setup.secret,
        "salt": setup.salt,
        "parent": ([address for _, address, _, _ in local_addresses(setup.options.daemon_interfaces)], port),
        "directory": os.getcwd(),
        "environment": {name: os.environ[name] for name in forwarded if index},
    }


def read_setup() -> Setup:
    orders: RemoteOrders = decode(sys.stdin.buffer.read())
    index = orders["index"] or orders["hosts"].index(os.environ["SLURMD_NODENAME"], 1)
    setup = Setup(LAUNCHED, Options(**orders["options"]), f"{os.geteuid()}-{new_token()}", orders["hosts"], index)
    setup.secret, setup.salt = orders["secret"], orders["salt"]
    setup.options.settle_on(setup.hosts[index])
    if orders["index"]:
        setup.parent, setup.start_children = orders["parent"], _start_with_ssh
        os.environ.update(orders["environment"])
        sys.path[1:1] = [path for path in orders["environment"].get("PYTHONPATH", "").split(os.pathsep) if path]
    else:
        setup.parent = orders["parent"] if parent_of(index) == ROOT else None
        srun.restore(orders["environment"])
        os.environ[slurm.CLAIMED] = str(slurm.step_id())
    try:
        os.chdir(orders["directory"])
    except OSError as error:
        raise PyrteError(f"cannot enter {orders['directory']}: {error.strerror}") from None
    return setup


def _start_with_ssh(node: Node, setup: Setup, port: int) -> None:
    for child in node.tree.children:
        host = setup.hosts[child]
        _run(node, ssh_command(setup.options, host, DAEMON), _orders(setup, port, child), host, dict(os.environ))


def _start_with_srun(node: Node, setup: Setup, port: int) -> None:
    for step in srun.for_daemons(setup.hosts[1:]):
        orders = _orders(setup, port, None)
        orders["environment"] = step.withheld
        _run(node, step.command(*DAEMON), orders, step.nodes, step.environment)


def _run(node: Node, command: list[str], orders: RemoteOrders, where: str, environment: dict[str, str]) -> None:
    with open(memory_file("orders"), "w+b") as stdin:
        stdin.write(encode(orders))
        stdin.seek(0)
        try:  # in a session of its own, so that Ctrl-C reaches the ranks by way of the daemons
            process = subprocess.Popen(command, stdin=stdin, stdout=2, env=environment, start_new_session=True)
        except OSError as error:
            raise PyrteError(f"cannot run {command[0]} to reach {where}: {error.strerror}") from None

    def check() -> None:
        if process.poll():
            node.fail(1, f"cannot start a daemon on {where}: {command[0]} exited with status {process.returncode}")
        elif not node.wired:
            node.loop.after(0.05, check)

    def collect() -> None:
        deadline = time.monotonic() + (1 if node.status else 5) * node.wired
        while process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.002)
        process.terminate()
        try:
            process.wait(1)
        except subprocess.TimeoutExpired:  # srun waits for a node that is cut off, and would keep our output open
            process.kill()

    node.loop.after(0.05, check)
    node.at_exit.append(collect)
