"""From samples to speed-ups, as Markdown tables."""

import math
import statistics
from collections import defaultdict
from typing import NamedTuple

from table import EVERYDAY, Row

FAR = 1.7  # times the quickest probe


class Outcome(NamedTuple):
    row: Row
    own: float  # seconds
    best: float
    peer: str
    ratios: dict  # by the kind of cores: "near", "far", or "" if that is not known

    @property
    def lowest(self):
        return min(self.ratios.values())


def compare(row, by_contestant, threshold):
    """Like is compared with like. Only if no kind of cores has samples of all contestants are the kinds mixed."""
    medians = defaultdict(dict)
    for name, samples in by_contestant.items():
        kinds = defaultdict(list)
        for seconds, before, after in samples:
            if (before > threshold) == (after > threshold):
                kinds["far" if before > threshold else "near" if before else ""].append(seconds / row.per)
        for kind, times in kinds.items():
            medians[kind][name] = statistics.median(times)
    complete = {kind: own for kind, own in medians.items() if len(own) == len(by_contestant) > 1 and "pyrte" in own}
    if not complete and threshold < math.inf:
        return compare(row, {name: [(s[0], 0, 0) for s in own] for name, own in by_contestant.items()}, math.inf)
    found = {kind: (own.pop("pyrte"), min(own.values()), min(own, key=own.get)) for kind, own in complete.items()}
    ratios = {kind: best / own for kind, (own, best, _) in found.items()}
    return Outcome(row, *(found.get("near") or found.get("") or found["far"]), ratios) if found else None


def duration(seconds):
    return f"{seconds * 1e6:.3g} µs" if seconds < 0.9995e-3 else f"{seconds * 1e3:.4g} ms"


def by_group(outcomes):
    groups = defaultdict(list)
    for outcome in outcomes:
        groups[outcome.row.group].append(outcome)
    return groups


def print_summary(outcomes):
    print("| Group | Cases | Geometric mean | Lowest | Highest | Short of goal | Slower |\n|---|" + "---:|" * 6)
    everyday = [outcome for outcome in outcomes if outcome.row.group in EVERYDAY]
    for group, own in [*by_group(outcomes).items(), *[("All everyday groups", everyday)] * bool(everyday)]:
        ratios = [outcome.lowest for outcome in own]
        figures = " | ".join(f"{figure(ratios):.2f}" for figure in (statistics.geometric_mean, min, max))
        short = sum(outcome.lowest < outcome.row.goal for outcome in own)
        print(f"| {group} | {len(own)} | {figures} | {short} | {sum(ratio < 1 for ratio in ratios)} |")


def print_group(group, outcomes):
    print(f"\n## {group}\n\n| Case | pyrte | Best peer | Speed-up | On far cores | Goal |\n|---|" + "---:|" * 5)
    for outcome in outcomes:
        row, own, best, peer, ratios = outcome
        near, far = (
            f"{ratio:.2f}" if ratio else "" for ratio in (ratios.get("near", ratios.get("")), ratios.get("far"))
        )
        goal = f"{row.goal:g}{' (short)' * (outcome.lowest < row.goal)}"
        print(f"| {row.label} | {duration(own)} | {duration(best)}, {peer} | {near} | {far} | {goal} |")


def print_tables(rows, samples):
    """Returns the outcomes of the rows that were measured."""
    probes = sorted(sample[1] for row in samples.values() for own in row.values() for sample in own if sample[1])
    threshold = FAR * probes[len(probes) // 50] if probes else 0
    compared = {row.label: compare(row, samples[row.label], threshold) for row in rows}
    outcomes = [outcome for outcome in compared.values() if outcome]
    print("# Every case\n\nWritten by `benchmarks/run.py`. A case counts with the kind of cores where it does worse.\n")
    print_summary(outcomes)
    if missing := [label for label, outcome in compared.items() if not outcome]:
        print(f"\nNot measured: {'; '.join(missing)}.")
    if probes:
        share = sum(probe > threshold for probe in probes) / len(probes)
        least, most = probes[len(probes) // 50], probes[-len(probes) // 50]
        print(f"\nThe probe took {duration(least)} to {duration(most)}, and {share:.0%} of samples were on far cores.")
    for group, own in by_group(outcomes).items():
        print_group(group, own)
    return outcomes
