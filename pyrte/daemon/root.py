"""What only the root daemon does: it plans jobs, decides when they are over, and gives the one report."""

from __future__ import annotations

import os

from pyrte import error_classes
from pyrte.daemon.setup import ALONE
from pyrte.daemon.signals import Interruptions
from pyrte.errors import PyrteError
from pyrte.hardware.topology import Topology
from pyrte.jobmap import JobMap, to_runs
from pyrte.names import new_jobid, new_token
from pyrte.options import MOST_RANKS
from pyrte.placement.binding import Machine
from pyrte.placement.plan import distribute

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from pyrte.daemon.node import Daemon
    from pyrte.daemon.ranks import Departure
    from pyrte.daemon.reply import Reply
    from pyrte.jobmap import NodeRecord, Runs
    from pyrte.placement.plan import Placed

    Report = tuple[NodeRecord, dict[str, Any]]

KILL_TIMEOUT = 5.0  # a process that is stuck in the kernel must not keep the job


class Root:
    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon
        self._tree = daemon.tree
        self._family = new_token()
        self._secret = os.urandom(32)
        self._nodes: list[NodeRecord] = []  # by daemon
        self._slots: dict[int, int] = {}  # by daemon, in the user's order of hosts
        self._running: dict[int, JobMap] = {}
        self._spawns: dict[int, Reply] = {}
        self._departing: list[tuple[int, Departure]] = []
        self._connections: dict[int, list[Any]] = {}  # by rank
        self._first: JobMap | None = None
        self._status = 0
        self._report = ""
        self._failed = self._over = self.killed = False
        self._suspect: tuple[str, str] | None = None  # a rank, and what may explain a later failure
        Interruptions(daemon, self)
        daemon.handle(
            nodes=self._wire_up, failure=self._failure, status=self._note_status, suspect=self._note_suspect,
            ready=self._ready, finished=self._finished, exited=self._exited, departing=self._depart,
            pictures=self._show_pictures, connections=self._note_connections,
        )  # fmt: skip
        daemon.offer(plan_spawn=self._spawn)

    def _wire_up(self, _group: int, _number: int, reports: list[Report]) -> None:
        setup = self._daemon.setup
        if self._failed:
            return
        reports.sort(key=lambda report: report[0]["daemon"])
        self._nodes = [record for record, _ in reports]
        if setup.options.placement is not None:
            self._apply_placement(setup.options.placement, reports)
        if setup.request is None:
            self._slots = {record["daemon"]: sum(len(range(*run)) for run in more["tasks"]) for record, more in reports}
            if setup.mode == ALONE:
                self._slots = {0: reports[0][1]["cpus"]}
            elif sum(self._slots.values()) != setup.size:
                raise PyrteError(
                    f"Slurm says that the step has {setup.size} tasks, but its nodes have {sum(self._slots.values())}"
                )
            self._launch(
                setup.jobid or new_jobid(), {index: more["tasks"] for index, (_, more) in enumerate(reports)}, {}, []
            )
            return
        machines: dict[str, Machine] = {}  # equal nodes are planned once
        hardware = [reports[index][1] for index in setup.host_daemons]
        for more in hardware:
            if repr(more) not in machines:
                machines[repr(more)] = Machine(Topology(more["masks"]), more["allowed"])
        of_hosts = [machines[repr(more)] for more in hardware]
        self._slots = dict(zip(setup.host_daemons, setup.request.slots(of_hosts), strict=True))
        self._start(
            new_jobid(), dict(zip(setup.host_daemons, setup.request.plan(of_hosts), strict=True)), setup.programs
        )

    def _apply_placement(self, path: str, reports: list[Report]) -> None:
        from pyrte.placement import sitefile

        places = sitefile.read(path)
        for (record, more), name in zip(reports, self._daemon.setup.hosts, strict=True):
            sitefile.apply(places, record, name, packages=len(more["masks"][0]) if "masks" in more else 0)

    def _start(
        self, jobid: int, placed: dict[int, list[Placed]], programs: list[dict[str, Any]], parent: Any = None
    ) -> None:
        ranks = {index: to_runs(vpid for vpid, _, _ in own) for index, own in placed.items() if own}
        self._launch(jobid, ranks, placed, programs, parent)

    def _launch(
        self, jobid: int, ranks: dict[int, Runs], placed: dict[int, list[Placed]], programs: list[dict[str, Any]],
        parent: Any = None,
    ) -> None:  # fmt: skip
        job = JobMap(jobid, new_token(), self._family, [self._nodes[index] for index in ranks], list(ranks.values()))
        self._running[jobid] = job
        details = {
            "secret": self._secret,
            "programs": programs,
            "parent": parent,
            "universe": sum(self._slots.values()),
        }
        if self._first is None:
            self._first = job
            self._daemon.diagnosis.begin(job)
        self._tree.broadcast(("job", job.to_wire(), details), placed)

    def _spawn(self, reply: Reply, programs: list[dict[str, Any]], parent: Any, taken: list[int]) -> None:
        """Children take free slots, and then oversubscribe the nodes evenly."""
        free = dict(self._slots)
        for job in self._running.values():
            for node, runs in zip(job.nodes, job.ranks, strict=True):
                free[node["daemon"]] -= sum(len(range(*run)) for run in runs)
        placed: dict[int, list[Placed]] = {index: [] for index in free}
        vpid = 0
        for number, program in enumerate(programs):
            wanted = [name.strip().lower() for name in (program["host"] or "").split(",") if name.strip()]
            usable = [index for index in free if not wanted or self._is_called(index, wanted)]
            if not usable:
                reply.fail(error_classes.ERR_SPAWN, f'the job has no daemon on "{program["host"]}"')
                return
            counts = distribute(program["count"], [max(free[index], 0) for index in usable], [MOST_RANKS] * len(usable))
            for index, count in zip(usable, counts, strict=True):
                placed[index] += [(vpid + offset, number, 0) for offset in range(count)]
                free[index] -= count
                vpid += count
        jobid = new_jobid()
        while jobid in self._running or jobid in taken:
            jobid = new_jobid()
        self._spawns[jobid] = reply
        self._start(jobid, placed, programs, parent)

    def _is_called(self, index: int, names: list[str]) -> bool:
        known = {self._daemon.setup.hosts[index].lower(), self._nodes[index]["hostname"].lower()}
        return bool(known & set(names)) or (len(self._nodes) == 1 and "localhost" in names)

    def _ready(self, jobid: int, _number: int, errors: list[str]) -> None:
        if errors:
            self._spawns.pop(jobid).fail(error_classes.ERR_SPAWN, errors[0])
            self._tree.broadcast(("cancel", jobid))
        else:
            self._spawns.pop(jobid)(self._running[jobid].to_wire())

    def _show_pictures(self, _jobid: int, _number: int, pictures: list[tuple[int, str]]) -> None:
        self._daemon.streams.console.say("".join(picture for _, picture in sorted(pictures)))

    def _note_connections(self, jobid: int, vpid: int, entries: list[Any]) -> None:
        if self._first is not None and jobid == self._first.jobid:
            self._connections[vpid] = entries

    def _depart(self, jobid: int, departure: Departure) -> None:
        # In batches: most jobs end before the first is due, and a large one must not send one per rank.
        if not self._departing:
            self._daemon.loop.after(0.1, self._announce_departures)
        self._departing.append((jobid, departure))

    def _announce_departures(self) -> None:
        news, self._departing = self._departing, []
        if not self._failed:
            self._tree.broadcast(("departed", news))

    def _note_status(self, status: int, text: str, always: bool = False) -> None:
        """The first status that is not zero is the job's. Of later ones only those that ask `always` are reported."""
        if always or not self._status:
            self._status = self._status or status
            self._report = "\npyrte: then ".join(filter(None, (self._report, text)))

    def _note_suspect(self, who: str, what: str) -> None:
        if not self._status:
            self._suspect = self._suspect or (who, what)

    @property
    def is_running(self) -> bool:
        return self._first is not None and not self._over

    def kill(self, status: int, text: str) -> None:
        """As a failure, but output that nobody reads is not waited for."""
        self.killed = True
        self._failure(status, text)

    def _failure(self, status: int, text: str) -> None:
        if self._failed or self._over:
            return
        self._failed = True
        self._note_status(status, text, always=True)
        self._tree.broadcast(("abort",))
        self._daemon.loop.after(KILL_TIMEOUT if self._running else 0, self._conclude)

    def _finished(self, jobid: int, _number: int, _items: list[Any]) -> None:
        if not self._failed:
            self._tree.broadcast(("job_ended", jobid))

    def _exited(self, jobid: int, _number: int, _items: list[Any]) -> None:
        del self._running[jobid]
        self._tree.broadcast(("job_gone", jobid))
        if not self._running:
            self._daemon.loop.after(0, self._conclude)

    def _conclude(self) -> None:
        if self._over:
            return
        self._over = True
        options, console = self._daemon.options, self._daemon.streams.console
        if options.wants_connections and self._first is not None:
            from pyrte.daemon import connection_map

            try:
                console.say(connection_map.report(self._first, self._connections, options, self._daemon.setup.command))
            except PyrteError as error:
                console.say(f"pyrte: {error}\n")
                self._status = self._status or 1
        if self._status and self._suspect is not None and not self._report.startswith(self._suspect[0]):
            self._report = " ".join(self._suspect) + f"\npyrte: then {self._report}" * bool(self._report)
        console.say(f"pyrte: {self._report}\n" if self._report else "")
        self._tree.broadcast(("quit", self._status))
