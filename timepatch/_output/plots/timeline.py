"""Draw the timeline: the main process above its workers, and a line from each batch to its use."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from timepatch._output.plots.drawing import COLOURS, GREY, LITERAL, finish, label, say, unit_for
from timepatch._output.plots.lanes import (
    LOADING,
    START_STOP,
    UNUSED,
    TimelineView,
    coarsened,
    view_of,
)
from timepatch._tables.schema import Recording

_FILLS = {**COLOURS, START_STOP: "#b04a5a", LOADING: "#4db6a8", UNUSED: "#d5d8dc"}
_HALF_HEIGHT = 0.3  # of a bar, in lanes
_BAR_BUDGET = 6000  # over all lanes; it bounds the size of the page
_LEAST_CELLS, _MOST_CELLS = 20, 1500  # across a lane: enough to show a pattern, up to a pixel each
_MOST_LINES = 200  # more would hide the bars behind them
_DIGIT_WIDTH, _NUMBER_MARGIN = 0.0105, 0.004  # as shares of the picture's width
_NUMBER_INK, _LINE_INK = "#111111", "#777d85"
_READY = "ready, until taken"


def draw_timeline(axes: Axes, recording: Recording, ranks: Sequence[int]) -> float:
    """Returns the height in inches that the picture needs."""
    views = [view for rank in ranks if (view := view_of(recording, rank)) is not None]
    if not views:
        say(axes, "Nothing was recorded")
        return 1.0
    side_by_side = len(views) > 1
    longest = max(view.end - view.start for view in views) or 1e-6
    factor, unit = unit_for(longest if side_by_side else views[0].end)
    lanes = sum(len(view.lanes) for view in views)
    cells = min(_MOST_CELLS, max(_BAR_BUDGET // lanes, _LEAST_CELLS))
    painter = _Painter(axes, factor, longest, cells)
    names: list[str] = []
    for view in views:
        painter.paint(view, top=len(names), origin=view.start if side_by_side else 0.0)
        prefix = f"rank {view.rank} " if recording.environment["world_size"] > 1 else ""
        names += [prefix + label(lane.name, 30) for lane in view.lanes]

    left = 0.0 if side_by_side else views[0].start
    axes.set_xlim(left * factor, (left + longest * 1.005) * factor)
    axes.set_ylim(lanes - 0.5, -0.6)
    axes.set_yticks(range(lanes), names, **LITERAL)
    axes.tick_params(axis="y", length=0)
    axes.ticklabel_format(axis="x", useOffset=False, style="plain")
    axes.spines["left"].set_visible(False)
    clock = "on each rank's own clock" if side_by_side else "since timing began"
    axes.set_xlabel(f"{unit} {clock}")
    legend = painter.legend()
    finish(axes, _title(views, recording), legend)
    return max(1.0 + 0.42 * lanes, 0.8 + 0.21 * len(legend))


def _title(views: Sequence[TimelineView], recording: Recording) -> str:
    first, title = views[0], "Timeline"
    if len(first.steps) < first.steps_in_run:
        numbers = first.steps["step"]
        title += f" of steps {numbers.min():,} to {numbers.max():,} ({first.steps_in_run:,} in all)"
    ranks = len(recording.environment.get("ranks", ()))
    return f"{title}, {len(views)} of {ranks} ranks" if len(views) < ranks else title


class _Painter:
    """Draws each rank's lanes onto one pair of axes, and remembers what the legend needs."""

    def __init__(self, axes: Axes, factor: float, width: float, cells: int) -> None:
        self._axes, self._factor, self._width, self._cells = axes, factor, width, cells
        self._origin = 0.0
        self._kinds: set[str] = set()
        self._has_lines = False

    def paint(self, view: TimelineView, top: int, origin: float) -> None:
        self._origin = origin
        batches = sum(len(lane.bars) for lane in view.lanes if "taken" in lane.bars)
        for row, lane in enumerate(view.lanes, start=top):
            bars = coarsened(lane.bars, view.start, view.end, self._cells)
            bars = bars.assign(end=bars["end"].clip(upper=view.end))
            self._bars(bars.assign(start=bars["start"].clip(lower=view.start)), row)
            if "taken" in bars and batches <= _MOST_LINES:
                self._lines(bars[bars["taken"] <= view.end], row, top)
        starts = self._x(view.steps["start"])
        self._axes.vlines(starts, top - _HALF_HEIGHT - 0.14, top - _HALF_HEIGHT, GREY, linewidth=1)

    def legend(self) -> dict[str, Artist]:
        entries: dict[str, Artist] = {
            kind: Patch(facecolor=fill, edgecolor=GREY, linewidth=0, hatch=_hatch(kind))
            for kind, fill in _FILLS.items()
            if kind in self._kinds
        }
        if self._has_lines:
            entries[_READY] = Line2D([], [], color=_LINE_INK, linewidth=1)
        return entries

    def _x(self, seconds: pd.Series[float]) -> np.ndarray:
        return (seconds.to_numpy(dtype=float) - self._origin) * self._factor

    def _bars(self, bars: pd.DataFrame, row: int) -> None:
        self._kinds.update(bars["kind"])
        unused = bars["kind"] == UNUSED
        low, high = row - _HALF_HEIGHT, row + _HALF_HEIGHT
        for part, hatch in ((bars[~unused], None), (bars[unused], _hatch(UNUSED))):
            if part.empty:
                continue
            spans = zip(self._x(part["start"]), self._x(part["end"]), strict=True)
            shapes = PolyCollection(
                [[(a, low), (b, low), (b, high), (a, high)] for a, b in spans],
                facecolors=[_FILLS.get(kind, GREY) for kind in part["kind"]],
                edgecolors=GREY if hatch else "#1d6f66",
                linewidths=0.6 if "taken" in bars else 0,
                hatch=hatch,
                zorder=2,
            )
            self._axes.add_collection(shapes)
        self._numbers(bars.dropna(subset="batch"), row)

    def _numbers(self, bars: pd.DataFrame, row: int) -> None:
        for start, end, batch in bars[["start", "end", "batch"]].to_numpy(dtype=float):
            number = f"{batch:.0f}"
            if end - start > self._width * (_NUMBER_MARGIN + _DIGIT_WIDTH * len(number)):
                middle = ((start + end) / 2 - self._origin) * self._factor
                self._axes.text(
                    middle, row, number, ha="center", va="center", size=8, color=_NUMBER_INK
                ).set_clip_on(True)

    def _lines(self, bars: pd.DataFrame, row: int, main_row: int) -> None:
        ends = zip(self._x(bars["end"]), self._x(bars["taken"]), strict=True)
        lines = [[(a, row - _HALF_HEIGHT), (b, main_row + _HALF_HEIGHT)] for a, b in ends]
        if lines:
            drawn = LineCollection(lines, colors=_LINE_INK, linewidths=0.8, label=_READY, zorder=3)
            self._axes.add_collection(drawn)
            self._has_lines = True


def _hatch(kind: str) -> str | None:
    return "////" if kind == UNUSED else None
