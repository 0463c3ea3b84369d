# What all MPI objects share: each is a handle to state that its copies also refer to.

cdef tuple NO_ARGUMENTS = ()


@cython.no_gc
cdef class Handle:
    """A reference to an MPI object. A null handle refers to nothing and is false."""

    cdef public object _state
    cdef public object _constant  # the name in the MPI module, if this very handle is predefined
    cdef object __weakref__

    def __init__(self, *args, **kwargs):
        pass

    def __cinit__(self, *args, **kwargs):
        if args or kwargs:
            self.copy_from(args[0] if args else kwargs.get(self._kind.lower()))

    cdef int copy_from(self, other) except -1:
        if isinstance(other, Handle) and other._kind == self._kind:
            self._state = (<Handle>other)._state
            if self._state is not None and not self._suits():
                raise TypeError(f"this {self._kind} is no {type(self).__name__}")
        elif other is not None:
            raise TypeError(f"expected a {self._kind}, found {type(other).__name__}")
        return 0

    def _suits(self):
        """Whether the state is of the kind that this subclass stands for."""
        return True

    def __eq__(self, other):
        if not isinstance(other, Handle) or other._kind != self._kind:
            return NotImplemented
        return self._state is (<Handle>other)._state

    def __bool__(self):
        return self._state is not None

    def __reduce__(self):
        if self._constant is not None:
            return self._constant
        for constant in vars(sys.modules["pyrte.MPI"]).values():
            if isinstance(constant, Handle) and constant == self:
                return type(self), (constant,)
        return self._reduce()

    def _reduce(self):
        raise ValueError(f"cannot pickle a {self._kind} that is not predefined")

    @classmethod
    def _of(cls, state):
        return handle_of(cls, state)

    def _release(self):
        self.release()

    cdef inline int release(self) except -1:
        cdef PyObject* state = <PyObject*>self._state
        if self._constant is None:
            self._state = None
            if numbers:
                release_number(state)
        return 0

    def free(self):
        """Call Free, unless the handle is null or predefined. A copy of a predefined one becomes null."""
        if self._state is None or self._constant is not None:
            return
        if getattr(self._state, "predefined", False):
            self._state = None
        else:
            self.Free()

    def toint(self):
        return 0 if self._state is None else number_of(self._kind, self._state)

    @classmethod
    def fromint(cls, arg, /):
        number = integer(arg)
        return cls._of(state_numbered(cls._kind, number) if number else None)

    @property
    def handle(self):
        return self.toint()

    def py2f(self):
        return self.toint()

    @classmethod
    def fromhandle(cls, handle):
        return cls.fromint(handle)

    @classmethod
    def f2py(cls, arg):
        return cls.fromint(arg)


cdef inline Handle handle_of(cls, state):
    cdef Handle handle = (<PyTypeObject*>cls).tp_new(<type>cls, <PyObject*>NO_ARGUMENTS, NULL)
    handle._state = state
    return handle


cdef class Marker:
    """A stand-in for a buffer. Each subclass has one value, which equals its address."""

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, None, NULL, 0, False, flags)

    def __int__(self):
        return self._address

    def __bool__(self):
        return self._address != 0

    def __eq__(self, other):
        return type(other) is type(self) or (type(other) is int and other == self._address)

    def __hash__(self):
        return hash(self._address)

    def __repr__(self):
        return self._name

    def __reduce__(self):
        return self._name


cdef class BottomType(Marker):
    _name, _address = "BOTTOM", 0

    def __index__(self):
        return 0


cdef class InPlaceType(Marker):
    _name, _address = "IN_PLACE", -1


cdef class BufferAutomaticType(Marker):
    _name, _address = "BUFFER_AUTOMATIC", -2


cdef Marker bottom = BottomType()
cdef Marker in_place = InPlaceType()
BOTTOM = bottom
IN_PLACE = in_place
BUFFER_AUTOMATIC = BufferAutomaticType()
