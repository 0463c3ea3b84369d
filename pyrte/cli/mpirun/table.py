"""The options of Open MPI 4 and 5, and of MPICH's and Intel MPI's Hydra, that are not pyrte's own too."""

from __future__ import annotations

from pyrte.cli.mpirun import mca, output, policies
from pyrte.cli.mpirun.translation import Translation
from pyrte.errors import PyrteError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from pyrte.options import Program

    # The name of pyrte's own option; or the number of values, and what is called with the Translation and those.
    Rule = str | tuple[int, Callable[..., None]]

PAIR = -1  # NAME VALUE, or NAME=VALUE as one word


def _sets(count: int = 0, **values: object) -> Rule:
    return count, lambda translation, *_: vars(translation.options).update(values)


def _harmless(count: int) -> Rule:
    return _sets(count)


def _refused(reason: str) -> Rule:
    def refuse(translation: Translation) -> None:
        raise translation.refusal(reason)

    return 0, refuse


ROWS: dict[str, Rule] = {
    # Programs
    "c": "n",
    "wd": "wdir",
    "gwdir": (1, Translation.set_directory),
    "path gpath": (1, Translation.add_to_path),
    "app configfile": (1, Translation.read_programs_from),
    "usize": (1, Translation.set_universe),
    "maxtime": "timeout",
    "spawn-timeout": "join-timeout",
    "V": "version",
    # The environment
    "env": (PAIR, Translation.set_for_one),
    "genv": (PAIR, Translation.set_for_all),
    "set-env": (1, Translation.export),
    "envlist": (1, Translation.list_for_one),
    "genvlist": (1, Translation.list_for_all),
    "envall genvall": _sets(forward_environment=True),
    "envnone genvnone": _sets(forward_environment=False),
    "envexcl genvexcl": (1, Translation.withhold),
    "mca gmca omca gomca": (2, mca.for_library),
    "prtemca gprtemca": (2, mca.for_launcher),
    "pmixmca gpmixmca": (2, mca.for_pmix),
    "tune am": (1, mca.tune),
    # Hosts
    "H": "host",
    "hosts hostlist hosts-group": (1, Translation.set_hosts),
    "f machinefile machine": "hostfile",
    "default-hostfile": (1, lambda translation, path: translation.defaults.update(hostfile=path)),
    "rf": "rankfile",
    "nolocal skip-launch-node": _sets(skip_this_host=True),
    "iface": (1, Translation.set_interface),
    "launcher bootstrap": (1, Translation.set_launcher),
    "launcher-exec bootstrap-exec": (1, Translation.set_launcher_program),
    "bootstrap-exec-args": (1, lambda translation, text: setattr(translation, "ssh_arguments", text)),
    # Mapping and binding
    "ppn perhost grr": (1, Translation.per_host),
    "rr": _sets(per_host=1),
    "N npernode": (1, Translation.per_node),
    "pernode": _sets(per_host=1, oversubscribe=False),
    "npersocket": (1, Translation.per_package),
    "ppr": (1, Translation.per_object),
    "nooversubscribe": _sets(oversubscribe=False),
    "byslot": _sets(map_by="slot"),
    "bynode": _sets(map_by="node"),
    "bycore": _sets(map_by="core"),
    "bysocket": _sets(map_by="package"),
    "loadbalance": _sets(map_by="node", rank_by="slot"),
    "mapby": "map-by",
    "rankby": "rank-by",
    "bindto": "bind-to",
    "bind-to-none": _sets(bind_to="none"),
    "bind-to-core": _sets(bind_to="core"),
    "bind-to-socket": _sets(bind_to="package"),
    "cpus-per-proc cpus-per-rank": (1, Translation.set_width),
    "cpu-set cpu-list": (1, Translation.set_cores),
    "membind": (1, Translation.bind_memory),
    "display": _sets(1, report_bindings=True),
    "display-map display-devel-map display-diffable-map print-rank-map": "report-bindings",
    "display-allocation display-devel-allocation display-topo": "report-bindings",
    "do-not-launch": "dry-run",
    # Input and output
    "s": "stdin",  # Intel's. Open MPI's is --preload-binary, whose next word is then no rank.
    "l prepend-rank": "tag-output",
    "prepend-pattern": (1, output.tag_with),
    "timestamp-output prepend-timestamp": (0, output.add_time),
    "merge-stderr-to-stdout": _sets(merge_stderr=True),
    "outfile-pattern outfile": (1, output.stdout_to),
    "errfile-pattern errfile": (1, output.stderr_to),
    "output-filename output-directory": (1, output.to_folder),
    "output": (1, output.directives),
    # What pyrte does anyway
    "oversubscribe allow-run-as-root use-hwthread-cpus hetero-nodes disable-recovery disable-x": _harmless(0),
    "get-stack-traces report-state-on-timeout ordered-output enable-auto-cleanup": _harmless(0),
    "ompi-server nameserver forward-signals": _harmless(1),
    # The other launcher's own workings, and its messages
    "q quiet v verbose d debug-devel debug-daemons debug-daemons-file leave-session-attached": _harmless(0),
    "show-progress output-proctable print-all-exitcodes silent-abort prot no-ready-msg": _harmless(0),
    "novm do-not-resolve use-regexp noprefix no-app-prefix pmi-port report-child-jobs-separately": _harmless(0),
    "disable-hostname-propagation enable-hostname-propagation fwd-mpirun-port": _harmless(0),
    "prefix pmix-prefix app-pmix-prefix tmpdir personality rmk demux topolib localhost branch-count": _harmless(1),
    "memory-alloc-kinds gpu-support": _harmless(1),
    # What would change the job, and cannot be done
    "add-host add-hostfile max-vm-size order-nodes arch": _refused("name the hosts, in order, with --host"),
    "rankmap cf cartofile slot-list": _refused(policies.USE_A_RANKFILE),
    "binding cpu-bind": _refused("use --map-by and --bind-to"),
    "soft": _refused("give the number of ranks with -n"),
    "file": _refused("list the programs in a -configfile"),
    "gpus-per-proc gpu-subdevs-per-proc": _refused("choose a GPU in the app, by OMPI_COMM_WORLD_LOCAL_RANK"),
    "preload-binary preload-files hybrid-hosts": _refused("files must have the same paths on every host"),
    "set-cwd-to-session-dir": _refused("choose a folder with --wdir"),
    "unset-env prepend-env append-env prepend-envar append-envar": _refused("use -x NAME=value, or env before the app"),
    "umask index-argv-by-rank set-sid launch-agent": _refused("start the app from a wrapper script"),
    "enable-recovery continuous max-restarts with-ft disable-auto-cleanup": _refused("a failure ends the whole job"),
    "initial-errhandler": _refused("call Set_errhandler in the app"),
    "xterm enable-x": _refused("ranks have no display; breakpoint() gives any of them this terminal"),
    "debug debugger tv gdb gdb-args stop-on-exec stop-in-init stop-in-app": _refused(
        "start the app under the debugger, or see its stacks with --stacks"
    ),
    "gtool gtoolfile aps mps trace check_mpi check-mpi": _refused("start the app under the tool"),
    "xml xml-file": _refused("output is plain text; see --tag-output and --output-dir"),
    "dvm hnp terminate system-server singleton keepalive": _refused("each job has daemons of its own"),
    "report-pid report-uri report-events": _refused("--ps lists the running jobs"),
    "pset": _refused("tell the programs apart by MPI.APPNUM"),
    "runtime-options rtos": _refused("see `python -m pyrte --help` for pyrte's own options"),
}
TABLE = {name: rule for names, rule in ROWS.items() for name in names.split()}


def apply(translation: Translation, rule: tuple[int, Callable[..., None]], values: list[str], words: list[str]) -> None:
    """`values` has what followed an equals sign. The others are taken from the end of `words`."""
    count, action = rule
    if count == PAIR:
        count = 2
        if values or words:
            values = (values or [words.pop()])[0].split("=", 1)
    if len(values) + len(words) < count:
        raise PyrteError(f"{translation.source} needs {'a value' if count == 1 else 'a name and a value'}")
    values += [words.pop() for _ in range(count - len(values))]
    action(translation, *values[:count])


def finish(translation: Translation, programs: list[Program]) -> None:
    mca.honour(translation)
    translation.finish(programs)
    policies.respell(translation)
