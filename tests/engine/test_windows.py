"""One-sided communication: against a model, between transports, and when a program or a rank goes wrong."""

import functools
import os
import random
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from harness import ALL_TRANSPORTS, PATIENCE, eventually, on_ranks
from paths_taken import paths_taken

from pyrte import MPI

FLAVOURS = ("create", "allocate", "dynamic", "shared")
OPERATIONS = {"SUM": np.add, "MAX": np.maximum, "BXOR": np.bitwise_xor, "REPLACE": lambda _, new: new}


def make_window(comm, flavour, count):
    """A window of zeroed integers, this rank's part as an array, and a function from rank and index to displacement."""
    if flavour in ("allocate", "shared"):
        window = (MPI.Win.Allocate if flavour == "allocate" else MPI.Win.Allocate_shared)(8 * count, 8, comm=comm)
        return window, np.frombuffer(window, int), lambda rank, index: index
    own = np.zeros(count, int)
    if flavour == "create":
        return MPI.Win.Create(own, 4, comm=comm), own, lambda rank, index: 2 * index
    window = MPI.Win.Create_dynamic(comm=comm)
    window.Attach(own)
    bases = comm.allgather(MPI.Get_address(own))
    return window, own, lambda rank, index: bases[rank] + 8 * index


def raises(error_class):
    return pytest.raises(MPI.Exception, check=lambda error: error.Get_error_class() == error_class)


