# cython: cdivision=True
"""The compiled part of MPI-IO, below pyrte.api.io. A file names only what is in those included before it."""

cimport cython
from cpython.buffer cimport PyBUF_SIMPLE, PyBUF_WRITABLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.errno cimport EINTR, EIO, errno
from libc.stdint cimport int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memcpy, memset
from posix.unistd cimport pread, pwrite

import os
from _thread import allocate_lock, start_new_thread

from pyrte._engine import Grequest, Request, Scattered, Status, buffer, packed_items, unpack_items
from pyrte.errors import MPIError

include "fileio/system.pxi"
include "fileio/view.pxi"
include "fileio/block.pxi"
include "fileio/aggregation.pxi"
include "fileio/worker.pxi"
include "fileio/descriptor.pxi"
include "fileio/converter.pxi"
