"""What is compared, and the speed-up over the best peer that each row aims at."""

from typing import NamedTuple


class Row(NamedTuple):
    label: str
    case: str
    argument: object
    goal: float
    setting: str = "plain"  # how the job is launched: see contestants.py
    per: int = 1  # operations in one repetition


def size(count):
    return f"{count} B" if count < 1000 else f"{count // 1000} kB" if count < 10**6 else f"{count // 10**6} MB"


def sized(label, case, goals, setting="plain", per=1):
    return [Row(f"{label} {size(count)}", case, count, goal, setting, per) for count, goal in goals.items()]


def objects(label, case, goals, setting="plain", per=1):
    return [Row(f"{label} {name}", case, name, goal, setting, per) for name, goal in goals.items()]


SMALL = dict.fromkeys(("float", "int", "str", "tuple", "list", "dict"), 2)
ARRAYS = {"array 800 B": 10, "array 8 kB": 4, "array 400 kB": 4, "array 24 MB": 4, "dict of arrays 8 MB": 4}
MEDIUM = (10_000, 30_000, 100_000, 300_000, 1_000_000)

ROWS = [
    *sized("Send/Recv", "ping_pong", {8: 2, 64: 2, 256: 2, 1000: 1.5, 4000: 1.1}, per=2),
    *sized("Send/Recv", "ping_pong", dict.fromkeys(MEDIUM, 1.1) | {4_000_000: 1.1, 32_000_000: 1.3}, per=2),
    *sized("Send/Recv, Alloc_mem", "allocated_ping_pong", {100_000: 1.1, 1_000_000: 2, 32_000_000: 2}, per=2),
    *sized("Send/Recv, echoed", "echo", dict.fromkeys((60_000, 2_500_000), 1.1), per=2),
    *sized("Sendrecv", "swap", dict.fromkeys((20_000, 200_000, 3_000_000), 1)),
    *sized("Issend", "synchronous", {8: 1}),
    *sized("Isend/Irecv rate", "message_rate", {8: 2, 256: 2}, per=64),
    *objects("send/recv", "object_ping_pong", SMALL | {"instance": 1, "long list": 1} | ARRAYS, per=2),
    Row("Barrier", "barrier", None, 2),
    *sized(
        "Allreduce", "allreduce", {8: 2, 256: 2, 8000: 1.3, 40_000: 1.3, 400_000: 1.3, 4_000_000: 1.5, 32_000_000: 1.5}
    ),
    *objects("allreduce", "object_allreduce", {"float": 4, "int": 4}),
    *objects("allgather", "object_allgather", {"int": 2, "dict": 2}),
    *sized("Bcast", "bcast", {1_000_000: 1.3, 32_000_000: 1.3}),
    *sized("Alltoall", "alltoall", {8: 1, 30_000: 1.1, 1_000_000: 1.1, 16_000_000: 1.1}),
    Row("heat, 32 rows, 100 steps", "heat_equation", 32, 1.5),
    Row("conjugate gradients, 400 points", "solver", 400, 1.5),
    Row("task farm, 500 tasks", "farm", 500, 1.5),
    Row("Send/Recv column of 1000 doubles", "column_ping_pong", 1000, 1, per=2),
    Row("Send/Recv face of a 200³ array", "face_ping_pong", 200, 1, per=2),
    Row("Create_indexed, 1000 blocks", "indexed_type", 1000, 1),
    *sized("Reduce", "reduce", {16_000: 1, 2_000_000: 1}),
    *sized("Scan", "scan", {16_000: 1}),
    *sized("Reduce_scatter_block", "reduce_scatter", {200_000: 1}),
    *sized("Gather", "gather", {200_000: 1}),
    *sized("Scatter", "scatter", {200_000: 1}),
    *sized("Allgather", "allgather", {200_000: 1}),
    *sized("Allgatherv", "allgatherv", {100: 1}),
    *sized("Iallreduce", "iallreduce", {8: 1, 400_000: 1}),
    Row("Split", "split", None, 1),
    Row("Group.Incl", "subgroup", None, 1),
    *sized("Lock, Put and Unlock", "locked_put", {100: 1}),
    Row("Fetch_and_op and Flush", "fetch_and_op", "Allocate", 3),
    *(
        Row(f"Win.{flavour}: {name} {size(count)}", "window_access", (flavour, name, count), 1)
        for flavour in ("Allocate", "Create")
        for name in ("Put", "Get", "Accumulate")
        for count in (8, 20_000, 4_000_000)
    ),
    *sized("Neighbor_alltoall", "neighbour_alltoall", {8: 1.5, 4000: 1.5, 40_000: 1.5}),
    *(
        Row(f"{name}_init {size(count)}", "persistent", (name, count), 1.5)
        for name in ("Allreduce", "Alltoall", "Neighbor_alltoall")
        for count in (8, 20_000)
    ),
    *sized("File: Write_at_all, columns", "write_columns", dict.fromkeys((800, 80_000, 800_000), 1.5)),
    *sized("File: Read_at_all, columns", "read_columns", dict.fromkeys((800, 80_000, 800_000), 1)),
    *sized("File: Write_at_all, column blocks", "write_column_blocks", dict.fromkeys((80_000, 16_000_000), 1.5)),
    *sized("File: Read_at_all, column blocks", "read_column_blocks", dict.fromkeys((80_000, 16_000_000), 1)),
    *sized("File: Write_at", "write_contiguous", dict.fromkeys((100, 16_000_000), 1)),
    *sized("File: Read_at", "read_contiguous", dict.fromkeys((100, 16_000_000), 1)),
    Row("4000 unmatched messages", "deep_queue", 4000, 1),
    Row("Send/Recv in 4 threads", "threads", 4, 1, per=8),
    Row("CPU while waiting 1 s", "waiting", None, 50),
    Row("8 ranks: Barrier", "barrier", None, 2, "crowded"),
    *sized("8 ranks: Allreduce", "allreduce", {8: 2, 8000: 2, 400_000: 2}, "crowded"),
    *sized("8 ranks: Reduce", "reduce", {16_000: 2}, "crowded"),
    *sized("8 ranks: Allgather", "allgather", {1000: 2}, "crowded"),
    *sized("8 ranks: Bcast", "bcast", {100_000: 2}, "crowded"),
    *sized("8 ranks: Alltoall", "alltoall", {1000: 2, 200_000: 2}, "crowded"),
    *objects("8 ranks: allgather", "object_allgather", {"int": 2}, "crowded"),
    *sized("TCP: Send/Recv", "ping_pong", dict.fromkeys((8, 10_000, 100_000, 1_000_000, 32_000_000), 1), "tcp", 2),
    *sized("TCP: Isend/Irecv rate", "message_rate", {8: 2}, "tcp", 64),
    *objects("TCP: send/recv", "object_ping_pong", {"array 800 B": 2, "array 24 MB": 2}, "tcp", 2),
    *(
        Row(f"TCP: {name} {size(count)}", "window_access", ("Create", name, count), 1, "tcp")
        for name in ("Put", "Get", "Accumulate")
        for count in (8, 1_000_000)
    ),
    *sized(
        "no process_vm_readv: Send/Recv", "ping_pong", dict.fromkeys((300_000, 4_000_000, 32_000_000), 1), "refused", 2
    ),
    Row("Spawn 4 ranks", "spawning", 4, 3, "spawn"),
    Row("start to exit, 2 ranks", "start", 2, 2, "start"),
    Row("start to exit, 32 ranks", "start", 32, 5, "start"),
    # Against pyrte inside one job, not against a peer.
    *sized("between jobs: Send/Recv", "ping_pong", {8: 0.9, 1_000_000: 0.9}, "jobs", 2),
]
