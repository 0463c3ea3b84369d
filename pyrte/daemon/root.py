"""The root's view of the running jobs: it decides when they are over, and gives the one report."""

from __future__ import annotations

from pyrte.errors import PyrteError
from pyrte.wire import in_tree
lazy from pyrte.daemon import connection_map
lazy from pyrte.daemon.profile.report import report

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from pyrte.daemon.node import Node
    from pyrte.daemon.profile.collection import Collection
    from pyrte.jobmap import JobMap
    from pyrte.wire.profiles import Tally
    from pyrte.wire.records import Departure, PathReport

KILL_TIMEOUT = 5.0  # a process that is stuck in the kernel must not keep the job


class Root:
    def __init__(self, node: Node, command: list[str], profile: Collection | None) -> None:
        self._node = node
        self._profile = profile
        self._tree = node.tree
        self._command = command
        self.running: dict[int, JobMap] = {}
        self._first: JobMap | None = None
        self._departing: list[tuple[int, Departure]] = []
        self._connections: dict[int, list[PathReport]] = {}  # by rank
        self._status = 0
        self._report = ""
        self.failed = self._over = self.killed = False
        self._likely_cause: tuple[str, str] | None = None  # a rank, and what may explain a later failure
        self._has_warned = False
        node.messages.on(in_tree.library_unprotected)(self._warn_of_library)
        node.messages.on(in_tree.failure)(self._failure)
        node.messages.on(in_tree.exit_status)(self._note_status)
        node.messages.on(in_tree.likely_cause)(self._note_likely_cause)
        node.messages.on(in_tree.rank_connections)(self._note_connections)
        node.messages.on(in_tree.rank_departed)(self._depart)
        node.messages.on(in_tree.ranks_finished)(self._finished)
        node.messages.on(in_tree.ranks_exited)(self._exited)

    def add(self, job: JobMap) -> None:
        self.running[job.jobid] = job
        self._first = self._first or job

    @property
    def is_running(self) -> bool:
        return self._first is not None and not self._over

    def _warn_of_library(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._node.console.say(
                "pyrte: this job is encrypted, but pyrte cannot protect an MPI library's own traffic. "
                "If you trust the network, --encrypt never leaves this warning out.\n"
            )

    def _note_connections(self, jobid: int, vpid: int, paths: list[PathReport]) -> None:
        if self._first is not None and jobid == self._first.jobid:
            self._connections[vpid] = paths

    def _depart(self, jobid: int, departure: Departure) -> None:
        # Departures are broadcast in batches, because a large job must not send one broadcast per rank. Most jobs end
        # before the first batch is due.
        if not self._departing:
            self._node.loop.after(0.1, self._announce_departures)
        self._departing.append((jobid, departure))

    def _announce_departures(self) -> None:
        news, self._departing = self._departing, []
        if not self.failed:
            self._tree.broadcast(in_tree.departures(news))

    def _note_status(self, status: int, text: str, always: bool) -> None:
        if always or not self._status:
            self._status = self._status or status
            self._report = "\npyrte: then ".join(filter(None, (self._report, text)))

    def _note_likely_cause(self, who: str, what: str) -> None:
        if not self._status:
            self._likely_cause = self._likely_cause or (who, what)

    def kill(self, status: int, text: str) -> None:
        """As a failure, but output that nobody reads is not waited for."""
        self.killed = True
        self._failure(status, text)

    def _failure(self, status: int, text: str) -> None:
        if self.failed or self._over:
            return
        self.failed = True
        self._note_status(status, text, always=True)
        self._tree.broadcast(in_tree.abort())
        self._node.loop.after(KILL_TIMEOUT if self.running else 0, self._conclude)

    def _finished(self, jobid: int) -> None:
        if not self.failed:
            self._tree.broadcast(in_tree.end_job(jobid))

    def _exited(self, jobid: int) -> None:
        del self.running[jobid]
        self._tree.broadcast(in_tree.forget_job(jobid))
        if not self.running:
            self._node.loop.after(0, self._conclude)

    def _conclude(self) -> None:
        if self._over:
            return
        self._over = True
        if self._profile is not None and self._first is not None:
            self._profile.collect(self._give_reports)
        else:
            self._give_reports(None)

    def _attempt(self, report: Callable[[], object]) -> None:
        try:
            report()
        except PyrteError as error:
            self._node.console.say(f"pyrte: {error}\n")
            self._status = self._status or 1

    def _give_reports(self, tally: Tally | None) -> None:
        options, console, job = self._node.options, self._node.console, self._first
        if options.wants_connections and job is not None:
            self._attempt(lambda: console.say(connection_map.report(job, self._connections, options, self._command)))
        if options.wants_profile and job is not None:
            self._attempt(lambda: report(tally, job, self._connections, options, self._command, console.say))
        if self._status and self._likely_cause is not None and not self._report.startswith(self._likely_cause[0]):
            self._report = " ".join(self._likely_cause) + f"\npyrte: then {self._report}" * bool(self._report)
        console.say(f"pyrte: {self._report}\n" if self._report else "")
        self._tree.broadcast(in_tree.shut_down(self._status))
