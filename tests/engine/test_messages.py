"""The conformance suite of the transports: MPI's rules for point-to-point messages."""

import ctypes
import os
import pickle
import random
import resource
import sys
import threading
import time

import numpy as np
import pytest
from harness import ALL_TRANSPORTS, PYRTE, on_ranks

from pyrte import MPI

SIZES = (0, 1, 7, 32, 33, 100, 4000, 8200, 30_000, 65_536, 66_561, 200_000, 1_500_000)


def content(size, *seed):
    return random.Random(repr(seed)).randbytes(size)


@on_ranks(1, 2, 5, transports=ALL_TRANSPORTS)
def test_random_traffic_keeps_content_and_order(comm):
    def plan(source, target):
        draw = random.Random(source * 100 + target)
        return [
            (draw.choice(SIZES[: draw.choice((5, 9, 13))]), draw.randrange(3), draw.randrange(4)) for _ in range(150)
        ]

    draw, sends = random.Random(comm.rank), []
    unsent = {target: list(enumerate(plan(comm.rank, target))) for target in range(comm.size)}
    expected = {source: list(enumerate(plan(source, comm.rank))) for source in range(comm.size)}
    while any(unsent.values()) or any(expected.values()):
        target = draw.randrange(comm.size)
        for number, (size, tag, way) in (
            unsent[target].pop(0) for _ in range(min(draw.randrange(12), len(unsent[target])))
        ):
            data = content(size, comm.rank, target, number)
            if way == 3:
                memory = MPI.Alloc_mem(size)
                memory[:], data = data, memory
            sends.append((comm.Issend if way == 0 else comm.Isend)(data, target, tag))
        status = MPI.Status()
        source, tag = draw.choice((MPI.ANY_SOURCE, target)), draw.choice((MPI.ANY_TAG, 0, 1, 2))
        while comm.Iprobe(source, tag, status):
            number, (size, *_) = entry = next(e for e in expected[status.source] if tag in (MPI.ANY_TAG, e[1][1]))
            expected[status.source].remove(entry)
            assert (status.count, status.tag) == (size, entry[1][1])
            received = bytearray(size + 3)
            comm.Recv(received, status.source, tag)
            assert received == content(size, status.source, comm.rank, number) + bytes(3)
        if draw.random() < 0.05:
            time.sleep(0.005)  # lets the queues fill and overflow
    MPI.Request.Waitall(sends)


@on_ranks(2, transports=ALL_TRANSPORTS)
def test_posted_receives_match_in_the_order_of_posting(comm):
    patterns = [(MPI.ANY_SOURCE, 5), (0, 5), (0, MPI.ANY_TAG), (0, 6), (MPI.ANY_SOURCE, MPI.ANY_TAG)]
    requests = [comm.irecv(None, *pattern) for pattern in patterns] if comm.rank else []
    comm.Barrier()
    if comm.rank == 0:
        for value, tag in enumerate((6, 5, 5, 5, 6)):
            comm.send(value, 1, tag)
    else:
        assert MPI.Request.waitall(requests) == [1, 2, 0, 4, 3]


@on_ranks(2, transports=ALL_TRANSPORTS)
def test_large_messages_in_both_directions_at_once(comm):
    for size in (70_000, 1 << 20, 40_000_003):
        received = bytearray(size)
        comm.Sendrecv(content(size, comm.rank), 1 - comm.rank, 0, received)
        assert received == content(size, 1 - comm.rank)


@on_ranks(2, transports=ALL_TRANSPORTS)
def test_sendrecv_into_the_buffer_that_it_sends(comm):
    for size, allocate in (
        (size, allocate) for size in (9, 20_000, 3_000_000) for allocate in (bytearray, MPI.Alloc_mem)
    ):
        data = allocate(size)
        data[:] = content(size, comm.rank)
        if comm.rank:
            comm.Probe()
        comm.Sendrecv(data, 1 - comm.rank, 0, data)
        assert bytes(data) == content(size, 1 - comm.rank)


