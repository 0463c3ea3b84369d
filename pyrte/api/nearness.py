"""pyrte.peer and pyrte.split"""

from __future__ import annotations

import sys

from pyrte import error_classes
from pyrte.api import creation
from pyrte.api.comm import Comm
from pyrte.api.environment import world
from pyrte.errors import MPIError
from pyrte.locality import Locality
from pyrte.rank import runtime
from pyrte.rank.peers import Peer, own_place

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def peer(rank: int, comm: Comm | None = None) -> Peer:
    """Where a rank of `comm`, by default COMM_WORLD, is. On an intercommunicator, a rank of the remote group."""
    if comm is not None and not isinstance(comm, Comm):
        rank, comm = _rank_in_world(rank, comm), None
    members = (world() if comm is None else comm)._live().remote
    if not 0 <= rank < members.size:
        raise MPIError(error_classes.ERR_RANK, f"there is no rank {rank} among {members.size}")
    name = members.names[rank]
    job = members.jobs[name >> 32]
    if job.record is None:
        raise MPIError(error_classes.ERR_PROC_ABORTED, f"the job of rank {rank} {job.ended}")
    return Peer(job.record, name & 0xFFFFFFFF)


def split(comm: Comm, level: Locality) -> Comm:
    """Collective: communicators of the ranks that share a level.

    Where a switch or CU is unknown, a node stands for it. A rank that spans several objects of the level is alone.
    """
    if not isinstance(level, Locality) or int(level).bit_count() != 1:
        raise ValueError(f"expected one level, such as pyrte.Locality.SWITCH, found {level!r}")
    if not isinstance(comm, Comm):
        return _split_in_library(comm, level)
    state = comm._live()
    place = own_place(level) or ("alone", state.local.names[state.rank])
    return comm._alike(creation.split_by_place(state, place, state.rank))


def _library_of(comm: object) -> Any:
    """The real mpi4py.MPI, whose communicator this must be."""
    library = sys.modules.get("mpi4py.MPI")
    if library is None or not isinstance(comm, library.Comm):
        raise TypeError(f"expected a communicator, found {type(comm).__name__}")
    return library


def _rank_in_world(rank: int, comm: Any) -> int:
    library = _library_of(comm)
    group, everyone = comm.Get_remote_group() if comm.Is_inter() else comm.Get_group(), library.COMM_WORLD.Get_group()
    try:
        if not 0 <= rank < group.Get_size():
            raise MPIError(error_classes.ERR_RANK, f"there is no rank {rank} among {group.Get_size()}")
        vpid: int = library.Group.Translate_ranks(group, [rank], everyone)[0]
    finally:
        group.Free()
        everyone.Free()
    if vpid == library.UNDEFINED:
        raise MPIError(error_classes.ERR_RANK, f"rank {rank} is of another job, which only the MPI library has met")
    return vpid


def _split_in_library(comm: Any, level: Locality) -> Any:
    _library_of(comm)
    if comm.Is_inter():
        raise MPIError(error_classes.ERR_COMM, "on an MPI library, pyrte.split takes only an intracommunicator")
    place = own_place(level) or ("alone", runtime.current().name)
    return comm.Split(comm.allgather(place).index(place), comm.Get_rank())
