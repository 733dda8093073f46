"""Divide a recording into loops: the steps that one rank took over one loader in one mode."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from timepatch._analysis.calls import Calls
from timepatch._analysis.condense import condense, step_rows
from timepatch._analysis.phases import evaluating
from timepatch._tables.arrays import (
    NONE,
    Floats,
    Integers,
    Table,
    groups,
    inherited,
    pick,
    positions,
    sums,
    total,
)
from timepatch._tables.schema import Recording

# A call that is this many times longer than any step is a span around many, such as an epoch.
_AROUND_STEPS = 2
# A loader is restarted if this many passes were each left after at most this many batches.
_LEAST_RESTARTS, _FEW_BATCHES = 4, 8


@dataclass(frozen=True, eq=False)
class RecordedLoop:
    """One loop's rows. The steps and batches are as measured, with our own cost still in them."""

    recording: Recording  # all of it, for the tables that are not divided among the loops
    rank: int
    name: str | None  # that of its steps' loader, marked if training uses that loader too
    loader: str | None  # that loader, or one zipped with it that is waited for longer
    environment: Mapping[str, Any]  # this rank's
    steps: Table
    all_steps: Table  # as recorded, with those that a long monitored run has thinned
    batches: Table  # this loader's, in order, unconsumed ones included
    epochs: Table
    calls: Table

    @property
    def mode(self) -> str | None:
        """Either "train" or "eval", or None where that is not known."""
        if np.isnan(self.steps["mode"]).all():
            return None
        return "eval" if evaluating(self.steps).all() else "train"

    @property
    def settings(self) -> Mapping[str, Any]:
        return (self.environment.get("loaders") or {}).get(self.loader) or {}

    @property
    def lead(self) -> int:
        """The batches by which a framework reads ahead of the loop."""
        return int((self.environment.get("read_ahead") or {}).get(self.loader) or 0)

    @cached_property
    def workers(self) -> int:
        counts = self.epochs["workers"][~np.isnan(self.epochs["workers"])]
        if len(counts):
            return int(counts[-1])
        seen = int(self.batches.codes("worker").max(initial=NONE)) + 1
        return int(self.settings.get("num_workers") or seen)

    @property
    def cores(self) -> float | None:
        usable: float | None = (self.environment.get("cores") or {}).get("usable")
        return usable

    @property
    def torch_threads(self) -> int:
        return torch_threads(self.environment)

    @property
    def accelerators(self) -> list[str]:
        devices = self.calls.labels("device")
        used = np.flatnonzero(np.bincount(self.calls.codes("device") + 1)[1:])
        return sorted(devices[code] for code in used if devices[code] != "cpu")

    @cached_property
    def epoch_length(self) -> int | None:
        """In batches: the loader's length, or how many a full pass was seen to give."""
        if length := self.settings.get("batches_per_epoch"):
            return int(length)
        complete = self.epochs["epoch"][self.epochs["exhausted"] == 1]
        numbers = self.batches.codes("batch")[np.isin(self.batches["epoch"], complete)]
        return int(numbers.max(initial=-1)) + 1 or None

    @property
    def is_restarted(self) -> bool:
        """Whether new iterators keep being made, though the old ones have most of an epoch left."""
        left = self.epochs["epoch"][self.epochs["exhausted"] == 0]
        if len(left) < max(_LEAST_RESTARTS, len(self.epochs) / 2):
            return False
        used = np.isin(self.batches["epoch"], left) & (self.step_of_batch >= 0)
        most = min(_FEW_BATCHES, (self.epoch_length or np.inf) / 2)
        return bool(0 < np.count_nonzero(used) / len(left) <= most)

    @cached_property
    def step_of_call(self) -> Integers:
        return positions(self.steps["step"], self.calls["step"])

    @cached_property
    def step_of_batch(self) -> Integers:
        return positions(self.steps["step"], self.batches["step"])


