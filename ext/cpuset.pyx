"""Sets of CPUs as bitmaps, and the table that answers locality questions about them."""

cimport cython
from libc.stdint cimport int32_t, uint64_t
from libc.stdlib cimport calloc, free


cdef extern from *:
    int lowest_bit "__builtin_ctzll"(uint64_t)
    int count_bits "__builtin_popcountll"(uint64_t)

cpdef enum:
    CPU_LIMIT = 65536


@cython.final
cdef class CpuSet:
    """An immutable set of OS CPU numbers, from a list like "0-3,8" or from integers."""

    cdef uint64_t* words
    cdef Py_ssize_t size  # the last word is not zero
    cdef readonly object mask

    def __cinit__(self, cpus=None):
        if cpus is not None:
            self.assign(cpus.mask if isinstance(cpus, CpuSet) else parse(cpus) if isinstance(cpus, str) else
                        mask_of(cpus))
        else:
            self.mask = 0

    def __dealloc__(self):
        free(self.words)

    cdef int assign(self, mask) except -1:
        cdef Py_ssize_t i
        self.mask = mask
        self.size = (mask.bit_length() + 63) // 64
        self.words = <uint64_t*>calloc(self.size + 1, 8)
        if self.words == NULL:
            raise MemoryError
        for i in range(self.size):
            self.words[i] = mask & 0xffffffffffffffff
            mask >>= 64
        return 0

    @staticmethod
    def from_mask(mask):
        if mask < 0 or mask.bit_length() > CPU_LIMIT:
            raise ValueError(f"a CPU mask has bits 0 to {CPU_LIMIT - 1}")
        cdef CpuSet result = CpuSet.__new__(CpuSet)
        result.assign(mask)
        return result

    def __and__(self, other):
        return CpuSet.from_mask(self.mask & other.mask) if isinstance(other, CpuSet) else NotImplemented

    def __or__(self, other):
        return CpuSet.from_mask(self.mask | other.mask) if isinstance(other, CpuSet) else NotImplemented

    def __sub__(self, other):
        return CpuSet.from_mask(self.mask & ~other.mask) if isinstance(other, CpuSet) else NotImplemented

    def __eq__(self, other):
        return self.mask == other.mask if isinstance(other, CpuSet) else NotImplemented

    def __le__(self, other):
        return self.within(other) if isinstance(other, CpuSet) else NotImplemented

    def __lt__(self, other):
        return self.within(other) and self != other if isinstance(other, CpuSet) else NotImplemented

    def __ge__(self, other):
        return (<CpuSet>other).within(self) if isinstance(other, CpuSet) else NotImplemented

    def __gt__(self, other):
        return other < self if isinstance(other, CpuSet) else NotImplemented

    def __hash__(self):
        return hash(self.mask)

    def __contains__(self, cpu):
        return isinstance(cpu, int) and 0 <= cpu < 64 * self.size and bool(self.mask >> cpu & 1)

    def __len__(self):
        cdef Py_ssize_t i, count = 0
        for i in range(self.size):
            count += count_bits(self.words[i])
        return count

    def __iter__(self):
        cdef list cpus = []
        cdef int cpu = self.next(0)
        while cpu >= 0:
            cpus.append(cpu)
            cpu = self.next(cpu + 1)
        return iter(cpus)

    def __str__(self):
        return format_ranges(self)

    def __repr__(self):
        return f"CpuSet({str(self)!r})"

    def __reduce__(self):
        return CpuSet, (str(self),)

    cdef inline int next(self, int start) noexcept:
        cdef Py_ssize_t i = start // 64
        cdef uint64_t word = self.words[i] >> start % 64 << start % 64 if i < self.size else 0
        while not word:
            i += 1
            if i >= self.size:
                return -1
            word = self.words[i]
        return i * 64 + lowest_bit(word)

    cdef inline bint within(self, CpuSet other) noexcept:
        cdef Py_ssize_t i
        if self.size > other.size:
            return False
        for i in range(self.size):
            if self.words[i] & ~other.words[i]:
                return False
        return True

    cdef inline bint meets(self, CpuSet other) noexcept:
        cdef Py_ssize_t i
        for i in range(min(self.size, other.size)):
            if self.words[i] & other.words[i]:
                return True
        return False


