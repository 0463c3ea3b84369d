"""What the cases send. Each rank's values differ, so that a wrong result shows."""

import collections
import dataclasses

import numpy as np


def numbers(comm, shape, dtype="f8"):
    """Small whole numbers, whose sums are exact in any order."""
    count = int(np.prod(shape))
    return np.resize(((np.arange(min(count, 1009)) * 7 + 3 * comm.rank) % 11).astype(dtype), count).reshape(shape)


class Particle:
    def __init__(self):
        self.position, self.mass = (1.0, 2.0, 3.0), 4.5


@dataclasses.dataclass
class Sample:
    index: int
    label: str
    weight: float
    values: object


@dataclasses.dataclass(slots=True)
class Edge:
    start: int
    end: int
    length: float


Hit = collections.namedtuple("Hit", "event energy detector")


def data_frame(rows):
    import pandas

    return pandas.DataFrame({"id": np.arange(rows), "x": np.arange(rows) / 3, "y": np.ones(rows, "f4")})


def sparse_matrix(rows):
    import scipy.sparse

    return scipy.sparse.diags_array([1.0, -2.0, 1.0], offsets=[-1, 0, 1], shape=(rows, rows), format="csr")


def records(count):
    array = np.zeros(count, [("id", "i8"), ("position", "f8", 3), ("mass", "f4")])
    array["id"] = np.arange(count)
    return array


OBJECTS = {
    "float": lambda: 2.5,
    "int": lambda: 123456,
    "str": lambda: "checkpoint-0042.h5",
    "tuple": lambda: (17, 0.25, "ok"),
    "list": lambda: [index * 0.5 for index in range(12)],
    "dict": lambda: {"step": 42, "time": 0.125, "name": "run-a", "done": False},
    "instance": Particle,
    "long list": lambda: [float(index) for index in range(20_000)],
    "array 800 B": lambda: np.arange(100.0),
    "array 8 kB": lambda: np.arange(1024.0).reshape(32, 32),
    "array 400 kB": lambda: np.arange(50_000.0),
    "array 24 MB": lambda: np.arange(3_000_000.0),
    "dict of arrays 8 MB": lambda: {"step": 3, "u": np.arange(500_000.0), "v": np.ones(500_000)},
    "30 dataclasses": lambda: [Sample(i, f"sample {i}", i / 7, (i, 2 * i)) for i in range(30)],
    "20,000 dataclasses": lambda: [Sample(i, f"sample {i}", i / 7, None) for i in range(20_000)],
    "500 dataclasses with arrays": lambda: [Sample(i, "walker", i / 7, np.full(6, i / 2)) for i in range(500)],
    "500 dataclasses with slots": lambda: [Edge(i, 3 * i, i / 7) for i in range(500)],
    "2000 named tuples": lambda: [Hit(i, i / 7, "barrel") for i in range(2000)],
    "DataFrame of 100 rows": lambda: data_frame(100),
    "DataFrame of 100,000 rows": lambda: data_frame(100_000),
    "sparse matrix of 300 rows": lambda: sparse_matrix(300),
    "sparse matrix of 100,000 rows": lambda: sparse_matrix(100_000),
    "50 records": lambda: records(50),
    "30,000 records": lambda: records(30_000),
    "set of 20": lambda: {f"key{i}" for i in range(20)},
    "set of 5000": lambda: set(range(0, 15_000, 3)),
    "1000 dicts": lambda: [{"id": i, "name": f"item {i}", "score": i / 7, "tags": [i, -i]} for i in range(1000)],
    "strided array 4 kB": lambda: np.arange(1500.0).reshape(500, 3)[:, 1],
    "strided array 1 MB": lambda: np.arange(500_000.0).reshape(500, 1000)[::2, 100:600],
    "Counter": lambda: collections.Counter({f"word{i}": i + 1 for i in range(300)}),
}
