"""MPI.File"""

from pyrte._engine import Handle
from pyrte.api.attributes import constant
from pyrte.api.unsupported import refusal


class File(Handle):
    _kind = "File"


FILE_NULL = constant(File, "FILE_NULL")
Register_datarep = refusal("Register_datarep", "MPI-IO")
