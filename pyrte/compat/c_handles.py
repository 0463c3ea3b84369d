"""Noticing that a program needs the handles of a C MPI library, which pyrte's engine does not have.

Each watcher is given `need`, which gets the reason. It returns only if mpi4py.MPI is, or will be, the real one.
"""

from __future__ import annotations

import os
import sys
from importlib.machinery import ExtensionFileLoader

from pyrte._linux import library_reaches
from pyrte.compat import libraries
from pyrte.ticket import ENGINE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

    Need = Callable[[str], None]

# Symbols, as C and Fortran spell them. Many files link MPI only through a dependency, and name none.
USES = (b"\0MPI_Comm_", b"\0MPI_Allreduce", b"\0MPI_Barrier", b"\0mpi_comm_", b"\0mpi_allreduce")
STARTS = (b"MPI_Init\0", b"MPI_Init_thread\0", b"mpi_init_", b"MPI_Session_init\0")


class _Seen:
    own_file: str | None = None  # pyrte.MPI's, once that is mpi4py.MPI
    number_given: str | None = None  # the call by which the program has got a handle of pyrte's as a number
    awaits_start: str | None = None  # why a library that was loaded before mpi4py.MPI needs the real one
    watching_ctypes = False


def _names(path: str, *names: bytes) -> bool:
    import mmap

    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as image:
        return any(image.find(name) >= 0 for name in names)


def _check_library(name: str, path: str, need: Need) -> None:
    """For a file that links MPI. One that starts MPI by itself needs nothing: it joins beside pyrte's engine."""
    if _Seen.number_given and _names(path, b"MPI_", b"mpi_"):
        need(f"{name} may be given the handle from {_Seen.number_given}")
    if _names(path, *USES) and not _names(path, *STARTS) and not libraries.have_started():
        _Seen.awaits_start = f"{name} calls an MPI library, and leaves it to mpi4py to start that"
        if _Seen.own_file is not None:
            need(_Seen.awaits_start)


def before_choosing(need: Need) -> None:
    """Call when mpi4py.MPI is imported."""
    if _Seen.awaits_start is not None and not libraries.have_started():
        need(_Seen.awaits_start)


def before_neuron() -> None:
    """NEURON is parallel if mpi4py has started its library, and otherwise is silently a world of one in each rank."""
    if _Seen.own_file is not None and sys.modules["mpi4py.MPI"].COMM_WORLD.size > 1:
        os.environ.setdefault("NEURON_INIT_MPI", "1")


def watch_extensions(need: Need) -> None:
    load = ExtensionFileLoader.create_module

    def create_module(self: ExtensionFileLoader, spec: ModuleSpec) -> ModuleType:
        if library_reaches(os.fsencode(self.path), b"MPI_Init", sys.getdlopenflags()):
            if _names(self.path, b"mpi4py.MPI"):
                need(f"{spec.name} uses mpi4py's C interface")
            else:
                _check_library(spec.name, self.path, need)
        return load(self, spec)

    ExtensionFileLoader.create_module = create_module  # type: ignore[method-assign]


def watch_ctypes(need: Need) -> None:
    if _Seen.watching_ctypes:
        return
    import _ctypes

    _Seen.watching_ctypes, dlopen = True, _ctypes.dlopen

    def watched(name: Any, *flags: int) -> int:
        if name and _Seen.own_file and os.fsdecode(name) == _Seen.own_file:
            need("the program loads MPI.__file__ as a C library")
        handle = dlopen(name, *flags)
        if name and library_reaches(os.fsencode(name), b"MPI_Init", os.RTLD_LAZY | os.RTLD_NOLOAD):
            path = os.fsdecode(name)
            if "/" in path:
                _check_library(path, path, need)
            elif _Seen.number_given:
                need(f"{path} may be given the handle from {_Seen.number_given}")
        return handle

    vars(_ctypes).update(dlopen=watched)
    if "ctypes" in sys.modules:
        vars(sys.modules["ctypes"]).update(_dlopen=watched)


def watch_module(module: ModuleType, need: Need) -> None:
    """`module` is pyrte.MPI."""
    if _Seen.own_file is not None:
        return
    _Seen.own_file = module.__file__

    def refusing(name: str, refuse: Callable[..., object]) -> Callable[..., object]:
        def call(*arguments: object) -> object:
            if os.environ.get(ENGINE) != "pyrte":  # no handle comes of it, so there the program may catch the error
                need(f"the program calls MPI.{name}")
            return refuse(*arguments)

        return call

    def missing(name: str) -> object:
        if name == "__pyx_capi__" and libraries.is_any_loaded():
            need("an extension uses mpi4py's C interface")
        raise AttributeError(f"module 'mpi4py.MPI' has no attribute {name!r}")

    def as_number(name: str) -> Callable[[Any], int]:
        """Such a number may only be meant for f2py or fromhandle, unless there is a library that could take it."""

        def convert(self: Any) -> int:
            if _Seen.number_given is None and libraries.is_any_loaded():
                need(f"the program takes {name} for a C or Fortran library")
            _Seen.number_given = name
            return int(self.toint())

        return convert

    for name in ("_addressof", "_handleof", "_sizeof"):
        setattr(module, name, refusing(name, getattr(module, name)))
    vars(module).update(__getattr__=missing)
    for name in ("Comm", "Datatype", "Errhandler", "Group", "Info", "Op", "Win"):
        kind = getattr(module, name)
        kind.py2f, kind.handle = as_number(f"{name}.py2f()"), property(as_number(f"{name}.handle"))
