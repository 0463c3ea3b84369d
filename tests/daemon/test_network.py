"""Choosing paths between hosts that have real interfaces, and showing the truth about them."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from html.parser import HTMLParser

import pytest
from cluster import NODES
from harness import PYRTE, require_programs
from test_launch import HEAT, serial_heat
from test_slurm import SWITCHES, check_locality, daemon_on

import pyrte
from pyrte import MPI


@contextmanager
def second_network(cluster, name="eth1", address="10.78.0.{}/24", working=True, infiniband=False):
    cluster.shell("login", "ip link add br1 type bridge; ip link set br1 up")
    try:
        for number, node in enumerate(NODES, 1):
            subprocess.run(
                ["nsenter", "-t", cluster.namespace_of("login"), "-n", "ip", "link", "add", f"w{number}", "up",
                 *["master", "br1"] * working, "type", "veth", "peer", "name", name,
                 "netns", cluster.namespace_of(node)],
                check=True,
            )  # fmt: skip
            cluster.shell(
                node,
                f"ip addr add {address.format(number)} dev {name} {'nodad' * (':' in address)}; ip link set {name} up",
            )
            if infiniband:
                cluster.shell(node, f"echo 32 > /run/type; mount --bind /run/type /sys/class/net/{name}/type")
        for node in NODES:
            cluster.shell(
                node, f"for i in $(seq 200); do ip link show {name} | grep -q 'state UP' && break; sleep 0.02; done"
            )
        yield
    finally:
        for node in NODES:
            cluster.shell(node, f"umount /sys/class/net/{name}/type || true; ip link del {name}", check=False)
        cluster.shell("login", "ip link del br1")


def exchange(comm):
    """Every rank sends every rank one large message, and rank 0 prints its paths."""
    assert {path.state for path in pyrte.connections() if path.rank == comm.rank} == {"predicted"}
    if "preconnect" in sys.argv:
        pyrte.preconnect()
        assert {(path.state, path.bytes_sent) for path in pyrte.connections()} <= {("connected", 0), ("failed", 0)}
    if "first" in sys.argv and comm.rank:
        comm.Probe(0)  # only the rank that dials finds out which paths fail
    requests = [comm.Isend(bytes([comm.rank]) * 3_000_000, rank) for rank in range(comm.size)]
    for rank in range(comm.size):
        comm.Recv(received := bytearray(3_000_000), rank)
        assert received.count(rank) == len(received)
    MPI.Request.Waitall(requests)
    for rank in range(comm.size):
        paths = [path for path in pyrte.connections() if path.rank == rank]
        assert (sum(path.messages_sent for path in paths), sum(path.bytes_sent for path in paths)) == (1, 3_000_000)
    if comm.rank == 0:
        print(json.dumps([(path.rank, path.transport, path.interface, path.state) for path in pyrte.connections()]))


def paths_to_the_last_rank(job):
    paths = json.loads(job.succeed().stdout)
    return [tuple(path[1:]) for path in paths if path[0] == paths[-1][0]]


def test_before_any_traffic_every_path_is_predicted(lab, cluster):
    code = "import pyrte; print(*[(p.transport, p.interface, p.state) for p in pyrte.connections()][1:])"
    with second_network(cluster):
        output = cluster.srun(lab, "-N2 -n2 --output=0", "-c", code).succeed().stdout
    assert output == "('tcp', 'eth0', 'predicted') ('tcp', 'eth1', 'predicted')\n"


def test_two_networks_both_carry_bytes(lab, cluster):
    with second_network(cluster):
        result = cluster.srun(lab, "-N2 --ntasks-per-node=3", "--show-connections", exchange, "preconnect").succeed()
        narrowed = [cluster.srun(lab, "-N2", "--interfaces", choice, exchange) for choice in ("eth1", "10.78.0.0/16")]
        assert [paths_to_the_last_rank(job) for job in narrowed] == [[("tcp", "eth1", "used")]] * 2
    remote = [[rank, "tcp", interface, "used"] for rank in (3, 4, 5) for interface in ("eth0", "eth1")]
    assert json.loads(result.stdout) == [
        [0, "self", None, "used"],
        [1, "sm", None, "used"],
        [2, "sm", None, "used"],
        *remote,
    ]
    assert "rank 0 -> rank 4 on n2 via tcp eth1 (used, 1.5 MB)\n" in result.stderr
    assert result.stderr.endswith(
        "transports in use: self (18.0 MB), sm (36.0 MB), tcp eth0 (27.0 MB), tcp eth1 (27.0 MB)\n"
    )


@pytest.mark.parametrize("working", [True, False])
def test_infiniband_comes_first_and_ethernet_takes_over(lab, cluster, working):
    with second_network(cluster, "ib0", working=working, infiniband=True):
        job = cluster.srun(lab, "-N2 --mpi=pmi2", "--show-connections", exchange, "first")
        paths = paths_to_the_last_rank(job)
    assert paths == ([("tcp", "ib0", "used")] if working else [("tcp", "eth0", "used"), ("tcp", "ib0", "failed")])
    assert working or "tcp ib0 failed from rank 0 to rank 1: 10.78.0.2: no answer" in job.result().stderr


def test_ofi_hides_tcp(lab, cluster):
    job = cluster.srun(
        lab,
        "-N2 --ntasks-per-node=3",
        "--transports",
        "sm,ofi,tcp",
        exchange,
        "preconnect",
        env={"FI_TCP_IFACE": "eth0"},
    )
    assert [path[1:] for path in json.loads(job.succeed().stdout)] == [["self", None, "used"]] + [
        ["sm", None, "used"]
    ] * 2 + [["ofi", "eth0", "used"]] * 3


@pytest.mark.parametrize(("left_out", "taken"), [("eth0", "eth1"), ("eth1", "eth0")])
def test_ofi_keeps_off_an_interface_that_is_left_out(lab, cluster, left_out, taken):
    words = ["--transports", "ofi", "--interfaces", f"^{left_out}", exchange]
    with second_network(cluster):
        job = cluster.srun(lab, "-N2 --mpi=pmi2", *words, env={"FI_TCP_IFACE": None})
        assert paths_to_the_last_rank(job) == [("ofi", taken, "used")]


def test_tcp_takes_over_from_ofi_with_nothing_lost(lab, cluster):
    def program(comm):
        requests = [comm.isend(bytes(number * 3000), 1 - comm.rank) for number in range(50)]
        assert [len(comm.recv()) for _ in range(50)] == [number * 3000 for number in range(50)]
        MPI.Request.Waitall(requests)

    words = ["--transports", "ofi,tcp", "--show-connections", program]
    with second_network(cluster, working=False):
        report = cluster.srun(lab, "-N2", *words, env={"FI_TCP_IFACE": "eth1"}).succeed().stderr
    assert "rank 1 on n2 via ofi eth1 (failed)" in report and "rank 1 on n2 via tcp eth0 (used" in report
    assert report.count("goes on over TCP") == 1
    assert (
        "ofi failed: fi_getinfo" in cluster.srun(lab, "-N2", *words, env={"FI_PROVIDER": "nonesuch"}).succeed().stderr
    )


def test_the_same_address_on_every_docker0(lab, cluster):
    with second_network(cluster, "docker0", "172.17.0.1/16", working=False):
        for pmi in ("", "--mpi=pmi2"):
            assert paths_to_the_last_rank(cluster.srun(lab, f"-N3 {pmi}", exchange)) == [("tcp", "eth0", "used")]


def test_with_no_path_the_error_lists_what_was_tried(lab, cluster):
    with second_network(cluster, working=False):
        result = cluster.srun(lab, "-N2", "--interfaces", "eth1", "--node-timeout", 2, exchange).result(30)
    assert result.returncode and "has no path to rank" in result.stderr and "by eth1: no answer" in result.stderr
    assert (
        "matches no interface of n1; it has eth0"
        in cluster.srun(lab, "-N2", "--interfaces", "ib7", exchange).result().stderr
    )
    assert (
        "none of --transports self,sm,verbs reaches"
        in cluster.srun(lab, "-N2", "--transports", "^tcp", exchange).result().stderr
    )


def test_a_link_that_dies_under_traffic(lab, cluster):
    def program(comm):
        comm.Barrier()
        print("ready")
        while True:
            comm.Bcast(bytearray(100_000))

    with second_network(cluster):
        job = cluster.srun(lab, "-N2", "--interfaces", "eth1", "--node-timeout", 2, program)
        job.line()
        cluster.shell("login", "ip link set w2 nomaster")
        result = job.result(30)
    assert result.returncode and "over eth1: nothing was acknowledged for 2 s" in result.stderr


def test_a_receiver_that_does_not_read_is_not_taken_for_dead(lab, cluster):
    def program(comm):
        comm.Barrier()
        time.sleep(5 * comm.rank)
        for _ in range(400):
            comm.Bcast(bytearray(60_000))

    cluster.srun(lab, "-N2", "--node-timeout", 1, program).succeed()


def test_neighbours_open_only_their_own_connections(lab, cluster):
    def program(comm):
        comm.sendrecv(None, (comm.rank + 1) % comm.size)
        comm.sendrecv(None, (comm.rank - 1) % comm.size)
        assert {path.rank for path in pyrte.connections() if path.state != "predicted"} == {
            (comm.rank + step) % 32 for step in (-1, 1)
        }

    report = cluster.srun(lab, "-N4 -n32 -m cyclic", "--show-connections", program).succeed().stderr
    assert len(report.splitlines()) == 9 and "on n1 -> ranks 1,5,9,13,17,21,25,29 on n2 via tcp eth0 (8 used" in report


def test_shared_memory_that_cannot_be_set_up_gives_way(lab):
    limited = ["sh", "-ec", 'ulimit -f 100; exec "$@"', "sh"]
    result = lab.start(*limited, *PYRTE, "-n", 2, "--show-connections", exchange).succeed()
    assert "tcp lo was chosen from rank 0-1 to rank 0-1: sm failed: cannot map shared memory" in result.stderr


def test_the_map_of_a_job_that_fails_or_meets_another(lab):
    def program(comm):
        comm.Spawn(sys.executable, ["-c", "import mpi4py.MPI"]).send(1, 0)
        comm.Barrier()
        comm.recv() if comm.rank else 1 / 0

    report = lab.pyrte("-n", 2, "--preconnect", "--show-connections", program).result().stderr
    assert "rank 1 -> rank 0 of job " in report and "predicted" not in report and "ZeroDivisionError" in report


def test_text_stays_text_in_the_page(lab, cluster):
    class Page(HTMLParser):
        tags, text = set(), ""

        def handle_starttag(self, tag, attributes):
            self.tags |= {tag, *(name for name, _ in attributes)}

        def handle_data(self, data):
            self.text += data

    (lab.folder / "site").write_text('n1 switch="><img/src> cu=<b>\n')
    cluster.srun(
        lab, "-N2 -n4", "--placement", "site", "--connections-file", "map.html", exchange, "<script>x</script>"
    ).succeed()
    (page := Page()).feed((lab.folder / "map.html").read_text())
    assert not page.tags & {"script", "img", "b", "src", "href"}
    assert all(text in page.text for text in ("<script>x</script>", '"><img/src>', "<b>", "leaf0"))


@pytest.fixture(scope="module")
def ssh(cluster):
    """A real sshd on each node. Returns the option that makes pyrte use it."""
    require_programs("sshd", "ssh", "ssh-keygen")
    key, state = cluster.state / "key", cluster.state
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    (state / "sshd.conf").write_text(
        f"HostKey {key}\nAuthorizedKeysFile {key}.pub\nStrictModes no\nPidFile none\nUsePAM no\nMaxStartups 100\n"
    )
    (state / "ssh.conf").write_text(
        f"IdentityFile {key}\nStrictHostKeyChecking no\nUserKnownHostsFile /dev/null\nLogLevel error\n"
        "Host alias*\n HostName n2\n"
    )
    for node in NODES:
        cluster.shell(node, f"mkdir -p /run/sshd; /usr/sbin/sshd -f {state}/sshd.conf")
    return ["--ssh", f"ssh -F {state}/ssh.conf"]


def test_launching_over_ssh(lab, cluster, ssh):
    (lab.folder / "hosts").write_text("n1 slots=2\nn2:1\nn[3-4]\n")
    (lab.folder / "site").write_text("n[1-2] switch=leaf0\nn[3-4] switch=leaf1\n")
    assert (
        cluster.start(lab, *PYRTE, *ssh, "--hostfile", "hosts", "-n", 7, HEAT, 40, 60).succeed().stdout == serial_heat()
    )
    words = ["--host", "n3,n1,n2:2", "--placement", "site", lab.script(check_locality, SWITCHES, {})]
    cluster.start(lab, *PYRTE, *ssh, *words, host="n1").succeed()


def test_text_stays_text_over_ssh(lab, cluster, ssh):
    awkward = "a b; $(touch oops) '\"\n*"
    (folder := lab.folder / "it's $HOME").mkdir()
    code = (
        "import json, os, sys; "
        "print(json.dumps([os.uname().nodename, sys.argv[1], os.environ['V'], os.getcwd(), sys.stdin.read()]))"
    )
    job = cluster.start(
        lab,
        *PYRTE,
        *ssh,
        "-x",
        f"V={awkward}",
        "--host",
        "n4",
        "-c",
        code,
        awkward,
        ":",
        "--host",
        "alias",
        "-c",
        code,
        "",
        cwd=folder,
    )
    lines = sorted(map(json.loads, job.succeed(input="typed").stdout.splitlines()))
    assert lines == [["n2", "", awkward, str(folder), ""], ["n4", awkward, awkward, str(folder), "typed"]]


def test_daemons_start_each_other_as_a_tree(lab, cluster, ssh):
    code = "import os; from mpi4py import MPI; print(MPI.COMM_WORLD.allreduce(1), os.environ['SSH_CLIENT'].split()[0])"
    output = cluster.start(lab, *PYRTE, *ssh, "--host", "alias[1-20]", "-c", code).succeed().stdout
    assert sorted(output.splitlines()) == ["20 10.77.0.2"] * 4 + ["20 10.77.0.254"] * 16


def test_an_ipv6_only_network(lab, cluster, ssh):
    with second_network(cluster, address="fd78::{}/64"):
        for node in ("n3", "n4"):
            cluster.shell(node, "ip link set eth0 down")
        try:
            job = cluster.start(lab, *PYRTE, *ssh, "--host", "n3,fd78::4", exchange, host="n3")
            assert paths_to_the_last_rank(job) == [("tcp", "eth1", "used")]
        finally:
            for node in ("n3", "n4"):
                cluster.shell(node, "ip link set eth0 up")


def test_hosts_that_cannot_be_used(lab, cluster, ssh):
    (lab.folder / "hosts").write_text("n1\nnonesuch\n")
    assert (
        'hosts:2: unknown host "nonesuch"'
        in cluster.start(lab, *PYRTE, *ssh, "--hostfile", "hosts", "-c", "").result().stderr
    )
    result = cluster.start(lab, *PYRTE, *ssh, "--host", "n2,login", "-c", "", host="n1").result(20)
    assert result.returncode and "cannot start a daemon on login: ssh exited with status 255" in result.stderr


def test_a_killed_launcher_takes_the_remote_ranks_along(lab, cluster, ssh):
    mark = ["-x", "TEST_OF_PYRTE"]
    job = cluster.start(lab, *PYRTE, *ssh, *mark, "--host", "n1,n2", "-c", "import time; print(); time.sleep(600)")
    job.line(), job.line()
    os.kill(daemon_on(lab, cluster, "login"), signal.SIGKILL)
    assert job.result(20).returncode  # and the lab finds no process left
