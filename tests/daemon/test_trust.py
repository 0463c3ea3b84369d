"""Strangers on a job's own sockets neither get in nor stall it."""

import json
import os
import random
import re
import socket
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from harness import PYRTE, eventually, require_root

from pyrte import MPI
from pyrte.wire.channel import encode
from pyrte.wire.handshake import MAGIC

NOBODY = 65534


def pester(comm, addresses):
    """Noise, half a greeting, and more silent connections than a daemon keeps."""
    kept = []
    for address in addresses:
        for number in range(200):
            kept.append(sock := socket.create_connection(address))
            if number % 3 == 0:
                sock.sendall(MAGIC * (number % 2) + random.Random(number).randbytes(number * 5))
    print("pestering", flush=True)
    sys.stdin.read()


def late_talker(comm):
    print("waiting")
    while not os.path.exists("go"):
        comm.Iprobe()
    assert comm.alltoall([comm.rank] * comm.size) == list(range(comm.size))


def test_stray_and_silent_connections(lab, cluster):
    job = cluster.srun(lab, "-N3", late_talker)
    job.line()
    listeners = re.findall(r":(\d+) .*python", cluster.shell("n1", "ss -Hltnp"))
    assert len(listeners) == 2  # the daemons' tree, and the gateway
    script = lab.script(pester, [("n1", int(port)) for port in listeners])
    script.write_text(script.read_text().replace("from mpi4py", "from pyrte"))
    stranger = cluster.start(lab, sys.executable, script)
    stranger.line()
    (lab.folder / "go").touch()
    assert job.succeed(15).stderr == ""
    stranger.succeed(input="")


def test_a_daemon_with_an_unknown_key_is_not_admitted(lab):
    """The stranger even knows the parent's public key, as anyone can under PMI-2."""

    def program(comm):
        from pyrte.daemon.mesh import Mesh, key_pair
        from pyrte.wire.loop import Loop

        loop, heard = Loop(), []
        parent, child, stranger = (
            Mesh(loop, index, key_pair(secret, index), 30, lambda *got: heard.append(got), print)
            for index, secret in ((0, b"job"), (1, b"job"), (1, b"other"))
        )
        parent.allow(1, key_pair(b"job", 1)[0])
        port = parent.listen([0])
        for delay, mesh, word in ((0, stranger, "evil"), (0.5, child, "good")):
            loop.after(delay, lambda mesh=mesh: mesh.join(["127.0.0.1"], [port], key_pair(b"job", 0)[0]))
            mesh.send(0, (word,))
        loop.after(1.5, lambda: setattr(loop, "running", False))
        loop.run()
        assert heard == [(1, ("good",))] and not stranger.joined

    lab.run(1, program)


def test_another_user_is_turned_away_from_the_local_sockets(lab):
    require_root()
    job = lab.pyrte("-n", 2, late_talker)
    job.line()  # of each rank, which has its doorbell by then
    job.line()
    eventually(lambda: list((lab.folder / "home").glob("jobs/*.json")))  # the gateway is open by then
    own = {os.readlink(entry) for pid in lab.processes() for entry in os.scandir(f"/proc/{pid}/fd")}
    rows = [line.split() for line in Path("/proc/net/unix").read_text().splitlines()]
    names = {(int(row[4], 16), "\0" + row[7][1:]) for row in rows if len(row) == 8 and f"socket:[{row[6]}]" in own}
    assert len(names) == 4  # the ranks' door, the gateway, and two doorbells
    for kind, name in names:
        with socket.socket(socket.AF_UNIX, kind) as sock:
            os.seteuid(NOBODY)
            try:
                sock.connect(name)
            finally:
                os.seteuid(0)
            sock.settimeout(10)
            try:
                sock.send(b"\0" + encode(("join", 0, 0, 1, 1)))
                assert kind == socket.SOCK_DGRAM or sock.recv(100) == b""
            except ConnectionError:
                pass
    (lab.folder / "go").touch()
    assert job.succeed().stderr == ""


def test_another_users_port(lab, cluster):
    def visitor(comm):
        with pytest.raises(MPI.Exception, match="another key"):
            comm.Connect(sys.argv[1])

    host = cluster.srun(
        lab,
        "-w n1",
        "-c",
        "from pyrte import MPI; p = MPI.Open_port(); print(p); print(MPI.COMM_WORLD.Accept(p).recv())",
    )
    port = host.line()
    cluster.srun(lab, "-w n2", visitor, port, env={"PYRTE_HOME": str(lab.folder / "theirs")}).succeed()
    cluster.srun(
        lab,
        "-w n2",
        "-c",
        "import sys; from pyrte import MPI; MPI.COMM_WORLD.Connect(sys.argv[1]).send('mine', 0)",
        port,
    ).succeed()
    assert host.succeed().stdout == "mine\n"


