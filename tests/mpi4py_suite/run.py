"""Run mpi4py's own test suite, unedited, on pyrte. Fails if a case that gaps.txt does not list fails or is skipped.

    python tests/mpi4py_suite/run.py [--ranks 1,2,5,tcp] [FILE ...]

With --peer MPIEXEC the same cases also run on that MPI, and pyrte must pass 97% of those that pass there.
"""

import argparse
import fnmatch
import os
import re
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

VERSION = "4.1.2"
NEED_A_C_LIBRARY = {"cffi", "ctypes", "mpiapi"}
HERE = Path(__file__).resolve().parent
# Each rank keeps its own log, by the one means that every launcher has.
LOGGED = 'exec "$@" 2>"$0/${OMPI_COMM_WORLD_RANK:-$PMI_RANK}.log"'


def fetch_suite(folder):
    tests = folder / f"mpi4py-{VERSION}" / "test"
    if not tests.exists():
        download = ["download", "-q", "--no-deps", "--no-binary", "mpi4py", "-d", folder, f"mpi4py=={VERSION}"]
        subprocess.run([sys.executable, "-m", "pip", *download], check=True)
        with tarfile.open(folder / f"mpi4py-{VERSION}.tar.gz") as archive:
            archive.extractall(folder, [member for member in archive if "/test/" in member.name], filter="data")
    return tests


def outcomes_in(log):
    """case -> "ok", "skipped", "FAIL" or "ERROR", from unittest's verbose output."""
    outcomes = {}
    for name, owner, rest in re.findall(
        r"^(test\w*) \((\w+\.\w+)[\w.]*\)(.*?)(?=^test\w* \(|^={70}|^-{70}|\Z)", log, re.M | re.S
    ):
        words = re.findall(r"(?:\.\.\. |^)(ok|skipped|FAIL|ERROR)\b", rest, re.M)
        outcomes[f"{owner}.{name}"] = next((word for word in words if word != "ok"), "ok") if words else "ERROR"
    return outcomes


def run_file(launcher, python, tests, name, limit):
    """Each case's outcome. It is ok if some rank passes it and none fails it."""
    with tempfile.TemporaryDirectory() as logs:
        suite = [python, tests / "main.py", "--no-builddir", "-v", "-i", rf"^test_{name}\.py$"]
        suite += ["-x", "LibMPI"]  # two cases that load the MPI module as a C library, for which pyrte stops a job
        command = ["timeout", "-k", "5", str(limit), *launcher, "sh", "-c", LOGGED, logs, *suite]
        job = subprocess.run(command, cwd=tests, capture_output=True, text=True, env={**os.environ, "PYRTE_HOME": logs})
        texts = [path.read_text(errors="replace") for path in Path(logs).glob("*.log")]
    outcomes = {}
    for text in texts:
        for case, outcome in outcomes_in(text).items():
            outcomes[case] = max(outcomes.get(case, outcome), outcome, key=["skipped", "ok", "FAIL", "ERROR"].index)
    if not texts or not all(re.search(r"^Ran \d+ test", text, re.M) for text in texts):
        outcomes[f"test_{name}.(the job ended early)"] = "ERROR"
    return outcomes, "\n".join([job.stderr, *(text[text.find("=" * 70) :][:6000] for text in texts[:2])])


def read_gaps():
    lines = (line.partition("#")[0].split() for line in (HERE / "gaps.txt").read_text().splitlines())
    return [(words[0], words[1:]) for words in lines if words]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="*", help="as in p2p_buf; by default all that need no C library")
    parser.add_argument("--ranks", default="1,2,5,tcp", help="tcp is two ranks over TCP")
    parser.add_argument("--cache", type=Path, default=HERE.parents[1] / "build" / "mpi4py-suite")
    parser.add_argument("--peer", type=Path, help="an mpiexec that has a python with mpi4py and NumPy beside it")
    arguments = parser.parse_args()
    arguments.cache.mkdir(parents=True, exist_ok=True)
    tests, gaps, passed, failed = fetch_suite(arguments.cache.resolve()), read_gaps(), 0, 0
    for ranks in arguments.ranks.split(","):
        size = ["-n", "2" if ranks == "tcp" else ranks]
        launcher = [sys.executable, "-m", "pyrte", "--engine", "pyrte", *size]
        launcher += ["--transports", "tcp"] if ranks == "tcp" else []
        ours, theirs = {}, {}
        for name in arguments.files or sorted({path.stem[5:] for path in tests.glob("test_*.py")} - NEED_A_C_LIBRARY):
            outcomes, details = run_file(launcher, sys.executable, tests, name, 600)
            surprises = {
                case: outcome
                for case, outcome in outcomes.items()
                if outcome != "ok"
                and not any(fnmatch.fnmatch(case, pattern) and (not only or size[1] in only) for pattern, only in gaps)
            }
            ours |= outcomes
            failed += len(surprises)
            if surprises:
                print(
                    *(f"{ranks}: {outcome} {case}" for case, outcome in surprises.items()),
                    details,
                    sep="\n",
                    flush=True,
                )
            if arguments.peer:
                theirs |= run_file([arguments.peer, *size], arguments.peer.with_name("python"), tests, name, 600)[0]
        count = list(ours.values()).count("ok")
        passed += count
        print(f"{ranks}: {count} of {len(ours)} cases pass", flush=True)
        if wanted := [case for case, outcome in theirs.items() if outcome == "ok"]:
            short = [case for case in wanted if ours.get(case) != "ok"]
            print(
                f"{ranks}: {len(wanted) - len(short)} of the {len(wanted)} that pass on the peer; not",
                *short,
                flush=True,
            )
            failed += len(short) > 0.03 * len(wanted)
    print(f"{passed} passed, {failed} failed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
