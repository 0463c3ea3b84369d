"""Host, rank and placement files, and the layouts that the policies give."""

import os
import re
import subprocess

import pytest
from cluster import PLUGIN
from harness import require_programs
from hypothesis import given
from hypothesis import strategies as st

from pyrte import CpuSet, PyrteError, Topology
from pyrte.cli.arguments import Invocation
from pyrte.launch.launcher import make_request
from pyrte.options import Options
from pyrte.placement import hostfile, hostlist, sitefile
from pyrte.placement.binding import Machine, bind_tasks
from pyrte.placement.policy import Policy

SHAPE = "pack:2 numa:1 l3:2 core:2 pu:2"


@pytest.fixture(scope="module")
def topology():
    require_programs("hwloc-calc")
    return Topology.load(SHAPE)


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SLURM_JOB_NODELIST", raising=False)


def layout(topology, flags):
    """As in "a: 0=0-1 1=2 b: 2=0", with cores; a t marks a single hardware thread."""
    invocation = Invocation([*flags.split(), "-c", ""])
    request = make_request(invocation.options, invocation.programs)

    def cores(mask):
        cpus = CpuSet.from_mask(mask)
        return f"t{cpus}" if len(cpus) == 1 else str(CpuSet(cpu // 2 for cpu in cpus))

    placed = request.plan([Machine(topology, topology.cpus.mask)] * len(request.hosts))
    return " ".join(
        f"{host.name}: " + " ".join(f"{vpid}={cores(mask)}" for vpid, _, mask in own)
        for host, own in zip(request.hosts, placed, strict=True) if own
    )  # fmt: skip


# What Open MPI 5.0.11 displays for --host a:6,b:6 on SHAPE. An unbound rank has all of 0-7.
OPEN_MPI = """
-n 8 --map-by slot --bind-to core                       a: 0=0 1=1 2=2 3=3 4=4 5=5 b: 6=0 7=1
-n 8 --map-by core --bind-to core                       a: 0=0 1=1 2=2 3=3 4=4 5=5 b: 6=0 7=1
-n 8 --map-by node --bind-to core                       a: 0=0 2=1 4=2 6=3 b: 1=0 3=1 5=2 7=3
-n 9 --map-by slot --rank-by node --bind-to core        a: 0=0 2=1 4=2 6=3 7=4 8=5 b: 1=0 3=1 5=2
-n 9 --map-by package --bind-to core                    a: 0=0 1=1 2=2 3=4 4=5 5=6 b: 6=0 7=1 8=4
-n 9 --map-by package --rank-by slot --bind-to core     a: 0=0 1=4 2=1 3=5 4=2 5=6 b: 6=0 7=4 8=1
-n 9 --map-by package --rank-by node --bind-to core     a: 0=0 2=4 4=1 6=5 7=2 8=6 b: 1=0 3=4 5=1
-n 9 --map-by package --rank-by span --bind-to core     a: 0=0 1=4 4=1 5=5 7=2 8=6 b: 2=0 3=4 6=1
-n 9 --map-by package --bind-to package                 a: 0=0-3 1=0-3 2=0-3 3=4-7 4=4-7 5=4-7 b: 6=0-3 7=0-3 8=4-7
-n 8 --map-by package --bind-to l3cache                 a: 0=0-1 1=0-1 2=2-3 3=4-5 4=4-5 5=6-7 b: 6=0-1 7=4-5
-n 8 --map-by numa --bind-to numa                       a: 0=0-3 1=0-3 2=0-3 3=4-7 4=4-7 5=4-7 b: 6=0-3 7=4-7
-n 9 --map-by l3cache --rank-by slot --bind-to core     a: 0=0 1=2 2=4 3=6 4=1 5=3 b: 6=0 7=2 8=4
-n 9 --map-by l3cache --rank-by fill --bind-to core     a: 0=0 1=1 2=2 3=3 4=4 5=6 b: 6=0 7=2 8=4
-n 7 --map-by hwthread --bind-to hwthread               a: 0=t0 1=t1 2=t2 3=t3 4=t4 5=t5 b: 6=t0
-n 6 --map-by slot --bind-to package                    a: 0=0-3 1=0-3 2=0-3 3=0-3 4=4-7 5=4-7
-n 6 --map-by package:span --bind-to core               a: 0=0 1=4 4=1 5=5 b: 2=0 3=4
--map-by ppr:2:package --bind-to core                   a: 0=0 1=1 2=4 3=5 b: 4=0 5=1 6=4 7=5
--map-by ppr:2:package --rank-by slot --bind-to core    a: 0=0 1=1 2=4 3=5 b: 4=0 5=1 6=4 7=5
--map-by ppr:2:package --rank-by span --bind-to core    a: 0=0 1=4 4=1 5=5 b: 2=0 3=4 6=1 7=5
--map-by ppr:3:node --bind-to core                      a: 0=0 1=1 2=2 b: 3=0 4=1 5=2
-n 6 --map-by slot:PE=2 --bind-to core                  a: 0=0-1 1=2-3 2=4-5 3=6-7 b: 4=0-1 5=2-3
-n 6 --map-by node:PE=2 --bind-to core                  a: 0=0-1 2=2-3 4=4-5 b: 1=0-1 3=2-3 5=4-5
-n 6 --map-by package:PE=2 --bind-to core               a: 0=0-1 1=2-3 2=4-5 3=6-7 b: 4=0-1 5=4-5
-n 4 --map-by package:PE=3 --bind-to core               a: 0=0-2 1=4-6 b: 2=0-2 3=4-6
"""


@pytest.mark.parametrize(("flags", "expected"), [re.split(" {3,}", line) for line in OPEN_MPI.strip().splitlines()])
def test_layouts_equal_open_mpis(topology, flags, expected):
    assert layout(topology, f"--host a:6,b:6 {flags}") == expected


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--host a -n 1", "a: 0=0-7"),
        ("--host a -n 3", "a: 0=0-2 1=3-5 2=6-7"),
        ("--host a,b,a", "a: 0=0-3 1=4-7 b: 2=0-7"),
        ("--host a:1,b:3 -n 6 --bind-to core", "a: 0=0 1=1 b: 2=0 3=1 4=2 5=3"),
        ("--host a -n 2 --map-by core --bind-to l3", "a: 0=0-1 1=0-1"),
        ("-n 1 --host b -c x : -n 2 --host a,b", "b: 0=0-3 1=4-7 a: 2=0-7"),
    ],
)
def test_pyrtes_own_layouts(topology, flags, expected):
    assert layout(topology, flags) == expected