@on_ranks(2, transports=ALL_TRANSPORTS)
def test_truncation_is_an_error_and_the_next_message_is_intact(comm):
    for size in (100, 20_000, 500_000):
        if comm.rank == 0:
            comm.Send(content(size), 1)
            comm.send("next", 1)
            continue
        guarded = bytearray(size)
        with pytest.raises(MPI.Exception, match=f"{size} bytes from rank 0 does not fit in 10") as caught:
            comm.Recv(memoryview(guarded)[:10], 0)
        assert caught.value.Get_error_class() == MPI.ERR_TRUNCATE
        assert guarded == content(size)[:10] + bytes(size - 10)
        assert comm.recv() == "next"


@pytest.mark.parametrize("transport", ALL_TRANSPORTS)
def test_a_completed_send_needs_neither_side(lab, transport):
    def program(comm):
        def await_file(name):
            while not os.path.exists(name):
                time.sleep(0.01)

        if comm.rank == 0:
            comm.Send(content(65_536), 1)
            comm.send(content(65_536), 1)
            open("sent", "w").close()
            await_file("received")
        else:
            await_file("sent")
            comm.Recv(received := bytearray(65_536))
            assert received == comm.recv() == content(65_536)
            open("received", "w").close()

    lab.run(2, "--transports", transport, program, timeout=30)


@on_ranks(2, transports=ALL_TRANSPORTS)
def test_a_synchronous_send_waits_for_its_receive(comm):
    request = comm.issend("hello", 1) if comm.rank == 0 else None
    comm.Barrier()
    assert request is None or not request.Test()
    comm.Barrier()
    assert (request.wait() if request else comm.recv()) == (None if comm.rank == 0 else "hello")


@on_ranks(2, transports=ALL_TRANSPORTS)
def test_isend_captures_its_object_and_outlives_its_request(comm):
    if comm.rank == 0:
        for size in (10, 1_000_000):
            array = np.ones(size)
            comm.isend({"array": array}, 1)
            array[...] = 2
    else:
        time.sleep(0.3)  # the sender has finished by now
        assert [comm.irecv().wait()["array"].sum() for _ in range(2)] == [10, 1_000_000]


@on_ranks(2, transports=ALL_TRANSPORTS)
def test_objects_and_buffers_mix(comm):
    for value in (1.5, {"a": [1, 2]}, [np.arange(5.0)], {"u": np.arange(50_000), "v": np.ones((300, 200), order="F")}):
        if comm.rank == 0:
            comm.send(value, 1)
            comm.Send(pickle.dumps(value), 1)
        else:
            comm.Probe(0, 0, status := MPI.Status())
            comm.Recv(received := bytearray(status.count))
            np.testing.assert_equal(pickle.loads(received), value)
            np.testing.assert_equal(comm.recv(), value)


@on_ranks(2, transports=ALL_TRANSPORTS)
def test_cancel(comm):
    status = MPI.Status()
    for request in (comm.Irecv(bytearray(1), tag=1), comm.Issend(b"x", 1 - comm.rank, 2)):
        request.Cancel()
        request.Wait(status)
        assert status.Is_cancelled()
    comm.Barrier()
    assert not comm.Iprobe()


@on_ranks(2, transports=ALL_TRANSPORTS)
def test_a_hundred_thousand_sends_received_in_reverse(comm):
    numbers = np.arange(100_000)
    if comm.rank == 0:
        MPI.Request.Waitall([comm.Isend(numbers[tag : tag + 1], 1, tag) for tag in range(len(numbers))])
    else:
        received = np.zeros_like(numbers)
        for tag in reversed(range(len(numbers))):
            comm.Recv(received[tag : tag + 1], 0, tag)
        assert (received == numbers).all()


@on_ranks(2, transports=ALL_TRANSPORTS)
def test_a_flood_is_held_back(comm):
    before, data = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, bytearray(50_000)
    deadline = time.monotonic() + 1
    while comm.rank == 1 and time.monotonic() < deadline:
        comm.Iprobe(0, 99)  # takes in whatever comes, and matches none of it
    for _ in range(10_000):
        comm.Recv(data) if comm.rank else comm.Send(data, 1)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 64 * 1024


