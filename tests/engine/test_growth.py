"""Nothing is quadratic, nothing leaks, and limits are met with patience or with a clear error."""

import contextlib
import os
import sys
import threading
import time

import numpy as np
import pytest
from harness import PYRTE, on_ranks

import pyrte
from pyrte import MPI
from pyrte import _engine as engine


def resident(pid="self", kinds=("RssAnon",)):
    with open(f"/proc/{pid}/status") as status:
        return sum(int(line.split()[1]) << 10 for line in status if line.startswith(kinds))


@pytest.mark.parametrize("shift", [0, 3, 6, 10, 15])
def test_tags_spread_over_the_table_however_they_are_spaced(shift):
    comm = MPI.COMM_SELF.Dup()
    requests = [comm.Irecv(bytearray(), 0, tag << shift) for tag in range(20_000)]
    assert engine.longest_chain() < 30
    for request in requests:
        request.Cancel()


@on_ranks(2, transports=("sm", "tcp"))
def test_two_hundred_thousand_cancels(comm):
    """Were each to look at all that wait, this would run into the time limit."""
    requests = [comm.Issend(b"", 1 - comm.rank) for _ in range(200_000)]
    for request in requests:
        request.Cancel()
    MPI.Request.Waitall(requests, statuses := [])
    assert all(status.Is_cancelled() for status in statuses)


@on_ranks(2)
def test_operations_leave_nothing_behind(comm):
    def send_on_freed(_):
        copy = comm.Dup()
        copy.Send(bytes(1000), 1 - comm.rank)  # arrives before or after the other has freed it
        copy.Free()
        comm.Barrier()

    def publish(turn):
        pyrte.publish(f"{comm.rank} {turn}", turn)
        pyrte.unpublish(f"{comm.rank} {turn}")

    def miss(turn):
        with contextlib.suppress(KeyError):
            pyrte.modex.get(1 - comm.rank, f"key {turn}", 0)

    with open(f"/proc/{os.getppid()}/stat") as stat:
        daemon = stat.read().split()[3]
    for work, pid in ((send_on_freed, "self"), (publish, daemon), (miss, daemon)):
        sizes = []
        for turns in (range(1000), range(1000, 4000)):
            for turn in turns:
                work(turn)
            comm.Barrier()
            sizes.append(resident(pid))
        assert sizes[1] - sizes[0] < 3000 * 100 or "libasan" in os.environ.get("LD_PRELOAD", ""), work.__name__


@on_ranks(8)
def test_spare_memory_is_bounded_per_node_and_goes_back(comm):
    np.ones(2_000_000).sum()
    before = resident()
    arrays = [comm.bcast(np.ones(1_000_000) if comm.rank == 0 else None) for _ in range(12)]
    del arrays
    assert 50 << 20 < comm.allreduce(resident() - before) < 300 << 20
    deadline = time.monotonic() + 10
    while resident() - before > 20 << 20:
        assert time.monotonic() < deadline
        comm.Iprobe()
        time.sleep(0.05)


@on_ranks(1)
def test_alloc_mem_serves_many_blocks(comm):
    for count, size in ((1_000_000, 16), (80_000, 8000)):
        blocks = [MPI.Alloc_mem(size) for _ in range(count)]
        assert len({block.address for block in blocks}) == count
        for block in blocks:
            MPI.Free_mem(block)


@on_ranks(2)
def test_a_forked_child_has_its_own_copy_of_allocated_memory(comm):
    array = np.frombuffer(MPI.Alloc_mem(4_000_000), "u1")
    array[:] = 1
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        array[:2_000_000] = 2
        os.read(reader, 1)
        os._exit(int((array[2_000_000:] != 1).any()))
    array[2_000_000:] = 3 + comm.rank
    os.write(writer, b"x")
    assert os.waitpid(child, 0)[1] == 0
    comm.Sendrecv(array, 1 - comm.rank, 0, received := np.empty_like(array))
    assert set(received[:2_000_000]) == {1} and set(received[2_000_000:]) == {4 - comm.rank}


@pytest.mark.parametrize("transport", ["sm", "tcp"])
@pytest.mark.parametrize(("count", "size", "threads"), [(300_000, 8, 0), (70_000, 1000, 0), (70_000, 1000, 1)])
def test_a_flood_of_small_sends_before_any_receive(lab, transport, count, size, threads):
    def program(comm, count, size, threads):
        for _ in range(threads):
            threading.Thread(target=time.sleep, args=[600], daemon=True).start()
        for number in range(count):
            comm.Send(number.to_bytes(size, "little"), 1 - comm.rank)
        received = bytearray(size)
        for number in range(count):
            comm.Recv(received)
            assert int.from_bytes(received, "little") == number

    lab.run(2, "--transports", transport, lab.script(program, count, size, threads))


@pytest.mark.parametrize("transport", ["sm", "tcp"])
def test_many_senders_share_one_limit_on_unexpected_messages(lab, transport):
    def program(comm, limit):
        """Together they have many times the limit, and all of it is on offer before any is received."""
        for size, count in ((1_000_000, 4), (60_000, 60), (3000, 400)):
            data = bytes([comm.rank]) * size
            comm.Barrier()
            before = resident()
            comm.Barrier()
            if comm.rank:
                requests = [comm.Isend(data, 0) for _ in range(count)]
                comm.Send(b"", 0, 1)
                MPI.Request.Waitall(requests)
                continue
            for source in range(1, comm.size):
                comm.Recv(bytearray(), source, 1)
            envelopes = 1500 * count * comm.size
            assert resident() - before < 1.5 * limit + envelopes or "libasan" in os.environ.get("LD_PRELOAD", ""), size
            for source in list(range(1, comm.size)) * count:
                comm.Recv(received := bytearray(size), source)
                assert received == bytes([source]) * size

    lab.run(25, "--transports", transport, lab.script(program, 8 << 20), unexpected_limit=8 << 20)


def test_a_daemon_dials_within_its_descriptors_while_ranks_compute(lab, cluster):
    def program(comm):
        time.sleep(2 * (comm.rank % 4 == 1))
        assert comm.alltoall([comm.rank] * comm.size) == list(range(comm.size))

    limited = ["prlimit", "--nofile=120:120", *PYRTE, "--node-timeout", 1.5]
    cluster.start(lab, "srun", "-O", "-N2", "-n40", "-m", "cyclic", *limited, program).succeed(100)


@pytest.mark.parametrize("processes", [1, 2, 3])
def test_too_few_processes_is_an_error(lab, processes):
    limited = "import os, resource, sys; from pyrte.cli.main import main; "
    limited += "import pyrte.launch.launcher, pyrte.daemon.main, pyrte.api.environment, pyrte.rank.app; "
    limited += "import pyrte.daemon.late_parts; "
    limited += (
        f"os.geteuid() or os.setuid(64999); resource.setrlimit(resource.RLIMIT_NPROC, ({processes},) * 2); main()"
    )
    result = lab.start(sys.executable, "-c", limited, "-n", 3, "-c", "import time; time.sleep(5)").result(30)
    assert result.returncode and "ulimit -u" in result.stderr and "Traceback" not in result.stderr
