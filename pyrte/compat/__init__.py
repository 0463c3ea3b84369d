"""Making `from mpi4py import MPI` give pyrte.MPI, or the real one that --engine asks for, inside a job.

An installed mpi4py is used as it is, except for its MPI module. Without one, `standin` takes its place.
New interpreters learn of this from site/pyrte_hook.py.
The launcher imports this package too, so what only a rank needs is imported in the functions.
"""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

from pyrte import ticket
from pyrte.compat import import_hooks

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from types import ModuleType

HERE = os.path.dirname(os.path.abspath(__file__))
SITE = f"{HERE}/site"


def find_installed() -> ModuleSpec | None:
    spec = PathFinder.find_spec("mpi4py")
    return spec if spec is not None and spec.origin is not None else None


class Finder:
    def __init__(self) -> None:
        from pyrte.compat import c_handles

        self._c_handles = c_handles
        c_handles.watch_extensions(_needs_handles)
        if "ctypes" in sys.modules:
            c_handles.watch_ctypes(_needs_handles)

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        if name == "ctypes":
            self._c_handles.watch_ctypes(_needs_handles)
        if name == "neuron":
            self._c_handles.before_neuron()
        if name == "mpi4py":
            from importlib.util import spec_from_file_location

            return find_installed() or spec_from_file_location(
                name, f"{HERE}/standin.py", submodule_search_locations=[]
            )
        return ModuleSpec(name, self) if name == "mpi4py.MPI" else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        from pyrte.rank import engines

        self._c_handles.before_choosing(_needs_handles)
        if engines.choose() == "library":
            engines.load_library(self)
            return
        from pyrte import MPI

        sys.modules[module.__name__] = MPI
        self._c_handles.watch_module(MPI, _needs_handles)


def export() -> None:
    paths = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path and path != SITE]
    os.environ["PYTHONPATH"] = os.pathsep.join([SITE, *paths])


def install() -> None:
    if not any(isinstance(finder, Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, Finder())
        export()
        import_hooks.when_imported("pdb", _adapt_debugger)


def install_at_start_up() -> None:
    """In a new interpreter, before its program runs."""
    from pyrte.compat import libraries, restart

    if libraries.MARK in os.environ and libraries.is_any_loaded():
        ticket.remove_tripwire()  # an MPI program has embedded Python, so mpi4py must be on that program's library
        return
    libraries.forget_inherited()
    restart.remember_start(None)
    install()
    source = b""
    if sys.argv[0] == "-c":
        source = os.fsencode(sys.orig_argv[-len(sys.argv)])
    elif os.path.isfile(sys.argv[0]) and os.access(sys.argv[0], os.R_OK):
        with open(sys.argv[0], "rb") as file:
            source = file.read()
    ticket.reserve_for(source)
    own = ticket.Ticket.inherited()
    if own is not None and own.is_for_this_process and own.state != ticket.TAKEN:
        libraries.offer(own.socket, own.jobid, own.vpid)


def _adapt_debugger(pdb: ModuleType) -> None:
    from pyrte.rank import debugger

    debugger.adapt(pdb)


def _needs_handles(why: str) -> None:
    from pyrte.rank import engines

    engines.need_handles(why)
