"""Never a hang, and nothing left behind."""

import contextlib
import ctypes
import json
import os
import re
import shlex
import signal
import sys
import threading
import time
from functools import partial

import pytest
import soak
from harness import ALL_TRANSPORTS, PYRTE, eventually, on_ranks, require_programs, require_root

import pyrte
from pyrte import MPI


def hold_the_gil(seconds):
    while seconds:  # a signal cuts a sleep short
        seconds = ctypes.PyDLL(None).sleep(seconds)


def misbehave(comm, how):
    print(f"rank {comm.rank} was here")
    comm.Barrier()
    if comm.rank == 1:
        exec(how)
    hold_the_gil(600) if comm.rank == 2 else comm.recv(source=1)


FAULTS = [
    ("1 / 0", 1, "ZeroDivisionError: division by zero"),
    ("ctypes.string_at(0)", 139, "killed by SIGSEGV"),
    ("import os; os.kill(os.getpid(), 9)", 137, "killed by SIGKILL"),
    ("import os; os._exit(4)", 4, "exited with status 4"),
    ("comm.Abort(42)", 42, "called Abort(42)"),
    ("comm.Set_errhandler(MPI.ERRORS_ARE_FATAL); comm.send(0, 99)", 6, "cannot send to rank 99"),
]


@pytest.mark.parametrize(("how", "status", "cause"), FAULTS)
def test_one_failing_rank_ends_the_job(lab, how, status, cause):
    result = lab.pyrte("-n", 3, lab.script(misbehave, how)).result(20)
    assert result.returncode == status
    assert result.stderr.startswith(f"pyrte: rank 1 on {os.uname().nodename} ") and cause in result.stderr
    assert result.stderr.count("pyrte:") == 1
    assert sorted(result.stdout.splitlines()) == [f"rank {rank} was here" for rank in range(3)]


def test_a_hundred_tracebacks_are_shown_once_and_without_pyrtes_frames(lab):
    script = lab.script("from mpi4py import MPI\nMPI.COMM_WORLD.Barrier()\nMPI.COMM_WORLD.Split(-7)")
    report = lab.pyrte("-n", 100, script).result().stderr
    assert report.count("Traceback") == report.count("  File ") == 1
    assert f'File "{script}", line 3' in report


@on_ranks(3, transports=ALL_TRANSPORTS)
def test_waiting_on_a_finished_rank(comm):
    if comm.rank == 1:
        comm.send("last words", 0)
    elif comm.rank == 0:
        hold_the_gil(1)
        assert comm.recv(source=1) == "last words"
        for wait in (
            lambda: comm.recv(source=1),
            lambda: comm.recv(source=2),
            comm.probe,
            comm.Barrier,
            lambda: comm.Send(bytes(10**6), 1),
            lambda: MPI.Request.waitany([comm.irecv(source=2)]),
        ):
            with pytest.raises(MPI.Exception, match="finished"):
                wait()
        assert not comm.irecv(source=1).Test()
        for _ in range(2000):
            comm.Send(bytes(60_000), 2)  # dropped


@on_ranks(3)
def test_any_source_waits_while_a_sender_remains(comm):
    if comm.rank == 2:
        time.sleep(1)
        comm.send("late", 0)
    elif comm.rank == 0:
        assert comm.recv() == "late"


@on_ranks(2, transports=ALL_TRANSPORTS)
def test_a_rank_that_leaves_by_os_exit(comm):
    if comm.rank:
        comm.send("bye", 0)
        os._exit(0)
    assert comm.recv() == "bye"
    for wait in (lambda: comm.recv(source=1), lambda: comm.Ssend(b"", 1)):
        with pytest.raises(MPI.Exception):
            wait()


