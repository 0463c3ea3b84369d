"""Jobs that find each other: modex, names, ports and spawn."""

import gc
import os
import socket
import sys
import time
import tracemalloc

import pytest
from collective_checks import check_buffer_collectives, check_object_collectives
from harness import PYRTE, ROOT, on_ranks, require

import pyrte
from pyrte import MPI


@on_ranks(1, 3)
def test_modex(comm):
    pyrte.modex.put("square", [comm.rank**2])
    assert [pyrte.modex.get(rank, "square") for rank in range(comm.size)] == [[rank**2] for rank in range(comm.size)]
    pyrte.modex.fence()
    for turn in range(5):
        pyrte.modex.put("large", bytes([turn]) * 300_000)
        pyrte.modex.fence()
        assert pyrte.modex.get((comm.rank + 1) % comm.size, "large", timeout=0) == bytes([turn]) * 300_000
        pyrte.modex.fence()
    with pytest.raises(pyrte.TimedOut):
        pyrte.modex.get(comm.rank, "never", timeout=0.05)
    if comm.rank == 1:
        with pytest.raises(pyrte.NotFound, match="has finished"):
            pyrte.modex.get(0, "never")


@on_ranks(6)
def test_the_first_publisher_wins(comm):
    for name in ("plain", "../up/and away\n", ""):
        try:
            pyrte.publish(name, comm.rank)
            won = [comm.rank]
        except pyrte.PyrteError:
            won = []
        assert comm.allreduce(won) == [pyrte.lookup(name)]
        comm.Barrier()
        if comm.rank == 0:
            pyrte.unpublish(name)
        comm.Barrier()
        with pytest.raises(MPI.Exception, match="no running job has published"):
            MPI.Lookup_name(name)


def test_a_dead_jobs_name_is_free_again(lab):
    def contend(comm):
        with pytest.raises(pyrte.NotFound):
            pyrte.lookup("first")
        comm.Barrier()
        try:
            pyrte.publish("second", None)
            print("won")
        except pyrte.PyrteError:
            pass
        comm.Barrier()

    owner = lab.pyrte(
        "-n", 1, "-c", "import pyrte; pyrte.publish('first', 1); pyrte.publish('second', 2); print(); input()"
    )
    owner.line()
    assert lab.start(sys.executable, "-c", "import pyrte; print(pyrte.lookup('second'))").succeed().stdout == "2\n"
    owner.kill()
    owner.result()
    assert lab.run(5, contend) == "won\n"
    assert os.listdir(lab.folder / "home/names") == []


def accept(comm, name):
    port = MPI.Open_port() if comm.rank == 0 else None
    if comm.rank == 0:
        MPI.Publish_name(name, port)
    return comm.Accept(port)


def connect(comm, name):
    return comm.Connect(pyrte.lookup(name, 60) if comm.rank == 0 else None)


def check_peers(inter):
    """Every remote rank has its true place, and the transport that follows from it."""
    own = pyrte.peer(MPI.COMM_WORLD.rank)
    remote = inter.allgather((own.name, os.getpid(), os.sched_getaffinity(0), os.readlink("/proc/self/ns/net")))
    assert inter.alltoall([bytes(200_000)] * inter.remote_size) == [bytes(200_000)] * inter.remote_size
    for rank, (name, pid, cpus, network) in enumerate(remote):
        peer, near = pyrte.peer(rank, inter), network == os.readlink("/proc/self/ns/net")
        assert (peer.name, peer.pid, set(peer.cpuset)) == (name, pid, cpus)
        assert (pyrte.Locality.NODE in peer.locality) == (peer.node_id == own.node_id) == near
        assert not near or peer.locality == pyrte.Topology.load().locality(own.cpuset, peer.cpuset)
        assert {path.transport for path in pyrte.connections(inter) if path.rank == rank} == {"sm" if near else "tcp"}
    inter.Barrier()  # a job that has ended cannot say where its ranks ran


def three_jobs(comm, role):
    if role == "third":
        inter = connect(comm, "merged")
    else:
        inter = accept(comm, "first") if role == "first" else connect(comm, "first")
        check_peers(inter)
        inter = accept(inter.Merge(role == "second"), "merged")
    check_peers(inter)
    everyone = inter.Merge()
    check_buffer_collectives(everyone, (3, 50_000))
    check_object_collectives(everyone)
    assert len(set(everyone.allgather(pyrte.peer(comm.rank).name.jobid))) == 3


