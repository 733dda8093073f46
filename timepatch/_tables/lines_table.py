"""The lines table: what each of the user's lines took in each step."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator
from typing import Any, Generic, TypeVar

import numpy as np
import pandas as pd

from timepatch._recording.marks import IN_LIBRARY, NO_LINE, OUTSIDE, UNSEEN, WATCHED, SourceLine
from timepatch._recording.stages import LAYER_STAGES, LOADING
from timepatch._tables import schema
from timepatch._tables.arrays import FOREVER, NONE, Columns, Flags, Integers, drained, pick, sums
from timepatch._tables.column_types import assembled
from timepatch._tables.labels import as_text
from timepatch._tables.line_times import (
    MARK_TYPE,
    MarkArray,
    StepTimes,
    ThreadCalls,
    added_up,
    keep_rows,
    line_times,
    rows_of,
)
from timepatch._tables.loads import Loads
from timepatch._tables.memory import line_memory, rises_of
from timepatch._tables.notes import integers
from timepatch._tables.packing import MISSING, as_flags, as_integers, as_seconds
from timepatch._tables.processes import Process
from timepatch._tables.run import Run
from timepatch._tables.timeline import Timeline
from timepatch._tables.unseen_lines import with_estimates

Key = TypeVar("Key", bound=Hashable)

_BACKWARD, _BACKWARD_NAME = -2, "torch.autograd.backward"  # stands for the site of a hook's node
# A library is named if it took this share of the runs in which calls were timed, and if those runs
# were not far quicker than the line's others.
_MOST_OF_IT, _TYPICAL = 0.5, 0.25
_CALLS_AT_ONCE = 1 << 14  # laying marks over a call takes most of a kilobyte for a moment
_NAMED_INSIDE = (*LOADING, *LAYER_STAGES, "backward", "wait")  # stages


class _Numbers(Generic[Key]):
    """Numbers things alike in all processes."""

    def __init__(self) -> None:
        self.known: dict[Key, int] = {}

    def of(self, keys: list[Key]) -> Integers:
        return integers([self.known.setdefault(key, len(self.known)) for key in keys])


def lines_table(run: Run, timeline: Timeline, loads: Loads) -> pd.DataFrame:
    lines, libraries, names = _Numbers[SourceLine](), _Numbers[str](), _Numbers[str]()
    parts: dict[bool, list[Columns]] = {False: [], True: []}
    rises = []
    for process in run.processes:
        if not process.notes.marks:
            continue
        notes = process.notes
        line = np.concatenate([[NO_LINE], lines.of(notes.source_lines) + 1, [OUTSIDE]])
        state = np.append(np.arange(IN_LIBRARY), libraries.of(notes.libraries) + IN_LIBRARY)
        rises.append(rises_of(run, timeline, loads, process, line))
        for times in _times_of(run, timeline, loads, process):
            for column in ("site", "called"):
                sites, which = np.unique(times[column], return_inverse=True)
                name = names.of([_name(process, site) for site in sites.tolist()])
                times[column] = np.where(sites == NONE, NONE, name)[which]
            times["line"], times["beneath"] = line[times["line"]], line[times["beneath"]]
            times["state"] = state[times["state"]]
            parts[process is not run.main].append(times)
    tables = [
        _added_by_line(chunks, in_worker, len(lines.known) + 1)
        for in_worker, chunks in parts.items()
        if chunks
    ]
    if not tables:
        return schema.conform({}, schema.LINES)
    times = drained(tables)
    keep_rows(times, np.argsort(times["step"], kind="stable"))
    sources, source = list(lines.known), times["line"] - 1
    is_own = times["called"] == NONE
    own_time = times["time"] * is_own
    memory = line_memory(times | {"line": np.where(is_own, times["line"], NONE)}, rises)
    columns = {
        "rank": as_integers(np.full(len(source), run.snapshot.environment["rank"])),
        "step": as_integers(times["step"]),
        "in_worker": as_flags(times["in_worker"]),
        "file": as_text(source, [each.file for each in sources]),
        "line": as_integers(integers([each.line for each in sources])[source]),
        "function": as_text(source, [each.function for each in sources]),
        "code": _texts(source, [each.code for each in sources]),
        "context": _texts(source, [each.context for each in sources]),
        "inside": as_text(times["site"], list(names.known)),
        "library": as_text(times["library"], list(libraries.known)),
        "self_time": as_seconds(own_time),
        "total_time": as_seconds(np.maximum(times["total"], own_time)),
        "called": as_text(times["called"], list(names.known)),
        "called_time": as_seconds(np.where(is_own, MISSING, times["time"])),
        "memory": as_integers(memory["rise"]),
        "memory_kept": as_integers(memory["kept"]),
        "memory_on_device": as_flags(memory["on_device"]),
        "memory_estimated": as_flags(memory["estimated"]),
    }
    return assembled(columns, schema.LINES, len(source))


def _added_by_line(chunks: list[Columns], in_worker: bool, count: int) -> Columns:
    """A row for each line in each step, and for each thing that it called. Empties `chunks`."""
    times = drained(chunks)
    made = rows_of(times, times["called"] != NONE)
    keep_rows(times, times["called"] == NONE)
    library = _libraries(times, count)
    times = drained([with_estimates(times), made])
    keep_rows(times, times["line"] != NO_LINE)
    times = added_up(times, ("step", "line", "site", "called"))
    in_workers = np.broadcast_to(int(in_worker), len(times["step"]))
    return times | {"library": library[times["line"]], "in_worker": in_workers}


def _texts(source: Integers, texts: list[str | None]) -> Any:
    has_text = np.array([text is not None for text in texts], bool)
    return as_text(np.where(has_text[source], source, NONE), [text or "" for text in texts])


def _name(process: Process, site: int) -> str:
    if site < 0:
        return _BACKWARD_NAME
    return process.source.site(site).name


def _times_of(run: Run, timeline: Timeline, loads: Loads, process: Process) -> Iterator[Columns]:
    threads = process.notes.marks
    if process is run.main:
        recorded = np.array(timeline.recorded, np.int64)
        steps = StepTimes(timeline.starts[recorded], timeline.ends[recorded], recorded)
        threads = {key: marks for key, marks in threads.items() if key == timeline.loop_thread}
    else:
        order = np.argsort(process.fetches["start"], kind="stable")
        step = pick(loads.step, loads.of_fetch[process][order])
        steps = StepTimes(process.fetches["start"][order], process.fetches["end"][order], step)
    for thread, marks in threads.items():
        yield from _times_on(process, thread, np.frombuffer(bytes(marks), MARK_TYPE), steps)


def _times_on(
    process: Process, thread: int, marks: MarkArray, steps: StepTimes
) -> Iterator[Columns]:
    """One span of time after another. Calls in which no line has been seen are left out: most
    layers have none of the user's.
    """
    times = np.maximum.accumulate(marks["time"])
    segments = process.segments
    on_thread = segments.thread == thread
    cuts = np.sort(segments.start[on_thread])[_CALLS_AT_ONCE::_CALLS_AT_ONCE].tolist()
    with_lines = np.array([NONE])
    for span in itertools.pairwise([0, *cuts, FOREVER]):
        first, last = np.searchsorted(times, span, side="right")
        during = slice(np.searchsorted(steps.ends, span[0]), np.searchsorted(steps.starts, span[1]))
        some, those = marks[max(first - 1, 0) : last + 1], StepTimes(*(c[during] for c in steps))
        if len(some) > 1 and len(those.step):
            calls = ThreadCalls.during(span, segments, on_thread, _BACKWARD)
            table = line_times(some, calls, those, span)
            with_lines = np.union1d(with_lines, table["site"][table["line"] != NO_LINE])
            yield rows_of(table, np.isin(table["site"], with_lines) & _is_kept(process, table))


def _is_kept(process: Process, table: Columns) -> Flags:
    """Of the calls that lines made, not those inside a layer or a loader: they have their names."""
    sites = [site for site in np.unique(table["site"]).tolist() if site >= 0]
    named = [site for site in sites if process.source.site(site).stage in _NAMED_INSIDE]
    is_inside = np.isin(table["site"], [*named, _BACKWARD])
    kept: Flags = (table["called"] == NONE) | ~is_inside
    return kept


def _libraries(times: Columns, count: int) -> Integers:
    """For each line, the library in which it was seen to spend most of its time, or NONE."""
    line, state = times["line"], times["state"]
    is_watched, is_seen = state >= WATCHED, state != UNSEEN
    watched = sums(line, times["time"] * is_watched, count)
    per_watched_run = watched / sums(line, times["runs"] * is_watched, count).clip(min=1)
    runs = sums(line, times["runs"] * is_seen, count).clip(min=1)
    is_typical = per_watched_run >= _TYPICAL * sums(line, times["time"] * is_seen, count) / runs
    found = np.full(count, NONE)
    for each in np.unique(state[state >= IN_LIBRARY]).tolist():
        in_it = sums(line, times["time"] * (state == each), count)
        found[is_typical & (in_it > _MOST_OF_IT * watched)] = each - IN_LIBRARY
    return found
