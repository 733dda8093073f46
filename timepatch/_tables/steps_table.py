"""The steps table: how each step's time divides into stages, and what was read during it."""

from __future__ import annotations

import numpy as np

from timepatch._recording.rows import NODE, ModeChange
from timepatch._recording.stages import STAGES
from timepatch._tables.arrays import FOREVER, NONE, Columns, Flags, Integers, pick, sums
from timepatch._tables.notes import as_columns
from timepatch._tables.operator_calls import traced_steps
from timepatch._tables.packing import MISSING
from timepatch._tables.processes import STAGE
from timepatch._tables.run import Run
from timepatch._tables.schema import CPU_COLUMNS, MODES, READINGS, Reading
from timepatch._tables.segments import innermost_time
from timepatch._tables.timeline import Timeline


def step_columns(run: Run, timeline: Timeline) -> Columns:
    """Times are in nanoseconds, and `loader` is a position among the passes."""
    count = len(timeline.starts)
    table = _stage_times(run, timeline)
    table |= {name: _read(run, timeline, name, reading) for name, reading in READINGS.items()}
    if run.main.has_costs:
        read = table["overhead"]
        table["overhead"] = np.where(read == MISSING, 0, read) + _timer_costs(run, timeline)
    recorded = slice(timeline.recorded.start, timeline.recorded.stop)
    starts, duration = timeline.starts[recorded], (timeline.ends - timeline.starts)[recorded]
    table, other = {name: column[recorded] for name, column in table.items()}, duration
    for stage in set(STAGES).intersection(table):
        table[stage] = table[stage].clip(min=0)
        other = other - table[stage]
        if not table[stage].any():
            del table[stage]
    table["overhead"] = np.minimum(table["overhead"], duration)
    thread = MISSING if timeline.loop_thread is None else timeline.loop_thread
    return {
        **table,
        "step": np.arange(count)[recorded],
        "start": starts,
        "duration": duration,
        "other": other,
        "traced": traced_steps(run, timeline)[recorded].astype(np.int64),
        "mode": _modes(run, starts, starts + duration, table),
        "loader": pick(run.main.request_pass, timeline.steps["first_request"][recorded]),
        "pid": np.full(len(starts), run.snapshot.pid),
        "thread": np.full(len(starts), thread),
        **{name: timeline.steps[name][recorded] for name in CPU_COLUMNS},
    }


def _modes(run: Run, starts: Integers, ends: Integers, stages: Columns) -> Integers:
    """A position in MODES for each step. It is evaluation if its models did nothing but infer."""

    def ran(stage: str) -> Flags:
        return stages.get(stage, np.zeros(len(starts), np.int64)) > 0

    changes = as_columns(ModeChange._fields, run.main.notes.mode_changes)
    first, last = np.searchsorted(changes["start"], [starts, ends])
    to_training = np.append(0, np.cumsum(changes["infers"] == 0))
    infers = pick(changes["infers"], last - 1)
    trains = (infers == 0) | (to_training[last] > to_training[first])
    trains = (trains & ran("forward")) | ran("backward") | ran("optimizer")
    evaluates = (infers == 1) & ran("forward")
    return np.select([trains, evaluates], [MODES.index("train"), MODES.index("eval")], NONE)


def _stage_times(run: Run, timeline: Timeline) -> Columns:
    bounds = np.stack([timeline.starts, timeline.ends])
    uncounted = run.pass_loaders[~run.pass_counts]
    segments = run.main.segments
    is_node = segments.kind == NODE
    stages = run.stages.astype(np.int8)[run.site_of(run.main, np.where(is_node, 0, segments.site))]
    stages[is_node] = STAGE["backward"]
    on_loop = segments.thread == timeline.loop_thread
    on_loop &= ~((stages == STAGE["wait"]) & np.isin(segments.site, uncounted))
    times = {}
    for code in np.flatnonzero(np.bincount(stages[on_loop])):
        chosen = on_loop & (stages == code)
        before, after = innermost_time(segments, chosen, bounds)
        times[STAGES[code]] = after - before
    return times


def _timer_costs(run: Run, timeline: Timeline) -> Integers:
    """The calls' overhead, and the cost round those whose caller is in no step."""
    calls = run.main.calls
    step = timeline.step_of(calls.start, calls.duration)
    cost = calls.overhead + calls.outside * (pick(step, calls.parent) == NONE)
    return sums(step, cost * (calls.thread == timeline.loop_thread), len(timeline.starts))


def _read(run: Run, timeline: Timeline, name: str, reading: Reading) -> Integers:
    starts, ends, read = timeline.starts, timeline.ends, run.main.readings(name)
    step = np.searchsorted(ends, read.time)  # a step's end is part of it
    kept = read.time >= np.append(starts, FOREVER)[step]
    if reading.loop_only:
        kept &= read.thread == timeline.loop_thread
    step, values, column = step[kept], read.value[kept], np.full(len(starts), MISSING)
    if reading.combine == "max":
        np.maximum.at(column, step, values)
    elif reading.combine == "last":
        steps, from_end = np.unique(step[::-1], return_index=True)
        column[steps] = values[::-1][from_end]
    else:
        column[step] = sums(step, values, len(starts))[step]
    return column
