"""Starting a node's daemon and its nursery."""

from __future__ import annotations

import _socket
import os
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


def _warm_up() -> None:
    """Do once what every Python rank would."""
    import pyrte.api.environment
    import pyrte.compat.c_handles
    import pyrte.rank.engines  # noqa: F401
    from pyrte.compat import libraries

    libraries.prepare()


def run_nursery(channel: Channel, options: Options, own: Program | None, forks_python: bool) -> Nursery:
    """Serve as the parent of ranks until the job is over. In a rank this never returns.

    Under srun, `own` is the task's program. Otherwise each order names one. Without `forks_python`, all are commands.
    """
    from pyrte.rank import app, runtime

    if forks_python:
        _warm_up()
    runtime.forbidden = "a module of --preload imports MPI, which only a rank can do: leave it out"
    preload = Preload(options.preload or [])
    nursery = Nursery(channel, preload.before_fork)
    order = nursery.serve()
    if order is not None:
        preload.after_fork()
        program = own if order["program"] is None else Program(**order["program"])
        assert program is not None
        app.become_rank(order, program, options)
    return nursery


def run_daemon(setup: Setup, listener: _socket.socket) -> int:
    """Be the node's daemon, and return the job's exit status."""
    ours, theirs = _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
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
        kinds = {program["kind"] for program in setup.programs}  # only the root knows them yet
        run_nursery(Channel(theirs), setup.options, None, kinds != {"command"})
        os._exit(0)
    theirs.close()
    from pyrte.daemon.main import Daemon

    try:
        return Daemon(setup, listener, ours).run()
    finally:
        ours.close()
        os.waitpid(nursery, 0)
