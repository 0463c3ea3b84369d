"""Seeded random programs for MPI.File, and a model that says what they must read and leave in the file."""

import ctypes
import random
import sys
from pathlib import Path

import numpy as np
from mpi4py import MPI

FORMS = ("blocking", "non-blocking", "split")
UNTOUCHED = 0xEE


def usable(datatype):
    """MPICH 4.0 aborts in file access on a type with large counts, and mpi4py makes no other. So remake it in C."""
    if MPI.get_vendor()[0] != "MPICH" or MPI.get_vendor()[1] >= (4, 1) or datatype.is_predefined:
        return datatype
    base, combiner, recipe = datatype.decode()
    arguments, counted, made = [], False, ctypes.c_int()
    for key, value in recipe.items():
        in_bytes = combiner == "RESIZED" or (combiner, key) in (("HVECTOR", "stride"), ("STRUCT", "displacements"))
        kind = ctypes.c_long if in_bytes else ctypes.c_int
        if isinstance(value, list):
            values = [usable(inner).handle for inner in value] if key == "datatypes" else value
            arguments += [*([] if counted else [len(values)]), (kind * len(values))(*values)]
            counted = True
        else:
            arguments.append(kind(value))
    if combiner != "STRUCT":
        arguments.insert(0 if combiner == "RESIZED" else len(arguments), ctypes.c_int(usable(base).handle))
    name = combiner.lower() if combiner in ("CONTIGUOUS", "VECTOR", "INDEXED") else f"create_{combiner.lower()}"
    assert getattr(ctypes.CDLL("libmpi.so.12"), f"MPI_Type_{name}")(*arguments, ctypes.byref(made)) == 0
    return MPI.Datatype.f2py(made.value)


def random_type(rng, depth, base, offsets, extent):
    """A type of `base` whose displacements increase. With it, the offsets of its bytes and an extent for it."""
    if not depth:
        return base, offsets, extent
    base, offsets, extent = random_type(rng, depth - 1, base, offsets, extent)
    base = base if depth == 1 else base.Create_resized(0, extent)
    count, length = rng.randint(1, 5), rng.randint(1, 3)
    kind = rng.choice(["contiguous", "vector", "hvector", "indexed", "struct", "subarray"])
    if kind == "contiguous":
        made, starts = base.Create_contiguous(count), [index * extent for index in range(count)]
    elif kind in ("vector", "hvector"):
        step = length + rng.randint(0, 4)
        stride = step * extent + (rng.randint(0, 9) if kind == "hvector" else 0)
        made = (
            base.Create_vector(count, length, step) if kind == "vector" else base.Create_hvector(count, length, stride)
        )
        starts = [block * stride + item * extent for block in range(count) for item in range(length)]
    elif kind == "subarray":
        row, column, columns = rng.randint(0, 2), rng.randint(0, 2), length + 2 + rng.randint(0, 2)
        made = base.Create_subarray([count + 2, columns], [count, length], [row, column])
        starts = [((row + i) * columns + column + j) * extent for i in range(count) for j in range(length)]
    else:
        lengths, places = [rng.randint(index == 0, 3) for index in range(count)], [rng.randint(0, 2)]
        for before in lengths[:-1]:
            places.append(places[-1] + before + rng.randint(0, 3))
        if kind == "indexed":
            made = base.Create_indexed(lengths, places)
        else:
            made = MPI.Datatype.Create_struct(lengths, [place * extent for place in places], [base] * count)
        starts = [
            (place + item) * extent for place, items in zip(places, lengths, strict=True) for item in range(items)
        ]
    offsets = [start + offset for start in starts for offset in offsets]
    extent = offsets[-1] + 1 + rng.choice([0, 0, rng.randint(1, 40)])
    return made, offsets, extent


class View:
    def __init__(self, disp, etype, filetype, offsets, extent):
        self.arguments, self.unit = (disp, etype, usable(filetype).Commit()), etype.size
        self.disp, self.offsets, self.extent = disp, np.array(offsets), extent

    def bytes_at(self, offset, count):
        tile, within = np.divmod(np.arange(offset * self.unit, (offset + count) * self.unit), len(self.offsets))
        return self.disp + tile * self.extent + self.offsets[within]


def random_views(rng, size, deepest):
    """One for each rank. No two have a byte in common among their first 400 etypes."""
    etype = rng.choice([MPI.BYTE, MPI.SHORT, MPI.INT, MPI.DOUBLE])
    types = [random_type(rng, rng.randint(0, deepest), etype, list(range(etype.size)), etype.size) for _ in range(size)]
    disp, interleaved, views = rng.choice([0, rng.randint(1, 300)]), rng.random() < 0.75, []
    whole = sum(extent for _, _, extent in types) + rng.choice([0, 0, 7, 3000])
    for rank in rng.sample(range(size), size):
        filetype, offsets, extent = types[rank]
        if interleaved:
            views.append((rank, View(disp, etype, filetype.Create_resized(0, whole), offsets, whole)))
            disp += extent
        else:
            views.append((rank, View(disp, etype, filetype.Create_resized(0, extent), offsets, extent)))
            disp = int(views[-1][1].bytes_at(400, 1)[0])
    return [view for _, view in sorted(views)]


