"""Divide a loop's wall time, each moment once, along the path that the loop waits on.

A wait for workers goes to the calls that they made, and a wait for the device to the calls that
queued its work. What the host does while the device is busy gets no time. The report's tree is
this division, and every finding explains a `Part` of it.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from timepatch._analysis.calls import COMPUTING
from timepatch._analysis.contention import gil_wait
from timepatch._analysis.device.gaps import IdleCause, Idling
from timepatch._analysis.device.work import DeviceWork
from timepatch._analysis.epochs import Epochs
from timepatch._analysis.exchanges import exchange_costs
from timepatch._analysis.loading import STARVED, Loading
from timepatch._analysis.loops import UNTIMED, Loop
from timepatch._analysis.thresholds import MOSTLY
from timepatch._analysis.units import count
from timepatch._analysis.waits import CAUSES
from timepatch._tables.arrays import Flags, Floats, fitting, ratio, total

UNTIMED_ON_DEVICE = "(not timed, on the device)"
IDLE = {
    IdleCause.PLANNING: "(idle: planning)",
    IdleCause.ALLOCATING: "(idle: allocating)",
    IdleCause.ON_HOST: "(idle: host work)",
    IdleCause.COPYING: "(idle: copying)",
    IdleCause.QUEUED: "(idle: between kernels)",
    IdleCause.SYNC: "(idle: after a sync)",
    IdleCause.LAUNCHING: "(idle: launching)",
}
WAIT_FOR_GIL = "(waiting for the GIL)"
WAIT_TO_COME = "waiting for workers, once start-up is over"


@dataclass(frozen=True)
class Part:
    """Some of a loop's time: seconds per step of the own time of the tree's nodes, by name."""

    times: Mapping[str, float] = field(default_factory=dict)

    @property
    def time(self) -> float:
        return sum(self.times.values())

    def __or__(self, other: Part) -> Part:
        names = {**self.times, **other.times}
        return Part({n: max(self.times.get(n, 0.0), other.times.get(n, 0.0)) for n in names})

    def __and__(self, other: Part) -> Part:
        return Part({n: min(time, other.times.get(n, 0.0)) for n, time in self.times.items()})

    def at_most(self, seconds: float) -> Part:
        """The same nodes, each cut in proportion if they add up to more."""
        factor = fitting(self.time, seconds)
        return Part({name: time * factor for name, time in self.times.items()})


class CriticalPath:
    """Times are seconds per steady step. `of_calls` and `elsewhere` add up to the step time."""

    def __init__(self, loop: Loop) -> None:
        self.loop, self.loading = loop, Loading(loop)
        self.epochs = Epochs(loop, self.loading)
        self.workers_name = f"waiting for {count(loop.workers, 'worker')}"
        self.wait_calls = loop.calls.waits_for(loop.loader) & loop.calls.in_loop
        self.worker_calls = loop.loading_calls & bool(loop.workers and self.wait_calls.any())
        self.on_host: Floats = loop.self_time * loop.host_weights  # of each call, wherever it ran
        self.of_calls: Floats = self.on_host * loop.calls.in_loop
        self.elsewhere = {UNTIMED: loop.per_step(loop.untimed + loop.unfinished)}  # by name
        self.wait_causes: list[str] = []  # those of `elsewhere` that lie inside the wait
        self.idling: dict[IdleCause, list[Idling]] = {}  # what `IDLE` names, largest first
        self.exchanges = exchange_costs(loop)
        if loop.device:
            self._follow_to_device(loop.device)
        self.gil_wait = gil_wait(loop)
        if self.gil_wait:
            self._take_out_gil_wait(self.gil_wait.time)
        if loop.workers and self.wait_calls.any():
            self._follow_to_workers()
        # Costs that no step holds, spread over the steps of an epoch.
        self.between_steps = dict(self.epochs.between_steps)
        if self.loading.wait_to_come:
            self.between_steps[WAIT_TO_COME] = self.loading.wait_to_come
        self.time = loop.step_time + sum(self.between_steps.values())

    def share(self, part: Part) -> float:
        """Of a step. It can exceed 1 only for a part that lies between steps."""
        return ratio(part.time, self.loop.step_time)

    def calls(self, among: Flags) -> Part:
        return Part(self.loop.calls.by_name(self.of_calls, among))

    def named(self, *names: str) -> Part:
        """The nodes with these names, and all that lies under them."""
        calls = self.loop.calls
        inside = calls.with_children(calls.named(*names))
        times = dict(self.calls(inside).times)
        for others in (self.elsewhere, self.between_steps):
            times |= {name: times.get(name, 0.0) + others[name] for name in names if name in others}
        if (inside & self.wait_calls).any():
            return Part(times) | self.calls(self.worker_calls) | self.named(*self.wait_causes)
        return Part(times)

    def of_epoch(self, seconds: float, *names: str) -> Part:
        """So much of each pass, in the nodes with these names or as untimed code in its steps."""
        each, inside = seconds / self.epochs.steps, self.epochs.share_in_steps
        return self.named(*names).at_most(each) | self.named(UNTIMED).at_most(each * inside)

    @cached_property
    def step(self) -> Part:
        return self.calls(np.ones(len(self.of_calls), dtype=bool)) | Part(self.elsewhere)

    @cached_property
    def computing_calls(self) -> Flags:
        """The main process's own work on a batch: transforms, layers, loss and optimizer."""
        calls = self.loop.calls
        return calls.in_loop & calls.in_stage(*COMPUTING) & ~self.loop.loading_calls

    @cached_property
    def computing(self) -> Part:
        return self.calls(self.computing_calls)

    @cached_property
    def on_device(self) -> Part:
        return self.calls(~np.isnan(self.loop.calls.device_self)) | self.named(UNTIMED_ON_DEVICE)

    @cached_property
    def fetching(self) -> Part:
        """The wait for loading, and not for a sampler or for a batch that is finished."""
        if not self.loop.workers:
            return self.calls(self.loop.loading_calls & ~self.loading.sampler_calls)
        causes = ["blocked", "unknown"]
        if self.loading.workers_never_rest:  # the loop would wait for loading in place of these
            causes += ["transfer", "unexplained"]
        names = self.workers_name, *(CAUSES[cause] for cause in causes)
        return self.calls(self.worker_calls) | self.named(*names)

    @property
    def is_starved(self) -> bool:
        """Whether much of a step waits for loading, even if we allow for our own timers."""
        return self.fetching.time - self.loading.maybe_ours >= STARVED * self.loop.step_time > 0

    @cached_property
    def costliest_computing(self) -> str | None:
        """An update is one call, and a model many: it must not win only by being undivided."""
        updating = self.computing_calls & self.loop.calls.in_stage("optimizer")
        model = self.calls(self.computing_calls & ~updating)
        part = model if self.calls(updating).time < MOSTLY * model.time else self.computing
        return next(iter(part.times), None)

    def _follow_to_device(self, device: DeviceWork) -> None:
        """A step is the device's work, and what the host did while the device had none.

        Measured steps idle longer than the others, so the causes are served in turn from the idle
        time of an undisturbed step, beginning with those that tracing lengthens least.
        """
        loop, calls = self.loop, self.loop.calls
        untimed = loop.per_step(loop.steps["device_time"])
        queued = np.nan_to_num(calls.device_self) * loop.steady_weights * calls.in_loop
        exchanging = min(loop.per_step(loop.steps["exchanging"]), loop.device_time)
        other_work = loop.device_time - exchanging
        queued *= np.nan_to_num(ratio(max(other_work - untimed, 0.0), total(queued)))
        self.elsewhere = {UNTIMED_ON_DEVICE: max(other_work - total(queued), 0.0)}
        if exchanging and (measured_time := sum(one.time for one in self.exchanges)):
            self.elsewhere |= {e.name: exchanging * e.time / measured_time for e in self.exchanges}
        left = loop.step_time - loop.device_time

        weights = loop.host_weights * calls.in_loop
        exposed = np.fmin(calls.table["exposed"], loop.self_time) * weights
        in_waits = calls.with_children(self.wait_calls)
        waiting = exposed * in_waits
        waiting *= fitting(total(waiting), self.loading.exposed_wait)
        left -= total(waiting)
        own_code = exposed * ~in_waits
        own_lines = loop.per_step(np.minimum(loop.steps["exposed"], loop.untimed))
        factor = fitting(total(own_code) + own_lines, left)
        left -= factor * (total(own_code) + own_lines)

        measured = sorted(device.idling(loop.steady_numbers), key=lambda one: -one.time)
        for cause in sorted({one.cause for one in measured}):
            places = [one for one in measured if one.cause is cause]
            share = fitting(time := sum(one.time for one in places), left)
            self.idling[cause] = [replace(one, time=one.time * share) for one in places]
            self.elsewhere[IDLE[cause]] = time * share
            left -= time * share

        self.of_calls = queued + waiting + factor * own_code
        self.elsewhere[UNTIMED] = factor * own_lines + max(left, 0.0)

    def _take_out_gil_wait(self, time: float) -> None:
        """It may lie anywhere in the host's own work, so each node of that loses the same share."""
        own = np.isnan(self.loop.calls.device_self) & ~(self.wait_calls & bool(self.loop.workers))
        names = [name for name in self.elsewhere if name != UNTIMED_ON_DEVICE]
        whole = total(self.of_calls[own]) + sum(self.elsewhere[name] for name in names)
        share = fitting(whole, time)
        self.of_calls[own] *= 1 - share
        self.on_host[own & self.loop.calls.in_loop] *= 1 - share
        self.elsewhere |= {name: self.elsewhere[name] * (1 - share) for name in names}
        self.elsewhere[WAIT_FOR_GIL] = whole * share

    def _follow_to_workers(self) -> None:
        """Divide the wait by cause, and that for unfinished batches among the workers' calls."""
        loop, waited = self.loop, total(self.of_calls[self.wait_calls])
        causes = {
            CAUSES.get(cause, self.workers_name): loop.per_step(loop.of_batches(times))
            for cause, times in vars(loop.waits).items()
            if cause == "starved" or cause in CAUSES
        }
        factor = fitting(sum(causes.values()), waited)
        causes = {name: time * factor for name, time in causes.items()}
        self.of_calls[self.wait_calls] *= 1 - fitting(waited, sum(causes.values()))
        in_calls, starved = self.on_host * self.worker_calls, causes[self.workers_name]
        if whole := max(self.loading.fetch_time, total(in_calls)):
            self.of_calls += in_calls * starved / whole
            causes[self.workers_name] *= 1 - total(in_calls) / whole
        self.elsewhere |= causes
        self.wait_causes = list(causes)
