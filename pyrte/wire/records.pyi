"""The types in control messages. They exist only for mypy: at run time they are plain tuples and dicts."""

from collections.abc import Sequence
from typing import NotRequired, TypedDict

from pyrte.jobmap import Contact, JobWire, NodeRecord, Runs
from pyrte.options import ProgramFields

# The return type of a message's declaration is one of these, and says where the message may be sent.

class Packet(tuple[object, ...]):
    """A message's name, and then its fields."""

class FromRank(Packet):
    """From a rank to its daemon."""

class ToRank(Packet):
    """From a daemon to one of its ranks."""

class FromNursery(Packet):
    """From a nursery to its daemon."""

class ToNursery(Packet):
    """From a daemon to a nursery."""

class Greeting(Packet):
    """The first message of a process that connects to its node's daemon."""

class ToProcess(ToRank, ToNursery):
    """From a daemon to a rank or a nursery."""

class FromPmix(Packet):
    """From a PMIx server to its daemon."""

class ToPmix(Packet):
    """From a daemon to one of its PMIx servers."""

class FromDebugger(Packet):
    """From a process that has stopped in pdb to its daemon."""

class ToDebugger(Packet):
    """From a daemon to such a process."""

class ChannelEvent(Greeting, FromRank, FromNursery, ToProcess, FromPmix, ToPmix, FromDebugger):
    """Nobody builds and sends these: the receiver's channel makes them of what it reads."""

class InTree(Packet):
    """Delivered by the tree of a job's daemons."""

class ToDaemon(InTree):
    """Routed to one daemon, or broadcast to all."""

class ToRoot(InTree):
    """For the root daemon only."""

class Contribution(InTree):
    """One daemon's part of a fence."""

class ToNeighbour(Packet):
    """From a daemon to its parent or child in the tree."""

class ToGateway(Packet):
    """Says what a connection to a daemon's gateway is for, unless it is for a request."""

class JobNews(ToRank):
    """About a job. It goes to ranks, and to the daemons of other jobs that watch this one."""

class Request(Packet):
    """Asks a daemon for something, and gets one reply or an error."""

class Call[R](Request):
    """A request whose reply is an R."""

# Fields

Departure = tuple[int, bool, bool]  # a rank that will send nothing more: vpid, whether it is gone, and has failed
Domain = tuple[int, int, int]  # the indexes of a rank's package, NUMA node and L3 cache; -1 where it spans several
OfiAddress = tuple[bytes, bytes]  # libfabric's address of a rank, and the token that a sender must show
LinkKey = tuple[bytes, bool]  # for TLS on one connection between ranks, and whether the holder is the one that dialled
Chunk = tuple[int, int, bytes]  # output: stream (1 or 2), who wrote it (negated in its last chunk), bytes
RankLabel = tuple[str, int]  # "" or the jobid of a spawned job, and the vpid
# One path from a rank to a peer: the peer's jobid, and then the fields of pyrte.Connection.
PathReport = tuple[int, int, str, str, str | None, str, int, int, str | None]

TerminalSize = tuple[int, int]  # columns and rows
Stop = tuple[int, int]  # of a debugger: its daemon, and that daemon's number for it

class Terminal(TypedDict):
    """The launcher's terminal."""

    streams: list[int]  # those of 1 and 2 that lead to it
    size: TerminalSize
    environment: dict[str, str]  # for a rank that writes to it

class NodeResources(TypedDict):
    """What a daemon tells the root of its node, so that the root can plan the job."""

    masks: list[list[int]]  # the topology; empty if Slurm has placed the ranks
    allowed: int  # the mask of the CPUs that the job has
    tasks: Runs  # the ranks that Slurm has placed

class GroupOffer(TypedDict):
    """How a group of ranks introduces itself to another, to form an intercommunicator."""

    nonce: int  # random; the intercommunicator's id is made of both sides'
    names: Sequence[int]  # the ranks' process names; with `is_range`, only the start and stop of their range
    is_range: bool
    jobs: list[JobWire]

class JobDetails(TypedDict):
    """What every daemon needs to know of a job, besides its map."""

    terminal: Terminal | None
    secret: bytes
    programs: list[ProgramFields]  # empty if Slurm started the tasks
    parent: GroupOffer | None
    universe: int

class SharedMemory(TypedDict):
    """A job's ranks on one node. It is the same for whichever rank of the node asks."""

    vpids: list[int]  # in the order of their places in the shared memory
    oversubscribed: bool
    domains: list[Domain] | None  # parallel to `vpids`; None if they are few, or the topology cannot be read
    failure: str | None  # why there is no shared memory

class Welcome(TypedDict):
    """What a rank is told when it joins its job."""

    map: JobWire
    memory: SharedMemory
    cpus: int
    options: dict[str, object]
    appnum: int
    universe: int
    parent: GroupOffer | None

class StartOrder(TypedDict):
    """A rank for a nursery to fork."""

    socket: str  # the daemon's
    jobid: int
    vpid: int
    label: str  # as in tagged output
    size: int
    local: list[int]  # the job's ranks on this node
    cpus: int
    oversubscribed: bool
    program: ProgramFields | None  # None under srun, where the task has its own command line
    pipes: list[int]  # the standard streams that go through the daemon
    terminal: Terminal | None  # if some of those are to be a pseudo-terminal
    reads_stdin: bool
    own_group: bool  # whether it gets a process group of its own

class BlockedRank(TypedDict):
    """A rank's answer to a wave of deadlock detection."""

    frames_sent: int
    frames_received: int
    stall: int  # numbers the blocked call, so that two waves can tell that it is the same; 0 if there is none
    waiting: str
    holds_sends: bool  # whether flow control is keeping messages back
    library: NotRequired[tuple[int, bool]]  # from its daemon: `Rank.library_stage`, and whether it waits there

class PmixJob(TypedDict):
    """What a PMIx server needs to know of its job."""

    jobid: int
    name: str
    size: int
    universe: int
    programs: int
    hosts: list[str]
    ranks: list[Runs]  # parallel to `hosts`
    node: int  # which of them this is
    local: dict[int, tuple[int, str, str]]  # by vpid: the program's number, a list of CPUs, the locality string
    oversubscribed: bool

NodeReport = tuple[NodeRecord, NodeResources]

# What a daemon in a new interpreter is started with

class RemoteOrders(TypedDict):
    """For a daemon on another host."""

    options: dict[str, object]
    hosts: list[str]
    index: int | None  # None for all daemons of one srun, which find their own by Slurm's name for the node
    secret: bytes | None
    salt: str
    parent: tuple[list[str], int]  # addresses and port
    directory: str
    environment: dict[str, str]

class LocalOrders(TypedDict):
    """For the daemon that a rank starts beside itself."""

    listener: int
    command: list[str]
    pmi_fd: int | None
    alone: tuple[int, str] | None  # the jobid and socket name of a world of one; None in a Slurm step

# Stored in ~/.pyrte as JSON. Every later version must be able to read them.

class SlurmJob(TypedDict):
    id: str  # as srun takes it
    names: list[str]  # as its user may give it; the first is what squeue shows
    node: str  # of the root daemon
    cluster: str

class InSlurm(TypedDict, total=False):
    slurm: SlurmJob  # missing outside Slurm, and in the records of version 0.1.0

class JobRecord(InSlurm):
    """A running job, for --ps."""

    uid: str
    jobid: int
    size: int
    hosts: list[str]
    command: list[str]
    started: float
    contact: Contact

class NameRecord(TypedDict):
    """The owner of a published name."""

    token: str
    format: int
    name: str
    job: str
    contact: Contact
