"""Sharing a terminal between ranks that redraw their last lines, as progress bars and prompts do.

Finished lines scroll. What a rank may still redraw stays below them, and is erased and drawn again when another rank
writes. While only one rank has such rows, its bytes pass unchanged. This module does no input or output.
"""

from __future__ import annotations

import re
from collections.abc import Callable

CONTROLS = re.compile(rb"(\r*\n|\r|\x1b\[\d{0,4}[AF]|\x1b\[2K|\x1b\[\?[\d;]+[hl])")
ESCAPES = re.compile(rb"\x1b\[[0-?]*[ -/]*[@-~]")
CUT_OFF = re.compile(rb"\x1b(\[[0-?]{0,32})?\Z")  # an escape sequence whose end is yet to come
ERASE_ROW, ERASE_BELOW, PLAIN = b"\x1b[2K", b"\r\x1b[J", b"\x1b[0m"
NO_WRAP, WRAP = b"\x1b[?7l", b"\x1b[?7h"
HIDE_CURSOR, SHOW_CURSOR = b"\x1b[?25l", b"\x1b[?25h"
REDRAWS_WITHIN = 2.0  # seconds after which a rank is no longer expected to go back to its earlier rows
MOST_ROWS = 500  # of one rank, that it can go back to
MOST_NEW_ROWS = 20  # that are taken for a bar's before it has gone back to them
MOST_LAYERS = 8  # of text, drawn over each other in a row


def _width(text: bytes) -> int:
    return len(ESCAPES.sub(b"", text).decode(errors="replace"))


def _up(rows: int) -> bytes:
    return b"\x1b[%dA" % rows if rows > 0 else b""


class Region:
    """One writer's last rows, each as the bytes that draw it."""

    def __init__(self) -> None:
        self.rows = [b""]
        self.cursor = 0  # its row
        self.cut_off = b""
        self.modes = b""  # the last write's changes to the whole terminal, such as hiding the cursor
        self.grew_upwards = False  # in the last write, into rows that are not its own
        self._returned = False  # to the start of the cursor's row
        self._hides_cursor = False  # as rich does while it has a bar
        self._reach = 0  # how many rows above the last it redraws
        self._went_up = 0.0

    @property
    def is_bar(self) -> bool:
        return self._returned or self._hides_cursor or self._reach > 0

    @property
    def has_open_line(self) -> bool:
        """Whether it has begun a line that it will finish, rather than redraw."""
        return not self.is_bar and _width(self.rows[-1]) > 0

    def feed(self, data: bytes, now: float) -> None:
        self.modes, self.grew_upwards, went_up = b"", False, False
        for index, piece in enumerate(CONTROLS.split(data)):
            if index % 2 == 0:
                self.rows[self.cursor] += piece
            elif piece.endswith(b"\n"):
                self.cursor, self._returned = self.cursor + 1, False
                self.rows += [b""] * (self.cursor == len(self.rows))
                self._reach += self._hides_cursor and self._reach < MOST_NEW_ROWS
            elif piece == b"\r":
                self._return()
            elif piece == ERASE_ROW:
                self.rows[self.cursor] = b""
            elif piece.endswith((b"A", b"F")):
                self._go_up(min(int(piece[2:-1] or 1), MOST_ROWS), now)
                went_up = True
            else:
                self.modes += piece
                if piece in (HIDE_CURSOR, SHOW_CURSOR):
                    self._hides_cursor, self._reach, self._went_up = piece == HIDE_CURSOR, 0, now
        if not (went_up or self._returned or self._hides_cursor) and _width(self.rows[self.cursor]):
            self._reach *= self.cursor < len(self.rows) - 1  # ordinary text below a bar, such as a question, ends it

    def _return(self) -> None:
        """Keep only what still shows from under the newest text."""
        *older, newest = self.rows[self.cursor].split(b"\r")
        width = _width(newest)
        layers = [layer for layer in older if _width(layer) > width] + [newest] * bool(newest)
        self.rows[self.cursor] = b"\r".join([*layers[-MOST_LAYERS:], b""])
        self._returned = True

    def _go_up(self, count: int, now: float) -> None:
        if self._hides_cursor and self.cursor == len(self.rows) - 1:  # now it shows how tall the bar is
            self._reach = 0
        missing = max(count - self.cursor, 0)
        self.rows[:0] = [b""] * missing
        self.grew_upwards |= missing > 0
        self.cursor += missing - count
        self._reach, self._went_up = max(self._reach, len(self.rows) - 1 - self.cursor), now
        self._return()

    def take_finished(self, now: float, spare: int = 0) -> bytes:
        """Remove the rows that will not be redrawn, but for the last `spare` of them."""
        if now - self._went_up > REDRAWS_WITHIN and self.cursor == len(self.rows) - 1:
            self._reach = 0
        count = max(min(self.cursor, len(self.rows) - 1 - self._reach) - spare, 0)
        finished = b"".join(row + b"\n" for row in self.rows[:count])
        del self.rows[:count]
        self.cursor -= count
        if not (spare or self.is_bar or self.has_open_line):  # at most a change of colour
            finished, self.rows = finished + self.rows[0], [b""]
        return finished

    def close(self) -> bytes:
        """Finish every row. Returns what brings the cursor below them."""
        down = b"\n" * (len(self.rows) - 1 - self.cursor + (_width(self.rows[-1]) > 0))
        self.feed(down, 0)
        self._returned, self._hides_cursor, self._reach = False, False, 0
        return down


