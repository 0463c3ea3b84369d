"""pyrte.peer and pyrte.split"""

from __future__ import annotations

from pyrte import error_classes
from pyrte.api import creation
from pyrte.api.comm import Comm
from pyrte.api.environment import world
from pyrte.errors import MPIError
from pyrte.locality import Locality
from pyrte.rank.peers import Peer, own_place


def peer(rank: int, comm: Comm | None = None) -> Peer:
    """Where a rank of `comm`, by default COMM_WORLD, is. On an intercommunicator, a rank of the remote group."""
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
    state = comm._live()
    place = own_place(level) or ("alone", state.local.names[state.rank])
    return comm._alike(creation.split_by_place(state, place, state.rank))
