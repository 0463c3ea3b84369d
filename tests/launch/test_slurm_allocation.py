"""Which world a command forms wherever Slurm may have put it, and what its ranks get."""

import contextlib
import os
import pty
import shlex
import signal
import sys
import time

import cluster as clusters
import pytest
from harness import PYRTE, eventually, require

import pyrte
from pyrte import slurm

RUN = shlex.join([*PYRTE, "--join-timeout", "15"])
WORLD = """
import os
from pyrte import MPI
hosts = MPI.COMM_WORLD.gather(os.uname().nodename)
if hosts:
    with open("worlds", "a") as file:
        print(len(hosts), "on", len(set(hosts)), file=file)
"""
# As in a container, slurmstepd and the task are out of sight.
CONTAINED = "unshare --pid --fork --mount-proc"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    settings = {"EXTRA_CONF": "LaunchParameters=use_interactive_step", "MPI_DEFAULT": "pmi2"}
    with clusters.running(tmp_path_factory.mktemp("cluster"), **settings) as up:
        yield up


@pytest.fixture
def worlds(lab):
    """Reads the shapes of the worlds that world.py has run in."""
    (lab.folder / "world.py").write_text(WORLD)
    return lambda: (lab.folder / "worlds").read_text().splitlines()


def in_terminal(lab, cluster, command, *typed):
    """Runs `command` on a terminal and types into its shell, if it has one. Returns what the terminal shows."""
    keyboard, terminal = pty.openpty()
    shown = bytearray()

    def watch():
        with contextlib.suppress(BlockingIOError):
            shown.extend(os.read(keyboard, 65536))

    def prompt_is_there():  # what is typed before that may be dropped
        os.write(keyboard, b": > ready\n")
        time.sleep(0.1)
        return watch() or (lab.folder / "ready").exists()

    try:
        os.set_blocking(keyboard, False)
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
        environment = {"SHELL": "/bin/sh", "HISTFILE": os.devnull}
        job = cluster.start(lab, "setsid", "-wc", "sh", "-c", command, env=environment, **streams)
        if typed:
            eventually(prompt_is_there)
            os.write(keyboard, ("; ".join(typed) + "; exit\n").encode())
        eventually(lambda: watch() or job.poll() is not None, 60)
    finally:
        os.close(keyboard)
        os.close(terminal)
    assert job.returncode == 0, shown
    return shown.decode(errors="replace")


@pytest.mark.parametrize(
    ("shell", "whole"),
    [
        ("salloc -N2 -n4", "4 on 2"),
        ("srun -N1 -n4 --pty bash --norc", "4 on 1"),
        ("srun -N2 -n4 -c2 --pty sh", "4 on 2"),
        ("salloc -N3 -n5 -c2 srun -N1 -n1 --pty bash --norc", "5 on 3"),
        ("salloc -N2 --ntasks-per-node=3 --exclusive srun -N1 -n1 --pty sh", "6 on 2"),
        ("salloc -N1 -n2 : -N2 -n3 srun --het-group=1 --pty sh", "5 on 3"),
        (f"srun -n2 -N2 --pty {CONTAINED} bash --norc", "2 on 2"),
    ],
)
def test_commands_that_are_typed_use_the_allocation(lab, cluster, worlds, shell, whole):
    step = f"srun --overlap -N1 -n1 --mpi=none {RUN} world.py"
    typed = [f"{RUN} world.py", f"timeout 60 {RUN} -n 1 world.py", f"{sys.executable} world.py", step]
    shown = in_terminal(lab, cluster, shell, *typed)
    assert worlds() == [whole, "1 on 1", "1 on 1", "1 on 1"], shown


def test_a_terminal_that_a_task_opens(lab, cluster, worlds):
    server = "import os, pty; os.environ['SLURM_PROCID'] != '0' or pty.spawn(['sh', '-i'])"
    command = f"srun -N2 -n3 -u {shlex.join([sys.executable, '-c', server])}"
    shown = in_terminal(
        lab, cluster, command, f"{RUN} world.py & wait", f"srun --overlap -n3 {sys.executable} world.py"
    )
    assert worlds() == ["3 on 2", "3 on 2"], shown


