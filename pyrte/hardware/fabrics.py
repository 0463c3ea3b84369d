"""Which libfabric providers this node has."""

from __future__ import annotations


def providers() -> dict[str, bool] | str:
    """name -> whether it drives hardware; or why there is none."""
    try:
        from pyrte import _ofi

        return dict(_ofi.providers())
    except ImportError:
        return "not built: install libfabric's headers, then pyrte again"
    except OSError as error:
        return f"not usable: {error}"


def advice(found: dict[str, bool] | str) -> str:
    hardware = [] if isinstance(found, str) else [name for name, real in found.items() if real]
    return f"ofi is used only on request, and {hardware[0]} is there: try --transports sm,ofi,tcp" if hardware else ""
