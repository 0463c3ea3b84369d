# Which of a program's classes and functions the encoder and the decoder can handle without running any of its code.

import copyreg
from abc import ABCMeta

cdef extern from "Python.h":
    ctypedef struct TypeFields "PyTypeObject":
        Py_ssize_t tp_basicsize, tp_dictoffset, tp_weaklistoffset
        unsigned long tp_flags
        void* tp_new
        void* tp_getattro
        void* tp_setattro
        void* tp_iter
        void* tp_finalize
    enum: Py_TPFLAGS_HEAPTYPE
    PyObject* class_attribute "_PyType_Lookup"(TypeFields*, object name)  # with no descriptor called; NULL if missing
    object instance_dict "PyObject_GenericGetDict"(object, void*)
    PyObject* PyModule_GetDict(object)
    bint PyModule_CheckExact(object)
    bint PyFunction_Check(object)
    bint PyCFunction_CheckExact(object)
    PyObject* PyCFunction_GetSelf(object)
    TypeFields PyMemberDescr_Type, PyGetSetDescr_Type

cdef enum ClassKind:
    OTHER_CLASS, PLAIN_CLASS, SLOTTED_CLASS, NAMED_TUPLE

cdef enum:
    REMEMBERED_CLASSES = 8

cdef struct KnownClasses:  # those of one pickle: a class may change between two
    unsigned count
    PyObject* classes[REMEMBERED_CLASSES]
    ClassKind kinds[REMEMBERED_CLASSES]

cdef dict reducers = copyreg.dispatch_table
cdef object COMPLEX_REDUCER = getattr(copyreg, "pickle_complex", None)  # Python registers this one itself
cdef tuple PICKLING_HOOKS = (
    "__reduce_ex__", "__reduce__", "__getstate__", "__setstate__", "__getnewargs_ex__", "__class__")
cdef dict loaded_modules = sys.modules


cdef inline TypeFields* fields_of(cls) noexcept:
    return <TypeFields*><void*>cls


cdef inline bint has_reducer(kind) except -1:
    """Whether the program has told copyreg how to pickle this type."""
    return reducers.get(kind) is not (COMPLEX_REDUCER if kind is complex else None)


cdef inline bint is_ordinary_class(obj) except -1:
    """Another metaclass could run code when the class is hashed, or asked for its name."""
    return type(obj) is type or (type(obj) is ABCMeta and not has_reducer(ABCMeta))


cdef inline bint is_global(obj) except -1:
    """Whether pickle would write only its name."""
    if PyCFunction_CheckExact(obj):
        return PyCFunction_GetSelf(obj) != NULL and PyModule_CheckExact(<object>PyCFunction_GetSelf(obj)) and (
            not has_reducer(type(obj)))
    return PyFunction_Check(obj) or is_ordinary_class(obj)


cdef object attribute_of_module(module_name, name):
    """None unless the module is imported already, and has it."""
    module = loaded_modules.get(module_name)
    return (<dict>PyModule_GetDict(module)).get(name) if PyModule_CheckExact(module) else None


cdef object global_named(module_name, name):
    """The class or function that pickle would find, or None."""
    if type(module_name) is not str or type(name) is not str:
        return None
    outer, _, inner = (<str>name).rpartition(".") if "." in <str>name else (None, None, name)
    if outer is None:
        found = attribute_of_module(module_name, name)
    else:
        cls = global_named(module_name, outer) if len(<str>name) < 256 else None
        found = inherited(cls, inner) if is_ordinary_class(cls) and not (<str>inner).startswith("__") else None
    return found if is_global(found) else None


cdef inline object inherited(cls, name):
    cdef PyObject* found = class_attribute(fields_of(cls), name)
    return None if found == NULL else <object>found


cdef inline bint is_of_collections(cls, name) except -1:
    return cls is attribute_of_module("collections", name) and cls is not None and not has_reducer(cls)


cdef bint is_named_tuple(cls) except -1:
    """Whether it is still made, and taken apart, by the functions that namedtuple gave it."""
    maker, arguments = inherited(cls, "__new__"), inherited(cls, "__getnewargs__")
    if type(maker) is not staticmethod or not PyFunction_Check(maker.__func__) or not PyFunction_Check(arguments):
        return False
    return (issubclass(cls, tuple) and fields_of(cls).tp_iter == fields_of(tuple).tp_iter
            and "_tuple_new" in maker.__func__.__globals__ and arguments.__globals__.get("__name__") == "collections")


cdef inline list slot_names(cls):
    """copyreg leaves them in a class when pickle first meets it."""
    names = cls.__dict__.get("__slotnames__")
    return names if type(names) is list else []


@cython.cdivision(True)
cdef ClassKind examine_class(cls) except? OTHER_CLASS:
    cdef TypeFields* fields = fields_of(cls)
    cdef TypeFields* base = fields_of(object)
    if not (is_ordinary_class(cls) and fields.tp_flags & Py_TPFLAGS_HEAPTYPE) or has_reducer(cls):
        return OTHER_CLASS
    if fields.tp_getattro != base.tp_getattro or fields.tp_finalize != NULL:
        return OTHER_CLASS
    for name in PICKLING_HOOKS:
        if class_attribute(fields, name) != class_attribute(base, name):
            return OTHER_CLASS
    if fields.tp_dictoffset and fields_of(type(inherited(cls, "__dict__"))) != &PyGetSetDescr_Type:
        return OTHER_CLASS
    if fields.tp_new != base.tp_new:
        return NAMED_TUPLE if is_named_tuple(cls) else OTHER_CLASS
    # All that an instance has beyond a dict and its weak references must be slots: the fields of a C type are not.
    cdef Py_ssize_t slots = (fields.tp_basicsize - base.tp_basicsize) // sizeof(void*) - (
        (fields.tp_dictoffset > 0) + (fields.tp_weaklistoffset > 0))
    cdef list names = slot_names(cls)
    if class_attribute(fields, "__getnewargs__") != NULL or slots != len(names):
        return OTHER_CLASS
    for name in names:
        if type(name) is not str or fields_of(type(inherited(cls, name))) != &PyMemberDescr_Type:
            return OTHER_CLASS
    return PLAIN_CLASS if not slots else SLOTTED_CLASS if fields.tp_setattro == base.tp_setattro else OTHER_CLASS


cdef inline ClassKind kind_of_class(KnownClasses* known, cls) except? OTHER_CLASS:
    cdef unsigned place
    for place in range(min(known.count, <unsigned>REMEMBERED_CLASSES)):
        if known.classes[place] == <PyObject*>cls:
            return known.kinds[place]
    cdef ClassKind kind = examine_class(cls)
    place = known.count % REMEMBERED_CLASSES
    known.classes[place], known.kinds[place], known.count = <PyObject*>cls, kind, known.count + 1
    return kind
