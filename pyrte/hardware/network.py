"""This node's identity and its network interfaces."""

from __future__ import annotations

import _socket  # see wire/channel.py
import os
lazy import ipaddress

from pyrte._linux import interface_addresses
from pyrte.errors import PyrteError
from pyrte.hardware.sysfs import read_text

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pyrte.jobmap import Address

INFINIBAND = "32"  # ARPHRD_INFINIBAND
MOST_ADDRESSES = 16


def node_identity() -> str:
    """Equal exactly where abstract sockets, and so shared memory, reach: host names say nothing of that."""
    return f"{read_text('/proc/sys/kernel/random/boot_id').replace('-', '')}{os.stat('/proc/self/ns/net').st_ino:x}"


def _speed_class(interface: str) -> int:
    """Larger is faster: InfiniBand first, then by link speed in Mb/s."""
    speed = read_text(f"/sys/class/net/{interface}/speed")
    infiniband = read_text(f"/sys/class/net/{interface}/type") == INFINIBAND
    return infiniband * 10**8 + (int(speed) if speed.isdecimal() else 1)


def family_of(address: str) -> int:
    return _socket.AF_INET6 if ":" in address else _socket.AF_INET


def _bits(address: str) -> int:
    return int.from_bytes(_socket.inet_pton(family_of(address), address), "big")


def same_subnet(address: str, other: str, prefix: int) -> bool:
    width = 128 if ":" in address else 32
    return family_of(address) == family_of(other) and not (_bits(address) ^ _bits(other)) >> (width - prefix)


def selects(wanted: str, address: Address) -> bool:
    if "/" not in wanted:
        return wanted in address[:2]
    try:
        return ipaddress.ip_address(address[1]) in ipaddress.ip_network(wanted, strict=False)
    except ValueError:
        raise PyrteError(f'--interfaces: expected a name or a network such as 10.1.0.0/16, found "{wanted}"') from None


def local_addresses(wanted: list[str] | None = None) -> list[Address]:
    """The addresses at which other nodes might reach this one, fastest first.

    If the first of `wanted` starts with ^, they are the interfaces to leave out.
    """
    found: list[Address] = []
    loopbacks: list[Address] = []
    for interface, packed, netmask, loopback in interface_addresses():
        address = _socket.inet_ntop(_socket.AF_INET if len(packed) == 4 else _socket.AF_INET6, packed)
        if loopback:
            loopbacks.append((interface, address, 0, 0))
        elif not address.startswith("fe80:"):
            found.append((interface, address, int.from_bytes(netmask, "big").bit_count(), _speed_class(interface)))
    names = [name.removeprefix("^") for name in wanted or ()]
    excluding = not wanted or wanted[0].startswith("^")
    chosen = [address for address in found if any(selects(name, address) for name in names) != excluding]
    # A job that chooses the loopback interface, or a host that has no other, needs no address for other nodes.
    alone = not found if excluding else "lo" in names or any(selects(n, own) for n in names for own in loopbacks)
    if wanted and not chosen and not alone:
        has = ", ".join(f"{interface} ({address}/{prefix})" for interface, address, prefix, _ in found) or "none"
        raise PyrteError(
            f"--interfaces {','.join(wanted)} matches no interface of {_socket.gethostname()}; it has {has}"
        )
    return sorted(chosen, key=lambda address: (-address[3], ":" in address[1]))[:MOST_ADDRESSES]


def candidate_paths(mine: list[Address], theirs: list[Address]) -> list[tuple[str, str, int]]:
    """(local interface, remote address, speed class) for each address of another node that is worth a try, best first.

    An address that this node has too, as every docker0 does, would lead back here.
    """
    paths = []
    for _, address, _, speed in theirs:
        if all(address != own[1] for own in mine):
            local = next((own for own in mine if same_subnet(own[1], address, own[2])), None)
            paths.append((local[0], address, min(speed, local[3])) if local else ("", address, 0))
    return sorted(paths, key=lambda path: -path[2])
