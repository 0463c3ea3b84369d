"""PMI-1's process mapping, and requests that no library makes."""

import ast
import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyrte.wire.pmi1 import process_mapping


def as_a_client_reads_it(mapping, size):
    blocks = ast.literal_eval(f"[{mapping.removeprefix('(vector,')[:-1]}]")
    nodes = [node for first, width, count in blocks for node in range(first, first + width) for _ in range(count)]
    return list(itertools.islice(itertools.cycle(nodes), size))


@given(st.lists(st.sampled_from("abcd"), min_size=1, max_size=30), st.integers(1, 100), st.integers(0, 30))
def test_the_mapping_tells_which_ranks_share_a_node(pattern, repeats, more):
    nodes = pattern * repeats + pattern[:more]
    read = as_a_client_reads_it(process_mapping(nodes), len(nodes))
    assert [read.index(node) for node in read] == [nodes.index(node) for node in nodes]


def test_the_mapping_of_a_large_job():
    assert process_mapping([str(rank // 100) for rank in range(10_000)]) == "(vector,(0,100,100))"
    assert process_mapping([str(rank % 70) for rank in range(10_000)]) == "(vector,(0,70,1))"
    assert process_mapping([str(rank**2 % 9973 % 70) for rank in range(10_000)]) is None


@pytest.mark.parametrize(
    ("request_", "complaint"),
    [
        ("b'cmd=nonesuch\\n'", "no request of PMI-1"),
        ("b'cmd=put key=k\\n'", "no request of PMI-1"),
        ("b'cmd=abort exitcode=x\\n'", "no request of PMI-1"),
        ("b'\\xff' * 100_000", "no request of PMI-1"),
        ("b'cmd=init pmi_version=2 pmi_subversion=0\\n'", "asked for version 2 of PMI"),
        ("b'pmix\\0\\n'", "line break"),
    ],
)
def test_a_bad_request_ends_the_job(lab, request_, complaint):
    code = (
        "import ctypes, os, time; getenv = ctypes.CDLL(None).getenv; getenv.restype = ctypes.c_char_p; "
        f"os.write(int(getenv(b'PMI_FD')), {request_}); time.sleep(60)"
    )
    result = lab.pyrte("-n", 1, "-c", code).result(30)
    assert result.returncode == 1 and complaint in result.stderr and "Traceback" not in result.stderr
