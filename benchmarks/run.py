"""Install the peers, run the same mpi4py programs under pyrte and each of them in turns, and print the ratios.

It fails if pyrte does, or if a result of pyrte's is that of no peer.

A virtual machine's CPUs may move between near and far cores, so each sample is labelled by the time that a cache
line took just before and after it, and only samples of one kind are compared.
"""

import argparse
import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import report
import two_nodes
from contestants import everyone, two_builds
from table import PACKAGES, ROWS

HERE = Path(__file__).resolve().parent
RANKS = {"five": 5, "crowded": 8, "spawn": 1}  # by setting, where they are not two
ON_CLUSTER = ("nodes", "delayed", "second node")
# Settings in which pyrte races itself: each contestant's name, and how it is launched.
VARIANTS = {"jobs": {"pyrte": "two jobs", "one job": ""}, "second node": {"pyrte": "idle node", "one node": "one node"}}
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


def measure(contestant, setting, rows, variant):
    """Returns the samples and the results that the job printed, and whether it succeeded."""
    if setting == "start":
        return [sample for row in rows for sample in start_to_exit(contestant, row)], True
    with tempfile.NamedTemporaryFile() as probe:
        probe.truncate(4096)
        program = [HERE / "measure.py", probe.name, json.dumps([row[:3] for row in rows])]
        prefix = ["timeout", "-k", "5", str(20 + 10 * len(rows))]
        nodes, ranks = {"idle node": (2, 3), "one node": (1, 2)}.get(variant, (2, RANKS.get(setting, 2)))
        if setting == "refused" and os.geteuid() == 0:
            prefix += ["setpriv", "--bounding-set", "-sys_ptrace"]
        elif setting in ON_CLUSTER:
            prefix = two_nodes.allocation(nodes, ranks) + prefix
        options = {"env": contestant.environment(setting), "stdin": subprocess.DEVNULL, "text": True}
        if variant == "two jobs":
            host, guest = (["taskset", "-c", str(cpu)] for cpu in sorted(os.sched_getaffinity(0))[:2])
            with subprocess.Popen([*prefix, *guest, *contestant.command(1, *program, "guest")], **options):
                job = subprocess.run(
                    [*prefix, *host, *contestant.command(1, *program, "host")], capture_output=True, **options
                )
        else:
            job = subprocess.run([*prefix, *contestant.command(ranks, *program)], capture_output=True, **options)
    if job.returncode:
        print(f"{contestant.name} failed in the setting '{setting}': {job.stderr.strip()[-600:]}", file=sys.stderr)
    return [json.loads(line) for line in job.stdout.splitlines() if line.startswith(('["', '{"'))], not job.returncode


class Race:
    def __init__(self, contestants):
        self.contestants = contestants
        self.samples = defaultdict(lambda: defaultdict(list))  # label -> contestant -> [(seconds, probe, probe)]
        self.results = defaultdict(lambda: defaultdict(set))  # label -> the ranks' fingerprints -> contestants
        self.failed_settings = set()

    def run_round(self, rows):
        for setting in dict.fromkeys(row.setting for row in rows):
            own = [row for row in rows if row.setting == setting]
            turns = [(name, self.contestants[0], variant) for name, variant in VARIANTS.get(setting, {}).items()]
            with two_nodes.cluster(setting == "delayed") if setting in ON_CLUSTER else contextlib.nullcontext():
                for start in range(0, len(own), 10):  # short turns, so that all meet the same conditions
                    for name, contestant, variant in turns or [(one.name, one, "") for one in self.contestants]:
                        self._note(name, setting, *measure(contestant, setting, own[start : start + 10], variant))

    def _note(self, name, setting, lines, succeeded):
        if name == "pyrte" and not succeeded:
            self.failed_settings.add(setting)
        for line in lines:
            if isinstance(line, dict):
                ((label, fingerprints),) = line.items()
                self.results[label][tuple(fingerprints)].add(name)
            else:
                self.samples[line[0]][name].append(line[1:])

    def faults(self):
        for setting in sorted(self.failed_settings):
            yield f"pyrte failed in the setting '{setting}'"
        for label, camps in self.results.items():
            # The peers disagree among themselves on the neighbours in a periodic grid of two.
            if len(camps) > 1 and ({"pyrte"} in camps.values() or sum("pyrte" in camp for camp in camps.values()) > 1):
                names = " against ".join(", ".join(sorted(camp)) for camp in camps.values())
                yield f"the results of '{label}' differ: {names}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for the groups or rows to run")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--peers", type=Path, default=HERE.parent / "build" / "peers", help="where to install them")
    parser.add_argument("--installed", action="store_true", help="use what is installed there as it is")
    parser.add_argument("--plot", type=Path, help="also draw the ratios, with matplotlib")
    parser.add_argument("--against", type=Path, help="compare with the pyrte in this virtual environment instead")
    arguments = parser.parse_args()
    rows = [row for row in ROWS if re.search(arguments.pattern, f"{row.group}: {row.label}")]
    if os.geteuid() and any(row.setting in ON_CLUSTER for row in rows):
        print("leaving out the rows with two nodes, which need root", file=sys.stderr)
        rows = [row for row in rows if row.setting not in ON_CLUSTER]
    contestants = two_builds(arguments.against.resolve()) if arguments.against else everyone(arguments.peers.resolve())
    if not (ISOLATED in os.environ or arguments.against or arguments.installed):
        for contestant in contestants:
            contestant.install(any(row.group == PACKAGES for row in rows))
    isolate()
    plot_file = arguments.plot and arguments.plot.resolve()
    os.chdir(HERE)  # where `-m pyrte` does not find the checkout
    race = Race(contestants)
    for number in range(arguments.rounds):
        print(f"round {number + 1} of {arguments.rounds}", file=sys.stderr)
        race.run_round(rows)
    outcomes = report.print_tables(rows, race.samples)
    if plot_file:
        import plot

        plot.draw(outcomes, plot_file)
    sys.exit("\n".join(race.faults()) or None)


if __name__ == "__main__":
    main()
