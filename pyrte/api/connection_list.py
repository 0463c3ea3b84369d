"""The paths from this rank to a peer, as pyrte.connections and the connection map list them."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from pyrte import _engine as engine
from pyrte.hardware.network import candidate_paths
from pyrte.rank import runtime

if TYPE_CHECKING:
    from pyrte.jobmap import NodeRecord
    from pyrte.wire.records import PathReport


class Connection(NamedTuple):
    """One path from this rank to a peer."""

    rank: int
    hostname: str
    transport: str
    interface: str | None
    state: str  # "predicted", "connected", "used" or "failed"
    messages_sent: int = 0
    bytes_sent: int = 0
    reason: str | None = None  # why it failed, or why a better transport was passed over


def _predicted_interfaces(node: NodeRecord) -> list[str]:
    own = runtime.current().node
    if own["node"] == node["node"]:
        return ["lo"]
    paths = candidate_paths(own["addresses"], node["addresses"])
    return list(dict.fromkeys(interface for interface, _, speed in paths if speed == paths[0][2])) or [""]


def paths_to(number: int, job: engine.Job, vpid: int) -> list[Connection]:
    rank, name = runtime.current(), job.jobid << 32 | vpid
    node = job.record.node_of(vpid)
    nearby, peer = node["node"] == rank.node["node"], job.peers.get(vpid)
    why = None
    if nearby and name != rank.name:
        why = "sm is left out by --transports" if "sm" not in rank.options.transports else None
        why = why or (
            None if job.shares_memory_with(vpid) else f"sm failed: {rank.no_shared_memory or 'the peer has none'}"
        )

    if why is not None or not nearby:
        why = "; ".join(filter(None, (why, rank.paths.fabric.failure))) or None

    def entry(
        transport: str, interface: str, state: str, messages: int = 0, size: int = 0, reason: str | None = why
    ) -> Connection:
        return Connection(number, node["hostname"], transport, interface or None, state, messages, size, reason)

    if job.ended is not None:
        return [
            entry(*record, f"its job {job.ended}" if record[2] == "failed" else None)
            for record in job.history.get(vpid, ())
        ]
    found = {
        (kind, interface): entry(kind, interface, "failed", reason=text)
        for kind, interface, text in rank.paths.failures.get(name, ())
    }
    for link in peer.links if peer is not None else ():
        if not (link.connected or link.failure):
            continue
        twin = found.get((link.transport, link.interface))  # both sides may have dialled
        messages, size = (
            link.messages_sent + (twin.messages_sent if twin else 0),
            link.bytes_sent + (twin.bytes_sent if twin else 0),
        )
        state = "failed" if link.failure else "used" if messages or size else "connected"
        found[link.transport, link.interface] = entry(
            link.transport, link.interface, state, messages, size, link.failure or why
        )
    if found:
        return sorted(found.values(), key=lambda entry: (entry.transport, entry.interface or ""))
    if name == rank.name or (nearby and why is None):
        return [entry("self" if name == rank.name else "sm", "", "predicted")]
    if (card := rank.paths.fabric.card_for(job)) is not None:
        return [entry("ofi", card, "predicted")]
    if "tcp" not in rank.options.transports:
        return [entry("tcp", "", "failed", reason="tcp is left out by --transports")]
    return [entry("tcp", interface, "predicted") for interface in _predicted_interfaces(node)]


def for_report() -> list[PathReport]:
    """(jobid, *Connection) for the map at the job's end. Only a small job lists peers that it never touched."""
    rank = runtime.current()
    jobs = [job for job in engine.running_jobs() if job is not rank.job] + rank.ended_jobs
    own = range(rank.map.size) if rank.map.size <= 64 else sorted(rank.job.peers)
    listed = [(rank.job, own)] + [(job, sorted(job.peers or job.history)) for job in jobs]
    return [(job.jobid, *entry) for job, vpids in listed for vpid in vpids for entry in paths_to(vpid, job, vpid)]
