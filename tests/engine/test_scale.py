"""What docs/scale.md promises: few connections, little memory, and the same results and errors as on one node."""

import contextlib
import math
import os
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import simulation
from collective_checks import (
    check_buffer_collectives,
    check_object_collectives,
    check_order_and_bits,
    mix_collectives,
    values,
)
from harness import on_ranks
from paths_taken import paths_taken
from simulation import AS_IF_LARGE, SLOW, TOO_LARGE, WITH_LARGE_FORM, Machine, in_blocks

import pyrte
from pyrte import MPI

LARGE = {name: int(value) for name, value in (setting.split("=") for setting in AS_IF_LARGE.split(","))}


def bounds(name, ranks, per_node, large):
    """The most rounds, connections and bytes of memory of any rank, as docs/scale.md gives them."""
    nodes = math.ceil(ranks / per_node)
    log2 = math.ceil(math.log2(nodes))
    log4, on_node = math.ceil(log2 / 2), math.ceil(math.log2(per_node))
    tree, depth, bundled = 3 * log4, log4 + 1, 2 * ranks * (16 + 8)
    one_way, unevenness = log4 + math.ceil(on_node / 3), math.ceil(per_node / (ranks % per_node or per_node))
    if large:
        return {
            "Allreduce": (2 * (log2 + 1 + on_node), log2 + 1, 2400),
            "Gather": (depth, ranks, bundled),
            "Scatter": (depth, ranks, bundled),
            "Allgather": (log2 + 1 + on_node, 2 * log2, 0),
            "Reduce_scatter_block": (log2 + 3 + on_node, log2 + 4, 4 * ranks),
        }[name]
    table = {
        ("Barrier",): (2 * one_way, tree, 0),
        ("allreduce",): (log4 + on_node + one_way, tree, 0),  # a node's objects combine in pairs
        ("Bcast", "bcast"): (one_way, tree, 0),
        ("Bcast of 1.3 MB",): (log2 + on_node, 3, 0),
        ("Reduce",): (one_way + 1, tree + 1, 2 * 8),
        ("reduce",): (log4 + on_node + 1, tree + 1, 2 * 8),
        ("Allreduce",): (2 * one_way, tree, 2400),
        ("Scan", "Exscan", "scan"): (log2 + 2 * on_node + 1, 2 * log2, 4 * 8),
        ("Gather", "Gatherv", "gather", "Scatter", "Scatterv", "scatter"): (depth, tree, bundled),
        ("Allgather", "Allgatherv"): (2 * one_way, tree, 0),
        ("allgather",): (2 * one_way, tree, bundled),
        ("Reduce_scatter_block",): (2 * one_way, tree, 2 * ranks),
        ("Alltoall", "alltoall"): (log4 + 2, 2 * tree, 4 * unevenness * ranks * (16 + 4)),
        ("Alltoallv with one neighbour",): (1, 2, 0),
    }
    return next(most for names, most in table.items() if name in names)


def check_growth(comm, sizes, names, large):
    for ranks, per_node in sizes:
        cases = simulation.cases(in_blocks(ranks, per_node))
        for name in names or [name for name in cases if ranks < 1000 or name not in SLOW + TOO_LARGE]:
            costs, most = cases[name](), bounds(name, ranks, per_node, large)
            assert costs.rounds and costs.connections, (name, ranks)
            assert all(cost <= bound for cost, bound in zip(costs, most, strict=False)), (name, ranks, costs, most)


SIZES = [(100, 10), (600, 32), (300, 1), (10_000, 128)]


def test_how_collectives_grow_up_to_ten_thousand_ranks(lab):
    lab.run(1, lab.script(check_growth, SIZES, None, False))


def test_how_large_collectives_grow_up_to_ten_thousand_ranks(lab):
    lab.run(1, lab.script(check_growth, SIZES, WITH_LARGE_FORM, True), **LARGE)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_ten_thousand_ranks_with_a_block_for_each_pair(lab):
    lab.run(1, lab.script(check_growth, [(10_000, 128)], SLOW, False), timeout=800)


@pytest.mark.parametrize("tuning", [{}, LARGE, LARGE | {"mesh_nodes": 2, "routed_up_to": 1}])
def test_any_layout_and_root_give_the_right_results(lab, tuning):
    def program(comm):
        draw = random.Random(1)
        for nodes in (*range(2, 20), 37):
            node_of = [node for node in range(nodes) for _ in range(draw.randint(1, draw.choice((1, 3, 6))))]
            if nodes % 2:
                draw.shuffle(node_of)
            for case in simulation.cases(Machine(node_of, draw.choice((None, 2, 5)))).values():
                case()

    lab.run(1, program, **tuning)


