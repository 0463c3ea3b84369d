# The built-in reduction operations, as loops over packed numbers.

cdef enum:
    OP_USER, OP_MAX, OP_MIN, OP_SUM, OP_PROD, OP_LAND, OP_LOR, OP_LXOR, OP_BAND, OP_BOR, OP_BXOR
    OP_MAXLOC, OP_MINLOC, OP_REPLACE, OP_NO_OP

cdef enum:
    MIXED
    I1, I2, I4, I8, U1, U2, U4, U8, BOOLEAN
    F2, BF2, F4, F8, F16
    C8, C16, C32
    I2_INT, I4_INT, I8_INT, F4_INT, F8_INT, F16_INT

ELEMENTS = {
    "i1": I1, "i2": I2, "i4": I4, "i8": I8, "u1": U1, "u2": U2, "u4": U4, "u8": U8, "b1": BOOLEAN,
    "f2": F2, "bf2": BF2, "f4": F4, "f8": F8, "f16": F16, "c8": C8, "c16": C16, "c32": C32,
    "i2+i4": I2_INT, "i4+i4": I4_INT, "i8+i4": I8_INT, "f4+i4": F4_INT, "f8+i4": F8_INT, "f16+i4": F16_INT,
}
OP_NAMES = ("a user's operation", "MAX", "MIN", "SUM", "PROD", "LAND", "LOR", "LXOR", "BAND", "BOR", "BXOR",
            "MAXLOC", "MINLOC", "REPLACE", "NO_OP")

ctypedef long double extended

ctypedef fused number:
    int8_t
    int16_t
    int32_t
    int64_t
    uint8_t
    uint16_t
    uint32_t
    uint64_t
    float
    double
    extended

ctypedef fused real:
    float
    double
    extended


cdef inline void combine_numbers(int op, number* out, const char* left, const char* right, size_t size) noexcept nogil:
    cdef const number* a = <const number*>left
    cdef const number* b = <const number*>right
    cdef size_t i, count = size // sizeof(number)
    if op == OP_SUM:
        for i in range(count):
            out[i] = a[i] + b[i]
    elif op == OP_PROD:
        for i in range(count):
            out[i] = a[i] * b[i]
    elif op == OP_MAX:
        for i in range(count):
            out[i] = b[i] if b[i] > a[i] else a[i]
    elif op == OP_MIN:
        for i in range(count):
            out[i] = b[i] if b[i] < a[i] else a[i]
    elif op == OP_LAND:
        for i in range(count):
            out[i] = (a[i] != 0) & (b[i] != 0)
    elif op == OP_LOR:
        for i in range(count):
            out[i] = (a[i] != 0) | (b[i] != 0)
    elif op == OP_LXOR:
        for i in range(count):
            out[i] = (a[i] != 0) ^ (b[i] != 0)


cdef inline void combine_bits(int op, char* out, const char* a, const char* b, size_t size) noexcept nogil:
    cdef size_t i
    if op == OP_BAND:
        for i in range(size):
            out[i] = a[i] & b[i]
    elif op == OP_BOR:
        for i in range(size):
            out[i] = a[i] | b[i]
    else:
        for i in range(size):
            out[i] = a[i] ^ b[i]


