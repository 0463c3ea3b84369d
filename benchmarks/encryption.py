"""What encryption costs: two ranks over loopback TCP, with it and without, beside OpenSSL's own figure."""

import subprocess
import sys
import time

SIZES = {8: 4000, 1024: 4000, 64 << 10: 500, 1 << 20: 40, 16 << 20: 4}  # bytes: round trips
REPEATS = 7


def ping_pong() -> None:
    """Print the time of each size, one way: the best of several runs."""
    from mpi4py import MPI

    comm = MPI.COMM_WORLD
    calls, peer = (comm.Recv, comm.Send) if comm.rank else (comm.Send, comm.Recv), 1 - comm.rank
    for size, rounds in SIZES.items():
        buffer, times = bytearray(b"x" * size), []
        for _ in range(REPEATS):
            start = time.perf_counter()
            for _ in range(rounds):
                calls[0](buffer, peer)
                calls[1](buffer, peer)
            times.append((time.perf_counter() - start) / rounds / 2)
        if comm.rank == 0:
            print(min(times))


def measure(encrypt: str) -> list[float]:
    job = [sys.executable, "-m", "pyrte", "-n", "2", "--transports", "tcp", "--encrypt", encrypt, __file__, "rank"]
    return [float(word) for word in subprocess.check_output(job).split()]


def main() -> None:
    print(f"{'bytes':>9} {'clear µs':>10} {'TLS µs':>10} {'added µs':>10} {'clear GB/s':>11} {'TLS GB/s':>9}")
    for size, clear, tls in zip(SIZES, measure("never"), measure("always"), strict=True):
        times = "".join(f" {seconds * 1e6:10.2f}" for seconds in (clear, tls, tls - clear))
        print(f"{size:9}{times} {size / clear / 1e9:11.2f} {size / tls / 1e9:9.2f}")
    speed = ["openssl", "speed", "-seconds", "1", "-bytes", "16384", "-evp", "aes-128-gcm"]
    thousands = subprocess.run(speed, capture_output=True, text=True, check=True).stdout.split()[-1]
    print(f"{' '.join(speed)}: {float(thousands.rstrip('k')) / 1e6:.2f} GB/s")


if __name__ == "__main__":
    ping_pong() if sys.argv[1:] == ["rank"] else main()
