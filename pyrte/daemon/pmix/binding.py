"""The types and numbers of libpmix's binary interface that the server uses, for ctypes."""

from __future__ import annotations

from ctypes import (
    CFUNCTYPE,
    POINTER,
    Array,
    Structure,
    Union,
    addressof,
    c_bool,
    c_char,
    c_char_p,
    c_int,
    c_size_t,
    c_uint16,
    c_uint32,
    c_void_p,
    pointer,
)

SUCCESS, ERROR, NOT_FOUND, NOT_SUPPORTED, DONE_AT_ONCE = 0, -1, -46, -47, -157
BOOL, STRING, UINT16, UINT32, INFO, ARRAY, RANK = 1, 3, 13, 14, 24, 39, 40
EVERY_RANK = 0xFFFFFFFE


class Proc(Structure):
    _fields_ = (("nspace", c_char * 256), ("rank", c_uint32))


class DataArray(Structure):
    _fields_ = (("type", c_uint16), ("size", c_size_t), ("array", c_void_p))


class Data(Union):
    _fields_ = (
        ("flag", c_bool),
        ("string", c_char_p),
        ("uint16", c_uint16),
        ("uint32", c_uint32),
        ("array", POINTER(DataArray)),
        ("widest", c_void_p * 3),
    )


class Value(Structure):
    _fields_ = (("type", c_uint16), ("data", Data))


class Info(Structure):
    _fields_ = (("key", c_char * 512), ("flags", c_uint32), ("value", Value))


class Published(Structure):
    _fields_ = (("proc", Proc), ("key", c_char * 512), ("value", Value))


# How the host reports that it is done
Done = CFUNCTYPE(None, c_int, c_void_p)
Release = CFUNCTYPE(None, c_void_p)
DataDone = CFUNCTYPE(None, c_int, c_char_p, c_size_t, c_void_p, Release, c_void_p)
LookupDone = CFUNCTYPE(None, c_int, POINTER(Published), c_size_t, c_void_p)
# How libpmix hands over a rank's data
Fetched = CFUNCTYPE(None, c_int, c_void_p, c_size_t, c_void_p)

_PROC, _INFOS, _KEYS = POINTER(Proc), (POINTER(Info), c_size_t), POINTER(c_char_p)
# The host's functions: name -> (place in pmix_server_module_t, parameters)
UPCALLS = {
    "finalized": (1, CFUNCTYPE(c_int, _PROC, c_void_p, Done, c_void_p)),
    "abort": (2, CFUNCTYPE(c_int, _PROC, c_void_p, c_int)),
    "fence": (3, CFUNCTYPE(c_int, _PROC, c_size_t, *_INFOS, c_void_p, c_size_t, DataDone, c_void_p)),
    "direct_modex": (4, CFUNCTYPE(c_int, _PROC, *_INFOS, DataDone, c_void_p)),
    "publish": (5, CFUNCTYPE(c_int, _PROC, *_INFOS, Done, c_void_p)),
    "lookup": (6, CFUNCTYPE(c_int, _PROC, _KEYS, *_INFOS, LookupDone, c_void_p)),
    "unpublish": (7, CFUNCTYPE(c_int, _PROC, _KEYS, *_INFOS, Done, c_void_p)),
    "spawn": (8, CFUNCTYPE(c_int, _PROC)),
    "job_control": (19, CFUNCTYPE(c_int)),
}
Module = c_void_p * 64  # longer than any version's

Entry = tuple[str, int, object]  # key, type, value


def infos(entries: list[Entry], kept: list[object]) -> Array[Info]:
    """A pmix_info_t array. What it points to goes into `kept`, which must live as long as libpmix may read it."""
    array = (Info * len(entries))()
    kept.append(array)
    for info, (key, kind, value) in zip(array, entries, strict=True):
        info.key, info.value.type = key.encode(), kind
        if isinstance(value, list):
            inner = DataArray(INFO, len(value), addressof(infos(value, kept)))
            kept.append(inner)
            info.value.data.array = pointer(inner)
        elif isinstance(value, str):
            kept.append(text := value.encode(errors="surrogateescape"))
            info.value.data.string = text
        else:
            setattr(info.value.data, {BOOL: "flag", UINT16: "uint16"}.get(kind, "uint32"), value)
    return array
