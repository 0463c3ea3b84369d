"""Reading the line-based files that people type."""

from __future__ import annotations

import re
from collections.abc import Iterator

from pyrte.errors import PyrteError

LARGEST_FILE = 64 << 20


def read_text(path: str) -> str:
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            text = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise PyrteError(f"cannot read {path}: {error.strerror}") from None
    if len(text) > LARGEST_FILE:
        raise PyrteError(f"{path} is larger than {LARGEST_FILE >> 20} MiB")
    if "\0" in text:
        raise PyrteError(f"{path} is not UTF-8 text: save it as UTF-8")
    return text


def read_lines(path: str) -> Iterator[tuple[str, list[str]]]:
    """("file:line", words) for each line that holds more than a comment."""
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if words := split_words(line):
            yield f"{path}:{number}", words


def split_words(line: str) -> list[str]:
    return re.sub(" ?([=:,;]) ?", r"\1", " ".join(line.partition("#")[0].split())).split()


def settings(words: list[str], known: dict[str, str], expected: str, source: str) -> dict[str, str]:
    """key=value words, under the names that `known` gives their keys."""
    found: dict[str, str] = {}
    for word in words:
        key, _, value = word.partition("=")
        name = known.get(key.lower())
        if name is None or not value or "=" in value or "\ufffd" in value:
            raise PyrteError(f'{source}: expected {expected}, found "{word[:80]}"')
        if found.setdefault(name, value) != value:
            raise PyrteError(f"{source}: {name} is given twice, as {found[name]} and as {value}")
    return found


def positive(text: str, name: str, source: str) -> int:
    if not text.isdecimal() or len(text) > 6 or not int(text):
        raise PyrteError(f'{source}: expected {name}=N with N from 1 to 999999, found "{name}={text[:80]}"')
    return int(text)
