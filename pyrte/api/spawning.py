"""Spawning a job, and a spawned job's greeting of its parent."""

from __future__ import annotations

import operator
import os

from pyrte import _engine as engine
from pyrte import error_classes
from pyrte._engine import Members, context_id
from pyrte.api.arguments import is_sequence
from pyrte.api.dynamic import from_root, meet_all, members_of, offer_of
from pyrte.api.info import INFO_NULL, Info
from pyrte.errors import MPIError
from pyrte.hardware.hwloc import find_program
from pyrte.options import MOST_RANKS, Program
from pyrte.rank import runtime
from pyrte.rank.peers import meet
from pyrte.wire import from_rank, requests

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from pyrte.api.context import CommState
    from pyrte.jobmap import JobWire
    from pyrte.options import ProgramFields
    from pyrte.wire.records import GroupOffer


def _programs(commands: Any, arguments: Any, counts: Any, infos: Any) -> list[ProgramFields]:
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
        programs.append(program.to_wire())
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

    def start() -> tuple[JobWire, int, list[int]]:
        programs = _programs(*request)
        rank.need_daemon()
        other_families = any(job.record.family != rank.map.family for job in state.local.jobs.values())
        offer = offer_of(state.local, other_families)
        child = rank.daemon.call(requests.spawn(programs, offer, [job.jobid for job in engine.running_jobs()]))
        return child, context_id(offer["nonce"]), [program["count"] or 1 for program in programs]

    child, id, counts = from_root(state, root, start)
    if complaint := meet_all(state.bare(), [child]):
        rank.fail(1, f"cannot reach the job that it spawned: {complaint}")
    inter = state.child(id, state.local, Members(range(child[0] << 32, (child[0] << 32) + sum(counts))))
    inter.bare().Bcast(bytearray(), engine.ROOT if state.rank == 0 else engine.PROC_NULL)  # now the children may speak
    return inter, counts


def greet_parent(world: CommState, offer: GroupOffer) -> CommState:
    for wire in offer["jobs"]:
        meet(wire)
    inter = world.child(context_id(offer["nonce"]), world.local, members_of(offer))
    inter.name = "MPI_COMM_PARENT"
    runtime.current().daemon.send(from_rank.met_parent())
    inter.bare().Bcast(bytearray(), 0)
    return inter
