"""Turning a rank's ledger into a tally, and adding tallies up."""

from __future__ import annotations

import heapq
import os
from typing import TYPE_CHECKING

from pyrte._engine import FAULT_NAMES

if TYPE_CHECKING:
    from pyrte._engine import Ledger, LedgerSite
    from pyrte.wire.profiles import Tally

MOST_SITES, MOST_BLAMES = 5000, 2000  # the costliest, which a daemon passes on


def of_rank(vpid: int, ledger: Ledger) -> Tally:
    sites: list[LedgerSite] = ledger["sites"]
    in_calls, summed = ledger["in_calls"], sum(site["seconds"] for site in sites)
    scale = in_calls / summed if summed else 0  # below 1 if several threads were in calls at once
    waiting, pickling = (scale * sum(site[kind] for site in sites) for kind in ("waiting", "pickling"))
    computing = max(ledger["seconds"] - in_calls, 0)
    return {
        "ranks": 1,
        "computing": computing,
        "waiting": waiting,
        "transferring": max(in_calls - waiting - pickling, 0),
        "pickling": pickling,
        "least_computing": (computing, vpid),
        "most_computing": (computing, vpid),
        "sites": {
            site["id"]: {
                "label": os.fsdecode(site["label"]),
                "ranks": 1,
                "calls": site["calls"],
                "bytes": site["bytes"],
                "seconds": site["seconds"],
                "waiting": site["waiting"],
                "pickling": site["pickling"],
                "most_seconds": (site["seconds"], vpid),
                "most_pickling": (site["pickling"], vpid),
            }
            for site in sites
            if site["calls"]
        },
        "blames": {
            (sites[blame["site"]]["id"], FAULT_NAMES[blame["fault"]], blame["culprit"], blame["culprit_site"]): {
                "ranks": 1,
                "seconds": blame["seconds"],
                "most_seconds": (blame["seconds"], vpid),
            }
            for blame in ledger["blames"]
        },
        "tracks": [
            {
                "vpid": vpid,
                "scale": 1.0,
                "shift": 0.0,
                "started": ledger["started"],
                "calls": sum(site["calls"] for site in sites),
                "sites": [site["id"] for site in sites],
                "events": ledger["events"],
            }
        ]
        * bool(ledger["events"]),
    }


def _add_fields(total: dict, other: dict) -> None:  # type: ignore[type-arg]
    """A field's name says how it combines."""
    for name, value in other.items():
        if name in ("sites", "blames"):
            for key, entry in value.items():
                if total[name].setdefault(key, entry) is not entry:
                    _add_fields(total[name][key], entry)
        elif name.startswith(("least_", "most_")):
            total[name] = (min if name.startswith("least_") else max)(total[name], value)
        elif name != "label":
            total[name] += value


def add(total: Tally | None, other: Tally | None) -> Tally | None:
    """Both are used up."""
    if total is None or other is None:
        return total or other
    _add_fields(total, other)  # type: ignore[arg-type]
    return total


def trim(tally: Tally) -> None:
    tally["sites"] = dict(heapq.nlargest(MOST_SITES, tally["sites"].items(), key=lambda item: item[1]["seconds"]))
    tally["blames"] = dict(heapq.nlargest(MOST_BLAMES, tally["blames"].items(), key=lambda item: item[1]["seconds"]))