@pytest.mark.parametrize("transport", ALL_TRANSPORTS)
def test_a_deadlock_is_shown_with_file_and_line(lab, transport):
    script = lab.script("""\
        from mpi4py import MPI
        comm = MPI.COMM_WORLD
        comm.Barrier()
        if comm.rank == 0: comm.recv(source=1, tag=7)
        if comm.rank == 1: comm.Ssend(b"", 2)
        if comm.rank == 2: comm.Probe(0)
    """)
    result = lab.pyrte("-n", 4, "--transports", transport, script).result(15)
    assert result.returncode == 1
    assert result.stderr.splitlines()[1:] == [
        f"  rank 0: receiving from rank 1 with tag 7, at {script}:4",
        f"  rank 1: sending to rank 2 with tag 0, at {script}:5",
        f"  rank 2: receiving from rank 0 with any tag, at {script}:6",
        "  rank 3: finished",
    ]


def test_a_world_of_one_notices_its_own_deadlock(lab):
    result = lab.start(sys.executable, "-c", "from pyrte import MPI; MPI.COMM_WORLD.recv()").result(15)
    assert result.returncode == 1 and "deadlock: the job's only rank is receiving from any rank" in result.stderr


def test_no_false_alarm_while_something_could_wake_a_rank(lab):
    def program(comm, how):
        if comm.rank == 1:
            comm.send(comm.recv(), 0)
            return
        if how == "thread":
            threading.Timer(5, comm.send, (None, 1)).start()
        elif how == "timer":
            signal.signal(signal.SIGALRM, lambda *_: comm.send(None, 1))
            signal.alarm(5)
        elif how == "lookup":
            with pytest.raises(pyrte.TimedOut):
                pyrte.lookup("nobody", 5)
            comm.send(None, 1)
        elif how == "accept":
            pyrte.publish("port", port := MPI.Open_port())
            comm.send(MPI.COMM_SELF.Accept(port).recv(), 1)
        else:
            hold_the_gil(5)
            comm.send(None, 1)
        comm.recv()

    def visitor(comm):
        time.sleep(5)
        inter = comm.Connect(pyrte.lookup("port", 30))
        time.sleep(4)
        inter.send(None, 0)

    jobs = [
        lab.pyrte("-n", 2, lab.script(program, how)) for how in ("thread", "timer", "lookup", "accept", "computing")
    ]
    for job in (lab.pyrte("-n", 1, visitor), *jobs):
        assert job.succeed().stderr == ""


def stuck(comm):
    comm.Barrier()
    print("ready")
    hold_the_gil(600) if comm.rank == 0 else comm.recv(source=0)


def test_timeout_shows_equal_stacks_once(lab):
    result = lab.pyrte("-n", 4, "--timeout", 2, stuck).result(20)
    assert result.returncode == 124
    assert "rank 0:\n" in result.stderr and "ranks 1-3:\n" in result.stderr
    assert result.stderr.count("in stuck") == 2 and result.stderr.count("in hold_the_gil") == 1
    assert "/pyrte/" not in result.stderr
    assert "  ranks 1-3: receiving from rank 0 with any tag, at " in result.stderr


def stacks_of(start, name, *expected):
    """A rank that has said it is ready may not have reached its call yet."""

    def shown():
        text = start(*PYRTE, "--stacks", name).succeed().stdout
        return all(part in text for part in expected) and text

    return eventually(shown, 60)


def test_stacks_say_what_each_rank_waits_for(lab):
    def program(comm):
        print("ready")
        if comm.rank == 0:
            while True:  # none of these waits is long
                time.sleep(0.3)
                comm.send(None, 4)
        elif comm.rank == 3:
            threading.Thread(target=lambda: comm.ssend(None, 0, 8)).start()
            comm.Barrier()
        while True:
            comm.recv(source=0, tag=MPI.ANY_TAG if comm.rank == 4 else comm.rank)

    script = lab.script(program).rename(lab.folder / "größe.py")
    job = lab.pyrte("-n", 5, script)
    assert [job.line() for _ in range(5)] == ["ready"] * 5
    (row,) = eventually(lambda: lab.pyrte("--ps").succeed().stdout.splitlines()[1:])
    waits = [f"  rank {rank}: receiving from rank 0 with tag {rank}, at {script}:" for rank in (1, 2)]
    waits += ["  rank 4: receiving from rank 0 with any tag", "to rank 0 with tag 8", "arrier"]
    stacks = stacks_of(lab.start, row.split()[0], "ranks 1-2,4:\n", *waits)
    assert "  rank 0: " not in stacks


