"""What ranks see of the launcher's terminal, and what its user sees of their progress bars."""

import os
import signal
import subprocess
import sys
import time

import pyte
import pytest
from harness import PYRTE, require_root
from hypothesis import given
from hypothesis import strategies as st

from pyrte.daemon.screen import Screen


def sizes(comm):
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGWINCH])
    print("first", *os.get_terminal_size(1), *os.get_terminal_size(2), os.environ["TERM"])
    while os.get_terminal_size(1).lines != 40:
        signal.sigwait([signal.SIGWINCH])
    print("then", *os.get_terminal_size(1))


def follow_a_resize(terminal, tag):
    terminal.expect(f"first {100 - tag} 300 {100 - tag} 300 xterm", 2)
    terminal.resize(70, 40)
    assert terminal.finish() == 0 and terminal.text.count(f"then {70 - tag} 40") == 2


def test_ranks_see_the_size_that_their_tags_leave(lab, terminal):
    terminal.pyrte("-n", 2, "--tag-output", sizes)
    follow_a_resize(terminal, len("[0] "))


def test_the_size_on_other_nodes(lab, terminal, cluster):
    terminal.run("salloc", "-Q", "-N2", "sh", "-mc", '"$@"; exit $?', "sh", *PYRTE, sizes, cluster=cluster)
    follow_a_resize(terminal, 0)


def test_only_a_stream_that_leads_to_the_terminal_is_one(lab, terminal):
    code = "import os; os.write(1, b'a\\r\\nb\\r\\x1b[Ac\\n'); os.write(2, f'{os.isatty(1)} {os.isatty(2)}'.encode())"
    with open(lab.folder / "out", "wb") as out:
        terminal.pyrte("-n", 2, "-c", code, stdout=out)
    assert terminal.finish() == 0 and terminal.lines == ["False True"] * 2
    assert (lab.folder / "out").read_bytes() == b"a\r\nb\r\x1b[Ac\n" * 2


def test_ranks_get_pipes_once_the_node_has_no_terminals_left(lab, terminal):
    require_root()
    only_two = 'mount -t devpts -o newinstance,max=2 devpts /dev/pts; mount --bind /dev/pts/ptmx /dev/ptmx; exec "$@"'
    code = "import os; print(os.isatty(1), os.isatty(2))"
    wait = "; from mpi4py import MPI; MPI.COMM_WORLD.Barrier()"
    terminal.run("unshare", "--mount", "sh", "-ec", only_two, "sh", *PYRTE, "-n", 3, "-c", code + wait)
    assert terminal.finish() == 0 and sorted(terminal.lines) == ["False False", "True True", "True True"]


def test_no_output_is_lost_and_no_pager_waits(lab, terminal):
    terminal.pyrte("-n", 2, "-c", "help(len); print('x' * 20_000, end='')")
    assert terminal.finish() == 0
    assert terminal.received.count(b"x" * 20_000) == terminal.received.count(b"Return the number of items") == 2


def bars(comm, library, with_bar):
    """Each bar is redrawn every 10 ms, with no pause, until the test has seen the other rank's lines."""

    def redraw(update):
        while not os.path.exists("end"):
            update(41 + os.path.exists("go"))
            time.sleep(0.01)
        update(100)

    if comm.rank not in with_bar:
        while not os.path.exists("go"):
            time.sleep(0.01)
        for number in range(20):
            print("line", number)
            time.sleep(0.01)
    elif library == "tqdm":
        from tqdm import tqdm

        with tqdm(total=100, desc=f"bar{comm.rank}") as bar:
            redraw(lambda done: (setattr(bar, "n", done), bar.refresh()))
    else:
        from rich.progress import Progress

        with Progress(auto_refresh=False) as progress:
            tasks = [progress.add_task(f"{name}{comm.rank}", total=100) for name in ("top", "bar")]
            redraw(lambda done: ([progress.update(task, completed=done) for task in tasks], progress.refresh()))


