"""The control plane's messages and protocols, and the engine's parser on hostile bytes."""

import ast
import importlib
import marshal
import math
import os
import random
import re
import socket
import sys
from collections import Counter, deque

import fuzz
import pytest
from harness import ROOT, require, require_programs
from hypothesis import given
from hypothesis import strategies as st

from pyrte import MPI, Topology
from pyrte.daemon.segment import find_domains
from pyrte.errors import PyrteError
from pyrte.jobmap import JobMap, to_runs
from pyrte.rank import ports
from pyrte.wire import handshake, in_tree, pmi2, to_rank
from pyrte.wire.channel import Channel, closed, decode, encode, fault_text
from pyrte.wire.protocol import Fds, Handlers, Malformed, Message
from pyrte.wire.tree import EVERYONE, FAN_OUT, Tree, depth_of, downward

DAEMON = "ab" * 16


class Simulation:
    """Daemons in one process. Each link keeps its order; between links the order is random."""

    def __init__(self, count):
        self.links, self.busy = {}, []
        self.messages, self.bytes = Counter(), Counter()
        self.delivered = [[] for _ in range(count)]
        self.trees = [Tree(index, count, self._sender(index), self.delivered[index].append) for index in range(count)]
        self._sizes = {}

    def _sender(self, source):
        def send(target, packet):
            if id(packet[1]) not in self._sizes or not downward.matches(packet):
                self._sizes[id(packet[1])] = len(marshal.dumps(packet))
            for end in (source, target):
                self.messages[end] += 1
                self.bytes[end] += self._sizes[id(packet[1])]
            self.links.setdefault((source, target), deque()).append(packet)
            self.busy.append((source, target))

        return send

    def run(self):
        draw = random.Random(0)
        while self.busy:
            pick = draw.randrange(len(self.busy))
            self.busy[pick], self.busy[-1] = self.busy[-1], self.busy[pick]
            source, target = link = self.busy.pop()
            self.trees[target].packets.dispatch(source, self.links[link].popleft())


def wire_up(count):
    """A job of 64 ranks per node, from its nodes' reports to its end. Returns the busiest daemon's load."""
    world = Simulation(count)
    for index, tree in enumerate(world.trees):
        record = {
            "id": f"{index:032x}",
            "node": f"{index:040x}",
            "hostname": f"n{index}",
            "port": 40000,
            "daemon": index,
        }
        record |= {
            "addresses": [("ib0", f"10.0.{index >> 8}.{index & 255}", 16, 10**8)],
            "switch": f"s{index // 32}",
            "cu": None,
        }
        tree.fence(in_tree.report_nodes(EVERYONE, [(record, {"tasks": to_runs(range(index, 64 * count, count))})]))
    world.run()
    reports = sorted(world.delivered[0].pop()[-1], key=lambda report: report[0]["daemon"])
    job = JobMap(7, "", "", [record for record, _ in reports], [more["tasks"] for _, more in reports])
    world.trees[0].broadcast(in_tree.start_job(job.to_wire(), {}, {}))
    world.run()
    assert JobMap(*world.delivered[-1][0][1]).node_of(64 * count - 1)["hostname"] == f"n{count - 1}"
    for stage, order in ((in_tree.ranks_finished, in_tree.end_job), (in_tree.ranks_exited, in_tree.forget_job)):
        for tree in world.trees:
            tree.fence(stage(EVERYONE))
        world.run()
        assert world.delivered[0].pop() == stage(EVERYONE)
        world.trees[0].broadcast(order(7))
    world.run()
    assert all(own[-1] == in_tree.forget_job(7) for own in world.delivered)
    return max(world.messages.values()), max(world.bytes.values())


def test_wire_up_scales_to_ten_thousand_nodes():
    (small_messages, small_bytes), (messages, size) = wire_up(1000), wire_up(10_000)
    assert messages == small_messages == 6 * (FAN_OUT + 1)
    assert size < 10.5 * small_bytes
    assert depth_of(9999) <= math.ceil(math.log(10_000, FAN_OUT))


@given(
    st.integers(1, 400).flatmap(lambda count: st.tuples(st.just(count), st.sets(st.integers(0, count - 1), min_size=1)))
)
def test_fences_routes_and_scatters(drawn):
    count, members = drawn
    world = Simulation(count)
    for tree in world.trees:
        tree.add_group(5, members)
    for index in members:  # a second fence may begin before the first is complete
        for number in (0, 1):
            world.trees[index].fence(("f", 5, number, [(number, index)]))
        world.trees[index].send(max(members), ("from", index))
    world.trees[0].scatter(("mine", {index: -index for index in members}))
    world.run()
    fences = [message for message in world.delivered[0] if message[0] == "f"]
    assert [sorted(items) for *_, items in fences] == [
        [(number, index) for index in sorted(members)] for number in (0, 1)
    ]
    assert {message[1] for message in world.delivered[max(members)] if message[0] == "from"} == members
    assert all(
        ("mine", {index: -index} if index in members else {}) in own for index, own in enumerate(world.delivered)
    )


