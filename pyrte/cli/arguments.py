"""Reading the command line. argparse could not tell pyrte's options from the app's, and is slow to import."""

from __future__ import annotations

import os
import sys
lazy import difflib
lazy from importlib.machinery import PathFinder
lazy from importlib.util import find_spec

from pyrte.errors import PyrteError
from pyrte.hardware.hwloc import find_program
from pyrte.options import PARSERS, SWITCHES, TABLE, Options, Program, parse_count, parse_with
from pyrte.placement.policy import Policy
lazy from pyrte.cli.mpirun import table
lazy from pyrte.cli.mpirun.files import read_commands
lazy from pyrte.cli.mpirun.translation import Translation

ALIASES = {"np": "n", "h": "help"}
# mpirun lets each program have its own. Here a job has one, so two that differ must not pass unnoticed.
ONE_PER_JOB = {
    "hostfile": "--hostfile", "rankfile": "--rankfile", "map_by": "--map-by", "rank_by": "--rank-by",
    "bind_to": "--bind-to", "per_host": "number of ranks per host", "cores": "--cpu-set", "host": "-hosts",
}  # fmt: skip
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


def _split(words: list[str], source: str = "") -> list[tuple[str, list[str]]]:
    """Each program's words, with the line of the file that they are from."""
    segments: list[list[str]] = [[]]
    for word in words:
        if word == ":":
            segments.append([])
        else:
            segments[-1].append(word)
    return [(source, segment) for segment in segments if segment or not source]


class Invocation:
    def __init__(self, words: list[str]) -> None:
        self.options = Options.from_environment()
        self.programs: list[Program] = []
        self.action: tuple[str, str] | None = None
        self._translation: Translation | None = None
        self._read_programs(_split(words))
        if self.action is None:
            self._complete()

    def _read_programs(self, segments: list[tuple[str, list[str]]]) -> None:
        program, chosen = Program("", "", []), dict[str, object]()
        has_read_file = False
        while segments and self.action is None:
            source, words = segments.pop(0)
            before = vars(self.options).copy()
            try:
                self._read(program, words[::-1])
                for name, option in ONE_PER_JOB.items():
                    value = getattr(self.options, name)
                    if value != before.get(name) and chosen.setdefault(name, value) != value:
                        raise PyrteError(f'all programs share one {option}, found "{chosen[name]}" and "{value}"')
            except PyrteError as error:
                raise PyrteError(f"{source}: {error}" if source else str(error)) from None
            if not has_read_file and self._translation is not None and self._translation.programs_file is not None:
                has_read_file = True
                segments[:0] = self._read_file(self._translation, self._translation.programs_file, program)
            elif program.kind or not (source and segments):  # a line of a file may hold only options
                self.programs.append(program)
                program = Program("", "", [])

    def _read_file(self, translation: Translation, path: str, program: Program) -> list[tuple[str, list[str]]]:
        if program.kind:
            raise PyrteError(f'the programs are read from {path}, so "{program.target}" must go there too')
        # What the command line gives holds for each line that does not give its own.
        self.options.n, self.options.host = program.count or self.options.n, program.host or self.options.host
        translation.directory = program.directory or translation.directory
        program.count = program.host = None
        segments = [segment for source, words in read_commands(path) for segment in _split(words, source)]
        if not segments:
            raise PyrteError(f"{path} names no program")
        return segments

    def _complete(self) -> None:
        options, programs = self.options, self.programs
        if not all(program.kind for program in programs) and not (options.dry_run and len(programs) == 1):
            raise PyrteError("no app was given: see `python -m pyrte --help`")
        for program in programs:  # as with mpirun, the first program's -x holds for all
            program.environment = programs[0].environment | program.environment
            program.count = program.count or options.n
        if options.timeout is None and os.environ.get("MPIEXEC_TIMEOUT", "") not in ("", "0", "-1"):
            options.set("timeout", os.environ["MPIEXEC_TIMEOUT"], "MPIEXEC_TIMEOUT")
        if self._translation is not None or not _is_own_policy(options):
            table.finish(self._translator(), programs)
        for program in programs:
            program.fork_if_python()
            program.exec_if_needed()
        if len(programs) > 1 and not options.rankfile and not all(p.count or p.host for p in programs):
            raise PyrteError("with several programs, each needs its own -n")

    def _read(self, program: Program, words: list[str]) -> None:
        while words and words[-1].startswith("-") and not _starts_app(words):
            word = words.pop()
            if word == "--":
                break
            name, equals, value = word.lstrip("-").partition("=")
            if word[:2] == "-n" and word[2:].isdecimal():
                name, equals, value = "n", "=", word[2:]
            name, source = ALIASES.get(name, name), word.partition("=")[0]
            if name not in (*PARSERS, *ACTIONS, "x", "wdir"):
                name = self._translate(program, name, source, [value] if equals else [], words)
                if not name:
                    continue
            if not equals and name not in SWITCHES and ACTIONS.get(name, ("needed",))[0] is not None:
                if not words:
                    raise PyrteError(f"{word} needs a value")
                equals, value = "=", words.pop()
            self._apply(program, name, value if equals else "1", source)
        if words and self._translation is not None:
            program.directory = program.directory or self._translation.directory
            words[-1] = self._translation.locate(words[-1])
        if words:
            _name_app(program, words[::-1])

    def _translator(self) -> Translation:
        self._translation = self._translation or Translation(self.options)
        return self._translation

    def _translate(self, program: Program, name: str, source: str, values: list[str], words: list[str]) -> str:
        """Carry out another launcher's option, unless it is one of pyrte's by another name: then return that."""
        rule = table.TABLE.get(name)
        if rule is None:
            raise PyrteError(f"unknown option {source}{_suggestion(name, [*PARSERS, *ACTIONS, *table.TABLE])}")
        if isinstance(rule, str):
            return rule
        translation = self._translator()
        translation.program, translation.source = program, source
        table.apply(translation, rule, values, words)
        return ""

    def _apply(self, program: Program, name: str, value: str, source: str) -> None:
        if name in ACTIONS:
            self.action = name, value
        elif name == "n":
            program.count = parse_with(parse_count, value, source)
        elif name == "host":
            program.host = f"{program.host},{value}" if program.host else value
        elif name == "wdir":
            program.directory = os.path.abspath(value)
        elif name == "x":
            program.environment |= _exported(value)
        else:
            self.options.set(name, value, source)


