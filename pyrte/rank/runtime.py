"""A rank's runtime as a whole: it joins the job, starts the engine, and puts its parts together."""

from __future__ import annotations

import _thread
import faulthandler
import os
import resource

from pyrte import _engine as engine
from pyrte import slurm
from pyrte._cpuset import CpuSet
from pyrte._linux import allow_memory_access
from pyrte.compat.import_hooks import when_imported
from pyrte.errors import PyrteError
from pyrte.jobmap import JobMap
from pyrte.names import new_jobid, new_token
from pyrte.options import Options
from pyrte.rank import joining, reporting, shutdown, threads, waits
from pyrte.rank.daemon_link import DaemonLink
from pyrte.rank.ending import Ending
from pyrte.rank.paths import Paths
from pyrte.rank.stalls import Stalls
from pyrte.rank.state import RankState
from pyrte.ticket import Ticket
from pyrte.wire import to_rank
from pyrte.wire.channel import STACK_SIGNAL, pid_of_other_end
lazy from pyrte.placement import sitefile
lazy from pyrte.rank import debugger

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType

    from pyrte.rank.joining import Admission
    from pyrte.wire.records import Departure, SharedMemory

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
    reporting.hide_frames_from_pytest()
    if runtime.admission is not None and not runtime.admission.has_nursery:
        task = Ticket(runtime.admission.socket_name, runtime.map.jobid, runtime.vpid, runtime.map.size)
        when_imported("pdb", lambda pdb: _adapt_debugger(pdb, task))
    if joining.Forked.this_process() is None:
        reporting.watch_for_uncaught(runtime, runtime.ending.fail)
    return runtime


def _adapt_debugger(pdb: ModuleType, task: Ticket) -> None:
    debugger.adapt(pdb, task)


class Runtime(RankState):
    """The engine calls `stalled`, `keeps_waiting`, `paths.dial` and `paths.link_broke`."""

    def __init__(self, admission: Admission | None, options: Options) -> None:
        global _current
        if admission is None:
            super().__init__(options, _map_of_one(options), 0)
        else:
            welcome = admission.welcome
            super().__init__(Options(**welcome["options"]), JobMap(*welcome["map"]), admission.vpid)
        self._daemon_lock = _thread.allocate_lock()
        self.daemon = DaemonLink(self, self.need_daemon, self.fail)
        self.paths = Paths(self, self.daemon, self.fail)
        self.ending = Ending(self, self.daemon, self.paths.close)
        self.stalled = Stalls(self, self.daemon).stalled
        waits.describe_when_asked(self.daemon)
        self.keeps_waiting = threads.HopelessWaits().go_on
        self.daemon.messages.on(to_rank.ranks_departed)(self._ranks_departed)
        self.daemon.messages.on(to_rank.other_job_ended)(self._other_job_ended)
        self.on_library_taken: Callable[[str], object] = bool
        self.daemon.messages.on(to_rank.library_taken)(self._library_taken)
        engine.start(self.job, self.vpid, self.map.size, self.options.transports, self.options.node_timeout, self)
        _current = self
        if admission is not None:
            self._attach(admission)
            if admission.has_nursery or self.map.size > 1:
                reporting.announce_parallel_run(self.vpid, self.map.size, admission.welcome["memory"]["vpids"])
            self.paths.open()
        shutdown.at_exit(self.ending.after_atexit_handlers, self.ending.after_finalizers)
        os.register_at_fork(
            before=engine.prepare_to_fork, after_in_parent=engine.resume_progress, after_in_child=self._after_fork
        )

    @property
    def is_profiled(self) -> bool:
        return self.options.wants_profile and self.parent is None

    def fail(self, status: int, what: str) -> None:
        """End the job, and this process at once."""
        self.ending.fail(status, what)

    def need_daemon(self) -> None:
        """A world of one has none until it needs one."""
        if self.forked or self.ended:
            engine.drain()  # raises the reason
        with self._daemon_lock:
            if self.admission is not None:
                return
            self._attach(joining.with_own_daemon(self.map.jobid))
        self.paths.open()

    def _attach(self, admission: Admission) -> None:
        welcome, memory = admission.welcome, admission.welcome["memory"]
        self.admission, self.map = admission, JobMap(*welcome["map"])
        self.job.record = self.map
        self.appnum, self.universe, self.parent = welcome["appnum"], welcome["universe"], welcome["parent"]
        if self.cpus.mask != welcome["cpus"] and not admission.has_nursery and self.map.size > 1:
            os.sched_setaffinity(0, CpuSet.from_mask(welcome["cpus"]))
        self.cpus = CpuSet.from_mask(welcome["cpus"])
        threads.limit_pools(memory["oversubscribed"] and not admission.has_nursery)
        self.no_shared_memory = memory["failure"]
        try:
            self.use_shared_memory(self.job, memory, admission.fds)
        except OSError as error:
            self.fail(1, f"cannot map the node's shared memory: {error.strerror} (see `ulimit -v` and `ulimit -f`)")
        allow_memory_access(os.getppid() if admission.has_nursery else pid_of_other_end(admission.channel.socket) or 0)
        if len(self.map.nodes) > 1 or not admission.fds:
            engine.expect_sockets()
            soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, soft // 2 + 4 * self.map.size)), hard))
        if (settled := Options(**welcome["options"])).encrypts_own_links:
            self.options.transports = settled.transports  # a world of one began with options of its own
            engine.load_openssl()  # now, since nothing can be imported once the interpreter is exiting
        if admission.has_nursery or self.map.size > 1:
            faulthandler.enable(admission.channel.socket.fileno())
        engine.watch(admission.channel.socket.fileno(), self.daemon.read)
        shutdown.before_os_exit(self.ending.before_os_exit)

    def use_shared_memory(self, job: engine.Job, memory: SharedMemory, fds: list[int]) -> None:
        """Tell the engine of a job's ranks on this node. The job is this rank's own, or one that it meets."""
        job.oversubscribed = memory["oversubscribed"]
        job.domains = dict(zip(memory["vpids"], memory["domains"] or (), strict=False))
        for fd in fds:
            if self.no_shared_memory:
                os.close(fd)
            else:
                engine.share_memory(job, fd, memory["vpids"])

    def _library_taken(self, why: str) -> None:
        self.options.engine = "library"
        self.on_library_taken(why)

    def _ranks_departed(self, jobid: int, departures: list[Departure]) -> None:
        if (job := engine.find_job(jobid)) is not None:
            engine.ranks_departed(job, departures)

    def _other_job_ended(self, jobid: int, how: str, died: bool) -> None:
        if (job := engine.find_job(jobid)) is not None:
            engine.end_job(job, how, died)
            self.note_end_of(job)
            self.paths.forget(jobid)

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
        sitefile.apply(sitefile.read(options.placement), record)
    return JobMap(new_jobid(), new_token(), new_token(), [record], [[(0, 1, 1)]])
