"""MPI.File: what reaches the file, and by whose system calls."""

import os
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from harness import LOOPBACK_ONLY, PYRTE, ROOT, mpich_for_mpi4py, on_ranks

from pyrte import MPI


def create(comm, name="data", mode=0, **hints):
    info = MPI.Info.Create({key: str(value) for key, value in hints.items()})
    return MPI.File.Open(comm, name, MPI.MODE_RDWR | MPI.MODE_CREATE | mode, info)


def view_columns(comm, file, columns=None, disp=0):
    column = MPI.INT64_T.Create_resized(0, 8 * (columns or comm.size)).Commit()
    file.Set_view(disp + 8 * comm.rank, MPI.INT64_T, column)


def column_of(comm, rows):
    return np.arange(comm.rank, rows * comm.size, comm.size)


def system_calls(kind):
    """Of this thread: "syscr" or "syscw". Sockets are not counted, but the look itself is one read."""
    descriptor = os.open("/proc/thread-self/io", os.O_RDONLY)
    counts = dict(line.split(": ") for line in os.read(descriptor, 1000).decode().splitlines())
    os.close(descriptor)
    return int(counts[kind])


def count_calls(comm, kind, call, *arguments):
    call(*arguments)  # the first may import modules and dial peers
    before = system_calls(kind)
    call(*arguments)
    return comm.allgather(system_calls(kind) - before - (kind == "syscr"))


def random_programs(comm):
    import file_programs

    for seed in range(100 * comm.size, 100 * comm.size + 6):
        file_programs.run(comm, seed, f"data{seed}")


@pytest.mark.parametrize("transport", ["sm", "tcp"])
@pytest.mark.parametrize("ranks", range(1, 10))
def test_random_programs_agree_with_a_model(lab, ranks, transport):
    # Over shared memory even the smallest buffer with gaps is packed piece by piece.
    lab.run(ranks, "--transports", transport, random_programs, **({"packed_up_to": 0} if transport == "sm" else {}))


def test_files_are_those_that_mpich_writes(lab):
    environment, files = mpich_for_mpi4py(lab), {}
    for name, launcher in (("mpich", ["mpiexec.mpich", "-n", 3, sys.executable]), ("pyrte", [*PYRTE, "-n", 3])):
        (lab.folder / name).mkdir()
        lab.start(*LOOPBACK_ONLY, *launcher, ROOT / "tests/api/file_programs.py", name, env=environment).succeed(100)
        files[name] = {path.name: path.read_bytes() for path in (lab.folder / name).iterdir()}
    assert len(files["pyrte"]) == 14
    assert [name for name, data in files["mpich"].items() if files["pyrte"][name] != data] == []


@on_ranks(6, transports=("sm", "tcp"), oversubscribed=True)
def test_few_ranks_make_few_system_calls(comm):
    mine, back = column_of(comm, 65536), np.zeros(65536, int)  # 3 MiB in all
    for hints, expected in (
        ({}, [2, 0, 0, 1, 0, 0]),
        ({"cb_nodes": 1, "cb_buffer_size": 1 << 18}, [12, 0, 0, 0, 0, 0]),
        ({"cb_nodes": 3, "cb_buffer_size": 600_000, "striping_unit": 1 << 18}, [2, 0, 2, 0, 2, 0]),
    ):
        file = create(comm, mode=MPI.MODE_DELETE_ON_CLOSE, **hints)
        view_columns(comm, file)
        assert count_calls(comm, "syscw", file.Write_at_all, 0, mine) == expected
        assert count_calls(comm, "syscr", file.Read_at_all, 0, back) == expected
        assert np.array_equal(back, mine)
        assert np.array_equal(np.fromfile("data", int), np.arange(65536 * comm.size))
        assert file.info["cb_nodes"] == str(np.count_nonzero(expected))
        file.Close()


