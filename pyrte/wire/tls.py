"""Carrying a connection's scripts through TLS, without sockets."""

from __future__ import annotations

from pyrte.errors import PyrteError
from pyrte.wire.handshake import Altered, Rejected, StartTls
lazy from pyrte._engine import TlsSession, prepare_tls

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Generator

    from pyrte.wire.handshake import Script
    from pyrte.wire.protocol import T

    OnWire = Generator[bytes | int, bytes, T]  # a script as the socket sees it

PIECE = 1 << 20


def has_tls() -> bool:
    try:
        prepare_tls()
    except PyrteError:
        return False
    return True


class Carrier:
    """It is in the clear until a script yields `StartTls`, and stays encrypted for all later scripts.

    It reads no byte beyond the record that a script needs, since the socket may then go to a rank.
    """

    def __init__(self) -> None:
        self._session: TlsSession | None = None
        self._decrypted = bytearray()

    def carry(self, script: Script[T]) -> OnWire[T]:
        try:
            step = next(script)
            while True:
                if isinstance(step, int):
                    step = script.send((yield from self._read(step)))
                else:
                    yield from self._start(step) if isinstance(step, StartTls) else self._write(step)
                    step = next(script)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]

    def _start(self, start: StartTls) -> OnWire[None]:
        try:
            session = self._session = TlsSession(start.key, start.is_client)
        except PyrteError as error:
            raise Rejected(f"the connection must be encrypted, but here {error}") from None
        received = b""
        while not session.shake_hands(received):
            yield _checked(session).take_outbox()
            received = yield session.wanted
        yield session.take_outbox()

    def _write(self, data: bytes) -> OnWire[None]:
        if self._session is None:
            yield data
            return
        for start in range(0, len(data), PIECE):
            self._session.write(data[start : start + PIECE])
            yield _checked(self._session).take_outbox()

    def _read(self, count: int) -> OnWire[bytes]:
        if self._session is None:
            return (yield count)
        self._decrypted += self._session.read(b"")  # which tells how much it wants
        while len(self._decrypted) < count:
            self._decrypted += self._session.read((yield _checked(self._session).wanted))
        data = bytes(self._decrypted[:count])
        del self._decrypted[:count]
        return data


def _checked(session: TlsSession) -> TlsSession:
    if session.failure is not None:
        raise Altered(f"what arrived was altered or replayed (TLS: {session.failure})")
    return session
