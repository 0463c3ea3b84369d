"""Found first by an interpreter that a pyrte job has started. It replaces itself with the right mpi4py."""

import importlib
import os
import sys

_SITE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


def _use_pyrte() -> bool:
    if "PYRTE_TICKET" not in os.environ and any(name in os.environ for name in ("PMI_FD", "PMI_PORT", "PMIX_RANK")):
        return False  # a rank has started a real MPI launcher
    sys.path.append(_SITE.removesuffix("/pyrte/compat/site"))  # pyrte need not be installed
    try:
        from pyrte import _engine, compat  # noqa: F401
    except ImportError:  # another Python, for which pyrte was not built
        return False
    finally:
        sys.path.pop()
    compat.install()
    return True


if not _use_pyrte():
    sys.path[:] = [path for path in sys.path if path != _SITE]
del sys.modules[__name__]
importlib.import_module(__name__)
