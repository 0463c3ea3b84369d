"""Collective access in two phases: ranks exchange their pieces with aggregators, which access whole blocks.

In a round, each aggregator has one block of the file. Every rank whose span meets that block tells it which bytes it
means. A round ends with an agreement on failures and on the next byte that anybody wants, so gaps cost nothing.
"""

from __future__ import annotations

from pyrte._engine import Request, Status, buffer
from pyrte._fileio import NOWHERE, Block, Excerpt, ranks_within, survey
from pyrte.api.io.failures import FAILURES, words

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from pyrte._fileio import Descriptor
    from pyrte.api.io.access import Access
    from pyrte.api.io.failures import Failure, Jury
    from pyrte.api.io.hints import Plan

_EXCERPT, _DATA = 1, 2


class Aggregation:
    def __init__(self, jury: Jury, plan: Plan) -> None:
        self._jury, self._comm, self._rank, self._plan = jury, jury.comm, jury.rank, plan
        self._own_span, self._spans, self._status = words(2), words(2 * jury.size), Status()
        self._turn = plan.aggregators.index(jury.rank) if jury.rank in plan.aggregators else None
        self._block: Block | None = None
        self._transit = memoryview(b"")  # one other rank's bytes of the block

    def run(
        self, file: Descriptor, access: Access | None, failure: Failure | None, alone: Callable[[Access], int]
    ) -> int:
        """Collective. A rank that has failed already gives no access. Returns the number of bytes that were moved."""
        plan, span, moved = self._plan, self._own_span, 0
        span[0] = span[1] = NOWHERE
        if access is not None and self._gains(access):
            whole = Excerpt(access.view, access.position, access.size)
            span[0], span[1] = whole.first, whole.end
        if self._block is None and self._turn is not None:
            try:
                self._transit = memoryview(buffer.allocate(plan.width))  # type: ignore[arg-type]
                self._block = Block(plan.width)
            except MemoryError as error:
                access, failure = None, error
        if access is None:
            span[0] = span[1] = -1
        self._comm.Allgather(span, self._spans)
        takers, start = survey(self._spans)
        if access is None or start < 0:
            return self._jury.agree(failure)[0]
        left = access.size if takers > 1 and span[0] < span[1] else 0
        if not left:
            try:
                moved = alone(access)
            except FAILURES as error:
                failure = error
        if takers < 2:
            self._jury.agree(failure)
            return moved
        exchange, file_end = self._write if access.writing else self._read, NOWHERE
        while start < NOWHERE:
            left_before = left
            shares = list(self._shares(access, start // plan.width, left))
            left -= sum([size for _, _, size in shares])
            ended, trouble = exchange(file, access, shares, self._own_block(start // plan.width))
            moved += left_before - left
            following = access.view.offset_of(access.position + access.size - left) if left else NOWHERE
            start, ended = self._jury.agree(failure or trouble, following, ended)
            file_end = min(file_end, ended)
            if start >= file_end:
                break
        if file_end < span[1] != NOWHERE:
            return access.view.bytes_before(file_end, access.position, access.size)
        return moved

    def _gains(self, access: Access) -> bool:
        wish, view = self._plan.writes if access.writing else self._plan.reads, access.view
        if wish == "disable" or not access.size or access.position + access.size > view.ordered:
            return False
        return wish == "enable" or min(view.piece, access.size) < self._plan.large_piece

    def _own_block(self, first: int) -> int | None:
        """The offset of this rank's block, in the round that starts with block number `first`."""
        if self._turn is None:
            return None
        return (first + (self._turn - first) % len(self._plan.aggregators)) * self._plan.width

    def _shares(self, access: Access, first: int, left: int) -> Iterator[tuple[int, int, int]]:
        """For each block of the round that this rank's span meets: its aggregator, and which bytes of the data."""
        span, width, aggregators = self._own_span, self._plan.width, self._plan.aggregators
        if not left:
            return
        for number in range(max(first, span[0] // width), min(first + len(aggregators), -(-span[1] // width))):
            done = access.size - left
            size = access.view.bytes_before((number + 1) * width, access.position + done, left)
            yield aggregators[number % len(aggregators)], done, size
            left -= size

    def _excerpts(self, offset: int, access: Access, own: tuple[int, int]) -> Iterator[tuple[int, Excerpt]]:
        """Of the ranks that have bytes in this rank's block. Where they overlap, the same rank wins in every block."""
        comm, status = self._comm, self._status
        for rank in ranks_within(self._spans, offset, offset + self._plan.width):
            if rank != self._rank:
                comm.Probe(rank, _EXCERPT, status)
                description = bytearray(status.count)
                comm.Recv(description, rank, _EXCERPT)
                if description:
                    yield rank, Excerpt.parse(description)
            elif own[1]:
                yield rank, Excerpt(access.view, access.position + own[0], own[1])

    def _announce(self, access: Access, shares: list[tuple[int, int, int]]) -> tuple[list[Request], tuple[int, int]]:
        """Start this rank's messages to and from the other aggregators. Also returns its share of its own block."""
        comm, requests, own = self._comm, [], (0, 0)
        for rank, done, size in shares:
            if rank == self._rank:
                own = done, size
            elif not size:
                requests.append(comm.Isend(b"", rank, _EXCERPT))
            else:
                requests.append(comm.Isend(access.view.excerpt(access.position + done, size), rank, _EXCERPT))
                requests.append(
                    (comm.Isend if access.writing else comm.Irecv)(access.data[done : done + size], rank, _DATA)
                )
        return requests, own

    def _write(
        self, file: Descriptor, access: Access, shares: list[tuple[int, int, int]], offset: int | None
    ) -> tuple[int, Failure | None]:
        requests, own = self._announce(access, shares)
        block, failure = self._block, None
        if block is not None and offset is not None:
            block.begin(offset)
            for rank, part in self._excerpts(offset, access, own):
                if rank == self._rank:
                    block.place(part, access.data[own[0] :])
                else:
                    self._comm.Recv(self._transit, rank, _DATA)
                    block.place(part, self._transit)
        # The other aggregators may need this rank to move its bytes, which it cannot do in a system call.
        Request.Waitall(requests)
        if block is not None:
            try:
                block.store(file)
            except OSError as error:
                failure = error
        return NOWHERE, failure

    def _read(
        self, file: Descriptor, access: Access, shares: list[tuple[int, int, int]], offset: int | None
    ) -> tuple[int, Failure | None]:
        requests, own = self._announce(access, shares)
        block, ended, failure = self._block, NOWHERE, None
        if block is not None and offset is not None:
            block.begin(offset)
            parts = list(self._excerpts(offset, access, own))
            for _, part in parts:
                block.admit(part)
            try:
                ended = block.load(file)
            except OSError as error:
                failure = error
            for rank, part in parts:
                if rank == self._rank:
                    block.extract(part, access.data[own[0] :])
                else:
                    self._comm.Send(self._transit[: block.extract(part, self._transit)], rank, _DATA)
        Request.Waitall(requests)
        return ended, failure