def test_default_shares_are_disjoint_and_leave_no_cpu_idle(topology):
    for count in range(1, 17):
        masks = bind_tasks(topology, [0xFFFF] * count, Policy(Options()), "a")
        assert sum(masks) == 0xFFFF and sum(mask.bit_count() for mask in masks) == 16 and all(masks)
    assert bind_tasks(topology, [0xFFFF] * 17, Policy(Options()), "a") == [0xFFFF] * 17
    assert bind_tasks(topology, [0x1, 0xFF00, 0x6, 0xFF00], Policy(Options()), "a") == [0x1, 0x0F00, 0x6, 0xF000]


AS_TYPED = [
    lambda text: text,
    lambda text: text.replace("\n", "\r\n"),
    lambda text: text.replace("\n", "\r").rstrip(),
    lambda text: "\ufeff" + text,
    lambda text: text.replace(" ", "\t ").replace("=", " = "),
    lambda text: text.replace(" ", "\xa0"),
    lambda text: "# für später\n\n" + text.replace("\n", "  # why\n \n"),
    lambda text: re.sub(r"(\w+)=|rank", lambda key: key[0].upper(), text),
]


def saved(text, name="file.txt"):
    with open(name, "w", encoding="utf-8", newline="") as file:
        file.write(text)
    return name


@pytest.mark.parametrize("typed", AS_TYPED)
def test_files_as_people_type_them(topology, typed):
    hosts = hostfile.read_hostfile(saved(typed("a slots=2 max_slots=4\nb:3\nn[08-09,11]\nc user=me port=22\n")))
    assert [(host.name, host.slots) for host in hosts] == [
        ("a", 2),
        ("b", 3),
        ("n08", None),
        ("n09", None),
        ("n11", None),
        ("c", None),
    ]
    assert hosts[-1].access == {"user": "me", "port": "22"}
    repeated = hostfile.read_hostfile(saved(typed("a\nb\na\nc slots=3\nd 4 all.q@d UNDEFINED\n")))
    assert [(host.name, host.slots) for host in repeated] == [("a", 2), ("b", 1), ("c", 3), ("d", 4)]
    ranks = saved(typed("rank 1=a slot=1:0-1\nrank 0=b slot=3\nrank 2=a slot=0:*\nrank 3=b slot=0:1;1:0,2\n"))
    assert layout(topology, f"--rankfile {ranks}") == "a: 1=4-5 2=0-3 b: 0=3 3=1,4,6"
    site = saved(typed("n[1-2,10],gpu[01-02]x[3-4] switch=Leaf0\nn[2-3] cu=cu1 boards=2\n"))
    places = sitefile.read(site)
    assert len(places) == 8 and (places["n2"]["switch"], places["n2"]["cu"], places["n2"]["boards"]) == (
        "Leaf0",
        "cu1",
        "2",
    )
    for node in ("n1", "n2", "n3", "n10", "n11", "n01", "gpu02x4", "gpu2x4"):  # the plugin reads the same format
        environment = {"SLURMD_NODENAME": node, "PYRTE_SITE_PLACEMENT": os.path.abspath(site)}
        words = subprocess.run([PLUGIN], env=environment, capture_output=True, text=True, check=True).stdout.split()[2:]
        assert dict(word.split("=") for word in words) == {
            key: value for key, value in places.get(node, {}).items() if "_" not in key
        }