def test_three_jobs_meet(lab):
    jobs = [lab.pyrte("-n", 2, lab.script(three_jobs, role)) for role in ("first", "second", "third")]
    for job in jobs:
        job.succeed()


def test_jobs_on_disjoint_cpus_and_under_other_host_names(lab):
    def program(comm, role):
        inter = accept(comm, "a") if role == 0 else connect(comm, "a")
        check_peers(inter)
        assert pyrte.Locality.HWTHREAD not in pyrte.peer(0, inter).overlap
        assert pyrte.peer(0, inter).hostname != os.uname().nodename
        inter.Disconnect()

    cpus = sorted(os.sched_getaffinity(0))
    require(len(cpus) > 1 and os.geteuid() == 0, "needs root and two CPUs")
    renamed = ["unshare", "--uts", "sh", "-ec", 'hostname box-$$; exec "$@"', "sh"]
    for job in [
        lab.start(*renamed, "taskset", "-c", cpus[role], *PYRTE, "-n", 1, lab.script(program, role)) for role in (0, 1)
    ]:
        job.succeed()


@pytest.mark.parametrize("transport", ["sm", "tcp"])
def test_a_job_outlives_the_death_of_one_that_it_met(lab, transport):
    def server(comm):
        for name in ("doomed", "healthy"):
            inter = accept(comm, name)
            try:
                while inter.recv(source=comm.rank) is not None:
                    print("got one") if name == "doomed" and comm.rank == 0 else None
            except MPI.Exception:
                for call in (inter.Barrier, inter.recv, lambda: inter.send(1, 0), inter.irecv(source=0).Test):  # noqa: B023
                    with pytest.raises(MPI.Exception, match="died"):
                        call()
                print(name, "died")
            inter.Disconnect()
            assert comm.allreduce(1) == 2

    def client(comm, name, count):
        inter = connect(comm, name)
        for number in range(count):
            inter.send(bytes(7 ** (number % 9)), comm.rank)
        inter.send(None, comm.rank)
        inter.Disconnect()

    host = lab.pyrte("-n", 2, "--transports", transport, server)
    doomed = lab.pyrte("-n", 2, "--transports", transport, lab.script(client, "doomed", 10**9))
    for _ in range(50):
        host.line()
    doomed.kill()
    healthy = lab.pyrte("-n", 2, "--transports", transport, lab.script(client, "healthy", 20))
    assert host.succeed().stdout.replace("got one\n", "") == "doomed died\n" * 2
    healthy.succeed()


def test_bad_ports(lab):
    def program(comm):
        closed = comm.bcast(MPI.Open_port() if comm.rank == 0 else None)
        if comm.rank == 0:
            MPI.Close_port(closed)
        for port, complaint in ((sys.argv[1], "its job has ended"), (closed, "closed"), (closed[:-9], "mistyped")):
            with pytest.raises(MPI.Exception, match=complaint) as caught:
                comm.Connect(port)
            assert caught.value.Get_error_class() == MPI.ERR_PORT

    lab.run(2, program, lab.run(1, "-c", "from pyrte import MPI; print(MPI.Open_port())").strip())


def test_a_jobid_clash_is_an_error_on_both_sides(lab):
    def program(comm, meet):
        with pytest.raises(MPI.Exception, match="same jobid, 0000002a"):
            {"accept": accept, "connect": connect}[meet](comm, "clash")
        assert comm.allgather(meet) == [meet] * 2

    rigged = "import pyrte.names, pyrte.cli.main; pyrte.names.new_jobid = lambda: 42; pyrte.cli.main.main()"
    for job in [
        lab.start(sys.executable, "-c", rigged, "-n", 2, lab.script(program, meet)) for meet in ("accept", "connect")
    ]:
        job.succeed()


@on_ranks(2)
def test_join(comm):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = comm.bcast(listener.getsockname())
        with socket.create_connection(address) if comm.rank else listener.accept()[0] as link:
            assert MPI.Comm.Join(link.fileno()).sendrecv(comm.rank, 0) == 1 - comm.rank
            link.sendall(b"still mine")
            assert link.recv(99) == b"still mine"


