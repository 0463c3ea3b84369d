"""Jobs of PBS, LSF and SGE, whose variables and files are made up here, and how hosts are reached over ssh."""

import json
import os
import shutil

import pytest
from harness import PYRTE
from test_network import exchange, paths_to_the_last_rank, second_network, ssh  # noqa: F401
from test_placement import AS_TYPED, saved

from pyrte import PyrteError
from pyrte.cli.arguments import Invocation
from pyrte.launch.launcher import make_request
from pyrte.placement import access, hosts

HERE = os.uname().nodename
NODES = f"{HERE}\nb\n{HERE}\n"
ALLOCATIONS = [
    ("PBS", "PBS_NODEFILE", NODES),
    ("LSF", "LSB_MCPU_HOSTS", f"{HERE} 2 b 1 "),
    ("LSF", "LSB_DJOB_HOSTFILE", NODES),
    ("LSF", "LSB_HOSTS", f"{HERE} {HERE} b"),
    ("SGE", "PE_HOSTFILE", f"{HERE} 1 a.q@{HERE} UNDEFINED\nb 1 a.q@b <NULL>\n{HERE} 1 b.q@{HERE} 0,1:0,2\n"),
]


@pytest.fixture(autouse=True)
def outside_any_job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in list(os.environ):
        if name.startswith(("PYRTE_", "SLURM_", "PBS_", "LSB_", "PE_", "JOB_ID", "NSLOTS", "NCCL_", "MPIEXEC_")):
            monkeypatch.delenv(name)


def request_for(flags=""):
    invocation = Invocation([*flags.split(), "-c", ""])
    return make_request(invocation.options, invocation.programs)


def chosen(flags=""):
    request = request_for(flags)
    return request.scheduler, [(host.name, host.slots) for host in request.hosts]


@pytest.mark.parametrize(("scheduler", "variable", "text"), ALLOCATIONS)
def test_the_allocation_is_the_default(monkeypatch, capsys, scheduler, variable, text):
    for typed in AS_TYPED if variable.endswith("FILE") else [None]:
        monkeypatch.setenv(variable, saved(typed(text)) if typed else text)
        assert chosen() == (scheduler, [(HERE, 2), ("b", 1)])
    assert capsys.readouterr().err == ""


def test_hosts_that_are_named_win(monkeypatch):
    assert chosen("--host b") == (None, [("b", 1)])
    monkeypatch.setenv("PBS_NODEFILE", saved(f"{HERE}\nb\nb\n"))
    assert chosen("--host b") == ("PBS", [("b", 2)])
    assert chosen("-machinefile file.txt -nolocal") == ("PBS", [("b", 2)])
    assert chosen("--host b,z") == (None, [("b", 1), ("z", 1)])
    assert chosen("--rankfile " + saved("rank 0=z slot=0\n", "ranks")) == (None, [("z", None)])
    assert request_for("--rankfile " + saved("rank 0=+n1 slot=0\n", "ranks")).pins[0].host == 1
    monkeypatch.setenv("PBS_NODEFILE", "gone")
    assert chosen("--host b") == (None, [("b", 1)])


def test_slurm_comes_first(monkeypatch):
    monkeypatch.setenv("PBS_NODEFILE", "gone")
    invocation = Invocation(["-c", ""])
    assert hosts.make_request(invocation.options, invocation.programs, [("a", 2)], False).scheduler == "Slurm"


def test_this_host_is_known_with_a_domain_too(monkeypatch):
    monkeypatch.setenv("PBS_NODEFILE", saved(f"{HERE.partition('.')[0]}.cluster.example\nb\n"))
    for flags in ("", "--hostfile file.txt"):
        assert [(hosts.is_here(host), host.slots) for host in request_for(flags).hosts] == [(True, 1), (False, 1)]


@pytest.mark.parametrize(
    ("variables", "complaint"),
    [
        ({"PBS_NODEFILE": "gone"}, "PBS_NODEFILE names gone, which does not exist on .* unset it"),
        ({"PE_HOSTFILE": os.devnull}, "PE_HOSTFILE: /dev/null names no host"),
        ({"LSB_MCPU_HOSTS": "a 2 b"}, "LSB_MCPU_HOSTS: expected pairs of a host and its slots"),
        ({"LSB_MCPU_HOSTS": "a two"}, 'LSB_MCPU_HOSTS: expected slots=N .* found "slots=two"'),
        ({"LSB_HOSTS": "a -v"}, 'LSB_HOSTS: expected a host name .* found "-v"'),
        ({"LSB_HOSTS": "a", "PE_HOSTFILE": "x"}, "both LSB_HOSTS and PE_HOSTFILE are set"),
    ],
)
def test_an_allocation_that_cannot_be_read(monkeypatch, variables, complaint):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(PyrteError, match=complaint):
        request_for()


def test_an_allocation_that_looks_inherited_or_cut_is_reported(monkeypatch, capsys):
    monkeypatch.setenv("LSB_HOSTS", "n1 n2")
    monkeypatch.setenv("LSB_DJOB_NUMPROC", "4")
    assert chosen() == (None, [("n1", 1), ("n2", 1)])
    said = capsys.readouterr().err
    assert f"using n[1-2] from LSB_HOSTS, though {HERE} is not among them" in said
    assert "LSB_HOSTS has only 2 of the job's 4 slots" in said
    monkeypatch.setenv("LSB_JOBID", "7")
    monkeypatch.setenv("PBS_NODEFILE", "of-the-job-that-submitted-this")
    assert chosen()[0] == "LSF"


