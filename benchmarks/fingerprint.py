"""A checksum of a case's results, by which pyrte's are compared with the peers'."""

import zlib

import numpy as np


def fingerprint(value):
    return zlib.crc32(repr(_plain(value)).encode())


def _plain(value):
    """Floats lose their last digits, which depend on the order of a sum."""
    if type(value).__module__.partition(".")[0] in ("mpi4py", "pyrte"):  # a datatype or an operation
        return None
    if isinstance(value, np.ndarray):
        rounded = value.round(5) + 0 if value.dtype.kind in "fc" else value  # adding 0 turns -0.0 into 0.0
        content = value.tolist() if value.dtype.hasobject else zlib.crc32(rounded.tobytes())
        return value.dtype.descr, value.shape, content
    if isinstance(value, (float, np.floating)):
        return round(float(value), 5) + 0
    if isinstance(value, (set, frozenset)):
        return sorted(value)
    if isinstance(value, (list, tuple)):
        return type(value).__name__, [_plain(item) for item in value]
    if isinstance(value, dict):
        return type(value).__name__, _plain(list(value.items()))
    if hasattr(value, "to_records"):  # a DataFrame
        return _plain(value.to_records())
    if hasattr(value, "__dict__"):
        return type(value).__name__, _plain(vars(value))
    return value
