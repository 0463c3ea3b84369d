"""Calls with odd arguments, for pyrte and for mpi4py alike: python odd_arguments.py FILE

Rank 0 of two writes what became of each call to FILE, as JSON. Each call is an expression in which `n(3)` stands for an
integer and `s("x")` for a string, and is tried with every kind of value that a program might pass for those.
"""

# ruff: noqa: F401  (the expressions use these modules)
import copy
import ctypes
import fractions
import inspect
import json
import pathlib
import pickle
import pydoc
import sys
from unittest import mock

import numpy as np
from mpi4py import MPI


class WithInt:
    def __init__(self, value):
        self.value = value

    def __int__(self):
        return self.value


NUMBERS = {
    "int": int,
    "float": lambda value: value + 0.25 * (value >= 0),
    "float32": lambda value: np.float32(value) if abs(value) < 2**24 else np.float64(value),
    "bool_": lambda value: np.bool_(value) if value in (0, 1) else np.float64(value),
    "int64": np.int64,
    "0-d array": np.array,
    "fraction": fractions.Fraction,
    "__int__": WithInt,
    "str": str,
}
STRINGS = {"str": str, "bytes": str.encode, "str_": np.str_, "path": pathlib.Path, "int": len}
SEQUENCES = {"list": list, "tuple": tuple, "array": np.array, "floats": lambda values: np.array(values, float)}

