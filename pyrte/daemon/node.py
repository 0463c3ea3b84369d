"""What all parts of a daemon stand on: its loop, its place in the tree, and the way to end the job."""

from __future__ import annotations

import os

from pyrte import slurm
from pyrte._cpuset import CpuSet
from pyrte.daemon.output import Console
from pyrte.daemon.services import Services
from pyrte.errors import PyrteError
from pyrte.hardware import hwloc
from pyrte.hardware.topology import Topology
from pyrte.names import new_token
from pyrte.wire import in_tree
from pyrte.wire.loop import Loop
from pyrte.wire.protocol import Handlers
from pyrte.wire.tree import ROOT, Tree

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from pyrte.daemon.mesh import Mesh
    from pyrte.options import Options
    from pyrte.wire.records import InTree, ToNeighbour

EARLY_FAILURE = 3.0  # how long a job that fails before it is wired up waits for the nodes that should hear of it


class Node:
    """It knows no part. A part registers its handlers with `messages` and `services`."""

    def __init__(
        self, mode: str, options: Options, index: int, count: int, topology_query: hwloc.Query | None,
        load_more: Callable[[], object],
    ) -> None:  # fmt: skip
        """This is daemon `index` of `count`. `load_more` is called for a message that no part handles yet."""
        self.mode = mode
        self.options = options
        self.index = index
        self.record = slurm.describe_node(new_token(), index)
        self.host = self.record["hostname"]
        self.cpus = CpuSet(os.sched_getaffinity(0)).mask  # all that the job has on this node
        self.loop = Loop()
        self.console = Console(self.loop, self._console_broke)
        self.tree = Tree(index, count, self._send, self._deliver)
        self.mesh: Mesh | None = None  # carries the tree's packets, if there are other daemons
        self.messages: Handlers[InTree] = Handlers(load_more)
        self.services = Services(self.tree, self.messages, load_more)
        self.wired = False  # the first job's map has arrived
        self.stopping = False  # a signal or a deadlock has asked the ranks to end, and they get time for it
        self.aborting = False  # the ranks are being killed
        self.quitting = False  # this daemon is about to exit, with `status`
        self.status = 1
        self.at_exit: list[Callable[[], object]] = []
        self._topology_query = topology_query
        self._topology: Topology | None = None

    @property
    def topology(self) -> Topology:
        if self._topology is None:
            self._topology = Topology((self._topology_query or hwloc.Query()).masks())
        return self._topology

    def _send(self, neighbour: int, packet: ToNeighbour) -> None:
        if self.mesh is not None:
            self.mesh.send(neighbour, packet)

    def _deliver(self, content: InTree) -> None:
        try:
            self.messages.dispatch(content)
        except PyrteError as error:
            self.fail(1, str(error))
        except OSError as error:
            self.fail(1, f"the daemon on {self.host} cannot go on: {error}")

    def _console_broke(self, error: OSError) -> None:
        if isinstance(error, BrokenPipeError):
            self.fail(141, "")  # as SIGPIPE ends any program before `| head`
        else:
            self.fail(1, f"cannot write the job's output: {error.strerror}")

    def fail(self, status: int, text: str) -> None:
        """End the job everywhere. The first failure to reach the root is the one that is reported."""
        if self.aborting:
            return
        if self.index != ROOT and self.mesh is None:
            self.end_subtree(status, text)
            return
        if self.index != ROOT and not self.wired:
            self.loop.after(EARLY_FAILURE, lambda: self.end_subtree(status, text))
        self.tree.tell_root(in_tree.failure(status, text))

    def end_subtree(self, status: int, text: str) -> None:
        """End this daemon and those below it, which are cut off from the root."""
        if self.quitting:
            return
        if text:
            self.console.say(f"pyrte: {text}\n")
        self.tree.tell_subtree(in_tree.shut_down(status))
