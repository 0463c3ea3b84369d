"""Jobs on a real Slurm cluster of four nodes."""

import importlib.util
import json
import os
import signal
import sys
import time

import cluster as clusters
import numpy as np
import pytest
from cluster import NODES, PLUGIN
from collective_checks import check_buffer_collectives, check_object_collectives, check_order_and_bits
from harness import PYRTE, eventually
from test_failure import FAULTS, misbehave, stuck
from test_launch import HEAT, serial_heat
from test_meeting import check_peers, family, three_jobs

import pyrte
from pyrte import MPI

SWITCHES = {"n1": "leaf0", "n2": "leaf0", "n3": "leaf1", "n4": "leaf1"}
CUS = {"n1": "cu0", "n2": "cu1", "n3": "cu0", "n4": "cu1"}
LAYOUTS = {
    "block": "-N4 -n8 --ntasks-per-node=2 -m block",
    "cyclic": "-N4 -n9 -m cyclic",
    "uneven": "-N4 -n8",
    "arbitrary": "-n7 -m arbitrary -w n3,n1,n4,n3,n2,n3,n1",
}
PER_NODE_HOME = ["sh", "-c", 'PYRTE_HOME=$PYRTE_HOME-$SLURMD_NODENAME exec "$@"', "sh"]
PRINT_SIZE = "from pyrte import MPI; print(MPI.COMM_WORLD.allreduce(1))"


