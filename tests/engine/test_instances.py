"""Instances, sets and functions take the engine's own pickler where that changes nothing, and pickle elsewhere."""

import abc
import collections
import copyreg
import dataclasses
import enum
import pickle
import sys
import types
import typing

import numpy as np
import pytest
from fuzz import wire_form
from hypothesis import given
from hypothesis import strategies as st
from paths_taken import paths_taken
from test_pickling import LEAVES, shape_of

from pyrte import MPI

comm = MPI.COMM_SELF
Pair = collections.namedtuple("Pair", "left right")
calls = []


class Plain:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    class Nested:
        pass

    def method(self):
        pass


@dataclasses.dataclass(frozen=True)
class Frozen:
    value: object


@dataclasses.dataclass(slots=True)
class Slotted:
    first: object
    second: object = None


class SlotsAndDict(Slotted):
    pass


class Typed(typing.NamedTuple):
    value: object


class PairWithDict(Pair):
    pass


class Abstract(abc.ABC):  # noqa: B024
    pass


class Guarded:
    """pickle writes straight to the dict."""

    value = property(lambda self: calls.append("get"), lambda self, value: calls.append("set"))

    def __setattr__(self, name, value):
        calls.append("setattr")


def having(obj, **attributes):
    vars(obj).update(attributes)
    return obj


def without_second():
    slotted = Slotted(1)
    del slotted.second
    return slotted


def family():
    parent = Plain(children=[])
    parent.children += [Plain(parent=parent, twin=Slotted(parent)) for _ in range(3)]
    return parent


def with_one_dict():
    first, second = Plain(value=[1]), Plain()
    second.__dict__ = first.__dict__
    return [first, second, first.__dict__]


def check(value):
    """Returns whether the engine's own pickler both wrote and read it."""
    calls.clear()
    expected = shape_of(pickle.loads(pickle.dumps(value, 5)))
    expected_calls = calls.copy()
    calls.clear()
    with paths_taken() as taken:
        assert shape_of(comm.sendrecv(value, 0)) == expected
    assert calls == expected_calls
    assert shape_of(pickle.loads(wire_form(value))) == expected
    return taken["encoded"] == taken["decoded"] == 1


@pytest.mark.parametrize(
    "make",
    [
        Plain,
        Plain.Nested,
        Abstract,
        family,
        with_one_dict,
        without_second,
        lambda: [Plain(index=index, name=str(index), data=np.arange(3.0)) for index in range(20_000)] * 2,
        lambda: Plain(small=np.ones(3), large=np.arange(100_000), _private=1),
        lambda: {Frozen(1): {Frozen((2, 3))}, frozenset({Pair(1, 2), "x"}): set(range(1000))},
        lambda: [Slotted([index], Pair(index, Typed(None))) for index in range(700)],
        lambda: having(SlotsAndDict(1, 2), third=3),
        lambda: having(PairWithDict(1, 2), third=3),
        lambda: having(Guarded(), value=1),
        lambda: collections.Counter("mississippi" + "".join(map(chr, range(700)))),
        lambda: [collections.defaultdict(list, a=[1]), collections.defaultdict()],
        lambda: (check, abs, Plain.method, Plain.Nested, int, np.float64, np.ndarray, np.float64(1)),
        lambda: [b"x" * 3_000_000, "é" * 1_000_000, [0.5] * 300_000],
    ],
)
def test_plain_objects_need_no_pickle(make):
    comm.sendrecv(np.ones(1), 0)  # the engine finds NumPy when it first meets an array
    assert check(make())


class WithState(Plain):
    def __getstate__(self):
        calls.append("getstate")
        return {"other": 1}


class Restored(Plain):
    def __setstate__(self, state):
        calls.append("setstate")


class Made(Plain):
    def __new__(cls, **attributes):
        calls.append("new")
        return super().__new__(cls)


class WithArguments(Plain):
    def __getnewargs__(self):
        calls.append("getnewargs")
        return ()


class Reduced(Plain):
    def __reduce_ex__(self, protocol):
        return int, (protocol,)


