"""What is compared, and the speed-up over the best peer that each row aims at."""

from typing import NamedTuple


class Row(NamedTuple):
    label: str
    case: str
    argument: object
    goal: float
    setting: str = "plain"  # how the job is launched: see contestants.py
    per: int = 1  # operations in one repetition
    group: str = ""


def size(count):
    return f"{count} B" if count < 1000 else f"{count // 1000} kB" if count < 10**6 else f"{count // 10**6} MB"


def sized(label, case, goals, setting="plain", per=1):
    return [Row(f"{label} {size(count)}", case, count, goal, setting, per) for count, goal in goals.items()]


def objects(label, case, goals, setting="plain", per=1):
    return [Row(f"{label} {name}", case, name, goal, setting, per) for name, goal in goals.items()]


SMALL = dict.fromkeys(("float", "int", "str", "tuple", "list", "dict"), 2)
ARRAYS = {"array 800 B": 10, "array 8 kB": 4, "array 400 kB": 4, "array 24 MB": 4, "dict of arrays 8 MB": 4}
LARGE = (100_000, 300_000, 1_000_000, 4_000_000)
PACKAGES = "Whole packages"
PREFIXES = {"five": "5 ranks", "crowded": "8 ranks", "tcp": "TCP", "nodes": "2 nodes", "delayed": "2 nodes, delayed"}


def under(setting, rows, goal=None):
    """The same cases in another setting."""
    return [
        row._replace(label=f"{PREFIXES[setting]}: {row.label}", setting=setting, goal=goal or row.goal) for row in rows
    ]


def with_two_and_five(*rows):
    return [*rows, *under("five", rows)]


def accesses(flavours, counts):
    return [
        Row(f"Win.{flavour}: {name} {size(count)}", "window_access", (flavour, name, count), 1)
        for flavour in flavours
        for name in ("Put", "Get", "Accumulate")
        for count in counts
    ]


INSTANCES = ("30 dataclasses", "20,000 dataclasses", "500 dataclasses with arrays", "500 dataclasses with slots")
TABLES = ("DataFrame of 100 rows", "DataFrame of 100,000 rows", "50 records", "30,000 records")
MATRICES = ("sparse matrix of 300 rows", "sparse matrix of 100,000 rows")
CONTAINERS = ("set of 20", "set of 5000", "1000 dicts", "strided array 4 kB", "strided array 1 MB")
BETWEEN_NODES = [
    *sized("Send/Recv", "ping_pong", {8: 1, 100_000: 1}, per=2),
    *objects("send/recv", "object_ping_pong", {"dict": 1, "array 400 kB": 1}, per=2),
    Row("Barrier", "barrier", None, 1),
    *sized("Allreduce", "allreduce", {8: 1, 40_000: 1, 2_000_000: 1}),
    *objects("allreduce", "object_allreduce", {"float": 1}),
    *sized("Bcast", "bcast", {2000: 1, 2_000_000: 1}),
    *sized("Reduce", "reduce", {200_000: 1}),
    *sized("Gather", "gather", {200_000: 1}),
    *sized("Scatter", "scatter", {200_000: 1}),
    *sized("Allgather", "allgather", {1000: 1, 200_000: 1}),
    *sized("Alltoall", "alltoall", {1000: 1, 1_000_000: 1}),
    Row("Alltoallw, 48³ along axis 1", "transpose", (48, 1), 1),
]

