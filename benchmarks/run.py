"""Install the peers, run the same mpi4py programs under pyrte and each of them in turns, and print the ratios.

A virtual machine's CPUs may move between near and far cores, so each sample is labelled by the time that a cache
line took just before and after it, and only samples of one kind are compared.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from contestants import everyone, two_builds
from table import ROWS

HERE = Path(__file__).resolve().parent
RANKS = {"crowded": 8, "spawn": 1, "jobs": 1}
FAR = 1.7  # times the quickest probe
ISOLATED = "BENCHMARK_ISOLATED"


def isolate():
    """Start again in a network namespace that has only loopback, where the system allows that."""
    unshare = ["unshare", "--net", *["--map-root-user"] * (os.geteuid() != 0)]
    if ISOLATED not in os.environ and subprocess.run([*unshare, "ip", "link"], capture_output=True).returncode == 0:
        os.environ[ISOLATED] = "1"
        os.execvp("unshare", [*unshare, "sh", "-c", 'ip link set lo up && exec "$@"', "sh", sys.executable, *sys.argv])


def start_to_exit(contestant, row):
    command = contestant.command(row.argument, "-c", "from mpi4py import MPI; MPI.COMM_WORLD.Barrier()")
    for _ in range(3 if row.argument == 2 else 1):
        start = time.perf_counter()
        if subprocess.run(["timeout", "120", *command], env=contestant.environment("start")).returncode == 0:
            yield row.label, time.perf_counter() - start, 0, 0


def measure(contestant, setting, rows, between_jobs=False):
    if setting == "start":
        return [sample for row in rows for sample in start_to_exit(contestant, row)]
    with tempfile.NamedTemporaryFile() as probe:
        probe.truncate(4096)
        program = [HERE / "measure.py", probe.name, json.dumps([row[:3] for row in rows])]
        prefix = ["timeout", "-k", "5", str(20 + 10 * len(rows))]
        if setting == "refused" and os.geteuid() == 0:
            prefix += ["setpriv", "--bounding-set", "-sys_ptrace"]
        options = {"env": contestant.environment(setting), "stdin": subprocess.DEVNULL, "text": True}
        if between_jobs:
            host, guest = (["taskset", "-c", str(cpu)] for cpu in sorted(os.sched_getaffinity(0))[:2])
            with subprocess.Popen([*prefix, *guest, *contestant.command(1, *program, "guest")], **options):
                job = subprocess.run(
                    [*prefix, *host, *contestant.command(1, *program, "host")], capture_output=True, **options
                )
        else:
            ranks = 2 if setting == "jobs" else RANKS.get(setting, 2)
            job = subprocess.run([*prefix, *contestant.command(ranks, *program)], capture_output=True, **options)
    if job.returncode:
        print(f"{contestant.name} failed in the setting '{setting}': {job.stderr.strip()[-300:]}", file=sys.stderr)
    return [json.loads(line) for line in job.stdout.splitlines() if line.startswith('["')]


def collect(contestants, rows, rounds):
    """label -> contestant -> [(seconds, probe before, probe after)]"""
    samples = defaultdict(lambda: defaultdict(list))
    for number in range(rounds):
        print(f"round {number + 1} of {rounds}", file=sys.stderr)
        for setting in dict.fromkeys(row.setting for row in rows):
            own = [row for row in rows if row.setting == setting]
            turns = [(one.name, one, False) for one in contestants]
            if setting == "jobs":
                turns = [("pyrte", contestants[0], True), ("one job", contestants[0], False)]
            for start in range(0, len(own), 10):  # short turns, so that all meet the same conditions
                for name, contestant, between_jobs in turns:
                    for label, *sample in measure(contestant, setting, own[start : start + 10], between_jobs):
                        samples[label][name].append(sample)
    return samples


def compare(row, by_contestant, threshold):
    """For "near", "far" or "": pyrte's median, the best peer's, and that peer."""
    medians = defaultdict(dict)
    for name, samples in by_contestant.items():
        kinds = defaultdict(list)
        for seconds, before, after in samples:
            if (before > threshold) == (after > threshold):
                kinds["far" if before > threshold else "near" if before else ""].append(seconds / row.per)
        for kind, times in kinds.items():
            medians[kind][name] = statistics.median(times)
    # Without a sample of every contestant, the best one might be the one that is missing.
    complete = {kind: own for kind, own in medians.items() if len(own) == len(by_contestant) > 1 and "pyrte" in own}
    return {kind: (own.pop("pyrte"), min(own.values()), min(own, key=own.get)) for kind, own in complete.items()}


def duration(seconds):
    return f"{seconds * 1e6:.3g} µs" if seconds < 0.9995e-3 else f"{seconds * 1e3:.4g} ms"


def report(rows, samples):
    """Prints a Markdown table, and returns each row's ratios."""
    probes = sorted(sample[1] for row in samples.values() for own in row.values() for sample in own if sample[1])
    threshold = FAR * probes[len(probes) // 50] if probes else 0
    print("| Case | pyrte | Best peer | Speed-up | On far cores | Goal |\n|---|---:|---:|---:|---:|---:|")
    ratios = {}
    for row in rows:
        found = compare(row, samples[row.label], threshold)
        if not found:
            print(f"| {row.label} | | | not measured | | {row.goal:g} |")
            continue
        ratios[row.label] = {kind: peer / own for kind, (own, peer, _) in found.items()}
        own, peer, name = found.get("near") or found.get("") or found["far"]
        near, far = ratios[row.label].get("near") or ratios[row.label].get(""), ratios[row.label].get("far")
        cells = [f"{ratio:.2f}" if ratio else "" for ratio in (near, far)]
        short = " (short)" * (min(ratios[row.label].values()) < row.goal)
        print(
            f"| {row.label} | {duration(own)} | {duration(peer)}, {name} | {' | '.join(cells)} | {row.goal:g}{short} |"
        )
    if probes:
        share = sum(probe > threshold for probe in probes) / len(probes)
        least, most = probes[len(probes) // 50], probes[-len(probes) // 50]
        print(f"\nProbe: {duration(least)} to {duration(most)}; {share:.0%} far.")
    return ratios


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="", help="only the rows that this regular expression finds")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--peers", type=Path, default=HERE.parent / "build" / "peers", help="where to install them")
    parser.add_argument("--plot", type=Path, help="also draw the ratios, with matplotlib")
    parser.add_argument("--against", type=Path, help="compare with the pyrte in this virtual environment instead")
    arguments = parser.parse_args()
    contestants = two_builds(arguments.against.resolve()) if arguments.against else everyone(arguments.peers.resolve())
    if ISOLATED not in os.environ and not arguments.against:
        for contestant in contestants:
            contestant.install()
    isolate()
    plot_file = arguments.plot and arguments.plot.resolve()
    os.chdir(HERE)  # where `-m pyrte` does not find the checkout
    rows = [row for row in ROWS if re.search(arguments.pattern, row.label)]
    ratios = report(rows, collect(contestants, rows, arguments.rounds))
    if plot_file:
        import plot

        plot.draw(rows, ratios, plot_file)


if __name__ == "__main__":
    main()
