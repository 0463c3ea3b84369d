"""A job's ranks on this node, from their start to their exit."""

from __future__ import annotations

import os
import resource
import select
import signal

from pyrte._engine import Segment, unacknowledged_bytes
from pyrte._linux import memory_file
from pyrte.daemon.reply import Reply
from pyrte.daemon.setup import ALONE, LAUNCHED
from pyrte.errors import PyrteError
from pyrte.wire.channel import STACK_SIGNAL, peer_process
from pyrte.wire.tree import ROOT

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import Any

    from pyrte.daemon.node import Daemon
    from pyrte.daemon.output import Pipe
    from pyrte.jobmap import JobMap
    from pyrte.placement.plan import Placed
    from pyrte.wire.channel import ServedChannel

    Message = tuple[Any, ...]
    Departure = tuple[int, bool, bool]  # a rank that will send nothing more: vpid, whether it is gone, and has failed

LONGEST_TEXT = 1 << 20
STRAGGLERS = 0.2  # how long a rank's children may keep its pipes open
RETURN_DELAY = 1.0  # a broken link is usually a death, whose own report says more


def signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")


class LocalJob:
    """A job as one daemon knows it, whether or not it has ranks here."""

    def __init__(self, daemon: Daemon, job_map: JobMap, details: dict[str, Any], spawned: bool) -> None:
        self.daemon = daemon
        self.map = job_map
        self.details = details
        self.spawned = spawned
        self.ranks: dict[int, Rank] = {}
        self.segment = -1
        self._no_segment: str | None = None
        self.crowded = self.ended = self.cancelled = False
        self.departures: dict[int, Departure] = {}  # by vpid
        self.closing: set[int] = set()  # ranks that have exited, but whose last bytes are still on their way
        self._member = any(node["daemon"] == daemon.index for node in job_map.nodes)
        self._unreported = {"ready", "finished", "exited"} if spawned else {"finished", "exited"}
        self._errors: list[str] = []

    def populate(self, placed: list[Placed]) -> None:
        # A socket and two pipes each, and a few for the daemon itself.
        needed, limit = (
            3 * (len(placed) + len(self.daemon.jobs.ranks())) + 40,
            resource.getrlimit(resource.RLIMIT_NOFILE)[0],
        )
        if needed > limit:
            text = f"{len(placed)} ranks on {self.daemon.host} need {needed} open files, but `ulimit -n` allows {limit}"
            if not self.spawned:
                raise PyrteError(text)
            self.spawn_failed(text)
            return
        self.ranks = {vpid: Rank(self, vpid, program, cpus) for vpid, program, cpus in placed}
        sharing: dict[int, int] = {}
        for rank in self.daemon.jobs.ranks():
            sharing[rank.cpus] = sharing.get(rank.cpus, 0) + 1
        self.crowded = sum(sharing.values()) > self.daemon.jobs.cpus.bit_count() or any(
            count > cpus.bit_count() for cpus, count in sharing.items()
        )
        segment = memory_file(f"pyrte-{self.map.jobid:08x}")
        os.fchmod(segment, 0o600)
        try:
            Segment(os.dup(segment), len(placed))  # the ranks have the same limits, and must all decide alike
            self.segment = segment
        except OSError as error:
            os.close(segment)
            self._no_segment = f"cannot map shared memory: {error.strerror} (see `ulimit -v` and `ulimit -f`)"

    def shared_memory(self) -> tuple[dict[str, Any], list[int]]:
        """What a rank needs to reach this job's ranks here: a description, and the segment."""
        description = {"vpids": list(self.ranks), "crowded": self.crowded, "failure": self._no_segment}
        return description, [] if self.segment < 0 else [os.dup(self.segment)]

    def review(self) -> None:
        """Tell the root of each stage that all ranks here have reached."""
        ranks = self.ranks.values()
        stages: dict[str, Callable[[], bool]] = {
            "ready": lambda: bool(self._errors) or all(rank.ready for rank in ranks),
            "finished": lambda: all(rank.finished for rank in ranks) and not (self.daemon.aborting or self._errors),
            "exited": lambda: all(rank.exited and not rank.pipes for rank in ranks),
        }
        for stage, reached in stages.items():
            if self._member and stage in self._unreported and reached():
                self._unreported.discard(stage)
                self.daemon.tree.fence(stage, self.map.jobid, 0, self._errors[:1] if stage == "ready" else [])

    def spawn_failed(self, text: str) -> None:
        self._errors.append(text)

    def cancel(self) -> None:
        self.cancelled = True
        for rank in self.ranks.values():
            rank.kill()

    def end(self) -> None:
        self.ended = True
        for rank in self.ranks.values():
            rank.send(("end",))
            rank.release_if_lingering()
        if self.segment >= 0:
            os.close(self.segment)
            self.segment = -1