cdef inline void multiply_complex(real* out, const char* left, const char* right, size_t size) noexcept nogil:
    cdef const real* a = <const real*>left
    cdef const real* b = <const real*>right
    cdef size_t i
    for i in range(0, size // (2 * sizeof(real)) * 2, 2):
        out[i], out[i + 1] = a[i] * b[i] - a[i + 1] * b[i + 1], a[i] * b[i + 1] + a[i + 1] * b[i]


cdef inline void combine_located(int op, number* out, const char* left, const char* right, size_t size) noexcept nogil:
    """MAXLOC and MINLOC, on pairs that are packed without padding."""
    cdef size_t offset = 0, pair = sizeof(number) + 4
    cdef number a, b
    cdef int32_t a_index, b_index
    while offset + pair <= size:
        memcpy(&a, left + offset, sizeof(number))
        memcpy(&b, right + offset, sizeof(number))
        memcpy(&a_index, left + offset + sizeof(number), 4)
        memcpy(&b_index, right + offset + sizeof(number), 4)
        if (b > a if op == OP_MAXLOC else b < a) or (b == a and b_index < a_index):
            memmove(<char*>out + offset, right + offset, pair)
        else:
            memmove(<char*>out + offset, left + offset, pair)
        offset += pair


cdef double widen(uint16_t bits, int fraction_bits) noexcept nogil:
    cdef int top = 0x7fff >> fraction_bits, exponent = (bits & 0x7fff) >> fraction_bits
    cdef int fraction = bits & ((1 << fraction_bits) - 1)
    cdef double value
    if exponent == top:
        value = NAN if fraction else INFINITY
    else:
        value = ldexp(fraction + ((exponent > 0) << fraction_bits), max(exponent, 1) - (top >> 1) - fraction_bits)
    return -value if bits >> 15 else value


cdef uint16_t narrow(double value, int fraction_bits) noexcept nogil:
    cdef int top = 0x7fff >> fraction_bits, exponent = 0, bits = top << fraction_bits
    if value != value:
        return 0x7fff
    if value == 0:
        bits = 0
    elif fabs(value) != INFINITY:
        frexp(value, &exponent)
        exponent = max(exponent - 1 + (top >> 1), 1)
        bits = min(bits, ((exponent - 1) << fraction_bits)
                   + <int>rint(ldexp(fabs(value), fraction_bits + (top >> 1) - exponent)))
    return bits | (copysign(1, value) < 0) << 15


cdef void combine_halves(int op, int fraction_bits, uint16_t* out, const char* left, const char* right,
                         size_t size) noexcept nogil:
    cdef size_t i
    cdef double a, b
    for i in range(size // 2):
        a = widen((<const uint16_t*>left)[i], fraction_bits)
        b = widen((<const uint16_t*>right)[i], fraction_bits)
        combine_numbers[double](op, &a, <char*>&a, <char*>&b, 8)
        out[i] = narrow(a, fraction_bits)


cdef void combine "pyrte_combine"(int op, int element, char* out, const char* a, const char* b,
                                  size_t size) noexcept nogil:
    if op == OP_REPLACE or op == OP_NO_OP:
        memmove(out, b if op == OP_REPLACE else a, size)
    elif op == OP_BAND or op == OP_BOR or op == OP_BXOR:
        combine_bits(op, out, a, b, size)
    elif op == OP_PROD and element == C8:
        multiply_complex(<float*>out, a, b, size)
    elif op == OP_PROD and element == C16:
        multiply_complex(<double*>out, a, b, size)
    elif op == OP_PROD and element == C32:
        multiply_complex(<extended*>out, a, b, size)
    elif element == F8 or element == C16:
        combine_numbers[double](op, <double*>out, a, b, size)
    elif element == F4 or element == C8:
        combine_numbers[float](op, <float*>out, a, b, size)
    elif element == F16 or element == C32:
        combine_numbers[extended](op, <extended*>out, a, b, size)
    elif element == F2 or element == BF2:
        combine_halves(op, 10 if element == F2 else 7, <uint16_t*>out, a, b, size)
    elif element == I1:
        combine_numbers[int8_t](op, <int8_t*>out, a, b, size)
    elif element == I2:
        combine_numbers[int16_t](op, <int16_t*>out, a, b, size)
    elif element == I4:
        combine_numbers[int32_t](op, <int32_t*>out, a, b, size)
    elif element == I8:
        combine_numbers[int64_t](op, <int64_t*>out, a, b, size)
    elif element == BOOLEAN:
        combine_numbers[uint8_t](OP_LOR if op == OP_SUM else op, <uint8_t*>out, a, b, size)
    elif element == U1:
        combine_numbers[uint8_t](op, <uint8_t*>out, a, b, size)
    elif element == U2:
        combine_numbers[uint16_t](op, <uint16_t*>out, a, b, size)
    elif element == U4:
        combine_numbers[uint32_t](op, <uint32_t*>out, a, b, size)
    elif element == U8:
        combine_numbers[uint64_t](op, <uint64_t*>out, a, b, size)
    elif element == I2_INT:
        combine_located[int16_t](op, <int16_t*>out, a, b, size)
    elif element == I4_INT:
        combine_located[int32_t](op, <int32_t*>out, a, b, size)
    elif element == I8_INT:
        combine_located[int64_t](op, <int64_t*>out, a, b, size)
    elif element == F4_INT:
        combine_located[float](op, <float*>out, a, b, size)
    elif element == F8_INT:
        combine_located[double](op, <double*>out, a, b, size)
    elif element == F16_INT:
        combine_located[extended](op, <extended*>out, a, b, size)
