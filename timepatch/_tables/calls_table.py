"""The calls table: every process's calls with their step and batch, in order of start."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from timepatch._recording.rows import NO_KEY
from timepatch._recording.stages import RECOMPUTED, STAGES
from timepatch._tables import schema, slices
from timepatch._tables.arrays import NONE, Flags, Integers, Narrow, inherited, pick, pick_position
from timepatch._tables.labels import as_text
from timepatch._tables.loads import Loads
from timepatch._tables.packing import Packed, as_flags, as_integers, as_seconds
from timepatch._tables.processes import STAGE, Process
from timepatch._tables.run import Run
from timepatch._tables.timeline import Timeline


def calls_table(run: Run, timeline: Timeline, loads: Loads) -> slices.CallSlices:
    """A run can have millions of calls, so they are kept packed, and given out in slices."""
    labeller = _Labeller(run, timeline, loads)
    ids, count = _ids(run, timeline, loads)
    columns = [labeller.columns(process, own_ids) for process, own_ids in ids.items()]
    column = np.empty(count + 1, np.int64)  # NONE writes to the spare place at the end
    if run.snapshot.environment["truncated"]:  # a block of layers has a row, but took no event
        count = min(count, run.snapshot.limit)
    packed = {}
    for _ in schema.CALLS:  # every process yields each of these columns, in the same order
        for own_ids, own_columns in zip(ids.values(), columns, strict=True):
            name, column[own_ids] = next(own_columns)
        packed[name] = Packed(column[:count])
    texts = labeller.texts

    def in_slices() -> Iterator[pd.DataFrame]:
        for first in range(0, count, slices.SLICE_ROWS):
            rows = slice(first, first + slices.SLICE_ROWS)
            typed = {name: _typed(name, packed[name][rows], texts) for name in schema.CALLS}
            yield pd.DataFrame(typed, copy=False)

    return in_slices


def shown_calls(timeline: Timeline, loads: Loads, process: Process) -> Flags:
    """Which calls lie in the recorded steps."""
    middle = process.calls.start + process.calls.duration // 2
    in_range = (middle >= timeline.opens) & (middle <= timeline.closes)
    load = _load_of_calls(loads, process)
    return np.where(load == NONE, in_range, np.append(loads.shown, False)[load])


def _load_of_calls(loads: Loads, process: Process) -> Narrow:
    load: Narrow = np.maximum(
        pick_position(loads.of_fetch[process], process.call_fetch),
        pick_position(loads.of_request[process], process.call_request),
    )
    return load


def _ids(run: Run, timeline: Timeline, loads: Loads) -> tuple[dict[Process, Narrow], int]:
    """Each call's row in the table, or NONE if it is not shown, and the number of rows."""
    is_shown = np.concatenate([shown_calls(timeline, loads, p) for p in run.processes])
    order = np.argsort(np.concatenate([p.calls.start for p in run.processes]), kind="stable")
    order = order[is_shown[order]]
    ids = np.full(len(is_shown), NONE, np.int32)
    ids[order] = np.arange(len(order))
    cuts = np.cumsum([len(process.calls.start) for process in run.processes[:-1]], dtype=int)
    return dict(zip(run.processes, np.split(ids, cuts), strict=True)), len(order)


class _Labeller:
    """Gives the columns of a process's calls as whole numbers. Text is a position in `texts`."""

    def __init__(self, run: Run, timeline: Timeline, loads: Loads) -> None:
        self._run, self._timeline, self._loads = run, timeline, loads
        self._words = sorted({word for p in run.processes for word in p.words} - {""})
        self.texts = {
            "name": [site.name + suffix for site in run.sites for suffix in ("", RECOMPUTED)],
            "stage": list(STAGES),
            "loader": run.pass_names,
            **dict.fromkeys(("device", "error"), self._words),
        }
        # A process of a pool, or a lone one, is numbered as if it were a worker.
        strangers = [p for p in run.processes[1:] if p.worker is None]
        self._workers = {p: NONE if p.worker is None else p.worker for p in run.processes}
        self._workers |= {process: number for number, process in enumerate(strangers)}

    def columns(self, process: Process, ids: Narrow) -> Iterator[tuple[str, Integers]]:
        """One at a time, so that each can be packed before the next is made."""
        run, calls = self._run, process.calls
        yield from self._what_for(process)  # first, since it takes the most room
        yield from self._what_ran(process, ids != NONE)
        yield "id", ids
        yield "parent", pick_position(inherited(ids, calls.parent, NONE), calls.parent)
        yield "start", calls.start - run.snapshot.start
        for name in ("duration", "self_time", "device_time", "thread"):
            yield name, getattr(calls, name)
        yield "overhead", calls.overhead if process.has_costs else np.full(len(ids), NONE)
        yield "worker", np.broadcast_to(self._workers[process], len(ids))
        yield "pid", np.broadcast_to(run.pids[process], len(ids))
        yield "rank", np.broadcast_to(run.snapshot.environment["rank"], len(ids))
        words = np.array([NONE] + [self._words.index(word) for word in process.words[1:]])
        yield "device", words[calls.device]
        yield "error", words[calls.error]

    def _what_for(self, process: Process) -> Iterator[tuple[str, Integers]]:
        run, timeline, loads, calls = self._run, self._timeline, self._loads, process.calls
        load = _load_of_calls(loads, process)
        yield "consumed", pick(loads.consumed.astype(np.int64), load)
        if process is run.main:  # a call of the loop takes the first batch of its step
            step: Narrow = timeline.step_of(calls.start, calls.duration).astype(np.int32)
            yield "step", np.where(load == NONE, step, pick_position(loads.step, load))
            first_loads = pick(loads.of_request[process], timeline.steps["first_request"])
            np.copyto(load, pick_position(first_loads, step), where=load == NONE)
            del step
        else:
            yield "step", pick(loads.step, load)
        yield "batch", pick(loads.batch, load)
        source = pick_position(loads.source, load)
        yield "epoch", pick(run.pass_epochs, source)
        if process.worker is not None:  # such as `worker_init_fn`'s work
            source = np.where(source == NONE, process.fetch_pass.max(initial=NONE), source)
        yield "loader", source

    def _what_ran(self, process: Process, is_shown: Flags) -> Iterator[tuple[str, Integers]]:
        calls = process.calls
        site = self._run.site_of(process, calls.site)
        yield "name", site * 2 + calls.recomputing
        stage: Narrow = self._run.stages.astype(np.int8)[site]
        stage[calls.is_layer_backward] = STAGE["backward"]
        yield "stage", stage
        has_index = is_shown & (stage == STAGE["dataset"]) & (calls.key != NO_KEY)
        giver: Narrow = np.where(has_index, np.arange(len(stage), dtype=np.int32), NONE)
        giver = inherited(giver, calls.parent, NONE)
        yield "sample_index", np.where(giver == NONE, NO_KEY, calls.key[giver])


def _typed(name: str, values: Integers, texts: dict[str, list[str]]) -> Any:
    dtype = schema.CALLS[name]
    if dtype == schema.SECONDS:
        return as_seconds(values) if name == "start" else as_seconds(values, NONE)
    if dtype == schema.TEXT:
        return as_text(values, texts[name])
    if dtype == schema.FLAG:
        return as_flags(values, NONE)
    return as_integers(values, NO_KEY if name == "sample_index" else NONE)
