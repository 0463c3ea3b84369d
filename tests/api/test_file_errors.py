"""MPI.File: every failure raises with MPI's class, and in a collective on every rank."""

import os
import resource
import subprocess
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from harness import PYRTE, on_ranks, require, require_programs

from pyrte import MPI


@contextmanager
def raises(error_class, words=""):
    try:
        yield
    except MPI.Exception as error:
        assert error.Get_error_class() == error_class and words in str(error), str(error)
    else:
        raise AssertionError("nothing was raised")


def open_columns(comm, name="data", **hints):
    file = MPI.File.Open(comm, name, MPI.MODE_RDWR | MPI.MODE_CREATE, MPI.Info.Create(hints))
    file.Set_view(8 * comm.rank, MPI.DOUBLE, MPI.DOUBLE.Create_resized(0, 8 * comm.size).Commit())
    return file


@on_ranks(1, 3, oversubscribed=True)
def test_open_and_delete(comm):
    Path("there").touch()
    descriptors = len(os.listdir("/proc/self/fd"))
    for name, amode, error_class, words in (
        ("absent", MPI.MODE_RDONLY, MPI.ERR_NO_SUCH_FILE, "'absent': No such file"),
        ("\udcff/x", MPI.MODE_RDWR | MPI.MODE_CREATE, MPI.ERR_NO_SUCH_FILE, "udcff/x"),
        ("there", MPI.MODE_RDWR | MPI.MODE_CREATE | MPI.MODE_EXCL, MPI.ERR_FILE_EXISTS, "exists"),
        (".", MPI.MODE_RDONLY, MPI.ERR_BAD_FILE, "directory"),
        ("x" * 300, MPI.MODE_RDONLY, MPI.ERR_BAD_FILE, "too long"),
        ("a\0b", MPI.MODE_RDONLY, MPI.ERR_BAD_FILE, "not the name"),
        ("there", MPI.MODE_CREATE, MPI.ERR_AMODE, "exactly one"),
        ("there", MPI.MODE_RDONLY | MPI.MODE_RDWR, MPI.ERR_AMODE, "exactly one"),
        ("there", MPI.MODE_RDONLY | MPI.MODE_CREATE, MPI.ERR_AMODE, "MODE_CREATE"),
        ("there", MPI.MODE_RDWR | MPI.MODE_SEQUENTIAL, MPI.ERR_AMODE, "MODE_SEQUENTIAL"),
        ("there", -1, MPI.ERR_AMODE, "-1"),
    ):
        with raises(error_class, words):
            MPI.File.Open(comm, name, amode)
    if comm.size > 1:
        with raises(MPI.ERR_NO_SUCH_FILE, "in a folder that they share (on rank 1)"):
            MPI.File.Open(comm, f"own{comm.rank}", MPI.MODE_WRONLY | MPI.MODE_CREATE)
        with raises(MPI.ERR_NOT_SAME, "amode"):
            MPI.File.Open(comm, "there", MPI.MODE_RDWR if comm.rank else MPI.MODE_RDONLY)
    with raises(MPI.ERR_NO_SUCH_FILE):
        MPI.File.Delete("absent")
    assert len(os.listdir("/proc/self/fd")) == descriptors


@on_ranks(1, 2)
def test_modes_are_enforced(comm):
    file = MPI.File.Open(comm, "data", MPI.MODE_WRONLY | MPI.MODE_CREATE)
    for read in (file.Read, file.Read_all, file.Read_shared, file.Read_ordered, file.Iread):
        with raises(MPI.ERR_ACCESS, "MODE_WRONLY"):
            read(bytearray(1))
    file.Close()
    file = MPI.File.Open(comm, "data", MPI.MODE_RDONLY | MPI.MODE_SEQUENTIAL)
    for change, argument in ((file.Write, b"x"), (file.Write_ordered, b"x"), (file.Set_size, 1), (file.Preallocate, 1)):
        with raises(MPI.ERR_READ_ONLY, "MODE_RDONLY"):
            change(argument)
    for call, argument in ((file.Read, bytearray(1)), (file.Seek, 0), (file.Seek_shared, 0)):
        with raises(MPI.ERR_UNSUPPORTED_OPERATION, "MODE_SEQUENTIAL"):
            call(argument)
    copy = MPI.File(file)
    file.Close()
    for closed in (file, copy):
        with raises(MPI.ERR_FILE, "closed"):
            closed.Read_at(0, bytearray(1))


