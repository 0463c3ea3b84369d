"""How a daemon finds its parent and admits its children."""

from __future__ import annotations

import os
import socket
import time
from _blake2 import blake2b  # hashlib's own; importing hashlib would load OpenSSL
from typing import TYPE_CHECKING
lazy import subprocess

from pyrte import home, slurm
from pyrte.daemon.mesh import SILENT, Mesh, derived_ports, key_pair
from pyrte.daemon.setup import STEP
from pyrte.errors import PyrteError
from pyrte.hardware.network import candidate_paths, local_addresses
from pyrte.wire import pmi2
from pyrte.wire.tree import ROOT, parent_of

if TYPE_CHECKING:
    from collections.abc import Callable

    from pyrte.daemon.node import Node
    from pyrte.daemon.setup import Setup

REPORT_TIME = 1.0  # for the report to reach srun, and for the other nodes' ranks to end


def connect_daemons(node: Node, setup: Setup, deadline: float, lost: Callable[[int, str], None]) -> Mesh:
    """`lost` is called with a neighbour that has died or fallen silent, and with the reason."""
    if setup.pmi_fd is not None:
        try:
            return _by_pmi(node, setup, setup.pmi_fd, deadline, lost)
        except TimeoutError:
            setup.pmi_fd = None
    secret = setup.secret or secret_of_step(setup.salt)
    mesh = _new_mesh(node, key_pair(secret, node.index), lost)
    if node.tree.children:
        for child in node.tree.children:
            mesh.allow(child, key_pair(secret, child)[0])
        port = mesh.listen([0] if setup.start_children else derived_ports(secret, node.index))
        if setup.start_children:
            setup.start_children(node, setup, port)
    if node.index != ROOT:
        parent = parent_of(node.index)
        addresses, ports = (
            (setup.parent[0], [setup.parent[1]])
            if setup.parent
            else (_on_chosen_interfaces(node, _resolve(setup.hosts[parent])), derived_ports(secret, parent))
        )
        mesh.join(_elsewhere(addresses), ports, key_pair(secret, parent)[0])
    return mesh


def secret_of_step(step_id: str) -> bytes:
    return blake2b(step_id.encode(), key=home.user_key()).digest()


def _new_mesh(node: Node, keys: tuple[bytes, bytes], lost: Callable[[int, str], None]) -> Mesh:
    cancelling = False

    def lose(neighbour: int, why: str) -> None:
        nonlocal cancelling
        if node.mode == STEP and why == SILENT and not cancelling:
            # The report comes from the root's side of the cut, so the other side gives it more time.
            delay = REPORT_TIME if neighbour in node.tree.children else 3 * REPORT_TIME
            node.at_exit.append(lambda: _cancel_step(delay))
            cancelling = True
        lost(neighbour, f"{why} for {node.options.node_timeout:g} s (--node-timeout)" if why == SILENT else why)

    return Mesh(node.loop, node.index, keys, node.options.node_timeout, node.tree.packets.dispatch, lose)


def _cancel_step(delay: float) -> None:
    """srun would wait for the tasks of a node that is cut off until Slurm gives the node up, which takes minutes."""
    time.sleep(delay)
    try:
        # With --signal=KILL, scancel would go straight to the nodes, and srun would not be told.
        subprocess.run(["scancel", str(slurm.step_id())], stdin=subprocess.DEVNULL, capture_output=True, timeout=5)
    except OSError, subprocess.TimeoutExpired:  # in a container, or on the wrong side of the cut
        pass


def own_addresses(wanted: list[str] | None) -> list[str]:
    return [address for _, address, _, _ in local_addresses(wanted)]


def _on_chosen_interfaces(node: Node, addresses: list[str]) -> list[str]:
    """Without PMI, a daemon knows only the addresses that its parent's name resolves to."""
    if not node.options.daemon_interfaces:
        return addresses
    paths = candidate_paths(local_addresses(node.options.daemon_interfaces), [("", one, 0, 0) for one in addresses])
    chosen = [address for interface, address, _ in paths if interface]
    if not chosen and node.index == 1:
        node.console.say(
            f"pyrte: the daemons connect by host name, which is not on {','.join(node.options.daemon_interfaces)}. "
            "To keep them there, add --mpi=pmi2 to srun\n"
        )
    return chosen or addresses


def _elsewhere(addresses: list[str]) -> list[str]:
    """Without those that lead back to this node, unless the parent is on this node."""
    paths = candidate_paths(local_addresses(), [("", address, 0, 0) for address in addresses])
    return [address for _, address, _ in paths] or ["127.0.0.1"]


def _resolve(node: str) -> list[str]:
    try:
        return _addresses_of(node)
    except OSError:
        pass
    try:  # Slurm's name for a node need not be a host name
        shown = subprocess.run(["scontrol", "show", "node", node], capture_output=True, text=True, timeout=20).stdout
        return _addresses_of(shown.split("NodeAddr=")[1].split()[0])
    except OSError, IndexError, subprocess.TimeoutExpired:
        raise PyrteError(f"cannot find the address of {node}: add --mpi=pmi2 to srun") from None


def _addresses_of(host: str) -> list[str]:
    return [str(info[4][0]) for info in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]


def _by_pmi(node: Node, setup: Setup, fd: int, deadline: float, lost: Callable[[int, str], None]) -> Mesh:
    """Each daemon makes a key pair, and Slurm carries the public halves: no shared home is needed."""
    keys = key_pair(os.urandom(32), node.index)
    mesh = _new_mesh(node, keys, lost)
    try:
        port = mesh.listen([0]) if node.tree.children else 0
        client = pmi2.Client(
            fd,
            setup.salt,
            setup.tasks[0],
            max(deadline - node.loop.now(), 0.1) * pmi2.SHARE_OF_JOIN_TIMEOUT,
        )
        own = own_addresses(node.options.daemon_interfaces)
        client.put(f"pyrte-{node.index}", ",".join([keys[0].hex(), str(port), *own]))
        client.fence()
    except BaseException:
        mesh.close()
        raise

    def entry(index: int) -> list[str]:
        value = client.get(f"pyrte-{index}")
        if value is None:
            raise PyrteError(f"the tasks on {setup.hosts[index]} do not run pyrte")
        return value.split(",")

    for child in node.tree.children:
        mesh.allow(child, bytes.fromhex(entry(child)[0]))
    if node.index != ROOT:
        key, parent_port, *addresses = entry(parent_of(node.index))
        mesh.join(_elsewhere(addresses), [int(parent_port)], bytes.fromhex(key))
    client.close()
    return mesh