@on_ranks(1)
def test_no_rank_sends_a_long_broadcast_more_than_twice_over_the_network(comm):
    for length, copies in ((2 << 20, 2), (20 << 20, 1)):
        data = bytearray(length)
        assert in_blocks(40, 1).run(lambda comm: comm.Bcast(data, 7))[0].bytes_sent == copies * length  # noqa: B023
    assert in_blocks(40, 1).run(lambda comm: comm.bcast(bytes(2 << 20), 7))[0].bytes_sent < 2.1 * (2 << 20)


@on_ranks(1)
def test_two_large_groups_need_few_connections(comm):
    machine, rooted = in_blocks(1100, 25, split=600), [MPI.PROC_NULL] * 600
    rooted[9] = MPI.ROOT

    def root(comm):
        return rooted[comm.rank] if comm.size == 600 else 9

    def spaces(comm):
        return bytearray(1100 - comm.size)

    for call, most in (
        (lambda comm: comm.Gather(b"x", spaces(comm), root(comm)), 10),
        (lambda comm: comm.Scatter(spaces(comm), bytearray(1), root(comm)), 10),
        (lambda comm: comm.Allgather(b"x", spaces(comm)), 10),
        (lambda comm: comm.Allreduce(np.ones(1), np.ones(1)), 10),
        (lambda comm: comm.Alltoall(spaces(comm), spaces(comm)), 20),
    ):
        assert machine.run(call)[0].connections <= most


def count_sockets():
    links = []
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            links.append(os.readlink(f"/proc/self/fd/{fd}"))
    return sum(link.startswith("socket:") for link in links)


@pytest.mark.parametrize("layout", ["block", "cyclic"])
def test_48_ranks_on_4_nodes_need_at_most_12_sockets(lab, cluster, layout):
    def program(comm):
        after, before = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
        counts = [[int(rank == other) for rank in range(comm.size)] for other in (after, before)]
        comm.Alltoallv([np.array([comm.rank]), counts[0]], [received := np.zeros(1, int), counts[1]])
        assert received == before
        assert comm.Split(comm.rank % 2, -comm.rank).rank == (47 - comm.rank) // 2
        assert comm.gather(comm.rank) == (None if comm.rank else list(range(48)))
        comm.Gather(np.array([comm.rank]), everyone := np.zeros(48, int), 29)
        assert comm.rank != 29 or everyone.tolist() == list(range(48))
        assert comm.scatter(range(48)) == comm.rank
        comm.Dup().Create_group(comm.group)
        MPI.Win.Allocate(8, comm=comm)
        assert comm.allreduce(1) == 48
        comm.Barrier()
        comm.Allreduce(np.array([count_sockets()]), most := np.zeros(1, int), MPI.MAX)
        if comm.rank == 0:
            print(most[0], [pyrte.peer(rank).node_id for rank in range(48)].count(0))

    flags = f"-O -N4 -n48 -m {layout}"
    sockets, on_first_node = map(int, cluster.srun(lab, flags, program).succeed(100).stdout.split())
    assert on_first_node == 12 and sockets <= 12


def check_blocks_of_any_size(comm):
    """Small and large blocks in one call, with gaps, in all three forms. The second start must see new data."""
    ranks, me = range(getattr(comm, "remote_size", comm.size)), comm.rank
    spaced = MPI.LONG.Create_resized(0, 16).Commit()

    def count(*pair):
        return (0, 3, 6000, 0, 20_000)[sum(pair) % 5]

    def calls(name, outgoing, *arguments):
        yield getattr(comm, name)(*arguments)
        yield getattr(comm, "I" + name.lower())(*arguments).Wait()
        request = getattr(comm, name + "_init")(*arguments)
        for _ in range(2):
            outgoing += 1
            request.Start()
            yield request.Wait()

    def check(name, sent, expected, arguments):
        outgoing = np.repeat(np.concatenate([[], *sent]).astype(int), 2)
        incoming, expected = np.zeros(2 * sum(map(len, expected)), int), np.concatenate([[], *expected])
        for turn, _ in enumerate(calls(name, outgoing, *arguments(outgoing, incoming))):
            assert (incoming[::2] == expected + max(turn - 1, 0)).all() and not incoming[1::2].any(), (name, turn)
            incoming[:] = 0

    sizes, own = [count(rank) for rank in ranks], [values(me, count(me))]
    blocks, pairs = [values(rank, count(rank)) for rank in ranks], [count(me, rank) for rank in ranks]
    check("Allgatherv", own, blocks, lambda a, b: ([a, spaced], [b, sizes, spaced]))
    there, back = ([values(99 * a + b, count(a, b)) for a, b in order] for order in pairs_with(me, ranks))
    check("Alltoallv", there, back, lambda a, b: ([a, pairs, spaced], [b, pairs, spaced]))
    assert all(map(np.array_equal, comm.alltoall(there), back, strict=True)) and all(
        map(np.array_equal, comm.allgather(*own), blocks, strict=True)
    )
    there, back = ([values(99 * a + b, 2) for a, b in order] for order in pairs_with(me, ranks))
    check("Alltoall", there, back, lambda a, b: ([a, spaced], [b, spaced]))
    for root in roots_of(comm):
        at_root, takes_part = root == (MPI.ROOT if comm.is_inter else me), root >= 0
        check("Gatherv", own, blocks * at_root, lambda a, b: ([a, spaced], [b, sizes, spaced], root))  # noqa: B023
        check("Scatterv", blocks, own * takes_part, lambda a, b: ([a, sizes, spaced], [b, spaced], root))  # noqa: B023
        gathered, scattered = comm.gather(*own, root), comm.scatter(blocks, root)
        assert all(map(np.array_equal, gathered, blocks, strict=True)) if at_root else gathered is None
        assert np.array_equal(scattered, *own) if takes_part else scattered is None


