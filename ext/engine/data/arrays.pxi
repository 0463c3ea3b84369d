# NumPy arrays without NumPy's headers. Asking an array for its buffer costs as much as sending it,
# so the common ones are read through the leading fields of their struct, which NumPy's ABI fixes.

cdef struct ArrayFields:
    PyObject head
    char* data
    int ndim
    Py_ssize_t* shape
    Py_ssize_t* strides
    PyObject* base
    PyObject* dtype
    int flags

cdef struct PlainType:
    PyObject* dtype
    PyObject* layout
    size_t itemsize
    char code

cdef enum:
    C_ORDER = 1
    FORTRAN_ORDER = 2
    WRITEABLE = 0x400
    PLAIN_TYPES = 18
    NEW_FROM_DESCR = 94  # its place in the table of NumPy's C functions

cdef str PLAIN_CODES = "dflBibhqHILQ?FDegG"  # commonest first
cdef PlainType plain_types[PLAIN_TYPES]
cdef object ndarray = None, float64 = None
ctypedef object (*NewFromDescr)(object kind, PyObject* dtype, int ndim, Py_ssize_t* shape, void* strides, void* data,
                                int fortran, void* parent)
cdef NewFromDescr new_from_descr
cdef list plain_dtypes = []
cdef tuple NUMPY_SCALARS = ("float64", "int64", "float32", "int32", "bool_", "complex128")
cdef list scalar_kinds = [complex]  # and those, once NumPy is found


cdef bint find_numpy() except -1:
    """Whether the program has imported NumPy. pyrte never imports it for a sender."""
    global ndarray, float64, new_from_descr
    cdef int i
    numpy = sys.modules.get("numpy") if ndarray is None else None
    if numpy is not None and hasattr(numpy, "empty") and hasattr(numpy, "__version__"):  # it may be half imported
        for i, code in enumerate(PLAIN_CODES):
            dtype = numpy.dtype(code)
            plain_dtypes.append(dtype)
            layout = layouts_by_code[{"F": "Zf", "D": "Zd", "G": "Zg"}.get(code, code)]
            plain_types[i] = PlainType(<PyObject*>dtype, <PyObject*>layout, dtype.itemsize, ord(code))
        core = "core" if numpy.__version__.startswith("1.") else "_core"
        functions = sys.modules[f"numpy.{core}._multiarray_umath"]._ARRAY_API
        new_from_descr = <NewFromDescr>(<void**>PyCapsule_GetPointer(functions, NULL))[NEW_FROM_DESCR]
        scalar_kinds[1:] = [getattr(numpy, name) for name in NUMPY_SCALARS]
        float64 = numpy.float64
        ndarray = numpy.ndarray
    return ndarray is not None


cdef inline PlainType* plain_array(obj, size_t* count) noexcept:
    """The type and element count of a contiguous ndarray of native numbers; otherwise NULL."""
    if type(obj) is not ndarray or not (<ArrayFields*><void*>obj).flags & (C_ORDER | FORTRAN_ORDER):
        return NULL
    return plain_type_of(<ArrayFields*><void*>obj, count)


cdef inline PlainType* plain_type_of(ArrayFields* array, size_t* count) noexcept:
    cdef int i, axis
    for i in range(PLAIN_TYPES):
        if plain_types[i].dtype == array.dtype:
            count[0] = 1
            for axis in range(array.ndim):
                count[0] *= array.shape[axis]
            return &plain_types[i]
    return NULL


cdef inline object empty_array(PlainType* plain, int ndim, Py_ssize_t* shape, bint fortran):
    Py_INCREF(<object>plain.dtype)  # the call takes this reference
    return new_from_descr(ndarray, plain.dtype, ndim, shape, NULL, NULL, fortran, NULL)


cdef char* pack_strided(char* packed, char* start, ArrayFields* array, int axis, size_t itemsize) noexcept:
    """Copy the elements of a view in C order, and return the end of the copy."""
    cdef Py_ssize_t i, length = array.shape[axis], stride = array.strides[axis]
    if axis < array.ndim - 1:
        for i in range(length):
            packed = pack_strided(packed, start + i * stride, array, axis + 1, itemsize)
        return packed
    if stride == itemsize:
        memcpy(packed, start, length * itemsize)
    else:
        move_run(start, Run(0, itemsize, length, stride, 0), packed, 0, length * itemsize, False)
    return packed + length * itemsize
