"""The tree itself: imports point one way, and the manual's examples run."""

import ast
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
    ["hardware", "home", "options", "ticket"],
    ["jobmap", "locality", "names", "errors", "limits", "_engine", "_ofi"],
    ["error_classes", "version", "_cpuset", "_linux"],
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}
# Imports that run only inside a rank's app: the finder's, and the one for --preconnect.
LATE = {("compat", "MPI"), ("rank", "preconnect")}


def test_imports_point_one_way():
    for path in set((ROOT / "pyrte").rglob("*.py")) - {ROOT / "pyrte/__init__.py"}:
        own = path.relative_to(ROOT / "pyrte").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "pyrte":
                for other in node.module.split(".")[1:2] or [alias.name for alias in node.names]:
                    if other != own and (own, other) not in LATE:
                        beside = DEPTH[other] == DEPTH[own] and own in ("__main__", "MPI", "home", "options")
                        assert DEPTH[other] > DEPTH[own] or beside, f"{path} imports {other}"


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


def test_the_table_of_supported_calls_is_current(lab):
    assert (
        lab.start(sys.executable, ROOT / "docs/supported.py").succeed().stdout in (ROOT / "docs/mpi4py.md").read_text()
    )