def call(file, verb, place, together, form, offset, spec):
    """Returns the count of bytes in the status."""
    name = (
        verb
        + {"offset": "_at", "pointer": "", "ordered": "_ordered"}[place]
        + "_all" * (together and place != "ordered")
    )
    arguments, status = (offset, spec) if place == "offset" else (spec,), MPI.Status()
    if place == "pointer":
        file.Seek(offset)
    if form == "non-blocking":
        getattr(file, f"I{name.lower()}")(*arguments).Wait(status)
    elif form == "split" and together:
        getattr(file, f"{name}_begin")(*arguments)
        getattr(file, f"{name}_end")(spec, status)
    else:
        getattr(file, name)(*arguments, status)
    return status.Get_count(MPI.BYTE)


def make_visible(comm, file):
    file.Sync()
    comm.Barrier()
    file.Sync()


def run(comm, seed, path, steps=12, portable=False):
    """Every rank draws every rank's moves, so each has the whole model. A `portable` program only writes."""
    rng, values, model = random.Random(seed), np.random.default_rng(seed), np.zeros(0, "u1")
    hints = {"cb_buffer_size": rng.choice([61, 256, 1000, 4096, 1 << 20]), "cb_nodes": rng.randint(1, comm.size)}
    hints |= {
        "striping_unit": rng.choice([1, 64, 4096]),
        "romio_cb_read": rng.choice(["enable", "enable", "automatic"]),
    }
    if portable:  # ROMIO would fill the gaps beyond the end of the file with whatever its buffers held
        hints = {"romio_ds_write": "disable", "romio_cb_write": "disable"}
    info = MPI.Info.Create({key: str(value) for key, value in hints.items()})
    file = MPI.File.Open(comm, path, MPI.MODE_RDWR | MPI.MODE_CREATE | MPI.MODE_EXCL, info)
    for step in range(steps):
        if step % 3 == 0:
            views = random_views(rng, comm.size, 1 if portable else 3)  # MPICH 4.0 misplaces some nested types
            view, etype = views[comm.rank], views[0].arguments[1]
            file.Set_view(*view.arguments)
        writing, together = portable or step == 0 or rng.random() < 0.5, rng.random() < 0.75
        place, form, spacing = rng.choice(["offset", "pointer"]), rng.choice(FORMS), rng.choice([1, 1, 2])
        moves = [(rng.randint(0, 200), rng.choice([0, 1, *[rng.randint(2, 200)] * 4])) for _ in views]
        offset, count = moves[comm.rank]
        memory = np.full((count, spacing * view.unit), UNTOUCHED, "u1")
        spec = [memory, count, usable(etype.Create_resized(0, spacing * view.unit)).Commit()]
        context = f"seed {seed}, step {step}, rank {comm.rank}"
        if writing:
            for rank, (other, move) in enumerate(zip(views, moves, strict=True)):
                places = other.bytes_at(*move)
                data = values.integers(1, 256, len(places), "u1")
                model = np.pad(model, (0, max(places.max(initial=-1) + 1 - len(model), 0)))
                model[places] = data
                if rank == comm.rank:
                    memory[:, : view.unit] = data.reshape(count, view.unit)
            moved = call(file, "Write", place, together, form, offset, spec)
            assert portable or moved == count * view.unit, context
        else:
            places = view.bytes_at(offset, count)
            there, expected = model[places[places < len(model)]], memory.copy()
            expected[:, : view.unit].flat[: len(there)] = there
            assert call(file, "Read", place, together, form, offset, spec) == len(there), context
            assert np.array_equal(memory, expected), context
        comm.Barrier() if portable else make_visible(comm, file)
        if not portable:
            assert file.Get_byte_offset(offset) == view.bytes_at(offset, 1)[0], context
            if place == "pointer" and (writing or len(there) == len(places)):
                assert file.Get_position() == offset + count, context
            file.Seek(0, MPI.SEEK_END)
            end = file.Get_position()
            assert view.bytes_at(end, 1)[0] >= len(model) == file.size, context
            assert end == 0 or view.bytes_at(end - 1, 1)[0] < len(model), context
            assert comm.rank or Path(path).read_bytes() == model.tobytes(), context
        comm.Barrier()
    file.Close()


def write_samples(comm, folder):
    """Files that every MPI must write alike."""

    def create(name):
        return MPI.File.Open(comm, f"{folder}/{name}", MPI.MODE_RDWR | MPI.MODE_CREATE)

    for seed in range(8):
        run(comm, seed, f"{folder}/random{seed}", steps=6, portable=True)
    file = create("darray")
    cyclic = [MPI.DISTRIBUTE_CYCLIC, MPI.DISTRIBUTE_BLOCK], [2, MPI.DISTRIBUTE_DFLT_DARG]
    part = MPI.FLOAT.Create_darray(comm.size, comm.rank, [23, 11], *cyclic, [comm.size, 1], MPI.ORDER_FORTRAN).Commit()
    file.Set_view(16, MPI.FLOAT, usable(part).Commit())
    file.Write_all(np.arange(part.size // 4, dtype="f") + 1000 * comm.rank)
    file.Close()
    file = create("ordered")
    for _ in range(2):
        file.Write_ordered(bytes([65 + comm.rank]) * (3 + comm.rank))
    file.Close()
    for code in "hifd":
        file, etype = create(f"external32-{code}"), MPI.Datatype.fromcode(code)
        file.Set_view(0, etype, etype, "external32")
        file.Write_at(10 * comm.rank, np.arange(10, dtype=code) - comm.rank)
        file.Close()


if __name__ == "__main__":
    write_samples(MPI.COMM_WORLD, sys.argv[1])
