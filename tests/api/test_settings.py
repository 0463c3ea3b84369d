"""mpi4py.rc, and the MPI4PY_* variables."""

import os
import sys

import pytest

from pyrte import MPI

SHOW = """
import mpi4py
mpi4py.rc.errors = "abort"
from mpi4py import MPI
rc, fatal = mpi4py.rc, MPI.COMM_WORLD.Get_errhandler() == MPI.ERRORS_ARE_FATAL
print(rc.initialize, rc.irecv_bufsz, rc.thread_level, rc.errors, MPI.Is_initialized(), fatal)
print(MPI.Query_thread() == MPI.THREAD_MULTIPLE, MPI.pickle.PROTOCOL, MPI.Pickle().PROTOCOL, MPI.pickle.THRESHOLD)
"""


@pytest.mark.parametrize("isolated", [[], ["-S"]], ids=["as installed", "stand-in"])
def test_the_variables_of_the_job_win_over_rc(lab, isolated):
    (lab.folder / "pyrte").symlink_to(os.path.dirname(MPI.__file__))
    settings = "RC_INITIALIZE=Off RC_IRECV_BUFSZ=1 RC_THREAD_LEVEL=Single RC_ERRORS=fatal"
    settings += " PICKLE_PROTOCOL=3 PICKLE_THRESHOLD=7"
    exports = [word for setting in settings.split() for word in ("-x", f"MPI4PY_{setting}")]
    job = lab.start(sys.executable, *isolated, "-m", "pyrte", "-n", 1, *exports, "-c", SHOW)
    assert job.succeed().stdout == "False 1 single fatal False True\nTrue 3 3 7\n"


def test_a_setting_that_makes_no_sense_is_named(lab):
    job = lab.pyrte("-n", 1, "-c", "from mpi4py import MPI", env={"MPI4PY_RC_THREADS": "many"})
    assert "mpi4py.rc.threads is ignored" in job.succeed().stderr
    result = lab.pyrte("-n", 1, "-c", "from mpi4py import MPI", env={"MPI4PY_PICKLE_PROTOCOL": "new"}).result()
    assert result.returncode and "expected an integer in MPI4PY_PICKLE_PROTOCOL, found 'new'" in result.stderr
