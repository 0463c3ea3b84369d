"""The daemon's door for everything outside its tree: ranks' data connections, other jobs, and --ps."""

from __future__ import annotations

import socket

from pyrte import home
from pyrte.daemon.reply import Reply
from pyrte.errors import PyrteError
from pyrte.wire import handshake
from pyrte.wire.channel import decode, encode, listen, peer_process
from pyrte.wire.dial import Dialer, gateway_name
from pyrte.wire.stream import Stream, say

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

    from pyrte.daemon.node import Daemon
    from pyrte.wire.loop import Timer

MOST_STRANGERS = 128  # connections that have proved nothing yet; the oldest makes room
STRANGER_TIMEOUT = 20.0
PUBLIC_SERVICES = ("alive", "get", "memory", "rendezvous", "stacks")


class Gateway:
    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon
        self.dialer = Dialer(daemon.loop, daemon.options.interfaces, daemon.options.node_timeout)
        self.family_key: bytes | None = None
        self._listeners = [listen(gateway_name(daemon.record["id"]), socket.SOCK_STREAM)]
        self._strangers: dict[Stream, Timer] = {}
        daemon.offer(contact=self._contact)

    def expose(self) -> None:
        """Open the node's network port."""
        record = self._daemon.record
        if record["port"]:
            return
        both = socket.has_dualstack_ipv6()
        listener = socket.create_server(
            ("", 0), family=socket.AF_INET6 if both else socket.AF_INET, backlog=4096, dualstack_ipv6=both
        )
        listener.setblocking(False)
        record["port"], record["addresses"] = listener.getsockname()[1], self.dialer.addresses
        self._listeners.append(listener)
        self._listen()

    def _contact(self, reply: Reply) -> None:
        self.expose()
        reply(self._daemon.record)

    def admit(self, family_key: bytes) -> None:
        """Start to answer. Until the job's secret is here, callers wait in the kernel's backlog."""
        self.family_key = family_key
        self._listen()

    def _listen(self) -> None:
        for listener in self._listeners if self.family_key else ():
            self._daemon.loop.on_readable(listener.fileno(), lambda listener=listener: self._accept(listener))  # type: ignore[misc]

    def _accept(self, listener: socket.socket) -> None:
        loop = self._daemon.loop
        full = len(self._strangers) >= MOST_STRANGERS or self._daemon.jobs.spare_descriptors() <= 0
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
        if local and peer_process(sock) is None:
            sock.close()
            return
        stream: Stream = Stream(loop, sock, lambda _: self._turn_away(stream))
        self._strangers[stream] = loop.after(STRANGER_TIMEOUT, lambda: self._turn_away(stream))
        script = handshake.answer(self._daemon.record["id"], lambda kind: self._key(kind, local))
        stream.run(script, lambda proved: self._serve(stream, decode(proved[1])))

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
            self.family_key if kind == handshake.FAMILY_KEY else b"" if kind == handshake.SAME_UID and local else None
        )

    def _serve(self, stream: Stream, request: tuple[Any, ...]) -> None:
        self._strangers.pop(stream).cancel()
        if request[0] == "data":
            self._daemon.dials.accept(stream, *request[1:])
            return
        stream.keep_alive(self._daemon.options.node_timeout)
        if request[0] == "watch":
            self._daemon.meetings.add_watcher(stream, *request[1:])
            return

        def answer(error: int, value: Any, fds: Sequence[int]) -> None:
            stream.fds += fds
            stream.run(say(handshake.frame(encode((error, value)))), lambda _: stream.close())

        reply = Reply(answer)
        stream.failed = lambda _: reply.withdraw()
        stream.await_close()
        if request[0] in PUBLIC_SERVICES and reply.wanted:
            self._daemon.serve(reply, request)
        else:
            stream.close()
