"""--profile and --profile-file, on programs with planted delays."""

import json
import os
import random
import re
import shutil
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from harness import PYRTE, require, require_programs

from pyrte import MPI
from pyrte._engine import FAULT_NAMES
from pyrte.daemon.profile import summary, tallies

UNITS = {"s": 1, "ms": 1e-3, "us": 1e-6}
DELAY = 0.8


class SlowToPickle:
    def __reduce__(self):
        time.sleep(DELAY)
        return int, ()


def planted(comm, seed):
    """Each rank also times its calls itself, so that the test does not depend on how busy the machine is."""
    draw, seconds = random.Random(seed), {}
    late, sender, receiver, pickler = draw.randrange(comm.size), *draw.sample(range(comm.size), 2), draw.randrange(3)
    for _ in range(12):
        comm.Allreduce(np.ones(3), np.ones(3))  # connections and boards
    MPI.Pcontrol(0)
    comm.Barrier()
    MPI.Pcontrol(1)
    for _ in range(4):
        time.sleep(DELAY / 4 * (comm.rank == late))
        start = time.monotonic()
        comm.Allreduce(np.ones(2), np.ones(2))
        seconds["collective"] = seconds.get("collective", 0) + time.monotonic() - start
    start = time.monotonic()
    if comm.rank == sender:
        time.sleep(DELAY)
        comm.send("late", receiver)
    elif comm.rank == receiver:
        comm.recv()
        seconds["send"] = time.monotonic() - start
    MPI.Pcontrol(0)
    comm.Barrier()
    MPI.Pcontrol(1)
    if comm.rank == pickler:
        start = time.monotonic()
        request = comm.isend(SlowToPickle(), pickler)
        seconds["pickle"] = time.monotonic() - start
        comm.recv(source=pickler), request.wait()
    print(json.dumps([late, sender, receiver, pickler, seconds]))


def place_of(script, text):
    (line,) = (number for number, line in enumerate(script.read_text().splitlines(), 1) if text in line)
    return rf"\S*{script.name}:{line}"


def seconds_in(pattern, text):
    found = re.search(pattern.replace("TIME", r"([\d.]+) (s|ms|us)"), text)
    assert found, text
    return float(found[1]) * UNITS[found[2]]


def check_planted(script, result):
    reports = [json.loads(line) for line in result.stdout.splitlines()]
    late, sender, receiver, pickler, _ = reports[0]
    allreduce, send, recv, isend = (
        place_of(script, text) for text in ("Allreduce(np.ones(2)", "send('late'", "comm.recv()", "isend(")
    )
    for kind, pattern in {
        "collective": f"rank {late} was last to reach Allreduce at {allreduce}, and kept the others waiting TIME",
        "send": f"rank {sender} was late for send at {send}, and kept rank {receiver} waiting TIME in recv at {recv}",
        "pickle": f"rank {pickler} spent TIME pickling in isend at {isend}",
    }.items():
        measured = max(report[-1].get(kind, 0) for report in reports)
        assert seconds_in(pattern, result.stderr) == pytest.approx(measured, rel=0.1), result.stderr


@pytest.mark.parametrize(
    ("ranks", "transport", "tuning"),
    [(3, "sm", ""), (7, "tcp", "oversubscribed=0"), (6, "sm", "oversubscribed=0,flat_ranks=2")],
)
def test_the_summary_names_what_was_planted(lab, ranks, transport, tuning):
    script = lab.script(planted, ranks)
    job = lab.pyrte("-n", ranks, "--transports", transport, "--profile", script, env={"PYRTE_TUNING": tuning})
    check_planted(script, job.succeed())


@pytest.mark.cluster
def test_on_four_nodes_whose_clocks_disagree(lab, cluster):
    require(Path("/proc/self/ns/time").exists(), "needs time namespaces")
    script, trace = lab.script(planted, 1), lab.folder / "trace.json"
    skewed = ["sh", "-c", 'exec unshare --time --fork --monotonic "$((SLURM_NODEID * 5000))" "$@"', "sh"]
    command = ["srun", "-N4", "-n8", "-m", "cyclic", *skewed, *PYRTE, "--profile-file", trace, script]
    check_planted(script, cluster.start(lab, *command).succeed())
    ends = {event["pid"]: event["ts"] + event["dur"] for event in calls_in(trace) if event["name"] == "Allreduce"}
    assert len(ends) == 8 and max(ends.values()) - min(ends.values()) < 1e6


