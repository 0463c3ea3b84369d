"""What another launcher's options come to. Most set one of pyrte's at once; the rest wait for the whole line."""

from __future__ import annotations

import os
lazy import shlex

from pyrte.errors import PyrteError
from pyrte.options import Options, Program, parse_count, parse_with


class Translation:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.program = Program("", "", [])  # the one whose options are being read
        self.source = ""  # the option that is being read, as it was typed
        self.for_all: dict[str, str] = {}  # variables
        self.for_one: dict[Program, dict[str, str]] = {}
        self.defaults: dict[str, str] = {}  # by the name of pyrte's option, which wins if it is given too
        self.parameters: dict[str, str] = {}  # Open MPI's
        self.directory: str | None = None
        self.search_path: list[str] = []
        self.programs_file: str | None = None
        self.width: int | None = None  # cores per rank
        self.ssh_arguments = ""
        self.forks = False

    def expected(self, what: str, found: str) -> PyrteError:
        return PyrteError(f'{self.source}: expected {what}, found "{found[:80]}"')

    def refusal(self, reason: str, value: str = "") -> PyrteError:
        return PyrteError(f"{self.source} {value}".rstrip() + f" is not supported: {reason}")

    def count(self, text: str) -> int:
        return parse_with(parse_count, text, self.source)

    # The environment

    def _variable(self, name: str) -> str:
        if not name or "=" in name or name.startswith("-"):
            raise self.expected("the name of a variable", name)
        return name

    def set_for_all(self, name: str, value: str) -> None:
        self.for_all[self._variable(name)] = value

    def set_for_one(self, name: str, value: str) -> None:
        self.for_one.setdefault(self.program, {})[self._variable(name)] = value

    def export(self, setting: str) -> None:
        """NAME=value, or a NAME whose value here is meant."""
        name, equals, value = setting.partition("=")
        if equals or name in os.environ:
            self.set_for_all(name, value if equals else os.environ[name])

    def list_for_all(self, names: str) -> None:
        self.options.forward_environment = False
        for name in names.split(","):
            self.export(name.strip())

    def list_for_one(self, names: str) -> None:
        for name in map(str.strip, names.split(",")):
            if name in os.environ:
                self.set_for_one(name, os.environ[name])

    def withhold(self, names: str) -> None:
        self.options.forward_environment = True
        self.options.withheld_variables += tuple(names.split(","))

    # Programs

    def set_directory(self, path: str) -> None:
        self.directory = os.path.abspath(path)

    def add_to_path(self, folders: str) -> None:
        self.search_path += [os.path.abspath(folder) for folder in folders.split(os.pathsep)]

    def read_programs_from(self, path: str) -> None:
        if self.programs_file is not None:
            raise PyrteError(f"{self.source}: the programs are read from {self.programs_file} already")
        self.programs_file = path

    def locate(self, command: str) -> str:
        paths = (os.path.join(folder, command) for folder in self.search_path if "/" not in command)
        return next(filter(os.path.isfile, paths), command)

    def set_universe(self, size: str) -> None:
        self.options.universe = None if size.upper() in ("SYSTEM", "INFINITE", "0") else self.count(size)

    # Hosts

    def set_hosts(self, hosts: str) -> None:
        self.options.host = hosts

    def per_host(self, count: str) -> None:
        """Hydra goes round the hosts again if there are more ranks."""
        self.options.per_host = self.count(count)

    def per_node(self, count: str) -> None:
        """Open MPI does not."""
        self.options.per_host, self.options.oversubscribe = self.count(count), False

    def per_package(self, count: str) -> None:
        self.options.map_by = f"ppr:{self.count(count)}:package"
        self.defaults["bind-to"] = "package"

    def per_object(self, pattern: str) -> None:
        self.options.map_by = f"ppr:{pattern}"

    def set_width(self, count: str) -> None:
        self.width = self.count(count)

    def set_cores(self, cores: str) -> None:
        if not cores or cores.strip("0123456789,-"):
            raise self.expected("cores, as in 0,2,4-7", cores)
        self.options.cores = cores

    def set_interface(self, name: str) -> None:
        self.defaults["interfaces"], self.options.daemon_interfaces = name, [name]

    def set_launcher(self, name: str) -> None:
        """Most names say only how daemons are started, which makes no difference to the ranks."""
        if name in ("manual", "persist"):
            raise self.refusal("pyrte starts its daemons itself, with srun or with the command of --ssh", name)
        if name == "rsh":
            self.defaults.setdefault("ssh", name)
        self.forks = name == "fork"

    def set_launcher_program(self, path: str) -> None:
        if os.path.basename(path) != "srun":
            self.defaults["ssh"] = shlex.quote(path)

    def bind_memory(self, policy: str) -> None:
        if policy not in ("none", "firsttouch"):
            raise self.refusal("start the app under numactl", policy)

    def finish(self, programs: list[Program]) -> None:
        """Call when the whole line is read."""
        options = self.options
        if options.rankfile or options.host or any(program.host for program in programs):
            self.defaults.pop("hostfile", None)
        for name, value in self.defaults.items():
            if name.replace("-", "_") not in vars(options):
                options.set(name, value, f"--{name}")
        if self.ssh_arguments:
            options.set("ssh", f"{options.ssh} {self.ssh_arguments}", "ssh with its arguments")
        hosts = {options.hostfile, options.host, *(program.host for program in programs)}
        if self.forks and hosts - {None, "localhost"}:
            raise PyrteError("-launcher fork is not supported with other hosts: leave them out to run on this machine")
        if options.output_dir and (pattern := options.stdout_pattern or options.stderr_pattern):
            raise PyrteError(f"the output cannot go both to --output-dir and to {pattern}: leave one out")
        for program in programs:
            program.environment = self.for_all | program.environment | self.for_one.get(program, {})