WITH_NUMBERS = """
world.Split(n(1), n(0)).size
world.Split(color=n(0), key=-world.rank).rank
world.Split_type(n(MPI.COMM_TYPE_SHARED), n(1)).size
world.Create_group(world.group, n(1)).size
alone.Create_intercomm(n(0), world, n(1 - world.rank), n(1)).remote_size
world.bcast(world.rank, n(1))
world.gather(world.rank, root=n(0))
world.reduce(1, MPI.SUM, n(0))
filled(2, lambda out: world.Gather(ints(1), out, n(0)))
filled(1, lambda out: world.Iscatter(ints(2), out, n(1)).Wait())
alone.sendrecv("x", n(0), n(1), None, n(0), n(1))
alone.Iprobe(n(0), n(1))
filled(2, lambda out: alone.Sendrecv([ints(3), n(1), MPI.INT], 0, 0, out))
filled(2, lambda out: alone.Sendrecv([ints(3), (1, n(1)), MPI.INT], 0, 0, out))
world.Get_attr(n(MPI.TAG_UB)) > 0
attribute(world.Dup(), n)
attribute(MPI.INT.Dup(), n)
attribute(window(), n)
grid.Shift(n(0), n(1))
grid.Get_coords(n(1))
grid.Get_cart_rank([n(1)])
world.Create_cart([n(2)]).dims
world.Create_cart([2], [n(1)], n(0)).periods
world.Cart_map([n(2)])
graph.Get_neighbors(n(1))
graph.Get_neighbors_count(n(1))
MPI.Compute_dims(n(6), 2)
MPI.Compute_dims(6, n(1))
MPI.Compute_dims(6, [n(3), 0])
world.group.Incl([n(1)]).size
world.group.Excl([n(1)]).size
world.group.Range_incl([(n(0), n(1), n(1))]).size
world.group.Range_excl([(n(1), n(1), n(1))]).size
world.group.Translate_ranks([n(1)], world.group)
shape(MPI.INT.Create_contiguous(n(1)))
shape(MPI.INT.Create_vector(n(2), n(1), n(3)))
shape(MPI.INT.Create_hvector(n(2), n(1), n(8)))
shape(MPI.INT.Create_indexed([n(1)], [n(2)]))
shape(MPI.INT.Create_indexed_block(n(1), [0, 2]))
shape(MPI.INT.Create_hindexed_block(n(1), [0, 8]))
shape(MPI.INT.Create_resized(n(0), n(8)))
shape(MPI.INT.Create_subarray([4, 4], [2, 1], [1, 0], n(MPI.ORDER_F)))
shape(MPI.INT.Create_darray(n(2), n(1), [4], [MPI.DISTRIBUTE_BLOCK], [2], [2], n(MPI.ORDER_C)))
shape(MPI.Datatype.Create_struct([n(1)], [n(0)], [MPI.INT]))
MPI.Datatype.Create_f90_integer(n(4)).size
MPI.Datatype.Create_f90_real(n(6), n(30)).size
MPI.Datatype.Create_f90_complex(n(6), n(30)).size
MPI.Datatype.Match_size(n(MPI.TYPECLASS_REAL), n(8)).size
MPI.INT.Pack_size(n(1), world)
MPI.INT.Pack(ints(1), bytearray(9), n(1), world)
MPI.INT.Unpack(bytes(9), n(1), ints(1), world)
MPI.INT.Pack_external_size("external32", n(1))
MPI.INT.Pack_external("external32", ints(1), bytearray(9), n(1))
MPI.INT.Unpack_external("external32", bytes(9), n(1), ints(1))
after(MPI.Status(), lambda status: status.Set_source(n(1))).source
after(MPI.Status(), lambda status: status.Set_tag(n(1))).tag
after(MPI.Status(), lambda status: status.Set_error(n(1))).error
after(MPI.Status(), lambda status: status.Set_elements(MPI.INT, n(1))).count
after(MPI.Status(), lambda status: setattr(status, "count", n(1))).count
MPI.Info.Create({"a": "1", "b": "2"}).Get_nthkey(n(1))
MPI.Get_error_class(n(MPI.ERR_TAG)) == MPI.ERR_TAG
MPI.Get_error_string(n(MPI.ERR_TAG)) == MPI.Get_error_string(MPI.ERR_TAG)
MPI.Exception(n(1)).error_code
MPI.Get_error_class(MPI.Add_error_code(n(added))) == added
MPI.Add_error_string(n(added), "x")
len(MPI.Alloc_mem(n(1)))
len(MPI.buffer.allocate(n(1)))
len(MPI.buffer.fromaddress(table.ctypes.data, n(1)))
MPI.buffer(b"abc")[n(1)]
MPI.Aint_add(n(8), n(1))
MPI.Aint_diff(n(8), n(1))
MPI.Comm.f2py(n(world.py2f())) == world
MPI.Datatype.fromhandle(n(MPI.INT.handle)) == MPI.INT
after(MPI.Win.Allocate_shared(n(8), n(1), comm=alone), windows.append).attrs[1:]
after(MPI.Win.Create(table, n(4), comm=alone), windows.append).attrs[1:]
window().Shared_query(n(0))[1]
window().Get_attr(n(MPI.WIN_SIZE))
window().Fence(n(0))
locked(window(), n)
locked(window(), int, [n(1), n(1), MPI.INT])
locked(window(), int, n(1))
"""
WITH_STRINGS = """
after(world.Dup(), lambda comm: comm.Set_name(s("x"))).name
after(MPI.INT.Dup(), lambda datatype: setattr(datatype, "name", s("x"))).name
after(window(), lambda win: win.Set_name(s("x"))).name
MPI.Info.Create({s("a"): s("b")}).items()
after(MPI.Info.Create(), lambda info: info.Set(s("a"), s("b"))).items()
after(hints(), lambda info: info.Delete(s("a"))).items()
after(hints(), lambda info: info.__delitem__(s("a"))).items()
hints().Get(s("a"))
hints().get(s("a"))
hints().pop(s("a"))
hints()[s("a")]
s("a") in hints()
MPI.INT.Pack_external_size(s("external32"), 1)
MPI.INT.Pack_external(s("external32"), ints(1), bytearray(4), 0)
(MPI.Add_error_string(added, s("x")), MPI.Get_error_string(added))
filled(1, lambda out: alone.Sendrecv([ints(1), s("i")], 0, 0, out))
"""
WITH_SEQUENCES = """
world.Create_cart(q([2, 1]), q([1, 0])).topo
world.Create_cart([2, 1]).Sub(q([1, 0])).dims
world.Create_graph(q([1, 2]), q([1, 0])).topo
world.Create_dist_graph_adjacent(q([1 - world.rank]), q([1 - world.rank]), q([3]), q([3])).Get_dist_neighbors()
world.group.Incl(q([1, 0])).rank
world.group.Range_incl(q([[0, 1, 1]])).size
world.group.Translate_ranks(q([1, 0]), alone.group)[1]
MPI.Compute_dims(6, q([0, 0]))
shape(MPI.INT.Create_indexed(q([1, 2]), q([0, 3])))
shape(MPI.INT.Create_subarray(q([4]), q([2]), q([1])))
filled(4, lambda out: world.Allgatherv(ints(1), [out, q([1, 1]), q([3, 0]), MPI.INT]))
filled(2, lambda out: world.Alltoallw(*([a, q([1, 1]), q([0, 4]), [MPI.INT] * 2] for a in (ints(2), out))))
filled(1, lambda out: world.Reduce_scatter(ints(2), out, q([1, 1])))
world.scatter(q([1, 2]))
"""
AS_THEY_ARE = """
every_other(MPI.buffer.fromaddress(table.ctypes.data, 4))
every_other(MPI.buffer.fromaddress(table.ctypes.data, 0))
every_other(MPI.buffer(table)[:4])
every_other(MPI.buffer.frombuffer(table[:1]))
every_other(ctypes.c_int.from_address(table.ctypes.data))
every_other(ctypes.c_int.from_buffer(table))
every_other(table.ctypes.data_as(ctypes.POINTER(ctypes.c_int)).contents)
every_other(np.ctypeslib.as_array(table.ctypes.data_as(ctypes.POINTER(ctypes.c_int)), [1]))
every_other(memoryview(table)[:1])
every_other(memoryview(table.tobytes())[4:8])
every_other(np.frombuffer(bytearray(table), "i", 1))
every_other(table.reshape(2, 5)[0, 1:2])
every_other(table[:0])
filled(5, lambda out: alone.Sendrecv([MPI.buffer.fromaddress(table.ctypes.data, 0), 5, MPI.INT], 0, 0, out))
filled(3, lambda out: world.Scatter(ints(4), out, 0))
filled(3, lambda out: world.Scatter(ints(4), out, 1))
filled(3, lambda out: world.Iscatter(ints(4), out, 1).Wait())
filled(3, lambda out: world.Scatterv([ints(4), [1, 2]], out, 1))
filled(3, lambda out: alone.Gather(ints(1), out))
filled(6, lambda out: world.Allgather(ints(2), out))
filled(6, lambda out: world.Gatherv(ints(2), [out, [3, 3]]))
filled(6, lambda out: world.Gather(ints(2), [out, 2, MPI.INT]))
filled(2, lambda out: world.Allreduce(sendbuf=ints(2), recvbuf=out, op=MPI.MAX))
filled(2, lambda out: world.Allreduce(ints(3), out))
alone.Send([ints(1), -1, MPI.INT], 0)
alone.Send([None, 1, MPI.INT], 0)
alone.Send("text", 0)
alone.Send(table[::2], 0)
alone.send(1, None)
alone.Split(None)
world.scatter(iter([1, 2]))
world.Create_cart([2], True).periods
world.Dup(None).size
MPI.Status.f2py(after(MPI.Status(), lambda status: status.Set_elements(MPI.INT, 3)).py2f()).count
len(MPI.Status().py2f()) == MPI.F_STATUS_SIZE
MPI.Comm.fromhandle(grid.handle).dims
type(MPI.Intracomm.f2py(grid.py2f())).__name__
len({world.handle, alone.handle, grid.handle, MPI.Comm(world).handle})
"""
# Each is tried on all of `subjects()`.
INTROSPECTION = """
bool(inspect.getmembers(x))
bool(dir(x))
bool(repr(x) and str(x))
hasattr(x, "handle")
all(hasattr(x, name) in (True, False) for name in dir(x))
bool(pydoc.render_doc(x))
type(copy.copy(x)) is type(x)
type(copy.deepcopy(x)) is type(x)
type(pickle.loads(pickle.dumps(x))) is type(x)
"""

