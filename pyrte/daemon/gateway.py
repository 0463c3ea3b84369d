"""The daemon's entrance for everything outside its tree: ranks' data connections, other jobs, and --ps."""

from __future__ import annotations

import socket

from pyrte import error_classes, home
from pyrte.daemon.services import reply_over_wire
from pyrte.errors import PyrteError
from pyrte.hardware.network import local_addresses
from pyrte.wire import handshake, requests
from pyrte.wire.channel import decode, encode, gateway_name, listen, pid_of_other_end
from pyrte.wire.protocol import HandlersWithSender, Malformed
from pyrte.wire.stream import Stream, say
from pyrte.wire.tls import has_tls

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from pyrte.daemon.node import Node
    from pyrte.daemon.ranks import JobTable, LocalJob
    from pyrte.jobmap import Contact
    from pyrte.wire.loop import Timer
    from pyrte.wire.records import Request, ToGateway

MOST_STRANGERS = 128  # connections that have proved nothing yet; the oldest makes room
STRANGER_TIMEOUT = 20.0


class Gateway:
    def __init__(self, node: Node, jobs: JobTable) -> None:
        self._node = node
        self._spare_descriptors = jobs.spare_descriptors
        self._family_key: bytes | None = None
        local = socket.socket(fileno=listen(gateway_name(node.record["id"]), socket.SOCK_STREAM).detach())
        local.setblocking(False)
        self._listeners = [local]
        self._strangers: dict[Stream, Timer] = {}
        # A handler here takes over the connection.
        self.purposes: HandlersWithSender[ToGateway, Stream] = HandlersWithSender()
        node.services.on(requests.contact)(lambda reply: reply(self.expose()))
        if jobs.first is None:
            jobs.on_job_added.append(self._admit)
        else:
            self._admit(jobs.first)

    def expose(self) -> Contact:
        """Open the node's network port, unless it is open."""
        record = self._node.record
        if record["port"]:
            return record
        both = socket.has_dualstack_ipv6()
        listener = socket.create_server(
            ("", 0), family=socket.AF_INET6 if both else socket.AF_INET, backlog=4096, dualstack_ipv6=both
        )
        listener.setblocking(False)
        record["port"], record["addresses"] = listener.getsockname()[1], local_addresses(self._node.options.interfaces)
        self._listeners.append(listener)
        self._listen()
        return record

    def _admit(self, job: LocalJob) -> None:
        """Start to answer. Until the job's secret is here, callers wait in the kernel's backlog."""
        self._family_key = job.details["secret"]
        self._listen()

    def _listen(self) -> None:
        for listener in self._listeners if self._family_key else ():
            self._node.loop.on_readable(listener.fileno(), lambda listener=listener: self._accept(listener))  # type: ignore[misc]

    def _accept(self, listener: socket.socket) -> None:
        loop = self._node.loop
        full = len(self._strangers) >= MOST_STRANGERS or self._spare_descriptors() <= 0
        if full and not self._make_room():
            loop.forget(listener.fileno())
            loop.after(0.01, self._listen)
            return
        try:
            sock, _ = listener.accept()
        except OSError as error:
            if not isinstance(error, (BlockingIOError, ConnectionError)):  # out of descriptors, for now
                loop.forget(listener.fileno())
                loop.after(0.1, self._listen)
            return
        local = sock.family == socket.AF_UNIX
        if local and pid_of_other_end(sock) is None:
            sock.close()
            return
        if not local:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        stream: Stream = Stream(loop, sock, lambda _: self._turn_away(stream))
        self._strangers[stream] = loop.after(STRANGER_TIMEOUT, lambda: self._turn_away(stream))
        encrypt = "never" if local else self._node.options.encrypt
        script = handshake.answer(self._node.record["id"], lambda kind: self._key(kind, local), encrypt, has_tls)
        stream.run(script, lambda proved: self._serve(stream, proved[1]))

    def _make_room(self) -> bool:
        """A real caller speaks at once and knows this daemon's id, so the silent go first."""
        silent = next((stream for stream in self._strangers if not stream.has_written), None)
        if silent is not None:
            self._turn_away(silent)
        return silent is not None

    def _turn_away(self, stream: Stream) -> None:
        if stream in self._strangers:
            self._strangers.pop(stream).cancel()
            stream.close()

    def _key(self, kind: int, local: bool) -> bytes | None:
        if kind == handshake.USER_KEY:
            try:
                return home.user_key()
            except PyrteError:
                return None
        return (
            self._family_key if kind == handshake.FAMILY_KEY else b"" if kind == handshake.SAME_UID and local else None
        )

    def _serve(self, stream: Stream, data: bytes) -> None:
        self._strangers.pop(stream).cancel()
        try:
            packet = decode(data)
            if any(request.matches(packet) for request in requests.PUBLIC):
                self._answer(stream, packet)
            else:
                self.purposes.dispatch(stream, packet)
        except Malformed as error:  # another job's mistake must not end this one
            _send_outcome(stream, error_classes.ERR_OTHER, f"the daemon on {self._node.host} {error}", ())

    def _answer(self, stream: Stream, request: Request) -> None:
        stream.keep_alive(self._node.options.node_timeout)
        reply = reply_over_wire(lambda error, value, fds: _send_outcome(stream, error, value, fds))
        stream.failed = lambda _: reply.withdraw()
        stream.await_close()
        if reply.wanted:
            self._node.services.serve(request, reply)


def _send_outcome(stream: Stream, error: int, value: object, fds: Sequence[int]) -> None:
    stream.fds += fds
    stream.run(say(handshake.frame(encode((error, value)))), lambda _: stream.close())
