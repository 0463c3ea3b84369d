"""Signals and suspension: the ranks decide when they stop, and no clock runs out meanwhile."""

import os
import signal
import sys
import time

import pytest
from harness import PYRTE, eventually

import pyrte
from pyrte import MPI


def ready(job, ranks):
    assert [job.line() for _ in range(ranks)] == ["ready"] * ranks
    return job


def counts_signals(comm):
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(number, lambda number, _: os.write(1, f"{signal.Signals(number).name}\n".encode()))
    comm.Barrier()
    print("ready")
    while not comm.bcast(os.path.exists("stop")):
        time.sleep(0.01)


def test_a_rank_that_handles_the_signal_may_go_on(lab):
    job = ready(lab.pyrte("-n", 2, counts_signals), 2)
    job.terminate()
    assert job.stderr.readline() == (
        f"pyrte: ranks 0-1 are still running after SIGTERM. To end the job now, run `kill {job.pid}` "
        f"on {os.uname().nodename}.\n"
    )
    (lab.folder / "stop").touch()
    assert job.succeed().stdout == "SIGTERM\n" * 2


@pytest.mark.parametrize("first", [signal.SIGINT, signal.SIGTERM])
def test_a_second_signal_kills(lab, first):
    job = ready(lab.pyrte("-n", 2, counts_signals), 2)
    job.send_signal(first)
    assert [job.line(), job.line()] == [first.name] * 2
    job.terminate()
    result = job.result(20)
    assert result.returncode == 143 and "killed by a second SIGTERM" in result.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_to_every_process_reaches_each_rank_once(lab, number):
    job = ready(lab.pyrte("-n", 2, counts_signals), 2)
    for pid in sorted(lab.processes(), reverse=True):
        os.kill(pid, number)
    time.sleep(0.5)
    (lab.folder / "stop").touch()
    assert job.succeed().stdout == f"{number.name}\n" * 2


def test_the_copy_that_timeout_sends_to_the_group_is_no_second_signal(lab):
    job = ready(lab.start("timeout", "--preserve-status", 600, *PYRTE, "-n", 2, counts_signals), 2)
    job.terminate()
    assert [job.line(), job.line()] == ["SIGTERM"] * 2
    time.sleep(0.3)
    (lab.folder / "stop").touch()
    assert job.succeed().stdout == ""


def test_a_handled_signal_does_not_kill_a_rank_that_has_finished(lab):
    def program(comm):
        signal.signal(signal.SIGUSR1, lambda *_: sys.exit(0))
        if comm.rank == 0:
            with pytest.raises(MPI.Exception, match="finished"):
                comm.recv(source=1)
            print("ready")
            time.sleep(600)

    job = ready(lab.pyrte("-n", 2, program), 1)
    job.send_signal(signal.SIGUSR1)
    assert job.succeed().stderr == ""


def test_ranks_may_save_together_after_ctrl_c(lab):
    def program(comm):
        import atexit

        atexit.register(lambda: (time.sleep(0.4 * comm.rank), print(comm.allreduce(1))))
        comm.Barrier()
        print("ready")
        time.sleep(600)

    job = ready(lab.pyrte("-n", 2, program), 2)
    job.send_signal(signal.SIGINT)
    result = job.result(20)
    assert (result.returncode, result.stdout) == (130, "2\n2\n")


def state_of(pid):
    with open(f"/proc/{pid}/stat") as stat:
        return stat.read().rpartition(")")[2].split()[0]


def rank_processes(lab):
    """Those that a nursery has forked and that have joined."""

    def has_memory(pid):
        with open(f"/proc/{pid}/maps") as maps:
            return "memfd:pyrte" in maps.read()

    return list(filter(has_memory, lab.processes()))


def test_ctrl_z_stops_the_ranks_and_the_clocks(lab):
    job = ready(lab.pyrte("-n", 2, "--timeout", 3, counts_signals), 2)
    ranks = rank_processes(lab)
    os.killpg(job.pid, signal.SIGTSTP)
    eventually(lambda: [state_of(pid) for pid in (job.pid, *ranks)] == ["T"] * 3)
    time.sleep(3.5)
    os.killpg(job.pid, signal.SIGCONT)
    time.sleep(0.2)
    (lab.folder / "stop").touch()
    job.succeed()