class Asked(Plain):
    def __getattribute__(self, name):
        calls.extend([name] * (name == "__reduce_ex__"))
        return super().__getattribute__(name)


class Doubled(Pair):
    def __new__(cls, left, right):
        return super().__new__(cls, 2 * left, right)


class Reversed(Pair):
    def __iter__(self):
        return iter(self[::-1])


class Watched(Slotted):
    __slots__ = ()

    def __setattr__(self, name, value):
        calls.append(name)
        super().__setattr__(name, value)


class Listed(list):
    pass


class Tally(collections.Counter):
    pass


class Colour(enum.Enum):
    RED = 1


def in_its_own_tuple():
    pair = Pair([], 1)
    pair.left.append(pair)
    return pair


@pytest.mark.parametrize(
    "make",
    [
        *(lambda cls=cls: cls(value=1) for cls in (WithState, Restored, Made, WithArguments, Reduced, Asked)),
        *(lambda cls=cls: cls(1, 2) for cls in (Doubled, Reversed, Watched)),
        lambda: Plain(__reduce_ex__=lambda protocol: (str, ("own",))),
        lambda: having(Listed([1]), value=2),
        lambda: Tally("aab"),
        lambda: Colour.RED,
        lambda: ValueError("why"),
        lambda: types.SimpleNamespace(value=1),
        lambda: [type(None), [].append, Plain().method, frozenset(range(1000))],
        in_its_own_tuple,
    ],
)
def test_a_class_with_a_say_is_left_to_pickle(make):
    assert not check([Plain(), make(), make()])


def around(inner):
    return st.one_of(
        st.builds(Plain, a=inner, b=inner),
        st.builds(Slotted, inner, inner),
        st.builds(Pair, inner, inner),
        st.lists(inner),
        inner.map(lambda shared: Plain(a=shared, b=Typed(shared))),
        st.sets(st.integers() | st.text()),
    )


@given(st.recursive(LEAVES, around))
def test_any_nesting(value):
    check(value)


def test_a_class_is_examined_anew_for_each_message(monkeypatch):
    assert check(Plain(value=1))
    with monkeypatch.context() as patch:
        patch.setitem(copyreg.dispatch_table, Plain, lambda _: (str, ("reduced",)))
        assert comm.sendrecv(Plain(), 0) == "reduced"
    request = comm.isend([Pair(1, 2), Plain(value=1)], 0)
    monkeypatch.setattr(Plain, "__setstate__", lambda self, state: having(self, restored=state), raising=False)
    assert vars(comm.recv()[1]) == {"restored": {"value": 1}}
    request.wait()
    request = comm.isend(Pair(1, 2), 0)
    monkeypatch.setitem(globals(), "Pair", collections.namedtuple("Pair", "left right third", defaults=[3]))
    assert comm.recv() == (1, 2, 3)
    request.wait()


def test_what_pickle_refuses_is_refused(monkeypatch):
    class Local:
        pass

    replaced = Plain()
    monkeypatch.setitem(globals(), "Plain", Frozen)
    for value in (Local(), lambda: 1, replaced, sys.stdout, sys):
        with pytest.raises((pickle.PicklingError, AttributeError, TypeError)):
            comm.send(value, 0)


def test_the_receiver_imports_the_class(tmp_path, monkeypatch):
    (tmp_path / "late_module.py").write_text("class Late: pass")
    monkeypatch.syspath_prepend(tmp_path)
    request = comm.isend(__import__("late_module").Late(), 0)
    del sys.modules["late_module"]
    assert type(comm.recv()) is sys.modules.pop("late_module").Late
    request.wait()


def test_no_reference_is_lost_or_kept():
    shared = [1]
    value = [Plain(a=shared, b=Slotted(shared), c=Pair(shared, check)) for _ in range(600)]
    watched = shared, Plain, Slotted, Pair, check, value[0], vars(value[0])
    pickle.dumps(value)
    before = [*map(sys.getrefcount, watched)]
    for tail in ([], [Colour.RED]):
        assert len(comm.sendrecv(value + tail, 0)) == 600 + len(tail)
    assert [*map(sys.getrefcount, watched)] == before
