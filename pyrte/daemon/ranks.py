"""A job's ranks on this node, from their start to their exit."""

from __future__ import annotations

import os
import resource
import signal

from pyrte._engine import Segment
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
        self.departures: dict[int, bool] = {}  # vpid -> whether its process is gone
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
        self.nursery: ServedChannel | None = None
        self.pipes: list[Pipe] = []
        self.text = bytearray()  # from faulthandler
        self.ready = self.finished = self.failed = self.exited = False
        self.calls: dict[int, Reply] = {}
        self.interests: set[str] = set()  # the uids of other jobs that it has met
        self._daemon = job.daemon
        self._local_pid = 0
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
        self.exited = True
        self.job.review()

    def join(self, channel: ServedChannel, hello: Message) -> None:
        daemon, job = self._daemon, self.job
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

    def send(self, message: Message, fds: Sequence[int] = ()) -> None:
        if self.channel is not None:
            self.channel.send(message, fds)
        else:
            self._unsent.append((message, fds))

    def signal(self, number: int, whole_group: bool = False) -> None:
        if self.exited:
            return
        if self.nursery is not None:
            self.nursery.send(("signal", int(number), (self.job.map.jobid, self.vpid), whole_group))
        else:
            self._signal_directly(number)

    def _signal_directly(self, number: int) -> None:
        if self._local_pid and self.channel is not None and self.channel.open:
            try:
                os.kill(self._local_pid, number)
            except ProcessLookupError:
                pass

    def dump_stack(self) -> None:
        """Only a rank that has joined has the handler. It need not be its nursery's child, but that of a wrapper."""
        if self._local_pid:
            self._signal_directly(STACK_SIGNAL)
        elif self.channel is not None and self.channel.open:
            self.signal(STACK_SIGNAL)

    def kill(self) -> None:
        if self.nursery is None and not self.exited:
            # Slurm would kill the daemon with the node's last task, perhaps before its report is written.
            self.exited = True
            self._daemon.at_exit.append(self._kill_unnursed)
            self.job.review()
        self.signal(signal.SIGKILL)

    def _kill_unnursed(self) -> None:
        if not self.failed:
            self._signal_directly(signal.SIGKILL)

    def _handle(self, message: Message, _: list[int]) -> None:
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
        self._daemon.meetings.dial(self, name)

    def _on_link_broke(self, name: int, text: str) -> None:
        self._daemon.loop.after(RETURN_DELAY, lambda: self._daemon.meetings.link_broke(self, name, text))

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

    def _on_failed(self, status: int, what: str, graceful: bool) -> None:
        """The rank ends the job; but after Ctrl-C the others get their time to save."""
        if self._stillborn(what):
            return
        if graceful and self._daemon.stopping:
            self._daemon.tree.route(ROOT, ("status", status, f"{self} {what}"))
            self._depart(left=True)
        else:
            self.failed = True
            self._daemon.fail(status, f"{self} {what}" if what else "")

    def _on_finished(self, status: int) -> None:
        if self._stillborn(f"exited with status {status}"):
            return
        self._report_status(status)
        self.finished = True
        self._daemon.modex.rank_finished(self)
        self._daemon.meetings.rank_finished(self)
        self.job.review()

    def _on_settled(self) -> None:
        self._depart(left=False)

    def _on_leaving(self) -> None:
        if self.nursery is None:
            self.exit(0)

    def _on_closed(self) -> None:
        for number in list(self.calls):
            self._on_withdraw(number)
        if self.nursery is None and not self.exited:
            if not self.job.ended and not self._daemon.stopping:
                alone = self._daemon.setup.mode == ALONE  # whoever started it sees how it ended
                self._daemon.fail(1, "" if alone else f"{self} died{self._last_words()}")
            self.exit(0)

    def _last_words(self) -> str:
        return ":\n" + self.text.decode(errors="replace").rstrip() if self.text else ""

    def _report_status(self, status: int) -> None:
        if status:
            text = f"{self} exited with status {status}" if self.job.map.size > 1 or self.job.spawned else ""
            self._daemon.tree.route(ROOT, ("status", status, text))

    def _depart(self, left: bool) -> None:
        if not self.job.ended:
            self._daemon.tree.route(ROOT, ("departing", self.job.map.jobid, self.vpid, left))

    def exit(self, code: int) -> None:
        """The process has ended: with an exit status, or by the signal -code."""
        daemon = self._daemon
        if self.exited:
            return
        if self.channel is not None:
            self.channel.read()
        self.exited = True
        status = code if code >= 0 else 128 - code
        how = f"exited with status {code}" if code >= 0 else f"was killed by {signal_name(-code)}"
        if daemon.aborting or self.job.cancelled or self.failed or self._stillborn(how):
            pass
        elif (code < 0 or not self.finished) and code and not (daemon.stopping and code != -signal.SIGKILL):
            self.failed = True
            hint = " (by the out-of-memory killer, perhaps)" if code == -signal.SIGKILL else ""
            daemon.fail(status, f"{self} {how}{hint}{self._last_words()}")
        else:
            if code < 0:
                daemon.tree.route(ROOT, ("status", status, f"{self} {how}{self._last_words()}"))
            self._on_finished(max(code, 0))
            self._depart(left=True)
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
