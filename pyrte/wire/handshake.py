"""How a connection to a daemon's gateway proves a shared secret, without sockets.

Each side is a generator that yields bytes to send, or a count of bytes that it needs. Nothing but
fixed-size fields is read before the proof, and nothing after the last byte: the rest belongs to a rank.

    caller   MAGIC, which key, its wish for TLS, the daemon's id, nonce
    daemon   verdict, nonce, proof
    caller   proof
    both     the handshake of TLS, if the verdict is for it; all that follows is then encrypted
    caller   length, proof of the request, request

The proofs cover the wish and the verdict, so nobody in between can talk the two out of TLS.
"""

from __future__ import annotations

import os
lazy from _blake2 import blake2b  # hashlib's own; importing hashlib would load OpenSSL
lazy from _operator import _compare_digest

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Generator
    from typing import TypeVar

    T = TypeVar("T")
    Script = Generator["bytes | int | StartTls", bytes, T]

MAGIC = b"pyrte\0\2"
FAMILY_KEY, USER_KEY, SAME_UID = b"FUL"  # the last is for Unix sockets, where the kernel vouches
WANTS_TLS, ELSEWHERE, SAME_HOST = b"TES"  # a caller that does not want it says where it is, for the daemon to decide
WELCOME, SOMEONE_ELSE, NO_KEY, WELCOME_WITH_TLS, NO_TLS = b"\0", b"\1", b"\2", b"\3", b"\4"
LARGEST_REQUEST = 256 << 20


class Rejected(Exception):
    """The other side is not who it should be."""


class AnotherDaemon(Rejected):
    """The address now belongs to another job."""


class Altered(Rejected):
    """TLS has refused what arrived."""


class StartTls:
    """The step of a script from which its connection is encrypted."""

    def __init__(self, key: bytes, transcript: bytes, is_client: bool) -> None:
        self.key = _proof(key, b"tls", transcript)
        self.is_client = is_client


def wants_tls(encrypt: str, same_host: bool) -> bool:
    """`encrypt` is the job's option, once it is settled."""
    return encrypt == "always" or (encrypt == "auto" and not same_host)


def uses_tls(transcript: bytes) -> bool:
    return transcript.endswith(WELCOME_WITH_TLS)


def _proof(key: bytes, *parts: bytes) -> bytes:
    return blake2b(b"".join(parts), key=key, digest_size=32).digest()


def _verify(proof: bytes, key: bytes, *parts: bytes) -> None:
    if not _compare_digest(proof, _proof(key, *parts)):
        raise Rejected("it has another key: it is another user's, or ~/.pyrte is not shared")


def frame(data: bytes) -> bytes:
    return len(data).to_bytes(4, "big") + data


def read_frame() -> Script[bytes]:
    length = int.from_bytes((yield 4), "big")
    if not 0 < length <= LARGEST_REQUEST:
        raise Rejected(f"it sent a message of {length} bytes")
    return (yield length)


def challenge(daemon_id: str, kind: int, key: bytes, wish: int) -> Script[bytes]:
    """The caller's first half: make sure of who answered. Returns the transcript, for `submit`."""
    greeting = MAGIC + bytes([kind, wish]) + bytes.fromhex(daemon_id) + os.urandom(16)
    yield greeting
    verdict = yield 1
    if verdict == NO_TLS:
        raise Rejected("the connection must be encrypted, and it has no OpenSSL to do that with")
    if verdict not in (WELCOME, WELCOME_WITH_TLS):
        raise Rejected("it cannot read its key") if verdict == NO_KEY else AnotherDaemon("another job answered")
    answer = yield 48
    transcript = greeting + answer[:16] + verdict
    _verify(answer[16:], key, b"daemon", transcript)
    if wish == WANTS_TLS and not uses_tls(transcript):
        raise Rejected("it will not encrypt the connection")
    return transcript


def submit(transcript: bytes, key: bytes, request: bytes) -> Script[None]:
    proof = _proof(key, b"caller", transcript)
    signed = frame(_proof(key, b"request", transcript, request) + request)
    if uses_tls(transcript):
        yield proof
        yield StartTls(key, transcript, is_client=True)
        yield signed
    else:
        yield proof + signed


def answer(
    daemon_id: str, key_for: Callable[[int], bytes | None], encrypt: str, has_tls: Callable[[], bool]
) -> Script[tuple[int, bytes]]:
    """The daemon's side. Returns the kind of key that was proved, and the request."""
    if (yield len(MAGIC)) != MAGIC:
        raise Rejected("it does not speak pyrte's protocol")
    fields = yield 34
    kind, wish, wanted = fields[0], fields[1], fields[2:-16].hex()
    key = key_for(kind) if wanted == daemon_id else None
    if key is None:
        yield NO_KEY if wanted == daemon_id else SOMEONE_ELSE
        raise Rejected("it asked for another daemon or key")
    tls = wish == WANTS_TLS or wants_tls(encrypt, wish == SAME_HOST)
    if tls and not has_tls():
        yield NO_TLS
        raise Rejected("it needs TLS")
    verdict, nonce = WELCOME_WITH_TLS if tls else WELCOME, os.urandom(16)
    transcript = MAGIC + fields + nonce + verdict
    yield verdict + nonce + _proof(key, b"daemon", transcript)
    _verify((yield 32), key, b"caller", transcript)
    if tls:
        yield StartTls(key, transcript, is_client=False)
    signed = yield from read_frame()
    _verify(signed[:32], key, b"request", transcript, signed[32:])
    return kind, signed[32:]