@on_ranks(3, transports=ALL_TRANSPORTS)
def test_eight_threads_communicate_at_once(comm):
    def work(own, number):
        for turn in range(60):
            size = SIZES[(turn + number) % len(SIZES)]
            request = comm.isend(content(size, comm.rank, number), (comm.rank + 1) % comm.size, number)
            assert comm.recv(tag=number) == content(size, (comm.rank - 1) % comm.size, number)
            request.wait()
            assert own.allreduce(number + turn) == comm.size * (number + turn)
        done.append(number)

    done = []
    threads = [threading.Thread(target=work, args=(comm.Dup(), number)) for number in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(done) == list(range(8))


@on_ranks(2, transports=ALL_TRANSPORTS)
def test_a_blocked_rank_sleeps_and_lets_other_threads_run(comm):
    if comm.rank == 0:
        time.sleep(1)
        comm.send(None, 1)
        return
    threading.Timer(0.1, (ticks := []).append, [1]).start()
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
    comm.recv()
    assert ticks == [1]
    assert resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw > before


@on_ranks(2)
def test_a_finalizer_may_communicate(comm):
    class Noisy(bytearray):
        def __del__(self):
            comm.Iprobe()  # would read the record again that is being read, if this ran too early
            comm.send("gone", 1 - comm.rank, 1)

    for size in (10, 1_000_000):
        comm.Irecv(Noisy(size), tag=0).Free()
        comm.Barrier()
        comm.Send(bytes(size), 1 - comm.rank, 0)
        assert comm.recv(tag=1) == "gone"


@on_ranks(4)
def test_messages_stay_whole_while_a_stalled_rank_has_the_shared_cells(comm):
    sizes = [random.Random(turn).choice((40, 900, 3000, 32_768, 33_000, 64_000)) for turn in range(400)]
    if comm.rank == 3:
        comm.Recv(bytearray(), 0, 1)  # meanwhile all the rest arrives unmatched
        for turn, source in ((turn, source) for turn in reversed(range(400)) for source in range(3)):
            comm.Recv(received := bytearray(sizes[turn]), source, 2 + turn)
            assert received == content(sizes[turn], source, turn)
        return
    for turn, size in enumerate(sizes):
        comm.Send(content(size, comm.rank, turn), 3, 2 + turn)
        comm.Sendrecv_replace(passed := bytearray(content(size, comm.rank)), (comm.rank + 1) % 3, recvtag=0)
        assert passed == content(size, (comm.rank - 1) % 3)
    if comm.rank == 0:
        comm.Send(b"", 3, 1)


@on_ranks(2)
def test_allocated_memory_may_be_overwritten_as_soon_as_its_send_returns(comm):
    """The receiver may be waiting, a moment late, busy, or sending too: each takes another path."""
    draw, other = random.Random(5), 1 - comm.rank
    outgoing, incoming = (np.frombuffer(MPI.Alloc_mem(400_000), int) for _ in range(2))
    for turn in range(6000):
        count, delay, both = (
            draw.choice((800, 2000, 8000, 20_000, 50_000)),
            draw.choice((0, 0, 3, 9, 90)),
            draw.random(),
        )
        outgoing[:count] = turn
        until = time.perf_counter() + delay * 1e-6 * (comm.rank != turn % 2)
        while time.perf_counter() < until:
            pass
        if both < 0.2:
            comm.Sendrecv(outgoing[:count], other, 0, incoming, other)
        elif comm.rank == turn % 2:
            comm.Send(outgoing[:count], other)
            outgoing[:count] = -1
            continue
        else:
            comm.Recv(incoming, other)
        assert (incoming[:count] == turn).all()
    if comm.rank == 0:
        comm.Send(outgoing[:8000], 1, 1)  # must not need its receive
    comm.Barrier()
    assert comm.rank == 0 or comm.Recv(incoming, 0, 1) is None


def test_allocated_memory_is_not_reused_while_an_array_has_it():
    arrays = []
    for turn in range(40):
        memory = MPI.Alloc_mem(100_000 + turn)
        arrays.append(np.frombuffer(memory, "u1"))
        arrays[-1][:] = turn
        MPI.Free_mem(memory)
        if turn % 2:
            arrays.pop()
    assert [set(array) for array in arrays] == [{turn} for turn in range(0, 40, 2)]


@on_ranks(20)
def test_more_busy_senders_than_rings(comm):
    if comm.rank:
        for number in range(300):
            comm.send((number, bytes(number * 17)), 0)
        return
    counts, status = [0] * comm.size, MPI.Status()
    for _ in range(300 * (comm.size - 1)):
        number, padding = comm.recv(status=status)
        assert (number, len(padding)) == (counts[status.source], number * 17)
        counts[status.source] += 1


def test_large_messages_where_process_vm_readv_is_refused(lab):
    def program(comm):
        ctypes.CDLL(None).prctl(4, int(comm.rank == int(sys.argv[1])), 0, 0, 0)  # dumpable?
        comm.Barrier()
        for root in (0, 1):
            data = bytearray(content(9_000_000) if comm.rank == root else 9_000_000)
            comm.Bcast(data, root)
            assert data == content(9_000_000)
            comm.Gather(data[:3_000_000], gathered := bytearray(9_000_000), root)  # the senders try to write it
            assert comm.rank != root or gathered == data[:3_000_000] * 3

    as_user = ["setpriv", "--bounding-set", "-sys_ptrace"] * (os.geteuid() == 0)
    for readable in (0, 3):  # one direction only, and neither
        lab.start(*as_user, *PYRTE, "-n", 3, program, readable).succeed()


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda comm: comm.Send(b"x", 3), MPI.Exception, "cannot send to rank 3: there are 1 ranks"),
        (lambda comm: comm.send(1, 0, -5), MPI.Exception, "tag -5"),
        (lambda comm: comm.Send([1, 2, 3, 4, 5], 0), ValueError, "1 to 4 items"),
        (lambda comm: comm.Send(1.5, 0), TypeError, "expected a buffer"),
        (lambda comm: comm.Recv(b"read-only"), BufferError, "not writable"),
        (lambda comm: comm.Send(np.ones((4, 4))[:, 0], 0), ValueError, "not contiguous"),
        (lambda comm: comm.Recv([np.ones(4), 5]), ValueError, "do not fit in a buffer of 32 bytes"),
        (lambda comm: comm.Recv([np.ones(4), 2**62]), ValueError, "do not fit"),
        (lambda comm: comm.Send(np.ones(2, ">f8"), 0), BufferError, "byte order"),
        (lambda comm: comm.Send([b"1234", MPI.INT.Create_vector(1, 1, 1)], 0), MPI.Exception, "Commit"),
        (lambda comm: MPI.COMM_NULL.Send(b"", 0), MPI.Exception, "null or freed"),
    ],
)
def test_mistakes_are_named(call, error, text):
    with pytest.raises(error, match=text):
        call(MPI.COMM_SELF)


