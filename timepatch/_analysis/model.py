"""Fit the replay to one recorded loop, and ask it about changes."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from timepatch._analysis.arrays import Flags, Floats, Integers, groups, mean, ratio, total
from timepatch._analysis.loops import Loop
from timepatch._analysis.replay import Appetite, Replay, Setup, Workload
from timepatch._analysis.waits import usual_first_wait

_MOST_BATCHES = 600  # replayed for one answer, however long the recording
_DEFAULT_PREFETCH = 2
# For a loop recorded without workers, which has no hand-over to measure.
_TRANSFER_PER_BATCH, _TRANSFER_PER_TENSOR = 0.2e-3, 0.3e-3


@dataclass(frozen=True, eq=False)
class Change:
    workers: int | None = None
    prefetch: int | None = None
    in_order: bool | None = None
    calls: Floats | None = None  # a factor for each of the loop's calls
    loading: float = 1.0  # a factor on all of loading, timed or not
    transfer: float = 1.0
    untimed: float = 1.0


class Model:
    """`crowding` and `computing` vary what a recording can't settle, to give a range."""

    def __init__(self, loop: Loop, crowding: float = 1.0, computing: float = 1.0) -> None:
        self.loop, self._crowding, self._computing = loop, crowding, computing
        used = np.flatnonzero(loop.step_of_batch >= 0)
        self._has_batches = bool(loop.steady_batches.any())
        if self._has_batches:
            self._used = used[np.argsort(loop.batches["wait_start"][used], kind="stable")]
            self._step = loop.step_of_batch[self._used]
        else:  # each step stands for a batch that costs nothing to load
            self._used, self._step = used[:0], np.arange(len(loop.steps))
        self._steady = self._step >= loop.warm_up
        self._per_step = np.count_nonzero(self._steady) / loop.steady_steps

    @property
    def knows_fetches(self) -> bool:
        """False where workers sent no timings, so that nothing can be said about loading."""
        return not self._has_batches or not np.isnan(mean(self._fetch_times))

    @property
    def misfit(self) -> float:
        """By what share the replay of the recording itself missed, before it was corrected."""
        return abs(self._fit[1] - 1)

    @cached_property
    def baseline(self) -> float:
        return self.step_time(Change())

    def saving(self, change: Change) -> float:
        """The share of the step time that a change would save."""
        return float(np.nan_to_num(1 - ratio(self.step_time(change), self.baseline)))

    def faster(self, chosen: Flags, factor: float = 0.5) -> Change:
        return Change(calls=np.where(chosen, factor, 1.0))

    def step_time(self, change: Change) -> float:
        """The mean over whole epochs, less start-up, as the report would give it."""
        cores, correction = self._fit
        setup = self._setup(change, cores)
        length = min(self.loop.epoch_length or _MOST_BATCHES, _MOST_BATCHES)
        if length < (self.loop.epoch_length or np.inf) and 0 < setup.workers < length:
            length -= length % setup.workers  # a last short round would be our own doing
        steady = np.flatnonzero(self._steady)
        epochs = max(round(min(len(steady), _MOST_BATCHES) / length), 1)
        played = np.resize(_spread(steady, epochs * length), (epochs, length))
        replay = Replay(_like(self._workload(change), played.ravel(), steady), setup)
        times = _less_startup([replay.epoch(batches) for batches in played], setup.workers)
        return mean(np.concatenate(times)) * self._per_step * correction

    def _setup(self, change: Change, cores: float) -> Setup:
        settings = self.loop.settings
        workers = self.loop.workers if change.workers is None else change.workers
        in_order = settings.get("in_order") if change.in_order is None else change.in_order
        prefetch = change.prefetch or settings.get("prefetch_factor") or _DEFAULT_PREFETCH
        return Setup(workers if self._has_batches else 0, prefetch, in_order is not False, cores)

    @cached_property
    def _fit(self) -> tuple[float, float]:
        """The cores that the job seems to have had, and the factor that the replay misses by."""
        usable = self.loop.cores or np.inf
        cores, missed = usable, self._missed(usable)
        queued = total(self.loop.steps["runqueue_time"]) + total(self.loop.batches["runqueue_time"])
        # Time spent waiting for a core that the job's own threads don't explain is other programs'.
        for share in (0.85, 0.7, 0.55, 0.4, 0.25, 0.1):
            if missed < 1.05 or queued < 0.1 * total(self.loop.durations):
                break
            if abs((closer := self._missed(usable * share)) - 1) <= missed - 1:
                cores, missed = usable * share, closer
        if self._crowding != 1:
            cores /= self._crowding
            missed = self._missed(cores)
        return cores, missed

    def _missed(self, cores: float) -> float:
        """Measured over replayed time, for the very batches that were recorded."""
        setup = self._setup(Change(), cores)
        replay = Replay(self._workload(Change()), setup)
        kept = np.arange(min(len(self._step), _MOST_BATCHES))
        epoch = (
            self.loop.batches.codes("epoch")[self._used] if self._has_batches else 0 * self._step
        )
        steady, runs, recorded = np.flatnonzero(self._steady), [], []
        for rows in groups(epoch[kept]).values():
            # Timing may have begun midway, when the workers were already ahead.
            first = self.loop.batches.codes("batch")[self._used[rows]].min() if setup.workers else 0
            lead_in = first if first < 20 * setup.workers else first % max(setup.workers, 1)
            runs.append(replay.epoch(np.append(np.resize(steady, max(lead_in, 0)), rows)))
            recorded.append(rows)
        played = _less_startup(runs, setup.workers)
        times = np.concatenate([t[-len(rows) :] for t, rows in zip(played, recorded, strict=True)])
        rows = np.concatenate(recorded)
        counted = self._steady[rows]
        measured = total(self._per_batch(self.loop.durations)[rows][counted])
        return float(np.nan_to_num(ratio(measured, total(times[counted])), nan=1.0))

    def _per_batch(self, of_steps: Floats) -> Floats:
        """Share each step's value among its batches."""
        return of_steps[self._step] / np.bincount(self._step)[self._step]

    def _column(self, name: str) -> Floats:
        if not self._has_batches:
            return np.zeros(len(self._step))
        return self.loop.batches[name][self._used]

    @cached_property
    def _fetch_times(self) -> Floats:
        return self._column("fetch_time" if self.loop.workers else "wait_time")

    def _workload(self, change: Change) -> Workload:
        loop, calls = self.loop, self.loop.calls
        factor = np.ones(len(calls)) if change.calls is None else change.calls
        fetch, fetching = self._fetches(factor, change)
        host, hosting = self._host_work(factor, change)
        syncs = calls.in_stage("sync") & calls.in_loop
        draining = (syncs | (calls.blocked > 0)) & calls.in_loop & (factor > 0)
        # A wait that timed work does not explain was for untimed work, which the device still does.
        queued = np.where(syncs & ~draining, calls.cost, calls.device_self * factor)
        transfer, held = self._hand_over
        return Workload(
            fetch=fetch * change.loading,
            host=host,
            device=self._per_batch(loop.of_calls(queued, ~calls.in_worker)),
            drains=self._per_batch(loop.of_calls(factor, draining)),
            transfer=transfer * change.transfer,
            held=held * min(change.transfer, change.loading),
            fetching=fetching,
            hosting=hosting,
        )

    def _fetches(self, factor: Floats, change: Change) -> tuple[Floats, Appetite]:
        loop = self.loop
        took = np.nan_to_num(self._fetch_times, nan=np.nan_to_num(mean(self._fetch_times)))
        alone = np.maximum(took - np.nan_to_num(self._column("runqueue_time")), 0.0)
        appetite = self._appetite(alone, *map(self._column, ("cpu_time", "process_cpu_time")))
        if not loop.workers and change.workers:
            appetite = replace(appetite, threads=1.0)  # torch gives each worker one thread
        added = self._per_batch(loop.of_calls(loop.self_time * (factor - 1), loop.loading))
        scaled = alone * np.maximum(1 + added / np.maximum(took, 1e-12), 0.0)
        if not (whole := total(took[self._steady])) or change.calls is None:
            return scaled, appetite
        # CPU time is known by batch, not by call. Idle time is taken to lie in reading first.
        reads = loop.loading & loop.steady_calls & loop.calls.in_stage("dataset")
        reading = total(loop.self_time[reads]) / whole
        reading_after = total((loop.self_time * factor)[reads]) / whole
        after = 1 + total(added[self._steady]) / whole
        idle_reading = min(1 - appetite.share, reading)
        idle = np.nan_to_num(idle_reading * ratio(reading_after, reading)) + np.nan_to_num(
            (1 - appetite.share - idle_reading) * ratio(after - reading_after, 1 - reading)
        )
        share = float(np.clip(np.nan_to_num(1 - ratio(idle, after)), 0.0, 1.0))
        return scaled, replace(appetite, share=share)

    def _host_work(self, factor: Floats, change: Change) -> tuple[Floats, Appetite]:
        loop, calls = self.loop, self.loop.calls

        def beside_fetch(column: str) -> Floats:
            inside = 0.0 if loop.workers else np.nan_to_num(self._column(column))
            return np.maximum(self._per_batch(loop.steps[column]) - inside, 0.0)

        blocked = loop.of_calls(calls.blocked, calls.in_loop)
        took = self._per_batch(loop.steps["duration"] - blocked)
        took = np.maximum(took - np.nan_to_num(self._column("wait_time")), 0.0)
        computed = beside_fetch("cpu_time")
        alone = np.fmax(took - beside_fetch("runqueue_time"), np.fmin(computed, took))
        alone = np.where(np.isnan(loop.steps["runqueue_time"][self._step]), took, alone)
        appetite = self._appetite(alone, computed, beside_fetch("process_cpu_time"))

        own = calls.in_loop & ~loop.loading & ~(calls.in_stage("wait") & loop.own_calls)
        added = loop.of_calls((loop.self_time - calls.blocked) * (factor - 1), own)
        added = self._per_batch(added + loop.untimed * (change.untimed - 1))
        return alone * np.maximum(1 + added / np.maximum(took, 1e-12), 0.0), appetite

    def _appetite(self, alone: Floats, thread: Floats, process: Floats) -> Appetite:
        wall, own, together = (mean(values[self._steady]) for values in (alone, thread, process))
        if np.isnan(own):
            return Appetite(self._computing, 1.0)
        share = float(np.nan_to_num(ratio(own, wall)))
        threads = float(np.nan_to_num(ratio(together, own), nan=1.0))
        return Appetite(min(share, 1.0), max(threads, 1.0))

    @cached_property
    def _hand_over(self) -> tuple[float, float]:
        loop = self.loop
        if not loop.workers or not self._has_batches:
            tensors = np.nan_to_num(mean(self._column("tensors")), nan=2.0)
            return _TRANSFER_PER_BATCH + _TRANSFER_PER_TENSOR * float(tensors), 0.0
        held = loop.waits.held[loop.steady_batches]
        transfer = mean(loop.waits.transfer[loop.steady_batches])
        return transfer, mean(held[held > 0]) if held.any() else 0.0


