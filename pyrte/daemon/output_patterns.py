"""Tags and output files that are named by a pattern, as mpiexec's options give them.

%r is the rank, %R the rank padded with zeros, %g the job, %p the node's number, %h its name and %t the time.
"""

from __future__ import annotations

import os
import re
import time
from functools import partial
from typing import TYPE_CHECKING

from pyrte.wire.tree import ROOT

if TYPE_CHECKING:
    from pyrte.daemon.node import Node
    from pyrte.daemon.ranks import Rank


def is_per_rank(pattern: str) -> bool:
    return bool({"%r", "%R"} & set(re.findall("%.", pattern)))


class OutputPatterns:
    """A rank's own file is written by its daemon. A file of all ranks has one writer: the console's daemon."""

    def __init__(self, node: Node) -> None:
        self._node = node
        patterns = {1: node.options.stdout_pattern, 2: node.options.stderr_pattern}
        self._patterns = {(stream, is_per_rank(text)): text for stream, text in patterns.items() if text}
        self._files: dict[tuple[str, Rank | None], int] = {}
        if node.index == ROOT:
            for stream in (1, 2):
                node.loop.after(0, partial(self.divert, stream, b"", None))  # empties what an earlier job left

    def _fill(self, pattern: str, rank: Rank | None) -> str:
        values = {"%%": "%", "%h": self._node.host, "%p": str(self._node.index), "%t": f"{time.time():.3f}"}
        if rank is not None:
            values["%r"], values["%R"] = rank.label, rank.label.zfill(len(str(rank.job.map.size)))
            values["%g"] = rank.job_and_vpid[0] or "0"
        return re.sub("%.", lambda match: values.get(match[0], match[0]), pattern)

    def tag(self, rank: Rank) -> bytes:
        return os.fsencode(self._fill(self._node.options.tag_pattern or "", rank))

    def divert(self, stream: int, data: bytes, rank: Rank | None) -> bool:
        """Write to the rank's file, or without a rank to that of all. Returns whether that is all to do with `data`."""
        pattern = self._patterns.get((stream, rank is not None))
        if pattern is None:
            return False
        try:
            fd, rest = self._open(pattern, rank), memoryview(data)
            while rest:
                rest = rest[os.write(fd, rest) :]
        except OSError as error:
            self._node.fail(1, f"cannot write {self._fill(pattern, rank)} on {self._node.host}: {error.strerror}")
        return not self._node.options.copy_output

    def _open(self, pattern: str, rank: Rank | None) -> int:
        if (pattern, rank) not in self._files:
            path = self._fill(pattern, rank)
            os.makedirs(os.path.dirname(path), exist_ok=True)
            self._files[pattern, rank] = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
        return self._files[pattern, rank]

    def forget(self, rank: Rank) -> None:
        """A rank that wrote nothing gets empty files too, so that an earlier job's are not taken for its own."""
        for stream in (1, 2):
            self.divert(stream, b"", rank)
        for pattern in set(self._patterns.values()):
            if (fd := self._files.pop((pattern, rank), None)) is not None:
                os.close(fd)