@on_ranks(2)
def test_blocks_are_aligned_and_hints_can_change(comm):
    file = create(comm, cb_nodes=1, cb_buffer_size=4096, nonsense="ignored", striping_unit="large")
    view_columns(comm, file, disp=4000)
    assert count_calls(comm, "syscw", file.Write_at_all, 0, column_of(comm, 256)) == [2, 0]  # 4096 bytes, in two blocks
    file.Set_info(MPI.Info.Create({"romio_cb_write": "disable"}))
    assert count_calls(comm, "syscw", file.Write_at_all, 0, column_of(comm, 256)) == [256, 256]
    assert file.info["cb_buffer_size"] == "4096" and "nonsense" not in file.info
    assert count_calls(comm, "syscr", file.Read_at, 0, np.zeros(256, int)) == [1, 1]  # across the gaps
    file.Close()


@on_ranks(3, oversubscribed=True)
def test_writes_read_nothing_and_leave_the_gaps(comm):
    if comm.rank == 0:
        np.full((100, 4), -1).tofile("data")
    file = create(comm)
    view_columns(comm, file, 4)
    for write in (file.Write_at_all, file.Write_at):
        assert count_calls(comm, "syscr", write, 0, np.full(100, comm.rank)) == [0, 0, 0]
        assert np.array_equal(np.fromfile("data", int), [0, 1, 2, -1] * 100)
    # Two ranks overlap by as much as the gap before the third, so the sizes add up to the span.
    file.Set_view(0, MPI.INT64_T)
    file.Write_at_all([2, 2, 4][comm.rank], np.array([7]))
    assert list(np.fromfile("data", int)[:6]) == [0, 1, 7, -1, 7, 1]
    file.Close()


@on_ranks(2)
def test_a_collective_needs_little_memory(comm):
    def peak():
        return next(int(line.split()[1]) << 10 for line in open("/proc/self/status") if line.startswith("VmHWM"))

    file, mine = create(comm, mode=MPI.MODE_DELETE_ON_CLOSE), column_of(comm, 8 << 20)
    view_columns(comm, file)
    halo = np.full((len(mine), 2), -1)
    halo[:, 0] = mine
    with_gaps = [halo, len(mine), MPI.INT64_T.Create_resized(0, 16).Commit()]
    before = peak()
    for spec in (mine, with_gaps):
        file.Write_at_all(0, spec)
        halo[:, 0] = 0
        file.Read_at_all(0, with_gaps)
        file.Read_at_all(0, mine)
    file.Set_view(comm.rank * mine.nbytes, MPI.INT64_T)  # each rank then does its own access
    file.Write_at_all(0, with_gaps)
    halo[:, 0] = 0
    file.Read_at_all(0, with_gaps)
    assert peak() - before < mine.nbytes // 4
    assert np.array_equal(halo[:, 0], column_of(comm, len(mine))) and (halo[:, 1] == -1).all()
    file.Close()


@on_ranks(1, 3, oversubscribed=True)
def test_sparse_files_of_terabytes(comm):
    file, back = create(comm, mode=MPI.MODE_DELETE_ON_CLOSE, cb_buffer_size=4096), np.zeros(5, int)
    far = MPI.INT64_T.Create_hvector(2, 1, 5 << 30).Create_resized(0, 1 << 40).Commit()
    file.Set_view((1 << 32) + 8 * comm.rank, MPI.INT64_T, far)
    file.Write_all(column_of(comm, 4))
    assert file.size == (1 << 40) + (9 << 30) + 8 * comm.size
    assert file.Get_byte_offset(3) == file.size - 8 * (comm.size - comm.rank)
    assert list(np.fromfile("data", int, comm.size, offset=9 << 30)) == list(range(comm.size, 2 * comm.size))
    for read in (file.Read_at_all, file.Read_at):
        read(0, back, status := MPI.Status())
        assert status.Get_count(MPI.INT64_T) == 4 and list(back) == [*column_of(comm, 4), 0]
    file.Set_size(5 << 30)
    file.Seek(0, MPI.SEEK_END)
    assert (file.size, file.Get_position()) == (5 << 30, 1)
    file.Close()


