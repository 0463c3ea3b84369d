"""A rank's link to its daemon, and its life from joining to finishing."""

from __future__ import annotations

import _thread
import faulthandler
import itertools
import os
import resource
import signal

from pyrte import _engine as engine
from pyrte import error_classes, slurm
from pyrte._cpuset import CpuSet
from pyrte._linux import allow_memory_access, send_status_at_exit
from pyrte.errors import MPIError, PyrteError
from pyrte.jobmap import JobMap
from pyrte.names import new_jobid, new_token
from pyrte.options import Options
from pyrte.rank import joining, reporting, shutdown, threads
from pyrte.rank.paths import Paths
from pyrte.ticket import Ticket
from pyrte.wire.channel import EXIT_STATUS, STACK_SIGNAL, peer_process

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import Any, NoReturn

    from pyrte.jobmap import NodeRecord
    from pyrte.rank.joining import Admission

SERVES_FOR = 1.0  # seconds, at exit, before a rank that cannot know its own exit status stops serving the others

_current: Runtime | None = None
_joining = _thread.RLock()
forbidden: str | None = None  # why this process must not become a rank


def joined() -> Runtime | None:
    return _current


def current() -> Runtime:
    """This process's runtime. The first call joins the job, if there is one."""
    if _current is not None:
        return _current
    if forbidden is not None:
        raise PyrteError(forbidden)
    with _joining:
        if _current is not None:
            return _current
        try:
            engine.require_gil()
        except PyrteError as error:
            joining.stop_job(Ticket.inherited(), f"cannot start MPI: {error}")
        options = Options.from_environment()
        runtime = Runtime(joining.find_job(options), options)
    if joining.Forked.this_process() is None:
        reporting.watch_for_uncaught(runtime)
    return runtime


