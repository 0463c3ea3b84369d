"""The daemons' tree over ZeroMQ: CURVE with known keys only, raced addresses, and heartbeats."""

from __future__ import annotations

from _blake2 import blake2b  # hashlib's own; importing hashlib would load OpenSSL
from collections.abc import Callable
from typing import TYPE_CHECKING

import zmq
from zmq.utils import z85

from pyrte._engine import unacknowledged_seconds
from pyrte.errors import PyrteError
from pyrte.wire.channel import decode, encode
from pyrte.wire.loop import Loop
from pyrte.wire.pieces import GREETING, HEADER, PIECE, Pieces
from pyrte.wire.protocol import HandlersWithSender, Malformed
from pyrte.wire.tree import attach, heartbeat, hello, parent_of, suspension

if TYPE_CHECKING:
    from pyrte.wire.records import ToNeighbour

Socket = zmq.Socket[bytes]

BEAT = 0.5
LARGEST_MESSAGE = PIECE + HEADER + 64  # with CURVE's own bytes. It also bounds each step of a stranger's handshake
DIED, SILENT = "its daemon has died", "it has been silent"
RETRY = 3.0  # ZeroMQ does not come back to an address whose handshake has failed


def key_pair(secret: bytes, index: int) -> tuple[bytes, bytes]:
    """(public, private) for one daemon."""
    private = z85.encode(blake2b(f"curve {index}".encode(), key=secret, digest_size=32).digest())
    return zmq.curve_public(private), private


def derived_ports(secret: bytes, index: int) -> list[int]:
    """Where a daemon listens when nobody can be told: the first free one of these, all below ephemeral ports."""
    digest = blake2b(f"ports {index}".encode(), key=secret, digest_size=24).digest()
    return [20000 + int.from_bytes(digest[start : start + 2], "big") % 12000 for start in range(0, 24, 2)]


