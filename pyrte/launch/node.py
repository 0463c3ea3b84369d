"""Starting a node's daemon and its nursery."""

from __future__ import annotations

import os
import socket
import sys

from pyrte.daemon.nursery import Nursery
from pyrte.daemon.setup import LAUNCHED
from pyrte.launch.preload import Preload
from pyrte.options import Program
from pyrte.wire.channel import Channel

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pyrte.daemon.setup import Setup
    from pyrte.options import Options


def nurse(channel: Channel, options: Options, own: Program | None) -> Nursery:
    """Serve as the parent of ranks until the job is over. In a rank this never returns."""
    import pyrte.api.environment  # noqa: F401  (once, rather than in every rank)
    from pyrte.rank import app, runtime

    runtime.forbidden = "a module of --preload imports MPI, which only a rank can do: leave it out"
    preload = Preload(options.preload or [])
    nursery = Nursery(channel, preload.before_fork)
    order = nursery.serve()
    if order is not None:
        preload.after_fork()
        app.become_rank(order, own or Program(**order["program"]), options)
    return nursery


def run_daemon(setup: Setup, listener: socket.socket) -> int:
    """Be the node's daemon, and return the job's exit status."""
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    sys.stdout.flush()
    nursery = os.fork()
    if nursery == 0:
        ours.close()
        listener.close()
        if setup.mode == LAUNCHED:
            os.setpgid(0, 0)  # Ctrl-Z must not stop it before it has stopped the ranks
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
