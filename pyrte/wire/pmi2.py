"""The part of PMI-2 that swaps a few strings between the tasks of a Slurm step. Its values are public."""

from __future__ import annotations

import os
import select
import socket
import stat
import struct

from pyrte.errors import PyrteError

LARGEST_VALUE = 1023
LARGEST_REPLY = 65536
SHARE_OF_JOIN_TIMEOUT = 0.7  # the rest goes to finding out who is missing


def parse_reply(text: str) -> dict[str, str]:
    """Fields as in "cmd=kvs-get-response;rc=0;". pyrte's own values never hold a semicolon."""
    return {key: value for key, _, value in (field.partition("=") for field in text.split(";")) if key}


def leads_to_slurm(fd: int) -> bool:
    """Whether PMI_FD can be used. Slurm serves it once, so an earlier program of the task may have used it up; and
    `subprocess` closes it, after which the number may belong to any other file.
    """
    try:
        if not stat.S_ISSOCK(os.fstat(fd).st_mode):
            return False
        with socket.socket(fileno=os.dup(fd)) as link:
            if link.family != socket.AF_UNIX or link.getsockname() or link.getpeername():
                return False  # Slurm's is one of a pair, which have no names
            pid, uid, _ = struct.unpack("iII", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        if pid and uid == os.geteuid():  # otherwise its maker is another user, or outside this container
            with open(f"/proc/{pid}/comm", "rb") as name:
                if not name.read().startswith(b"slurmstepd"):
                    return False
    except OSError:
        return False
    poller = select.poll()
    poller.register(fd, select.POLLIN)
    return not poller.poll(0)  # the server never speaks first, so this would be its hanging up


class Client:
    """Raises TimeoutError when Slurm is silent for `timeout`, as it is while a task is missing."""

    def __init__(self, fd: int, step: str, rank: int, timeout: float) -> None:
        self._socket = socket.socket(fileno=fd)
        self._socket.settimeout(timeout)
        self._file = self._socket.makefile("rb")
        self._socket.sendall(b"cmd=init pmi_version=2 pmi_subversion=0\n")
        if b"rc=0" not in (greeting := self._file.readline(LARGEST_REPLY)):
            raise PyrteError(f"Slurm refused PMI-2: {greeting.decode(errors='replace').strip() or 'it hung up'}")
        self._command("fullinit", pmijobid=step, pmirank=str(rank), threaded="FALSE")

    def _command(self, name: str, **fields: str) -> dict[str, str]:
        body = "".join(f"{key}={value};" for key, value in {"cmd": name, **fields}.items())
        self._socket.sendall(f"{len(body):<6}{body}".encode())
        length = self._file.read(6).strip()
        if not length.isdigit() or int(length) > LARGEST_REPLY:
            raise PyrteError(f"Slurm's PMI-2 server gave no answer to {name}")
        reply = parse_reply(self._file.read(int(length)).decode(errors="replace"))
        if reply.get("rc", "0") != "0":
            raise PyrteError(f"Slurm's PMI-2 server refused {name}: {reply.get('errmsg', reply['rc'])}")
        return reply

    def put(self, key: str, value: str) -> None:
        assert len(value) <= LARGEST_VALUE
        self._command("kvs-put", key=key, value=value)

    def fence(self) -> None:
        try:
            self._command("kvs-fence")
        except TimeoutError:
            self._socket.shutdown(socket.SHUT_RD)  # tells the task's next program that this is used up
            raise

    def get(self, key: str) -> str | None:
        reply = self._command("kvs-get", jobid="", srcid="-1", key=key)
        return reply["value"] if reply.get("found") == "TRUE" else None

    def close(self) -> None:
        self._command("finalize")
        self._file.close()
        self._socket.close()
