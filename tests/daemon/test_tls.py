"""TLS sessions, the choice of TLS in the handshake, and the numbered pieces between daemons, all without sockets."""

import re
from collections import deque

import pytest
from harness import ROOT
from hypothesis import given
from hypothesis import strategies as st

from pyrte._engine import TlsSession
from pyrte.wire import handshake, pieces
from pyrte.wire.protocol import Malformed
from pyrte.wire.tls import Carrier

DAEMON, KEY = "ab" * 16, b"k" * 32
REQUEST = b"a request that nobody else may read " * 460  # two records


def converse(wish, encrypt, alter=lambda side, place, byte: byte, has_tls=True, recorded=None):
    """A caller and a daemon. Returns the request that the daemon took, if any, and all that each side sent."""

    def call():
        transcript = yield from handshake.challenge(DAEMON, handshake.USER_KEY, KEY, wish)
        yield from handshake.submit(transcript, KEY, REQUEST)

    def repeat():
        yield recorded

    answer = handshake.answer(DAEMON, lambda _: KEY, encrypt, lambda: has_tls)
    scripts = [Carrier().carry(call() if recorded is None else repeat()), Carrier().carry(answer)]
    sent, inboxes, steps, waiting = [bytearray(), bytearray()], [bytearray(), bytearray()], [b"", b""], deque([0, 1])
    while waiting:
        side = waiting.popleft()
        try:
            while not isinstance(step := steps[side], int) or step <= len(inboxes[side]):
                if isinstance(step, int):
                    data, inboxes[side] = bytes(inboxes[side][:step]), inboxes[side][step:]
                    steps[side] = scripts[side].send(data)
                else:
                    inboxes[1 - side] += bytes(alter(side, *item) for item in enumerate(step, len(sent[side])))
                    sent[side] += step
                    waiting.append(1 - side)
                    steps[side] = next(scripts[side])
        except StopIteration as end:
            if side == 1:
                assert inboxes == [b"", b""]  # nothing is left on a socket that may now go to a rank
                return end.value[1], sent
            steps[side] = 1 << 30  # the caller has no more to say
        except handshake.Rejected:
            break
    return None, sent


@pytest.mark.parametrize("wish", [handshake.WANTS_TLS, handshake.ELSEWHERE, handshake.SAME_HOST])
@pytest.mark.parametrize("encrypt", ["always", "auto", "never"])
def test_either_sides_wish_wins(wish, encrypt):
    clear = (wish, encrypt) in {
        (handshake.ELSEWHERE, "never"),
        (handshake.SAME_HOST, "never"),
        (handshake.SAME_HOST, "auto"),
    }
    request, sent = converse(wish, encrypt)
    assert request == REQUEST and (b"nobody else" in sent[0]) == clear
    request, sent = converse(wish, encrypt, has_tls=False)
    assert (request == REQUEST) == (b"nobody else" in sent[0]) == clear


def test_nobody_in_between_can_turn_tls_off():
    for wish, encrypt, changes in [
        (handshake.WANTS_TLS, "never", {(0, 8): handshake.ELSEWHERE}),
        (handshake.ELSEWHERE, "auto", {(0, 8): handshake.SAME_HOST}),
        (handshake.ELSEWHERE, "auto", {(1, 0): handshake.WELCOME[0]}),
    ]:
        request, sent = converse(wish, encrypt, lambda side, place, byte, to=changes: to.get((side, place), byte))
        assert request is None and len(sent[0]) == 41


@given(st.integers(0, 1), st.integers(0, 700) | st.integers(0, 20_000), st.integers(0, 7))
def test_an_altered_bit_never_changes_a_request(altered_side, altered_place, bit):
    def alter(side, place, byte):
        return byte ^ ((side, place) == (altered_side, altered_place)) << bit

    request, sent = converse(handshake.WANTS_TLS, "never", alter)
    # TLS leaves the version in the header of each side's first record unprotected, and gives it no meaning.
    harmless = altered_place - (73, 49)[altered_side] in (1, 2)
    if altered_place < len(sent[altered_side]):
        assert request is None or (harmless and request == REQUEST)


def test_a_recorded_connection_cannot_be_played_again():
    request, sent = converse(handshake.WANTS_TLS, "never")
    assert request == REQUEST and converse(handshake.WANTS_TLS, "never", recorded=bytes(sent[0]))[0] is None


def test_a_session_needs_the_key():
    client, server = TlsSession(KEY, True), TlsSession(b"x" * 32, False)
    assert not client.shake_hands(b"") and not server.shake_hands(client.take_outbox())
    assert "binder" in server.failure
    with pytest.raises(ValueError, match="32 bytes"):
        TlsSession(b"short", True)


def test_the_names_of_openssls_functions_are_in_the_order_of_their_fields():
    source = (ROOT / "ext/engine/transport/tls/openssl.pxi").read_text()
    assert re.findall(r"\(\*(\w+)\)\(", source) == re.search(r'b"""(.*?)"""', source, re.S)[1].split()


@given(st.lists(st.sampled_from([1, pieces.PIECE - 1, pieces.PIECE, pieces.PIECE + 1, 40_000]), min_size=2), st.data())
def test_packets_arrive_whole_and_a_missing_piece_is_noticed(sizes, data):
    packets, sender = [bytes([number % 256]) * size for number, size in enumerate(sizes)], pieces.Pieces()
    cut = [piece for packet in packets for piece in sender.cut(packet)]
    assert max(map(len, cut)) <= pieces.PIECE + pieces.HEADER
    assert list(filter(None, map(pieces.Pieces().join, cut))) == packets
    del cut[data.draw(st.integers(0, len(cut) - 2))]
    with pytest.raises(Malformed, match="removed on the way"):
        list(map(pieces.Pieces().join, cut))
