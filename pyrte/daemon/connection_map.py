"""--show-connections and --connections-file, from what each rank reported."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING

from pyrte._cpuset import format_ranges
from pyrte.daemon.traffic import Entry, amount, entries_in, write_report
from pyrte.errors import PyrteError
from pyrte.hardware import fabrics
from pyrte.placement.hostlist import compress
lazy from pyrte.daemon.heat_map import page

if TYPE_CHECKING:
    from pyrte.jobmap import JobMap
    from pyrte.options import Options
    from pyrte.wire.records import PathReport

MOST_LINES = 100
MOST_GROUPS = 24


def _short(text: str) -> str:
    return text if len(text) <= 30 else text[:27] + "..."


def _ranks(numbers: Iterable[int]) -> str:
    return _short(format_ranges(sorted(set(numbers))))


def _lines(entries: list[Entry]) -> list[str]:
    return [
        f"rank {entry.source} -> rank {entry.rank}{f' of job {entry.job}' if entry.job else ''} on {entry.hostname} "
        f"via {entry.path} ({entry.state}{f', {amount(entry.bytes_sent)}' if entry.state == 'used' else ''})"
        for entry in entries
    ]


def _summary(job: JobMap, entries: list[Entry]) -> list[str]:
    """By pair of hosts; if that is still too long, by path alone."""
    entries = [entry for entry in entries if entry.state != "predicted"]
    for by_host in (True, False):
        groups: dict[tuple[object, ...], list[Entry]] = defaultdict(list)
        for entry in entries:
            hosts = (job.index_of(entry.source), entry.hostname) if by_host else ()
            groups[(*hosts, entry.job or "", entry.path, entry.state)].append(entry)
        if len(groups) <= MOST_GROUPS:
            break
    lines = []
    for group in list(groups.values())[:MOST_GROUPS]:
        sources = _short(compress(dict.fromkeys(job.node_of(entry.source)["hostname"] for entry in group)))
        targets = _short(compress(sorted({entry.hostname for entry in group}, key=lambda name: (len(name), name))))
        lines.append(
            f"ranks {_ranks(entry.source for entry in group)} on {sources} -> "
            f"ranks {_ranks(entry.rank for entry in group)}"
            f"{f' of job {group[0].job}' if group[0].job else ''} on {targets} via {group[0].path} "
            f"({len(group)} {group[0].state}, {amount(sum(entry.bytes_sent for entry in group))})"
        )
    return lines + [f"and {len(groups) - MOST_GROUPS} more: see --connections-file"] * (len(groups) > MOST_GROUPS)


def _closing(entries: list[Entry], silent: list[int]) -> list[str]:
    reasons: dict[tuple[str, bool, str], list[Entry]] = defaultdict(list)
    totals: dict[str, int] = defaultdict(int)
    for entry in entries:
        if entry.reason:
            reasons[entry.path, entry.state == "failed", entry.reason].append(entry)
        if entry.state in ("used", "connected"):
            totals[entry.path] += entry.bytes_sent
    lines = [
        f"{path} {'failed' if failed else 'was chosen'} from rank {_ranks(entry.source for entry in group)} "
        f"to rank {_ranks(entry.rank for entry in group)}: {reason}"
        for (path, failed, reason), group in list(reasons.items())[:8]
    ]
    lines += [f"no report from rank {_ranks(silent)}, which died or was computing"] * bool(silent)
    return [
        *lines,
        "transports in use: "
        + (", ".join(f"{path} ({amount(size)})" for path, size in sorted(totals.items())) or "none"),
    ]


def report(job: JobMap, reported: dict[int, list[PathReport]], options: Options, command: list[str]) -> str:
    """Writes the file, if one is wanted, and returns what to show."""
    entries = entries_in(job, reported)
    silent = [vpid for vpid in range(job.size) if vpid not in reported]
    closing = _closing(entries, silent)
    unused = not any(entry.path.startswith("ofi") for entry in entries) and "ofi" not in options.transports
    if unused and len(job.nodes) > 1 and (advice := fabrics.advice(fabrics.providers())):
        closing.insert(-1, advice)
    shown = (_lines(entries) if len(entries) <= MOST_LINES else _summary(job, entries)) + closing
    text = "".join(f"{line}\n" for line in shown) if options.show_connections else ""
    if options.connections_file is None:
        return text
    if options.connections_file.lower().endswith(".json"):
        nodes = [job.node_of(vpid) for vpid in range(job.size)]
        document = {
            "job": f"{job.jobid:08x}",
            "command": command,
            "ranks": [
                {"rank": vpid, "hostname": node["hostname"], "switch": node["switch"], "cu": node["cu"]}
                for vpid, node in enumerate(nodes)
            ],
            "unreported": silent,
            "connections": [entry._asdict() for entry in entries],
        }
        content = json.dumps(document, indent=1)
    else:
        content = page(job, entries, command, _summary(job, entries) + closing)
    try:
        write_report(options.connections_file, [content])
    except PyrteError as error:
        raise PyrteError(f"{error}\n{text}".rstrip()) from None
    return text
