"""What --profile adds to a call, and to a rank's memory: ten million calls with and without it, in turns."""

import subprocess
import sys
import tempfile

PROGRAM = """
import resource, time
from mpi4py import MPI

def loop(comm, data):
    for _ in range(5_000_000):
        comm.Send(data, 0)
        comm.Recv(data, 0)

start = time.perf_counter()
loop(MPI.COMM_WORLD, bytearray(8))
print((time.perf_counter() - start) / 10, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000)
"""

with tempfile.TemporaryDirectory() as folder:
    settings = {"off": [], "--profile": ["--profile"], "--profile-file": ["--profile-file", "trace.json"]}
    samples = {name: [] for name in settings}
    for _ in range(3):
        for name, flags in settings.items():
            command = [sys.executable, "-m", "pyrte", "-n", "1", *flags, "-c", PROGRAM]
            output = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout
            samples[name].append([float(word) for word in output.split()])
for name, own in samples.items():
    print(f"{name}: {min(own)[0]:.3f} µs a call, {min(own)[1]:.1f} MB")
