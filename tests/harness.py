"""Running real jobs from tests."""

import ast
import importlib.util
import inspect
import os
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
PYRTE = [sys.executable, "-m", "pyrte"]
HAS_OFI = importlib.util.find_spec("pyrte._ofi") is not None
LOOPBACK_ONLY = ["unshare", "--net", "--map-root-user", "sh", "-ec", 'ip link set lo up; exec "$@"', "sh"]
ON_SOFT_ROCE = "TEST_ON_SOFT_ROCE" in os.environ  # in the virtual machine of on_soft_roce.sh
PATIENCE = 10 if ON_SOFT_ROCE else 1  # what time limits are multiplied by
MARK = "TEST_OF_PYRTE"  # in the environment of everything that a test starts


def require(condition, reason):
    """Skip for users. Where REQUIRE_ALL_TESTS is set, as in CI, whatever is missing is a failure."""
    if not condition:
        (pytest.fail if os.environ.get("REQUIRE_ALL_TESTS") else pytest.skip)(reason)


def require_programs(*names):
    missing = [name for name in names if not shutil.which(name, path=os.environ["PATH"] + ":/usr/sbin:/sbin")]
    require(not missing, f"needs {', '.join(missing)}")


def require_root():
    require(os.geteuid() == 0, "needs root")


def mpich_for_mpi4py(lab):
    """The environment in which the real mpi4py runs on the system's MPICH."""
    require(importlib.util.find_spec("mpi4py"), "needs mpi4py")
    require_programs("mpicc.mpich", "mpiexec.mpich")
    # mpi4py's wheels look for MPICH's library under the name that it has everywhere but on Debian.
    library = subprocess.check_output(["mpicc.mpich", "-print-file-name=libmpich.so"], text=True).strip()
    (lab.folder / "libmpi.so.12").symlink_to(library)
    return {"LD_LIBRARY_PATH": str(lab.folder), "MPI4PY_MPIABI": "mpich"}


def source_of(function, *arguments):
    """A script that calls `function(COMM_WORLD, *arguments)`, with whatever of its module that needs."""
    definitions = []
    for node in ast.parse(inspect.getsource(inspect.getmodule(function))).body:
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            definitions.append(({(alias.asname or alias.name).split(".")[0] for alias in node.names}, node))
        elif isinstance(node, (ast.FunctionDef, ast.ClassDef)) and not node.name.startswith("test_"):
            definitions.append(({node.name}, node))
        elif isinstance(node, ast.Assign):
            definitions.append(({target.id for target in node.targets if isinstance(target, ast.Name)}, node))
    main = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    main.decorator_list = []
    needed, pending = [], [main]
    while pending:
        used = {node.id for node in ast.walk(pending.pop()) if isinstance(node, ast.Name)} - {main.name}
        found = [node for names, node in definitions if names & used and node not in needed]
        needed += found
        pending += found
    parts = [ast.unparse(node) for node in (*sorted(needed, key=lambda node: node.lineno), main)]
    call = f"if __name__ == '__main__':\n    {main.name}(MPI.COMM_WORLD, *{arguments!r})\n"
    folders = [str(ROOT / "tests" / name) for name in ("", "api", "daemon", "engine", "launch")]
    return "\n".join([f"import sys; sys.path += {folders!r}", "from mpi4py import MPI", *parts, call])


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds * PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still not so after {seconds * PATIENCE} s"
        time.sleep(0.01)
    return result


class Process(subprocess.Popen):
    def result(self, timeout=60, input=None):
        out, err = self.communicate(input, timeout * PATIENCE)
        return subprocess.CompletedProcess(self.args, self.returncode, out, err)

    def succeed(self, timeout=60, input=None):
        result = self.result(timeout, input)
        assert result.returncode == 0, f"status {result.returncode}\n{result.stdout}\n{result.stderr}"
        return result

    def line(self):
        """Unbuffered, so that result() still gets all that follows."""
        data = b""
        while not data.endswith(b"\n"):
            byte = os.read(self.stdout.fileno(), 1)
            assert byte, f"the output ended after {data!r}: {self.result().stderr}"
            data += byte
        return data.decode().strip()


