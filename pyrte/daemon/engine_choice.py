"""Under --engine auto, the first rank that needs C handles has all take the library."""

from __future__ import annotations

from pyrte.wire import from_rank, in_tree, to_rank
from pyrte.wire.tree import ROOT

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pyrte.daemon.node import Node
    from pyrte.daemon.ranks import JobTable, Rank


class EngineChoice:
    def __init__(self, node: Node, jobs: JobTable) -> None:
        self._node, self._jobs = node, jobs
        self._announced = False
        jobs.messages.on(from_rank.needs_library)(self._needed)
        jobs.messages.on(from_rank.restarting)(self._restarting)
        node.messages.on(in_tree.take_library)(self._take)

    def _needed(self, rank: Rank, why: str) -> None:
        if self._node.options.engine != "library":
            self._node.options.engine = "library"  # at once, for the rank's next process
            self._node.tree.broadcast(in_tree.take_library(why))

    def _take(self, why: str) -> None:
        if self._announced:
            return
        self._announced, self._node.options.engine = True, "library"
        if self._node.index == ROOT:
            self._node.console.say(f"pyrte: {why}, so the job starts again on the MPI library (--engine library)\n")
        for rank in self._jobs.ranks():
            if rank.channel is not None:  # the others learn it when they join
                rank.send(to_rank.library_taken(why))

    def _restarting(self, rank: Rank) -> None:
        rank.withdraw_all()
        if rank.channel is not None:
            rank.channel.close()
        rank.channel = rank.first_channel = None
