"""The ranks' calls on one clock, and as a file in Chrome's trace format."""

from __future__ import annotations

import json
import struct
from typing import TYPE_CHECKING, NamedTuple

from pyrte._engine import EVENT_FORMAT
from pyrte.daemon.profile.summary import Label, duration, label_of

if TYPE_CHECKING:
    from collections.abc import Iterator

    from pyrte.jobmap import JobMap
    from pyrte.wire.profiles import Tally, Track


class Event(NamedTuple):
    """Its times are microseconds, from when the first rank imported MPI."""

    start: float
    length: float
    waiting: float
    site: int
    thread: int
    culprit: int | None
    bytes: int


class Timeline:
    def __init__(self, tally: Tally) -> None:
        self.tracks = sorted(tally["tracks"], key=lambda track: track["vpid"])
        self.labels: dict[int, Label] = {
            site: label_of(tally, site) for site in {site for track in self.tracks for site in track["sites"]}
        }
        self._zero = min((track["started"] * track["scale"] + track["shift"] for track in self.tracks), default=0)

    def events(self, track: Track) -> list[Event]:
        scale, shift, sites = track["scale"], track["shift"] - self._zero, track["sites"]
        return [
            Event(
                round((start * scale + shift) * 1e6, 2), round(length * scale * 1e6, 2), round(waiting * 1e6, 2),
                sites[site], thread, culprit - 1 if culprit else None, size,
            )
            for start, length, waiting, site, thread, culprit, size in sorted(
                struct.iter_unpack(EVENT_FORMAT, track["events"])
            )
        ]  # fmt: skip

    def dropped(self) -> str:
        """What the timeline lacks, or nothing."""
        kept = {track["vpid"]: len(track["events"]) // struct.calcsize(EVENT_FORMAT) for track in self.tracks}
        cut = [track for track in self.tracks if track["calls"] > kept[track["vpid"]]]
        if not cut:
            return ""
        count = sum(track["calls"] - kept[track["vpid"]] for track in cut)
        longest = max(struct.unpack_from(EVENT_FORMAT, track["events"])[1] for track in cut)  # the heap's top
        return (
            f"The timeline has each rank's {min(kept[track['vpid']] for track in cut):,} longest calls. "
            f"It lacks {count:,} others, of up to {duration(longest)}."
        )

    def chrome_trace(self, job: JobMap, summary: list[str]) -> Iterator[str]:
        """A process for each rank, since a rank may have several threads."""
        other = {"job": f"{job.jobid:08x}", "summary": "\n".join(summary), "dropped": self.dropped()}
        yield f'{{"otherData": {json.dumps(other)}, "traceEvents": ['
        for index, track in enumerate(self.tracks):
            vpid = track["vpid"]
            name = f"rank {vpid} on {job.node_of(vpid)['hostname']}"
            own: list[dict[str, object]] = [
                {"ph": "M", "pid": vpid, "name": "process_name", "args": {"name": name}},
                {"ph": "M", "pid": vpid, "name": "process_sort_index", "args": {"sort_index": vpid}},
            ]
            for event in self.events(track):
                call, place = self.labels[event.site]
                details = {"at": place, "bytes": event.bytes, "waiting_us": event.waiting}
                details |= {} if event.culprit is None else {"waited_for_rank": event.culprit}
                own.append(
                    {"ph": "X", "pid": vpid, "tid": event.thread, "name": call, "ts": event.start, "dur": event.length,
                     "args": details}
                )  # fmt: skip
            yield "," * bool(index) + "\n" + json.dumps(own, separators=(",", ":"))[1:-1]
        yield "\n]}\n"
