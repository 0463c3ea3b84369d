"""What crosses between hosts can be neither read nor altered, and all else works as it does in the clear."""

import ctypes
import os
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import cable
import pytest
from harness import PYRTE, eventually, require_programs
from paths_taken import paths_taken
from test_network import exchange, paths_to_the_last_rank, second_network, ssh  # noqa: F401

import pyrte
from pyrte import MPI
from pyrte._engine import count_paths

ON_LOOPBACK = ["--encrypt", "always", "--transports", "tcp"]
ALTERED = "what arrived was altered or replayed"


@pytest.fixture(scope="module")
def over_ssh(ssh):  # noqa: F811
    """A job on n1 and n2, whose ranks and daemons use only eth1."""
    return [*PYRTE, *ssh, "--host", "n1,n2", "-iface", "eth1"]


@contextmanager
def tapped(lab, cluster, fault="none"):
    """eth1 joins n1 and n2 through a cable. Gives a bytearray, which afterwards has all that went through."""
    capture = bytearray()
    with second_network(cluster, working=False):
        process = cluster.start(lab, sys.executable, cable.__file__, "w1", "w2", "capture", fault)
        process.line()
        yield capture
        process.succeed(input="")
    capture += (lab.folder / "capture").read_bytes()


def secret(kind):
    return f"<secret {kind}>" * 20


def tell_secrets(comm):
    other = 1 - comm.rank
    for kind, times in (("message", 1), ("bulk", 10_000)):
        assert comm.sendrecv(secret(kind) * times, other) == secret(kind) * times
    window = MPI.Win.Create(memory := bytearray(len(secret("window"))), comm=comm)
    window.Fence()
    window.Put(secret("window").encode(), other)
    window.Fence()
    window.Free()
    pyrte.modex.put("key", secret("modex"))
    assert (memory.decode(), pyrte.modex.get(other, "key")) == (secret("window"), secret("modex"))
    assert os.environ["VARIABLE"] == secret("environment")
    if comm.rank == 1:
        assert sys.stdin.read() == secret("input")
        print(secret("output"))
    else:
        code = "import sys; from mpi4py import MPI; MPI.Comm.Get_parent().send(sys.argv[1].lower(), 0)"
        child = MPI.COMM_SELF.Spawn(
            sys.executable, ["-c", code, secret("spawn").upper()], info=MPI.Info.Create({"host": "n2"})
        )
        assert child.recv() == secret("spawn")


@pytest.mark.parametrize("options", [[], ["--transports", "sm,ofi,tcp"], ["--encrypt", "never"]], ids=" ".join)
def test_a_capture_between_ssh_hosts_shows_no_payload(lab, cluster, over_ssh, options):
    words = [*over_ssh, *options, "--stdin", 1, "-x", f"VARIABLE={secret('environment')}", "-x", "FI_TCP_IFACE=eth1"]
    with tapped(lab, cluster) as capture:
        result = cluster.start(lab, *words, tell_secrets, host="n1").succeed(input=secret("input"))
    assert (result.stdout, result.stderr) == (secret("output") + "\n", "")
    assert len(capture) > 2 * 10_000 * len(secret("bulk"))
    between_ranks = {"message", "bulk", "window", "spawn"}
    seen = {
        kind
        for kind in (*between_ranks, "modex", "environment", "input", "output")
        if f"<secret {kind}>".encode() in capture
    }
    assert seen == (between_ranks if "never" in options else set())
    assert (b"open_link" in capture) == ("never" in options) and b"<SECRET" not in capture


def count_rounds(comm):
    """Rank 1 prints each message that it gets. Rank 0 sends the next only then."""
    for number in range(3):
        if comm.rank == 0:
            comm.Send(bytes([number]) * cable.SIZE, 1)
        comm.Recv(message := bytearray(cable.SIZE), 1 - comm.rank)
        if comm.rank == 1:
            print(*set(message), flush=True)
            comm.Send(message, 0)
    while "tree" in sys.argv:
        pyrte.modex.put(str(number := number + 1), bytes(cable.SIZE))
        pyrte.modex.get(1 - comm.rank, str(number))


@pytest.mark.parametrize("fault", ["body", "length", "replay", "reflect", "hello"])
def test_an_altered_record_ends_the_job_and_is_never_delivered(lab, cluster, over_ssh, fault):
    impatient = ["--node-timeout", 3] * (fault == "hello")
    with tapped(lab, cluster, fault):
        result = cluster.start(lab, *over_ssh, *impatient, count_rounds, host="n1").result()
    assert result.returncode == 1 and result.stdout == ("" if fault == "hello" else "0\n")
    assert result.stderr.startswith(f"pyrte: rank 1 on n2 ended its link to rank 0 on n1 over eth1: {ALTERED}")