@on_ranks(2)
def test_overlapping_views_can_be_read(comm):
    if comm.rank == 0:
        np.arange(8).tofile("data")
    file, status = MPI.File.Open(comm, "data"), MPI.Status()
    for filetype, expected in (
        (MPI.INT64_T.Create_contiguous(3).Create_resized(0, 16), [0, 1, 2, 2, 3, 4, 4, 5, 6, 6, 7]),
        (MPI.INT64_T.Create_indexed([2, 1, 3], [0, 1, 1]), [0, 1, 1, 1, 2, 3, 4, 5, 5, 5, 6, 7]),
        (MPI.INT64_T.Create_vector(2, 1, 0).Create_resized(0, 32), [0, 0, 4, 4]),
        (MPI.INT64_T.Create_contiguous(0), []),
    ):
        file.Set_view(0, MPI.INT64_T, filetype.Commit())
        for read in (file.Read_at, file.Read_at_all):
            read(0, back := np.zeros(20, int), status)
            assert list(back[: status.Get_count(MPI.INT64_T)]) == expected
    file.Close()


@on_ranks(3, transports=("sm", "tcp"), oversubscribed=True)
def test_non_blocking_collectives_wait_for_nobody(comm):
    file, mine = create(comm, cb_buffer_size=8192), column_of(comm, 4000)
    view_columns(comm, file)
    if comm.rank:
        comm.recv(source=comm.rank - 1)  # so the rank before has returned from calls that this one has not made
    requests = [file.Iwrite_all(mine[:1000]), file.Iwrite_all(mine[1000:3000])]
    if comm.rank < comm.size - 1:
        assert not requests[0].Test()
        comm.send(None, comm.rank + 1)
    file.Write_all(mine[3000:])
    MPI.Request.Waitall(requests, statuses := [])
    assert [status.Get_count(MPI.INT64_T) for status in statuses] == [1000, 2000]
    assert np.array_equal(np.fromfile("data", int), np.arange(4000 * comm.size))
    file.Iwrite_at_all(0, -mine).Free()
    file.Close()
    assert np.array_equal(np.fromfile("data", int), -np.arange(4000 * comm.size))


@on_ranks(2)
def test_large_non_blocking_calls(comm):
    file, mine, back = create(comm), column_of(comm, 300_000), np.zeros(300_000, int)
    file.Iwrite_at(mine.nbytes * comm.rank, mine).Wait()
    file.Iread_at(mine.nbytes * comm.rank, back).Wait(status := MPI.Status())
    assert status.Get_count() == mine.nbytes and np.array_equal(back, mine)
    file.Close()


@on_ranks(1, 4, transports=("sm", "tcp"), oversubscribed=True)
def test_the_shared_pointer_gives_each_record_one_place(comm):
    file = create(comm)
    file.Set_view(8, MPI.INT64_T)
    for number in column_of(comm, 50):
        record = np.full(1 + number % 3, number)
        file.Write_shared(record) if number % 2 else file.Iwrite_shared(record).Wait()
    file.Write_ordered(np.full(comm.rank, -comm.rank))
    expected = [number for number in range(50 * comm.size) for _ in range(1 + number % 3)]
    found = list(np.fromfile("data", int)[1:])
    assert sorted(found[: len(expected)]) == expected
    assert np.count_nonzero(np.diff(found[: len(expected)])) == 50 * comm.size - 1
    assert found[len(expected) :] == [-rank for rank in range(comm.size) for _ in range(rank)]
    assert file.Get_position_shared() == len(found) and file.Get_position() == 0
    file.Seek_shared(-comm.size, MPI.SEEK_END)
    file.Read_shared(last := np.zeros(1, int))
    assert sorted(comm.allgather(last[0])) == sorted(found[-comm.size :])
    file.Close()


