"""However a rank's program is started, the ranks form one world, or the job stops and says why."""

import os
import shutil
import subprocess
import sys

import pytest
from harness import LOOPBACK_ONLY, PYRTE, mpich_for_mpi4py, require, require_programs

PYTHON = sys.executable
APP = "from mpi4py import MPI\nprint('world of', MPI.COMM_WORLD.allreduce(1))\n"
FILES = {
    "app.py": APP,
    "again.py": "import os, sys\nif 'AGAIN' not in os.environ:\n"
    f"    os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | {{'AGAIN': '1'}})\n{APP}",
    "parent.py": "import subprocess, sys\nsubprocess.check_call([sys.executable, 'app.py'])\n",
    "forks.py": "import multiprocessing\nchild = multiprocessing.get_context('fork').Process(target=__import__, "
    "args=['app'])\nchild.start()\nchild.join()\n",
    "wrap.sh": 'export PYTHONPATH=$PWD\n"$@"\n',
    "probes.py": f"import subprocess, sys\nsubprocess.check_call([sys.executable, 'app.py'])\n{APP}",
    "late.py": "import subprocess, sys\nsubprocess.check_call([sys.executable, 'app.py'])\n"
    "try:\n    import app\nexcept Exception:\n    print('serial')\n",
    "never.py": "import subprocess, sys\nsubprocess.check_call([sys.executable, 'app.py'])\n"
    "def unused():\n    from mpi4py import MPI\n",
    "execs.py": "import os, sys\nfrom mpi4py import MPI\nos.execv(sys.executable, [sys.executable, 'app.py'])\n",
    "saves.py": "import os, subprocess, sys\nsaved = dict(os.environ)\nimport app\n"
    "subprocess.check_call([sys.executable, 'app.py'], env=saved)\n",
}
STARTS = [[], [PYTHON, "-u"]]


@pytest.fixture
def job(lab):
    for name, text in FILES.items():
        (lab.folder / name).write_text(text)
    return lambda *words, before=(), **options: lab.start(*before, *PYRTE, "-n", 2, *words, **options).result(30)


def worlds(result):
    assert result.returncode == 0, result.stderr
    return sorted(int(line.removeprefix("world of ")) for line in result.stdout.splitlines())


def stops(result, reason):
    return result.returncode and reason in result.stderr and "serial" not in result.stdout


@pytest.mark.parametrize("start", STARTS)
@pytest.mark.parametrize("script", ["again.py", "parent.py", "forks.py"])
def test_the_first_process_to_import_mpi_is_the_rank(job, start, script):
    assert worlds(job(*start, script)) == [2, 2]


@pytest.mark.parametrize("flags", [[], ["-I"], ["-E"], ["-uEW", "ignore"]])
@pytest.mark.parametrize("wrapper", [[], ["sh", "wrap.sh"]])
def test_pythonpath_may_be_replaced_or_ignored(job, wrapper, flags):
    assert worlds(job(*wrapper, PYTHON, *flags, "app.py")) == [2, 2]


@pytest.mark.parametrize("start", STARTS)
@pytest.mark.parametrize("script", ["probes.py", "saves.py"])
def test_the_children_of_an_mpi_program_are_worlds_of_one(job, start, script):
    assert worlds(job(*start, script)) == [1, 1, 2, 2]


@pytest.mark.parametrize("start", STARTS)
@pytest.mark.parametrize(
    ("script", "reason"),
    [("late.py", "imported MPI in two processes"), ("never.py", "never imported MPI"), ("execs.py", "called exec")],
)
def test_a_rank_that_is_lost_stops_the_job(job, start, script, reason):
    assert stops(job(*start, script), reason)


def test_a_second_program_in_one_rank_stops_the_job(job):
    assert stops(job("sh", "-c", '"$0" app.py; "$0" app.py; true', PYTHON), "Start one MPI program per job")


def test_a_python_that_loads_no_site_packages_is_refused(job):
    assert stops(job(PYTHON, "-S", "app.py"), "under -S")


def test_a_wrapper_that_leaves_the_network_namespace(job):
    require_programs("unshare")
    assert stops(job("unshare", "--net", "--map-root-user", PYTHON, "app.py"), "cannot reach its daemon")


@pytest.fixture
def other_python(lab):
    """One that cannot load pyrte's extensions, and that has a real mpi4py or something as eager to run alone."""
    for minor in range(10, 16):
        path = shutil.which(f"python3.{minor}") if minor != sys.version_info.minor else None
        if path and subprocess.run([path, "-c", "import pyrte"], cwd=lab.folder, capture_output=True).returncode == 1:
            return path
    return require(False, "needs a second version of Python")


def test_another_python_is_refused_when_it_imports_mpi(lab, job, other_python):
    (lab.folder / "mpi4py").mkdir()
    (lab.folder / "mpi4py/__init__.py").touch()
    (lab.folder / "guarded.py").write_text("try:\n    import mpi4py.MPI\nexcept ImportError:\n    print('serial')\n")
    assert stops(job(other_python, "guarded.py"), "pyrte was not built for this Python")
    assert stops(job(other_python, "-I", "guarded.py"), "does not load pyrte")
    assert job(other_python, "-c", "print('no MPI')").stdout == "no MPI\n" * 2


def test_the_real_mpi4py_stops_where_pyrte_is_not_active(lab, job):
    site = os.path.dirname(os.path.dirname(pytest.__file__))
    bare = ["sh", "-c", f'PYTHONPATH={site} exec "$0" -S app.py', PYTHON]
    assert stops(job(*bare, env=mpich_for_mpi4py(lab), before=LOOPBACK_ONLY), "pyrte is not active")


@pytest.mark.parametrize("words", [[*PYRTE, "app.py"], [*PYRTE, "-n", 2, "app.py"], [PYTHON, "-c", "import pyrte.MPI"]])
def test_under_another_launcher(lab, job, words):
    require_programs("mpiexec.mpich", "unshare")
    result = lab.start(*LOOPBACK_ONLY, "mpiexec.mpich", "-n", 2, *words).result(30)
    assert stops(result, "in place of mpiexec") and "world of" not in result.stdout


def test_under_open_mpis_launcher_as_its_environment_shows_it(job):
    assert stops(job("app.py", env={"PMIX_RANK": "0", "OMPI_COMM_WORLD_SIZE": "4"}), "one of 4 processes")


def test_an_outer_launchers_variables_do_not_reach_the_ranks(job):
    outer = {"PMI_FD": "7", "PMI_SIZE": "1", "PMIX_MCA_gds": "hash"}
    result = job("sh", "-c", 'echo "$PMI_FD $PMIX_MCA_gds"', env=outer)
    assert result.returncode == 0 and result.stdout.split()[1::2] == ["hash"] * 2 and "7" not in result.stdout.split()


def test_a_launcher_may_be_a_ranks_child_but_not_a_rank(job):
    assert stops(job(PYTHON, "-u", "-m", "pyrte", "app.py"), "ranks of another pyrte job")
    code = f"from mpi4py import MPI; import subprocess; subprocess.check_call({[*PYRTE, '-n', '3', 'app.py']})"
    assert worlds(job("-c", code)) == [3] * 6


def test_a_lazy_import_of_mpi_joins_the_world(lab):
    program = lab.script("lazy from mpi4py import MPI\nprint(MPI.COMM_WORLD.allreduce(1))")
    assert lab.run(3, program) == lab.run(3, sys.executable, "-X", "lazy_imports=all", program) == "3\n" * 3