def _spread(rows: Integers, most: int) -> Integers:
    """At most that many rows, as a few unbroken runs from all over a long recording."""
    if len(rows) <= most:
        return rows
    return np.concatenate([part[: -(-most // 4)] for part in np.array_split(rows, 4)])


def _like(workload: Workload, played: Integers, recorded: Integers) -> Workload:
    """Give the batches that are played the same mean costs as all that were recorded."""

    def matched(values: Floats) -> Floats:
        missing = mean(values[recorded]) - mean(values[played])
        if missing >= 0:
            return values + missing
        return values * ratio(mean(values[recorded]), mean(values[played]))

    costs = {name: matched(getattr(workload, name)) for name in ("fetch", "host", "device")}
    return replace(workload, fetch=costs["fetch"], host=costs["host"], device=costs["device"])


def _less_startup(epochs: list[tuple[Floats, Floats]], workers: int) -> list[Floats]:
    """Each epoch's step times, with start-up taken off just as it is from a recording."""
    if not workers:
        return [times for _, times in epochs]
    numbers = np.concatenate([np.arange(len(waits), dtype=np.float64) for waits, _ in epochs])
    usual = usual_first_wait(np.concatenate([waits for waits, _ in epochs]), numbers, workers)
    return [np.append(times[0] - max(waits[0] - usual, 0.0), times[1:]) for waits, times in epochs]
