"""What a daemon and the process that runs libpmix's server for one of its jobs tell each other."""

# mypy: disable-error-code="empty-body"
from __future__ import annotations

from pyrte.wire.protocol import message

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pyrte.wire.records import FromPmix, PmixJob, Request, ToPmix

# A "start" counts how often a rank has started a library, from 1: a script may run several programs in a row.


@message
def start_server(job: PmixJob, libraries: list[str]) -> ToPmix:
    """Comes first. The server loads the first of these files that it can."""


@message
def add_client(start: int, vpid: int) -> ToPmix:
    """Answered by `client_added`."""


@message
def fetch_data(number: int, start: int, vpid: int) -> ToPmix:
    """Another node wants what a rank here has put. Answered by `data_fetched`, once that rank has committed it."""


@message
def outcome(number: int, succeeded: bool, value: object) -> ToPmix:
    """Of a `server_fence` or a `server_call`."""


@message
def client_added(vpid: int, variables: list[bytes]) -> FromPmix:
    """With these in its environment, the rank's library finds the server."""


@message
def data_fetched(number: int, data: bytes | None) -> FromPmix:
    """None if libpmix has refused."""


@message
def server_fence(number: int, data: bytes) -> FromPmix:
    """The node's ranks have all entered a fence of the whole job. The outcome has every node's data."""


@message
def server_call(number: int, request: Request) -> FromPmix:
    """Makes a request of the daemon, as a rank would."""


@message
def client_finalized(vpid: int) -> FromPmix:
    """The rank's library is about to hear that it has finalized."""


@message
def client_failed(vpid: int, status: int, what: str) -> FromPmix:
    """The rank has aborted, or has asked for what cannot be served."""


@message
def server_failed(reason: str) -> FromPmix:
    """The server cannot go on."""
