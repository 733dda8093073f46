"""Turn the moments of one short run into the time that a step of a long run would take.

Three things would flatter a short run. Workers load ahead during warm-up, so those batches are
thrown away before the window opens. They have nothing left to load as an epoch ends, and leave
their cores to the rest, so the window closes before that. And it starts one epoch, where a long run
starts many, so each step is charged its share of a start. Short epochs are timed whole instead.
"""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from timepatch._analysis import units
from timepatch._tune.plan import Measurement, Plan

WARM_UP_STEPS = 3  # one that is unchanged, one that pays for the change, and one to settle
_LEAST_STEPS = 3  # in a window
# Two steps running are far slower beyond both of these: a multiple, and a hiccup's seconds.
_FAR_SLOWER, _HICCUP = 4, 0.15
_KEEPING_UP = 0.5  # of a round of steps: workers that load a batch within it are never waited for
_SHORT_EPOCH = 2  # windows; timing such an epoch whole costs little more
_EPOCHS_IN_A_RUN = 3  # one to warm up in, one to time, and one to spare


class Feed(NamedTuple):
    """The training loader as it is in this run."""

    workers: int = 0
    ahead: int = 0  # batches that the workers may have ready
    batches: int | None = None  # in an epoch
    is_persistent: bool = False


class _Step(NamedTuple):
    duration: float
    waited: float
    begins_epoch: bool


