# The numbers of external32.

cdef extern from * nogil:
    uint16_t swap16 "__builtin_bswap16"(uint16_t)
    uint32_t swap32 "__builtin_bswap32"(uint32_t)
    uint64_t swap64 "__builtin_bswap64"(uint64_t)

cdef enum Form:
    REVERSED, SIGNED, UNSIGNED, X87

cdef struct Field:  # numbers of one kind in a row
    Form form
    int64_t native, portable, count


cdef void reverse_each(uint8_t* target, uint8_t* source, int64_t width, int64_t count) noexcept nogil:
    cdef int64_t i, byte
    if width == 8:
        for i in range(count):
            (<uint64_t*>target)[i] = swap64((<uint64_t*>source)[i])
    elif width == 4:
        for i in range(count):
            (<uint32_t*>target)[i] = swap32((<uint32_t*>source)[i])
    elif width == 2:
        for i in range(count):
            (<uint16_t*>target)[i] = swap16((<uint16_t*>source)[i])
    elif width == 1:
        memcpy(target, source, count)
    else:
        for i in range(count):
            for byte in range(width):
                target[i * width + byte] = source[(i + 1) * width - 1 - byte]


cdef inline int64_t truncated(uint64_t number, int64_t width, bint is_signed) noexcept nogil:
    cdef int spare = 64 - 8 * width
    return <int64_t>(number << spare) >> spare if is_signed else <int64_t>(number << spare >> spare)


cdef int resize_integer(uint8_t* target, uint8_t* source, Field* field, bint outward) except -1:
    cdef int64_t number = 0
    cdef bint is_signed = field.form == SIGNED
    if outward:
        memcpy(&number, source, field.native)
        number = truncated(number, field.native, is_signed)
        if number != truncated(number, field.portable, is_signed):
            raise OverflowError(f"{number if is_signed else <object><uint64_t>number} does not fit "
                                f"the {field.portable} bytes that its type has in external32")
        reverse_each(target, <uint8_t*>&number, field.portable, 1)
    else:
        reverse_each(<uint8_t*>&number, source, field.portable, 1)
        number = truncated(number, field.portable, is_signed)
        memcpy(target, &number, field.native)
    return 0


cdef void convert_x87(uint64_t* target, uint64_t* source, bint outward) noexcept nogil:
    """Both have 16 bits of sign and exponent. x87 then has an explicit one and 63 bits, and IEEE 112 bits."""
    cdef uint64_t top, fraction
    if outward:
        fraction = source[0] << 1
        target[0], target[1] = swap64(source[1] << 48 | fraction >> 16), swap64(fraction << 48)
    else:
        top, fraction = swap64(source[0]) >> 48, swap64(source[0]) << 16 | swap64(source[1]) >> 48
        target[0], target[1] = <uint64_t>(top & 0x7fff != 0) << 63 | fraction >> 1, top


@cython.final
cdef class Converter:
    """Between packed items and their big-endian form."""

    cdef Field* fields
    cdef int64_t field_count

    def __cinit__(self, signature, dict narrower not None, bint x87):
        """`narrower` gives the portable sizes of the integers that have another, by name."""
        cdef list entries = list(signature)
        cdef Field field
        self.fields = <Field*>malloc((len(entries) + 1) * sizeof(Field))
        if self.fields == NULL:
            raise MemoryError
        for element, count in entries:
            kind, halves = element.typestr[0], 2 if element.typestr[0] == "c" else 1
            field.native, field.count = element.size // halves, count * halves
            field.portable = narrower.get(element.name, field.native)
            if field.portable != field.native:
                field.form = SIGNED if kind == "i" else UNSIGNED
            else:
                field.form = X87 if x87 and field.native == 16 else REVERSED
            self.fields[self.field_count] = field
            self.field_count += field.count > 0

    def __dealloc__(self):
        free(self.fields)

    def convert(self, source, target, bint outward):
        """Repeat the signature over the whole numbers that both have room for. Returns the bytes that were made."""
        cdef Memory given = memory_of(source, False), made = memory_of(target, True)
        cdef int64_t i, count, wanted, width, new_width, taken = 0, done = 0, index = 0
        cdef uint8_t* old
        cdef uint8_t* new
        cdef Field* field
        while self.field_count:
            field, old, new = self.fields + index, <uint8_t*>given.address + taken, <uint8_t*>made.address + done
            width, new_width = (field.native, field.portable) if outward else (field.portable, field.native)
            count = wanted = field.count if self.field_count > 1 else given.size + 1
            if count * width > given.size - taken or count * new_width > made.size - done:
                count = min((given.size - taken) // width, (made.size - done) // new_width)
            if field.form == REVERSED:
                reverse_each(new, old, width, count)
            elif field.form == X87:
                for i in range(count):
                    convert_x87(<uint64_t*>new + 2 * i, <uint64_t*>old + 2 * i, outward)
            else:
                for i in range(count):
                    resize_integer(new + i * new_width, old + i * width, field, outward)
            taken, done = taken + count * width, done + count * new_width
            if count < wanted:
                break
            index = index + 1 if index + 1 < self.field_count else 0
        return done