@on_ranks(2, transports=("sm", "tcp"))
def test_the_shared_pointer_and_atomic_mode_need_no_call_from_other_ranks(comm):
    file = create(comm)
    file.Set_atomicity(True)
    if comm.rank:
        for _ in range(20):
            file.Write_shared(b"x")
    deadline = time.monotonic() + 30
    while os.path.getsize("data") < 20:
        assert time.monotonic() < deadline
    file.Close()


@on_ranks(3, transports=("sm", "tcp"), oversubscribed=True)
def test_atomic_mode_shows_no_mixture(comm):
    file, back = create(comm), np.zeros(3000, int)
    file.Set_view(0, MPI.INT64_T, MPI.INT64_T.Create_resized(0, 16).Commit())
    file.Set_atomicity(True)
    file.Write_at_all(0, np.full(3000, comm.rank))
    for turn in range(15):
        file.Read_at(0, back)
        assert len(set(back)) == 1
        file.Write_at(0, np.full(3000, 100 * turn + comm.rank))
    file.Close()


@on_ranks(2)
def test_append_and_sequential_modes(comm):
    if comm.rank == 0:
        Path("data").write_bytes(b"head")
    file = MPI.File.Open(comm, "data", MPI.MODE_WRONLY | MPI.MODE_APPEND | MPI.MODE_SEQUENTIAL)
    assert file.Get_position() == file.Get_position_shared() == 4
    comm.Barrier()
    file.Write_ordered(b"ab"[comm.rank :][:1])
    file.Set_view(MPI.DISPLACEMENT_CURRENT, MPI.BYTE, MPI.BYTE.Create_resized(0, 2).Commit())
    assert file.Get_view()[0] == 6
    file.Write_ordered(b"cd"[comm.rank :][:1])
    file.Close()
    assert Path("data").read_bytes() == b"headabc\0d"


@on_ranks(2)
def test_external32(comm):
    file, status = create(comm), MPI.Status()
    file.Set_view(4 * comm.rank, MPI.LONG, MPI.LONG.Create_vector(3, 1, 2).Commit(), "external32")
    assert (file.Get_type_extent(MPI.LONG), file.Get_type_extent(MPI.DOUBLE_INT)) == (4, 12)
    file.Write_all(-column_of(comm, 3), status)
    assert status.Get_count(MPI.LONG) == file.Get_position() == 3
    assert list(np.fromfile("data", ">i4")) == [0, -1, -2, -3, -4, -5]
    file.Read_at_all(1, back := np.ones(2, int), status)
    assert list(back) == list(-column_of(comm, 3)[1:]) and status.Get_count(MPI.LONG) == 2

    fields = [("a", "i2"), ("b", "c16"), ("c", "u8"), ("d", "g")]
    records = np.array([(-2, 1 + 2j, 2**32 - 1, 1.5), (3, -4j, 6, np.longdouble(1) / 3)], np.dtype(fields, align=True))
    kinds = [MPI.SHORT, MPI.C_DOUBLE_COMPLEX, MPI.UNSIGNED_LONG, MPI.LONG_DOUBLE]
    record = MPI.Datatype.Create_struct([1] * 4, [records.dtype.fields[name][1] for name in "abcd"], kinds).Commit()
    file.Set_view(datarep="external32")
    file.Write_ordered([records, record])
    stored = np.fromfile("data", [("a", ">i2"), ("b", ">c16"), ("c", ">u4"), ("d", "V16")])
    assert all(list(stored[name]) == 2 * list(records[name]) for name in "abc")
    assert stored["d"][0].tobytes() == b"\x3f\xff\x80" + bytes(13)
    file.Read_at(2 * stored.itemsize, [back := np.zeros(3, records.dtype), record], status)
    assert status.Get_count(record) == 2 and np.array_equal(back[:2], records)
    file.Close()


