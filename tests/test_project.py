"""The tree itself: imports point one way and form no circle, and the manual's examples run."""

import ast
import graphlib
import importlib
import re
import sys

import pytest
from harness import ROOT

LAYERS = [
    ["__main__", "cli"],
    ["launch"],
    ["MPI", "modex", "api"],
    ["daemon", "rank"],  # neither imports the other
    ["compat", "slurm"],
    ["wire", "placement"],
    ["hardware", "home", "options", "ticket", "_fileio"],
    ["jobmap", "locality", "names", "errors", "limits", "_engine", "_ofi"],
    ["error_classes", "version", "_cpuset", "_library_watch", "_linux"],
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}
# Imports that run only inside a rank's app: the finder's, and the one for --preconnect.
LATE = {("compat", "MPI"), ("compat", "rank"), ("rank", "preconnect")}


def test_imports_point_one_way():
    for path in set((ROOT / "pyrte").rglob("*.py")) - {ROOT / "pyrte/__init__.py"}:
        own = path.relative_to(ROOT / "pyrte").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "pyrte":
                for other in node.module.split(".")[1:2] or [alias.name for alias in node.names]:
                    if other != own and (own, other) not in LATE:
                        beside = DEPTH[other] == DEPTH[own] and own in ("__main__", "MPI", "home", "options")
                        assert DEPTH[other] > DEPTH[own] or beside, f"{path} imports {other}"


def imports_by_module(package):
    """For each module, those of the package that it imports anywhere: in a function, or only for its types."""
    paths = {
        ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (*package.rglob("*.py"), *package.rglob("*.pyi"))
    }
    graph = {module: set() for module in paths}
    for module, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                graph[module] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                for name in (f"{node.module}.{alias.name}" for alias in node.names):
                    graph[module].add(name if name in paths else node.module)
    return {module: imported & paths.keys() for module, imported in graph.items()}


def test_there_is_no_import_circle():
    graph = imports_by_module(ROOT / "pyrte")
    assert "pyrte.daemon.late_parts" in graph["pyrte.daemon.main"]  # which only a lazy import names
    graphlib.TopologicalSorter(graph).prepare()  # raises an error that lists a circle


def test_a_short_job_imports_only_what_it_needs(lab):
    """Each of these would add to the time that every job takes to start."""
    command = (
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "pyrte",
        "-n",
        1,
        "-c",
        "import gc, pyrte.MPI; assert gc.isenabled()",
    )
    job, bare = (
        set(re.findall(r"\| +(\S+)$", lab.start(*words).succeed().stderr, re.M))
        for words in (command, (*command[:3], "-c", ""))
    )
    assert {"pyrte.daemon.main", "pyrte.api.comm"} <= job
    assert not (job - bare) & {"typing", "dataclasses", "asyncio", "zmq"}
    assert "socket" not in job - bare or "pyrte.daemon.late_parts" in job  # on a busy machine, no job is short


def test_communicators_and_datatypes_import_nothing_when_they_are_used(lab):
    """Python can import nothing once it has begun to tear the interpreter down."""
    program = """
        import os
        from mpi4py import MPI

        class Late:
            def __del__(self, comm=MPI.COMM_WORLD, kind=MPI.INT, write=os.write):
                grid = comm.Create_cart([1])
                facts = grid.dims, grid.is_topo, comm.Cart_map([1]), comm.Graph_map([0], [])
                facts += (type(comm.fromint(grid.toint())).__name__, kind.Pack_external_size("external32", 2))
                write(1, repr(facts).encode())

        late = Late()
    """
    assert lab.run(1, lab.script(program)) == "([1], True, 0, 0, 'Cartcomm', 8)"


EXAMPLES = [
    pytest.param(*match.groups(), id=f"{page.name}:{match[1]}")
    for page in sorted([ROOT / "README.md", *(ROOT / "docs").glob("*.md")])
    for match in re.finditer(
        r"```python\n# (\w+\.py)\n(.*?)```\s*```console\n\$ python ([^\n]*)\n(.*?)```", page.read_text(), re.S
    )
]


@pytest.mark.parametrize(("name", "code", "command", "output"), EXAMPLES)
def test_the_manuals_examples(lab, name, code, command, output):
    (lab.folder / name).write_text(f"# {name}\n{code}")
    result = lab.start(sys.executable, *command.split()).result()
    shown = (result.stdout + result.stderr).replace(f"{lab.folder}/", "")
    assert sorted(shown.splitlines()) == sorted(output.splitlines())


def test_the_manual_has_examples_and_no_dead_links():
    assert len(EXAMPLES) >= 5
    for page in [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]:
        for target in re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_every_system_call_that_is_named_exists():
    """A Python that was built against an old C library lacks some, as conda's does."""
    named = {
        found
        for path in (*(ROOT / "pyrte").rglob("*.py"), *(ROOT / "ext").rglob("*.p[xy][ix]"))
        for found in re.findall(
            r"(?<![\w.])(os|fcntl|mmap|resource|select|signal|_?socket)\.([A-Za-z]\w+)", path.read_text()
        )
    }
    assert ("os", "fork") in named
    assert {(module, name) for module, name in named if not hasattr(importlib.import_module(module), name)} == set()