@pytest.mark.parametrize(
    ("flag", "text", "complaint"),
    [
        (
            "--hostfile",
            "a\n\nb slots=four\n",
            'file.txt:3: expected slots=N with N from 1 to 999999, found "slots=four"',
        ),
        ("--hostfile", "a 4\n", 'file.txt:1: expected slots=N, max_slots=N, .* found "4"'),
        ("--hostfile", "a user=-v\n", 'file.txt:1: expected user=NAME, found "user=-v"'),
        ("--hostfile", "a user=$(id)\n", "file.txt:1: expected user=NAME"),
        ("--hostfile", "me@a user=you\n", "file.txt:1: the user is given twice"),
        ("--hostfile", "a port=65536\n", "file.txt:1: expected port=N with N from 1 to 65535"),
        ("--hostfile", "a port=22\na port=23\n", "file.txt:2: a has port=23 here, but port=22 above"),
        ("--hostfile", "a ifhn=b,c\n", "file.txt:1: expected ifhn=ADDRESS with one name"),
        ("--hostfile", "n[1-99999999999]\n", "file.txt:1: .* more than 200,000 hosts"),
        ("--hostfile", "n[1-999]x[1-999]y[1-999]\n", "file.txt:1: .* more than 200,000 hosts"),
        ("--hostfile", "n[3-1]\n", "file.txt:1: expected a number or a rising range"),
        ("--hostfile", "n[1-2\n", "file.txt:1: expected a host name"),
        ("--hostfile", "-oProxyCommand\n", "file.txt:1: expected a host name"),
        ("--hostfile", "a$(reboot)\n", "file.txt:1: expected a host name"),
        ("--hostfile", "# nothing\n", "file.txt names no host"),
        ("--hostfile", "a\0\n\0", "not UTF-8 text"),
        ("-n 5 --hostfile", "a slots=2 max_slots=4\n", "file.txt:1: max_slots allows 4"),
        ("--host z --hostfile", "a\n", '--host: unknown host "z"'),
        ("--rankfile", "rank 0=a slot=0\nrank 0=a slot=1\n", "file.txt:2: rank 0 was already placed at file.txt:1"),
        ("--rankfile", "rank 1=a slot=0\n", "no line for rank 0"),
        (
            "--rankfile",
            "rank 0=a slot=0\nrank 1=a slot=0:4\n",
            "file.txt:2: slot=0:4 cannot be met: a has 4 cores in that package",
        ),
        ("--host a --rankfile", "rank 0=b slot=0\n", 'file.txt:1: unknown host "b"'),
        ("--placement", "", "file.txt names no node"),
        ("--placement", "n1 swich=a\n", 'file.txt:1: expected switch=NAME, cu=NAME or boards=N, found "swich=a"'),
        ("--placement", "n[1-2] cu=a\nn2 cu=b\n", "file.txt:2: n2 has cu=b here, but cu=a above"),
    ],
)
def test_bad_files(topology, flag, text, complaint):
    with pytest.raises(PyrteError, match=complaint):
        layout(topology, f"{flag} {saved(text)}")


@given(
    st.lists(st.builds("{}{}".format, st.sampled_from(["n", "n0", "gpu-", "r1n"]), st.sampled_from(["", *range(120)])))
)
def test_host_lists_round_trip(hosts):
    assert hostlist.expand(hostlist.compress(hosts), "") == hosts


def test_dry_run_draws_a_pretended_machine(lab, topology):
    (lab.folder / "site").write_text("b switch=leaf1\n")
    words = ["--dry-run", "--host", "a:2,b", "--placement", "site", "--map-by", "package", "--bind-to", "core"]
    assert lab.pyrte(*words, env={"HWLOC_SYNTHETIC": "pack:2 core:2 pu:2"}).succeed().stdout == (
        "a: 2 packages, 4 cores, 8 threads\n"
        "  rank 0  [BB/..][../..]  cpus 0-1\n"
        "  rank 1  [../..][BB/..]  cpus 4-5\n"
        "b: 2 packages, 4 cores, 8 threads, switch leaf1\n"
        "  rank 2  [BB/..][../..]  cpus 0-1\n"
    )
