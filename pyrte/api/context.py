"""The state of a communicator, and the exchanges by which its members agree on new ones."""

from __future__ import annotations

import os

from pyrte import _engine as engine
from pyrte._engine import context_id
from pyrte.api.errhandler import ERRORS_RETURN, Reaction
from pyrte.api.hierarchy import Hierarchy
from pyrte.errors import MPIError
from pyrte.rank import reporting, runtime
from pyrte.wire.channel import decode, encode

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from pyrte._engine import Communicator, Members, Team

_LOCAL_SIDE, _PRIVATE, _AGREEMENT = -10, -11, -12


class CommState(engine.Context):
    handle_class: Any
    name = ""
    predefined = False
    reaction: Reaction = ERRORS_RETURN._state
    attached: Any = None  # the buffer of Attach_buffer
    _derived = 0
    _hierarchy: Hierarchy | None = None
    _local_side: Communicator | None = None

    def __init__(self, id: int, local: Members, remote: Members | None = None) -> None:
        super().__init__(id, local, remote)
        self.attributes: dict[int, Any] = {}
        self.hints: dict[str, str] = {}
        self.extras: dict[Any, Any] = {}  # counters and locks, by purpose
        self._jobs: list[int] = []

    def register(self) -> CommState:
        """For one that the program holds: while it lives, its jobs are connected."""
        if self.inter or len(self.local.jobs) > 1:
            rank = runtime.current()
            self._jobs = [jobid for jobid in self.local.jobs | self.remote.jobs if jobid != rank.map.jobid]
            for jobid in self._jobs:
                rank.communicators[jobid] = rank.communicators.get(jobid, 0) + 1
        reporting.contexts.add(self)
        self.sole_receiver = True
        return self

    def unregister(self) -> None:
        while self._jobs:
            if (jobid := self._jobs.pop()) in (counts := runtime.current().communicators):
                counts[jobid] -= 1

    def next_id(self, *salt: int) -> int:
        """Collective: every member must ask for the same sequence of ids."""
        self._derived += 1
        return context_id(self.id, self._derived, *salt)

    def child(self, id: int, local: Members, remote: Members | None = None) -> CommState:
        state = CommState(id, local, remote).register()
        state.reaction = self.reaction
        if local is self.local:
            state._hierarchy = self._hierarchy
        return state

    def teams(self, root: int, small: bool) -> list[Team]:
        self._hierarchy = self._hierarchy or Hierarchy(self.local)
        return self._hierarchy.teams(root, small)

    def error(self, code: int, text: str) -> MPIError:
        error = MPIError(code, text)
        self.reaction.react(self.handle_class._of(self), error)
        return error

    # pyrte's own exchanges use buffers and bare handles: the program may have replaced the pickler or the methods.

    def bare(self) -> Communicator:
        return engine.Communicator._of(self)

    def local_side(self) -> Communicator:
        """An intracommunicator of this rank's own group."""
        if not self.inter:
            return self.bare()
        if self._local_side is None:
            self._local_side = CommState(context_id(self.id, _LOCAL_SIDE, self.local.names[0]), self.local).bare()
        return self._local_side

    def private(self) -> Communicator:
        """For messages that no receive of the program can take."""
        return CommState(context_id(self.id, _PRIVATE), self.local, self.remote if self.inter else None).bare()


def agree_on_id(members: Members, *occasion: int | bytes) -> int:
    """Collective over `members` alone: the first draws an id, and passes it down a binomial tree.

    Counting the calls instead would keep a counter for every group and tag. Calls for one occasion share a context, on
    which messages keep their order. A Bcast would not do: it numbers its calls, and takes the next one's for strays.
    """
    comm = CommState(context_id(_AGREEMENT, members.names, *occasion), members).bare()
    rank = members.rank
    drawn = bytearray(8 if rank else os.urandom(8))
    step = 1 << rank.bit_length()
    if rank:
        comm.Recv(drawn, rank - step // 2)
    while rank + step < members.size:
        comm.Send(drawn, rank + step)
        step *= 2
    return int.from_bytes(drawn, "little")


def share(comm: Communicator, value: Any, root: int) -> Any:
    data = encode(value) if comm.rank == root else b""
    size = bytearray(len(data).to_bytes(8, "little"))
    comm.Bcast(size, root)
    received = bytearray(data or int.from_bytes(size, "little"))
    comm.Bcast(received, root)
    return decode(received)


def collect(comm: Communicator, value: Any) -> list[Any]:
    """Every rank's value; on an intercommunicator, the remote group's."""
    return [decode(data) for data in engine.allgather_bytes(comm._state, encode(value))]


def swap(comm: Communicator, value: Any, other: int, tag: int) -> Any:
    sent, status = comm.Isend(encode(value), other, tag), engine.Status()
    message = comm.Mprobe(other, tag, status)
    received = bytearray(status.count)
    message.Recv(received)
    sent.Wait()
    return decode(received)