def test_the_key_is_private_and_on_no_command_line(lab, cluster):
    job = cluster.srun(lab, "-N2", late_talker)
    job.line()
    key = lab.folder / "home/key"
    assert (stat.S_IMODE(key.stat().st_mode), stat.S_IMODE(key.parent.stat().st_mode)) == (0o600, 0o700)
    assert not any(key.read_text().strip() in command for command in lab.processes().values())
    (lab.folder / "go").touch()
    job.succeed()
    key.chmod(0o640)
    result = cluster.srun(lab, "-N2", "-c", "").result(20)
    assert result.returncode and f"other users can read or write {key}" in result.stderr


def test_stored_records_keep_their_format(lab):
    """What is in ~/.pyrte must open in every later version."""
    job = lab.start(*PYRTE, "-n", 1, "-c", "import pyrte; pyrte.publish('name', 5); print(); input()")
    job.line()
    (name,) = (lab.folder / "home/names").iterdir()
    assert name.name == subprocess.run("sha256sum", input=b"name", capture_output=True).stdout.split()[0].decode()
    header, _, value = name.read_bytes().partition(b"\n")
    assert (set(json.loads(header)), value) == ({"token", "format", "name", "job", "contact"}, b"\x80\x05K\x05.")
    (listed,) = eventually(lambda: list((lab.folder / "home").glob("jobs/*.json")))
    assert set(json.loads(listed.read_text())) == {"uid", "jobid", "size", "hosts", "command", "started", "contact"}
    job.succeed(input="\n")
    assert not [path for path in (lab.folder / "home").rglob("*") if path.is_file()]


def test_the_trees_port_takes_little_before_the_proof(lab):
    def program(comm):
        import threading

        from pyrte.daemon.mesh import LARGEST_MESSAGE, Mesh, key_pair
        from pyrte.wire.loop import Loop

        loop = Loop()
        port = Mesh(loop, 0, key_pair(b"job", 0), 30, print, print).listen([0])
        threading.Thread(target=loop.run, daemon=True).start()
        greeting = (b"\xff" + bytes(8) + b"\x7f\x03\x00CURVE").ljust(64, b"\0")
        assert LARGEST_MESSAGE < 17 << 10
        with socket.create_connection(("127.0.0.1", port), timeout=8) as sock:  # before the handshake's own time limit
            sock.sendall(greeting + b"\x06" + (LARGEST_MESSAGE + 1).to_bytes(8, "big"))  # announces a command
            while sock.recv(100):
                pass

    lab.run(1, program)


def test_a_steps_ports_depend_on_the_users_key(lab):
    code = (
        "from pyrte.daemon.mesh import derived_ports; from pyrte.daemon.wireup import secret_of_step;"
        "print(derived_ports(secret_of_step('7.0'), 0))"
    )
    first, again, other = (
        lab.start(sys.executable, "-c", code, env={"PYRTE_HOME": home}).succeed().stdout for home in ("a", "a", "b")
    )
    assert first == again != other


SQUATTER = f"""
import os, socket, subprocess, sys
from pyrte import slurm

step, taken = slurm.Step(), []
os.seteuid({NOBODY})
for ending in ("", "+" + "0" * 32) if step.starts_daemon else ():
    taken.append(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
    taken[-1].bind("\\0pyrte-" + step.socket_name + ending)
    if sys.argv[1] == "listens":
        taken[-1].listen(0)
os.seteuid(0)
sys.exit(subprocess.call(sys.argv[2:]))
"""


@pytest.mark.parametrize(("how", "launcher"), [("listens", PYRTE), ("binds", [sys.executable])])
def test_another_user_cannot_stop_a_step_by_taking_its_sockets_name(lab, cluster, how, launcher):
    def program(comm):
        child = comm.Spawn(sys.executable, ["-c", "from mpi4py import MPI; MPI.Comm.Get_parent().Barrier()"])
        child.Barrier()
        print(comm.allreduce(1))

    script = lab.script(program)
    script.write_text(script.read_text().replace("from mpi4py", "from pyrte"))
    job = cluster.start(lab, "srun", "-N2", "-n4", sys.executable, lab.script(SQUATTER), how, *launcher, script)
    assert job.succeed().stdout == "4\n" * 4
