"""Non-blocking operations complete for the other side while this rank computes or sleeps."""

import os
import signal
import time
import warnings
from pathlib import Path

import numpy as np
import pytest
from harness import ALL_TRANSPORTS, eventually, on_ranks
from paths_taken import paths_taken

from pyrte import MPI


def stay_outside_mpi(activity, until):
    """Gives up after a while, so that a test fails rather than hangs."""
    deadline, matrix = time.monotonic() + 20, np.ones((200, 200))
    while not os.path.exists(until):
        assert time.monotonic() < deadline, f"{until} needed an MPI call"
        {"python": lambda: sum(range(10_000)), "numpy": lambda: matrix @ matrix, "sleep": lambda: time.sleep(0.05)}[
            activity
        ]()


def progress_threads():
    tasks = Path("/proc/self/task").iterdir()
    return [task for task in tasks if (task / "comm").read_text() == "pyrte-progress\n"]


@on_ranks(2, transports=ALL_TRANSPORTS)
def test_messages_move_while_a_rank_is_busy(comm):
    gaps = MPI.LONG.Create_resized(0, 16).Commit()
    for activity in ("python", "numpy", "sleep"):
        for count in (1, 3_000_000):
            for call in ("Isend", "Issend", "Bsend", "Irecv", "Send_init", "Recv_init", "isend", "gaps"):
                sends = (comm.rank == 0) != ("ecv" in call)
                data, name = np.arange(2 * count) * sends, f"{activity}-{count}-{call}"
                if comm.rank == 0:
                    request = comm.Isend([data, count, gaps], 1) if call == "gaps" else getattr(comm, call)(data, 1)
                    if isinstance(request, MPI.Prequest):
                        request.Start()
                    stay_outside_mpi(activity, name)
                    assert request is None or request.Wait()
                else:
                    if call == "isend":
                        data = comm.recv()
                    else:
                        (comm.Ssend if sends else comm.Recv)([data, count, gaps] if call == "gaps" else data, 0)
                    Path(name).touch()
                assert (data[::2] == np.arange(0, 2 * count, 2)).all(), name


@on_ranks(2, 5, transports=ALL_TRANSPORTS)
def test_collectives_move_while_all_other_ranks_are_busy(comm):
    def add(left, right, _):
        np.frombuffer(right, int)[...] += np.frombuffer(left, int)

    for count, op in ((1, MPI.SUM), (500_000, MPI.SUM), (1000, MPI.Op.Create(add))):
        total, name = np.zeros(count, int), f"done-{count}"
        if comm.rank == comm.size - 1:
            eventually(lambda name=name: len(list(Path().glob(f"{name}-*"))) == comm.size - 1)
        requests = [comm.Iallreduce(np.full(count, comm.rank), total, op), comm.Ibarrier()]
        if comm.rank < comm.size - 1:
            with paths_taken() as taken:
                Path(f"{name}-{comm.rank}").touch()
                stay_outside_mpi("python" if comm.rank == 0 else "sleep", name)
            assert comm.rank or count < 100_000 or taken["background_turn"]  # a small part may be sent at once
        MPI.Request.Waitall(requests)
        Path(name).touch()
        assert (total == sum(range(comm.size))).all()


@on_ranks(2, transports=("sm", "tcp"))
def test_it_costs_nothing_while_nothing_is_pending(comm):
    def wakeups(thread):
        return [line for line in (thread / "status").read_text().splitlines() if "ctxt_switches" in line]

    def rests(thread):
        before = wakeups(thread)
        time.sleep(0.5)
        return wakeups(thread) == before

    comm.Allreduce(MPI.IN_PLACE, np.ones(1_000_000))
    comm.sendrecv(bytes(5_000_000), 1 - comm.rank)
    assert not progress_threads()
    for turn in range(2):  # the second time, it has to be woken
        request = comm.irecv()
        comm.Barrier()
        if comm.rank:
            comm.ssend(None, 0)
            Path(f"sent{turn}").touch()
        stay_outside_mpi("sleep", f"sent{turn}")
        comm.send(None, 1) if comm.rank == 0 else None
        request.wait()
        (thread,) = progress_threads()
        eventually(lambda thread=thread: rests(thread))


@on_ranks(2, transports=("sm", "tcp"))
def test_a_fork_finds_one_thread_and_progress_goes_on(comm):
    if comm.rank:
        eventually(Path("forked").exists)
        comm.ssend("hello", 0)
        Path("sent").touch()
        return
    request = comm.irecv()
    assert progress_threads()
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # Python warns of a fork with several threads
        for _ in range(20):
            if (child := os.fork()) == 0:
                os._exit(len(progress_threads()))
            assert os.waitpid(child, 0)[1] == 0
    Path("forked").touch()
    stay_outside_mpi("sleep", "sent")
    assert request.wait() == "hello"


@on_ranks(1)
def test_the_thread_takes_no_signal(comm):
    request = comm.irecv()
    assert progress_threads()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    os.kill(os.getpid(), signal.SIGUSR1)
    assert signal.sigtimedwait([signal.SIGUSR1], 10) is not None
    request.Cancel()


@pytest.mark.parametrize("transport", ["sm", "tcp"])
def test_a_deadlock_is_still_found_and_a_sleeper_is_none(lab, transport):
    def program(comm):
        request = comm.irecv(tag=1)
        if comm.rank == 0:
            time.sleep(4)
            print("slept", flush=True)
        request.wait()

    result = lab.pyrte("-n", 2, "--transports", transport, program).result()
    assert result.returncode == 1 and result.stdout == "slept\n"
    assert "deadlock" in result.stderr and "receiving from any rank with tag 1" in result.stderr
