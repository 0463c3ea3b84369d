"""Files that hold command lines: those of --app, -configfile and --tune."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator

from pyrte.errors import PyrteError
from pyrte.placement.textfile import read_text

_BEFORE_COMMENT = re.compile(r""""[^"]*"|'[^']*'|\\.|(?P<comment>(?<!\S)#.*)""")


def read_commands(path: str) -> Iterator[tuple[str, list[str]]]:
    """("file:line", words) for each command. Quotes, comments and continued lines are the shell's."""
    command, start = "", 0
    for number, line in enumerate([*read_text(path).replace("\xa0", " ").split("\n"), ""], 1):
        start = start or number
        command += _BEFORE_COMMENT.sub(lambda match: "" if match["comment"] else match[0], line).rstrip()
        if command.endswith("\\"):
            command = command[:-1] + " "
            continue
        try:
            words = shlex.split(command)
        except ValueError:
            raise PyrteError(f"{path}:{start}: a quotation mark is not closed") from None
        if words:
            yield f"{path}:{start}", words
        command, start = "", 0
