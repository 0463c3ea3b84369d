"""Feed the engine damaged frames and pickles: python tests/engine/fuzz.py [ROUNDS [SEED]]

The `sanitizers` environment of tox runs this under AddressSanitizer. Errors are fine; crashes and hangs are not.
"""

import random
import socket
import struct
import sys
from collections import Counter, defaultdict, namedtuple

import numpy as np

from pyrte import MPI
from pyrte import _engine as engine
from pyrte.api.comm import Intercomm
from pyrte.api.context import CommState
from pyrte.rank import runtime

CHANNEL = 4096
SIZES = (0, 1, 8, 100, 5000, 70_000, 2**24 - 1, 2**48, 2**63, 2**64 - 1)
WINDOWS = []


def damage(draw, data):
    data = bytearray(data)
    for _ in range(draw.choice((0, 0, 1, 2, 8)) if data else 0):
        data[draw.randrange(len(data))] = draw.choice((0, 1, 127, 255, draw.randrange(256)))
    return bytes(data)


def window_frame(draw):
    """A datatype, an access, a reply or a request for a lock, for one of this rank's windows."""
    kind, window = draw.choice((12, 13, 13, 13, 14, 15, 16, 17, 18, 19)), draw.choice(WINDOWS)._state.id
    number = lambda: draw.choice((0, 1, 1, 2, 8, 8, 16, 100, -8, 4000) if draw.random() < 0.95 else SIZES) % 2**64  # noqa: E731
    payload = draw.randbytes(draw.choice((0, 0, 8, 16, 100, 5000)))
    if kind == 12:
        payload = b"".join(struct.pack("<Q", number()) for _ in range(3 + 5 * draw.choice((1, 1, 2))))
    op = draw.choice((13, 14, draw.randrange(16)))
    signature = (
        draw.randrange(8) << 29 | draw.randrange(2) << 28 | op << 24 | draw.choice((4, 8, 13, draw.randrange(30)))
    )
    header = struct.pack("<QQII", window, number() * (kind > 12), kind << 24 | len(payload), signature)
    return damage(draw, header + payload) if draw.random() < 0.3 else header + payload


def frame(draw, ids):
    if draw.random() < 0.5:
        return window_frame(draw)
    if draw.random() < 0.05:  # FILLER, CAUSE or ROOM
        payload = draw.randbytes(draw.choice((0, 0, 32)))
        return struct.pack("<QQII", draw.randrange(4), 0, draw.randrange(20, 23) << 24 | len(payload), 0) + payload
    kind, value = draw.randrange(1, 13), draw.choice((0, 0, 0, 1, 5000, *SIZES))
    payload = draw.randbytes(draw.choice(SIZES[:6]))
    if kind in (2, 4, 5):  # a description of memory
        spans = [draw.choice(SIZES[:6] if draw.random() < 0.9 else SIZES) for _ in range(draw.choice((1, 1, 2, 3)))]
        payload = struct.pack("<7Q", draw.choice(ids), sum(spans) % 2**64, len(spans), 0, 0, 0, 0)
        payload += b"".join(struct.pack("<2Q", draw.choice(SIZES), size) for size in spans)
    header = struct.pack(
        "<QQII", CHANNEL if kind < 3 else draw.choice(ids), value * (kind > 2), kind << 24 | len(payload), 0
    )
    return damage(draw, header + payload[:100]) + payload[100:]


def fuzz_frames(draw, number):
    """A stranger, on a real socket, while this rank has sends and receives under way."""
    jobid, rank = 2 + number, runtime.current()
    job = engine.Job(jobid, rank.map)
    engine.add_job(job)
    ours, theirs = socket.socketpair()
    ours.setblocking(False)
    theirs.setblocking(False)
    engine.adopt_socket(jobid << 32, ours.detach(), "fuzz")
    comm = Intercomm._of(CommState(CHANNEL, MPI.COMM_SELF._state.local, engine.Members([jobid << 32])))
    requests = [comm.Irecv(bytearray(draw.choice(SIZES[:6]))), comm.irecv(), comm.Isend(bytes(70_000), 0), comm.irecv()]
    sent = struct.unpack_from("<Q", theirs.recv(1 << 20), 24)[0]  # the offer's id; receives get the next ones
    for _ in range(8):
        try:
            theirs.send(frame(draw, range(sent, sent + 3)))
            theirs.recv(1 << 20)
        except OSError:
            pass
        engine.drain()
    theirs.close()
    engine.end_job(job, "was a fuzzer", True)
    for request in requests:
        try:
            request.Wait()
        except MPI.Exception:
            pass
    engine.discard_unreceived(comm._state)


def fuzz_pickles(draw, samples):
    """The fast decoder alone: what it gives up on goes to pickle, which is not made for damaged input."""
    try:
        engine.decode_without_pickle(
            damage(draw, draw.choice(samples))[: draw.choice((None, None, draw.randrange(60)))]
        )
    except TypeError, ValueError, OverflowError, MemoryError:
        pass


def wire_form(value):
    request, status = MPI.COMM_SELF.isend(value, 0), MPI.Status()
    MPI.COMM_SELF.Probe(status=status)
    MPI.COMM_SELF.Recv(data := bytearray(status.count))
    request.wait()
    return data


Pair = namedtuple("Pair", "left right")


class Node:
    __slots__ = ("__dict__", "link")

    def __init__(self):
        self.link, self.weight = self, 1.5


def main(rounds=20_000, seed=0):
    draw, shared = random.Random(seed), [1.5, "text"]
    values = [
        {"a": shared, 7: (shared, b"bytes", None, True, 2**40)},
        np.ones((2, 3), order="F"),
        [np.float64(1), np.int64(2), np.arange(3)],
        [1j, np.bool_(1), np.float32(2), bytearray(3), {"é": list(range(300))}],
        [Node(), Node(), Pair(shared, {1, 2}), frozenset("ab"), Counter("aab"), defaultdict(list, a=[abs])],
    ]
    wire_form(values[-1])  # by pickle, which notes the class's slots
    samples = [wire_form(value) for value in values]
    guarded = bytearray(12_000)
    WINDOWS[:] = MPI.Win.Create(memoryview(guarded)[4000:8000]), MPI.Win.Create_dynamic()
    for number in range(rounds):
        fuzz_frames(draw, number)
        for _ in range(20):
            fuzz_pickles(draw, samples)
    assert any(guarded[4000:8000]) and not any(guarded[:4000] + guarded[8000:])
    print(f"survived {rounds} rounds")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
