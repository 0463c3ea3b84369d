"""Starting and finishing MPI, and its functions that belong to no object."""

from __future__ import annotations

import _thread
import os
import time

from pyrte import _engine as engine
from pyrte import error_classes
from pyrte._engine import context_id, integer
from pyrte.api import constants, named_types, naming, settings, spawning, unsupported, window  # noqa: F401
from pyrte.api.arguments import text
from pyrte.api.comm import COMM_SELF, COMM_WORLD, Comm, Intercomm, Intracomm, parent
from pyrte.api.context import CommState
from pyrte.api.errhandler import ERRORS_ABORT, ERRORS_ARE_FATAL
from pyrte.api.info import INFO_ENV, INFO_NULL, Info
from pyrte.errors import MPIError, NotFound, PyrteError
from pyrte.locality import Locality
from pyrte.rank import peers, ports, runtime
from pyrte.version import VERSION

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


class _Status:
    initialized = False
    main_thread = 0
    abort_status = 0


def world() -> Intracomm:
    """COMM_WORLD. The first call joins the job."""
    if COMM_WORLD:
        return COMM_WORLD
    rank = runtime.current()
    first = rank.map.jobid << 32
    rc = settings.read_rc()
    settings.configure_pickle()
    for comm, names in (
        (COMM_SELF, range(rank.name, rank.name + 1)),
        (COMM_WORLD, range(first, first + rank.map.size)),
    ):
        id = context_id(int(rank.map.uid, 16), rank.vpid if comm is COMM_SELF else -1)
        state = comm._state = CommState(id, engine.Members(names)).register()
        state.name, state.predefined = f"MPI_{comm._constant}", True
        if rc["errors"] != "exception":  # MPI's own default is fatal too
            comm.Set_errhandler(ERRORS_ABORT if rc["errors"] == "abort" else ERRORS_ARE_FATAL)
    INFO_ENV.update(maxprocs=str(rank.map.size), host=rank.node["hostname"], thread_level="MPI_THREAD_MULTIPLE")
    _Status.initialized, _Status.main_thread = rc["initialize"] in (True, "yes"), _thread.get_ident()
    rank.ending.before_finishing(COMM_SELF._delete_attributes)
    rank.ending.before_finishing(_abort_if_asked)
    if rank.options.wants_connections:
        from pyrte.api.connection_list import for_report  # now: nothing can be imported when the rank finishes

        rank.ending.list_connections_with(for_report)
    if rank.parent is not None:
        parent._state = spawning.greet_parent(COMM_WORLD._live(), rank.parent)
    return COMM_WORLD


def Init() -> None:
    _Status.initialized, _Status.main_thread = True, _thread.get_ident()


def Init_thread(required: int = constants.THREAD_MULTIPLE) -> int:
    Init()
    return constants.THREAD_MULTIPLE


def Finalize() -> None:
    """Returns when every rank of the job has finished."""
    runtime.current().ending.finish()


def Is_initialized() -> bool:
    return _Status.initialized


def Is_finalized() -> bool:
    return runtime.current().finished


def Query_thread() -> int:
    return constants.THREAD_MULTIPLE


def Is_thread_main() -> bool:
    return _thread.get_ident() == _Status.main_thread


def Get_version() -> tuple[int, int]:
    return constants.VERSION, constants.SUBVERSION


def Get_abi_version() -> tuple[int, int]:
    """MPI's way to say that there is no standard binary interface."""
    return -1, -1


def Get_abi_info() -> Info:
    return Info.Create({f"mpi_{name}_size": "8" for name in ("aint", "count", "offset")})


def Get_abi_fortran_info() -> Info:
    return INFO_NULL


def Get_library_version() -> str:
    return f"pyrte {VERSION}"


def get_vendor() -> tuple[str, tuple[int, ...]]:
    return "pyrte", tuple(int(number) for number in VERSION.split("."))


def Get_processor_name() -> str:
    return os.uname().nodename


def Get_hw_resource_info() -> Info:
    """For each level, whether one of its objects holds all of this rank's CPUs."""
    levels = (level for level in Locality if level >= Locality.NODE)
    return Info.Create({str(level.name).lower(): str(peers.own_place(level) is not None).lower() for level in levels})


def Wtick() -> float:
    return time.clock_getres(time.CLOCK_MONOTONIC)


def Pcontrol(level: int) -> None:
    """Under --profile, level 0 stops this rank's recording, and any other lets it go on."""
    engine.set_profiling(engine.integer(level) != 0)


def Get_address(location: Any) -> int:
    return engine.address_of(location)


def Aint_add(base: int, disp: int) -> int:
    return integer(base) + integer(disp)


def Aint_diff(addr1: int, addr2: int) -> int:
    return integer(addr1) - integer(addr2)


def Attach_buffer(buf: Any) -> None:
    COMM_SELF.Attach_buffer(buf)


def Detach_buffer() -> Any:
    return COMM_SELF.Detach_buffer()


def Flush_buffer() -> None:
    COMM_SELF.Flush_buffer()


def Iflush_buffer() -> engine.Request:
    return COMM_SELF.Iflush_buffer()


def Open_port(info: Info = INFO_NULL) -> str:
    return ports.open_port()


def Close_port(port_name: str) -> None:
    ports.close_port(text(port_name))


def _naming(action: Callable[..., object], missing: int, *arguments: str) -> object:
    try:
        return action(*map(text, arguments))
    except PyrteError as error:
        raise MPIError(missing if isinstance(error, NotFound) else error_classes.ERR_SERVICE, str(error)) from None


def Publish_name(service_name: str, port_name: str, info: Info = INFO_NULL) -> None:
    _naming(naming.publish, error_classes.ERR_SERVICE, service_name, port_name)


def Unpublish_name(service_name: str, port_name: str, info: Info = INFO_NULL) -> None:
    _naming(naming.unpublish, error_classes.ERR_SERVICE, service_name)


def Lookup_name(service_name: str, info: Info = INFO_NULL) -> str:
    return str(_naming(naming.lookup, error_classes.ERR_NAME, service_name))


# mpi4py's pure-Python modules use these.


def set_abort_status(status: int) -> None:
    _Status.abort_status = integer(status)


def _abort_if_asked() -> None:
    if _Status.abort_status:
        COMM_WORLD.Abort(_Status.abort_status)


def comm_lock_table(comm: Comm) -> dict[Any, Any]:
    return comm._live().extras.setdefault("locks", {})  # type: ignore[no-any-return]


def comm_lock(comm: Comm, key: Any = None) -> Any:
    return comm_lock_table(comm).setdefault(key, _thread.allocate_lock())


def commctx_intra(comm: Comm) -> tuple[Comm, int]:
    """A private copy of a communicator, and a new tag."""
    state = comm._live()
    if "copy" not in state.extras:
        copy = CommState(context_id(state.id, -20), state.local, state.remote if state.inter else None)
        state.extras.update(copy=(Intercomm if state.inter else Intracomm)._of(copy), tag=-1)
    state.extras["tag"] = (state.extras["tag"] + 1) % 2**31
    return state.extras["copy"], state.extras["tag"]


def commctx_inter(comm: Comm) -> tuple[Comm, int, Intracomm, bool]:
    state = comm._live()
    return *commctx_intra(comm), Intracomm(state.local_side()), state.local.names[0] < state.remote.names[0]
