"""Starting a node's daemon and its nursery."""

from __future__ import annotations

import gc
import os
import socket
import sys

from pyrte._cpuset import CpuSet
from pyrte.daemon.nursery import Nursery
from pyrte.errors import PyrteError
from pyrte.options import Program
from pyrte.wire.channel import Channel

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from pyrte.daemon.setup import Setup
    from pyrte.options import Options


def nurse(channel: Channel, options: Options, own: Program | None) -> Nursery:
    """Serve as the parent of ranks until the job is over. In a rank this never returns."""
    import pyrte.api.environment  # noqa: F401  (once, rather than in every rank)
    from pyrte.rank import app, runtime

    runtime.forbidden = "a module of --preload imports MPI, which only a rank can do: leave it out"
    nursery = Nursery(channel, _preloader(options.preload or []))
    order = nursery.serve()
    if order is not None:
        app.become_rank(order, own or Program(**order["program"]), options)
    return nursery


def _preloader(modules: list[str]) -> Callable[[dict[str, Any]], None]:
    pending = list(modules)
    ready = False

    def prepare(order: dict[str, Any]) -> None:
        nonlocal ready
        if ready:
            return
        if pending:
            inherited = os.sched_getaffinity(0)
            os.environ.update((order["program"] or {}).get("environment", {}))
            # A BLAS library counts the CPUs when it is loaded, and each rank will have only its share.
            os.sched_setaffinity(0, CpuSet.from_mask(order["cpus"]))
            try:
                for module in pending:
                    __import__(module)
            except Exception as error:
                raise PyrteError(f"--preload {module}: {error}") from None
            finally:
                os.sched_setaffinity(0, inherited)
        gc.freeze()  # or each rank's collector would copy every page that the ranks share
        ready = True

    return prepare


def run_daemon(setup: Setup, listener: socket.socket) -> int:
    """Be the node's daemon, and return the job's exit status."""
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    sys.stdout.flush()
    nursery = os.fork()
    if nursery == 0:
        ours.close()
        listener.close()
        if setup.topology_query is not None:
            setup.topology_query.close()
        if setup.pmi_fd is not None:
            os.close(setup.pmi_fd)
        nurse(Channel(theirs), setup.options, None)
        os._exit(0)
    theirs.close()
    from pyrte.daemon.node import Daemon

    try:
        return Daemon(setup, listener, ours).run()
    finally:
        ours.close()
        os.waitpid(nursery, 0)