def test_gpu_buffers_are_refused():
    class Tensor:
        def __dlpack_device__(self):
            return 2, 0

        __dlpack__ = None

    class DeviceArray:
        def __init__(self):
            self.__cuda_array_interface__ = {"data": (0x1000, False), "shape": (4,), "typestr": "<f8", "version": 3}

    for array in (Tensor(), DeviceArray()):
        with pytest.raises(BufferError, match="GPU memory"):
            MPI.COMM_SELF.Send(array, 0)


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("transport", ALL_TRANSPORTS)
def test_more_than_four_gibibytes(lab, transport):
    def program(comm):
        count = (1 << 29) + 12_345

        def intact(array, start=0):
            return len(array) > count // 3 and all(
                (array[at : at + 2**24] == np.arange(start + at, start + min(at + 2**24, len(array)))).all()
                for at in range(0, len(array), 2**24)
            )

        data = np.arange(count) if comm.rank == 0 else np.zeros(count, int)
        comm.Recv(data) if comm.rank else comm.Send(data, 1)
        assert intact(data)
        data *= comm.rank == 0
        comm.Bcast(data)
        assert intact(data)
        comm.Gather(MPI.IN_PLACE, data[:-1]) if comm.rank == 0 else comm.Gather(
            np.arange(count // 2) + count // 2, None
        )
        assert intact(data)
        data = None if comm.rank else data
        assert comm.send({"data": data}, 1) is None if comm.rank == 0 else intact(comm.recv()["data"])
        assert intact(comm.bcast(data))

    lab.run(2, "--transports", transport, program, timeout=800)
