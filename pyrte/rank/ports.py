"""Ports: a string that is all that another job needs to find a rank of this one."""

from __future__ import annotations

import os
lazy from binascii import crc32

from pyrte import _engine as engine
from pyrte import error_classes
from pyrte.errors import MPIError
from pyrte.rank import runtime
from pyrte.wire import requests

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from pyrte.jobmap import Contact
    from pyrte.wire.protocol import T

LONGEST_NAME = 1023


def _checksum(text: str) -> str:
    return f"{crc32(text.encode(errors='replace')):08x}"


def format_name(port: str, contact: Contact) -> str:
    """It holds no secret: whoever uses it must still prove to be this user."""
    addresses = ",".join(f"{address}@{speed}" for _, address, _, speed in contact["addresses"])
    hostname = contact["hostname"].replace("/", "")
    body = f"pyrte/{port}/{contact['id']}/{contact['node']}/{contact['port']}/{addresses}/{hostname}"
    return f"{body}/{_checksum(body)}"


def parse_name(name: str) -> tuple[str, Contact]:
    if not isinstance(name, str):
        raise TypeError(f"expected a port name, found {type(name).__name__}")
    body, _, checksum = name.strip().rpartition("/")
    fields = body.split("/")
    if len(name) > LONGEST_NAME or len(fields) != 7 or fields[0] != "pyrte" or checksum != _checksum(body):
        raise MPIError(
            error_classes.ERR_PORT, f'"{name[:200]}" is not a name that Open_port gave: is it mistyped or cut short?'
        )
    _, port, daemon_id, node, number, listed, hostname = fields
    addresses = [
        ("", address, 0, int(speed))
        for address, _, speed in (item.partition("@") for item in listed.split(",") if item)
    ]
    return port, {"id": daemon_id, "node": node, "hostname": hostname, "port": int(number), "addresses": addresses}


def open_port() -> str:
    rank, port = runtime.current(), os.urandom(8).hex()
    return format_name(port, rank.daemon.call(requests.open_port(rank.map.jobid, rank.vpid, port)))


def close_port(name: str) -> None:
    if not runtime.current().daemon.call(requests.close_port(parse_name(name)[0])):
        raise MPIError(error_classes.ERR_PORT, "the port is not open on this node")


def rendezvous(name: str, topic: str, accepting: bool, offer: T, hopeless: Callable[[], object]) -> T:
    """Wait for a caller on the other side of the port, and swap offers with it. Those of one topic have one type."""
    port, contact = parse_name(name)
    request = requests.rendezvous(port, topic, accepting, offer)
    try:
        return runtime.current().daemon.call_other_job(contact, request, unless=hopeless)  # type: ignore[return-value]
    except MPIError as error:
        if topic:
            raise
        stale = "its job has ended: " * (error.error_code == error_classes.ERR_PROC_ABORTED)
        raise MPIError(
            error_classes.ERR_PORT, f"cannot use the port on {contact['hostname']}: {stale}{error.args[-1]}"
        ) from None


def brief_rendezvous(name: str, topic: str, accepting: bool, offer: object) -> None:
    """A rendezvous for which the other side has two seconds to turn up."""
    deadline = engine.Wtime() + 2
    try:
        rendezvous(name, topic, accepting, offer, lambda: engine.Wtime() > deadline)
    except MPIError:
        pass
