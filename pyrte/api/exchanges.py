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
    sent = comm.Isend(encode(value), other, tag)
    _, received = _receive(comm, other, tag)
    sent.Wait()
    return decode(received)  # type: ignore[no-any-return]


def deliver(comm: Communicator, values: dict[int, T]) -> list[T]:
    """Each value goes to the rank that is its key. Returns those for this rank, in the order of their senders.

    The communicator must carry nothing else.
    """
    counts = memoryview(bytearray(4 * comm.size)).cast("i")
    for rank in values:
        counts[rank] = 1
    comm.Allreduce(engine.IN_PLACE, counts)
    sends = [comm.Isend(encode(value), rank) for rank, value in values.items()]
    received = dict(_receive(comm, engine.ANY_SOURCE, 0) for _ in range(counts[comm.rank]))
    engine.Request.Waitall(sends)
    return [decode(received[rank]) for rank in sorted(received)]


def _receive(comm: Communicator, source: int, tag: int) -> tuple[int, bytearray]:
    message = comm.Mprobe(source, tag, status := engine.Status())
    message.Recv(received := bytearray(status.count))
    return status.source, received