def drive(script, incoming):
    """Runs a script on these bytes. Returns what it sent and its result, which is None if it wants more."""
    sent = b""
    try:
        step = next(script)
        while not isinstance(step, int) or step <= len(incoming):
            if isinstance(step, int):
                step, incoming = script.send(incoming[:step]), incoming[step:]
            else:
                sent, step = sent + step, next(script)
    except StopIteration as end:
        return sent, end.value
    return sent, None


def shake(caller_key, daemon_key, flip=None, wanted=DAEMON):
    """The whole handshake, with one bit of the caller's last message flipped on request."""
    caller, daemon = (
        handshake.challenge(wanted, handshake.USER_KEY, caller_key, handshake.ELSEWHERE),
        handshake.answer(DAEMON, lambda _: daemon_key, "never", bool),
    )
    greeting = next(caller)
    assert (next(daemon), daemon.send(greeting[:7])) == (7, 34)
    answer = daemon.send(greeting[7:])
    signed = bytearray(next(handshake.submit(drive(caller, answer)[1], caller_key, b"request")))
    if flip is not None:
        signed[flip // 8 % len(signed)] ^= 1 << flip % 8
    return drive(daemon, bytes(signed))[1]


def test_the_handshake_needs_the_key_and_the_right_daemon():
    assert shake(b"key", b"key") == (handshake.USER_KEY, b"request")
    with pytest.raises(handshake.Rejected, match="another key"):
        shake(b"key", b"other")
    with pytest.raises(handshake.AnotherDaemon):
        shake(b"key", b"key", wanted="cd" * 16)


def lets_in(attempt):
    try:
        return attempt() is not None
    except handshake.Rejected:
        return False


@given(st.integers(0, 10_000), st.binary(max_size=300))
def test_nothing_else_gets_through_the_handshake(flip, noise):
    assert not lets_in(lambda: shake(b"key", b"key", flip))
    for prefix in (b"", handshake.MAGIC + b"UE" + bytes.fromhex(DAEMON)):
        daemon = handshake.answer(DAEMON, lambda _: b"key", "never", bool)
        assert not lets_in(lambda daemon=daemon, prefix=prefix: drive(daemon, prefix + noise)[1])


@given(st.lists(st.tuples(st.text(), st.integers(0, 70_000).map(bytes)), max_size=2))
def test_channel_messages_of_any_size(messages):
    ours, theirs = map(Channel, socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET))
    for message in messages:
        ours.send(message)
    ours.socket.send(b"a stack")
    ours.close()
    assert list(theirs.receive()) == [*messages, fault_text(b"a stack"), closed()]
    theirs.close()


def test_descriptors_travel_as_a_field():
    ours, theirs = map(Channel, socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET))
    reader, writer = os.pipe()
    ours.send(to_rank.connected(5, interface="lo", tls=None, fds=Fds([writer])))
    ours.send(to_rank.connected(6, "lo", None, Fds()))
    with_one, with_none = theirs.receive()
    assert (with_one[:3], with_none) == (("connected", 5, "lo"), ("connected", 6, "lo", None, []))
    with open(*with_one[4], "wb") as copy:
        copy.write(b"through")
    with open(reader, "rb") as pipe:
        assert pipe.read() == b"through"  # which ends only because the sender's descriptor is closed too
    ours.close()
    theirs.close()


def declared_messages():
    """(module, name) of each."""
    modules = [importlib.import_module(f"pyrte.wire.{path.stem}") for path in (ROOT / "pyrte/wire").glob("[a-z]*.py")]
    return [
        (module.__name__.rpartition(".")[2], name)
        for module in modules
        for name, value in vars(module).items()
        if isinstance(value, Message)
    ]


def test_every_message_has_one_declaration_a_sender_and_a_handler():
    declared = declared_messages()
    names = [name for _, name in declared]
    assert len(set(names)) == len(names) > 80
    sent, handled = set(), set()
    for path in (ROOT / "pyrte").rglob("*.py"):
        tree = ast.parse(path.read_text())
        spellings = {f"{module}.{name}": name for module, name in declared}
        spellings |= {name: name for module, name in declared if path == ROOT / f"pyrte/wire/{module}.py"}
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("pyrte.wire."):
                spellings |= {alias.name: alias.name for alias in node.names if alias.name in names}
        for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
            sent.add(spellings.get(ast.unparse(call.func)))
            if isinstance(call.func, ast.Attribute) and call.func.attr == "on":
                handled.add(spellings.get(ast.unparse(call.args[0])))
    assert set(names) - handled == set()
    assert set(names) - sent == set()