@pytest.mark.parametrize(
    "wrapper", ["", "timeout 60", "sh -c 'timeout 60 \"$@\"; :' -", "bash --norc -ic '\"$@\"; :' -"]
)
def test_tasks_on_a_terminal_are_still_one_world(lab, cluster, worlds, wrapper):
    shown = in_terminal(lab, cluster, f"srun -N2 -n4 --pty {wrapper} {RUN} world.py")
    assert worlds() == ["4 on 2"], shown


@pytest.mark.parametrize(
    ("outer", "wrapper"),
    [("-n1", ""), ("-N2 -n2", "exec"), ("-N2 -n2", CONTAINED), ("-N1 -n3 true : -N1", "")],
    ids=["smaller", "same shape", "contained", "heterogeneous"],
)
def test_a_batch_job_that_a_step_submits(lab, cluster, worlds, outer, wrapper):
    (lab.folder / "job.sh").write_text(
        f"#!/bin/sh -e\n{sys.executable} world.py\n"
        f"(unset $(env | grep -Eo '^SLURM\\w*_(HET|PACK)_\\w*'); srun -N2 -n2 {CONTAINED} {RUN} world.py)\n"
        f"{wrapper} {RUN} world.py\n"
    )
    submit = "[ $SLURM_PROCID != $((SLURM_STEP_NUM_TASKS - 1)) ] || sbatch --parsable -N2 -n2 -o out job.sh"
    finish(cluster, cluster.start(lab, "srun", *outer.split(), "sh", "-c", submit).succeed().stdout)
    assert worlds() == ["1 on 1", "2 on 2", "2 on 2"], (lab.folder / "out").read_text()


def submit(lab, cluster, flags, script):
    return cluster.start(lab, "sbatch", "--parsable", "-o", "out", *flags.split(), "--wrap", script).succeed().stdout


def finish(cluster, job):
    """Sooner than `sbatch --wait`, which asks every few seconds."""
    eventually(lambda: not cluster.shell("login", f"squeue -h -j {job.strip()}"), 60)


def test_jobs_that_a_rank_asks_for(lab, cluster, worlds):
    inner = f"{RUN} world.py"
    asks = f"salloc -Q -N2 -n3 {inner}; sbatch --parsable -N3 -n4 --wrap {shlex.quote(inner)}"
    finish(cluster, cluster.srun(lab, "-n1", "-c", f"import os; os.system({asks!r})").succeed().stdout)
    assert worlds() == ["3 on 2", "4 on 3"]


def test_all_components_of_a_heterogeneous_job(lab, cluster, worlds):
    (lab.folder / "job.sh").write_text(f"#!/bin/sh\n{RUN} world.py\n")
    shape = ["-N1", "-n2", ":", "-N2", "-n3", "-c2", ":", "-N1"]
    cluster.start(lab, "salloc", *shape, "-n1", *PYRTE, "world.py").succeed()
    finish(cluster, cluster.start(lab, "sbatch", "--parsable", *shape, "-n2", "job.sh").succeed().stdout)
    assert worlds() == ["6 on 4", "7 on 4"]


def test_one_node_needs_no_srun(lab, cluster, worlds):
    without = f"env PATH=/nowhere {RUN}"
    finish(cluster, submit(lab, cluster, "-N1 -n3", f"{without} world.py"))
    cluster.start(lab, "srun", "-n1", "-c2", *shlex.split(without), "-n", 2, "world.py").succeed()
    cluster.start(lab, "salloc", "-w", "n1", "-n4", *shlex.split(without), "world.py", host="n1").succeed()
    assert worlds() == ["3 on 1", "2 on 1", "4 on 1"] and (lab.folder / "out").read_text() == ""