def random_shape(draw, count):
    """Where `count` integers lie, from 0 on, and the (count, datatype) that says so."""
    kind, length = draw.choice(("dense", "vector", "indexed", "resized")), draw.choice((1, 2, 5))
    if kind == "dense" or count % length:
        return np.arange(count), (count, MPI.LONG)
    starts = np.arange(count // length) * (length + 1)
    if kind == "indexed":
        starts = np.random.default_rng(draw.randrange(1000)).permutation(starts)
    where = (starts[:, None] + np.arange(length)).ravel()
    if kind == "resized":
        return where, (len(starts), MPI.LONG.Create_contiguous(length).Create_resized(0, 8 * length + 8).Commit())
    if kind == "vector":
        return where, (1, MPI.LONG.Create_vector(len(starts), length, length + 1).Commit())
    return where, (1, MPI.LONG.Create_indexed_block(length, starts.tolist()).Commit())


def run_epoch(comm, window, kind, accesses):
    """`accesses` does this rank's. All ranks' are complete afterwards."""
    group = comm.Get_group()
    if kind == "fence":
        window.Fence()
        accesses(lambda rank: None, lambda rank: None)
        window.Fence(MPI.MODE_NOSUCCEED)
    elif kind == "post":
        window.Post(group)
        window.Start(group)
        accesses(lambda rank: None, lambda rank: None)
        window.Complete()
        window.Wait()
    elif kind == "lock_all":
        window.Lock_all()
        accesses(lambda rank: None, window.Flush_local)
        window.Unlock_all()
    else:
        accesses(lambda rank: window.Lock(rank, MPI.LOCK_SHARED if rank % 2 else MPI.LOCK_EXCLUSIVE), window.Unlock)
    comm.Barrier()


@on_ranks(1, 2, 4, 9, transports=ALL_TRANSPORTS)
def test_random_programs_match_a_model(comm):
    """All ranks draw the same program. In each epoch, each origin has a zone of its own in every part."""
    zone = 41_000
    for seed, flavour in enumerate(FLAVOURS):
        draw, model = random.Random(seed), np.zeros((comm.size, comm.size * zone), int)
        window, own, displacement = make_window(comm, flavour, comm.size * zone)
        for epoch in range(16):
            calls, checks = [], []
            for origin in range(comm.size):
                for target in draw.sample(range(comm.size), min(comm.size, 2)):
                    count = draw.choice((1, 2, 10, 1000, 7680, 7690, 20_000))
                    (near, near_type), (far, far_type) = random_shape(draw, count), random_shape(draw, count)
                    start = (origin + epoch) % comm.size * zone + draw.randrange(1000)
                    name = draw.choice(("Put", "Get", "Accumulate", "Get_accumulate"))
                    op, by_request = draw.choice(list(OPERATIONS)), draw.random() < 0.3
                    data, result = np.arange(2 * count) * (epoch + 1) + origin, np.full(2 * count, -1)
                    expected = result.copy()
                    if name.startswith("Get"):
                        expected[near] = model[target, start + far]
                    if name != "Get":
                        combine = OPERATIONS["REPLACE" if name == "Put" else op]
                        model[target, start + far] = combine(model[target, start + far], data[near])
                    if origin == comm.rank:
                        arguments = [[data, *near_type]] * (name != "Get")
                        arguments += [[result, *near_type]] * name.startswith("Get")
                        arguments += [target, (displacement(target, start), *far_type)]
                        arguments += [getattr(MPI, op)] * ("cumulate" in name)
                        calls.append((target, "R" + name.lower() if by_request else name, arguments))
                        checks.append((result, expected))

            def accesses(before, after, calls=calls, window=window):
                for target, name, arguments in calls:
                    before(target)
                    request = getattr(window, name)(*arguments)
                    assert request is None or request.Wait()
                    after(target)

            run_epoch(comm, window, ("fence", "post", "lock_all", "lock")[epoch % 4], accesses)
            assert (own == model[comm.rank]).all(), (flavour, epoch)
            assert all((result == expected).all() for result, expected in checks), (flavour, epoch)
            comm.Barrier()
        window.Free()


def check_atomicity(comm):
    """Counters, a swap, and a lock that guards a plain read and write, from two threads of every rank."""
    turns = 100

    def work(window, displacement, tickets):
        one, old = np.ones(1, int), np.zeros(1, int)
        for _ in range(turns):
            window.Fetch_and_op(one, old, 0, displacement(0, 0))
            window.Accumulate(np.ones(9000, int), 0, displacement(0, 2))
            window.Flush(0)
            tickets.append(int(old[0]))
            guess = np.full(1, -1)
            while guess != old:
                guess[:] = old
                window.Compare_and_swap(guess + 1, guess, old, 0, displacement(0, 1))
                window.Flush(0)

    for flavour in FLAVOURS[:3]:
        (window, own, displacement), tickets = make_window(comm, flavour, 9003), []
        window.Lock_all()
        threads = [threading.Thread(target=work, args=(window, displacement, tickets)) for _ in range(2)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
        window.Unlock_all()
        assert sorted(comm.allreduce(tickets)) == list(range(2 * turns * comm.size))
        for _ in range(turns):
            window.Lock(0)
            window.Rget(value := np.zeros(1, int), 0, displacement(0, 9002)).Wait()
            window.Put(value + 2, 0, displacement(0, 9002))
            window.Unlock(0)
        window.Free()
        assert comm.rank or (own == 2 * turns * comm.size).all(), flavour


@on_ranks(4, transports=ALL_TRANSPORTS)
def test_accumulates_and_locks_are_atomic(comm):
    check_atomicity(comm)


def test_they_are_atomic_between_origins_on_the_node_and_elsewhere(lab, cluster):
    def program(comm):
        check_atomicity(comm)
        window, _, _ = make_window(comm, "allocate", 1)
        with paths_taken() as taken:
            window.Fence()
            window.Accumulate(np.ones(1, int), 0)
        window.Free()
        assert taken["window_message"] == (comm.rank >= 2)

    cluster.srun(lab, "-N2 -n4 --ntasks-per-node=2", program).succeed()


@on_ranks(2, transports=ALL_TRANSPORTS)
def test_a_passive_target_need_not_call_mpi(comm):
    for flavour in FLAVOURS:
        window, own, displacement = make_window(comm, flavour, 500_000)
        for turn, activity in enumerate([lambda: sum(range(10_000)), lambda: time.sleep(0.05)]):
            comm.Barrier()
            done, deadline = Path(f"{flavour}-{turn}"), time.monotonic() + 20 * PATIENCE
            if comm.rank == 0:
                window.Lock(1)
                window.Put(np.arange(499_999), 1, displacement(1, 1))
                window.Fetch_and_op(np.ones(1, int), np.zeros(1, int), 1, displacement(1, 0))
                window.Unlock(1)
                done.touch()
            while not done.exists():
                assert time.monotonic() < deadline
                activity()
        assert comm.rank == 0 or (own[0] == 2 and (own[1:] == np.arange(499_999)).all())
        window.Free()


@on_ranks(2, oversubscribed=False)
def test_a_small_access_is_served_until_its_target_is_slow_to_answer(comm):
    window, own, _ = make_window(comm, "create", 1)
    pid = comm.bcast(os.getpid(), 1)
    if comm.rank == 0:
        os.kill(pid, signal.SIGSTOP)
        eventually(lambda: "State:\tT" in Path(f"/proc/{pid}/status").read_text())
        threading.Timer(0.2, os.kill, [pid, signal.SIGCONT]).start()
        for path in ("window_message", "kernel_copy"):
            with paths_taken() as taken:
                window.Lock(1)
                window.Put(np.ones(1, int), 1)
                window.Unlock(1)
            assert taken[path] == 1
    window.Free()
    assert own == comm.rank


@on_ranks(2, transports=("tcp",))
def test_a_write_carries_its_flush_once_single_writes_are_flushed(comm):
    window, own, displacement = make_window(comm, "dynamic", 10)
    comm.Barrier()
    if comm.rank == 0:
        window.Lock(1)
        with paths_taken() as taken:
            for writes in (1, 1, 1, 3, 1):
                for _ in range(writes):
                    window.Accumulate(np.ones(1, int), 1, displacement(1, 0))
                window.Flush(1)
        assert taken["write_and_flush"] == 3
        window.Put(np.full(1, 5), 1, displacement(1, 10))
        with raises(MPI.ERR_RMA_RANGE):
            window.Flush(1)
        window.Put(np.full(1, 5), 1, displacement(1, 1))
        window.Flush(1)
    comm.Barrier()
    assert comm.rank == 0 or list(own[:3]) == [7, 5, 0]
    if comm.rank == 0:
        window.Unlock(1)
    window.Free()


@on_ranks(2, served_on_node=0)
def test_the_paths_on_a_node(comm):
    for flavour, paths in (("allocate", {}), ("shared", {}), ("create", {"put": 1, "get": 1, "kernel_copy": 2})):
        window, _, _ = make_window(comm, flavour, 10)
        comm.Barrier()
        with paths_taken() as taken:
            window.Lock(1 - comm.rank)
            window.Put(np.ones(5, int), 1 - comm.rank)
            window.Get(np.ones(5, int), 1 - comm.rank)
            window.Unlock(1 - comm.rank)
        taken.pop("background_turn", None)
        assert taken == paths
        assert len(window.Shared_query(1 - comm.rank)[0]) == (0 if paths else 80)
        window.Free()


@on_ranks(2, transports=("sm", "tcp"))
def test_an_access_outside_the_window_or_an_epoch_writes_nothing(comm):
    spread = MPI.LONG.Create_vector(9000, 1, 2).Commit()
    for flavour in FLAVOURS:
        window, own, displacement = make_window(comm, flavour, 10_000)
        data = np.ones(9000, int)
        for rank in range(comm.size):
            with raises(MPI.ERR_RMA_SYNC):
                window.Put(data, rank, displacement(rank, 0))
            for call in (window.Put, window.Get, window.Accumulate):
                for index, *shape in ([-1], [1001], [1 << 40], [0, 1, spread]):
                    with raises(MPI.ERR_RMA_RANGE):  # only its owner knows what a dynamic window holds
                        window.Lock(rank)
                        try:
                            call(data, rank, (displacement(rank, index), *shape))
                        finally:
                            window.Unlock(rank)
        for call in (functools.partial(window.Unlock, 0), window.Unlock_all, window.Complete, window.Wait):
            with raises(MPI.ERR_RMA_SYNC):
                call()
        window.Fence()
        with raises(MPI.ERR_RANK):
            window.Put(data, 2)
        with raises(MPI.ERR_OP):
            window.Accumulate(np.ones(1), 0, op=MPI.BAND)
        with raises(MPI.ERR_TYPE):
            window.Accumulate(np.ones(1), 0, (0, 1, MPI.LONG))
        with raises(MPI.ERR_TRUNCATE):
            window.Put(data, 0, (0, 1, MPI.LONG))
        window.Fence(MPI.MODE_NOSUCCEED)
        with raises(MPI.ERR_RMA_SYNC):
            window.Put(data, 0, displacement(0, 0))
        window.Free()
        assert not own.any() and data.all()


@on_ranks(2, transports=("sm", "tcp"))
def test_a_datatype_may_span_attached_regions_until_one_is_detached(comm):
    window, regions = MPI.Win.Create_dynamic(comm=comm), [np.zeros(1, int) for _ in range(300_000 if comm.rank else 1)]
    for region in regions:
        window.Attach(region)
    with raises(MPI.ERR_RMA_ATTACH):
        window.Attach(regions[0])
    addresses = comm.bcast([MPI.Get_address(region) for region in regions], 1)
    target = (0, 1, MPI.LONG.Create_hindexed_block(1, addresses).Commit())  # its description takes two frames
    window.Fence()
    if comm.rank == 0:
        window.Put(np.arange(len(addresses)), 1, target)
    window.Fence()
    window.Detach(regions[-1])
    window.Fence()
    if comm.rank == 0:
        window.Put(np.zeros(len(addresses), int), 1, target)
        with raises(MPI.ERR_RMA_RANGE):
            window.Fence()
    else:
        window.Fence()
    window.Free()
    assert np.concatenate(regions).tolist() == list(range(len(regions)))


@on_ranks(3)
def test_every_rank_hears_that_one_has_no_part(comm):
    for make in (MPI.Win.Allocate, MPI.Win.Allocate_shared):
        for size, unit, error in ((-1, 1, MPI.ERR_SIZE), (8, 0, MPI.ERR_DISP), (1 << 60, 1, MPI.ERR_NO_MEM)):
            with raises(error):
                make(*((size, unit) if comm.rank == 1 else (8, 1)), comm=comm)


@pytest.mark.parametrize("transport", ["sm", "tcp"])
def test_a_circle_of_lock_waits_is_a_deadlock(lab, transport):
    def program(comm):
        window = MPI.Win.Allocate(8, comm=comm)
        window.Lock(comm.rank)
        comm.Barrier()
        window.Lock(1 - comm.rank)

    result = lab.pyrte("-n", 2, "--transports", transport, program).result()
    assert result.returncode == 1 and "deadlock" in result.stderr
    assert "rank 0: in Win.Lock, waiting for the lock on rank 1" in result.stderr


@pytest.mark.parametrize("transport", ["sm", "tcp"])
@pytest.mark.parametrize("killed", [False, True])
def test_a_dead_holder_is_reported(lab, transport, killed):
    def program(comm, killed):
        window = MPI.Win.Allocate(8, comm=comm)
        if comm.rank == 2:
            window.Lock(0)
        comm.Barrier()
        if comm.rank == 1:
            window.Lock(0)
        elif comm.rank == 2 and killed:
            os.kill(os.getpid(), signal.SIGKILL)

    result = lab.pyrte("-n", 3, "--transports", transport, lab.script(program, killed)).result()
    assert result.returncode and ("rank 2" if killed else "the lock on rank 0") in result.stderr, result.stderr


@on_ranks(2, transports=("sm", "tcp"))
def test_an_interrupted_lock_is_not_left_held(comm):
    window = MPI.Win.Allocate(8, comm=comm)
    if comm.rank == 0:
        window.Lock(0)
    comm.Barrier()
    if comm.rank == 1:
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        with pytest.raises(KeyboardInterrupt):
            window.Lock(0)
    comm.Barrier()
    for _ in range(2):
        if comm.rank == 0:
            window.Unlock(0)
            window.Lock(0)
    window.Free()


@on_ranks(4, transports=("sm", "tcp"), background_progress=False)
def test_an_owner_may_fill_what_it_has_allocated_before_its_next_call(comm):
    window = MPI.Win.Allocate(8, comm=comm)
    own = np.frombuffer(window, int)
    if comm.rank == 0:
        time.sleep(0.2)
        own[0] = 100
    window.Lock(0, MPI.LOCK_SHARED)
    window.Accumulate(np.ones(1, int), 0)
    window.Unlock(0)
    window.Free()
    assert comm.rank or own == 104


def test_a_rank_that_has_finished_still_serves_its_window(lab):
    def program(comm):
        window = MPI.Win.Create(np.full(1, comm.rank + 5), comm=comm)
        if comm.rank == 0:
            eventually(Path("leaving").exists)
            time.sleep(1.5)
            window.Lock(1)
            window.Get(value := np.zeros(1, int), 1)
            window.Unlock(1)
            assert value == 6
        Path("leaving").touch()

    lab.run(2, "--transports", "tcp", program)
    lab.run(2, "--transports", "tcp", "sh", "-c", '"$@"; exit', "sh", sys.executable, program)
