"""Lay one process's marks over its timed calls, to find each line's own time in each step."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from timepatch._recording import marks as raw
from timepatch._recording.rows import NODE
from timepatch._tables.arrays import (
    NONE,
    Columns,
    Flags,
    Integers,
    drained,
    groups,
    numbered,
    pick,
    positions,
    sums,
)
from timepatch._tables.intervals import containing
from timepatch._tables.segments import Segments

MARK_TYPE = np.dtype(
    [(name, np.int64) for name in ("time", "since", "ours")]
    + [(name, np.int32) for name in ("line", "beneath", "state")]
)
MarkArray = NDArray[np.void]

# What a row of times is about. Its `site` is that of the timed call around it, or NONE. `called`
# is NONE in a row of the line's own time, and otherwise the site of a timed call that it made.
KEYS = ("step", "line", "site", "beneath", "state", "called")
# A loop that was followed for this many marks shows how the rest of its time divides among lines.
_FAIR_SAMPLE = 512
_EARLIEST = np.iinfo(np.int64).min


class StepTimes(NamedTuple):
    """The steps, or a worker's fetches with the step that each was for. Sorted and disjoint."""

    starts: Integers
    ends: Integers
    step: Integers


class ThreadCalls(NamedTuple):
    """One thread's timed calls, in order of start."""

    start: Integers
    end: Integers
    parent: Integers
    site: Integers
    kept: NDArray[np.float64]  # the share of its self time that is not our timers' cost

    @classmethod
    def during(
        cls, span: tuple[int, int], segments: Segments, on_thread: Flags, backward: int
    ) -> ThreadCalls:
        """Autograd's nodes have no site, and are given that of the whole pass."""
        rows = np.flatnonzero(on_thread & (segments.start <= span[1]) & (segments.end >= span[0]))
        # What autograd's own threads ran counts as this thread's, so its rows may lie apart.
        parent = positions(rows, segments.parent[rows])
        site = np.where(segments.kind[rows] == NODE, backward, segments.site[rows]).astype(np.int64)
        return cls(segments.start[rows], segments.end[rows], parent, site, segments.kept[rows])

    def innermost(self, times: Integers) -> Integers:
        # Of edges at one moment, ends come first, the inner before the outer.
        count = len(self.start)
        edges = np.concatenate([self.end[::-1], self.start])
        after = np.concatenate([self.parent[::-1], np.arange(count)])
        lasts = np.concatenate([(self.end > self.start)[::-1], self.end > self.start])
        order = np.flatnonzero(lasts)[np.argsort(edges[lasts], kind="stable")]
        return pick(after[order], np.searchsorted(edges[order], times, side="right") - 1)


def line_times(
    marks: MarkArray, calls: ThreadCalls, steps: StepTimes, span: tuple[int, int]
) -> Columns:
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
    follows_sample = _follows_a_sample(marks)[at]
    in_step = containing(steps.starts, steps.ends, start)

    is_own = (pick(calls.start, call, _EARLIEST) < mark["since"]) & (mark["line"] != raw.NO_LINE)
    site = _site_around(calls, call, steps, in_step)
    is_in_callee = ~is_own & (site != NONE)
    state = np.where(is_in_callee & (mark["state"] == raw.SKIMMED), raw.UNSEEN, mark["state"])
    state[(state == raw.SKIMMED) | (is_in_callee & (state != raw.UNSEEN))] = raw.PLAIN

    time = length * np.append(calls.kept, 1.0)[call]
    time *= _not_ours(marks, at, length, time, is_in_callee)
    table = {
        "step": pick(steps.step, in_step),
        "line": np.where(is_own, mark["line"], raw.NO_LINE),
        "site": site,
        "beneath": np.where(is_in_callee, raw.NO_LINE, mark["beneath"]),
        "state": state,
        "called": np.full(len(start), NONE),
        "time": time.round().astype(np.int64),
        **_totals(mark, start, length, is_own & ~follows_sample, in_step, steps, (first, last)),
    }
    # From the mark that ends a step until the next one, nothing was followed.
    is_paused = (mark["since"] == 0) & (mark["line"] == raw.NO_LINE) & (mark["state"] == raw.PLAIN)
    is_paused &= mark["beneath"] == raw.NO_LINE
    is_kept = (table["step"] != NONE) & ~is_paused
    skimmed = is_kept & is_own & follows_sample
    parts = [
        rows_of(table, is_kept & ~skimmed),
        *_divided_as_followed(table, start, mark["since"], skimmed),
        _calls_made(marks, calls, steps, (first, last)),
    ]
    return added_up(drained(parts), KEYS)


