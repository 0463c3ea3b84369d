"""The root's planning of jobs: the first from the nodes' reports, and those that ranks spawn."""

from __future__ import annotations

import os

from pyrte import error_classes
from pyrte.daemon.setup import ALONE
from pyrte.errors import PyrteError
from pyrte.hardware.topology import Topology
from pyrte.jobmap import JobMap, to_runs
from pyrte.names import new_jobid, new_token
from pyrte.options import MOST_RANKS
from pyrte.placement.binding import Machine
from pyrte.placement.plan import distribute
from pyrte.wire import in_tree, requests
lazy from pyrte.placement import sitefile

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pyrte.daemon.node import Node
    from pyrte.daemon.root import Root
    from pyrte.daemon.services import Reply
    from pyrte.daemon.setup import Setup
    from pyrte.jobmap import JobWire, NodeRecord, Placed, Runs
    from pyrte.options import ProgramFields
    from pyrte.wire.records import GroupOffer, JobDetails, NodeReport


def _count(runs: Runs) -> int:
    return sum(len(range(*run)) for run in runs)


class Planner:
    def __init__(self, node: Node, root: Root, setup: Setup) -> None:
        self._node, self._root, self._setup = node, root, setup
        self._family = new_token()
        self._secret = os.urandom(32)
        self._nodes: list[NodeRecord] = []  # by daemon
        self._slots: dict[int, int] = {}  # by daemon, in the user's order of hosts
        self._spawns: dict[int, Reply[JobWire]] = {}
        node.messages.on(in_tree.report_nodes)(self._plan_first_job)
        node.messages.on(in_tree.spawn_ready)(self._spawn_ready)
        node.messages.on(in_tree.bindings)(self._show_bindings)
        node.services.on(requests.spawn)(self._spawn)

    def _plan_first_job(self, group: int, reports: list[NodeReport]) -> None:
        setup = self._setup
        if self._root.failed:
            return
        reports.sort(key=lambda report: report[0]["daemon"])
        self._nodes = [record for record, _ in reports]
        resources = [own for _, own in reports]
        if setup.options.placement is not None:
            self._apply_placement(setup.options.placement, reports)
        if setup.request is None:
            self._slots = {index: _count(own["tasks"]) for index, own in enumerate(resources)}
            if setup.mode == ALONE:
                self._slots = {0: resources[0]["allowed"].bit_count()}
            elif sum(self._slots.values()) != setup.size:
                raise PyrteError(
                    f"Slurm says that the step has {setup.size} tasks, but its nodes have {sum(self._slots.values())}"
                )
            ranks = {index: own["tasks"] for index, own in enumerate(resources)}
            self._announce(setup.jobid or new_jobid(), ranks, {}, [], None)
            return
        machines: dict[str, Machine] = {}  # equal nodes are planned once
        hardware = [resources[index] for index in setup.host_daemons]
        for own in hardware:
            if repr(own) not in machines:
                machines[repr(own)] = Machine(Topology(own["masks"]), own["allowed"])
        of_hosts = [machines[repr(own)] for own in hardware]
        self._slots = dict(zip(setup.host_daemons, setup.request.slots(of_hosts), strict=True))
        placed = dict(zip(setup.host_daemons, setup.request.plan(of_hosts), strict=True))
        self._start(new_jobid(), placed, setup.programs, None)

    def _apply_placement(self, path: str, reports: list[NodeReport]) -> None:
        places = sitefile.read(path)
        for (record, own), name in zip(reports, self._setup.hosts, strict=True):
            sitefile.apply(places, record, name, packages=len(own["masks"][0]) if own["masks"] else 0)

    def _start(
        self, jobid: int, placed: dict[int, list[Placed]], programs: list[ProgramFields], parent: GroupOffer | None
    ) -> None:
        ranks = {index: to_runs(vpid for vpid, _, _ in own) for index, own in placed.items() if own}
        self._announce(jobid, ranks, placed, programs, parent)

    def _announce(
        self, jobid: int, ranks: dict[int, Runs], placed: dict[int, list[Placed]], programs: list[ProgramFields],
        parent: GroupOffer | None,
    ) -> None:  # fmt: skip
        nodes, encrypted = [self._nodes[index] for index in ranks], self._setup.options.encrypt != "never"
        job = JobMap(jobid, new_token(), self._family, nodes, list(ranks.values()), encrypted)
        self._root.add(job)
        details: JobDetails = {
            "terminal": self._node.console.describe_terminal(),
            "secret": self._secret,
            "programs": programs,
            "parent": parent,
            "universe": self._setup.options.universe or sum(self._slots.values()),
        }
        self._node.tree.scatter(in_tree.start_job(job.to_wire(), details, placed))

    def _spawn(
        self, reply: Reply[JobWire], programs: list[ProgramFields], parent: GroupOffer, taken: list[int]
    ) -> None:
        """Children take free slots, and then oversubscribe the nodes evenly."""
        free = dict(self._slots)
        for job in self._root.running.values():
            for record, runs in zip(job.nodes, job.ranks, strict=True):
                free[record["daemon"]] -= _count(runs)
        placed: dict[int, list[Placed]] = {index: [] for index in free}
        vpid = 0
        for number, program in enumerate(programs):
            wanted = [name.strip().lower() for name in (program["host"] or "").split(",") if name.strip()]
            usable = [index for index in free if not wanted or self._is_called(index, wanted)]
            if not usable:
                reply.fail(error_classes.ERR_SPAWN, f'the job has no daemon on "{program["host"]}"')
                return
            room = [max(free[index], 0) for index in usable]
            counts = distribute(program["count"] or 1, room, [MOST_RANKS] * len(usable))
            for index, count in zip(usable, counts, strict=True):
                placed[index] += [(vpid + offset, number, 0) for offset in range(count)]
                free[index] -= count
                vpid += count
        jobid = new_jobid()
        while jobid in self._root.running or jobid in taken:
            jobid = new_jobid()
        self._spawns[jobid] = reply
        self._start(jobid, placed, programs, parent)

    def _is_called(self, index: int, names: list[str]) -> bool:
        known = {self._setup.hosts[index].lower(), self._nodes[index]["hostname"].lower()}
        return bool(known & set(names)) or (len(self._nodes) == 1 and "localhost" in names)

    def _spawn_ready(self, jobid: int, errors: list[str]) -> None:
        if errors:
            self._spawns.pop(jobid).fail(error_classes.ERR_SPAWN, errors[0])
            self._node.tree.broadcast(in_tree.cancel_job(jobid))
        else:
            self._spawns.pop(jobid)(self._root.running[jobid].to_wire())

    def _show_bindings(self, jobid: int, pictures: list[tuple[int, str]]) -> None:
        self._node.console.say("".join(picture for _, picture in sorted(pictures)))
