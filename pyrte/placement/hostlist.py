"""Slurm's host lists, such as n[01-04,7],gpu[1-2]r[1-2]."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable

from pyrte.errors import PyrteError

MOST_HOSTS = 200_000
_NAME = re.compile(r"[\w:][\w.:@%-]{0,254}", re.ASCII)  # never an option of ssh


def split(text: str) -> list[str]:
    """At the commas outside brackets."""
    return re.findall(r"(?:[^,\[]|\[[^\]]*\]?)+", text)


def _ranges(text: str, source: str) -> list[tuple[range, int]]:
    ranges = []
    for item in text.split(","):
        match = re.fullmatch(r"(\d{1,18})(?:-(\d{1,18}))?", item, re.ASCII)
        if match is None or int(match[1]) > int(match[2] or match[1]):
            raise PyrteError(f'{source}: expected a number or a rising range in brackets, found "{item[:80]}"')
        ranges.append((range(int(match[1]), int(match[2] or match[1]) + 1), len(match[1])))
    return ranges


def expand(text: str, source: str, most: int = MOST_HOSTS) -> list[str]:
    hosts: list[str] = []
    for item in split(text):
        pieces = re.split(r"\[([^\[\]]*)\]", item)
        groups = [_ranges(piece, source) for piece in pieces[1::2]]
        count = 1
        for group in groups:
            count = min(count * sum(len(numbers) for numbers, _ in group), most + 1)
        if len(hosts) + count > most:
            raise PyrteError(f'{source}: "{item[:80]}" makes more than {MOST_HOSTS:,} hosts')
        choices = [[piece] for piece in pieces]
        choices[1::2] = [[f"{number:0{width}}" for numbers, width in group for number in numbers] for group in groups]
        for parts in itertools.product(*choices):
            hosts.append("".join(parts))
            if not _NAME.fullmatch(hosts[-1]):
                raise PyrteError(f'{source}: expected a host name or a list such as n[1-4], found "{item[:80]}"')
    return hosts


def compress(hosts: Iterable[str]) -> str:
    """A host list that expands to `hosts`, in their order."""
    groups: list[tuple[str, list[list[str]]]] = []
    for host in hosts:
        stem = host.rstrip("0123456789")
        digits = host[len(stem) :]
        if not digits or not groups or groups[-1][0] != stem or not groups[-1][1]:
            groups.append((stem, [[digits, digits]] if digits else []))
            continue
        run = groups[-1][1][-1]
        if digits == f"{int(run[1]) + 1:0{len(run[0])}}":
            run[1] = digits
        else:
            groups[-1][1].append([digits, digits])
    texts = [
        (stem, ",".join(first if first == last else f"{first}-{last}" for first, last in runs)) for stem, runs in groups
    ]
    return ",".join(stem + text if text.isdecimal() or not text else f"{stem}[{text}]" for stem, text in texts)


def expand_counts(text: str) -> list[int]:
    """Slurm's counts per node, such as 5,1(x3)."""
    return [int(count) for count, repeat in re.findall(r"(\d+)(?:\(x(\d+)\))?", text) for _ in range(int(repeat or 1))]
