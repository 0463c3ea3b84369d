"""A job's options, in one table. Each can also be set in the environment: --foo-bar as PYRTE_FOO_BAR."""

from __future__ import annotations

import os
import sys
lazy import shlex

from pyrte.errors import PyrteError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import TypedDict

    class ProgramFields(TypedDict):
        """The arguments of Program, as they travel in control messages."""

        kind: str
        target: str
        arguments: list[str]
        count: int | None
        environment: dict[str, str]
        directory: str | None
        host: str | None


MOST_RANKS = 4_000_000
TRANSPORTS = ("self", "sm", "ofi", "verbs", "tcp")
USUAL_TRANSPORTS = ("self", "sm", "verbs", "tcp")  # verbs is ofi with that provider alone, where a node has a card


def parse_count(text: str) -> int:
    if not text.isdecimal() or len(text) > 9 or not 0 < int(text) <= MOST_RANKS:
        raise ValueError(f"a number of ranks from 1 to {MOST_RANKS:,}")
    return int(text)


def _seconds(text: str) -> float:
    if not text.replace(".", "", 1).isdecimal() or float(text) <= 0:
        raise ValueError("a positive number of seconds")
    return float(text)


def _switch(text: str) -> bool:
    if text.lower() not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError("1 or 0")
    return text.lower() in ("1", "true", "yes", "on")


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _transports(text: str) -> list[str]:
    names = _names(text.lower().removeprefix("^"))
    if not names or not set(names) <= set(TRANSPORTS):
        raise ValueError(f"some of {','.join(TRANSPORTS)}, or ^ and those to leave out")
    chosen = set(USUAL_TRANSPORTS) - {*names, "verbs" * ("ofi" in names)} if text.startswith("^") else names
    return [name for name in TRANSPORTS if name in chosen or name == "self"]


def _engine(text: str) -> str:
    if text not in ("auto", "pyrte", "library"):
        raise ValueError("auto, pyrte or library")
    return text


def _encrypt(text: str) -> str:
    if text not in ("auto", "always", "never"):
        raise ValueError("auto, always or never")
    return text


def _command(text: str) -> str:
    try:
        if shlex.split(text):
            return text
    except ValueError:
        pass
    raise ValueError("a command, with every quotation mark closed")


def _reader(text: str) -> int | None:
    if text.lower() == "none":
        return None
    if not text.isdecimal() or len(text) > 9:
        raise ValueError("one rank's number, or none")
    return int(text)


def _map_file(text: str) -> str:
    if not text.lower().endswith((".json", ".html")):
        raise ValueError("a file name that ends in .json or .html")
    return os.path.abspath(text)


# group -> (name, placeholder or None for a switch, parser, help)
TABLE: dict[str, list[tuple[str, str | None, Callable[[str], object], str]]] = {
    "Where": [
        ("n", "N", parse_count, "ranks to start (also -np); default: one per slot"),
        ("host", "LIST", str, "hosts, as in a,b:4,n[1-8]"),
        ("hostfile", "FILE", str, "hosts from an Open MPI or MPICH hostfile"),
        ("rankfile", "FILE", str, "each rank's host and cores, from an Open MPI rankfile"),
        ("map-by", "POLICY", str, "slot, node, a level, or ppr:N:level; add :PE=n for n cores each"),
        ("rank-by", "POLICY", str, "slot, node, fill or span"),
        ("bind-to", "LEVEL", str, "none, package, numa, l3, l2, l1, core or hwthread; default: even shares"),
        ("placement", "FILE", os.path.abspath, "each node's switch, CU and boards"),
        ("ssh", "COMMAND", _command, "the command that reaches another host; default: ssh"),
    ],
    "Paths": [
        ("transports", "LIST", _transports, f"some of {','.join(TRANSPORTS)}, or as in ^sm"),
        ("interfaces", "LIST", _names, "network interfaces for messages, by name or CIDR, or as in ^docker0"),
        ("encrypt", "WHEN", _encrypt, "always, never, or auto: between hosts, unless a scheduler gave them"),
        ("preconnect", None, _switch, "try every path between every pair before the app starts"),
    ],
    "Seeing": [
        ("report-bindings", None, _switch, "show where the ranks are"),
        ("dry-run", None, _switch, "show where the ranks would be, and start nothing"),
        ("show-connections", None, _switch, "at the end, show the path to each peer"),
        ("connections-file", "FILE", _map_file, "write that map as .json or .html"),
        ("profile", None, _switch, "at the end, show where the time went, and who made whom wait"),
        ("profile-file", "FILE", _map_file, "write a timeline too: .html for a browser, or .json for Perfetto"),
        ("tag-output", None, _switch, "start each line of output with its rank"),
        ("output-dir", "DIR", os.path.abspath, "write each rank's output to files there"),
    ],
    "Running": [
        ("engine", "NAME", _engine, "auto, pyrte, or library: the installed mpi4py on its own MPI library"),
        ("stdin", "RANK", _reader, "the rank that gets the input, or none; default: 0"),
        ("preload", "MODULES", _names, "import these once per node, before the ranks are forked"),
        ("timeout", "S", _seconds, "end the job after S seconds, and show every rank's stack"),
        ("grace", "S", _seconds, "kill the ranks S seconds after SIGINT, SIGTERM or a deadlock"),
        ("join-timeout", "S", _seconds, "time for all nodes and tasks to find each other; default: 55"),
        ("node-timeout", "S", _seconds, "silence after which a node or link is lost; default: 30"),
        ("allow-deadlock", None, _switch, "do not end a job whose ranks all wait for each other"),
    ],
}
PARSERS = {name: parse for rows in TABLE.values() for name, _, parse, _ in rows}
SWITCHES = {name for rows in TABLE.values() for name, placeholder, _, _ in rows if placeholder is None}


