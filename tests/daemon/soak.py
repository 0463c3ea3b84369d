"""Run many jobs, and kill one process of each at a random moment: python tests/daemon/soak.py [JOBS [SEED]]

No job may hang, print a wrong result, claim a success that it did not have, or leave a process behind.
"""

import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import Lab, eventually

PROGRAM = """
from mpi4py import MPI
comm = MPI.COMM_WORLD
for turn in range(12):
    size = 3 ** turn * 5
    data = bytearray([turn]) * size if comm.rank == turn % comm.size else bytearray(size)
    comm.Bcast(data, turn % comm.size)
    print("right" if comm.allreduce(data.count(turn)) == size * comm.size else "WRONG")
"""


def one_job(lab, script, draw, lifetime):
    """Returns what went wrong, or None."""
    ranks, transport = draw.randint(1, 5), draw.choice(("sm", "tcp"))
    number = draw.choice((signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT))
    job = lab.pyrte("-n", ranks, "--transports", transport, "--grace", 2, script)
    time.sleep(draw.uniform(0, lifetime))
    if victims := sorted(lab.processes()):
        try:
            os.kill(draw.choice(victims), number)
        except ProcessLookupError:
            pass
    what = f"{ranks} ranks over {transport}, {number.name}"
    try:
        result = job.result(20)
        eventually(lambda: not lab.processes(), 3)
    except subprocess.TimeoutExpired, AssertionError:
        return f"{what}: still running: {lab.processes()}"
    if "WRONG" in result.stdout or (result.returncode == 0 and result.stdout != "right\n" * 12 * ranks):
        return f"{what}: status {result.returncode} with the output {result.stdout!r} and {result.stderr!r}"
    return None


def run(lab, jobs, seed):
    script, draw = lab.script(PROGRAM), random.Random(seed)
    start = time.monotonic()
    lab.run(4, script)
    lifetime = time.monotonic() - start
    for _ in range(jobs):
        if problem := one_job(lab, script, draw, lifetime):
            return [problem]
    return []


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        lab, jobs = Lab(Path(folder)), int(sys.argv[1]) if len(sys.argv) > 1 else 1000
        try:
            problems = run(lab, jobs, int(sys.argv[2]) if len(sys.argv) > 2 else 0)
        finally:
            lab.close()
    sys.exit("\n".join(problems) or print(f"{jobs} jobs: no hang, no wrong result, no process left"))
