"""What a daemon and a nursery, which forks and watches ranks for it, tell each other."""

# mypy: disable-error-code="empty-body"
from __future__ import annotations

from pyrte.wire.protocol import message

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pyrte.wire.protocol import Fds
    from pyrte.wire.records import FromNursery, Greeting, StartOrder, ToNursery


@message
def offer_task(vpid: int, cpus: int) -> Greeting:
    """A task that Slurm started offers to be the nursery of its rank."""


@message
def start_rank(order: StartOrder) -> ToNursery:
    """Answered by `started` or `not_started`."""


@message
def signal_rank(jobid: int, vpid: int, number: int, whole_group: bool) -> ToNursery:
    """Only a process's parent can signal it safely: for anyone else, its pid may have been reused."""


@message
def started(jobid: int, vpid: int, streams: list[int], fds: Fds) -> FromNursery:
    """The descriptors are the daemon's ends of the pipes for those standard streams."""


@message
def not_started(jobid: int, vpid: int, reason: str) -> FromNursery:
    """The fork failed, or a module of --preload did."""


@message
def exited(jobid: int, vpid: int, code: int) -> FromNursery:
    """The code is the exit status, or the negated number of the signal."""
