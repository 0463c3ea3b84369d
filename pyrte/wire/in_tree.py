"""What a job's daemons tell each other through their tree."""

# mypy: disable-error-code="empty-body"
from __future__ import annotations

from pyrte.wire.protocol import message

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pyrte.jobmap import JobWire, Placed
    from pyrte.wire.records import (
        BlockedRank,
        Chunk,
        Contribution,
        Departure,
        JobDetails,
        NodeReport,
        PathReport,
        RankLabel,
        Request,
        ToDaemon,
        ToRoot,
    )

# The life of a job


@message
def report_nodes(group: int, reports: list[NodeReport]) -> Contribution:
    """With these the root plans the first job."""


@message
def start_job(job: JobWire, details: JobDetails, placed: dict[int, list[Placed]]) -> ToDaemon:
    """Scattered, so that `placed` holds only the receiver's ranks. It is empty if Slurm has placed them."""


@message
def spawn_ready(jobid: int, errors: list[str]) -> Contribution:
    """A spawned job's ranks have all met their parent, unless there are errors."""


@message
def cancel_job(jobid: int) -> ToDaemon:
    """Kills the ranks of a spawn that has failed."""


@message
def bindings(jobid: int, pictures: list[tuple[int, str]]) -> Contribution:
    """For --report-bindings: each daemon's index, and the picture of its node."""


@message
def rank_departed(jobid: int, departure: Departure) -> ToRoot:
    """The root collects these into `departures`."""


@message
def departures(news: list[tuple[int, Departure]]) -> ToDaemon:
    """Each entry has a jobid, and a rank of that job."""


@message
def rank_closing(jobid: int, vpid: int) -> ToDaemon:
    """The rank has exited, but its daemon is still delivering its last bytes."""


@message
def ranks_finished(jobid: int) -> Contribution:
    """The root answers with `end_job`."""


@message
def end_job(jobid: int) -> ToDaemon:
    """The job's ranks may exit."""


@message
def ranks_exited(jobid: int) -> Contribution:
    """Their output has been read too. The root answers with `forget_job`."""


@message
def forget_job(jobid: int) -> ToDaemon:
    """Nothing is left of the job on any node."""


@message
def rank_connections(jobid: int, vpid: int, paths: list[PathReport]) -> ToRoot:
    """A rank's part of the connection map."""


# The outcome
@message
def exit_status(status: int, text: str, always: bool) -> ToRoot:
    """The job goes on, but will end with this status unless it has one. With `always`, the text is shown even then."""


@message
def library_unprotected() -> ToRoot:
    """An MPI library has started in an encrypted job."""


@message
def likely_cause(who: str, what: str) -> ToRoot:
    """Something that a rank did, to be shown only if the job fails later."""


@message
def failure(status: int, text: str) -> ToRoot:
    """Ends the job. The first to reach the root is the one that is reported."""


@message
def abort() -> ToDaemon:
    """Kills every rank."""


@message
def shut_down(status: int) -> ToDaemon:
    """The daemon exits."""


# Requests that another daemon serves
@message
def ask(origin: int, number: int, request: Request) -> ToDaemon:
    """The `answer` goes to the daemon `origin`, with the same number."""


@message
def withdraw_question(origin: int, number: int) -> ToDaemon:
    """Nobody waits for that answer any longer."""


@message
def answer(number: int, error: int, value: object) -> ToDaemon:
    """With an error class, the value is the error's text."""


# The modex
@message
def fence_entered(jobid: int, number: int) -> Contribution:
    """The root answers with `fence_complete`."""


@message
def fence_complete(jobid: int, number: int) -> ToDaemon:
    """Every rank of the job has entered that fence of the modex."""


# MPI libraries
@message
def library_started(jobid: int, start: int, protocol: str, who: str) -> ToDaemon:
    """That rank has started a library for the `start`th time, and so must every other."""


@message
def library_awaits(jobid: int, start: int, who: str, vpids: list[int]) -> Contribution:
    """The ranks that have still not done so, some time after `library_started`."""


@message
def library_finalizing(jobid: int, start: int) -> ToDaemon:
    """Some rank waits in its library's MPI_Finalize, and so every other must call that."""


@message
def library_deserted(jobid: int, start: int, who: str) -> ToDaemon:
    """The answer to `library_finalizing`, if that rank has ended without."""


@message
def library_fence_entered(jobid: int, number: int, parts: list[bytes]) -> Contribution:
    """With what each node's ranks have put since the last. The root answers with `library_fence_complete`."""


@message
def library_fence_complete(jobid: int, number: int, parts: list[bytes]) -> ToDaemon:
    """Every rank's library has entered that fence."""


@message
def take_library(why: str) -> ToDaemon:
    """A rank needs C handles, so mpi4py must be the real one in all."""


# Standard streams
@message
def output(origin: int, chunk: Chunk) -> ToDaemon:
    """For the daemon that has the console, which answers with `output_written`."""


@message
def output_written(size: int) -> ToDaemon:
    """The sender of that many bytes may read as many more from its ranks."""


@message
def stdin_wanted(target: int) -> ToRoot:
    """Rank 0, under the daemon `target`, has taken all input so far."""


@message
def stdin(data: bytes) -> ToDaemon:
    """Empty at the end of the input."""


# Signals
@message
def signal_caught(number: int, source: str) -> ToRoot:
    """`source` tells copies of one signal, which come by different ways, from a second signal."""


@message
def signal_ranks(number: int) -> ToDaemon:
    """Passes a signal on to every rank."""


@message
def list_running() -> ToDaemon:
    """Asks for `still_running`."""


@message
def still_running(group: int, vpids: list[int]) -> Contribution:
    """The ranks that have not finished, some time after a signal asked them to."""


# Deadlocks and stacks
@message
def start_wave(wave: int) -> ToDaemon:
    """Has each daemon probe its ranks."""


@message
def wave_complete(group: int, wave: int, answers: list[tuple[RankLabel, BlockedRank]]) -> Contribution:
    """Every rank is blocked, or gone."""


@message
def all_blocked(deadlocked: bool) -> ToDaemon:
    """No rank can wake another. If that is no deadlock, it is because flow control keeps messages back."""


@message
def dump_stacks(number: int) -> ToDaemon:
    """Asks for `stacks_dumped`."""


@message
def stacks_dumped(group: int, number: int, stacks: list[tuple[RankLabel, str, str]]) -> Contribution:
    """Each rank's stack, or word that it gave none; and what it waits for, if anything."""
