"""The state of a communicator, which all handles to it share."""

from __future__ import annotations

from pyrte import _engine as engine
from pyrte._engine import context_id
from pyrte.api.errhandler import ERRORS_RETURN, Reaction
from pyrte.api.hierarchy import Hierarchy
from pyrte.errors import MPIError
from pyrte.rank import reporting, runtime

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from pyrte._engine import Communicator, Members, NodeOrder, Team

_LOCAL_SIDE, _PRIVATE = -10, -11  # what the ids of a communicator's hidden companions are salted with


class CommState(engine.Context):
    handle_class: type[engine.Handle]  # of what an error handler is given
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
            rank.hold_jobs(self._jobs)
        reporting.contexts.add(self)
        self.sole_receiver = True
        return self

    def unregister(self) -> None:
        jobs, self._jobs = self._jobs, []
        if jobs:
            runtime.current().release_jobs(jobs)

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

    def hierarchy(self) -> Hierarchy:
        self._hierarchy = self._hierarchy or Hierarchy(self.local)
        return self._hierarchy

    def teams(self, root: int, small: bool) -> list[Team]:
        return self.hierarchy().teams(self.rank, root, small)

    def node_order(self) -> NodeOrder:
        return self.hierarchy().node_order

    def spans_nodes(self) -> bool:
        if not self.inter:
            return len(self.hierarchy().by_node) > 1
        records = [job.record for job in (self.local.jobs | self.remote.jobs).values()]
        return len({node["node"] for record in records if record is not None for node in record.nodes}) > 1

    def error(self, code: int, text: str) -> MPIError:
        error = MPIError(code, text)
        self.reaction.react(self.handle_class._of(self), error)
        return error

    def bare(self) -> Communicator:
        """A handle for pyrte's own exchanges: the program may have replaced the methods of MPI.Comm."""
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
