"""Persistent collectives, partitioned messages and generalised requests."""

import random
import threading

import numpy as np
import pytest
from collective_checks import values
from harness import on_ranks
from paths_taken import paths_taken

from pyrte import MPI


@on_ranks(1, 2, 5, transports=("sm", "tcp"))
def test_each_start_takes_the_buffers_as_they_are_then(comm):
    """Each is compared with its blocking form, with gaps, in place and with buffers that overlap."""
    spaced, root = MPI.LONG.Create_resized(0, 16).Commit(), comm.size - 1
    for count in (1, 3000, 40_000):
        for datatype, step in ((MPI.LONG, 1), (spaced, 2)):

            def calls(memory, one=count * step, many=count * step * comm.size, datatype=datatype):
                a, b = [memory[:one], datatype], [memory[many : many + one], datatype]
                whole_a, whole_b = [memory[:many], datatype], [memory[many:], datatype]
                return [
                    ("Barrier",), ("Bcast", a, root), ("Reduce", a, b, MPI.MAX, root), ("Allreduce", a, b),
                    ("Allreduce", MPI.IN_PLACE, a), ("Allreduce", a, [memory[1 : one + 1], datatype]), ("Scan", a, b),
                    ("Exscan", a, b), ("Gather", a, whole_b, root), ("Scatterv", whole_a, b, root),
                    ("Allgather", a, whole_b), ("Allgather", a, whole_a), ("Allgatherv", MPI.IN_PLACE, whole_b),
                    ("Alltoall", whole_a, whole_b), ("Alltoall", MPI.IN_PLACE, whole_a),
                    ("Reduce_scatter_block", whole_a, b), ("Reduce_scatter_block", MPI.IN_PLACE, whole_a),
                ]  # fmt: skip

            memory, expected = np.zeros((2, 2 * count * step * comm.size), int)
            for (name, *arguments), (_, *others) in zip(calls(memory), calls(expected), strict=True):
                request = getattr(comm, name + "_init")(*arguments)
                for turn in range(3):
                    memory[:] = expected[:] = values(comm.rank + 100 * turn, len(memory))
                    request.Start()
                    getattr(comm, name)(*others)
                    request.Wait()
                    assert (memory == expected).all(), (name, count, step, turn)
                request.Free()


@on_ranks(4)
def test_they_may_start_in_any_order_and_give_their_cells_back(comm):
    data = np.zeros((100, 2000), int)
    requests = [comm.Bcast_init(row, index % comm.size) for index, row in enumerate(data)]
    for turn in range(3):
        data[:] = np.arange(100)[:, None] * 10 + comm.rank + turn
        MPI.Prequest.Startall(random.Random(comm.rank).sample(requests, len(requests)))
        comm.Barrier()
        MPI.Request.Waitall(requests)
        assert (data.T == np.arange(100) * 10 + np.arange(100) % comm.size + turn).all()
    for request in requests[:: comm.size] * 20:
        with paths_taken() as taken:
            request.Start()
            request.Wait()
        comm.Barrier()
        assert comm.rank or taken["multicast_cell"] == comm.size - 2


@on_ranks(4)
def test_between_two_groups(comm):
    inter = comm.Split(comm.rank % 2).Create_intercomm(0, comm, 1 - comm.rank % 2)
    request = inter.Allreduce_init(mine := np.zeros(1, int), total := np.zeros(1, int))
    for turn in range(3):
        mine[:] = comm.rank + turn
        request.Start()
        request.Wait()
        assert total == (2 if comm.rank % 2 else 4) + 2 * turn


@on_ranks(2, transports=("sm", "tcp"))
def test_a_partition_arrives_before_the_others_are_ready(comm):
    spaced = MPI.LONG.Create_resized(0, 16).Commit()
    for count, (datatype, step) in (
        (count, kind) for count in (12, 1_200_000) for kind in ((MPI.LONG, 1), (spaced, 2))
    ):
        data = np.zeros(count * step, int)
        request = (
            comm.Precv_init([data, datatype], 3, 0, 7) if comm.rank else comm.Psend_init([data, datatype], 6, 1, 7)
        )
        thirds = data[::step].reshape(3, -1)
        for turn in range(1, 3):
            request.Start()
            for third in (2, 0, 1):
                if comm.rank == 0:
                    thirds[third] = 10 * turn + third
                    request.Pready_range(2 * third, 2 * third + 1)
                else:
                    while not request.Parrived(third):
                        pass
                    assert (thirds[third] == 10 * turn + third).all() and (third == 1 or not request.Parrived(1))
                comm.Barrier()
            request.Wait(status := MPI.Status())
            assert comm.rank == 0 or (status.source, status.tag, status.count) == (0, 7, 8 * count)
        assert not data[1::2].any() or step == 1


@on_ranks(2)
def test_partitioned_requests_match_in_the_order_of_their_making(comm):
    data = np.arange(2 * 64).reshape(2, -1) * (1 - comm.rank)
    requests = [comm.Precv_init(row, 1, 0, 0) if comm.rank else comm.Psend_init(row, 64, 1, 0) for row in data]
    MPI.Prequest.Startall(requests[::-1])
    if comm.rank == 0:
        threads = [threading.Thread(target=r.Pready_list, args=[range(i, 64, 4)]) for r in requests for i in range(4)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
        with pytest.raises(MPI.Exception, match="ready already"):
            requests[0].Pready(3)
        with pytest.raises(MPI.Exception, match="no partition 64"):
            requests[0].Pready(64)
    MPI.Request.Waitall(requests)
    assert (data.ravel() == np.arange(128)).all() and not comm.Iprobe()


def test_a_partition_that_is_never_ready_is_a_deadlock(lab):
    def program(comm):
        request = comm.Precv_init(bytearray(2), 2, 0, 0) if comm.rank else comm.Psend_init(bytes(2), 2, 1)
        request.Start()
        if comm.rank == 0:
            request.Pready(0)
        request.Wait()

    result = lab.pyrte("-n", 2, program).result()
    assert result.returncode == 1 and "partition 1 is not ready" in result.stderr


@on_ranks(1)
def test_another_thread_completes_a_generalised_request(comm):
    calls = []
    request = MPI.Grequest.Start(lambda status, tag: status.Set_tag(tag), calls.append, None, [9])
    threading.Timer(2.5, request.complete, ["result"]).start()  # by then a deadlock would have been reported
    assert MPI.Request.waitany([comm.irecv(), request], status := MPI.Status()) == (1, "result")
    assert status.tag == 9 and calls == [9] and not request
