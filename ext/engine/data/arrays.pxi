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


# The DLPack structs, version 0.x, which __dlpack__() returns when asked for no other.
cdef struct DLTensor:
    char* data
    int32_t device_type
    int32_t device_id
    int32_t ndim
    uint8_t type_code
    uint8_t type_bits
    uint16_t type_lanes
    int64_t* shape
    int64_t* strides
    uint64_t byte_offset

cdef tuple DLPACK_HOST_DEVICES = (1, 3, 11)  # CPU, and CUDA's and ROCm's pinned host memory
cdef dict DLPACK_KINDS = {0: "i", 1: "u", 2: "f", 4: "bf", 5: "c", 6: "b"}
cdef str GPU_ADVICE = "pyrte cannot send or receive GPU memory: copy the array to the host first"


cdef bint tensor_is_contiguous(DLTensor* tensor, bint fortran) noexcept:
    cdef int64_t expected = 1
    cdef int i, axis
    for i in range(tensor.ndim):
        axis = i if fortran else tensor.ndim - 1 - i
        if tensor.shape[axis] > 1 and tensor.strides[axis] != expected:
            return False
        expected *= tensor.shape[axis]
    return True


cdef str view_tensor(Data data, obj):
    """Point `data` at an object's DLPack tensor, and return its type code."""
    cdef int axis
    if obj.__dlpack_device__()[0] not in DLPACK_HOST_DEVICES:
        raise BufferError(GPU_ADVICE)
    data.owner = obj.__dlpack__()  # an unclaimed capsule frees its tensor when it goes
    cdef DLTensor* tensor = <DLTensor*>PyCapsule_GetPointer(data.owner, "dltensor")
    if tensor.ndim < 0 or (tensor.ndim and tensor.shape == NULL):
        raise BufferError("the DLPack tensor has no valid shape")
    data.size = tensor.type_bits * tensor.type_lanes // 8
    for axis in range(tensor.ndim):
        if tensor.shape[axis] < 0:
            raise BufferError("the DLPack tensor has a negative size")
        data.size *= tensor.shape[axis]
    if data.size and tensor.strides and not (tensor_is_contiguous(tensor, False) or tensor_is_contiguous(tensor, True)):
        raise BufferError("the DLPack tensor is not contiguous")
    data.address = tensor.data + tensor.byte_offset
    if tensor.type_lanes == 2 and DLPACK_KINDS.get(tensor.type_code) == "f":
        return f"c{tensor.type_bits // 4}"
    return f"{DLPACK_KINDS.get(tensor.type_code, 'V')}{tensor.type_bits // 8}"


cdef bint is_host_memory(const char* address) except -1:
    """The kernel answers EFAULT where reading it here would crash."""
    reader, writer = pipe()
    cdef bint readable = write(writer, address, 1) == 1
    close(reader)
    close(writer)
    return readable


cdef str view_cuda_array(Data data, obj, bint writable):
    """As view_tensor. This interface also describes pinned host memory, but does not say which it is."""
    interface = obj.__cuda_array_interface__
    address, readonly = interface["data"]
    code, shape, strides = interface["typestr"].lstrip("<|="), interface["shape"], interface.get("strides")
    size, expected = int(code[2:] if code[0] == ">" else code[1:]), []
    for length in reversed(shape):
        expected.insert(0, size)
        size *= length
    data.owner, data.address, data.size = obj, <char*><uintptr_t>(address or 0), size
    if size and not (is_host_memory(data.address) and is_host_memory(data.address + data.size - 1)):
        raise BufferError(GPU_ADVICE)
    if size and strides is not None and list(strides) != expected:
        raise BufferError("the array is not contiguous")
    if readonly and writable:
        raise BufferError("the array is read-only")
    return code
