"""The entry point of a daemon in a new interpreter: on another host, or beside a plain `python app.py`."""

from __future__ import annotations

import _socket
import os
import sys

from pyrte import slurm
from pyrte.daemon.setup import ALONE, Setup
from pyrte.errors import PyrteError
from pyrte.launch import remote
from pyrte.launch.node import run_daemon
from pyrte.launch.step import setup_for
from pyrte.options import Options
from pyrte.wire import channel as channels

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pyrte.wire.records import LocalOrders


def _beside_a_rank(orders: LocalOrders) -> tuple[Setup, _socket.socket]:
    listener = _socket.socket(fileno=orders["listener"])
    os.set_inheritable(listener.fileno(), False)
    listener.setblocking(False)
    options = Options.from_environment()
    if orders["alone"] is not None:
        jobid, socket_name = orders["alone"]
        os.setpgid(0, 0)  # Ctrl-C is for the program, which may well survive it
        setup = Setup(ALONE, options, socket_name, [os.uname().nodename])
        setup.tasks, setup.size, setup.jobid = [0], 1, jobid
        options.settle_encryption("SLURMD_NODENAME" in os.environ, 1)  # only what Slurm starts on a node has that
    else:
        setup = setup_for(slurm.Step(), options, orders["pmi_fd"], listener)
    setup.command = orders["command"]
    return setup, listener


def main() -> None:
    try:
        if len(sys.argv) > 2:
            setup, listener = _beside_a_rank(channels.decode(bytes.fromhex(sys.argv[2])))
        else:
            setup = remote.read_setup()
            listener = channels.listen(setup.socket_name)
        status = run_daemon(setup, listener)
    except PyrteError as error:
        sys.exit(f"pyrte: on {os.uname().nodename}: {error}")
    sys.exit(status if len(sys.argv) > 2 else 0)