def test_ranks_run_inside_the_job_when_the_launcher_is_outside(lab, cluster):
    code = "import os; print(os.environ['SLURMD_NODENAME'], os.environ['SLURM_NTASKS'], os.environ['SLURM_STEP_ID'])"
    job = cluster.start(lab, "salloc", "-w", "n1", "-n2", *PYRTE, "-c", code, host="n1")
    assert job.succeed().stdout == "n1 2 0\n" * 2


def print_signals(comm):
    numbers = {signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT, signal.SIGTERM}
    signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    comm.Barrier()
    print("ready", flush=True)
    while True:
        number = signal.sigwait(numbers)
        print(number.name, flush=True)
        if number in (signal.SIGINT, signal.SIGTERM):
            return comm.Barrier()


@pytest.mark.parametrize("last", ["TERM", "INT"])
def test_scancel_signals_the_ranks_of_a_batch_job_on_one_node(lab, cluster, last):
    job = submit(lab, cluster, "-N1 -n2", f"{RUN} {lab.script(print_signals)}").strip()
    out, expected = lab.folder / "out", ["ready"] * 2

    def shown():
        return [line for line in out.read_text().splitlines() if "CANCELLED" not in line] if out.exists() else []

    def relay_is_set():
        return sum(command.startswith("/bin/sh -c exec 3") for command in lab.processes().values()) == 2

    eventually(lambda: shown() == expected and relay_is_set())
    for name in ("USR1", "USR2", last):
        cluster.shell("login", f"scancel --signal={name} {job}")
        expected += [f"SIG{name}"] * 2
        eventually(lambda: len(shown()) >= len(expected))  # noqa: B023
    finish(cluster, job)
    assert shown() == expected


def test_programs_that_find_pmi_used_up_or_closed(lab, cluster, worlds):
    driver = lab.script(
        """
        import os, socket, subprocess, sys
        command, number = sys.argv[1:], int(os.environ["PMI_FD"])
        for close in (True, False, False):
            subprocess.run(command, close_fds=close, check=True)
        ours, theirs = socket.socketpair()
        for other in (theirs, open(os.devnull)):
            os.dup2(other.fileno(), number)
            subprocess.run(command, pass_fds=[number], check=True)
        ours.send(b"mine")
        theirs.send(b"mine too")
        assert (theirs.recv(99), ours.recv(99)) == (b"mine", b"mine too")
        """
    )
    for command in (PYRTE, [sys.executable]):
        cluster.start(lab, "srun", "-N2", "-n3", sys.executable, driver, *command, "world.py").succeed()
    assert worlds() == ["3 on 2"] * 10


@pytest.fixture(scope="module")
def pinned(tmp_path_factory):
    """Two nodes that bind tasks, each with this machine's CPUs and two GPUs."""
    require(os.cpu_count() >= 2, "needs two CPUs")
    settings = {
        "CPU_SPEC": f"Sockets=1 CoresPerSocket={os.cpu_count()} ThreadsPerCore=1 Gres=gpu:a1:2,disk:8",
        "GRES": "Name=gpu Type=a1 File=/dev/null\nName=gpu Type=a1 File=/dev/zero\nName=disk Count=8 Flags=CountOnly",
    }
    folder = tmp_path_factory.mktemp("pinned")
    with clusters.running(
        folder, NODES="2", TASK_PLUGIN="task/affinity", EXTRA_CONF="GresTypes=gpu,disk", **settings
    ) as up:
        yield up


def print_resources(comm):
    node = os.uname().nodename
    cpus = comm.allreduce([(node, cpu) for cpu in pyrte.peer(comm.rank).cpuset])
    gpus = comm.allreduce([(node, gpu) for gpu in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if gpu])
    widths = set(comm.allgather(os.environ.get("SLURM_CPUS_PER_TASK")))
    if comm.rank == 0:
        print(comm.size, len(set(cpus)), len(set(gpus)), len(widths))