world, alone, table, windows = MPI.COMM_WORLD, MPI.COMM_SELF, np.arange(10, dtype="i"), []
grid, graph, added = world.Create_cart([2]), world.Create_graph([1, 2], [1, 0]), MPI.Add_error_class()


def ints(count):
    return np.arange(1, count + 1, dtype="i") + np.intc(10 * world.rank)


def after(value, change):
    change(value)
    return value


def filled(count, fill):
    return after(np.zeros(count, "i"), fill).tolist()


def shape(datatype):
    return datatype.size, datatype.Get_extent(), datatype.Get_true_extent()


def hints():
    return MPI.Info.Create({"a": "b"})


def window():
    return after(MPI.Win.Allocate_shared(16, 4, comm=alone), windows.append)


def attribute(holder, n):
    keyval = holder.Create_keyval()
    holder.Set_attr(n(keyval), "value")
    found = holder.Get_attr(n(keyval))
    holder.Delete_attr(n(keyval))
    return found, holder.Get_attr(keyval), holder.Free_keyval(n(keyval)) == MPI.KEYVAL_INVALID


def locked(win, n, target=1):
    win.Lock(n(0), n(MPI.LOCK_SHARED), n(0))
    try:
        win.Put(ints(1), n(0), target)
        win.Flush(n(0))
        return filled(1, lambda out: (win.Get(out, n(0), 1), win.Flush_local(n(0))))
    finally:
        win.Unlock(0)


