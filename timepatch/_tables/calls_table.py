"""The calls table: every process's calls with their step and batch, in order of start."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from timepatch._recording.rows import NO_KEY
from timepatch._recording.stages import RECOMPUTED, STAGES
from timepatch._tables import schema, slices
from timepatch._tables.arrays import NONE, Integers, inherited, pick
from timepatch._tables.calls import ProcessCalls
from timepatch._tables.labels import as_text
from timepatch._tables.loads import Loads
from timepatch._tables.packing import Packed, as_flags, as_integers, as_seconds
from timepatch._tables.processes import STAGE, Process
from timepatch._tables.run import Run
from timepatch._tables.timeline import Timeline


def calls_table(run: Run, timeline: Timeline, loads: Loads) -> slices.CallSlices:
    """A run can have millions of calls, so they are kept packed, and given out in slices."""
    labeller = _Labeller(run, timeline, loads)
    shown = {process: shown_calls(timeline, loads, process) for process in run.processes}
    order = np.argsort(np.concatenate([calls.start for calls, _ in shown.values()]), kind="stable")
    ids = np.empty_like(order)
    ids[order] = np.arange(len(order))
    if run.snapshot.environment["truncated"]:  # a block of layers has a row, but took no event
        order = order[: run.snapshot.limit]

    own_ids = np.split(ids, np.cumsum([len(load) for _, load in shown.values()]))
    columns = [labeller.columns(p, *shown[p], own_ids[at]) for at, p in enumerate(run.processes)]
    packed = {}
    for of_processes in zip(*columns, strict=True):
        names, values = zip(*of_processes, strict=True)
        packed[names[0]] = Packed(np.concatenate(values)[order])
    texts, count = labeller.texts, len(order)

    def in_slices() -> Iterator[pd.DataFrame]:
        for first in range(0, count, slices.SLICE_ROWS):
            rows = slice(first, first + slices.SLICE_ROWS)
            typed = {name: _typed(name, packed[name][rows], texts) for name in schema.CALLS}
            yield pd.DataFrame(typed, copy=False)

    return in_slices


def shown_calls(
    timeline: Timeline, loads: Loads, process: Process
) -> tuple[ProcessCalls, Integers]:
    """The calls that lie in the recorded steps, and the load that each was part of."""
    calls = process.calls
    load = np.maximum(
        pick(loads.of_fetch[process], process.call_fetch),
        pick(loads.of_request[process], process.call_request),
    )
    middle = calls.start + calls.duration // 2
    in_range = (middle >= timeline.opens) & (middle <= timeline.closes)
    is_shown = np.where(load == NONE, in_range, np.append(loads.shown, False)[load])
    if is_shown.all():
        return calls, load
    calls = copy.copy(calls)
    calls.keep(np.flatnonzero(is_shown))
    return calls, load[is_shown]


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

    def columns(
        self, process: Process, calls: ProcessCalls, load: Integers, ids: Integers
    ) -> Iterator[tuple[str, Integers]]:
        """One at a time, so that each can be packed before the next is made."""
        run, timeline, loads = self._run, self._timeline, self._loads
        yield "id", ids
        yield "parent", pick(ids, calls.parent)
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
        yield from self._what_ran(process, calls)

        yield "consumed", pick(loads.consumed.astype(np.int64), load)
        step = pick(loads.step, load)
        if process is run.main:  # a call of the loop takes the first batch of its step
            in_loop = timeline.step_of(calls.start, calls.duration)
            first_loads = pick(loads.of_request[process], timeline.steps["first_request"])
            step = np.where(load == NONE, in_loop, step)
            load = np.where(load == NONE, pick(first_loads, in_loop), load)
        yield "step", step
        yield "batch", pick(loads.batch, load)
        source = pick(loads.source, load)
        yield "epoch", pick(run.pass_epochs, source)
        if process.worker is not None:  # such as `worker_init_fn`'s work
            source = np.where(source == NONE, process.fetch_pass.max(initial=NONE), source)
        yield "loader", source

    def _what_ran(self, process: Process, calls: ProcessCalls) -> Iterator[tuple[str, Integers]]:
        site = self._run.site_of(process, calls.site)
        yield "name", site * 2 + calls.recomputing
        stage = np.where(calls.is_layer_backward, STAGE["backward"], self._run.stages[site])
        yield "stage", stage
        index = np.where(stage == STAGE["dataset"], calls.index, NO_KEY)
        yield "sample_index", inherited(index, calls.parent, NO_KEY)


def _typed(name: str, values: Integers, texts: dict[str, list[str]]) -> Any:
    dtype = schema.CALLS[name]
    if dtype == schema.SECONDS:
        return as_seconds(values) if name == "start" else as_seconds(values, NONE)
    if dtype == schema.TEXT:
        return as_text(values, texts[name])
    if dtype == schema.FLAG:
        return as_flags(values, NONE)
    return as_integers(values, NO_KEY if name == "sample_index" else NONE)
