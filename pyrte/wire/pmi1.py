"""The text of PMI-1, by which MPICH and its family talk to their launcher: lines of "cmd=NAME key=value ..."."""

from __future__ import annotations

LONGEST_NAME, LONGEST_KEY, LONGEST_VALUE = 256, 64, 1024
LONGEST_MAPPING = 670  # what old clients, whose whole line has 1024 bytes, leave for a value


def parse(line: bytes) -> dict[str, str]:
    return {key: value for key, _, value in (word.partition("=") for word in line.decode("latin-1").split(" ")) if key}


def line(command: str, **fields: object) -> bytes:
    return " ".join([f"cmd={command}", *(f"{key}={value}" for key, value in fields.items())]).encode("latin-1") + b"\n"


def _period(items: list[int]) -> int:
    """The length of the shortest beginning that gives all items when it is repeated."""
    borders = [0] * len(items)  # for each beginning, the longest shorter one that is also its end
    for index in range(1, len(items)):
        border = borders[index - 1]
        while border and items[index] != items[border]:
            border = borders[border - 1]
        borders[index] = border + (items[index] == items[border])
    return len(items) - borders[-1]


def _vector(nodes: list[int]) -> str:
    runs: list[list[int]] = []  # node, ranks
    for node in nodes:
        if runs and runs[-1][0] == node:
            runs[-1][1] += 1
        else:
            runs.append([node, 1])
    blocks: list[list[int]] = []  # first node, nodes, ranks on each
    for node, count in runs:
        if blocks and (blocks[-1][0] + blocks[-1][1], blocks[-1][2]) == (node, count):
            blocks[-1][1] += 1
        else:
            blocks.append([node, 1, count])
    return f"(vector,{','.join(f'({first},{width},{count})' for first, width, count in blocks)})"


def process_mapping(nodes: list[str]) -> str | None:
    """PMI_process_mapping, from each rank's node. None if it is too long: the ranks then compare host names."""
    numbers: dict[str, int] = {}
    numbered = [numbers.setdefault(node, len(numbers)) for node in nodes]
    # A client repeats a mapping that is shorter than the job.
    spellings = (_vector(numbered), _vector(numbered[: _period(numbered)]))
    return next((text for text in spellings if len(text) <= LONGEST_MAPPING), None)