@pytest.mark.parametrize("library", ["tqdm", "rich"])
@pytest.mark.parametrize("with_bar", [(0,), (0, 1)], ids=["one", "two"])
def test_bars_are_live_and_lines_pass_above_them(lab, terminal, library, with_bar):
    def show(share):
        return all(any(f"bar{rank}" in line and share in line for line in terminal.lines) for rank in with_bar)

    lines = [f"line {number}" for number in range(20)]
    terminal.pyrte("-n", 3, lab.script(bars, library, with_bar))
    terminal.until(lambda: show("41%"))
    (lab.folder / "go").touch()
    terminal.until(lambda: terminal.lines.count("line 19") == 3 - len(with_bar))
    terminal.until(lambda: show("42%") and "bar" in terminal.lines[-1])
    (lab.folder / "end").touch()
    assert terminal.finish() == 0 and show("100%")
    assert sorted(line for line in terminal.lines if line.startswith("line")) == sorted(lines * (3 - len(with_bar)))
    assert terminal.text.count("bar") == len(with_bar)
    assert (b"\x1b[3" in terminal.received) == (library == "rich")  # colours


def test_a_bar_keeps_its_tag(lab, terminal):
    (lab.folder / "end").touch()
    terminal.pyrte("-n", 2, "--tag-output", lab.script(bars, "tqdm", (0, 1)))
    assert terminal.finish() == 0
    assert sorted(line[:15] for line in terminal.lines) == ["[0] bar0: 100%|", "[1] bar1: 100%|"]


def test_a_lone_ranks_bar_is_live_in_a_pipe_too(lab):
    def program(comm):
        count = 0
        while not os.path.exists("end"):
            os.write(1, b"\r%d" % count)
            count += 1
            time.sleep(0.001)
        print(count, file=sys.stderr)

    job = lab.pyrte("-n", 1, program, stdin=subprocess.DEVNULL)
    data = b"".join(os.read(job.stdout.fileno(), 1 << 16) for _ in range(10))
    (lab.folder / "end").touch()
    data += job.stdout.buffer.read()
    assert data == b"".join(b"\r%d" % count for count in range(int(job.stderr.read()))) and job.wait(20) == 0


def test_the_first_frames_of_tall_bars_leave_no_copies():
    seen, screen = pyte.Screen(40, 20), Screen(lambda: 20, lambda: 0)
    again = "\r\x1b[2K\x1b[1A\x1b[2K"
    writes = [(1, "\x1b[?25la1\nb1"), (2, "\x1b[?25lc1\nd1"), (3, "line\n"), (1, f"{again}said\na2\nb2")]
    for writer, text in [*writes, (2, f"{again}c2\nd2"), (1, f"{again}a3\nb3")]:
        pyte.ByteStream(seen).feed(screen.write(writer, text.encode()).replace(b"\n", b"\r\n"))
    assert "".join(seen.display).split() == ["line", "said", "a3", "b3", "c2", "d2"]


def test_a_question_after_nested_bars_is_an_open_line():
    screen = Screen(lambda: 20, lambda: 0)
    screen.write(1, b"\router\n\rinner\x1b[A\router\n")
    assert not screen.has_open_line(1)
    screen.write(1, b"name? ")
    assert screen.has_open_line(1)


@given(st.lists(st.tuples(st.integers(1, 3), st.sampled_from(["line", "bar", "two rows", "pause"])), max_size=40))
def test_redrawing_never_erases_or_repeats_a_line(steps):
    seen, now, lines, bars = pyte.Screen(40, 200), 0, [], {}
    screen, stream = Screen(lambda: 200, lambda: now), pyte.ByteStream(seen)

    def write(writer, text, final=False):
        stream.feed(screen.write(writer, text.encode(), final).replace(b"\n", b"\r\n"))

    for number, (writer, kind) in enumerate(steps):
        erase = "\r\x1b[2K" + "\x1b[1A\x1b[2K" * (bars.get(writer, "").count("\n"))
        if kind == "pause":
            now += 3
        elif kind == "line":
            lines.append(f"line {number}")
            write(writer, f"{erase * (writer in bars)}line {number}\n{bars.get(writer, '')}")
        else:
            bars[writer] = "top\n" * (kind == "two rows") + f"bar {writer} {number}"
            write(writer, erase + "\r" + bars[writer].replace("\n", "\n\r"))
            bars[writer] = "\r" + bars[writer].replace("\n", "\n\r")
    for writer in (1, 2, 3):
        write(writer, "", final=True)
    shown = [row.rstrip() for row in seen.display]
    assert sorted(row for row in shown if row.startswith("line")) == sorted(lines)
    assert sorted(row for row in shown if row.startswith("bar")) == sorted(bar.split("\r")[-1] for bar in bars.values())
