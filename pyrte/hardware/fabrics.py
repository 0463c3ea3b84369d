"""This node's RDMA devices and libfabric providers, and which of them a rank takes."""

from __future__ import annotations

import os
import resource

from pyrte._cpuset import CpuSet
from pyrte.hardware import network
from pyrte.hardware.sysfs import read_text

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pyrte import _ofi
    from pyrte.jobmap import Address

    Card = tuple[str, str, str]  # provider, domain, and IP address or ""

DEVICES = "/sys/class/infiniband"
VERBS = "verbs;ofi_rxm"
WITHIN_A_NODE = ("shm", "sm2")
SOFTWARE = ("tcp", "udp", "net", "sockets", *WITHIN_A_NODE)
NOT_BUILT = "pyrte was built without libfabric's headers: install them, then pyrte again"
PROVIDER_PINS = 48 << 20  # about what an endpoint of the verbs provider needs for itself


def devices() -> list[str]:
    try:
        return sorted(os.listdir(DEVICES))
    except OSError:
        return []


def _speed(device: str) -> tuple[bool, float]:
    """Of its best port that is up: whether that is InfiniBand, and its Gb/s. (False, 0) if none is up."""
    folder = f"{DEVICES}/{device}/ports"
    ports = [f"{folder}/{port}" for port in (os.listdir(folder) if os.path.isdir(folder) else ())]
    speeds = [
        (read_text(f"{port}/link_layer") == "InfiniBand", float(read_text(f"{port}/rate").partition(" ")[0] or 1))
        for port in ports
        if read_text(f"{port}/state").endswith("ACTIVE")
    ]
    return max(speeds, default=(False, 0))


def _nearness(device: str, cpus: int) -> int:
    return (CpuSet(read_text(f"{DEVICES}/{device}/device/local_cpulist")).mask & cpus).bit_count()


def choose(cards: list[Card], addresses: list[Address], cpus: int, turn: int) -> Card:
    """Of the best provider's fastest cards, the nearest to `cpus`. Equal ones on one network are taken in turn."""

    def merit(card: Card) -> tuple[object, ...]:
        _, domain, address = card
        routable = bool(address) and not address.startswith(("127.", "fe80:")) and address != "::1"
        return _speed(domain), routable, _nearness(domain, cpus), "." in address

    merits = {card: merit(card) for card in cards if card[0] == cards[0][0]}
    best = max(merits, key=merits.__getitem__)
    prefix = next((own[2] for own in addresses if own[1] == best[2]), None)
    if prefix is None:
        return best
    equal = [card for card in merits if merits[card] == merits[best] and network.same_subnet(best[2], card[2], prefix)]
    return equal[turn % len(equal)]


def permitted(cards: list[Card], addresses: list[Address], wanted: list[str] | None) -> list[Card]:
    """Those that --interfaces allows. It may name a card by its domain, its interface or its network."""
    interfaces = {address: interface for interface, address, _, _ in addresses}
    names = [name.removeprefix("^") for name in wanted or ()]

    def is_named(domain: str, address: str) -> bool:
        own = (interfaces.get(address, ""), address, 0, 0)
        return domain in names or (bool(address) and any(network.selects(name, own) for name in names))

    named = {domain for _, domain, address in cards if is_named(domain, address)}
    if not wanted or wanted[0].startswith("^"):  # a card has several addresses, and goes with any of them
        return [card for card in cards if card[1] not in named]
    return [card for card in cards if is_named(card[1], card[2])]


def pinning_survives_fork() -> bool:
    """An older kernel lets a fork move the parent off the pages that the card has. Some vendors have mended theirs."""
    from pyrte import _ofi

    major, minor = os.uname().release.replace("-", ".").split(".")[:2]
    return (int(major), int(minor)) >= (5, 12) or _ofi.kernel_copies_pinned_pages()


