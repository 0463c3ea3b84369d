"""What PMI-1 and PMIx share: a job's fences, and seeing to it that no rank waits in a library for one that has left."""

from __future__ import annotations

from pyrte.wire import in_tree

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from pyrte.daemon.exits import Exits
    from pyrte.daemon.library_sockets import LibrarySocket
    from pyrte.daemon.node import Node
    from pyrte.daemon.ranks import JobTable, LocalJob, Rank

NO_SPAWN = (
    "called its MPI library's spawn, which pyrte does not serve. Start all ranks at once, "
    "or run this program with that library's own launcher"
)
ABORTED = "aborted with code {} (by MPI_Abort, or on an error in its MPI library)"
SLOW_START = 1.0  # seconds, after which the other nodes are told that a rank waits for the others to start or finalize
NOTICE_AFTER = 10.0  # more seconds, after which the user is told which ranks have not
TIME_TO_FOLLOW = 2.0  # seconds that the others get to end too, after a rank has left without finalizing


class LibraryJob:
    """A start is a rank's use of a library, from MPI_Init on. A script may run several programs in a row."""

    def __init__(self, node: Node, jobs: JobTable, exits: Exits, job: LocalJob) -> None:
        self._node, self._jobs, self._exits, self.job = node, jobs, exits, job
        self._starts = dict.fromkeys(job.ranks, 0)  # how many, by vpid
        self._protocols: dict[int, tuple[str, str]] = {}  # by start: what was first seen of it, and of which rank
        self._announced: set[int] = set()  # starts
        self._unfinalized: dict[Rank, bool] = {}  # whether it is a Python process
        self._inside: dict[Rank, str] = {}  # MPI_Init or MPI_Finalize, until the rank is known to have returned from it
        self._finalizing: set[int] = set()  # starts that some rank is slow to finalize
        self._deserted: set[int] = set()  # starts that some rank has ended without finalizing
        self._speakers: dict[int, LibrarySocket] = {}  # by vpid
        self._fences = 0
        self._after_fence: dict[int, Callable[[list[bytes]], object]] = {}
        self.catch_up: Callable[[], object] = bool  # reads what the libraries have said so far

    def is_speaker(self, client: LibrarySocket) -> bool:
        """A rank's library is in one process at a time."""
        earlier = self._speakers.setdefault(client.rank.vpid, client)
        if earlier is not client:
            earlier.read()  # its process may just have ended
            if earlier.open:
                return False
            self._speakers[client.rank.vpid] = client
        return True

    def start(self, rank: Rank, protocol: str, is_python: bool) -> int:
        """Returns the start's number."""
        start = self._starts[rank.vpid] = self._starts[rank.vpid] + 1
        self._unfinalized[rank] = is_python
        self._enter(rank, "MPI_Init")
        if not is_python and rank.channel is None:  # nothing in it uses pyrte's engine
            self.hear(rank, b"alone")
        if start not in self._protocols:
            self._node.loop.after(SLOW_START, lambda: self._announce(start, protocol, rank))
        self._expect(start, protocol, str(rank))
        return start

    def _announce(self, start: int, protocol: str, rank: Rank) -> None:
        if start not in self._announced or self._protocols[start][0] != protocol:
            self._node.tree.broadcast(in_tree.library_started(self.job.map.jobid, start, protocol, str(rank)))

    def started_elsewhere(self, start: int, protocol: str, who: str) -> None:
        if start not in self._announced and self.job.ranks:
            self._node.loop.after(NOTICE_AFTER, lambda: self._list_awaited(start, who))
        self._announced.add(start)
        self._expect(start, protocol, who)

    def _list_awaited(self, start: int, who: str) -> None:
        awaited = [vpid for vpid, count in self._starts.items() if count < start]
        self._node.tree.fence(in_tree.library_awaits(self.job.map.jobid, start, who, awaited))

    def _expect(self, start: int, protocol: str, who: str) -> None:
        is_new = start not in self._protocols
        first, other = self._protocols.setdefault(start, (protocol, who))
        if first != protocol:
            self._node.fail(1, f"{who} uses {protocol}, but {other} uses {first}: a job's ranks need one MPI library")
        elif is_new:
            for rank in self.job.ranks.values():
                self.check_absence(rank)

    def check_absence(self, rank: Rank) -> None:
        """Every library's MPI_Init waits for all ranks."""
        missed = self._starts[rank.vpid] + 1
        if missed in self._protocols and (rank.finished or rank.gone) and not self._node.stopping:
            text = f"{rank} ended without starting the MPI library in which {self._protocols[missed][1]} waits for it"
            switched = self._node.options.engine == "library" and rank.channel is not None
            self._node.fail(1, text + ". If only some ranks need C handles, run with --engine library" * switched)

    def finalized(self, rank: Rank) -> None:
        self._unfinalized.pop(rank, None)
        self._enter(rank, "MPI_Finalize")  # a compiled rank has not said so before
        self.hear(rank, b"returned")

    def _enter(self, rank: Rank, call: str) -> None:
        self._inside[rank] = call
        rank.library_stage = 2 * self._starts[rank.vpid] + (call == "MPI_Finalize")

    def hear(self, rank: Rank, news: bytes) -> None:
        """What ext/library_watch.pyx has seen in a Python process."""
        if news == b"finalizing":
            self._enter(rank, "MPI_Finalize")
            start = self._starts[rank.vpid]
            self._node.loop.after(SLOW_START, lambda: self._announce_finalizing(start, rank))
        elif news == b"returned":
            self._inside.pop(rank, None)
            rank.library_wait = ""
        elif news == b"alone" and rank in self._inside:
            rank.library_wait = f"in its MPI library's {self._inside[rank]}, which every rank must call"
            for hook in self._jobs.on_library_wait:
                hook()

    def _is_finalizing(self, rank: Rank, start: int) -> bool:
        return self._inside.get(rank) == "MPI_Finalize" and self._starts[rank.vpid] == start

    def _announce_finalizing(self, start: int, rank: Rank) -> None:
        if start not in self._finalizing and self._is_finalizing(rank, start):
            self._node.tree.broadcast(in_tree.library_finalizing(self.job.map.jobid, start))

    def finalizing_elsewhere(self, start: int) -> None:
        self._finalizing.add(start)
        for rank in self.job.ranks.values():
            self.check_desertion(rank)

    def check_desertion(self, rank: Rank) -> None:
        """A rank that has ended without finalizing is no harm until another waits in MPI_Finalize."""
        start = self._starts[rank.vpid]
        if start not in self._finalizing or rank not in self._unfinalized or self._is_finalizing(rank, start):
            return
        if rank.awaits_job_end and rank.channel is not None:
            rank.channel.close()  # its remaining exit handlers may yet finalize
        if rank.exited and start not in self._deserted:
            self._node.tree.broadcast(in_tree.library_deserted(self.job.map.jobid, start, str(rank)))

    def deserted(self, start: int, who: str) -> None:
        """Open MPI may notice that, and return."""
        if start not in self._deserted:
            self._deserted.add(start)
            self._node.loop.after(TIME_TO_FOLLOW, lambda: self._end_finalizing(start, who))

    def _end_finalizing(self, start: int, who: str) -> None:
        self.catch_up()
        waiting = [rank for rank in self._inside if self._is_finalizing(rank, start) and not rank.exited]
        if waiting and not self._node.stopping:
            text = f"{who} ended without calling its MPI library's MPI_Finalize, in which {waiting[0]} waits for it"
            self._node.fail(1, f"{text}. Finalize the library in all ranks, or in none")

    def leaves(self, rank: Rank, status: int) -> None:
        """The rank's program has ended in an orderly way. Nothing in the library tells its peers."""
        self.catch_up()
        if rank in self._unfinalized and (status or not self._unfinalized[rank]):
            self._node.loop.after(TIME_TO_FOLLOW, lambda: self._end_for(rank, status))

    def _end_for(self, rank: Rank, status: int) -> None:
        if rank in self._unfinalized and not (self.job.ended or self._node.stopping):
            self._node.fail(status or 1, f"{rank} left without calling MPI_Finalize, while other ranks were running")

    def fail(self, rank: Rank, status: int, what: str) -> None:
        self._exits.abort(rank, status & 255 or 1, what)

    def fence(self, data: bytes, then: Callable[[list[bytes]], object]) -> None:
        """Call when all ranks here have entered. Every node's data goes up the tree once, and down once."""
        self._fences += 1
        self._after_fence[self._fences] = then
        self._node.tree.fence(in_tree.library_fence_entered(self.job.map.jobid, self._fences, [data]))

    def fence_complete(self, number: int, parts: list[bytes]) -> None:
        if number in self._after_fence:
            self._after_fence.pop(number)(parts)