@pytest.mark.parametrize("how", ["srun -n2", "sbatch --wait -Q -n2 --array=7 -o /dev/null"])
def test_ps_and_stacks_of_a_one_node_job_from_the_login_node(lab, cluster, how):
    def start(*words):
        return cluster.start(lab, *words)

    def rows():
        return start(*PYRTE, "--ps").succeed().stdout.splitlines()[1:]

    command = [*PYRTE, str(lab.script(stuck))]
    job = start(*how.split(), "-N1", *(command if "srun" in how else ["--wrap", shlex.join(command)]))
    (row,) = eventually(rows, 60)
    slurm_id = cluster.shell("login", "squeue -h -t R -o %i").strip()
    assert row.split()[4] == slurm_id and "(" not in row
    stacks_of(start, slurm_id, "in hold_the_gil", "rank 1: receiving from rank 0 with any tag")
    (record,) = (lab.folder / "home/jobs").iterdir()
    content = record.read_text()
    assert json.loads(content)["contact"]["port"] == 0

    cluster.shell("login", f"scancel {slurm_id}")
    job.result()
    eventually(lambda: not cluster.shell("login", "squeue -h"), 60)
    record.touch(0o600)  # as SIGKILL leaves it
    record.write_text(content.replace('"cluster": "', '"cluster": "another'))
    assert "may have been killed" in rows()[0]
    record.write_text(content)
    assert rows() == [] and not record.exists()


