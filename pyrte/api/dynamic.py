"""How two groups that may belong to different jobs become an intercommunicator: over a bridge, or at a port."""

from __future__ import annotations

import os
import select

from pyrte import _engine as engine
from pyrte import error_classes
from pyrte._engine import Members, context_id, integer
from pyrte.api.arguments import text
from pyrte.api.exchanges import collect, share, swap
from pyrte.errors import MPIError
from pyrte.rank import ports, runtime
from pyrte.rank.peers import meet
from pyrte.wire import requests

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from pyrte._engine import Communicator
    from pyrte.api.context import CommState
    from pyrte.jobmap import JobWire
    from pyrte.wire.protocol import T
    from pyrte.wire.records import GroupOffer


def offer_of(members: Members, reachable: bool) -> GroupOffer:
    """With `reachable`, for a job that is not of this one's family: the maps must then hold open ports."""
    rank, maps = runtime.current(), []
    for job in members.jobs.values():
        if job.ended is not None:
            raise MPIError(error_classes.ERR_PROC_ABORTED, f"job {job.jobid:08x} {job.ended}")
        if reachable and job.record.family == rank.map.family and not job.record.nodes[0]["port"]:
            contact = rank.daemon.call(requests.contact())  # only a family on one node has no port from the start
            job.record.nodes[0].update(port=contact["port"], addresses=contact["addresses"])
        maps.append(job.record.to_wire())
    names = members.names
    return {
        "nonce": int.from_bytes(os.urandom(7), "little"),
        "names": (names.start, names.stop) if isinstance(names, range) else names,
        "is_range": isinstance(names, range),
        "jobs": maps,
    }


def members_of(offer: GroupOffer) -> Members:
    return Members(range(*offer["names"]) if offer["is_range"] else offer["names"])


def from_root(state: CommState, root: int, action: Callable[[], T]) -> T:
    """Do something at the root alone, and give all its result or its error."""
    root = integer(root)
    if not 0 <= root < state.local.size:
        raise state.error(error_classes.ERR_ROOT, f"the root is {root}, but there are {state.local.size} ranks")
    results: list[T] = []
    code, reason, mistake = error_classes.SUCCESS, "", None
    if state.rank == root:
        try:
            results.append(action())
        except MPIError as error:
            code, reason = error.error_code, error.args[-1]
        except (TypeError, ValueError) as error:
            code, reason, mistake = error_classes.ERR_ARG, f"at the root: {error}", error
    code, reason, results = share(state.bare(), (code, reason, results), root)
    if code:
        raise mistake or state.error(code, reason)
    return results[0]


def meet_all(comm: Communicator, maps: list[JobWire]) -> str | None:
    """Collective. Returns the first rank's complaint, if any has one."""
    complaint: str | None = None
    try:
        for wire in maps:
            meet(wire)
    except MPIError as error:
        complaint = error.args[-1]
    return next(filter(None, collect(comm, complaint)), None)


def _bridge(
    state: CommState, root: int, reachable: bool, swap_offers: Callable[[GroupOffer], GroupOffer],
    swap_complaints: Callable[[int, GroupOffer, str | None], str | None],
) -> CommState:  # fmt: skip
    """The roots exchange twice: first their groups, and then whether all their ranks have met the other group's jobs.

    Nobody may send before the second exchange, because the engine drops frames from a job that it has not met.
    """

    def introduce() -> tuple[GroupOffer, int]:
        if reachable:
            runtime.current().need_daemon()
        mine = offer_of(state.local, reachable)
        theirs = swap_offers(mine)
        return theirs, context_id(*sorted((mine["nonce"], theirs["nonce"])))

    theirs, id = from_root(state, root, introduce)
    ours = meet_all(state.bare(), theirs["jobs"])
    complaint = from_root(state, root, lambda: swap_complaints(id, theirs, ours) or ours)
    remote = None if complaint else members_of(theirs)
    if remote is not None and remote.rank != engine.UNDEFINED:
        complaint = "the two groups of an intercommunicator must not overlap"
    if complaint:
        raise state.error(error_classes.ERR_OTHER, complaint)
    return state.child(id, state.local, remote)


def bridge_over(
    state: CommState, leader: int, peer_state: Callable[[], CommState], remote_leader: int, tag: int
) -> CommState:
    """`peer_state` is called only at the leader: the other ranks need not give a valid communicator."""
    family = runtime.current().map.family
    knows_other_families = any(job.record.family != family for job in engine.running_jobs())

    def exchange(value: T) -> T:
        return swap(peer_state().private(), value, remote_leader, tag)

    return _bridge(state, leader, knows_other_families, exchange, lambda _id, _theirs, ours: exchange(ours))


def meet_at_port(state: CommState, port_name: str, root: int, accepting: bool) -> CommState:
    def swap_offers(mine: GroupOffer) -> GroupOffer:
        return ports.rendezvous(text(port_name), "", accepting, mine, lambda: False)

    def swap_complaints(id: int, theirs: GroupOffer, ours: str | None) -> str | None:
        if ours:  # this side has given up; the other may be gone, and must not be waited for
            ports.brief_rendezvous(text(port_name), str(id), accepting, ours)
            return None
        jobs = [engine.find_job(wire[0]) for wire in theirs["jobs"]]
        return ports.rendezvous(
            text(port_name), str(id), accepting, ours, lambda: any(job is None or job.ended for job in jobs)
        )

    return _bridge(state, root, True, swap_offers, swap_complaints)


def join(alone: CommState, fd: int) -> CommState:
    """Both sides open a port and name it over the socket. The one whose name sorts first accepts."""

    def transfer(events: int, action: Callable[[], T]) -> T:
        poller = select.poll()
        poller.register(fd, events)
        while not engine.wait_until(lambda: poller.poll(0), timeout=0.002):
            pass
        return action()

    own = ports.open_port()
    try:
        unsent, received = own.encode().ljust(ports.LONGEST_NAME), b""
        while unsent:
            unsent = unsent[transfer(select.POLLOUT, lambda: os.write(fd, unsent)) :]  # noqa: B023
        while len(received) < ports.LONGEST_NAME:
            data = transfer(select.POLLIN, lambda: os.read(fd, ports.LONGEST_NAME - len(received)))  # noqa: B023
            if not data:
                raise MPIError(error_classes.ERR_OTHER, "the other side closed the socket before it joined")
            received += data
        theirs = received.decode(errors="replace").strip()
        return meet_at_port(alone, min(own, theirs), 0, accepting=own < theirs)
    finally:
        ports.close_port(own)


def disconnect(state: CommState) -> None:
    try:
        state.bare().Barrier()
    except MPIError as error:  # parting from a job that has ended needs no agreement
        if error.error_code != error_classes.ERR_PROC_ABORTED:
            raise
    engine.discard_unreceived(state)