def test_a_stream_that_is_cut_short_is_a_lost_connection(lab, cluster, over_ssh):
    with tapped(lab, cluster, "cut"):
        result = cluster.start(lab, *over_ssh, count_rounds, host="n1").result()
    assert (result.returncode, result.stdout) == (1, "0\n") and "lost its connection to rank" in result.stderr


def test_an_altered_packet_between_daemons_ends_the_job(lab, cluster, over_ssh):
    with tapped(lab, cluster, "tree"):
        result = cluster.start(lab, *over_ssh, count_rounds, "tree", host="n1").result()
    assert result.returncode == 1 and "pyrte: lost n2" in result.stderr


def accept_secret(comm):
    print(port := MPI.Open_port(), flush=True)
    other = comm.Accept(port)
    try:
        for _ in range(3):
            other.Recv(message := bytearray(cable.SIZE), 0)
            assert message.decode() == (secret("message") * 9)[: cable.SIZE]
            other.Send(message, 0)
    except MPI.Exception as error:
        print(error)
    else:
        other.Disconnect()


def connect_with_secret(comm):
    other = comm.Connect(sys.argv[1])
    try:
        for _ in range(3):
            other.Send((secret("message") * 9)[: cable.SIZE].encode(), 0)
            other.Recv(bytearray(cable.SIZE), 0)
    except MPI.Exception:
        sys.stdin.read()
    else:
        other.Disconnect()


def standalone(lab, program):
    """A script that Python can run with no launcher."""
    (script := lab.script(program)).write_text(script.read_text().replace("from mpi4py", "from pyrte"))
    return script


def start_job(lab, cluster, how, host, program, *words):
    launcher = {
        "plain": [sys.executable],
        "launched": [*PYRTE, "-n", 1],
        "never": [*PYRTE, "-n", 1, "--encrypt", "never"],
        "srun": ["srun", "-w", host, *PYRTE],
        "srun always": ["srun", "-w", host, *PYRTE, "--encrypt", "always"],
    }[how]
    return cluster.start(lab, *launcher, standalone(lab, program), *words, host=host, env={"PYRTE_INTERFACES": "eth1"})


@pytest.mark.parametrize(
    ("accepting", "connecting", "encrypted"),
    [("launched", "never", True), ("srun", "plain", True), ("srun always", "srun", True), ("srun", "srun", False)],
)
def test_between_two_jobs_either_wish_wins(lab, cluster, accepting, connecting, encrypted):
    with tapped(lab, cluster) as capture:
        first = start_job(lab, cluster, accepting, "n2", accept_secret)
        start_job(lab, cluster, connecting, "n1", connect_with_secret, first.line()).succeed()
        assert first.succeed().stdout == ""
    assert [text in capture for text in (b"<secret message>", b"rendezvous", b"ranks_departed")] == [not encrypted] * 3
    assert (cable.RECORD_HEADER in capture) == encrypted


def test_an_altered_record_from_another_job_raises(lab, cluster):
    with tapped(lab, cluster, "body"):
        first = start_job(lab, cluster, "launched", "n2", accept_secret)
        second = start_job(lab, cluster, "launched", "n1", connect_with_secret, first.line())
        assert ALTERED in first.succeed().stdout
        second.succeed(input="")


def count_encrypted(comm):
    comm.sendrecv(None, comm.size - 1 - comm.rank)
    if comm.rank == 0:
        print(count_paths()["encrypted"] > 0, pyrte.rank.runtime.current().map.encrypted)


def test_auto_trusts_a_schedulers_hosts_and_one_host(lab, cluster, over_ssh):
    (lab.folder / "nodes").write_text("n1\nn2\n")
    in_pbs = {"env": {"PBS_NODEFILE": str(lab.folder / "nodes")}, "host": "n1"}
    for expected, job in [
        ("False False", lambda: cluster.srun(lab, "-N2", count_encrypted)),
        ("False False", lambda: cluster.start(lab, "salloc", "-Q", "-N2", *PYRTE, count_encrypted)),
        ("False False", lambda: cluster.start(lab, *over_ssh[:-2], count_encrypted, **in_pbs)),
        ("True True", lambda: cluster.start(lab, *over_ssh[:-3], "n1,n3", count_encrypted, **in_pbs)),
        ("True True", lambda: cluster.srun(lab, "-N2", count_encrypted, env={"PYRTE_ENCRYPT": "always"})),
        ("False True", lambda: lab.pyrte("-n", 2, "--transports", "tcp", count_encrypted)),
    ]:
        assert job().succeed().stdout == expected + "\n"


