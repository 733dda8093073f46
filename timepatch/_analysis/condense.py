"""Read a recording's calls once, and keep a table that is small however long the run.

A short run is kept whole. In a long one, like calls of one step are merged into a row with a
`count`. If that is not enough, only some steps keep their calls: a random few, the slowest and the
first. The others keep their waits, and are marked as not detailed, as if recorded that way.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from timepatch._analysis.calls import levels_of, with_inner
from timepatch._tables.arrays import (
    NONE,
    Flags,
    Floats,
    Integers,
    Table,
    groups,
    inherited,
    numbered,
    positions,
    sums,
)
from timepatch._tables.kept_steps import FIRST_STEPS, RANDOM_PER_SLOW
from timepatch._tables.loop_thread import loop_threads
from timepatch._tables.schema import Recording

# The analysis needs some 800 bytes for each row at its peak, so this holds it to about 30 MB.
MOST_ROWS = 40_000
# Each loop keeps the calls of this many random steps at least, or its means would be rough.
_FEWEST_STEPS = 32
# The share of the steps that stay each time there are too many. Halving would waste the room.
_SHRINK = 0.75
# A call in a step that takes this long is not merged, so that a slow sample keeps its index.
_LONG_CALL = 10e-3
# Calls in no step are merged in runs of this many, which leaves enough rows to judge their noise.
_RUN_OF_STEPLESS = 4096

_TEXTS = ("name", "stage", "device", "loader")
_SHARED = (*_TEXTS, "rank", "step", "consumed", "worker", "pid", "on_loop_thread")
_SUMMED = ("count", "duration", "self_time", "overhead")
_OF_FIRST = ("id", "parent", "start", "device_time", "sample_index")

_Columns = dict[str, Floats]


@dataclass(frozen=True, eq=False)
class Condensed:
    """A recording's calls and steps, as the analysis reads them.

    A row of `calls` stands for `count` calls. Its times are their totals, and its start and sample
    index are the first one's. `self_time` and `duration` are without the cost of our timers, which
    is `overhead` and `overhead_inside` respectively.
    """

    calls: Table
    steps: Table  # those that are not thinned. `detailed` is 0 or 1, and tells what `calls` holds


_condensed: weakref.WeakKeyDictionary[Recording, Condensed] = weakref.WeakKeyDictionary()


def condense(recording: Recording) -> Condensed:
    if recording not in _condensed:
        _condensed[recording] = _read(recording)
    return _condensed[recording]


def step_rows(steps: Table, rank: Floats, step: Floats) -> Integers:
    """The row of `steps` for each pair of rank and step number, or NONE."""
    ranks = max(np.fmax.reduce(each, initial=0) for each in (steps["rank"], rank)) + 1
    keys = steps["step"] * ranks + np.fmax(steps["rank"], 0)
    return positions(keys, step * ranks + np.fmax(rank, 0))


def _read(recording: Recording) -> Condensed:
    steps, threads = Table.of(recording.steps), loop_threads(recording)
    steps = steps.take(steps.codes("thinned") != 1)
    codes: dict[str, dict[str, int]] = {name: {} for name in _TEXTS}
    pieces: list[_Columns] = []
    thinning: _Thinning | None = None
    for part in recording.whole_step_slices():
        pieces.append(_columns(Table.of(part), codes, threads))
        stages = codes["stage"]
        if thinning is not None:
            pieces[-1] = _merged(thinning.taken_on(pieces[-1]), stages)
        elif sum(len(piece["id"]) for piece in pieces) > MOST_ROWS:
            thinning = _Thinning(steps, Table.of(recording.batches), stages)
            pieces = [_merged(thinning.taken_on(piece), stages) for piece in pieces]
        while thinning is not None and thinning.keep_fewer(pieces):
            pieces = [thinning.thinned(piece) for piece in pieces]

    columns = {
        name: np.concatenate([np.zeros(0), *(piece.pop(name) for piece in pieces)])
        for name in (*_SHARED, *_SUMMED, *_OF_FIRST)
    }
    _take_out_overhead(columns)
    detailed = steps["detailed"] != 0
    if thinning is not None:
        detailed &= thinning.kept
    return Condensed(
        calls=Table.from_columns(columns, {name: list(found) for name, found in codes.items()}),
        steps=steps.replace(detailed=detailed.astype(np.float64)),
    )


def _columns(
    calls: Table, codes: dict[str, dict[str, int]], threads: Mapping[int, tuple[int, int]]
) -> _Columns:
    """One slice. Each has categories of its own, so `codes` numbers the texts across them."""
    columns = {"count": np.ones(len(calls)), "on_loop_thread": np.ones(len(calls))}
    for name, found in codes.items():
        shared = [found.setdefault(text, len(found)) for text in calls.labels(name)]
        columns[name] = np.array([*shared, np.nan])[calls.codes(name)]
    for rank, rows in groups(np.maximum(calls.codes("rank"), 0)).items():
        if rank in threads:
            pid, thread = threads[rank]
            here = (calls["pid"][rows] == pid) & (calls["thread"][rows] == float(thread))
            columns["on_loop_thread"][rows] = here
    rest = (name for name in (*_SHARED, *_SUMMED, *_OF_FIRST) if name not in columns)
    return columns | {name: calls[name] for name in rest}


def _merged(calls: _Columns, stages: Mapping[str, int]) -> _Columns:
    """One row for the calls that are alike, and ran inside calls that are alike."""
    size = len(calls["id"])
    if not size:
        return calls
    row, parent = np.arange(size), positions(calls["id"], calls["parent"])
    kind = numbered(
        *(calls[name] for name in _SHARED),
        np.where(_needed_singly(calls, parent, stages), row, NONE),
        np.where(np.isnan(calls["step"]), row // _RUN_OF_STEPLESS, NONE),
        np.where(parent == NONE, calls["parent"], np.nan),  # a parent in another slice
    )
    first = row.copy()  # for each call, the first one that it is merged with
    for level in levels_of(parent):
        above = np.where(parent[level] == NONE, NONE, first[parent[level]])
        alike = numbered(kind[level], above)
        first[level] = level[positions(alike, alike)]
    kept = np.flatnonzero(first == row)
    merged = {name: column[kept] for name, column in calls.items()}
    inside = parent[kept] != NONE
    merged["parent"][inside] = calls["id"][first[parent[kept][inside]]]
    return merged | {name: sums(first, calls[name], size)[kept] for name in _SUMMED}


def _needed_singly(calls: _Columns, parent: Integers, stages: Mapping[str, int]) -> Flags:
    """The calls whose own start, length or sample matters to some question."""
    long = (calls["duration"] >= _LONG_CALL) & ~np.isnan(calls["step"])
    # A sample may be read and then transformed, in calls side by side.
    of_long_sample = np.isin(calls["sample_index"], calls["sample_index"][long])
    waiting = [stages[stage] for stage in ("wait", "sync", "to_device") if stage in stages]
    # Its children may follow in the next slice, and must then find it by its id.
    unfinished = calls["start"] + calls["duration"] >= calls["start"].max()
    single: Flags = long | of_long_sample | np.isin(calls["stage"], waiting) | unfinished
    if "communication" in stages:  # their order tells how often gradients are exchanged an update
        is_backward = calls["stage"] == stages.get("backward")
        single |= is_backward & ~np.append(is_backward, False)[parent]
        single |= calls["stage"] == stages.get("optimizer")
    return single | ~np.isnan(calls["device_time"])


class _Thinning:
    """Chooses the steps that keep their calls, and fewer of them when asked."""

    def __init__(self, steps: Table, batches: Table, stages: Mapping[str, int]) -> None:
        self._steps, self._stages = steps, stages
        loaded = step_rows(steps, batches["rank"], batches["step"])
        fetching = sums(loaded, batches["fetch_time"], len(steps))
        # Seeded, so that one recording always gives one report. Chance has no rhythm that could
        # fall in with a periodic stall.
        chance = np.random.default_rng(0).random(len(steps)) + (steps["detailed"] == 0)
        # Each loop's steps stand in a queue, and those in its first `_places` places are kept.
        self._place = np.zeros(len(steps))
        for rows in groups(numbered(steps["rank"], steps["loader"])).values():
            slowest = np.minimum(_order(-steps["duration"][rows]), _order(-fetching[rows]))
            self._place[rows] = np.minimum(_order(chance[rows]), RANDOM_PER_SLOW * slowest)
            self._place[rows[:FIRST_STEPS]] = 0
        self._place[steps["traced"] == 1] = 0
        self._places = int(self._place.max(initial=0)) + 1

    @property
    def kept(self) -> Flags:
        kept: Flags = self._place < self._places
        return kept

    def taken_on(self, calls: _Columns) -> _Columns:
        """New calls, thinned as far as the earlier ones. They carry their step's place."""
        step = step_rows(self._steps, calls["rank"], calls["step"])
        return self.thinned(calls | {"place": np.append(self._place, np.nan)[step]})

    def keep_fewer(self, pieces: Iterable[_Columns]) -> bool:
        """Keep fewer steps if these calls are too many, and say whether it did."""
        rows = sum(int((piece["place"] < self._places).sum()) for piece in pieces)
        if rows <= MOST_ROWS or self._places <= _FEWEST_STEPS:
            return False
        self._places = max(int(self._places * _SHRINK), _FEWEST_STEPS)
        return True

    def thinned(self, calls: _Columns) -> _Columns:
        """The same calls, but only the waits of steps that are not kept."""
        dropped, wait = calls["place"] >= self._places, self._stages.get("wait", NONE)
        if not dropped.any():
            return calls
        size, parent = len(dropped), positions(calls["id"], calls["parent"])
        stays = dropped & (calls["stage"] == wait) & np.isnan(calls["worker"])
        # What ran inside a wait becomes that wait's own time.
        into = inherited(np.where(stays | ~dropped, np.arange(size), NONE), parent, NONE)
        rows = np.flatnonzero(stays | ~dropped)
        thinned = {name: column[rows] for name, column in calls.items()}
        for name in ("self_time", "overhead"):
            whole = sums(into, calls[name], size)[rows]
            thinned[name] = np.where(stays[rows], whole, thinned[name])
        return thinned


def _order(values: Floats) -> Integers:
    """The place of each value among them, from 0 for the least."""
    return np.argsort(np.argsort(values, kind="stable"))


def _take_out_overhead(calls: _Columns) -> None:
    own = np.clip(np.nan_to_num(calls["overhead"]), 0.0, np.nan_to_num(calls["self_time"]))
    inside = with_inner(own, positions(calls["id"], calls["parent"]))
    calls["overhead"], calls["overhead_inside"] = own, inside
    calls["self_time"] = calls["self_time"] - own
    calls["duration"] = np.maximum(calls["duration"] - inside, 0.0)
