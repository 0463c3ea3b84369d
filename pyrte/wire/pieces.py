"""Packets between two daemons, as numbered pieces.

ZeroMQ has one limit for the size of a message, before a peer has proved itself and after, so all are kept small. And
CURVE refuses a message that is altered or repeated, but does not notice one that is missing.
"""

from __future__ import annotations

from pyrte.wire.protocol import Malformed

PIECE = 16 << 10
HEADER = 8  # twice the piece's number, plus one if its packet goes on
GREETING = bytes(HEADER)  # starts the messages that come before the numbered ones
LARGEST_PACKET = 512 << 20


class Pieces:
    """Both directions of one connection."""

    def __init__(self) -> None:
        self._sent = self._received = 0
        self._packet = bytearray()

    def cut(self, packet: bytes) -> list[bytes]:
        pieces = []
        for start in range(0, len(packet), PIECE):
            self._sent += 1
            header = 2 * self._sent + (start + PIECE < len(packet))
            pieces.append(header.to_bytes(HEADER, "big") + packet[start : start + PIECE])
        return pieces

    def join(self, piece: bytes) -> bytearray | None:
        """The packet that this piece completes, if it does."""
        number, goes_on = divmod(int.from_bytes(piece[:HEADER], "big"), 2)
        if number != self._received + 1:
            raise Malformed("a part of what it sent was removed on the way")
        if len(self._packet) + len(piece) - HEADER > LARGEST_PACKET:
            raise Malformed(f"it sent a packet of over {LARGEST_PACKET >> 20} MiB")
        self._received = number
        self._packet += piece[HEADER:]
        if goes_on:
            return None
        packet, self._packet = self._packet, bytearray()
        return packet
