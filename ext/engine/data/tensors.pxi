# Arrays that describe their memory by DLPack or by CUDA's array interface, rather than as Python's buffers do.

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

cdef struct DLVersioned:  # from DLPack 1.0; before, a capsule begins with the DLTensor
    uint32_t major, minor
    void* manager
    void* deleter
    uint64_t flags
    DLTensor tensor

cdef enum:
    DLPACK_READ_ONLY = 1

cdef tuple DLPACK_HOST_DEVICES = (1, 3, 11)  # CPU, and CUDA's and ROCm's pinned host memory
cdef dict DLPACK_KINDS = {0: "i", 1: "u", 2: "f", 4: "bf", 5: "c", 6: "b"}
cdef str GPU_ADVICE = "pyrte cannot send or receive GPU memory: copy the array to the host first"


cdef size_t contiguous_size(shape, strides, size_t itemsize, size_t unit) except? 0:
    """The bytes of an array in C's or Fortran's order. `unit` is the stride from one item to the next."""
    size = itemsize
    for length in shape:
        if length < 0:
            raise BufferError(f"the array's shape is {tuple(shape)}")
        size *= length
    if strides is None or not size:
        return size
    cdef list axes = list(zip(shape, strides))
    for order in (axes, axes[::-1]):
        expected = unit
        for length, stride in order:
            if length > 1 and stride != expected:
                break
            expected *= length
        else:
            return size
    raise BufferError("the array is not contiguous")


cdef DLTensor* tensor_in(capsule, bint writable) except NULL:
    if PyCapsule_IsValid(capsule, "dltensor"):
        return <DLTensor*>PyCapsule_GetPointer(capsule, "dltensor")
    if not PyCapsule_IsValid(capsule, "dltensor_versioned"):
        raise BufferError(f"expected an unused DLPack capsule from __dlpack__, found {capsule!r}")
    cdef DLVersioned* versioned = <DLVersioned*>PyCapsule_GetPointer(capsule, "dltensor_versioned")
    if versioned.major != 1:
        raise BufferError(f"expected version 1 of DLPack, found {versioned.major}")
    if writable and versioned.flags & DLPACK_READ_ONLY:
        raise BufferError("the array is read-only")
    return &versioned.tensor


cdef str view_tensor(Data data, obj, bint writable):
    """Point `data` at an object's DLPack tensor, and return its type code."""
    cdef int device, _, axis
    device, _ = obj.__dlpack_device__()
    if device not in DLPACK_HOST_DEVICES:
        raise BufferError(GPU_ADVICE)
    try:
        data.owner = obj.__dlpack__(max_version=(1, 0))  # an unclaimed capsule frees its tensor when it goes
    except TypeError:  # DLPack prescribes this for the arrays of older libraries
        data.owner = obj.__dlpack__()
    cdef DLTensor* tensor = tensor_in(data.owner, writable)
    if tensor.ndim < 0 or (tensor.ndim and tensor.shape == NULL):
        raise BufferError("the DLPack tensor has no valid shape")
    data.size = contiguous_size(
        [tensor.shape[axis] for axis in range(tensor.ndim)],
        None if tensor.strides == NULL else [tensor.strides[axis] for axis in range(tensor.ndim)],
        tensor.type_bits * tensor.type_lanes // 8, 1)
    data.address = tensor.data + tensor.byte_offset
    kind = DLPACK_KINDS.get(tensor.type_code)
    if tensor.type_lanes == 2 and kind == "f":
        return f"c{tensor.type_bits // 4}"
    return "B" if kind is None or tensor.type_lanes != 1 else f"{kind}{tensor.type_bits // 8}"


cdef bint is_host_memory(const char* address) except -1:
    """The kernel answers EFAULT where reading it here would crash."""
    reader, writer = pipe()
    cdef bint readable = write(writer, address, 1) == 1
    close(reader)
    close(writer)
    return readable


cdef str view_cuda_array(Data data, obj, bint writable):
    """As view_tensor. This interface also describes pinned host memory, but does not say which it is."""
    cdef dict interface = obj.__cuda_array_interface__
    cdef str code = interface["typestr"] + ""
    address, readonly = interface["data"]
    itemsize = int(code[2:])
    if code[0] not in "<|=":
        raise BufferError(f"the array's format {code!r} is not in this machine's byte order")
    if interface.get("mask") is not None:
        raise BufferError("the array has a mask")
    data.owner, data.address = obj, <char*><uintptr_t>(address or 0)
    data.size = contiguous_size(interface["shape"], interface.get("strides"), itemsize, itemsize)
    if data.size and not (is_host_memory(data.address) and is_host_memory(data.address + data.size - 1)):
        raise BufferError(GPU_ADVICE)
    if readonly and writable:
        raise BufferError("the array is read-only")
    if len(interface.get("descr") or ()) > 1:
        PyErr_WarnEx(RuntimeWarning, "the array's fields are ignored: it is taken as bytes", 1)
    return "B" if code[1] == "V" else code[1:]