class Lab:
    """A folder and a home for one test, and the processes that it starts."""

    def __init__(self, folder):
        self.folder = folder
        inherited = {
            name: value for name, value in os.environ.items() if not name.startswith(("PYRTE_", "SLURM_", "HWLOC_"))
        }
        inherited.pop("PYTHONUNBUFFERED", None)
        self.environment = inherited | {
            "PYRTE_HOME": str(folder / "home"),
            MARK: str(folder),
            "OPENBLAS_NUM_THREADS": "1",
        }
        if ON_SOFT_ROCE:
            self.environment |= {"FI_PROVIDER": "verbs", "PYRTE_NODE_TIMEOUT": "3000"}
        else:
            self.environment |= {"FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}
        self._started = []
        self._scripts = 0

    def script(self, program, *arguments):
        """A file from a function or from source text."""
        self._scripts += 1
        path = self.folder / f"app{self._scripts}.py"
        path.write_text(source_of(program, *arguments) if callable(program) else textwrap.dedent(program))
        return path

    def start(self, *command, env=(), **options):
        require(HAS_OFI or not any("ofi" in str(word).split(",") for word in command), "needs libfabric")
        words = [str(self.script(word) if callable(word) else word) for word in command]
        defaults = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "cwd": self.folder}
        environment = {name: value for name, value in (self.environment | dict(env)).items() if value is not None}
        self._started.append(Process(words, env=environment, text=True, start_new_session=True, **defaults | options))
        return self._started[-1]

    def pyrte(self, *words, **options):
        return self.start(*PYRTE, *words, **options)

    def run(self, ranks, *words, timeout=100, **tuning):
        """A job that must succeed, with the engine's thresholds set as given. Returns its output."""
        env = {"PYRTE_TUNING": ",".join(f"{name}={value:d}" for name, value in tuning.items())} if tuning else {}
        return self.pyrte("-n", ranks, *words, env=env).succeed(timeout).stdout

    def processes(self):
        """pid -> command line of every live process that descends from this test."""
        found = {}
        for folder in Path("/proc").glob("[0-9]*"):
            try:
                if f"{MARK}={self.folder}\0".encode() in (folder / "environ").read_bytes():
                    found[int(folder.name)] = (folder / "cmdline").read_text(errors="replace").replace("\0", " ")
            except OSError:
                continue
        return found

    def close(self):
        """Fails the test if a job that has ended left a process behind."""
        running = [process for process in self._started if process.poll() is None]
        try:
            if not running:
                eventually(lambda: not self.processes(), 5)
        finally:
            for pid in self.processes():
                try:
                    os.kill(pid, signal.SIGKILL)
                except ProcessLookupError:
                    pass
            for process in self._started:
                with process:
                    process.kill()


def on_ranks(*counts, transports=("sm",), **tuning):
    """Makes a test of a function of COMM_WORLD, which passes if every rank returns.

    In shared memory, several ranks run both as if they shared CPUs and as if each had its own, whatever the machine.
    """
    cpus = {"shared_cpus": {"oversubscribed": True}, "own_cpus": {"oversubscribed": False}}
    jobs = [
        pytest.param(ranks, transport, cpus.get(kind, {}), id=f"{ranks}-{transport}-{kind}".rstrip("-"))
        for ranks in counts
        for transport in transports
        for kind in (cpus if ranks > 2 and transport == "sm" and "oversubscribed" not in tuning else [""])
    ]

    def decorate(function):
        @pytest.mark.parametrize(("ranks", "transport", "assumed"), jobs)
        def test(lab, ranks, transport, assumed):
            lab.run(ranks, "--transports", transport, function, **assumed, **tuning)

        test.program, test.counts, test.transports, test.tuning = function, counts, transports, tuning
        return test

    return decorate


ALL_TRANSPORTS = ("sm", "tcp", "ofi")
