"""A rank's link to its daemon, and its life from joining to finishing."""

from __future__ import annotations

import _thread
import atexit
import faulthandler
import itertools
import os
import resource
import signal
import sys
import time

from pyrte import _engine as engine
from pyrte import error_classes, slurm
from pyrte._cpuset import CpuSet
from pyrte._linux import allow_memory_access
from pyrte.errors import MPIError, PyrteError
from pyrte.jobmap import JobMap
from pyrte.names import new_jobid, new_token
from pyrte.options import Options
from pyrte.rank import joining, reporting
from pyrte.rank.paths import Paths
from pyrte.wire.channel import STACK_SIGNAL, peer_process

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, NoReturn

    from pyrte.jobmap import NodeRecord
    from pyrte.rank.joining import Admission

_current: Runtime | None = None
forbidden: str | None = None  # why this process must not become a rank


def current() -> Runtime:
    """This process's runtime. The first call joins the job, if there is one."""
    if _current is not None:
        return _current
    if forbidden is not None:
        raise PyrteError(forbidden)
    options, admission = Options.from_environment(), None
    if joining.TICKET in os.environ:
        admission = joining.by_ticket(os.environ.pop(joining.TICKET))
    elif slurm.in_unclaimed_step():
        admission = joining.by_step(options)
    runtime = Runtime(admission, options)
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
        self.exit_status = 0
        self.finished = self.failed = self.forked = self.ended = False
        self._replies: dict[int, tuple[int, Any, list[int]] | None] = {}
        self._callbacks: dict[int, Callable[[Any], object]] = {}
        self._numbers = itertools.count()
        self._send_lock, self._read_lock = _thread.RLock(), _thread.allocate_lock()
        self._daemon_lock = _thread.allocate_lock()
        self._wave: int | None = None
        self._left: set[int] = set()  # peers whose processes are gone
        self._next_link_check = 0.0
        engine.start(self.job, self.vpid, self.map.size, self.options.transports, self)
        _current = self
        if admission is not None:
            self._settle(admission)
            if admission.nursed or self.map.size > 1:
                reporting.announce_parallel_run(self.vpid, self.map.size, admission.welcome["memory"]["vpids"])
            self._open_paths()
        atexit.register(self._at_exit)
        os.register_at_fork(after_in_child=self._after_fork)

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

    def send(self, *message: Any) -> None:
        if self.admission is not None and not self.forked:
            with self._send_lock:
                self.admission.channel.send(message)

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
        if self.admission is None or not self._read_lock.acquire(blocking=False):
            return
        try:
            for (kind, *fields), fds in self.admission.channel.receive():
                getattr(self, f"_on_{kind}")(*fields, *([fds] if kind in ("reply", "socket") else []))
                engine.wake_waiters()
                if self.ended:
                    return
        finally:
            self._read_lock.release()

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

    def _on_departed(self, jobid: int, departures: list[tuple[int, bool]]) -> None:
        if any(left for _, left in departures):
            engine.drain()  # they could not wait to hear that their messages had arrived
        if (job := engine.find_job(jobid)) is not None:
            job.finished.update(vpid for vpid, _ in departures)
            self._left.update(jobid << 32 | vpid for vpid, left in departures if left)

    def _on_job_ended(self, jobid: int, how: str, died: bool) -> None:
        if (job := engine.find_job(jobid)) is not None:
            engine.end_job(job, how, died)
            self.ended_jobs += [job] * self.options.wants_connections
            self.communicators.pop(jobid, None)
            self.paths.forget(jobid)
            self._left = {name for name in self._left if name >> 32 != jobid}

    def _on_probe(self, wave: int) -> None:
        self._wave = wave

    def _on_report_connections(self) -> None:
        if self.options.wants_connections:
            self.send("connections", self.list_connections())

    def _on_end(self) -> None:
        self.ended = True

    def _on_quit(self, status: int) -> NoReturn:
        reporting.flush()
        self._wait_for_daemon()
        os._exit(status or 1)

    def _on_closed(self) -> NoReturn:
        if self.admission is not None and self.admission.daemon_pid:
            print(f"pyrte: the daemon on {os.uname().nodename} has died", file=sys.stderr)
        self._on_quit(1)

    # Called by the engine

    def stalled(self, waiting: str | None, stall: int) -> None:
        """A call has been blocked for a second, and still is."""
        if time.monotonic() > self._next_link_check:
            self._next_link_check = time.monotonic() + 0.5
            engine.check_links(self.options.node_timeout)
        for job in engine.running_jobs() if self._left else ():
            for peer in list(job.peers.values()):
                if peer.name in self._left and peer.link is not None and peer.link.failure is None:
                    engine.lose_peer(peer, f"{peer} has exited")
        if waiting is None or (self.admission is not None and self._wave is None) or self._could_be_woken():
            return
        if self.admission is None:
            if not self.options.allow_deadlock:
                raise MPIError(error_classes.ERR_OTHER, f"deadlock: the job's only rank is {waiting}")
            return
        family = [job for job in engine.running_jobs() if job.related]
        counts = sum(job.frames_sent for job in family), sum(job.frames_received for job in family)
        self.send(
            "idle", self._wave, (*counts, stall, waiting if self.finished else f"{waiting}, at {reporting.caller()}")
        )
        self._wave = None

    def _could_be_woken(self) -> bool:
        if any(not job.related and self.communicators.get(job.jobid) for job in engine.running_jobs()):
            return True
        return not self.finished and (len(sys._current_frames()) > 1 or signal.getitimer(signal.ITIMER_REAL)[0] > 0)

    # Ending

    def fail(self, status: int, what: str, graceful: bool = False) -> None:
        """Have the daemon end the job. Unless `graceful`, this process ends at once."""
        self.failed = True
        reporting.flush()
        if self.admission is None or self.forked:
            if what:
                print(f"pyrte: rank {self.vpid} {what}", file=sys.stderr, flush=True)
        else:
            self._on_report_connections()
            self.send("failed", status, what, graceful)
        if not graceful:
            self._leave()
            os._exit(status)

    def finish(self) -> None:
        """Stop messaging, and serve the other ranks until the job ends."""
        if self.finished or self.forked:
            return
        while self.before_finishing:
            self.before_finishing.pop()()
        self.finished = True
        reporting.flush()
        if self.admission is not None:
            engine.finish(
                [job for job in engine.running_jobs() if job is self.job or self.communicators.get(job.jobid)]
            )
            self._serve_until(lambda: not any(engine.owes(job) for job in engine.running_jobs() if job is not self.job))
            self._on_report_connections()
            self.send("finished", self.exit_status)
            self._serve_until(lambda: self.ended or not engine.owes(self.job))
            if not self.ended:
                self.send("settled")
            self._serve_until(lambda: self.ended)
            engine.drain()
            if (disagreement := reporting.find_disagreement()) is not None:
                self.fail(1, f"found that {disagreement}")
        self.ended = True
        engine.stop("MPI has been finalized")
        self.paths.close()

    def _serve_until(self, condition: Callable[[], object]) -> None:
        while not condition():
            try:
                engine.wait_until(condition, "finished")
            except KeyboardInterrupt:  # there is nothing left to interrupt
                pass

    def _at_exit(self) -> None:
        if not self.failed:
            self.finish()
        self._leave()

    def _leave(self) -> None:
        if self.admission is None or self.admission.nursed or self.forked:
            return
        reporting.flush()
        self.send("leaving")
        if self.admission.daemon_pid:
            status = self._wait_for_daemon()
            if status and not self.failed and self.map.size == 1:  # a job that it spawned has failed
                os._exit(status)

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
        engine.stop("this process was forked from a rank, and only the rank itself can communicate")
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
