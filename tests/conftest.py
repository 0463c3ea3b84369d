import cluster as clusters
import pytest
from harness import Lab
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=100)
settings.load_profile("seeded")


@pytest.fixture
def lab(tmp_path):
    lab = Lab(tmp_path)
    yield lab
    lab.close()


@pytest.fixture
def terminal(lab):
    from terminals import Terminal

    terminal = Terminal(lab)
    yield terminal
    terminal.close()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """n1 and n2 are on switch leaf0, n3 and n4 on leaf1. The CUs cross the switches: n1 and n3 are in cu0."""
    with clusters.running(tmp_path_factory.mktemp("cluster"), FEATURES="fast,cu0 cu1 cu0,gpu cu1") as up:
        yield up


def pytest_collection_modifyitems(items):
    for item in items:
        if "cluster" in item.fixturenames:
            item.add_marker(pytest.mark.cluster)
