"""What the libraries publish with MPI_Publish_name. The root keeps it, for its own jobs."""

from __future__ import annotations

from pyrte import error_classes
from pyrte.wire import requests
from pyrte.wire.tree import ROOT

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pyrte.daemon.node import Node
    from pyrte.daemon.services import Reply


class ServiceNames:
    def __init__(self, node: Node) -> None:
        self._ports: dict[str, str] = {}
        if node.index == ROOT:
            node.services.on(requests.publish_service)(self._publish)
            node.services.on(requests.lookup_service)(self._lookup)
            node.services.on(requests.unpublish_service)(self._unpublish)
        else:
            for request in (requests.publish_service, requests.lookup_service, requests.unpublish_service):
                node.services.leave_to(ROOT, request)

    def _publish(self, reply: Reply[None], service: str, port: str) -> None:
        if service in self._ports:
            reply.fail(error_classes.ERR_SERVICE, "already published")
        else:
            self._ports[service] = port
            reply(None)

    def _lookup(self, reply: Reply[str], service: str) -> None:
        if service in self._ports:
            reply(self._ports[service])
        else:
            reply.fail(error_classes.ERR_NAME, "not published")

    def _unpublish(self, reply: Reply[None], service: str) -> None:
        if self._ports.pop(service, None) is None:
            reply.fail(error_classes.ERR_SERVICE, "not published")
        else:
            reply(None)