@pytest.mark.parametrize("pmi", ["", "--mpi=pmi2"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_heat_gives_the_serial_answer(lab, cluster, layout, pmi):
    job = cluster.srun(lab, f"{LAYOUTS[layout]} {pmi}", "--connections-file", "map.json", HEAT, 40, 60)
    assert job.succeed().stdout == serial_heat()
    found = json.loads((lab.folder / "map.json").read_text())
    paths = {
        (found["ranks"][path["source"]]["hostname"] == path["hostname"], path["transport"])
        for path in found["connections"]
        if path["state"] == "used"
    }
    assert paths == {(True, "sm"), (False, "tcp")}


def check_locality(comm, switches, cus):
    own = os.uname().nodename
    peers = [pyrte.peer(rank) for rank in range(comm.size)]
    bits = [peer.locality for peer in peers]
    assert not any(
        path.state != "predicted" and path.transport == "tcp" and path.messages_sent for path in pyrte.connections()
    )
    hosts = comm.allgather(own)
    assert comm.rank == int(os.environ["OMPI_COMM_WORLD_RANK"]) and len(set(hosts)) > 1
    assert [peer.pid for peer in peers] == comm.allgather(os.getpid())
    for level, names in ((pyrte.Locality.NODE, {}), (pyrte.Locality.SWITCH, switches), (pyrte.Locality.CU, cus)):
        together = [rank for rank, host in enumerate(hosts) if names.get(host, host) == names.get(own, own)]
        assert [rank for rank in range(comm.size) if level in bits[rank]] == together
        assert pyrte.split(comm, level).allgather(comm.rank) == together
    assert [(peer.hostname, peer.switch, peer.cu) for peer in peers] == [
        (host, switches.get(host), cus.get(host)) for host in hosts
    ]
    assert comm.Split_type(MPI.COMM_TYPE_SHARED).size == hosts.count(own)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_locality_with_the_plugin(lab, cluster, layout):
    cluster.srun(lab, f"{LAYOUTS[layout]} --task-prolog={PLUGIN}", lab.script(check_locality, SWITCHES, CUS)).succeed()


def test_locality_without_the_plugin(lab, cluster):
    cluster.srun(lab, "-N4 -n6", lab.script(check_locality, SWITCHES, {})).succeed()


@pytest.mark.parametrize("pmi", ["--mpi=none", "--mpi=pmi2"])
def test_a_heterogeneous_job(lab, cluster, pmi):
    component = [f"--task-prolog={PLUGIN}", *PYRTE, lab.script(check_locality, SWITCHES, CUS)]
    cluster.start(lab, "srun", pmi, "-N1", "-n2", "-w", "n4", *component, ":", "-N3", "-n4", *component).succeed()


def test_the_file_beats_the_plugin_which_beats_slurm(lab, cluster):
    (lab.folder / "site").write_text("n[1,4] switch=odd\nn[1-4] cu=site\n")
    (lab.folder / "mine").write_text("n4 cu=mine\n")
    script = lab.script(
        check_locality, SWITCHES | {"n1": "odd", "n4": "odd"}, dict.fromkeys(NODES, "site") | {"n4": "mine"}
    )
    flags = f"-N4 --task-prolog={PLUGIN}"
    cluster.srun(
        lab, flags, "--placement", "mine", script, env={"PYRTE_SITE_PLACEMENT": str(lab.folder / "site")}
    ).succeed()


def test_the_plugin_asks_once_per_node_and_never_fails_a_task(lab, cluster):
    (lab.folder / "sinfo").write_text(f"#!/bin/sh\necho >> {lab.folder}/asked\nexit 1\n")
    (lab.folder / "sinfo").chmod(0o755)
    path = {"PATH": f"{lab.folder}:{os.environ['PATH']}"}
    cluster.start(lab, "srun", "-N2", "-n8", f"--task-prolog={PLUGIN}", "true", env=path).succeed()
    assert (lab.folder / "asked").read_text() == "\n\n"


def test_write_placement(lab, cluster):
    (lab.folder / "site").write_text("# edited by hand\n")
    cluster.start(lab, *PYRTE, "--write-placement", "site").succeed()
    assert (lab.folder / "site").read_text().split() == [
        w for n in NODES for w in (n, f"switch={SWITCHES[n]}", f"cu={CUS[n]}")
    ]
    assert (lab.folder / "site.1.bak").read_text() == "# edited by hand\n"
    if importlib.util.find_spec("pyslurm"):
        code = "from pyrte.cli.write_placement import *; assert features_from_pyslurm() == features_from_sinfo()"
        cluster.start(lab, sys.executable, "-c", code).succeed()


def test_collectives_across_nodes(lab, cluster):
    def program(comm):
        check_buffer_collectives(comm, (1, 5, 70_002))
        check_object_collectives(comm)
        check_order_and_bits(comm)
        pyrte.modex.put("host", os.uname().nodename)
        pyrte.modex.fence()
        assert [pyrte.modex.get(rank, "host", 0) for rank in range(comm.size)] == comm.allgather(os.uname().nodename)

    cluster.srun(lab, f"{LAYOUTS['arbitrary']} --task-prolog={PLUGIN}", program).succeed(100)


def test_collectives_cross_each_boundary_as_seldom_as_they_can(lab, cluster):
    def program(comm):
        def crossings(call):
            before = pyrte.connections()
            call()
            sent = {entry.rank: entry.bytes_sent for entry in pyrte.connections()}
            for entry in before:
                sent[entry.rank] -= entry.bytes_sent
            levels = (pyrte.Locality.NODE, pyrte.Locality.SWITCH)
            own = [
                sum(size for rank, size in sent.items() if level not in pyrte.peer(rank).locality) for level in levels
            ]
            return (comm.allreduce(np.array(own)) / data.nbytes).tolist()

        for data in (np.ones(8), np.ones(400_000)):
            assert crossings(lambda: comm.Allreduce(MPI.IN_PLACE, data)) == [6, 2]  # noqa: B023
            for root in range(comm.size):
                assert crossings(lambda: comm.Bcast(data, root)) == [3, 1]  # noqa: B023

    cluster.srun(lab, LAYOUTS["cyclic"], program).succeed()


@pytest.mark.parametrize("flags", ["-N3 -n5", "-N3 -n5 --mpi=pmi2", "-N1 -n5"])
def test_plain_python_under_srun(lab, cluster, flags):
    child = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {PRINT_SIZE!r}])"
    job = cluster.start(lab, "srun", *flags.split(), sys.executable, "-c", f"{PRINT_SIZE}; {child}")
    assert sorted(job.succeed().stdout.split()) == ["1"] * 5 + ["5"] * 5


def test_programs_one_after_another_in_a_step(lab, cluster):
    twice = ["sh", "-ec", '"$@"; "$@"', "sh"]
    assert cluster.start(lab, "srun", "-N2", "-n4", *twice, *PYRTE, "-c", PRINT_SIZE).succeed().stdout == "4\n" * 8


def test_in_a_batch_script(lab, cluster):
    run = " ".join(PYRTE)
    (lab.folder / "size.py").write_text(PRINT_SIZE)
    (lab.folder / "job.sh").write_text(
        f"#!/bin/sh -e\n{sys.executable} size.py\n{run} size.py\n{run} -n 2 --map-by node size.py\n"
        f"srun --overlap {run} {HEAT} 40 60 & srun --overlap {run} {HEAT} 40 60; wait $!\n"
        f"{run} --map-by node {lab.script(check_locality, SWITCHES, {})}\n"
    )
    cluster.start(lab, "sbatch", "--wait", "-N3", "-n7", "-o", "out", "job.sh").succeed()
    assert (lab.folder / "out").read_text() == "1\n" + "7\n" * 7 + "2\n" * 2 + serial_heat() * 2


