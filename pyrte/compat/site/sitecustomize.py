"""Python runs this at start-up, in every interpreter that a pyrte job has started. It may be another Python."""

import os
import sys

_SITE = os.path.dirname(os.path.abspath(__file__))


def _install() -> None:
    sys.path.append(_SITE[: -len("/pyrte/compat/site")])  # pyrte need not be installed
    try:
        from pyrte import compat
    except (ImportError, SyntaxError):  # it was not built for this Python
        return
    finally:
        sys.path.pop()
    compat.install()


sys.path[:] = [path for path in sys.path if path != _SITE]
# These variables show that a rank has started a real MPI launcher, whose processes need the real mpi4py.
if "PYRTE_TICKET" in os.environ or not any(name in os.environ for name in ("PMI_FD", "PMI_PORT", "PMIX_RANK")):
    _install()

_this = sys.modules.pop(__name__)
try:  # the one that this file hides
    __import__(__name__)
except ModuleNotFoundError as error:
    if error.name != __name__:
        raise
finally:
    sys.modules.setdefault(__name__, _this)
