"""Asking hwloc-calc for every object's CPUs, in one call."""

from __future__ import annotations

import os

from pyrte._linux import memory_file
from pyrte.errors import PyrteError
lazy from pyrte.hardware import sysfs

# To hwloc 1, "l1cache" could mean the cache for instructions too.
TYPES = ("package", "l3cache", "l2cache", "l1dcache", "core", "pu", "numa")
SPARE_NUMA_NODES = 64  # they may outnumber the CPUs


def find_program(name: str) -> str | None:
    paths = (os.path.join(folder, name) for folder in os.get_exec_path())
    return next((path for path in paths if os.path.isfile(path) and os.access(path, os.X_OK)), None)


class Query:
    """Starts hwloc-calc at once, so that the caller can do other work until it needs `masks()`."""

    def __init__(self, source: str | None = None) -> None:
        self._source = source if source is not None else pretended_source()
        self._program = find_program("hwloc-calc")
        if self._program is None:
            if self._source is not None:
                raise PyrteError(f'reading the topology "{self._source}" needs hwloc-calc: install hwloc')
            return
        self._count = os.sysconf("SC_NPROCESSORS_CONF") + SPARE_NUMA_NODES
        if self._source is not None:  # only hwloc knows its size
            self._start("all\n")
            self._count = self._finish()[0].bit_count() + SPARE_NUMA_NODES
        self._start("".join(f"{kind}:{index}\n" for kind in TYPES for index in range(self._count)))

    def _start(self, questions: str) -> None:
        assert self._program is not None
        # Files rather than pipes: neither side can block, however large the machine.
        self._files = [memory_file("hwloc") for _ in range(3)]
        os.pwrite(self._files[0], questions.encode(), 0)
        source = [] if self._source is None else ["--input", self._source]
        # Looking for devices, and running CPUID on every CPU, take long and add nothing to what Linux tells.
        environment = {"HWLOC_PLUGINS_PATH": "", "HWLOC_COMPONENTS": "-x86,-linux:io,-linux:pci", **os.environ}
        for name in ("HWLOC_XMLFILE", "HWLOC_SYNTHETIC"):
            environment.pop(name, None)
        self._pid = os.posix_spawn(
            self._program,
            [self._program, *source, "--whole-system", "--taskset"],  # hwloc before 2.1 has no --disallowed
            environment,
            file_actions=[(os.POSIX_SPAWN_DUP2, file, target) for target, file in enumerate(self._files)],
        )

    def _finish(self) -> list[int]:
        _, status = os.waitpid(self._pid, 0)
        _, answers, complaints = (os.pread(file, os.fstat(file).st_size, 0) for file in self._files)
        self.close()
        masks = [int(line, 16) for line in answers.splitlines() if line.startswith(b"0x")]
        if status or not masks:
            what = "this machine" if self._source is None else f'"{self._source}"'
            reason = complaints.decode(errors="replace").strip() or "no such file, and not a synthetic topology"
            raise PyrteError(f"hwloc-calc cannot read the topology of {what}: {reason.splitlines()[0]}")
        return masks

    def close(self) -> None:
        for file in self._files if self._program is not None else ():
            os.close(file)

    def masks(self) -> list[list[int]]:
        """For each of TYPES, the CPU masks of its objects by logical index."""
        if self._program is None:
            return sysfs.read_masks()
        answers = self._finish()
        if len(answers) != len(TYPES) * self._count:
            raise PyrteError(f"{self._program} gave {len(answers)} answers to {len(TYPES) * self._count} questions")
        levels = [answers[start : start + self._count] for start in range(0, len(answers), self._count)]
        for level in levels:
            while level and not level[-1]:
                level.pop()
        return levels


def pretended_source() -> str | None:
    return os.environ.get("HWLOC_XMLFILE") or os.environ.get("HWLOC_SYNTHETIC") or None
