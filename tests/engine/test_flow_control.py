"""What a rank holds of unexpected messages is bounded, however many send to it, and no job stops for that."""

import threading
import time

import pytest
from harness import on_ranks
from paths_taken import paths_taken

from pyrte import MPI

TINY = (
    1 << 16
)  # a limit that leaves no window room for a message of 5000 bytes, and one sender's part of the pool for one


@on_ranks(3, transports=("sm", "tcp", "ofi"), unexpected_limit=8 << 20)
def test_a_send_beyond_its_window_completes_while_the_pool_has_room(comm):
    """They poll, so no stall is there to raise the limit."""
    after, before, sizes = (comm.rank + 1) % 3, (comm.rank - 1) % 3, [60_000, 7, 5000] * 15
    with paths_taken() as taken:
        requests = [comm.isend(bytes([turn]) * size, after) for turn, size in enumerate(sizes)]
        while not MPI.Request.Testall(requests):
            pass
        comm.Barrier()
    assert taken["pooled"] or taken["pulled"]
    for turn, size in enumerate(sizes):
        assert (comm.mprobe(before).recv() if turn % 2 else comm.recv()) == bytes([turn]) * size


@pytest.mark.parametrize(("ranks", "transport", "threads"), [(1, "sm", 0), (2, "sm", 0), (2, "tcp", 1)])
def test_the_pool_grows_when_nothing_else_stops_the_job(lab, ranks, transport, threads):
    def program(comm, threads):
        for _ in range(threads):
            threading.Thread(target=time.sleep, args=[600], daemon=True).start()
        other = comm.size - 1 - comm.rank
        with paths_taken() as taken:
            comm.Send(b"a" * 5000, other)
            comm.Send(b"b" * 5000, other)
            comm.Isend(b"c" * 5000, other).Wait()
            comm.Barrier()
        assert taken["pulled"] == 3
        for letter in (b"a", b"b", b"c"):
            comm.Recv(received := bytearray(5000))
            assert received == letter * 5000

    lab.run(ranks, "--transports", transport, lab.script(program, threads), unexpected_limit=TINY)


@on_ranks(2, transports=("sm", "tcp"), unexpected_limit=TINY)
def test_a_send_that_is_held_back_can_be_cancelled_or_left_unreceived(comm):
    request = comm.Isend(bytes(60_000), 1 - comm.rank)
    request.Cancel()
    request.Wait(status := MPI.Status())
    comm.Barrier()
    assert status.Is_cancelled() and not comm.Iprobe()
    comm.Barrier()
    if comm.rank:
        comm.Send(bytes(60_000), 0)


@on_ranks(2, unexpected_limit=32 << 20, oversubscribed=False)
def test_the_pool_is_free_again_once_its_messages_are_received(comm):
    for _ in range(10):
        with paths_taken() as taken:
            comm.Barrier()
            requests = [comm.Isend(bytes(50_000), 1) for _ in range(0 if comm.rank else 80)]
            while not MPI.Request.Testall(requests):
                pass
            comm.Barrier()
        assert comm.rank == 0 or taken["pooled"] + taken["pulled"] > 10
        for _ in range(80 * comm.rank):
            comm.Recv(bytearray(50_000))


@on_ranks(12, unexpected_limit=16 << 20)
def test_a_busy_sender_gets_a_wider_window(comm):
    """Its first window is too small for this message. The answer to its request comes before the reply."""
    data = bytearray(250_000)
    for _ in range(2 if comm.rank == 0 else 0):
        comm.Recv(data, 1)
        comm.send(None, 1)
    for _ in range(2 if comm.rank == 1 else 0):
        with paths_taken() as taken:
            comm.Send(data, 0)
        comm.recv()
    assert comm.rank != 1 or taken["eager"]