def test_encrypted_messages_are_striped(lab, cluster):
    with second_network(cluster):
        job = cluster.srun(lab, "-N2 --ntasks-per-node=2", "--encrypt", "always", exchange, "preconnect")
        assert paths_to_the_last_rank(job) == [("tcp", "eth0", "used"), ("tcp", "eth1", "used")]


def wait_for(name):
    """Outside MPI."""
    eventually(Path(name).exists, 60)


def test_a_first_send_does_not_wait_for_a_rank_that_computes(lab):
    def program(comm):
        if comm.rank == 0:
            for number in range(20):
                comm.send(number, 1)
            Path("sent").touch()
            wait_for("answered")  # so the handshake stays half done
            assert comm.recv() == "answer"
        else:
            wait_for("sent")
            assert [comm.recv() for _ in range(20)] == list(range(20))
            comm.send("answer", 0)
            Path("answered").touch()

    lab.run(2, *ON_LOOPBACK, program)


def test_nor_does_a_send_to_a_rank_that_dialled_and_then_computes(lab):
    def program(comm):
        if comm.rank == 0:
            request = comm.isend("first", 1)
            Path("dialled").touch()
            wait_for("sent")
            assert comm.recv() == "second"
            request.wait()
        else:
            wait_for("dialled")
            pyrte.modex.put("key", 0)  # takes what the daemon has for it
            comm.send("second", 0)
            Path("sent").touch()
            assert comm.recv() == "first"

    lab.run(2, *ON_LOOPBACK, program, background_progress=False)


def test_completed_sends_arrive_after_os_exit(lab):
    def program(comm):
        if comm.rank == 0:
            for number in range(10):
                comm.Send(bytes([number]) * 30_000, 1)
            Path("sent").touch()
            os._exit(0)
        wait_for("sent")
        for number in range(10):
            comm.Recv(message := bytearray(30_000), 0)
            assert message == bytes([number]) * 30_000

    lab.run(2, *ON_LOOPBACK, program)


def test_threads_forks_signals_and_new_keys(lab):
    def program(comm):
        def talk(tag):
            for size in (0, 1, 16_359, 16_360, 16_361, 49_128, 49_129, 3_000_001):
                sent = os.urandom(size)
                request = comm.Isend(sent, 1 - comm.rank, tag)
                comm.Recv(received := bytearray(size), 1 - comm.rank, tag)
                request.Wait()
                assert comm.sendrecv(received, 1 - comm.rank, tag, recvtag=tag) == sent
            finished.append(tag)

        finished = []
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)
        with paths_taken() as taken:
            talk(0)
            if not (child := os.fork()):
                sys.exit()
            os.waitpid(child, 0)
            threads = [threading.Thread(target=talk, args=(tag,)) for tag in (1, 2, 3)]
            for action in (threading.Thread.start, threading.Thread.join):
                list(map(action, threads))
        signal.setitimer(signal.ITIMER_REAL, 0)
        assert len(finished) == 4 and taken["encrypted"] > 64 and taken["key_update"] > 100

    lab.run(2, *ON_LOOPBACK, program, records_per_key=5)


def test_a_large_message_moves_in_the_background(lab):
    def program(comm):
        message = bytearray(b"x" * (20 << 20)) if comm.rank == 0 else bytearray(20 << 20)
        request = comm.Isend(message, 1) if comm.rank == 0 else comm.Irecv(message, 0)
        if comm.rank == 0:
            wait_for("received")
        else:
            eventually(lambda: message[-1] == ord("x"))
            Path("received").touch()
        request.Wait()
        assert message.count(b"x") == len(message) and count_paths()["background_turn"]

    lab.run(2, *ON_LOOPBACK, program)


def test_a_sender_that_stops_in_mid_record_is_not_taken_for_an_attack(lab):
    def program(comm):
        comm.Barrier()
        message = bytearray(60_000)
        if comm.rank == 0:
            requests = [comm.Isend(message, 1) for _ in range(400)]
            Path("full").touch()
            ctypes.PyDLL(None).sleep(4)  # it keeps the GIL
            MPI.Request.Waitall(requests)
        else:
            wait_for("full")
            for _ in range(400):
                comm.Recv(message, 0)

    lab.run(2, *ON_LOOPBACK, "--node-timeout", 0.5, program)


