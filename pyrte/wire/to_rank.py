"""What a daemon tells one of its ranks."""

# mypy: disable-error-code="empty-body"
from __future__ import annotations

from pyrte.wire.protocol import message

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pyrte.wire.protocol import Fds
    from pyrte.wire.records import Departure, JobNews, LinkKey, ToProcess, ToRank, Welcome


@message
def welcome(details: Welcome, fds: Fds) -> ToRank:
    """The process is the rank. The descriptor, if there is one, is the job's shared memory."""


@message
def try_again() -> ToProcess:
    """Refuses a process because this daemon's job is over. In a Slurm step, the next daemon may take it."""


@message
def already_claimed(pid: int) -> ToProcess:
    """Refuses a process because another is that rank. The pid is 0 if it is not known."""


@message
def job_over(status: int) -> ToProcess:
    """The daemon is about to exit, and has given its report."""


@message
def reply(number: int, error: int, value: object, fds: Fds) -> ToRank:
    """The outcome of a `call`. With an error class, the value is the error's text."""


@message
def connected(name: int, interface: str, tls: LinkKey | None, fds: Fds) -> ToRank:
    """A TCP connection to that peer, whichever of the two asked for it."""


@message
def dialled(name: int, error: str | None, passed_over: list[tuple[str, str]]) -> ToRank:
    """A `dial` is over. `passed_over` has each interface that did not work, and why."""


@message
def ranks_departed(jobid: int, departures: list[Departure]) -> JobNews:
    """These ranks, of the receiver's job or of one that it has met, will send nothing more."""


@message
def other_job_ended(jobid: int, how: str, died: bool) -> JobNews:
    """A job that the receiver has met is over. `how` completes a sentence such as "job 1a2b3c4d has finished"."""


@message
def probe(wave: int) -> ToRank:
    """Asks for a `blocked`, once the rank is in a wait that nothing outside the job could end."""


@message
def deadlock() -> ToRank:
    """The call that the rank reported as blocked must raise."""


@message
def raise_backlog_limit() -> ToRank:
    """Every rank is blocked, and some only because flow control keeps their messages back."""


@message
def failure_noted(job_goes_on: bool) -> ToRank:
    """The answer to `failed`."""


@message
def report_connections() -> ToRank:
    """The job is being aborted, so this is the last chance to send `connections`."""


@message
def all_finished() -> ToRank:
    """Every rank of the job has finished, so this one need not serve the others any longer."""


@message
def library_taken(why: str) -> ToRank:
    """Some rank needs C handles. One that has mpi4py on pyrte's engine must start again, or end the job."""
