"""Reading the command line. argparse could not tell pyrte's options from the app's, and is slow to import."""

from __future__ import annotations

import os
import sys

from pyrte.errors import PyrteError
from pyrte.hardware.hwloc import find_program
from pyrte.options import PARSERS, SWITCHES, TABLE, Options, Program, parse_count, parse_with

ALIASES = {
    "np": "n",
    "H": "host",
    "hosts": "host",
    "machinefile": "hostfile",
    "f": "hostfile",
    "rf": "rankfile",
    "h": "help",
}
PER_NODE = ("npernode", "ppn", "N")
MEANINGLESS = ("oversubscribe", "allow-run-as-root", "use-hwthread-cpus")  # mpirun needs these, pyrte does not
ACTIONS = {
    "info": (None, "versions, topology, interfaces, transports and Slurm, as seen from here"),
    "ps": (None, "list your running jobs"),
    "stacks": ("JOB", "show the Python stacks of a running job"),
    "write-placement": ("FILE", "make a placement file from what Slurm knows; - for stdout"),
    "version": (None, "show pyrte's version"),
    "help": (None, "show this text"),
}
USAGE = """\
usage: pyrte [OPTIONS] APP [ARGS] [: [-n N] [--host LIST] [-x VAR] APP [ARGS]]...

APP is a script, a module, -m MODULE, -c CODE, or any command.

examples:
  python -m pyrte -n 4 app.py input.dat          four ranks on this machine
  srun python -m pyrte app.py                    one rank per Slurm task
  pyrte --hostfile hosts --map-by node app.py    over ssh
  pyrte -n 1 master.py : -n 7 worker.py          two programs in one world
"""


class Invocation:
    def __init__(self, words: list[str]) -> None:
        self.options = Options.from_environment()
        self.programs: list[Program] = []
        self.action: tuple[str, str] | None = None
        segments: list[list[str]] = [[]]
        for word in words:
            if word == ":":
                segments.append([])
            else:
                segments[-1].append(word)
        shared: dict[str, str] = {}
        for segment in segments:
            program = self._read(segment[::-1])
            if self.action is not None:
                return
            if not program.kind and not (self.options.dry_run and len(segments) == 1):
                raise PyrteError("no app was given: see `python -m pyrte --help`")
            if not self.programs:  # as with mpirun, the first program's -x holds for all
                shared = program.environment
            program.environment = {**shared, **program.environment}
            program.count = program.count or self.options.n
            program.fork_if_python()
            program.exec_if_needed()
            self.programs.append(program)
        if len(segments) > 1 and not self.options.rankfile and not all(p.count or p.host for p in self.programs):
            raise PyrteError("with several programs, each needs its own -n")

    def _read(self, words: list[str]) -> Program:
        program = Program("", "", [])
        while words and words[-1].startswith("-") and words[-1] not in ("-m", "-c"):
            word = words.pop()
            if word == "--":
                break
            name, equals, value = word.lstrip("-").partition("=")
            if word[:2] == "-n" and word[2:].isdecimal():
                name, equals, value = "n", "=", word[2:]
            name = ALIASES.get(name, name)
            if name in MEANINGLESS:
                continue
            if name not in (*PARSERS, *ACTIONS, *PER_NODE, "x", "wdir"):
                raise PyrteError(f"unknown option {word}{_suggestion(name)}")
            if not equals and name not in SWITCHES and ACTIONS.get(name, ("needed",))[0] is not None:
                if not words:
                    raise PyrteError(f"{word} needs a value")
                equals, value = "=", words.pop()
            self._apply(program, name, value if equals else "1", word.partition("=")[0])
        if words:
            _name_app(program, words[::-1])
        return program

    def _apply(self, program: Program, name: str, value: str, source: str) -> None:
        if name in ACTIONS:
            self.action = name, value
        elif name == "n":
            program.count = parse_with(parse_count, value, source)
        elif name == "host":
            program.host = value
        elif name == "wdir":
            program.directory = os.path.abspath(value)
        elif name in PER_NODE:
            self.options.map_by = f"ppr:{parse_with(parse_count, value, source)}:node"
        elif name == "x":
            variable, equals, given = value.partition("=")
            if not variable or not (equals or variable in os.environ):
                raise PyrteError(f'-x: "{variable}" is not set here; give it a value, as in -x NAME=value')
            program.environment[variable] = given if equals else os.environ[variable]
        else:
            self.options.set(name, value, source)


def _suggestion(name: str) -> str:
    import difflib

    close = difflib.get_close_matches(name, [*PARSERS, *ACTIONS], 1)
    return f": did you mean --{close[0]}?" if close else ": see `python -m pyrte --help`"


def _name_app(program: Program, words: list[str]) -> None:
    command = words[0] if "/" in words[0] else find_program(words[0])
    if words[0] in ("-m", "-c"):
        if len(words) < 2:
            raise PyrteError(f"{words[0]} needs a value")
        program.kind, words = "module" if words[0] == "-m" else "code", words[1:]
    elif os.path.exists(path := os.path.join(program.directory or "", words[0])) and _is_python(path):
        program.kind = "script"
    elif all(part.isidentifier() for part in words[0].split(".")) and _is_module(words[0]):
        program.kind = "module"
    elif command is not None and os.path.isfile(command) and os.access(command, os.X_OK):
        program.kind, words[0] = "command", command if command == sys.executable else words[0]
    else:
        raise PyrteError(f'cannot find "{words[0]}": it is no file, no importable module and no command')
    program.target, program.arguments = words[0], words[1:]


def _is_python(path: str) -> bool:
    if os.path.isdir(path):  # a package is run as a module, for its relative imports
        return os.path.exists(f"{path}/__main__.py") and not (
            path.isidentifier() and os.path.exists(f"{path}/__init__.py")
        )
    return path.endswith((".py", ".pyz", ".zip")) or not os.access(path, os.X_OK)


def _is_module(name: str) -> bool:
    from importlib.machinery import PathFinder
    from importlib.util import find_spec

    top = name.partition(".")[0]  # finding a submodule would import its package
    return not name.endswith(".py") and (PathFinder.find_spec(top, [os.getcwd()]) or find_spec(top)) is not None


def help_text() -> str:
    groups = {
        group: [(name, placeholder, text) for name, placeholder, _, text in rows] for group, rows in TABLE.items()
    }
    groups["Running"].insert(0, ("x", "VAR[=VALUE]", "pass an environment variable to the ranks"))
    groups["Running"].insert(1, ("wdir", "DIR", "the ranks' working directory"))
    groups["Without an app"] = [(name, *details) for name, details in ACTIONS.items()]
    lines = [USAGE]
    for group, rows in groups.items():
        lines.append(f"{group}:")
        for name, placeholder, text in rows:
            lines.append(f"  {'-' * min(len(name), 2) + name + ' ' + (placeholder or ''):25}{text}")
        lines.append("")
    return "\n".join([*lines, "--foo-bar can also be set as PYRTE_FOO_BAR."])
