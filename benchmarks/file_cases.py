"""The timed operations on files, in the form of cases.py.

The files are in the folder for temporary files, which TMPDIR chooses. Each call goes over the same bytes again and
nothing is synced, so what is timed is the library and the page cache, not the disk.
"""

import os
import tempfile

from cases import repeat
from mpi4py import MPI
from payloads import numbers


def _scratch_file(comm):
    """It has no name any more, so it goes with the job."""
    name = None
    if comm.rank == 0:
        descriptor, name = tempfile.mkstemp(prefix="benchmark-")
        os.close(descriptor)
    file = MPI.File.Open(comm, comm.bcast(name), MPI.MODE_RDWR)
    comm.Barrier()
    if comm.rank == 0:
        os.unlink(name)
    return file


def _columns(comm, size, width):
    """A matrix of doubles whose columns the ranks own in turn, `width` at a time. Each has `size` bytes of it."""
    file, data = _scratch_file(comm), numbers(comm, (size // 8 // width, width))
    filetype = MPI.DOUBLE.Create_subarray([len(data), width * comm.size], data.shape, [0, width * comm.rank]).Commit()
    file.Set_view(0, MPI.DOUBLE, filetype)
    file.Write_at_all(0, data)
    return file, data


def write_columns(comm, size, width=1):
    file, data = _columns(comm, size, width)
    return repeat(file.Write_at_all, 0, data)


def read_columns(comm, size, width=1):
    file, data = _columns(comm, size, width)
    return repeat(file.Read_at_all, 0, data * 0)


def write_column_blocks(comm, size):
    return write_columns(comm, size, 250)


def read_column_blocks(comm, size):
    return read_columns(comm, size, 250)


def write_contiguous(comm, size):
    return repeat(_scratch_file(comm).Write_at, size * comm.rank, numbers(comm, size, "u1"))


def read_contiguous(comm, size):
    file, data = _scratch_file(comm), numbers(comm, size, "u1")
    file.Write_at_all(size * comm.rank, data)
    return repeat(file.Read_at, size * comm.rank, data * 0)
