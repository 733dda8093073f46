"""Lay one process's marks over its timed calls, to find each line's own time in each step."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from timepatch._recording import marks as raw
from timepatch._recording.rows import NODE
from timepatch._tables.arrays import NONE, Columns, Flags, Integers, numbered, pick, positions, sums
from timepatch._tables.intervals import containing
from timepatch._tables.segments import Segments

MARK_TYPE = np.dtype(
    [(name, np.int64) for name in ("time", "since", "ours")]
    + [(name, np.int32) for name in ("line", "beneath", "state")]
)
MarkArray = NDArray[np.void]

# What a row of times is about. Its `site` is that of the timed call around it, or NONE.
KEYS = ("step", "line", "site", "beneath", "state")
_EARLIEST = np.iinfo(np.int64).min


class Stretches(NamedTuple):
    """The steps, or a worker's fetches with the step that each was for. Sorted and disjoint."""

    starts: Integers
    ends: Integers
    step: Integers


class Calls(NamedTuple):
    """One thread's timed calls, in order of start."""

    start: Integers
    end: Integers
    parent: Integers
    site: Integers
    kept: NDArray[np.float64]  # the share of its self time that is not our timers' cost

    @classmethod
    def on_thread(cls, segments: Segments | None, thread: int, backward: int) -> Calls:
        """Autograd's nodes have no site, and are given that of the whole pass."""
        if segments is None:
            nothing = np.zeros(0, np.int64)
            return cls(nothing, nothing, nothing, nothing, np.zeros(0))
        rows = np.flatnonzero(segments.thread == thread)
        # What autograd's own threads ran counts as this thread's, so its rows may lie apart.
        parent = positions(rows, segments.parent[rows])
        site = np.where(segments.kind[rows] == NODE, backward, segments.site[rows])
        kept = 1 - segments.overhead[rows] / np.maximum(segments.self_time[rows], 1)
        return cls(segments.start[rows], segments.end[rows], parent, site, kept.clip(0, 1))

    def innermost(self, times: Integers) -> Integers:
        # Of edges at one moment, ends come first, the inner before the outer.
        count = len(self.start)
        edges = np.concatenate([self.end[::-1], self.start])
        after = np.concatenate([self.parent[::-1], np.arange(count)])
        lasts = np.concatenate([(self.end > self.start)[::-1], self.end > self.start])
        order = np.flatnonzero(lasts)[np.argsort(edges[lasts], kind="stable")]
        return pick(after[order], np.searchsorted(edges[order], times, side="right") - 1)


def line_times(marks: MarkArray, calls: Calls, steps: Stretches, span: tuple[int, int]) -> Columns:
    """KEYS, with `time`, `total` and `runs`, for the part of `span` that the marks cover.

    Time inside a timed call that the line made has NO_LINE. The last mark only ends the one before.
    """
    times = marks["time"]
    first, last = max(span[0], times[0]), min(span[1], times[-1])
    edges = np.concatenate([times, calls.start, calls.end, steps.starts, steps.ends, [first, last]])
    edges = np.unique(edges[(edges >= first) & (edges <= last)])
    start, length = edges[:-1], np.diff(edges)
    at = np.searchsorted(times, start, side="right") - 1
    mark, call = marks[at], calls.innermost(start)
    stretch = containing(steps.starts, steps.ends, start)

    is_own = (pick(calls.start, call, _EARLIEST) < mark["since"]) & (mark["line"] != raw.NO_LINE)
    # A span round whole steps, such as an epoch, is not what a line is inside of.
    is_around = (pick(calls.start, call) < pick(steps.starts, stretch)) & (
        pick(calls.end, call) > pick(steps.ends, stretch)
    )
    site = np.where(is_around, NONE, pick(calls.site, call))
    is_in_callee = ~is_own & (site != NONE)
    state = np.where(is_in_callee & (mark["state"] == raw.SKIMMED), raw.UNSEEN, mark["state"])
    state[(state == raw.SKIMMED) | (is_in_callee & (state != raw.UNSEEN))] = raw.PLAIN

    time = length * np.append(calls.kept, 1.0)[call]
    time *= _not_ours(marks, at, length, time, is_in_callee)
    table = {
        "step": pick(steps.step, stretch),
        "line": np.where(is_own, mark["line"], raw.NO_LINE),
        "site": site,
        "beneath": np.where(is_in_callee, raw.NO_LINE, mark["beneath"]),
        "state": state,
        "time": time.round().astype(np.int64),
        **_totals(mark, start, length, is_own, stretch, steps, (first, last)),
    }
    # From the mark that ends a step until the next one, nothing was followed.
    is_paused = (mark["since"] == 0) & (mark["line"] == raw.NO_LINE) & (mark["state"] == raw.PLAIN)
    is_paused &= mark["beneath"] == raw.NO_LINE
    return added_up(rows_of(table, (table["step"] != NONE) & ~is_paused), KEYS)


def _not_ours(
    marks: MarkArray, at: Integers, length: Integers, time: NDArray[np.float64], is_in_callee: Flags
) -> NDArray[np.float64]:
    """The share of each piece of time that is left without our cost during its mark.

    Most of that cost lies round timed calls, so it comes out of the line's own time first.
    """
    count = len(marks)
    # A mark that runs on into the next span takes only this span's part of its cost.
    covered = sums(at, length, count) / np.append(np.diff(marks["time"]), 1).clip(min=1)
    ours = np.append(np.diff(marks["ours"]), 0).clip(min=0) * covered.clip(max=1)
    own = sums(at, time * ~is_in_callee, count)
    return np.where(is_in_callee, 1.0, (1 - ours / np.maximum(own, 1)).clip(min=0)[at])


def _totals(
    mark: MarkArray,
    start: Integers,
    length: Integers,
    is_own: Flags,
    stretch: Integers,
    steps: Stretches,
    span: tuple[int, int],
) -> Columns:
    """Each run of a line lasts from `since` to its last mark's end, whatever it called between."""
    total, runs = np.zeros(len(start), np.int64), np.zeros(len(start), np.int64)
    own = np.flatnonzero(is_own & (stretch != NONE))
    if len(own):
        run = numbered(mark["since"], mark["line"])
        ends = np.full(run.max() + 1, _EARLIEST)
        np.maximum.at(ends, run, start + length)
        # The first piece of each run in each step carries its total.
        rows = own[np.unique(numbered(run[own], stretch[own]), return_index=True)[1]]
        began = np.maximum(mark["since"][rows], steps.starts[stretch[rows]]).clip(min=span[0])
        total[rows] = np.minimum(ends[run[rows]], steps.ends[stretch[rows]]) - began
        runs[rows] = 1
    return {"total": total, "runs": runs}


def rows_of(table: Columns, rows: Integers | Flags) -> Columns:
    return {name: column[rows] for name, column in table.items()}


def added_up(table: Columns, keys: tuple[str, ...]) -> Columns:
    """A row for each distinct value of the keys, with the sums of `time`, `total` and `runs`."""
    group = numbered(*(table[key] for key in keys))
    first = np.unique(group, return_index=True)[1]
    return {key: table[key][first].astype(np.int64) for key in keys} | {
        name: sums(group, table[name], len(first)) for name in ("time", "total", "runs")
    }