def _settings(peers: int, largest_send: int, fork_is_safe: bool) -> dict[str, str]:
    """What libfabric takes only from the environment."""
    settings = {
        # With one receive queue for all peers, a connection pins no memory of its own. The completion queue gets room
        # for that, and for a send queue per peer: libfabric's own figures exceed what small devices have.
        "FI_OFI_RXM_USE_SRX": "1",
        "FI_OFI_RXM_MSG_RX_SIZE": "256",
        "FI_OFI_RXM_MSG_TX_SIZE": "32",
        "FI_UNIVERSE_SIZE": str(max(peers, 32)),
        "FI_OFI_RXM_BUFFER_SIZE": str(largest_send),  # so that each goes in one piece
        # The cache of verbs leaves all that it holds readable and writable by whoever guesses a key, of any user.
        "FI_MR_CACHE_MAX_COUNT": "0",
    }
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if limit != resource.RLIM_INFINITY:  # a cache that the user turns on must leave room for the messages on offer
        settings["FI_MR_CACHE_MAX_SIZE"] = str(max(limit // 4, 1))
    if not fork_is_safe:  # keeps the providers' own buffers out of a child
        settings["RDMAV_FORK_SAFE"] = "1"
    return settings


def open_endpoint(
    any_provider: bool, wanted: list[str] | None, cpus: int, turn: int, peers: int
) -> _ofi.Endpoint | None:
    """None if --interfaces leaves no card to a job that has not asked for ofi. Raises OSError if it cannot be used."""
    try:
        from pyrte import _ofi
    except ImportError:
        raise OSError(NOT_BUILT) from None
    fork_is_safe = pinning_survives_fork()
    settings = _settings(peers, _ofi.LARGEST_SEND, fork_is_safe)
    ours = {name: value for name, value in settings.items() if name not in os.environ}
    os.environ.update(ours)
    try:
        found = [card for card in _ofi.cards(None if any_provider else VERBS) if card[0] not in WITHIN_A_NODE]
        addresses = network.local_addresses()
        cards = permitted(found, addresses, wanted)
        if not cards and not any_provider:
            return None
        if not cards and wanted and not wanted[0].startswith("^"):  # it names interfaces for TCP alone
            cards = found
        if not cards:
            raise OSError("no provider that reaches other nodes is left" + " by --interfaces" * bool(found))
        card = choose(cards, addresses, cpus, turn)
        return _ofi.Endpoint(card, peers, fork_is_safe or card[0].partition(";")[0] in SOFTWARE)
    except OSError as error:
        raise OSError(f"{error}{_likely_cause()}") from None
    finally:
        for name in ours:  # the program's children, and its MPI library, make their own choices
            del os.environ[name]


def _likely_cause() -> str:
    present, limit = devices(), resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if present and not any(_speed(device)[1] for device in present):
        return f" (no port of {', '.join(present)} is up)"
    if present and 0 <= limit < PROVIDER_PINS:
        return f" (`ulimit -l` is {limit >> 10}, and RDMA needs {PROVIDER_PINS >> 10} or more)"
    return f" (FI_PROVIDER is {os.environ['FI_PROVIDER']})" if "FI_PROVIDER" in os.environ else ""


def describe_devices() -> str:
    speeds = {device: _speed(device) for device in devices()}
    kinds = {True: "InfiniBand", False: "Ethernet"}
    described = [
        f"{device} ({kinds[infiniband]}, {rate:g} Gb/s)" if rate else f"{device} (down)"
        for device, (infiniband, rate) in speeds.items()
    ]
    return ", ".join(described) or "no RDMA device"


def providers() -> list[str] | str:
    """Their names, best first; or why there is none."""
    try:
        from pyrte import _ofi

        return list(dict.fromkeys(provider for provider, _, _ in _ofi.cards(None)))
    except ImportError:
        return NOT_BUILT
    except OSError as error:
        return f"not usable: {error}"


def advice(found: list[str] | str) -> str:
    if isinstance(found, str) or VERBS in found:
        return ""
    hardware = [name for name in found if name.partition(";")[0] not in SOFTWARE]
    return f"{hardware[0]} is there, and is used only on request: try --transports sm,ofi,tcp" if hardware else ""
