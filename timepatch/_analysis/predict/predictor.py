"""Fit the replay to one recorded loop, and ask it about changes."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cached_property

import numpy as np

from timepatch._analysis.loading import Loading
from timepatch._analysis.loops import Loop
from timepatch._analysis.predict.replay import Replay, Setup, Workload
from timepatch._analysis.predict.workload import Costs, Scenario
from timepatch._analysis.waits import startup_in
from timepatch._tables.arrays import Floats, Integers, groups, mean, ratio, total

_MOST_BATCHES = 600  # replayed for one answer, which keeps it quick however long the recording
_RUNS = 4  # taken from across a longer recording, so that no one phase of it decides the answer
_DEFAULT_PREFETCH = 2  # torch's
_UNEXPLAINED = 1.15  # up to this factor, a miss is the replay's own roughness
# Other programs are suspected only if the job queued for a core for this share of its time.
_QUEUED = 0.1
_SHARES_OF_CORES = (0.85, 0.7, 0.55, 0.4, 0.25, 0.1)  # that they may have left, tried in turn
_BETTER_FIT = 0.01  # fewer cores must shrink the miss by this much to be believed
_ROUNDS_TO_SETTLE = 20  # of batches, after which the queue no longer shows how the epoch began


class Predictor:
    """Predicts one loop's step time after a change.

    A recording can't settle how many cores the job really had, or whether work with no CPU time
    was computing. The arguments vary those guesses, to give a range.
    """

    def __init__(self, loop: Loop, crowding: float = 1.0, computing: float = 1.0) -> None:
        self.loop, self._crowding = loop, crowding
        self._costs, self.most_workers = Costs(loop, computing), Loading(loop).most_workers
        self._steady = np.flatnonzero(self._costs.steady)

    @property
    def knows_fetches(self) -> bool:
        """False where workers sent no timings, so that nothing can be said about loading."""
        return not np.isnan(mean(self._costs.fetch_times))

    @property
    def misfit(self) -> float:
        """By what share the replay of the recording itself missed, before it was corrected."""
        return abs(self._fit[1] - 1)

    @property
    def shares_cores(self) -> bool:
        """Whether other programs seem to have used some of the cores."""
        return self._fit[0] < (self.loop.cores or 0)

    @cached_property
    def baseline(self) -> float:
        return self.step_time(Scenario())

    def saving(self, change: Scenario) -> float:
        """The share of the step time that a change would save."""
        return float(np.nan_to_num(1 - ratio(self.step_time(change), self.baseline)))

    def step_time(self, change: Scenario) -> float:
        """The mean over whole epochs, less start-up, as the report would give it."""
        cores, correction = self._fit
        setup, steady = self._setup(change, cores), self._steady
        length = min(self.loop.epoch_length or _MOST_BATCHES, _MOST_BATCHES)
        if length < (self.loop.epoch_length or np.inf) and 0 < setup.workers < length:
            length -= length % setup.workers  # or cutting the epoch would add a short last round
        epochs = max(round(min(len(steady), _MOST_BATCHES) / length), 1)
        played = _to_play(steady, epochs * length, setup.workers).reshape(epochs, length)
        workload = _like(self._costs.workload(change), played.ravel(), steady)
        replay = Replay(workload, setup)
        if self.loop.device and not setup.workers:
            # The device idles while an epoch's first batch loads, which is start-up too.
            times = [replay.epoch(np.append(batches[-1], batches))[1][1:] for batches in played]
        else:
            times = _less_startup([replay.epoch(batches) for batches in played], setup.workers)
        per_batch = max(mean(np.concatenate(times)), _fastest(workload, played.ravel(), setup))
        if self.loop.workers and not setup.workers and not self.shares_cores:
            correction = 1.0  # the replay's miss came from the workers, which are gone
        per_batch *= correction
        if self.loop.device:  # no correction makes a step quicker than the device
            per_batch = max(per_batch, mean(workload.device[played.ravel()]))
        return per_batch * self._costs.per_step

    def idle_share(self, change: Scenario, step_time: float) -> float:
        """The share of such a step in which the main process has nothing to compute."""
        load, steady = self._costs.workload(change), self._steady
        busy = mean(load.host[steady]) * load.hosting.share
        if not self._setup(change, np.inf).workers:
            busy += mean(load.fetch[steady]) * load.fetching.share
        return float(np.nan_to_num(1 - ratio(busy * self._costs.per_step, step_time)).clip(0, 1))

    def with_computing(self, change: Scenario, *, host: float, loading: float) -> Scenario:
        """The same change, where computing takes so many times as long. Idle time stays."""
        load = self._costs.workload(change)
        return replace(
            change,
            host=change.host * load.hosting.time_factor(host),
            loading=change.loading * load.fetching.time_factor(loading),
        )

    def _setup(self, change: Scenario, cores: float) -> Setup:
        settings = self.loop.settings
        workers = self.loop.workers if change.workers is None else change.workers
        if not change.resharded:
            workers = int(min(workers, self.most_workers))
        in_order = settings.get("in_order") if change.in_order is None else change.in_order
        prefetch = change.prefetch or settings.get("prefetch_factor") or _DEFAULT_PREFETCH
        return Setup(workers * self._costs.has_batches, prefetch, in_order is not False, cores)

    @cached_property
    def _fit(self) -> tuple[float, float]:
        """The cores that the job seems to have had, and the factor that the replay misses by."""
        usable = self.loop.cores or np.inf
        cores, missed = usable, self._missed(usable)
        queued = total(self.loop.steps["runqueue_time"]) + total(self.loop.batches["runqueue_time"])
        # Time spent waiting for a core that the job's own threads don't explain is other programs'.
        for share in _SHARES_OF_CORES:
            if missed < _UNEXPLAINED or queued < _QUEUED * total(self.loop.durations):
                break
            if abs((closer := self._missed(usable * share)) - 1) < missed - 1 - _BETTER_FIT:
                cores, missed = usable * share, closer
        if self._crowding != 1:
            cores /= self._crowding
            missed = self._missed(cores)
        return cores, missed

    def _missed(self, cores: float) -> float:
        """Measured over replayed time, for the very batches that were recorded."""
        costs, setup = self._costs, self._setup(Scenario(), cores)
        workload, took = costs.as_recorded()
        replay = Replay(workload, setup)
        recorded = list(groups(costs.column("epoch")[:_MOST_BATCHES].astype(np.int64)).values())
        numbers, runs = np.nan_to_num(costs.column("batch")), []
        for rows in recorded:
            # Workers may have been ahead when timing began, and were still loading when it ended.
            before = int(numbers[rows].min()) if setup.workers else int(bool(self.loop.device))
            if before > _ROUNDS_TO_SETTLE * setup.workers > 0:
                before = _ROUNDS_TO_SETTLE * setup.workers + before % setup.workers
            left = (self.loop.epoch_length or np.inf) - numbers[rows].max() - 1
            after = int(np.clip(left, 0, setup.workers * setup.prefetch))
            batches = [np.resize(self._steady, before), rows, np.resize(self._steady, after)]
            waits, times = replay.epoch(np.concatenate(batches))
            runs.append((waits[: before + len(rows)], times[: before + len(rows)]))
        played = _less_startup(runs, setup.workers)
        times = np.concatenate([t[-len(rows) :] for t, rows in zip(played, recorded, strict=True)])
        rows = np.concatenate(recorded)
        counted = costs.steady[rows]
        measured = total(took[rows][counted])
        return float(np.nan_to_num(ratio(measured, total(times[counted])), nan=1.0))


def _to_play(rows: Integers, number: int, workers: int) -> Integers:
    """That many rows: a few unbroken runs of a long recording, or a short one again and again."""
    if len(rows) > number:
        rows = np.concatenate([part[: -(-number // _RUNS)] for part in np.array_split(rows, _RUNS)])
    elif 2 * len(rows) <= number:
        # With a common factor, the slow batches would go to the same worker every time round.
        while math.gcd(len(rows), max(workers, 1)) > 1:
            rows = rows[:-1]
    return np.resize(rows, number)


def _like(workload: Workload, played: Integers, recorded: Integers) -> Workload:
    """Give the batches that are played the same mean costs as all that were recorded."""

    def matched(values: Floats) -> Floats:
        missing = mean(values[recorded]) - mean(values[played])
        if missing >= 0:
            return values + missing
        return values * ratio(mean(values[recorded]), mean(values[played]))

    fetch, host, device = map(matched, (workload.fetch, workload.host, workload.device))
    return replace(workload, fetch=fetch, host=host, device=device)


def _less_startup(epochs: list[tuple[Floats, Floats]], workers: int) -> list[Floats]:
    """Each epoch's step times, with start-up taken off just as it is from a recording."""
    if not workers:
        return [times for _, times in epochs]
    waits, times = (np.concatenate(parts) for parts in zip(*epochs, strict=True))
    lengths = [len(times) for _, times in epochs]
    arrivals = np.concatenate([np.arange(length) for length in lengths])
    return np.split(times - startup_in(waits, arrivals, workers), np.cumsum(lengths)[:-1])


def _fastest(load: Workload, rows: Integers, setup: Setup) -> float:
    """What the workers and the cores allow. In a short epoch, start-up could hide these limits."""
    fetch, host = mean(load.fetch[rows]), mean(load.host[rows])
    computing = fetch * load.fetching.share * load.fetching.threads
    computing += host * load.hosting.share * load.hosting.threads
    return max(fetch / max(setup.workers, 1), computing / setup.cores)
