"""Starting jobs on this machine: the app's world, its arguments, its streams and its exit."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
from harness import PYRTE, ROOT, eventually, require

import pyrte
from pyrte import MPI

HEAT = ROOT / "examples" / "heat.py"
SERIAL_HEAT = """
import numpy as np
plate = np.zeros((42, 42)); plate[0] = 100.0
for _ in range(60):
    new = 0.25 * (plate[:-2, 1:-1] + plate[2:, 1:-1] + plate[1:-1, :-2] + plate[1:-1, 2:])
    residual = np.abs(new - plate[1:-1, 1:-1]).max()
    plate[1:-1, 1:-1] = new
print(f"residual {float(residual)!r}, mean temperature {float(plate[1:-1, 1:-1].copy().mean())!r}")
"""


def serial_heat():
    """What `heat.py 40 60` must print, computed without MPI."""
    return subprocess.run([sys.executable, "-c", SERIAL_HEAT], capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize("ranks", [1, 2, 7])
def test_heat_gives_the_serial_answer(lab, ranks):
    assert lab.run(ranks, HEAT, 40, 60) == serial_heat()


def test_the_other_examples(lab):
    assert "peaks at 125000" in lab.run(3, ROOT / "examples/conjugate_gradient.py")
    assert lab.run(3, ROOT / "examples/task_farm.py") == lab.run(1, ROOT / "examples/task_farm.py") != ""


SELF_PORTRAIT = """
import atexit, json, sys
atexit.register(print, "atexit ran")
print(json.dumps([__name__, sys.argv, sys.path, sorted(globals()), globals().get("__file__"), sys.stdout.name]))
"""


@pytest.mark.parametrize("how", [["sub/app.py"], ["-m", "sub.app"], ["-c", SELF_PORTRAIT], ["./sub"]])
def test_the_app_runs_as_under_python(lab, how):
    (lab.folder / "sub").mkdir()
    for name in ("app.py", "__main__.py"):
        (lab.folder / "sub" / name).write_text(SELF_PORTRAIT)
    arguments = ["-n", "two words", "--help"]
    ours, pythons = lab.run(1, *how, *arguments), lab.start(sys.executable, *how, *arguments).succeed().stdout
    assert ours.replace("/./", "/") == pythons.replace("/./", "/")


def test_an_app_may_be_a_module_or_any_command(lab):
    (lab.folder / "app.py").write_text("from mpi4py import MPI; print(MPI.COMM_WORLD.allreduce(1))")
    for words in (
        ["app"],
        [sys.executable, "app.py"],
        [sys.executable, "-u", "app.py"],
        ["sh", "-c", f"{sys.executable} app.py"],
    ):
        assert lab.run(3, *words) == "3\n" * 3
    assert lab.run(2, "echo", "$HOME; `id`") == "$HOME; `id`\n" * 2


def test_without_a_launcher_the_world_is_one(lab):
    code = (
        "from pyrte import MPI; import pyrte, sys; "
        "print(MPI.COMM_WORLD.size, pyrte.peer(0).pid > 0, 'mpi4py' in sys.modules)"
    )
    assert lab.start(sys.executable, "-c", code).succeed().stdout == "1 True False\n"
    assert not (lab.folder / "home").exists()


def test_several_programs_and_their_environments(lab):
    code = (
        "import os; from mpi4py import MPI; c = MPI.COMM_WORLD; "
        "print(c.rank, c.Get_attr(MPI.APPNUM), os.environ['A'], os.getenv('B'))"
    )
    output = lab.run(1, "-x", "A=a b", "-c", code, ":", "-np", 2, "-x", "B=b", "-c", code)
    assert sorted(output.splitlines()) == ["0 0 a b None", "1 1 a b b", "2 1 a b b"]


def test_variables_that_only_a_new_interpreter_heeds(lab):
    code = "from mpi4py import MPI; print(hash('x'), MPI.COMM_WORLD.size)"
    expected = lab.start(sys.executable, "-c", "print(hash('x'), 2)", env={"PYTHONHASHSEED": "5"}).succeed().stdout
    assert lab.run(2, "-x", "PYTHONHASHSEED=5", "-c", code) == expected * 2


def test_default_binding_shares_the_cpus_out(lab):
    def program(comm):
        assert set(pyrte.peer(comm.rank).cpuset) == os.sched_getaffinity(0)
        assert [pyrte.peer(rank).pid for rank in range(comm.size)] == comm.allgather(os.getpid())
        print(json.dumps(sorted(os.sched_getaffinity(0))))

    cpus = sorted(os.sched_getaffinity(0))[:2]

    def masks(*words):
        output = lab.start("taskset", "-c", ",".join(map(str, cpus)), *PYRTE, *words, program).succeed().stdout
        return sorted(map(json.loads, output.splitlines()))

    assert masks("-n", len(cpus)) == [[cpu] for cpu in cpus]
    assert masks("-n", 1) == [cpus]
    assert masks("-n", 3) == [cpus] * 3
    assert masks("-n", 2, "--bind-to", "none", "--oversubscribe", "--allow-run-as-root") == [cpus] * 2
    assert len(masks()) in (1, len(cpus))  # one per core, which may have both as its threads


@pytest.mark.parametrize("way", [("-c",), ("--preload", "numpy", "-c"), (sys.executable, "-c")])
def test_thread_pools_are_small_where_ranks_outnumber_cpus(lab, way):
    cpus = sorted(os.sched_getaffinity(0))[:2]
    require(len(cpus) == 2, "needs two CPUs")
    code = "import numpy, threadpoolctl; print(threadpoolctl.threadpool_info()[0]['num_threads'])"

    def threads(*words, **variables):
        env = {"OPENBLAS_NUM_THREADS": None, "OMP_NUM_THREADS": None} | variables
        job = lab.start("taskset", "-c", f"{cpus[0]},{cpus[1]}", *PYRTE, "-n", *words, *way, code, env=env)
        return set(job.succeed().stdout.split())

    assert threads(3) == {"1"}
    assert threads(1) == threads(3, OPENBLAS_NUM_THREADS="2") == threads(3, "-x", "OMP_NUM_THREADS=2") == {"2"}


def test_lines_stay_whole(lab):
    def program(comm):
        for number in range(30):
            for piece in (f"{comm.rank}:", "x" * number * 3000, f":{comm.rank}\n"):
                print(piece, end="", flush=True, file=sys.stderr if number % 2 else sys.stdout)
                time.sleep(0.15 * (number == 4))

    lines = lab.pyrte("-n", 4, program, stderr=subprocess.STDOUT).succeed().stdout.splitlines()
    assert sorted(lines) == sorted(f"{rank}:{'x' * number * 3000}:{rank}" for rank in range(4) for number in range(30))


def test_tags_and_output_files(lab):
    code = "import sys; print('out\\nmore', end=''); print('err', file=sys.stderr)"
    result = lab.pyrte("-n", 2, "--tag-output", "-c", code).succeed()
    assert sorted(result.stdout.splitlines()) == ["[0] more", "[0] out", "[1] more", "[1] out"]
    assert lab.run(2, "--output-dir", "a b/logs", "-c", code) == ""
    assert [(lab.folder / "a b/logs" / name).read_text() for name in ("rank-0.out", "rank-1.err")] == [
        "out\nmore",
        "err\n",
    ]


def test_stdin_goes_to_rank_zero(lab):
    code = "import sys; from mpi4py import MPI; print(MPI.COMM_WORLD.rank, len(sys.stdin.read()))"
    assert sorted(lab.pyrte("-n", 2, "-c", code).succeed(input="x" * 500_000).stdout.splitlines()) == [
        "0 500000",
        "1 0",
    ]


def test_head_ends_the_job(lab):
    job = lab.pyrte("-n", 2, "-c", "while True: print('again')")
    assert job.line() == "again"
    job.stdout.close()
    assert job.wait(20) == 141


def test_a_flood_of_output_is_held_back(lab):
    code = "import os\nfor i in range(3000): print('x' * 100_000); open('progress', 'w').write(str(i))"
    job = lab.pyrte("-n", 1, "-c", code)
    eventually((lab.folder / "progress").exists)
    time.sleep(1)
    assert int((lab.folder / "progress").read_text() or 0) < 100
    assert sum(map(len, iter(lambda: os.read(job.stdout.fileno(), 1 << 20), b""))) == 3000 * 100_001
    assert job.wait(20) == 0


def test_the_first_status_that_is_not_zero(lab):
    def program(comm):
        if comm.rank == 1:
            sys.exit(3)
        with pytest.raises(MPI.Exception):
            comm.recv(source=1)
        print("went on")
        sys.exit(5 * comm.rank)

    result = lab.pyrte("-n", 3, program).result()
    assert (result.returncode, result.stdout) == (3, "went on\n" * 2)
    assert "rank 1" in result.stderr


def test_atexit_handlers_may_communicate_and_finalize_may_come_early(lab):
    code = "import atexit; from mpi4py import MPI; atexit.register(lambda: print(MPI.COMM_WORLD.allreduce(1)))"
    assert lab.run(2, "-c", code) == "2\n2\n"
    assert lab.run(2, "-c", "from mpi4py import MPI; MPI.Finalize(); print(MPI.Is_finalized())") == "True\nTrue\n"


def world_size(_):
    return MPI.COMM_WORLD.size


def test_children_claim_no_rank(lab):
    def program(comm):
        import multiprocessing

        if (child := os.fork()) == 0:
            with pytest.raises(MPI.Exception, match="forked"):
                comm.Barrier()
            sys.exit(7)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
        for method, size in (("fork", 2), ("spawn", 1), ("forkserver", 1)):
            with multiprocessing.get_context(method).Pool(1) as pool:
                assert pool.map(world_size, [0]) == [size]
        code = "from mpi4py import MPI; print(MPI.COMM_WORLD.size, MPI.get_vendor()[0])"
        assert subprocess.check_output([sys.executable, "-c", code]) == b"1 pyrte\n"
        subprocess.Popen(["sleep", "600"])  # must not outlive the job
        assert comm.allreduce(1) == 2

    lab.run(2, "--transports", "tcp", program)


def test_preload(lab):
    code = (
        "import sys; assert 'numpy' in sys.modules; import numpy, random; print(numpy.random.rand(), random.random())"
    )
    assert len(set(lab.run(3, "--preload", "numpy,numpy.random", "-c", code).split())) == 6
    for module, complaint in (("nonesuch", "No module named"), ("pyrte.MPI", "leave it out")):
        assert complaint in lab.pyrte("-n", 2, "--preload", module, "-c", "").result().stderr


def test_a_preloaded_modules_generators_differ_unless_they_have_a_seed(lab):
    (lab.folder / "dice.py").write_text(
        "import random, numpy as np\nrandom.seed(1)\nnp.random.seed(2)\n"
        "free = [random.Random(), np.random.default_rng(), np.random.RandomState()]\n"
        "free += np.random.default_rng().spawn(1)\n"
        "seeded = [random, np.random, random.Random(3), np.random.default_rng(4), np.random.RandomState(5)]\n"
    )
    code = "import dice, sys; print(*(one.random() for one in getattr(dice, sys.argv[1])))"
    assert len(set(lab.run(3, "--preload", "dice", "-c", code, "free").split())) == 12
    assert lab.run(3, "--preload", "dice", "-c", code, "seeded") == lab.run(3, "-c", code, "seeded")


def test_signals_reach_the_ranks(lab):
    def program(comm):
        signal.signal(signal.SIGUSR1, lambda *_: os.write(1, b"usr1\n"))
        signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.3 * comm.rank), os.write(1, b"saved\n"), sys.exit(0)))
        comm.Barrier()
        print("ready")
        comm.Ssend(b"", 1 - comm.rank) if comm.rank else time.sleep(60)

    job = lab.pyrte("-n", 2, program)
    assert [job.line(), job.line()] == ["ready"] * 2
    job.send_signal(signal.SIGUSR1)
    assert [job.line(), job.line()] == ["usr1"] * 2
    job.terminate()
    assert job.succeed().stdout == "saved\n" * 2


def test_a_one_node_job_opens_no_port_and_imports_no_zmq(lab):
    job = lab.pyrte(
        "-n", 2, "-c", "from mpi4py import MPI; MPI.COMM_WORLD.Barrier(); print(); import time; time.sleep(60)"
    )
    job.line()
    with open("/proc/net/tcp") as four, open("/proc/net/tcp6") as six:
        tcp = {f"socket:[{line.split()[9]}]" for line in [*four, *six]}
    for pid in lab.processes():
        assert not tcp & {os.readlink(entry) for entry in os.scandir(f"/proc/{pid}/fd")}
        with open(f"/proc/{pid}/maps") as maps:
            assert "zmq" not in maps.read()


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("-n 0 -c pass", 'expected a number of ranks from 1 to 4,000,000, found "0"'),
        ("-n four -c pass", 'found "four"'),
        ("-n 2", "no app was given"),
        ("-n 2 missing.py", 'cannot find "missing.py"'),
        ("--tag-outptu -c pass", "did you mean --tag-output?"),
        ("--transports smm -c pass", 'found "smm"'),
        ("--timeout", "needs a value"),
        ("--map-by nodes -c pass", 'found "nodes"'),
        ("-n 9999 --bind-to core -c pass", "cannot bind 9999 ranks"),
        ("-x =value -c pass", "expected NAME or NAME=value"),
        ("--hostfile nowhere -c pass", "cannot read nowhere"),
    ],
)
def test_mistakes_on_the_command_line(lab, words, complaint):
    result = lab.pyrte(*words.split()).result()
    assert result.returncode and complaint in result.stderr and "Traceback" not in result.stderr


def test_options_from_the_environment(lab):
    assert lab.pyrte("-c", "print()", env={"PYRTE_N": "1", "PYRTE_TAG_OUTPUT": "yes"}).succeed().stdout == "[0] \n"
    assert "PYRTE_GRACE: expected" in lab.pyrte("-c", "", env={"PYRTE_GRACE": "soon"}).result().stderr


def test_actions_without_an_app(lab):
    assert lab.pyrte("--version").succeed().stdout == f"pyrte {pyrte.__version__}\n"
    assert "Seeing:" in lab.pyrte("--help").succeed().stdout
    assert os.access(lab.pyrte("--info").succeed().stdout.split()[-1], os.X_OK)


def test_an_unbuilt_checkout_says_how_to_build_it(lab):
    shutil.copytree(
        ROOT / "pyrte", lab.folder / "pyrte", ignore=lambda _, names: [n for n in names if n.endswith(".so")]
    )
    assert "pip install -e ." in lab.start(sys.executable, "-S", "-m", "pyrte", "--version").result().stderr
