"""Serving PMI-1 to a job's ranks on this node."""

from __future__ import annotations

from pyrte.daemon.library_jobs import ABORTED, NO_SPAWN
from pyrte.daemon.services import Reply
from pyrte.wire import pmi1, requests
from pyrte.wire.channel import decode, encode
from pyrte.wire.pmi1 import line

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from pyrte.daemon.library_jobs import LibraryJob
    from pyrte.daemon.library_sockets import LibrarySocket
    from pyrte.daemon.node import Node
    from pyrte.wire.records import Request

    Fields = dict[str, str]

PROTOCOL = "PMI-1 (MPICH's family)"


class Pmi1:
    def __init__(self, node: Node, shared: LibraryJob) -> None:
        self._node, self._shared, self._job = node, shared, shared.job
        job = self._job.map
        self._values: Fields = {}  # the whole job's, as of the last barrier, and this node's since
        if mapping := pmi1.process_mapping([job.node_of(vpid)["node"] for vpid in range(job.size)]):
            self._values["PMI_process_mapping"] = mapping
        self._new: Fields = {}
        self._in_barrier: list[LibrarySocket] = []
        self._commands: dict[str, Callable[[LibrarySocket, Fields], bytes | None]] = {
            "init": self._init,
            "get_maxes": lambda *_: line(
                "maxes", kvsname_max=pmi1.LONGEST_NAME, keylen_max=pmi1.LONGEST_KEY, vallen_max=pmi1.LONGEST_VALUE
            ),
            "get_appnum": lambda client, _: line("appnum", appnum=client.rank.program),
            "get_my_kvsname": lambda *_: line("my_kvsname", kvsname=f"kvs_{job.jobid}_0"),
            "get_universe_size": lambda *_: line("universe_size", size=self._job.details["universe"]),
            "put": self._put,
            "get": self._get,
            "barrier_in": self._barrier,
            "publish_name": lambda client, fields: self._name_service(
                client, "publish_result", requests.publish_service(fields["service"], fields["port"])
            ),
            "lookup_name": lambda client, fields: self._name_service(
                client, "lookup_result", requests.lookup_service(fields["service"])
            ),
            "unpublish_name": lambda client, fields: self._name_service(
                client, "unpublish_result", requests.unpublish_service(fields["service"])
            ),
            "abort": self._abort,
            "finalize": self._finalize,
        }

    def serve(self, client: LibrarySocket, text: bytes) -> None:
        fields = pmi1.parse(text)
        if fields.get("mcmd") == "spawn":
            self._refuse(client, NO_SPAWN)
            return
        try:
            answer = self._commands[fields["cmd"]](client, fields)
        except KeyError, ValueError:
            self._refuse(client, f"sent {text[:80]!r} on PMI_FD, which is no request of PMI-1 that pyrte serves")
            return
        if answer is not None:
            client.send(answer)

    def _refuse(self, client: LibrarySocket, what: str) -> None:
        client.ignore()
        self._shared.fail(client.rank, 1, what)

    def _init(self, client: LibrarySocket, fields: Fields) -> bytes | None:
        if fields["pmi_version"] != "1":
            self._refuse(client, f"asked for version {fields['pmi_version']} of PMI, and pyrte serves PMI-1 and PMIx")
            return None
        self._shared.start(client.rank, PROTOCOL, client.is_python)
        return line("response_to_init", pmi_version=1, pmi_subversion=1, rc=0)

    def _put(self, _client: LibrarySocket, fields: Fields) -> bytes:
        self._values[fields["key"]] = self._new[fields["key"]] = fields["value"]
        return line("put_result", rc=0, msg="success")

    def _get(self, _client: LibrarySocket, fields: Fields) -> bytes:
        if fields["key"] not in self._values:
            return line("get_result", rc=-1, msg="key_not_found", value="unknown")
        return line("get_result", rc=0, msg="success", value=self._values[fields["key"]])

    def _barrier(self, client: LibrarySocket, fields: Fields) -> None:
        if "group" in fields:
            raise ValueError("a barrier of some ranks")
        self._in_barrier.append(client)
        if len(self._in_barrier) < len(self._job.ranks):
            return
        waiting, new, self._in_barrier, self._new = self._in_barrier, self._new, [], {}

        def release(parts: list[bytes]) -> None:
            for part in parts:
                self._values.update(decode(part))
            for each in waiting:
                each.send(line("barrier_out"))

        self._shared.fence(encode(new), release)

    def _name_service(self, client: LibrarySocket, result: str, request: Request) -> None:
        def answer(port: object, _fds: object) -> None:
            client.send(line(result, **{"port": port} if port else {}, info="ok", rc=0, msg="success"))

        def refuse(_error: int, text: str) -> None:
            client.send(line(result, info="failed", rc=1, msg=text.replace(" ", "_")))

        self._node.services.serve(request, Reply(answer, refuse))

    def _abort(self, client: LibrarySocket, fields: Fields) -> None:
        status = int(fields["exitcode"])
        client.ignore()
        self._shared.fail(client.rank, status, ABORTED.format(status))

    def _finalize(self, client: LibrarySocket, _fields: Fields) -> bytes:
        self._shared.finalized(client.rank)
        return line("finalize_ack")
