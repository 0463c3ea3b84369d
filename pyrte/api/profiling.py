"""A rank's side of --profile: which calls are recorded, and under what names."""

from __future__ import annotations

import mmap
import os

from pyrte import _engine as engine
from pyrte._linux import memory_file
from pyrte.api import comm, file, window
from pyrte.rank import runtime
from pyrte.version import PACKAGE
from pyrte.wire import profiles
from pyrte.wire.protocol import Fds

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

# The timeline's calls: of the whole job, and the fewest and the most that this leaves a rank.
JOB_EVENTS, FEWEST_EVENTS, MOST_EVENTS = 400_000, 40, 100_000
LONGEST_FILE_NAME = 200  # in bytes, so that a label fits the ledger
# Methods that never involve another rank or a file, by how their names start; and those that only look so.
_LOCAL = (
    "Get_", "Set_", "Is_", "Cart_map", "Graph_map", "Shift", "Compare", "Shared_query", "Attach", "Detach", "Abort",
    "Create_errhandler", "Create_keyval", "Free_keyval", "Delete_attr", "Call_errhandler", "_", "from", "to",
    "py2f", "f2py",
)  # fmt: skip
_NOT_LOCAL = ("Get_accumulate", "Get_status", "Set_view", "Set_size", "Set_atomicity", "Compare_and_swap")


def _label(frame: FrameType, call: str) -> bytes | None:
    """None in pyrte and in mpi4py's helpers, whose calls count for the line that called those."""
    path = frame.f_code.co_filename
    if path.startswith(PACKAGE + os.sep) or f"{os.sep}mpi4py{os.sep}util{os.sep}" in path:
        return None
    return f"{call} {frame.f_lineno} ".encode() + os.fsencode(path.removeprefix(_start_folder))[-LONGEST_FILE_NAME:]


_start_folder = os.path.join(os.getcwd(), "")


def _record_methods(classes: dict[type, str]) -> None:
    """`classes` gives each the prefix of its calls' names. Their bases are included."""
    owners = {base: prefix for one, prefix in classes.items() for base in one.__mro__}
    for owner, prefix in owners.items():
        for name, member in list(vars(owner).items()):
            is_method = callable(member) or isinstance(member, classmethod)
            if is_method and (not name.startswith(_LOCAL) or name.startswith(_NOT_LOCAL)):
                engine.record_method(owner, name, prefix + name)


def start() -> None:
    rank = runtime.current()
    rank.need_daemon()
    events = min(max(JOB_EVENTS // rank.map.size, FEWEST_EVENTS), MOST_EVENTS) if rank.options.profile_file else 0
    fd = memory_file("pyrte-profile")
    os.ftruncate(fd, engine.ledger_size(events))
    engine.open_ledger(mmap.mmap(fd, 0), events, _label)
    rank.daemon.send(profiles.ledger_opened(Fds([fd])))
    os.register_at_fork(after_in_child=engine.leave_ledger)
    rank.ending.before_finishing(lambda: engine.set_profiling(False))
    plain = comm.Cartcomm, comm.Intercomm, engine.Prequest, engine.Message
    _record_methods({window.Win: "Win.", file.File: "File."} | dict.fromkeys(plain, ""))