def test_a_world_of_one_spawns_with_tls_in_place_of_ofi(lab):
    def program(comm):
        child = comm.Spawn(sys.executable, ["-c", "from pyrte import MPI; MPI.Comm.Get_parent().recv()"])
        child.send(None, 0)
        assert count_paths()["encrypted"]

    env = {"PYRTE_ENCRYPT": "always", "PYRTE_TRANSPORTS": "ofi,tcp"}
    lab.start(sys.executable, standalone(lab, program), env=env).succeed()


def test_a_deadlock_is_found(lab):
    result = lab.pyrte("-n", 2, *ON_LOOPBACK, "-c", "from pyrte import MPI; c = MPI.COMM_WORLD; c.Barrier(); c.recv()")
    assert "deadlock" in result.result().stderr


def test_ofi_alone_and_a_bad_value_are_errors(lab, cluster, over_ssh):
    for job in (
        lambda: cluster.start(lab, *over_ssh, "--transports", "ofi", "-c", "print('ran')"),
        lambda: cluster.srun(lab, "-N2 -n4", "--encrypt", "always", "--transports", "sm,ofi", "-c", "print('ran')"),
    ):
        result = job().result(30)
        assert result.returncode and result.stdout == "" and result.stderr.count("and ofi cannot be")
    assert 'expected auto, always or never, found "yes"' in lab.pyrte("--encrypt", "yes", "-c", "").result().stderr


def test_a_library_is_not_protected_and_pyrte_says_so(lab, cluster, over_ssh):
    speaks_pmi = "echo cmd=init pmi_version=1 pmi_subversion=1 >&$PMI_FD; read -r _ <&$PMI_FD"
    speaks_pmi += "; echo cmd=finalize >&$PMI_FD; read -r _ <&$PMI_FD"
    for words, warnings in [
        (["--engine", "library", "true"], 1),
        (["bash", "-c", speaks_pmi], 1),
        (["--encrypt", "never", "bash", "-c", speaks_pmi], 0),
    ]:
        said = cluster.start(lab, *over_ssh[:-2], *words).succeed().stderr
        assert said.count("cannot protect an MPI library's own traffic") == warnings


def without_openssl(lab, system_too):
    """The environment of a Python whose own OpenSSL is out of reach, as where it is linked statically."""
    (folder := lab.folder / "hidden").mkdir(exist_ok=True)
    (folder / "_ssl.py").write_text("del __file__")
    empty = [folder / f"libssl.so.{version}" for version in ("1.1", "3", "4") * system_too]
    for path in empty:  # once these are loaded, their names lead to no other
        require_programs("cc")
        subprocess.run(["cc", "-shared", f"-Wl,-soname,{path.name}", "-o", path, "-xc", os.devnull], check=True)
    return {
        "PYTHONPATH": str(folder),
        "LD_PRELOAD": " ".join(filter(None, [os.environ.get("LD_PRELOAD"), *map(str, empty)])),
    }


def test_a_python_that_hides_its_openssl_uses_the_systems(lab):
    job = lab.pyrte("-n", 2, *ON_LOOPBACK, count_encrypted, env=without_openssl(lab, False))
    assert job.succeed().stdout == "True True\n"


def test_without_openssl_nothing_goes_in_the_clear(lab, cluster):
    env = without_openssl(lab, True)
    result = lab.pyrte("-n", 2, *ON_LOOPBACK, "-c", "print('ran')", env=env).result()
    assert result.returncode and result.stdout == "" and "has no shared OpenSSL" in result.stderr
    env["PYRTE_INTERFACES"] = "eth1"
    with tapped(lab, cluster) as capture:
        lacking = cluster.start(lab, *PYRTE, "-n", 1, accept_secret, host="n2", env=env)  # needs none on its own
        said = start_job(lab, cluster, "never", "n1", connect_with_secret, lacking.line()).result().stderr
        assert "the connection must be encrypted, and it has no OpenSSL" in said
        having = start_job(lab, cluster, "launched", "n2", accept_secret)
        words = [*PYRTE, "-n", 1, "--encrypt", "never", connect_with_secret, having.line()]
        assert "has no shared OpenSSL" in cluster.start(lab, *words, host="n1", env=env).result().stderr
    assert b"rendezvous" not in capture