@on_ranks(2)
def test_a_representation_of_the_programs_own(comm):
    def read(items, datatype, count, stored, position):
        np.frombuffer(items, "d")[position : position + count] = np.frombuffer(stored, "f", count)

    def write(items, datatype, count, stored, position):
        np.frombuffer(stored, "f", count)[:] = np.frombuffer(items, "d")[position : position + count]

    MPI.Register_datarep("single", read, write, lambda datatype: 4)
    file, status = create(comm), MPI.Status()
    file.Set_view(0, MPI.DOUBLE, MPI.DOUBLE.Create_subarray([2], [1], [comm.rank]).Commit(), "single")
    file.Write_all(column_of(comm, 3) / 2)
    assert list(np.fromfile("data", "f")) == [0, 0.5, 1, 1.5, 2, 2.5]
    file.Read_at(0, back := np.zeros(4), status)
    assert status.Get_count(MPI.DOUBLE) == 3 and list(2 * back) == [*column_of(comm, 3), 0]
    file.Close()


@on_ranks(2)
def test_names(comm):
    for given, name in (("ufs:a", "a"), ("LUSTRE:./b", "b"), ("12:30", "12:30"), (b"\xff", "\udcff"), (Path("é"), "é")):
        create(comm, given).Close()
        assert os.path.exists(name)
        comm.Barrier()
        if comm.rank == 0:
            MPI.File.Delete(given)
            assert not os.path.exists(name)
    file, folder = create(comm, "private", MPI.MODE_DELETE_ON_CLOSE, file_perm="0600"), os.getcwd()
    assert os.stat("private").st_mode & 0o777 == 0o600
    os.chdir("/")
    file.Close()
    assert not os.path.exists(f"{folder}/private")


@on_ranks(2)
def test_ranks_that_open_a_file_each_get_their_own_bytes(comm):
    np.full(100, comm.rank).tofile(f"copy{comm.rank}")
    file = create(comm, f"copy{comm.rank}", romio_cb_read="enable")
    file.Read_all(back := np.zeros(100, int))
    assert set(back) == {comm.rank}
    file.Close()


@on_ranks(2, transports=("sm", "tcp"))
def test_threads_use_a_file_each(comm):
    def work(own, number):
        file = create(own, f"data{number}", cb_buffer_size=4096)
        view_columns(own, file)
        for part in np.split(column_of(own, 4000) + number, 10):
            file.Write_all(part)
        file.Close()

    threads = [threading.Thread(target=work, args=(comm.Dup(), number)) for number in range(3)]
    for thread in threads:
        thread.start()
    for number, thread in enumerate(threads):
        thread.join()
        assert np.array_equal(np.fromfile(f"data{number}", int), np.arange(8000) + number)


def across_nodes(comm):
    random_programs(comm)
    file, mine = create(comm, cb_nodes=3, cb_buffer_size=8 * 1024), column_of(comm, 1024)
    view_columns(comm, file)
    assert count_calls(comm, "syscw", file.Write_at_all, 0, mine) == [2, 0, 2, 0, 2, 0]  # one rank of each node
    file.Set_size(0)
    file.Set_view(0, MPI.INT64_T)
    file.Set_atomicity(True)
    if comm.rank:
        file.Write_shared(np.array([comm.rank]))
    while not comm.rank and os.path.getsize("data") < 8 * (comm.size - 1):
        time.sleep(0.01)
    file.Close()
    assert sorted(np.fromfile("data", int)) == list(range(1, comm.size))


def test_files_across_nodes(lab, cluster):
    cluster.srun(lab, "-N3 --ntasks-per-node=2", across_nodes).succeed(100)


def test_importing_mpi_loads_none_of_it(lab):
    code = "import sys; from mpi4py import MPI; print([n for n in sys.modules if 'fileio' in n or 'api.io' in n])"
    assert lab.run(1, "-c", code) == "[]\n"