@pytest.mark.parametrize("first", ["", "from mpi4py import MPI; "])
def test_pytest_shows_no_frames_of_pyrte(lab, first):
    (lab.folder / "test_it.py").write_text(
        "from mpi4py import MPI\n"
        "def test_engine(): MPI.COMM_WORLD.send(1, dest=99)\n"
        "def test_api(): MPI.File.Open(MPI.COMM_WORLD, 'missing')\n"
    )
    code = first + "import pytest; pytest.main(['--tb=short'])"
    start = partial(lab.pyrte, "-n", 1, "-c", env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
    assert re.findall(r"^(\S+):\d+: in", start(code).succeed().stdout, re.M) == ["test_it.py"] * 2
    assert ".pxi" in start(code.replace("--tb=short", "--full-trace")).succeed().stdout


def test_ps_and_stacks(lab):
    job = lab.pyrte("-n", 2, script := lab.script(stuck))
    assert [job.line(), job.line()] == ["ready"] * 2
    (row,) = eventually(lambda: lab.pyrte("--ps").succeed().stdout.splitlines()[1:])
    assert row.split()[1] == "2" and str(script) in row
    assert (
        "ranks 0-1" not in (stacks := lab.pyrte("--stacks", row.split()[0]).succeed().stdout) and "in stuck" in stacks
    )
    job.kill()
    eventually(lambda: not lab.processes())
    assert lab.pyrte("--ps").succeed().stdout.splitlines()[1:] == []
    assert os.listdir(lab.folder / "home/jobs") == []


def test_ctrl_c_runs_finally_and_a_second_kills(lab):
    def program(comm):
        try:
            print("ready")
            comm.recv(source=1 - comm.rank)
        finally:
            time.sleep(0.3 * comm.rank)
            print("saved")
            time.sleep(int(sys.argv[1]))

    for lingering in (0, 600):
        job = lab.pyrte("-n", 2, "--grace", 300, program, lingering)
        assert [job.line(), job.line()] == ["ready"] * 2
        job.send_signal(signal.SIGINT)
        assert [job.line(), job.line()] == ["saved"] * 2
        if lingering:
            job.send_signal(signal.SIGINT)
        assert job.result(20).returncode == 130


def test_the_grace_period_ends(lab):
    job = lab.pyrte(
        "-n", 1, "--grace", 0.3, "-c", "import signal, time; signal.signal(15, lambda *_: 0); print(); time.sleep(600)"
    )
    job.line()
    job.terminate()
    result = job.result(20)
    assert result.returncode == 143 and "0.3 s after SIGTERM" in result.stderr


def test_an_interrupted_receive_takes_no_later_message(lab):
    def program(comm):
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        with pytest.raises(KeyboardInterrupt):
            comm.recv()
        comm.Barrier()
        assert comm.sendrecv("kept", 1 - comm.rank) == "kept"

    lab.run(2, program)


@pytest.mark.parametrize("victims", ["launcher", "nursery", "all"])
def test_sigkill_leaves_nothing(lab, victims):
    (lab.folder / "tmp").mkdir()
    job = lab.pyrte("-n", 3, stuck, env={"TMPDIR": str(lab.folder / "tmp")})
    job.line()
    with open(f"/proc/{job.pid}/task/{job.pid}/children") as children:
        nursery = int(children.read())
    for pid in {"launcher": [job.pid], "nursery": [nursery], "all": sorted(lab.processes(), reverse=True)}[victims]:
        with contextlib.suppress(ProcessLookupError):  # the first deaths already end the others
            os.kill(pid, signal.SIGKILL)
    assert job.result(10).returncode
    eventually(lambda: not lab.processes(), 5)
    assert os.listdir(lab.folder / "tmp") == []


def test_dev_shm_is_never_written(lab):
    """So nothing can be left there, and its size does not matter. Other programs use the machine's own."""
    require_root()
    require_programs("unshare")
    code = (
        "from mpi4py import MPI; m = MPI.Alloc_mem(50_000_000); "
        "m[:] = MPI.COMM_WORLD.rank + 1; MPI.COMM_WORLD.Bcast(m); print(m[-1])"
    )
    unchanged = 'before=$(stat -c %y /dev/shm); "$@"; test "$before" = "$(stat -c %y /dev/shm)"'
    private = ["unshare", "-m", "sh", "-ec", f"mount -t tmpfs -o size=1m tmpfs /dev/shm; {unchanged}", "sh"]
    assert lab.start(*private, *PYRTE, "-n", 4, "-c", code).succeed().stdout == "1\n" * 4


def test_256_ranks_with_1024_descriptors_and_bounded_memory(lab):
    def program(comm):
        outgoing, incoming = bytes([comm.rank]) * 4096 * comm.size, bytearray(4096 * comm.size)
        for _ in range(6):
            comm.Alltoall(outgoing, incoming)
            assert incoming[::4096] == bytes(range(comm.size))
        comm.Barrier()
        if comm.rank == 0:
            segments = [entry for entry in os.scandir("/proc/self/fd") if "memfd:pyrte" in os.readlink(entry)]
            assert 0 < sum(entry.stat().st_blocks * 512 for entry in segments) < 256 << 20

    # Root's descriptors in flight count against no limit, but those of a user namespace's root do.
    as_user = ["unshare", "--map-root-user"] * (os.geteuid() == 0)
    lab.start(*as_user, "sh", "-ec", 'ulimit -n 1024; exec "$@"', "sh", *PYRTE, "-n", 256, program).succeed(110)


def test_too_few_descriptors_is_an_error(lab):
    result = lab.start("sh", "-ec", 'ulimit -n 64; exec "$@"', "sh", *PYRTE, "-n", 60, stuck).result(30)
    assert result.returncode and "ulimit -n" in result.stderr and "Traceback" not in result.stderr


def test_a_short_soak(lab):
    assert soak.run(lab, jobs=40, seed=1) == []