def test_stdin_and_tags_under_srun_and_in_an_allocation(lab, cluster):
    code = "import sys; print(len(sys.stdin.read()))"
    for launcher in (["srun", "-N2"], ["salloc", "-N2"]):
        result = cluster.start(lab, *launcher, *PYRTE, "--tag-output", "-c", code).succeed(input="x" * 300_000)
        assert sorted(result.stdout.splitlines()) == ["[0] 300000", "[1] 0"]


@pytest.mark.parametrize("pmi", ["", "--mpi=pmi2"])
@pytest.mark.parametrize(
    ("absent", "named"), [("n[24]-*", "n[2,4] did not join"), ("*-1", "rank 1 on n1 did not join")]
)
def test_missing_tasks_are_named(lab, cluster, pmi, absent, named):
    picky = ["sh", "-c", f'case $SLURMD_NODENAME-$SLURM_PROCID in {absent}) exit 0;; esac; exec "$@"', "sh"]
    result = cluster.start(
        lab, "srun", "-N4", "-n8", *pmi.split(), *picky, *PYRTE, "--join-timeout", 4, "-c", PRINT_SIZE
    ).result(30)
    assert result.returncode and result.stdout == "" and named in result.stderr


def test_homes_that_are_not_shared_need_pmi(lab, cluster):
    command = [*PER_NODE_HOME, *PYRTE, "--join-timeout", 2, "-c", PRINT_SIZE]
    result = cluster.start(lab, "srun", "-N2", *command).result(30)
    assert result.returncode and result.stdout == "" and "--mpi=pmi2" in result.stderr
    assert cluster.start(lab, "srun", "-N2", "--mpi=pmi2", *command).succeed().stdout == "2\n2\n"


def test_a_taken_port_is_passed_over(lab, cluster):
    squat = (
        "import os, socket, subprocess, sys; from pyrte.daemon.mesh import derived_ports; from pyrte import slurm;"
        "from pyrte.daemon.wireup import secret_of_step;"
        "taken = [socket.create_server(('', port)) for port in derived_ports(secret_of_step(slurm.step_id()), 0)[:2]];"
        "sys.exit(subprocess.call(sys.argv[1:]))"
    )
    assert (
        cluster.start(lab, "srun", "-N2", sys.executable, "-c", squat, *PYRTE, "-c", PRINT_SIZE).succeed().stdout
        == "2\n2\n"
    )


@pytest.mark.parametrize(("how", "status", "cause"), FAULTS[:3] + FAULTS[4:5])
def test_a_failing_rank_ends_the_job_on_all_nodes(lab, cluster, how, status, cause):
    result = cluster.srun(lab, "-N4", lab.script(misbehave, how)).result(20)
    assert result.returncode == status and result.stderr.count("pyrte:") == 1
    assert "pyrte: rank 1 on n2 " in result.stderr and cause in result.stderr
    assert sorted(result.stdout.splitlines()) == [f"rank {rank} was here" for rank in range(4)]


@pytest.mark.parametrize("how", [FAULTS[0][0], FAULTS[2][0]])
def test_a_failing_rank_ends_plain_python_too(lab, cluster, how):
    script = lab.script(misbehave, how)
    script.write_text(script.read_text().replace("from mpi4py", "from pyrte"))
    result = cluster.start(lab, "srun", "-N3", "-n4", "-m", "cyclic", sys.executable, script).result(20)
    reports = ["pyrte: rank 1 on n2 "]
    if "kill" in how:  # Slurm kills a node's daemon with its last task, sometimes before it has reported
        reports.append("pyrte: lost n2: its daemon has died; it ran rank 1\n")
    assert result.returncode and any(report in result.stderr for report in reports), result.stderr


def ready(job, ranks):
    assert [job.line() for _ in range(ranks)] == ["ready"] * ranks
    return job


def daemon_on(lab, cluster, host):
    """The process that holds the node's TCP listener."""
    network = os.readlink(f"/proc/{cluster.namespace_of(host)}/ns/net")

    def is_daemon(pid):
        with open(f"/proc/{pid}/maps") as maps:
            return os.readlink(f"/proc/{pid}/ns/net") == network and "zmq" in maps.read()

    (pid,) = filter(is_daemon, lab.processes())
    return pid


@pytest.mark.parametrize("host", ["n1", "n3"])
def test_a_killed_daemon_ends_the_job(lab, cluster, host):
    job = ready(cluster.srun(lab, "-N4 -n6", stuck), 6)
    os.kill(daemon_on(lab, cluster, host), signal.SIGKILL)
    result = job.result(10)
    assert result.returncode and result.stderr.count("pyrte:") == 1 and f"lost {host}" in result.stderr