TYPED_USES = """
from pyrte.daemon.node import Node
from pyrte.daemon.ranks import JobTable, Rank
from pyrte.daemon.services import Reply
from pyrte.jobmap import Contact
from pyrte.rank.daemon_link import DaemonLink
from pyrte.wire import from_rank, in_tree, requests, to_rank

def senders(node: Node, rank: Rank, daemon: DaemonLink) -> None:
    rank.send(to_rank.probe(1))
    rank.send(to_rank.probe("1"))  # wrong: the type of a field
    rank.send(to_rank.probe())  # wrong: a missing field
    rank.send(to_rank.probe(number=1))  # wrong: the name of a field
    rank.send(("probe", 1))  # wrong: not declared
    rank.send(from_rank.dial(1))  # wrong: the direction
    daemon.send(from_rank.blocked(1, {"stall": 1}))  # wrong: a record that lacks fields
    node.tree.tell_root(in_tree.failure(1, "text"))
    node.tree.broadcast(in_tree.failure(1, "text"))  # wrong: only for the root
    node.tree.fence(in_tree.spawn_ready(1, [2]))  # wrong: the items of a fence

def good(rank: Rank, name: int, text: str) -> None: ...
def mistyped(rank: Rank, name: str, text: str) -> None: ...
def short(rank: Rank, name: int) -> None: ...
def long(rank: Rank, name: int, text: str, more: int) -> None: ...
def swapped(vpid: int, jobid: int) -> None: ...
def alive(reply: Reply[bool], uid: str) -> None: ...
def mute(reply: Reply[None], uid: str) -> None: ...
def vague(reply: Reply[object], uid: str) -> None: ...

def handlers(node: Node, jobs: JobTable) -> None:
    jobs.messages.on(from_rank.link_broke)(good)
    jobs.messages.on(from_rank.link_broke)(mistyped)  # wrong: the type of a parameter
    jobs.messages.on(from_rank.link_broke)(short)  # wrong: a missing parameter
    jobs.messages.on(from_rank.link_broke)(long)  # wrong: one parameter too many
    node.messages.on(in_tree.rank_closing)(swapped)  # wrong: the order of two parameters of one type
    node.messages.on(to_rank.deadlock)(lambda: None)  # wrong: never arrives here
    node.services.on(requests.is_alive)(alive)
    node.services.on(requests.is_alive)(mute)  # wrong: the type of the reply
    node.services.on(requests.is_alive)(vague)  # wrong: it could answer with anything
    node.services.on(requests.is_alive)(lambda reply, uid: reply("yes"))  # wrong: the answer

def replies(daemon: DaemonLink, contact: Contact) -> None:
    daemon.call(requests.stacks()).upper()
    daemon.call(requests.stacks()).decode()  # wrong: the reply is no bytes
    daemon.call(requests.contact())["port"]
    daemon.call(requests.contact())["ports"]  # wrong: no such field
    pid, cpus = daemon.call_other_job(contact, requests.get_process(1, 2))
    daemon.call_other_job(contact, requests.get_process(1, 2))[2]  # wrong: a relayed reply keeps its type
"""


def test_mypy_checks_senders_handlers_and_replies(lab):
    require(importlib.util.find_spec("mypy"), "needs mypy")
    (uses := lab.folder / "uses.py").write_text(TYPED_USES)
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "--config-file=", uses]
    output = lab.start(*command, env={"MYPYPATH": str(ROOT)}).result(110).stdout
    rejected = {int(number) for number in re.findall(r"^uses\.py:(\d+): error", output, re.M)}
    assert rejected == {number for number, line in enumerate(TYPED_USES.split("\n"), 1) if "# wrong" in line}, output


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (b"\xff\xff", "expected a control message, found b'"),
        (encode(5), "expected a control message, found 5"),
        (encode(()), r"expected a control message, found \(\)"),
        (encode(([], 1)), "expected a control message, found"),
        (encode(("prove", 1)), 'unknown control message "prove"'),
        (encode(("probe", 1, 2)), r'"probe" to have the fields \(wave\), found 2'),
    ],
)
def test_a_malformed_message_is_refused(data, complaint):
    handlers, waves = Handlers(), []
    handlers.on(to_rank.probe)(waves.append)
    handlers.dispatch(decode(encode(to_rank.probe(7))))
    with pytest.raises(Malformed, match=complaint):
        handlers.dispatch(decode(data))
    assert waves == [7]


