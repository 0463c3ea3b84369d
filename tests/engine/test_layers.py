"""The engine's folders are its layers."""

import re

import pytest
from engine_map import circles, references
from harness import ROOT

ENGINE = ROOT / "ext/engine"
LAYERS = ["base", "data", "core", "transport", "protocol", "collective", "onesided", "api"]
LARGEST_CIRCLE = 5


def layer(file):
    return LAYERS.index(file.partition("/")[0])


def upward(graph):
    return {
        (file, other): names for file in graph for other, names in graph[file].items() if layer(other) > layer(file)
    }


@pytest.fixture(scope="module")
def graph():
    return references(ENGINE)


def test_every_file_is_included_with_its_layer(graph):
    included = re.findall(r'^include "engine/(.*)"', (ROOT / "ext/engine.pyx").read_text(), re.M)
    assert sorted(included) == sorted(graph)
    assert included == sorted(included, key=layer)


def test_names_point_down(graph):
    assert upward(graph) == {}


def test_circles_are_small_and_stay_in_their_folder(graph):
    for circle in circles(graph):
        assert len(circle) <= LARGEST_CIRCLE and len({file.rpartition("/")[0] for file in circle}) == 1, circle


def test_only_its_own_files_name_a_transport(graph):
    texts = {file: (ENGINE / file).read_text() for file in graph}
    for word, home in [("sm|Shared", "shm/"), ("tcp|Tcp", "tcp."), ("ofi|Ofi", "ofi."), ("self|Self", "self.")]:
        naming = [file for file in texts if re.search(rf'"({word})"|\b({word})(Link|Transport)\b', texts[file])]
        assert naming and all(file.startswith(f"transport/{home}") for file in naming), naming
    # Boards and Alloc_mem are the two that use the shared memory itself, rather than a link through it.
    users = {file for file in graph for other in graph[file] if layer(file) > layer(other) == LAYERS.index("transport")}
    assert users == {"collective/board.pxi", "collective/on_boards.pxi", "api/allocation.pxi"}


@pytest.mark.parametrize(
    "use",
    [
        "cdef int low():\n    return high()",
        "cdef class Low(High):\n    pass",
        "cdef class Low:\n    cdef High other",
        "cdef int low(x):\n    return (<High>x).size",
        "cdef int low():\n    global count\n    count = 1",
        "cdef int low(int x=LIMIT):\n    return x",
    ],
)
def test_the_map_sees_every_way_of_naming(tmp_path, use):
    high = "cdef int count\ncdef enum:\n    LIMIT = 3\ncdef class High:\n    pass\ncdef int high():\n    return low()"
    for file, text in {"base/low.pxi": f"{use}\ncdef int low\n", "api/high.pxi": high + "\n"}.items():
        (tmp_path / file).parent.mkdir()
        (tmp_path / file).write_text(text)
    found = references(tmp_path)
    assert list(upward(found)) == [("base/low.pxi", "api/high.pxi")]
    assert circles(found) == {frozenset(found)}
