"""Each way that a message can travel: that it is taken when it should be, and that the others do without it."""

import random
import time

import numpy as np
import pytest
from collective_checks import check_buffer_collectives, check_object_collectives
from harness import on_ranks
from paths_taken import paths_taken

from pyrte import MPI
from pyrte._engine import current_tuning

NEVER = 1 << 60


def pass_on(comm, size, send="Send", allocate=bytearray, sender_sleeps=False):
    """One message from rank 0 to rank 1, and the paths that each of them took."""
    data, expected = allocate(size), random.Random(size).randbytes(size)
    data[:] = bytes(size) if comm.rank else expected
    comm.Barrier()
    with paths_taken() as taken:
        request = comm.Recv(data, 0) if comm.rank else getattr(comm, send)(data, 1)
        if request is not None:
            time.sleep(0.3 * sender_sleeps)
            request.Wait()
    assert bytes(data) == expected
    return comm.allgather(taken)


@on_ranks(2, oversubscribed=False, board_after=0)
def test_a_small_message_goes_to_the_inbox_and_later_to_a_ring(comm):
    sender, _ = pass_on(comm, 8)
    assert sender == {"eager": 1, "inbox": 1}
    for _ in range(10):
        sender, _ = pass_on(comm, 8)
    assert sender == {"eager": 1, "ring": 1}


@on_ranks(2, oversubscribed=False, board_after=0, background_progress=False)
def test_the_path_of_each_size(comm):
    sender, _ = pass_on(comm, 100_000)
    assert (sender["eager"], sender["cell"]) == (1, 4)
    sender, _ = pass_on(comm, 100, "Ssend")
    assert sender["carried_offer"] == 1 and not sender["eager"]
    sender, receiver = pass_on(comm, 2_000_000)
    assert (sender["offer"], sender["stream"], receiver["get"]) == (1, 1, 0)
    sender, receiver = pass_on(comm, 2_000_000, "Isend", sender_sleeps=True)
    assert receiver["get"] == 1 and receiver["kernel_copy"] and not sender["stream"]
    sender, receiver = pass_on(comm, 30_000_000, allocate=MPI.Alloc_mem)
    assert receiver["shared_copy"] == sender["put"] == 1 and not sender["stream"]
    sender, receiver = pass_on(comm, 300_000, allocate=MPI.Alloc_mem)
    both = sender + receiver
    assert both["mapped_copy"] and not (both["kernel_copy"] or both["stream"] or both["eager"])


@on_ranks(2, transports=("tcp",))
def test_tcp_streams_large_messages(comm):
    sender, receiver = pass_on(comm, 5_000_000)
    assert sender["offer"] == sender["stream"] == 1 and not (receiver["get"] or sender["inbox"] or sender["ring"])


@on_ranks(3, board_after=0)
def test_a_broadcast_fills_its_cells_once(comm):
    with paths_taken() as taken:
        comm.Bcast(data := np.full(8000, comm.rank + 1))
    assert (data == 1).all() and (comm.rank or taken["cell"] == taken["multicast_cell"] == 2)


@on_ranks(2)
def test_an_unexpected_message_waits_in_its_cell(comm):
    data = np.full(3000, comm.rank + 1)
    with paths_taken() as taken:
        (comm.Probe(), comm.Recv(data)) if comm.rank else comm.Send(data, 1)
    assert (data == 1).all() and taken["held_cell"] == comm.rank


@on_ranks(3)
def test_the_leaves_copy_large_blocks(comm):
    blocks, mine = np.arange(1_500_000).reshape(3, -1), np.zeros(500_000, int)
    with paths_taken() as taken:
        comm.Scatter(blocks, mine)
    assert taken["get"] == (comm.rank > 0)
    with paths_taken() as taken:
        comm.Gather(mine, gathered := np.zeros_like(blocks))
    assert taken["put"] == (comm.rank > 0) and (comm.rank or (gathered == blocks).all())


@on_ranks(2, 5)
def test_small_collectives_move_to_a_board(comm):
    with paths_taken() as taken:
        for _ in range(current_tuning()["board_after"]):
            comm.Barrier()
    assert not taken["board"]
    comm.Barrier()
    many = np.ones(comm.size)
    with paths_taken() as taken:
        comm.Barrier()
        comm.Allreduce(MPI.IN_PLACE, many)
        comm.Allgather(np.ones(1), many)
        comm.Alltoall(many.copy(), many)
        comm.Reduce_scatter_block(many, np.ones(1))
        comm.allreduce(1)
        comm.allgather(1)
    assert taken["board"] == 7 and not taken["eager"]


@pytest.mark.parametrize(
    ("tuning", "unused"),
    [
        ({"rings": 0}, "ring"),
        ({"cells": 0}, "cell"),
        ({"held_cells": 0}, "held_cell"),
        ({"multicast_from": NEVER}, "multicast_cell"),
        ({"carried_up_to": 0, "eager_up_to": 0, "shared_copy_from": NEVER, "oversubscribed": False}, "shared_copy"),
        ({"copy_by_leaves_from": NEVER, "stream_on_node": False, "oversubscribed": True}, "put"),
        ({"board_after": 1 << 30}, "board"),
        ({"background_progress": False}, "background_turn"),
        ({"inbox_size": 1 << 15, "ring_size": 1 << 15, "cells": 1}, "mapped_copy"),
    ],
    ids=str,
)
def test_all_is_right_with_a_path_switched_off(lab, tuning, unused):
    def program(comm, unused):
        with paths_taken() as taken:
            check_buffer_collectives(comm)
            check_object_collectives(comm)
        assert taken["eager"] and not taken[unused]

    lab.run(3, lab.script(program, unused), **tuning)


@on_ranks(3, rings=1, board_after=0)
def test_a_ring_follows_the_traffic(comm):
    """Rank 1 takes rank 0's only ring, and goes on sending a little. Then rank 2 is the busy one, and so on."""
    numbers, deadline = [0] * comm.size, time.monotonic() + 60
    for busy in (1, 2, 1):
        has_ring = False
        while not has_ring:
            assert time.monotonic() < deadline
            with paths_taken() as taken:
                for sender in (busy, 3 - busy):
                    for _ in range(200 if sender == busy else 1):
                        numbers[sender] += 1
                        if comm.rank == sender:
                            comm.send(numbers[sender], 0)
                        elif comm.rank == 0:
                            assert comm.recv(source=sender) == numbers[sender]
                    comm.Barrier()
            has_ring = comm.allgather(taken["ring"] == 200)[busy]
            comm.Iprobe()


@pytest.mark.parametrize("setting", ["speed=1", "rings", "rings=-1", "rings=17", "ring_size=40000"])
def test_a_wrong_setting_is_named(lab, setting):
    result = lab.pyrte("-n", 2, "-c", "from mpi4py import MPI", env={"PYRTE_TUNING": setting}).result()
    assert result.returncode == 1 and "PYRTE_TUNING: " in result.stderr


def test_a_wait_on_the_node_seldom_asks_the_sockets(lab, cluster):
    def program(comm):
        from paths_taken import paths_taken

        def polls(other):
            with paths_taken() as taken:
                for number in range(2000):
                    assert comm.sendrecv(number, other, source=other) == number
            return taken["socket_poll"]

        if comm.rank != 1:
            assert polls(2 - comm.rank) > 0
        comm.Barrier()
        if comm.rank != 2:
            assert polls(1 - comm.rank) < 1000
        assert comm.allreduce(1) == 3

    cluster.srun(lab, "-N2 -n3", program).succeed()