def _starts_app(words: list[str]) -> bool:
    """`words` are reversed. -c with a number is mpirun's count of ranks; as code, a number would do nothing."""
    return words[-1] == "-m" or (words[-1] == "-c" and not (len(words) > 1 and words[-2].isdecimal()))


def _is_own_policy(options: Options) -> bool:
    try:
        Policy(options)
    except PyrteError:
        return False
    return True


def _exported(text: str) -> dict[str, str]:
    name, equals, value = text.partition("=")
    if not name or name.startswith("-"):
        raise PyrteError(f'-x: expected NAME or NAME=value, found "{text}"')
    if equals:
        return {name: value}
    if name.endswith("*"):
        return {variable: value for variable, value in os.environ.items() if variable.startswith(name[:-1])}
    if name not in os.environ:
        sys.stderr.write(f'pyrte: -x: "{name}" is not set here, so it is not passed on\n')
        return {}
    return {name: os.environ[name]}


def _suggestion(name: str, known: list[str]) -> str:
    close = difflib.get_close_matches(name, known, 1)
    return f": did you mean --{close[0]}?" if close else ": see `python -m pyrte --help`"


def _name_app(program: Program, words: list[str]) -> None:
    path = os.path.join(program.directory or "", words[0])
    command = path if "/" in words[0] else find_program(words[0])
    if words[0] in ("-m", "-c"):
        if len(words) < 2:
            raise PyrteError(f"{words[0]} needs a value")
        program.kind, words = "module" if words[0] == "-m" else "code", words[1:]
    elif os.path.exists(path) and _is_python(path):
        program.kind = "script"
    elif all(part.isidentifier() for part in words[0].split(".")) and _is_module(words[0]):
        program.kind = "module"
    elif command is not None and os.path.isfile(command) and os.access(command, os.X_OK):
        program.kind, words[0] = "command", command if command == sys.executable else words[0]
    elif os.path.isfile(path):  # mpirun looks in the working directory last
        program.kind, words[0] = "command", f"./{words[0]}"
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
    lines.append("Most options of mpirun and mpiexec work too, such as -ppn, -genv and --mca.")
    return "\n".join([*lines, "--foo-bar can also be set as PYRTE_FOO_BAR."])
