"""How a rank on this node ends, and what that means for its job."""

from __future__ import annotations

import os
import select
import signal

from pyrte._engine import unacknowledged_bytes
from pyrte.daemon.setup import ALONE
from pyrte.wire import from_rank, in_tree, to_rank
from pyrte.wire.channel import closed, interpreter_gone

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pyrte.daemon.node import Node
    from pyrte.daemon.ranks import JobTable, Rank
    from pyrte.wire.protocol import Fds
    from pyrte.wire.records import PathReport

PIPES_STAY_OPEN = 0.2  # how long a rank's children may keep its pipes open


def signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")


def _crash_report(rank: Rank) -> str:
    return ":\n" + rank.text.decode(errors="replace").rstrip() if rank.text else ""


def _fails_spawn(rank: Rank, how: str) -> bool:
    """A spawned rank that ends before it has met its parent fails the spawn, not the parent's job."""
    if not rank.job.spawned or rank.ready:
        return False
    rank.job.spawn_errors.append(f"before it imported MPI, {rank} {how}")
    rank.job.report_progress()
    return True


def _close_pipes(rank: Rank) -> None:
    while rank.pipes:
        rank.pipes[0].close()


class Exits:
    def __init__(self, node: Node, jobs: JobTable) -> None:
        self._node = node
        self._jobs = jobs
        jobs.messages.on(from_rank.failed)(self._failed)
        jobs.messages.on(from_rank.returned)(self._returned)
        jobs.messages.on(from_rank.finishing)(self._finishing)
        jobs.messages.on(from_rank.connections)(self._connections)
        jobs.messages.on(from_rank.finished)(self._finished)
        jobs.messages.on(from_rank.all_sent)(self._depart)
        jobs.messages.on(from_rank.keep_sockets)(self._keep_sockets)
        jobs.messages.on(from_rank.leaving)(self._leaving)
        jobs.messages.on(interpreter_gone)(self._interpreter_gone)
        jobs.messages.on(closed)(self._closed)

    def not_started(self, rank: Rank, reason: str) -> None:
        if rank.job.spawned:
            rank.job.spawn_errors.append(f"{rank} could not be started: {reason}")
        else:
            self._node.fail(1, f"{rank} could not be started: {reason}")
        rank.exited = rank.gone = True
        rank.job.report_progress()

    def abort(self, rank: Rank, status: int, what: str) -> None:
        """End the job for a process that is not, or not yet, the rank."""
        if not _fails_spawn(rank, what):
            self._node.fail(status, f"{rank} {what}")

    def _failed(self, rank: Rank, status: int, what: str, graceful: bool) -> None:
        """The rank ends the job; but after Ctrl-C or a deadlock the others get their time to save."""
        job_goes_on = graceful and self._node.stopping
        rank.send(to_rank.failure_noted(job_goes_on))
        if _fails_spawn(rank, what):
            return
        if job_goes_on:
            self._note_status(status, f"{rank} {what}")
        else:
            rank.failed = True
            self._node.fail(status, f"{rank} {what}" if what else "")

    def _returned(self, rank: Rank) -> None:
        rank.returned = True

    def _finishing(self, rank: Rank, status: int, cause: str) -> None:
        if cause:
            self._node.tree.tell_root(in_tree.likely_cause(str(rank), cause))
        if not _fails_spawn(rank, f"exited with status {status}"):
            self._report_exit_status(rank, status)

    def _connections(self, rank: Rank, paths: list[PathReport]) -> None:
        self._node.tree.tell_root(in_tree.rank_connections(rank.job.map.jobid, rank.vpid, paths))

    def _finished(self, rank: Rank) -> None:
        if rank.ready or not rank.job.spawned:
            rank.finished = True
            for hook in self._jobs.on_rank_finished:
                hook(rank)
            rank.job.report_progress()

    def _keep_sockets(self, rank: Rank, fds: Fds) -> None:
        if not rank.kept_sockets:
            self._node.tree.broadcast(in_tree.rank_closing(rank.job.map.jobid, rank.vpid))
        rank.kept_sockets += fds

    def _interpreter_gone(self, rank: Rank, status: int) -> None:
        rank.gone = rank.awaits_job_end = True
        if rank.nursery is None:
            self.exited(rank, status)
        else:
            self._report_exit_status(rank, status)
            self._depart(rank, bool(status))
            self._announce_gone(rank)
        rank.release_if_job_ended()

    def _leaving(self, rank: Rank) -> None:
        if rank.nursery is None:
            rank.returned = True
            self.exited(rank, 0)

    def _closed(self, rank: Rank) -> None:
        rank.withdraw_all()
        if rank.nursery is None and not rank.exited:
            if not (rank.job.ended or self._node.stopping or rank.returned):
                alone = self._node.mode == ALONE  # whoever started it sees how it ended
                self._node.fail(1, "" if alone else f"{rank} died{_crash_report(rank)}")
            self.exited(rank, 0)

    def _note_status(self, status: int, text: str) -> None:
        self._node.tree.tell_root(in_tree.exit_status(status, text, always=False))

    def _report_exit_status(self, rank: Rank, status: int) -> None:
        for hook in self._jobs.on_rank_leaving:
            hook(rank, status)
        if status:
            worth_saying = rank.job.map.size > 1 or rank.job.spawned
            self._note_status(status, f"{rank} exited with status {status}" if worth_saying else "")

    def _depart(self, rank: Rank, failing: bool) -> None:
        if not rank.job.ended:
            self._node.tree.tell_root(in_tree.rank_departed(rank.job.map.jobid, (rank.vpid, rank.gone, failing)))

    def _announce_gone(self, rank: Rank) -> None:
        for hook in self._jobs.on_rank_gone:
            hook(rank)

    def _is_still_sending(self, rank: Rank) -> bool:
        for fd in list(rank.kept_sockets):
            poller = select.poll()
            poller.register(fd, 0)  # reports only a broken connection
            if self._node.aborting or poller.poll(0) or not unacknowledged_bytes(fd):
                rank.kept_sockets.remove(fd)
                os.close(fd)
        return bool(rank.kept_sockets)

    def exited(self, rank: Rank, code: int) -> None:
        """The process has ended: with an exit status, or by the signal -code."""
        # The nursery's word may have overtaken the rank's own last messages, which say how to take the exit.
        for channel in (rank.first_channel, rank.channel):
            if channel is not None and not rank.exited:
                channel.read()
        for read in list(rank.library_readers):
            read()
        if rank.exited:
            return
        if self._is_still_sending(rank):
            self._node.loop.after(0.02, lambda: self.exited(rank, code))
            return
        rank.exited = rank.gone = True
        self._judge(rank, code)
        rank.discard_unsent()
        if rank.pipes:
            self._node.loop.after(PIPES_STAY_OPEN, lambda: _close_pipes(rank))
        self._announce_gone(rank)
        rank.job.report_progress()

    def _judge(self, rank: Rank, code: int) -> None:
        node, status = self._node, code if code >= 0 else 128 - code
        how = f"exited with status {code}" if code >= 0 else f"was killed by {signal_name(-code)}"
        orderly = code == 0 or (code > 0 and (rank.finished or rank.returned))
        if node.aborting or rank.job.cancelled or rank.failed or _fails_spawn(rank, how):
            return
        if not orderly and not (node.stopping and code != -signal.SIGKILL):
            rank.failed = True
            hint = " (by the out-of-memory killer, perhaps)" if code == -signal.SIGKILL else ""
            node.fail(status, f"{rank} {how}{hint}{_crash_report(rank)}")
        elif rank.has_child_with_mpi and rank.channel is None and not code:
            node.fail(
                1,
                f"{rank} never imported MPI, but its child did, and was a world of one. A program that has an import "
                "of mpi4py or pyrte keeps the rank for itself: start the child by exec, or from a script without one",
            )
        else:
            if code < 0:
                self._note_status(status, f"{rank} {how}{_crash_report(rank)}")
            self._report_exit_status(rank, max(code, 0))
            self._finished(rank)
            self._depart(rank, bool(code))
