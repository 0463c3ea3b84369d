"""What a rank, or a process that may become one, tells its daemon."""

# mypy: disable-error-code="empty-body"
from __future__ import annotations

from pyrte.wire.protocol import message

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pyrte.wire.protocol import Fds
    from pyrte.wire.records import BlockedRank, FromRank, Greeting, PathReport, Request


@message
def forked(jobid: int, vpid: int) -> Greeting:
    """A nursery has forked this process. It will `join` on the same channel if its program imports MPI."""


@message
def join(jobid: int, vpid: int, pid: int, cpus: int) -> Greeting:
    """Asks to be the rank. The jobid is 0 from a process that Slurm or the user started."""


@message
def abort_for(jobid: int, vpid: int, status: int, what: str) -> Greeting:
    """Ends the job, from a process that is not the rank: its child, or one that cannot join."""


@message
def child_imported_mpi(jobid: int, vpid: int) -> Greeting:
    """A child of the rank's process had to be a world of one, because its parent has reserved the rank."""


@message
def offer_library(jobid: int, vpid: int, is_python: bool, fds: Fds) -> Greeting:
    """If an MPI library starts in this process, it will speak on that socket. It may follow `forked`."""


@message
def needs_library(why: str) -> FromRank:
    """The program needs C handles, so the whole job must take the library's engine."""


@message
def restarting() -> FromRank:
    """The rank will exec its program, and join again. It waits for the daemon to close the channel."""


@message
def call(number: int, request: Request) -> FromRank:
    """Makes a request. The `reply` has the same number."""


@message
def withdraw(number: int) -> FromRank:
    """The rank no longer waits for that reply."""


@message
def met_parent() -> FromRank:
    """A spawned rank is ready to talk to its parent."""


@message
def dial(name: int) -> FromRank:
    """Asks for TCP connections to a peer."""


@message
def link_broke(name: int, text: str) -> FromRank:
    """The rank has lost its link to a peer, and cannot tell whether that is because the peer has exited."""


@message
def blocked(wave: int, state: BlockedRank) -> FromRank:
    """The answer to `probe`."""


@message
def connections(paths: list[PathReport]) -> FromRank:
    """The rank's part of the connection map."""


@message
def failed(status: int, what: str, graceful: bool) -> FromRank:
    """Ends the job. If `graceful`, the rank stays to run its exit handlers, and waits for `failure_noted`."""


@message
def returned() -> FromRank:
    """The program has ended in an orderly way, without ever importing MPI."""


@message
def finishing(status: int, cause: str) -> FromRank:
    """The rank has begun to finalize. `cause` describes an exception that it was handling then."""


@message
def finished() -> FromRank:
    """The rank starts nothing new. It still serves its peers."""


@message
def all_sent(failing: bool) -> FromRank:
    """The rank has finished, and has sent all that it owes its own job."""


@message
def keep_sockets(fds: Fds) -> FromRank:
    """The rank is about to exit. The daemon keeps these open until their peers have all that was written."""


@message
def leaving() -> FromRank:
    """A rank that has no nursery to report its exit is exiting on purpose."""
