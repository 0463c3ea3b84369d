"""What a launcher tells the daemon that it starts."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from pyrte.daemon.node import Node
    from pyrte.hardware.hwloc import Query
    from pyrte.options import Options, ProgramFields
    from pyrte.placement.plan import Request
    from pyrte.wire.loop import Loop

LAUNCHED = "launched"  # pyrte's launcher is the root, and the daemons start the ranks
STEP = "step"  # Slurm started the tasks, and they report to the daemons
ALONE = "alone"  # a world of one that has come to need a daemon


class Setup:
    def __init__(self, mode: str, options: Options, socket_name: str, hosts: list[str], index: int = 0) -> None:
        self.mode = mode
        self.options = options
        self.socket_name = socket_name
        self.hosts = hosts  # one per daemon
        self.index = index
        self.command = sys.orig_argv  # for --ps
        self.topology_query: Query | None = None

        # STEP and ALONE
        self.tasks: list[int] = []  # the ranks to expect on this node
        self.size = 0
        self.jobid = 0
        self.pmi_fd: int | None = None

        # How daemons find each other: keys and, without `parent`, ports come from `secret`.
        # Without that, they come from the user's key and `salt`.
        self.secret: bytes | None = None
        self.salt = ""
        self.parent: tuple[list[str], int] | None = None
        self.start_children: Callable[[Node, Setup, int], None] | None = None  # gets the port that they should join

        # The root of a LAUNCHED job
        self.request: Request | None = None
        self.host_daemons: list[int] = []  # the daemon of each of request.hosts
        # Starts passing on signals that reach the job by another way, and returns what ends that.
        self.relay_signals: Callable[[Loop, Callable[[int], None]], Callable[[], None]] | None = None
        self.programs: list[ProgramFields] = []