def recorded_loops(recording: Recording, prefer: str | None) -> list[RecordedLoop]:
    """`prefer` chooses among zipped loaders."""
    condensed = condense(recording)
    steps, calls = condensed.steps, _in_steps_of_waits(condensed.calls)
    batches, epochs = Table.of(recording.batches), Table.of(recording.epochs)
    all_steps = Table.of(recording.steps)
    is_thinned = len(steps) < len(all_steps)
    steps = steps.take(~np.isnan(steps["duration"]))
    batches = batches.take(np.lexsort((batches["batch"], batches["epoch"])))
    loaders = sorted({*steps.labels("loader"), *batches.labels("loader")})
    key_of_step, key_of_batch = _loop_keys(steps, loaders), _loop_keys(batches, loaders)

    loop_of_step = 2 * key_of_step + evaluating(steps)

    if is_thinned:
        all_steps_of = groups(2 * _loop_keys(all_steps, loaders) + evaluating(all_steps))

    def by_loop(table: Table) -> dict[int, Integers]:
        return groups(pick(loop_of_step, step_rows(steps, table["rank"], table["step"])))

    def named(key: int) -> str | None:
        code = key % (len(loaders) + 1)
        return loaders[code - 1] if code else None

    calls_of, used_by = by_loop(calls), by_loop(batches)
    batches_of, epochs_of = groups(key_of_batch), groups(_loop_keys(epochs, loaders))
    loops, nothing = [], np.zeros(0, dtype=np.int64)
    steps_of, trains = groups(loop_of_step), not evaluating(steps).all()
    for number, rows in steps_of.items():
        key, used = number // 2, used_by.get(number, nothing)
        waited = batches["wait_time"][used]
        waits = {
            source: np.inf if prefer and named(source) == prefer else total(waited[some])
            for source, some in groups(key_of_batch[used]).items()
        }
        source, rank = max(waits, key=waits.__getitem__, default=key), key // (len(loaders) + 1)
        own_batches = batches_of.get(source, nothing) if named(source) else nothing
        own_epochs = epochs_of.get(source, nothing) if named(source) else nothing
        # Where one loader serves both modes, a pass that only the other used is left to it.
        others = used_by.get(number ^ 1, nothing)
        others = others[key_of_batch[others] == source]
        theirs = np.setdiff1d(batches["epoch"][others], batches["epoch"][used])
        own_batches = own_batches[~np.isin(batches["epoch"][own_batches], theirs)]
        own_epochs = own_epochs[~np.isin(epochs["epoch"][own_epochs], theirs)]
        name = named(key)
        if number % 2 and (number - 1 in steps_of or (name is None and trains)):
            name = f"{name} (evaluation)" if name else "evaluation"
        passes = epochs.take(own_epochs)
        if is_thinned:  # a pass's start-up is known only if its first batch was kept
            begun = batches["epoch"][own_batches[batches["batch"][own_batches] == 0]]
            is_seen = np.isin(passes["epoch"], begun)
            times = ("iter_time", "shutdown_time")
            passes = passes.replace(**{t: np.where(is_seen, passes[t], np.nan) for t in times})
        loop = RecordedLoop(
            recording=recording,
            rank=rank,
            name=name,
            loader=named(source),
            environment=recording.environment_of(rank),
            steps=steps.take(rows),
            all_steps=all_steps.take(all_steps_of[number]) if is_thinned else steps.take(rows),
            batches=batches.take(own_batches),
            epochs=passes,
            calls=_within(calls.take(calls_of.get(number, nothing)), steps["duration"][rows].max()),
        )
        loops.append(loop)
    return loops


def _in_steps_of_waits(table: Table) -> Table:
    """A framework that reads ahead loads a batch inside an earlier step's wait, and delays that."""
    calls, rows = Calls(table), np.arange(len(table))
    is_wait = calls.outermost(calls.in_stage("wait")) & ~calls.in_worker & ~np.isnan(table["step"])
    wait = inherited(np.where(is_wait, rows, NONE), calls.parent, NONE)
    return table.replace(step=table["step"][np.where(wait == NONE, rows, wait)])


def with_own_waits(loop: RecordedLoop) -> RecordedLoop:
    """The same loop, in which each step's duration holds the wait for its own batch.

    Steps are recorded by the clock, but a trainer that accumulates gradients may take all of an
    update's batches in its first step.
    """
    steps, calls = loop.steps, Calls(loop.calls)
    waits = np.flatnonzero(calls.outermost(calls.in_stage("wait")) & calls.in_loop)
    ours = loop.calls["overhead_inside"][waits]
    took = loop.calls["duration"][waits] + ours
    middle, own = loop.calls["start"][waits] + took / 2, loop.step_of_call[waits]
    by_clock = np.searchsorted(steps["start"], middle) - 1
    ends = steps["start"] + steps["duration"]
    early = (by_clock >= 0) & (by_clock < own) & (middle < ends[by_clock])
    if not early.any():
        return loop

    def moved(column: str, times: Floats) -> Floats:
        gained, lost = (sums(step[early], times[early], len(steps)) for step in (own, by_clock))
        return np.maximum(steps[column] + gained - lost, 0.0)

    steps = steps.replace(duration=moved("duration", took), overhead=moved("overhead", ours))
    return replace(loop, steps=steps)


def _within(calls: Table, longest_step: float) -> Table:
    """A span around a whole epoch starts in one step, but is no part of it."""
    around = calls["duration"] / calls["count"] > _AROUND_STEPS * longest_step
    return calls.take(~(around & np.isnan(calls["worker"])))


def _loop_keys(table: Table, loaders: list[str]) -> Integers:
    """A number for each row's rank and loader. Loaders are matched between tables by name."""
    codes = {name: code for code, name in enumerate(loaders, 1)}
    shared = np.array([*(codes.get(name, 0) for name in table.labels("loader")), 0])
    ranks = np.maximum(table.codes("rank"), 0)
    keys: Integers = ranks * (len(loaders) + 1) + shared[table.codes("loader")]
    return keys


def torch_threads(environment: Mapping[str, Any]) -> int:
    return int((environment.get("threads") or {}).get("torch") or 1)