def parse_with[T](parser: Callable[[str], T], text: str, source: str) -> T:
    try:
        return parser(text)
    except ValueError as expected:
        raise PyrteError(f'{source}: expected {expected}, found "{text}"') from None


class Options:
    n: int | None = None
    host: str | None = None
    hostfile: str | None = None
    rankfile: str | None = None
    map_by: str | None = None
    rank_by: str | None = None
    bind_to: str | None = None
    placement: str | None = None
    ssh = "ssh"
    transports: tuple[str, ...] | list[str] = USUAL_TRANSPORTS
    interfaces: list[str] | None = None
    encrypt = "auto"
    preconnect = False
    report_bindings = False
    dry_run = False
    show_connections = False
    connections_file: str | None = None
    profile = False
    profile_file: str | None = None
    tag_output = False
    output_dir: str | None = None
    engine = "auto"
    stdin: int | None = 0
    preload: list[str] | None = None
    timeout: float | None = None
    grace: float | None = None
    join_timeout = 55.0
    node_timeout = 30.0
    allow_deadlock = False

    # Only the options of mpirun and mpiexec set these (cli/mpirun).
    per_host: int | None = None  # replaces each host's slots
    oversubscribe = True
    skip_this_host = False
    cores: str | None = None  # those that the job may use on each host, by hwloc's logical numbers
    universe: int | None = None
    daemon_interfaces: list[str] | None = None
    forward_environment: bool | None = None  # over ssh; None for only in a scheduler's job
    withheld_variables: tuple[str, ...] = ()
    tag_pattern: str | None = None  # see daemon/output_patterns.py
    stdout_pattern: str | None = None
    stderr_pattern: str | None = None
    copy_output = False  # what goes to those files is shown too
    merge_stderr = False

    # The launcher works these out for the other daemons. Hosts are keyed by their names in the job.
    forwarded: tuple[str, ...] = ()  # variables that go over ssh, besides those that always do
    ssh_arguments: dict[str, list[str]] | None = None
    interfaces_by_host: dict[str, list[str] | None] | None = None
    encrypts_own_links = False  # rather than only those to other jobs

    def __init__(self, **values: object) -> None:
        vars(self).update(values)

    @classmethod
    def from_environment(cls) -> Options:
        options = cls()
        for name in PARSERS:
            variable = "PYRTE_" + name.upper().replace("-", "_")
            if os.environ.get(variable):
                options.set(name, os.environ[variable], variable)
        return options

    def set(self, name: str, text: str, source: str) -> None:
        setattr(self, name.replace("-", "_"), parse_with(PARSERS[name], text, source))

    def settle_on(self, host: str) -> None:
        """Take the choices that a hostfile made for this host alone."""
        if self.interfaces_by_host is not None:
            self.interfaces = self.interfaces_by_host[host]

    def settle_encryption(self, scheduled: bool, host_count: int) -> None:
        """`scheduled` says that a scheduler gave all the hosts. From here on, "auto" means between any two hosts."""
        if self.encrypt == "auto" and scheduled:
            self.encrypt = "never"
        self.encrypts_own_links = self.encrypt == "always" or (self.encrypt == "auto" and host_count > 1)

    @property
    def edits_output(self) -> bool:
        """Whether output must pass through a daemon even where Slurm could carry it."""
        return self.tag_output or self.merge_stderr or self.has_output_patterns

    @property
    def has_output_patterns(self) -> bool:
        return bool(self.tag_pattern or self.stdout_pattern or self.stderr_pattern)

    @property
    def wants_connections(self) -> bool:
        return self.show_connections or self.connections_file is not None or self.wants_profile_page

    @property
    def wants_profile(self) -> bool:
        return self.profile or self.profile_file is not None

    @property
    def wants_profile_page(self) -> bool:
        return self.profile_file is not None and self.profile_file.lower().endswith(".html")


class Program:
    """What a group of ranks runs."""

    def __init__(
        self,
        kind: str,  # "script", "module", "code" or "command"
        target: str,
        arguments: list[str],
        count: int | None = None,
        environment: dict[str, str] | None = None,
        directory: str | None = None,
        host: str | None = None,
    ) -> None:
        self.kind = kind
        self.target = target
        self.arguments = arguments
        self.count = count
        self.environment = environment or {}
        self.directory = directory
        self.host = host

    def to_wire(self) -> ProgramFields:
        return {
            "kind": self.kind, "target": self.target, "arguments": self.arguments, "count": self.count,
            "environment": self.environment, "directory": self.directory, "host": self.host,
        }  # fmt: skip

    def fork_if_python(self) -> None:
        """A command that is this very Python, with nothing but an app, can be forked from a warm interpreter."""
        words = self.arguments
        if self.kind != "command" or self.target != sys.executable or any(map(_affects_start, self.environment)):
            return
        if len(words) > 1 and words[0] in ("-m", "-c"):
            self.kind, self.target, self.arguments = "module" if words[0] == "-m" else "code", words[1], words[2:]
        elif words and os.path.isfile(os.path.join(self.directory or "", words[0])):
            self.kind, self.target, self.arguments = "script", words[0], words[1:]

    def exec_if_needed(self) -> None:
        """The reverse: only a new interpreter heeds such variables as LD_LIBRARY_PATH and PYTHONHASHSEED."""
        if self.kind != "command" and any(map(_affects_start, self.environment)):
            self.arguments = [*{"module": ["-m"], "code": ["-c"]}.get(self.kind, []), self.target, *self.arguments]
            self.kind, self.target = "command", sys.executable


def _affects_start(variable: str) -> bool:
    return variable.startswith(("LD_", "PYTHON", "MALLOC_", "GLIBC_", "LC_", "LANG"))
