"""How ranks end: late uses of MPI, early exits, and which cause the report gives."""

import os
import sys
import threading
import time

import pytest
from harness import ALL_TRANSPORTS, on_ranks

from pyrte import MPI

STARTS = pytest.mark.parametrize("start", [[], [sys.executable, "-u"]], ids=["forked", "executed"])
POOL = """
from mpi4py import MPI
class Pool:
    def __init__(self, comm):
        self.comm = comm
    def __del__(self):
        for worker in range(1, self.comm.size):
            self.comm.send("stop", worker)
        self.comm.Free()
"""
WORKERS = "comm = MPI.COMM_WORLD.Dup()\nif comm.rank:\n    print(comm.recv(source=0))\nelse:\n    "


@STARTS
@pytest.mark.parametrize(
    "master",
    [
        "pool = Pool(comm)",
        "pool = Pool(comm); pool.cycle = pool",
        "pool = Pool(comm); import sys; sys.excepthook = lambda *_: None",
        "import json; json.pool = Pool(comm)",
    ],
    ids=["global", "cycle", "kept by a hook", "in another module"],
)
def test_a_finalizer_may_communicate_at_exit(lab, start, master):
    result = lab.pyrte("-n", 3, "--transports", "tcp", *start, lab.script(POOL + WORKERS + master)).succeed()
    assert (result.stdout, result.stderr) == ("stop\n" * 2, "")


@STARTS
def test_an_atexit_handler_from_before_the_import_may_communicate(lab, start):
    code = "import atexit; atexit.register(lambda: print(MPI.COMM_WORLD.Split().allreduce(1))); from mpi4py import MPI"
    assert lab.run(2, *start, "-c", code) == "2\n2\n"


@STARTS
def test_files_that_the_program_left_open_are_flushed(lab, start):
    code = """
        from mpi4py import MPI
        comm = MPI.COMM_WORLD
        log = open(f"log{comm.rank}", "w")
        comm.Set_attr(MPI.Comm.Create_keyval(), log)
        log.write(str(comm.allreduce(1, op=lambda a, b: a + b)))
    """
    lab.run(2, *start, lab.script(code))
    assert [(lab.folder / f"log{rank}").read_text() for rank in range(2)] == ["2", "2"]


@pytest.mark.parametrize("finalize", [False, True])
def test_a_daemon_thread_that_still_waits_ends_quietly(lab, finalize):
    def program(comm, finalize):
        for source in (MPI.ANY_SOURCE, 1 - comm.rank):
            threading.Thread(target=comm.recv, args=(None, source, 5), daemon=True).start()
        time.sleep(0.1 + 1.5 * comm.rank)
        if finalize:
            MPI.Finalize()
            time.sleep(0.3)

    assert lab.pyrte("-n", 2, lab.script(program, finalize)).succeed().stderr == ""


@on_ranks(2, transports=ALL_TRANSPORTS)
def test_what_a_finished_rank_will_never_match_can_be_cancelled(comm):
    if comm.rank:
        return
    receive, statuses = comm.irecv(source=1), [MPI.Status() for _ in range(3)]
    threading.Timer(1.5, receive.Cancel).start()
    receive.wait(statuses[0])
    early, late = comm.Issend(b"", 1), comm.Isend(bytes(5_000_000), 1)
    early.Cancel()
    for _ in range(30):
        assert not late.Test()
        time.sleep(0.01)
    late.Cancel()
    MPI.Request.Waitall([early, late], statuses[1:])
    assert all(status.Is_cancelled() for status in statuses)


@on_ranks(2)
def test_a_wait_that_no_thread_can_cancel_still_raises(comm):
    from concurrent.futures import ThreadPoolExecutor

    if comm.rank == 0:
        with ThreadPoolExecutor(3) as pool:
            for future in [pool.submit(comm.irecv(source=1).wait) for _ in range(2)]:
                with pytest.raises(MPI.Exception, match="finished"):
                    future.result()


@pytest.mark.parametrize("transport", ["sm", "tcp"])
def test_completed_sends_arrive_after_os_exit(lab, transport):
    def program(comm):
        comm.Barrier()
        pids = comm.allgather(os.getpid())
        if comm.rank == 0:
            for number in range(20):
                comm.Send(bytes([number]) * 50_000, 1)
            os._exit(0)
        if comm.rank == 2:  # its connection closes long before the news of the exit
            with pytest.raises(MPI.Exception, match="finished"):
                comm.recv(source=0)
            return
        while os.path.exists(f"/proc/{pids[0]}"):
            time.sleep(0.01)
        time.sleep(1.5)
        comm.send("unread bytes make a closed socket reset its connection", 0)
        for number in range(20):
            comm.Recv(received := bytearray(50_000), 0)
            assert received == bytes([number]) * 50_000

    lab.run(3, "--transports", transport, program)


@on_ranks(2, transports=("sm", "tcp"))
def test_a_buffered_send_arrives_after_os_exit(comm):
    if comm.rank == 0:
        comm.Bsend(b"x" * 9_000_000, 1)
        os._exit(0)
    time.sleep(0.5)
    comm.Recv(received := bytearray(9_000_000), 0)
    assert received == b"x" * 9_000_000


POLLS = ["comm.iprobe(1)", "comm.Iprobe()", "request.Test()", "MPI.Request.Testany([barrier])[1]", "large.Test()"]