class Screen:
    """Each method returns the bytes for the terminal."""

    def __init__(self, height: Callable[[], int], clock: Callable[[], float]) -> None:
        self._height, self._clock = height, clock
        self._regions: dict[int, Region] = {}  # by writer
        self._front: int | None = None  # the writer whose region alone is shown, and has the cursor
        self._shown = 0  # without a front: how many rows of several regions end at the cursor
        self.prompt: int | None = None  # the writer that the user is typing to. It hides the others' regions.

    def has_open_line(self, writer: int) -> bool:
        """If so, the caller must let it finish that line before another writes."""
        return self.prompt is None and writer == self._front and self._regions[writer].has_open_line

    def write(self, writer: int, data: bytes, final: bool = False) -> bytes:
        now = self._clock()
        if not self._regions:
            self._front = writer
        region = self._regions.setdefault(writer, Region())
        data, region.cut_off = region.cut_off + data, b""
        if cut := CUT_OFF.search(data, max(len(data) - 40, 0)):
            data, region.cut_off = data[: cut.start()], cut[0]
        if writer != self._front:
            return self._write_behind(writer, data, final, now)
        row = region.cursor
        region.feed(data, now)
        if region.grew_upwards:  # the rows up there are others' lines
            return region.modes + self._redraw(_up(row) + ERASE_BELOW, writer, final, now)
        if final:
            data += region.close()
            region.take_finished(now)
            del self._regions[writer]
            self._front = None
        elif len(self._regions) == 1 or writer == self.prompt or self.has_open_line(writer):
            region.take_finished(now, spare=MOST_ROWS)
            return data
        return data + self._redraw(self._erase(now), writer, False, now)

    def _write_behind(self, writer: int, data: bytes, final: bool, now: float) -> bytes:
        region = self._regions[writer]
        region.feed(data, now)
        if self.prompt is not None and self.prompt == self._front and not final and b"\n" not in data:
            return b""
        return region.modes + self._redraw(self._erase(now), writer, final, now)

    def _erase(self, now: float) -> bytes:
        if self._front is None:
            return _up(self._shown - 1) + ERASE_BELOW if self._shown else b""
        region = self._regions[self._front]
        region.take_finished(now)  # the terminal has them already
        return _up(region.cursor) + ERASE_BELOW if region.rows != [b""] else b""

    def _redraw(self, erasure: bytes, writer: int, final: bool, now: float) -> bytes:
        if final:
            self._regions[writer].close()
        finished = b"".join(region.take_finished(now) for region in self._regions.values())
        self._regions = {
            name: region
            for name, region in sorted(self._regions.items())
            if region.is_bar or region.rows != [b""] or (region.cut_off and not (final and name == writer))
        }
        return erasure + finished + self._draw(writer)

    def _draw(self, writer: int) -> bytes:
        regions, self._front, self._shown = self._regions, None, 0
        if self.prompt is not None:
            self._front = self.prompt if self.prompt in regions else None
        elif writer in regions and regions[writer].has_open_line:
            self._front = writer
        elif len(regions) == 1 and next(iter(regions.values())).is_bar:
            (self._front,) = regions
        elif regions:
            # Each row must take one line of the terminal, and all must fit, or they could not be erased again.
            rows = [row for region in regions.values() for row in region.rows if _width(row)][: self._height() - 1]
            self._shown = len(rows)
            return NO_WRAP + b"\n".join(row + PLAIN for row in rows) + WRAP
        if self._front is None:
            return b""
        region = regions[self._front]
        below = len(region.rows) - 1 - region.cursor
        return b"\n".join(region.rows) + (_up(below) + b"\r" + region.rows[region.cursor] if below else b"")