class Runtime:
    def __init__(self, admission: Admission | None, options: Options) -> None:
        global _current
        self.admission: Admission | None = None
        self.options = options if admission is None else Options(**admission.welcome["options"])
        self.vpid = 0 if admission is None else admission.vpid
        self.map = _map_of_one(options) if admission is None else JobMap(*admission.welcome["map"])
        self.pid, self.cpus = os.getpid(), CpuSet(os.sched_getaffinity(0))
        self.appnum, self.universe, self.parent = 0, len(self.cpus), None
        self.job = engine.Job(self.map.jobid, self.map, True)
        self.name = self.map.jobid << 32 | self.vpid
        self.communicators: dict[int, int] = {}  # jobid of another job -> how many include it
        self.paths = Paths(self)
        self.ended_jobs: list[engine.Job] = []  # kept only for the connection map
        self.before_finishing: list[Callable[[], object]] = []
        self.list_connections: Callable[[], list[Any]] = list
        self.no_shared_memory: str | None = None  # why
        self.finished = self.failed = self.forked = self.ended = False
        self._replies: dict[int, tuple[int, Any, list[int]] | None] = {}
        self._callbacks: dict[int, Callable[[Any], object]] = {}
        self._numbers = itertools.count()
        self._daemon_lock = _thread.allocate_lock()
        self._wave: int | None = None
        self._reported_stall = 0
        self._lingers = False
        self._job_goes_on: bool | None = None  # after this rank has failed
        self.keeps_waiting = threads.HopelessWaits().go_on
        engine.start(self.job, self.vpid, self.map.size, self.options.transports, self.options.node_timeout, self)
        _current = self
        if admission is not None:
            self._settle(admission)
            if admission.nursed or self.map.size > 1:
                reporting.announce_parallel_run(self.vpid, self.map.size, admission.welcome["memory"]["vpids"])
            self._open_paths()
        shutdown.at_exit(self._after_atexit_handlers, self._after_finalizers)
        os.register_at_fork(before=engine.prepare_to_fork, after_in_child=self._after_fork)

    @property
    def alone(self) -> bool:
        return self.map.size == 1 and self.parent is None

    @property
    def node(self) -> NodeRecord:
        return self.map.node_of(self.vpid)

    def _settle(self, admission: Admission) -> None:
        welcome = admission.welcome
        self.admission, self.map = admission, JobMap(*welcome["map"])
        self.job.record, self.job.crowded = self.map, welcome["memory"]["crowded"]
        self.appnum, self.universe, self.parent = welcome["appnum"], welcome["universe"], welcome["parent"]
        if self.cpus.mask != welcome["cpus"] and not admission.nursed and self.map.size > 1:
            os.sched_setaffinity(0, CpuSet.from_mask(welcome["cpus"]))
        self.cpus = CpuSet.from_mask(welcome["cpus"])
        self.no_shared_memory = welcome["memory"]["failure"]
        try:
            for fd in admission.fds:
                engine.share_memory(self.job, fd, welcome["memory"]["vpids"])
        except OSError as error:
            self.fail(1, f"cannot map the node's shared memory: {error.strerror} (see `ulimit -v` and `ulimit -f`)")
        allow_memory_access(os.getppid() if admission.nursed else peer_process(admission.channel.socket) or 0)
        if len(self.map.nodes) > 1 or not admission.fds:
            engine.expect_sockets()
            soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, soft // 2 + 4 * self.map.size)), hard))
        if admission.nursed or self.map.size > 1:
            faulthandler.enable(admission.channel.socket.fileno())
        engine.watch(admission.channel.socket.fileno(), self._read)
        shutdown.before_os_exit(self._before_os_exit)

    # Talking to the daemon

    def need_daemon(self) -> None:
        """A world of one has none until it needs one."""
        if self.forked or self.ended:
            engine.drain()  # raises the reason
        with self._daemon_lock:
            if self.admission is not None:
                return
            self._settle(joining.with_own_daemon(self.map.jobid))
        self._open_paths()

    def _open_paths(self) -> None:
        if "ofi" in self.options.transports:
            self.paths.open_fabric()

    def send(self, *message: Any, fds: Sequence[int] = ()) -> None:
        if self.admission is not None and not self.forked:
            engine.uninterrupted(self.admission.channel.send, message, fds)

    def request(
        self, *request: Any, waiting: str | None = None, unless: Callable[[], object] = bool
    ) -> tuple[Any, list[int]]:
        """Call a service of the daemon, and drive progress meanwhile. `waiting` describes a wait that may deadlock."""
        self.need_daemon()
        number = next(self._numbers)
        self._replies[number] = None
        try:
            self.send("call", number, *request)
            engine.wait_until(lambda: self._replies[number] is not None or unless(), waiting)
        finally:
            reply = self._replies.pop(number)
            if reply is None:
                self.send("withdraw", number)
        if reply is None:
            raise MPIError(error_classes.ERR_PROC_ABORTED, "the other job has ended")
        if reply[0]:
            raise MPIError(reply[0], reply[1])
        return reply[1:]

    def call(self, *request: Any, waiting: str | None = None, unless: Callable[[], object] = bool) -> Any:
        return self.request(*request, waiting=waiting, unless=unless)[0]

    def call_later(self, request: tuple[Any, ...], done: Callable[[Any], object]) -> None:
        """Call a service without waiting. `done` gets the result, or the text of the error."""
        number = next(self._numbers)
        self._callbacks[number] = done
        self.send("call", number, *request)

    def _read(self) -> None:
        """The engine calls this, and all else that it calls, by `engine.uninterrupted`."""
        assert self.admission is not None
        try:
            for (kind, *fields), fds in self.admission.channel.receive():
                getattr(self, f"_on_{kind}")(*fields, *([fds] if kind in ("reply", "socket") else []))
                engine.wake_waiters()
                if self.ended:
                    return
        except Exception as error:  # a message is lost, and some rank may wait for it for ever
            self.fail(1, f"cannot go on: {error}")

    def _on_reply(self, number: int, error: int, value: Any, fds: list[int]) -> None:
        if number in self._callbacks:
            self._callbacks.pop(number)(value)
        elif number in self._replies:
            self._replies[number] = error, value, fds
        else:
            for fd in fds:
                os.close(fd)

    def _on_socket(self, name: int, interface: str, fds: list[int]) -> None:
        engine.adopt_socket(name, fds[0], interface)

    def _on_dialled(self, name: int, error: str | None, passed_over: list[tuple[str, str]]) -> None:
        self.paths.dialled(name, error, passed_over)

    def _on_departed(self, jobid: int, departures: list[tuple[int, bool, bool]]) -> None:
        if (job := engine.find_job(jobid)) is not None:
            engine.ranks_departed(job, departures)

    def _on_job_ended(self, jobid: int, how: str, died: bool) -> None:
        if (job := engine.find_job(jobid)) is not None:
            engine.end_job(job, how, died)
            self.ended_jobs += [job] * self.options.wants_connections
            self.communicators.pop(jobid, None)
            self.paths.forget(jobid)

    def _on_probe(self, wave: int) -> None:
        self._wave = wave

    def _on_deadlock(self) -> None:
        text = "deadlock: every rank is waiting, and no message is on its way"
        if not self.finished:
            engine.interrupt_wait(self._reported_stall, lambda: MPIError(error_classes.ERR_OTHER, text))

    def _on_raise_backlog_limit(self) -> None:
        engine.raise_backlog_limit()

    def _on_verdict(self, job_goes_on: bool) -> None:
        self._job_goes_on = job_goes_on

    def _on_report_connections(self) -> None:
        if self.options.wants_connections:
            self.send("connections", self.list_connections())

    def _on_end(self) -> None:
        self.ended = True

    def _on_quit(self, status: int) -> NoReturn:
        reporting.flush()
        self._wait_for_daemon()
        shutdown.exit_at_once(status or 1)

    def _on_closed(self) -> NoReturn:
        if self.admission is not None and self.admission.daemon_pid:
            reporting.say(f"the daemon on {os.uname().nodename} has died")
        self._on_quit(1)

    # Called by the engine

    def stalled(self, waiting: str | None, stall: int) -> None:
        """A call has been blocked for a second, and still is."""
        if waiting is None or (self.admission is not None and self._wave is None):
            return
        held = engine.holds_sends()
        if held and (self.admission is None or self._could_be_woken()):  # no wave would find that it is stuck
            engine.raise_backlog_limit()
        elif self._could_be_woken():
            return
        elif self.admission is not None:
            where = "" if self.finished else f", at {reporting.caller()}{reporting.while_handling()}"
            self.send("idle", self._wave, (*engine.count_frames(), stall, waiting + where, held))
            self._wave, self._reported_stall = None, stall
        elif not self.options.allow_deadlock:
            raise MPIError(error_classes.ERR_OTHER, f"deadlock: the job's only rank is {waiting}")

    def _could_be_woken(self) -> bool:
        strangers = (job for job in engine.running_jobs() if not job.related)
        if any(self.communicators.get(job.jobid) for job in strangers) or engine.awaits_other_families():
            return True
        return not self.finished and (threads.there_are_others() or signal.getitimer(signal.ITIMER_REAL)[0] > 0)

    # Ending

    def fail(self, status: int, what: str, graceful: bool = False) -> None:
        """Have the daemon end the job. Unless `graceful`, this process ends at once."""
        self.failed = True
        reporting.flush()
        if self.admission is not None and not self.forked:
            self._on_report_connections()
            self.send("failed", status, what, graceful)
        elif self.admission is not None:
            message = "abort", self.map.jobid, self.vpid, status, f"has a child that {what}"
            joining.tell_daemon(self.admission.socket_name, *message)
        elif what:
            reporting.say(f"rank {self.vpid} {what}")
        if not graceful:
            self._leave()
            shutdown.exit_at_once(status)

    def finish(self) -> None:
        """MPI.Finalize: stop messaging, and serve the other ranks until the job ends."""
        if not (self.finished or self.forked):
            self._prepare_to_finish()
            self._finish(0, *reporting.cause_of_finalize())

    def _prepare_to_finish(self) -> None:
        while self.before_finishing:
            self.before_finishing.pop()()

    def _finish(self, status: int | None, cause: str = "", failing: bool = False) -> None:
        """`status` is None at the exit of a program that Python runs by itself: only the C library learns it."""
        self.finished = True
        reporting.flush()
        if self.admission is not None:
            failing = failing or self.failed or bool(status)
            others = [job for job in engine.running_jobs() if job is not self.job]
            self.send("finishing", status or 0, cause)
            engine.finish([self.job, *(job for job in others if self.communicators.get(job.jobid))], failing)
            self._serve_until(lambda: not any(engine.owes(job) for job in others))
            self._on_report_connections()
            self.send("finished")
            self._serve_until(lambda: self.ended or not engine.owes(self.job))
            if not self.ended:
                self.send("settled", failing)
            if status is None and not (self.map.size == 1 or engine.wait_until(lambda: self.ended, None, SERVES_FOR)):
                # Ranks that poll must learn whether this one has failed. The process still stays until the job ends.
                send_status_at_exit(
                    os.dup(self.admission.channel.socket.fileno()), EXIT_STATUS, self.admission.daemon_pid
                )
                self._lingers = True
            else:
                self._serve_until(lambda: self.ended)
            engine.drain()
            if (disagreement := reporting.find_disagreement()) is not None:
                self.fail(1, f"found that {disagreement}")
        self.ended = True
        engine.stop("MPI has been finalized", False)
        self.paths.close()

    def _serve_until(self, condition: Callable[[], object]) -> None:
        while not condition():
            try:
                engine.wait_until(condition, "finished")
            except KeyboardInterrupt:  # there is nothing left to interrupt
                pass

    def _after_atexit_handlers(self) -> None:
        if self.finished or self.forked:
            return
        if not self.failed:
            self._prepare_to_finish()
        if self.admission is not None:
            shutdown.keep_surviving_signals()
        engine.forget_last_collective()

    def _after_finalizers(self) -> None:
        if self.forked:
            return
        if self.failed and self.admission is not None and not self.ended:
            engine.wait_until(lambda: self._job_goes_on is not None)
        if not self.finished and (self._job_goes_on or not self.failed):
            forked = joining.Forked.this_process()
            self._finish(None if forked is None else forked.exit_status)
        self._leave()

    def _before_os_exit(self) -> None:
        """Completed sends must still arrive. The kernel may drop what is in the sockets of a process that is gone."""
        if self.forked or self.ended or self.failed:
            return
        engine.wait_until(lambda: not engine.completed_sends_need_this_rank(), "in os._exit, for its buffered sends")
        for fd in engine.unconfirmed_sockets():
            self.send("keep_socket", fds=[os.dup(fd)])
        self._leave()

    def _leave(self) -> None:
        if self.admission is None or self.admission.nursed or self.forked or self._lingers:
            return
        reporting.flush()
        self.send("leaving")
        if self.admission.daemon_pid:
            status = self._wait_for_daemon()
            if status and not self.failed and self.map.size == 1:  # a job that it spawned has failed
                shutdown.exit_at_once(status)

    def _wait_for_daemon(self) -> int:
        """Slurm kills a node's daemon with its last task, and a shell's prompt would cut into its output."""
        try:
            pid = self.admission.daemon_pid if self.admission is not None else 0
            return max(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), 0) if pid else 0
        except ChildProcessError:  # the app has collected it
            return 0

    def _after_fork(self) -> None:
        if self.forked:
            return
        self.forked = True
        engine.stop("this process was forked from a rank, and only the rank itself can communicate", True)
        if self.admission is not None:
            faulthandler.unregister(STACK_SIGNAL)
            faulthandler.disable()
            self.admission.channel.close()


def _map_of_one(options: Options) -> JobMap:
    record = slurm.describe_node(new_token(), 0)
    if options.placement is not None:
        from pyrte.placement import sitefile

        sitefile.apply(sitefile.read(options.placement), record)
    return JobMap(new_jobid(), new_token(), new_token(), [record], [[(0, 1, 1)]])