EVERYDAY = {
    "Everyday objects": with_two_and_five(
        *objects("sendrecv", "object_ring", dict.fromkeys((*INSTANCES, "2000 named tuples", *TABLES, *MATRICES), 2)),
        *objects("sendrecv", "object_ring", dict.fromkeys(CONTAINERS, 1.3)),
        *objects("bcast", "object_bcast", {"dict": 1, "2000 named tuples": 2, "array 400 kB": 1}),
        *objects("scatter and gather", "object_round", {"tuple": 1, "30 dataclasses": 2, "array 8 kB": 1}),
        *objects("allreduce", "object_allreduce", {"Counter": 1.3, "array 800 B": 1}),
    ),
    "Everyday collectives": with_two_and_five(
        *(
            Row(f"Alltoallw, {side}³ along axis {axis}", "transpose", (side, axis), 1.5)
            for side, axis in ((20, 1), (48, 2), (64, 1), (130, 1))
        ),
        Row("Scatter and Gather of columns", "column_scatter", 400, 1),
        *(
            Row(f"{name} 30 kB", "v_form", (name, 30_000), 1.3)
            for name in ("Gatherv", "Scatterv", "Allgatherv", "Alltoallv", "Reduce_scatter")
        ),
        *(
            Row(f"Allreduce in place, {op} of {dtype}, {size(count)}", "allreduce_in_place", (dtype, op, count), 1.2)
            for dtype, op, count in (("f4", "MAX", 100_000), ("i8", "SUM", 600_000), ("u1", "BOR", 2_000_000))
        ),
        *sized("Ibcast", "ibcast", {64: 1.5, 50_000: 1.5}),
        Row("Ibarrier", "ibarrier", None, 1.5),
        Row("Split_type", "split_by_node", None, 1.5),
    ),
    "Everyday exchanges": with_two_and_five(
        *sized("persistent halo", "persistent_halo", {400: 1.5, 16_000: 1.5}),
        *sized("Sendrecv_replace", "shift_in_place", {400: 1.5, 40_000: 1.5, 2_000_000: 1.5}),
        Row("mpi4py.futures, 1000 tasks", "futures", 1000, 2),
    ),
}

