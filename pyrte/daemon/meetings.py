"""What it takes for jobs to meet: ports, and news of each other's end."""

from __future__ import annotations

from pyrte import error_classes, home
from pyrte.daemon.reply import Reply
from pyrte.jobmap import JobMap
from pyrte.wire import handshake
from pyrte.wire.channel import decode, encode
from pyrte.wire.tree import ROOT

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from pyrte.daemon.node import Daemon
    from pyrte.daemon.ranks import Departure, Rank
    from pyrte.jobmap import Contact
    from pyrte.wire.dial import Unreachable
    from pyrte.wire.handshake import Script
    from pyrte.wire.stream import Stream

    Message = tuple[Any, ...]

END_DELAY = 0.3  # a job's last messages must be here, and its last process dead, before its end is known


class Watcher:
    """Another job's daemon, which is told what becomes of one of ours."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self._unsent: list[bytes] = []

    def tell(self, message: Message) -> None:
        self._unsent.append(handshake.frame(encode(message)))
        if len(self._unsent) == 1:
            self.stream.run(self._write(), lambda _: self.stream.await_close())

    def _write(self) -> Script[None]:
        while self._unsent:
            yield self._unsent[0]
            del self._unsent[0]


class Port:
    def __init__(self, owner: Rank) -> None:
        self.owner = owner
        self.waiting: dict[str, list[tuple[bool, Any, Reply]]] = {}  # by topic: (side, offer, reply)


class Meetings:
    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon
        self._foreign: dict[int, JobMap] = {}  # by jobid, while they run
        self._departures: dict[int, dict[int, Departure]] = {}
        self._watchers: dict[str, list[Watcher]] = {}  # by the uid of our job
        self._ports: dict[str, Port] = {}
        self._files: dict[str, tuple[str, bytes]] = {}  # path -> (job's uid, how the record starts)
        daemon.offer(
            meet=self._meet, memory=self._memory, alive=self._alive, relay=self._relay, spawn=self._spawn,
            open_port=self._open_port, close_port=self._close_port, rendezvous=self._rendezvous, own_file=self.own_file,
            disown_file=self._disown_file,
        )  # fmt: skip
        daemon.at_exit.append(self._remove_files)

    def map_of(self, jobid: int) -> JobMap | None:
        job = self._daemon.jobs.by_id.get(jobid)
        return job.map if job is not None else self._foreign.get(jobid)

    def has_left(self, name: int) -> bool:
        """Whether that rank's connections are known to have closed because it exited."""
        job = self._daemon.jobs.by_id.get(name >> 32)
        departures = job.departures if job is not None else self._departures.get(name >> 32, {})
        vpid = name & 0xFFFFFFFF
        return (vpid in departures and departures[vpid][1]) or (job is not None and vpid in job.closing)

    # Other jobs

    def _own_job(self, uid: str) -> Any:
        return next((job for job in self._daemon.jobs.by_id.values() if job.map.uid == uid and not job.ended), None)

    def _alive(self, reply: Reply, uid: str) -> None:
        reply(self._own_job(uid) is not None)

    def _memory(self, reply: Reply, uid: str) -> None:
        job = self._own_job(uid)
        if job is None:
            reply.fail(error_classes.ERR_PROC_ABORTED, "the other job has ended")
        else:
            reply(*job.shared_memory())

    def _relay(self, reply: Reply, contact: Contact, request: Message) -> None:
        """Make a rank's request of the daemon of another job."""

        def done(stream: Stream, outcome: tuple[int, Any]) -> None:
            fds, stream.fds = stream.fds, []
            stream.close()
            reply(outcome[1], fds, outcome[0])

        def failed(error: Unreachable) -> None:
            reply.fail(error_classes.ERR_PROC_ABORTED if error.gone else error_classes.ERR_OTHER, str(error))

        race = self._daemon.gateway.dialer.call(contact, request, done, failed)
        reply.on_withdrawal = race.cancel

    def _meet(self, reply: Reply, jobid: int, vpid: int, wire: Message) -> None:
        """A rank is about to talk to another job: it needs that job's memory here, and news of its end."""
        rank, job = self._daemon.jobs.by_id[jobid].ranks[vpid], JobMap(*wire)
        known = self.map_of(job.jobid)
        if known is not None and known.uid != job.uid:
            reply.fail(error_classes.ERR_OTHER, job.describe_clash())
            return
        rank.interests.add(job.uid)

        def met(error: int, memory: Any, fds: Any) -> None:
            own = self._daemon.jobs.by_id.get(job.jobid)
            departures = own.departures if own is not None else self._departures.get(job.jobid, {})
            reply(memory if error else (memory, list(departures.values())), fds, error)

        if job.family == rank.job.map.family:
            self._memory(Reply(met), job.uid)
            return
        here = next((node for node in job.nodes if node["node"] == self._daemon.record["node"]), None)
        if known is None:
            self._watch(job, here or job.nodes[self._daemon.index % len(job.nodes)])
        if here is None:
            met(error_classes.SUCCESS, {"vpids": [], "crowded": False}, ())
        else:
            self._relay(Reply(met), here, ("memory", job.uid))

    def _watch(self, job: JobMap, contact: Contact) -> None:
        self._foreign[job.jobid], self._departures[job.jobid] = job, {}

        def ended(how: str, died: bool) -> None:
            del self._foreign[job.jobid], self._departures[job.jobid]
            self._tell_ranks_later(job, how, died)

        def heard(stream: Stream, news: Message) -> None:
            if news[0] == "job_ended":
                stream.close()
                ended(*news[2:])
                return
            self._departures[job.jobid].update((departure[0], departure) for departure in news[2])
            self._tell_ranks(job.uid, news)
            stream.run(
                handshake.read_frame(), lambda data: self._daemon.loop.after(0, lambda: heard(stream, decode(data)))
            )

        self._daemon.gateway.dialer.call(
            contact, ("watch", job.uid, job.jobid), heard, lambda _: ended("has died", True), patient=True
        )

    def add_watcher(self, stream: Stream, uid: str, jobid: int) -> None:
        job, watcher = self._own_job(uid), Watcher(stream)
        watchers = self._watchers.setdefault(uid, []) if job is not None else []
        watchers.append(watcher)
        stream.failed = lambda _: watchers.remove(watcher)
        watcher.tell(
            ("job_ended", jobid, "has finished", False)
            if job is None
            else ("departed", jobid, list(job.departures.values()))
        )

    def _tell_ranks(self, uid: str, news: Message) -> None:
        for rank in self._daemon.jobs.ranks():
            if uid in rank.interests:
                rank.send(news)
                if news[0] == "job_ended":
                    rank.interests.discard(uid)

    def _tell_ranks_later(self, job: JobMap, how: str, died: bool) -> None:
        self._daemon.loop.after(END_DELAY, lambda: self._tell_ranks(job.uid, ("job_ended", job.jobid, how, died)))

    def announce(self, uid: str, news: Message) -> None:
        self._tell_ranks(uid, news)
        for watcher in list(self._watchers.get(uid, ())):
            watcher.tell(news)

    def job_ended(self, job: JobMap, how: str, died: bool) -> None:
        self._remove_files(job.uid)
        self._tell_ranks_later(job, how, died)
        for watcher in list(self._watchers.pop(job.uid, ())):
            watcher.tell(("job_ended", job.jobid, how, died))

    def _spawn(self, reply: Reply, *request: Any) -> None:
        self._daemon.ask(ROOT, ("plan_spawn", *request), reply)

    # Ports

    def _open_port(self, reply: Reply, jobid: int, vpid: int, port: str) -> None:
        self._daemon.gateway.expose()
        self._ports[port] = Port(self._daemon.jobs.by_id[jobid].ranks[vpid])
        reply(self._daemon.record)

    def _close_port(self, reply: Reply, port: str) -> None:
        reply(port in self._ports)
        self._close(port)

    def _close(self, port: str) -> None:
        for queue in self._ports.pop(port).waiting.values() if port in self._ports else ():
            for _, _, reply in queue:
                reply.fail(error_classes.ERR_PORT, "the port was closed")

    def rank_finished(self, rank: Rank) -> None:
        for name in [name for name, port in self._ports.items() if port.owner is rank]:
            self._close(name)

    def _rendezvous(self, reply: Reply, port: str, topic: str, side: bool, offer: Any) -> None:
        """Pair a caller with the first that waits on the other side, and give each the other's offer."""
        if port not in self._ports:
            reply.fail(error_classes.ERR_PORT, "the port is closed")
            return
        waiting = self._ports[port].waiting
        queue = [entry for entry in waiting.pop(topic, ()) if entry[2].wanted]
        if queue and queue[0][0] != side:
            _, theirs, their_reply = queue.pop(0)
            their_reply(offer)
            reply(theirs)
        else:
            queue.append((side, offer, reply))
            reply.on_withdrawal = lambda: any(entry[2].wanted for entry in waiting[topic]) or waiting.pop(topic)
        if queue:
            waiting[topic] = queue

    # Records in ~/.pyrte that go when their job does

    def own_file(self, reply: Reply | None, uid: str, path: str, beginning: bytes) -> None:
        self._files[path] = uid, beginning
        if reply is not None:
            reply()

    def _disown_file(self, reply: Reply, path: str, beginning: bytes) -> None:
        if path in self._files and self._files[path][1] == beginning:
            del self._files[path]
        reply()

    def _remove_files(self, uid: str | None = None) -> None:
        for path, (owner, beginning) in list(self._files.items()):
            if uid in (None, owner):
                del self._files[path]
                home.remove_if_starts_with(path, beginning)
