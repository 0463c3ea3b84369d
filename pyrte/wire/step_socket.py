"""The socket at which a Slurm step's tasks meet their node's daemon.

Its usual name follows from the step's id, so another user could take it first. The daemon then adds a random ending,
and the tasks look for that in the kernel's list. No secret is needed: in containers, tasks may not even share a home.
"""

from __future__ import annotations

import _socket
import os
import time

from pyrte.wire.channel import listen, local_address, pid_of_other_end

PATIENCE = 1.0  # seconds, for which a name that cannot be used is taken to belong to a daemon that starts or ends


def _is_ours(name: str) -> bool:
    """It does not wait, because a stranger need never accept."""
    sock = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    try:
        sock.setblocking(False)
        return sock.connect_ex(local_address(name)) == 0 and pid_of_other_end(sock) is not None
    finally:
        sock.close()


class StepSocket:
    def __init__(self, usual_name: str) -> None:
        self._usual = usual_name
        self._bound: list[str] = []
        self._patient_until = time.monotonic() + PATIENCE

    def listen(self) -> _socket.socket | None:
        """None for now if another process is this rank, or the step's previous program is still ending."""
        try:
            return listen(self._usual)
        except OSError:
            if time.monotonic() < self._patient_until or self.find() is not None:
                return None
        self._bound = [f"{self._usual}+{os.urandom(16).hex()}"]
        return listen(self._bound[0])

    def find(self) -> str | None:
        """The name at which this user's daemon listens, if it does."""
        others = self._listed() if time.monotonic() >= self._patient_until else []
        return next(filter(_is_ours, (*self._bound, self._usual, *others)), None)

    def _listed(self) -> list[str]:
        prefix = f"@{local_address(self._usual)[1:]}+".encode()
        try:
            with open("/proc/net/unix", "rb") as file:
                endings = {word[len(prefix) :] for word in file.read().split() if word.startswith(prefix)}
        except OSError:
            return []
        return [f"{self._usual}+{ending.decode()}" for ending in endings if len(ending) == 32 and ending.isalnum()]


def name_of(listener: _socket.socket) -> str:
    return str(listener.getsockname().decode().removeprefix(local_address("")))
