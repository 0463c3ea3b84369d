"""mpi4py's MPI module, on pyrte. Importing it joins the job."""

# ruff: noqa: F401, F403
from pyrte import _engine
from pyrte._engine import (
    ANY_SOURCE,
    ANY_TAG,
    BOTTOM,
    BUFFER_AUTOMATIC,
    IN_PLACE,
    PROC_NULL,
    ROOT,
    UNDEFINED,
    Alloc_mem,
    BottomType,
    BufferAutomaticType,
    Free_mem,
    Grequest,
    InPlaceType,
    Message,
    Pickle,
    Prequest,
    Request,
    Status,
    Wtime,
    buffer,
    pickle,
)
from pyrte.api import datatype as _datatype
from pyrte.api import environment as _environment
from pyrte.api import unsupported as _unsupported
from pyrte.api.attributes import constant as _constant
from pyrte.api.comm import (
    COMM_NULL,
    COMM_SELF,
    COMM_WORLD,
    Cartcomm,
    Comm,
    Distgraphcomm,
    Graphcomm,
    Intercomm,
    Intracomm,
    Topocomm,
)
from pyrte.api.constants import *
from pyrte.api.datatype import Datatype
from pyrte.api.environment import (
    Aint_add,
    Aint_diff,
    Attach_buffer,
    Close_port,
    Detach_buffer,
    Finalize,
    Flush_buffer,
    Get_abi_fortran_info,
    Get_abi_info,
    Get_abi_version,
    Get_address,
    Get_hw_resource_info,
    Get_library_version,
    Get_processor_name,
    Get_version,
    Iflush_buffer,
    Init,
    Init_thread,
    Is_finalized,
    Is_initialized,
    Is_thread_main,
    Lookup_name,
    Open_port,
    Pcontrol,
    Publish_name,
    Query_thread,
    Unpublish_name,
    Wtick,
    get_vendor,
)
from pyrte.api.errhandler import (
    ERRHANDLER_NULL,
    ERRORS_ABORT,
    ERRORS_ARE_FATAL,
    ERRORS_RETURN,
    Add_error_class,
    Add_error_code,
    Add_error_string,
    Errhandler,
    Get_error_class,
    Get_error_string,
    Remove_error_class,
    Remove_error_code,
    Remove_error_string,
)
from pyrte.api.file import FILE_NULL, File, Register_datarep
from pyrte.api.group import GROUP_EMPTY, GROUP_NULL, Group
from pyrte.api.info import INFO_ENV, INFO_NULL, Info
from pyrte.api.named_types import *
from pyrte.api.op import (
    BAND,
    BOR,
    BXOR,
    LAND,
    LOR,
    LXOR,
    MAX,
    MAXLOC,
    MIN,
    MINLOC,
    NO_OP,
    OP_NULL,
    PROD,
    REPLACE,
    SUM,
    Op,
)
from pyrte.api.session import SESSION_NULL, Session
from pyrte.api.topologies import Compute_dims
from pyrte.api.window import WIN_NULL, Win
from pyrte.error_classes import *
from pyrte.errors import MPIError as Exception
from pyrte.rank import runtime as _runtime

memory = buffer
REQUEST_NULL = _constant(Request, "REQUEST_NULL")
MESSAGE_NULL = _constant(Message, "MESSAGE_NULL")
MESSAGE_NO_PROC = _constant(Message, "MESSAGE_NO_PROC", _engine.NO_PROC_STATE)

_typedict = _typedict_c = _datatype.by_code
_typecode, _typealign = _datatype.typecode, _datatype.typealign
_comm_lock, _comm_lock_table = _environment.comm_lock, _environment.comm_lock_table
_commctx_intra, _commctx_inter = _environment.commctx_intra, _environment.commctx_inter
_set_abort_status = _environment.set_abort_status

for _class in (Comm, Intracomm, Intercomm, Datatype, Errhandler, File, Group, Info, Op, Session, Win):
    _class.__module__ = __name__  # where pickle finds the predefined handles
for _name in ("annotations", "engine", "constant", "by_code", "named", "TypeMap", "texts", "class_of"):
    del globals()[_name]  # they came along with the constants
_unsupported.install(globals())
_environment.world()
if _runtime.current().is_profiled:
    from pyrte.api import profiling as _profiling

    _profiling.start()
