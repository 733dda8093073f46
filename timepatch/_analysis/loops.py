"""A loop is the steps that one rank took over one loader. Everything is judged loop by loop."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd

from timepatch._analysis.detail import Detail
from timepatch._analysis.device import device_work
from timepatch._analysis.noise import error_of_mean
from timepatch._analysis.overhead import without_overhead
from timepatch._analysis.recorded import RecordedLoop, recorded_loops
from timepatch._analysis.rises import Rise, find_rise
from timepatch._tables.arrays import (
    Flags,
    Floats,
    Integers,
    known,
    mean,
    median,
    ratio,
    sums,
    total,
)
from timepatch._tables.schema import Recording

UNTIMED = "(not timed)"
OUR_COST = "(timepatch)"
STILL_QUEUED = "(still queued on the device)"

# Compiling, autotuning and allocating are over by then. Later slow steps are part of the job.
_MOST_WARM_UP_STEPS = 5
# A warm-up step is this many times the usual one, and longer by more than a scheduler's hiccup.
_WARM_UP_RATIO, _WARM_UP_SECONDS = 1.5, 1e-3
# It is also this many times the slowest later step, or its slowness may be one that recurs.
_BEYOND_RECURRING = 1.3
# Among this many later steps, a single slow one is taken for a hiccup and not for a recurrence.
_STEPS_TO_FORGIVE_ONE = 8
# Workers that load for this share of a step have no slack left, given the cost of handing over.
_ALWAYS_BUSY = 0.9
# Workers this many times slower than the loop will hold it up, whatever the noise in either time.
_CLEARLY_SLOWER = 1.33
# A loader is restarted if this many passes were each left after at most this many batches.
_LEAST_RESTARTS, _FEW_BATCHES = 4, 8


class Loop:
    """What the rules ask about a loop. Every time is as it would be without our own timers.

    Means leave out warm-up steps and worker start-up, which a long run hardly feels.

    Some steps may lack their layers and samples. Add up values of calls with `of_calls`, `costs`,
    `mean_by_name` or `weights`, which allow for that, and never directly.
    """

    def __init__(self, recorded: RecordedLoop) -> None:
        self._measured_fetches = recorded.batches["fetch_time"]
        self.recording, self.mode = recorded.recording, recorded.mode
        self.rank, self.leader, self.loader = recorded.rank, recorded.leader, recorded.loader
        self.environment, self.settings = recorded.environment, recorded.settings
        self.workers, self.epochs = recorded.workers, recorded.epochs
        self.step_of_call, self.step_of_batch = recorded.step_of_call, recorded.step_of_batch
        self.all_steps = recorded.all_steps  # as measured; a long run's `steps` are only some
        self.device = device_work(recorded)
        corrected = without_overhead(recorded, self.device)
        self.steps, self.batches = corrected.steps, corrected.batches
        self.calls, self.waits = corrected.calls, corrected.waits
        self._measured_durations = corrected.measured_durations
        if self.is_restarted:  # its workers' start-up is then part of the steady state
            startup, nothing = self.waits.startup, np.zeros(len(self.batches))
            self._measured_durations = self._measured_durations + self.of_batches(startup)
            starved = self.waits.starved + startup
            self.waits = replace(self.waits, startup=nothing, launch=nothing, starved=starved)
        self.detailed: Flags = self.steps["detailed"] == 1  # has its layers and samples

    @property
    def cores(self) -> float | None:
        usable: float | None = (self.environment.get("cores") or {}).get("usable")
        return usable

    @cached_property
    def own_calls(self) -> Flags:
        """Which calls are about this loop's loader, and not one zipped with it."""
        return self.calls.of_loader(self.loader)

    def events(self, kind: str) -> pd.DataFrame:
        """This rank's events of one kind, whichever step they are in."""
        events = self.recording.events
        return events[(events["rank"] == self.rank) & (events["kind"] == kind)]

    @cached_property
    def is_restarted(self) -> bool:
        """Whether new iterators keep being made, though the old ones have most of an epoch left."""
        left = self.epochs["epoch"][self.epochs["exhausted"] == 0]
        if len(left) < max(_LEAST_RESTARTS, len(self.epochs) / 2):
            return False
        used = np.isin(self.batches["epoch"], left) & (self.step_of_batch >= 0)
        most = min(_FEW_BATCHES, (self.epoch_length or np.inf) / 2)
        return bool(0 < np.count_nonzero(used) / len(left) <= most)

    @cached_property
    def counters(self) -> list[Integers]:
        """What a program may count its steps by: from the first, and from each epoch's."""
        in_epoch = np.zeros(len(self.steps), dtype=np.int64)
        used = self.step_of_batch >= 0
        in_epoch[self.step_of_batch[used]] = self.batches.codes("batch")[used]
        in_run = np.searchsorted(self.all_steps["step"], self.steps["step"])
        return [in_run, *([in_epoch] if self.loader else [])]

    def of_batches(self, values: Floats) -> Floats:
        """Values of batches, added up for each step."""
        return sums(self.step_of_batch, values, len(self.steps))

    def of_calls(self, values: Floats, among: Flags) -> Floats:
        """Values of these calls, added up for each step."""
        return self._detail.by_step(values, among)

    def weights(self, steps: Flags) -> Floats:
        """A weight for each call, under which a sum over calls is a mean over these steps."""
        return self._detail.weights(steps / max(int(steps.sum()), 1))

    @cached_property
    def steady_weights(self) -> Floats:
        return self.weights(self.steady)

    @cached_property
    def host_weights(self) -> Floats:
        """The same for times on the host's clock, which differs only if a device has its own."""
        return self._detail.weights(self.steady / max(self.steady_steps, 1), on_host=True)

    @property
    def stands_for(self) -> Floats:
        """How many times each row counts in a total over all steps: once, if all are detailed."""
        return self._detail.weights(np.ones(len(self.steps)))

    def mean_by_name(self, values: Floats, among: Flags) -> dict[str, float]:
        """Values of these calls per steady step, by name, largest first."""
        return self.calls.by_name(values * self.steady_weights, among)

    def mean_of(self, values: Floats, among: Flags) -> float:
        """Values of these calls per steady step."""
        return total((values * self.steady_weights)[among])

    @cached_property
    def _detail(self) -> Detail:
        fetching = self.of_batches(self.batches["fetch_time"] * (self.workers > 0))
        return Detail(
            self.calls,
            self.step_of_call,
            self.detailed,
            self.steady,
            self.after_rise,
            self.steps["duration"],
            fetching,
        )

    @cached_property
    def durations(self) -> Floats:
        return self.steps["duration"] - self.of_batches(self.waits.startup)

    @cached_property
    def own_work(self) -> Floats:
        """What each step took in the main process, not counting waits for workers."""
        waited = self.of_batches(self.batches["wait_time"]) if self.workers else 0.0
        zipped = self.calls.in_stage("wait") & self.calls.in_loop & ~self.own_calls
        # Every step keeps its waits, so there is nothing to estimate.
        waited += sums(
            self.step_of_call[zipped], self.calls.table["self_time"][zipped], len(self.steps)
        )
        return self.steps["duration"] - waited

    @cached_property
    def warm_up(self) -> int:
        """How many steps at the start were slow in a way that later ones were not."""
        work, most = self.own_work, min(_MOST_WARM_UP_STEPS, len(self.steps) // 3)
        later = np.sort(work[most:])
        usual = median(later)
        recurring = later[-2] if len(later) >= _STEPS_TO_FORGIVE_ONE else later[-1]
        slow = work[:most] > max(
            _WARM_UP_RATIO * usual, usual + _WARM_UP_SECONDS, _BEYOND_RECURRING * recurring
        )
        return int(np.argmin(np.append(slow, False)))

    @cached_property
    def steady(self) -> Flags:
        return np.arange(len(self.steps)) >= self.warm_up

    @cached_property
    def rise(self) -> Rise | None:
        """Among the steady steps, if they turn slower at once."""
        return find_rise(self.durations[self.steady], max(self.workers, 1))

    @property
    def after_rise(self) -> Flags:
        first = self.warm_up + self.rise.first if self.rise else len(self.steps)
        return np.arange(len(self.steps)) >= first

    @property
    def steady_steps(self) -> int:
        return len(self.steps) - self.warm_up

    @cached_property
    def steady_calls(self) -> Flags:
        return self.step_of_call >= self.warm_up

    @cached_property
    def steady_batches(self) -> Flags:
        return self.step_of_batch >= self.warm_up

    def per_step(self, values: Floats) -> float:
        """The mean of one value for each step."""
        return mean(values[self.steady])

    @cached_property
    def step_time(self) -> float:
        return self.per_step(self.durations)

    @property
    def overhead(self) -> float:
        """How much longer our timers made a step than `step_time`."""
        return max(self.per_step(self._measured_durations - self.durations), 0.0)

    @property
    def fetch_overhead(self) -> float:
        """How much longer our timers made the loading of a step's batches than `fetching`."""
        ours = self._measured_fetches - self.batches["fetch_time"]
        return self.per_step(self.of_batches(ours)) / self.heard

    @cached_property
    def step_error(self) -> float:
        return error_of_mean(self.durations[self.steady], self.workers)

    @cached_property
    def startup_of_call(self) -> Floats:
        """The start-up that lies inside each call, which is then a wait."""
        startup, found = self.of_batches(self.waits.startup), np.zeros(len(self.calls))
        waiting = self.calls.waits_for(self.loader)
        rows = np.flatnonzero(waiting & (startup > 0)[self.step_of_call])
        steps, first = np.unique(self.step_of_call[rows], return_index=True)
        found[rows[first]] = np.minimum(startup[steps], self.calls.table["self_time"][rows[first]])
        return found

    @cached_property
    def self_time(self) -> Floats:
        return self._in_steady_state(np.nan_to_num(self.calls.table["self_time"]))

    @cached_property
    def cost(self) -> Floats:
        return self._in_steady_state(self.calls.cost)

    def _in_steady_state(self, times: Floats) -> Floats:
        """Without start-up, and with the workers' calls standing for those that never arrived."""
        times = times - self.startup_of_call
        if self.heard < 1:
            times[self.calls.in_worker & self.own_calls] /= self.heard
        return times

    @cached_property
    def heard(self) -> float:
        """The share of the batches whose worker's timings arrived, or 1 if there are none."""
        arrived = ~np.isnan(self.batches["fetch_time"][self.steady_batches])
        return float(arrived.mean()) if self.workers and arrived.any() else 1.0

    @property
    def fetching(self) -> float:
        """The time that loading one step's batches takes."""
        return self.per_step(self.of_batches(self.batches["fetch_time"])) / self.heard

    @cached_property
    def untimed(self) -> Floats:
        timed = self._detail.by_step(self.self_time, self.calls.in_loop, on_host=True)
        return np.maximum(self.durations - timed - self.unfinished, 0.0)

    @property
    def unfinished(self) -> Floats:
        """The part of each step's duration that the device took after the host had moved on."""
        return self.device.unfinished if self.device else np.zeros(len(self.steps))

    @cached_property
    def untimed_work(self) -> Floats:
        """`untimed`, less what only waited for the device."""
        waited = self.device.by_step(self.device.untimed_wait) if self.device else 0.0
        return np.maximum(self.untimed - waited, 0.0)

    @cached_property
    def loading(self) -> Flags:
        """Which calls made this loader's batches, in workers or inside the wait."""
        if self.workers:
            return self.calls.in_worker & self.own_calls
        return self.calls.with_children(self.calls.waits_for(self.loader))

    def costs(self, among: Flags) -> dict[str, float]:
        """Each name's cost per step, largest first."""
        return self.mean_by_name(self.cost, among)

    @cached_property
    def wait(self) -> float:
        return self.per_step(self.of_batches(self.batches["wait_time"] - self.waits.startup))

    @cached_property
    def on_device(self) -> Floats:
        """The busiest device's work in each step."""
        if self.device:
            return self.device.by_step(self.device.work)
        return self.of_calls(self.calls.device_self, self.calls.on_busiest_device)

    @property
    def device_time(self) -> float:
        return self.per_step(self.on_device)

    @cached_property
    def exposed_wait(self) -> float:
        """The wait per step that work already queued on an accelerator does not hide."""
        wait = self.wait
        if self.device:
            wait -= self.per_step(self.of_batches(self.device.blocked_in_waits))
        return max(min(wait, self.step_time - self.device_time), 0.0)

    @cached_property
    def accelerators(self) -> list[str]:
        devices = self.calls.table.labels("device")
        used = np.flatnonzero(np.bincount(self.calls.table.codes("device") + 1)[1:])
        return sorted(devices[code] for code in used if devices[code] != "cpu")

    @property
    def epochs_begun(self) -> int:
        """How many were seen from their start."""
        return int(np.count_nonzero(~np.isnan(self.epochs["iter_time"])))

    @property
    def epoch_startup(self) -> float | None:
        """What an epoch pays before its steady state, where a start was seen."""
        paid = total(self.epochs["iter_time"]) + total(self.waits.startup)
        return paid / self.epochs_begun if self.epochs_begun else None

    @property
    def epoch_shutdown(self) -> float | None:
        return known(mean(self.epochs["shutdown_time"]))

    @cached_property
    def epoch_length(self) -> int | None:
        """In batches: the loader's length, or how many a full pass was seen to give."""
        if length := self.settings.get("batches_per_epoch"):
            return int(length)
        complete = self.epochs["epoch"][self.epochs["exhausted"] == 1]
        numbers = self.batches.codes("batch")[np.isin(self.batches["epoch"], complete)]
        return int(numbers.max(initial=-1)) + 1 or None

    @property
    def batches_per_step(self) -> float:
        return np.count_nonzero(self.steady_batches) / self.steady_steps

    @property
    def pace(self) -> float:
        """The time in which the workers together load one step's batches."""
        fetch = mean(self.batches["fetch_time"][self.steady_batches])
        return ratio(fetch * self.batches_per_step, self.workers)

    @property
    def workers_never_rest(self) -> bool:
        return self.pace >= _ALWAYS_BUSY * self.step_time

    @cached_property
    def lives_on_first_batches(self) -> bool:
        """Whether the steps ended before the workers' slower pace could show as a wait."""
        used = self.batches["batch"][self.step_of_batch >= 0]
        if not len(used) or not used.max() < self.workers < (self.epoch_length or np.inf):
            return False
        return self.pace > _CLEARLY_SLOWER * self.step_time

    @property
    def sustained_step_time(self) -> float:
        return self.pace if self.lives_on_first_batches else self.step_time


def find_loops(recording: Recording, prefer: str | None = None) -> list[Loop]:
    """Every loop, training first and then by step time. `prefer` chooses among zipped loaders."""
    loops = map(Loop, recorded_loops(recording, prefer))
    return sorted(loops, key=lambda loop: (loop.mode == "eval", -total(loop.steps["duration"])))
