"""How a connection to a daemon's gateway proves a shared secret, without sockets.

Each side is a generator that yields bytes to send, or a count of bytes that it needs. Nothing but
fixed-size fields is read before the proof, and nothing after the last byte: the rest belongs to a rank.

    caller   MAGIC, which key, the daemon's id, nonce
    daemon   verdict, nonce, proof
    caller   proof, length, proof of the request, request
"""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Generator
    from typing import TypeVar

    T = TypeVar("T")
    Script = Generator[bytes | int, bytes, T]

MAGIC = b"pyrte\0\0\1"
FAMILY_KEY, USER_KEY, SAME_UID = b"FUL"  # the last is for Unix sockets, where the kernel vouches
WELCOME, SOMEONE_ELSE, NO_KEY = b"\0", b"\1", b"\2"
LARGEST_REQUEST = 256 << 20


class Rejected(Exception):
    """The other side is not who it should be."""


class AnotherDaemon(Rejected):
    """The address now belongs to another job."""


def _proof(key: bytes, *parts: bytes) -> bytes:
    from _blake2 import blake2b  # hashlib's own; importing hashlib would load OpenSSL

    return blake2b(b"".join(parts), key=key, digest_size=32).digest()


def _verify(proof: bytes, key: bytes, *parts: bytes) -> None:
    from _operator import _compare_digest

    if not _compare_digest(proof, _proof(key, *parts)):
        raise Rejected("it has another key: it is another user's, or ~/.pyrte is not shared")


def frame(data: bytes) -> bytes:
    return len(data).to_bytes(4, "big") + data


def read_frame() -> Script[bytes]:
    length = int.from_bytes((yield 4), "big")
    if not 0 < length <= LARGEST_REQUEST:
        raise Rejected(f"it sent a message of {length} bytes")
    return (yield length)


def challenge(daemon_id: str, kind: int, key: bytes) -> Script[bytes]:
    """The caller's first half: make sure of who answered. Returns the transcript, for `submit`."""
    greeting = MAGIC + bytes([kind]) + bytes.fromhex(daemon_id) + os.urandom(16)
    yield greeting
    verdict = yield 1
    if verdict != WELCOME:
        raise Rejected("it cannot read its key") if verdict == NO_KEY else AnotherDaemon("another job answered")
    answer = yield 48
    _verify(answer[16:], key, b"daemon", greeting, answer[:16])
    return greeting + answer[:16]


def submit(transcript: bytes, key: bytes, request: bytes) -> bytes:
    return _proof(key, b"caller", transcript) + frame(_proof(key, b"request", transcript, request) + request)


def answer(daemon_id: str, key_for: Callable[[int], bytes | None]) -> Script[tuple[int, bytes]]:
    """The daemon's side. Returns the kind of key that was proved, and the request."""
    if (yield len(MAGIC)) != MAGIC:
        raise Rejected("it does not speak pyrte's protocol")
    greeting = MAGIC + (yield 33)
    kind, wanted = greeting[len(MAGIC)], greeting[len(MAGIC) + 1 : -16].hex()
    key = key_for(kind) if wanted == daemon_id else None
    if key is None:
        yield NO_KEY if wanted == daemon_id else SOMEONE_ELSE
        raise Rejected("it asked for another daemon or key")
    nonce = os.urandom(16)
    yield WELCOME + nonce + _proof(key, b"daemon", greeting, nonce)
    _verify((yield 32), key, b"caller", greeting, nonce)
    signed = yield from read_frame()
    _verify(signed[:32], key, b"request", greeting, nonce, signed[32:])
    return kind, signed[32:]
