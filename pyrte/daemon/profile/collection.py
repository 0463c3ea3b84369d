"""Each daemon reads its ranks' ledgers, adds its children's tallies, and sends the sum to its parent."""

from __future__ import annotations

import mmap
import os
import time
from typing import TYPE_CHECKING

from pyrte._engine import read_ledger
from pyrte.daemon.profile import tallies
from pyrte.daemon.profile.clocks import Clocks
from pyrte.wire import profiles
from pyrte.wire.tree import ROOT, depth_of, parent_of

if TYPE_CHECKING:
    from collections.abc import Callable

    from pyrte.daemon.node import Node
    from pyrte.daemon.ranks import JobTable, LocalJob, Rank
    from pyrte.wire.profiles import Tally
    from pyrte.wire.protocol import Fds

PATIENCE = 20.0  # seconds that the root waits for a subtree. Each level below it waits a fifth less.


class Collection:
    def __init__(self, node: Node, jobs: JobTable) -> None:
        self._node = node
        self._clocks = Clocks(node)
        self._ledgers: dict[Rank, mmap.mmap] = {}
        self._total: Tally | None = None
        self._missing = {node.index, *node.tree.children}
        self._deliver: Callable[[Tally | None], object] | None = self._send_up
        jobs.messages.on(profiles.ledger_opened)(self._opened)
        jobs.on_rank_gone.append(self._read)
        jobs.on_job_added.append(self._job_added)
        node.messages.on(profiles.collect_profile)(self._collect)
        node.messages.on(profiles.subtree_profile)(self._add_subtree)

    def collect(self, then: Callable[[Tally | None], object]) -> None:
        """At the root."""
        self._deliver = then
        self._node.tree.broadcast(profiles.collect_profile())

    def _job_added(self, job: LocalJob) -> None:
        if self._node.index != ROOT and self._node.options.profile_file and not job.spawned:
            self._clocks.compare()

    def _opened(self, rank: Rank, fds: Fds) -> None:
        # After an exec, this takes the place of the rank's earlier one.
        self._ledgers[rank] = mmap.mmap(fds[0], 0, prot=mmap.PROT_READ)
        os.close(fds[0])

    def _read(self, rank: Rank) -> None:
        if rank in self._ledgers:
            with self._ledgers.pop(rank) as memory:
                self._total = tallies.add(
                    self._total, tallies.of_rank(rank.vpid, read_ledger(memory, time.monotonic()))
                )

    def _collect(self) -> None:
        node = self._node
        for rank in list(self._ledgers):
            self._read(rank)
        node.loop.after(PATIENCE * 0.8 ** depth_of(node.index), self._finish)
        self._missing &= node.tree.contributors()
        self._add_subtree(node.index, None)

    def _add_subtree(self, origin: int, tally: Tally | None) -> None:
        self._total = tallies.add(self._total, tally)
        self._missing.discard(origin)
        if not self._missing:
            self._finish()

    def _finish(self) -> None:
        deliver, self._deliver = self._deliver, None
        if deliver is not None:
            deliver(self._total)

    def _send_up(self, total: Tally | None) -> None:
        tree = self._node.tree

        def send() -> None:
            if total is not None and total["tracks"]:
                self._clocks.move_to_parent(total["tracks"])
            tree.send(parent_of(tree.index), profiles.subtree_profile(tree.index, total))

        if total is not None:
            tallies.trim(total)
        if total is not None and total["tracks"]:
            self._clocks.compare(send)
        else:
            send()