def test_a_malformed_message_from_a_rank_ends_the_job(lab):
    def program(comm):
        from pyrte.rank import runtime

        if comm.rank == 1:
            runtime.current().daemon.send(("dial", 1, 2))
        comm.recv(source=1 - comm.rank)

    result = lab.pyrte("-n", 2, program).result(30)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert re.match(r'pyrte: the daemon of rank 1 on \S+ expected the control message "dial" to have', result.stderr)


def test_the_gateway_serves_only_public_requests(lab):
    def program(comm):
        from pyrte.rank import runtime
        from pyrte.wire import requests

        rank = runtime.current()
        contact = rank.daemon.call(requests.contact())
        for request in (requests.close_port("1"), ("is_alive",), ("nonsense", 1)):
            with pytest.raises(MPI.Exception, match="unknown control message"):
                rank.daemon.call_other_job(contact, request)
        assert rank.daemon.call_other_job(contact, requests.is_alive(rank.map.uid)) is True

    lab.run(1, program)


def test_a_ranks_domain_is_the_one_object_that_holds_all_its_cpus():
    require_programs("hwloc-calc")
    topology = Topology.load("pack:2 numa:2 l3:2 core:2 pu:1")
    cores = [1 << core for core in range(16)]
    spanning = {
        0b11: (0, 0, 0),
        0b110: (0, 0, -1),
        0b11000: (0, -1, -1),
        0xFFFF: (-1, -1, -1),
        1 << 16 | 1: (-1, -1, -1),
    }
    expected = [(core // 8, core // 4, core // 2) for core in range(16)] + list(spanning.values())
    assert find_domains([*cores, *spanning], lambda: topology) == expected
    assert find_domains([1] * 17, lambda: Topology.load("pack:2 core:2 pu:1")) == [(0, 0, -1)] * 17  # it has no L3


def test_a_small_job_loads_no_topology_and_a_large_one_can_do_without():
    attempts = []

    def unreadable():
        attempts.append(1)
        raise PyrteError("hwloc-calc cannot read the topology")

    assert (find_domains([1] * 16, unreadable), attempts) == (None, [])
    assert (find_domains([1] * 17, unreadable), attempts) == (None, [1])


@pytest.mark.parametrize("ranks", [16, 17])
def test_all_ranks_of_a_node_are_told_the_same_domains(lab, ranks):
    def program(comm):
        from pyrte.rank import runtime
        from pyrte.wire import requests

        rank = runtime.current()
        own = rank.admission.welcome["memory"]
        (met, _), _ = rank.daemon.call_with_fds(requests.meet(rank.map.jobid, rank.vpid, rank.map.to_wire()))
        assert comm.allgather(own) == [met] * comm.size
        assert own["vpids"] == list(range(comm.size)) and own["oversubscribed"] is True
        cpus = comm.allgather(list(rank.cpus))
        assert own["domains"] == (None if comm.size == 16 else [(cpu, cpu, cpu) for (cpu,) in cpus])
        assert {cpu for (cpu,) in cpus} == {0, 1}
        assert rank.job.domains == dict(enumerate(own["domains"] or ()))

    require_programs("hwloc-calc")
    require({0, 1} <= os.sched_getaffinity(0), "needs CPUs 0 and 1")
    machine = {"HWLOC_SYNTHETIC": "pack:2 numa:1 l3:1 core:1 pu:1"}
    lab.pyrte("-n", ranks, "--bind-to", "core:overload-allowed", program, env=machine).succeed()


@given(st.dictionaries(st.text("abc-", min_size=1), st.text("abc=, ")))
def test_pmi_replies(fields):
    assert pmi2.parse_reply("".join(f"{key}={value};" for key, value in fields.items())) == fields


@given(st.integers(0, 999), st.characters())
def test_a_mistyped_port_is_refused(position, typo):
    contact = {"id": DAEMON, "node": "12", "hostname": "n1", "port": 4000, "addresses": [("", "fd00::1", 0, 25000)]}
    name = ports.format_name("0f", contact)
    assert ports.parse_name(name + "\n") == ("0f", contact)
    position %= len(name)
    if typo != name[position]:
        with pytest.raises(MPI.Exception, match="mistyped"):
            ports.parse_name(name[:position] + typo + name[position + 1 :])


def test_the_engines_parsers_survive_hostile_bytes(lab):
    assert "survived" in lab.start(sys.executable, fuzz.__file__, 1500).succeed().stdout