@on_ranks(2)
def test_one_ranks_bad_view_is_refused_by_all(comm):
    file = open_columns(comm)
    for arguments, error_class, words in (
        ((-8,), MPI.ERR_ARG, "displacement"),
        ((MPI.DISPLACEMENT_CURRENT,), MPI.ERR_ARG, "displacement"),
        ((1 << 70,), MPI.ERR_ARG, "displacement"),
        ((0, MPI.DATATYPE_NULL), MPI.ERR_TYPE, "null"),
        ((0, MPI.INT.Create_contiguous(0).Commit()), MPI.ERR_TYPE, "etype is empty"),
        ((0, MPI.INT, MPI.SHORT), MPI.ERR_TYPE, "not made of etypes"),
        ((0, MPI.INT, MPI.INT.Create_contiguous(2)), MPI.ERR_TYPE, "Commit"),
        ((8, MPI.INT, MPI.INT.Create_indexed([1], [-1]).Commit()), MPI.ERR_TYPE, "negative displacement -4"),
        ((0, MPI.INT, MPI.INT.Create_indexed([1, 1], [2, 0]).Commit()), MPI.ERR_TYPE, "decrease"),
        ((0, MPI.INT, MPI.INT.Create_resized(0, 0).Commit()), MPI.ERR_TYPE, "extent is 0"),
        ((0, MPI.INT, MPI.INT.Create_resized(0, -4).Commit()), MPI.ERR_TYPE, "extent is -4"),
        ((0, MPI.INT, MPI.INT, "ebcdic"), MPI.ERR_UNSUPPORTED_DATAREP, "ebcdic"),
    ):
        with raises(error_class, words):
            file.Set_view(*arguments if comm.rank else ())
        assert file.Get_view()[:2] == (8 * comm.rank, MPI.DOUBLE)
    file.Close()


@on_ranks(2)
def test_bad_accesses_write_nothing(comm):
    file, one = open_columns(comm), np.ones(1)
    for write in (file.Write_at, file.Write_at_all, lambda *arguments: file.Iwrite_at_all(*arguments).Wait()):
        for offset, words in ((-1, "negative"), (1 << 58, "beyond"), (1 << 80, "beyond")):
            with raises(MPI.ERR_ARG, words):
                write(offset, one)
        with raises(MPI.ERR_TYPE, "whole etypes"):
            write(0, b"odd")
    with raises(MPI.ERR_ARG, "negative (on rank 1)"):
        file.Write_at_all(-comm.rank, one)
    for arguments in ((-1,), (0, 7), (1 << 70,)):
        for seek in (file.Seek, file.Seek_shared):
            with raises(MPI.ERR_ARG):
                seek(*arguments)
    with raises(MPI.ERR_ARG, "size"):
        file.Set_size(-comm.rank)
    with raises(MPI.ERR_NOT_SAME, "found 0 and 1"):
        file.Set_size(comm.rank)
    with raises(MPI.ERR_IO, "no split collective"):
        file.Write_all_end(one)
    file.Read_all_begin(one)
    with raises(MPI.ERR_IO, "before beginning another"):
        file.Write_all_begin(one)
    file.Read_all_end(one)
    for filetype, words in (
        (MPI.DOUBLE.Create_indexed([2, 2], [0, 1]), "overlaps itself"),
        (MPI.DOUBLE.Create_vector(2, 1, 4).Create_resized(0, 8), "next repetition"),
        (MPI.DOUBLE.Create_contiguous(0), "empty filetype"),
    ):
        file.Set_view(0, MPI.DOUBLE, filetype.Commit())
        with raises(MPI.ERR_TYPE, words):
            file.Write(np.ones(4))
    file.Set_view(0, MPI.LONG, datarep="external32")
    with raises(MPI.ERR_CONVERSION, "4294967296 does not fit"):
        file.Write_all(np.array([comm.rank << 32]))
    assert file.size == 0
    file.Close()


@on_ranks(3, transports=("sm", "tcp"), oversubscribed=True)
def test_a_short_write_at_one_aggregator_raises_everywhere(comm):
    file, mine = open_columns(comm, cb_buffer_size="4096"), np.ones(2000)
    if comm.rank == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, resource.RLIM_INFINITY))
    for write in (file.Write_at_all, file.Write_at_all_begin, lambda *given: file.Iwrite_at_all(*given).Wait()):
        with raises(MPI.ERR_IO, "'data': File too large (on rank 1)"):
            write(0, mine)
        assert file.size == 5000
    file.Set_view()
    with raises(MPI.ERR_IO, "(on rank 1)"):
        file.Write_at_all(0, np.ones(100_000))  # each rank writes so large a piece itself
    if comm.rank == 1:
        with raises(MPI.ERR_IO, "File too large"):
            file.Write_at(4999, b"ab")
        request = file.Iwrite_at(4999, b"ab")
        with raises(MPI.ERR_IO, "File too large"):
            request.Wait()
    file.Write_at_all(comm.rank, b"x")
    file.Close()
    assert Path("data").read_bytes()[:3] == b"xxx"