def pairs_with(me, ranks):
    return [(me, rank) for rank in ranks], [(rank, me) for rank in ranks]


def roots_of(comm):
    if not comm.is_inter:
        return 0, comm.size - 2
    own = MPI.ROOT if comm.rank == 1 else MPI.PROC_NULL
    return (own, 1) if comm.size < comm.remote_size else (1, own)


@pytest.mark.parametrize(
    ("flags", "tuning"), [("-n10 -m block", ""), ("-n11 -m cyclic", "mesh_nodes=2,tree_up_to=100")]
)
def test_every_form_over_several_nodes(lab, cluster, flags, tuning):
    def program(comm, halves):
        with paths_taken() as taken:
            check_buffer_collectives(comm, (0, 1, 700, 20_001))
            check_object_collectives(comm)
            check_order_and_bits(comm)
            check_blocks_of_any_size(comm)
            for value in (b"x" * 1_100_000, {"a": np.arange(150_000), "b": np.ones((300, 200), order="F")}):
                np.testing.assert_equal(comm.bcast(value if comm.rank == 5 else None, 5), value)
                np.testing.assert_equal(
                    comm.allgather(value if comm.rank % 5 else 0), [0, *[value] * 4, 0, *[value] * 4, 0][: comm.size]
                )
            spaced, data = MPI.LONG.Create_resized(0, 16).Commit(), np.full((150_001, 2), comm.rank)
            comm.Ibcast([data, spaced], 6).Wait()
            comm.Allreduce(MPI.IN_PLACE, [data, spaced])
            assert (data == [6 * comm.size, comm.rank]).all()
        assert taken["bundle"] and taken["pipelined_slice"] and bool(comm.allreduce(taken["halving"])) == halves
        with ThreadPoolExecutor(2) as threads:
            list(threads.map(mix_collectives, [comm.Dup(), comm.Dup()], (1, 2), (40, 40)))
        few = comm.rank % 4 == 1
        check_blocks_of_any_size(comm.Split(few).Create_intercomm(0, comm, 1 - few))

    job = cluster.srun(lab, f"-O -N4 {flags}", lab.script(program, bool(tuning)), env={"PYRTE_TUNING": tuning})
    job.succeed(110)


@pytest.mark.parametrize(
    ("usual", "odd", "named"),
    [
        ("Gather(a[:8], b[:64])", "Gather(a[:9], None)", ["9 bytes from rank 7 does not fit in 8"]),
        ("Scatter(a[:64], b[:8])", "Scatter(None, b[:5])", ["8 bytes from rank 0 does not fit in 5"]),
        ("Allgather(a[:8], b[:64])", "Allgather(a[:9], b[:72])", ["Allgather(8 bytes", "7 called Allgather(9 bytes"]),
        ("Alltoall(a[:64], b[:64])", "Alltoall(a[:72], b[:72])", ["Alltoall(8 bytes", "7 called Alltoall(9 bytes"]),
        ("Alltoall(a[:64], b[:64])", "Alltoall(a, b)", ["7 called Alltoall(", "another size"]),
        ("Alltoallv([a, 0], [b, 0])", "Alltoallv([a, [5] + [0] * 7], [b, 0])", ["7 called Alltoall(5 bytes"]),
        ("Alltoallv([a, 0], [b, 0])", "Alltoallv([a, 0], [b, [5] + [0] * 7])", ["in Alltoall(), waiting for rank 0"]),
    ],
)
def test_sizes_that_differ_over_several_nodes_are_named(lab, cluster, usual, odd, named):
    code = f"""
        from mpi4py import MPI
        comm, a, b = MPI.COMM_WORLD, memoryview(bytearray(80_000)), memoryview(bytearray(80_000))
        comm.{odd} if comm.rank == 7 else comm.{usual}
        comm.Barrier()
    """
    result = cluster.srun(lab, "-O -N4 -n8 --ntasks-per-node=2 -m block", lab.script(code)).result()
    assert result.returncode and all(text in result.stderr for text in named), result.stderr
