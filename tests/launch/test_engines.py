"""--engine: which mpi4py.MPI a program gets."""

import importlib.util
import os
import re
import sys

import pytest
from harness import require
from mpi_libraries import ALL, ONE_OF_EACH, library, on  # noqa: F401

# ruff: noqa: F811
MODULE = """
#include <Python.h>
#include <mpi.h>
%(header)s
static PyObject *size(PyObject *self, PyObject *comm) { int n; MPI_Comm_size(%(comm)s, &n); return PyLong_FromLong(n); }
static PyMethodDef methods[] = {{"size", size, METH_O}, {0}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "%(name)s", 0, -1, methods};
PyMODINIT_FUNC PyInit_%(name)s(void) { return %(start)s < 0 ? NULL : PyModule_Create(&module); }
"""
SOLVER = {"name": "solver", "header": "#include <mpi4py/mpi4py.h>", "comm": "*PyMPIComm_Get(comm)"}
RESTARTS = "so the job starts again on the MPI library"


@pytest.fixture
def environment(library):
    """`solver` uses mpi4py's C interface. `passenger` only counts on mpi4py to call MPI_Init."""
    require(spec := importlib.util.find_spec("mpi4py"), "needs mpi4py")
    headers = f"-I{os.path.dirname(spec.origin)}/include"
    library.build_shared("solver", MODULE % (SOLVER | {"start": "import_mpi4py()"}), headers)
    library.build_shared(
        "passenger", MODULE % {"name": "passenger", "header": "", "comm": "MPI_COMM_WORLD", "start": 0}
    )
    return library.for_mpi4py()


@pytest.fixture
def run(lab, library, environment):
    return lambda *words, input="": library.start(lab, "-n", 2, *words, env=environment).result(30, input)


def stopped(result):
    return result.returncode == 1 and "--engine library" in result.stderr and "went on" not in result.stdout


@on(ALL)
def test_pyrtes_own_calls_on_the_library(lab, run):
    code = """
        import os, pyrte
        from mpi4py import MPI
        comm = MPI.COMM_WORLD
        assert MPI.get_vendor()[0] != "pyrte" and comm.size == 2
        backwards = comm.Split(0, -comm.rank)
        assert pyrte.peer(0, backwards).pid == pyrte.peer(1).pid == comm.bcast(os.getpid(), 1)
        node = pyrte.split(backwards, pyrte.Locality.NODE)
        assert isinstance(node, MPI.Intracomm) and (node.size, node.rank) == (2, backwards.rank)
        pyrte.modex.put("key", comm.rank)
        print(pyrte.modex.get(1 - comm.rank, "key"))
        if comm.rank:
            MPI.Finalize()  # the other rank does this only after its interpreter is gone
    """
    result = run("--engine", "library", lab.script(code))
    assert (result.returncode, sorted(result.stdout.split()), result.stderr) == (0, ["0", "1"], "")


@on(ONE_OF_EACH)
def test_reports_and_stacks_on_the_library(lab, run):
    script = lab.script(
        "import sys, time\nfrom mpi4py import MPI\nif MPI.COMM_WORLD.rank: exec(sys.argv[1])\nMPI.COMM_WORLD.recv()"
    )
    result = run("--engine", "library", script, "1 / 0")
    assert result.returncode == 1 and re.search(r"rank 1 on \S+ raised ZeroDivisionError", result.stderr)
    result = run("--engine", "library", script, "sys.exit(3)")
    assert result.returncode == 3 and re.search(r"rank 1 on \S+ exited with status 3", result.stderr)
    result = run("--engine", "library", "--timeout", 3, script, "time.sleep(60)")
    assert result.returncode == 124 and re.search(r"rank 0:\n.*line 4", result.stderr)


def test_a_library_that_cannot_be_loaded_is_no_import_error(lab):
    code = "try:\n    from mpi4py import MPI\nexcept Exception:\n    print('went on')"
    result = lab.pyrte("-n", 2, "--engine", "library", "-c", code, env={"MPI4PY_LIBMPI": "/nonexistent"}).result(30)
    assert stopped(result) and "cannot load" in result.stderr


WORK = "\nprint(MPI.COMM_WORLD.rank, solver.size(MPI.COMM_WORLD), repr(__import__('sys').stdin.read()))"
GUARDED = (
    '"""A docstring."""\ntry:\n    import nonesuch\nexcept ImportError:\n    nonesuch = None\nfrom mpi4py import MPI\n'
    "try:\n    import solver\nexcept ImportError:\n    print('serial')"
)


def assert_restarted(result):
    assert result.returncode == 0, result.stderr
    assert sorted(result.stdout.splitlines()) == ["0 2 'typed'", "1 2 ''"]
    assert result.stderr.count(RESTARTS) == result.stderr.count("\n") == 1


