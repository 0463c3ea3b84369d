"""Command lines as people type them for mpirun and mpiexec."""

import os
import re
import shlex
import sys
from pathlib import Path

import pytest
from harness import LOOPBACK_ONLY, PYRTE, require_programs
from test_placement import AS_TYPED, saved, topology  # noqa: F401
from test_schedulers import outside_any_job  # noqa: F401

from pyrte import CpuSet, PyrteError
from pyrte.cli.arguments import ACTIONS, Invocation
from pyrte.cli.mpirun.table import ROWS, TABLE
from pyrte.launch.launcher import make_request
from pyrte.options import PARSERS, Options
from pyrte.placement.binding import Machine

FILES = {
    "hosts": "aa slots=4\nbb slots=4\ncc slots=4\n",
    "machines": "aa:2\nbb:3\n",
    "nodes": "aa\naa\nbb\n",
    "ranks": "rank 0=aa slot=1:0-1\nrank 1=bb slot=3\n",
    "programs": "# the master first\n-n 1 ./app\n-n 2 \\\n  ./other 'a' b  # workers\n",
    "with-options": "-genv A 1 -n 1 ./app\n-n 2 ./other\n",
    "tuning": "-x A=tuned --mca btl self,tcp\n-mca pml ob1\ncoll = ^hcoll\n",
}
REPORT = '#!/bin/sh\necho "$PMI_RANK of $PMI_SIZE: $0 $* in $PWD with ${A-no A}, ${B-no B}"\n'
SHOWN_BY_THE_LAYOUT = {"host", "hostfile", "rankfile", "map_by", "rank_by", "bind_to", "per_host", "cores"}
SHOWN_BY_THE_LAYOUT |= {"oversubscribe", "skip_this_host"}
TEXT = Path(__file__).with_name("command_lines.txt").read_text()
LINES = re.findall(r"^(mpi.*)\n +(.*)$", TEXT, re.M)


@pytest.fixture(autouse=True)
def in_a_folder_with_programs(outside_any_job, monkeypatch):  # noqa: F811
    monkeypatch.setenv("KEPT", "yes")
    for name, text in FILES.items():
        saved(text, name)
    os.mkdir("bin")
    for name in ("app", "other", "bin/tool"):
        os.chmod(saved(REPORT, name), 0o755)


def outcome(topology, words, with_cores=False):  # noqa: F811
    """The layout and the other facts, in the notation of command_lines.txt."""
    invocation = Invocation(words)
    options, programs = invocation.options, invocation.programs
    request = make_request(options, programs)
    layout = []
    placed = request.plan([Machine(topology, topology.cpus.mask)] * len(request.hosts))
    for host, own in zip(request.hosts, placed, strict=True):
        layout += ["here:" if host.name == os.uname().nodename else f"{host.name}:"] * bool(own)
        for vpid, _, mask in own:
            layout.append(f"{vpid}={CpuSet(cpu // 2 for cpu in CpuSet.from_mask(mask))}" if with_cores else str(vpid))
    facts = set()
    for number, program in enumerate(programs):
        for name, value in program.environment.items():
            shared = all(other.environment.get(name) == value for other in programs)
            facts.add(f"{name}={value}" if shared else f"{number}:{name}={value}")
        facts.add(f"{number}:run={' '.join([program.target, *program.arguments])}")
        facts.add(f"{number}:in={program.directory}")
        facts -= {f"{number}:run=./app", f"{number}:in=None"}
    for name, value in vars(options).items():
        if name not in SHOWN_BY_THE_LAYOUT and value != getattr(Options, name):
            facts.add(f".{name}={','.join(value) if isinstance(value, (list, tuple)) else value}")
    return " ".join(layout), {fact.replace(f"{os.getcwd()}/", "") for fact in facts}


@pytest.mark.parametrize(("line", "expected"), LINES, ids=[line for line, _ in LINES])
def test_real_command_lines(topology, line, expected):  # noqa: F811
    layout, _, facts = expected.partition(" | ")
    words = shlex.split(line)[1:]
    assert outcome(topology, words, "=" in layout) == (layout, set(shlex.split(facts)))
    if "./app -np" not in line:  # there the dashes are the app's
        swapped = [re.sub(r"^--?(?=[a-zA-Z][\w-]+$)", lambda dashes: "-" * (3 - len(dashes[0])), w) for w in words]
        assert outcome(topology, swapped, "=" in layout) == (layout, set(shlex.split(facts)))


