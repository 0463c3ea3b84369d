"""Arguments, taken as mpi4py takes them. The engine has `integer` and `integers` for numbers."""

from __future__ import annotations


def text(value: str | bytes) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if not isinstance(value, str):
        raise TypeError(f"expected a string or bytes, found {type(value).__name__}")
    return str.__str__(value)  # a plain string, also of a subclass such as NumPy's


def is_sequence(value: object) -> bool:
    """For an argument that is one integer or several. An array without dimensions is one."""
    return hasattr(value, "__len__") and getattr(value, "ndim", 1) > 0
