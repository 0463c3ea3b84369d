"""Standing in for mpi4py."""

import importlib.util
import os
import subprocess
import sys

import pytest
from harness import LOOPBACK_ONLY, PYRTE, require, require_programs

from pyrte import MPI

POOL = """
from mpi4py.futures import MPIPoolExecutor
if __name__ == "__main__":
    with MPIPoolExecutor(2) as pool:
        print(sum(pool.map(abs, range(-50, 0))))
"""


@pytest.fixture
def installed():
    require(importlib.util.find_spec("mpi4py"), "needs mpi4py")


def test_the_import_gives_pyrtes_module(lab):
    code = (
        "import mpi4py.MPI, pyrte, sys; from mpi4py import MPI; "
        "print(mpi4py.MPI is MPI is pyrte.MPI is sys.modules['mpi4py.MPI'])"
    )
    assert lab.run(1, "-c", code) == "True\n"


def test_without_mpi4py_a_stand_in_comes_along(lab):
    code = (
        "import mpi4py; mpi4py.rc.initialize = False; from mpi4py import MPI; "
        "print(mpi4py.__file__, mpi4py.get_config(), MPI.Is_initialized())"
    )
    package = lab.folder / "pyrte"
    package.symlink_to(os.path.dirname(MPI.__file__))  # without the packages that are installed beside it
    job = lab.start(sys.executable, "-S", "-m", "pyrte", "-n", 1, "-c", code)
    assert job.succeed().stdout == f"{package}/compat/standin.py {{}} False\n"


def test_a_sitecustomize_of_the_users_still_runs(lab):
    (lab.folder / "sitecustomize.py").write_text("print('mine')")
    job = lab.pyrte("-n", 1, "env", sys.executable, "-c", "from mpi4py import MPI", env={"PYTHONPATH": str(lab.folder)})
    assert job.succeed().stdout == "mine\n" * 2


def test_futures_both_ways(lab, installed):
    script = lab.script(POOL)
    assert lab.run(1, script) == lab.run(3, "-m", "mpi4py.futures", script) == "1275\n"


def test_mpi4pys_own_commands(lab, installed):
    assert lab.run(3, "-m", "mpi4py.bench", "helloworld").count("Hello, World!") == 3
    assert "time for 5 loops" in lab.run(3, "-m", "mpi4py.bench", "ringtest", "-l", 5)
    assert "Bandwidth" in lab.run(2, "-m", "mpi4py.bench", "pingpong", "-n", 4096)
    code = "from mpi4py import MPI; import sys; sys.exit(9) if MPI.COMM_WORLD.rank else __import__('time').sleep(600)"
    assert lab.pyrte("-n", 2, "-m", "mpi4py", "-c", code).result(20).returncode == 9


def test_libraries_can_tell_that_the_run_is_parallel(lab):
    code = "import os; print(*(os.environ[name] for name in ('OMPI_COMM_WORLD_SIZE', 'PMI_SIZE', 'PMI_RANK')))"
    for python in ([], ["env", sys.executable]):
        assert sorted(lab.run(2, *python, "-c", code).splitlines()) == ["2 2 0", "2 2 1"]


@pytest.fixture
def c_mpi(lab):
    """Compiles C against MPICH."""
    require_programs("mpicc.mpich", "mpiexec.mpich")

    def build(name, source, *flags):
        (lab.folder / "source.c").write_text(source)
        subprocess.run(["mpicc.mpich", "source.c", "-o", name, *flags], cwd=lab.folder, check=True)

    return build


def test_a_real_mpi_program_runs_as_a_ranks_child(lab, c_mpi):
    c_mpi(
        "size",
        "#include <mpi.h>\n#include <stdio.h>\n"
        "int main() { int n; MPI_Init(0, 0); MPI_Comm_size(MPI_COMM_WORLD, &n); "
        'printf("%d\\n", n); return MPI_Finalize(); }',
    )
    code = (
        "from mpi4py import MPI; import os, subprocess; "
        "subprocess.run('./size && mpiexec.mpich -n 2 ./size', shell=True, check=True, env=dict(os.environ))"
    )
    assert (
        sorted(lab.start(*LOOPBACK_ONLY, *PYRTE, "-n", 3, "-c", code).succeed().stdout.split()) == ["1"] * 3 + ["2"] * 6
    )


def test_what_is_not_built_says_so():
    for call, name in (
        (MPI.COMM_SELF.Revoke, "Comm.Revoke"),
        (lambda: MPI._addressof(MPI.COMM_SELF), "C or Fortran MPI"),
    ):
        with pytest.raises(NotImplementedError, match=name):
            call()


def test_subclasses():
    class Counting(MPI.Intracomm):
        def __init__(self, comm=None):
            self.sent = 0

        def send(self, *arguments):
            self.sent += 1
            return super().send(*arguments)

    class Tagged(MPI.Request):
        label = "mine"

    comm = Counting(MPI.COMM_SELF.Dup())
    comm.send("x", 0)
    assert (Tagged(comm.irecv()).wait(), comm.sent, type(comm.Dup())) == ("x", 1, Counting)