class Pace:
    """Is told of each pass, batch and step, and says when enough has been seen."""

    def __init__(
        self,
        plan: Plan,
        synchronize: Callable[[], None],
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._plan, self._synchronize, self.clock = plan, synchronize, clock
        is_slow = any(change.warms_up_slowly for change in plan.changes)
        self._may_recompile = is_slow or (plan.facts is not None and plan.facts.is_compiled)
        self.warm_up = WARM_UP_STEPS + self._may_recompile
        self.to_discard = 0  # batches, before the next one is handed over
        self._feed = Feed()
        self._steps: list[_Step] = []
        self._step_began, self._waited, self._begins_epoch = clock(), 0.0, False
        self._passes = self._batches = self._in_pass = 0
        self._pass_is_over = self._awaits_refill = self._whole_epochs = False
        self._window: int | None = None  # the number of steps before it
        self._window_time = 0.0
        # Seconds: to make the first iterator, then to get its first batch, and to refill it.
        self._launch = self._first_wait = 0.0
        self._refill: float | None = None
        self._failure: str | None = None

    @property
    def steps(self) -> int:
        return len(self._steps)

    @property
    def is_warming_up(self) -> bool:
        return self.steps < self.warm_up

    @property
    def wants_batches(self) -> bool:
        """For the fingerprint, which needs each worker's first and one more."""
        return self.is_warming_up or (self._passes == 1 and self._in_pass <= self._feed.workers + 1)

    @property
    def awaits_an_epoch(self) -> bool:
        """Nothing more of this pass is needed, so whoever owns the loop may begin the next."""
        return self._whole_epochs and self._window is None and not self.wants_batches

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        began = self.clock()
        yield
        self._step_began += self.clock() - began

    def pass_began(self, feed: Feed, launch: float) -> None:
        if self._pass_is_over:  # what ran since the last step, such as evaluation, is not training
            self._step_began = self.clock() - launch - self._waited
        if not self._steps:
            self._passes, self._batches, self._launch = 0, 0, launch
        self._feed, self._in_pass, self._pass_is_over, self._begins_epoch = feed, 0, False, True
        self._passes += 1
        self._waited += launch

    def pass_ended(self, waited: float) -> None:
        self._waited += waited
        self._pass_is_over = True

    def discarded(self) -> None:
        self.to_discard -= 1
        self._in_pass += 1

    def batch_arrived(self, waited: float) -> None:
        if not self._batches:
            self._first_wait = waited
        if self._awaits_refill:
            self._refill, self._awaits_refill = waited, False
        self._waited += waited
        self._batches += 1
        self._in_pass += 1
        self._pass_is_over = self._in_pass == self._feed.batches

    def step_ended(self) -> bool:
        """Whether the run is over. The device is waited for only at the edges of the window."""
        is_last = self._window is not None and self._is_enough()
        is_last |= self.steps + 1 == self._plan.most_steps
        if self._window is None or is_last:
            self._synchronize()
        now = self.clock()
        step = _Step(now - self._step_began, self._waited, self._begins_epoch)
        self._steps.append(step)
        self._step_began, self._waited, self._begins_epoch = now, 0.0, False
        if self._is_far_slower():
            return True
        if self.steps == self.warm_up:
            self._choose_window()
        if self._window is not None:
            self._window_time += step.duration
        elif not (self.is_warming_up or self._awaits_refill) and (
            step.begins_epoch or not self._whole_epochs
        ):
            self._window = self.steps
        return is_last

    def _is_far_slower(self) -> bool:
        usual = self._plan.usual_step
        work = min(step.duration - step.waited for step in self._steps[-2:])
        if usual is None or self.steps != self.warm_up or not self._plan.is_new:
            return False
        if work > max(_FAR_SLOWER * usual, usual + _HICCUP):
            self._failure = f"cut short: about {units.times(work / usual)} slower"
        return self._failure is not None

    def _batches_per_step(self) -> float:
        return max(round(self._batches / self.steps), 1)

    def _choose_window(self) -> None:
        feed, plan = self._feed, self._plan
        if plan.is_first or not (feed.workers or self._passes > 1):
            return
        left = (feed.batches or math.inf) - self._in_pass
        per_step = self._batches_per_step()
        has_room = left > 2 * feed.ahead + (2 * feed.workers + _LEAST_STEPS) * per_step
        epoch = (
            (feed.batches or math.inf) / per_step * (plan.usual_step or self._steps[-1].duration)
        )
        can_repeat = plan.most_steps is None and _EPOCHS_IN_A_RUN * epoch < plan.limit
        is_short = not has_room or epoch < _SHORT_EPOCH * plan.window
        self._whole_epochs = self._passes > 1 or (is_short and can_repeat)
        if has_room and not self._whole_epochs:
            self.to_discard, self._awaits_refill = feed.ahead, True

    def _is_enough(self) -> bool:
        """Asked as a step ends, which is not yet counted."""
        steps = self.steps + 1 - (self._window or 0)
        is_long = self._window_time + self.clock() - self._step_began >= self._plan.window
        if self._whole_epochs:
            return is_long and steps >= _LEAST_STEPS and self._begins_epoch
        if self._plan.is_first:
            return is_long or (self._pass_is_over and steps >= _LEAST_STEPS)
        # Workers deliver in rounds, and a window must not cut one that the loop waits for.
        workers = max(self._feed.workers, 1)
        a_round = workers * self._window_time / max(steps - 1, 1) / self._batches_per_step()
        keep_up = max(self._first_wait, self._refill or 0.0) < _KEEPING_UP * a_round
        is_whole = keep_up or steps % workers == 0
        may_end = is_long or self._runs_dry(within=1 if keep_up else workers)
        return steps >= _LEAST_STEPS and ((may_end and is_whole) or self._pass_is_over)

    def _runs_dry(self, *, within: int) -> bool:
        """Whether the workers will be given the epoch's last batch within so many steps."""
        feed = self._feed
        if self._refill is None or feed.batches is None:
            return False
        return self._in_pass + feed.ahead + within * self._batches_per_step() > feed.batches

    def measurement(self, stopping: float = 0.0) -> Measurement:
        """`stopping` is how long it took to end the workers."""
        found = Measurement(steps=self.steps, failure=self._failure)
        if self._failure:
            return found
        timed = [] if self._window is None else self._steps[self._window :]
        is_whole = self._whole_epochs and bool(timed) and timed[-1].begins_epoch
        if not is_whole:
            timed = timed or self._steps[self.warm_up :]
            timed = [step for step in timed if not step.begins_epoch] or timed
        if not timed:
            found.failure = f"it ended after {units.count(self.steps, 'step')}, which is too few"
            return found
        mean = sum(step.duration for step in timed) / len(timed)
        waited = sum(step.waited for step in timed) / len(timed)
        early = self._steps[1 : self.warm_up]
        found.warm_up = sum(step.duration - step.waited - (mean - waited) for step in early)
        if is_whole:
            starting = sum(step.waited for step in timed if step.begins_epoch) / len(timed)
        else:
            if self._feed.workers and self._refill is None:  # the queue was not emptied
                loading = self._first_wait / self._feed.workers * self._batches_per_step()
                waited, mean = waited + max(loading - mean, 0.0), max(loading, mean)
            starting = self._starting_an_epoch(mean, waited, stopping)
            mean, waited = mean + starting, waited + starting
        found.step_time, found.waiting, found.starting = mean, waited / mean, starting / mean
        return found

    def _starting_an_epoch(self, step: float, waited: float, stopping: float) -> float:
        """For each step. `step` and `waited` are of one in the middle of an epoch."""
        feed, per_step = self._feed, self._batches_per_step()
        if not feed.batches:
            return 0.0
        if feed.workers and feed.is_persistent:
            # The first wait includes starting them, and a refill may have had a head start.
            first = min(self._first_wait, feed.workers * step / per_step)
            first, stopping = max(first, self._refill or 0.0), 0.0
        else:
            # Workers that are stopped in mid-epoch finish a batch first, which is not counted.
            first, stopping = self._launch + self._first_wait, min(stopping, self._launch)
        usual_round = max(feed.workers, 1) * waited / per_step
        return (max(first - usual_round, 0.0) + stopping) * per_step / feed.batches