def test_the_table_is_whole_and_apart_from_pyrtes_options():
    assert len(LINES) == TEXT.count("\nmpi") >= 60
    assert len(TABLE) == sum(len(names.split()) for names in ROWS)
    own = {*PARSERS, *ACTIONS, "x", "wdir"}
    assert not own & TABLE.keys()
    assert {rule for rule in TABLE.values() if isinstance(rule, str)} <= own


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("-c 2", "no app was given"),
        ("-genv A", "-genv needs a name and a value"),
        ("-genv -n 2 ./app", '-genv: expected the name of a variable, found "-n"'),
        ("--mca btl", "--mca needs a name and a value"),
        ("-ppn many ./app", '-ppn: expected a number of ranks .* found "many"'),
        ("-perhots 2 ./app", "did you mean --perhost"),
        ("-n 2 --stdin 2 ./app", '--stdin: expected a rank from 0 to 1, found "2"'),
        ("-n 2 -s all ./app", '-s: expected one rank\'s number, or none, found "all"'),
        ("-H aa,bb -npernode 2 -np 5 ./app", "-npernode 2 leaves room for 4 ranks, not 5"),
        ("-hostfile hosts -np 14 -nooversubscribe ./app", "--nooversubscribe leaves room for 12 ranks, not 14"),
        ("-nolocal ./app", "--nolocal leaves no host"),
        ("--cpu-set 99 ./app", "--cpu-set: .* has 8 cores"),
        ("-n 1 -hostfile hosts ./app : -n 1 -hostfile nodes ./app", "all programs share one --hostfile"),
        ("-disable-auto-cleanup ./app", "-disable-auto-cleanup is not supported: a failure ends the whole job"),
        ("--xterm 0 ./app", "--xterm is not supported"),
        ("-bind-to user:0,2 ./app", "--bind-to user:0,2 is not supported: .* --rankfile"),
        ("--map-by seq ./app", "--map-by seq is not supported"),
        ("-mca rmaps seq ./app", "--mca rmaps seq is not supported"),
        ("--map-by core --rank-by numa ./app", "--rank-by numa is not supported"),
        ("-launcher fork -hosts aa ./app", "-launcher fork is not supported with other hosts"),
        ("--mca btl_tcp_if_include a --mca btl_tcp_if_exclude b ./app", "contradict each other"),
        ("-outfile-pattern out.%h ./app", "a pattern with %r"),
        ("--output xml ./app", '--output: expected tag, .* found "xml"'),
        ("--app programs ./app", 'the programs are read from programs, so "./app" must go there too'),
        ("--mca plm_rsh_args ' ./app", "expected a command, with every quotation mark closed"),
        ("--app nowhere", "cannot read nowhere"),
        ("--tune machines ./app", 'machines:1: expected --mca NAME VALUE, .* found "aa:2"'),
    ],
)
def test_what_cannot_be_done_is_refused(topology, line, complaint):  # noqa: F811
    with pytest.raises(PyrteError, match=complaint):
        outcome(topology, line.split())


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("-n 1 ./app\n\n-n two ./app\n", 'file.txt:3: -n: expected a number of ranks .* found "two"'),
        ("-n 1 ./app 'open\n", "file.txt:1: a quotation mark is not closed"),
        ("--app file.txt\n", "file.txt:1: --app: the programs are read from file.txt already"),
        ("# nothing\n", "file.txt names no program"),
    ],
)
def test_bad_files_of_programs(text, complaint):
    with pytest.raises(PyrteError, match=complaint):
        Invocation(["--app", saved(text)])


@pytest.mark.parametrize("typed", AS_TYPED[:-1])
def test_files_of_programs_as_people_type_them(typed):
    programs = Invocation(["-n", "3", "--app", saved(typed("-l\n-n 2 ./app a#b '#' : ./other\n"))]).programs
    assert [(p.count, p.target, p.arguments) for p in programs] == [(2, "./app", ["a#b", "#"]), (3, "./other", [])]


@pytest.mark.parametrize(
    "line",
    [
        "-n 3 -ppn 2 -l ./app",
        "-n 1 -env A 1 ./app x : -n 2 -genv B=2 ./other",
        "-n 1 -env A own -genv A all -envnone ./app : -n 1 ./app",
        "-n 1 -wdir bin ./tool : -n 1 ./app",
        "-prepend-pattern %r@%h%%: -configfile plain",
    ],
)
def test_the_same_output_as_under_hydra(lab, line):
    require_programs("mpiexec.mpich", "unshare", "ip")
    saved("-n 1 ./app a\n-n 2 -env B b ./other\n", "plain")
    ours, theirs = (lab.start(*LOOPBACK_ONLY, *launcher, *line.split()) for launcher in (PYRTE, ["mpiexec.mpich"]))
    assert sorted(ours.succeed().stdout.splitlines()) == sorted(theirs.succeed().stdout.splitlines()) != []


