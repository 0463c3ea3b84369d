"""The profile as one HTML page, with nothing to fetch."""

from __future__ import annotations

import base64
import hashlib
import json
import shlex
from html import escape
from importlib import resources
from typing import TYPE_CHECKING

from pyrte.daemon import heat_map

if TYPE_CHECKING:
    from collections.abc import Iterator

    from pyrte.daemon.profile.timeline import Timeline
    from pyrte.daemon.traffic import Entry
    from pyrte.jobmap import JobMap

STYLE = """
canvas { width: 100%; display: block; cursor: grab; touch-action: pan-y }
#axis { position: sticky; top: 0; background: white }
#tip { position: fixed; display: none; pointer-events: none; white-space: pre; padding: 4px 8px; font-size: 12px;
       background: #1c2733; color: white; border-radius: 4px }
#legend span { display: inline-block; margin: 2px 14px 2px 0; padding-left: 6px; border-left: 14px solid }
"""


def page(
    job: JobMap, command: list[str], summary: list[str], timeline: Timeline, traffic: list[Entry]
) -> Iterator[str]:
    script = resources.files(__package__).joinpath("timeline.js").read_text("utf-8")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    numbers = {site: number for number, site in enumerate(timeline.labels)}
    data = {
        "sites": list(timeline.labels.values()),
        "tracks": [
            {
                "rank": track["vpid"],
                "host": job.node_of(track["vpid"])["hostname"],
                "events": [event._replace(site=numbers[event.site]) for event in timeline.events(track)],
            }
            for track in timeline.tracks
        ],
    }
    yield f"""<!doctype html>
<html lang="en"><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'">
<title>Profile of pyrte job {job.jobid:08x}</title><style>{heat_map.STYLE}{STYLE}</style>
<h1>Profile of job {job.jobid:08x}</h1>
<p><code>{escape(shlex.join(command))}</code></p>
<pre>{escape(chr(10).join(summary))}</pre>
<h2>Timeline</h2>
<p>A rank computes where its row is empty. The pale part of a call is its waiting. Drag to move, and point at a call for
its details. To zoom, turn the wheel with Ctrl or Shift held, or double-click.
<button id="in">Zoom in</button> <button id="out">Zoom out</button> <button id="all">Show all</button></p>
<p>{escape(timeline.dropped())}</p>
<p id="legend"></p>
<div><canvas id="axis"></canvas><canvas id="rows"></canvas></div><div id="tip"></div>
<h2>Traffic</h2>
{heat_map.section(job, traffic)}
<script type="application/json" id="data">"""
    yield json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")  # so no name can end the element
    yield f"</script>\n<script>{script}</script>\n</html>\n"
