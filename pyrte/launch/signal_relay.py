"""Signals for a batch job on one node.

`scancel --signal` and `sbatch --signal` reach a job's steps but not its script, and a launcher that runs all ranks
itself has no step. So it starts one: a shell that reports the signals that it gets.
"""

from __future__ import annotations

import os
import signal
import socket
import time

from pyrte.slurm import job, srun

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from pyrte.wire.loop import Loop

SIGNALS = {name: signal.Signals[f"SIG{name}"] for name in ("HUP", "INT", "TERM", "USR1", "USR2")}
# Not every shell interrupts `read` for a trap, but all interrupt `wait`. The script ends with its standard input.
SCRIPT = (
    f"exec 3<&0; trap '' {' '.join(SIGNALS)}; while read -r _; do :; done <&3 & "
    + "".join(f"trap 'echo {name}' {name}; " for name in SIGNALS)
    + "while kill -0 $! 2> /dev/null; do wait $!; done; exit 0"
)
ECHO = 0.5  # `scancel --full` may signal srun too, which passes a copy on within this many seconds


def start(loop: Loop, deliver: Callable[[int], None]) -> Callable[[], None]:
    """Calls `deliver` with each signal that is sent to the job's steps. Returns what ends the relay."""
    component = job.components()[0]
    step = srun.Srun(component, [os.environ.get("SLURMD_NODENAME") or component.nodes[0]], "none")
    step.options.append("--job-name=pyrte-signals")
    ours, theirs = socket.socketpair()
    with theirs:
        try:
            pid = os.posix_spawnp(
                "srun",
                step.command("/bin/sh", "-c", SCRIPT),
                step.environment,
                file_actions=[
                    (os.POSIX_SPAWN_DUP2, theirs.fileno(), 0),
                    (os.POSIX_SPAWN_DUP2, theirs.fileno(), 1),
                    (os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0),
                ],
                setpgroup=0,  # or it would pass on what is sent to the script's process group
            )
        except OSError:  # as in a container; the job runs without these signals
            ours.close()
            return lambda: None
    unread = b""
    last: dict[str, float] = {}

    def receive() -> None:
        nonlocal unread
        try:
            data = ours.recv(4096)
        except OSError:
            data = b""
        if not data:
            stop()
        *lines, unread = (unread + data).split(b"\n")
        for line in lines:
            name = line.decode(errors="replace")
            if name in SIGNALS and time.monotonic() - last.get(name, -ECHO) >= ECHO:
                last[name] = time.monotonic()
                deliver(SIGNALS[name])

    def stop() -> None:
        if ours.fileno() >= 0:
            loop.forget(ours.fileno())
            ours.close()
            os.waitpid(pid, os.WNOHANG)

    loop.on_readable(ours.fileno(), receive)
    return stop