def calls_in(trace):
    return [event for event in json.loads(trace.read_text())["traceEvents"] if event["ph"] == "X"]


def every_kind_of_call(comm):
    other, data = 1 - comm.rank, np.ones(125)
    MPI.Request.Waitall([comm.Isend(data, other), comm.Irecv(np.ones(125), other)])
    comm.Gatherv(data, [np.ones(250), [125, 125]], root=0)
    window = MPI.Win.Allocate(1000, comm=comm)
    window.Lock(other), window.Put(data, other), window.Unlock(other), window.Free()
    file = MPI.File.Open(comm, "data", MPI.MODE_CREATE | MPI.MODE_WRONLY)
    file.Write_at_all(1000 * comm.rank, data), file.Close()
    thread = threading.Thread(target=lambda: comm.Split(0).Barrier())
    thread.start(), thread.join()
    if not os.fork():
        with pytest.raises(MPI.Exception):
            comm.Barrier()
        os._exit(0)
    assert os.wait()[1] == 0
    MPI.Pcontrol(0)
    comm.bcast(None)
    assert comm.Send.__name__ == "Send" and comm.Get_rank() == comm.rank


def test_the_trace_has_each_call_once_with_its_bytes(lab):
    lab.run(2, "--profile-file", "trace.json", every_kind_of_call)
    calls = [event for event in calls_in(lab.folder / "trace.json") if event["pid"] == 1]
    assert [event["name"] for event in calls] == [
        *("Isend", "Irecv", "Waitall", "Gatherv", "Win.Allocate", "Win.Lock", "Win.Put", "Win.Unlock", "Win.Free"),
        *("File.Open", "File.Write_at_all", "File.Close", "Split", "Barrier"),
    ]
    sizes = {event["name"]: event["args"]["bytes"] for event in calls}
    assert [sizes[name] for name in ("Isend", "Irecv", "Gatherv", "Win.Put", "File.Write_at_all")] == [1000] * 5
    assert [event["tid"] for event in calls[-3:]] == [0, 1, 1]
    assert all(event["args"]["at"].startswith("app1.py:") for event in calls)


def late_for_others(comm):
    window, mine = MPI.Win.Allocate(8, comm=comm), comm.rank == 0
    comm.Barrier()
    if mine:
        window.Lock(0)
    comm.Barrier()
    time.sleep(0.4 * mine)
    if not mine:
        window.Lock(0)
    window.Unlock(0)
    comm.Barrier()
    time.sleep(0.4 * mine)
    comm.Recv(np.ones(1), 1) if mine else comm.Ssend(np.ones(1), 0)
    time.sleep(0.4 * mine)
    comm.send(None, 1) if mine else comm.mprobe().recv()


def test_a_lock_a_late_receiver_and_a_probe(lab):
    text = lab.pyrte("-n", 2, "--profile", late_for_others).succeed().stderr
    for fault, call in (("held a window's lock", "Win.Lock"), ("was late to receive", "Ssend"), ("send at", "mprobe")):
        assert re.search(f"rank 0 .*{fault}.* kept rank 1 waiting .* in {call} at", text), text


def stuck(comm, how):
    comm.Barrier()
    if comm.rank == 0:
        comm.recv()
    time.sleep(1)
    print("stuck", flush=True)
    if how == "raises":
        raise ValueError("planted")
    if how == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(100)


@pytest.mark.parametrize("how", ["raises", "killed", "interrupted"])
def test_a_job_that_ends_badly_has_a_profile_with_the_call_that_never_returned(lab, how):
    job = lab.pyrte("-n", 2, "--profile", lab.script(stuck, how))
    assert job.line() == "stuck"
    if how == "interrupted":
        job.send_signal(signal.SIGINT)
    result = job.result()
    assert result.returncode and "profile of 2 ranks" in result.stderr
    assert seconds_in(r"0: TIME +1 .*recv at", result.stderr) > 0.5
    assert int(re.search(r"waiting (\d+)%", result.stderr)[1]) > 10


