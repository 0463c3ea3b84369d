"""The program that each contestant launches. Rank 0 prints one line of JSON per sample, and one per result."""

import ctypes
import json
import mmap
import os
import sys
import time

if os.environ.get("BENCHMARK_REFUSE_PEERS"):
    ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)  # PR_SET_DUMPABLE: process_vm_readv now fails, as between containers

import cases
import everyday_cases
import file_cases
import mpi4_cases
import package_cases
from fingerprint import fingerprint
from mpi4py import MPI

CASES = vars(cases) | vars(everyday_cases) | vars(file_cases) | vars(mpi4_cases) | vars(package_cases)
BATCH_SECONDS = 0.015
BATCHES = 5
PROBE_TRIPS = 1500


class Probe:
    """The time that a cache line takes between the two ranks, through a file and without any MPI."""

    def __init__(self, path, first):
        with open(path, "r+b") as file:
            self.words = memoryview(mmap.mmap(file.fileno(), 4096)).cast("q")
        self.mine, self.theirs = (0, 32) if first else (32, 0)
        self.turn = 0

    def __call__(self):
        words, mine, theirs, start = self.words, self.mine, self.theirs, 0
        for turn in range(self.turn + 1, self.turn + PROBE_TRIPS + 2):
            if mine == 0:
                words[mine] = turn
            while words[theirs] != turn:
                pass
            if mine:
                words[mine] = turn
            start = start or time.perf_counter()
        self.turn = turn
        return (time.perf_counter() - start) / PROBE_TRIPS / 2


def time_batches(comm, run, probe):
    def timed(count):
        comm.Barrier()
        start = time.perf_counter()
        run(count)
        return comm.allreduce(time.perf_counter() - start, MPI.MAX)

    count = 1
    while (seconds := timed(count)) < BATCH_SECONDS / 3:
        count *= 4
    count = max(1, round(count * BATCH_SECONDS / seconds))
    for _ in range(BATCHES):
        before = probe()
        yield timed(count) / count, before, probe()


def first_results(comm, run):
    """Of the first repetition: how many follow depends on the contestant's speed."""
    comm.Barrier()
    results = run(1)
    comm.Barrier()  # other ranks' puts have arrived
    return comm.gather(fingerprint(results))


def waiting(comm):
    """The CPU time that a rank uses while it waits a second."""
    comm.Barrier()
    start = time.process_time()
    if comm.rank == 1:
        time.sleep(1)
    comm.Barrier()
    yield time.process_time() - start, 0, 0


def spawning(comm, count):
    start = time.perf_counter()
    code = "from mpi4py import MPI; MPI.Comm.Get_parent().Disconnect()"
    children = comm.Spawn(sys.executable, ["-c", code], count)
    seconds = time.perf_counter() - start
    children.Disconnect()
    yield seconds, 0, 0


def main(probe_file, rows, role="alone"):
    """A `role` of "host" or "guest" is one side of two jobs that meet."""
    comm, other = MPI.COMM_WORLD, {}
    first = comm.rank == 0 and role != "guest"
    if role != "alone":
        if role == "host":
            MPI.Publish_name(probe_file, port := MPI.Open_port())
            inter = comm.Accept(port)
        else:
            inter = comm.Connect(__import__("pyrte").lookup(probe_file, 30))
        comm, other = inter.Merge(not first), {"comm": inter, "other": "child" if first else "parent"}
    if cpus := os.environ.get("BENCHMARK_CPUS"):  # each test node sees all CPUs, and would bind its rank to the first
        comm = comm.Split(comm.rank // 2) if comm.size > 2 else comm
        if MPI.COMM_WORLD.rank >= 2:  # it is only there so that the job has a second node
            return
        assert len(set(comm.allgather(os.uname().nodename))) == int(os.environ["BENCHMARK_NODES"]), "misplaced"
        os.sched_setaffinity(0, [int(cpus.split()[comm.rank])])
    probe = Probe(probe_file, first) if comm.size == 2 else float
    for label, case, argument in json.loads(rows):
        if case == "waiting":
            samples = waiting(comm)
        elif case == "spawning":
            samples = spawning(comm, argument)
        else:
            run = cases.ping_pong(size=argument, **other) if other else CASES[case](comm, argument)
            results = first_results(comm, run)
            if first:
                print(json.dumps({label: results}), flush=True)
            samples = time_batches(comm, run, probe)
        for sample in samples:
            if first:
                print(json.dumps([label, *sample]), flush=True)


main(*sys.argv[1:])