@pytest.mark.parametrize(("start", "poll"), [*(([], poll) for poll in POLLS), ([sys.executable, "-u"], POLLS[0])])
def test_polling_notices_a_rank_that_exited_with_an_error(lab, start, poll):
    code = f"""
        from mpi4py import MPI
        import time
        comm = MPI.COMM_WORLD
        if comm.rank:
            raise SystemExit(3)
        request, barrier, large = comm.irecv(source=1), comm.Ibarrier(), comm.Issend(b"", 1)
        while not {poll}:
            time.sleep(0.001)
    """
    result = lab.pyrte("-n", 2, *start, lab.script(code)).result(20)
    assert result.returncode == 3 and result.stderr.splitlines()[0].endswith("exited with status 3")


@pytest.mark.parametrize("transport", ["sm", "tcp"])
def test_an_executed_rank_stays_until_the_job_ends(lab, transport):
    """It stops serving after a while, which the others must not notice."""

    def program(comm):
        if comm.rank == 0:
            comm.recv(source=1)
            time.sleep(2)
            for _ in range(200):
                comm.Send(bytes(60_000), 1)
            with pytest.raises(MPI.Exception, match="finished"):
                comm.Ssend(b"", 1)
            open("done", "w").close()
        else:
            comm.send(None, 0)

    wrapper = ["sh", "-ec", '"$@"; test -e done', "sh", sys.executable]
    lab.run(2, "--transports", transport, *wrapper, program)


@pytest.mark.parametrize("others", ["comm.barrier()", "while not comm.iprobe(1): pass"])
def test_the_first_cause_is_shown_despite_finalize_in_finally(lab, others):
    code = f"""
        from mpi4py import MPI
        comm = MPI.COMM_WORLD
        try:
            if comm.rank == 1:
                raise ValueError("the first cause")
            {others}
        finally:
            MPI.Finalize()
    """
    result = lab.pyrte("-n", 3, lab.script(code)).result(20)
    assert result.returncode == 1 and result.stderr.startswith("pyrte: rank 1 ")
    assert result.stderr.count("ValueError: the first cause") == 1


def test_finalize_in_an_except_block_is_no_failure(lab):
    def program(comm):
        try:
            if comm.rank:
                raise StopIteration
            for _ in range(50):
                assert not comm.iprobe(1)
                time.sleep(0.01)
        except StopIteration:
            MPI.Finalize()

    assert lab.pyrte("-n", 2, program).succeed().stderr == ""


def test_a_deadlock_raises_so_that_finally_runs(lab):
    def program(comm):
        try:
            if comm.rank:
                try:
                    raise KeyError("the first cause")
                finally:
                    comm.Barrier()
            comm.recv(source=1)
        finally:
            time.sleep(0.5 * comm.rank)
            print("saved")

    result = lab.pyrte("-n", 2, program).result(20)
    assert (result.returncode, result.stdout) == (1, "saved\n" * 2)
    assert result.stderr.startswith("pyrte: deadlock") and "while handling KeyError('the first cause')" in result.stderr


def test_pytest_reports_a_deadlock_and_goes_on(lab):
    (lab.folder / "test_app.py").write_text(
        "from mpi4py import MPI\ndef test_stuck(): MPI.COMM_WORLD.recv()\n"
        "def test_later(): assert MPI.COMM_WORLD.allreduce(1) == 2\n"
    )
    result = lab.pyrte("-n", 2, "-m", "pytest", "-q", "-p", "no:cacheprovider", "test_app.py").result(40)
    assert result.returncode == 1 and result.stdout.count("1 failed, 1 passed") == 2


@pytest.mark.parametrize(("reaction", "grace"), [("pass", 600), ("time.sleep(600)", 0.5)])
def test_a_deadlock_ends_the_job_even_if_it_is_caught(lab, reaction, grace):
    code = (
        f"from mpi4py import MPI\nimport time\nwhile True:\n try: MPI.COMM_WORLD.recv()\n except Exception: {reaction}"
    )
    result = lab.pyrte("-n", 2, "--grace", grace, "-c", code).result(40)
    assert result.returncode == 1 and result.stderr.count("deadlock: every rank") == 1


def test_a_deadlock_is_found_after_a_rank_has_left(lab):
    def program(comm):
        comm.Barrier()
        os._exit(0) if comm.rank == 2 else comm.recv(source=1 - comm.rank)

    assert "pyrte: deadlock" in lab.pyrte("-n", 3, program).result(20).stderr


def test_abort_in_a_forked_child_ends_the_job(lab):
    def program(comm):
        if comm.rank and os.fork() == 0:
            comm.Abort(9)
        time.sleep(600)

    result = lab.pyrte("-n", 2, program).result(20)
    assert result.returncode == 9 and "has a child that called Abort(9)" in result.stderr


def test_a_program_that_never_imports_mpi_ends_like_any_other(lab):
    code = "import os, sys, time; rank = int(os.environ['PMI_RANK']); time.sleep(0.5 * rank); print(rank); "
    result = lab.pyrte("-n", 2, "-c", code + "sys.exit(4 + rank)").result()
    assert (result.returncode, result.stdout) == (4, "0\n1\n")
    assert (
        lab.pyrte("-n", 9, "-c", "1 / 0").result().stderr.count("ZeroDivisionError") == 2
    )  # the summary, the traceback
