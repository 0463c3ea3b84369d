"""How a rank ends: by finishing MPI, by failing, by exiting, or because its daemon says so."""

from __future__ import annotations

import os

from pyrte import _engine as engine
from pyrte._linux import send_status_at_exit
from pyrte.compat import libraries
from pyrte.rank import joining, reporting, shutdown
from pyrte.wire import from_rank, to_rank
from pyrte.wire.channel import EXIT_STATUS, closed
from pyrte.wire.protocol import Fds

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import NoReturn

    from pyrte.rank.daemon_link import DaemonLink
    from pyrte.rank.state import RankState
    from pyrte.wire.records import PathReport

SERVES_FOR = 1.0  # seconds, at exit, before a rank that cannot know its own exit status stops serving the others


class Ending:
    def __init__(self, rank: RankState, daemon: DaemonLink, close_paths: Callable[[], None]) -> None:
        self._rank, self._daemon, self._close_paths = rank, daemon, close_paths
        self._before_finishing: list[Callable[[], object]] = []
        self._list_connections: Callable[[], list[PathReport]] = list
        self._status_follows = False  # a C exit handler will send the exit status
        self._job_goes_on: bool | None = None  # after this rank has failed
        daemon.messages.on(to_rank.failure_noted)(self._failure_noted)
        daemon.messages.on(to_rank.report_connections)(self._report_connections)
        daemon.messages.on(to_rank.all_finished)(self._all_finished)
        daemon.messages.on(to_rank.job_over)(self._job_over)
        daemon.messages.on(closed)(self._daemon_died)

    def before_finishing(self, action: Callable[[], object]) -> None:
        """Have a function called while MPI still works. The last that is given runs first."""
        self._before_finishing.append(action)

    def list_connections_with(self, function: Callable[[], list[PathReport]]) -> None:
        self._list_connections = function

    def _failure_noted(self, job_goes_on: bool) -> None:
        self._job_goes_on = job_goes_on

    def _report_connections(self) -> None:
        if self._rank.options.wants_connections:
            self._daemon.send(from_rank.connections(self._list_connections()))

    def _all_finished(self) -> None:
        self._rank.ended = True

    def _job_over(self, status: int) -> NoReturn:
        reporting.flush()
        self._wait_for_daemon()
        shutdown.exit_at_once(status or 1)

    def _daemon_died(self) -> NoReturn:
        if self._rank.admission is not None and self._rank.admission.daemon_pid:
            reporting.say(f"the daemon on {os.uname().nodename} has died")
        self._job_over(1)

    def fail(self, status: int, what: str, graceful: bool = False) -> None:
        """Have the daemon end the job. Unless `graceful`, this process ends at once."""
        rank = self._rank
        rank.failed = True
        reporting.flush()
        if rank.admission is not None and not rank.forked:
            self._report_connections()
            self._daemon.send(from_rank.failed(status, what, graceful))
        elif rank.admission is not None:
            abort = from_rank.abort_for(rank.map.jobid, rank.vpid, status, f"has a child that {what}")
            joining.tell_daemon(rank.admission.socket_name, abort)
        elif what:
            reporting.say(f"rank {rank.vpid} {what}")
        if not graceful:
            self._leave()
            shutdown.exit_at_once(status)

    def finish(self) -> None:
        """MPI.Finalize: stop messaging, and serve the other ranks until the job ends."""
        if not (self._rank.finished or self._rank.forked):
            self._prepare_to_finish()
            self._finish(0, *reporting.cause_of_finalize())

    def _prepare_to_finish(self) -> None:
        while self._before_finishing:
            self._before_finishing.pop()()

    def _finish(self, status: int | None, cause: str = "", failing: bool = False, hurried: bool = False) -> None:
        """`status` is None at the exit of a program that Python runs by itself: only the C library learns it.

        A rank with an MPI library is `hurried`. That finalizes after the interpreter, and its peers may wait for it.
        """
        rank, daemon = self._rank, self._daemon
        rank.finished = True
        reporting.flush()
        if rank.admission is not None:
            failing = failing or rank.failed or bool(status)
            others = [job for job in engine.running_jobs() if job is not rank.job]
            daemon.send(from_rank.finishing(status or 0, cause))
            engine.finish([rank.job, *filter(rank.is_connected_to, others)], failing)
            self._serve_until(lambda: not any(engine.owes(job) for job in others))
            self._report_connections()
            daemon.send(from_rank.finished())
            self._serve_until(lambda: rank.ended or not engine.owes(rank.job))
            if not rank.ended:
                daemon.send(from_rank.all_sent(failing))
            if hurried:
                self._leave_the_rest_to_c(rank.admission)
                return
            may_leave = status is None and rank.map.size > 1 and not engine.serves_windows()
            if may_leave and not engine.wait_until(lambda: rank.ended, None, SERVES_FOR):
                # Other ranks may be polling for this one, and must learn whether it has failed. So the interpreter
                # exits, and a C exit handler reports the status. The process still stays until the job ends.
                channel = os.dup(rank.admission.channel.socket.fileno())
                send_status_at_exit(channel, EXIT_STATUS, rank.admission.daemon_pid)
                self._status_follows = True
            else:
                self._serve_until(lambda: rank.ended)
            engine.drain()
            if (disagreement := reporting.find_disagreement()) is not None:
                self.fail(1, f"found that {disagreement}")
        rank.ended = True
        engine.stop("MPI has been finalized", False)
        self._close_paths()

    def _leave_the_rest_to_c(self, admission: joining.Admission) -> None:
        """The process stays until the job ends, as a library that is not finalized may need it to."""
        send_status_at_exit(os.dup(admission.channel.socket.fileno()), EXIT_STATUS, admission.daemon_pid)
        self._status_follows = self._rank.ended = True
        engine.stop("MPI has been finalized", False)
        self._close_paths()

    def _serve_until(self, condition: Callable[[], object]) -> None:
        while not condition():
            try:
                engine.wait_until(condition, "finished")
            except KeyboardInterrupt:  # the program has finished, and other ranks may still need this one
                pass

    def after_atexit_handlers(self) -> None:
        rank = self._rank
        if rank.finished or rank.forked:
            return
        if not rank.failed:
            self._prepare_to_finish()
        if rank.admission is not None:
            shutdown.keep_surviving_signals()
        engine.prepare_to_exit()

    def after_finalizers(self) -> None:
        rank = self._rank
        if rank.forked:
            return
        if rank.failed and rank.admission is not None and not rank.ended:
            engine.wait_until(lambda: self._job_goes_on is not None)
        if not rank.finished and (self._job_goes_on or not rank.failed):
            forked = joining.Forked.this_process()
            self._finish(None if forked is None else forked.exit_status, hurried=libraries.have_started())
        self._leave()

    def before_os_exit(self) -> None:
        """Completed sends must still arrive. The kernel may drop what is in the sockets of a process that is gone."""
        if self._rank.forked or self._rank.ended or self._rank.failed:
            return
        engine.wait_until(lambda: not engine.completed_sends_need_this_rank(), "in os._exit, for its buffered sends")
        for fd in engine.unconfirmed_sockets():  # one at a time: a message has room for only a few descriptors
            self._daemon.send(from_rank.keep_sockets(Fds([os.dup(fd)])))
        self._leave()

    def _leave(self) -> None:
        rank = self._rank
        if rank.admission is None or rank.admission.has_nursery or rank.forked or self._status_follows:
            return
        reporting.flush()
        self._daemon.send(from_rank.leaving())
        if rank.admission.daemon_pid:
            status = self._wait_for_daemon()
            if status and not rank.failed and rank.map.size == 1:  # a job that it spawned has failed
                shutdown.exit_at_once(status)

    def _wait_for_daemon(self) -> int:
        """A rank outlasts the daemon that it started, so that the daemon can write all of its output.

        Slurm kills a node's daemon with its last task, and a shell would print its prompt in the middle of the output.
        """
        try:
            pid = self._rank.admission.daemon_pid if self._rank.admission is not None else 0
            return max(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), 0) if pid else 0
        except ChildProcessError:  # the app has collected it
            return 0
