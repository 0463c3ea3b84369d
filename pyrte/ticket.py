"""The ticket: an environment variable by which a process, however it was started, finds its rank.

The first process that imports MPI takes the rank, so wrappers and `exec` do no harm. The ticket then names that
process, and its children are worlds of one. A program whose own source imports MPI reserves the ticket at its start,
so that it may run such children earlier too.
"""

from __future__ import annotations

import os

from pyrte.version import VERSION

VARIABLE = "PYRTE_TICKET"  # compat/site/pyrte_hook.py and pyrte.pth read it too
ENGINE = "PYRTE_ENGINE"  # --engine, for the rank and its children
OPEN, RESERVED, TAKEN = "open", "reserved", "taken"
# If a rank's Python does not load pyrte, it imports the real mpi4py and would silently be a world of one. mpi4py
# converts this variable to a number when it is imported, so a text makes the import fail with an error that quotes it.
TRIPWIRE = "MPI4PY_PICKLE_THRESHOLD"
TRIPWIRE_TEXT = (  # compat/site/pyrte_hook.py knows it by its first word
    "pyrte is not active in this Python, so each rank would be a world of one. "
    "Install pyrte for it, or keep the PYTHONPATH that pyrte has set"
)


class Ticket:
    def __init__(
        self, socket: str, jobid: int, vpid: int, size: int, state: str = OPEN, holder: int = 0, version: str = VERSION
    ) -> None:
        self.socket = socket  # the daemon's
        self.jobid = jobid
        self.vpid = vpid
        self.size = size
        self.state = state
        self.holder = holder  # the process that has reserved or taken it
        self.version = version

    @classmethod
    def inherited(cls) -> Ticket | None:
        words = os.environ.get(VARIABLE, "").split()
        if len(words) != 7:
            return None
        socket, jobid, vpid, size, state, holder, version = words
        return cls(socket, int(jobid), int(vpid), int(size), state, int(holder), version)

    def export(self, state: str) -> None:
        self.state, self.holder = state, 0 if state == OPEN else os.getpid()
        os.environ[VARIABLE] = " ".join(map(str, vars(self).values()))

    @property
    def is_for_this_process(self) -> bool:
        return self.holder in (0, os.getpid())


def set_tripwire() -> None:
    os.environ.setdefault(TRIPWIRE, TRIPWIRE_TEXT)


def remove_tripwire() -> None:
    if os.environ.get(TRIPWIRE) == TRIPWIRE_TEXT:
        del os.environ[TRIPWIRE]


def reserve_for(source: bytes) -> None:
    """Call with the main program's source, before that runs."""
    ticket = Ticket.inherited()
    if ticket is not None and ticket.state != TAKEN and ticket.is_for_this_process:
        ticket.export(RESERVED if _imports_mpi(source) else OPEN)


def _imports_mpi(source: bytes) -> bool:
    lines = (line for line in source.splitlines() if b"mpi4py" in line or b"pyrte" in line)
    statements = (statement.replace(b",", b" ").split() for line in lines for statement in line.split(b";"))
    return any(
        words[0] in (b"import", b"from") and word.partition(b".")[0] in (b"mpi4py", b"pyrte")
        for words in statements
        for word in words
    )
