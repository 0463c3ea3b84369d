"""Small collectives for pyrte's own use, on plain values.

They use buffers and bare handles, because the program may have replaced the pickler or a communicator's methods.
"""

from __future__ import annotations

from pyrte import _engine as engine
from pyrte.wire.channel import decode, encode

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pyrte._engine import Communicator
    from pyrte.wire.protocol import T


def share(comm: Communicator, value: T | None, root: int) -> T:
    """The root's value. What the others give is ignored."""
    data = encode(value) if comm.rank == root else b""
    size = bytearray(len(data).to_bytes(8, "little"))
    comm.Bcast(size, root)
    received = bytearray(data or int.from_bytes(size, "little"))
    comm.Bcast(received, root)
    return decode(received)  # type: ignore[no-any-return]


def collect(comm: Communicator, value: T) -> list[T]:
    """Every rank's value; on an intercommunicator, the remote group's."""
    return [decode(data) for data in engine.allgather_bytes(comm._state, encode(value))]


def swap(comm: Communicator, value: T, other: int, tag: int) -> T:
    sent, status = comm.Isend(encode(value), other, tag), engine.Status()
    message = comm.Mprobe(other, tag, status)
    received = bytearray(status.count)
    message.Recv(received)
    sent.Wait()
    return decode(received)  # type: ignore[no-any-return]