class Mesh:
    def __init__(
        self, loop: Loop, index: int, keys: tuple[bytes, bytes], timeout: float,
        receive: Callable[[int, ToNeighbour], None], lost: Callable[[int, str], None],
    ) -> None:  # fmt: skip
        """`lost` is called with a neighbour, and why: DIED if its connection was closed, SILENT, or other words."""
        self._loop, self._index, self._keys, self._timeout = loop, index, keys, timeout
        self._receive, self._lost = receive, lost
        self._greetings: HandlersWithSender[ToNeighbour, bytes] = HandlersWithSender()  # by ZeroMQ's identity
        self._greetings.on(hello)(self._hello)
        self._greetings.on(attach)(self._attach)
        self._signs_of_life: HandlersWithSender[ToNeighbour, int] = HandlersWithSender()
        self._signs_of_life.on(heartbeat)(lambda _: None)  # any packet ends a neighbour's silence
        self._signs_of_life.on(suspension)(self._suspension)
        self._context: zmq.Context[Socket] = zmq.Context()
        self._readers: dict[Socket, Callable[[list[bytes]], object]] = {}
        self._drain_due = False
        self._router: Socket | None = None
        self._upward: Socket | None = None
        self._candidates: list[Socket] = []
        self._allowed: dict[bytes, int] = {}  # public key -> child
        self._identities: dict[int, bytes] = {}
        self._children: dict[bytes, int] = {}
        self._waiting: dict[int, list[ToNeighbour]] = {}  # for neighbours that have not joined
        self._silence: dict[int, int] = {}  # in beats, which do not pass while this daemon is suspended
        self._pieces: dict[int, Pieces] = {}
        self._fds: dict[int, int] = {}  # of each neighbour's connection
        self._fd = -1  # that the latest packet came by
        self.joined: set[int] = set()
        self.may_be_suspended: set[int] = set()  # these count as alive for as long as their kernels answer
        loop.after(BEAT, self._beat)

    def _socket(self, kind: int, reader: Callable[[list[bytes]], object]) -> Socket:
        sock = self._context.socket(kind)
        sock.linger = sock.sndhwm = sock.rcvhwm = 0
        sock.ipv6 = True
        sock.maxmsgsize = LARGEST_MESSAGE
        self._watch(sock, reader)
        return sock

    def _watch(self, sock: Socket, reader: Callable[[list[bytes]], object]) -> None:
        self._readers[sock] = reader
        self._loop.on_readable(sock.fileno(), self._drain)
        self._drain_soon()

    def _discard(self, sock: Socket) -> None:
        del self._readers[sock]
        self._loop.forget(sock.fileno())
        sock.close()

    def _drain_soon(self) -> None:
        # A socket's descriptor signals edges, and any call on the socket may swallow one.
        if not self._drain_due:
            self._drain_due = True
            self._loop.after(0, self._drain)

    def _drain(self) -> None:
        self._drain_due = False
        for sock in list(self._readers):
            while sock in self._readers and int(sock.events) & zmq.POLLIN:
                frames = sock.recv_multipart(copy=False)
                self._fd = int(frames[-1].get(zmq.SRCFD)) if sock.type in (zmq.ROUTER, zmq.DEALER) else -1
                self._readers[sock]([frame.bytes for frame in frames])

    def listen(self, ports: list[int]) -> int:
        """Bind the first free one of `ports`; 0 means any."""
        authenticator = self._socket(zmq.REP, lambda request: self._admit(authenticator, request))
        authenticator.bind("inproc://zeromq.zap.01")
        router = self._router = self._socket(zmq.ROUTER, self._from_below)
        router.curve_publickey, router.curve_secretkey = self._keys
        router.curve_server = router.router_mandatory = True
        router.zap_domain = b"pyrte"
        router.handshake_ivl = 10_000
        for port in ports:
            try:
                router.bind(f"tcp://*:{port or '*'}")
            except zmq.ZMQError as error:
                if error.errno != zmq.EADDRINUSE:
                    raise PyrteError(f"cannot listen for the other nodes: {error.strerror}") from None
            else:
                return int(router.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
        raise PyrteError(f"the ports {', '.join(map(str, ports))} are all taken: run again, or add --mpi=pmi2 to srun")

    def allow(self, child: int, public_key: bytes) -> None:
        self._allowed[z85.decode(public_key)] = child

    def _admit(self, authenticator: Socket, request: list[bytes]) -> None:
        known = request[5] == b"CURVE" and request[6] in self._allowed
        authenticator.send_multipart([b"1.0", request[1], b"200" if known else b"400", b"", b"", b""])

    def _from_below(self, frames: list[bytes]) -> None:
        identity, piece = frames[:2]
        if identity in self._children:
            self._heard(self._children[identity], piece)
        elif piece.startswith(GREETING):
            self._greetings.dispatch(identity, decode(piece[HEADER:]))

    def _is_awaited(self, child: int) -> bool:
        return child in self._allowed.values() and child not in self.joined

    def _hello(self, identity: bytes, index: int) -> None:
        if self._is_awaited(index):
            self._send_down(identity, [GREETING + encode(heartbeat())])

    def _attach(self, identity: bytes, index: int) -> None:
        if self._is_awaited(index):
            self._identities[index], self._children[identity] = identity, index
            self._meet(index)

    def join(self, addresses: list[str], ports: list[int], parent_key: bytes) -> None:
        """Try all addresses at once, and the ports one after another, until the parent answers on one."""
        if self._upward is not None:
            return
        while self._candidates:
            self._discard(self._candidates.pop())
        for turn, port in enumerate(ports):
            self._loop.after(turn * 0.15, lambda port=port: self._try_port(addresses, port, parent_key))  # type: ignore[misc]
        self._loop.after(RETRY, lambda: self.join(addresses, ports, parent_key))

    def _try_port(self, addresses: list[str], port: int, parent_key: bytes) -> None:
        for address in addresses if self._upward is None else ():
            sock = self._socket(zmq.DEALER, lambda _: None)
            self._readers[sock] = lambda _, sock=sock: self._settle_on(sock)  # type: ignore[misc]
            sock.curve_publickey, sock.curve_secretkey = self._keys
            sock.curve_serverkey = parent_key
            sock.reconnect_ivl, sock.reconnect_ivl_max = 10, 200
            sock.connect(f"tcp://[{address}]:{port}" if ":" in address else f"tcp://{address}:{port}")
            sock.send(GREETING + encode(hello(self._index)))
            self._candidates.append(sock)

    def _settle_on(self, sock: Socket) -> None:
        parent = parent_of(self._index)
        self._candidates.remove(sock)
        while self._candidates:
            self._discard(self._candidates.pop())
        self._upward = sock
        self._readers[sock] = lambda frames: self._heard(parent, frames[0])
        monitor = sock.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        monitor.linger = 0
        # The parent's last packets may still be queued when the connection closes, so they get a moment to be read.
        self._watch(monitor, lambda _: self._loop.after(0.05, lambda: self._drop(parent, DIED)))
        sock.send(GREETING + encode(attach(self._index)))
        self._meet(parent)

    def _meet(self, neighbour: int) -> None:
        self.joined.add(neighbour)
        self._silence[neighbour], self._fds[neighbour], self._pieces[neighbour] = 0, self._fd, Pieces()
        for packet in self._waiting.pop(neighbour, ()):
            self.send(neighbour, packet)

    def _heard(self, neighbour: int, piece: bytes) -> None:
        if neighbour not in self._silence:
            return
        self._silence[neighbour] = 0
        try:
            data = self._pieces[neighbour].join(piece)
        except Malformed as error:
            del self._silence[neighbour]
            self._lost(neighbour, str(error))
            return
        if data is not None:
            packet = decode(data)
            if heartbeat.matches(packet) or suspension.matches(packet):
                self._signs_of_life.dispatch(neighbour, packet)
            else:
                self._receive(neighbour, packet)

    def _suspension(self, neighbour: int, suspended: bool) -> None:
        (self.may_be_suspended.add if suspended else self.may_be_suspended.discard)(neighbour)

    def announce_suspension(self, suspended: bool) -> None:
        for neighbour in list(self._silence):
            self.send(neighbour, suspension(suspended))

    def send(self, neighbour: int, packet: ToNeighbour) -> None:
        if neighbour not in self.joined:
            self._waiting.setdefault(neighbour, []).append(packet)
        elif neighbour not in self._silence:
            return
        elif neighbour in self._identities:
            if not self._send_down(self._identities[neighbour], self._pieces[neighbour].cut(encode(packet))):
                self._loop.after(0.05, lambda: self._drop(neighbour, DIED))
        elif self._upward is not None:
            self._drain_soon()
            try:
                for piece in self._pieces[neighbour].cut(encode(packet)):
                    self._upward.send(piece, zmq.NOBLOCK)
            except zmq.Again:  # the connection is gone, which the monitor reports
                pass

    def _send_down(self, identity: bytes, pieces: list[bytes]) -> bool:
        assert self._router is not None
        self._drain_soon()
        try:
            for piece in pieces:
                self._router.send_multipart([identity, piece], zmq.NOBLOCK)
        except zmq.ZMQError:
            return False
        return True

    def _beat(self) -> None:
        if self._context.closed:
            return
        self._loop.after(BEAT, self._beat)
        for neighbour in list(self._silence):
            self._silence[neighbour] += 1
            if neighbour in self.may_be_suspended and not unacknowledged_seconds(self._fds[neighbour]):
                self._silence[neighbour] = 0
            if (self._silence[neighbour] - 1) * BEAT > self._timeout:
                self._drop(neighbour, SILENT)
            else:
                self.send(neighbour, heartbeat())

    def _drop(self, neighbour: int, why: str) -> None:
        self._drain()
        if self._silence.pop(neighbour, None) is not None:
            self._lost(neighbour, why)

    def close(self) -> None:
        """Give the last packets a moment to leave."""
        for sock in list(self._readers):
            if sock is self._router or (sock is self._upward and parent_of(self._index) in self._silence):
                sock.linger = 500
            self._discard(sock)
        self._silence.clear()
        self._context.term()
