"""What the root shows and writes once it has the whole job's tally."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pyrte.daemon.profile import summary
from pyrte.daemon.profile.timeline import Timeline
from pyrte.daemon.traffic import entries_in, write_report
lazy from pyrte.daemon.profile.page import page

if TYPE_CHECKING:
    from collections.abc import Callable

    from pyrte.jobmap import JobMap
    from pyrte.options import Options
    from pyrte.wire.profiles import Tally
    from pyrte.wire.records import PathReport


def report(
    tally: Tally | None, job: JobMap, paths: dict[int, list[PathReport]], options: Options, command: list[str],
    say: Callable[[str], object],
) -> None:  # fmt: skip
    if tally is None:
        say("pyrte: there is no profile, because no rank ran MPI on pyrte's own engine\n")
        return
    lines = summary.lines(tally, job.size)
    say("pyrte: " + "".join(f"{line}\n" for line in lines))
    if options.profile_file is None:
        return
    timeline = Timeline(tally)
    if options.wants_profile_page:
        write_report(options.profile_file, page(job, command, lines, timeline, entries_in(job, paths)))
    else:
        write_report(options.profile_file, timeline.chrome_trace(job, lines))
    say(f"pyrte: wrote {options.profile_file}. {timeline.dropped()}".rstrip() + "\n")
