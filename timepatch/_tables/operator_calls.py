"""The tables of operator calls and kernels, from the traces among a recorder's notes."""

from __future__ import annotations

import numpy as np
import pandas as pd

from timepatch._recording.operators import (
    TEXT_FIELDS,
    DeviceEvent,
    HostEvent,
    LineEvent,
    OperatorTrace,
)
from timepatch._recording.stages import LAYER_STAGES, STAGES
from timepatch._tables.arrays import NONE, Columns, Flags, Integers, inherited, pick
from timepatch._tables.flops import with_flops
from timepatch._tables.intervals import containing, enclosing
from timepatch._tables.labels import as_text
from timepatch._tables.operator_events import operator_tables
from timepatch._tables.packing import as_integers
from timepatch._tables.processes import STAGE
from timepatch._tables.run import Run
from timepatch._tables.schema import KERNELS, OPERATOR_CALLS, conform
from timepatch._tables.slices import stacked
from timepatch._tables.timeline import Timeline

# The profiler's clock may be off by a microsecond or two. So we ask what was running this many
# nanoseconds after an operator began.
_WELL_INSIDE = 5_000


def traced_steps(run: Run, timeline: Timeline) -> Flags:
    """Which steps the profiler ran in. It starts just before one, unless that proves to be none."""
    traced = np.zeros(len(timeline.starts), bool)
    for trace in run.main.notes.traces:
        traced |= (timeline.starts < trace.end) & (
            (timeline.starts >= trace.start) | (timeline.ends > trace.end)
        )
    return traced


def operator_calls_and_kernels(run: Run, timeline: Timeline) -> tuple[pd.DataFrame, pd.DataFrame]:
    calls, kernels = [conform({}, OPERATOR_CALLS)], [conform({}, KERNELS)]
    following = 0
    for trace in run.main.notes.traces:
        own_calls, own_kernels = _tables_of(trace, run, timeline)
        # A monitored run is built a part at a time, so ids count from the trace's microsecond.
        first = max((trace.start - run.snapshot.start) // 1000, following)
        following = first + len(own_calls)
        ids = {name: own_calls[name] + first for name in ("id", "parent", "forward")}
        calls.append(own_calls.assign(**ids))
        kernels.append(own_kernels.assign(launch=own_kernels["launch"] + first))
    return conform(stacked(calls), OPERATOR_CALLS), conform(stacked(kernels), KERNELS)


def _tables_of(
    trace: OperatorTrace, run: Run, timeline: Timeline
) -> tuple[pd.DataFrame, pd.DataFrame]:
    host = _unpacked(trace.host, HostEvent._fields, trace.offset)
    moments = host["start"] + np.minimum(host["duration"] // 2, _WELL_INSIDE)
    step = _whole_step_at(moments, trace, timeline)
    host = {name: column[step != NONE] for name, column in host.items()}
    moments, step = moments[step != NONE], step[step != NONE]

    # Autograd's threads work for the loop. Any other, which only calls the driver, does not.
    is_operator = np.array([text == "operator" for text in trace.texts], bool)[host["kind"]]
    moments = np.where(is_operator | (host["thread"] == trace.thread), moments, NONE)
    lines = _unpacked(trace.lines, LineEvent._fields, trace.offset)
    line = np.searchsorted(np.maximum.accumulate(lines["start"]), moments, side="right") - 1
    stage, layer = _timed_calls_at(moments, trace, run, timeline)
    host_events = _frame(host | {"file": pick(lines["file"], line)}, trace, run).assign(
        step=step,
        line=as_integers(pick(lines["line"], line), NONE),
        stage=as_text(stage, STAGES),
        layer=as_text(layer, [site.name for site in run.sites]),
    )
    device = _unpacked(trace.device, DeviceEvent._fields, trace.offset)
    device_events = _frame(device, trace, run).assign(bytes=as_integers(device["bytes"], NONE))
    calls, kernels = operator_tables(host_events, device_events)
    return with_flops(calls), kernels[kernels["launch"].notna()]


def _unpacked(events: bytes, fields: tuple[str, ...], offset: int) -> Columns:
    rows = np.frombuffer(events, np.int64).reshape(-1, len(fields))
    columns = dict(zip(fields, rows.T, strict=True))
    return columns | {"start": columns["start"] + offset}


def _frame(events: Columns, trace: OperatorTrace, run: Run) -> pd.DataFrame:
    texts = {name: as_text(events[name], trace.texts) for name in TEXT_FIELDS & events.keys()}
    frame = pd.DataFrame(events | texts | {"start": events["start"] - run.snapshot.start})
    return frame.assign(rank=run.snapshot.environment["rank"])


def _whole_step_at(moments: Integers, trace: OperatorTrace, timeline: Timeline) -> Integers:
    step = containing(timeline.starts, timeline.ends, moments)
    began = pick(timeline.starts, step)
    is_whole = (began >= trace.start) & (began < trace.whole_until)
    is_recorded = (step >= timeline.recorded.start) & (step < timeline.recorded.stop)
    return np.where(is_whole & is_recorded, step, NONE)


def _timed_calls_at(
    moments: Integers, trace: OperatorTrace, run: Run, timeline: Timeline
) -> tuple[Integers, Integers]:
    """The stage of the innermost timed call at each moment, and the site of the innermost layer."""
    calls = _timed_calls(trace, run, timeline)
    count = len(calls["start"])
    start, end = np.append(calls["start"], moments), np.append(calls["end"], moments)
    order = np.lexsort((-end, start))
    around = np.empty(len(start), np.int64)
    around[order] = pick(order, enclosing(np.zeros_like(start), start[order], end[order]))
    is_layer = np.isin(run.stages[calls["site"]], [STAGE[name] for name in LAYER_STAGES])
    stage, layer = (
        inherited(np.append(known, np.full(len(moments), NONE)), around, NONE)[count:]
        for known in (calls["stage"], np.where(is_layer, calls["site"], NONE))
    )
    return stage, layer


def _timed_calls(trace: OperatorTrace, run: Run, timeline: Timeline) -> Columns:
    """Those of the loop's thread during the trace. Autograd's own numbers explain backward."""
    calls = run.main.calls
    end = calls.start + calls.duration
    kept = (calls.thread == timeline.loop_thread) & ~calls.is_layer_backward
    kept &= (calls.start <= trace.end) & (end >= trace.start)
    site = run.site_of(run.main, calls.site[kept])
    stage = np.where(calls.recomputing[kept], STAGE["backward"], run.stages[site])
    return {"start": calls.start[kept], "end": end[kept], "site": site, "stage": stage}