GROUPS = EVERYDAY | {
    PACKAGES: [
        Row("mpi4py-fft, 48³", "fft", 48, 1),
        Row("emcee with schwimmbad", "sampler", 50, 1.5),
        Row("scikit-learn, data-parallel", "training", 400, 1),
        Row("PyLops-MPI, conjugate gradients", "halo_solver", 64, 1),
        Row("UltraNest", "nested_sampling", 2000, 1),
    ],
    "Examples": [
        Row("heat, 32 rows, 100 steps", "heat_equation", 32, 1.5),
        Row("conjugate gradients, 400 points", "solver", 400, 1.5),
        Row("task farm, 500 tasks", "farm", 500, 1.5),
    ],
    "Small buffers": [
        *sized("Send/Recv", "ping_pong", {8: 2, 64: 2, 256: 2, 1000: 1.5, 4000: 1.1, 10_000: 1.1, 30_000: 1.1}, per=2),
        *sized("Sendrecv", "swap", {20_000: 1}),
        *sized("Issend", "synchronous", {8: 1}),
        *sized("Isend/Irecv rate", "message_rate", {8: 2, 256: 2}, per=64),
        Row("Send/Recv column of 1000 doubles", "column_ping_pong", 1000, 1, per=2),
        Row("4000 unmatched messages", "deep_queue", 4000, 1),
        Row("Send/Recv in 4 threads", "threads", 4, 1, per=8),
    ],
    "Large buffers": [
        *sized("Send/Recv", "ping_pong", dict.fromkeys(LARGE, 1.1) | {32_000_000: 1.3}, per=2),
        *sized("Send/Recv, Alloc_mem", "allocated_ping_pong", {100_000: 1.1, 1_000_000: 2, 32_000_000: 2}, per=2),
        *sized("Send/Recv, echoed", "echo", dict.fromkeys((60_000, 2_500_000), 1.1), per=2),
        *sized("Sendrecv", "swap", dict.fromkeys((200_000, 3_000_000), 1)),
        Row("Send/Recv face of a 200³ array", "face_ping_pong", 200, 1, per=2),
        *sized("Isend, then computing,", "isend_and_compute", {16_000_000: 1}),
        *sized("no process_vm_readv: Send/Recv", "ping_pong", dict.fromkeys((300_000, 32_000_000), 1), "refused", 2),
    ],
    "Simple objects": [
        *objects("send/recv", "object_ping_pong", SMALL | {"instance": 2, "long list": 1} | ARRAYS, per=2),
        *objects("allreduce", "object_allreduce", {"float": 4, "int": 4}),
        *objects("allgather", "object_allgather", {"int": 2, "dict": 2}),
    ],
    "Small collectives": [
        Row("Barrier", "barrier", None, 2),
        *sized("Allreduce", "allreduce", {8: 2, 256: 2, 8000: 1.3, 40_000: 1.3}),
        *sized("Alltoall", "alltoall", {8: 1, 30_000: 1.1}),
        *sized("Reduce", "reduce", {16_000: 1}),
        *sized("Scan", "scan", {16_000: 1}),
        *sized("Allgatherv", "allgatherv", {100: 1}),
        *sized("Iallreduce", "iallreduce", {8: 1}),
        *sized("Neighbor_alltoall", "neighbour_alltoall", {8: 1.5, 4000: 1.5, 40_000: 1.5}),
        *(
            Row(f"{name}_init {size(count)}", "persistent", (name, count), 1.5)
            for name in ("Allreduce", "Alltoall", "Neighbor_alltoall")
            for count in (8, 20_000)
        ),
    ],
    "Large collectives": [
        *sized("Allreduce", "allreduce", {400_000: 1.3, 4_000_000: 1.5, 32_000_000: 1.5}),
        *sized("Bcast", "bcast", {1_000_000: 1.3, 32_000_000: 1.3}),
        *sized("Alltoall", "alltoall", {1_000_000: 1.1, 16_000_000: 1.1}),
        *sized("Reduce", "reduce", {2_000_000: 1}),
        *sized("Reduce_scatter_block", "reduce_scatter", {200_000: 1}),
        *sized("Gather", "gather", {200_000: 1}),
        *sized("Scatter", "scatter", {200_000: 1}),
        *sized("Allgather", "allgather", {200_000: 1}),
        *sized("Iallreduce", "iallreduce", {400_000: 1}),
    ],
    "8 ranks on 2 CPUs": under(
        "crowded",
        [
            Row("Barrier", "barrier", None, 2),
            *sized("Allreduce", "allreduce", {8: 2, 8000: 2, 400_000: 2}),
            *sized("Reduce", "reduce", {16_000: 2}),
            *sized("Allgather", "allgather", {1000: 2}),
            *sized("Bcast", "bcast", {100_000: 2}),
            *sized("Alltoall", "alltoall", {1000: 2, 200_000: 2}),
            *objects("allgather", "object_allgather", {"int": 2}),
        ],
    ),
    "Windows": [
        *sized("Lock, Put and Unlock", "locked_put", {104: 1}),
        Row("Fetch_and_op and Flush", "fetch_and_op", "Allocate", 3),
        *accesses(("Allocate", "Create"), (8, 20_000, 4_000_000)),
    ],
    "Files": [
        *sized("Write_at_all, columns", "write_columns", dict.fromkeys((800, 80_000, 800_000), 1.5)),
        *sized("Read_at_all, columns", "read_columns", dict.fromkeys((800, 80_000, 800_000), 1)),
        *sized("Write_at_all, column blocks", "write_column_blocks", dict.fromkeys((80_000, 16_000_000), 1.5)),
        *sized("Read_at_all, column blocks", "read_column_blocks", dict.fromkeys((80_000, 16_000_000), 1)),
        *sized("Write_at", "write_contiguous", dict.fromkeys((100, 16_000_000), 1)),
        *sized("Read_at", "read_contiguous", dict.fromkeys((100, 16_000_000), 1)),
    ],
    "TCP on one host": under(
        "tcp",
        [
            *sized("Send/Recv", "ping_pong", dict.fromkeys((8, 10_000, 100_000, 1_000_000, 32_000_000), 1), per=2),
            *sized("Isend/Irecv rate", "message_rate", {8: 2}, per=64),
            *objects("send/recv", "object_ping_pong", {"array 800 B": 2, "array 24 MB": 2}, per=2),
            *sized("Isend, then computing,", "isend_and_compute", {16_000_000: 2}),
            *accesses(["Create"], (8, 1_000_000)),
        ],
    ),
    "Two nodes": under("nodes", BETWEEN_NODES),
    "Two nodes, with a delay": under("delayed", BETWEEN_NODES),
    "Starting, waiting and handles": [
        Row("start to exit, 2 ranks", "start", 2, 2, "start"),
        Row("start to exit, 32 ranks", "start", 32, 5, "start"),
        Row("Spawn 4 ranks", "spawning", 4, 3, "spawn"),
        Row("CPU while waiting 1 s", "waiting", None, 50),
        Row("Split", "split", None, 1),
        Row("Group.Incl", "subgroup", None, 1),
        Row("Create_indexed, 1000 blocks", "indexed_type", 1000, 1),
    ],
    "Against one pyrte job on one node": [
        *sized("between jobs: Send/Recv", "ping_pong", {8: 0.9, 1_000_000: 0.9}, "jobs", 2),
        *sized("with a second node: Send/Recv", "ping_pong", {8: 0.91, 30_000: 0.91}, "second node", 2),
        *sized("with a second node: Allreduce", "allreduce", {8: 0.91, 40_000: 0.91}, "second node"),
    ],
}
ROWS = [row._replace(group=group) for group, rows in GROUPS.items() for row in rows]
