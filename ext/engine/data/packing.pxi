# A buffer's items in a row, for MPI.Pack and for files.

@cython.final
cdef class Scattered:
    """Items with gaps between them, which are too many to pack at once."""

    cdef Buffer data

    def __len__(self):
        return self.data.size

    def transfer(self, size_t start, packed, bint unpack):
        """Copy to or from `packed`, which stands for the packed bytes from `start` on."""
        cdef Data row = raw_memory(packed, not unpack)
        if start > self.data.size or row.size > self.data.size - start:
            raise IndexError(f"there are no {row.size} bytes from byte {start}")
        self.data.layout.transfer(self.data.items, row.address, start, row.size, unpack)


def packed_items(spec, bint writable, bint whole=False):
    """The bytes of a buffer specification in a row, and its layout. Where its items have no gaps, nothing is copied.

    Unless they are wanted `whole`, many items with gaps are given as Scattered.
    """
    cdef Buffer data = locate_items(spec, writable, 1)
    cdef Scattered scattered
    if data.size > tuning.packed_up_to and data.address != data.items and not whole:
        scattered = Scattered.__new__(Scattered)
        scattered.data = data
        return scattered, data.layout
    if not writable:
        data.pack()
    return data, data.layout


def unpack_items(data, size_t size):
    """The first `size` bytes of what `packed_items` gave have been written: move them into the items."""
    if type(data) is not Scattered:
        (<Buffer?>data).filled(min(size, (<Buffer?>data).size))


def pack(items, datatype, packed, int64_t position, bint unpack):
    """Copy all of `items` to or from `packed[position:]`, and return the position after them."""
    cdef Buffer data = parse_buffer((items, datatype), unpack)
    cdef Data stream = raw_memory(packed, not unpack)
    if position < 0 or position + data.size > stream.size:
        raise MPIError(errors.ERR_TRUNCATE, f"{data.size} bytes from position {position} do not fit in {stream.size}")
    if unpack:
        copy_bytes(data.address, stream.address + position, data.size)
        data.filled(data.size)
    else:
        copy_bytes(stream.address + position, data.address, data.size)
    return position + data.size
