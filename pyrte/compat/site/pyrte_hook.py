"""What every interpreter that a pyrte job starts does first. It may be another Python, which cannot import pyrte.

Two ways lead here: sitecustomize.py by PYTHONPATH, and pyrte.pth where pyrte is installed, which also works behind a
wrapper that sets PYTHONPATH and under `python -I`. If neither does, the tripwire of pyrte/ticket.py stops mpi4py.
"""

import os
import sys

SITE = os.path.dirname(os.path.abspath(__file__))


def remove_tripwire() -> None:
    """As pyrte.ticket does, which this Python may be unable to import."""
    if os.environ.get("MPI4PY_PICKLE_THRESHOLD", "").startswith("pyrte "):
        del os.environ["MPI4PY_PICKLE_THRESHOLD"]


class Refusal:
    """Ends a process that would be a rank when it imports MPI. An ImportError would be taken for "run serially"."""

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "mpi4py.MPI":
            advice = "Install pyrte for it and start the job with that Python, or use --engine library."
            os.write(2, os.fsencode(f"pyrte: {sys.executable} cannot be a rank: {self.reason}. {advice}\n"))
            os._exit(1)


def has_another_launcher() -> bool:
    """pyrte sets PMI_FD too, and marks its own with the descriptor's number and inode."""
    if "PMI_PORT" in os.environ or "PMIX_RANK" in os.environ:
        return True
    fd, _, inode = os.environ.get("PYRTE_LIBRARY_SOCKET", "").partition(" ")
    if os.environ.get("PMI_FD", fd) != fd:
        return True
    try:
        found = os.fstat(int(fd))
    except (OSError, ValueError):
        return False
    return found.st_mode >> 12 == 0o14 and str(found.st_ino) != inode  # another socket


def install() -> None:
    if has_another_launcher():
        remove_tripwire()  # a rank has started a real MPI launcher, whose processes need the real mpi4py
        return
    sys.path.append(SITE[: -len("/pyrte/compat/site")])  # pyrte need not be installed
    try:
        from pyrte import compat
    except (ImportError, SyntaxError):
        remove_tripwire()
        size, state = os.environ.get("PYRTE_TICKET", "").split()[3:5] or ("1", "")
        if size != "1" and state == "open" and os.environ.get("PYRTE_ENGINE") != "library":
            sys.meta_path.insert(0, Refusal("pyrte was not built for this Python"))
    else:
        compat.install_at_start_up()
    finally:
        sys.path.pop()
