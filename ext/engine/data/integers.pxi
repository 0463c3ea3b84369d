# Integer arguments, taken as mpi4py takes them.
#
# An argument that is one integer may be anything with `__int__`, such as a float or a NumPy boolean. Cython does that
# for a parameter of type `int` or `int64_t`, but not for `Py_ssize_t`. The items of a sequence need `__index__`.

cpdef object integer(number):
    if PyLong_CheckExact(number):
        return number
    # int() alone would also parse text.
    if hasattr(type(number), "__int__") or PyIndex_Check(number):
        return int(number)
    raise TypeError(f"expected an integer, found {type(number).__name__}")


cdef inline Py_ssize_t as_index(number) except? -1:
    if not PyIndex_Check(number):
        raise TypeError(f"expected an integer count or displacement, found {type(number).__name__}")
    return number


def integers(values, length=None, what=""):
    return integer_list(values, -1 if length is None else length, what)


cdef list integer_list(values, Py_ssize_t length=-1, what=""):
    cdef list result = values.tolist() if type(values) is ndarray and values.ndim == 1 else list(values)
    cdef Py_ssize_t i
    for i in range(len(result)):
        if not PyLong_CheckExact(<object>items_of(result)[i]):
            result[i] = PyNumber_Index(result[i])
    if length >= 0 and len(result) != length:
        raise ValueError(f"expected {length} {what}, found {len(result)}")
    return result
