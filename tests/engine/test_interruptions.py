"""Python code that runs in the middle of a call: finalizers, other threads and signal handlers."""

import gc
import os
import signal
import sys
import threading
import time

import numpy as np
import pytest
from harness import ALL_TRANSPORTS, PYRTE, on_ranks

import pyrte
from pyrte import MPI
from pyrte import _engine as engine

SIZES = (0, 9, 5000, 70_000, 1_500_000)


def mixed_traffic(comm, wait=MPI.Request.wait):
    """First messages, offers, non-blocking collectives with a Python operation, and calls of the daemon."""
    for turn, size in enumerate(SIZES):
        sent = [comm.issend((comm.rank, np.full(size, turn, "u1")), other, turn) for other in range(comm.size)]
        received = [wait(comm.irecv(tag=turn)) for _ in range(comm.size)]
        assert sorted(source for source, _ in received) == list(range(comm.size))
        assert all(len(array) == size and (array == turn).all() for _, array in received)
        for request in sent:
            wait(request)
    total = np.full(40, comm.rank + 1)
    wait(comm.Iallreduce(MPI.IN_PLACE, total, MPI.Op.Create(add_into, True)))
    assert (total == comm.size * (comm.size + 1) // 2).all()
    assert not comm.Iprobe()


def add_into(left, right, _datatype):
    np.frombuffer(right, int)[:] += np.frombuffer(left, int)


class Garbage:
    def __init__(self, action):
        self.cycle, self.action = self, action

    def __del__(self):
        self.action()


@on_ranks(4, transports=ALL_TRANSPORTS)
def test_a_collection_at_every_chance_and_its_finalizer_communicates(comm):
    inside, finalized, kept, alone = [], [], [], MPI.COMM_SELF.Dup()

    def finalize():
        inside.append(engine.in_critical_section())
        comm.Iprobe(tag=99)
        finalized.append(alone.sendrecv([np.ones(7000), len(inside)], 0)[1])

    def before_collecting(phase, _info):
        if phase == "start":
            Garbage(finalize)

    gc.callbacks.append(before_collecting)
    gc.set_threshold(1, 10**6, 10**6)
    sys.setprofile(lambda *_: kept.append([]))  # only a growing number of containers starts a collection
    mixed_traffic(comm)
    sys.setprofile(None)
    gc.callbacks.clear()
    gc.collect()
    assert len(finalized) > 20, len(finalized)
    assert finalized == list(range(1, len(inside) + 1)) and not any(inside)


@on_ranks(3, transports=ALL_TRANSPORTS)
def test_no_python_code_runs_in_a_critical_section(comm):
    class Watched(bytearray):
        def __del__(self):
            calls.append("finalizer")

    calls, inside = [], []

    def profile(frame, event, _argument):
        calls.append(event)
        if engine.in_critical_section():
            inside.append(frame.f_code.co_name)

    sys.setprofile(profile)
    for size in SIZES:
        comm.Irecv(Watched(size), tag=50).Free()
        comm.Isend(Watched(size), (comm.rank + 1) % comm.size, 50).Free()
    mixed_traffic(comm)
    sys.setprofile(None)
    assert "finalizer" in calls and inside == []


@on_ranks(4, transports=ALL_TRANSPORTS)
def test_a_handler_raises_at_every_line_that_runs_in_a_wait(comm):
    """Each line of pyrte's own that runs in the call sends the signal. Another thread is there to take it."""
    state = {"waiting": False, "raised": 0}

    def handler(*_):
        if state["waiting"]:
            state["waiting"] = False
            state["raised"] += 1
            raise KeyboardInterrupt

    def trace(frame, _event, _argument):
        if "/pyrte/" not in frame.f_code.co_filename and frame.f_code.co_name != "add_into":
            return None
        os.kill(os.getpid(), signal.SIGUSR1)
        return trace

    def wait(request):
        while True:
            try:
                state["waiting"] = True
                while not request.Get_status():
                    pass
                state["waiting"] = False
                return request.wait()
            except KeyboardInterrupt:
                pass

    threading.Thread(target=time.sleep, args=[600], daemon=True).start()
    signal.signal(signal.SIGUSR1, handler)
    pyrte.modex.fence()
    # Whether a line runs in a wait, or in the call before it, depends on who is first. So go on until some have.
    while comm.allreduce(state["raised"]) < 3:
        sys.settrace(trace)
        mixed_traffic(comm, wait)
        sys.settrace(None)


@on_ranks(2, transports=("tcp",))
def test_deferring_a_signal_neither_loses_it_nor_changes_how_it_is_handled(comm):
    reader, writer = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(writer)
    signal.signal(signal.SIGUSR1, handler := lambda *_: seen.append("handled"))
    seen = []
    engine.uninterrupted(lambda: (signal.raise_signal(signal.SIGUSR1), seen.append("returned")))
    comm.Barrier()
    assert seen == ["returned", "handled"] and os.read(reader, 9) == bytes([signal.SIGUSR1])
    assert signal.getsignal(signal.SIGUSR1) is handler and gc.isenabled()


@on_ranks(3, 34, transports=("sm",))
def test_a_thread_switch_at_every_line(comm):
    def trace(*_):
        time.sleep(0)
        return trace

    def work(own, base):
        sys.settrace(trace)
        if own.size < 5:
            mixed_traffic(own)
        for value in range(base, base + 12):
            own.Allreduce(MPI.IN_PLACE, total := np.array([value]))
            assert total[0] == own.size * value
        done.append(base)

    done = []
    sys.setswitchinterval(1e-6)
    threads = [threading.Thread(target=work, args=(comm.Dup(), 100 * number)) for number in range(5)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(done) == 5


@on_ranks(2, transports=("tcp",))
def test_an_interrupted_receive_that_was_matched_ends_before_it_raises(comm):
    comm.Barrier()
    if comm.rank == 0:
        comm.Send(b"x" * 30_000_000, 1)
        return
    comm.Probe(0)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    received = bytearray(30_000_000)
    with pytest.raises(KeyboardInterrupt):
        signal.setitimer(signal.ITIMER_REAL, 1e-3)
        comm.Recv(received, 0)
        time.sleep(5)
    assert received.count(b"x") in (0, len(received))


@on_ranks(2, transports=ALL_TRANSPORTS)
def test_a_matched_receive_may_wait_long(comm):
    if comm.rank == 0:
        request = comm.Isend(b"x" * 3_000_000, 1)
        os.system(f"(sleep 1.6; kill -CONT {os.getpid()}) & kill -STOP {os.getpid()}")
        request.Wait()
    else:
        comm.Mprobe(0).Recv(received := bytearray(3_000_000))
        assert received == b"x" * 3_000_000


def test_without_the_gil_the_job_stops(lab):
    code = "from mpi4py import MPI; print('ran')"
    if "t" in sys.abiflags:
        job = lab.start(*PYRTE, "-n", 2, "-c", code, env={"PYTHON_GIL": "0"})
    else:
        job = lab.pyrte("-n", 2, "-c", f"import sys; sys._is_gil_enabled = lambda: False; {code}")
    result = job.result()
    assert result.returncode == 1 and result.stdout == "" and "unset PYTHON_GIL" in result.stderr


@on_ranks(1)
def test_signals_that_come_while_the_main_thread_waits_for_its_turn_in_the_runtime(comm):
    """No bytecode runs between these calls, so the signals that one has deferred are still due in the next."""

    def take_turns():
        list(map(engine.uninterrupted, [time.sleep] * 200, [0.002] * 200, strict=True))

    ticks, other = [], threading.Thread(target=take_turns)
    signal.signal(signal.SIGALRM, lambda *_: ticks.append(1))
    signal.setitimer(signal.ITIMER_REAL, 5e-4, 5e-4)
    other.start()
    take_turns()
    other.join()
    signal.setitimer(signal.ITIMER_REAL, 0)
    assert ticks
