"""An HPC runtime for Python: it starts parallel jobs, knows where each peer is, and runs mpi4py programs."""

from __future__ import annotations

import sys

from pyrte.version import VERSION as __version__

try:
    from pyrte._cpuset import CpuSet
except ModuleNotFoundError:
    raise ImportError(
        f"pyrte's extensions are not built in {__path__[0]} for this Python. "
        f"Run `{sys.executable} -m pip install -e .` in the folder above it, or start Python in another folder."
    ) from None

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pyrte import MPI, modex
    from pyrte.api.connection_list import Connection
    from pyrte.api.connections import connections, preconnect
    from pyrte.api.naming import lookup, publish, unpublish
    from pyrte.api.nearness import peer, split
    from pyrte.errors import NotFound, PyrteError, TimedOut
    from pyrte.hardware.topology import Topology
    from pyrte.locality import Locality
    from pyrte.names import ProcessName
    from pyrte.rank.peers import Peer

__all__ = [
    "MPI", "Connection", "CpuSet", "Locality", "NotFound", "Peer", "ProcessName", "PyrteError", "TimedOut", "Topology",
    "__version__", "connections", "lookup", "modex", "peer", "preconnect", "publish", "split", "unpublish",
]  # fmt: skip

# Imported on first use: the launcher needs none of them, and MPI joins the job.
_HOMES = {
    "api.connection_list": ("Connection",),
    "api.connections": ("connections", "preconnect"),
    "api.naming": ("lookup", "publish", "unpublish"),
    "api.nearness": ("peer", "split"),
    "errors": ("NotFound", "PyrteError", "TimedOut"),
    "hardware.topology": ("Topology",),
    "locality": ("Locality",),
    "names": ("ProcessName",),
    "rank.peers": ("Peer",),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        home = name if name in ("MPI", "modex") else next((home for home in _HOMES if name in _HOMES[home]), None)
        if home is None:
            raise AttributeError(f"module 'pyrte' has no attribute {name!r}")
        __import__(f"pyrte.{home}")
        module = sys.modules[f"pyrte.{home}"]
        globals()[name] = module if home == name else getattr(module, name)
        return globals()[name]
