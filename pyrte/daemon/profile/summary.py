"""The profile on one screen, however many ranks it has."""

from __future__ import annotations

import heapq
from typing import TYPE_CHECKING, NamedTuple

from pyrte.daemon.traffic import amount

if TYPE_CHECKING:
    from pyrte.wire.profiles import BlameKey, BlameTally, Tally

MOST_SITES, MOST_BLAMES, MOST_PICKLES = 8, 4, 2
WORTH_A_LINE = 0.01  # of a rank's time
LONGEST_PLACE = 40
KINDS = ("computing", "waiting", "transferring", "pickling")
_LATE = {"receive": "was late to receive", "serve": "was slow to serve its window", "unlock": "held a window's lock"}


class Label(NamedTuple):
    call: str
    place: str

    def __str__(self) -> str:
        place = self.place if len(self.place) <= LONGEST_PLACE else "..." + self.place[3 - LONGEST_PLACE :]
        return f"{self.call} at {place}" if place else self.call


def label_of(tally: Tally, site: int) -> Label:
    """A file's name may have any characters, and none must reach a terminal as a command."""
    words = tally["sites"][site]["label"].split(" ", 2) if site in tally["sites"] else []
    if len(words) < 3:
        return Label("other calls", "")
    file = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in words[2])
    return Label(words[0], f"{file}:{words[1]}")


def duration(seconds: float) -> str:
    for unit, size in (("s", 1), ("ms", 1e-3)):
        if seconds >= 0.9995 * size:
            return f"{seconds / size:,.0f} {unit}" if seconds >= 99.95 * size else f"{seconds / size:.3g} {unit}"
    return f"{seconds * 1e6:.0f} us"


def _site_table(tally: Tally, whole: float) -> list[str]:
    rows = [("share", "waiting", "slowest rank", "calls", "bytes", "call")]
    for site, own in heapq.nlargest(MOST_SITES, tally["sites"].items(), key=lambda item: item[1]["seconds"]):
        most, rank = own["most_seconds"]
        shares = f"{own['seconds'] / whole:.1%}", f"{own['waiting'] / whole:.1%}"
        size = amount(own["bytes"]) if own["bytes"] else ""
        rows.append((*shares, f"{rank}: {duration(most)}", f"{own['calls']:,}", size, str(label_of(tally, site))))
    widths = [max(len(row[column]) for row in rows) for column in range(5)]
    return ["  " + "  ".join([*map(str.rjust, row, widths, strict=False), row[-1]]) for row in rows]


def _blame_line(tally: Tally, key: BlameKey, own: BlameTally) -> str:
    site, fault, culprit, culprit_site = key
    most, rank = own["most_seconds"]
    victims = f"rank {rank}" if own["ranks"] == 1 else f"{own['ranks']:,} ranks"
    if own["ranks"] > 1 and site in tally["sites"] and own["ranks"] >= tally["sites"][site]["ranks"] - 1:
        victims = "the others"
    kept = f"kept {victims} waiting {duration(most)}"
    if fault == "collective" and culprit_site == site:
        return f"rank {culprit} was last to reach {label_of(tally, site)}, and {kept}"
    late = f"was late for {label_of(tally, culprit_site)}" if culprit_site else _LATE.get(fault, "was late to send")
    return f"rank {culprit} {late}, and {kept} in {label_of(tally, site)}"


def _blame_lines(tally: Tally, least: float) -> list[str]:
    ordered = sorted(tally["blames"].items(), key=lambda item: -item[1]["seconds"])
    shown = [item for item in ordered if item[1]["most_seconds"][0] >= least][:MOST_BLAMES]
    lines = [_blame_line(tally, *item) for item in shown]
    rest = [item for item in ordered if item not in shown]
    share = sum(own["seconds"] for _, own in rest) / tally["waiting"] if rest and tally["waiting"] else 0
    if share >= 0.1:  # as when the ranks take turns to be late
        culprits = len({key[2] for key, _ in rest})
        who = f"rank {rest[0][0][2]}" if culprits == 1 else f"{culprits:,} ranks"
        lines.append(f"smaller delays of {who} caused {min(share, 1):.0%} of the waiting")
    return lines


def _pickle_lines(tally: Tally, least: float) -> list[str]:
    costliest = heapq.nlargest(MOST_PICKLES, tally["sites"].items(), key=lambda item: item[1]["most_pickling"])
    return [
        f"rank {own['most_pickling'][1]} spent {duration(own['most_pickling'][0])} pickling in {label_of(tally, site)}"
        for site, own in costliest
        if own["most_pickling"][0] >= least
    ]


def total_seconds(tally: Tally) -> float:
    return tally["computing"] + tally["waiting"] + tally["transferring"] + tally["pickling"]


def lines(tally: Tally, size: int) -> list[str]:
    whole = total_seconds(tally) or 1e-9
    ranks, each = tally["ranks"], whole / tally["ranks"]
    which = f"{ranks:,} rank{'s' * (ranks > 1)}" if ranks == size else f"{ranks:,} of {size:,} ranks"
    found = [
        f"profile of {which}, {duration(each)} each on average",
        "  " + ", ".join(f"{kind} {tally[kind] / whole:.0%}" for kind in KINDS),  # type: ignore[literal-required]
    ]
    if ranks > 1:
        (most, busiest), (least, idlest) = tally["most_computing"], tally["least_computing"]
        found.append(f"  rank {busiest} computed most, {duration(most)}, and rank {idlest} least, {duration(least)}")
    if tally["sites"]:
        found += ["", *_site_table(tally, whole)]
    findings = _blame_lines(tally, WORTH_A_LINE * each) + _pickle_lines(tally, WORTH_A_LINE * each)
    return found + [""] * bool(findings) + [f"  {line}" for line in findings]