def test_a_launcher_in_a_rank_does_not_take_the_allocation_again(lab):
    code = (
        "import subprocess; from mpi4py import MPI; "
        f"MPI.COMM_WORLD.rank or print(MPI.COMM_WORLD.size) or subprocess.run({[*PYRTE, '--dry-run']})"
    )
    cores = lab.pyrte("--dry-run").succeed().stdout
    job = lab.pyrte("--bind-to", "none", "-c", code, env={"LSB_MCPU_HOSTS": f"{HERE} 7", "LSB_JOBID": "1"})
    assert job.succeed().stdout == "7\n" + cores


def test_a_hostfiles_user_and_port_reach_ssh_first():
    invocation = Invocation(["--ssh", "ssh -p 22", "-f", saved("a user=me port=2222\nb\n"), "-c", ""])
    options = invocation.options
    access.prepare(options, make_request(options, invocation.programs), [HERE, "a", "b"])
    assert access.ssh_command(options, "a", ["x y"])[:7] == ["ssh", "-l", "me", "-p", "2222", "-p", "22"]
    assert access.ssh_command(options, "b", ["x y"])[-2:] == ["b", "exec 'x y'"]


def test_a_pbs_job_across_nodes(lab, cluster, ssh):  # noqa: F811
    code = (
        "import json, os, sys; from mpi4py import MPI; e = os.environ.get; c = MPI.COMM_WORLD; "
        "all = c.gather([os.uname().nodename, e('V'), e('LD_LIBRARY_PATH'), e('TMPDIR'), sys.stdin.read()]); "
        "c.rank or print(json.dumps(all))"
    )
    awkward, scratch = "a b; $(touch oops) '\"", str(lab.folder)
    job = {"PBS_JOBID": "1.server", "PBS_NODEFILE": saved("n1\nn3\nn1\nn2\n"), "TMPDIR": scratch}
    job |= {"V": awkward, "LD_LIBRARY_PATH": awkward}
    words = [*ssh, "--stdin", 2, "-outfile-pattern", "out", "-c", code]
    assert cluster.start(lab, *PYRTE, *words, host="n1", env=job).succeed(input="typed").stdout == ""
    assert json.loads((lab.folder / "out").read_text()) == [
        ["n1", awkward, awkward, scratch, ""],
        ["n1", awkward, awkward, scratch, ""],
        ["n3", awkward, awkward, None, "typed"],
        ["n2", awkward, awkward, None, ""],
    ]
    assert not (lab.folder / "oops").exists()


def test_hydras_options_across_nodes(lab, cluster, ssh):  # noqa: F811
    words = ["-hosts", "n2,n3", "-ppn", 1, "-n", 3, "-prepend-pattern", "%r %h ", "-outfile-pattern", "out"]
    job = cluster.start(lab, *PYRTE, *ssh, *words, "-genvall", "printenv", "V", env={"V": "passed"})
    assert job.succeed().stdout == ""
    assert sorted((lab.folder / "out").read_text().splitlines()) == ["0 n2 passed", "1 n3 passed", "2 n2 passed"]


def test_the_user_and_the_port_of_a_hostfile(lab, cluster, ssh):  # noqa: F811
    cluster.shell("n2", f"{shutil.which('sshd', path='/usr/sbin')} -f {cluster.state}/sshd.conf -p 2222")
    command = [*PYRTE, "--ssh", f"{ssh[1]} -l nobody", "-f", "file.txt", "sh", "-c", "echo $USER ${SSH_CLIENT##* }"]
    saved("n2:1 user=root port=2222\nn3 slots=1 username=root\n")
    assert sorted(cluster.start(lab, *command).succeed().stdout.splitlines()) == ["root 22", "root 2222"]
    saved("n2:1 port=2222\n")
    assert "cannot start a daemon on n2" in cluster.start(lab, *command).result().stderr


def test_the_choice_of_interfaces(lab, cluster, ssh):  # noqa: F811
    def start(*words, hostfile="n1:1\nn2:1\n", app=(exchange,)):
        return cluster.start(lab, *PYRTE, *ssh, "-f", saved(hostfile), *words, *app, host="n1")

    only_eth1 = [("tcp", "eth1", "used")]
    with second_network(cluster):
        assert paths_to_the_last_rank(start(hostfile="n1:1 ifhn=10.78.0.1\nn2:1 ifhn=10.78.0.2\n")) == only_eth1
        assert paths_to_the_last_rank(start(hostfile="n1:1\nn2:1 ifhn=10.78.0.2\n")) == only_eth1
        assert paths_to_the_last_rank(start("--mca", "btl_tcp_if_exclude", "lo,eth0")) == only_eth1
        assert paths_to_the_last_rank(start("--mca", "btl_tcp_if_include", "eth1")) == only_eth1
        app = ["sh", "-c", "ss -Htn state established '( not sport = :22 and not dport = :22 )'"]
        connections = start("--mca", "oob_tcp_if_include", "eth1", app=app).succeed().stdout
        assert "10.78.0.1" in connections and "10.77.0.2" not in connections
        result = start(hostfile="n1:1\nn2:1 ifhn=10.78.0.3\n").result()
        assert result.returncode and "10.78.0.3 matches no interface of n2" in result.stderr


def test_the_daemons_interfaces_under_srun(lab, cluster):
    def run(interface, flags=""):
        app = ["sh", "-c", "ss -Htnp state established | grep python"]
        return cluster.srun(lab, f"-w n[1-2] -n2 {flags}", "--mca", "oob_tcp_if_include", interface, *app).succeed()

    with second_network(cluster):
        result = run("eth1", "--mpi=pmi2")
        assert "10.78.0.1" in result.stdout and "10.77.0." not in result.stdout and result.stderr == ""
        assert run("eth1").stderr.count("add --mpi=pmi2") == 1
        assert run("eth0").stderr == ""
