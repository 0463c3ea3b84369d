"""How two groups become an intercommunicator: over a bridge, at a port, or by spawning."""

from __future__ import annotations

import operator
import os

from pyrte import _engine as engine
from pyrte import error_classes
from pyrte._engine import Members, context_id, integer
from pyrte.api.arguments import is_sequence, text
from pyrte.api.context import CommState, collect, share, swap
from pyrte.api.info import INFO_NULL, Info
from pyrte.errors import MPIError
from pyrte.hardware.hwloc import find_program
from pyrte.options import MOST_RANKS, Program
from pyrte.rank import ports, runtime
from pyrte.rank.peers import meet

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from pyrte._engine import Communicator

    Offer = tuple[int, Any, list[Any]]  # a random number, the group's names, and the maps of their jobs


def _offer(members: Members, reachable: bool) -> Offer:
    """With `reachable`, for a job that is not of this one's family: the maps must then hold open ports."""
    rank, maps = runtime.current(), []
    for job in members.jobs.values():
        if job.ended is not None:
            raise MPIError(error_classes.ERR_PROC_ABORTED, f"job {job.jobid:08x} {job.ended}")
        if reachable and job.record.family == rank.map.family and not job.record.nodes[0]["port"]:
            contact = rank.call("contact")  # only a family on one node has no port from the start
            job.record.nodes[0].update(port=contact["port"], addresses=contact["addresses"])
        maps.append(job.record.to_wire())
    names = members.names
    return (
        int.from_bytes(os.urandom(7), "little"),
        {"range": (names.start, names.stop)} if isinstance(names, range) else names,
        maps,
    )


def _members_of(offer: Offer) -> Members:
    return Members(range(*offer[1]["range"]) if isinstance(offer[1], dict) else offer[1])


def _from_root(state: CommState, root: int, action: Callable[[], Any]) -> Any:
    """Do something at the root alone, and give all its result or its error."""
    root = integer(root)
    if not 0 <= root < state.local.size:
        raise state.error(error_classes.ERR_ROOT, f"the root is {root}, but there are {state.local.size} ranks")
    outcome, mistake = None, None
    if state.rank == root:
        try:
            outcome = error_classes.SUCCESS, action()
        except MPIError as error:
            outcome = error.error_code, error.args[-1]
        except (TypeError, ValueError) as error:
            outcome, mistake = (error_classes.ERR_ARG, f"at the root: {error}"), error
    code, result = share(state.bare(), outcome, root)
    if code:
        raise mistake or state.error(code, result)
    return result


def _meet_all(comm: Communicator, maps: list[Any]) -> str | None:
    """Collective. Returns the first rank's complaint, if any has one."""
    complaint = None
    try:
        for wire in maps:
            meet(wire)
    except MPIError as error:
        complaint = error.args[-1]
    return next(filter(None, collect(comm, complaint)), None)


def _bridge(
    state: CommState, root: int, reachable: bool, exchange: Callable[[str, Any, Offer | None], Any]
) -> CommState:
    """The roots swap their groups, and then word that each side knows the other: a stranger's frames are dropped."""

    def introduce() -> tuple[Offer, int]:
        if reachable:
            runtime.current().need_daemon()
        mine = _offer(state.local, reachable)
        theirs = exchange("", mine, None)
        return theirs, context_id(*sorted((mine[0], theirs[0])))

    theirs, id = _from_root(state, root, introduce)
    ours = _meet_all(state.bare(), theirs[2])
    complaint = _from_root(state, root, lambda: exchange(str(id), ours, None if ours else theirs) or ours)
    remote = None if complaint else _members_of(theirs)
    if remote is not None and remote.rank != engine.UNDEFINED:
        complaint = "the two groups of an intercommunicator must not overlap"
    if complaint:
        raise state.error(error_classes.ERR_OTHER, complaint)
    return state.child(id, state.local, remote)


def bridge_over(state: CommState, leader: int, peer_comm: Any, remote_leader: int, tag: int) -> CommState:
    family = runtime.current().map.family
    among_strangers = any(job.record.family != family for job in engine.running_jobs())
    return _bridge(
        state,
        leader,
        among_strangers,
        lambda _, value, __: swap(peer_comm._live().private(), value, remote_leader, tag),
    )