@on(ONE_OF_EACH)
@pytest.mark.parametrize(
    "opening",
    [
        "import solver\nfrom mpi4py import MPI",
        "from mpi4py import MPI; import solver",
        GUARDED,
        "from mpi4py import MPI\nimport passenger as solver",
        "import passenger as solver\nfrom mpi4py import MPI",
    ],
    ids=["first", "second", "guarded", "passenger", "passenger-first"],
)
def test_the_job_starts_again_for_an_extension(lab, run, opening):
    assert_restarted(run(lab.script(opening + WORK), input="typed"))


@pytest.mark.parametrize(
    "words", [["-c", GUARDED + WORK], ["-m", "app1"], [sys.executable, "-u", "app1.py"], ["-m", "mpi4py", "app1.py"]]
)
def test_however_the_program_was_started(lab, run, words):
    lab.script(GUARDED + WORK)
    assert_restarted(run(*words, input="typed"))


NEEDS = ["MPI._sizeof(MPI.Comm)", "MPI._addressof(MPI.COMM_WORLD)", "ctypes.CDLL(MPI.__file__).MPI_Comm_size"]


@pytest.mark.parametrize("need", NEEDS)
def test_the_job_starts_again_for_a_module_that_takes_handles(lab, run, need):
    (lab.folder / "wrapper.py").write_text(f"from mpi4py import MPI\nimport ctypes\n{need}\nfrom solver import size")
    assert_restarted(run(lab.script("import wrapper as solver\nfrom mpi4py import MPI" + WORK), input="typed"))


@pytest.mark.parametrize(
    "need", [*NEEDS, "import solver", "ctypes.CDLL('libmpi.so.12'); MPI.COMM_WORLD.py2f()",
             "MPI.COMM_WORLD.handle; ctypes.CDLL('libmpi.so.12')"]
)  # fmt: skip
def test_a_late_need_stops_the_job(lab, run, need):
    code = f"import ctypes\nfrom mpi4py import MPI\nprint('once')\ntry:\n    {need}\nexcept BaseException:\n    pass\n"
    result = run("--tag-output", lab.script(code + "print('went on')"))
    assert stopped(result) and len(set(result.stdout.splitlines())) == len(result.stdout.splitlines())


@pytest.mark.parametrize(
    ("early", "reason"),
    [("MPI.COMM_WORLD.allgather(1)", "exchanged messages"), ("sys.stdin.readline()", "read its input")],
)
def test_imports_that_cannot_be_repeated(lab, run, early, reason):
    (lab.folder / "early.py").write_text(f"import sys\nfrom mpi4py import MPI\n{early}")
    result = run(lab.script("import early, solver\nprint('went on')"), input="typed\n")
    assert stopped(result) and reason in result.stderr


def test_ranks_never_stay_on_different_engines(lab, run):
    (lab.folder / "waits.py").write_text("from mpi4py import MPI\nimport pyrte\npyrte.modex.get(2, 'past')")
    other = "from mpi4py import MPI; import pyrte; pyrte.modex.put('past', 1); MPI.COMM_WORLD.recv()"
    assert stopped(run("-c", "import waits, solver", ":", "-n", 1, "-c", other))


def test_engine_pyrte_is_never_left(run):
    result = run("--engine", "pyrte", "-c", "import solver; print('went on')")
    assert stopped(result) and "solver uses mpi4py's C interface" in result.stderr
    assert "NotImplementedError" in run("--engine", "pyrte", "-c", "from mpi4py import MPI; MPI._sizeof(1)").stderr


def test_a_python_in_an_mpi_program_gets_that_programs_library(run, library):
    source = "#include <mpi.h>\n__attribute__((constructor)) static void start(void) { MPI_Init(0, 0); }"
    wrapper = f'LD_PRELOAD=$LD_PRELOAD:{library.build_shared("host", source)} exec "$@"'
    code = "from mpi4py import MPI; print(MPI.get_vendor()[0], MPI.COMM_WORLD.allreduce(1)); MPI.Finalize()"
    assert run("sh", "-c", wrapper, "sh", sys.executable, "-c", code).stdout == "MPICH 2\n" * 2


def test_a_program_that_needs_no_handles_keeps_pyrtes_engine(run):
    result = run("-c", "from mpi4py import MPI; print(MPI.get_vendor()[0], MPI.Comm.f2py(MPI.COMM_WORLD.py2f()).size)")
    assert (result.stdout, result.stderr) == ("pyrte 2\n" * 2, "")


@on(["mpich", "openmpi"])
def test_starting_again_on_several_nodes(lab, cluster, library, environment):
    job = cluster.srun(lab, "-N2", lab.script(GUARDED + WORK), env=environment | library.between_nodes)
    assert_restarted(job.result(60, "typed"))
