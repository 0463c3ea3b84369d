"""What can be asked of a daemon: by its ranks, by the job's other daemons, and through its gateway."""

# mypy: disable-error-code="empty-body"
from __future__ import annotations

from pyrte.wire.protocol import message

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pyrte.jobmap import Contact, JobWire
    from pyrte.options import ProgramFields
    from pyrte.wire.records import Call, Departure, GroupOffer, OfiAddress, Request, SharedMemory, ToGateway


@message
def topology() -> Call[list[list[int]]]:
    """The masks of the node's Topology."""


# The modex
@message
def put(jobid: int, vpid: int, key: str, value: bytes) -> Call[None]:
    """Leaves a pickled value with the rank's own daemon."""


@message
def get(jobid: int, vpid: int, key: str, timeout: float | None) -> Call[bytes]:
    """Fails with ERR_PENDING after the timeout, and with ERR_NAME if that rank finishes without the put."""


@message
def fence(jobid: int, number: int) -> Call[None]:
    """Answered when every rank of the job has asked with this number."""


@message
def get_process(jobid: int, vpid: int) -> Call[tuple[int, int]]:
    """A rank's pid and CPU mask, once it has joined."""


@message
def put_ofi_address(jobid: int, vpid: int, address: OfiAddress | str) -> Call[None]:
    """A string says why the rank has no address."""


@message
def get_ofi_address(jobid: int, vpid: int) -> Call[OfiAddress | str]:
    """Waits for that rank's `put_ofi_address`."""


@message
def report_fabric(text: str) -> Call[None]:
    """Says why a rank goes on without the fabric. The user is shown the first such report."""


# MPI libraries
@message
def get_pmix_data(jobid: int, start: int, vpid: int) -> Call[bytes]:
    """What a rank has put, as libpmix has packed it."""


@message
def publish_service(service: str, port: str) -> Call[None]:
    """Fails if the name is taken."""


@message
def lookup_service(service: str) -> Call[str]:
    """Fails at once if the name is not published."""


@message
def unpublish_service(service: str) -> Call[None]:
    """Fails if the name is not published."""


# Other jobs
@message
def contact() -> Call[Contact]:
    """How other jobs reach this daemon. It opens its network port for them."""


@message
def relay(contact: Contact, request: Request) -> Call[object]:
    """Makes a request of another job's daemon, and passes its reply on."""


@message
def is_alive(uid: str) -> Call[bool]:
    """Whether that job of the daemon's is still running."""


@message
def shared_memory(uid: str) -> Call[SharedMemory]:
    """Comes with the descriptor of that job's shared memory on this node, if it has any."""


@message
def meet(jobid: int, vpid: int, other: JobWire) -> Call[tuple[SharedMemory, list[Departure]]]:
    """The rank is about to talk to another job. It gets that job's memory here, and from now on its news."""


@message
def spawn(programs: list[ProgramFields], parent: GroupOffer, taken: list[int]) -> Call[JobWire]:
    """Answered when all children have met their parent. `taken` has the jobids that the new job must not get."""


@message
def open_port(jobid: int, vpid: int, port: str) -> Call[Contact]:
    """The port stays open until it is closed, or that rank finishes."""


@message
def close_port(port: str) -> Call[bool]:
    """Answers whether the port was open."""


@message
def rendezvous(port: str, topic: str, accepting: bool, offer: object) -> Call[object]:
    """Waits for a caller with the same topic on the port's other side, and answers with that caller's offer."""


# Records in ~/.pyrte
@message
def own_file(uid: str, path: str, beginning: bytes) -> Call[None]:
    """Has the file removed when that job ends, if it still starts with those bytes."""


@message
def disown_file(path: str, beginning: bytes) -> Call[None]:
    """Undoes `own_file`."""


# Diagnosis
@message
def stacks() -> Call[str]:
    """Every rank's Python stack, as the user is shown them."""


# The requests that the gateway takes from outside the job.
PUBLIC = (is_alive, get_process, get_ofi_address, shared_memory, rendezvous, stacks)


@message
def open_link(uid: str, name: int, sender: int, key: bytes | None) -> ToGateway:
    """The connection is for two ranks' messages. The daemon hands it to the rank `name` of the job `uid`.

    If the request is encrypted, it has a new key for the ranks' own TLS session.
    """


@message
def watch_job(uid: str, jobid: int) -> ToGateway:
    """The daemon sends that job's news on the connection, until the job ends."""
