"""Process names, CPU sets and job maps."""

import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyrte import CpuSet, ProcessName
from pyrte.jobmap import JobMap, from_runs, to_runs

WORD = st.integers(0, 2**32 - 1)
CPUS = st.frozensets(st.integers(0, 700))


@given(WORD, WORD, WORD, WORD)
def test_names(jobid, vpid, other_jobid, other_vpid):
    name, other = ProcessName(jobid, vpid), ProcessName(other_jobid, other_vpid)
    assert (name.jobid, name.vpid, int(name)) == (jobid, vpid, jobid * 2**32 + vpid)
    assert {ProcessName.from_int(int(name)), ProcessName.parse(str(name)), pickle.loads(pickle.dumps(name))} == {name}
    assert (name < other, name >= other) == (
        (jobid, vpid) < (other_jobid, other_vpid),
        (jobid, vpid) >= (other_jobid, other_vpid),
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda: ProcessName(2**32, 0), lambda: ProcessName(0, -1), lambda: ProcessName.from_int(2**64),
        lambda: ProcessName.parse("12.3"), lambda: CpuSet("3-1"), lambda: CpuSet("1,,2"), lambda: CpuSet([-1]),
        lambda: CpuSet("0-99999999999"), lambda: CpuSet("a"),
    ],
)  # fmt: skip
def test_bad_values(make):
    with pytest.raises(ValueError):
        make()


@given(CPUS, CPUS)
def test_cpu_sets_behave_as_sets(a, b):
    first, second = CpuSet(a), CpuSet(b)
    assert list(first) == sorted(a) and len(first) == len(a) and bool(first) == bool(a)
    assert (set(first & second), set(first | second), set(first - second)) == (a & b, a | b, a - b)
    assert (first <= second, first & second <= first, first > first & second) == (a <= b, True, a > a & b)
    assert [cpu for cpu in range(-1, 800) if cpu in first] == sorted(a)
    assert {CpuSet(str(first)), pickle.loads(pickle.dumps(first))} == {first}


def test_cpu_lists():
    assert str(CpuSet([8, 0, 1, 2, 3])) == "0-3,8" and CpuSet(" 0 - 1 , 64\n") == CpuSet([0, 1, 64])


@given(st.lists(st.integers(0, 3), min_size=1))
def test_a_map_finds_every_rank(layout):
    ranks = [[rank for rank, node in enumerate(layout) if node == index] for index in range(4)]
    job = JobMap(1, "", "", [{}] * 4, [to_runs(own) for own in ranks])
    assert [from_runs(runs) for runs in job.ranks] == ranks
    assert [job.index_of(rank) for rank in range(job.size)] == layout


def test_regular_layouts_take_one_run():
    assert len(to_runs(range(640, 704))) == len(to_runs(range(7, 640_000, 10_000))) == 1
