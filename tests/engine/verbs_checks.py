"""The engine over real verbs. `tox -e verbs` runs this file in the virtual machine of on_soft_roce.sh.

Starting a job takes many seconds there, so the suite's programs share a few jobs, and the others import little.
"""

import importlib
import mmap
import resource
import subprocess
from pathlib import Path

import pytest
from harness import PYRTE
from paths_taken import paths_taken
from rdma_checks import SIZE, pattern, read_by_rdma

import pyrte
from pyrte import MPI
from pyrte._engine import count_paths

AS_ANY_USER = ["setpriv", "--bounding-set", "-ipc_lock", "--inh-caps", "-ipc_lock"]  # root may pin any amount
BETWEEN_NODES = ["-n", 2, "--transports", "^sm"]
NO_VARIABLES = {"FI_PROVIDER": None}
# The first two take minutes under emulation, and the others count on something happening within a second.
LEFT_OUT = (
    "test_a_flood_is_held_back",
    "test_a_datatype_may_span_attached_regions_until_one_is_detached",
    "test_a_blocked_rank_sleeps_and_lets_other_threads_run",
    "test_an_interrupted_lock_is_not_left_held",
)


def run_programs(comm, modules):
    """Each program that the suite runs over a network on so many ranks, with the engine's usual thresholds."""
    for module in modules:
        before = count_paths()
        for name, test in vars(importlib.import_module(module)).items():
            fits = comm.size in getattr(test, "counts", ()) and {"ofi", "tcp"} & {*test.transports} and not test.tuning
            if fits and name not in LEFT_OUT:
                start = MPI.Wtime()
                test.program(comm.Dup())
                comm.Barrier()
                comm.rank or print(f"{name} passed in {MPI.Wtime() - start:.0f} s", flush=True)
        read = comm.allreduce(count_paths()["rdma_bytes"] - before["rdma_bytes"])
        assert read > SIZE, f"{module} moved only {read} bytes by RDMA"
    assert {path.transport for path in pyrte.connections() if path.rank != comm.rank} == {"ofi"}


@pytest.mark.parametrize(
    ("ranks", "modules"),
    [
        (2, ["test_fabric", "test_messages"]),
        (2, ["test_collectives", "test_windows"]),
        (3, ["test_collectives"]),
    ],
    ids=str,
)
def test_the_suite(lab, ranks, modules):
    words = ["-n", ranks, "--transports", "^sm", "--preload", "numpy,pytest"]
    print(lab.pyrte(*words, lab.script(run_programs, modules), env=NO_VARIABLES).succeed(200).stdout)


def show_path(comm):
    comm.sendrecv(None, 1 - comm.rank)
    if comm.rank == 0:
        print(*(f"{path.transport} {path.interface}" for path in pyrte.connections() if path.state == "used"))


def pinned():
    return int(Path("/proc/self/status").read_text().partition("VmPin:")[2].split()[0]) << 10


@pytest.mark.parametrize(
    ("words", "path"),
    [
        (["--interfaces", "^ib0"], "ofi rxe1"),
        (["--transports", "^sm,ofi"], "tcp lo"),
    ],
    ids=str,
)
def test_verbs_is_chosen_unless_it_is_left_out(lab, words, path):
    result = lab.pyrte(*BETWEEN_NODES, *words, show_path, env=NO_VARIABLES).succeed()
    assert (result.stdout, result.stderr) == (f"{path}\n", "")


@pytest.mark.parametrize("cached", [False, True])
def test_keys_end_with_their_message_and_only_a_wanted_cache_keeps_memory_open(lab, cached):
    def program(comm, cached):
        comm.Barrier()
        before, memory = pinned(), bytearray(4 * SIZE)
        for seed in range(3):
            read_by_rdma(comm, memory, seed)
            assert (pinned() - before) // SIZE == 4 * comm.rank * cached

        # A cache has all of rank 1's buffer, but an offer of a part opens just that part.
        if comm.rank:
            request = comm.Isend(memoryview(memory)[:SIZE], 0)
            assert (pinned() - before) // SIZE == 1 + 4 * cached
        comm.Barrier()
        request.Wait() if comm.rank else comm.Recv(bytearray(SIZE), 1)
        assert comm.rank == 0 or (pinned() - before) // SIZE == 4 * cached

        # Memory that cannot be written cannot be registered by this provider.
        Path(f"file{comm.rank}").write_bytes(pattern(5))
        with open(f"file{comm.rank}") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as constant:
            comm.Sendrecv(constant, 1 - comm.rank, 0, memory)
        assert memory[:SIZE] == pattern(5)

    variables = NO_VARIABLES | {"FI_MR_CACHE_MAX_COUNT": "100" if cached else None}
    lab.pyrte(*BETWEEN_NODES, lab.script(program, cached), env=variables).succeed()


def test_what_ulimit_does_not_let_a_rank_pin_is_copied(lab):
    def program(comm):
        comm.Barrier()
        for seed in range(20):  # more in all than may stay pinned
            read_by_rdma(comm, globals().setdefault(f"kept{seed}", bytearray(SIZE)), seed)
        # Each side in turn has too little left, once the limit is lowered under it.
        limits = resource.getrlimit(resource.RLIMIT_MEMLOCK)
        for short in range(2):
            memory = bytearray(2 * SIZE if comm.rank else pattern(short, 2 * SIZE))
            resource.setrlimit(resource.RLIMIT_MEMLOCK, (SIZE, limits[1]) if comm.rank == short else limits)
            with paths_taken() as taken:
                comm.Recv(memory, 0) if comm.rank else comm.Send(memory, 1)
            assert memory == pattern(short, 2 * SIZE) and taken["stream"] == 1 - comm.rank and not taken["rdma_bytes"]

            window, arrived = MPI.Win.Create(own := bytearray(2 * SIZE), comm=comm), bytearray(2 * SIZE)
            with paths_taken() as taken:
                window.Lock(1 - comm.rank)
                window.Put(memory, 1 - comm.rank)
                window.Flush(1 - comm.rank)
                window.Get(arrived, 1 - comm.rank)
                window.Unlock(1 - comm.rank)
            window.Free()
            assert own == arrived == memory and taken["window_message"] == 2 and not taken["rdma_bytes"]

    lab.start(*AS_ANY_USER, "prlimit", f"--memlock={48 << 20}", *PYRTE, *BETWEEN_NODES, program).succeed()


def test_with_too_small_a_ulimit_tcp_takes_over(lab):
    limit = 8192  # systemd's default
    result = lab.start(*AS_ANY_USER, "prlimit", f"--memlock={limit << 10}", *PYRTE, *BETWEEN_NODES, show_path).succeed()
    assert result.stdout == "tcp lo\n" and result.stderr.count("\n") == 1
    assert f"`ulimit -l` is {limit}," in result.stderr and "goes on over TCP" in result.stderr


def test_a_card_that_is_down_is_passed_over(lab):
    subprocess.run(["ip", "link", "set", "ib0", "down"], check=True)
    try:
        assert lab.pyrte(*BETWEEN_NODES, show_path).succeed().stdout == "ofi rxe1\n"
    finally:
        subprocess.run(["ip", "link", "set", "ib0", "up"], check=True)
