"""The `ofi` transport: over libfabric's tcp provider, and in the virtual machine of on_soft_roce.sh over verbs."""

import mmap
import os
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from harness import HAS_OFI, eventually, on_ranks, require, source_of
from paths_taken import paths_taken
from rdma_checks import SIZE, pattern, read_by_rdma
from test_windows import make_window, run_epoch

import pyrte
from pyrte import MPI
from pyrte._engine import count_paths
from pyrte.hardware import fabrics


def open_grants():
    return count_paths()["granted"] - count_paths()["revoked"]


@on_ranks(2, transports=("ofi",))
def test_large_messages_are_not_copied(comm):
    for size in (70_001, SIZE, 9 * SIZE + 3):  # the first finds no connection; Soft-RoCE reads 8 MiB at a time
        read_by_rdma(comm, bytearray(size), size)
    read_by_rdma(comm, MPI.Alloc_mem(SIZE), 1)

    arrays = [np.arange(size) for size in (40_000, 70_000)]
    with paths_taken() as taken:
        arrived = comm.sendrecv({"arrays": arrays, "text": "x"}, 1 - comm.rank)
    assert arrived["text"] == "x" and all(map(np.array_equal, arrived["arrays"], arrays, strict=True))
    assert taken["rdma_bytes"] > 8 * 110_000 and not taken["stream"]

    blocks = np.full((2, SIZE // 4), comm.rank + 1, np.uint8)
    with paths_taken() as taken:
        comm.Alltoall(blocks, swapped := np.zeros_like(blocks))
    assert (swapped.T == [1, 2]).all() and taken["rdma_bytes"] == SIZE // 4 and not taken["stream"]
    with paths_taken() as taken:
        comm.Bcast(blocks)
    assert (blocks == 1).all() and taken["rdma_bytes"] == comm.rank * blocks.size and not taken["stream"]

    if comm.rank:
        with pytest.raises(MPI.Exception, match="does not fit"):
            comm.Recv([memory := bytearray(SIZE), SIZE // 2, MPI.BYTE], 0)
        assert memory == pattern(2)[: SIZE // 2] + bytes(SIZE // 2)
    else:
        comm.Send(pattern(2), 1)
    assert open_grants() == 0


@on_ranks(2, transports=("ofi",))
def test_memory_is_open_only_while_its_message_is_on_offer(comm):
    before = count_paths()["granted"]
    if comm.rank == 0:
        received, cancelled = comm.Isend(pattern(1), 1, 1), comm.Isend(pattern(2), 1, 2)
        assert open_grants() == 2
        cancelled.Cancel()
        cancelled.Wait()
        assert open_grants() == 1
    comm.Barrier()
    comm.Recv(bytearray(SIZE), 0, 1) if comm.rank else received.Wait()
    assert open_grants() == 0 and count_paths()["granted"] == before + 2 * (comm.rank == 0)


@on_ranks(2, transports=("ofi",))
def test_an_address_may_be_reused_and_a_rank_may_fork(comm):
    addresses = set()
    for seed in range(6):
        with mmap.mmap(-1, SIZE, mmap.MAP_PRIVATE) as memory:
            read_by_rdma(comm, memory, seed)
            memory.madvise(mmap.MADV_DONTNEED)  # the same mapping, with other pages
            read_by_rdma(comm, memory, seed + 10)
            addresses.add(MPI.Get_address(memory))
    assert len(addresses) < 6
    for seed in range(4):
        read_by_rdma(comm, bytearray(SIZE), seed)

    for memory in (MPI.Alloc_mem(SIZE), bytearray(SIZE)):
        read_by_rdma(comm, memory, 20)
        reader, writer = os.pipe()
        if not (child := os.fork()):
            os.read(reader, 1)
            os._exit(bytes(memory) != pattern(20))
        memory[:] = bytes(SIZE)  # while the child still shares the pages
        read_by_rdma(comm, memory, 21)
        os.write(writer, b"x")
        assert os.waitpid(child, 0)[1] == 0


@on_ranks(2, transports=("ofi",))
def test_large_puts_and_gets_are_not_copied(comm):
    count, peer = SIZE // 8, 1 - comm.rank
    for flavour in ("create", "allocate", "dynamic"):
        window, own, at = make_window(comm, flavour, 2 * count)
        assert open_grants() == 0
        for number, kind in enumerate(("fence", "lock", "post", "lock_all")):
            own[count:] = np.arange(count) + comm.rank + number
            data, result = np.arange(count - 3) * (number + 2), np.zeros(count, int)
            comm.Barrier()

            def accesses(before, after, window=window, at=at, data=data, result=result):
                before(peer)
                window.Put(data, peer, at(peer, 3))
                window.Get(result, peer, at(peer, count))
                after(peer)

            with paths_taken() as taken:
                run_epoch(comm, window, kind, accesses)
            assert (own[3:count] == data).all() and not own[:3].any()
            assert (result == np.arange(count) + peer + number).all()
            assert taken["rdma_bytes"] == 2 * SIZE - 24 and not taken["window_message"] and open_grants() == 1
        window.Free()
        assert open_grants() == 0


@on_ranks(2, 3, transports=("ofi",))
def test_a_lock_outlasts_its_put_and_a_get_does_not_overtake_an_accumulate(comm):
    window, _, _ = make_window(comm, "allocate", count := SIZE // 8)
    seen = np.zeros(count, int)
    for _ in range(8 if comm.rank else 0):
        window.Lock(0)
        window.Accumulate(np.ones(count, int), 0)
        window.Get(seen, 0)
        window.Flush(0)
        assert (seen == seen[0]).all()
        window.Put(seen + 1, 0)
        window.Unlock(0)
    comm.Barrier()
    assert comm.rank or (np.frombuffer(window, int) == 16 * (comm.size - 1)).all()
    window.Free()


@on_ranks(2, transports=("ofi",))
def test_a_detached_region_is_closed_and_its_address_may_be_attached_again(comm):
    window, peer = MPI.Win.Create_dynamic(comm=comm), 1 - comm.rank
    memory = mmap.mmap(-1, 2 * SIZE, mmap.MAP_PRIVATE)
    half, base = memoryview(memory)[:SIZE], comm.sendrecv(MPI.Get_address(memory), peer)
    for seed in range(3):
        window.Attach(half)
        window.Fence()
        window.Put(pattern(seed), peer, base)
        window.Fence()
        window.Put(pattern(9), peer, base + 8)
        with pytest.raises(MPI.Exception, match="outside"):
            window.Fence()
        assert memory[:] == pattern(seed) + bytes(SIZE) and open_grants() == 1
        window.Detach(half)
        assert open_grants() == 0
        memory.madvise(mmap.MADV_DONTNEED)
    window.Free()


@on_ranks(2, transports=("ofi",))
def test_a_window_stays_open_across_a_fork(comm):
    for memory in (MPI.Alloc_mem(SIZE), bytearray(SIZE)):
        window = MPI.Win.Create(memory, comm=comm)
        for seed in range(2):
            memory[:] = bytes(SIZE)
            window.Fence()
            window.Put(pattern(seed), 1 - comm.rank)
            window.Fence()
            assert bytes(memory) == pattern(seed)
            assert os.waitpid(os.fork() or (os._exit if seed else sys.exit)(0), 0)[1] == 0
        window.Free()


def test_where_a_fork_would_spoil_registered_memory_messages_are_copied(lab):
    program = """
        from pyrte.hardware import fabrics
        fabrics.SOFTWARE, fabrics.pinning_survives_fork = (), lambda: False
        from mpi4py import MPI
        from pyrte._engine import count_paths

        comm = MPI.COMM_WORLD
        comm.Sendrecv(bytes([comm.rank]) * 300_000, 1 - comm.rank, 0, arrived := bytearray(300_000))
        assert arrived == bytes([1 - comm.rank]) * 300_000
        assert [count_paths()[path] for path in ("stream", "granted", "rdma_bytes")] == [1, 0, 0]
    """
    lab.run(2, "--transports", "ofi", lab.script(program))


def sleeps():
    """How often the threads of this process have gone to sleep."""
    texts = [path.read_text() for path in Path("/proc/self/task").glob("*/status")]
    return sum(int(text.partition("\nvoluntary_ctxt_switches:")[2].split()[0]) for text in texts)


@on_ranks(2, transports=("ofi",))
def test_a_waiting_rank_sleeps(comm):
    comm.Barrier()
    if comm.rank:
        time.sleep(1.5)
        comm.send(None, 0)
        return
    start, busy, slept = time.monotonic(), time.process_time(), sleeps()
    comm.recv()
    busy, slept, waited = time.process_time() - busy, sleeps() - slept, time.monotonic() - start
    assert busy < 0.3 + waited / 4 and slept < 300 + 100 * waited  # a nap of a millisecond would make 1000 a second


@on_ranks(2, transports=("ofi",), background_progress=False)
def test_a_rank_that_computes_takes_small_messages_and_lends_its_memory(comm):
    if comm.rank == 0:
        for number in range(500):  # more than there are receives
            comm.send(number, 1)
        request = comm.Isend(pattern(1), 1)
        Path("sent").touch()
        eventually(Path("received").exists, 60)
        request.Wait()
    else:
        eventually(Path("sent").exists, 60)
        assert [comm.recv() for _ in range(500)] == list(range(500))
        comm.Recv(memory := bytearray(SIZE))
        assert memory == pattern(1)
        Path("received").touch()


def test_the_time_for_a_first_send_stands_still_while_the_rank_computes(lab):
    def program(comm):
        if comm.rank:
            assert comm.recv() == "late"
            return
        request = comm.isend("late", 1)
        for seconds in (0.3, 3.2):  # the first lets the peer's address arrive
            time.sleep(seconds)
            request.Test()
        request.Wait()
        assert [path.transport for path in pyrte.connections() if path.rank == 1] == ["ofi"]

    lab.run(2, "--transports", "ofi,tcp", program, background_progress=False)


def meet_and_exchange(comm, role):
    if role == "server":
        MPI.Publish_name("fabric", port := MPI.Open_port())
    inter = comm.Accept(port) if role == "server" else comm.Connect(pyrte.lookup("fabric", 600))
    with paths_taken() as taken:
        inter.Sendrecv(pattern(role), 0, 0, memory := bytearray(SIZE))
    assert memory == pattern("client" if role == "server" else "server")
    print(*(path.transport for path in pyrte.connections(inter) if path.state == "used"), taken["rdma_bytes"])
    inter.Disconnect()


@pytest.mark.parametrize(("other", "expected"), [("ofi,tcp", f"ofi {SIZE}\n"), ("tcp", "tcp 0\n")], ids=["ofi", "tcp"])
def test_connected_jobs_use_the_fabric_if_both_may(lab, other, expected):
    jobs = [
        lab.pyrte("-n", 1, "--node-timeout", 600, "--transports", transports, lab.script(meet_and_exchange, role))
        for role, transports in (("server", "ofi,tcp"), ("client", other))
    ]
    assert [job.succeed().stdout for job in jobs] == [expected] * 2


def show_what_is_loaded(comm):
    comm.allreduce(1)
    threads = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
    assert not any(name.startswith(("FI_UNIVERSE", "FI_OFI")) for name in os.environ)
    if comm.rank == 0:
        print("libfabric" in Path("/proc/self/maps").read_text(), "pyrte-fabric\n" in threads)


def test_a_node_with_no_device_loads_nothing_and_one_that_cannot_use_its_own_says_so_once(lab):
    def job(*words):
        start = f"from pyrte.hardware import fabrics; fabrics.DEVICES = {str(lab.folder / 'devices')!r}\n"
        script = lab.script(start + source_of(show_what_is_loaded))
        return lab.pyrte("-n", 3, "--transports", *words, script, env={"FI_PROVIDER": "tcp"}).succeed()

    require(HAS_OFI, "needs libfabric")
    result = job("^sm")
    assert (result.stdout, result.stderr) == ("False False\n", "")
    (lab.folder / "devices/mlx5_0").mkdir(parents=True)
    result = job("^sm")
    assert result.stdout == "True False\n" and result.stderr.count("\n") == 1
    assert "cannot use its fabric" in result.stderr and "no port of mlx5_0 is up" in result.stderr
    assert job("^sm,ofi").stderr == ""


ADDRESSES = [(f"ib{n}", f"10.{net}.0.{n + 1}", 16, 1) for n, net in enumerate((1, 1, 1, 2, 3))]
CARDS = [(fabrics.VERBS, f"card{n}", address) for n, own in enumerate(ADDRESSES) for address in (f"fe80::{n}", own[1])]


def test_a_rank_takes_the_nearest_of_the_fastest_cards(tmp_path, monkeypatch):
    """Cards 1 and 2 are equal, card 3 is as they are but on another network, and card 4 is the only one near CPU 8."""
    monkeypatch.setattr(fabrics, "DEVICES", str(tmp_path))
    for n, cpus in enumerate(("0-3", "4-7", "4-7", "4-7", "8")):
        kind, rate = ("Ethernet", "25 Gb/sec (1X EDR)") if n == 4 else ("InfiniBand", "200 Gb/sec (4X HDR)")
        facts = {"ports/1/state": "4: ACTIVE", "ports/1/rate": rate, "ports/1/link_layer": kind}
        for name, text in (facts | {"device/local_cpulist": cpus}).items():
            (tmp_path / f"card{n}" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / f"card{n}" / name).write_text(text + "\n")

    def taken(cpu):
        return {fabrics.choose(CARDS, ADDRESSES, 1 << cpu, turn)[1:] for turn in range(6)}

    assert taken(2) == {("card0", "10.1.0.1")}
    assert taken(5) == {("card1", "10.1.0.2"), ("card2", "10.1.0.3")}
    assert {name for name, _ in taken(8)} == {"card0", "card1", "card2"}
    (tmp_path / "card0/ports/1/state").write_text("1: DOWN\n")
    assert taken(2) == taken(5)


@pytest.mark.parametrize(
    ("wanted", "left"),
    [
        ("ib1", "1"),
        ("card2,ib4", "24"),
        ("10.1.0.0/16", "012"),
        ("^ib0,card1", "234"),
        ("^10.1.0.0/16", "34"),
        ("lo", ""),
    ],
)
def test_interfaces_choose_among_cards(wanted, left):
    assert {card[1] for card in fabrics.permitted(CARDS, ADDRESSES, wanted.split(","))} == {f"card{n}" for n in left}


def test_a_job_within_shared_memory_does_not_load_libfabric(lab):
    assert lab.run(2, "--transports", "sm,ofi,tcp", show_what_is_loaded) == "False False\n"
    assert lab.run(2, "--transports", "ofi,tcp", "--node-timeout", 600, show_what_is_loaded) == "True True\n"
