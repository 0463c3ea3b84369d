"""Keeping jobs that have met informed of each other: which ranks have departed, and when a job has ended."""

from __future__ import annotations

from pyrte.wire import handshake, requests, to_rank
from pyrte.wire.channel import encode
from pyrte.wire.protocol import HandlersWithSender, Malformed

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pyrte.daemon.ranks import JobTable, LocalJob
    from pyrte.jobmap import Contact, JobMap
    from pyrte.wire.dial import Dialer
    from pyrte.wire.handshake import Script
    from pyrte.wire.loop import Loop
    from pyrte.wire.records import Departure, JobNews, ToGateway
    from pyrte.wire.stream import Stream

END_DELAY = 0.3  # a job's last messages must be here, and its last process dead, before its end is known


class Watcher:
    """Another job's daemon, which is told what becomes of one of ours."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self._unsent: list[bytes] = []

    def tell(self, news: JobNews) -> None:
        self._unsent.append(handshake.frame(encode(news)))
        if len(self._unsent) == 1:
            self.stream.run(self._write(), lambda _: self.stream.await_close())

    def _write(self) -> Script[None]:
        while self._unsent:
            yield self._unsent[0]
            del self._unsent[0]


class NewsOfJobs:
    def __init__(
        self, loop: Loop, jobs: JobTable, dialer: Dialer, purposes: HandlersWithSender[ToGateway, Stream]
    ) -> None:
        self._loop, self._jobs, self._dialer = loop, jobs, dialer
        self._watched: dict[int, JobMap] = {}  # jobs of other daemons, by jobid, while they run
        self._departures: dict[int, dict[int, Departure]] = {}  # of those
        self._watchers: dict[str, list[Watcher]] = {}  # by the uid of our job
        self._news: HandlersWithSender[JobNews, Stream] = HandlersWithSender()
        self._news.on(to_rank.ranks_departed)(self._watched_ranks_departed)
        self._news.on(to_rank.other_job_ended)(self._watched_job_ended)
        purposes.on(requests.watch_job)(self._add_watcher)
        jobs.on_departures.append(self._own_ranks_departed)
        jobs.on_job_ended.append(self._own_job_ended)

    def map_of(self, jobid: int) -> JobMap | None:
        job = self._jobs.by_id.get(jobid)
        return job.map if job is not None else self._watched.get(jobid)

    def departures_of(self, jobid: int) -> dict[int, Departure]:
        job = self._jobs.by_id.get(jobid)
        return job.departures if job is not None else self._departures.get(jobid, {})

    def has_exited(self, name: int) -> bool:
        """Whether that rank's connections are known to have closed because it exited."""
        job, departures, vpid = self._jobs.by_id.get(name >> 32), self.departures_of(name >> 32), name & 0xFFFFFFFF
        return (vpid in departures and departures[vpid][1]) or (job is not None and vpid in job.closing)

    def _tell_ranks(self, uid: str, news: JobNews) -> None:
        for rank in self._jobs.ranks():
            if uid in rank.met_jobs:
                rank.send(news)

    def _tell_ranks_of_end(self, uid: str, news: JobNews) -> None:
        def tell() -> None:
            self._tell_ranks(uid, news)
            for rank in self._jobs.ranks():
                rank.met_jobs.discard(uid)

        self._loop.after(END_DELAY, tell)

    # Jobs of other daemons

    def watch(self, job: JobMap, contact: Contact) -> None:
        self._watched[job.jobid], self._departures[job.jobid] = job, {}

        def heard(stream: Stream, news: JobNews) -> None:
            try:
                self._news.dispatch(stream, news)
            except Malformed as error:
                self._watched_job_ended(stream, job.jobid, f"is out of reach (this job's daemon {error})", True)

        purpose = requests.watch_job(job.uid, job.jobid)
        self._dialer.subscribe(contact, purpose, heard, lambda _: self._stop_watching(job.jobid, "has died", True))

    def _watched_ranks_departed(self, _stream: Stream, jobid: int, departures: list[Departure]) -> None:
        self._departures[jobid].update((departure[0], departure) for departure in departures)
        self._tell_ranks(self._watched[jobid].uid, to_rank.ranks_departed(jobid, departures))

    def _watched_job_ended(self, stream: Stream, jobid: int, how: str, died: bool) -> None:
        stream.close()
        self._stop_watching(jobid, how, died)

    def _stop_watching(self, jobid: int, how: str, died: bool) -> None:
        del self._departures[jobid]
        self._tell_ranks_of_end(self._watched.pop(jobid).uid, to_rank.other_job_ended(jobid, how, died))

    # This daemon's own jobs

    def _add_watcher(self, stream: Stream, uid: str, jobid: int) -> None:
        stream.keep_alive(self._dialer.timeout)
        job, watcher = self._jobs.running(uid), Watcher(stream)
        watchers = self._watchers.setdefault(uid, []) if job is not None else []
        watchers.append(watcher)
        stream.failed = lambda _: watchers.remove(watcher)
        if job is None:
            watcher.tell(to_rank.other_job_ended(jobid, "has finished", died=False))
        else:
            watcher.tell(to_rank.ranks_departed(jobid, list(job.departures.values())))

    def _own_ranks_departed(self, job: LocalJob, departures: list[Departure]) -> None:
        news = to_rank.ranks_departed(job.map.jobid, departures)
        self._tell_ranks(job.map.uid, news)
        for watcher in list(self._watchers.get(job.map.uid, ())):
            watcher.tell(news)

    def _own_job_ended(self, job: LocalJob, died: bool) -> None:
        news = to_rank.other_job_ended(job.map.jobid, "has died" if died else "has finished", died)
        self._tell_ranks_of_end(job.map.uid, news)
        for watcher in list(self._watchers.pop(job.map.uid, ())):
            watcher.tell(news)