def test_a_number_after_c_is_a_count_and_anything_else_is_code(lab):
    assert lab.pyrte("-c", 2, "-c", "print(1)").succeed().stdout == "1\n1\n"


def test_an_unset_variable_is_reported_and_left_unset(lab):
    result = lab.pyrte("-n", 1, "-x", "A", "app").succeed()
    assert "with no A" in result.stdout and '"A" is not set here' in result.stderr


@pytest.mark.parametrize(("reader", "expected"), [("2", "0 \n1 \n2 typed"), ("none", "0 \n1 \n2 ")])
def test_input_goes_to_the_chosen_rank(lab, reader, expected):
    code = "import os, sys; print(os.environ['PMI_RANK'], sys.stdin.read())"
    output = lab.pyrte("-n", 3, "--stdin", reader, "-c", code).succeed(input="typed").stdout
    assert sorted(output.splitlines()) == expected.split("\n")


def test_the_universe_size_and_the_timeout(lab):
    code = "import time; from mpi4py import MPI; print(MPI.COMM_WORLD.Get_attr(MPI.UNIVERSE_SIZE)); time.sleep(60)"
    result = lab.pyrte("-usize", 77, "-n", 1, "-c", code, env={"MPIEXEC_TIMEOUT": "2"}).result(30)
    assert result.stdout == "77\n" and result.returncode and "--timeout" in result.stderr


BOTH_STREAMS = ["-n", 2, "sh", "-c", "echo out $PMI_RANK; printf 'err %s' $PMI_RANK >&2"]


def test_output_goes_to_files_by_pattern(lab):
    saved("an earlier job's", "all")
    result = lab.pyrte("-l", "-outfile-pattern", "all", "-errfile-pattern", "e/%r.%h", *BOTH_STREAMS).succeed()
    assert (result.stdout, result.stderr) == ("", "")
    assert sorted(Path("all").read_text().splitlines()) == ["[0] out 0", "[1] out 1"]
    assert Path(f"e/1.{os.uname().nodename}").read_text() == "[1] err 1"
    result = lab.pyrte("-outfile-pattern", "app/%r", *BOTH_STREAMS).result()
    assert result.returncode and re.search(r"cannot write .*/app/\d on", result.stderr)


def test_output_filename_writes_files_and_shows_the_output(lab):
    result = lab.pyrte("--output-filename", "50%r", "--merge-stderr-to-stdout", *BOTH_STREAMS).succeed()
    assert "out 1\n" in result.stdout and "err 0" in result.stdout and not result.stderr
    assert sorted(Path("50%r/1/rank.1/stdout").read_text().replace("1", "1\n").split()) == ["1", "1", "err", "out"]
    assert Path("50%r/1/rank.1/stderr").read_text() == ""


def test_timestamps(lab):
    assert re.fullmatch(r"\[\d+\.\d{3}\] \[0\] a\n", lab.run(1, "--timestamp-output", "echo", "a"))


def test_pyrtes_own_options_do_not_load_the_table(lab):
    def loads(*words):
        job = lab.start(sys.executable, "-X", "importtime", "-m", "pyrte", *words, "-c", "")
        return set(re.findall(r"mpirun|schedulers|output_patterns", job.succeed().stderr))

    assert loads("-np", 1, "-x", "A=1", "--map-by", "core", "--tag-output", "--stdin", "none") == set()
    assert loads("-ppn", 1) == {"mpirun"}


def test_under_srun(lab, cluster):
    def start(*words):
        return cluster.srun(lab, "-N2 -n2", *words, "sh", "-c", "echo $A $(cat)")

    start("-genv", "A", "a", "--stdin", 1, "-outfile-pattern", "out.%r").succeed(input="typed")
    assert [Path(f"out.{rank}").read_text() for rank in range(2)] == ["a\n", "a typed\n"]
    assert "the nodes cannot share" in start("-outfile-pattern", "out").result().stderr
    assert "--cpu-set has no effect under srun" in start("--cpu-set", 0).result().stderr