@pytest.mark.cluster
@pytest.mark.parametrize(
    ("flags", "before", "ranks_cpus_gpus"),
    [
        ("--ntasks-per-node=2 -c1 --mem-per-cpu=100", "", "4 4 0"),
        ("-n2 -c2 --gres=gpu:a1:1,disk:3 --mem=300", "", "2 4 2"),
        ("-n2", "", "2 2 0"),
        ("--ntasks-per-node=2 --hint=nomultithread --gpus=3 --mem-per-gpu=100", "", "4 4 3"),
        ("-n3 --gpus-per-task=1", "", "3 3 3"),
        ("-n3 --gpus-per-task=1 --gres=disk:2", "srun -N1 -n1", "3 3 3"),
        ("-n2 --gpus=3", "srun -N1 -n1 --gpus=1", "2 2 3"),
        ("--gpus=4 --ntasks-per-gpu=1", "", "4 4 4"),
        (
            "--ntasks-per-node=2 --gpus-per-node=2",
            "SRUN_CPUS_PER_TASK=1 SLURM_EXACT=1 SLURM_GPU_BIND=single:1",
            "4 4 4",
        ),
        ("-n4 --gpus-per-task=1", "srun -N1 -n1 --cpu-bind=cores -c1 --exact", "4 4 4"),
        ("-n2 --gres=gpu:2", "srun -N1 -n1 --gres=gpu:1", "2 2 4"),
    ],
)
def test_ranks_get_what_the_job_has_on_their_node(lab, pinned, flags, before, ranks_cpus_gpus):
    count = ranks_cpus_gpus.split()[0]
    command = f"{before} {RUN} {f'-n {count}' * ('srun' in before)} --bind-to none {lab.script(print_resources)}"
    finish(pinned, submit(lab, pinned, f"-N2 {flags}", command))
    assert (lab.folder / "out").read_text() == f"{ranks_cpus_gpus} 1\n"


@pytest.mark.parametrize(
    ("address", "pattern", "node", "switch"),
    [
        ("spine.leaf1.n3", "switch.switch.node", "n3", "leaf1"),
        ("spine.leaf1.n3.example.org", "switch.switch.node", "n3.example.org", "leaf1"),
        ("leaf1.east.n3", "switch.node", "n3", "leaf1.east"),
        ("spine.leaf1.east.n3", "switch.switch.node", "n3", "spine.leaf1.east"),
        (".leaf1.n3", "switch.switch.node", "n3", "leaf1"),
        ("spine..n3", "switch.switch.node", "n3", None),
        ("b1.n3", "block.node", "n3", "b1"),
        ("n3.example.org", "node", "n3.example.org", None),
        ("ring0:2.n3", "ring:position.node", "n3", None),
        ("torus:0:1:1.n3", "torus:x:y:z.node", "n3", None),
        ("spine.leaf1.n3", "switch.switch.node", "n4", None),
    ],
)
def test_the_leaf_switch(address, pattern, node, switch):
    assert slurm.leaf_switch(address, pattern, node) == switch


def test_write_placement_takes_blocks_for_switches(lab):
    answers = {
        "sinfo": "n1 cu0\nn2 cu0\nn3 (null)",
        "scontrol": "BlockName=b1 BlockIndex=0 Nodes=n[1-2] BlockSize=2\nBlockName=b2 BlockIndex=1 Nodes=n3 BlockSize=2"
        "\nAggregatedBlock=b1,b2 BlockIndex=2 Nodes=n[1-3] BlockSize=4",
    }
    for name, answer in answers.items():
        (lab.folder / name).write_text(f"#!/bin/sh\necho '{answer}'\n")
        (lab.folder / name).chmod(0o755)
    (lab.folder / "pyslurm.py").write_text("raise ImportError")
    shown = lab.pyrte("--write-placement", "-", env={"PATH": str(lab.folder)}).succeed().stdout
    assert shown.split() == ["n[1-2]", "switch=b1", "cu=cu0", "n3", "switch=b2"]
