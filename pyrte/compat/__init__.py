"""Making `from mpi4py import MPI` give pyrte.MPI, inside a job that pyrte launched.

An installed mpi4py is used as it is, except for its MPI module. Without one, `standin` takes its place.
New interpreters learn of this from site/pyrte_hook.py.
"""

from __future__ import annotations

import os
import sys
from importlib.machinery import ExtensionFileLoader, ModuleSpec, PathFinder

from pyrte import ticket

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
    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        if name == "mpi4py":
            from importlib.util import spec_from_file_location

            return find_installed() or spec_from_file_location(
                name, f"{HERE}/standin.py", submodule_search_locations=[]
            )
        return ModuleSpec(name, self) if name == "mpi4py.MPI" else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        from pyrte import MPI

        sys.modules[module.__name__] = MPI


def export() -> None:
    paths = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path and path != SITE]
    os.environ["PYTHONPATH"] = os.pathsep.join([SITE, *paths])


def install() -> None:
    if not any(isinstance(finder, Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, Finder())
        export()
        _refuse_c_mpi()


def install_at_start_up() -> None:
    """In a new interpreter, before its program runs."""
    install()
    source = b""
    if sys.argv[0] == "-c":
        source = os.fsencode(sys.orig_argv[-len(sys.argv)])
    elif os.path.isfile(sys.argv[0]) and os.access(sys.argv[0], os.R_OK):
        with open(sys.argv[0], "rb") as file:
            source = file.read()
    ticket.reserve_for(source)


def _refuse_c_mpi() -> None:
    """An extension that calls a C MPI library would crash, or run as a world of one in every rank."""
    from pyrte._linux import library_reaches

    load = ExtensionFileLoader.create_module

    def create_module(self: ExtensionFileLoader, spec: ModuleSpec) -> ModuleType:
        if library_reaches(os.fsencode(self.path), b"MPI_Init", sys.getdlopenflags()) and _calls_mpi(self.path):
            raise ImportError(
                f"{spec.name} links a C MPI library, which cannot talk to pyrte's ranks. "
                "Use a build of it without MPI, or run this program with that MPI's own launcher.",
                name=spec.name,
                path=self.path,
            )
        return load(self, spec)

    ExtensionFileLoader.create_module = create_module  # type: ignore[method-assign]


def _calls_mpi(path: str) -> bool:
    """Many libraries link MPI only through a dependency, and never use it. Those name none of it."""
    import mmap

    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as image:
        return any(image.find(name) >= 0 for name in (b"MPI_Init", b"MPI_Comm_", b"ompi_mpi_comm_", b"mpi4py.MPI"))
