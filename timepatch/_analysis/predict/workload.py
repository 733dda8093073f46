"""Turn a recorded loop, and a change to it, into costs that can be replayed."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from timepatch._analysis.loading import Loading
from timepatch._analysis.loops import Loop
from timepatch._analysis.predict.replay import CoreUse, Workload
from timepatch._tables.arrays import Flags, Floats, mean, ratio, total

# Following a hot loop can make a worker's first batches several times slower, which no estimate
# corrects well enough. Our cost in such a batch is beyond both of these.
_OF_THE_FETCH, _TIMES_THE_USUAL = 0.5, 4
_LEAST_UNDISTURBED = 0.25  # of the steady batches; fewer are no fair sample

# A loop recorded without workers has moved no batches, so typical costs stand in for that.
_TRANSFER_PER_BATCH, _TRANSFER_PER_TENSOR = 0.2e-3, 0.3e-3
_SENDING_PER_BYTE = 0.5e-9  # a worker's copy of a batch into new shared memory
_USUAL_TENSORS = 2.0  # inputs and labels


@dataclass(frozen=True, eq=False)
class Scenario:
    """What to try on a recorded loop. None, or a factor of 1, leaves a thing as it was."""

    workers: int | None = None
    prefetch: int | None = None
    in_order: bool | None = None
    resharded: bool = False  # a stream is divided evenly among however many workers
    calls: Floats | None = None  # a factor for each of the loop's calls
    loading: float = 1.0  # a factor on all of loading, timed or not
    transfer: float = 1.0
    serial: float = 1.0  # on the rest of a wait, such as the sampler
    untimed: float = 1.0  # on the host
    untimed_on_device: float = 1.0
    less_idle: float = 0.0  # seconds a step of the host's work in which the device has none
    host: float = 1.0  # on all of the main process's work but loading


def faster(chosen: Flags, factor: float = 0.5) -> Scenario:
    return Scenario(calls=np.where(chosen, factor, 1.0))


class Costs:
    """A value for each batch that the loop used, in order; with no batches, for each step.

    `computing` is the share of time taken to be on a core where no CPU time was recorded.
    """

    def __init__(self, loop: Loop, computing: float) -> None:
        self._loop, self._computing = loop, computing
        self.has_batches = bool(loop.steady_batches.any())
        used = np.flatnonzero((loop.step_of_batch >= 0) & self.has_batches)
        self._used = used[np.argsort(loop.batches["wait_start"][used], kind="stable")]
        steps = loop.step_of_batch[self._used] if self.has_batches else np.arange(len(loop.steps))
        self._step, self._sharing = steps, np.bincount(steps)[steps]
        on_a_core = self.column("fetch_time") - np.nan_to_num(self.column("runqueue_time"))
        self.steady = _undisturbed(loop.steady[steps], self.column("overhead"), on_a_core)
        self.per_step = np.count_nonzero(loop.steady[steps]) / loop.steady_steps  # batches
        # What a wait held beside loading and moving the batch. No worker would take that over.
        self._serial = self._of_used(loop.waits.in_main + loop.waits.unexplained)
        self.fetch_times = self.column("fetch_time")
        if not loop.workers:
            self.fetch_times = self.column("wait_time") - self._serial
        if loop.device:  # the replay itself makes the host wait for the device
            blocked = self._blocked_in_waits
            if not loop.workers:
                in_fetch = np.maximum(blocked - self._serial, 0.0)
                self.fetch_times = np.maximum(self.fetch_times - in_fetch, 0.0)
            self._serial = np.maximum(self._serial - blocked, 0.0)

    def column(self, name: str) -> Floats:
        return self._of_used(self._loop.batches[name])

    def _of_used(self, of_batches: Floats) -> Floats:
        return of_batches[self._used] if self.has_batches else np.zeros(len(self._step))

    def per_batch(self, of_steps: Floats) -> Floats:
        """Share each step's value among its batches."""
        shares: Floats = of_steps[self._step] / self._sharing
        return shares

    def workload(self, change: Scenario) -> Workload:
        load = self._recorded if change.calls is None else self._with_calls_scaled(change.calls)
        if change.workers and not self._loop.workers:  # torch gives each worker one thread
            load = replace(load, fetching=replace(load.fetching, threads=1.0))
            sending = _SENDING_PER_BYTE * np.nan_to_num(mean(self.column("bytes")))
            load = replace(load, fetch=load.fetch + sending * change.transfer)
        untimed = self.per_batch(self._loop.untimed_work) * (change.untimed - 1)
        serial = self._serial * (change.serial - 1)
        host = np.maximum(load.host + (untimed + serial) * self._host_alone, 0.0)
        if self._loop.device:
            load, host = self._with_device_changed(load, host, change)
        return replace(
            load,
            fetch=load.fetch * change.loading,
            host=host * change.host,
            transfer=load.transfer * change.transfer,
            held=load.held * min(change.transfer, change.loading),
        )

    def as_recorded(self) -> tuple[Workload, Floats]:
        """What to replay to check the model, and the time that each batch was measured to take.

        Beside workers that includes our timers, since they took cores from the job as well.
        """
        loop, load = self._loop, self.workload(Scenario())
        if loop.accelerators or not loop.workers:
            return load, self.per_batch(loop.durations)
        host = load.host + self.per_batch(np.nan_to_num(loop.steps["overhead"])) * self._host_alone
        fetch = load.fetch + np.nan_to_num(self.column("overhead"))
        return replace(load, host=host, fetch=fetch), self.per_batch(loop.measured_durations)

    def _with_device_changed(
        self, load: Workload, host: Floats, change: Scenario
    ) -> tuple[Workload, Floats]:
        """The device idles for as much less as the calls that leave it idle are quicker."""
        loop, calls = self._loop, self._loop.calls
        idle = calls.table["idle"] * loop.host_weights * (calls.in_loop & ~self._in_waits)
        untimed = loop.per_step(loop.steps["idle"])
        scaled = total(idle * (1.0 if change.calls is None else change.calls))
        factor = np.nan_to_num(ratio(scaled + untimed * change.untimed, total(idle) + untimed))
        is_kept = calls.in_loop & (True if change.calls is None else change.calls > 0)
        # Without a call that drains, the device has work during the code that follows it.
        after = calls.table["idle_after"] * loop.host_weights
        freed = ratio(
            total(after[~is_kept]), total(after) + loop.per_step(loop.steps["idle_after"])
        )
        factor *= 1 - np.nan_to_num(freed)
        lead = (self._idle_beside_loading * factor - change.less_idle) / self.per_step
        drains_late = calls.table["drains_late"][is_kept].any() or loop.steps["drains_late"].any()
        host = np.maximum(host - change.less_idle / self.per_step, 0.0)
        device = self.per_batch(loop.steps["device_time"]) * (change.untimed_on_device - 1)
        changed = replace(
            load,
            device=np.maximum(load.device + device, 0.0),
            drains=load.drains + self.per_batch(loop.steps["drains"]),
            lead=float(np.nan_to_num(ratio(lead, mean(host[self.steady]))).clip(0.0, 1.0)),
            drains_after_loading=not drains_late,
        )
        return changed, host

    @cached_property
    def _idle_beside_loading(self) -> float:
        loop = self._loop
        return max(loop.step_time - loop.device_time - Loading(loop).exposed_wait, 0.0)

    @cached_property
    def _in_waits(self) -> Flags:
        calls = self._loop.calls
        return calls.with_children(calls.waits_for(self._loop.loader))

    @cached_property
    def _blocked_in_waits(self) -> Floats:
        """A loader that copies to the device waits for it inside `next()`."""
        loop = self._loop
        return self.per_batch(loop.of_calls(loop.calls.blocked, self._in_waits, on_host=True))

    @cached_property
    def _recorded(self) -> Workload:
        loop, calls = self._loop, self._loop.calls
        fetch = np.maximum(self._fetch_took - np.nan_to_num(self.column("runqueue_time")), 0.0)
        host = self._host_took * self._host_alone
        transfer, held = self._transfer()
        return Workload(
            fetch=fetch,
            host=host,
            device=self.per_batch(loop.on_device),
            drains=self._of_calls(np.ones(len(calls)), self._draining),
            transfer=transfer,
            held=held,
            fetching=self._appetite(fetch, *map(self.column, ("cpu_time", "process_cpu_time"))),
            hosting=self._appetite(host, *map(self._of_host, ("cpu_time", "process_cpu_time"))),
        )

    def _with_calls_scaled(self, factor: Floats) -> Workload:
        loop, calls, load = self._loop, self._loop.calls, self._recorded
        changed, growth = factor != 1, factor - 1
        added = (loop.self_time - calls.blocked) * growth
        sampling = calls.with_children(calls.in_stage("sampler"))
        to_fetch = self._of_calls(added, changed & loop.loading_calls & ~sampling)
        # Batches whose timings never arrived are taken to be like the rest.
        to_fetch = np.where(np.isnan(self.fetch_times), mean(to_fetch), to_fetch * loop.reported)
        waiting = loop.loading_calls | (calls.in_stage("wait") & loop.own_calls)
        to_host = self._of_calls(added, changed & calls.in_loop & (sampling | ~waiting))
        to_device = self._of_calls(calls.device_self * growth, changed & ~calls.in_worker)
        removed = self._draining & (factor == 0)
        # A wait that timed work does not explain was for untimed work, which the device still does.
        to_device += self._of_calls(calls.cost, removed & calls.in_stage("sync"))
        return replace(
            load,
            fetch=load.fetch * np.maximum(1 + to_fetch / np.maximum(self._fetch_took, 1e-12), 0.0),
            host=np.maximum(load.host + to_host * self._host_alone, 0.0),
            device=np.maximum(load.device + to_device, 0.0),
            drains=self._of_calls(factor, self._draining),
            fetching=replace(load.fetching, share=self._computing_after(added)),
        )

    def _computing_after(self, added: Floats) -> float:
        """CPU time is known by batch, not by call. Idle time is taken to lie in reading first."""
        loop, before = self._loop, self._recorded.fetching.share
        reads = loop.loading_calls & loop.calls.in_stage("dataset")
        whole = total(self._fetch_took[self.steady]) / loop.steady_steps
        reading = loop.mean_of(loop.self_time, reads)
        after = whole + loop.mean_of(added, loop.loading_calls)
        reading_after = reading + loop.mean_of(added, reads)
        idle_reading = min((1 - before) * whole, reading)
        idle_elsewhere = (1 - before) * whole - idle_reading
        idle = np.nansum(
            [
                idle_reading * ratio(reading_after, reading),
                idle_elsewhere * ratio(after - reading_after, whole - reading),
            ]
        )
        return float(np.clip(np.nan_to_num(1 - ratio(idle, after)), 0.0, 1.0))

    def _of_calls(self, values: Floats, among: Flags) -> Floats:
        return self.per_batch(self._loop.of_calls(values, among))

    def _of_host(self, column: str) -> Floats:
        """A step's CPU figure, less that of any loading which it did itself."""
        inside = 0.0 if self._loop.workers else np.nan_to_num(self.column(column))
        return np.maximum(self.per_batch(self._loop.steps[column]) - inside, 0.0)

    @cached_property
    def _draining(self) -> Flags:
        calls = self._loop.calls
        drains = calls.table["drains"] == 1 if self._loop.device else calls.in_stage("sync")
        return drains & calls.in_loop

    @cached_property
    def _fetch_took(self) -> Floats:
        return np.nan_to_num(self.fetch_times, nan=np.nan_to_num(mean(self.fetch_times)))

    @cached_property
    def _host_took(self) -> Floats:
        took = self.per_batch(self._loop.steps["duration"])
        if (loop := self._loop).device:
            beside_waits = loop.calls.in_loop & ~self._in_waits
            blocked = loop.of_calls(loop.calls.blocked, beside_waits, on_host=True)
            took -= self.per_batch(blocked + loop.steps["blocked"] + loop.unfinished)
        return np.maximum(took - np.nan_to_num(self.column("wait_time")), 0.0) + self._serial

    @cached_property
    def _host_alone(self) -> Floats:
        """The share of the host's time that would be left if it never queued for a core."""
        took = np.maximum(self._host_took, 1e-12)
        alone = np.maximum(took - self._of_host("runqueue_time"), self._of_host("cpu_time"))
        return np.fmin(alone / took, 1.0)

    def _appetite(self, alone: Floats, thread: Floats, process: Floats) -> CoreUse:
        wall, own, together = (mean(values[self.steady]) for values in (alone, thread, process))
        if np.isnan(own):
            return CoreUse(self._computing, 1.0)
        share = float(np.nan_to_num(ratio(own, wall)))
        threads = float(np.nan_to_num(ratio(together, own), nan=1.0))
        return CoreUse(min(share, 1.0), max(threads, 1.0))

    def _transfer(self) -> tuple[float, float]:
        loop = self._loop
        if not loop.workers or not self.has_batches:
            tensors = np.nan_to_num(mean(self.column("tensors")), nan=_USUAL_TENSORS)
            return _TRANSFER_PER_BATCH + _TRANSFER_PER_TENSOR * float(tensors), 0.0
        held = loop.waits.held[loop.steady_batches]
        transfer = mean(loop.waits.transfer[loop.steady_batches])
        return transfer, mean(held[held > 0]) if held.any() else 0.0


def _undisturbed(steady: Flags, ours: Floats, fetches: Floats) -> Flags:
    """The steady batches after the last that our timers slowed severalfold, if enough are left."""
    least = np.fmax(_OF_THE_FETCH * fetches, _TIMES_THE_USUAL * np.fmin.reduce(ours))
    left = steady & (np.arange(len(ours)) > np.flatnonzero(ours > least).max(initial=-1))
    is_enough = np.count_nonzero(left) >= _LEAST_UNDISTURBED * np.count_nonzero(steady)
    return left if is_enough else steady