cdef object checked(cpu):
    if not 0 <= cpu < CPU_LIMIT:
        raise ValueError(f"expected a CPU number from 0 to {CPU_LIMIT - 1}, found {cpu}")
    return cpu


cdef object mask_of(cpus):
    mask, one = 0, <object>1
    for cpu in cpus:
        mask |= one << checked(cpu.__index__() if hasattr(cpu, "__index__") else range(cpu))
    return mask


cdef object parse(str text):
    mask, one = 0, <object>1
    for item in text.split(",") if text.strip() else ():
        bounds = [bound.strip() for bound in item.split("-")]
        if len(bounds) > 2 or not all([bound.isdecimal() and len(bound) < 20 for bound in bounds]) or (
            int(bounds[0]) > int(bounds[len(bounds) - 1])
        ):
            raise ValueError(f'expected CPU numbers and ranges such as "0-3,8", found "{item.strip()}"')
        mask |= (one << checked(int(bounds[len(bounds) - 1])) + 1) - (one << int(bounds[0]))
    return mask


def format_ranges(numbers):
    """Ascending numbers, as in "0-3,8"."""
    cdef list runs = []
    for number in numbers:
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ",".join([str(first) if first == last else f"{first}-{last}" for first, last in runs])


cdef class LevelTable:
    """A machine's objects, level by level. Within a level they do not overlap."""

    cdef list levels  # of lists of CpuSet
    cdef list bits
    cdef int32_t* owners  # [cpu][level]: the object's index + 1, or 0
    cdef int cpu_count
    cdef int everywhere
    cdef object flag_type
    cdef dict flags

    def __init__(self, levels, bits, int everywhere, flag_type):
        """`bits` has each level's flag; `everywhere` has those that hold for any two sets."""
        cdef int level, index, cpu
        self.levels, self.bits, self.everywhere = [list(objects) for objects in levels], list(bits), everywhere
        self.flag_type, self.flags = flag_type, {}
        self.cpu_count = max([cpus.mask.bit_length() for objects in self.levels for cpus in objects], default=0)
        self.owners = <int32_t*>calloc(self.cpu_count * len(self.levels) + 1, 4)
        if self.owners == NULL:
            raise MemoryError
        for level in range(len(self.levels)):
            for index, cpus in enumerate(self.levels[level]):
                for cpu in cpus:
                    self.owners[cpu * len(self.levels) + level] = index + 1

    def __dealloc__(self):
        free(self.owners)

    cdef inline CpuSet owner(self, int level, int cpu):
        cdef int index = self.owners[cpu * len(self.levels) + level] if 0 <= cpu < self.cpu_count else 0
        return <CpuSet>(<list>self.levels[level])[index - 1] if index else None

    cdef inline object flag(self, int bits):
        flag = self.flags.get(bits)
        if flag is None:
            self.flags[bits] = flag = self.flag_type(bits)
        return flag

    def locality(self, CpuSet a not None, CpuSet b not None):
        """The levels at which one object contains all of both sets."""
        cdef int level, bits = self.everywhere, first = a.next(0) if b.size else -1
        cdef CpuSet around
        for level in range(len(self.levels)):
            around = self.owner(level, first)
            if around is not None and b.within(around) and a.within(around):
                bits |= <int>self.bits[level]
        return self.flag(bits)

    def overlap(self, CpuSet a not None, CpuSet b not None):
        """The levels at which some object meets both sets."""
        cdef int level, cpu, bits = self.everywhere
        cdef CpuSet around, previous
        for level in range(len(self.levels)):
            cpu, previous = a.next(0), None
            while cpu >= 0:
                around = self.owner(level, cpu)
                if around is not None and around is not previous and around.meets(b):
                    bits |= <int>self.bits[level]
                    break
                cpu, previous = a.next(cpu + 1), around
        return self.flag(bits)

    def touched(self, int level, CpuSet cpus not None):
        """The indexes of a level's objects that meet the set, and whether they cover it."""
        cdef int cpu
        cdef set indexes = {self.owners[cpu * len(self.levels) + level] if cpu < self.cpu_count else 0 for cpu in cpus}
        return sorted([index - 1 for index in indexes if index]), 0 not in indexes