def resources(pid):
    with open(f"/proc/{pid}/maps") as maps, open(f"/proc/{pid}/statm") as memory:
        return (
            len(os.listdir(f"/proc/{pid}/fd")),
            sum("memfd" in line for line in maps),
            int(memory.read().split()[1]) * 4096,
        )


def test_a_thousand_meetings_leak_nothing(lab):
    def program(comm, accepting):
        if accepting:
            pyrte.publish("port", MPI.Open_port())
        port, marks = pyrte.lookup("port", 30), []
        with open(f"/proc/{os.getppid()}/stat") as nursery:
            daemon = int(nursery.read().rpartition(")")[2].split()[1])
        tracemalloc.start()
        for turn in range(1200):
            inter = comm.Accept(port) if accepting else comm.Connect(port)
            assert inter.sendrecv(turn, 0) == turn
            if turn in (199, 1199):
                time.sleep(0.2)
                gc.collect()
                marks.append((*resources("self"), *resources(daemon), tracemalloc.get_traced_memory()[0]))
            inter.Disconnect()
        growth = [after - before for before, after in zip(*marks, strict=True)]
        assert growth[0:2] == growth[3:5] == [0, 0] and max(growth[2], growth[5]) < 1 << 20 and growth[6] < 20_000, (
            growth
        )

    for job in [lab.pyrte("-n", 1, lab.script(program, accepting)) for accepting in (True, False)]:
        job.succeed()


def family(comm):
    parent = MPI.Comm.Get_parent()
    generation = int(sys.argv[1]) if parent else 0
    if parent:
        check_peers(parent)
        assert comm.Get_attr(MPI.APPNUM) == (comm.rank > 0)
        print("generation", generation)
    if generation < 2:
        children = comm.Spawn_multiple([sys.executable] * 2, [[__file__, str(generation + 1)]] * 2, [1, 2])
        assert children.remote_size == 3
        check_peers(children)
        children.Disconnect()
    if parent:
        parent.Disconnect()


@pytest.mark.parametrize(
    "launcher",
    [
        ["-m", "pyrte", "-n", 2],
        ["-c", "import sys, pyrte.compat as c, runpy; c.install(); runpy.run_path(sys.argv[1], run_name='__main__')"],
    ],
)
def test_spawn_over_two_generations(lab, launcher):
    output = lab.start(sys.executable, *launcher, family).succeed().stdout
    assert sorted(output.splitlines()) == ["generation 1"] * 3 + ["generation 2"] * 3


@on_ranks(2)
def test_a_failed_spawn_is_an_error_and_ended_children_leave_nothing(comm):
    for command, arguments, complaint in (
        ("nonesuch", [], "cannot find"),
        (sys.executable, ["-c", "exit(3)"], "before it imported MPI, .* status 3"),
    ):
        with pytest.raises(MPI.Exception, match=complaint):
            comm.Spawn(command, arguments, 2)
    before = resources("self")[:2]
    for _ in range(20):  # more than there are rings
        child = comm.Spawn(
            sys.executable, ["-c", "from mpi4py import MPI; [MPI.Comm.Get_parent().send(i, 0) for i in range(9)]"]
        )
        assert comm.rank or [child.recv() for _ in range(9)] == list(range(9))
    deadline = time.monotonic() + 10
    while resources("self")[:2] != before:
        assert not comm.Iprobe() and time.monotonic() < deadline
        time.sleep(0.02)


def test_a_failing_child_ends_its_parent(lab):
    code = (
        "import sys; from pyrte import MPI; "
        "MPI.COMM_WORLD.Spawn(sys.executable, ['-c', 'from mpi4py import MPI; 1 / 0']).recv()"
    )
    for launcher in ([*PYRTE, "-n", 2], [sys.executable]):
        result = lab.start(*launcher, "-c", code).result(20)
        assert result.returncode and result.stderr.count("Traceback") == 1 and "of spawned job" in result.stderr


def test_the_example_of_a_live_analysis(lab):
    simulation = lab.pyrte("-n", 2, ROOT / "examples/live_simulation.py", 600)
    for _ in range(2):
        assert lab.run(1, ROOT / "examples/live_analysis.py").count("over sm") == 3
    assert simulation.poll() is None
