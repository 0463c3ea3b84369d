"""The control plane's protocols, without sockets, and the engine's parser on hostile bytes."""

import marshal
import math
import random
import socket
import sys
from collections import Counter, deque

import fuzz
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyrte import MPI
from pyrte.jobmap import JobMap, to_runs
from pyrte.rank import ports
from pyrte.wire import handshake, pmi2
from pyrte.wire.channel import Channel
from pyrte.wire.tree import EVERYONE, FAN_OUT, Tree, depth_of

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
            if id(packet[1]) not in self._sizes or packet[0] != "down":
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
            self.trees[target].receive(source, self.links[link].popleft())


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
        tree.fence("nodes", EVERYONE, 0, [(record, {"tasks": to_runs(range(index, 64 * count, count))})])
    world.run()
    reports = sorted(world.delivered[0].pop()[3], key=lambda report: report[0]["daemon"])
    job = JobMap(7, "", "", [record for record, _ in reports], [more["tasks"] for _, more in reports])
    world.trees[0].broadcast(("job", job.to_wire()), {})
    world.run()
    assert JobMap(*world.delivered[-1][0][1]).node_of(64 * count - 1)["hostname"] == f"n{count - 1}"
    for stage in ("finished", "exited"):
        for tree in world.trees:
            tree.fence(stage, EVERYONE, 0, [])
        world.run()
        world.trees[0].broadcast((stage,))
    world.run()
    assert all(own[-1] == ("exited",) for own in world.delivered)
    return max(world.messages.values()), max(world.bytes.values())


def test_wire_up_scales_to_ten_thousand_nodes():
    (small_messages, small_bytes), (messages, size) = wire_up(1000), wire_up(10_000)
    assert messages == small_messages == 6 * (FAN_OUT + 1)
    assert size < 10.5 * small_bytes
    assert depth_of(9999) <= math.ceil(math.log(10_000, FAN_OUT))


@given(
    st.integers(1, 400).flatmap(lambda count: st.tuples(st.just(count), st.sets(st.integers(0, count - 1), min_size=1)))
)
def test_fences_routes_and_parcels(drawn):
    count, members = drawn
    world = Simulation(count)
    for tree in world.trees:
        tree.add_group(5, members)
    for index in members:  # a second fence may begin before the first is complete
        for number in (0, 1):
            world.trees[index].fence("f", 5, number, [(number, index)])
        world.trees[index].route(max(members), ("from", index))
    world.trees[0].broadcast(("mine",), {index: -index for index in members})
    world.run()
    fences = [message for message in world.delivered[0] if message[0] == "f"]
    assert [sorted(items) for *_, items in fences] == [
        [(number, index) for index in sorted(members)] for number in (0, 1)
    ]
    assert {message[1] for message in world.delivered[max(members)] if message[0] == "from"} == members
    assert all(("mine", -index if index in members else None) in own for index, own in enumerate(world.delivered))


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
        handshake.challenge(wanted, handshake.USER_KEY, caller_key),
        handshake.answer(DAEMON, lambda _: daemon_key),
    )
    greeting = next(caller)
    assert (next(daemon), daemon.send(greeting[:8])) == (8, 33)
    answer = daemon.send(greeting[8:])
    signed = bytearray(handshake.submit(drive(caller, answer)[1], caller_key, b"request"))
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
    for prefix in (b"", handshake.MAGIC + b"U" + bytes.fromhex(DAEMON)):
        assert not lets_in(lambda prefix=prefix: drive(handshake.answer(DAEMON, lambda _: b"key"), prefix + noise)[1])


@given(st.lists(st.tuples(st.text(), st.integers(0, 70_000).map(bytes)), max_size=2))
def test_channel_messages_of_any_size(messages):
    ours, theirs = map(Channel, socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET))
    for message in messages:
        ours.send(message)
    ours.socket.send(b"a stack")
    ours.close()
    assert [message for message, _ in theirs.receive()] == [*messages, ("text", b"a stack"), ("closed",)]
    theirs.close()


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