class Rank:
    def __init__(self, job: LocalJob, vpid: int, program: int, cpus: int) -> None:
        self.job = job
        self.vpid = vpid
        self.program = program
        self.cpus = cpus
        self.pid = 0  # as the rank sees it
        self.channel: ServedChannel | None = None
        self.first_channel: ServedChannel | None = None  # of the process that the nursery forked, until it joins
        self.nursery: ServedChannel | None = None
        self.pipes: list[Pipe] = []
        self.text = bytearray()  # from faulthandler
        self.ready = self.finished = self.failed = self.exited = False
        self.gone = False  # it no longer answers; its process may still be there
        self.has_child_with_mpi = False  # which had to be a world of one, because the rank was reserved
        self.calls: dict[int, Reply] = {}
        self.interests: set[str] = set()  # the uids of other jobs that it has met
        self._daemon = job.daemon
        self._local_pid = 0
        self._returned = False  # its program has ended in an orderly way, without ever importing MPI
        self._lingers = False
        self._kept_sockets: list[int] = []
        self._unsent: list[tuple[Message, Sequence[int]]] = []

    @property
    def label(self) -> str:
        return f"{self.job.map.jobid:08x}.{self.vpid}" if self.job.spawned else str(self.vpid)

    def __str__(self) -> str:
        of_job = f" of spawned job {self.job.map.jobid:08x}" if self.job.spawned else ""
        return f"rank {self.vpid}{of_job} on {self._daemon.host}"

    def start(self, nursery: ServedChannel) -> None:
        daemon, job = self._daemon, self.job
        launched = daemon.setup.mode == LAUNCHED
        reads_stdin = self.vpid == 0 and not job.spawned
        piped = (launched or daemon.options.tag_output) and daemon.options.output_dir is None
        self.nursery = nursery
        order = {
            "socket": daemon.setup.socket_name,
            "jobid": job.map.jobid,
            "vpid": self.vpid,
            "label": self.label,
            "size": job.map.size,
            "local": list(job.ranks),
            "cpus": self.cpus,
            "program": job.details["programs"][self.program] if job.details["programs"] else None,
            "pipes": [0] * (launched and reads_stdin and daemon.index != ROOT) + [1, 2] * piped,
            "reads_stdin": reads_stdin,
            "own_group": launched,  # Slurm tracks and signals a task by its process group
        }
        nursery.send(("start", order))

    def could_not_start(self, reason: str) -> None:
        if self.job.spawned:
            self.job.spawn_failed(f"{self} could not be started: {reason}")
        else:
            self._daemon.fail(1, f"{self} could not be started: {reason}")
        self.exited = self.gone = True
        self.job.review()

    def attend(self, channel: ServedChannel, hello: Message) -> None:
        """Hear of stacks and failures from a process that may never import MPI, or may leave that to another."""

        def handle(message: Message, fds: list[int]) -> None:
            if message[0] == "join":
                self.join(channel, message)
            elif message[0] in ("text", "failed", "returned") and self.channel is None:
                self._handle(message, fds)

        self.first_channel, channel.handle = channel, handle
        self._local_pid = peer_process(channel.socket) or 0

    def join(self, channel: ServedChannel, hello: Message) -> bool:
        """Returns whether that process is the rank: the first that asks is."""
        daemon, job = self._daemon, self.job
        if self.channel is not None or self.gone:
            channel.send(("refused", "claimed", self.pid))
            return False
        self.channel, self.pid = channel, hello[3]
        self._local_pid = (peer_process(channel.socket) or 0) if channel.open else 0
        channel.handle = self._handle
        memory, fds = job.shared_memory()
        welcome = {
            "map": job.map.to_wire(),
            "memory": memory,
            "node": daemon.record["id"],
            "cpus": self.cpus,
            "options": vars(daemon.options),
            "appnum": self.program,
            "universe": job.details["universe"],
            "parent": job.details["parent"],
        }
        channel.send(("welcome", welcome), fds)
        for message, fds_to_give in self._unsent:
            channel.send(message, fds_to_give)
        self._unsent.clear()
        daemon.modex.rank_joined(self)
        return True

    def send(self, message: Message, fds: Sequence[int] = ()) -> None:
        if self.channel is not None:
            self.channel.send(message, fds)
        elif not self.gone:
            self._unsent.append((message, fds))

    def signal(self, number: int, whole_group: bool = False) -> None:
        if self.exited:
            return
        if self.nursery is not None:
            self.nursery.send(("signal", int(number), (self.job.map.jobid, self.vpid), whole_group))
        else:
            self._signal_directly(number)

    @property
    def _is_connected(self) -> bool:
        channel = self.channel or self.first_channel
        return channel is not None and channel.open

    def _signal_directly(self, number: int) -> None:
        if self._local_pid and self._is_connected:
            try:
                os.kill(self._local_pid, number)
            except ProcessLookupError:
                pass

    def dump_stack(self) -> None:
        """Only a connected process has the handler. That may be the child of a wrapper, not of the nursery."""
        if self._local_pid:
            self._signal_directly(STACK_SIGNAL)
        elif self._is_connected:
            self.signal(STACK_SIGNAL)

    def kill(self) -> None:
        if self.nursery is None and not self.exited:
            # Slurm would kill the daemon with the node's last task, perhaps before its report is written.
            self.exited = self.gone = True
            self._daemon.at_exit.append(self._kill_unnursed)
            self.job.review()
        self.signal(signal.SIGKILL)

    def _kill_unnursed(self) -> None:
        if not self.failed:
            self._signal_directly(signal.SIGKILL)

    def _handle(self, message: Message, fds: list[int]) -> None:
        self._kept_sockets += fds
        getattr(self, f"_on_{message[0]}")(*message[1:])

    def _on_call(self, number: int, *request: Any) -> None:
        def answer(error: int, value: Any, fds: Sequence[int]) -> None:
            self.calls.pop(number, None)
            self.send(("reply", number, error, value), fds)

        self.calls[number] = Reply(answer)
        self._daemon.serve(self.calls[number], request)

    def _on_withdraw(self, number: int) -> None:
        if number in self.calls:
            self.calls.pop(number).withdraw()

    def _on_text(self, text: bytes) -> None:
        if len(self.text) < LONGEST_TEXT:
            self.text += text

    def _on_ready(self) -> None:
        self.ready = True
        self.job.review()

    def _on_dial(self, name: int) -> None:
        self._daemon.dials.dial(self, name)

    def _on_link_broke(self, name: int, text: str) -> None:
        self._daemon.loop.after(RETURN_DELAY, lambda: self._daemon.dials.link_broke(self, name, text))

    def _on_idle(self, wave: int, state: Message) -> None:
        self._daemon.diagnosis.rank_idle(self, wave, state)

    def _on_connections(self, entries: list[Message]) -> None:
        self._daemon.tree.route(ROOT, ("connections", self.job.map.jobid, self.vpid, entries))

    def _stillborn(self, how: str) -> bool:
        """A spawned rank that ends before it has met its parent fails the spawn, not the parent's job."""
        if self.job.spawned and not self.ready:
            self.job.spawn_failed(f"before it imported MPI, {self} {how}")
            self.job.review()
        return self.job.spawned and not self.ready

    def abort(self, status: int, what: str) -> None:
        """End the job for a process that is not, or not yet, the rank."""
        if not self._stillborn(what):
            self._daemon.fail(status, f"{self} {what}")

    def _on_failed(self, status: int, what: str, graceful: bool) -> None:
        """The rank ends the job; but after Ctrl-C or a deadlock the others get their time to save."""
        job_goes_on = graceful and self._daemon.stopping
        self.send(("verdict", job_goes_on))
        if self._stillborn(what):
            return
        if job_goes_on:
            self._daemon.tree.route(ROOT, ("status", status, f"{self} {what}"))
        else:
            self.failed = True
            self._daemon.fail(status, f"{self} {what}" if what else "")

    def _on_returned(self) -> None:
        self._returned = True

    def _on_finishing(self, status: int, cause: str) -> None:
        if cause:
            self._daemon.tree.route(ROOT, ("suspect", str(self), cause))
        if not self._stillborn(f"exited with status {status}"):
            self._report_status(status)

    def _on_finished(self) -> None:
        if self.ready or not self.job.spawned:
            self.finished = True
            self._daemon.modex.rank_finished(self)
            self._daemon.meetings.rank_finished(self)
            self.job.review()

    def _on_settled(self, failing: bool) -> None:
        self._depart(failing)

    def _on_keep_socket(self) -> None:
        """It is about to exit. The socket is in `_kept_sockets`, until its peer has all that was written to it."""
        if len(self._kept_sockets) == 1:
            self._daemon.tree.broadcast(("closing", self.job.map.jobid, self.vpid))

    def _on_exit_status(self, status: int) -> None:
        """Its interpreter is gone, and its process waits for the job's end."""
        self.gone = self._lingers = True
        if self.nursery is None:
            self.exit(status)
        else:
            self._report_status(status)
            self._depart(bool(status))
            self._daemon.diagnosis.review()
        self.release_if_lingering()

    def release_if_lingering(self) -> None:
        if self._lingers and self.job.ended and self.channel is not None:
            self.channel.close()

    def _on_leaving(self) -> None:
        if self.nursery is None:
            self._returned = True
            self.exit(0)

    def _on_closed(self) -> None:
        for number in list(self.calls):
            self._on_withdraw(number)
        if self.nursery is None and not self.exited:
            if not (self.job.ended or self._daemon.stopping or self._returned):
                alone = self._daemon.setup.mode == ALONE  # whoever started it sees how it ended
                self._daemon.fail(1, "" if alone else f"{self} died{self._last_words()}")
            self.exit(0)

    def _last_words(self) -> str:
        return ":\n" + self.text.decode(errors="replace").rstrip() if self.text else ""

    def _report_status(self, status: int) -> None:
        if status:
            text = f"{self} exited with status {status}" if self.job.map.size > 1 or self.job.spawned else ""
            self._daemon.tree.route(ROOT, ("status", status, text))

    def _depart(self, failed: bool) -> None:
        if not self.job.ended:
            self._daemon.tree.route(ROOT, ("departing", self.job.map.jobid, (self.vpid, self.gone, failed)))

    def _is_still_sending(self) -> bool:
        for fd in list(self._kept_sockets):
            poller = select.poll()
            poller.register(fd, 0)  # reports only a broken connection
            if self._daemon.aborting or poller.poll(0) or not unacknowledged_bytes(fd):
                self._kept_sockets.remove(fd)
                os.close(fd)
        return bool(self._kept_sockets)

    def exit(self, code: int) -> None:
        """The process has ended: with an exit status, or by the signal -code."""
        daemon = self._daemon
        for channel in (self.first_channel, self.channel):
            if channel is not None and not self.exited:
                channel.read()
        if self.exited:
            return
        if self._is_still_sending():
            daemon.loop.after(0.02, lambda: self.exit(code))
            return
        self.exited = self.gone = True
        status = code if code >= 0 else 128 - code
        how = f"exited with status {code}" if code >= 0 else f"was killed by {signal_name(-code)}"
        orderly = code == 0 or (code > 0 and (self.finished or self._returned))
        if daemon.aborting or self.job.cancelled or self.failed or self._stillborn(how):
            pass
        elif not orderly and not (daemon.stopping and code != -signal.SIGKILL):
            self.failed = True
            hint = " (by the out-of-memory killer, perhaps)" if code == -signal.SIGKILL else ""
            daemon.fail(status, f"{self} {how}{hint}{self._last_words()}")
        elif self.has_child_with_mpi and self.channel is None and not code:
            daemon.fail(
                1,
                f"{self} never imported MPI, but its child did, and was a world of one. A program that has an import "
                "of mpi4py or pyrte keeps the rank for itself: start the child by exec, or from a script without one",
            )
        else:
            if code < 0:
                daemon.tree.route(ROOT, ("status", status, f"{self} {how}{self._last_words()}"))
            self._report_status(max(code, 0))
            self._on_finished()
            self._depart(bool(code))
        for _, fds in self._unsent:
            for fd in fds:
                os.close(fd)
        self._unsent.clear()
        if self.pipes:
            daemon.loop.after(STRAGGLERS, self._close_pipes)
        daemon.diagnosis.review()
        self.job.review()

    def _close_pipes(self) -> None:
        while self.pipes:
            self.pipes[0].close()