def _site_around(calls: ThreadCalls, call: Integers, steps: StepTimes, step: Integers) -> Integers:
    """The site of each call. A span round whole steps, such as an epoch, counts as none."""
    is_around = (pick(calls.start, call) < pick(steps.starts, step)) & (
        pick(calls.end, call) > pick(steps.ends, step)
    )
    return np.where(is_around, NONE, pick(calls.site, call))


def _follows_a_sample(marks: MarkArray) -> Flags:
    """Which marks skim a loop that had been followed for long enough to stand for the rest."""
    followed = np.arange(len(marks)) - np.searchsorted(marks["time"], marks["since"])
    found: Flags = (marks["state"] == raw.SKIMMED) & (followed >= _FAIR_SAMPLE)
    return found


def _divided_as_followed(
    table: Columns, start: Integers, since: Integers, skimmed: Flags
) -> Iterator[Columns]:
    """Share each skimmed loop's time among the lines that ran in it while it was followed."""
    chosen = np.flatnonzero(skimmed)
    for began, rows in groups(since[chosen]).items():
        rest = added_up(rows_of(table, chosen[rows]), KEYS)
        seen = rows_of(table, np.arange(np.searchsorted(start, began), chosen[rows[0]]))
        is_own = (seen["line"] != raw.NO_LINE) & (seen["site"] == rest["site"][0])
        seen = added_up(rows_of(seen, is_own), ("line",))
        if not seen["time"].any():
            yield rest
            continue
        divided = rows_of(rest, np.repeat(np.arange(len(rest["time"])), len(seen["line"])))
        times = np.outer(rest["time"], seen["time"] / seen["time"].sum()).ravel().astype(np.int64)
        lines = np.tile(seen["line"], len(rest["time"]))
        yield divided | {"line": lines, "time": times, "total": times}


def _calls_made(
    marks: MarkArray, calls: ThreadCalls, steps: StepTimes, span: tuple[int, int]
) -> Columns:
    """A row for each timed call whose line is known, with the call's duration as its `time`."""
    rows = np.flatnonzero((calls.start >= span[0]) & (calls.start < span[1]))
    start, parent = calls.start[rows], calls.parent[rows]
    mark = marks[np.searchsorted(marks["time"], start, side="right") - 1]
    step = containing(steps.starts, steps.ends, start)
    is_known = (step != NONE) & (mark["line"] != raw.NO_LINE)
    is_known &= mark["since"] > pick(calls.start, parent, _EARLIEST)
    # A line that began a whole step earlier, such as `trainer.fit()`, says nothing of one call.
    is_known &= mark["since"] >= pick(2 * steps.starts - steps.ends, step)
    # Where following had stopped before the mark began, any line may have been running.
    followed = marks["time"][marks["state"] != raw.UNSEEN]
    is_known &= (mark["state"] != raw.UNSEEN) | np.isin(mark["since"], followed)
    table = {
        "step": pick(steps.step, step),
        "line": mark["line"],
        "site": _site_around(calls, parent, steps, step),
        "called": calls.site[rows],
        "time": calls.end[rows] - start,
    }
    unused = dict.fromkeys(("beneath", "state", "total", "runs"), np.zeros(len(rows), np.int64))
    return rows_of(table | unused, is_known & (table["step"] != NONE))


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
    in_step: Integers,
    steps: StepTimes,
    span: tuple[int, int],
) -> Columns:
    """Each run of a line lasts from `since` to its last mark's end, whatever it called between."""
    total, runs = np.zeros(len(start), np.int64), np.zeros(len(start), np.int64)
    own = np.flatnonzero(is_own & (in_step != NONE))
    if len(own):
        run = numbered(mark["since"], mark["line"])
        ends = np.full(run.max() + 1, _EARLIEST)
        np.maximum.at(ends, run, start + length)
        # The first piece of each run in each step carries its total.
        rows = own[np.unique(numbered(run[own], in_step[own]), return_index=True)[1]]
        began = np.maximum(mark["since"][rows], steps.starts[in_step[rows]]).clip(min=span[0])
        total[rows] = np.minimum(ends[run[rows]], steps.ends[in_step[rows]]) - began
        runs[rows] = 1
    return {"total": total, "runs": runs}


def rows_of(table: Columns, rows: Integers | Flags) -> Columns:
    return {name: column[rows] for name, column in table.items()}


def keep_rows(table: Columns, rows: Integers | Flags) -> None:
    """In place and a column at a time, so that a long run's table is never held twice."""
    for name, column in table.items():
        table[name] = column[rows]


def added_up(table: Columns, keys: tuple[str, ...]) -> Columns:
    """A row for each distinct value of the keys, with the sums of `time`, `total` and `runs`."""
    group = numbered(*(table[key] for key in keys))
    first = np.unique(group, return_index=True)[1]
    return {key: table[key][first].astype(np.int64) for key in keys} | {
        name: sums(group, table[name], len(first)) for name in ("time", "total", "runs")
    }
