"""pyrte.connections and pyrte.preconnect"""

from __future__ import annotations

from pyrte import _engine as engine
from pyrte.api.comm import Comm
from pyrte.api.connection_list import Connection, paths_to
from pyrte.api.environment import world
from pyrte.rank import runtime

LARGE = 260 << 10  # sent synchronously, so that it is offered, and striped over every interface


def connections(comm: Comm | None = None) -> list[Connection]:
    """This rank's paths to the ranks of `comm`. The counts cover all communicators. Not collective."""
    members = (world() if comm is None else comm)._live().remote
    if not runtime.current().ended:
        engine.drain()
    return [
        entry
        for number, name in enumerate(members.names)
        if members.jobs[name >> 32].record is not None
        for entry in paths_to(number, members.jobs[name >> 32], name & 0xFFFFFFFF)
    ]


def preconnect(comm: Comm | None = None) -> None:
    """Collective: send a small and a large message over every path between every pair. They are not counted."""
    state, rank = (world() if comm is None else comm)._live(), runtime.current()
    private, size = state.private(), state.remote.size
    rounds = max(size, state.local.size)
    outgoing, incoming = bytes(LARGE), bytearray(LARGE)

    def links(target: int) -> list[engine.Link]:
        return [] if target == engine.PROC_NULL else engine.open_link(state.remote.names[target]).links

    for distance in range(rounds):  # each rank has one target and one source at a time
        target, source = (
            other if other < size else engine.PROC_NULL
            for other in ((state.rank + distance) % rounds, (state.rank - distance) % rounds)
        )
        before = {link: (link.messages_sent, link.bytes_sent) for link in links(target)}
        private.Sendrecv(b"", target, 0, incoming, source, 0)
        engine.wait_until(lambda: not rank.paths.dialling)
        engine.Request.Waitall([private.Irecv(incoming, source, 0), private.Issend(outgoing, target, 0)])
        for link in links(target):
            link.messages_sent, link.bytes_sent = before.get(link, (0, 0))
