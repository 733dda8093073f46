"""How a whole run divides into set-up, training, evaluation and checkpoints."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from timepatch._analysis.condense import condense
from timepatch._tables.arrays import Flags, Floats, Table, positions, total
from timepatch._tables.schema import Recording


@dataclass(frozen=True)
class Phases:
    """Seconds as measured, from the start of timing to the last thing that was timed.

    A phase that was not seen is None. Starting and stopping a loader count toward its steps' phase.
    """

    set_up: float | None = None  # before the first step; unknown if steps were skipped
    training: float | None = None  # also steps whose mode is not known
    evaluation: float | None = None
    checkpoints: float | None = None
    unexplained: float = 0.0  # between steps, and after the last

    @property
    def total(self) -> float:
        return sum(seconds or 0.0 for seconds in vars(self).values())


def evaluating(steps: Table) -> Flags:
    """Which of these steps are evaluation."""
    return steps.is_among("mode", "eval")


def saves_between_steps(recording: Recording, rank: int, since: float) -> Table:
    """The outermost calls that held up the loop to save a checkpoint, in no step."""
    calls = condense(recording).calls.of_rank(rank)
    saving = calls.is_among("stage", "checkpoint")
    saves = calls.take(saving & np.isnan(calls["worker"]) & np.isnan(calls["step"]))
    saves = saves.take((saves["on_loop_thread"] == 1) & (saves["start"] > since))
    return saves.take(positions(saves["id"], saves["parent"]) < 0)


def run_phases(recording: Recording, rank: int) -> Phases:
    steps = Table.of(recording.steps).of_rank(rank)
    epochs = Table.of(recording.epochs).of_rank(rank)
    steps = steps.take(~np.isnan(steps["start"] + steps["duration"]))
    if not len(steps):
        return Phases()
    steps = steps.take(np.argsort(steps["start"], kind="stable"))
    starts, ends = steps["start"], steps["start"] + steps["duration"]
    saves = saves_between_steps(recording, rank, since=starts[0])

    # A loader starts before its first step, and stops after its last.
    spent = steps["duration"] - np.nan_to_num(steps["checkpoint"])
    first, last = starts[0], np.fmax.reduce(saves["start"] + saves["duration"], initial=ends[-1])
    for began, took, offset in (
        (epochs["start"], epochs["iter_time"], 1),
        (epochs["shutdown_start"], epochs["shutdown_time"], 0),
    ):
        before = np.searchsorted(starts, began + took / 2) - 1
        outside = (began + took / 2 > np.append(ends, -np.inf)[before]) & (before >= 0)
        np.add.at(spent, (before + offset).clip(max=len(steps) - 1)[outside], took[outside])
        last = np.fmax.reduce((began + took)[outside], initial=last)

    is_eval, checkpoints = evaluating(steps), total(steps["checkpoint"]) + total(saves["duration"])
    return Phases(
        set_up=None if steps["step"][0] else float(first),
        training=_seen(spent[~is_eval]),
        evaluation=_seen(spent[is_eval]),
        checkpoints=checkpoints or None,
        unexplained=max(float(last - first) - total(spent) - checkpoints, 0.0),
    )


def _seen(seconds: Floats) -> float | None:
    return total(seconds) if len(seconds) else None