@pytest.mark.cluster
@pytest.mark.parametrize("node", [1, 2])
def test_a_node_that_is_cut_off(lab, tmp_path, node):
    """On a cluster of its own, since Slurm takes long to trust the node again."""
    with clusters.running(tmp_path, NODES="3") as cluster:
        job = ready(cluster.srun(lab, "-N3", "--node-timeout", 2, stuck), 3)
        cluster.shell("login", f"ip link set v{node} nomaster")
        result = job.result(40)
        assert result.returncode and f"lost n{node}: it has been silent for 2 s" in result.stderr
        eventually(lambda: not lab.processes())


def test_a_suspended_job_is_not_taken_for_dead(lab, cluster):
    def program(comm):
        print(os.environ["SLURM_JOB_ID"])
        while not comm.bcast(os.path.exists("resumed")):
            time.sleep(0.01)

    job = cluster.srun(lab, "-N3", "--node-timeout", 2, program)
    number = job.line()
    cluster.shell("login", f"scontrol suspend {number}; sleep 7; scontrol resume {number}")
    time.sleep(1)
    (lab.folder / "resumed").touch()
    job.succeed()


def test_scancel_leaves_time_to_save(lab, cluster):
    def program(comm):
        signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.3 * comm.rank), print("saved"), sys.exit(0)))
        comm.Barrier()
        print(os.environ["SLURM_JOB_ID"])
        time.sleep(600)

    job = cluster.srun(lab, "-N2 -n3", program)
    (step,) = {job.line() for _ in range(3)}
    cluster.shell("login", f"scancel --signal=TERM {step}")
    assert job.result(20).stdout == "saved\n" * 3


def test_deadlock_and_stacks_across_nodes(lab, cluster):
    result = cluster.srun(
        lab, "-N3", "-c", "from mpi4py import MPI; c = MPI.COMM_WORLD; c.recv(source=(c.rank + 1) % 3)"
    ).result(20)
    assert "rank 2: receiving from rank 0 with any tag, at <string>:1" in result.stderr
    ready(job := cluster.srun(lab, "-N3", stuck), 3)
    (row,) = eventually(lambda: cluster.start(lab, *PYRTE, "--ps").succeed().stdout.splitlines()[1:])
    assert "ranks 1-2:\n" in cluster.start(lab, *PYRTE, "--stacks", row.split()[0]).succeed().stdout and "n[1-3]" in row
    os.kill(daemon_on(lab, cluster, "n1"), signal.SIGKILL)
    job.result()


def test_three_steps_meet_on_overlapping_nodes(lab, cluster):
    places = {"first": "-N2 -n3 -w n[1-2]", "second": "-N2 -w n[2-3]", "third": "-N3 -w n[1,3-4]"}
    for job in [cluster.srun(lab, flags, lab.script(three_jobs, role)) for role, flags in places.items()]:
        job.succeed(100)


def test_spawn_needs_no_new_step(lab, cluster):
    assert len(cluster.srun(lab, "-N3", family).succeed().stdout.splitlines()) == 6


def test_children_take_free_slots_and_give_them_back(lab, cluster):
    def program(comm):
        if parent := MPI.Comm.Get_parent():
            check_peers(parent)
            return parent.Disconnect()
        assert comm.Get_attr(MPI.UNIVERSE_SIZE) == 4
        for count, hosts in ((3, ["n1", "n2", "n2"]), (5, ["n1", "n1", "n2", "n2", "n2"])):
            children = comm.Spawn(sys.executable, [__file__], count)
            assert [pyrte.peer(rank, children).hostname for rank in range(count)] == hosts
            check_peers(children)
            children.Disconnect()  # or they would stay until this rank has taken in their last messages
            time.sleep(1.5)
        return None

    cluster.start(lab, "salloc", "-w", "n[1-2]", "--ntasks-per-node=2", *PYRTE, "-n", 1, program).succeed()


def test_masks_that_slurm_set_stay(lab, tmp_path):
    def program(comm):
        assert len(os.sched_getaffinity(0)) == 1
        if not MPI.Comm.Get_parent():
            assert len({str(pyrte.peer(rank).cpuset) for rank in range(2)}) == 2
            code = "import os; from mpi4py import MPI; print(len(os.sched_getaffinity(0)))"
            comm.Spawn(sys.executable, ["-c", code])

    shape = f"Sockets=1 CoresPerSocket={os.cpu_count()} ThreadsPerCore=1"
    with clusters.running(tmp_path, NODES="2", CPU_SPEC=shape, TASK_PLUGIN="task/affinity") as pinned:
        assert pinned.srun(lab, "-N1 -n2 --cpu-bind=map_cpu:1,0 --exclusive", program).succeed().stdout == "2\n"