def fill_the_disk(comm):
    file = open_columns(comm, "small/data")
    with raises(MPI.ERR_NO_SPACE):
        file.Preallocate(1 << 20)
    with raises(MPI.ERR_NO_SPACE, "No space left"):
        file.Write_all(np.ones(100_000))
    with raises(MPI.ERR_NO_SPACE):
        file.Write_at(200_000, np.ones(1))
    file.Close()


def test_a_full_disk(lab):
    require_programs("unshare", "mount")
    (lab.folder / "small").mkdir()
    mount = "mount -t tmpfs -o size=64k none small"
    mounted = ["unshare", "--mount", "--map-root-user", "sh", "-ec", f'{mount}; exec "$@"', "sh"]
    require(subprocess.run([*mounted, "true"], cwd=lab.folder).returncode == 0, "needs mount namespaces")
    lab.start(*mounted, *PYRTE, "-n", 3, fill_the_disk).succeed()


@on_ranks(3, oversubscribed=True)
def test_one_ranks_failure_to_read_sync_or_close_raises_everywhere(comm):
    file = open_columns(comm, romio_cb_read="enable", cb_buffer_size="4096")
    file.Write_all(np.ones(1000))
    if comm.rank == 1:
        descriptor, file._state.fd = file._state.fd, 1 << 20  # no descriptor has this number
        os.close(descriptor)
    for call in (lambda: file.Read_at_all(0, np.ones(1000)), file.Sync, file.Close):
        with raises(MPI.ERR_IO, "Bad file descriptor (on rank 1)"):
            call()
    assert file == MPI.FILE_NULL


def interrupted(comm):
    file = open_columns(comm)
    for write, read in ((file.Write_at, file.Read_at), (file.Write_at_all, file.Read_at_all)):
        write(0, mine := np.random.random(20))
        read(0, back := np.zeros(20))
        assert np.array_equal(back, mine)
    file.Close()


def test_interrupted_system_calls_are_repeated(lab):
    require_programs("strace")
    inject = ["-P", lab.folder / "data", "-e", "inject=pread64,pwrite64:error=EINTR:when=1+2"]
    lab.start("strace", "-f", "-o", "log", *inject, *PYRTE, "-n", 2, interrupted).succeed()
    assert (lab.folder / "log").read_text().count("(INJECTED)") > 40


@on_ranks(1)
def test_error_handlers(comm):
    calls = []
    handler = MPI.File.Create_errhandler(lambda file, code: calls.append((file, code)))
    MPI.FILE_NULL.Set_errhandler(handler)
    with raises(MPI.ERR_NO_SUCH_FILE):
        MPI.File.Open(comm, "absent")
    file = MPI.File.Open(comm, "/dev/full", MPI.MODE_WRONLY)
    assert file.Get_errhandler() == MPI.ERRORS_RETURN  # mpi4py sets it, whatever FILE_NULL has
    file.Set_errhandler(handler)
    with raises(MPI.ERR_NO_SPACE):
        file.Write(b"x")
    with raises(MPI.ERR_ARG):
        file.Seek(-1)
    assert calls == [(MPI.FILE_NULL, MPI.ERR_NO_SUCH_FILE), (file, MPI.ERR_NO_SPACE), (file, MPI.ERR_ARG)]
    file.Close()


def fatal(comm):
    MPI.FILE_NULL.Set_errhandler(MPI.ERRORS_ARE_FATAL)
    try:
        MPI.File.Open(comm, "absent")
    except MPI.Exception:
        pass


def deserted(comm, form):
    file = open_columns(comm)
    if comm.rank:
        comm.recv(source=0)
    else:
        file.Write_all(b"") if form == "blocking" else file.Iwrite_all(b"").Wait()


def test_a_fatal_handler_ends_the_job(lab):
    result = lab.pyrte("-n", 2, fatal).result()
    assert result.returncode and "MPI_ERR_NO_SUCH_FILE: 'absent'" in result.stderr


@pytest.mark.parametrize("form", ["blocking", "non-blocking"])
def test_a_collective_that_a_rank_never_joins_is_a_deadlock(lab, form):
    result = lab.pyrte("-n", 2, lab.script(deserted, form)).result(40)
    assert result.returncode and "deadlock" in result.stderr
