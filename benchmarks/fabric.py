"""Send and Recv over `ofi`, against libfabric's own fi_pingpong on the same provider, over loopback.

Run it as: python benchmarks/fabric.py [ROUNDS]. The two take turns, and each figure is the median of its rounds.
"""

import os
import socket
import statistics
import subprocess
import sys
import time

SIZES = [64, 1 << 10, 4 << 10, 16 << 10, 32 << 10, 64 << 10, 128 << 10, 256 << 10, 1 << 20, 4 << 20, 16 << 20]
ENVIRONMENT = os.environ | {"FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}
CPUS = sorted(os.sched_getaffinity(0))[:2]


def trips(size):
    return max(20, min(5000, (200 << 20) // size))


def in_ranks(size):
    from pyrte import MPI

    comm = MPI.COMM_WORLD
    os.sched_setaffinity(0, {CPUS[comm.rank % len(CPUS)]})
    out, back, peer = bytearray(size), bytearray(size), 1 - comm.rank
    for count in (2, trips(size)):
        start = time.perf_counter()
        for _ in range(count):
            if comm.rank:
                comm.Recv(back, peer)
            comm.Send(out, peer)
            if not comm.rank:
                comm.Recv(back, peer)
    if not comm.rank:
        print((time.perf_counter() - start) / count / 2 * 1e6)


def output(*command):
    return subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, timeout=60).stdout


def pyrte(size):
    launcher = [sys.executable, "-m", "pyrte", "-n", "2", "--bind-to", "none", "--transports", "ofi"]
    return float(output(*launcher, __file__, "--size", str(size)))


def fi_pingpong(size):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    words = ["fi_pingpong", "-p", "tcp", "-e", "rdm", "-d", "lo", "-S", str(size), "-I", str(trips(size))]
    server = ["taskset", "-c", str(CPUS[-1]), *words, "-B", port]
    with subprocess.Popen(server, env=ENVIRONMENT, stdout=subprocess.DEVNULL) as running:
        try:
            for _ in range(50):  # until the server listens
                time.sleep(0.1)
                if lines := output("taskset", "-c", str(CPUS[0]), *words, "-P", port, "127.0.0.1").splitlines():
                    return float(lines[-1].split()[-2])
        finally:
            running.kill()
    raise SystemExit("fi_pingpong did not run")


if __name__ == "__main__" and "--size" in sys.argv:
    in_ranks(int(sys.argv[-1]))
elif __name__ == "__main__":
    print("| Bytes | fi_pingpong, µs | pyrte, µs | Ratio |\n|---:|---:|---:|---:|")
    for size in SIZES:
        rounds = [(fi_pingpong(size), pyrte(size)) for _ in range(int(sys.argv[1]) if sys.argv[1:] else 5)]
        theirs, ours = map(statistics.median, zip(*rounds, strict=True))
        print(f"| {size:,} | {theirs:.1f} | {ours:.1f} | {ours / theirs:.2f} |", flush=True)