def every_other(start):
    return filled(3, lambda out: alone.Sendrecv([start, 1, MPI.INT.Create_vector(3, 1, 2).Commit()], 0, 0, out))


def subjects():
    names = "COMM_WORLD COMM_NULL INT DATATYPE_NULL SUM OP_NULL GROUP_EMPTY GROUP_NULL INFO_ENV INFO_NULL REQUEST_NULL"
    names += " MESSAGE_NO_PROC WIN_NULL FILE_NULL ERRORS_RETURN IN_PLACE BOTTOM pickle"
    return {name: getattr(MPI, name) for name in names.split()} | {
        "copy": world.Dup(),
        "grid": grid,
        "graph": graph,
        "adjacency": world.Create_dist_graph_adjacent([], []),
        "intercomm": alone.Create_intercomm(0, world, 1 - world.rank),
        "vector": MPI.INT.Create_vector(2, 1, 2),
        "group": world.group,
        "op": MPI.Op.Create(max),
        "info": hints(),
        "request": alone.Send_init(b"", 0),
        "status": MPI.Status(),
        "buffer": MPI.buffer(b"abc"),
        "window": window(),
        "exception": MPI.Exception(MPI.ERR_TAG),
    }


def parameters(function):
    """The names that a caller may use, and the defaults that are constants of MPI."""
    constants = {"source": MPI.ANY_SOURCE, "tag": MPI.ANY_TAG, "recvtag": MPI.ANY_TAG, "order": MPI.ORDER_C}
    constants["lock_type"] = MPI.LOCK_EXCLUSIVE
    found = inspect.signature(function).parameters.values()
    return [
        (one.name, one.name in constants and one.default == constants[one.name])
        for one in found
        if one.kind is one.POSITIONAL_OR_KEYWORD and one.name not in ("self", "cls")
    ]


def outcome(expression, **names):
    try:
        return repr(eval(expression, globals() | names))
    except Exception:
        return "refused"


def outcomes():
    found = {}
    for lines, name, kinds in (
        (WITH_NUMBERS, "n", NUMBERS),
        (WITH_STRINGS, "s", STRINGS),
        (WITH_SEQUENCES, "q", SEQUENCES),
        (AS_THEY_ARE, "_", {"as it is": None}),
        (INTROSPECTION, "x", subjects()),
    ):
        for line in lines.strip().splitlines():
            for kind, value in kinds.items():
                found[f"{line} with {kind}"] = outcome(line, **{name: value})
    if world.rank == 0:
        classes = {name: value for name, value in vars(MPI).items() if isinstance(value, type) and name[0] != "_"}
        for name, x in classes.items():
            found[f"members of {name}"] = outcome("bool(inspect.getmembers(x) and pydoc.render_doc(x))", x=x)
        for x in (MPI.Intracomm, alone, MPI.Request, MPI.Status, MPI.Datatype, MPI.Group):
            name = getattr(x, "__name__", "COMM_SELF")
            found[f"autospec of {name}"] = outcome("mock.create_autospec(x) is not x", x=x, mock=mock)
        for owner, holder in (classes | {"MPI": MPI}).items():
            for name, x in inspect.getmembers(holder, inspect.isroutine):
                if name[0] != "_":
                    found[f"signature of {owner}.{name}"] = outcome("parameters(x)", x=x)
    return found


if __name__ == "__main__":
    results = outcomes()
    for win in windows:
        win.Free()
    if world.rank == 0:
        pathlib.Path(sys.argv[1]).write_text(json.dumps(results))
