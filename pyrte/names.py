"""The names of jobs and processes."""

from __future__ import annotations

import os


def new_jobid() -> int:
    """Random, so that no server is needed; jobs that meet check for a clash. 0 is kept for "nobody"."""
    return int.from_bytes(os.urandom(4), "little") or 1


def new_token() -> str:
    return os.urandom(16).hex()


class ProcessName:
    """(jobid, vpid): 64 bits that name a process. The vpid is its rank in its job's COMM_WORLD."""

    __slots__ = ("_bits",)

    def __init__(self, jobid: int, vpid: int) -> None:
        for what, value in (("jobid", jobid), ("vpid", vpid)):
            if not 0 <= value.__index__() < 1 << 32:
                raise ValueError(f"a {what} has 32 bits, found {value}")
        self._bits = int(jobid) << 32 | int(vpid)

    @classmethod
    def from_int(cls, bits: int) -> ProcessName:
        if not 0 <= bits < 1 << 64:
            raise ValueError(f"a process name has 64 bits, found {bits}")
        return cls(bits >> 32, bits & 0xFFFFFFFF)

    @classmethod
    def parse(cls, text: str) -> ProcessName:
        jobid, _, vpid = text.strip().lower().partition(".")
        if len(jobid) != 8 or jobid.strip("0123456789abcdef") or not vpid.isdecimal():
            raise ValueError(f'expected a process name such as "1a2b3c4d.0", found "{text}"')
        return cls(int(jobid, 16), int(vpid))

    @property
    def jobid(self) -> int:
        return self._bits >> 32

    @property
    def vpid(self) -> int:
        return self._bits & 0xFFFFFFFF

    def __int__(self) -> int:
        return self._bits

    def __str__(self) -> str:
        return f"{self.jobid:08x}.{self.vpid}"

    def __repr__(self) -> str:
        return f"ProcessName(0x{self.jobid:08x}, {self.vpid})"

    def __reduce__(self) -> tuple[type[ProcessName], tuple[int, int]]:
        return ProcessName, (self.jobid, self.vpid)

    def __hash__(self) -> int:
        return hash(self._bits)

    def __eq__(self, other: object) -> bool:
        return self._bits == other._bits if isinstance(other, ProcessName) else NotImplemented

    def __lt__(self, other: ProcessName) -> bool:
        return self._bits < other._bits if isinstance(other, ProcessName) else NotImplemented

    def __le__(self, other: ProcessName) -> bool:
        return self._bits <= other._bits if isinstance(other, ProcessName) else NotImplemented
