"""The connection map as one HTML page, with no script and nothing to fetch."""

from __future__ import annotations

import itertools
import math
import shlex
from collections import defaultdict
from html import escape
from typing import TYPE_CHECKING

from pyrte.daemon.traffic import Entry, amount

if TYPE_CHECKING:
    from pyrte.jobmap import JobMap

MOST_CELLS = 96  # per side: beyond that a cell stands for a node, a switch or a CU
LEVELS = ("CU", "switch", "node", "rank")
STYLE = """
body { font: 14px system-ui, sans-serif; margin: 2em; color: #1c2733 }
table { border-collapse: collapse; margin: 1em 0 }
th { font-weight: 500; font-size: 12px; padding: 2px 6px; border: 1px solid #c9d1d9; background: #f3f5f7 }
td { min-width: 14px; height: 14px; border: 1px solid #e6eaee }
td.failed { outline: 2px solid #d1242f; outline-offset: -2px }
pre { background: #f3f5f7; padding: 1em; overflow-x: auto }
.key { padding: 2px 10px }
"""


def _colour(share: float) -> str:
    return f"background:hsl(212 75% {92 - 66 * share:.0f}%)"


def section(job: JobMap, entries: list[Entry]) -> str:
    def place(vpid: int) -> tuple[str, str, str, int]:
        node = job.node_of(vpid)
        return node["cu"] or "unknown", node["switch"] or "unknown", node["hostname"], vpid

    places = sorted(map(place, range(job.size)), key=lambda own: (own[:2], job.index_of(own[3]), own[3]))
    depth = next((depth for depth in (4, 3, 2) if len({own[:depth] for own in places}) <= MOST_CELLS), 1)
    cells = list(dict.fromkeys(own[:depth] for own in places))
    traffic: dict[tuple[object, object], list[Entry]] = defaultdict(list)
    for entry in entries:
        if entry.job is None and entry.state != "predicted":
            traffic[place(entry.source)[:depth], place(entry.rank)[:depth]].append(entry)
    sizes = {pair: sum(entry.bytes_sent for entry in group) for pair, group in traffic.items()}
    most = max(sizes.values(), default=0)

    def spans(level: int) -> dict[int, tuple[str, int]]:
        """Where each heading of a level starts -> its text, and how many cells it covers."""
        groups = [list(group) for _, group in itertools.groupby(range(len(cells)), key=lambda i: cells[i][: level + 1])]
        return {group[0]: (escape(str(cells[group[0]][level])), len(group)) for group in groups}

    def cell(source: tuple[object, ...], target: tuple[object, ...]) -> str:
        if (source, target) not in traffic:
            return "<td></td>"
        group, size = traffic[source, target], sizes[source, target]
        paths = ", ".join(dict.fromkeys(f"{entry.path} ({entry.state})" for entry in group))
        title = escape(f"{LEVELS[depth - 1]} {source[-1]} to {target[-1]}: {amount(size)} via {paths}")
        failed = ' class="failed"' * any(entry.state == "failed" for entry in group)
        return (
            f'<td{failed} title="{title}" style="{_colour(math.log1p(size) / math.log1p(most)) if size else ""}"></td>'
        )

    headings = [spans(level) for level in range(depth)]
    rows = [
        f'<th colspan="{depth}">{LEVELS[level]}</th>'
        + "".join(f'<th colspan="{width}">{text}</th>' for text, width in own.values())
        for level, own in enumerate(headings)
    ]
    for index, source in enumerate(cells):
        sides = "".join(f'<th rowspan="{own[index][1]}">{own[index][0]}</th>' for own in headings if index in own)
        rows.append(sides + "".join(cell(source, target) for target in cells))
    key = "".join(
        f'<span class="key" style="{_colour(share)};color:{"white" if share > 0.5 else "inherit"}">'
        f"{amount((most + 1) ** share - 1)}</span>"
        for share in (0.25, 0.5, 0.75, 1)
    )
    return f"""<p>Bytes sent from each row to each column; point at a cell for its paths.
A red frame marks a failed path.</p>
<p>{key}</p>
<table>{"".join(f"<tr>{row}</tr>" for row in rows)}</table>"""


def page(job: JobMap, entries: list[Entry], command: list[str], summary: list[str]) -> str:
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>pyrte job {job.jobid:08x}</title><style>{STYLE}</style>
<h1>Traffic of job {job.jobid:08x}</h1>
<p>{job.size} ranks on {len(job.nodes)} nodes: <code>{escape(shlex.join(command))}</code></p>
{section(job, entries)}
<pre>{escape(chr(10).join(summary))}</pre>
</html>
"""
