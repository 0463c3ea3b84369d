"""The ports that this node's ranks have opened, at which a group that accepts is paired with one that connects."""

from __future__ import annotations

from pyrte import error_classes
from pyrte.wire import requests

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from pyrte.daemon.ranks import JobTable, Rank
    from pyrte.daemon.services import Reply, Services
    from pyrte.jobmap import Contact


class Port:
    def __init__(self, owner: Rank) -> None:
        self.owner = owner
        self.waiting: dict[str, list[tuple[bool, object, Reply[object]]]] = {}  # by topic: (accepting, offer, reply)


class Ports:
    def __init__(self, services: Services, jobs: JobTable, expose: Callable[[], Contact]) -> None:
        """`expose` makes this daemon reachable from other nodes."""
        self._jobs, self._expose = jobs, expose
        self._ports: dict[str, Port] = {}
        services.on(requests.open_port)(self._open_port)
        services.on(requests.close_port)(self._close_port)
        services.on(requests.rendezvous)(self._rendezvous)
        jobs.on_rank_finished.append(self._rank_finished)

    def _open_port(self, reply: Reply[Contact], jobid: int, vpid: int, port: str) -> None:
        contact = self._expose()
        self._ports[port] = Port(self._jobs.by_id[jobid].ranks[vpid])
        reply(contact)

    def _close_port(self, reply: Reply[bool], port: str) -> None:
        reply(port in self._ports)
        self._close(port)

    def _close(self, port: str) -> None:
        for queue in self._ports.pop(port).waiting.values() if port in self._ports else ():
            for _, _, reply in queue:
                reply.fail(error_classes.ERR_PORT, "the port was closed")

    def _rank_finished(self, rank: Rank) -> None:
        for name in [name for name, port in self._ports.items() if port.owner is rank]:
            self._close(name)

    def _rendezvous(self, reply: Reply[object], port: str, topic: str, accepting: bool, offer: object) -> None:
        if port not in self._ports:
            reply.fail(error_classes.ERR_PORT, "the port is closed")
            return
        waiting = self._ports[port].waiting
        queue = [entry for entry in waiting.pop(topic, ()) if entry[2].wanted]
        if queue and queue[0][0] != accepting:
            _, theirs, their_reply = queue.pop(0)
            their_reply(offer)
            reply(theirs)
        else:
            queue.append((accepting, offer, reply))
            reply.on_withdrawal = lambda: any(entry[2].wanted for entry in waiting[topic]) or waiting.pop(topic)
        if queue:
            waiting[topic] = queue
