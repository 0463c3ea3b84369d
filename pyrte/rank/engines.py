"""--engine: whether mpi4py.MPI is pyrte's, or the installed one on its own MPI library."""

from __future__ import annotations

import os
import sys
lazy from importlib.util import module_from_spec

from pyrte import _engine as engine
from pyrte.compat import restart
from pyrte.rank import reporting, runtime
from pyrte.ticket import ENGINE
from pyrte.version import PACKAGE
from pyrte.wire import from_rank
lazy from pyrte.compat.opening import is_in_opening_imports

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn


class _Chosen:
    engine: str | None = None  # once mpi4py.MPI has been imported


def choose() -> str:
    """At the import of mpi4py.MPI. On either engine, this process joins the job."""
    rank = runtime.current()
    if "library" in (rank.options.engine, os.environ.get(ENGINE)):
        _Chosen.engine = os.environ[ENGINE] = "library"
    else:
        _Chosen.engine, rank.on_library_taken = "pyrte", _start_again
    return _Chosen.engine


def load_library(own_finder: object) -> None:
    """Put the real mpi4py.MPI into sys.modules. An exception would not do: programs take it to mean "run serially"."""
    name, path = "mpi4py.MPI", sys.modules["mpi4py"].__path__
    try:
        specs = (finder.find_spec(name, path) for finder in sys.meta_path if finder is not own_finder)
        if (spec := next(filter(None, specs), None)) is None or spec.loader is None:
            raise ImportError("mpi4py is not installed")
        module = sys.modules[name] = module_from_spec(spec)
        spec.loader.exec_module(module)
    except (ImportError, RuntimeError) as error:
        runtime.current().fail(
            1, f"needs mpi4py and an MPI library for --engine library, and cannot load them: {error}"
        )


def need_handles(why: str) -> None:
    """Returns if mpi4py.MPI is the real one, or will be."""
    if _Chosen.engine == "library" or os.environ.get(ENGINE) == "library":
        return
    if os.environ.get(ENGINE) == "pyrte":
        _stop(why, "was given --engine pyrte")
    if _Chosen.engine is not None:
        _start_again(why)
    rank = runtime.current()  # nothing has used pyrte's engine as mpi4py yet, so nothing needs to run again
    rank.daemon.send(from_rank.needs_library(why))
    os.environ[ENGINE] = "library"


def _stop(why: str, obstacle: str) -> NoReturn:
    text = f"needs mpi4py on an MPI library ({why}), but {obstacle}, at {reporting.caller()}. Run with --engine library"
    runtime.current().fail(1, text)
    raise AssertionError("the process has exited")


def _start_again(why: str) -> NoReturn:
    rank = runtime.current()
    if rank.finished:  # the interpreter may be past importing anything
        _stop(why, "is past its opening imports")
    watched = rank.admission is None or rank.admission.has_nursery
    if restart.Start.pid != os.getpid() or not watched or not is_in_opening_imports(restart.code_of_command()):
        _stop(why, "is past its opening imports")
    if any(engine.count_frames()):
        _stop(why, "has exchanged messages already")
    if restart.Start.has_read_input:
        _stop(why, "has read its input already")
    reporting.flush()
    if rank.admission is not None:
        rank.daemon.send(from_rank.needs_library(why))
        rank.daemon.send(from_rank.restarting())
        for _ in rank.admission.channel.receive(wait=True):
            pass
    restart.on_the_library(f"{PACKAGE}/compat/site")
