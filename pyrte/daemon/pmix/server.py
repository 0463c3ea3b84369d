"""The process that hosts libpmix's server for one job on one node. Its standard input leads to the daemon.

libpmix makes its upcalls in a thread of its own. Each is passed on to the daemon, and completed by the main thread.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` would import enum, while the ranks wait
import _socket
import _thread
import ctypes
import itertools
import os
import sys

from pyrte.daemon.library_jobs import ABORTED, NO_SPAWN
from pyrte.daemon.pmix import binding, peer_user
from pyrte.daemon.pmix.binding import DONE_AT_ONCE, ERROR, NOT_FOUND, NOT_SUPPORTED, STRING, SUCCESS, Proc
from pyrte.daemon.pmix.description import describe
from pyrte.errors import PyrteError
from pyrte.wire import requests, with_pmix
from pyrte.wire.channel import Channel, closed
from pyrte.wire.protocol import Handlers

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from pyrte.wire.records import FromPmix, PmixJob, Request, ToPmix

TIME_TO_FINALIZE = 2  # seconds


def _load(libraries: list[str]) -> ctypes.CDLL:
    errors = []
    for path in libraries:
        try:
            return ctypes.CDLL(path, os.RTLD_GLOBAL)  # its plugins need its symbols
        except OSError as error:
            errors.append(str(error))
    raise PyrteError(f"found no libpmix ({errors[-1]}): install it, or add its folder to LD_LIBRARY_PATH")


def _check(status: int, call: str) -> None:
    if status not in (SUCCESS, DONE_AT_ONCE):
        raise PyrteError(f"libpmix's {call} failed with error {status}")


def _remove_tree(folder: str) -> None:
    for parent, _, files in os.walk(folder, topdown=False):
        for name in files:
            os.unlink(f"{parent}/{name}")
        os.rmdir(parent)


class Server:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._sending = _thread.allocate_lock()
        self._numbers = itertools.count(1)
        self._waiting: dict[int, Callable[[bool, Any], object]] = {}
        self._kept: list[object] = []  # what libpmix points to
        self._lent: dict[int, bytes] = {}  # the same, until it releases them
        self._release = binding.Release(lambda number: self._lent.pop(number, None) and None)
        self._fetched = binding.Fetched(self._data_fetched)
        self._registered: set[int] = set()  # starts
        self._folder = ""
        self._running = False
        self.messages: Handlers[ToPmix] = Handlers()
        self.messages.on(with_pmix.start_server)(self._start)
        self.messages.on(with_pmix.add_client)(self._add_client)
        self.messages.on(with_pmix.fetch_data)(self._fetch_data)
        self.messages.on(with_pmix.outcome)(
            lambda number, succeeded, value: self._waiting.pop(number)(succeeded, value)
        )
        self.messages.on(closed)(lambda: None)

    def send(self, packet: FromPmix) -> None:
        with self._sending:
            self._channel.send(packet)

    # The daemon's orders

    def _start(self, job: PmixJob, libraries: list[str]) -> None:
        self._job, self._pmix = job, _load(libraries)
        self._admit_only_this_user()
        folder = f"{os.environ.get('TMPDIR') or '/tmp'}/pyrte-{os.urandom(8).hex()}"
        os.mkdir(folder, 0o700)
        self._folder = folder
        module = binding.Module()
        for name, (place, kind) in binding.UPCALLS.items():
            self._kept += [module, upcall := kind(getattr(self, f"_{name}"))]
            module[place] = ctypes.cast(upcall, ctypes.c_void_p)
        entries: list[binding.Entry] = [
            ("pmix.srvr.tmpdir", STRING, folder),
            ("pmix.sys.tmpdir", STRING, folder),
            ("pmix.hname", STRING, job["hosts"][job["node"]]),
            ("pmix.srv.nspace", STRING, f"{job['name']}-servers"),
            ("pmix.srv.rank", binding.RANK, job["node"]),
        ]
        settings = binding.infos(entries, self._kept)
        _check(self._pmix.PMIx_server_init(module, settings, ctypes.c_size_t(len(settings))), "PMIx_server_init")
        self._running = True

    def _admit_only_this_user(self) -> None:
        if not peer_user.can_be_asked():
            raise PyrteError("the loopback interface is down, or the kernel lacks tcp_diag to tell who connects to it")

        def admits(fd: int) -> bool:
            try:
                return peer_user.user_at_other_end(fd) == os.geteuid()
            except OSError:
                return False

        self._kept.append(check := ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)(admits))
        ctypes.c_void_p.in_dll(ctypes.CDLL(None), "pyrte_admits").value = ctypes.cast(check, ctypes.c_void_p).value

    def _proc(self, start: int, vpid: int) -> Proc:
        """A rank, whose namespace is made known to libpmix if it is new."""
        pmix, namespace = self._pmix, f"{self._job['name']}-{start}"
        if start not in self._registered:
            self._registered.add(start)
            os.makedirs(f"{self._folder}/{start}/job")
            facts = binding.infos(describe(self._job, namespace, f"{self._folder}/{start}"), self._kept)
            count, local = ctypes.c_size_t(len(facts)), self._job["local"]
            status = pmix.PMIx_server_register_nspace(namespace.encode(), len(local), facts, count, None, None)
            _check(status, "PMIx_server_register_nspace")
            for rank in local:
                client = ctypes.byref(Proc(namespace.encode(), rank))
                status = pmix.PMIx_server_register_client(client, os.geteuid(), os.getegid(), None, None, None)
                _check(status, "PMIx_server_register_client")
        return Proc(namespace.encode(), vpid)

    def _add_client(self, start: int, vpid: int) -> None:
        variables = ctypes.POINTER(ctypes.c_char_p)()
        status = self._pmix.PMIx_server_setup_fork(ctypes.byref(self._proc(start, vpid)), ctypes.byref(variables))
        _check(status, "PMIx_server_setup_fork")
        self.send(with_pmix.client_added(vpid, _strings(variables)))

    def _fetch_data(self, number: int, start: int, vpid: int) -> None:
        proc = self._proc(start, vpid)
        if self._pmix.PMIx_server_dmodex_request(ctypes.byref(proc), self._fetched, ctypes.c_void_p(number)):
            self.send(with_pmix.data_fetched(number, None))

    def _data_fetched(self, status: int, data: int, size: int, number: int) -> None:
        self.send(with_pmix.data_fetched(number, None if status else ctypes.string_at(data, size)))

    def stop(self) -> None:
        _signal.alarm(TIME_TO_FINALIZE)
        try:
            if self._running:
                self._pmix.PMIx_server_finalize()  # it removes the shared memory that killed ranks have left
        finally:
            if self._folder:
                _remove_tree(self._folder)

    # Upcalls

    def _await(self, then: Callable[[bool, Any], object]) -> int:
        number = next(self._numbers)
        self._waiting[number] = then
        return number

    def _ask(self, request: Request, then: Callable[[bool, Any], object]) -> int:
        self.send(with_pmix.server_call(self._await(then), request))
        return SUCCESS

    def _start_of(self, proc: Proc) -> int | None:
        name, _, start = proc.nspace.decode(errors="replace").rpartition("-")
        return int(start) if name == self._job["name"] and start.isdecimal() else None

    def _handing_data_to(self, done: Any, context: int) -> Callable[[bool, Any], None]:
        def hand_over(succeeded: bool, data: Any) -> None:
            number = next(self._numbers)
            lent = self._lent[number] = data if succeeded else b""
            done(SUCCESS if succeeded else NOT_FOUND, lent or None, len(lent), context, self._release, number)

        return hand_over

    def _finalized(self, proc: Any, *_: object) -> int:
        self.send(with_pmix.client_finalized(proc[0].rank))
        return DONE_AT_ONCE

    def _abort(self, proc: Any, _object: int, status: int) -> int:
        self.send(with_pmix.client_failed(proc[0].rank, status, ABORTED.format(status)))
        return SUCCESS  # never completed: the rank is killed with the others

    def _spawn(self, proc: Any) -> int:
        self.send(with_pmix.client_failed(proc[0].rank, 1, NO_SPAWN))
        return SUCCESS

    def _job_control(self) -> int:
        """Without this function, libpmix would not take note of the files that a rank wants removed."""
        return NOT_SUPPORTED

    def _fence(self, procs: Any, count: int, _info: Any, _n: int, data: int, size: int, done: Any, context: int) -> int:
        starts, ranks = {self._start_of(proc) for proc in procs[:count]}, {proc.rank for proc in procs[:count]}
        everyone = binding.EVERY_RANK in ranks or len(ranks) == self._job["size"]
        if len(starts) != 1 or None in starts:
            return NOT_SUPPORTED
        hand_over, own = self._handing_data_to(done, context), ctypes.string_at(data, size)
        if everyone:
            self.send(with_pmix.server_fence(self._await(hand_over), own))
        elif ranks <= self._job["local"].keys():
            hand_over(True, own)
        else:
            return NOT_SUPPORTED
        return SUCCESS

    def _direct_modex(self, proc: Any, _info: Any, _count: int, done: Any, context: int) -> int:
        start, vpid = self._start_of(proc[0]), proc[0].rank
        if start is None or vpid >= self._job["size"]:
            return NOT_FOUND
        return self._ask(requests.get_pmix_data(self._job["jobid"], start, vpid), self._handing_data_to(done, context))

    def _publish(self, _proc: Any, info: Any, count: int, done: Any, context: int) -> int:
        pairs = [entry for entry in info[:count] if not entry.key.startswith(b"pmix.")]
        if len(pairs) != 1 or pairs[0].value.type != STRING:
            return NOT_SUPPORTED
        request = requests.publish_service(os.fsdecode(pairs[0].key), os.fsdecode(pairs[0].value.data.string))
        return self._ask(request, lambda succeeded, _: done(SUCCESS if succeeded else ERROR, context))

    def _lookup(self, proc: Any, keys: Any, _info: Any, _count: int, done: Any, context: int) -> int:
        if len(names := _strings(keys)) != 1:
            return NOT_SUPPORTED
        found = binding.Published(proc[0], names[0], binding.Value(STRING))

        def answer(succeeded: bool, port: str) -> None:
            self._kept.append(found)
            found.value.data.string = os.fsencode(port)
            done(SUCCESS if succeeded else NOT_FOUND, found if succeeded else None, int(succeeded), context)

        return self._ask(requests.lookup_service(os.fsdecode(names[0])), answer)

    def _unpublish(self, _proc: Any, keys: Any, _info: Any, _count: int, done: Any, context: int) -> int:
        if len(names := _strings(keys)) != 1:
            return NOT_SUPPORTED
        request = requests.unpublish_service(os.fsdecode(names[0]))
        return self._ask(request, lambda succeeded, _: done(SUCCESS if succeeded else NOT_FOUND, context))


def _strings(array: Any) -> list[bytes]:
    """Of a C array that ends in NULL."""
    return list(itertools.takewhile(bool, (array[index] for index in itertools.count()))) if array else []


def main() -> None:
    channel = Channel(_socket.socket(fileno=0))
    server = Server(channel)
    # ctypes would only print what an upcall raises, and the rank would wait for ever.
    sys.unraisablehook = lambda event: server.send(with_pmix.server_failed(repr(event.exc_value)))
    try:
        for packet in channel.receive(wait=True):
            server.messages.dispatch(packet)
    except (PyrteError, OSError) as error:
        server.send(with_pmix.server_failed(str(error)))
    server.stop()
    os._exit(0)
