"""Reads and writes in all their forms: where they start, who takes part, and when they end."""

from __future__ import annotations

from pyrte import _engine as engine
from pyrte import error_classes as codes
from pyrte._engine import integer
from pyrte.api.io import storage
from pyrte.api.io.access import Access, check_status, report
from pyrte.api.io.failures import FAILURES, attempt, words
from pyrte.api.io.opened import OpenFile
from pyrte.errors import MPIError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from pyrte._engine import Communicator, Request, Status
    from pyrte._fileio import Worker
    from pyrte.api.io.failures import Failure

_WORTH_A_THREAD = 1 << 20


class FileState(OpenFile):
    """`start` is "offset", "pointer", "shared" or "ordered". `offset` counts only for the first."""

    _split: tuple[tuple[bool, str], int] | None = None  # the split collective that has begun, and its count
    _gates: Communicator | None = None  # on which non-blocking collectives learn that all ranks have made them

    def _prepare(self, writing: bool, start: str, offset: int, buf: Any) -> Access:
        access = Access(self.setting, writing, buf)
        self.permit(writing, start in ("offset", "pointer"))
        if start == "offset":
            access.aim(integer(offset) * self.unit)
        elif start == "pointer":
            access.aim(self.pointer)
        elif start == "shared":
            access.aim(self.shared.advance(access.size))
        return access

    def _prepare_together(self, writing: bool, start: str, offset: int, buf: Any) -> Access | Failure:
        """A rank that cannot do its part still joins the others, to tell them."""
        try:
            return self._prepare(writing, start, offset, buf)
        except FAILURES as failure:
            return failure

    def _line_up(self, access: Access | Failure) -> Access | Failure:
        """Collective: each rank's bytes follow those of the rank before it, from the shared pointer."""
        comm, last = self.jury.comm, self.jury.size - 1
        size, through, base = words(1), words(1), words(1)
        size[0] = access.size if isinstance(access, Access) else 0
        comm.Scan(size, through)
        if self.jury.rank == last:  # it alone knows the sum, and that all have done their earlier shared calls
            base[0] = self.shared.advance(through[0])
        comm.Bcast(base, last)
        if isinstance(access, Access):
            return attempt(access.aim, base[0] + through[0] - size[0]) or access
        return access

    def _alone(self, access: Access) -> int:
        if self.atomic and access.size:
            return self.shared.under_lock(access.writing, self._atomically, access)
        return self.move(access.writing, access.view, access.position, access.data)

    def _atomically(self, access: Access) -> int:
        self.refresh()
        moved = self.move(access.writing, access.view, access.position, access.data)
        if access.writing and self.spans_nodes:
            storage.flush(self.fd)
        return moved

    def _together(self, access: Access | Failure) -> int:
        """Raises on every rank if any has a failure."""
        moved, failure = 0, None
        if self.aggregation is not None and not self.atomic:
            if isinstance(access, Access):
                return self.move(access.writing, access.view, access.position, access.data, True)
            self.aggregation.fail(access)
        elif isinstance(access, Access):
            try:
                moved = self._alone(access)
            except FAILURES as error:
                failure = error
        else:
            failure = access
        self.jury.agree(failure)
        return moved

    def _conclude(self, access: Access, start: str, moved: int) -> int:
        if start == "pointer":
            self.pointer = access.position + moved + -moved % self.unit
        return access.finish(moved)

    # Blocking

    def access_in_general(
        self, writing: bool, at_pointer: bool, offset: int, buf: Any, status: Status | None, together: bool
    ) -> None:
        call = self.collective if together else self.independent
        call(writing, "pointer" if at_pointer else "offset", offset, buf, status)

    def independent(self, writing: bool, start: str, offset: int, buf: Any, status: Status | None) -> None:
        check_status(status)
        with self:
            access = self._prepare(writing, start, offset, buf)
            report(status, self._conclude(access, start, self._alone(access)))

    def collective(self, writing: bool, start: str, offset: int, buf: Any, status: Status | None) -> int:
        check_status(status)
        with self:
            access = self._prepare_together(writing, start, offset, buf)
            self.collectives.drain()  # they were started earlier, on the same communicator
            if start == "ordered":
                access = self._line_up(access)
            moved = self._together(access)
            assert isinstance(access, Access)
            count = self._conclude(access, start, moved)
        report(status, count)
        return count

    # Split. MPI lets the first call wait for the other ranks, so it does all the work.

    def begin(self, writing: bool, start: str, offset: int, buf: Any) -> None:
        if self._split is not None:
            raise self.failure(MPIError(codes.ERR_IO, "end the file's split collective before beginning another"))
        self._split = (writing, start), self.collective(writing, start, offset, buf, None)

    def end(self, writing: bool, start: str, status: Status | None) -> None:
        check_status(status)
        if self._split is None or self._split[0] != (writing, start):
            raise self.failure(MPIError(codes.ERR_IO, "no split collective of this kind has begun on the file"))
        report(status, self._split[1])
        self._split = None

    # Non-blocking. The pointer moves at once, by all that was asked for.

    def start_independent(self, writing: bool, start: str, offset: int, buf: Any) -> Request:
        with self:
            access = self._prepare(writing, start, offset, buf)
        if start == "pointer":
            self.pointer += access.size
        worker = self.independents if access.size >= _WORTH_A_THREAD else None
        return self._request(worker, lambda: access.finish(self._alone(access)))

    def start_collective(self, writing: bool, start: str, offset: int, buf: Any) -> Request:
        with self:
            access = self._prepare_together(writing, start, offset, buf)
        if start == "pointer" and isinstance(access, Access):
            self.pointer += access.size

        def work() -> int:
            moved = self._together(access)
            assert isinstance(access, Access)
            return access.finish(moved)

        if self.jury.size == 1:
            return self._request(None, work)
        self._gates = self._gates or self.context.private()
        return self._request(self.collectives, work, self._gates.Ibarrier())

    def _request(self, worker: Worker | None, work: Callable[[], int], gate: Request | None = None) -> Request:
        pending: list[Callable[[], int]] = [work]  # emptied, so that the request does not keep the buffer locked
        outcome: list[int | BaseException] = []

        def task(failure: Exception | None) -> None:
            try:
                outcome.append(pending.pop()() if failure is None else failure)
            except BaseException as error:  # it belongs to whoever waits for the request
                if worker is None and not isinstance(error, FAILURES):
                    raise
                outcome.append(error)

        def query(status: Status) -> None:
            result = outcome[0]
            if isinstance(result, int):
                return report(status, result)
            if isinstance(result, FAILURES):
                result = self.failure(result)
                status.error = result.error_code
            raise result

        if worker is None:
            task(None)
        return engine.request_after(None if worker is None else worker.start(task, gate), query)