def meet_at_port(state: CommState, port_name: str, root: int, accepting: bool) -> CommState:
    def exchange(topic: str, value: Any, theirs: Offer | None) -> Any:
        jobs = [engine.find_job(wire[0]) for wire in theirs[2]] if theirs else []
        if topic and theirs is None:  # this side has given up; the other may be gone, and must not be waited for
            ports.leave_word(text(port_name), topic, accepting, value)
            return None
        return ports.rendezvous(
            text(port_name), topic, accepting, value, lambda: any(job is None or job.ended for job in jobs)
        )

    return _bridge(state, root, True, exchange)


def join(alone: CommState, fd: int) -> CommState:
    """Both sides open a port and name it over the socket. The one whose name sorts first accepts."""
    import select

    def transfer(events: int, action: Callable[[], Any]) -> Any:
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


def _programs(commands: Any, arguments: Any, counts: Any, infos: Any) -> list[dict[str, Any]]:
    if isinstance(commands, (str, bytes)) or not (commands := list(commands)):
        raise ValueError("expected a list of one or more commands")

    def for_each(values: Any, single: bool, what: str) -> list[Any]:
        each = [values] * len(commands) if single else list(values)
        if len(each) != len(commands):
            raise ValueError(f"expected {len(commands)} {what}, one per command, found {len(each)}")
        return each

    programs = []
    for command, words, count, info in zip(
        commands,
        for_each(arguments, arguments is None or isinstance(arguments, (str, bytes)), "lists of arguments"),
        for_each(1 if counts is None else counts, not is_sequence(counts), "counts"),
        for_each(INFO_NULL if infos is None else infos, infos is None or isinstance(infos, Info), "Info objects"),
        strict=True,
    ):
        if not 0 < operator.index(count) <= MOST_RANKS:
            raise MPIError(error_classes.ERR_ARG, f"cannot spawn {count} ranks")
        directory = os.path.abspath(info.get("wdir") or ".")
        environment = dict(line.partition("=")[::2] for line in (info.get("env") or "").splitlines())
        words = () if words is None else words
        words = [os.fsdecode(word) for word in ([words] if isinstance(words, (str, bytes)) else words)]
        path = _find_command(os.fsdecode(command), info.get("path"), directory)
        kind = "script" if path.endswith(".py") and not os.access(path, os.X_OK) else "command"
        program = Program(kind, path, words, operator.index(count), environment, directory, info.get("host"))
        program.fork_if_python()
        programs.append(vars(program))
    return programs


def _find_command(command: str, folders: str | None, directory: str) -> str:
    if not os.path.isdir(directory):
        raise MPIError(error_classes.ERR_SPAWN, f"there is no folder {directory}")
    places = [os.path.join(folder, command) for folder in folders.split(os.pathsep)] if folders else []
    places += [find_program(command) or ""] * ("/" not in command) + [os.path.join(directory, command), command]
    found = next((place for place in places if os.path.isfile(place)), None)
    if found is None:
        raise MPIError(error_classes.ERR_SPAWN, f'cannot find the command "{command}"')
    return os.path.abspath(found)


def spawn(state: CommState, root: int, *request: Any) -> tuple[CommState, list[int]]:
    rank = runtime.current()

    def start() -> tuple[Any, int, list[int]]:
        programs = _programs(*request)
        rank.need_daemon()
        strangers = any(job.record.family != rank.map.family for job in state.local.jobs.values())
        offer = _offer(state.local, strangers)
        child = rank.call("spawn", programs, offer, [job.jobid for job in engine.running_jobs()])
        return child, context_id(offer[0]), [program["count"] for program in programs]

    child, id, counts = _from_root(state, root, start)
    if complaint := _meet_all(state.bare(), [child]):
        rank.fail(1, f"cannot reach the job that it spawned: {complaint}")
    inter = state.child(id, state.local, Members(range(child[0] << 32, (child[0] << 32) + sum(counts))))
    inter.bare().Bcast(bytearray(), engine.ROOT if state.rank == 0 else engine.PROC_NULL)  # now the children may speak
    return inter, counts


def greet_parent(world: CommState, offer: Offer) -> CommState:
    for wire in offer[2]:
        meet(wire)
    inter = world.child(context_id(offer[0]), world.local, _members_of(offer))
    inter.name = "MPI_COMM_PARENT"
    runtime.current().send("ready")
    inter.bare().Bcast(bytearray(), 0)
    return inter
