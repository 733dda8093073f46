"""A loop's steps: which of them are steady, and how long they take."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd

from timepatch._analysis.device.estimates import with_device_work
from timepatch._analysis.events import events_of
from timepatch._analysis.noise import error_of_mean
from timepatch._analysis.overhead import without_overhead
from timepatch._analysis.recorded import RecordedLoop
from timepatch._analysis.rises import Rise, find_rise
from timepatch._tables.arrays import Flags, Floats, mean, median, sums

# Compiling, autotuning and allocating are over by then. Later slow steps are part of the job.
_MOST_WARM_UP_STEPS = 5
# A warm-up step is this many times the usual one, and longer by more than a scheduler's hiccup.
_WARM_UP_RATIO, _WARM_UP_SECONDS = 1.5, 1e-3
# It is also this many times the slowest later step, or its slowness may be one that recurs.
_BEYOND_RECURRING = 1.3
# Among this many later steps, a single slow one is taken for a hiccup and not for a recurrence.
_STEPS_TO_FORGIVE_ONE = 8


class LoopSteps:
    """Every time is as it would be without our own timers.

    Means leave out warm-up steps, traced steps and worker start-up, which a long run hardly feels.
    """

    def __init__(self, recorded: RecordedLoop) -> None:
        self.recording, self.mode = recorded.recording, recorded.mode
        self.rank, self.name, self.loader = recorded.rank, recorded.name, recorded.loader
        self.environment, self.settings = recorded.environment, recorded.settings
        self.cores, self.accelerators = recorded.cores, recorded.accelerators
        self.torch_threads = recorded.torch_threads
        self.workers, self.epochs = recorded.workers, recorded.epochs
        self.epoch_length, self.is_restarted = recorded.epoch_length, recorded.is_restarted
        self.step_of_call, self.step_of_batch = recorded.step_of_call, recorded.step_of_batch
        self.all_steps = recorded.all_steps  # as measured; a long run's `steps` are only some
        recorded, self.device = with_device_work(recorded)
        corrected = without_overhead(recorded, self.device)
        self.steps, self.batches = corrected.steps, corrected.batches
        self.calls, self.waits = corrected.calls, corrected.waits
        self.measured_batches = recorded.batches
        self.measured_durations = corrected.measured_durations
        if self.is_restarted:  # its workers' start-up is then part of the steady state
            startup, nothing = self.waits.startup, np.zeros(len(self.batches))
            self.measured_durations = self.measured_durations + self.of_batches(startup)
            starved = self.waits.starved + startup
            self.waits = replace(self.waits, startup=nothing, launch=nothing, starved=starved)
        self.detailed: Flags = self.steps["detailed"] == 1  # has its layers and samples
        self.durations: Floats = self.steps["duration"] - self.of_batches(self.waits.startup)
        self.traced: Flags = self.steps["traced"] == 1  # torch's profiler ran in it
        # A file of that profiler's has no other steps to judge by.
        counted = np.flatnonzero(~self.traced | self.traced.all())
        self.warm_up = _warm_up_steps(self.own_work[counted])
        self.warming: Flags = np.isin(np.arange(len(self.steps)), counted[: self.warm_up])
        self.steady: Flags = np.isin(np.arange(len(self.steps)), counted[self.warm_up :])
        self.steady_steps = len(counted) - self.warm_up
        self.steady_calls: Flags = np.append(self.steady, False)[self.step_of_call]
        self.steady_batches: Flags = np.append(self.steady, False)[self.step_of_batch]
        self.step_time = self.per_step(self.durations)

    def events(self, kind: str) -> pd.DataFrame:
        """This rank's events of one kind, whichever step they are in."""
        return events_of(self.recording, self.rank, kind)

    def events_in_steps(self, kind: str) -> pd.DataFrame:
        events = self.events(kind)
        return events[events["step"].isin(self.steps.codes("step"))]

    def of_batches(self, values: Floats) -> Floats:
        """Values of batches, added up for each step."""
        return sums(self.step_of_batch, values, len(self.steps))

    def per_step(self, values: Floats) -> float:
        """The mean of one value for each step."""
        return mean(values[self.steady])

    @cached_property
    def own_work(self) -> Floats:
        """What each step took in the main process, not counting waits for workers."""
        calls = self.calls
        waited = self.of_batches(self.batches["wait_time"]) if self.workers else 0.0
        zipped = calls.in_stage("wait") & calls.in_loop & ~calls.of_loader(self.loader)
        # Every step keeps its waits, so there is nothing to estimate.
        waited += sums(self.step_of_call[zipped], calls.table["self_time"][zipped], len(self.steps))
        return self.steps["duration"] - waited

    @cached_property
    def rise(self) -> Rise | None:
        """Among the steady steps, if they turn slower at once."""
        return find_rise(self.durations[self.steady], max(self.workers, 1))

    @property
    def after_rise(self) -> Flags:
        first = np.flatnonzero(self.steady)[self.rise.first] if self.rise else len(self.steps)
        return np.arange(len(self.steps)) >= first

    @property
    def overhead(self) -> float:
        """How much longer our timers made a step than `step_time`."""
        return max(self.per_step(self.measured_durations - self.durations), 0.0)

    @property
    def step_error(self) -> float:
        return error_of_mean(self.durations[self.steady], self.workers)


def _warm_up_steps(work: Floats) -> int:
    """How many steps at the start were slow in a way that later ones were not."""
    most = min(_MOST_WARM_UP_STEPS, len(work) // 3)
    later = np.sort(work[most:])
    usual = median(later)
    recurring = later[-2] if len(later) >= _STEPS_TO_FORGIVE_ONE else later[-1]
    slow = work[:most] > max(
        _WARM_UP_RATIO * usual, usual + _WARM_UP_SECONDS, _BEYOND_RECURRING * recurring
    )
    return int(np.argmin(np.append(slow, False)))