def many_calls(comm):
    for _ in range(150_000):
        comm.Iprobe()
    comm.sendrecv(SlowToPickle(), 0)


def test_the_timeline_keeps_the_longest_calls_and_says_what_it_lacks(lab):
    text = lab.pyrte("-n", 1, "--profile-file", "trace.json", many_calls).succeed().stderr
    calls = calls_in(lab.folder / "trace.json")
    assert len(calls) == 100_000 and calls[-1]["name"] == "sendrecv"
    assert "150,000" in text and "lacks 50,001 others" in text


def test_a_program_that_keeps_compiling_code(lab):
    program = "from mpi4py import MPI\nfor n in range(20_000): exec('\\n' * (n % 5000) + 'MPI.COMM_WORLD.Barrier()')"
    assert "other calls" in lab.pyrte("-n", 1, "--profile", "-c", program).succeed().stderr


def test_ten_thousand_ranks_fill_one_screen():
    draw, total = random.Random(1), None
    for vpid in range(10_000):
        sites = [
            {"id": line, "label": b"Allreduce %d %s.py" % (line, b"long/" * 30), "calls": 10**7, "bytes": 10**12}
            | {"seconds": 9.0, "waiting": 5.0, "pickling": 2.0}
            for line in draw.sample(range(1, 50), 3)
        ]
        blame = {"site": 0, "fault": draw.choice(list(FAULT_NAMES)), "culprit": draw.randrange(10_000)}
        blames = [blame | {"culprit_site": 0, "seconds": 5.0}]
        ledger = {"started": 0, "seconds": 40.0, "in_calls": 27.0, "sites": sites, "blames": blames, "events": b""}
        total = tallies.add(total, tallies.of_rank(vpid, ledger))
    lines = summary.lines(total, 10_000)
    assert len(lines) <= 22 and lines[1] == "  computing 32%, waiting 38%, transferring 15%, pickling 15%"
    tallies.trim(total)
    assert len(total["blames"]) == tallies.MOST_BLAMES


def test_a_job_without_mpi_and_a_file_that_cannot_be_written(lab):
    assert "there is no profile" in lab.pyrte("-n", 2, "--profile", "true").succeed().stderr
    result = lab.pyrte("-n", 2, "--profile-file", "gone/p.html", "-c", "from mpi4py import MPI").result()
    assert result.returncode == 1 and "profile of 2 ranks" in result.stderr and "cannot write" in result.stderr


def test_plain_python_is_profiled_by_the_variable(lab):
    program = "from pyrte import MPI; MPI.COMM_WORLD.Barrier()"
    assert "Barrier at" in lab.start(sys.executable, "-c", program, env={"PYRTE_PROFILE": "1"}).succeed().stderr


def test_a_browser_draws_the_page_and_names_stay_text(lab):
    require_programs("chromium")
    folder = lab.folder / "<b>\x1b[31m<" / "script><img src=x>"
    folder.mkdir(parents=True)
    (script := folder / "a.py").write_text("from mpi4py import MPI\nMPI.COMM_WORLD.Barrier()\n")
    assert "\x1b" not in lab.pyrte("-n", 3, "--profile-file", "p.html", script).succeed().stderr
    flags = [
        "--headless",
        "--disable-gpu",
        f"--user-data-dir={lab.folder}/browser",
        *["--no-sandbox"] * (not os.geteuid()),
    ]
    offline = ["unshare", "--net", *["--map-current-user"] * bool(os.geteuid())]
    page = lab.start(*offline, shutil.which("chromium"), *flags, "--dump-dom", lab.folder / "p.html").succeed().stdout
    shown = re.sub(r"<script.*?</script>", "", page, flags=re.S)
    assert "<img" not in shown and "<b>" not in shown and "Bytes sent from each row" in shown
    assert re.search(r'<p id="legend"><span[^>]*>Barrier at &lt;b&gt;.*&lt;/script&gt;&lt;img src=x&gt;/a.py:2', shown)
    assert re.search(r'<canvas id="rows"[^>]* height="84"', shown)
