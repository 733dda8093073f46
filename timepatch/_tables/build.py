"""Build the tables of a recording from a recorder's snapshot."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from timepatch._recording.rows import Snapshot
from timepatch._tables import schema
from timepatch._tables.arrays import NONE, Columns, Integers, positions
from timepatch._tables.calls_table import calls_table, shown_calls
from timepatch._tables.column_types import assembled
from timepatch._tables.events import events_table, exchanges_table, layers_table
from timepatch._tables.kernel_times import with_kernel_times
from timepatch._tables.labels import as_text, with_labels
from timepatch._tables.lines_table import lines_table
from timepatch._tables.loads import Loads
from timepatch._tables.memory import worker_memory
from timepatch._tables.notes import integers
from timepatch._tables.operator_calls import operator_calls_and_kernels
from timepatch._tables.packing import MISSING, as_flags, as_integers, as_seconds
from timepatch._tables.run import Run
from timepatch._tables.schema import CPU_COLUMNS, Recording
from timepatch._tables.steps_table import step_columns
from timepatch._tables.timeline import Timeline

_INSTANTS = ("start", "fetch_start", "wait_start", "shutdown_start")


def build(snapshot: Snapshot) -> Recording:
    run = Run(snapshot)
    timeline = Timeline(run)
    loads = Loads(run, timeline)
    operator_calls, kernels = operator_calls_and_kernels(run, timeline)
    steps = _table(run, step_columns(run, timeline), schema.STEPS)
    lines, environment = lines_table(run, timeline, loads), build_environment(run)
    for process in run.processes:
        del process.segments  # only steps and lines need them, and the calls need their room
    recording = Recording(
        environment=environment,
        batches=_table(run, _batches(run, loads), schema.BATCHES),
        steps=steps,
        epochs=_table(run, _epochs(run, loads), schema.EPOCHS),
        events=events_table(run, timeline, loads),
        layers=layers_table(run),
        lines=lines,
        operator_calls=operator_calls,
        kernels=kernels,
        exchanges=exchanges_table(run, timeline, loads),
        calls=calls_table(run, timeline, loads),
    )
    return with_kernel_times(recording)


def build_environment(run: Run) -> dict[str, Any]:
    environment = run.snapshot.environment.copy()
    environment.pop("layers", None)  # they have a table
    names, loaders = {run.sites[site].loader for site in run.loaders}, environment["loaders"]
    environment["loaders"] = {name: loaders[name] for name in loaders if name in names}
    unseen = _unseen_insides(run, _sites_called(run))
    environment["not_measured"] = unseen | environment["not_measured"]
    labelled: dict[str, Any] = with_labels(environment)
    return labelled


def _sites_called(run: Run) -> set[int]:
    counts = {process: ~process.calls.recomputing for process in run.processes}
    if run.snapshot.skip:  # what ran only in the skipped steps doesn't count
        timeline = Timeline(run)
        loads = Loads(run, timeline)
        for process in counts:
            counts[process] &= shown_calls(timeline, loads, process)
    return {
        site
        for process, own in counts.items()
        for site in run.site_of(process, np.unique(process.calls.site[own])).tolist()
    }


def _unseen_insides(run: Run, called: set[int]) -> dict[str, str]:
    """Models that ran, and have layers that were to be timed, none of which was called."""
    seen, layers = {run.sites[site].name for site in called}, defaultdict(list)
    for site in run.sites:
        if site.stage == "forward":
            layers[site.name.partition(".")[0]].append(site.name in seen)
    reason = "none of its layers was called: it may be compiled, or run as one fused operation"
    return {
        f"{root}.*": reason
        for root, ran in layers.items()
        if root in seen and len(ran) > 1 and sum(ran) == 1
    }


def _table(run: Run, columns: Columns, types: Mapping[str, str]) -> pd.DataFrame:
    """From whole numbers: times in nanoseconds, and `loader` as a position among the passes."""
    typed = {"rank": as_integers(np.full(len(columns["loader"]), run.snapshot.environment["rank"]))}
    while columns:
        name, values = columns.popitem()
        if name == "loader":
            typed[name] = as_text(values, run.pass_names)
        elif name == "mode":
            typed[name] = as_text(values, schema.MODES)
        elif name in _INSTANTS:
            typed[name] = as_seconds(_since(np.array(run.snapshot.start), values))
        elif types[name] == schema.SECONDS:
            typed[name] = as_seconds(values)
        else:
            typed[name] = as_flags(values) if types[name] == schema.FLAG else as_integers(values)
    return assembled(typed, types, len(typed["rank"]))


def _since(start: Integers, end: Integers) -> Integers:
    return np.where((start == MISSING) | (end == MISSING), MISSING, end - start)


def _batches(run: Run, loads: Loads) -> Columns:
    rows = np.flatnonzero(loads.shown & loads.is_batch)
    numbers = {"batch": loads.batch, "worker": loads.worker, "step": loads.step}
    fetch_start, wait_start = loads.fetched("start")[rows], loads.requested("start")[rows]
    return {
        "loader": loads.source[rows],
        "epoch": run.pass_epochs[loads.source[rows]],
        **{name: np.where(each == NONE, MISSING, each)[rows] for name, each in numbers.items()},
        "consumed": loads.consumed[rows].astype(np.int64),
        **{name: loads.fetched(name)[rows] for name in ("samples", "tensors", *CPU_COLUMNS)},
        "bytes": loads.fetched("size")[rows],
        "fetch_start": fetch_start,
        "fetch_time": _since(fetch_start, loads.fetched("end")[rows]),
        "wait_start": wait_start,
        "wait_time": _since(wait_start, loads.requested("end")[rows]),
        "overhead": loads.overhead()[rows],
        **{name: column[rows] for name, column in worker_memory(run, loads).items()},
    }


def _epochs(run: Run, loads: Loads) -> Columns:
    shown = set(run.pass_keys[np.unique(loads.source[loads.shown & loads.is_batch])].tolist())
    passes = [source for key, source in run.passes.items() if key in shown]
    notes = [process.notes for process in run.processes]
    exhausted = {end.pass_key for each in notes for end in each.pass_ends if end.exhausted}
    noted = {note.pass_key: note for each in notes for note in each.shutdowns}
    shutdowns = [noted.get(source.key) for source in passes]
    starts = integers([source.start for source in passes])
    return {
        "loader": positions(run.pass_keys, integers([source.key for source in passes])),
        "epoch": integers([source.epoch for source in passes]),
        "start": starts,
        "iter_time": _since(starts, integers([source.end for source in passes])),
        "workers": integers([source.workers for source in passes]),
        "fresh_workers": integers([source.fresh_workers for source in passes]),
        "exhausted": integers([source.key in exhausted for source in passes]),
        "shutdown_start": integers([note.start if note else None for note in shutdowns]),
        "shutdown_time": integers([note.end - note.start if note else None for note in shutdowns]),
    }