def test_a_suspended_job_is_not_dead_to_one_that_it_has_met(lab):
    def program(comm, role):
        if role == "host":
            pyrte.publish("port", port := MPI.Open_port())
            other = comm.Accept(port)
        else:
            other = comm.Connect(pyrte.lookup("port", 30))
        print("ready")
        while role == "guest" and not os.path.exists("go"):
            time.sleep(0.01)
        other.ssend("late", 0) if role == "guest" else print(other.recv())

    options = "-n", 1, "--transports", "tcp", "--node-timeout", 1
    host, guest = (lab.pyrte(*options, lab.script(program, role)) for role in ("host", "guest"))
    ready(host, 1), ready(guest, 1)
    host.send_signal(signal.SIGTSTP)
    eventually(lambda: state_of(host.pid) == "T")
    (lab.folder / "go").touch()
    time.sleep(2.5)
    host.send_signal(signal.SIGCONT)
    assert host.succeed().stdout == "late\n" and guest.succeed()


def outer_pid_of_launcher(lab):
    """The oldest process that runs `-m pyrte` itself. The hosts have their own process ids."""
    return min(pid for pid, command in lab.processes().items() if command.startswith(" ".join(PYRTE)))


@pytest.mark.parametrize("number", [signal.SIGTSTP, signal.SIGSTOP])
def test_a_stopped_launcher_is_not_taken_for_dead_by_other_nodes(lab, cluster, number):
    job = ready(cluster.start(lab, "salloc", "-Q", "-N2", *PYRTE, "--node-timeout", 1, "-n", 2, counts_signals), 2)
    launcher = outer_pid_of_launcher(lab)
    os.kill(launcher, number)
    if number == signal.SIGTSTP:
        eventually(lambda: [state_of(pid) for pid in rank_processes(lab)] == ["T"] * 2)
    time.sleep(3)
    os.kill(launcher, signal.SIGCONT)
    (lab.folder / "stop").touch()
    job.succeed()


@pytest.mark.parametrize(
    "how", [["salloc", "-Q"], ["sbatch", "-Q", "--wait", "-o", "out", "--wrap"]], ids=lambda w: w[0]
)
def test_scontrol_suspend_and_scancel_in_an_allocation(lab, cluster, how):
    words = [*PYRTE, "--node-timeout", "1", "--output-dir", ".", str(lab.script(counts_signals))]
    job = cluster.start(lab, how[0], "-N3", *how[1:], *([" ".join(words)] if how[0] == "sbatch" else words))
    outputs = [lab.folder / f"rank-{rank}.out" for rank in range(3)]
    eventually(lambda: all(path.exists() and path.read_text() for path in outputs))
    number = cluster.shell("login", "squeue -h -t R -o %i").strip()
    cluster.shell("login", f"scontrol suspend {number}")
    eventually(lambda: [state_of(pid) for pid in rank_processes(lab)] == ["T"] * 3)
    cluster.shell("login", f"sleep 4.5; scontrol resume {number}; sleep 0.5")
    for name in ("USR1", "TERM"):
        cluster.shell("login", f"scancel --signal={name} {number}")
        eventually(lambda: all(name in path.read_text() for path in outputs))  # noqa: B023
    time.sleep(0.5)
    (lab.folder / "stop").touch()
    job.succeed()
    assert [path.read_text().split() for path in outputs] == [["ready", "SIGUSR1", "SIGTERM"]] * 3


def test_a_short_outage_after_a_long_silence(lab, cluster):
    def program(comm):
        comm.Barrier()
        time.sleep(5)
        print("ready")
        while not os.path.exists("cut"):
            time.sleep(0.01)
        comm.Barrier()

    job = ready(cluster.srun(lab, "-N2", "--node-timeout", 4, program), 2)
    cluster.shell("login", f"ip link set v2 nomaster; touch {lab.folder}/cut; sleep 1.3; ip link set v2 master br0")
    job.succeed()
